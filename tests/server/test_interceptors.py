"""Interceptors around every kind of handler."""

import contextvars
import threading

import pytest
import trio
from clients import collect_stream, expect_remote_error, open_test_client
from timeouts import wait_until

from pipeclient import ErrorCode, Message, RemoteError
from server_stub import Server

USER = contextvars.ContextVar("user", default=b"nobody")
KINDS = [
    f"{runner}.{shape}"
    for runner in ("async", "thread")
    for shape in ("call", "stream", "upload", "duplex")
]


def create_server(events, *interceptors, **options):
    server = Server(interceptors=interceptors, **options)

    def get_user(request):
        events.append("handler")
        if request.body == b"fail":
            raise KeyError("missing")
        return USER.get()

    server.route("thread.call")(get_user)

    @server.route("async.call")
    async def call_on_loop(request):
        return get_user(request)

    @server.route("async.stream")
    async def stream_on_loop(request):
        yield get_user(request)

    @server.route("thread.stream")
    def stream_on_thread(request):
        yield get_user(request)

    @server.route("async.upload", request_stream=True)
    async def upload_on_loop(request):
        await anext(request.stream)
        return get_user(request)

    @server.route("thread.upload", request_stream=True)
    def upload_on_thread(request):
        next(request.stream)
        return get_user(request)

    @server.route("async.duplex", request_stream=True)
    async def duplex_on_loop(request):
        async for _ in request.stream:
            yield get_user(request)

    @server.route("thread.duplex", request_stream=True)
    def duplex_on_thread(request):
        for _ in request.stream:
            yield get_user(request)

    return server


async def call_route(client, kind, body=b""):
    """Return the route's items and its reply, joined."""
    if kind.endswith("call"):
        return (await client.call(body, type=kind)).body
    if kind.endswith("stream"):
        return b"".join(await collect_stream(client, body, type=kind))
    async with client.open_stream(body, type=kind) as stream:
        await stream.send(b"item")
        await stream.send_eof()
        items = [item.body async for item in stream]
        return b"".join(items) + (await stream.receive_reply()).body


def create_tracer(events, name):
    async def trace_request(request, call_next):
        events.append(f"enter {name}")
        USER.set(name.encode())
        try:
            return await call_next(request)
        finally:
            events.append(f"exit {name}")

    return trace_request


@pytest.mark.parametrize("order", ["connection", "none", lambda request: 1])
async def test_first_is_outermost_and_context_reaches_the_handler(order):
    events = []
    tracers = create_tracer(events, "a"), create_tracer(events, "b")
    async with open_test_client(create_server(events, *tracers, order=order)) as client:
        for kind in KINDS:
            events.clear()
            assert await call_route(client, kind) == b"b", kind
            assert events == ["enter a", "enter b", "handler", "exit b", "exit a"], kind


@pytest.mark.parametrize("kind", ["async.call", "thread.call"])
async def test_batches_and_one_way_messages_are_intercepted_in_turn(kind):
    events = []
    async with open_test_client(create_server(events, create_tracer(events, "a"))) as client:
        for _ in range(50):
            await client.notify(b"", type=kind)
        await client.call_many([b""] * 50, type=kind)
    assert events == ["enter a", "handler", "exit a"] * 100


async def test_refusal_keeps_the_handler_from_running():
    async def refuse_request(request, call_next):
        raise RemoteError(ErrorCode.UNAUTHORIZED, "invalid token", {"realm": "test"})

    events = []
    async with open_test_client(create_server(events, refuse_request)) as client:
        for kind in KINDS:
            error = await expect_remote_error(call_route(client, kind))
            assert (error.code, error.details) == (ErrorCode.UNAUTHORIZED, {"realm": "test"})
    assert events == []


async def test_exception_is_mapped():
    async def map_error(request, call_next):
        try:
            return await call_next(request)
        except KeyError as error:
            raise RemoteError(1404, error.args[0]) from None

    async with open_test_client(create_server([], map_error)) as client:
        for kind in KINDS:
            error = await expect_remote_error(call_route(client, kind, b"fail"))
            assert (error.code, error.message) == (1404, "missing"), kind


async def test_result_is_supplied_or_replaced():
    async def replace_result(request, call_next):
        if request.body == b"cached":
            return Message(b"from cache")
        return (await call_next(request)).upper()

    async with open_test_client(create_server([], replace_result)) as client:
        for kind in "async.call", "thread.call", "async.upload", "thread.upload":
            assert await call_route(client, kind, b"cached") == b"from cache"
            assert await call_route(client, kind) == b"NOBODY"


async def test_retry_runs_a_call_again_but_never_resumes_a_stream(caplog):
    async def retry_once(request, call_next):
        try:
            return await call_next(request)
        except KeyError:
            request.body = b""
            return await call_next(request)

    async with open_test_client(create_server([], retry_once)) as client:
        for kind in KINDS:
            if kind.endswith("call"):
                assert await call_route(client, kind, b"fail") == b"nobody"
            else:
                error = await expect_remote_error(call_route(client, kind, b"fail"))
                assert error.code == ErrorCode.INTERNAL, kind
    assert "only once for a stream" in caplog.text


async def test_timeout_around_a_thread_upload_fails_only_that_request():
    async def limit_time(request, call_next):
        with trio.move_on_after(0.02):
            return await call_next(request)
        events.append("timed out")
        await wait_until(lambda: "sent" in events)
        raise RemoteError(1408, "too slow")

    events = []
    server = create_server(events, limit_time)
    async with open_test_client(server) as client:
        async with client.open_stream(type="thread.upload") as stream:
            await wait_until(lambda: events)
            await stream.send(b"late")
            await expect_remote_error(client.call(b"", type="missing"))
            events.append("sent")
            assert (await expect_remote_error(stream.receive_reply())).code == 1408
        assert events == ["timed out", "sent"]


async def test_cancelled_thread_handler_keeps_its_turn_until_it_returns():
    events, release = [], threading.Event()
    server = create_server(events, create_tracer([], "a"))

    @server.route("block")
    def block_thread(request):
        events.append("blocked")
        release.wait(20)
        events.append("released")

    async with open_test_client(server) as client:
        blocked_id = await client.send(b"", type="block")
        await wait_until(lambda: events)
        client.cancel(blocked_id)
        next_id = await client.send(b"", type="async.call")
        await expect_remote_error(client.call(b"", type="missing"))
        release.set()
        await client.receive(next_id)
    assert events == ["blocked", "released", "handler"]


async def test_context_does_not_leak_into_the_next_request():
    async def set_user(request, call_next):
        if request.body:
            USER.set(request.body)
        return await call_next(request)

    async with open_test_client(create_server([], set_user)) as client:
        for kind in KINDS:
            assert await call_route(client, kind, b"admin") == b"admin"
            assert await call_route(client, kind) == b"nobody"


@pytest.mark.parametrize("interceptors", [[lambda request, call_next: b""], [None], print])
def test_invalid_interceptors_are_rejected(interceptors):
    with pytest.raises(TypeError, match="interceptor"):
        Server(interceptors=interceptors)
