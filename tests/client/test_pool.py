import sys
from collections import Counter
from contextlib import AsyncExitStack

import pytest
import trio
from client_adapters import connect_pool, on_all_clients
from networks import (
    COUNT,
    RECORD,
    create_delay_options,
    create_recording_server,
    open_network,
    requires_unix_sockets,
    start_recording_server,
)
from trio.testing import wait_all_tasks_blocked

import pipeclient
from pipeclient import (
    ConnectFailed,
    ConnectionLost,
    ErrorCode,
    Limits,
    RemoteError,
    RequestTimeout,
)
from pipeclient.layouts import Id, Layout, Length
from server_stub import SEQUENCE

pytestmark = on_all_clients

KEYS = [f"key {n}" for n in range(60)]


@pytest.fixture
async def networks():
    """Networks to three servers, which reply to RECORD with b"0", b"1" and b"2"."""
    async with AsyncExitStack() as stack:
        servers = [create_recording_server(b"%d" % n) for n in range(3)]
        yield [await stack.enter_async_context(open_network(server)) for server in servers]


@pytest.fixture
async def pool(networks):
    async with connect_pool(networks) as pool:
        await trio.sleep(1)
        yield pool


@pytest.fixture
async def start_server(nursery, tmp_path, monkeypatch):
    """Starts a server at unix://NAME."""
    monkeypatch.chdir(tmp_path)
    return lambda name: start_recording_server(nursery, f"unix://{name}", name.encode())


async def get_server_name(client, **options):
    return (await client.call(b"", type=RECORD, **options)).body


async def get_key_owners(pool):
    return {key: await get_server_name(pool.pick(key)) for key in KEYS}


def reject_client(peer):
    raise RemoteError(ErrorCode.UNAUTHORIZED)


async def test_requests_are_distributed_evenly_and_their_ids_are_unique(pool, autojump_clock):
    ids = [await pool.send(b"", **create_delay_options(1)) for _ in range(30)]
    assert len(set(ids)) == pool.statistics().in_flight == 30
    reply_counts = Counter([(await pool.receive(id)).body for id in ids])
    assert reply_counts == Counter([await get_server_name(pool) for _ in range(30)])
    assert reply_counts == {b"0": 10, b"1": 10, b"2": 10}


async def test_a_request_goes_to_the_server_with_the_fewest_in_flight(pool, autojump_clock):
    slow_id = await pool.send(b"", **create_delay_options(5))
    others = {await get_server_name(pool) for _ in range(10)}
    assert others == {b"0", b"1", b"2"} - {(await pool.receive(slow_id)).body}


async def test_a_pool_has_the_clients_request_methods(pool, networks, autojump_clock):
    bodies, replies = [b"%d" % n for n in range(100)], []
    assert [reply.body for reply in await pool.call_many(bodies)] == bodies
    async with pool.map(bodies) as results:
        assert [reply.body async for _, reply in results] == bodies
    async with pool.stream(b"", type=COUNT) as items:
        assert [item.body async for item in items] == [b"0", b"1", b"2"]
    await pool.submit(b"x", replies.append)
    await pool.drain()
    assert [reply.body for reply in replies] == [b"x"]


async def test_one_way_messages_are_distributed_and_all_delivered(networks, autojump_clock):
    async with connect_pool(networks) as pool:
        await trio.sleep(1)
        for _ in range(30):
            await pool.notify(b"", type=RECORD)
    await trio.sleep(1)
    assert [len(network.server.handled_bodies) for network in networks] == [10, 10, 10]


async def test_each_server_gets_the_configured_number_of_connections(networks, autojump_clock):
    async with connect_pool(networks, connections=4):
        await trio.sleep(1)
        assert [len(network.server.peers) for network in networks] == [4, 4, 4]


async def test_keys_are_distributed_over_the_connections_of_one_server(networks, autojump_clock):
    async with connect_pool(networks[:1], connections=4) as pool:
        counts = [(await pool.pick(key).call(b"", type=SEQUENCE)).body for key in KEYS]
    assert counts.count(b"1") == 4


async def test_a_pool_opens_once_any_server_is_up(networks, autojump_clock):
    networks[0].is_reachable, networks[1].latency = False, 100
    async with connect_pool(networks) as pool:
        assert (await get_server_name(pool), trio.current_time()) == (b"2", 0)


