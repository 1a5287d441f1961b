"""Which thread does the blocking client's I/O, and races between its threads."""

import _thread
import itertools
import os
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import backends
import pytest
from timeouts import TEST_TIMEOUT

import pipeclient
from pipeclient.blocking import Client
from pipeclient.reactor.selector import Poller

service = backends.service


@pytest.mark.pure_only("a profile function sees no call from compiled code")
def test_a_lone_call_does_its_io_on_the_calling_thread(service):
    names = set()

    def record_socket_call(frame, event, function):
        if event == "c_call" and frame.f_code.co_filename.endswith("socket_transport.py"):
            names.add(function.__name__)

    with Client(service.address) as client:
        sys.setprofile(record_socket_call)
        try:
            client.call(b"")
        finally:
            sys.setprofile(None)
    assert {"send", "recv"} <= names


def test_an_idle_client_stops_waking_up(service, monkeypatch):
    timeouts, poll = [], Poller.poll
    monkeypatch.setattr(Poller, "poll", lambda *args: timeouts.append(args[1]) or poll(*args))
    with Client(service.address) as client:
        client.call(b"")
        deadline = time.monotonic() + TEST_TIMEOUT
        while timeouts:
            assert time.monotonic() < deadline
            timeouts.clear()
            time.sleep(0.2)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_closing_during_concurrent_calls_leaks_nothing(service):
    def call_until_closed(client, key):
        with suppress(pipeclient.ClientClosed):
            while True:
                assert client.pick(key).call(key).body == key
                client.cancel(client.send(key))
                assert client.statistics().unknown_replies == 0

    def count_resources():
        return len(os.listdir("/proc/self/fd")), threading.active_count()

    before, interval = count_resources(), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for iteration in range(30):
            client = Client([service.address], connections=2)
            with ThreadPoolExecutor(4) as threads:
                futures = [threads.submit(call_until_closed, client, b"%d" % n) for n in range(4)]
                time.sleep(iteration / 1000)
                client.close()
            for future in futures:
                future.result()
            with socket.socket() as reserved, pytest.raises(pipeclient.ConnectFailed):
                reserved.bind(("127.0.0.1", 0))
                Client(f"127.0.0.1:{reserved.getsockname()[1]}").call(b"")
    finally:
        sys.setswitchinterval(interval)
    deadline = time.monotonic() + TEST_TIMEOUT
    while any(now > old for now, old in zip(count_resources(), before, strict=True)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def raise_thread_error(*_):
    raise RuntimeError("can't start new thread")


def test_opening_without_a_worker_thread_raises_connect_failed(service, monkeypatch):
    starters = [_thread.start_new_thread]

    def start_first_thread(*args):
        return (starters.pop() if starters else raise_thread_error)(*args)

    client = Client(service.address)
    with monkeypatch.context() as patch:
        patch.setattr(_thread, "start_new_thread", start_first_thread)
        with pytest.raises(pipeclient.ConnectFailed, match="can't start new thread"):
            client.call(b"")
    with client:
        assert client.call(b"ok").body == b"ok"


def test_the_client_works_on_the_last_threads_that_can_start(service, monkeypatch):
    monkeypatch.setattr(threading.Thread, "start", raise_thread_error)
    threads_before = set(threading.enumerate())
    with Client(service.address, timeout=3, lazy=True) as client:
        assert client.call(b"ok").body == b"ok"
    deadline = time.monotonic() + TEST_TIMEOUT
    while set(threading.enumerate()) - threads_before:
        assert time.monotonic() < deadline
        time.sleep(0.002)


def test_a_callback_waits_until_a_thread_can_start(service, monkeypatch):
    is_released, replies = threading.Event(), []
    is_occupied, hello_count = threading.Event(), itertools.count()

    def get_hello():
        """The reconnection occupies the client's only idle worker."""
        if next(hello_count) == 2:
            is_occupied.set()
            is_released.wait(TEST_TIMEOUT)
        return {}

    with Client(service.address, connections=2, hello=get_hello) as client:
        while len(service.server.peers) < 2:
            time.sleep(0.002)
        service.server.peers[0].close()
        assert is_occupied.wait(TEST_TIMEOUT)
        with monkeypatch.context() as patch:
            patch.setattr(_thread, "start_new_thread", raise_thread_error)
            client.submit(b"first", replies.append)
            assert client.call(b"second").body == b"second"
        is_released.set()
    assert [reply.body for reply in replies] == [b"first"]
