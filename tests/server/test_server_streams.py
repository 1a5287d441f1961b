"""Generator handlers: items, credit, termination, and fair use of the connection."""

import itertools
import threading
from collections import Counter
from contextlib import closing, suppress

import pytest
import trio
from clients import collect_stream, expect_remote_error, open_test_client
from handlers import OTHER, THIRD, WORK, BlockingHandler, force_thread_switches, register_handler
from raw_peers import (
    CANCEL,
    CREDIT,
    ERROR,
    GOAWAY,
    ITEM,
    NOTIFY,
    REPLY,
    REQUEST,
    STREAM,
    open_raw_client,
    open_unbuffered_client,
    pack_frame,
)
from timeouts import TEST_TIMEOUT, wait_until
from trio.testing import wait_all_tasks_blocked

import pipeclient
import server_stub
from pipeclient import ErrorCode, Limits, Message, RemoteError
from server_stub import ECHO, SHA256

KIB, MIB = 2**10, 2**20
parametrize_generator_kinds = pytest.mark.parametrize("kind", ["async", "plain"])


def register_stream_handler(kind, server, **options):
    """Register a sync generator function as the "async" or "plain" handler of WORK."""

    def register_generator(generator):
        async def handle_on_loop(request):
            with closing(generator(request)) as items:
                for item in items:
                    yield item

        server.route(WORK, **options)(handle_on_loop if kind == "async" else generator)

    return register_generator


class InfiniteStreams:
    """Registers an infinite stream on WORK, and records its items and its closing."""

    def __init__(self, kind, server, frame_size=64 * KIB):
        self.produced = []
        self.closing_threads = []

        @register_stream_handler(kind, server)
        def stream_forever(request):
            try:
                while True:
                    self.produced.append(frame_size)
                    yield bytes(frame_size - 20)
            finally:
                self.closing_threads.append(threading.current_thread())


def pack_stream_request(id, **fields):
    return pack_frame(REQUEST, id, flags=STREAM, type=WORK, **fields)


@parametrize_generator_kinds
@pytest.mark.parametrize(("count", "size"), [(0, 0), (3, 0), (3000, 1), (40, 20_000), (2, MIB)])
async def test_items_arrive_complete_and_in_order(kind, count, size, server, tcp_client):
    bodies = [number.to_bytes(2) * size for number in range(count)]
    register_stream_handler(kind, server)(lambda request: (yield from bodies))
    assert await collect_stream(tcp_client, type=WORK) == bodies


@parametrize_generator_kinds
async def test_items_may_be_messages_or_a_reused_buffer(kind, server, client):
    @register_stream_handler(kind, server)
    def items(request):
        buffer = bytearray(b"a")
        yield buffer
        buffer[:] = b"b"
        yield buffer
        yield Message(b"c", type=7, headers={"k": "v"})

    async with client.stream(b"", type=WORK) as stream:
        received = [(item.body, item.type, item.headers) async for item in stream]
    assert received == [(b"a", WORK, {}), (b"b", WORK, {}), (b"c", 7, {"k": "v"})]


@parametrize_generator_kinds
@pytest.mark.parametrize(
    ("last", "code"),
    [
        pytest.param(RemoteError(1234, "no more"), 1234, id="deliberate"),
        pytest.param(KeyError("secret"), ErrorCode.INTERNAL, id="crash"),
        pytest.param("secret", ErrorCode.INTERNAL, id="str"),
        pytest.param(bytes(MIB), ErrorCode.TOO_LARGE, id="large"),
        pytest.param(Message(b"", headers={"k": "v" * 70_000}), ErrorCode.TOO_LARGE, id="headers"),
    ],
)
async def test_error_in_mid_stream_comes_after_its_items(kind, last, code, server):
    closed = []

    @register_stream_handler(kind, server)
    def items(request):
        try:
            yield from (b"1", b"2")
            if isinstance(last, Exception):
                raise last
            yield last
        finally:
            closed.append(True)

    async with open_raw_client(server, max_frame=MIB) as raw:
        await raw.send(pack_stream_request(1))
        one, two, final_frame = [await raw.read() for _ in range(3)]
        assert (one.body, two.body, final_frame.kind, final_frame.arg, final_frame.flags) == (
            b"1",
            b"2",
            ERROR,
            code,
            0,
        )
        assert b"secret" not in final_frame.body
        assert closed == [True]


@parametrize_generator_kinds
async def test_early_exit_runs_the_generators_finally(kind, server, tcp_client):
    streams = InfiniteStreams(kind, server)
    async with tcp_client.stream(b"", type=WORK) as items:
        await anext(items)
    await wait_until(lambda: streams.closing_threads)
    assert (streams.closing_threads == [threading.current_thread()]) == (kind == "async")
    assert (await tcp_client.call(b"on")).body == b"on"


