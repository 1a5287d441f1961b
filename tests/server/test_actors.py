"""The order in which handlers run, their deadlines and cancellation, and the thread pool."""

import random
import threading
from collections import defaultdict
from contextlib import AsyncExitStack
from functools import partial

import pytest
import trio
from clients import expect_remote_error, open_test_client
from handlers import (
    OTHER,
    THIRD,
    WORK,
    BlockingHandler,
    force_thread_switches,
    parametrize_handler_kinds,
    register_handler,
)
from raw_peers import (
    CANCEL,
    ERROR,
    ITEM,
    NOT_RUN,
    NOTIFY,
    REPLY,
    REQUEST,
    STREAM,
    open_raw_client,
    open_raw_socket,
    open_unbuffered_client,
    pack_frame,
)
from server_backends import CANCELLATION_ERRORS
from timeouts import TEST_TIMEOUT, wait_until
from trio.testing import wait_all_tasks_blocked

import server_stub
from pipeclient import ErrorCode, Limits, Message, RemoteError
from server_stub import SHA256, SLEEP


def get_body_key(request):
    return request.body


def get_constant_key(request):
    return "key"


parametrize_orders = pytest.mark.parametrize("order", ["connection", "none", get_constant_key])


def add_sleep_handler(server, type=WORK, **options):
    """Register a one-second handler, and return the list of its request bodies and start times."""
    starts = []

    @server.route(type, **options)
    async def record_and_sleep(request):
        starts.append((request.body, trio.current_time()))
        await trio.sleep(1)

    return starts


# Order.


@pytest.mark.parametrize(
    ("order", "times"),
    [("connection", [0, 0, 1, 1]), ("none", [0, 0, 0, 0]), (get_body_key, [0, 0, 1, 2])],
)
async def test_order_option_determines_concurrency(order, times, server, autojump_clock):
    starts = add_sleep_handler(server, order=order)
    async with open_test_client(server) as one, open_test_client(server) as two:
        for client, body in [(one, b"a"), (one, b"b"), (two, b"a"), (two, b"a")]:
            await client.send(body, type=WORK)
            await wait_all_tasks_blocked()
        await one.drain()
        await two.drain()
    assert [time for _, time in starts] == times


async def test_key_is_shared_by_routes(server, client, autojump_clock):
    add_sleep_handler(server, WORK, order=get_body_key)
    starts = add_sleep_handler(server, OTHER, order=get_body_key)
    await client.call_many(
        [Message(b"a", type=WORK), Message(b"a", type=OTHER), Message(b"b", type=OTHER)]
    )
    assert starts == [(b"b", 0), (b"a", 1)]


@pytest.mark.parametrize("order", ["connection", get_constant_key])
async def test_async_and_thread_handlers_share_an_actor_in_arrival_order(order, server, tcp_client):
    seen = []
    register_handler("async", server, WORK, order=order)(lambda request: seen.append(request.body))
    register_handler("thread", server, OTHER, order=order)(
        lambda request: seen.append(request.body)
    )
    choose = random.Random(1).choice
    messages = [Message(b"%d" % n, type=choose([WORK, OTHER])) for n in range(400)]
    with force_thread_switches():
        await tcp_client.call_many(messages)
    assert seen == [message.body for message in messages]


def reject_request(request):
    raise RemoteError(1001)


@pytest.mark.parametrize(
    ("order", "code"),
    [
        (lambda request: 1 / 0, ErrorCode.INTERNAL),
        (lambda request: [], ErrorCode.INTERNAL),
        (reject_request, 1001),
    ],
    ids=["crashes", "unhashable", "refuses"],
)
async def test_failing_order_function_fails_only_its_request(order, code, server, client):
    starts = add_sleep_handler(server, order=order)
    error = await expect_remote_error(client.call(b"", type=WORK))
    assert (error.code, error.maybe_ran, starts) == (code, False, [])
    assert (await client.call(b"on")).body == b"on"


