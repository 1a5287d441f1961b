"""Load shedding, and requests that expire before the server has read them."""

import random
import time

import pytest
import trio
from clients import open_test_client
from networks import open_network
from raw_peers import HEARTBEAT, REPLY, REQUEST, open_raw_client, pack_frame
from trio.testing import MockClock

import pipeclient
import server_stub
from pipeclient import ErrorCode, RemoteError, RequestTimeout

SERVICE_TIME = 0.02
CLOCK, PING, PONG = 1, 2, 3


async def offer_load(client, rate, duration, type_count=1):
    """Call at `rate` a second. Return each call's start time and result, in order."""
    results = []

    async def call_once(index):
        results.append(record := [trio.current_time() - start_time, None])
        try:
            record[1] = await client.call(b"%d" % index, type=index % type_count, timeout=1)
        except pipeclient.PipeError as error:
            record[1] = error

    start_time = trio.current_time()
    async with trio.open_nursery() as nursery:
        for index in range(int(rate * duration)):
            await trio.sleep_until(start_time + index / rate)
            nursery.start_soon(call_once, index)
    return results


def create_server(get_duration=lambda: SERVICE_TIME):
    server, started, finish_times = server_stub.Server(), [], []

    @server.route(0)
    async def handle(request):
        started.append(int(request.body))
        await trio.sleep(get_duration())
        finish_times.append(trio.current_time())

    return server, started, finish_times


@pytest.mark.parametrize("load", [1.2, 3, 10])
@pytest.mark.parametrize("distribution", ["constant", "exponential"])
async def test_goodput_stays_above_80_percent_of_capacity(load, distribution, autojump_clock):
    rng = random.Random(1)
    durations = {"constant": lambda: SERVICE_TIME, "exponential": lambda: rng.expovariate(50)}
    server, started, _ = create_server(durations[distribution])
    async with open_test_client(server) as client:
        results = await offer_load(client, load / SERVICE_TIME, 12)
    replies = [
        result for start, result in results if 6 <= start < 11 and not isinstance(result, Exception)
    ]
    assert len(replies) > 0.8 * 5 / SERVICE_TIME
    assert started == sorted(started)
    refused = {index for index, (_, each) in enumerate(results) if isinstance(each, RemoteError)}
    assert refused and refused.isdisjoint(started)
    errors = [results[index][1] for index in refused]
    assert {(error.code, error.maybe_ran) for error in errors} == {(ErrorCode.OVERLOADED, False)}


async def test_goodput_of_many_connections_over_a_slow_link(autojump_clock):
    server = server_stub.Server()

    @server.route(0, order=lambda _: "one key")
    async def handle(request):
        await trio.sleep(SERVICE_TIME)

    async with open_network(server) as network:
        network.latency = 0.02
        async with pipeclient.connect_pool([network], connections=20) as pool:
            results = await offer_load(pool, 3 / SERVICE_TIME, 10)
    replies = [
        result for start, result in results if 4 <= start < 9 and not isinstance(result, Exception)
    ]
    assert len(replies) > 0.8 * 5 / SERVICE_TIME


@pytest.mark.server_backends("trio", reason="its threads advance the clock of its own trio.run")
@pytest.mark.parametrize("order", ["connection", "none"])
def test_thread_handlers_refuse_what_they_cannot_finish(order):
    """The handlers advance the clock, so that the result does not depend on the machine."""
    clock, server, started = MockClock(), server_stub.Server(threads=1), []

    @server.route(0, order=order)
    def handle(request):
        started.append(request.time_left())
        clock.jump(0.3)
        time.sleep(0.01)  # The loop sees the new time while the handler is running.

    async def main():
        async with open_test_client(server) as client:
            first = await client.call_many([b""] * 6, return_errors=True, timeout=1)
            started.clear()
            second = await client.call_many([b""] * 6, return_errors=True, timeout=1)
        assert any(isinstance(result, RequestTimeout) for result in first)
        assert not any(isinstance(result, RemoteError) for result in first)
        assert started and min(started) > 0.3
        assert {type(result) for result in second} == {pipeclient.Message, RemoteError}

    trio.run(main, clock=clock)


async def test_nothing_is_refused_before_a_request_has_expired(autojump_clock):
    server, _, _ = create_server()
    async with open_test_client(server) as client:
        ids = [await client.send(b"%d" % index, timeout=1) for index in range(49)]
        assert len([await client.receive(id) for id in ids]) == 49


async def test_shedding_ends_with_the_overload(autojump_clock):
    server, _, _ = create_server()
    async with open_test_client(server) as client:
        await offer_load(client, 3 / SERVICE_TIME, 4)
        await trio.sleep(1.1)
        ids = [await client.send(b"%d" % index, timeout=1) for index in range(49)]
        assert len([await client.receive(id) for id in ids]) == 49


