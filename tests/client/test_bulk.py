"""`call_many`, `map`, and their adaptive concurrency limit."""

import itertools
import tracemalloc
from collections import Counter

import pytest
import trio
from client_adapters import connect, connect_pool, exempt, on_all_clients
from clients import (
    AsyncIteratorAdapter,
    create_numbered_bodies,
    get_bodies,
    get_retained_counts,
    open_test_client,
)
from raw_peers import CANCEL, REQUEST, open_scripted_server
from trio.testing import wait_all_tasks_blocked

from pipeclient import (
    ClientClosed,
    ConnectionLost,
    Limits,
    Message,
    MessageTooLarge,
    Observer,
    RemoteError,
    RequestCancelled,
)
from pipeclient.reactor.socket_transport import SocketTransport
from server_stub import ECHO, FAIL, SEQUENCE, SLEEP, in_memory, reference

pytestmark = on_all_clients

QUEUED, MIRROR = 100, 101


async def yield_with_delay(items, delay):
    for item in items:
        await trio.sleep(delay)
        yield item


async def call_many(client, items, **options):
    return await client.call_many(items, **options)


async def call_map(client, items, **options):
    async with client.map(items, **options) as results:
        return [reply async for _, reply in results]


async def call_map_async(client, items, **options):
    return await call_map(client, AsyncIteratorAdapter(items), **options)


parametrize_bulk_calls = pytest.mark.parametrize("bulk_call", [call_many, call_map, call_map_async])
parametrize_sources = pytest.mark.parametrize("source", [iter, AsyncIteratorAdapter])


@pytest.fixture(autouse=True)
def register_queued_route(server):
    @server.route(QUEUED)
    async def handle_serially(request):
        await trio.sleep(float(request.body))
        return request.body


@parametrize_bulk_calls
@pytest.mark.parametrize("count", [0, 1, 3000])
async def test_replies_on_a_socket_match_their_bodies(bulk_call, count, tcp_client):
    assert get_bodies(
        await bulk_call(tcp_client, iter(create_numbered_bodies(count)))
    ) == create_numbered_bodies(count)
    assert get_retained_counts(tcp_client) == (0, 0)


@parametrize_bulk_calls
async def test_requests_overlap_and_replies_keep_their_order(bulk_call, client, autojump_clock):
    assert get_bodies(await bulk_call(client, [b"3", b"1", b"2"], type=SLEEP)) == [b"3", b"1", b"2"]
    assert trio.current_time() == 3


@parametrize_bulk_calls
async def test_source_may_reuse_one_buffer(bulk_call, client):
    def reuse_buffer(buffer):
        for body in create_numbered_bodies(100):
            buffer[:] = body
            yield buffer

    assert get_bodies(await bulk_call(client, reuse_buffer(bytearray()))) == create_numbered_bodies(
        100
    )


@pytest.mark.parametrize("bulk_call", [call_many, call_map])
@pytest.mark.parametrize("shared", [bytearray(), Message(b"")], ids=["buffer", "message"])
async def test_bulk_calls_may_share_one_buffer(bulk_call, shared, client):
    def refill_buffer(body):
        if isinstance(shared, Message):
            shared.body = body
        else:
            shared[:] = body
        return shared

    async def run_bulk_call(prefix):
        items = [prefix + body for body in create_numbered_bodies(100)]
        assert get_bodies(await bulk_call(client, map(refill_buffer, items))) == items

    async with trio.open_nursery() as nursery:
        nursery.start_soon(run_bulk_call, b"a")
        nursery.start_soon(run_bulk_call, b"b")


@parametrize_bulk_calls
async def test_message_overrides_the_options_of_its_bulk_call(bulk_call, server, client):
    @server.route(MIRROR)
    async def echo_headers(request):
        return Message(b"", headers=request.headers)

    items = [b"", Message(b"", headers={"b": "own"}), Message(b"", type=ECHO)]
    replies = await bulk_call(client, items, type=MIRROR, headers={"a": "all", "b": "all"})
    assert [(reply.type, reply.headers) for reply in replies] == [
        (MIRROR, {"a": "all", "b": "all"}),
        (MIRROR, {"a": "all", "b": "own"}),
        (ECHO, {}),
    ]


@parametrize_bulk_calls
async def test_errors_can_be_returned_instead_of_replies(bulk_call, client, autojump_clock):
    items = [Message(b"", type=FAIL), "text", Message(b"9", type=SLEEP), bytes(2**24), b"fine"]
    bulk_results = await bulk_call(client, items, return_errors=True, timeout=1)
    names = ["RemoteError", "TypeError", "RequestTimeout", "MessageTooLarge", "Message"]
    assert [type(result).__name__ for result in bulk_results] == names


