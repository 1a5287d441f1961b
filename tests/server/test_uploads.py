"""Uploads and bidirectional streams, on every client and with both kinds of handler."""

import gc
import hashlib
import queue
import threading
import time
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack

import pytest
import trio
from client_adapters import connect, connect_pool, on_all_clients, trio_only
from clients import expect_remote_error, open_test_client
from timeouts import wait_until

import pipeclient
import server_stub
from pipeclient import ErrorCode, Message, RemoteError
from server_stub import in_memory

pytestmark = on_all_clients

CHUNK = bytes(2**16)
WINDOW_CHUNKS = 16
server_only = trio_only("it tests the server")


@pytest.fixture(params=["async", "thread"])
def kind(request):
    return request.param


@pytest.fixture
def events():
    return []


@pytest.fixture
def server(events):
    return create_server(events)


def create_server(events, order=None, **options):
    """`events` gets each item's body, and then "complete" or "aborted"."""
    server = server_stub.reference(**options)

    def record_item(item):
        if item.body == b"fail":
            raise RemoteError(1001, "invalid item")
        events.append(item.body)
        return item.body == b"return"

    @server.route("async.store", request_stream=True, order=order)
    async def store_on_loop(request):
        try:
            async for item in request.stream:
                if record_item(item):
                    return b"early"
        except BaseException:
            events.append("aborted")
            raise
        events.append("complete")
        return request.body

    @server.route("thread.store", request_stream=True, order=order)
    def store_on_thread(request):
        try:
            if any(map(record_item, request.stream)):
                return b"early"
        except BaseException:
            events.append("aborted")
            raise
        events.append("complete")
        return request.body

    @server.route("async.echo", request_stream=True)
    async def echo_on_loop(request):
        async for item in request.stream:
            yield item

    @server.route("thread.echo", request_stream=True)
    def echo_on_thread(request):
        yield from request.stream

    return server


def count_upload_threads():
    return sum(each.name == "server_stub upload" for each in threading.enumerate())


async def listen_until_stopped(listener, stop, task_status):
    async with listener as address:
        task_status.started(address)
        await stop.wait()


async def send_until_blocked(stream):
    """Return how many chunks were sent. Needs a mock clock."""
    count = 0
    with trio.move_on_after(1):
        while count < 1000:
            await stream.send(CHUNK)
            count += 1
    return count


async def test_upload_delivers_items_in_order(kind, tcp_client, events):
    bodies = [b"", b"a", bytes(3 * 2**20), *(b"%d" % index for index in range(100))]
    async with tcp_client.open_stream(b"first", type=f"{kind}.store") as stream:
        for body in bodies:
            await stream.send(bytearray(body))
        await stream.send_eof()
        await stream.send_eof()
        with pytest.raises(RuntimeError, match="send_eof"):
            await stream.send(b"late")
        assert [item async for item in stream] == []
        reply = await stream.receive_reply()
    assert (reply.body, reply.type) == (b"first", f"{kind}.store")
    assert events == [*bodies, "complete"]


async def test_items_keep_their_type_and_headers(kind, client):
    async with client.open_stream(type=f"{kind}.echo") as stream:
        for type in ("other", 7):
            await stream.send(Message(b"x", type=type, headers={"a": "b"}))
            item = await anext(stream)
            assert (item.body, item.type, item.headers) == (b"x", type, {"a": "b"})
        with pytest.raises(pipeclient.MessageTooLarge):
            await stream.send(bytes(2**24))
        await stream.send(b"y")
        assert (await anext(stream)).type == f"{kind}.echo"


async def test_one_task_sends_while_another_reads(kind, tcp_client):
    async def send_chunks():
        for index in range(4 * WINDOW_CHUNKS):
            await stream.send(bytes([index]) + CHUNK)
        await stream.send_eof()

    async with tcp_client.open_stream(type=f"{kind}.echo") as stream, trio.open_nursery() as tasks:
        tasks.start_soon(send_chunks)
        assert [item.body[0] async for item in stream] == list(range(4 * WINDOW_CHUNKS))


