"""Behaviour common to the trio, asyncio and blocking clients."""

import contextvars
import inspect
import itertools
import socket
import threading
from dataclasses import dataclass

import backends
import pytest
import trio
from backends import (
    COUNT,
    HEADERS,
    HOLD,
    RECORD,
    StubService,
    parametrize_all_backends,
    parametrize_backends,
    parametrize_non_trio_backends,
)
from clients import create_numbered_bodies

import pipeclient
from pipeclient import Limits, Message
from pipeclient.typed import Method
from server_stub import BROADCAST, ECHO, FAIL, SEQUENCE, SLEEP

service = backends.service
BLOCKS = 110


@pytest.fixture
def unused_address():
    """A reserved loopback address with no listener."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


@pytest.mark.parametrize("module_name", ["aio", "blocking"], ids=["asyncio", "blocking"])
def test_every_backend_has_every_method_with_the_same_parameters(module_name):
    def get_parameters(method):
        return [(p.name, p.kind, p.default) for p in inspect.signature(method).parameters.values()]

    for name, method in inspect.getmembers(pipeclient.Pool, inspect.isfunction):
        if not name.startswith("_"):
            assert get_parameters(
                getattr(getattr(pipeclient, module_name).Client, name)
            ) == get_parameters(method)


@parametrize_all_backends
async def test_call_returns_the_reply_or_raises_the_error(backend, service):
    async with backend.connect(service.address) as client:
        assert (await client.call(memoryview(b"hi"))).body == b"hi"
        assert (await client.call(b"", type=HEADERS, headers={"a": "b"})).headers == {"a": "b"}
        with pytest.raises(pipeclient.RemoteError, match="why") as caught:
            await client.call(b"why", type=FAIL)
        assert caught.value.maybe_ran and caught.value.request_id == 3


@parametrize_all_backends
async def test_invalid_arguments_fail_only_that_request(backend, service):
    async with backend.connect(service.address) as client:
        with pytest.raises(TypeError, match="encode"):
            await client.call("text")
        with pytest.raises(ValueError, match="timeout"):
            await client.send(b"", timeout=-1)
        with pytest.raises(TypeError, match="on_reply"):
            await client.submit(b"", None)
        with pytest.raises(TypeError, match="many bodies"):
            await client.call_many(b"one")
        with pytest.raises(ValueError, match="timeout"):
            async with client.map([b""], timeout=-1):
                pass
        assert (await client.call(b"ok")).body == b"ok"


@parametrize_all_backends
async def test_invoke_encodes_and_decodes_typed_values(backend, service):
    @dataclass
    class Point:
        x: int

    async with backend.connect(service.address) as client:
        assert await client.invoke(Method(ECHO, Point, Point), Point(3)) == Point(3)


@parametrize_all_backends
async def test_a_timeout_covers_the_wait_for_a_connection(backend, unused_address):
    async with backend.connect(unused_address, lazy=True) as client:
        with pytest.raises(pipeclient.RequestTimeout) as caught:
            await client.call(b"", timeout=0.05)
        assert not caught.value.maybe_ran


@parametrize_all_backends
async def test_entering_raises_when_nothing_listens(backend, unused_address):
    with pytest.raises(pipeclient.ConnectFailed, match=unused_address):
        async with backend.connect(unused_address):
            pass


@parametrize_all_backends
async def test_replies_are_received_by_id_once(backend, service):
    async with backend.connect(service.address) as client:
        await client.wait_connected()
        ids = [await client.send(body) for body in create_numbered_bodies(5)]
        for id, body in reversed(list(zip(ids, create_numbered_bodies(5), strict=True))):
            reply = await client.receive(id)
            assert (reply.id, reply.body) == (id, body)
        with pytest.raises(pipeclient.UnknownRequest):
            await client.receive(ids[0])


@parametrize_all_backends
async def test_cancel_reaches_the_server_and_discards_the_request(backend, service):
    async with backend.connect(service.address) as client:
        id = await client.send(b"", type=HOLD)
        await backend.wait_until(lambda: service.handler_started.acquire(False))
        client.cancel(id)
        assert client.statistics().in_flight == client.statistics().unreceived == 0
        await backend.wait_until(lambda: service.handler_finished.acquire(False))


@parametrize_all_backends
async def test_full_window_blocks_the_sender_until_its_timeout(backend, service):
    async with backend.connect(service.address, limits=Limits(max_in_flight=1)) as client:
        first = await client.send(b"", type=HOLD)
        with pytest.raises(pipeclient.RequestTimeout) as caught:
            await client.send(b"", timeout=0.05)
        assert not caught.value.maybe_ran
        client.cancel(first)


@parametrize_all_backends
async def test_full_buffer_blocks_notify_until_its_timeout(backend, unused_address):
    with pytest.raises(pipeclient.ConnectionLost, match="1 one-way"):
        async with backend.connect(
            unused_address, lazy=True, timeout=0.05, limits=Limits(max_buffer=9)
        ) as c:
            await c.notify(b"fits")
            with pytest.raises(pipeclient.RequestTimeout):
                await c.notify(b"waits")


@parametrize_all_backends
async def test_requests_of_all_kinds_keep_their_order(backend, service):
    async with backend.connect(service.address) as client:
        for _ in range(50):
            await client.notify(b"", type=SEQUENCE)
            await client.submit(b"", lambda _: None, type=SEQUENCE)
            id = await client.send(b"", type=SEQUENCE)
        assert (await client.receive(id)).body == b"150"


@parametrize_all_backends
async def test_exit_delivers_one_way_messages_as_they_were_when_sent(backend, service):
    body = bytearray()
    async with backend.connect(service.address) as client:
        for number in create_numbered_bodies(100):
            body[:] = number
            await client.notify(body, type=RECORD)
    await backend.wait_until(lambda: service.recorded == create_numbered_bodies(100))
    with pytest.raises(pipeclient.ClientClosed):
        await client.call(b"")
    assert client.statistics().state == "closed"


@parametrize_all_backends
async def test_exception_propagates_from_the_block_immediately_and_unchanged(backend, service):
    with pytest.raises(KeyError):
        async with backend.connect(service.address, timeout=None) as client:
            await client.send(b"", type=HOLD)
            raise KeyError


@pytest.mark.parametrize("kind", [list, iter])
@parametrize_all_backends
async def test_call_many_keeps_order_and_reports_errors(backend, service, kind):
    async with backend.connect(service.address) as client:
        replies = await client.call_many(kind(create_numbered_bodies(3000)))
        assert [reply.body for reply in replies] == create_numbered_bodies(3000)
        mixed = [b"a", Message(b"no", type=FAIL), "text"]
        results = await client.call_many(kind(mixed), return_errors=True)
        assert [type(result) for result in results] == [Message, pipeclient.RemoteError, TypeError]
        with pytest.raises(pipeclient.RemoteError):
            await client.call_many(kind([Message(b"", type=HOLD), Message(b"", type=FAIL)]))
        assert client.statistics().in_flight == 0


@parametrize_all_backends
async def test_a_source_may_reuse_one_buffer(backend, service):
    def reuse_buffer(buffer):
        for number in create_numbered_bodies(200):
            buffer[:] = number
            yield buffer

    async with backend.connect(service.address) as client:
        replies = await client.call_many(reuse_buffer(bytearray()))
    assert [reply.body for reply in replies] == create_numbered_bodies(200)


@pytest.mark.parametrize("concurrency", [1, 8])
@parametrize_all_backends
async def test_map_consumes_an_infinite_source_lazily(backend, service, concurrency):
    source, seen = itertools.count(), 0
    async with backend.connect(service.address) as client:
        async with client.map(source, lambda n: b"%d" % n, concurrency) as results:
            async for number, reply in results:
                assert number == seen == int(reply.body)
                if (seen := seen + 1) == 100:
                    break
        assert next(source) <= 100 + concurrency
        assert client.statistics().in_flight == 0


@parametrize_all_backends
async def test_unordered_map_does_not_wait_for_a_slow_item(backend, service):
    async with (
        backend.connect(service.address) as client,
        client.map([b"600", b"0"], ordered=False, type=SLEEP) as results,
    ):
        assert (await anext(results))[0] == b"0"


@parametrize_all_backends
async def test_a_sources_error_comes_after_the_results_before_it(backend, service):
    def generate_bodies():
        yield from create_numbered_bodies(3)
        raise KeyError

    seen = []
    async with backend.connect(service.address) as client, client.map(generate_bodies()) as results:
        with pytest.raises(KeyError):
            async for item, _ in results:
                seen.append(item)
    assert seen == create_numbered_bodies(3)


@parametrize_all_backends
async def test_a_stream_gives_its_items_and_then_its_error(backend, service):
    async with backend.connect(service.address) as client:
        async with client.stream(b"5000", type=COUNT) as items:
            assert [item.body async for item in items] == create_numbered_bodies(5000)
        seen = []
        with pytest.raises(pipeclient.RemoteError, match="no more"):
            async with client.stream(b"3", type=COUNT, headers={"then": "fail"}) as items:
                async for item in items:
                    seen.append(item.body)
        assert seen == create_numbered_bodies(3)


@parametrize_all_backends
async def test_unread_stream_with_an_increased_window_stays_under_ten_mib(backend):
    service, size, produced = StubService(), 2**16, []

    @service.server.route(BLOCKS)
    async def stream_blocks(request):
        for number in itertools.count():
            if number % 16 == 0 and number < 400:
                await trio.sleep(0.005)  # A reader that empties its buffer increases the window.
            produced.append(number)
            yield bytes(size - 20)

    async def measure_unread_bytes(count):
        nonlocal read_count
        for _ in range(count):
            await anext(items)
        read_count, before = read_count + count, 0
        while before < (before := len(produced)):
            await backend.sleep(0.1)
        return (len(produced) - read_count) * size

    with service:
        async with (
            backend.connect(service.address) as client,
            client.stream(b"", type=BLOCKS) as items,
        ):
            read_count = 0
            unread = [await measure_unread_bytes(count) for count in (400, 20, 20, 100)]
    assert max(unread) < 10 * 2**20


@parametrize_all_backends
async def test_exiting_a_stream_early_cancels_it(backend, service):
    async with backend.connect(service.address) as client:
        async with client.stream(b"1000000000", type=COUNT) as items:
            await anext(items)
        assert client.statistics().in_flight == client.statistics().unreceived == 0
        with pytest.raises(pipeclient.RequestCancelled):
            await anext(items)


@parametrize_all_backends
async def test_each_result_goes_to_its_own_callback(backend, service):
    replies, errors, timeouts = [], [], []
    callbacks = replies.append, errors.append, timeouts.append
    async with backend.connect(service.address) as client:
        for body in create_numbered_bodies(300):
            await client.submit(body, *callbacks)
        await client.submit(b"", *callbacks, type=FAIL)
        await client.submit(b"", *callbacks, type=HOLD, timeout=0.01)
        await client.drain()
        assert [reply.body for reply in replies] == create_numbered_bodies(300)
        assert [type(error) for error in errors + timeouts] == [
            pipeclient.RemoteError,
            pipeclient.RequestTimeout,
        ]


@parametrize_all_backends
async def test_callbacks_make_calls_even_under_backpressure(backend, service):
    echoes = []
    async with backend.connect(service.address, limits=Limits(max_in_flight=4)) as client:

        async def call_again(reply):
            echoes.append((await client.call(reply.body)).body)

        for body in create_numbered_bodies(100):
            await client.submit(body, call_again)
    assert echoes == create_numbered_bodies(100)


@parametrize_all_backends
async def test_no_callback_starts_after_its_cancel(backend, service):
    executed, ids = [], []
    async with backend.connect(service.address) as client:

        async def cancel_remaining(_):
            await backend.wait_until(lambda: len(ids) == 10 and not client.statistics().in_flight)
            for id in ids:
                client.cancel(id)

        await client.submit(b"", cancel_remaining)
        for _ in range(10):
            ids.append(await client.submit(b"", executed.append))
    assert executed == []


@parametrize_all_backends
async def test_drain_inside_a_callback_raises_from_the_block(backend, service):
    with pytest.raises(RuntimeError, match="inside a callback"):
        async with backend.connect(service.address) as client:

            async def drain_client(_):
                await client.drain()

            await client.submit(b"", drain_client)


@parametrize_all_backends
async def test_failure_without_a_callback_propagates_from_the_block(backend, service):
    with pytest.raises(pipeclient.RemoteError):
        async with backend.connect(service.address) as client:
            await client.submit(b"", print, type=FAIL)


@parametrize_non_trio_backends
async def test_callback_errors_are_logged_and_the_first_is_raised(backend, service, caplog):
    def raise_error(reply):
        raise KeyError(reply.body)

    with pytest.raises(KeyError, match="0"):
        async with backend.connect(service.address) as client:
            for body in create_numbered_bodies(2):
                await client.submit(body, raise_error)
            await client.drain()
            assert (await client.call(b"alive")).body == b"alive"
    assert [
        record.exc_info[1].args[0] for record in caplog.records if record.exc_info
    ] == create_numbered_bodies(2)


@parametrize_all_backends
async def test_hello_and_on_connect_come_before_other_requests(backend, service):
    async def authenticate(handle):
        assert (await handle.call(b"", type=SEQUENCE)).body == b"1"

    options = {"on_connect": authenticate, "hello": lambda: {"token": "t"}, "lazy": True}
    async with backend.connect(service.address, **options) as client:
        assert (await client.call(b"", type=SEQUENCE)).body == b"2"
        assert (await client.call(b"", type=HEADERS)).headers == {"token": "t"}


@parametrize_all_backends
async def test_an_observer_sees_the_callers_context(backend, service):
    user, seen = contextvars.ContextVar("user"), []

    class RecordingObserver(pipeclient.Observer):
        def request_started(self, request):
            seen.append(user.get(None))

    async with backend.connect(service.address, observer=RecordingObserver()) as client:
        user.set("ann")
        await client.call(b"")
        await client.call_many([b""])
        await client.call_many(iter([b""]))
        async with client.stream(b"0", type=COUNT):
            pass
    assert seen == ["ann"] * 4


@parametrize_non_trio_backends
async def test_user_functions_run_on_the_documented_threads(backend, service):
    threads = {}

    def record_thread(name, result=None):
        threads[name] = threading.current_thread()
        return result

    async with backend.connect(
        lambda: record_thread("addresses", [service.address]),
        hello=lambda: record_thread("hello", {}),
        on_connect=lambda _: record_thread("on_connect"),
        on_push=lambda _: record_thread("on_push"),
    ) as client:
        await client.submit(b"", lambda _: record_thread("on_reply"), type=BROADCAST)
        await client.call_many(record_thread("bodies", body) for body in [b""])
        async with client.map([b""], lambda body: record_thread("request", body)) as results:
            await anext(results)
    on_caller = {name for name, thread in threads.items() if thread is threading.current_thread()}
    on_worker = {"addresses"}
    if isinstance(backend, backends.BlockingBackend):
        on_worker |= {"hello", "on_connect", "on_push", "on_reply"}
    assert len(threads) == 7 and on_caller == threads.keys() - on_worker
    assert not any("I/O" in thread.name for thread in threads.values())


@parametrize_all_backends
async def test_a_pool_spreads_requests_and_pick_keeps_a_key_on_one_server(backend, service):
    with StubService() as other:
        async with backend.connect([service.address, other.address]) as pool:
            while not (service.recorded and other.recorded):
                await pool.call(b"any", type=RECORD)
            for _ in range(20):
                await pool.pick("key").call(b"mine", type=RECORD)
    assert {service.recorded.count(b"mine"), other.recorded.count(b"mine")} == {0, 20}


@parametrize_backends("blocking")
async def test_map_yields_completed_replies_before_reading_its_source_again(backend, service):
    seen = []

    class RecordingObserver(pipeclient.Observer):
        def request_ended(self, request, outcome, duration):
            ended.release()

    class SlowSource:
        """Each item's reply arrives while the next item is being produced."""

        consumed_count = 0

        def __iter__(self):
            return self

        def __next__(self):
            assert self.consumed_count - len(seen) <= 1
            if self.consumed_count:
                assert ended.acquire(timeout=30)
                client.statistics()  # The earlier reply is stored before this call returns.
            if self.consumed_count == 20:
                raise StopIteration
            self.consumed_count += 1
            return b"%d" % (self.consumed_count - 1)

    ended = threading.Semaphore(0)
    async with (
        backend.connect(service.address, observer=RecordingObserver()) as client,
        client.map(SlowSource()) as results,
    ):
        async for _, reply in results:
            seen.append(reply.body)
    assert seen == create_numbered_bodies(20)


