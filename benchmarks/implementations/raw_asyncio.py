"""A bare `asyncio.Protocol` with coalesced writes, and no timeouts, limits or cancellation."""

import asyncio
import struct
from contextlib import asynccontextmanager, closing

from ..adapter import Adapter
from ..addresses import LOOPBACK, get_socket_address, split_address

HEADER = struct.Struct(">II")  # the body's length, the ID


class FramedProtocol(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.chunks, self.missing_bytes = transport, [], 0

    def decode_frames(self, data):
        self.chunks.append(data)
        self.missing_bytes -= len(data)
        if self.missing_bytes > 0:
            return
        data = b"".join(self.chunks)
        offset, size, unpack = 0, len(data), HEADER.unpack_from
        while (start := offset + 8) <= size:
            length, request_id = unpack(data, offset)
            if start + length > size:
                self.missing_bytes = start + length - size
                break
            offset = start + length
            yield request_id, data[start:offset]
        self.chunks = [data[offset:]] if offset < size else []


class Server(FramedProtocol):
    def data_received(self, data):
        parts = []
        for request_id, body in self.decode_frames(data):
            parts += HEADER.pack(len(body), request_id), body
        self.transport.write(b"".join(parts))


class Client(FramedProtocol):
    def __init__(self):
        self.loop, self.pending_calls, self.parts, self.last_id = (
            asyncio.get_running_loop(),
            {},
            [],
            0,
        )

    def call(self, body):
        self.last_id += 1
        reply = self.pending_calls[self.last_id] = self.loop.create_future()
        if not self.parts:
            self.loop.call_soon(self.flush)
        self.parts += HEADER.pack(len(body), self.last_id), body
        return reply

    def flush(self):
        self.transport.write(b"".join(self.parts))
        self.parts.clear()

    def data_received(self, data):
        for request_id, body in self.decode_frames(data):
            self.pending_calls.pop(request_id).set_result(body)


@asynccontextmanager
async def serve():
    server = await asyncio.get_running_loop().create_server(Server, LOOPBACK, 0)
    yield get_socket_address(server.sockets[0])


@asynccontextmanager
async def connect(address):
    loop = asyncio.get_running_loop()
    transport, client = await loop.create_connection(Client, *split_address(address))
    with closing(transport):
        yield Adapter(client.call)