async def test_slow_handler_holds_one_window(server, client, autojump_clock):
    @server.route("slow", request_stream=True, order="none")
    async def count_later(request):
        await trio.sleep(10)
        return b"%d" % len([item async for item in request.stream])

    async with client.open_stream(type="slow") as stream:
        assert await send_until_blocked(stream) == WINDOW_CHUNKS
        assert (await client.call(b"other", timeout=1)).body == b"other"
        await stream.send_eof()
        assert int((await stream.receive_reply()).body) == WINDOW_CHUNKS


async def test_slow_caller_stops_both_directions(client, autojump_clock):
    async with client.open_stream(type="async.echo") as stream:
        count = await send_until_blocked(stream)
        assert WINDOW_CHUNKS < count <= 2 * WINDOW_CHUNKS + 1
        assert (await client.call(b"other", timeout=1)).body == b"other"
        await stream.send_eof()
        assert len([item async for item in stream]) == count


@server_only
async def test_upload_runs_in_flat_memory(kind, server, tcp_client):
    async def count_on_loop(request):
        return b"%d" % sum([len(item.body) async for item in request.stream])

    def count_on_thread(request):
        return b"%d" % sum(len(item.body) for item in request.stream)

    server.route(100, request_stream=True)(count_on_loop if kind == "async" else count_on_thread)
    tracemalloc.start()
    try:
        async with tcp_client.open_stream(type=100) as stream:
            for _ in range(1024):
                await stream.send(bytearray(CHUNK))
            await stream.send_eof()
            assert int((await stream.receive_reply()).body) == 2**26
        assert tracemalloc.get_traced_memory()[1] < 24 * 2**20
    finally:
        tracemalloc.stop()


async def test_leaving_the_block_aborts_the_upload(kind, client, events):
    async with client.open_stream(type=f"{kind}.store") as stream:
        await stream.send(b"a")
        await wait_until(lambda: events)
    await wait_until(lambda: len(events) == 2)
    assert events == [b"a", "aborted"]
    with pytest.raises(pipeclient.RequestCancelled):
        await stream.send(b"b")
    assert client.statistics().in_flight == 0


async def test_timeout_aborts_the_upload(client, events, autojump_clock):
    async with client.open_stream(type="async.store", timeout=5) as stream:
        await stream.send(b"a")
        with pytest.raises(pipeclient.RequestTimeout):
            await stream.receive_reply()
        await trio.sleep(1)
    assert events == [b"a", "aborted"]


@server_only
async def test_handler_that_suppresses_cancellation_sees_no_end(server, client, events):
    @server.route("stubborn", request_stream=True)
    async def read_after_cancellation(request):
        events.append("started")
        for _ in range(3):
            try:
                await anext(request.stream)
            except BaseException as error:
                events.append(isinstance(error, StopAsyncIteration))

    async with client.open_stream(type="stubborn"):
        await wait_until(lambda: events)
    await wait_until(lambda: len(events) == 4)
    assert events == ["started", False, False, False]


async def test_outage_after_an_item_is_not_retried(kind, server, client, events):
    async with client.open_stream(type=f"{kind}.store", idempotent=True) as stream:
        await stream.send(b"a")
        await wait_until(lambda: events)
        server.peers[0].close()
        with pytest.raises(pipeclient.PipeError) as caught:
            await stream.receive_reply()
        assert caught.value.maybe_ran
        with pytest.raises(type(caught.value)):
            await stream.send(b"b")
    await client.call(b"")
    await wait_until(lambda: len(events) == 2)
    assert events == [b"a", "aborted"]


async def test_outage_before_an_item_is_retried(server, client, events, autojump_clock):
    async with client.open_stream(type="async.store", idempotent=True) as stream:
        await trio.sleep(1)
        server.peers[0].close()
        await trio.sleep(1)
        await stream.send(b"a")
        await stream.send_eof()
        await stream.receive_reply()
    assert events == ["aborted", b"a", "complete"]


async def test_outage_wakes_a_sender_without_credit(server, client, autojump_clock):
    @server.route("close", request_stream=True)
    async def close_later(request):
        await trio.sleep(5)
        request.peer.close()

    async with client.open_stream(type="close") as stream:
        await send_until_blocked(stream)
        with pytest.raises(pipeclient.PipeError):
            await stream.send(CHUNK)


