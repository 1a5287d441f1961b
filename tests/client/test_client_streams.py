"""Reading streamed replies, and the credit that bounds the memory of an unread stream."""

import tracemalloc

import pytest
import trio
from client_adapters import on_all_clients
from clients import create_numbered_bodies, get_bodies, get_retained_counts
from raw_peers import CANCEL, CREDIT, ERROR, ITEM, REPLY, STREAM, open_scripted_server, pack_frame
from trio.testing import wait_all_tasks_blocked

from pipeclient import (
    ConnectionLost,
    ErrorCode,
    Limits,
    PipeError,
    ProtocolError,
    RemoteError,
    RequestCancelled,
    RequestTimeout,
)
from pipeclient.client import results

pytestmark = on_all_clients

BLOCKS, TICKS = 100, 101
FRAME, MIB = 2**16, 2**20


@pytest.fixture(autouse=True)
def register_routes(server):
    @server.route(BLOCKS)
    async def stream_blocks(request):
        count, size = map(int, request.body.split())
        for number in range(count):
            yield bytes([number % 256]) * size

    @server.route(TICKS)
    async def stream_ticks(request):
        for body in create_numbered_bodies(5):
            await trio.sleep(20)
            yield body


@pytest.mark.parametrize(("count", "size"), [(0, 0), (3, 0), (3000, 1000), (4, 3 * 2**20)])
async def test_items_arrive_complete_and_in_order(count, size, tcp_client):
    async with tcp_client.stream(b"%d %d" % (count, size), type=BLOCKS) as items:
        received = [item.body async for item in items]
        assert [item async for item in items] == []
    assert received == [bytes([number % 256]) * size for number in range(count)]
    assert get_retained_counts(tcp_client) == (0, 0)


async def test_stream_is_not_limited_by_the_client_timeout(client, autojump_clock):
    async with client.stream(b"", type=TICKS) as items:
        with trio.move_on_after(1):
            await anext(items)
        assert [item.body async for item in items] == create_numbered_bodies(5)


async def test_timeout_is_for_the_whole_stream(client, autojump_clock):
    async with client.stream(b"", type=TICKS, timeout=50) as items:
        assert get_bodies([await anext(items), await anext(items)]) == create_numbered_bodies(2)
        with pytest.raises(RequestTimeout):
            await anext(items)
    assert trio.current_time() == 50


@pytest.mark.parametrize(
    ("final_frame", "error"), [(pack_frame(ERROR, 1, arg=1000), RemoteError), (b"", ConnectionLost)]
)
async def test_error_comes_after_the_items_before_it(final_frame, error, autojump_clock):
    async with open_scripted_server() as (client, peer), client.stream(b"") as items:
        assert (await peer.read()).flags == STREAM
        await peer.send(pack_frame(ITEM, 1, b"0"), pack_frame(ITEM, 1, b"1"), final_frame)
        await peer.stream.aclose()
        await wait_all_tasks_blocked()
        assert get_bodies([await anext(items), await anext(items)]) == create_numbered_bodies(2)
        with pytest.raises(error):
            await anext(items)


async def test_early_exit_cancels_and_discards_unread_items(autojump_clock):
    async with open_scripted_server() as (client, peer):
        async with client.stream(b""):
            await peer.read()
            await peer.send(pack_frame(ITEM, 1) * 3)
            await wait_all_tasks_blocked()
            assert get_retained_counts(client) == (1, 3)
        assert [frame.kind for frame in await peer.arrived()] == [CANCEL]
        await peer.send(pack_frame(ITEM, 1), pack_frame(ERROR, 1, arg=ErrorCode.CANCELLED))
        await wait_all_tasks_blocked()
        assert (get_retained_counts(client), client.statistics().unknown_replies) == ((0, 0), 0)


@pytest.mark.parametrize("final_frame", [b"", pack_frame(REPLY, 1)], ids=["open", "complete"])
async def test_stream_read_after_its_block_is_an_error(final_frame, autojump_clock):
    async with open_scripted_server() as (client, peer):
        async with client.stream(b"") as items:
            await peer.read()
            await peer.send(pack_frame(ITEM, 1, b"unread"), final_frame)
            await wait_all_tasks_blocked()
        with pytest.raises(RequestCancelled):
            await anext(items)


