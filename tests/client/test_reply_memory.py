"""Replies that the application has not consumed are bounded in bytes."""

import gc
import tracemalloc

import pytest
import trio
from client_adapters import exempt, on_all_clients
from clients import AsyncIteratorAdapter, create_numbered_bodies, get_bodies, open_test_client
from raw_peers import ITEM, REPLY, open_scripted_server, pack_frame
from trio.testing import wait_all_tasks_blocked

from pipeclient import ConnectionLost, Limits, Message, PipeError
from pipeclient.client import results
from server_stub import SEQUENCE

pytestmark = on_all_clients

PAGE, HEADER_PAGE, BARRIER, SLOW_PAGE, ITEMS = range(100, 105)
PAGE_SIZE, PAGE_LIMIT = 10_000, 20
LIMITS = Limits(max_buffer=PAGE_LIMIT * PAGE_SIZE)


@pytest.fixture
def handled(server):
    """The bodies of the requests whose handlers have started."""
    bodies, barrier = [], trio.Event()

    @server.route(PAGE, order="none")
    async def get_page(request):
        bodies.append(request.body)
        if request.body == b"slow":
            await trio.sleep(5)
        return bytes(PAGE_SIZE)

    @server.route(HEADER_PAGE)
    async def get_headers(request):
        bodies.append(request.body)
        return Message(b"", headers={f"{number}": "" for number in range(40)})

    @server.route(BARRIER, order="none")
    async def wait_for_all(request):
        bodies.append(request.body)
        if bodies.count(b"poll") == 300:
            barrier.set()
        await barrier.wait()

    @server.route(SLOW_PAGE)
    async def get_page_slowly(request):
        await trio.sleep(0.12)
        return bytes(PAGE_SIZE)

    return bodies


@pytest.mark.parametrize("type", [PAGE, HEADER_PAGE])
async def test_slow_callback_bounds_the_replies_held(type, server, handled, autojump_clock):
    backlogs = []

    async def on_reply(_):
        backlogs.append(len(handled) - len(backlogs))
        await trio.sleep(0.01)

    async with open_test_client(server, limits=LIMITS) as client:
        for body in create_numbered_bodies(100):
            await client.submit(body, on_reply, type=type)
    assert len(backlogs) == 100
    assert PAGE_LIMIT / 2 <= max(backlogs) <= PAGE_LIMIT + 2


async def test_slow_server_does_not_accumulate_large_requests(server, handled, autojump_clock):
    in_flight_counts = []
    async with open_test_client(server, limits=LIMITS) as client:
        for _ in range(200):
            await client.submit(b"", bool, type=SLOW_PAGE)
            in_flight_counts.append(client.statistics().in_flight)
    assert max(in_flight_counts[100:]) <= PAGE_LIMIT + 2


async def test_concurrent_senders_are_paced(server, handled, autojump_clock):
    release = trio.Event()
    async with open_test_client(server, limits=LIMITS) as client, trio.open_nursery() as nursery:
        for _ in range(60):
            nursery.start_soon(lambda: client.submit(b"", lambda _: release.wait(), type=PAGE))
        await trio.sleep(2)
        stalled_count = len(handled)
        release.set()
    assert stalled_count <= PAGE_LIMIT + 2
    assert len(handled) == 60


async def test_paced_requests_keep_call_order(server, handled, autojump_clock):
    async with open_test_client(server, limits=LIMITS) as client, trio.open_nursery() as nursery:
        for index, body in enumerate(create_numbered_bodies(60)):
            args = (body, lambda _: trio.sleep(0.1)) if index % 3 else (body,)
            method = client.submit if index % 3 else client.call
            nursery.start_soon(lambda method=method, args=args: method(*args, type=HEADER_PAGE))
            await wait_all_tasks_blocked()
    assert handled == create_numbered_bodies(60)


async def test_callback_makes_requests_while_senders_are_paced(server, handled, autojump_clock):
    replies = []

    async def on_reply(_):
        await client.submit(b"", replies.append, type=PAGE)
        replies.append(await client.call(b"", type=PAGE))

    async with open_test_client(server, limits=LIMITS) as client:
        for _ in range(60):
            await client.submit(b"", on_reply, type=PAGE)
    assert len(replies) == 120


@pytest.mark.parametrize("page_count", [0, 50])
@pytest.mark.parametrize("method", ["send", "submit"])
async def test_long_polls_all_start(method, page_count, server, handled, autojump_clock):
    async with open_test_client(server, limits=LIMITS) as client:
        for body, type in [(b"", PAGE)] * page_count + [(b"poll", BARRIER)] * 300:
            await getattr(client, method)(body, *[bool] * (method == "submit"), type=type)
    assert handled.count(b"poll") == 300
    assert trio.current_time() < (10 if page_count else 1)


async def test_window_grows_with_small_replies_and_resets_when_idle(autojump_clock):
    async def send_requests(count):
        for _ in range(count):
            await client.send(b"")

    async with open_scripted_server() as (client, peer), trio.open_nursery() as nursery:
        for batch_sizes in ([16, 128, 156], [16, 4]):
            nursery.start_soon(send_requests, sum(batch_sizes))
            for batch_size in batch_sizes:
                requests = await peer.arrived()
                assert len(requests) == batch_size
                await peer.echo(*requests)
            await trio.sleep(3)


