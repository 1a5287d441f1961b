"""Behaviour specific to the blocking client: threads, futures and lazy connection."""

import concurrent.futures
import gc
import queue
import signal
import socket
import sqlite3
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress

import backends
import pytest
import trio
from backends import HEADERS, HOLD
from timeouts import TEST_TIMEOUT

import pipeclient
import server_stub
from pipeclient.blocking import Client
from server_stub import FAIL, SEQUENCE, SLEEP

service = backends.service
BARRIER = 110


@contextmanager
def set_switch_interval(seconds):
    before = sys.getswitchinterval()
    sys.setswitchinterval(seconds)
    try:
        yield
    finally:
        sys.setswitchinterval(before)


def test_sixty_four_threads_share_one_connection(service):
    client, start_barrier = Client(service.address), threading.Barrier(64)

    def run_worker(thread):
        start_barrier.wait()
        for iteration in range(20):
            body = b"%d %d" % (thread, iteration)
            assert client.call(body).body == body
        futures = [client.call_future(b"", type=SEQUENCE) for _ in range(20)]
        sequence_numbers = [int(future.result().body) for future in futures]
        assert sequence_numbers == sorted(sequence_numbers)
        return sequence_numbers

    with concurrent.futures.ThreadPoolExecutor(64) as threads:
        sequence_numbers = [
            sequence_number
            for batch in threads.map(run_worker, range(64))
            for sequence_number in batch
        ]
    client.close()
    assert sorted(sequence_numbers) == list(range(1, 64 * 20 + 1))


@pytest.mark.parametrize("wakeup_fault", ["interrupted", "held up"])
@pytest.mark.parametrize("failing_index", range(6))
def test_a_caller_that_fails_to_wake_stalls_no_other_thread(failing_index, wakeup_fault):
    service, arrived, barrier_released = (
        backends.StubService(),
        threading.Semaphore(0),
        trio.Event(),
    )
    answered, release = threading.Semaphore(0), threading.Event()

    @service.server.route(BARRIER, order="none")
    async def wait_at_barrier(request):
        arrived.release()
        if request.body == b"5":
            barrier_released.set()
        await barrier_released.wait()

    def inject_wakeup_fault(
        frame, event, _
    ):  # Simulates a signal handler, which runs on the main thread.
        if event == "c_return" and frame.f_code.co_name == "wait" and barrier_released.is_set():
            if wakeup_fault == "interrupted":
                raise KeyboardInterrupt
            release.wait()

    def run_worker(number):
        sys.setprofile(inject_wakeup_fault if number == failing_index else None)
        with suppress(KeyboardInterrupt):
            client.call(b"%d" % number, type=BARRIER)
        if number != failing_index:
            answered.release()

    with service, Client(service.address) as client:
        try:
            for number in range(6):
                threading.Thread(target=run_worker, args=[number], daemon=True).start()
                assert arrived.acquire(timeout=TEST_TIMEOUT)
            assert all(answered.acquire(timeout=TEST_TIMEOUT) for _ in range(5))
        finally:
            release.set()


def test_failed_first_use_raises_and_the_next_use_reconnects():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        client = Client(address)
        assert client.statistics().state == "connecting"
        for operation in (
            client.call,
            client.send,
            client.notify,
            lambda b: client.submit(b, print),
        ):
            with pytest.raises(pipeclient.ConnectFailed):
                operation(b"")
        with pytest.raises(pipeclient.ConnectFailed):
            client.call_many([b""])
        assert isinstance(client.call_future(b"").exception(), pipeclient.ConnectFailed)
    with server_stub.Stub(server_stub.reference(), address):
        assert client.call(b"up").body == b"up"
        client.close()


def test_invalid_options_fail_before_first_use():
    with pytest.raises(ValueError, match="timeout"):
        Client("127.0.0.1:1", timeout=-1)
    with pytest.raises(TypeError, match="address"):
        Client(7400)
    with pytest.raises(TypeError, match="list of addresses"):
        Client("127.0.0.1:1").pick("key")


def test_a_client_closed_before_use_stays_closed():
    client = Client("127.0.0.1:1")
    client.close()
    client.close()
    with pytest.raises(pipeclient.ClientClosed):
        client.call(b"")


