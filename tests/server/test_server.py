"""Routes, handlers, peers, and the server lifecycle."""

import contextvars
import functools
import gc
import hashlib
import math
import signal
import threading
import types
import weakref

import pytest
import trio
import trio.testing
from clients import collect_stream, expect_remote_error, open_test_client
from handlers import (
    OTHER,
    THIRD,
    WORK,
    BlockingHandler,
    parametrize_handler_kinds,
    register_handler,
)
from raw_peers import (
    ERROR,
    REQUEST,
    STREAM,
    RawPeer,
    open_raw_client,
    pack_frame,
    pack_hello,
    read_until_eof,
)
from server_backends import run_shielded
from timeouts import TEST_TIMEOUT, wait_until
from trio.testing import wait_all_tasks_blocked

import pipeclient
import server_stub
from pipeclient import ErrorCode, Message, RemoteError
from server_stub import FAIL, SEQUENCE, SHA256, SLEEP, Server, in_memory

# The reference routes.


@pytest.mark.parametrize("size", [0, 1, 3 * 2**20])
async def test_echo_and_sha256(size, tcp_client):
    body = b"\xfe" * size
    assert (await tcp_client.call(body)).body == body
    assert (await tcp_client.call(body, type=SHA256)).body == hashlib.sha256(body).digest()


async def test_sleeps_run_concurrently(client, autojump_clock):
    start = trio.current_time()
    bodies = [b"3", b"0.5", b"0"] * 200
    assert [reply.body for reply in await client.call_many(bodies[:3], type=SLEEP)] == bodies[:3]
    for id in [await client.send(body, type=SLEEP) for body in bodies]:
        await client.receive(id)
    assert trio.current_time() - start == 6


@pytest.mark.parametrize("body", [b"", b"soon", b"-1", b"nan", b"\xff"])
async def test_sleep_rejects_an_invalid_duration(body, client):
    error = await expect_remote_error(client.call(body, type=SLEEP))
    assert error.code == ErrorCode.BAD_REQUEST
    assert "number of seconds" in error.message


async def test_sequence_counts_each_connections_calls_and_one_way_messages(server, client):
    await client.notify(b"", type=SEQUENCE)
    assert (await client.call(b"", type=SEQUENCE)).body == b"2"
    async with open_test_client(server) as other:
        assert (await other.call(b"", type=SEQUENCE)).body == b"1"


@pytest.mark.parametrize(("body", "text"), [("né".encode(), "né"), (b"\xff", "\ufffd")])
async def test_fail_gives_its_body_as_the_message(body, text, client):
    error = await expect_remote_error(client.call(body, type=FAIL))
    assert (error.code, error.message, error.maybe_ran) == (1000, text, True)


# Handlers.


class UninitializedMessage(Message):
    def __init__(self):
        self.body = b"secret"

    def __repr__(self):
        return "HalfMadeMessage()"


class UninitializedError(RemoteError):
    def __init__(self):
        self.message = "secret"


@parametrize_handler_kinds
@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (None, (b"", WORK, {})),
        (bytearray(b"a"), (b"a", WORK, {})),
        (memoryview(b"abc")[::2], (b"ac", WORK, {})),
        (Message(b"a", headers={"k": "é"}), (b"a", WORK, {"k": "é"})),
        (Message(b"a", type=0), (b"a", 0, {})),
    ],
)
async def test_what_a_handler_returns_is_the_reply(kind, result, expected, server, client):
    register_handler(kind, server, WORK)(lambda request: result)
    reply = await client.call(b"", type=WORK)
    assert (reply.body, reply.type, reply.headers) == expected


@parametrize_handler_kinds
async def test_handler_may_reuse_its_buffer_and_its_message(kind, server, client):
    buffer, message = bytearray(), Message(b"")

    @register_handler(kind, server, WORK)
    def reuse_buffer(request):
        buffer[:] = message.body = request.body
        return buffer if len(buffer) % 2 else message

    bodies = [b"x" * size for size in range(100)]
    assert [reply.body for reply in await client.call_many(bodies, type=WORK)] == bodies


