"""The calls of an async handler carry its remaining time.

Shields are found through private attributes of trio and asyncio, so these tests are also their
contract.
"""

import asyncio
import math
from contextlib import asynccontextmanager

import pytest
import trio
from clients import open_test_client
from server_backends import is_in_asyncio, open_task_group, run_shielded
from timeouts import wait_until

import pipeclient
from pipeclient.typed import ClientStreamMethod, Method
from server_stub import Server, Stub

GET, UPLOAD = Method("get", None, None), ClientStreamMethod("upload", None, None)
INHERITED, OWN = pytest.approx(50, abs=10), pytest.approx(500, abs=10)


@pytest.fixture
def timeouts():
    return []


@pytest.fixture
def backend_address(timeouts):
    """A server that records the remaining time of each request."""
    server = Server()

    async def record_timeout(request):
        timeouts.append(request.time_left())
        return GET.encode(None)

    server.route("get")(record_timeout)
    server.route("upload", request_stream=True)(record_timeout)

    @server.route("stream")
    async def stream_timeout(request):
        yield await record_timeout(request)

    with Stub(server) as stub:
        yield stub.address


@pytest.fixture
def run_in_handler(backend_address):
    """Await `function(client)` in a handler that has 50 seconds, with a client that has 500."""

    async def run_function(function, **options):
        server = Server(**options)

        @server.route("front")
        async def call_backend(request):
            async with open_backend_client(backend_address) as backend:
                await function(backend)

        async with open_test_client(server) as client:
            await client.call(b"", type="front", timeout=50)

    return run_function


@asynccontextmanager
async def open_backend_client(address):
    open_client = pipeclient.aio.Client if is_in_asyncio() else pipeclient.connect
    async with open_client(address, timeout=500) as client:
        yield client


async def call_backend(backend):
    await backend.call(b"", type="get")


async def test_calls_and_streams_inherit(run_in_handler, timeouts):
    async def make_calls(backend):
        await call_backend(backend)
        await backend.call(b"", type="get", timeout=None)
        await backend.invoke(GET, None)
        await backend.invoke_many(GET, [None])
        await backend.invoke(UPLOAD, [])
        async with backend.stream(b"", type="stream") as items:
            await anext(items)
        async with open_task_group(lambda: call_backend(backend)):
            pass
        await backend.call(b"", type="get", timeout=20)

    await run_in_handler(make_calls)
    assert timeouts == [INHERITED] * 7 + [pytest.approx(20, abs=10)]


async def test_interceptor_passes_the_deadline_on(run_in_handler, timeouts):
    async def pass_through(request, call_next):
        return await call_next(request)

    await run_in_handler(call_backend, interceptors=[pass_through])
    assert timeouts == [INHERITED]


async def test_send_submit_and_notify_inherit_nothing(run_in_handler, timeouts):
    async def make_writes(backend):
        await backend.receive(await backend.send(b"", type="get"))
        await backend.submit(b"", lambda reply: call_backend(backend), type="get")
        await backend.drain()
        await backend.notify(b"", type="get")
        await backend.receive(await backend.send(b"", type="get"))

    await run_in_handler(make_writes)
    assert timeouts == [OWN, OWN, OWN, math.inf, OWN]


async def test_shielded_call_inherits_nothing(run_in_handler, timeouts):
    async def call_in_and_after_shield(backend):
        await run_shielded(call_backend, backend)
        await call_backend(backend)

    await run_in_handler(call_in_and_after_shield)
    assert timeouts == [OWN, INHERITED]


async def test_child_task_of_shielded_code_inherits_nothing(run_in_handler, timeouts):
    async def call_in_child_tasks(backend):
        async with open_task_group(lambda: call_backend(backend)):
            pass
        if is_in_asyncio():
            await asyncio.gather(call_backend(backend))

    await run_in_handler(lambda backend: run_shielded(call_in_child_tasks, backend))
    assert timeouts and timeouts == [OWN] * len(timeouts)


async def test_shield_around_the_server_does_not_stop_inheritance(run_in_handler, timeouts):
    with trio.CancelScope(shield=True):
        await run_in_handler(call_backend)
    assert timeouts == [INHERITED]


async def test_cleanup_after_the_deadline_inherits_nothing(backend_address, timeouts):
    async def clean_up():
        async with open_backend_client(backend_address) as backend:
            await call_backend(backend)

    server = Server()

    @server.route("front")
    async def wait_for_deadline(request):
        try:
            await trio.sleep_forever()
        finally:
            await (clean_up() if is_in_asyncio() else run_shielded(clean_up))

    async with open_test_client(server) as client:
        with pytest.raises(pipeclient.RequestTimeout):
            await client.call(b"", type="front", timeout=0.3)
        await wait_until(lambda: timeouts)
    assert timeouts == [OWN]


async def test_threads_inherit_nothing(backend_address, timeouts):
    def call_on_thread(request):
        with pipeclient.blocking.Client(backend_address, timeout=500) as backend:
            backend.call(b"", type="get")

    async def pass_through(request, call_next):
        return await call_next(request)

    for interceptors in [], [pass_through]:
        server = Server(interceptors=interceptors)
        server.route("front")(call_on_thread)
        async with open_test_client(server) as client:
            await client.call(b"", type="front", timeout=50)
    assert timeouts == [OWN, OWN]


async def test_call_after_the_deadline_is_a_timeout_and_no_crash(backend_address, timeouts, caplog):
    server, errors = Server(), []

    @server.route("front")
    async def call_too_late(request):
        async with open_backend_client(backend_address) as backend:
            request.deadline -= 50  # Its timer has not fired yet.
            try:
                await call_backend(backend)
            except BaseException as error:
                errors.append(type(error))
                raise

    async with open_test_client(server) as client:
        with pytest.raises(pipeclient.RequestTimeout):
            await client.call(b"", type="front", timeout=50)
    assert errors == [pipeclient.RequestTimeout] and not timeouts and not caplog.text