async def test_upload_finishes_during_a_graceful_close(kind, server, client, events):
    async with client.open_stream(b"done", type=f"{kind}.store") as stream:
        await stream.send(b"a")
        await wait_until(lambda: events)
        server.peers[0].close(graceful=True)
        for _ in range(2 * WINDOW_CHUNKS):
            await stream.send(CHUNK)
        await stream.send_eof()
        assert (await stream.receive_reply()).body == b"done"
    assert len(events) == 2 * WINDOW_CHUNKS + 2


async def test_upload_stays_on_one_server_of_a_pool():
    logs = [], []
    async with (
        create_server(logs[0]).listen("tcp://127.0.0.1:0") as first,
        create_server(logs[1]).listen("tcp://127.0.0.1:0") as second,
        connect_pool([first, second]) as pool,
        pool.open_stream(type="async.store") as stream,
    ):
        for _ in range(10):
            await stream.send(b"a")
            await pool.call_many([b""] * 3)
        await stream.send_eof()
        await stream.receive_reply()
    assert sorted(logs, key=len) == [[], [b"a"] * 10 + ["complete"]]


async def test_send_raises_the_error_of_a_handler_that_failed(kind, client):
    async with client.open_stream(type=f"{kind}.store") as stream:
        await stream.send(b"fail")
        with pytest.raises(RemoteError, match="invalid item"):
            for _ in range(1000):
                await stream.send(CHUNK)
    assert client.statistics().reconnects == 0


async def test_send_discards_items_after_the_handler_returned(kind, client, events):
    async with client.open_stream(type=f"{kind}.store") as stream:
        await stream.send(b"return")
        for _ in range(3 * WINDOW_CHUNKS):
            await stream.send(CHUNK)
        await stream.send_eof()
        assert (await stream.receive_reply()).body == b"early"
    assert events == [b"return"]


async def test_wrong_call_shape_fails_only_that_request(client):
    error = await expect_remote_error(client.call(b"", type="async.store"))
    assert error.code == ErrorCode.BAD_REQUEST and "open_stream" in error.message
    for type, code in (0, ErrorCode.BAD_REQUEST), ("missing", ErrorCode.UNKNOWN_TYPE):
        async with client.open_stream(type=type) as stream:
            with pytest.raises(RemoteError) as caught:
                await stream.send(b"a")
                await stream.send_eof()
                await stream.receive_reply()
        assert caught.value.code == code
    assert client.statistics().reconnects == 0


@server_only
async def test_upload_frees_its_connection_at_the_first_read(server, client, autojump_clock):
    @server.route("late", request_stream=True)
    async def read_later(request):
        await trio.sleep(5)
        await anext(request.stream)

    start_time = trio.current_time()
    async with client.open_stream(type="late"):
        await client.call(b"")
    assert trio.current_time() - start_time == pytest.approx(5, abs=0.01)


@server_only
async def test_upload_holds_its_key_until_it_ends(kind, events):
    server = create_server(events, order=lambda request: "key")

    @server.route("read", order_keys=lambda request: ["key", "other"])
    async def record_read(request):
        events.append("read")

    async with open_test_client(server) as client:
        async with client.open_stream(type=f"{kind}.store") as stream:
            await stream.send(b"a")
            await wait_until(lambda: events)
            id = await client.send(b"", type="read")
            await client.call(b"")
            await stream.send_eof()
            await client.receive(id)
        assert events == [b"a", "complete", "read"]


@server_only
async def test_idle_uploads_leave_the_thread_pool_free(events):
    server = create_server(events, threads=1)

    async def upload_item():
        async with client.open_stream(type="thread.store") as stream:
            await stream.send(b"a")
            await trio.sleep_forever()

    async with open_test_client(server) as client, trio.open_nursery() as nursery:
        for _ in range(10):
            nursery.start_soon(upload_item)
        await wait_until(lambda: len(events) == 10)
        reply = await client.call(b"", type=server_stub.SHA256)
        assert reply.body == hashlib.sha256().digest()
        nursery.cancel_scope.cancel()
    await wait_until(lambda: not count_upload_threads())
    assert events == [b"a"] * 10 + ["aborted"] * 10


