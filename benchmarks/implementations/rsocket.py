"""rsocket over TCP, with its read size raised from 1 KiB."""

import asyncio
from contextlib import asynccontextmanager
from operator import attrgetter

from rsocket.helpers import create_future, single_transport_provider
from rsocket.payload import Payload
from rsocket.request_handler import BaseRequestHandler
from rsocket.rsocket_client import RSocketClient
from rsocket.rsocket_server import RSocketServer
from rsocket.transports.tcp import TransportTCP

from ..adapter import Adapter
from ..addresses import LOOPBACK, get_socket_address, split_address


class Echo(BaseRequestHandler):
    async def request_response(self, payload):
        return create_future(payload)


@asynccontextmanager
async def serve(read_size):
    def handle_connection(reader, writer):
        RSocketServer(TransportTCP(reader, writer, read_size), handler_factory=Echo)

    server = await asyncio.start_server(handle_connection, LOOPBACK, 0, limit=read_size)
    yield get_socket_address(server.sockets[0])


@asynccontextmanager
async def connect(address, read_size):
    streams = await asyncio.open_connection(*split_address(address), limit=read_size)
    transport = TransportTCP(*streams, read_size)
    async with RSocketClient(single_transport_provider(transport)) as client:
        yield Adapter(
            client.request_response,
            unwrap=attrgetter("data"),
            prepare=lambda body: (Payload(body), body),
        )