async def test_send_stops_at_the_limit_of_stored_bytes(client, handled, monkeypatch):
    monkeypatch.setattr(results, "MAX_STORED_BYTES", 50 * PAGE_SIZE)
    with pytest.raises(PipeError, match="receive or cancel") as caught:
        for _ in range(200):
            await client.send(b"", type=PAGE)
    await client.drain()
    assert not caught.value.maybe_ran
    assert 48 <= client.statistics().unreceived == len(handled) <= 50
    assert (await client.call(b"", type=SEQUENCE)).body == b"1"


@pytest.mark.parametrize("type", [PAGE, HEADER_PAGE])
@pytest.mark.parametrize("ordered", [True, False])
async def test_map_bounds_its_unread_replies(ordered, type, server, handled, autojump_clock):
    backlogs = []
    async with (
        open_test_client(server, limits=LIMITS) as client,
        client.map(create_numbered_bodies(100), ordered=ordered, type=type) as pairs,
    ):
        async for _ in pairs:
            await trio.sleep(1)
            backlogs.append(len(handled) - len(backlogs))
    assert len(backlogs) == 100
    assert PAGE_LIMIT / 2 <= max(backlogs) <= PAGE_LIMIT + 2


@pytest.mark.parametrize("wrap_source", [list, AsyncIteratorAdapter])
@exempt("blocking", reason="its map takes no async iterable")
async def test_map_bounds_the_replies_behind_a_slow_item(
    wrap_source, server, handled, autojump_clock
):
    bodies = [b"slow", *create_numbered_bodies(100)]
    async with (
        open_test_client(server, limits=LIMITS) as client,
        client.map(wrap_source(bodies), type=PAGE) as pairs,
    ):
        await trio.sleep(4)
        assert len(handled) <= PAGE_LIMIT + 2
        assert [item async for item, _ in pairs] == bodies


@pytest.mark.parametrize("headers", [{}, {"a": "b", "c": "d"}])
async def test_backlog_of_tiny_items_is_compact_and_complete(headers, server, autojump_clock):
    bodies = create_numbered_bodies(4000)

    @server.route(ITEMS)
    async def generate_items(request):
        await trio.sleep(1)
        for body in bodies:
            yield Message(body, type=7, headers=headers)

    async with (
        open_test_client(server, limits=Limits(max_buffer=100_000)) as client,
        client.stream(b"", type=ITEMS) as items,
    ):
        tracemalloc.start()
        try:
            await trio.sleep(2)
            gc.collect()  # Empties the free lists, where the decoded frames' tuples stay traced.
            snapshot = tracemalloc.take_snapshot()
        finally:
            tracemalloc.stop()
        assert client.statistics().unreceived == len(bodies)
        received = [(item.id, item.type, item.headers, item.body) async for item in items]
        assert client.statistics().unreceived == 0
    assert received == [(1, 7, headers, body) for body in bodies]
    patterns = ["*/pipeclient/client/*", "*/pipeclient/wire/*", "*/pipeclient/message.py"]
    traces = snapshot.filter_traces([tracemalloc.Filter(True, each) for each in patterns]).traces
    assert 0 < sum(trace.size for trace in traces) < len(bodies) * (150 if headers else 80)


async def test_items_keep_their_order_while_a_backlog_is_read(autojump_clock):
    bodies = create_numbered_bodies(200)
    frames = [pack_frame(ITEM, 1, body) for body in bodies]
    async with open_scripted_server(limits=Limits(max_buffer=10_000)) as (client, peer):
        async with client.stream(b"") as items:
            await peer.read()
            await peer.send(*frames[:100])
            received = [await anext(items) for _ in range(50)]
            await peer.send(*frames[100:], pack_frame(REPLY, 1))
            received += [await anext(items) for _ in range(60)]
        assert client.statistics().unreceived == 0
    assert get_bodies(received) == bodies[:110]


async def test_headers_count_toward_the_limit_of_queued_pushes(server, autojump_clock):
    @server.route(ITEMS)
    async def push_headers(request):
        for _ in range(20):
            request.peer.push(b"", headers={f"{number}": "" for number in range(20)})

    options = {"limits": Limits(max_buffer=20_000), "on_push": lambda _: trio.sleep(1)}
    async with open_test_client(server, **options) as client:
        with pytest.raises(ConnectionLost, match="on_push cannot keep up"):
            await client.call(b"", type=ITEMS)


async def test_long_polls_start_faster_as_the_silence_lasts(server, autojump_clock):
    start_times, barrier = [], trio.Event()

    @server.route(BARRIER, order="none")
    async def wait_for_all(request):
        start_times.append(trio.current_time())
        if len(start_times) == 2500:
            barrier.set()
        await barrier.wait()

    async with open_test_client(server) as client:
        for _ in range(2500):
            await client.send(b"", type=BARRIER)
    assert sum(time < 1 for time in start_times) <= 21 * 16
    assert start_times[2499] < 3.5


async def test_stall_after_large_replies_does_not_accelerate_requests(server, autojump_clock):
    @server.route(PAGE, order="none")
    async def get_page(request):
        await trio.sleep(int(request.body))
        return bytes(PAGE_SIZE)

    limits = Limits(max_buffer=200 * PAGE_SIZE)
    async with open_test_client(server, limits=limits) as client:
        for _ in range(17):
            await client.submit(b"0", bool, type=PAGE)
        ids = []
        while trio.current_time() < 3:
            ids.append(await client.submit(b"9", bool, type=PAGE))
        for id in ids:
            client.cancel(id)
    assert len(ids) <= 200 + 3 * 320