@parametrize_handler_kinds
@pytest.mark.parametrize(
    "handler_result",
    [
        KeyError("secret"),
        SystemExit("secret"),
        StopIteration("secret"),
        ExceptionGroup("secret", [KeyError(), RemoteError(1000, "secret")]),
        "secret",
        7,
        [b"secret"],
        Message(b"", type=70_000),
        Message(b"", headers={"secret": 1}),
        UninitializedMessage(),
        UninitializedError(),
    ],
    ids=repr,
)
async def test_crash_or_invalid_result_is_logged_and_the_actor_continues(
    kind, handler_result, server, client, caplog
):
    @register_handler(kind, server, WORK)
    def return_or_raise(request):
        if isinstance(handler_result, BaseException):
            raise handler_result
        return handler_result

    error, reply = await client.call_many([Message(b"", type=WORK), b"on"], return_errors=True)
    assert (error.code, error.maybe_ran, reply.body) == (ErrorCode.INTERNAL, True, b"on")
    assert "secret" not in error.message
    (record,) = caplog.records
    assert record.exc_info
    assert f"type {WORK}" in record.message


@pytest.mark.server_backends("trio", reason="it opens a nursery")
async def test_error_raised_inside_a_handlers_nursery_reaches_the_caller(server, client):
    @server.route(WORK)
    async def raise_in_nursery(request):
        async with trio.open_nursery():
            raise RemoteError(1001, "meant")

    assert (await expect_remote_error(client.call(b"", type=WORK))).message == "meant"


@pytest.mark.server_backends("trio", reason="its handler uses the trio client")
async def test_error_from_the_downstream_call_of_a_handler_is_not_forwarded(server, client):
    async with open_test_client(server_stub.reference()) as backend:

        @server.route(WORK)
        async def forward_request(request):
            return await backend.call(b"secret", type=FAIL)

        error = await expect_remote_error(client.call(b"", type=WORK))
    assert error.code == ErrorCode.INTERNAL
    assert "secret" not in error.message


async def test_partials_and_callable_objects_are_handlers(server, client):
    class CallableHandler:
        async def __call__(self, request):
            return b"object"

    async def reply_with(body, request):
        return body

    server.route(WORK)(CallableHandler())
    server.route(OTHER)(functools.partial(reply_with, b"partial"))
    assert (await client.call(b"", type=WORK)).body == b"object"
    assert (await client.call(b"", type=OTHER)).body == b"partial"
    server.route(THIRD)(functools.partial(CallableHandler()))
    assert (await client.call(b"", type=THIRD)).body == b"object"


async def test_compiled_async_function_is_a_handler(server, client):
    async def echo_body(request):
        await trio.lowlevel.checkpoint()
        return request.body

    class CompiledCoroutine:
        def __init__(self, request):
            self.request = request

        def __await__(self):
            return echo_body(self.request).__await__()

    def call_compiled(_, request):
        return CompiledCoroutine(request)

    # As in Cython: `inspect` reports an async function, but the coroutine type is custom.
    names = ["__name__", "__code__", "__defaults__", "__kwdefaults__", "__annotations__"]
    handler = type("Compiled", (), {"__call__": call_compiled})()
    vars(handler).update({name: getattr(echo_body, name) for name in names})
    server.route(WORK)(handler)
    assert (await client.call(b"x", type=WORK)).body == b"x"


async def test_sync_wrapper_of_an_async_function_gets_a_descriptive_error(server, client, caplog):
    server.route(WORK)(lambda request: trio.sleep(0))
    assert (await expect_remote_error(client.call(b"", type=WORK))).code == ErrorCode.INTERNAL
    assert "async def" in str(caplog.records[0].exc_info[1])


@pytest.mark.parametrize(
    "yielded",
    [
        pytest.param(None, marks=pytest.mark.server_backends("trio", reason="asyncio accepts it")),
        b"",
        Message(b""),
        RemoteError(1000),
    ],
    ids=repr,
)
async def test_non_trio_await_fails_only_its_request(yielded, server, client):
    @types.coroutine
    def yield_foreign_value():
        yield yielded

    @server.route(WORK)
    async def await_foreign_value(request):
        await yield_foreign_value()
        return b"secret"

    error, reply = await client.call_many([Message(b"", type=WORK), b"on"], return_errors=True)
    assert reply.body == b"on"
    assert error.code == ErrorCode.INTERNAL


