"""The server on plain `asyncio.run` and `uvloop.run`, with handlers that use asyncio itself."""

import asyncio
import contextlib
import contextvars
import gc
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import trio
from clients import collect_stream, expect_remote_error, get_bodies
from handlers import OTHER, WORK
from timeouts import TEST_TIMEOUT

import server_stub
from pipeclient import (
    ConnectionLost,
    ErrorCode,
    Message,
    PipeError,
    RemoteError,
    aio,
    blocking,
    connect,
)
from pipeclient.reactor import asyncio_backend
from server_stub import SHA256, SLEEP, Stub, hooks

pytestmark = pytest.mark.server_backends("asyncio", "uvloop")

ITEM = bytes(2**19)  # Two of them use up a stream's initial credit.


@pytest.fixture
def server_backend(request):
    """Replaces the directory's fixture, so that nothing is patched."""
    pytest.importorskip(request.param)
    return request.param


def run_on_loop(test):
    """Run an async test with the backend's own `run`."""

    def run_test(server_backend, **fixtures):
        pytest.importorskip(server_backend).run(asyncio.wait_for(test(**fixtures), TEST_TIMEOUT))

    names = "server_backend", *inspect.signature(test).parameters
    parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
    run_test.__signature__ = inspect.Signature(parameters)
    return run_test


@contextlib.asynccontextmanager
async def open_client(server):
    async with server.listen() as address, aio.Client(address) as client:
        yield client


async def wait_until(condition):
    while not condition():
        await asyncio.sleep(0.002)


async def sleep_forever():
    await asyncio.Event().wait()


@run_on_loop
async def test_concurrent_handlers_have_their_own_task_timeout_and_context(server):
    variable, tasks = contextvars.ContextVar("variable"), set()

    async def get_variable():
        return variable.get()

    @server.route(WORK, order="none")
    async def use_asyncio(request):
        variable.set(request.body)
        tasks.add(task := asyncio.current_task())
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.001):
                await sleep_forever()
        async with asyncio.TaskGroup() as group:
            child = group.create_task(get_variable())
        assert (asyncio.current_task(), task.cancelling()) == (task, 0)
        return child.result() + await asyncio.to_thread(variable.get)

    async with open_client(server) as client:
        replies = await client.call_many([b"%d" % n for n in range(50)], type=WORK)
    assert (get_bodies(replies), len(tasks)) == ([b"%d%d" % (n, n) for n in range(50)], 50)


async def cancel_own_task():
    asyncio.current_task().cancel()


async def cancel_own_task_and_wait():
    asyncio.current_task().cancel()
    await sleep_forever()


async def swallow_own_cancellation():
    with contextlib.suppress(asyncio.CancelledError):
        await cancel_own_task_and_wait()


async def cancel_own_task_later():
    asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)


async def await_cancelled_future():
    (future := asyncio.Future()).cancel()
    await future


async def abandon_timeout():
    async def yield_in_timeout():
        async with asyncio.timeout(0):
            yield

    await anext(yield_in_timeout())


async def exit_after_waiting():
    await asyncio.sleep(0)
    raise SystemExit


each_defect = pytest.mark.parametrize(
    ("defect", "fails"),
    [
        (cancel_own_task, False),
        (cancel_own_task_and_wait, True),
        (swallow_own_cancellation, False),
        (cancel_own_task_later, False),
        (await_cancelled_future, True),
        (abandon_timeout, False),
        (exit_after_waiting, True),
    ],
)


@each_defect
@run_on_loop
async def test_handler_defect_reaches_no_other_request(defect, fails, server, caplog):
    @server.route(WORK)
    async def run_defect(request):
        await defect()

    @server.route(OTHER)
    async def sleep_in_order(request):
        await asyncio.sleep(0.002)

    async with open_client(server) as client:
        messages = [Message(b"", type=type) for type in (WORK, OTHER) * 5]
        results = await client.call_many(messages, return_errors=True)
    codes = [getattr(result, "code", None) for result in results]
    assert codes == [ErrorCode.INTERNAL if fails else None, None] * 5
    assert len(caplog.records) == 5 * fails


