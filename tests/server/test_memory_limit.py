"""`Server(max_memory=)`, and clients that do not read."""

import tracemalloc
from collections import Counter
from contextlib import AsyncExitStack, contextmanager

import pytest
import trio
from clients import open_test_client
from fake_reactor import open_endpoints
from raw_peers import (
    ERROR,
    NOT_RUN,
    NOTIFY,
    REPLY,
    REQUEST,
    open_raw_client,
    open_unbuffered_client,
    pack_frame,
)
from trio.testing import wait_all_tasks_blocked

import pipeclient
import server_stub
from pipeclient import ErrorCode, Limits, RemoteError
from pipeclient.protocol.memory import Pressure
from pipeclient.wire.frames import FLAG_STREAM

BLOCKED = 199
MIB = 2**20
MAX_MEMORY = 8 * MIB
SLOW, FETCH, SLOW_FETCH, PUBLISH, POLL = range(100, 105)


@pytest.fixture
def server():
    server = server_stub.reference(limits=Limits(max_frame=2 * MIB), max_memory=MAX_MEMORY)
    server.handled = []

    @server.route(SLOW)
    async def handle_slowly(request):
        await trio.sleep(1)
        server.handled.append(request.id)

    @server.route(FETCH)
    async def fetch(request):
        server.handled.append(request.id)
        return bytes(int(request.body))

    @server.route(SLOW_FETCH, order="none")
    async def fetch_slowly(request):
        await trio.sleep(1)
        return bytes(int(request.body))

    return server