async def test_credit_is_returned_only_for_consumed_items(autojump_clock):
    async with open_scripted_server() as (client, peer), client.stream(b"") as items:
        await peer.read()
        await peer.send(pack_frame(ITEM, 1, bytes(FRAME - 20)) * 16)
        assert await peer.arrived() == []
        for _ in range(16):
            await anext(items)
        frames = await peer.arrived()
        assert {(frame.kind, frame.id) for frame in frames} == {(CREDIT, 1)}
        assert 0 < sum(frame.arg for frame in frames) <= 16 * FRAME


async def measure_window(get_frame_sizes, delay, **limits):
    """Return the server's credit after the client has consumed ten full windows of items."""
    options = {"limits": Limits(idle_timeout=0, **limits)}
    async with open_scripted_server(**options) as (client, peer), client.stream(b"") as items:

        async def send_later(frames):
            await trio.sleep(delay)
            await peer.send(*frames)

        await peer.read()
        credit = MIB
        for _ in range(10):
            sizes = get_frame_sizes(credit)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(send_later, [pack_frame(ITEM, 1, bytes(n - 20)) for n in sizes])
                for _ in sizes:
                    await anext(items)
            credit += sum(frame.arg for frame in await peer.arrived()) - sum(sizes)
    return credit


@pytest.mark.parametrize(
    ("delay", "max_buffer", "window"),
    [(1, 32 * MIB, 8 * MIB), (0, 32 * MIB, MIB), (1, 3 * MIB, 3 * MIB), (1, 1000, MIB)],
)
async def test_window_increases_for_a_starved_reader(delay, max_buffer, window, autojump_clock):
    def get_frame_sizes(credit):
        return [FRAME] * (credit // FRAME)

    assert await measure_window(get_frame_sizes, delay, max_buffer=max_buffer) == window


@pytest.mark.parametrize("first", [128, FRAME])
async def test_window_does_not_increase_for_small_items(first, autojump_clock):
    def get_frame_sizes(credit):
        return [first] + [128] * ((credit - first) // 128)

    assert await measure_window(get_frame_sizes, delay=1) == MIB


async def test_server_that_exceeds_its_credit_causes_a_protocol_error(autojump_clock):
    async with open_scripted_server() as (client, peer), client.stream(b"") as items:
        await peer.read()
        await peer.send(pack_frame(ITEM, 1, bytes(FRAME - 20)) * 100)
        await wait_all_tasks_blocked()
        assert get_retained_counts(client) == (0, 16)
        with pytest.raises(ProtocolError, match="credit"):
            async for _ in items:
                pass


async def test_unread_stream_uses_bounded_memory_while_calls_continue(tcp_client):
    tracemalloc.start()
    try:
        async with tcp_client.stream(b"16384 65536", type=BLOCKS) as items:
            for body in create_numbered_bodies(300):
                assert (await tcp_client.call(body)).body == body
            assert tracemalloc.get_traced_memory()[1] < 5 * 2**20
            assert [(await anext(items)).body[0] for _ in range(50)] == list(range(50))
    finally:
        tracemalloc.stop()


async def test_unread_items_count_as_unreceived(client, monkeypatch, autojump_clock):
    monkeypatch.setattr(results, "MAX_STORED_RESULTS", 5)
    async with client.stream(b"5 1", type=BLOCKS):
        await wait_all_tasks_blocked()
        with pytest.raises(PipeError, match="5 stream items"):
            await client.send(b"")
    assert (await client.receive(await client.send(b"room"))).body == b"room"


async def test_blocking_reader_causes_no_timeout_of_other_requests(client, mock_clock):
    async with client.stream(b"1000 1", type=BLOCKS) as items:
        await wait_all_tasks_blocked()
        concurrent_id = await client.send(b"beside", timeout=10)
        async for _ in items:
            mock_clock.jump(0.1)
    assert (await client.receive(concurrent_id)).body == b"beside"