@parametrize_bulk_calls
async def test_first_error_is_raised_and_cancels_the_rest(bulk_call, client, autojump_clock):
    items = itertools.chain([Message(b"first", type=FAIL)], itertools.repeat(b"9"))
    with pytest.raises(RemoteError, match="first"):
        await bulk_call(client, items, type=SLEEP)
    assert (get_retained_counts(client), trio.current_time()) == ((0, 0), 0)


@pytest.mark.parametrize("before", [0, 2])
@pytest.mark.parametrize("after", [bytes(500), Message(bytes(500))], ids=["bytes", "message"])
async def test_call_many_sends_nothing_after_an_oversized_item(before, after, mock_clock):
    server = reference(limits=Limits(max_frame=1000))
    async with server.listen() as address, connect(address) as client:
        sent = client.statistics().bytes_sent
        with pytest.raises(MessageTooLarge):
            await client.call_many([*create_numbered_bodies(before), bytes(1000), after])
        assert client.statistics().bytes_sent - sent < 500


@parametrize_sources
@pytest.mark.parametrize("ordered", [True, False])
async def test_map_ends_when_its_client_is_closed(source, ordered, server, autojump_clock):
    async def run_bulk_call(client):
        with trio.fail_after(100), pytest.raises(ClientClosed):
            await call_map(
                client, source([b"5"] * 100), ordered=ordered, return_errors=True, type=SLEEP
            )

    async with trio.open_nursery() as nursery:
        with trio.move_on_after(1e-3):
            async with open_test_client(server) as client:
                nursery.start_soon(run_bulk_call, client)
                await trio.sleep_forever()


@parametrize_sources
async def test_map_raises_an_error_that_prevents_an_item_from_starting(
    source, client, autojump_clock
):
    with trio.fail_after(100), pytest.raises(TypeError):
        await call_map(client, source([Message(b"")]), headers="not a mapping")


@parametrize_sources
async def test_map_of_one_item_at_a_time_uses_the_whole_pool(source, server, autojump_clock):
    async with in_memory(server) as open_stream, connect_pool([open_stream], connections=2) as pool:
        await wait_all_tasks_blocked()
        replies = await call_map(pool, source([b""] * 20), concurrency=1, type=SEQUENCE)
    assert set(Counter(get_bodies(replies)).values()) == {2}


@parametrize_bulk_calls
@pytest.mark.parametrize("observer", [None, Observer()], ids=["plain", "observed"])
async def test_bulk_call_consumes_one_item_past_a_full_window(
    bulk_call, observer, client_backend, autojump_clock
):
    counter, limits = itertools.count(), Limits(max_in_flight=2, idle_timeout=0)
    async with open_scripted_server(limits=limits, observer=observer) as (client, _):
        with trio.move_on_after(1):
            await bulk_call(client, (b"" for _ in counter))
    # Two are written, one is queued, and one is consumed but not yet queued. A blocking `map`
    # consumes an item only when it can queue it.
    is_blocking_map = client_backend == "blocking" and bulk_call is not call_many
    assert next(counter) == (3 if is_blocking_map else 4)


@pytest.mark.pure_only("it replaces a method of a compiled class")
@pytest.mark.parametrize("observer", [None, Observer()], ids=["plain", "observed"])
async def test_items_are_batched_into_shared_writes(observer, address, monkeypatch, mock_clock):
    def try_send(transport, parts):
        writes[transport] += 1
        return original_try_send(transport, parts)

    writes, original_try_send = Counter(), SocketTransport._send
    monkeypatch.setattr(SocketTransport, "_send", try_send)
    async with connect(address, observer=observer) as client:
        await client.call_many(create_numbered_bodies(2000))
    assert max(writes.values()) < 200


@parametrize_bulk_calls
async def test_cancelled_bulk_call_releases_its_share_of_the_concurrency_limit(
    bulk_call, autojump_clock
):
    async with open_scripted_server() as (client, peer):
        for _ in range(2):
            with trio.move_on_after(1):
                await bulk_call(client, itertools.repeat(b""))
            assert [frame.kind for frame in await peer.arrived()] == [REQUEST] * 16 + [CANCEL] * 16
            assert get_retained_counts(client) == (0, 0)


@parametrize_bulk_calls
async def test_every_item_ends_when_the_connection_is_lost(bulk_call, nursery, autojump_clock):
    async def close_connection():
        await peer.echo(await peer.read())
        await peer.stream.aclose()

    async with open_scripted_server() as (client, peer):
        nursery.start_soon(close_connection)
        bulk_results = await bulk_call(client, create_numbered_bodies(100), return_errors=True)
    assert [type(result) for result in bulk_results] == [Message] + [ConnectionLost] * 99
    assert not bulk_results[-1].maybe_ran


