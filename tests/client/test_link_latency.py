"""The limits of bulk calls and streams that depend on the link's round-trip time."""

from contextlib import asynccontextmanager
from math import inf

import pytest
import trio
from client_adapters import connect, on_all_clients, trio_only
from clients import AsyncIteratorAdapter
from trio.testing import memory_stream_pair

import server_stub
from pipeclient import Limits, Message
from pipeclient.client import results
from pipeclient.reactor.trio_backend import open_unwrapping_nursery

pytestmark = on_all_clients

SERIAL, ITEMS = 100, 101
MIB = 2**20


async def relay_with_delay(source, destination, delay):
    sender, receiver = trio.open_memory_channel(inf)

    async def read_chunks():
        with sender:
            while data := await source.receive_some(MIB):
                sender.send_nowait((trio.current_time() + delay, data))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(read_chunks)
        try:
            async for delivery_time, data in receiver:
                await trio.sleep_until(delivery_time)
                await destination.send_all(data)
            await destination.send_eof()
        except trio.BrokenResourceError:
            nursery.cancel_scope.cancel()


@asynccontextmanager
async def connect_with_latency(server, round_trip_time, **options):
    async with open_unwrapping_nursery() as nursery:

        async def open_stream():
            client_end, near_end = memory_stream_pair()
            far_end, server_end = memory_stream_pair()
            nursery.start_soon(relay_with_delay, near_end, far_end, round_trip_time / 2)
            nursery.start_soon(relay_with_delay, far_end, near_end, round_trip_time / 2)
            nursery.start_soon(server.serve, server_end)
            return client_end

        async with connect(open_stream, **options) as client:
            yield client
        nursery.cancel_scope.cancel()


def create_server(**options):
    """`produced_sizes` has the frame bytes that each ITEMS stream has yielded."""
    server = server_stub.reference(**options)
    server.produced_sizes = []

    @server.route(SERIAL)
    async def sleep_in_order(request):
        await trio.sleep(float(request.body))

    @server.route(ITEMS, order="none")
    async def stream_forever(request):
        index, item = len(server.produced_sizes), bytes(int(request.body))
        server.produced_sizes.append(0)
        while True:
            server.produced_sizes[index] += len(item) + 20
            yield item

    return server


async def measure_peak_in_flight(client, bulk_call, interval):
    peak_count = 0

    async def sample_in_flight():
        nonlocal peak_count
        while True:
            await trio.sleep(interval)
            peak_count = max(peak_count, client.statistics().in_flight)

    async with open_unwrapping_nursery() as nursery:
        nursery.start_soon(sample_in_flight)
        await bulk_call
        nursery.cancel_scope.cancel()
    return peak_count


async def drain_map(client, items, **options):
    async with client.map(items, **options) as pairs:
        async for _ in pairs:
            pass


@pytest.mark.parametrize("timeout", [30, None])
async def test_bulk_limit_is_1024_on_a_long_link(autojump_clock, timeout):
    async with connect_with_latency(create_server(), 0.05) as client:
        bulk_call = client.call_many([b""] * 4000, timeout=timeout)
        assert await measure_peak_in_flight(client, bulk_call, 0.02) == 1024


@trio_only("the limit is the same on each client, and this takes many timer events")
async def test_quick_items_do_not_make_slower_ones_time_out(autojump_clock):
    items = [b""] * 1500 + [Message(b"0.01", type=SERIAL)] * 3500
    async with connect_with_latency(create_server(), 0.02) as client:
        assert len(await client.call_many(items)) == len(items)


BULK_CALLS = {
    "call_many": lambda client, bodies: client.call_many(bodies),
    "map": drain_map,
    "async_map": lambda client, bodies: drain_map(client, AsyncIteratorAdapter(bodies)),
}


