"""Download a file over SFTP with 64 reads in flight. COMMAND serves SFTP on stdin and stdout.

python examples/sftp_download.py REMOTE LOCAL COMMAND...
python examples/sftp_download.py /etc/hostname copy.txt ssh -s user@host sftp
"""

import struct
import subprocess
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from itertools import count

import trio

import pipeclient
from pipeclient.layouts import SFTP

INIT, OPEN, CLOSE, READ, STATUS = 1, 3, 4, 5, 101
OPEN_FLAG_READ, END_OF_FILE = 1, 1
BLOCK_SIZE = 32 * 1024


def encode_string(data: bytes) -> bytes:
    return len(data).to_bytes(4) + data


async def read_exactly(stream: trio.abc.Stream, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (chunk := await stream.receive_some(size - len(data))):
            raise EOFError("the server closed the stream during the handshake")
        data += chunk
    return data


@asynccontextmanager
async def open_sftp_client(command: Sequence[str]) -> AsyncIterator[pipeclient.Client]:
    process = await trio.lowlevel.open_process(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    stream = trio.StapledStream(process.stdin, process.stdout)

    async def perform_handshake() -> trio.abc.Stream:
        # INIT and VERSION carry no ID, so they are exchanged before the client owns the stream.
        await stream.send_all(encode_string(struct.pack(">BI", INIT, 3)))
        await read_exactly(stream, int.from_bytes(await read_exactly(stream, 4)))
        return stream

    try:
        async with stream, pipeclient.connect(perform_handshake, layout=SFTP) as client:
            yield client
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()


def get_payload(reply: pipeclient.Message) -> bytes:
    """Return the string in a HANDLE or DATA reply; empty at the end of the file."""
    if reply.type != STATUS:
        return reply.body[4:]
    code, size = struct.unpack_from(">II", reply.body)
    if code != END_OF_FILE:
        raise OSError(reply.body[8 : 8 + size].decode(errors="replace"))
    return b""


async def download_file(client: pipeclient.Client, remote_path: str, local_path: str) -> None:
    request = encode_string(remote_path.encode()) + struct.pack(">II", OPEN_FLAG_READ, 0)
    handle = encode_string(get_payload(await client.call(request, type=OPEN)))

    def encode_read_request(offset: int, size: int = BLOCK_SIZE) -> bytes:
        return handle + struct.pack(">QI", offset, size)

    with open(local_path, "wb") as file:
        async with client.map(
            count(0, BLOCK_SIZE), encode_read_request, concurrency=64, type=READ
        ) as blocks:
            async for offset, reply in blocks:
                # A server may return a short read, even before the end of the file.
                while (
                    (data := get_payload(reply)) and file.write(data) and file.tell() % BLOCK_SIZE
                ):
                    missing_bytes = offset + BLOCK_SIZE - file.tell()
                    reply = await client.call(
                        encode_read_request(file.tell(), missing_bytes), type=READ
                    )
                if not data:
                    break
    await client.call(handle, type=CLOSE)


async def main(remote_path: str, local_path: str, *command: str) -> None:
    async with open_sftp_client(command) as client:
        await download_file(client, remote_path, local_path)


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    try:
        trio.run(main, *sys.argv[1:])
    except (OSError, pipeclient.PipeError) as error:
        sys.exit(f"cannot download {sys.argv[1]}: {error}")