@pytest.mark.parametrize("one_body", [b"abc", "abc", bytearray(b"abc")])
async def test_call_many_with_a_single_body_raises_a_descriptive_error(one_body, client):
    with pytest.raises(TypeError, match="many bodies"):
        await client.call_many(one_body)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"concurrency": 0}, ValueError, "concurrency"),
        ({"request": b""}, TypeError, "request must be a function"),
        ({"timeout": -1}, ValueError, "timeout"),
        ({"items": 5}, TypeError, "not iterable"),
    ],
)
async def test_invalid_map_arguments_raise_a_descriptive_error(options, error, text, client):
    with pytest.raises(error, match=text):
        await call_map(client, **{"items": [b""], **options})


@parametrize_bulk_calls
@pytest.mark.parametrize(("runs", "seconds"), [(1, b"0.5"), (1, b"0.05"), (30, b"0.5")])
async def test_slow_steady_server_causes_no_timeout(
    bulk_call, runs, seconds, client, autojump_clock
):
    items, replies = [seconds] * (600 // runs), []

    async def run_bulk_call():
        replies.extend(await bulk_call(client, items, type=QUEUED, timeout=10))

    async with trio.open_nursery() as nursery:
        for _ in range(runs):
            nursery.start_soon(run_bulk_call)
    assert len(replies) == 600
    assert trio.current_time() == pytest.approx(600 * float(seconds))


@parametrize_bulk_calls
async def test_concurrency_limit_increases_at_low_latency_and_decreases_at_high_latency(
    bulk_call, autojump_clock
):
    concurrency_limits = []
    async with open_scripted_server(timeout=100) as (client, peer), trio.open_nursery() as nursery:
        nursery.start_soon(bulk_call, client, itertools.repeat(b""))
        for delay in [1] * 8 + [26] * 2:
            requests = await peer.arrived()
            concurrency_limits.append(len(requests))
            await trio.sleep(delay)
            await peer.echo(*requests)
        nursery.cancel_scope.cancel()
    assert concurrency_limits[:9] == sorted(concurrency_limits[:9])
    assert (concurrency_limits[0], concurrency_limits[8], concurrency_limits[9]) == (16, 1024, 16)


@parametrize_bulk_calls
async def test_timeout_starts_when_the_item_is_consumed(bulk_call, server, autojump_clock):
    async with open_test_client(server, limits=Limits(max_in_flight=1)) as client:
        assert len(await bulk_call(client, [b"1"] * 40, type=SLEEP, timeout=2.5)) == 40


@parametrize_bulk_calls
async def test_infinite_bulk_call_starves_no_other(bulk_call, client, autojump_clock):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(
            lambda: bulk_call(client, itertools.repeat(b"0.5"), type=QUEUED, timeout=10)
        )
        await trio.sleep(20)
        with trio.fail_after(100):
            assert get_bodies(
                await bulk_call(client, create_numbered_bodies(20))
            ) == create_numbered_bodies(20)
        nursery.cancel_scope.cancel()


@parametrize_sources
async def test_map_pairs_items_with_replies_as_they_complete(source, client, autojump_clock):
    items = source([3, 1, 2])
    async with client.map(items, b"%d".__mod__, ordered=False, type=SLEEP) as results:
        seen = [(item, int(reply.body), trio.current_time()) async for item, reply in results]
    assert seen == [(1, 1, 1), (2, 2, 2), (3, 3, 3)]


@exempt("blocking", reason="its source runs on the calling thread, so a reply waits for it")
async def test_slow_source_does_not_delay_completed_replies(client, autojump_clock):
    async with client.map(yield_with_delay(create_numbered_bodies(3), delay=10)) as results:
        assert [trio.current_time() async for _ in results] == [10, 20, 30]


@exempt("blocking", reason="its source runs on the calling thread, so a reply waits for it")
async def test_blocking_source_does_not_delay_completed_replies(tcp_client, mock_clock):
    consumed = []

    def generate_with_blocking():
        for body in create_numbered_bodies(100):
            mock_clock.jump(0.1)
            consumed.append(body)
            yield body

    async with tcp_client.map(generate_with_blocking()) as results:
        await anext(results)
        assert len(consumed) < 16


@parametrize_sources
@pytest.mark.parametrize("ordered", [True, False])
async def test_map_reads_ahead_at_most_concurrency_items(
    source, ordered, client, client_backend, autojump_clock
):
    counter = itertools.count()
    async with client.map(source(counter), b"%d".__mod__, 5, ordered) as results:
        await wait_all_tasks_blocked()
        await anext(results)
        await wait_all_tasks_blocked()
    # A blocking `map` consumes items only while the caller asks for a result.
    assert next(counter) == (5 if client_backend == "blocking" else 6)


class FalsyError(Exception):
    def __len__(self):
        return 0


@parametrize_sources
@pytest.mark.parametrize("invalid_item", ["source", "request"])
@pytest.mark.parametrize("error_type", [ValueError, FalsyError])
async def test_map_propagates_the_source_error_unchanged(source, invalid_item, error_type, client):
    error, seen = error_type(), []

    def validate_body(body):
        if body == b"3":
            raise error
        return body

    items = (
        map(validate_body, create_numbered_bodies(9))
        if invalid_item == "source"
        else create_numbered_bodies(9)
    )
    async with client.map(source(items), validate_body, return_errors=True) as results:
        try:
            async for item, _ in results:
                seen.append(item)
        except error_type as caught:
            seen.append(caught)
    assert seen == [*create_numbered_bodies(3), error]


async def test_call_many_raises_the_error_of_its_source_and_cancels(client, autojump_clock):
    with pytest.raises(ZeroDivisionError):
        await client.call_many((b"%d" % (9 // n) for n in (1, 1, 0)), type=SLEEP)
    assert get_retained_counts(client) == (0, 0)


@parametrize_sources
async def test_exiting_a_map_early_cancels_the_remaining_items(source, client, autojump_clock):
    async with client.map(source(create_numbered_bodies(100)), type=SLEEP) as results:
        await anext(results)
    assert (get_retained_counts(client), trio.current_time()) == ((0, 0), 0)
    with pytest.raises(RequestCancelled):
        await anext(results)


async def test_cancelling_one_wait_loses_no_result(client, autojump_clock):
    async with client.map([b"2"], type=SLEEP) as results:
        with trio.move_on_after(1):
            await anext(results)
        assert [item async for item, _ in results] == [b"2"]


async def test_map_can_consume_another_map_and_nest_bulk_calls(client):
    async with (
        client.map(create_numbered_bodies(200)) as first,
        client.map(first, lambda pair: pair[1].body) as second,
    ):
        replies = [(await client.call_many([reply.body]))[0] async for _, reply in second]
    assert get_bodies(replies) == create_numbered_bodies(200)


@parametrize_sources
async def test_map_memory_usage_is_constant(source, tcp_client):
    tracemalloc.start()
    try:
        items = source(bytes(100) for _ in range(12_000))
        async with tcp_client.map(items, concurrency=64) as results:
            count = 0
            async for _ in results:
                count += 1
                if count == 2000:
                    baseline_bytes = tracemalloc.get_traced_memory()[0]
            growth_bytes = tracemalloc.get_traced_memory()[0] - baseline_bytes
    finally:
        tracemalloc.stop()
    assert growth_bytes < 10_000 * 16


@parametrize_sources
@pytest.mark.parametrize("concurrency", [1, 8])
async def test_map_retains_no_yielded_reply(concurrency, source, tcp_client):
    size = 2**18
    tracemalloc.start()
    try:
        items = source(bytes(size) for _ in range(200))
        async with tcp_client.map(items, concurrency=concurrency) as results:
            async for _ in results:
                pass
            retained_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert retained_bytes < 6 * size


async def test_blocking_consumer_causes_no_timeout(client, mock_clock):
    seen = []
    async with client.map(create_numbered_bodies(1000), timeout=10) as results:
        await wait_all_tasks_blocked()
        async for _, reply in results:
            seen.append(reply)
            if len(seen) == 1:
                in_flight = await client.send(b"beside", timeout=10)
            mock_clock.jump(0.1)
    assert get_bodies([*seen, await client.receive(in_flight)]) == [
        *create_numbered_bodies(1000),
        b"beside",
    ]


async def test_waiting_bulk_calls_are_not_all_woken_for_each_free_slot(client, autojump_clock):
    class StepCounter(trio.abc.Instrument):
        count = 0

        def before_task_step(self, task):
            self.count += 1

    async def measure_steps_per_run(runs):
        trio.lowlevel.add_instrument(steps := StepCounter())
        async with trio.open_nursery() as nursery:
            for _ in range(runs):
                nursery.start_soon(lambda: client.call_many([b"5"], type=SLEEP, timeout=10))
        trio.lowlevel.remove_instrument(steps)
        return steps.count / runs

    assert await measure_steps_per_run(1600) < 2 * await measure_steps_per_run(100)


async def test_slow_replies_decrease_the_shared_concurrency_limit(autojump_clock):
    concurrency_limits = []
    async with open_scripted_server(timeout=100) as (client, peer), trio.open_nursery() as nursery:
        for _ in range(4):
            nursery.start_soon(client.call_many, itertools.repeat(b""))
        for delay in [1] * 4 + [26] * 3:
            requests = await peer.arrived()
            concurrency_limits.append(len(requests))
            await trio.sleep(delay)
            await peer.echo(*requests)
        nursery.cancel_scope.cancel()
    assert max(concurrency_limits) > 4 * 16
    assert concurrency_limits[-1] == 16