@parametrize_all_backends
async def test_result_can_be_received_after_the_block_has_waited_for_it(backend, service):
    async with backend.connect(service.address) as client:
        id = await client.send(b"kept")
    assert (await client.receive(id)).body == b"kept"
    with pytest.raises(pipeclient.PipeError):
        await client.receive(id)


@parametrize_all_backends
async def test_entering_a_lazy_pool_fails_if_its_address_function_does(backend):
    def get_addresses():
        raise pipeclient.ConnectFailed("no registry")

    with pytest.raises(pipeclient.ConnectFailed, match="no registry"):
        async with backend.connect(get_addresses, lazy=True):
            pytest.fail("the block was entered")


@parametrize_non_trio_backends
async def test_first_use_of_a_lazy_pool_waits_only_for_its_addresses(backend, unused_address):
    results = [LookupError("no registry"), [unused_address]]

    def get_addresses():
        if isinstance(results[0], Exception):
            raise results.pop(0)
        return results[0]

    if backend is backends.BACKENDS["blocking"]:
        client = backends.AsyncClientAdapter(pipeclient.blocking.Client(get_addresses, lazy=True))
    else:
        client = backend.connect(get_addresses, lazy=True)
    with pytest.raises(pipeclient.ConnectFailed, match="no registry"):
        await client.submit(b"", print)
    client.cancel(await client.send(b"", timeout=5))
    await (client.close() if backend is backends.BACKENDS["blocking"] else client.aclose())
