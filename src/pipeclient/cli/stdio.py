"""Standard input and output. Blocking I/O runs in a thread, so that the client keeps reading."""

import codecs
import io
import os
import re
import sys
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Final, Self

import trio

from ..limits import Limits

MAX_BODY_BYTES: Final = Limits().max_frame
CHUNK_BYTES: Final = 2**16
_TOO_LARGE: Final = f"is over the limit of {MAX_BODY_BYTES >> 20} MiB"
# Control characters except tab and newline, Unicode line separators and bidirectional controls.
_CONTROL_CHARACTERS: Final = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def _get_stdin_descriptor() -> int:
    if sys.stdin is None:  # Descriptor 0 may have been reused.
        raise OSError("standard input is closed")
    return 0


def read_body() -> bytes:
    """Read all of standard input."""
    with open(_get_stdin_descriptor(), "rb", closefd=False) as source:
        body = source.read(MAX_BODY_BYTES + 1)
    if len(body) > MAX_BODY_BYTES:
        raise ValueError(f"standard input {_TOO_LARGE}")
    return body


async def read_chunks(max_size: int = CHUNK_BYTES) -> AsyncGenerator[bytes]:
    """Yield standard input as it arrives."""
    # Not sys.stdin: a thread that is abandoned with its lock held would abort the exit.
    read_chunk = partial(os.read, _get_stdin_descriptor(), max_size)
    while chunk := await trio.to_thread.run_sync(read_chunk, abandon_on_cancel=True):
        yield chunk


async def read_lines(encoding: str) -> AsyncGenerator[bytes]:
    """Yield each line as UTF-8, without its ending. Bytes that do not decode stay as they are."""
    characters = codecs.getincrementaldecoder(encoding)("surrogateescape")
    decoder = io.IncrementalNewlineDecoder(characters, translate=True)
    partial_line, is_eof = bytearray(), False
    async with aclosing(read_chunks()) as chunks:
        while not is_eof:
            chunk = await anext(chunks, b"")
            is_eof = not chunk
            text = decoder.decode(chunk, is_eof)
            *lines, rest = text.encode(errors="surrogateescape").split(b"\n")
            for line in lines:
                yield bytes(partial_line) + line
                partial_line.clear()
            partial_line += rest
            if len(partial_line) > MAX_BODY_BYTES:
                raise ValueError(f"a line {_TOO_LARGE}")
    if partial_line:
        yield bytes(partial_line)


class Output:
    """Writes a peer's bytes: unchanged to a pipe or a file, escaped to a terminal."""

    def __init__(self) -> None:
        if sys.stdout is None:
            raise OSError("standard output is closed")
        self._is_terminal = sys.stdout.isatty()
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._needs_newline = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._needs_newline:
            self.write_blocking(b"\n")  # So that the prompt, or an error, has a line of its own.

    async def write(self, data: bytes) -> None:
        if data:
            await trio.to_thread.run_sync(self.write_blocking, data)

    def write_blocking(self, data: bytes) -> None:
        if self._is_terminal:
            self._needs_newline = not data.endswith(b"\n")
            text = _CONTROL_CHARACTERS.sub(lambda m: ascii(m[0])[1:-1], self._decoder.decode(data))
            data = text.encode(sys.stdout.encoding, "backslashreplace")
        # Under `python -u` this is a raw file, which allows partial writes.
        remaining = memoryview(data)
        while remaining:
            remaining = remaining[sys.stdout.buffer.write(remaining) :]
        sys.stdout.buffer.flush()


def discard_output() -> None:
    """After a failed write, keep Python from failing again when it flushes at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