@pytest.mark.parametrize(("timeout", "time_left"), [(5, 5), (None, math.inf)])
async def test_request_has_its_fields(timeout, time_left, server, client, mock_clock):
    seen = []
    register_handler("async", server, WORK)(seen.append)
    reply = await client.call(b"body", type=WORK, headers={"k": "v"}, timeout=timeout)
    (request,) = seen
    assert (request.id, request.body, request.headers) == (reply.id, b"body", {"k": "v"})
    assert request.deadline == trio.current_time() + time_left
    assert request.time_left() == time_left
    assert server.peers == [request.peer]


async def test_thread_handler_sees_that_its_request_was_cancelled(server, tcp_client):
    seen, cancelled = [], threading.Event()

    @server.route(WORK)
    def poll_cancellation(request):
        seen.append(request.time_left())
        cancelled.wait(TEST_TIMEOUT)
        seen.append(request.time_left())

    server.route(OTHER, order="none")(lambda request: cancelled.set())
    request_id = await tcp_client.send(b"", type=WORK, timeout=1000)
    await wait_until(lambda: seen)
    tcp_client.cancel(request_id)
    await tcp_client.call(b"", type=OTHER)
    await tcp_client.call(b"")
    assert seen == [pytest.approx(1000, abs=TEST_TIMEOUT), 0]


async def test_warnings_about_failed_one_way_messages_are_rate_limited(client, caplog):
    for _ in range(100):
        await client.notify(b"", type=WORK)
    await client.call(b"")
    assert [record.args for record in caplog.records] == [
        (WORK, 2**power, "UNKNOWN_TYPE") for power in range(7)
    ]


async def get_key_async(request):
    return request.body


@pytest.mark.parametrize(
    ("misuse", "error", "expected_text"),
    [
        (lambda s: s.route(0)(print), ValueError, "already has a route"),
        (lambda s: s.route(70_000), ValueError, "65535"),
        (lambda s: s.route(print), TypeError, "message type"),
        (lambda s: s.route(WORK)(b"reply"), TypeError, "function"),
        (lambda s: s.route(WORK, order="any")(print), ValueError, "order"),
        (lambda s: s.route(WORK, order=get_key_async)(print), TypeError, "order"),
        (lambda s: s.route(WORK, one_way=True)(lambda r: (yield)), ValueError, "stream"),
        (lambda s: Server(threads=0), ValueError, "threads"),
        (lambda s: Server(grace=math.nan), ValueError, "grace"),
        (lambda s: Server(limits={}), TypeError, "Limits"),
        (lambda s: Server(on_connect=5), TypeError, "on_connect"),
        (lambda s: Server(on_disconnect=5), TypeError, "on_disconnect"),
    ],
)
def test_misuse_is_rejected_at_definition_time(misuse, error, expected_text, server):
    with pytest.raises(error, match=expected_text):
        misuse(server)


async def test_no_handler_sees_another_requests_context():
    variable = contextvars.ContextVar("variable")
    variable.set(b"the server's")
    server = Server(threads=1)

    def swap_variable(request):
        before = variable.get()
        variable.set(request.body)
        return before

    async def handle_with_await(request):
        before = swap_variable(request)
        await trio.lowlevel.checkpoint()
        assert await trio.to_thread.run_sync(variable.get) == variable.get() == request.body
        return before

    async def handle_without_await(request):
        return swap_variable(request)

    async def stream_async(request):
        yield await handle_with_await(request)

    server.route(0)(swap_variable)
    server.route(1, order=swap_variable)(handle_without_await)
    server.route(2, order="none")(handle_with_await)
    server.route(3)(stream_async)
    server.route(4)(lambda request: (yield swap_variable(request)))
    async with open_test_client(server) as client:
        calls = [Message(b"%d" % n, type=n % 3) for n in range(30)]
        seen = [reply.body for reply in await client.call_many(calls)]
        for type in (3, 3, 4, 4):
            seen += await collect_stream(client, b"stream", type=type)
    assert seen == [b"the server's"] * 34


# Peers.


