"""`RetryPolicy`, a pool's failover and ejection, and the order of a key that moves."""

import gc
import tracemalloc
from contextlib import AsyncExitStack

import pytest
import trio
from client_adapters import connect, connect_pool, on_all_clients, trio_only
from clients import collect_stream, expect_remote_error
from networks import RECORD, create_delay_options, create_recording_server, open_network

from pipeclient import (
    Backoff,
    ConnectionLost,
    ErrorCode,
    Observer,
    RemoteError,
    RequestTimeout,
    RetryPolicy,
)
from server_stub import Faults

pytestmark = on_all_clients

OVERLOADED = ErrorCode.OVERLOADED
DISCONNECT, FAIL, FAIL_AFTER_ITEM = 110, 111, 112
RETRY_OVERLOADED = RetryPolicy(codes=[OVERLOADED], backoff=Backoff(1, 8))


class RequestRecorder(Observer):
    def __init__(self):
        self.started_count, self.outcomes = 0, []

    def request_started(self, request):
        self.started_count += 1

    def request_ended(self, request, outcome, duration):
        self.outcomes.append(outcome)


def create_server(name):
    """`server.arrivals` counts the requests that `server.fault_rules` lets through."""
    faults, arrivals = Faults(), RequestRecorder()
    server = create_recording_server(name, faults=faults, observer=arrivals)
    server.fault_rules, server.arrivals = faults, arrivals

    @server.route(DISCONNECT, order="none")
    async def close_connection(request):
        request.peer.close()

    @server.route(FAIL, order="none")
    async def raise_overloaded(request):
        raise RemoteError(OVERLOADED)

    @server.route(FAIL_AFTER_ITEM, order="none")
    async def raise_after_item(request):
        yield b"item"
        raise RemoteError(OVERLOADED)

    return server


@pytest.fixture
async def networks():
    async with AsyncExitStack() as stack:
        servers = [create_server(b"%d" % number) for number in range(3)]
        yield [await stack.enter_async_context(open_network(server)) for server in servers]


@pytest.fixture
def network(networks):
    return networks[0]


@pytest.fixture
async def pool(networks):
    async with connect_pool(networks) as pool:
        await trio.sleep(1)
        yield pool


def get_arrival_counts(networks):
    return [network.server.arrivals.started_count for network in networks]


async def get_server_name(client, **options):
    return (await client.call(b"", type=RECORD, **options)).body


async def find_key(pool, name):
    for key in map(str, range(100)):
        if await get_server_name(pool.pick(key)) == name:
            return key
    raise AssertionError(f"server {name} owns no key")


@pytest.mark.parametrize(("options", "expected"), [({}, 5), ({"retry": RetryPolicy(1)}, 1)])
async def test_max_attempts_caps_resends_after_a_lost_connection(
    network, options, expected, autojump_clock
):
    async with connect(network, **options) as client:
        with pytest.raises(ConnectionLost) as caught:
            await client.call(b"", type=DISCONNECT, idempotent=True)
    assert caught.value.maybe_ran
    assert network.server.arrivals.started_count == expected


async def test_a_handshake_and_on_connect_do_not_reset_the_reconnect_backoff(
    network, autojump_clock
):
    async with connect(network, reconnect=Backoff(1, 64), on_connect=get_server_name) as client:
        for _ in range(5):
            network.disconnect()
            await trio.sleep(0.1)
            await client.wait_connected()
    assert network.connect_times[-1] - network.connect_times[-2] >= 8


async def test_error_codes_are_not_retried_by_default(network, autojump_clock):
    network.server.fault_rules.error(OVERLOADED, times=1)
    async with connect(network) as client:
        error = await expect_remote_error(get_server_name(client, idempotent=True))
    assert (error.code, error.maybe_ran) == (OVERLOADED, False)


