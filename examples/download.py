"""Download a file from the reference server, with a progress bar.

python -m server_stub 127.0.0.1:7400 --files DIRECTORY
python examples/download.py 127.0.0.1:7400 NAME TARGET [SIZE]

The FILE route does not report a file's size, so without SIZE the progress bar is indeterminate.
"""

import os
import sys
import tempfile
from pathlib import Path

import trio

import pipeclient
from server_stub import FILE

BAR_WIDTH = 30


def draw_progress(byte_count: int, size: int | None) -> None:
    if size is None:
        bar = " " * (byte_count // 2**20 % (BAR_WIDTH - 2)) + "###"
    else:
        bar = "#" * (BAR_WIDTH if byte_count >= size else BAR_WIDTH * byte_count // size)
    print(f"\r[{bar:<{BAR_WIDTH}}] {byte_count:,} bytes", end="", file=sys.stderr, flush=True)


async def download_file(address: str, name: str, partial_path: Path, size: int | None) -> None:
    byte_count, next_draw_time = 0, trio.current_time()
    async with (
        pipeclient.connect(address) as client,
        client.stream(os.fsencode(name), type=FILE) as chunks,
        await trio.open_file(partial_path, "wb") as file,
    ):
        # The server sends only as fast as this loop reads, so memory stays bounded on a slow disk.
        async for chunk in chunks:
            byte_count += await file.write(chunk.body)
            if trio.current_time() >= next_draw_time:
                draw_progress(byte_count, size)
                next_draw_time = trio.current_time() + 0.1
    draw_progress(byte_count, byte_count)
    print(file=sys.stderr)


def main(address: str, name: str, target: str, size: str | None = None) -> None:
    # A failed download leaves no partial file, and does not overwrite an existing target.
    with tempfile.TemporaryDirectory(dir=Path(target).parent) as directory:
        partial_path = Path(directory, "partial")
        trio.run(download_file, address, name, partial_path, None if size is None else int(size))
        partial_path.replace(target)


if __name__ == "__main__":
    if len(sys.argv) not in (4, 5):
        sys.exit(__doc__)
    try:
        main(*sys.argv[1:])
    except (pipeclient.PipeError, OSError, ValueError) as error:
        sys.exit(f"\ndownload failed: {error}")