@server_only
async def test_second_thread_reads_while_the_handler_yields(server, client):
    @server.route("split", request_stream=True)
    def yield_while_reading(request):
        counts = queue.SimpleQueue()

        def read_items():
            with pytest.raises(pipeclient.RequestCancelled):
                for item in request.stream:
                    counts.put(int(item.body))

        threads.append(threading.Thread(target=read_items, daemon=True))
        threads[0].start()
        yield from [CHUNK] * counts.get()

    threads = []
    with trio.fail_after(10):
        async with client.open_stream(type="split") as stream:
            await stream.send(b"%d" % (3 * WINDOW_CHUNKS))
            assert len([item async for item in stream]) == 3 * WINDOW_CHUNKS
    await wait_until(lambda: not threads[0].is_alive())


@server_only
async def test_async_handler_reads_on_a_thread_but_never_blocks_its_loop(server, client):
    @server.route("offload", request_stream=True)
    async def join_on_thread(request):
        with pytest.raises(TypeError, match="async for"):
            next(request.stream)
        return await trio.to_thread.run_sync(b"".join, (item.body for item in request.stream))

    async with client.open_stream(type="offload") as stream:
        for _ in range(2 * WINDOW_CHUNKS):
            await stream.send(CHUNK)
        await stream.send_eof()
        assert (await stream.receive_reply()).body == CHUNK * 2 * WINDOW_CHUNKS


@server_only
async def test_unread_uploads_are_shed_at_max_memory(autojump_clock):
    limits = pipeclient.Limits(max_frame=2**20, max_buffer=2**21)
    server, codes = server_stub.reference(limits=limits, max_memory=2**23), []

    @server.route("stall", request_stream=True, order="none")
    async def read_nothing(request):
        await trio.sleep_forever()

    async def upload_chunks():
        async with client.open_stream(type="stall") as stream:
            try:
                while True:
                    await stream.send(CHUNK)
            except RemoteError as error:
                codes.append(error.code)

    async with in_memory(server) as address, connect(address) as client:
        with trio.move_on_after(10):
            async with trio.open_nursery() as nursery:
                for _ in range(24):
                    nursery.start_soon(upload_chunks)
        assert set(codes) == {ErrorCode.OVERLOADED} and len(codes) >= 16
        await trio.sleep(1)
        assert (await client.call(b"alive")).body == b"alive"
        assert client.statistics().reconnects == 0


async def test_upload_waits_for_a_slot_before_its_items(events, autojump_clock):
    server = create_server(events, limits=pipeclient.Limits(max_in_flight=1))
    async with open_test_client(server) as client:
        id = await client.send(b"2", type=server_stub.SLEEP)
        async with client.open_stream(type="async.store") as stream:
            await stream.send(b"a")
            await stream.send_eof()
            await stream.receive_reply()
        await client.receive(id)
    assert events == [b"a", "complete"]


async def test_upload_works_in_on_connect_and_after_a_reconnect(server, events, autojump_clock):
    async def upload_chunks(client):
        async with client.open_stream(type="async.store") as stream:
            for _ in range(WINDOW_CHUNKS + 2):
                await stream.send(CHUNK)
            await stream.send_eof()
            await stream.receive_reply()

    async with open_test_client(server, on_connect=upload_chunks) as client:
        server.peers[0].close()
        await trio.sleep(0.001)
        await upload_chunks(client)
    assert events == ([CHUNK] * (WINDOW_CHUNKS + 2) + ["complete"]) * 3


@server_only
async def test_stopping_the_server_aborts_uploads_and_ends_their_threads(events):
    async def send_items(type, body):
        async with client.open_stream(type=type) as stream:
            with pytest.raises(pipeclient.PipeError):
                for _ in range(2):
                    await stream.send(body)
                await stream.receive_reply()

    listener = create_server(events, grace=0).listen("tcp://127.0.0.1:0")
    async with trio.open_nursery() as nursery:
        address = await nursery.start(listen_until_stopped, listener, stop := trio.Event())
        async with connect(address) as client, trio.open_nursery() as senders:
            senders.start_soon(send_items, "thread.echo", bytes(2**20))
            senders.start_soon(send_items, "thread.store", b"a")
            senders.start_soon(send_items, "async.store", b"a")
            await wait_until(lambda: len(events) == 4)
            stop.set()
    await wait_until(lambda: not count_upload_threads())
    assert events[4:] == ["aborted"] * 2


