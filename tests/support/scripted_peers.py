"""In-memory peers that a test drives byte by byte, for formats with no handshake."""

from contextlib import asynccontextmanager

import trio
import trio.testing
from client_adapters import connect

from server_stub import in_memory


class BytePeer:
    def __init__(self, stream):
        self.stream = stream
        self._buffer = bytearray()

    async def send(self, data):
        await self.stream.send_all(data)

    async def read_exactly(self, size):
        while len(self._buffer) < size:
            assert await self._receive_more(), f"EOF after {bytes(self._buffer)}"
        data, self._buffer = bytes(self._buffer[:size]), self._buffer[size:]
        return data

    async def read_line(self):
        """Return the next line without its terminator; None at EOF."""
        while b"\n" not in self._buffer:
            if not await self._receive_more():
                return None
        return (await self.read_exactly(self._buffer.index(b"\n") + 1))[:-1]

    async def _receive_more(self):
        self._buffer += (data := await self.stream.receive_some())
        return bool(data)


@asynccontextmanager
async def open_scripted_client(**options):
    """Yield a client, and an async function that returns the peer of its next connection."""
    send_channel, receive_channel = trio.open_memory_channel(100)

    async def open_stream():
        client_end, server_end = trio.testing.memory_stream_pair()
        send_channel.send_nowait(BytePeer(server_end))
        return client_end

    async with connect(open_stream, **options) as client:
        yield client, receive_channel.receive


@asynccontextmanager
async def open_scripted_connection(server):
    """Yield the peer of one connection to `server`."""
    async with in_memory(server) as open_stream:
        yield BytePeer(await open_stream())
