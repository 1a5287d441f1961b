"""The trio backend."""

import contextlib
import logging
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from contextlib import AbstractContextManager, asynccontextmanager
from contextvars import Context
from functools import partial
from time import perf_counter
from typing import Any, Final

import trio
from trio.lowlevel import (
    Abort,
    cancel_shielded_checkpoint,
    current_task,
    disable_ki_protection,
    enable_ki_protection,
    reschedule,
    wait_task_rescheduled,
)

from ..protocol.interfaces import Timer
from . import trio_isolation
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
    interrupt_protection,
)
from .timers import TimerHeap
from .waiting import WaitQueue

log = logging.getLogger("pipeclient")


class _ReusableOutcome:
    """An outcome of None for `reschedule`, which avoids allocating one for each wake-up."""

    def unwrap(self) -> None:
        return None

    def send[T](self, coroutine: Generator[T, None, object]) -> T:
        return coroutine.send(None)


_NONE_OUTCOME: Final[Any] = _ReusableOutcome()


class TrioWaiter:
    __slots__ = ("_argument", "_on_cancel", "suspended")

    def __init__(self) -> None:
        self.suspended: Any = None

    def wait(
        self, on_cancel: Callable[[Any], object] | None = None, argument: object = None
    ) -> Awaitable[object]:
        if self.suspended is not None:
            raise trio.BusyResourceError("another task is already waiting for this")
        self.suspended = current_task()
        self._on_cancel = on_cancel
        self._argument = argument
        return wait_task_rescheduled(self._abort)

    wait_once = wait

    def wake(self, _: object = None) -> None:
        task = self.suspended
        if task is not None:
            self.suspended = self._argument = None
            reschedule(task, _NONE_OUTCOME)

    def _abort(self, _: object) -> Abort:
        argument, self._argument, self.suspended = self._argument, None, None
        if self._on_cancel is not None:
            self._on_cancel(argument)  # Here, so that nothing is written before the task resumes.
        return Abort.SUCCEEDED


class TrioTask(trio_isolation.LeakDetector, Task):
    is_reusable = True

    def __init__(self, is_shielded: bool) -> None:
        self._scope = trio.CancelScope(shield=is_shielded)
        self._inner_shield: trio.CancelScope | None = None
        self._has_leaked = False

    def cancel(self) -> None:
        self.is_cancelled = True
        self._scope.cancel()
        if self._inner_shield is not None:
            self._inner_shield.cancel()

    def shield_from_user_scopes(self) -> contextlib.AbstractContextManager[object]:
        if self.is_cancelled or not self.has_user_scopes():
            return super().shield_from_user_scopes()
        self._inner_shield = trio.CancelScope(shield=True)
        return self._inner_shield

    async def run(self, function: TaskFunction, isolate: bool) -> None:
        self._task = current_task()
        if isolate:
            trio_isolation.guard_task()
        try:
            with self._scope:
                await function(self)
        except RuntimeError:  # Trio's report of a leak, which the task has already handled.
            if not self._has_leaked:
                raise
        finally:
            del self._task