@pytest.mark.parametrize("bulk_call", BULK_CALLS.values(), ids=BULK_CALLS)
async def test_bulk_call_keeps_192_in_flight_beside_other_calls(autojump_clock, bulk_call):
    async def call_forever():
        while True:
            await client.call(b"")

    async with (
        connect_with_latency(create_server(), 0.0005) as client,
        open_unwrapping_nursery() as nursery,
    ):
        nursery.start_soon(call_forever)
        peak_count = await measure_peak_in_flight(client, bulk_call(client, [b""] * 2000), 0.0002)
        nursery.cancel_scope.cancel()
    assert peak_count == 192 + 1


@trio_only("the limit is the same on each client, and this takes many requests")
async def test_bulk_limit_recovers_once_the_other_calls_have_ended(autojump_clock):
    async with (
        connect_with_latency(create_server(), 0.0009) as client,
        open_unwrapping_nursery() as nursery,
    ):
        nursery.start_soon(client.call_many, [b""] * 30_000)
        await trio.sleep(0.002)
        await client.call(b"")
        assert await measure_peak_in_flight(client, trio.sleep(0.09), 0.004) == 192
        assert await measure_peak_in_flight(client, trio.sleep(0.015), 0.001) == 1024


async def test_other_calls_do_not_lower_the_bulk_limit_on_a_slower_link(autojump_clock):
    async with (
        connect_with_latency(create_server(), 0.0015) as client,
        open_unwrapping_nursery() as nursery,
    ):
        nursery.start_soon(client.call_many, [b""] * 4000)
        await trio.sleep(0.002)
        await client.call(b"")
        assert await measure_peak_in_flight(client, trio.sleep(0.006), 0.0005) == 1024


@asynccontextmanager
async def open_stalled_stream(client, item_size=MIB // 4):
    """Read one item, and let the server fill the window."""
    async with client.stream(b"%d" % item_size, type=ITEMS, timeout=None) as items:
        await anext(items)
        await trio.sleep(1)
        yield items


def get_window_mebibytes(server):
    return [size // MIB for size in server.produced_sizes]


@pytest.mark.parametrize(
    ("round_trip_time", "max_buffer", "expected_mebibytes"),
    [(0.005, 32 * MIB, 1), (0.02, 32 * MIB, 16), (0.02, 8 * MIB, 4), (0.02, MIB, 1)],
)
async def test_initial_stream_window(
    autojump_clock, round_trip_time, max_buffer, expected_mebibytes
):
    server, limits = create_server(), Limits(max_buffer=max_buffer)
    async with (
        connect_with_latency(server, round_trip_time, limits=limits) as client,
        open_stalled_stream(client, MIB // 8),
    ):
        assert get_window_mebibytes(server) == [expected_mebibytes]
        assert (await client.call(b"other", timeout=0.05)).body == b"other"


async def test_only_two_streams_at_a_time_have_the_large_window(autojump_clock):
    server, limits = create_server(), Limits(max_buffer=8 * MIB)
    async with (
        connect_with_latency(server, 0.02, limits=limits) as client,
        open_stalled_stream(client),
    ):
        async with open_stalled_stream(client), open_stalled_stream(client):
            pass
        async with open_stalled_stream(client) as items:
            assert get_window_mebibytes(server) == [4, 4, 1, 4]
            for _ in range(40):  # More than two windows.
                assert len((await anext(items)).body) == MIB // 4


@trio_only("the limit is the same on each client, and this takes many items")
async def test_large_window_of_small_items_does_not_make_send_fail(autojump_clock, monkeypatch):
    # Scaled down: a window of 1 MiB has fewer items than the limit, and the large window has more.
    monkeypatch.setattr(results, "MAX_STORED_RESULTS", 15_000)
    limits = Limits(max_buffer=4 * MIB)
    async with (
        connect_with_latency(create_server(), 0.02, limits=limits) as client,
        open_stalled_stream(client, 80),
    ):
        assert client.statistics().unreceived > 15_000
        assert (await client.receive(await client.send(b"sent"))).body == b"sent"
