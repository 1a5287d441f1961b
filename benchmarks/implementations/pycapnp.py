"""Cap'n Proto RPC."""

from contextlib import asynccontextmanager, closing
from pathlib import Path

import capnp

from ..adapter import Adapter
from ..addresses import LOOPBACK, get_socket_address, split_address

SCHEMA = capnp.load(str(Path(__file__).with_name("echo.capnp")))


class Echo(SCHEMA.Echo.Server):
    async def echo_context(self, context):
        context.results.body = context.params.body


@asynccontextmanager
async def serve():
    async def handle_connection(stream):
        await capnp.TwoPartyServer(stream, bootstrap=Echo()).on_disconnect()

    async with capnp.kj_loop():
        server = await capnp.AsyncIoStream.create_server(handle_connection, LOOPBACK, 0)
        yield get_socket_address(server.sockets[0])


@asynccontextmanager
async def connect(address):
    async with capnp.kj_loop():
        stream = await capnp.AsyncIoStream.create_connection(*split_address(address))
        with closing(stream), closing(capnp.TwoPartyClient(stream)) as client:
            echo = client.bootstrap().cast_as(SCHEMA.Echo).echo
            # A memoryview, which some versions return, is far slower to compare than to copy.
            yield Adapter(echo, unwrap=lambda reply: bytes(reply.body))
