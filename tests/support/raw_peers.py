"""Peers that a test drives frame by frame, in the client or the server role."""

import json
import struct
from collections import namedtuple
from contextlib import asynccontextmanager

import trio
import trio.testing
from client_adapters import connect

import pipeclient
from pipeclient.reactor.trio_backend import open_unwrapping_nursery
from server_stub import in_memory

HELLO, REQUEST, REPLY, ERROR, CANCEL, NOTIFY, ITEM, CREDIT, HEARTBEAT, GOAWAY = range(1, 11)
HEADERS, STREAM, NOT_RUN = 1, 2, 4

RawFrame = namedtuple("RawFrame", "id kind flags type arg body")


def pack_frame(kind, id=0, body=b"", *, flags=0, type=0, arg=0):
    return struct.pack(">IQBBHI", 16 + len(body), id, kind, flags, type, arg) + body


def pack_hello(**fields):
    return pack_frame(HELLO, int.from_bytes(b"pipeclnt"), json.dumps(fields).encode(), type=1)


class RawPeer:
    """Sends and reads raw frames, in either role."""

    def __init__(self, stream):
        self.stream = stream
        self._buffer = bytearray()

    async def send(self, *frames):
        await self.stream.send_all(b"".join(frames))

    async def read(self):
        """Return the next frame, or None at EOF."""
        while len(self._buffer) < (size := 4 + int.from_bytes(self._buffer[:4])):
            chunk = await self.stream.receive_some()
            if not chunk:
                return None
            self._buffer += chunk
        frame = RawFrame(
            *struct.unpack_from(">QBBHI", self._buffer, 4), bytes(self._buffer[20:size])
        )
        del self._buffer[:size]
        return frame

    async def exchange_hello(self, **fields):
        """Send a HELLO with `fields`, and return the peer's first frame."""
        await self.send(pack_hello(**fields))
        return await self.read()


class ScriptedServer(RawPeer):
    async def open(self, announced):
        self.hello = await self.read()
        await self.send(pack_hello(idle_timeout=0, **announced))

    async def arrived(self):
        """Return every frame that the client writes before it blocks. Needs a mock clock."""
        frames = []
        with trio.move_on_after(1e-6):
            while frame := await self.read():
                frames.append(frame)
        return frames

    async def echo(self, *requests):
        await self.send(*(pack_frame(REPLY, request.id, request.body) for request in requests))


@asynccontextmanager
async def open_scripted_server(announced=(), pair=trio.testing.memory_stream_pair, **options):
    """Yield a client and the `ScriptedServer` on its only connection, after the handshake."""
    local_stream, remote_stream = pair()
    peer = ScriptedServer(remote_stream)

    async def open_stream():
        return local_stream

    options = {"reconnect": None, "limits": pipeclient.Limits(idle_timeout=0), **options}
    async with open_unwrapping_nursery() as nursery:
        nursery.start_soon(peer.open, dict(announced))
        async with connect(open_stream, **options) as client:
            yield client, peer


@asynccontextmanager
async def open_raw_client(server, pair=trio.testing.memory_stream_pair, **fields):
    """Yield an in-memory `RawPeer` after the handshake, with heartbeats disabled by default."""
    async with in_memory(server, pair) as open_stream:
        raw = RawPeer(await open_stream())
        await raw.exchange_hello(**{"idle_timeout": 0, **fields})
        yield raw


def open_unbuffered_client(server, **fields):
    """Like `open_raw_client`, with no buffering: the server's writes block until they are read."""
    return open_raw_client(server, trio.testing.lockstep_stream_pair, **fields)


@asynccontextmanager
async def open_raw_socket(address):
    """Yield a `RawPeer` on TCP, before the handshake."""
    host, port = address.removeprefix("tcp://").rsplit(":", 1)
    async with await trio.open_tcp_stream(host, int(port)) as stream:
        yield RawPeer(stream)


async def read_until_eof(raw):
    frames = []
    while frame := await raw.read():
        frames.append(frame)
    return frames


@asynccontextmanager
async def open_raw_connection(layout, **options):
    """Yield a client, and a list that collects the remote stream of each of its connections."""
    peers = []

    async def open_stream():
        local_stream, remote_stream = trio.testing.memory_stream_pair()
        peers.append(remote_stream)
        return local_stream

    async with connect(open_stream, layout=layout, **options) as client:
        yield client, peers


async def receive_exactly(stream, size):
    data = b""
    while len(data) < size:
        chunk = await stream.receive_some(size - len(data))
        assert chunk, f"the stream ended after {data!r}"
        data += chunk
    return data
