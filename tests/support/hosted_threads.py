"""The thread backend's threads as greenlets that trio tasks drive, on trio's clock.

A thread switches only where it would block, so `autojump_clock` and `wait_all_tasks_blocked` cover
it. Preemption and signals need real threads, which the blocking client's own tests use.
"""

import math
import queue
import selectors
import socket
import threading
import time
import types
from collections import deque
from contextvars import copy_context
from functools import partial

import greenlet
import trio

from pipeclient.reactor import signals, thread_backend
from pipeclient.reactor.selector import Poller


class _HostedThread(greenlet.greenlet):
    pass


@types.coroutine
def _drive_thread(function):
    thread = _HostedThread(function)
    thread.gr_context = copy_context()
    value = thread.switch()
    while not thread.dead:
        value = thread.switch((yield value))
    return value


async def run_blocking(function, /, *args, **options):
    """From trio, call a function that blocks. A cancellation interrupts it, as Ctrl-C would."""
    if isinstance(greenlet.getcurrent(), _HostedThread):  # A callback keeps its worker thread.
        return function(*args, **options)
    return await _drive_thread(partial(function, *args, **options))


def block_on(awaitable):
    """From a hosted thread, wait for a trio awaitable."""
    steps, value = awaitable.__await__(), None
    try:
        while True:
            value = greenlet.getcurrent().parent.switch(steps.send(value))
    except StopIteration as stop:
        return stop.value
    finally:
        del value  # A cycle through a cancellation's traceback would retain the callers' frames.


def _block_until(lot, condition, timeout=None):
    """Without a timeout, no cancellation ends the wait: the backend expects none there."""
    if not condition():
        with trio.move_on_after(math.inf if timeout is None else timeout, shield=timeout is None):
            while not condition():
                block_on(lot.park())
    return condition()


class _Lock:
    def __init__(self):
        self._is_locked = False
        self._lot = trio.lowlevel.ParkingLot()

    def acquire(self, blocking=True, timeout=-1):
        timeout = (None if timeout < 0 else timeout) if blocking else 0
        is_acquired = _block_until(self._lot, lambda: not self._is_locked, timeout)
        self._is_locked = True
        return is_acquired

    def release(self):
        if not self._is_locked:
            raise RuntimeError("release unlocked lock")
        self._is_locked = False
        self._lot.unpark_all()


class _SimpleQueue:
    def __init__(self):
        self._items = deque()
        self._lot = trio.lowlevel.ParkingLot()

    def put(self, item):
        self._items.append(item)
        self._lot.unpark_all()

    def get(self):
        _block_until(self._lot, lambda: self._items, math.inf)
        return self._items.popleft()


class _Thread:
    def __init__(self, target, args=(), name=None, daemon=None):
        self._function = partial(target, *args)
        self._has_ended = False
        self._lot = trio.lowlevel.ParkingLot()

    def start(self):
        trio.lowlevel.spawn_system_task(self._run)

    def join(self, timeout=None):
        _block_until(self._lot, lambda: self._has_ended, timeout)

    async def _run(self):
        try:
            await run_blocking(self._function)
        finally:
            self._function, self._has_ended = None, True
            self._lot.unpark_all()


class _Poller(Poller):
    def poll(self, timeout):
        if timeout is not None and timeout <= 0:  # It may be waiting for another thread.
            _switch_threads()
            return super().poll(0)
        if events := super().poll(0):
            return events
        # trio allows one waiting task for each descriptor, and two pollers may watch one socket.
        with selectors.DefaultSelector() as selector:
            for key in self._selector.get_map().values():
                selector.register(key.fd, key.events)
            with trio.move_on_after(math.inf if timeout is None else timeout):
                block_on(trio.lowlevel.wait_readable(selector.fileno()))
        return super().poll(0)


def _switch_threads():
    block_on(trio.lowlevel.cancel_shielded_checkpoint())


async def _yield_control(reactor):
    reactor.call_user_code(lambda _: _switch_threads(), None)


def _resolve_host(*args):
    return block_on(trio.socket.getaddrinfo(*args))  # A test may have replaced trio's resolver.


def _override_module(module, **attributes):
    return types.SimpleNamespace(**{**vars(module), **attributes})


def host_threads(monkeypatch):
    """Make the blocking clients that this test creates use hosted threads."""
    hosted_threading = _override_module(
        threading, Lock=_Lock, Thread=_Thread, get_ident=lambda: id(greenlet.getcurrent())
    )
    replacements = {
        "threading": hosted_threading,
        "queue": _override_module(queue, SimpleQueue=_SimpleQueue),
        "time": _override_module(time, monotonic=trio.current_time),
        "socket": _override_module(socket, getaddrinfo=_resolve_host),
        "Poller": _Poller,
        "_start_thread": _Thread.start,
        "_spin": _Poller.poll,
        "MAX_SPIN_COUNT": 1,
        "_STANDBY_SECONDS": 0,  # The tests assert exact times.
    }
    for name, value in replacements.items():
        monkeypatch.setattr(thread_backend, name, value)
    monkeypatch.setattr(thread_backend.ThreadReactor, "yield_control", _yield_control)
    monkeypatch.setattr(thread_backend.log_filter, "_must_defer", bool)  # It needs a real thread.
    monkeypatch.setattr(signals, "threading", hosted_threading)  # None is the main thread.