async def test_a_pool_with_no_server_up_raises_unless_it_is_lazy(networks, autojump_clock):
    for network in networks:
        network.is_reachable = False
    with pytest.raises(ConnectFailed, match=r"server 0.*server 1.*server 2"):
        async with connect_pool(networks):
            pass
    async with connect_pool(networks, lazy=True) as pool:
        with pytest.raises(RequestTimeout, match="nobody is listening"):
            await get_server_name(pool, timeout=5)
        ids = [await target.send(b"", type=RECORD) for target in [pool, *map(pool.pick, KEYS)]]
        networks[1].is_reachable = True
        assert {(await pool.receive(id)).body for id in ids} == {b"1"}


async def test_without_wait_for_ready_a_pool_fails_only_when_every_server_is_down(
    networks, autojump_clock
):
    async with connect_pool(networks, wait_for_ready=False) as pool:
        for network in networks[:2]:
            await network.start_outage()
        await trio.sleep(1)
        assert {await get_server_name(pool), *(await get_key_owners(pool)).values()} == {b"2"}
        await networks[2].start_outage()
        with pytest.raises(ConnectFailed):
            await get_server_name(pool)


async def test_without_wait_for_ready_requests_wait_for_a_server_that_is_still_connecting(
    networks, autojump_clock
):
    networks[0].is_reachable, networks[1].latency = False, 1
    async with connect_pool(networks[:2], lazy=True, wait_for_ready=False) as pool:
        await trio.sleep(0.5)
        ids = [await pool.send(b"", type=RECORD) for _ in range(4)]
        assert {(await pool.receive(id)).body for id in ids} == {b"1"}


async def test_only_retryable_requests_fail_over_when_a_server_fails(networks, autojump_clock):
    async with connect_pool(networks, limits=Limits(max_in_flight=2)) as pool:
        client = pool.pick("key")
        failing_network = networks[int(await get_server_name(client))]
        failing_network.server.handled_bodies.clear()
        lost_id = await client.send(b"written", **create_delay_options(5))
        await client.send(b"idempotent", type=RECORD, idempotent=True)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: client.call(b"unwritten", type=RECORD))
            await trio.sleep(1)
            await failing_network.start_outage()
        with pytest.raises(ConnectionLost):
            await client.receive(lost_id)
    handled_bodies = sorted(network.server.handled_bodies for network in networks)
    assert handled_bodies == [[], [b"idempotent", b"unwritten"], [b"written"]]


async def test_rejecting_server_is_skipped_and_retried(networks, autojump_clock):
    accepting_server, networks[0].server = (
        networks[0].server,
        create_recording_server(on_connect=reject_client),
    )
    async with connect_pool(networks) as pool:
        assert set((await get_key_owners(pool)).values()) == {b"1", b"2"}
        networks[0].server = accepting_server
        await trio.sleep(10)
        assert set((await get_key_owners(pool)).values()) == {b"0", b"1", b"2"}


async def test_requests_wait_for_a_server_that_is_down_rather_than_one_that_rejects(
    networks, autojump_clock
):
    networks[0].server, networks[1].is_reachable = (
        create_recording_server(on_connect=reject_client),
        False,
    )
    async with connect_pool(networks[:2], lazy=True) as pool:
        await trio.sleep(1)
        ids = [
            await target.send(b"", type=RECORD) for target in [pool, pool, *map(pool.pick, KEYS)]
        ]
        await trio.sleep(10)
        networks[1].is_reachable = True
        assert {(await pool.receive(id)).body for id in ids} == {b"1"}


async def test_requests_fail_with_the_rejection_when_every_server_rejects(networks, autojump_clock):
    for network in networks:
        network.server = create_recording_server(on_connect=reject_client)
    async with connect_pool(networks, lazy=True) as pool:
        for client in (pool, pool, pool.pick("key")):
            with pytest.raises(ConnectFailed, match="UNAUTHORIZED"):
                await get_server_name(client)


async def test_server_failure_remaps_only_its_own_keys_until_it_recovers(
    pool, networks, autojump_clock
):
    before = await get_key_owners(pool)
    assert min(Counter(before.values())[b"%d" % n] for n in range(3)) >= 10
    await networks[0].start_outage()
    during = await get_key_owners(pool)
    assert {during[key] for key in KEYS if before[key] == b"0"} == {b"1", b"2"}
    assert all(during[key] == before[key] for key in KEYS if before[key] != b"0")
    networks[0].is_reachable = True
    await trio.sleep(10)
    assert await get_key_owners(pool) == before


