"""A lone waiting thread reads its only socket without a poll, and holds the lock meanwhile."""

import socket
import threading
import time

import pytest
from timeouts import TEST_TIMEOUT

from pipeclient.reactor.thread_backend import ThreadReactor


@pytest.fixture
def reactor():
    reactor = ThreadReactor()
    reactor.start()
    yield reactor
    reactor.call_locked(reactor.close)
    reactor.join()


@pytest.fixture
def readable_socket():
    sock, peer = socket.socketpair()
    with sock, peer:
        peer.send(b"!")
        yield sock


def test_continuous_input_does_not_lock_other_threads_out(reactor, readable_socket):
    waiter, deadline = reactor.create_waiter(), time.monotonic() + TEST_TIMEOUT
    is_reading, wakers = threading.Event(), []

    def wake_waiter(name):
        wakers.append(name)
        reactor.set_reader(readable_socket, None)
        waiter.wake()

    def read_forever():
        is_reading.set()
        if time.monotonic() > deadline:
            wake_waiter("deadline")
        return True

    def wake_from_thread():
        is_reading.wait()
        time.sleep(0.01)
        reactor.call_locked(wake_waiter, "thread")

    async def wait_for_wake():
        reactor.set_reader(readable_socket, read_forever)
        await waiter.wait()

    thread = threading.Thread(target=wake_from_thread)
    thread.start()
    reactor.run(wait_for_wake)
    thread.join()
    assert wakers == ["thread"]


def test_reader_is_not_called_after_it_has_removed_itself(reactor, readable_socket):
    waiter, read_counts = reactor.create_waiter(), []

    def request_polling():
        waiter.wake()
        return True

    def read_eof():
        read_counts.append(1)
        reactor.set_reader(readable_socket, None)
        reactor.call_soon(waiter.wake)

    async def wait_for_each_reader():
        for reader in (request_polling, read_eof):
            reactor.set_reader(readable_socket, reader)
            await waiter.wait()

    reactor.run(wait_for_each_reader)
    assert read_counts == [1]