@each_defect
@run_on_loop
async def test_hook_defect_reaches_no_other_client(defect, fails):
    server = server_stub.reference(
        on_connect=lambda peer: defect() if peer.hello else None, on_disconnect=lambda _: defect()
    )
    async with server.listen() as address, aio.Client(address) as client:
        with (
            pytest.raises(PipeError, match="on_connect failed")
            if fails
            else contextlib.nullcontext()
        ):
            async with aio.Client(address, hello={"run": "defect"}) as other_client:
                await other_client.call(b"")
        assert (await client.call(b"0.002", type=SLEEP)).body == b"0.002"
    assert server.config.connection_count == 0


@run_on_loop
async def test_task_that_a_finished_handler_kept_runs_no_other_request(server):
    tasks = []

    @server.route(WORK)
    async def keep_task(request):
        tasks.append(asyncio.current_task())

    @server.route(OTHER)
    async def cancel_kept_task(request):
        tasks.pop().cancel()
        await asyncio.sleep(0)
        return b"done"

    async with open_client(server) as client:
        await client.call(b"", type=WORK)
        assert (await client.call(b"", type=OTHER)).body == b"done"


@run_on_loop
async def test_timeouts_held_across_a_yield_reach_the_handler(server):
    timeout_count = 0

    @server.route(WORK)
    async def export(request):
        nonlocal timeout_count
        yield ITEM
        yield ITEM[:-100]
        for _ in range(3):
            try:
                async with asyncio.timeout(0.01):
                    yield ITEM
                    await sleep_forever()
            except TimeoutError:
                timeout_count += 1
        yield b"end"

    async with open_client(server) as client, client.stream(b"", type=WORK) as items:
        await wait_until(lambda: timeout_count)
        await asyncio.sleep(0.05)  # The second timeout also expires in a wait for credit.
        bodies = [item.body async for item in items]
    assert (len(bodies), bodies[-1], timeout_count) == (6, b"end", 3)


@run_on_loop
async def test_cancelled_stream_closes_its_task_group_without_an_error(server, caplog):
    children = []

    @server.route(WORK)
    async def export(request):
        async with asyncio.TaskGroup() as group:
            children.append(group.create_task(sleep_forever()))
            while True:
                yield ITEM

    async with open_client(server) as client:
        async with client.stream(b"", type=WORK) as items:
            await anext(items)
        await wait_until(children[0].cancelled)
    assert caplog.records == []


@run_on_loop
async def test_error_in_a_task_group_reaches_the_caller(server):
    async def raise_error():
        raise RemoteError(1001, "deliberate")

    @server.route(WORK)
    async def raise_in_group(request):
        async with asyncio.TaskGroup() as group:
            group.create_task(raise_error())
            await sleep_forever()

    async with open_client(server) as client:
        assert (await expect_remote_error(client.call(b"", type=WORK))).code == 1001


def create_blocked_server(events):
    """Its WORK and OTHER handlers never finish. They and `on_disconnect` append to `events`."""
    server = server_stub.reference(on_disconnect=lambda peer: events.append("disconnect"))

    @server.route(WORK, order="none")
    async def block_forever(request):
        events.append("start")
        try:
            await sleep_forever()
        finally:
            events.append("end")

    @server.route(OTHER)
    async def stream_nothing(request):
        yield await block_forever(request)

    return server


async def start_listening(server):
    async def listen_forever():
        async with server.listen() as bound:
            address.set_result(bound)
            await sleep_forever()

    address = asyncio.Future()
    return asyncio.create_task(listen_forever()), await address


@pytest.mark.parametrize("cancel_count", [1, 2, 10])
@run_on_loop
async def test_cancelled_listen_task_ends_its_handlers_and_connections(cancel_count, caplog):
    task, address = await start_listening(server := create_blocked_server(events := []))
    async with aio.Client(address, reconnect=None) as client:
        id = await client.send(b"", type=WORK)
        await wait_until(lambda: events)
        for _ in range(cancel_count):
            task.cancel()
            await asyncio.sleep(0)
        await asyncio.wait([task])
        assert (task.cancelled(), events) == (True, ["start", "end", "disconnect"])
        with pytest.raises(ConnectionLost):
            await client.receive(id)
    assert (server.peers, server.config.connection_count, caplog.records) == ([], 0, [])


