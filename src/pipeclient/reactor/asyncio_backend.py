"""The asyncio backend, for the standard loops and uvloop."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Awaitable, Callable
from contextvars import Context
from functools import partial
from math import inf
from selectors import EVENT_READ, EVENT_WRITE
from typing import Any, Final

from ..protocol.interfaces import Timer
from .asyncio_waiter import AsyncioWaiter, CancelCallback, WaiterFactory
from .inheritance import copy_detached_context
from .interface import (
    MAX_SPIN_COUNT,
    SPIN_SECONDS,
    Callback,
    Reactor,
    ReadCallback,
    Socket,
    Task,
    TaskFunction,
)
from .selector import Events, Poller, SocketCallbacks
from .waiting import WaitQueue

# uvloop rounds its clock and its timers to milliseconds, so a timer could otherwise fire early.
_UVLOOP_TIMER_MARGIN: Final = 0.002
_MAX_TIMER_DELAY: Final = 1e8
# User code has this long after its cancellation before a close cancels it again.
_CLEANUP_TIMEOUT: Final = 5.0
_RECANCEL_INTERVAL: Final = 0.05


async def _wait(waiter: AsyncioWaiter, on_cancel: CancelCallback, argument: object) -> None:
    if waiter.suspended is not None and not waiter.suspended.done():
        raise RuntimeError("another task is already waiting for this")
    future = waiter.wait_once(None, None)
    try:
        await future
    except asyncio.CancelledError:
        if waiter.suspended is future:
            waiter.suspended = None
        if on_cancel is not None:
            on_cancel(argument)
        raise


class AsyncioTask(Task):
    """Libraries attach timeouts and state to the current task, so it is not reusable."""

    _task: asyncio.Task[Any] | None = None
    _cancel_time = inf

    def __init__(self, now: Callable[[], float], is_isolated: bool) -> None:
        self._now = now
        self._is_isolated = is_isolated

    @property
    def has_started(self) -> bool:
        return self._task is not None

    def cancel(self) -> None:
        if self.is_cancelled:
            return
        self.is_cancelled, self._cancel_time = True, self._now()
        if self._task is not None:
            with contextlib.suppress(RuntimeError):  # Its loop has closed.
                self._task.cancel()

    def cancel_if_overdue(self) -> None:
        """User code may have suppressed the first cancellation, which asyncio delivers once."""
        is_overdue = self._now() >= self._cancel_time + _CLEANUP_TIMEOUT
        if is_overdue and self._is_isolated and self._task is not None:
            self._task.cancel()

    async def run(self, function: TaskFunction) -> None:
        self._task = task = asyncio.current_task()
        if task is not None and self.is_cancelled:
            task.cancel()
        try:
            await function(self)
        except KeyboardInterrupt, SystemExit:
            if task is not None:  # The loop raises it, so it must not be logged as unretrieved.
                task.add_done_callback(asyncio.Task.exception)
            raise


class AsyncioReactor(Reactor):
    """Belongs to the running loop. The end of `asyncio.run` may cancel any of its tasks."""

    def __init__(self) -> None:
        self.loop = loop = asyncio.get_running_loop()
        # uvloop's own clock stands still while a callback runs.
        is_uvloop = not isinstance(loop, asyncio.BaseEventLoop)
        self.now = time.monotonic if is_uvloop else loop.time
        self._timer_margin = _UVLOOP_TIMER_MARGIN if is_uvloop else 0.0
        self.create_waiter = WaiterFactory(loop.create_future, _wait).create_waiter
        self._context = copy_detached_context()
        self._tasks: dict[AsyncioTask, asyncio.Task[None]] = {}  # A loop holds them only weakly.
        self._task_ended = WaitQueue(self)
        self._is_closed = False
        self._selector_thread: _SelectorThread | None = None
        self._remaining_spins = 0
        self._spin_end_time = 0.0

    def call_soon(self, callback: Callback) -> None:
        if not (self._is_closed or self.loop.is_closed()):
            self.loop.call_soon(callback, context=self._context)

    def call_soon_threadsafe(self, callback: Callback) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self.loop.call_soon_threadsafe(callback, context=self._context)

    def call_at(self, deadline: float, callback: Callback) -> Timer:
        if not self._timer_margin:
            return self.loop.call_at(deadline, callback, context=self._context)
        delay = min(deadline - self.loop.time() + self._timer_margin, _MAX_TIMER_DELAY)
        return self.loop.call_later(delay, callback, context=self._context)

    def set_reader(self, sock: Socket, callback: ReadCallback | None) -> None:
        read = callback and partial(self._read, callback)
        self._set_callback(sock, EVENT_READ, self.loop.add_reader, self.loop.remove_reader, read)

    def set_writer(self, sock: Socket, callback: Callback | None) -> None:
        loop = self.loop
        self._set_callback(sock, EVENT_WRITE, loop.add_writer, loop.remove_writer, callback)

    async def resolve_host(self, host: str, port: int, socket_type: int) -> list[Any]:
        return await self.loop.getaddrinfo(host, port, type=socket_type)

    def spawn(
        self, function: TaskFunction, context: Context | None = None, isolate: bool = False
    ) -> Task:
        task = AsyncioTask(self.now, isolate)
        if self._is_closed or self.loop.is_closed():
            task.cancel()
        else:
            self._start_task(task, function, (self._context if context is None else context).copy())
        return task

    def close(self) -> None:
        self._is_closed = True
        for task in list(self._tasks):
            task.cancel()
        if self._selector_thread is not None:
            self._selector_thread.stop()

    async def wait_closed(self) -> None:
        while self._tasks:
            for task in self._tasks:
                task.cancel_if_overdue()
            deadline = self.now() + _RECANCEL_INTERVAL
            await self._task_ended.wait_until(lambda: not self._tasks, deadline)

    def yield_control(self) -> Awaitable[object]:
        return asyncio.sleep(0)

    def is_shielded(self) -> bool:
        # `asyncio.shield` marks its task only by the callback that it adds.
        tasks = [asyncio.current_task(self.loop)]
        for task in tasks:  # It grows by the tasks that await this one.
            for callback, _ in getattr(task, "_callbacks", None) or ():
                if getattr(callback, "__qualname__", "").startswith("shield."):
                    return True
            waiters = getattr(task, "_asyncio_awaited_by", None) or ()
            tasks += [each for each in waiters if each not in tasks]
        return False

    def is_cancellation(self, error: BaseException) -> bool:
        if not isinstance(error, asyncio.CancelledError):
            return False
        task = asyncio.current_task(self.loop)  # Awaiting a cancelled future raises it too.
        return task is not None and task.cancelling() > 0

    def _start_task(self, task: AsyncioTask, function: TaskFunction, context: Context) -> None:
        def finish_task(ended: asyncio.Task[None]) -> None:
            del self._tasks[task]
            if not (task.has_started or self._is_closed):  # The end of `asyncio.run` cancelled it.
                self._start_task(task, function, context)
            self._task_ended.wake_all()

        # Not `create_task`, whose factory may start it before `spawn` has returned.
        self._tasks[task] = asyncio.Task(task.run(function), loop=self.loop, context=context)
        self._tasks[task].add_done_callback(finish_task, context=self._context)

    def _set_callback(
        self,
        sock: Socket,
        event: int,
        add_callback: Callable[[int, Callback], object],
        remove_callback: Callable[[int], object],
        callback: Callback | None,
    ) -> None:
        if self.loop.is_closed():
            return
        if self._selector_thread is None:
            try:
                if callback is None:
                    remove_callback(sock.fileno())
                else:
                    add_callback(sock.fileno(), callback)
                return
            except NotImplementedError:
                self._selector_thread = _SelectorThread(self)
        self._selector_thread.set_callback(sock, event, callback)

    def _read(self, callback: ReadCallback) -> None:
        if not callback():
            self._spin_end_time = 0.0
            return
        if not self._remaining_spins:
            self.call_soon(self._spin)
        self._remaining_spins = MAX_SPIN_COUNT
        self._spin_end_time = time.perf_counter() + SPIN_SECONDS

    def _spin(self) -> None:
        """A loop that has a callback ready polls its sockets without sleeping."""
        self._remaining_spins -= 1
        if self._remaining_spins and time.perf_counter() < self._spin_end_time:
            self.loop.call_soon(self._spin, context=self._context)
        else:
            self._remaining_spins = 0


class _SelectorThread:
    """Watches sockets for a loop without `add_reader`, such as the default one on Windows."""

    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._callbacks = SocketCallbacks()
        self._poller = Poller()
        self._dispatched = threading.Semaphore(0)
        self._is_stopped = False
        threading.Thread(target=self._run, name="pipeclient selector", daemon=True).start()

    def set_callback(self, sock: Socket, event: int, callback: Callback | None) -> None:
        self._callbacks.set_callback(sock, event, callback)
        self._poller.signal()

    def stop(self) -> None:
        self._is_stopped = True
        self._dispatched.release()
        self._poller.signal()

    def _run(self) -> None:
        while not self._is_stopped:
            self._poller.set_masks(masks := self._callbacks.masks)
            events = self._poller.poll(None)
            self._poller.clear_signal(events)
            self._reactor.call_soon_threadsafe(partial(self._dispatch_events, masks, events))
            self._dispatched.acquire()
        self._poller.close()

    def _dispatch_events(self, masks: dict[int, int], events: Events) -> None:
        try:
            if masks is self._callbacks.masks:  # Otherwise a descriptor may have been reused.
                self._callbacks.dispatch_events(events)
        finally:
            self._dispatched.release()