class TrioReactor(Reactor):
    """Runs its tasks in `nursery`, where they outlive a cancellation until `close`.

    Without a nursery they are system tasks, and their exceptions are logged.
    """

    create_waiter = TrioWaiter

    def __init__(self, nursery: trio.Nursery | None = None) -> None:
        apply_interrupt_protection()
        self.now = trio.lowlevel.current_clock().current_time
        self.check_cancelled = trio.lowlevel.checkpoint_if_cancelled
        self._nursery = nursery
        self._token = trio.lowlevel.current_trio_token()
        self._context = copy_detached_context()
        self._tasks: dict[Task, None] = {}
        self._task_ended = WaitQueue(self)
        self._is_closed = False
        self._ready: deque[Callback] = deque()
        self._ready_waiter = TrioWaiter()
        self._timers = TimerHeap()
        self._timer_scope = trio.CancelScope()
        self._readers: dict[Socket, Task] = {}
        self._writers: dict[Socket, Task] = {}
        self.spawn(self._run_ready_callbacks)
        self.spawn(self._run_timers)

    def call_soon(self, callback: Callback) -> None:
        self._ready.append(callback)
        self._ready_waiter.wake()

    def call_soon_threadsafe(self, callback: Callback) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._run_callback, callback)

    def call_at(self, deadline: float, callback: Callback) -> Timer:
        if deadline < self._timers.earliest:
            self._timer_scope.deadline = deadline
        return self._timers.add_timer(deadline, callback)

    def set_reader(self, sock: Socket, callback: ReadCallback | None) -> None:
        if (task := self._readers.pop(sock, None)) is not None:
            task.cancel()
        if callback is not None:
            self._readers[sock] = self.spawn(partial(self._watch_reads, sock, callback))

    def set_writer(self, sock: Socket, callback: Callback | None) -> None:
        if (task := self._writers.pop(sock, None)) is not None:
            task.cancel()
        if callback is not None:
            self._writers[sock] = self.spawn(partial(self._watch_writes, sock, callback))

    def close_socket(self, sock: Socket) -> None:
        if sock.fileno() != -1:
            self.set_reader(sock, None)
            self.set_writer(sock, None)
            trio.lowlevel.notify_closing(sock)
            sock.close()

    async def resolve_host(self, host: str, port: int, socket_type: int) -> list[Any]:
        return await trio.socket.getaddrinfo(host, port, type=socket_type)

    def spawn(
        self, function: TaskFunction, context: Context | None = None, isolate: bool = False
    ) -> Task:
        task = TrioTask(is_shielded=self._nursery is not None)
        if self._is_closed:
            task.cancel()
            if not self._tasks:  # The nursery may have closed.
                return task
        self._tasks[task] = None
        context = (self._context if context is None else context).copy()
        if self._nursery is None:
            trio.lowlevel.spawn_system_task(
                self._run_task, task, function, isolate, context=context
            )
        else:
            context.run(self._nursery.start_soon, self._run_task, task, function, isolate)
        return task

    def close(self) -> None:
        self._is_closed = True
        self._ready.clear()
        self._timers.clear()
        for task in list(self._tasks):
            task.cancel()

    async def wait_closed(self) -> None:
        await self._task_ended.wait_until(lambda: not self._tasks)

    def yield_control(self) -> Awaitable[object]:
        return cancel_shielded_checkpoint()

    async def checkpoint(self) -> None:
        await trio.lowlevel.checkpoint()

    def shield(self) -> AbstractContextManager[object]:
        return trio.CancelScope(shield=True)

    def is_shielded(self) -> bool:
        return trio_isolation.is_shielded(current_task())

    def is_cancellation(self, error: BaseException) -> bool:
        if isinstance(error, BaseExceptionGroup):
            # A nursery wraps the GeneratorExit that closes a cancelled stream's generator.
            return error.split((trio.Cancelled, GeneratorExit))[1] is None
        return isinstance(error, trio.Cancelled)

    def is_own_task(self) -> bool:
        task = current_task()
        while task.parent_nursery is not None and task.parent_nursery is not self._nursery:
            task = task.parent_nursery.parent_task
        return task.parent_nursery is not None

    @enable_ki_protection
    async def _run_task(self, task: TrioTask, function: TaskFunction, isolate: bool) -> None:
        try:
            await task.run(function, isolate)
        except Exception:
            if self._nursery is not None:
                raise
            log.exception("a background task failed")  # From a system task, it would end the run.
        finally:
            del self._tasks[task]
            self._task_ended.wake_all()

    def _run_callback(self, callback: Callable[[], Any]) -> Any:
        try:
            return callback()
        except Exception:  # The task that calls this serves other connections too.
            log.exception("a reactor callback failed")

    async def _run_ready_callbacks(self, _: Task) -> None:
        ready = self._ready
        while True:
            for _index in range(len(ready)):
                if ready:
                    self._run_callback(ready.popleft())
            await (trio.lowlevel.checkpoint() if ready else self._ready_waiter.wait())

    async def _run_timers(self, _: Task) -> None:
        while True:
            now = self.now()
            while (callback := self._timers.pop_due_callback(now)) is not None:
                self._run_callback(callback)
            with trio.CancelScope(deadline=self._timers.earliest) as self._timer_scope:
                await trio.sleep_forever()

    async def _watch_reads(self, sock: Socket, callback: ReadCallback, task: Task) -> None:
        while not task.is_cancelled:
            await trio.lowlevel.wait_readable(sock)
            should_spin = not task.is_cancelled and callback()
            while should_spin:
                end_time = perf_counter() + SPIN_SECONDS
                await cancel_shielded_checkpoint()  # The task that the read woke has yet to write.
                for _ in range(MAX_SPIN_COUNT):
                    await cancel_shielded_checkpoint()
                    should_spin = not task.is_cancelled and callback()
                    if should_spin is not None or perf_counter() > end_time:
                        break

    async def _watch_writes(self, sock: Socket, callback: Callback, task: Task) -> None:
        while not task.is_cancelled:
            await trio.lowlevel.wait_writable(sock)
            if not task.is_cancelled:
                callback()


def apply_interrupt_protection() -> None:
    while interrupt_protection:
        with contextlib.suppress(IndexError):  # Another thread may take the last one.
            function, is_protected = interrupt_protection.pop()
            (enable_ki_protection if is_protected else disable_ki_protection)(function)


@asynccontextmanager
@enable_ki_protection
async def open_unwrapping_nursery() -> AsyncIterator[trio.Nursery]:
    """Open a nursery that raises a single exception as it is, not inside an `ExceptionGroup`."""
    try:
        async with trio.open_nursery(strict_exception_groups=True) as nursery:
            yield nursery
    except BaseExceptionGroup as group:
        errors = [error for error in group.exceptions if not isinstance(error, trio.Cancelled)]
        if len(errors) > 1:
            raise
        single_error = (errors or group.exceptions)[0]
    else:
        return
    context = single_error.__context__
    try:
        raise single_error
    finally:
        single_error.__context__ = context  # Raising it again has made the group its context.