async def test_a_key_keeps_its_order_while_no_server_is_connected(networks, autojump_clock):
    owner, other = networks[:2]
    other.latency = 1  # It stays in its first connection attempt until after the second call.
    async with connect_pool([owner, other], connect_timeout=30) as pool:
        client = pool.pick(KEYS[0])
        first = await client.send(b"first", idempotent=True, **create_delay_options(0.5))
        await trio.sleep(0.1)
        owner.disconnect()
        await trio.sleep(0.001)
        second = await client.send(b"second", type=RECORD)
        owner.is_reachable = False
        await pool.receive(first)
        await pool.receive(second)
    assert owner.server.handled_bodies == [b"first"]
    assert other.server.handled_bodies == [b"first", b"second"]


async def test_a_key_is_the_same_as_text_or_bytes(pool, autojump_clock):
    assert {
        key: await get_server_name(pool.pick(key.encode())) for key in KEYS
    } == await get_key_owners(pool)


@requires_unix_sockets
async def test_pick_is_deterministic_across_processes_and_list_orders(tmp_path, monkeypatch):
    script = f"""if True:
        import pipeclient, trio
        async def main():
            async with pipeclient.connect_pool(["unix://b", "unix://a"]) as pool:
                print([(await pool.pick(key).call(b"", type={RECORD})).body for key in {KEYS}])
        trio.run(main)
    """
    monkeypatch.chdir(tmp_path)
    async with (
        create_recording_server(b"a").listen("unix://a") as a,
        create_recording_server(b"b").listen("unix://b") as b,
        connect_pool([a, b]) as pool,
    ):
        completed = await trio.run_process([sys.executable, "-c", script], capture_stdout=True)
        assert completed.stdout.decode().strip() == str(list((await get_key_owners(pool)).values()))


@requires_unix_sockets
async def test_a_draining_server_keeps_its_keys_in_order_and_gets_no_other_requests(
    start_server, autojump_clock
):
    servers = {b"a": await start_server("a"), b"b": await start_server("b")}
    async with connect_pool(["unix://a", "unix://b"]) as pool:
        client = pool.pick("key")
        draining_server = servers.pop(await get_server_name(client))
        [(name, remaining_server)] = servers.items()
        await client.send(b"first", **create_delay_options(5))
        await trio.sleep(1)
        draining_server.stop()
        await trio.sleep(1)
        second = await client.send(b"second", type=RECORD)
        assert {await get_server_name(pool) for _ in range(4)} == {name}
        assert (trio.current_time(), b"second" in remaining_server.handled_bodies) == (2, False)
        assert (await client.receive(second)).body == name
        assert trio.current_time() == 5


@requires_unix_sockets
async def test_requests_queued_for_a_draining_server_run_after_its_in_flight_calls(
    start_server, nursery, autojump_clock
):
    async def replace_server():
        await trio.sleep(1)
        draining_server.stop()
        await start_server("b")

    draining_server = await start_server("a")
    async with connect_pool(["unix://a", "unix://b"], limits=Limits(max_in_flight=1)) as pool:
        first = await pool.send(b"", **create_delay_options(8))
        nursery.start_soon(replace_server)
        assert (await get_server_name(pool), trio.current_time()) == (b"b", 8)
        assert (await pool.receive(first)).body == b"a"


@requires_unix_sockets
async def test_address_function_is_polled_and_a_removed_server_completes_its_calls(
    start_server, autojump_clock
):
    old, _ = await start_server("old"), await start_server("new")
    addresses = ["unix://old"]
    async with connect_pool(lambda: addresses) as pool:
        slow_id = await pool.send(b"", **create_delay_options(8))
        addresses = ["unix://new"]
        await trio.sleep(6)
        assert await get_server_name(pool) == b"new"
        assert (await pool.receive(slow_id)).body == b"old"
        await trio.sleep(1)
        assert not old.peers