async def test_on_connect_gives_each_connection_its_state():
    async def on_connect(peer):
        await trio.lowlevel.checkpoint()
        return [peer.hello["name"].encode()]

    server = Server(on_connect=on_connect)

    @server.route(0)
    def append_to_state(request):
        request.peer.state.append(request.body)
        return b" ".join(request.peer.state)

    async with (
        server.listen() as address,
        pipeclient.connect(address, hello={"name": "ann"}) as ann,
        pipeclient.connect(address, hello={"name": "bob"}) as bob,
    ):
        await ann.call(b"1")
        assert (await bob.call(b"2")).body == b"bob 2"
        assert (await ann.call(b"3")).body == b"ann 1 3"
        assert len({peer.address for peer in server.peers}) == 2
        assert all(peer.address.startswith("tcp://127.0.0.1:") for peer in server.peers)
        assert all(peer.certificate is None for peer in server.peers)


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (RemoteError(ErrorCode.UNAUTHORIZED, "who?"), ErrorCode.UNAUTHORIZED),
        (KeyError("secret"), ErrorCode.INTERNAL),
        (UninitializedError(), ErrorCode.INTERNAL),
    ],
)
async def test_client_rejected_by_on_connect_has_no_request_run(error, code):
    def on_connect(peer):
        raise error

    events = []
    server = Server(on_connect=on_connect, on_disconnect=events.append)
    register_handler("async", server, 0)(events.append)
    async with in_memory(server) as open_stream:
        raw = RawPeer(await open_stream())
        await raw.send(pack_hello(), pack_frame(REQUEST, 1))
        (frame,) = await read_until_eof(raw)
    assert (frame.id, frame.kind, frame.arg) == (0, ERROR, code)
    assert b"secret" not in frame.body
    assert events == server.peers == []


@parametrize_handler_kinds
async def test_on_disconnect_runs_once_after_the_handlers_have_exited(kind):
    blocking_handler, events = BlockingHandler(), []
    server = Server(on_disconnect=lambda peer: events.append("disconnect"))

    def handle_on_thread(request):
        blocking_handler(request)
        events.append("out")

    async def handle_on_loop(request):
        await run_shielded(trio.to_thread.run_sync, handle_on_thread, request)

    server.route(0)(handle_on_loop if kind == "async" else handle_on_thread)
    async with open_raw_client(server) as raw:
        await raw.send(pack_frame(REQUEST, 1))
        await wait_until(lambda: blocking_handler.started_bodies)
        await raw.stream.aclose()
        await wait_until(lambda: not server.peers)
        blocking_handler.open()
        await wait_until(lambda: len(events) > 1)
    assert events == ["out", "disconnect"]


async def test_observer_may_close_a_peer_as_its_request_starts(caplog, autojump_clock):
    class PeerClosingObserver(pipeclient.Observer):
        def request_started(self, request):
            server.peers[0].close()

    handled, disconnected = [], []
    server = Server(observer=PeerClosingObserver(), on_disconnect=disconnected.append)
    register_handler("async", server, WORK)(handled.append)
    async with open_raw_client(server) as raw:
        await raw.send(pack_frame(REQUEST, 1, type=WORK))
        await trio.sleep(5)
        assert (caplog.records, handled, len(disconnected)) == ([], [], 1)


async def test_crash_in_on_disconnect_is_logged_and_affects_no_other_client(caplog):
    server = server_stub.reference(on_disconnect=lambda peer: 1 / 0)
    async with server.listen() as address, pipeclient.connect(address) as remaining_client:
        async with pipeclient.connect(address):
            pass
        await wait_until(lambda: "on_disconnect failed" in caplog.text)
        assert (await remaining_client.call(b"on")).body == b"on"


# Listening and serving.


async def test_server_listens_on_loopback_by_default(server):
    async with server.listen() as address:
        assert address.startswith("tcp://127.0.0.1:")


async def test_address_without_a_host_listens_on_loopback(server):
    async with server.listen(":0") as address:
        assert address.startswith("tcp://127.0.0.1:")


async def test_port_in_use_is_an_error_that_names_it(server, address):
    with pytest.raises(OSError, match=f"cannot listen on {address}"):
        async with server.listen(address):
            pass


