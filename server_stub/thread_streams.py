"""Running a plain `def` handler that streams, so that its waits take no thread of the pool."""

import queue
import threading
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Generator
from contextlib import closing
from contextvars import Context
from functools import partial
from typing import Final

from pipeclient.errors import ErrorCode, RemoteError, RequestCancelled
from pipeclient.protocol.replies import STREAM_BACKLOG
from pipeclient.protocol.results import convert_result
from pipeclient.reactor.inheritance import copy_detached_context
from pipeclient.reactor.interface import Task
from pipeclient.reactor.waiting import WaitQueue, wait_uncancelled

from .request import Request
from .streams import StreamRunner

# A plain generator keeps its actor until its first item, but a thread may block for ever.
_FIRST_ITEM_TIMEOUT: Final = 0.05
#: Further uploads to plain `def` handlers are refused with OVERLOADED.
MAX_UPLOAD_THREADS: Final = 1024


class _ThreadRunner(StreamRunner):
    """A thread cannot be cancelled, so the task that waits for it is not either."""

    _context: Context
    _result: object = b""
    _error: BaseException | None = None

    def cancel(self) -> None:
        self._stop_thread()
        if self._route.interceptors:
            self._task.cancel()

    def _stop_thread(self) -> None:
        self._is_stopped = True
        self._changed.wake_all()

    @abstractmethod
    async def _drive_thread(self) -> None:
        """Return once the handler has ended, and has set `_result` or `_error`."""

    async def _call_handler(self, request: Request) -> object:
        self._context = copy_detached_context()
        await (self._drive_in_task() if self._route.interceptors else self._drive_thread())
        try:
            if self._error is not None:
                raise self._error
        finally:
            self._error = None  # Its traceback refers to `self`, and holds the handler's locals.
        return self._result

    async def _drive_in_task(self) -> None:
        changed, has_ended = WaitQueue(self._reactor), False

        async def drive_thread(_: Task) -> None:
            nonlocal has_ended
            try:
                await self._drive_thread()
            finally:
                has_ended = True
                changed.wake_all()

        task = self._reactor.spawn(drive_thread)
        try:
            await changed.wait_until(lambda: has_ended)
        except BaseException:
            self._stop_thread()
            await wait_uncancelled(self._reactor, changed, lambda: has_ended or task.is_cancelled)
            raise


class ThreadGeneratorRunner(_ThreadRunner):
    """Holds a thread only while it has credit, and always has the generator closed on one."""

    _items: Generator[object] | None = None
    _has_ended = _has_job = False

    async def _drive_thread(self) -> None:
        await self._run_in_thread(1)
        self._release_actor()
        while not self._has_ended:
            await self._wait_for_window()
            if self._is_stopped:
                break
            await self._run_in_thread(min(self._window.credit, STREAM_BACKLOG))
        if self._items is not None and not self._has_ended:
            await self._run_in_thread(0)

    async def _run_in_thread(self, byte_budget: float) -> None:
        """Produce up to `byte_budget` bytes of items; with none, close the generator."""
        reactor, pool = self._reactor, self._pool

        def run_job() -> None:
            if self._on_release is not None:
                deadline = reactor.now() + _FIRST_ITEM_TIMEOUT
                pool.post_result(0, reactor.call_at, (deadline, self._release_actor))
            self._context.run(self._step_generator, byte_budget)
            pool.post_result(0, self._finish_job, ())  # Now another thread may enter the context.

        self._has_job = True
        pool.submit_job(self, run_job)
        while self._has_job:
            if self._is_stopped:
                self._release_actor()
                if byte_budget and pool.cancel_job(self):
                    return
            await self._changed.wait()

    def _finish_job(self) -> None:
        self._has_job = False
        self._changed.wake_all()

    def _step_generator(self, byte_budget: float) -> None:
        try:
            if self._items is None:
                self._items = self._route.handler(self._request)
            self._has_ended = True
            try:
                self._has_ended = not byte_budget or self._produce_items(self._items, byte_budget)
            finally:
                if self._has_ended:
                    self._items.close()
        except BaseException as error:
            self._has_ended, self._error = True, error

    def _produce_items(self, items: Generator[object], byte_budget: float) -> bool:
        """Return whether the stream has ended."""
        pool = self._pool
        while byte_budget > 0 and not (self._is_stopped or self._replies.is_write_paused):
            try:
                frame = self._create_item_frame(next(items))
            except StopIteration:
                return True
            byte_budget -= frame[7]
            pool.post_result(frame[7], self._send_frame, (frame,))
            if pool.queued_jobs:
                break
        return bool(self._is_stopped)


