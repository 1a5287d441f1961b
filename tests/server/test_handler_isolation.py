"""No defect in user code reaches past its own request or connection.

The leak tests are also the contract for the private attributes of trio that the server reads.
"""

import asyncio
import contextlib
from functools import partial

import pytest
import trio
from clients import collect_stream, expect_remote_error, open_test_client
from server_backends import is_in_asyncio

import pipeclient
import server_stub
from pipeclient import ErrorCode
from pipeclient.layouts import Id, Layout, Length, Type
from server_stub import SLEEP, in_memory

DEFECTIVE = 100
LAYOUT = Layout([Length(2, "body"), Type(1), Id(2)])

pytestmark = pytest.mark.filterwarnings("ignore:Async generator:ResourceWarning")


async def yield_in_scope(**options):
    with trio.CancelScope(**options):
        yield


async def yield_in_nursery(child=trio.sleep_forever):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(child)
        yield


async def abandon(create_generator, wait=False):
    await anext(create_generator())
    if wait:
        await trio.sleep(0.1)


async def abandon_inside_timeout():
    with contextlib.suppress(RuntimeError), trio.move_on_after(5):
        await abandon(yield_in_nursery)


async def abandon_in_child_task():
    async with trio.open_nursery() as nursery:
        nursery.start_soon(abandon, yield_in_nursery, True)


async def capture_cancelled():
    if is_in_asyncio():
        return asyncio.CancelledError()
    with trio.move_on_after(0):
        try:
            await trio.sleep_forever()
        except trio.Cancelled as cancelled:
            return cancelled


async def raise_stray_cancelled():
    raise await capture_cancelled()


async def raise_error(error_type):
    raise error_type


BASE_EXCEPTIONS = ["SystemExit", "GeneratorExit", "Cancelled"]
GENERATORS = {
    "scope": yield_in_scope,
    "deadline": partial(yield_in_scope, relative_deadline=1),
    "shield": partial(yield_in_scope, shield=True),
    "nursery": yield_in_nursery,
}
DEFECTS = {
    **{name: partial(abandon, create) for name, create in GENERATORS.items()},
    **{f"{name}, wait": partial(abandon, create, True) for name, create in GENERATORS.items()},
    "nursery inside timeout": abandon_inside_timeout,
    "nursery in child task": abandon_in_child_task,
    "SystemExit": partial(raise_error, SystemExit),
    "GeneratorExit": partial(raise_error, GeneratorExit),
    "Cancelled": raise_stray_cancelled,
}
trio_only = pytest.mark.server_backends("trio", reason="it uses cancel scopes or nurseries")
each_defect = pytest.mark.parametrize(
    "defect",
    [
        pytest.param(defect, id=name, marks=() if name in BASE_EXCEPTIONS else trio_only)
        for name, defect in DEFECTS.items()
    ],
)
each_base_exception = pytest.mark.parametrize("name", BASE_EXCEPTIONS)


async def create_raising_function(name):
    errors = {"SystemExit": SystemExit(), "GeneratorExit": GeneratorExit()}
    error = errors.get(name) or await capture_cancelled()

    def raise_it(*arguments):
        raise error

    return raise_it


async def assert_requests_are_unaffected(client):
    """Neither a leaked deadline cancels a request, nor does a leaked shield keep one running."""
    assert (await client.call(b"10", type=SLEEP)).body == b"10"
    with pytest.raises(pipeclient.RequestTimeout):
        await client.call(b"1000", type=DEFECTIVE + 1, timeout=1)
    assert (await client.call(b"next", timeout=1)).body == b"next"


def create_server(**options):
    server = server_stub.reference(**options)

    @server.route(DEFECTIVE + 1)
    async def sleep_in_order(request):
        await trio.sleep(float(request.body))

    return server


