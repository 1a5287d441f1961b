"""The backend for threads: a loop that runs on whichever thread has to wait for it.

One lock protects all of a client's state. Its coroutines never suspend: a wait blocks the thread,
with the lock released. The only waiting thread runs the loop itself; a background thread runs it
when there are several, or none.
"""

import _thread
import contextlib
import logging
import os
import queue
import socket
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Coroutine
from contextvars import Context
from functools import partial
from inspect import isbuiltin, iscoroutine
from math import inf
from selectors import EVENT_READ, EVENT_WRITE
from typing import Any, Final

from ..errors import ClientClosed
from ..protocol.interfaces import Timer
from .deferred_logging import DeferringFilter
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
    Waiter,
)
from .selector import Events, Poller, SocketCallbacks
from .signals import SignalGuard, call_uninterrupted, main_guard
from .timers import TimerHeap

log = logging.getLogger("pipeclient")

# The background thread leaves the sockets to a series of single calls until this long after it.
_STANDBY_SECONDS: Final = 0.002
# With two chains, one thread is being woken while the other runs.
_CHAIN_COUNT: Final = 2
_CHAIN_TIMEOUT: Final = 0.002
# On Windows, Ctrl-C interrupts neither a lock nor `select`.
_MAX_WAIT_SECONDS: Final = 0.1 if sys.platform == "win32" else 86_400.0
_NO_SOCKETS: Final[dict[int, int]] = {}
# Bounds the wait for a thread that may itself be waiting for the current one.
_JOIN_TIMEOUT: Final = 0.25
_THREAD_RETRY_INTERVAL: Final = 0.05

_reactors: Final = weakref.WeakSet["ThreadReactor"]()


class ReentrantCallError(RuntimeError):
    """The client depends on the calling thread, which an observer or a finalizer has taken."""


class _TaskCancelled(BaseException):
    pass


class _Sleeper:
    """A blocked thread. Once woken, it wakes `successor`."""

    successor: _Sleeper | None = None

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()

    def wake(self) -> None:
        try:  # noqa: SIM105 - `suppress` would cost as much as the rest
            self._lock.release()
        except RuntimeError:  # It was woken twice.
            pass

    def sleep(self, timeout: float) -> None:
        if self._lock.acquire(True, timeout) and self.successor is not None:
            self.successor.wake()


class ThreadWaiter:
    __slots__ = ("_reactor", "suspended")

    def __init__(self, reactor: ThreadReactor) -> None:
        self.suspended: Any = None
        self._reactor = reactor

    async def wait(
        self, on_cancel: Callable[[Any], object] | None = None, argument: object = None
    ) -> None:
        if self.suspended is not None:
            raise RuntimeError("another thread is already waiting for this")
        try:
            self._reactor.block_thread(self)
        except BaseException:
            if on_cancel is not None:
                on_cancel(argument)
            raise

    wait_once = wait

    def wake(self, _: object = None) -> None:
        suspended, self.suspended = self.suspended, None
        if suspended is not None:
            self._reactor.resume_thread(suspended)


class ThreadTask(Task):
    """User code cannot be interrupted, so a cancellation takes effect when that returns."""

    waiter: Waiter | None = None

    def cancel(self) -> None:
        self.is_cancelled = True
        if self.waiter is not None:
            self.waiter.wake()