async def test_a_listed_code_is_retried_with_backoff_as_one_observed_request(
    network, autojump_clock
):
    network.server.fault_rules.error(OVERLOADED, times=3)
    observer = RequestRecorder()
    async with connect(network, retry=RETRY_OVERLOADED, observer=observer) as client:
        reply = await client.call(b"once", type=RECORD)
        assert 3.5 <= trio.current_time() <= 7
        assert client.statistics().in_flight == 0
    assert (observer.started_count, observer.outcomes) == (1, [reply])
    assert network.server.handled_bodies == [b"once"]


@pytest.mark.parametrize(("idempotent", "expected"), [(False, 1), (True, 5)])
async def test_a_request_that_ran_is_retried_only_if_idempotent(
    network, idempotent, expected, autojump_clock
):
    async with connect(network, retry=RETRY_OVERLOADED) as client:
        error = await expect_remote_error(client.call(b"", type=FAIL, idempotent=idempotent))
    assert error.maybe_ran
    assert network.server.arrivals.started_count == expected


async def test_maybe_ran_covers_earlier_attempts(network, autojump_clock):
    async with connect(network, retry=RETRY_OVERLOADED) as client:
        request_id = await client.send(b"", type=FAIL, idempotent=True)
        await trio.sleep(0.1)
        network.server.fault_rules.error(OVERLOADED)
        assert (await expect_remote_error(client.receive(request_id))).maybe_ran


async def test_a_retry_keeps_the_deadline(network, autojump_clock):
    network.server.fault_rules.error(OVERLOADED, times=1)
    async with connect(network, retry=RETRY_OVERLOADED) as client:
        with pytest.raises(RequestTimeout):
            await client.call(b"", timeout=3, **create_delay_options(2.9))
        assert trio.current_time() == pytest.approx(3, abs=0.01)
        network.server.fault_rules.error(OVERLOADED, times=1)
        assert (await expect_remote_error(client.call(b"", timeout=0.4))).code == OVERLOADED


async def test_a_request_cancelled_during_its_backoff_is_not_sent_again(network, autojump_clock):
    network.server.fault_rules.error(OVERLOADED, times=1)
    async with connect(network, retry=RETRY_OVERLOADED) as client:
        request_id = await client.send(b"", type=RECORD)
        await trio.sleep(0.1)
        client.cancel(request_id)
        await trio.sleep(5)
        assert (client.statistics().in_flight, network.server.handled_bodies) == (0, [])


@pytest.mark.parametrize("delay", [0, 0.1])
@pytest.mark.parametrize("method", ["call", "notify"])
async def test_a_retry_never_follows_a_later_message_on_one_connection(
    network, delay, method, autojump_clock
):
    network.server.fault_rules.error(OVERLOADED, times=1)
    async with connect(network, retry=RETRY_OVERLOADED) as client:
        request_id = await client.send(b"first", type=RECORD)
        await trio.sleep(delay)
        await getattr(client, method)(b"second", type=RECORD)
        error = await expect_remote_error(client.receive(request_id))
    assert (error.code, error.maybe_ran) == (OVERLOADED, False)
    assert network.server.handled_bodies == [b"second"]


async def test_the_budget_bounds_retries(network, autojump_clock):
    retry = RetryPolicy(codes=[OVERLOADED], backoff=Backoff(0.001, 0.001))
    async with connect_pool([network], retry=retry) as pool:
        errors = await pool.call_many([b""] * 200, return_errors=True, type=FAIL, idempotent=True)
    assert {error.code for error in errors} == {OVERLOADED}
    assert 210 <= network.server.arrivals.started_count <= 231


async def test_a_stream_is_retried_only_before_its_first_item(networks, autojump_clock):
    networks[0].server.fault_rules.error(OVERLOADED, times=1)
    async with connect_pool(networks[:1], retry=RETRY_OVERLOADED) as pool:
        await expect_remote_error(collect_stream(pool, type=FAIL_AFTER_ITEM, idempotent=True))
    assert get_arrival_counts(networks) == [1, 0, 0]