async def test_a_timeout_without_queueing_starts_no_shedding(autojump_clock):
    durations = iter([5, 0.92, 0.01])
    server, _, _ = create_server(durations.__next__)
    async with open_test_client(server) as client:
        with pytest.raises(RequestTimeout):
            await client.call(b"0", timeout=1)
        assert len(await client.call_many([b"1", b"2"], timeout=1)) == 2


def create_sleeping_server():
    """Its handler sleeps for the seconds in the request's body."""
    server = server_stub.Server()

    @server.route(0)
    async def handle(request):
        await trio.sleep(float(request.body))

    return server


async def test_an_overloaded_actor_causes_no_refusal_on_another(autojump_clock):
    server = create_sleeping_server()
    async with open_test_client(server) as overloading, open_test_client(server) as client:
        for _ in range(30):
            await overloading.send(b"0.4", timeout=1)
            await trio.sleep(0.1)
        ids = [await client.send(body, timeout=1) for body in [b"0.75", b"0.01"]]
        assert len([await client.receive(id) for id in ids]) == 2


@pytest.mark.parametrize("slow_timeout", [2, 10])
async def test_one_slow_request_causes_no_refusal(slow_timeout, autojump_clock):
    error_types = set()
    async with open_test_client(create_sleeping_server()) as client:
        ids = [await client.send(b"0.3"), await client.send(b"2", timeout=slow_timeout)]
        for _ in range(400):
            ids.append(await client.send(b"0.001", timeout=1))
            await trio.sleep(0.01)
        for id in ids:
            try:
                await client.receive(id)
            except pipeclient.PipeError as error:
                error_types.add(type(error))
    assert error_types == {RequestTimeout}


@pytest.mark.parametrize("service_time", [SERVICE_TIME, 0.3])
@pytest.mark.parametrize("type_count", [1, 8])
async def test_goodput_of_routes_that_share_an_actor(service_time, type_count, autojump_clock):
    server = server_stub.Server()

    async def handle(request):
        await trio.sleep(service_time)

    for message_type in range(type_count):
        server.route(message_type)(handle)
    async with open_test_client(server) as client:
        results = await offer_load(client, 3 / service_time, 400 * service_time, type_count)
    assert sum(not isinstance(result, Exception) for _, result in results) > 0.8 * 400


@pytest.mark.server_backends("trio", reason="its handler advances the clock of its own trio.run")
def test_goodput_of_keyed_actors_that_saturate_the_loop():
    """Each request has its own actor, so only the loop's queue shows the overload."""
    clock, server, time_left = MockClock(autojump_threshold=0), server_stub.Server(), []

    @server.route(0, order=lambda request: request.body)
    async def compute(request):
        time_left.append(request.time_left())
        clock.jump(SERVICE_TIME)

    async def main():
        async with open_test_client(server) as client:
            for burst_index in range(50):
                for index in range(30):
                    await client.send(b"%d %d" % (burst_index, index), timeout=1)
                await trio.sleep(10 * SERVICE_TIME)

    trio.run(main, clock=clock)
    assert sum(seconds > SERVICE_TIME for seconds in time_left) > 0.9 * len(time_left)


async def test_requests_that_expired_in_a_buffer_are_not_started(autojump_clock):
    server, started, _ = create_server()
    async with open_network(server) as network:
        network.capacity = 4000
        async with pipeclient.connect(network) as client:
            await trio.sleep(1)
            network.connections[0].frozen_until = trio.current_time() + 5
            ids = [await client.send(b"%1000d" % index, timeout=1) for index in range(20)]
            long_timeout_id = await client.send(b"20")
            await client.receive(long_timeout_id)
            for id in ids:
                client.cancel(id)
    assert started == [20]


@pytest.mark.parametrize("answers_ping", [True, False])
async def test_a_caller_whose_clock_stood_still_is_asked_first(answers_ping, autojump_clock):
    server, started, _ = create_server()
    async with open_raw_client(server, extensions=["signals"]) as raw:
        await trio.sleep(30)
        await raw.send(pack_frame(HEARTBEAT, 1, type=CLOCK), pack_frame(REQUEST, 1, b"1", arg=5000))
        ping = await raw.read()
        assert (ping.kind, ping.type, started) == (HEARTBEAT, PING, [])
        if answers_ping:
            await raw.send(pack_frame(HEARTBEAT, 2, type=PONG))
        reply = await raw.read()
        assert (reply.kind == REPLY, started) == (answers_ping, [1] * answers_ping)