@parametrize_generator_kinds
async def test_disconnecting_runs_the_generators_finally(kind, server):
    streams = InfiniteStreams(kind, server)
    async with open_raw_client(server) as raw:
        await raw.send(pack_stream_request(1))
        await raw.read()
        await raw.stream.aclose()
        await wait_until(lambda: streams.closing_threads)


@parametrize_generator_kinds
async def test_aborting_the_server_runs_the_generators_finally(kind, server):
    streams = InfiniteStreams(kind, server)
    async with open_raw_client(server) as raw:
        await raw.send(pack_stream_request(1))
        for _ in range(16):
            await raw.read()
    await wait_until(lambda: streams.closing_threads)
    assert (streams.closing_threads == [threading.current_thread()]) == (kind == "async")


async def test_deadline_covers_the_whole_stream(server, autojump_clock):
    @server.route(WORK)
    async def stream_ticks(request):
        while True:
            with trio.move_on_after(1):
                await trio.sleep_forever()
            yield b"tick"

    async with open_raw_client(server) as raw:
        await raw.send(pack_stream_request(1, arg=2500))
        frames = [await raw.read() for _ in range(3)]
    assert [(f.kind, f.arg) for f in frames] == [(ITEM, 0), (ITEM, 0), (ERROR, ErrorCode.DEADLINE)]
    assert trio.current_time() == 2.5


@parametrize_generator_kinds
async def test_items_stop_when_credit_is_exhausted_and_resume_with_more(kind, server):
    InfiniteStreams(kind, server)
    async with open_raw_client(server) as raw:
        await raw.send(pack_stream_request(1))
        for credit, count in [(0, 16), (1, 1), (64 * KIB - 1, 0), (64 * KIB + 1, 2)]:
            await raw.send(pack_frame(CREDIT, 1, arg=credit))
            assert [(await raw.read()).kind for _ in range(count)] == [ITEM] * count
            await raw.send(pack_frame(REQUEST, 2, type=SHA256))
            assert (await raw.read())[:2] == (2, REPLY)
        await raw.send(pack_frame(CANCEL, 1))
        final_frame = await raw.read()
        assert (final_frame.id, final_frame.kind, final_frame.arg) == (
            1,
            ERROR,
            ErrorCode.CANCELLED,
        )


@parametrize_generator_kinds
async def test_unread_stream_uses_bounded_memory_and_no_thread_while_calls_continue(kind):
    server = server_stub.reference(threads=1)
    streams = InfiniteStreams(kind, server)
    async with (
        server.listen() as address,
        pipeclient.connect(address) as client,
        client.stream(b"", type=WORK),
    ):
        await wait_until(lambda: sum(streams.produced) >= MIB)
        for _ in range(20):
            assert len((await client.call(b"", type=SHA256)).body) == 32
        assert sum(streams.produced) <= MIB + 64 * KIB


@parametrize_generator_kinds
async def test_many_unread_streams_stay_near_max_buffer(kind):
    server = server_stub.reference(limits=Limits(max_buffer=MIB), threads=1)
    streams = InfiniteStreams(kind, server)
    async with open_unbuffered_client(server) as raw, open_test_client(server) as other:
        await raw.send(*(pack_stream_request(id) for id in range(1, 401)))
        for _ in range(30):
            await raw.read()
            await wait_all_tasks_blocked()
            await other.call(
                b"", type=SHA256
            )  # Queued after every job that waits for the only thread.
        # The thread pool may be 4 MiB ahead of the loop.
        assert sum(streams.produced[30:]) <= 8 * MIB


@parametrize_generator_kinds
async def test_busy_streams_share_a_slow_connection(kind):
    server = server_stub.reference(
        threads=1
    )  # Makes the result independent of the operating system's scheduler.
    InfiniteStreams(kind, server)
    ids = range(1, 7)
    async with open_unbuffered_client(server) as raw:
        await raw.send(*(pack_stream_request(id) + pack_frame(CREDIT, id, arg=2**31) for id in ids))
        frame_counts = Counter([(await raw.read()).id for _ in range(600)])
    assert min(frame_counts[id] for id in ids) >= 30, frame_counts


@parametrize_generator_kinds
async def test_busy_stream_delays_a_small_reply_by_a_bounded_amount(kind, server):
    InfiniteStreams(kind, server)
    async with open_unbuffered_client(server) as raw:
        await raw.send(pack_stream_request(1), pack_frame(CREDIT, 1, arg=2**31))
        await raw.read()
        await wait_all_tasks_blocked()
        await raw.send(pack_frame(REQUEST, 2))
        await wait_all_tasks_blocked()
        assert 2 in [(await raw.read()).id for _ in range(16)]


