"""A closed connection's buffers are released without the garbage collector."""

import asyncio
import gc
import socket
import ssl
import tracemalloc
from contextlib import suppress

import pytest
import trio
import trustme
from client_adapters import connect, on_all_clients
from raw_peers import REPLY, open_scripted_server, pack_frame
from trio.testing import lockstep_stream_pair, wait_all_tasks_blocked

import pipeclient
from pipeclient import ConnectionLost, PipeError, ProtocolError, RequestTimeout
from pipeclient.layouts import Id, Layout, Length

pytestmark = on_all_clients

BODY_SIZE = 8 * 2**20
MAX_RETAINED = 2**20
LAYOUT = Layout([Length(4, "body"), Id(4)], notify_id=0)


@pytest.fixture(autouse=True)
def trace_without_gc():
    gc.disable()
    tracemalloc.start()
    yield
    tracemalloc.stop()
    gc.enable()


def get_retained_bytes():
    return tracemalloc.get_traced_memory()[0]


async def call_once(client):
    await client.call(bytes(BODY_SIZE))


async def send_and_receive(client):
    await client.receive(await client.send(bytes(BODY_SIZE)))


async def call_many(client):
    await client.call_many([bytes(BODY_SIZE)])


async def read_map(client):
    async with client.map([bytes(BODY_SIZE)]) as results:
        await anext(results)


async def read_stream(client):
    async with client.stream(bytes(BODY_SIZE)) as items:
        await anext(items)


@pytest.mark.parametrize(
    "make_request", [call_once, send_and_receive, call_many, read_map, read_stream]
)
async def test_reset_releases_the_unsent_batch_and_the_body(make_request, nursery):
    async def reset_connection(listener):
        peer, _ = await listener.accept()
        await peer.recv(1)
        peer.close()

    with trio.socket.socket() as listener:
        await listener.bind(("127.0.0.1", 0))
        listener.listen()
        nursery.start_soon(reset_connection, listener)
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        async with connect(address, layout=LAYOUT, reconnect=None) as client:
            try:
                await make_request(client)
            except ConnectionLost:
                pass
            else:
                pytest.fail("the request succeeded")
            await wait_all_tasks_blocked()
            assert get_retained_bytes() < MAX_RETAINED


@pytest.mark.parametrize("is_invalid", [False, True])
async def test_partial_or_invalid_frame_is_released(is_invalid, autojump_clock):
    async with open_scripted_server(pair=lockstep_stream_pair) as (client, peer):
        request_id = await client.send(b"")
        await peer.read()
        frame = pack_frame(REPLY, request_id, bytes(BODY_SIZE), flags=is_invalid)
        await peer.send(frame if is_invalid else frame[:-1])
        del frame
        await peer.stream.aclose()
        with pytest.raises(ProtocolError if is_invalid else ConnectionLost):
            await client.receive(request_id)
        await wait_all_tasks_blocked()
        assert get_retained_bytes() < MAX_RETAINED


async def test_exception_that_leaves_the_block_retains_no_body():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        with suppress(RequestTimeout):
            async with connect(address, layout=LAYOUT, timeout=0.05) as client:
                await call_once(client)
    assert client.statistics().bytes_sent > BODY_SIZE
    assert get_retained_bytes() < MAX_RETAINED


async def test_tls_does_not_encrypt_a_large_body_at_once(nursery, autojump_clock):
    authority = trustme.CA()
    client_context = ssl.create_default_context()
    server_context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.configure_trust(client_context)
    authority.issue_cert("example.test").configure_cert(server_context)
    local_stream, remote_stream = trio.testing.memory_stream_pair()
    write_sizes = []

    async def record_write():
        with suppress(trio.WouldBlock):
            data = local_stream.send_stream.get_data_nowait()
            write_sizes.append(len(data))
            remote_stream.receive_stream.put_data(data)

    async def open_stream():
        local_stream.send_stream.send_all_hook = record_write
        nursery.start_soon(
            trio.SSLStream(remote_stream, server_context, server_side=True).do_handshake
        )
        stream = trio.SSLStream(local_stream, client_context, server_hostname="example.test")
        await stream.do_handshake()
        return stream

    # OpenSSL's buffer keeps the size of the largest write, and tracemalloc does not see it.
    with pytest.raises(RequestTimeout):
        async with connect(open_stream, layout=LAYOUT) as client:
            await call_once(client)
    assert sum(write_sizes) > BODY_SIZE
    assert max(write_sizes) < MAX_RETAINED


async def test_udp_resends_are_released():
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        with suppress(KeyError):
            async with connect(f"udp://127.0.0.1:{server.getsockname()[1]}") as client:
                for _ in range(60):
                    await client.send(bytes(60_000), idempotent=True)
                await wait_all_tasks_blocked()
                server.close()
                with suppress(PipeError):
                    await client.call(b"", timeout=1)  # The port's refusal ends the connection.
                raise KeyError
    assert get_retained_bytes() < MAX_RETAINED


def test_blocking_and_asyncio_errors_retain_no_body():
    async def call_and_close(address):
        async with pipeclient.aio.Client(address, layout=LAYOUT, timeout=0.05) as client:
            with suppress(RequestTimeout):
                await call_once(client)
            with suppress(RequestTimeout):
                await send_and_receive(client)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        with (
            pipeclient.blocking.Client(address, layout=LAYOUT, timeout=0.05) as client,
            suppress(RequestTimeout),
        ):
            client.call(bytes(BODY_SIZE))
        assert get_retained_bytes() < MAX_RETAINED
        asyncio.run(call_and_close(address))
        assert get_retained_bytes() < MAX_RETAINED