class ThreadReactor(Reactor):
    """Only `run`, `call_locked`, `call_soon_threadsafe` and `join` work without the lock."""

    is_threaded = True
    is_inherited = False  # It belongs to the process from which this one was forked.
    thread_error: RuntimeError | None = None  # Why the latest worker could not start.

    def __init__(self) -> None:
        self.now = time.monotonic
        self.create_waiter = partial(ThreadWaiter, self)
        self._context = copy_detached_context()
        self._lock = threading.Lock()
        # These three describe the thread that holds the lock.
        self._owner_id: int | None = None
        self._task: ThreadTask | None = None
        self._guard: SignalGuard | None = None
        self._ready: deque[Callback] = deque()
        self._deferred: deque[Callback] = deque()
        self._internal_thread_ids: set[int] = set()  # Ours, except while they run user code.
        self._timers = TimerHeap()
        self._sockets = SocketCallbacks()
        self._driver: Poller | None = None  # The poller of the thread that runs the loop.
        self._needs_iteration = False  # The loop must run again before it sleeps.
        self._inline_thread_id: int | None = None
        self._should_spin = self._is_inline_polling = False
        self._waiting_count = self._inline_wait_count = 0
        self._resumed: list[_Sleeper] = []
        self._is_background_parked = self._is_closed = self._has_stopped = False
        self._tasks: set[ThreadTask] = set()
        self._idle_worker: queue.SimpleQueue[Callback | None] | None = None
        self._thread = threading.Thread(
            target=self._run_background, name="pipeclient I/O", daemon=True
        )
        with contextlib.ExitStack() as cleanup:  # Descriptors may run out midway.
            self._caller_poller = cleanup.enter_context(contextlib.closing(Poller()))
            self._background_poller = cleanup.enter_context(contextlib.closing(Poller()))
            cleanup.pop_all()
        _reactors.add(self)

    def start(self) -> None:
        try:
            _start_thread(self._thread)
        except RuntimeError:
            self._caller_poller.close()
            self._background_poller.close()
            raise

    @property
    def is_held_by_current_thread(self) -> bool:
        return self._owner_id == threading.get_ident()

    @property
    def is_run_by_current_thread(self) -> bool:
        is_inline = self._driver is self._caller_poller
        return is_inline and self._inline_thread_id == threading.get_ident()

    def run[T](
        self, function: Callable[..., Coroutine[Any, Any, T]], /, *args: Any, **options: Any
    ) -> T:
        """Run an async function to its end on this thread, with the lock held."""
        if (id := threading.get_ident()) == self._owner_id or id in self._internal_thread_ids:
            raise ReentrantCallError("this code runs inside the client, so it cannot wait for it")
        result: T = call_uninterrupted(self._run_locked, function, args, options)
        return result

    def call_locked[T](self, function: Callable[..., T], *args: Any) -> T:
        """Call a function that never waits. This thread may hold the lock already."""

        async def call_function() -> T:
            return function(*args)

        return function(*args) if self.is_held_by_current_thread else self._enter(call_function)

    def call_or_defer(self, callback: Callback) -> None:
        """Like `call_locked`, but later if this thread may be in the middle of an update."""
        if self.is_held_by_current_thread:
            self._deferred.append(callback)
            self.call_soon_threadsafe(self._run_deferred)
        else:
            self.call_locked(callback)

    def join(self) -> None:
        """Wait for the background thread, after `close`."""
        with contextlib.suppress(RuntimeError):  # It is this thread, or is only just starting.
            # In a signal handler, one of the waits that it outlasts may be this thread's own.
            self._thread.join(_JOIN_TIMEOUT if self._waiting_count else None)
        log_filter.flush(_JOIN_TIMEOUT)

    def hand_over_loop(self) -> None:
        """If this thread runs the loop, have the background thread take over."""
        if self.is_run_by_current_thread:
            self._driver = None

    def close_after_fork(self) -> None:
        self._lock, self._owner_id = threading.Lock(), None
        self.is_inherited = self._has_stopped = True
        self._internal_thread_ids.clear()
        self._caller_poller.close(after_fork=True)
        self._background_poller.close(after_fork=True)

    def request_iteration(self) -> None:
        self._needs_iteration = self._needs_iteration or self._driver is None

    def call_soon(self, callback: Callback) -> None:
        self._ready.append(callback)

    def call_soon_threadsafe(self, callback: Callback) -> None:
        self._ready.append(callback)
        self._caller_poller.signal()
        self._background_poller.signal()

    def call_at(self, deadline: float, callback: Callback) -> Timer:
        self._needs_iteration = self._needs_iteration or deadline < self._timers.earliest
        return self._timers.add_timer(deadline, callback)

    def set_reader(self, sock: Socket, callback: ReadCallback | None) -> None:
        self._sockets.set_callback(sock, EVENT_READ, callback)
        self._needs_iteration = True

    def set_writer(self, sock: Socket, callback: Callback | None) -> None:
        self._sockets.set_callback(sock, EVENT_WRITE, callback)
        self._needs_iteration = True

    async def resolve_host(self, host: str, port: int, socket_type: int) -> list[Any]:
        found: list[Any] = self._call_unlocked(socket.getaddrinfo, host, port, 0, socket_type)
        self._check_task()
        return found

    def spawn(
        self, function: TaskFunction, context: Context | None = None, isolate: bool = False
    ) -> Task:
        task = ThreadTask()
        if self._is_closed:
            task.cancel()
            return task
        self._tasks.add(task)
        self._start_task(function, task, (self._context if context is None else context).copy())
        return task

    def close(self) -> None:
        self._is_closed = True
        self._ready.clear()
        self._timers.clear()
        for task in list(self._tasks):
            task.cancel()
        if self._idle_worker is not None:
            self._idle_worker.put(None)
        self._background_poller.signal()

    async def yield_control(self) -> None:
        """Let other threads and deferred signal handlers run."""
        self._run_deferred()  # A close starts here, and must find the deferred messages queued.
        # Greenlets switch only in a patched function. The real `sleep` would cost a system call.
        self._call_unlocked(int if isbuiltin(time.sleep) else time.sleep, 0)

    def is_cancellation(self, error: BaseException) -> bool:
        return isinstance(error, _TaskCancelled)

    def call_user_code(self, function: Callable[[Any], Any], argument: object) -> Any:
        return self._call_unlocked(function, argument)

    async def run_user_code(self, function: Callable[..., Any], *args: object) -> Any:
        self._internal_thread_ids.discard(thread_id := threading.get_ident())
        try:
            result = self._call_unlocked(function, *args)
        finally:
            self._internal_thread_ids.add(thread_id)
        if result is not None and iscoroutine(result):
            result.close()
            raise TypeError(f"{function!r:.80} runs on a thread, so it must be a plain def")
        self._check_task()
        return result

    def block_thread(self, waiter: Waiter) -> None:
        """Return when `waiter` is woken. Meanwhile, run the loop if no other thread waits."""
        self._check_task()
        if self._has_stopped:
            raise ClientClosed("the client is closed")
        task, poller = self._task, self._caller_poller
        if task is not None:
            task.waiter = waiter
        self._waiting_count += 1
        suspended = waiter.suspended = poller if self._waiting_count == 1 else _Sleeper()
        try:
            if suspended is poller:
                self._run_inline(waiter)
                if waiter.suspended is poller:
                    suspended = waiter.suspended = _Sleeper()
            elif self._driver is poller:
                self.hand_over_loop()  # A finalizer may have interrupted this thread's own loop.
            while waiter.suspended is suspended and isinstance(suspended, _Sleeper):
                self._call_unlocked(suspended.sleep, _MAX_WAIT_SECONDS)
        finally:
            self._waiting_count -= 1
            if waiter.suspended is suspended:
                waiter.suspended = None
        self._check_task()

    def resume_thread(self, suspended: _Sleeper | Poller) -> None:
        if isinstance(suspended, _Sleeper):
            self._resumed.append(suspended)
        elif self._inline_thread_id != self._owner_id or self._is_inline_polling:
            suspended.signal()

    def _start_task(self, function: TaskFunction, task: ThreadTask, context: Context) -> None:
        """If no thread can start, try again later: the code that spawns a task cannot fail."""
        jobs, self._idle_worker = self._idle_worker, None
        if jobs is None:
            jobs = queue.SimpleQueue()
            name = "pipeclient worker"
            try:
                _start_thread(
                    threading.Thread(target=self._run_worker, args=[jobs], name=name, daemon=True)
                )
            except RuntimeError as error:
                self.thread_error = error.with_traceback(None)
                start_again = partial(self._start_task, function, task, context)
                self.call_at(self.now() + _THREAD_RETRY_INTERVAL, start_again)
                return
        jobs.put(partial(context.run, self._enter, self._run_task, function, task, jobs))

    def _enter[T](self, function: Callable[..., Coroutine[Any, Any, T]], *args: Any) -> T:
        result: T = call_uninterrupted(self._run_locked, function, args, {})
        return result

    def _run_deferred(self) -> None:
        while self._deferred:
            self._run_callback(self._deferred.popleft())

    def _check_task(self) -> None:
        if self._task is not None and self._task.is_cancelled:
            raise _TaskCancelled

    def _run_locked[T](
        self,
        guard: SignalGuard | None,
        function: Callable[..., Coroutine[Any, Any, T]],
        args: Any,
        options: Any,
    ) -> T:
        self._lock.acquire()
        self._owner_id, self._task, self._guard = threading.get_ident(), None, guard
        try:
            function(*args, **options).send(None)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        finally:
            self._release()
        raise RuntimeError("a coroutine suspended outside an event loop")

    def _release(self) -> None:
        """Release the lock, after waking the threads that have something to do."""
        driver = self._driver
        if driver is None and (self._waiting_count or self._is_background_parked):
            self._needs_iteration = True
        if self._needs_iteration or self._ready:
            poller = driver or self._background_poller
            if not poller.is_signaled:
                poller.signal()
        while self._resumed:
            self._resumed.pop(0).wake()
        self._owner_id = None
        self._lock.release()

    def _call_unlocked(self, function: Callable[..., Any], *args: object) -> Any:
        owner_id, task, guard = self._owner_id, self._task, self._guard
        self._release()
        try:
            if guard is not None:
                guard.is_deferring = False
                if guard.pending:
                    guard.run_pending()
            result = function(*args)
            if guard is not None:  # Not in `finally`, which a signal could then cut short.
                guard.is_deferring = True
        except BaseException:
            if guard is not None:
                guard.is_deferring = True
            raise
        finally:
            try:
                self._lock.acquire()
            except BaseException:  # Such as `gevent.Timeout`. The cleanup needs the lock too.
                self._lock.acquire()
                raise
            finally:
                self._owner_id, self._task, self._guard = owner_id, task, guard
        return result

    def _run_inline(self, waiter: Waiter) -> None:
        poller = self._caller_poller
        if self._driver is not None:
            self._background_poller.signal()
        self._driver, self._inline_thread_id = poller, self._owner_id
        self._inline_wait_count += 1
        self._is_inline_polling = False
        should_read_directly = self._should_spin
        try:
            while self._driver is poller:
                if self._ready:
                    self._run_ready_callbacks()
                    if waiter.suspended is not poller:
                        break
                if not (should_read_directly and self._spin_on_reader()):
                    self._poll_sockets(poller)
                if waiter.suspended is not poller:
                    break
                should_read_directly = False  # Only a poll lets other threads and signals run.
        finally:
            self._driver = None if self._driver is poller else self._driver

    def _spin_on_reader(self) -> bool:
        """Read the only socket directly, which avoids a poll. Return whether it had input."""
        read, end_time = self._sockets.only_reader, time.perf_counter() + SPIN_SECONDS
        if read is None or self._ready or self._resumed or self._timers.earliest <= self.now():
            return False
        self._needs_iteration = False
        for _ in range(MAX_SPIN_COUNT):
            self._should_spin = result = self._run_callback(read)
            if result is not None or time.perf_counter() > end_time:
                break
            if self._sockets.only_reader is not read:  # It has closed its socket.
                break
        return result is not None

    def _run_ready_callbacks(self) -> None:
        self._needs_iteration = False
        for _ in range(len(self._ready)):
            if self._ready:
                self._run_callback(self._ready.popleft())

    def _run_callback(self, callback: Callable[..., Any], *args: object) -> Any:
        try:
            return callback(*args)
        except Exception:  # The thread that runs the loop is not the cause.
            log.exception("a reactor callback failed")
            return False

    def _poll_sockets(self, poller: Poller) -> None:
        now, is_inline = self.now(), poller is self._caller_poller
        timeout = 0 if self._ready else min(self._timers.earliest - now, _MAX_WAIT_SECONDS)
        should_spin = is_inline and self._should_spin and self._waiting_count == 1
        poller.set_masks(self._sockets.masks)
        self._needs_iteration = False
        self._is_inline_polling = is_inline
        events = self._call_unlocked(_spin if should_spin else Poller.poll, poller, timeout)
        poller.clear_signal(events)
        if self._driver is not poller:
            return
        self._is_inline_polling = False
        self._should_spin = self._run_callback(self._sockets.dispatch_events, events)
        if self._timers.earliest < inf and self._timers.earliest <= (now := self.now()):
            while (callback := self._timers.pop_due_callback(now)) is not None:
                self._run_callback(callback)

    def _run_background(self) -> None:
        self._internal_thread_ids.add(threading.get_ident())
        self._enter(self._drive_loop)
        self._internal_thread_ids.discard(threading.get_ident())
        self._caller_poller.close()
        self._background_poller.close()

    async def _drive_loop(self) -> None:
        poller, seen_count = self._background_poller, 0
        while not self._is_closed or self._waiting_count:
            is_quiet = self._inline_wait_count == seen_count
            seen_count = self._inline_wait_count
            if self._driver is None and (is_quiet or self._needs_iteration or self._ready):
                self._driver = poller
            if self._driver is poller and not self._is_closed:
                self._run_ready_callbacks()
                if len(self._resumed) > 1:
                    self._wake_in_chains()
                elif not self._is_closed:
                    self._poll_sockets(poller)
                continue
            poller.set_masks(_NO_SOCKETS)
            self._is_background_parked = is_parked = is_quiet and not self._is_closed
            events = self._call_unlocked(poller.poll, None if is_parked else _STANDBY_SECONDS)
            poller.clear_signal(events)
            self._is_background_parked = False
        self._has_stopped = True

    def _wake_in_chains(self) -> None:
        """Have each resumed thread wake a later one, and the last wake this thread.

        Woken all at once, they would contend for the GIL and each cause a write of its own.
        """
        batch, self._resumed, end = self._resumed, self._resumed[:_CHAIN_COUNT], _Sleeper()
        for sleeper, successor in zip(batch, batch[_CHAIN_COUNT:], strict=False):
            sleeper.successor = successor
        batch[-1].successor = end
        self._background_poller.is_signaled = True  # This thread looks for work afterwards.
        self._call_unlocked(end.sleep, _CHAIN_TIMEOUT)
        self._background_poller.is_signaled = False
        for sleeper in batch:  # An interrupt may have broken a chain.
            sleeper.wake()

    async def _run_task(
        self, function: TaskFunction, task: ThreadTask, jobs: queue.SimpleQueue[Callback | None]
    ) -> None:
        self._task = task
        try:
            with contextlib.suppress(_TaskCancelled):
                await function(task)
        finally:
            self._tasks.discard(task)
            if self._idle_worker is None and not self._is_closed:
                self._idle_worker = jobs
            else:
                jobs.put(None)

    def _run_worker(self, jobs: queue.SimpleQueue[Callback | None]) -> None:
        self._internal_thread_ids.add(threading.get_ident())
        while (job := jobs.get()) is not None:
            self._run_callback(job)
            del job  # An idle thread must not keep the client alive.
        self._internal_thread_ids.discard(threading.get_ident())


def _spin(poller: Poller, timeout: float) -> Events:
    end_time = time.perf_counter() + SPIN_SECONDS
    for _ in range(MAX_SPIN_COUNT):
        if events := poller.poll(0):
            return events
        if time.perf_counter() > end_time:
            break
    return poller.poll(timeout)


def _start_thread(thread: threading.Thread) -> None:
    """`start` waits for the new thread, on which a finalizer may need a lock of the caller's."""

    def start_or_run() -> None:
        try:
            thread.start()
        except RuntimeError:  # This thread was the last that the system allows.
            thread.run()

    _thread.start_new_thread(start_or_run, ())


def _hand_over_loops() -> None:
    for reactor in _reactors:
        if reactor.is_run_by_current_thread:
            reactor.call_locked(reactor.hand_over_loop)


main_guard.before_handler = _hand_over_loops
log_filter: Final = DeferringFilter(
    log, lambda: any(reactor.is_held_by_current_thread for reactor in _reactors)
)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=log_filter.reset)