@parametrize_generator_kinds
async def test_stream_starts_in_actor_order(kind, server, client, mock_clock):
    events = []

    @server.route(OTHER)
    async def record_event(request):
        events.append(request.body)

    @register_stream_handler(kind, server)
    def items(request):
        events.append(b"stream")
        yield b""

    for _ in range(10):
        await client.notify(b"before", type=OTHER)
        async with client.stream(b"", type=WORK) as stream:
            await client.call(b"after", type=OTHER)
            await anext(stream)
    assert events == [b"before", b"stream", b"after"] * 10


async def test_sync_generator_holds_its_actor_while_it_waits_for_a_thread(mock_clock):
    server, blocking_handler, events = server_stub.reference(threads=1), BlockingHandler(), []
    server.route(THIRD, order="none")(blocking_handler)
    server.route(WORK)(lambda request: (yield events.append("stream")))
    register_handler("async", server, OTHER)(lambda request: events.append("after"))
    async with open_raw_client(server) as raw:
        await raw.send(
            pack_frame(NOTIFY, type=THIRD),
            pack_stream_request(1),
            pack_frame(REQUEST, 2, type=OTHER),
        )
        await wait_all_tasks_blocked()
        mock_clock.jump(1)
        await wait_all_tasks_blocked()
        blocking_handler.open()
        for _ in range(3):
            await raw.read()
    assert events == ["stream", "after"]


async def test_sync_generator_that_blocks_before_its_first_item_frees_its_actor(server, client):
    blocking_handler = BlockingHandler()
    server.route(WORK)(lambda request: (yield blocking_handler(request)))
    async with client.stream(b"late", type=WORK) as items:
        assert (await client.call(b"on", timeout=TEST_TIMEOUT / 2)).body == b"on"
        blocking_handler.open()
        assert (await anext(items)).body == b"late"


@parametrize_generator_kinds
async def test_stream_frees_a_shared_actor_though_its_client_never_reads(kind, server):
    register_stream_handler(kind, server, order=lambda r: "key")(
        lambda request: (yield from itertools.repeat(bytes(64 * KIB)))
    )
    register_handler("async", server, OTHER, order=lambda r: "key")(lambda request: b"free")
    async with open_unbuffered_client(server) as raw, open_test_client(server) as other:
        for id in range(1, 4):
            await raw.send(pack_stream_request(id))
            await wait_all_tasks_blocked()
            assert (await other.call(b"", type=OTHER)).body == b"free"


async def test_sync_streams_migrate_between_threads_safely(server, tcp_client):
    server.route(WORK)(lambda request: (yield from [b"1", b"2"]))
    with force_thread_switches(), trio.fail_after(TEST_TIMEOUT):
        for _ in range(100):
            assert await collect_stream(tcp_client, type=WORK) == [b"1", b"2"]


async def test_sync_generator_cancelled_inside_a_step_is_closed_after_it(server):
    blocking_handler, closed = BlockingHandler(), []

    @server.route(WORK)
    def items(request):
        try:
            yield b"first"
            yield blocking_handler(request)
        finally:
            closed.append(True)

    async with open_raw_client(server) as raw:
        await raw.send(pack_stream_request(1))
        assert (await raw.read()).body == b"first"
        await wait_until(lambda: blocking_handler.started_bodies)
        await raw.send(pack_frame(CANCEL, 1), pack_frame(REQUEST, 2))
        assert (await raw.read()).id == 2
        blocking_handler.open()
        assert (await raw.read()).arg == ErrorCode.CANCELLED
        assert closed == [True]


async def test_stream_that_can_get_no_more_credit_is_ended(server, autojump_clock):
    streams = InfiniteStreams("async", server)
    async with open_raw_client(server) as raw:
        await raw.send(pack_stream_request(1), pack_frame(GOAWAY))
        await wait_all_tasks_blocked()
        await raw.stream.aclose()
        await trio.sleep(3600)
        assert streams.closing_threads
        assert not server.peers


async def test_wrong_method_for_a_route_names_the_right_one(server, client):
    InfiniteStreams("async", server)
    call_error = await expect_remote_error(client.call(b"", type=WORK))
    stream_error = await expect_remote_error(collect_stream(client, type=ECHO))
    assert call_error.code == stream_error.code == ErrorCode.BAD_REQUEST
    assert "use stream()" in call_error.message
    assert "use call()" in stream_error.message
    assert not call_error.maybe_ran


async def test_generator_that_ignores_generator_exit_affects_no_other_request(server):
    @server.route(WORK)
    async def ignore_generator_exit(request):
        with suppress(GeneratorExit):
            while True:
                yield bytes(MIB)
        yield b"more"

    async with open_raw_client(server) as raw:
        await raw.send(pack_stream_request(1))
        await raw.read()
        await raw.send(pack_frame(CANCEL, 1))
        assert (await raw.read()).arg == ErrorCode.CANCELLED
        await raw.send(pack_frame(REQUEST, 2, b"on"))
        assert (await raw.read()).body == b"on"