class ThreadUploadRunner(_ThreadRunner):
    """A handler that reads blocks in the middle of its code, so it gets a thread of its own.

    In each turn a thread of the pool blocks until this one waits again, so `threads` holds.
    """

    _has_ended = False
    _next_wait: Callable[[], Awaitable[object]] | None = None  # Set when a turn ends.

    def _stop_thread(self) -> None:
        super()._stop_thread()
        self._request.stream.abort()

    async def _drive_thread(self) -> None:
        pool = self._pool
        if pool.upload_thread_count >= MAX_UPLOAD_THREADS:
            text = f"{MAX_UPLOAD_THREADS} uploads to thread handlers are open already"
            self._error = RemoteError(ErrorCode.OVERLOADED, text)
            return
        self._turn_started = queue.SimpleQueue[bool]()  # False once the server has stopped.
        self._turn_ended = queue.SimpleQueue[None]()
        target = partial(self._context.run, self._run_handler)
        try:
            threading.Thread(target=target, name="server_stub upload", daemon=True).start()
        except RuntimeError as error:
            self._error = RemoteError(ErrorCode.OVERLOADED, f"the upload has no thread: {error}")
            return
        pool.upload_thread_count += 1
        try:
            pool.submit_job(self, self._run_turn)
            await self._changed.wait_until(lambda: self._has_turn_ended() or self._is_stopped)
            if pool.cancel_job(self):  # It has not started, so it has nothing to clean up.
                return
            while True:
                await self._changed.wait_until(self._has_turn_ended)
                wait, self._next_wait = self._next_wait, None
                if wait is None:
                    return
                self._release_unless_keyed()
                await wait()
                pool.submit_job(self, self._run_turn)
        finally:
            pool.upload_thread_count -= 1
            self._turn_started.put(False)
            self._turn_ended.put(None)

    def _has_turn_ended(self) -> bool:
        return self._has_ended or self._next_wait is not None

    def _end_turn(self, wait: Callable[[], Awaitable[object]] | None) -> None:
        self._next_wait, self._has_ended = wait, wait is None
        self._changed.wake_all()

    # On a thread of the pool.

    def _run_turn(self) -> None:
        self._turn_started.put(True)
        self._turn_ended.get()

    # On its own thread.

    def _wait_in_thread(self, wait: Callable[[], Awaitable[object]]) -> None:
        self._turn_ended.put(None)
        self._pool.post_result(0, self._end_turn, (wait,))
        if not self._turn_started.get():
            self._turn_started.put(False)
            raise RequestCancelled("the server has stopped")

    def _run_handler(self) -> None:
        thread_waits = self._request.stream.thread_waits
        thread_waits[threading.get_ident()] = self._wait_in_thread
        try:
            if self._turn_started.get() and not self._is_stopped:
                result = self._route.handler(self._request)
                if self._route.streams_replies:
                    result = self._send_items(result)  # type: ignore[func-returns-value]
                self._result = convert_result(result)
        except BaseException as error:
            self._error = error
        thread_waits.clear()
        self._turn_ended.put(None)
        self._pool.post_result(0, self._end_turn, (None,))

    def _send_items(self, items: Generator[object]) -> None:
        byte_budget = min(self._window.credit, STREAM_BACKLOG)
        with closing(items):
            for item in items:
                frame = self._create_item_frame(item)
                self._pool.post_result(frame[7], self._send_frame, (frame,))
                byte_budget -= frame[7]
                if byte_budget <= 0 and not self._is_stopped:
                    self._wait_in_thread(self._wait_for_window)
                    byte_budget = min(self._window.credit, STREAM_BACKLOG)
                if self._is_stopped:
                    return
