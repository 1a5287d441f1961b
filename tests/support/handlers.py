"""Handlers and free message types for the server tests."""

import sys
import threading
import time
from contextlib import contextmanager

import pytest
import trio
from timeouts import TEST_TIMEOUT

#: The first message types that the reference server leaves free.
WORK, OTHER, THIRD = 100, 101, 102


def register_handler(kind, server, type, **options):
    """Register a sync function as an "async" or a "thread" handler."""

    def register_function(function):
        async def handle_on_loop(request):
            await trio.lowlevel.checkpoint()
            return function(request)

        server.route(type, **options)(handle_on_loop if kind == "async" else function)

    return register_function


@contextmanager
def force_thread_switches():
    """Switch threads as often as possible, and on any line, to expose race conditions."""

    def trace(frame, event, argument):
        if event == "return":
            time.sleep(0)
        return trace

    interval, tracer = sys.getswitchinterval(), threading.gettrace()
    sys.setswitchinterval(1e-6)
    threading.settrace(trace)
    try:
        yield
    finally:
        threading.settrace(tracer)
        sys.setswitchinterval(interval)


class BlockingHandler:
    """A thread handler that records each body, and blocks until `open()` before returning it."""

    def __init__(self):
        self.started_bodies = []
        self._open = threading.Event()
        self.open = self._open.set

    def __call__(self, request):
        self.started_bodies.append(request.body)
        assert self._open.wait(TEST_TIMEOUT)
        return request.body


parametrize_handler_kinds = pytest.mark.parametrize("kind", ["async", "thread"])