async def test_a_pool_moves_an_overloaded_request_at_once(pool, networks, autojump_clock):
    for network in networks[:2]:
        network.server.fault_rules.error(OVERLOADED)
    start_time = trio.current_time()
    replies = await pool.call_many([b""] * 100, type=RECORD)
    assert {reply.body for reply in replies} == {b"2"}
    assert trio.current_time() - start_time < 0.01
    assert pool.statistics().in_flight == 0


@pytest.mark.parametrize(("idempotent", "expected"), [(False, [0, 0, 1]), (True, [1, 1, 1])])
async def test_failover_tries_each_server_once(networks, idempotent, expected, autojump_clock):
    async with connect_pool(networks, connections=2) as pool:
        await trio.sleep(1)
        await expect_remote_error(pool.call(b"", type=FAIL, idempotent=idempotent))
    assert sorted(get_arrival_counts(networks)) == expected


async def test_a_key_stays_with_an_overloaded_and_ejected_server(pool, networks, autojump_clock):
    client = pool.pick(await find_key(pool, b"0"))
    networks[0].server.fault_rules.error(OVERLOADED, times=10)
    for _ in range(10):
        assert (await expect_remote_error(get_server_name(client))).code == OVERLOADED
    assert await get_server_name(client) == b"0"


@pytest.mark.parametrize("fault", ["error", "drop"])
async def test_a_failing_server_is_ejected_and_probed_back(pool, networks, fault, autojump_clock):
    faults = networks[0].server.fault_rules
    faults.error(ErrorCode.INTERNAL) if fault == "error" else faults.drop()

    async def count_failures():
        options = {"return_errors": True, "timeout": 0.01}
        results = [(await pool.call_many([b""], **options))[0] for _ in range(30)]
        return sum(isinstance(result, Exception) for result in results)

    assert await count_failures() == 5
    await trio.sleep(20)
    assert await count_failures() == 1
    faults.clear()
    await trio.sleep(20)
    assert [await get_server_name(pool) for _ in range(30)].count(b"0") >= 10


async def test_application_errors_eject_no_server(pool, networks, autojump_clock):
    networks[0].server.fault_rules.error(1000)
    results = [(await pool.call_many([b""], return_errors=True))[0] for _ in range(30)]
    assert sum(isinstance(result, RemoteError) for result in results) == 10


async def test_ejection_leaves_a_usable_server(pool, networks, autojump_clock):
    networks[0].server.fault_rules.error(OVERLOADED, times=5)
    for _ in range(30):
        await get_server_name(pool)
    for network in networks[1:]:
        await network.start_outage()
    assert await get_server_name(pool, timeout=0.1) == b"0"


async def test_a_key_moves_only_after_its_pending_requests_end(pool, networks, autojump_clock):
    key = await find_key(pool, b"0")
    await networks[0].start_outage()
    await get_server_name(pool.pick(key))
    slow_id = await pool.pick(key).send(b"", **create_delay_options(20))
    networks[0].is_reachable = True
    await trio.sleep(10)
    handle = pool.pick(key)
    ids = [slow_id, await handle.send(b"", **create_delay_options(5))]
    await trio.sleep(12)  # Only the request that started after the recovery is pending.
    ids.append(await pool.pick(key).send(b"", type=RECORD))
    names = {(await pool.receive(id)).body for id in ids}
    assert names in ({b"1"}, {b"2"})
    assert await get_server_name(handle) == b"0"


@trio_only("the key table is the same for every backend, and the adapters allocate")
async def test_memory_does_not_grow_with_the_number_of_keys(pool, autojump_clock):
    for number in range(1000):
        if number == 100:
            tracemalloc.start()
        await pool.pick(b"%01000d" % number).call(b"")
    gc.collect()
    retained_size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert retained_size < 400_000


@pytest.mark.parametrize(
    "options", [{"max_attempts": 0}, {"codes": 5}, {"codes": ["OVERLOADED"]}, {"backoff": 1}]
)
def test_an_invalid_policy_field_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        RetryPolicy(**options)