@each_defect
async def test_handler_defect_fails_only_its_request(defect, autojump_clock, caplog):
    server = create_server()

    @server.route(DEFECTIVE)
    async def handle(request):
        await defect()

    async with open_test_client(server) as client:
        for _ in range(5):
            defective_id = await client.send(b"", type=DEFECTIVE)
            queued_id = await client.send(b"2", type=DEFECTIVE + 1)
            error = await expect_remote_error(client.receive(defective_id))
            assert error.code == ErrorCode.INTERNAL
            assert (await client.receive(queued_id)).body == b""
        await assert_requests_are_unaffected(client)
    assert f"the handler for type {DEFECTIVE} failed" in caplog.text


@each_defect
async def test_stream_handler_defect_fails_only_its_stream(defect, autojump_clock):
    server = create_server()

    @server.route(DEFECTIVE)
    async def handle(request):
        yield b"item"
        await defect()

    async with open_test_client(server) as client:
        error = await expect_remote_error(collect_stream(client, type=DEFECTIVE))
        assert error.code == ErrorCode.INTERNAL
        await assert_requests_are_unaffected(client)


@each_defect
async def test_on_connect_defect_refuses_only_its_client(defect, autojump_clock):
    defects = [defect]
    server = create_server(on_connect=lambda peer: defects.pop()() if defects else None)
    with pytest.raises(pipeclient.PipeError, match="on_connect failed"):
        async with open_test_client(server) as client:
            await client.call(b"")
    async with open_test_client(server) as client:
        await assert_requests_are_unaffected(client)


@each_defect
async def test_on_disconnect_defect_is_only_logged(defect, autojump_clock, caplog):
    server = create_server(on_disconnect=lambda peer: defect())
    async with in_memory(server) as address, pipeclient.connect(address) as client:
        async with pipeclient.connect(address) as leaving_client:
            await leaving_client.call(b"")
        await assert_requests_are_unaffected(client)
        assert "on_disconnect failed" in caplog.text


@trio_only
async def test_tasks_of_a_leaked_nursery_are_cancelled(server, client, autojump_clock):
    cancelled = trio.Event()

    async def wait_for_cancellation():
        try:
            await trio.sleep_forever()
        finally:
            cancelled.set()

    generator = yield_in_nursery(wait_for_cancellation)

    @server.route(DEFECTIVE)
    async def handle(request):
        await anext(generator)

    await expect_remote_error(client.call(b"", type=DEFECTIVE))
    await trio.sleep(1)
    assert cancelled.is_set()


@trio_only
async def test_generator_abandoned_inside_a_nursery_is_closed(server, client, autojump_clock):
    closed = trio.Event()

    async def yield_once():
        try:
            yield
        finally:
            closed.set()

    @server.route(DEFECTIVE)
    async def handle(request):
        async with trio.open_nursery():
            await abandon(yield_once)
            await closed.wait()
        return b"done"

    assert (await client.call(b"", type=DEFECTIVE)).body == b"done"


@each_base_exception
async def test_base_exception_in_an_order_function_fails_only_its_request(name, server, client):
    server.route(DEFECTIVE, order=await create_raising_function(name))(lambda request: b"")
    assert (await expect_remote_error(client.call(b"", type=DEFECTIVE))).code == ErrorCode.INTERNAL
    assert (await client.call(b"next")).body == b"next"


@each_base_exception
async def test_base_exception_in_an_observer_is_only_logged(name, caplog):
    observer = pipeclient.Observer()
    observer.request_started = observer.request_ended = await create_raising_function(name)
    async with open_test_client(server_stub.reference(observer=observer)) as client:
        assert (await client.call(b"body")).body == b"body"
    assert "an observer failed" in caplog.text


@pytest.mark.parametrize("name", ["SystemExit", "GeneratorExit", "Cancelled", "returns None"])
async def test_error_reply_defect_closes_only_its_connection(name, autojump_clock, caplog):
    error_reply = (
        (lambda *_: None) if name == "returns None" else await create_raising_function(name)
    )
    server = server_stub.reference(layout=LAYOUT, error_reply=error_reply)
    async with open_test_client(server, layout=LAYOUT) as client:
        with pytest.raises(pipeclient.ConnectionLost):
            await client.call(b"", type=server_stub.FAIL)
        assert (await client.call(b"next")).body == b"next"
    assert "error_reply failed" in caplog.text
