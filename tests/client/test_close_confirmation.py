"""A close or a `map` never reports success after a loss."""

import asyncio
import socket

import pytest
import trio
from client_adapters import connect, connect_pool, on_all_clients
from clients import open_test_client
from networks import RECORD, create_recording_server, open_network
from raw_peers import (
    ERROR,
    GOAWAY,
    NOTIFY,
    REPLY,
    open_raw_connection,
    open_scripted_server,
    pack_frame,
    read_until_eof,
)
from trio.testing import wait_all_tasks_blocked

import pipeclient
from pipeclient import ClientClosed, ConnectionLost
from pipeclient.layouts import Id, Layout, Length
from server_stub import Stub

pytestmark = on_all_clients

LAYOUT = Layout([Length(2, "body"), Id(2)], notify_id=0)


async def test_close_raises_if_the_peer_never_sends_eof(autojump_clock):
    with pytest.raises(ConnectionLost, match="0 unsent, 1 unconfirmed") as caught:
        async with open_raw_connection(LAYOUT) as (client, _):
            await client.notify(b"event")
    assert caught.value.maybe_ran


async def test_eof_after_the_half_close_confirms(nursery, autojump_clock):
    received = bytearray()

    async def read_and_close(stream):
        async for data in stream:
            received.extend(data)
        await stream.aclose()

    async with open_raw_connection(LAYOUT) as (client, peers):
        nursery.start_soon(read_and_close, peers[0])
        await client.notify(b"event")
    assert received.endswith(b"event")


@pytest.mark.parametrize("kind", [REPLY, ERROR])
async def test_response_to_a_later_request_confirms(kind, caplog, autojump_clock):
    async with open_scripted_server() as (client, peer):
        await client.notify(b"event")
        request_id = await client.submit(b"", lambda _: None, lambda _: None)
        await peer.arrived()
        await peer.send(pack_frame(kind, request_id, arg=1000))
        await peer.stream.aclose()
        await wait_all_tasks_blocked()
    assert not caplog.records


@pytest.mark.parametrize("is_pooled", [False, True])
async def test_close_raises_if_the_last_connection_failed_earlier(is_pooled, autojump_clock):
    async with open_network(create_recording_server()) as network:
        opener = connect_pool([network]) if is_pooled else connect(network)
        with pytest.raises(ConnectionLost, match="1 unconfirmed"):
            async with opener as client:
                network.disconnect("silence")
                await client.notify(b"event", type=RECORD)
                await wait_all_tasks_blocked()
                await network.start_outage()
                await trio.sleep(100)


async def test_close_raises_for_a_server_removed_from_the_pool(autojump_clock):
    server = create_recording_server()
    async with open_network(server) as first, open_network(server) as second:
        addresses = [first]
        with pytest.raises(ConnectionLost, match="1 unconfirmed"):
            async with connect_pool(lambda: addresses) as pool:
                first.disconnect("silence")
                await pool.notify(b"event", type=RECORD)
                addresses = [second]
                await trio.sleep(100)


async def test_loss_on_an_earlier_connection_is_only_logged(caplog, autojump_clock):
    async with (
        open_network(create_recording_server()) as network,
        connect(network) as client,
    ):
        network.disconnect("silence")
        await client.notify(b"event", type=RECORD)
        await trio.sleep(100)
        assert client.statistics().reconnects == 1
    assert "1 one-way messages to the server may have been lost" in caplog.text


@pytest.mark.skipif(not hasattr(socket, "TCP_CORK"), reason="needs Linux's POLLRDHUP")
@pytest.mark.parametrize("shutdown_mode", [socket.SHUT_WR, socket.SHUT_RDWR])
async def test_unread_eof_from_before_the_half_close_confirms_nothing(shutdown_mode):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        with pytest.raises(ConnectionLost, match="1 one-way messages may have been lost"):
            async with connect(address, layout=LAYOUT, reconnect=None) as client:
                peer, _ = listener.accept()
                await client.notify(b"event")
                peer.shutdown(shutdown_mode)
        peer.close()


def test_blocking_and_asyncio_closes_raise():
    async def notify_and_close(address):
        async with pipeclient.aio.Client(address, layout=LAYOUT, timeout=0.2) as client:
            await client.notify(b"event", timeout=None)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        with (
            pytest.raises(ConnectionLost, match="1 unconfirmed"),
            pipeclient.blocking.Client(address, layout=LAYOUT, timeout=0.2) as client,
        ):
            client.notify(b"event", timeout=None)
        with pytest.raises(ConnectionLost, match="1 unconfirmed"):
            asyncio.run(notify_and_close(address))


async def test_close_raises_if_callbacks_never_ran(server, autojump_clock):
    with pytest.raises(ClientClosed, match="a callback running and 2 not run"):
        async with open_test_client(server) as client:
            for _ in range(3):
                await client.submit(b"", lambda _: trio.sleep_forever())


async def test_pushes_that_arrive_during_the_close_are_handled(nursery, autojump_clock):
    bodies = []

    async def on_push(message):
        await trio.sleep(1)
        bodies.append(message.body)

    async def push_and_close(peer):
        assert [frame.kind for frame in await read_until_eof(peer)] == [GOAWAY]
        await peer.send(pack_frame(NOTIFY, 0, b"a"), pack_frame(NOTIFY, 0, b"b"))
        await peer.stream.aclose()

    async with open_scripted_server(on_push=on_push) as (_, peer):
        nursery.start_soon(push_and_close, peer)
    assert bodies == [b"a", b"b"]


def generate_then_stop():
    yield b"first"
    raise StopAsyncIteration


async def test_map_source_that_raises_stop_async_iteration_is_an_error(client):
    async with client.map(generate_then_stop()) as results:
        assert (await anext(results))[0] == b"first"
        with pytest.raises(RuntimeError, match="StopAsyncIteration"):
            await anext(results)


def test_incomplete_map_source_is_an_error_in_the_other_clients():
    async def generate_then_cancel():
        yield b"first"
        raise asyncio.CancelledError

    async def read_map(address):
        async with (
            pipeclient.aio.Client(address) as client,
            client.map(generate_then_cancel()) as results,
        ):
            return [pair async for pair in results]

    with Stub() as stub, pipeclient.blocking.Client(stub.address) as client:
        with pytest.raises(RuntimeError, match="CancelledError"):
            asyncio.run(read_map(stub.address))
        with (
            pytest.raises(RuntimeError, match="StopAsyncIteration"),
            client.map(generate_then_stop()) as results,
        ):
            list(results)
