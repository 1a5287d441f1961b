"""Health checks, pools that follow them, and draining one connection."""

import json
from contextlib import AsyncExitStack

import pytest
import trio
from client_adapters import connect, connect_pool, on_all_clients
from timeouts import wait_until

from pipeclient import ConnectionLost, ErrorCode, RemoteError
from pipeclient.typed import BidiStreamMethod, Method
from server_stub import Faults, Server, Stub, reference

pytestmark = on_all_clients

HEALTH, DESCRIBE = "pipeclient.health", "pipeclient.describe"


async def refuse_request(request, call_next):
    raise RemoteError(ErrorCode.UNAUTHORIZED, "no token")


async def test_health_passes_the_actor_and_the_interceptors():
    started, released = trio.Event(), trio.Event()

    async def block_actor(request, call_next):
        started.set()
        await released.wait()

    server = reference(interceptors=[block_actor])
    async with server.listen() as address, connect(address) as client:
        await client.send(b"")
        await started.wait()
        assert (await client.call(b"", type=HEALTH)).body == b"serving"
        server.set_serving(False)
        assert (await client.call(b"", type=HEALTH)).body == b"not serving"
        released.set()


async def test_health_passes_the_faults_and_the_record_of_a_stub():
    server, faults = Server(), Faults()
    faults.drop()
    with Stub(server, faults=faults) as stub:
        async with connect(stub.address) as client:
            server.set_serving(False)
            assert (await client.call(b"", type=HEALTH)).body == b"not serving"
        assert stub.requests == []


def create_named_server(name):
    server = Server()

    @server.route(0)
    async def get_name(request):
        return name

    return server


async def wait_for_servers(pool, expected):
    """Wait until plain and keyed requests reach exactly the `expected` servers."""
    with trio.fail_after(5):
        while True:
            plain = {(await pool.call(b"")).body for _ in range(8)}
            keyed = {(await pool.pick(f"{key}").call(b"")).body for key in range(30)}
            if plain == keyed == expected:
                return


async def test_pool_moves_away_from_a_server_that_is_not_serving_and_back():
    servers = [create_named_server(name) for name in (b"a", b"b")]
    servers[0].set_serving(False)
    async with AsyncExitStack() as stack:
        addresses = [await stack.enter_async_context(each.listen()) for each in servers]
        async with connect_pool(addresses) as pool:
            await wait_until(lambda: all(each.peers for each in servers))
            await wait_for_servers(pool, {b"b"})
            servers[0].set_serving(True)
            await wait_for_servers(pool, {b"a", b"b"})
            servers[1].set_serving(False)
            await wait_for_servers(pool, {b"a"})
            servers[0].set_serving(False)  # With none serving, all are used.
            await wait_for_servers(pool, {b"a", b"b"})


async def test_graceful_close_finishes_calls_and_lets_a_stream_end(server, address):
    @server.route("watch")
    async def watch_events(request):
        yield b"first"
        await request.peer.wait_draining()
        yield b"last"

    async with connect(address) as client, connect(address) as other:
        async with client.stream(b"", type="watch") as stream:
            assert (await anext(stream)).body == b"first"
            ids = [await client.send(b"0.01", type=1) for _ in range(20)]
            peer = server.peers[0]
            assert not peer.is_draining
            peer.close(graceful=True)
            assert [item.body async for item in stream] == [b"last"]
        assert [(await client.receive(id)).body for id in ids] == [b"0.01"] * 20
        assert (await client.call(b"again")).body == (await other.call(b"again")).body
        assert (client.statistics().reconnects, other.statistics().reconnects) == (1, 0)


async def test_graceful_close_ends_after_grace():
    server = reference(grace=0.05)
    async with server.listen() as address, connect(address) as client:
        id = await client.send(b"60", type=1)
        await client.call(b"")
        server.peers[0].close(graceful=True)
        with pytest.raises(ConnectionLost):
            await client.receive(id)


async def test_reflection_describes_each_route():
    server = Server(reflection=True)

    @server.method(Method("bank.get", str, int), order_keys=lambda account: [account])
    def get_balance(account, request):
        """Return a balance."""

    @server.method(BidiStreamMethod("bank.watch", int, float, codec="json"), order="none")
    async def watch_balances(values, request):
        yield 0.0

    server.route(7, one_way=True)(lambda request: None)
    async with server.listen() as address, connect(address) as client:
        routes = json.loads((await client.call(b"", type=DESCRIBE)).body)["routes"]
    integer, number, string = ({"type": name} for name in ("integer", "number", "string"))
    assert list(routes[0]) == [
        *("type", "request_stream", "reply_stream", "one_way", "order", "doc", "codec"),
        *("request_schema", "reply_schema"),
    ]
    assert [list(route.values()) for route in routes] == [
        ["bank.get", False, False, False, "keyed", "Return a balance.", "msgpack", string, integer],
        ["bank.watch", True, True, False, "none", None, "json", integer, number],
        [7, False, False, True, "connection", None, None, None, None],
    ]


@pytest.mark.parametrize(
    ("create_server", "code"),
    [
        (Server, ErrorCode.UNKNOWN_TYPE),
        (lambda: reference(interceptors=[refuse_request]), ErrorCode.UNAUTHORIZED),
    ],
)
async def test_reflection_is_off_by_default_and_passes_the_interceptors(create_server, code):
    async with create_server().listen() as address, connect(address) as client:
        with pytest.raises(RemoteError) as raised:
            await client.call(b"", type=DESCRIBE)
    assert raised.value.code == code