async def test_listeners_share_actors_and_close_in_any_order(server):
    blocking_handler = BlockingHandler()
    server.route(WORK, order=lambda request: "key")(blocking_handler)

    async def run_listener(task_status):
        with trio.CancelScope() as scope:
            async with server.listen() as address:
                task_status.started((address, scope))
                await trio.sleep_forever()

    async with trio.open_nursery() as nursery:
        first_address, first_scope = await nursery.start(run_listener)
        async with server.listen() as address, pipeclient.connect(address) as second:
            async with pipeclient.connect(first_address) as first:
                one = await first.send(b"1", type=WORK)
                await wait_until(lambda: blocking_handler.started_bodies)
                two = await second.send(b"2", type=WORK)
                await second.call(b"", type=SHA256)
                assert blocking_handler.started_bodies == [b"1"]
                blocking_handler.open()
                await first.receive(one)
                await second.receive(two)
            first_scope.cancel()
            await wait_until(lambda: not nursery.child_tasks)
            assert (await second.call(b"3", type=WORK)).body == b"3"


async def test_serve_returns_and_closes_its_stream_when_the_client_disconnects(server):
    local_stream, remote_stream = trio.testing.memory_stream_pair()

    async def open_stream():
        return local_stream

    with trio.fail_after(TEST_TIMEOUT):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(server.serve, remote_stream)
            async with pipeclient.connect(open_stream) as client:
                await client.call(b"")
    with pytest.raises(trio.ClosedResourceError):
        await remote_stream.send_all(b"x")


async def test_error_in_the_listen_block_cancels_handlers_and_propagates_unchanged(server):
    events = []

    @server.route(WORK)
    async def block_forever(request):
        try:
            events.append("in")
            await trio.sleep_forever()
        finally:
            events.append("out")

    with pytest.raises(KeyError):
        async with server.listen() as address, pipeclient.connect(address) as client:
            await client.send(b"", type=WORK)
            await wait_until(lambda: events)
            raise KeyError
    assert events == ["in", "out"]


def test_server_is_reusable_and_leaks_no_task_or_thread(server):
    async def use_server():
        tasks, threads = trio.lowlevel.current_statistics().tasks_living, set(threading.enumerate())
        async with server.listen() as address, pipeclient.connect(address) as client:
            await client.call_many([b"0"] * 100, type=SLEEP)
            await client.call_many([b""] * 100, type=SHA256)
            pool = {t for t in set(threading.enumerate()) - threads if "server_stub" in t.name}
        await wait_all_tasks_blocked()
        assert trio.lowlevel.current_statistics().tasks_living == tasks
        assert len(pool) == 8
        await wait_until(lambda: not any(thread.is_alive() for thread in pool))

    trio.run(use_server)
    trio.run(use_server)


async def test_no_state_of_a_disconnected_client_is_retained():
    class Key:
        pass

    alive = weakref.WeakSet()

    def create_tracked_key(_):
        alive.add(key := Key())
        return key

    def on_connect(peer):
        variable.set(create_tracked_key(peer))
        return variable.get()

    variable = contextvars.ContextVar("variable")
    server = server_stub.reference(on_connect=on_connect)
    register_handler("async", server, WORK, order=create_tracked_key)(lambda request: None)
    register_handler("thread", server, OTHER, order=create_tracked_key)(lambda request: None)
    server.route(THIRD)(lambda request: (yield b""))
    async with server.listen() as address:
        async with pipeclient.connect(address) as client:
            for type in (WORK, OTHER, SEQUENCE, SHA256, SLEEP):
                await client.call(b"0", type=type)
            await collect_stream(client, type=THIRD)
            assert alive
        await wait_until(lambda: not server.peers)
        for delay in (0, 0.1, 1, 5):  # A worker thread may still be returning from its job.
            await wait_all_tasks_blocked(delay)
            gc.collect()
            if not alive:
                break
        assert not alive


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.server_backends("trio", reason="it tests trio's delivery of Ctrl-C")
def test_ctrl_c_during_a_handler_stops_the_program(streams, server, default_sigint):
    async def raise_sigint(request):
        signal.raise_signal(signal.SIGINT)

    async def stream_sigint(request):
        yield await raise_sigint(request)

    async def main():
        async with open_raw_client(server) as raw:
            await raw.send(pack_frame(REQUEST, 1, type=WORK, flags=STREAM if streams else 0))
            await raw.read()
            await wait_all_tasks_blocked()

    server.route(WORK)(stream_sigint if streams else raise_sigint)
    with pytest.raises(KeyboardInterrupt):
        trio.run(main)