@parametrize_handler_kinds
@parametrize_orders
async def test_long_queue_starves_no_other_actor(kind, order):
    server, seen, blocking_handler = server_stub.reference(threads=1), [], BlockingHandler()
    server.route(THIRD)(blocking_handler)

    def record_type(request):
        seen.append(request.type)

    async def handle_without_await(request):
        record_type(request)

    server.route(WORK, order=order)(handle_without_await if kind == "async" else record_type)
    server.route(OTHER, order=get_body_key)(
        handle_without_await if kind == "async" else record_type
    )
    async with open_raw_client(server) as raw:
        blocking_frames = [pack_frame(NOTIFY, type=THIRD)] if kind == "thread" else []
        await raw.send(
            *blocking_frames, pack_frame(NOTIFY, type=WORK) * 3000, pack_frame(NOTIFY, type=OTHER)
        )
        await wait_all_tasks_blocked()
        blocking_handler.open()
        await wait_until(lambda: len(seen) == 3001)
    assert seen.index(OTHER) < 1000


async def test_idle_actors_hold_no_task(server, client, autojump_clock):
    starts = add_sleep_handler(server, order=get_body_key)
    before = trio.lowlevel.current_statistics().tasks_living
    async with trio.open_nursery() as nursery:
        for key in range(1000):
            nursery.start_soon(partial(client.call, b"%d" % key, type=WORK))
    await wait_all_tasks_blocked()
    assert {time for _, time in starts} == {0}
    assert trio.lowlevel.current_statistics().tasks_living - before < 50


# Threads.


@pytest.mark.parametrize("order", ["none", get_body_key])
async def test_pool_concurrency_equals_its_thread_count(order):
    server, threads = server_stub.reference(threads=3), set()
    barrier = threading.Barrier(3)

    @server.route(WORK, order=order)
    def wait_at_barrier(request):
        threads.add(threading.current_thread())
        if int(request.body) < 3:
            barrier.wait(TEST_TIMEOUT)

    async with open_test_client(server) as client:
        await client.call_many([b"%d" % n for n in range(60)], type=WORK)
    assert len(threads) == 3
    assert threading.current_thread() not in threads


async def test_busy_pool_blocks_no_async_handler():
    server, blocking_handler = server_stub.reference(threads=1), BlockingHandler()
    server.route(WORK, order="none")(blocking_handler)
    async with open_raw_client(server) as raw:
        await raw.send(pack_frame(REQUEST, 1, type=WORK))
        await wait_until(lambda: blocking_handler.started_bodies)
        # The third waits only for the second, which waits for the thread.
        await raw.send(
            pack_frame(REQUEST, 2, type=SHA256), pack_frame(REQUEST, 3), pack_frame(CANCEL, 2)
        )
        assert [(await raw.read())[:2] for _ in range(2)] == [(2, ERROR), (3, REPLY)]
        blocking_handler.open()
        assert (await raw.read())[:2] == (1, REPLY)


async def test_cancelled_thread_runs_to_completion_and_holds_its_slot():
    server, blocking_handler = (
        server_stub.reference(limits=Limits(max_in_flight=1)),
        BlockingHandler(),
    )
    server.route(WORK)(blocking_handler)
    async with open_raw_client(server) as raw:
        await raw.send(pack_frame(REQUEST, 1, type=WORK))
        await wait_until(lambda: blocking_handler.started_bodies)
        await raw.send(pack_frame(CANCEL, 1), pack_frame(REQUEST, 2))
        assert (await raw.read()).arg == ErrorCode.OVERLOADED
        blocking_handler.open()
        assert (await raw.read())[:5] == (1, ERROR, 0, WORK, ErrorCode.CANCELLED)


@parametrize_orders
async def test_requests_of_a_disconnected_client_are_dropped(order):
    server, blocking_handler = server_stub.reference(threads=1), BlockingHandler()
    server.route(WORK, order=order)(blocking_handler)
    async with open_raw_client(server) as raw, open_test_client(server) as other:
        await raw.send(*(pack_frame(REQUEST, id, b"left", type=WORK) for id in range(1, 100)))
        await wait_until(lambda: blocking_handler.started_bodies)
        await raw.stream.aclose()
        await wait_until(lambda: len(server.peers) == 1)
        blocking_handler.open()
        await other.call(b"stayed", type=WORK)
    assert blocking_handler.started_bodies == [b"left", b"stayed"]


# Deadlines and cancellation.


