"""A listener that closes, as in a reload, drops the connections that it has not yet served."""

import socket
import struct
from contextlib import asynccontextmanager

import pytest
import trio
from client_adapters import connect, on_all_clients

from pipeclient import ConnectFailed
from pipeclient.reactor.trio_backend import open_unwrapping_nursery

pytestmark = on_all_clients


@asynccontextmanager
async def open_dropping_listener(server, drop_count, is_reset):
    streams = []

    async def handle_stream(stream):
        streams.append(stream)
        if len(streams) > drop_count:
            await server.serve(stream)
        elif is_reset:
            stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        else:
            await stream.receive_some()

    async with open_unwrapping_nursery() as nursery:
        listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
        nursery.start_soon(trio.serve_listeners, handle_stream, listeners)
        yield f"127.0.0.1:{listeners[0].socket.getsockname()[1]}"
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize("is_reset", [False, True])
async def test_opening_survives_one_dropped_handshake(server, is_reset):
    async with open_dropping_listener(server, 1, is_reset) as address, connect(address) as client:
        assert (await client.call(b"x")).body == b"x"


@pytest.mark.parametrize(("drop_count", "options"), [(100, {}), (1, {"reconnect": None})])
async def test_opening_fails_if_drops_persist_or_reconnecting_is_off(server, drop_count, options):
    async with open_dropping_listener(server, drop_count, is_reset=False) as address:
        with trio.fail_after(10), pytest.raises(ConnectFailed, match="before its HELLO"):
            async with connect(address, **options):
                pass