def test_an_async_function_opens_the_stream(service):
    async def open_stream():
        return await trio.open_tcp_stream("127.0.0.1", int(service.address.rpartition(":")[2]))

    with Client(open_stream) as client:
        assert client.call(b"hi").body == b"hi"


def test_cancelling_a_future_cancels_its_request(service):
    with Client(service.address) as client:
        future = client.call_future(b"", type=HOLD)
        assert service.handler_started.acquire(timeout=TEST_TIMEOUT)
        assert future.cancel()
        assert service.handler_finished.acquire(timeout=TEST_TIMEOUT)
        assert concurrent.futures.wait([future], TEST_TIMEOUT).done == {future}


def test_a_future_has_the_body_as_it_was_at_the_call(service):
    body = bytearray(b"before")
    with Client(service.address) as client:
        future = client.call_future(body)
        body[:] = b"after"
        assert future.result().body == b"before"


def test_callbacks_can_wait_for_futures_and_futures_callbacks_can_call(service):
    seen = []
    with Client(service.address) as client:
        client.submit(b"a", lambda reply: seen.append(client.call_future(reply.body).result().body))
        future = client.call_future(b"0.05", type=SLEEP)
        future.add_done_callback(lambda _: seen.append(client.call(b"b").body))
        client.drain()
        assert sorted(seen) == [b"a", b"b"]


def test_future_callback_runs_when_the_client_is_aborted(service):
    errors = queue.Queue()
    with pytest.raises(KeyError), Client(service.address) as client:
        client.call_future(b"", type=HOLD).add_done_callback(lambda f: errors.put(f.exception()))
        raise KeyError
    assert isinstance(errors.get(timeout=TEST_TIMEOUT), pipeclient.ClientClosed)


@pytest.mark.parametrize("window", [1, 5])
def test_call_future_waits_as_soon_as_the_window_is_full(service, window):
    with Client(service.address, limits=pipeclient.Limits(max_in_flight=window)) as client:
        pending_futures = [client.call_future(b"", type=HOLD) for _ in range(window)]
        for _ in range(3):
            error = client.call_future(b"", timeout=0.05).exception(timeout=0)
            assert isinstance(error, pipeclient.RequestTimeout) and not error.maybe_ran
        for future in pending_futures:
            future.cancel()


def test_a_future_has_the_headers_as_they_were_at_the_call(service):
    with Client(service.address) as client, set_switch_interval(TEST_TIMEOUT):
        for _ in range(50):
            future = client.call_future(b"", type=HEADERS, headers=(headers := {}))
            headers["too"] = "late"
            assert future.result().headers == {}


def test_no_callback_starts_before_submit_has_returned_its_id(service):
    ids, early_callbacks = set(), []

    def on_reply(reply):
        if reply.id not in ids:
            early_callbacks.append(reply.id)

    def delay_after_wait(frame, event, _):
        if event == "c_return" and frame.f_code.co_name == "wait":
            time.sleep(0.002)

    # Simulates a thread that is slow inside `submit` and not preempted after it returns.
    with Client(service.address) as client, set_switch_interval(TEST_TIMEOUT):
        for _ in range(20):
            sys.setprofile(delay_after_wait)
            id = client.submit(b"", on_reply)
            sys.setprofile(None)
            ids.add(id)
    assert early_callbacks == []


def test_each_result_goes_to_exactly_one_of_the_racing_threads(service):
    def receive_all(_):
        received = []
        for id in ids:
            with suppress(pipeclient.UnknownRequest):
                received.append(int(client.receive(id).body))
        return received

    with Client(service.address) as client, set_switch_interval(1e-6):
        ids = [client.send(b"%d" % number) for number in range(300)]
        with concurrent.futures.ThreadPoolExecutor(4) as threads:
            received = [number for batch in threads.map(receive_all, range(4)) for number in batch]
        assert sorted(received) == list(range(300))
        assert client.statistics().unreceived == 0


def test_map_takes_a_cursor_that_belongs_to_the_calling_thread(service):
    with closing(sqlite3.connect(":memory:")) as database, Client(service.address) as client:
        rows = database.execute("values (x'61'), (x'62')")
        with client.map(rows, lambda row: row[0]) as results:
            assert [reply.body for _, reply in results] == [b"a", b"b"]