@pytest.mark.parametrize("code", [ErrorCode.CANCELLED, ErrorCode.DEADLINE])
@pytest.mark.parametrize(
    ("stopped_request", "flags", "handled"),
    [(1, 0, [(b"1", 0), (b"2", 0.5), (b"3", 1.5)]), (2, NOT_RUN, [(b"1", 0), (b"3", 1)])],
    ids=["running", "queued"],
)
async def test_cancelled_request_is_answered_immediately_and_its_actor_continues(
    code, stopped_request, flags, handled, server, autojump_clock
):
    starts = add_sleep_handler(server)
    limits = {stopped_request: 500} if code == ErrorCode.DEADLINE else {}
    async with open_raw_client(server) as raw:
        for id in (1, 2, 3):
            await raw.send(pack_frame(REQUEST, id, b"%d" % id, type=WORK, arg=limits.get(id, 0)))
        if code == ErrorCode.CANCELLED:
            await trio.sleep(0.5)
            await raw.send(pack_frame(CANCEL, stopped_request) * 2)
        assert (await raw.read())[:5] == (stopped_request, ERROR, flags, WORK, code)
        assert trio.current_time() == 0.5
        assert [(await raw.read()).kind for _ in range(2)] == [REPLY, REPLY]
    assert starts == handled


async def test_request_that_expires_behind_a_handler_that_never_awaits_is_skipped(
    server, mock_clock
):
    @server.route(WORK)
    async def block_loop(request):
        mock_clock.jump(2)

    async with open_raw_client(server) as raw:
        await raw.send(pack_frame(REQUEST, 1, type=WORK), pack_frame(REQUEST, 2, arg=1000))
        assert (await raw.read()).kind == REPLY
        assert (await raw.read())[:5] == (2, ERROR, NOT_RUN, 0, ErrorCode.DEADLINE)


@parametrize_handler_kinds
async def test_request_that_expires_within_the_time_slice_of_its_actor_is_skipped(kind, mock_clock):
    server, handled = server_stub.Server(threads=1), []

    def simulate_work(request):
        handled.append(request.id)
        mock_clock.jump(0.0015)  # Too short to end the time slice, which would let the timer fire.

    async def handle_without_await(request):
        simulate_work(request)

    server.route(WORK)(handle_without_await if kind == "async" else simulate_work)
    async with open_raw_client(server) as raw:
        await raw.send(pack_frame(REQUEST, 1, type=WORK), pack_frame(REQUEST, 2, type=WORK, arg=1))
        _, skipped = sorted([await raw.read(), await raw.read()])
    assert skipped[:5] == (2, ERROR, NOT_RUN, WORK, ErrorCode.DEADLINE)
    assert handled == [1]


async def test_deadlines_count_from_arrival_and_fire_in_their_own_order(server, autojump_clock):
    seconds = random.Random(1).sample(range(1, 51), 50)
    await trio.sleep(1e6)
    async with open_raw_client(server) as raw:
        await raw.send(*(pack_frame(REQUEST, n, b"inf", type=SLEEP, arg=1000 * n) for n in seconds))
        final_frames = [((await raw.read()).id, trio.current_time() - 1e6) for _ in seconds]
    assert final_frames == [(n, n) for n in sorted(seconds)]


async def test_simultaneous_reply_and_deadline_give_one_frame(server, autojump_clock):
    async with open_raw_client(server) as raw:
        for id in range(1, 31):
            await raw.send(pack_frame(REQUEST, id, b"1", type=SLEEP, arg=1000))
            assert (await raw.read()).id == id


async def test_cancellation_swallowed_by_a_handler_does_not_reach_the_next_request(
    server, autojump_clock
):
    @server.route(WORK)
    async def swallow_cancellation(request):
        try:
            await trio.sleep(1)
        except CANCELLATION_ERRORS:
            return b"anyway"

    async with open_raw_client(server) as raw:
        await raw.send(
            pack_frame(REQUEST, 1, type=WORK, arg=500), pack_frame(REQUEST, 2, type=WORK)
        )
        assert (await raw.read()).arg == ErrorCode.DEADLINE
        assert await raw.read() == (2, REPLY, 0, WORK, 0, b"")


async def test_client_that_disconnects_frees_a_shared_actor(server, autojump_clock):
    starts = add_sleep_handler(server, order=get_constant_key)
    async with open_raw_client(server) as raw, open_test_client(server) as other:
        await raw.send(*(pack_frame(REQUEST, id, b"left", type=WORK) for id in (1, 2)))
        await trio.sleep(0.5)
        await other.send(b"stayed", type=WORK)
        await raw.stream.aclose()
    assert starts == [(b"left", 0), (b"stayed", 0.5)]


# Stress test.