@server_only
async def test_thread_uploads_keep_to_the_pool_size_and_their_own_limit(monkeypatch):
    monkeypatch.setattr("server_stub.thread_streams.MAX_UPLOAD_THREADS", 4)
    server, lock, overlaps = server_stub.Server(threads=1), threading.Lock(), []

    @server.route("work", request_stream=True)
    def work_on_items(request):
        for _ in request.stream:
            overlaps.append(lock.locked())
            with lock:
                time.sleep(0.002)
        return b"a"

    async with open_test_client(server) as client, AsyncExitStack() as stack:
        streams = [
            await stack.enter_async_context(client.open_stream(type="work")) for _ in "abcde"
        ]
        error = await expect_remote_error(streams.pop().receive_reply())
        assert error.code == ErrorCode.OVERLOADED
        for stream in streams * 3:
            await stream.send(b"a")
        for stream in streams:
            await stream.send_eof()
            assert (await stream.receive_reply()).body == b"a"
    assert overlaps == [False] * 12


@server_only
async def test_cancelled_upload_that_awaits_a_thread_frees_its_connection(events):
    server, release = create_server(events, threads=1), threading.Event()
    server.route("block", order="none")(lambda request: b"%d" % release.wait(20))
    async with open_test_client(server) as client:
        id = await client.send(b"", type="block")
        try:
            async with client.open_stream(type="thread.store"):
                await wait_until(count_upload_threads)
            await client.call(b"", timeout=5)
        finally:
            release.set()
        await client.receive(id)
    await wait_until(lambda: not count_upload_threads())
    assert events == []


@server_only
async def test_ended_upload_is_freed_without_the_collector(kind):
    class State:
        pass

    async def read_on_loop(request):
        references.append(weakref.ref(request.stream))
        references.append(weakref.ref(state := State()))
        async for _ in request.stream:
            yield b"%d" % id(state)

    def read_on_thread(request):
        references.append(weakref.ref(request.stream))
        references.append(weakref.ref(state := State()))
        for _ in request.stream:
            yield b"%d" % id(state)

    server, references = server_stub.reference(), []
    server.route(100, request_stream=True)(read_on_loop if kind == "async" else read_on_thread)
    gc.disable()
    try:
        async with open_test_client(server) as client:
            for is_complete in True, False:
                async with client.open_stream(type=100) as stream:
                    await stream.send(b"")
                    await anext(stream)
                    if is_complete:
                        await stream.send_eof()
                        await stream.receive_reply()
            with trio.fail_after(5):
                await wait_until(lambda: not any(each() for each in references))
    finally:
        gc.enable()


def test_blocking_client_streams_from_real_threads(kind, server, events):
    def send_chunks():
        for _ in range(3 * WINDOW_CHUNKS):
            stream.send(CHUNK)
        stream.send_eof()

    with server_stub.Stub(server) as stub, pipeclient.blocking.Client(stub.address) as client:
        with client.open_stream(type=f"{kind}.echo") as stream, ThreadPoolExecutor(1) as executor:
            sending = executor.submit(send_chunks)
            assert [item.body for item in stream] == [CHUNK] * 3 * WINDOW_CHUNKS
            sending.result()
        with client.open_stream(type=f"{kind}.store") as stream:
            for count in range(1, 4):  # An item leaves although no thread waits in the client.
                stream.send(b"a")
                trio.run(wait_until, lambda count=count: len(events) == count)


@server_only
async def test_one_way_messages_behind_an_upload_do_not_block_it(events, autojump_clock):
    limits = pipeclient.Limits(max_in_flight=8)
    server = create_server(events, order=lambda request: "key", limits=limits)

    @server.route("note", order=lambda request: "key")
    async def record_note(request):
        events.append("note")

    async with open_test_client(server) as client:
        async with client.open_stream(type="async.store", timeout=20) as stream:
            for _ in range(20):
                await client.notify(b"", type="note")
            await trio.sleep(1)
            await stream.send_eof()
            await stream.receive_reply()
        await trio.sleep(1)
    assert events == ["complete"] + ["note"] * 20