@pytest.mark.parametrize("work", ["call", "stream", "one-way", "one-way, disconnected"])
def test_end_of_the_run_closes_open_connections(work, server_backend, caplog):
    server, count = create_blocked_server(events := []), 20

    def send_work(address):
        client = stack.enter_context(blocking.Client(address, reconnect=None))
        for _ in range(count):
            if work == "stream":
                stack.enter_context(client.stream(b"", type=OTHER))
            else:
                (client.send if work == "call" else client.notify)(b"", type=WORK)
        client.call(b"")
        if work.endswith("disconnected"):
            client.close()

    async def leave_server_running():
        task, address = await start_listening(server)
        await asyncio.to_thread(send_work, address)
        await wait_until(lambda: len(events) == count)
        return task

    with contextlib.ExitStack() as stack:
        assert pytest.importorskip(server_backend).run(leave_server_running()).cancelled()
        assert events == ["start"] * count + ["end"] * count + ["disconnect"]
    assert (server.peers, server.config.connection_count) == ([], 0)
    assert [record.message for record in caplog.records if record.levelname == "ERROR"] == []


def test_one_server_runs_on_trio_and_asyncio_at_once(server, server_backend):
    barrier = threading.Barrier(2, timeout=TEST_TIMEOUT)

    async def exchange_messages(open_client, run_in_thread):
        async with server.listen() as address, open_client(address) as client:
            await client.call(b"")
            await run_in_thread(barrier.wait)
            peer_count = len(server.peers)
            for type in (SLEEP, SHA256):
                await client.call_many([b"0.001"] * 100, type=type)
            await run_in_thread(barrier.wait)
        return peer_count

    run = pytest.importorskip(server_backend).run
    with ThreadPoolExecutor() as pool:
        on_trio = pool.submit(trio.run, exchange_messages, connect, trio.to_thread.run_sync)
        assert (run(exchange_messages(aio.Client, asyncio.to_thread)), on_trio.result()) == (2, 2)
    assert (server.peers, server.config.connection_count) == ([], 0)


@run_on_loop
async def test_listening_leaks_no_task_thread_or_descriptor(server):
    process = psutil.Process()
    count_descriptors = getattr(process, "num_fds", None) or process.num_handles
    server.route(WORK)(lambda request: (yield b""))

    async def use_server():
        async with open_client(server) as client:
            for type in (SLEEP, SHA256):
                await client.call_many([b"0"] * 50, type=type)
            await collect_stream(client, type=WORK)

    await use_server()
    gc.collect()
    tasks, threads, count = asyncio.all_tasks(), set(threading.enumerate()), count_descriptors()
    for _ in range(10):
        await use_server()
    await wait_until(lambda: asyncio.all_tasks() <= tasks and set(threading.enumerate()) <= threads)
    assert count_descriptors() <= count


def test_stub_runs_its_handlers_on_the_selected_loop(server, server_backend):
    @server.route(WORK)
    async def get_loop_module(request):
        return type(asyncio.get_running_loop()).__module__.encode()

    with Stub(server, backend=server_backend) as stub, blocking.Client(stub.address) as client:
        assert client.call(b"", type=WORK).body.startswith(server_backend.encode())


@run_on_loop
async def test_handler_that_suppresses_cancellation_does_not_block_the_close(server, monkeypatch):
    monkeypatch.setattr(asyncio_backend, "_CLEANUP_TIMEOUT", 0.2)
    monkeypatch.setattr(hooks, "_CLEANUP_TIMEOUT", 0.2)
    events = []

    @server.route(WORK)
    async def suppress_cancellation(request):
        events.append("started")
        with contextlib.suppress(asyncio.CancelledError):
            await sleep_forever()
        await asyncio.sleep(0.01)
        events.append("cleaned up")
        for _ in range(3):
            with contextlib.suppress(asyncio.CancelledError):
                await sleep_forever()
        events.append("ended")

    with pytest.raises(LookupError):
        async with open_client(server) as client:
            await client.send(b"", type=WORK)
            await wait_until(lambda: events)
            raise LookupError
    assert events == ["started", "cleaned up", "ended"]