@contextmanager
def expect_peak_memory(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


async def check_small_call(server):
    async with open_test_client(server) as client:
        assert (await client.call(b"small", timeout=0.01)).body == b"small"


async def send_in_chunks(raw, data):
    for offset in range(0, len(data), 2**16):
        await raw.send(memoryview(data)[offset : offset + 2**16])


async def test_partial_frames_are_bounded_and_all_complete(server, nursery, autojump_clock):
    frame, replies = pack_frame(REQUEST, 1, bytes(2 * MIB - 20), type=server_stub.SHA256 + 90), []
    resume = trio.Event()

    async def upload(raw):
        await send_in_chunks(raw, memoryview(frame)[:-1])
        await resume.wait()
        await raw.send(frame[-1:])
        replies.append(await raw.read())

    async with AsyncExitStack() as stack:
        peers = [await stack.enter_async_context(open_unbuffered_client(server)) for _ in range(20)]
        with expect_peak_memory(1.6 * MAX_MEMORY):
            async with trio.open_nursery() as uploads:
                for raw in peers:
                    uploads.start_soon(upload, raw)
                await trio.sleep(5)
                await check_small_call(server)
                resume.set()
    assert [reply.arg for reply in replies] == [ErrorCode.UNKNOWN_TYPE] * 20


async def test_queued_requests_past_the_limit_are_refused_unrun(server, autojump_clock):
    async with open_test_client(server) as client:
        ids = [await client.send(bytes(10_000), type=SLOW, timeout=None) for _ in range(2000)]
        await trio.sleep(0.1)
        await check_small_call(server)
        errors = {}
        for id in ids:
            try:
                await client.receive(id)
            except RemoteError as error:
                errors[id] = error.code, error.maybe_ran
    assert set(errors.values()) == {(ErrorCode.OVERLOADED, False)}
    assert server.handled == [id for id in ids if id not in errors]
    assert 0.7 * MAX_MEMORY < len(server.handled) * 10_000 < MAX_MEMORY


@pytest.mark.parametrize("size", [10_000, MIB])
async def test_replies_past_the_limit_become_errors_that_may_have_run(size, server, autojump_clock):
    count = 3 * MAX_MEMORY // size
    requests = [
        pack_frame(REQUEST, id, b"%d" % size, type=SLOW_FETCH) for id in range(1, count + 1)
    ]
    async with open_unbuffered_client(server) as raw:
        await raw.send(*requests)
        await trio.sleep(2)
        await check_small_call(server)
        frames = [await raw.read() for _ in requests]
    assert sorted(frame.id for frame in frames) == list(range(1, count + 1))
    assert 0 < sum(frame.kind == REPLY for frame in frames) * size <= MAX_MEMORY
    errors = {(frame.arg, frame.flags & NOT_RUN) for frame in frames if frame.kind == ERROR}
    assert errors == {(ErrorCode.OVERLOADED, 0)}


async def test_handlers_wait_near_the_limit_and_resume(server, autojump_clock):
    requests = [pack_frame(REQUEST, id, b"100000", type=FETCH) for id in range(1, 201)]
    async with open_unbuffered_client(server) as raw:
        await raw.send(*requests)
        await trio.sleep(2)
        assert len(server.handled) * 100_000 < MAX_MEMORY
        assert [(await raw.read()).kind for _ in requests] == [REPLY] * 200


async def test_one_way_messages_are_never_shed(server, autojump_clock):
    frame = pack_frame(NOTIFY, 0, bytes(100_000), type=SLOW)
    async with open_unbuffered_client(server) as raw:
        with expect_peak_memory(1.3 * MAX_MEMORY):
            for _ in range(250):
                await raw.send(frame)
        await trio.sleep(250)
    assert len(server.handled) == 250


@pytest.mark.parametrize("is_broadcast", [False, True])
@pytest.mark.parametrize(("size", "count"), [(MIB, 1), (10_000, 100)])
async def test_pushes_are_bounded_and_a_broadcast_counts_once(
    is_broadcast, size, count, server, autojump_clock
):
    async with AsyncExitStack() as stack:
        for _ in range(20):
            await stack.enter_async_context(open_unbuffered_client(server))
        bodies = [bytes(size) for _ in range(count)]

        @server.route(PUBLISH)
        async def publish(request):
            for peer in server.peers:
                for body in bodies if peer is not request.peer else ():
                    peer.push(body if is_broadcast else bytes(size), type=1)

        async with open_test_client(server) as client:
            await client.call(b"", type=PUBLISH)
            await trio.sleep(2)
            subscriber_count = len(server.peers) - 1
    assert subscriber_count == 20 if is_broadcast else 4 < subscriber_count <= 8


@pytest.mark.parametrize("is_stream", [False, True])
async def test_tasks_of_waiting_handlers_are_counted(is_stream, server, autojump_clock):
    async def poll(request):
        server.handled.append(request.id)
        await trio.sleep(20)

    async def poll_items(request):
        yield await poll(request)

    server.route(POLL, order="none")(poll_items if is_stream else poll)
    flags = FLAG_STREAM if is_stream else 0
    async with open_raw_client(server) as raw:
        for first_id in range(1, 2001, 100):
            ids = range(first_id, first_id + 100)
            await raw.send(*(pack_frame(REQUEST, id, type=POLL, flags=flags) for id in ids))
            await trio.sleep(0.5)
        assert 1000 < len(server.handled) < 1700
        refusal = await raw.read()
        assert (refusal.arg, refusal.flags & NOT_RUN) == (ErrorCode.OVERLOADED, NOT_RUN)
        await check_small_call(server)
        await trio.sleep(21)
        server.handled.clear()
        await raw.send(pack_frame(REQUEST, 5000, type=POLL, flags=flags))
        await trio.sleep(1)
        assert server.handled == [5000]


async def test_floods_of_tiny_one_way_messages_are_bounded_and_all_handled(server, autojump_clock):
    is_blocked, handled_counts = True, Counter()

    @server.route(BLOCKED)
    async def count_message(request):
        if is_blocked:
            await trio.sleep(10)
        handled_counts[request.peer] += 1

    data = pack_frame(NOTIFY, type=BLOCKED) * 3000
    async with AsyncExitStack() as stack:
        peers = [await stack.enter_async_context(open_raw_client(server)) for _ in range(25)]
        with expect_peak_memory(MAX_MEMORY + len(peers) * 250 * 1024):
            for raw in peers:
                await raw.send(data)
                await raw.stream.send_eof()
            await trio.sleep(1)
        await check_small_call(server)
        is_blocked = False
        await trio.sleep(20)
        assert list(handled_counts.values()) == [3000] * len(peers)


async def test_memory_of_a_closed_connection_is_available_again(server, autojump_clock):
    for _ in range(10):
        async with open_raw_client(server) as raw:
            await raw.send(pack_frame(REQUEST, 1, bytes(2 * MIB - 20))[:-1])
            await wait_all_tasks_blocked()
    async with open_test_client(server) as client:
        assert len((await client.call(bytes(MIB), timeout=1)).body) == MIB


@pytest.mark.parametrize(("read_interval", "peer_count"), [(None, 0), (50, 1)])
async def test_a_client_that_reads_nothing_is_closed(
    read_interval, peer_count, server, autojump_clock
):
    async with open_unbuffered_client(server) as raw:
        await raw.send(*(pack_frame(REQUEST, id, b"1000000", type=FETCH) for id in range(1, 30)))
        for _ in range(4):
            await trio.sleep(50)
            if read_interval:
                await raw.stream.receive_some(2**16)
        assert len(server.peers) == peer_count


def test_max_memory_must_hold_four_frames():
    with pytest.raises(ValueError, match=r"max_memory.*at least 67108864"):
        server_stub.Server(max_memory=pipeclient.Limits().max_frame)


def test_throttling_pauses_reading_before_the_next_read():
    client, server, _ = open_endpoints()
    client.send_call(b"unfinished", one_way=True)
    server.calls.set_pressure(Pressure.THROTTLED)
    assert server.transport.is_paused
    server.send_reply(0)
    assert not server.transport.is_paused