class StressServer:
    """Routes of every kind, which record each violation of the actor invariants."""

    def __init__(self):
        self.disconnected = []
        self.server = server_stub.Server(
            threads=3, limits=Limits(max_buffer=100_000), on_disconnect=self.disconnected.append
        )
        self.violations, self.open_streams = [], []
        self.handled_ids = defaultdict(set)
        self._active_actors, self._last = {}, defaultdict(int)
        handlers = [self.handle_sync, self.handle_without_await, self.handle_with_await]
        for n, order in enumerate(["connection", lambda r: r.id % 3, "none"]):
            for m, handler in enumerate(handlers):
                self.server.route(3 * n + m, order=order)(handler)
        self.server.route(9)(self.stream_sync)
        self.server.route(10)(self.stream_async)

    def enter_actor(self, request):
        actor = [request.peer, request.id % 3, request][request.type // 3]
        if self._active_actors.setdefault(actor, request) is not request:
            self.violations.append(("overlap", request))
        if self._last[actor, request.peer] >= request.id:
            self.violations.append(("order", request))
        self._last[actor, request.peer] = request.id
        self.handled_ids[request.peer.hello["name"]].add(request.id)
        return actor

    def handle_sync(self, request):
        del self._active_actors[self.enter_actor(request)]
        return bytes(int(request.body))

    async def handle_without_await(self, request):
        return self.handle_sync(request)

    async def handle_with_await(self, request):
        actor = self.enter_actor(request)
        try:
            await trio.lowlevel.checkpoint()
        finally:
            del self._active_actors[actor]
        return bytes(int(request.body))

    def stream_sync(self, request):
        self.open_streams.append(request)
        try:
            yield from [bytes(int(request.body))] * 3
        finally:
            self.open_streams.remove(request)

    async def stream_async(self, request):
        for item in list(self.stream_sync(request)):
            yield item

    async def run_client(self, raw, name, disconnects):
        rng, count, timeouts_ms = random.Random(name), 400, {}

        async def write_requests():
            for id in range(1, count + 1):
                type, size = rng.randrange(11), rng.choice([b"0", b"10", b"60000"])
                flags, ms = STREAM * (type > 8), rng.choice([0, 0, 0, 1, 5])
                timeouts_ms[id] = ms
                cancel = pack_frame(CANCEL, max(id - rng.randrange(20), 1)) * (rng.random() < 0.3)
                await raw.send(
                    pack_frame(REQUEST, id, size, type=type, flags=flags, arg=ms), cancel
                )

        final_frames = {}
        async with trio.open_nursery() as nursery:
            nursery.start_soon(write_requests)
            while len(final_frames) < (count // 3 if disconnects else count):
                frame = await raw.read()
                assert frame.id not in final_frames
                if frame.kind != ITEM:
                    final_frames[frame.id] = frame
                if rng.random() < 0.05:
                    await trio.sleep(0.002)
            nursery.cancel_scope.cancel()
        await raw.stream.aclose()
        for id, frame in final_frames.items():
            if frame.arg == ErrorCode.OVERLOADED:  # It could not have finished in time.
                assert timeouts_ms[id] and frame.flags & NOT_RUN
            else:
                assert frame.arg in (0, ErrorCode.CANCELLED, ErrorCode.DEADLINE)
            if frame.type < 9:
                assert (id in self.handled_ids[name]) == (not frame.flags & NOT_RUN)


@pytest.mark.parametrize("seed", range(3))
async def test_invariants_hold_under_cancels_slow_readers_and_disconnects(seed, caplog):
    stress_server = StressServer()
    with force_thread_switches(), trio.fail_after(3 * TEST_TIMEOUT):
        async with stress_server.server.listen() as address, AsyncExitStack() as stack:
            client_runs = []
            for number in range(6):
                headers = {"name": f"{seed}.{number}"}
                if number % 2:
                    raw = await stack.enter_async_context(open_raw_socket(address))
                    await raw.exchange_hello(headers=headers, idle_timeout=0)
                else:
                    client = open_unbuffered_client(stress_server.server, headers=headers)
                    raw = await stack.enter_async_context(client)
                client_runs.append((raw, headers["name"], number < 2))
            async with trio.open_nursery() as nursery:
                for client_run in client_runs:
                    nursery.start_soon(stress_server.run_client, *client_run)
            await wait_until(lambda: len(stress_server.disconnected) == 6)
    assert stress_server.violations == stress_server.open_streams == caplog.records == []
