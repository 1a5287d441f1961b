"""Real signals at each line of the blocking client, while other threads use it."""

import ctypes
import itertools
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import backends
import pytest
from backends import COUNT, HOLD, RECORD
from interrupts import ignore_unawaited_coroutines, run_traced
from scripts import posix_only
from timeouts import TEST_TIMEOUT

import pipeclient
from pipeclient.blocking import Client
from server_stub import SLEEP

service = backends.service
pytestmark = [posix_only, ignore_unawaited_coroutines]
SOURCE = str(Path(pipeclient.__file__).parent)
# Signals are deferred in the other modules, so a sample of their lines is enough.
UNSAMPLED_FILES = ("blocking.py", "signals.py", "thread_backend.py", "selector.py", "futures.py")
SAMPLE_STRIDE = 8


class HandlerError(Exception):
    pass


def raise_handler_error(*_):
    raise HandlerError


def get_signal_state():
    state = [signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGUSR1)]
    if sys.platform == "linux":
        action = ctypes.create_string_buffer(256)
        ctypes.CDLL(None).sigaction(signal.SIGUSR1, None, action)
        state.append(action.raw[136:140])  # sa_flags
    return state


@contextmanager
def set_handler(handler):
    previous = signal.signal(signal.SIGUSR1, handler)
    signal.siginterrupt(signal.SIGUSR1, False)
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, previous)


@pytest.fixture(params=["SIGINT", "SIGUSR1"])
def signal_number(request, default_sigint):
    with set_handler(raise_handler_error):
        yield getattr(signal, request.param)


def interrupt_each_line(operation, signal_number, stride=SAMPLE_STRIDE, unsampled=UNSAMPLED_FILES):
    """Run `operation` once for each line that it reaches, and yield that line after each run."""
    visited, expected_state, counter = set(), get_signal_state(), itertools.count()
    target = None

    def interrupt_at_new_line(frame, _):
        nonlocal target
        location = frame.f_code.co_filename, frame.f_lineno
        if target is None and location not in visited:
            visited.add(location)
            if location[0].endswith(unsampled) or next(counter) % stride == 0:
                target = location
                signal.raise_signal(signal_number)

    while True:
        target = None
        try:
            run_traced(operation, SOURCE, interrupt_at_new_line)
        except KeyboardInterrupt, HandlerError:
            assert get_signal_state() == expected_state, target
            yield target
        else:
            assert target is None, "the interrupt was lost"
            assert len(visited) > 20
            return


@contextmanager
def call_in_threads(client, thread_count):
    stopped = threading.Event()

    def call_until_stopped(index):
        for number in itertools.count():
            body = b"%d %d" % (index, number)
            assert client.call(body).body == body
            if stopped.wait(0.001):
                return

    with ThreadPoolExecutor(2) as threads:
        futures = [threads.submit(call_until_stopped, index) for index in range(thread_count)]
        try:
            yield
        finally:
            stopped.set()
        for future in futures:
            future.result(TEST_TIMEOUT)


@pytest.mark.parametrize("thread_count", [0, 2])
@pytest.mark.parametrize(
    "name", ["call", "receive", "submit", "notify", "call_many", "map", "stream", "call_future"]
)
def test_an_interrupt_at_any_line_affects_only_its_own_request(
    service, name, thread_count, signal_number, caplog
):
    bodies, accepted, replies = (b"%d" % number for number in itertools.count()), [], []

    def run_operation():
        body = next(bodies)
        match name:
            case "call":
                assert client.call(body).body == body
            case "receive":
                assert client.receive(client.send(body)).body == body
            case "submit":
                client.submit(body, lambda reply: replies.append((reply.body, body)))
                accepted.append(body)
            case "notify":
                client.notify(body, type=RECORD)
                accepted.append(body)
            case "call_many":
                assert [each.body for each in client.call_many(iter([body] * 2))] == [body] * 2
            case "map":
                with client.map(iter([body] * 2), bytes) as results:
                    assert [reply.body for _, reply in results] == [body] * 2
            case "stream":
                with client.stream(b"3", type=COUNT) as items:
                    assert next(items).body == b"0"
            case "call_future":
                assert client.call_future(body).result().body == body

    limits = pipeclient.Limits(max_buffer=4096)
    with Client(service.address, limits=limits) as client:
        run_operation()  # Resolves the lazy imports.
        with call_in_threads(client, thread_count):
            for location in interrupt_each_line(run_operation, signal_number):
                assert client.call(b"next").body == b"next", location
        client.drain()
    assert all(actual == expected for actual, expected in replies)
    delivered = service.recorded + [body for body, _ in replies]
    assert set(accepted) <= set(delivered)
    assert len(set(delivered)) == len(delivered)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_an_interrupt_at_any_line_of_opening_or_closing_leaks_no_thread(service, signal_number):
    clients, threads_before = [Client(service.address)], set(threading.enumerate())

    def open_and_close():
        with clients[0]:
            pass

    open_and_close()
    for location in interrupt_each_line(open_and_close, signal_number, 40, ()):
        clients[0].close()
        with clients[0] as client:
            assert client.call(b"next").body == b"next", location
    deadline = time.monotonic() + TEST_TIMEOUT
    while set(threading.enumerate()) - threads_before:
        assert time.monotonic() < deadline
        time.sleep(0.002)


def call_with_handler(service, client, handler):
    """Run `handler` while the main thread waits for a reply that never comes."""

    def send_signal():
        assert service.handler_started.acquire(timeout=TEST_TIMEOUT)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    with set_handler(handler), ThreadPoolExecutor(1) as threads:
        signal.siginterrupt(signal.SIGUSR1, True)
        threads.submit(send_signal)
        client.call(b"", type=HOLD)


def test_a_handler_can_wait_for_another_threads_call(service):
    def wait_for_call(*_):
        assert threads.submit(client.call, b"other").result(TEST_TIMEOUT).body == b"other"
        assert client.call(b"own").body == b"own"
        raise HandlerError

    with ThreadPoolExecutor(1) as threads, Client(service.address) as client:
        with pytest.raises(HandlerError):
            call_with_handler(service, client, wait_for_call)
        assert client.statistics().in_flight == 0


def test_a_handler_can_close_the_client_whose_call_it_interrupts(service):
    client = Client(service.address)
    with pytest.raises(pipeclient.ClientClosed):
        call_with_handler(service, client, lambda *_: client.__exit__(SystemExit))


def test_an_os_error_from_a_handler_reaches_the_caller(service):
    def raise_timeout(*_):
        raise TimeoutError(110, "from the handler")

    with Client(service.address) as client, pytest.raises(TimeoutError, match="from the handler"):
        call_with_handler(service, client, raise_timeout)


@pytest.mark.parametrize("has_arrived", [False, True])
def test_a_reply_stays_receivable_after_an_interrupt_at_any_line(
    service, has_arrived, signal_number
):
    with Client(service.address) as client:

        def send_request():
            ids.append(client.send(b"0.002", type=SLEEP))
            if has_arrived:
                client.drain()

        ids = []
        send_request()
        for location in interrupt_each_line(lambda: client.receive(ids[-1]), signal_number):
            assert client.receive(ids[-1]).body == b"0.002", location
            send_request()
        assert client.statistics().unreceived == 0
