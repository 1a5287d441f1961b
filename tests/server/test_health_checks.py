"""Health checks, draining and reflection on both server backends, over UDP and on a `Stub`."""

import math
from contextlib import AsyncExitStack
from typing import Annotated

import msgspec
import pytest
import trio
from timeouts import wait_until

from pipeclient import Limits, connect, connect_pool
from pipeclient.codecs.jsonrpc import JsonRpcCodec
from pipeclient.message import DESCRIBE_TYPE, HEALTH_TYPE
from pipeclient.typed import Method
from server_stub import Server, Stub, reference

on_both_transports = pytest.mark.parametrize("scheme", ["tcp", "udp"])


async def fetch_routes(address):
    async with connect(address) as client:
        body = (await client.call(b"", type=DESCRIBE_TYPE)).body
    return msgspec.json.decode(body)["routes"]  # Unlike `json`, it refuses `Infinity`.


@on_both_transports
async def test_set_serving_works_from_another_thread(server, scheme):
    async with server.listen(f"{scheme}://127.0.0.1:0") as address, connect(address) as client:
        for is_serving, expected in [(True, b"serving"), (False, b"not serving")] * 2:
            await trio.to_thread.run_sync(server.set_serving, is_serving)
            assert (await client.call(b"", type=HEALTH_TYPE)).body == expected
            assert (await client.call(b"echo")).body == b"echo"


async def test_health_over_jsonrpc_is_a_json_string(server):
    async with (
        server.listen(codec=JsonRpcCodec) as address,
        connect(address, codec=JsonRpcCodec) as client,
    ):
        assert (await client.call(b"", type=HEALTH_TYPE)).body == b'"serving"'


async def test_health_of_any_shape_leaves_the_connection_usable(address):
    async with connect(address) as client:
        await client.notify(b"", type=HEALTH_TYPE)
        for open_stream in client.stream, client.open_stream:
            async with open_stream(b"", type=HEALTH_TYPE) as stream:
                assert [item async for item in stream] == []
        assert (await client.call(b"echo")).body == b"echo"
        assert client.statistics().reconnects == 0


async def test_keyed_order_holds_while_a_pool_moves_away_and_back():
    handled, servers = [], [Server(), Server()]

    async def append_number(request):
        await trio.sleep(0.002)
        handled.append(int(request.body))

    async with AsyncExitStack() as stack:
        for server in servers:
            server.route(0)(append_number)
        addresses = [await stack.enter_async_context(each.listen()) for each in servers]
        async with connect_pool(addresses) as pool:
            await wait_until(lambda: all(each.peers for each in servers))
            ids = []
            for number in range(60):
                if number % 10 == 0:
                    for index, server in enumerate(servers):
                        server.set_serving(index == number // 10 % 2)
                    await trio.sleep(0.003)
                ids.append(await pool.pick("key").send(b"%d" % number))
            for id in ids:
                await pool.receive(id)
    assert handled == list(range(60))


@on_both_transports
async def test_graceful_close_from_a_handler_fails_no_call(scheme):
    server, handled = Server(), []

    @server.route(0)
    def close_peer(request):
        handled.append(request.body)
        if request.body.endswith(b"0"):
            request.peer.close(graceful=True)
        return request.body

    bodies = [b"%d" % number for number in range(35)]
    async with server.listen(f"{scheme}://127.0.0.1:0") as address, connect(address) as client:
        for batch in bodies[:12], bodies[12:13], bodies[13:]:
            assert [reply.body for reply in await client.call_many(batch, timeout=5)] == batch
    assert sorted(handled) == sorted(bodies)


async def test_graceful_close_in_on_connect_fails_no_call():
    peers = []

    def drain_first_peer(peer):
        peers.append(peer)
        if len(peers) == 1:
            peer.close(graceful=True)

    async with reference(on_connect=drain_first_peer).listen() as address:
        async with connect(address) as client:
            assert (await client.call(b"echo", timeout=5)).body == b"echo"
        assert len(peers) == 2


async def test_wait_draining_returns_at_shutdown(server, nursery):
    started, bodies = trio.Event(), []

    @server.route("watch")
    async def watch_events(request):
        yield b"first"
        await request.peer.wait_draining()
        yield b"last"

    async def read_stream(address):
        async with connect(address) as client, client.stream(b"", type="watch") as stream:
            async for item in stream:
                bodies.append(item.body)
                started.set()

    async with server.listen() as address:
        nursery.start_soon(read_stream, address)
        await started.wait()
    await wait_until(lambda: bodies == [b"first", b"last"])


async def test_compressed_burst_stays_within_the_limits():
    server, body = reference(limits=Limits(max_frame=2**18, max_buffer=2**19)), bytes(200_000)
    async with server.listen() as address, connect(address, compression="zstd") as client:
        assert [reply.body for reply in await client.call_many([body] * 100)] == [body] * 100


async def test_stub_describes_its_server_and_compresses():
    with Stub() as stub:
        stub.reply("extra", bytes(10_000))
        assert [route["type"] for route in await fetch_routes(stub.address)] == [0, 1, 2, 3, 4, 6]
        async with connect(stub.address, compression="zstd") as client:
            assert (await client.call(b"a" * 10_000, type="extra")).body == bytes(10_000)
        assert stub.requests[-1].body == b"a" * 10_000


class Options(msgspec.Struct):
    limit: float = math.inf
    token: Annotated[bytes, msgspec.Meta(examples=[b"a"])] = b""


async def test_description_is_valid_json_for_any_type():
    server = Server(reflection=True)
    server.method(Method("options", Options, msgspec.msgpack.Ext))(lambda options, request: None)
    async with server.listen() as address:
        [route] = await fetch_routes(address)
    properties = route["request_schema"]["$defs"]["Options"]["properties"]
    assert (properties["limit"], properties["token"]["examples"]) == ({"type": "number"}, ["YQ=="])
    assert route["reply_schema"] is None