async def test_removed_server_keeps_its_keys_until_it_has_replied(networks, autojump_clock):
    addresses = networks[:1]
    async with connect_pool(lambda: addresses) as pool:
        await pool.send(b"", **create_delay_options(8))
        addresses = networks[1:]
        await trio.sleep(6)
        ids = [await pool.pick(key).send(b"", type=RECORD) for key in KEYS]
        await trio.sleep(1)
        assert (
            0
            < len(networks[1].server.handled_bodies + networks[2].server.handled_bodies)
            < len(KEYS)
        )
        assert {(await pool.receive(id)).body for id in ids} == {b"1", b"2"}


async def test_requests_are_rerouted_from_a_server_removed_during_its_first_connect(
    networks, autojump_clock
):
    networks[0].latency, addresses = 100, networks[:1]
    async with connect_pool(lambda: addresses, lazy=True) as pool:
        await wait_all_tasks_blocked()
        addresses = networks[1:2]
        ids = [await target.send(b"", type=RECORD) for target in [pool, *map(pool.pick, KEYS)]]
        assert {(await pool.receive(id)).body for id in ids} == {b"1"}
        assert trio.current_time() == 5


@requires_unix_sockets
@pytest.mark.parametrize(
    "failing_resolver", [lambda: 1 / 0, list, lambda: ["?"], trio.sleep_forever]
)
async def test_failing_address_function_keeps_the_servers_and_is_retried(
    start_server, failing_resolver, caplog, autojump_clock
):
    await start_server("old"), await start_server("new")
    resolvers = [lambda: ["unix://old"], failing_resolver]
    async with connect_pool(lambda: resolvers.pop(0)() if resolvers else ["unix://new"]) as pool:
        await trio.sleep(6)
        assert await get_server_name(pool) == b"old"
        await trio.sleep(20)
        assert await get_server_name(pool) == b"new"
    assert "keeping the pool's servers" in caplog.text


async def test_first_address_function_call_is_limited_by_connect_timeout(autojump_clock):
    with trio.fail_after(60), pytest.raises(ConnectFailed, match="timed out after 3 s"):
        async with connect_pool(trio.sleep_forever, connect_timeout=3):
            pass


async def test_stream_function_keeps_its_identity_when_the_list_changes(networks, autojump_clock):
    addresses = networks[:2]
    async with connect_pool(lambda: addresses) as pool:
        addresses = networks[1:]
        await trio.sleep(6)
        assert {await get_server_name(pool) for _ in range(4)} == {b"1", b"2"}
        assert len(networks[1].connect_times) == 1


async def test_keys_do_not_depend_on_when_a_stream_function_was_added(
    pool, networks, autojump_clock
):
    addresses = networks[:2]
    async with connect_pool(lambda: addresses) as extended_pool:
        addresses = networks
        await trio.sleep(6)
        assert await get_key_owners(extended_pool) == await get_key_owners(pool)


async def test_an_address_function_cannot_change_the_scheme(networks, caplog, autojump_clock):
    addresses = networks[:1]
    async with (
        create_recording_server().listen("udp://127.0.0.1:0") as datagrams,
        connect_pool(lambda: addresses) as pool,
    ):
        addresses = [datagrams]
        await trio.sleep(6)
        assert await get_server_name(pool) == b"0"
    assert "scheme cannot change" in caplog.text


async def test_closing_pool_connects_to_no_new_server(networks, autojump_clock):
    addresses = networks[:1]
    with pytest.raises(ConnectionLost, match="1 unconfirmed"):
        async with connect_pool(lambda: addresses) as pool:
            await pool.notify(b"", type=RECORD)
            addresses = networks[1:2]
            networks[0].disconnect("silence")
    assert trio.current_time() > 5
    assert networks[1].connect_times == []


async def test_a_stateful_layout_cannot_be_pooled(networks):
    layout = Layout([Length(1, "body"), Id(1)], stateful=True)
    with pytest.raises(ValueError, match="cannot be pooled"):
        async with connect_pool(networks, layout=layout):
            pass


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ([[]], ValueError, "no addresses"),
        ([["127.0.0.1:1"], 0], ValueError, "connections"),
        ([["tls://127.0.0.1:1", "127.0.0.1:1"]], ValueError, "cannot mix"),
    ],
)
async def test_invalid_arguments_are_rejected(arguments, error, text):
    with pytest.raises(error, match=text):
        async with connect_pool(*arguments):
            pass


def test_connect_pool_rejects_a_single_address():
    with pytest.raises(TypeError, match="list of addresses"):
        pipeclient.connect_pool("127.0.0.1:1")