def test_map_sends_while_a_slow_source_produces_its_next_item(service):
    def generate_bodies():
        yield pipeclient.Message(b"", type=HOLD)
        assert service.handler_started.acquire(timeout=TEST_TIMEOUT)
        yield b"second"

    with Client(service.address) as client, client.map(generate_bodies(), ordered=False) as results:
        assert next(results)[1].body == b"second"


def test_closing_ends_threads_that_keep_calling(service):
    def call_until_closed():
        with pytest.raises(pipeclient.ClientClosed):
            while True:
                client.call(b"")

    client = Client(service.address, timeout=600)
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        caller_futures = [threads.submit(call_until_closed) for _ in range(8)]
        client.call_many([b""] * 100)
        client.close()
    assert [future.result() for future in caller_futures] == [None] * 8


def test_a_callback_can_close_the_client(service):
    with Client(service.address) as client:
        client.submit(b"", print, lambda _: client.close(), type=FAIL)
        while client.statistics().state != "closed":
            time.sleep(0.002)
        with pytest.raises(pipeclient.ClientClosed):
            client.call(b"")


def test_an_async_callback_is_an_error(service):
    async def on_reply(reply):
        pass

    with pytest.raises(TypeError, match="plain def"), Client(service.address) as client:
        client.submit(b"", on_reply)


def test_call_from_an_observer_raises_instead_of_deadlocking(service, caplog):
    class ReentrantObserver(pipeclient.Observer):
        def request_ended(self, request, outcome, duration):
            client.call(b"")

    with Client(service.address, observer=ReentrantObserver()) as client:
        client.call(b"")
    assert "cannot wait" in caplog.text


def test_garbage_collected_client_completes_its_requests_and_stops_its_thread(service):
    before, has_started = set(threading.enumerate()), threading.Event()
    client = Client(service.address)
    client.submit(b"", lambda _: has_started.set())  # The background thread reads this reply.
    assert has_started.wait(TEST_TIMEOUT)
    started = [thread for thread in set(threading.enumerate()) - before if "I/O" in thread.name]
    future = client.call_future(b"0.05", type=SLEEP)
    del client
    gc.collect()
    assert future.result(TEST_TIMEOUT).body == b"0.05"
    started[0].join(TEST_TIMEOUT)
    assert not started[0].is_alive()


def test_a_wait_for_a_future_times_out_or_ends_with_its_cancel(service):
    with Client(service.address) as client, concurrent.futures.ThreadPoolExecutor(2) as threads:
        future = client.call_future(b"", type=HOLD)
        wait_futures = [threads.submit(future.result), threads.submit(future.exception)]
        for timeout in (-1, 0, 0.02):
            with pytest.raises(TimeoutError):
                future.result(timeout)
        future.cancel()
        for wait_future in wait_futures:
            assert isinstance(
                wait_future.exception(TEST_TIMEOUT), concurrent.futures.CancelledError
            )


def interrupt_at(step, function, *args):
    def raise_interrupt(frame, event, _):
        nonlocal step
        if (
            event in ("call", "c_return") and (step := step - 1) < 0
        ):  # The events at which Python runs signal handlers.
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    with suppress(KeyboardInterrupt):
        sys.setprofile(raise_interrupt)
        function(*args)
        sys.setprofile(None)


@pytest.mark.parametrize("method", ["result", "exception", "done", "running", "cancelled"])
@pytest.mark.usefixtures("default_sigint")
def test_ctrl_c_at_any_point_of_a_wait_for_a_future_leaves_the_client_usable(method, service):
    with Client(service.address) as client:
        for step in range(40):
            future = client.call_future(b"0.005", type=SLEEP)
            interrupt_at(step, getattr(future, method))
            assert future.result(TEST_TIMEOUT).body == b"0.005"


@pytest.mark.usefixtures("default_sigint")
def test_ctrl_c_at_any_point_of_a_receive_blocks_no_other_thread(service):
    with Client(service.address) as client, concurrent.futures.ThreadPoolExecutor(1) as other:
        for step in range(40):
            own_id, other_id = client.send(b"mine"), client.send(b"theirs")
            client.drain()
            interrupt_at(step, client.receive, own_id)
            assert other.submit(client.receive, other_id).result(TEST_TIMEOUT).body == b"theirs"
