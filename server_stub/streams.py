"""Running a handler that streams, in either direction, only as fast as its client."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Any

from pipeclient.errors import RemoteError
from pipeclient.protocol.incoming_call import HandlerResult
from pipeclient.protocol.replies import STREAM_BACKLOG
from pipeclient.reactor.flow_control import wait_for_window
from pipeclient.reactor.inheritance import deadline_source
from pipeclient.reactor.interface import Task
from pipeclient.reactor.waiting import WaitQueue, YieldBudget
from pipeclient.wire.frames import Frame

from .interceptors import chain_interceptors
from .request import (
    LEAK_MESSAGE,
    Request,
    convert_exception,
    normalize_result,
)
from .stepping import convert_task_exception
from .threads import ThreadPool


class StreamRunner(ABC):
    """Runs in a task of its own, since a generator may hold a cancel scope across its `yield`."""

    def __init__(
        self, request: Request, release_actor: Callable[[], None], pool: ThreadPool
    ) -> None:
        self._request, self._route, self._pool = request, request.route, pool
        self._reactor, self._calls = request.session.reactor, request.session.calls
        self._replies, self._window = self._calls.replies, request.window
        self._on_release: Callable[[], None] | None = release_actor
        self._changed = WaitQueue(self._reactor)
        self._is_stopped = self._is_handler_called = False
        self._window.on_credit = self._changed.wake_all
        request.task = self
        self._calls.task_count += 1
        self._task = self._reactor.spawn(self._run, request.context, isolate=True)
        if self._route.streams_requests:
            request.stream.on_first_read = self._release_unless_keyed

    def cancel(self) -> None:
        self._is_stopped = True
        self._changed.wake_all()  # A shield of the handler's would hide the cancellation.
        self._task.cancel()

    @abstractmethod
    async def _call_handler(self, request: Request) -> object:
        """Return when the stream has ended."""

    def _call_handler_once(self, request: Request) -> Awaitable[object]:
        """A second run would repeat items, or take the rest of an upload for all of it."""
        if self._is_handler_called:
            raise RuntimeError("an interceptor can await call_next only once for a stream")
        self._is_handler_called = True
        return self._call_handler(request)

    async def _run(self, task: Task) -> None:
        request = self._request
        deadline_source.set(request)
        if self._route.order == "none" and (
            self._route.interceptors or self._route.streams_requests
        ):
            self._release_unless_keyed()
        result: HandlerResult
        try:
            handler = chain_interceptors(self._route.interceptors, self._call_handler_once)
            result = normalize_result(request, await handler(request))
        except BaseException as error:
            result = await convert_task_exception(request, error)
        if task.detach_leaks():
            result = convert_exception(request, RuntimeError(LEAK_MESSAGE))
        self._release_actor()
        if self._route.streams_requests:
            request.stream.on_first_read = None
        request.task = self._window.on_credit = None
        self._calls.task_count -= 1
        self._calls.complete_call(request, result)

    def _release_actor(self) -> None:
        release_actor, self._on_release = self._on_release, None
        if release_actor is not None:
            release_actor()

    def _release_unless_keyed(self) -> None:
        """An upload holds its keys until it ends, since it writes what they protect."""
        if not (self._route.is_keyed and self._route.streams_requests):
            self._release_actor()

    async def _wait_for_window(self) -> None:
        await wait_for_window(self._changed, self._window, self._replies, lambda: self._is_stopped)

    def _create_item_frame(self, item: object) -> Frame:
        result = item if type(item) is bytes else normalize_result(self._request, item)
        if isinstance(result, RemoteError):
            raise RemoteError(result.code, result.message)  # Raising a local would form a cycle.
        return self._calls.create_reply_frame(self._request, result, is_item=True)

    def _send_frame(self, frame: Frame) -> None:
        if not self._is_stopped:
            self._window.credit -= frame[7]
            self._replies.enqueue_frame(frame)


class AsyncStreamRunner(StreamRunner):
    async def _call_handler(self, request: Request) -> object:
        if not self._route.streams_requests:
            self._release_actor()
        if not self._route.streams_replies:
            return await self._route.handler(request)
        async with aclosing(self._route.handler(request)) as items:
            await self._send_items(items)
        return b""

    async def _send_items(self, items: Any) -> None:
        request, reactor, replies = self._request, self._reactor, self._replies
        window, budget = self._window, YieldBudget(reactor)
        async for item in items:
            self._send_frame(self._create_item_frame(item))
            try:
                is_backed_up = replies.unsent_size > STREAM_BACKLOG or replies.is_write_paused
                if is_backed_up or window.credit <= 0:
                    self._release_unless_keyed()
                    await self._wait_for_window()
                if budget.is_exhausted():
                    await budget.yield_control()
                    if reactor.check_cancelled is not None:
                        await reactor.check_cancelled()
            except BaseException as error:
                if request.stop_code or not reactor.is_cancellation(error):
                    raise
                # It comes from a timeout that the handler holds across its `yield`.
                errors = [error]
                while errors:
                    try:
                        frame = self._create_item_frame(await items.athrow(errors.pop()))
                    except StopAsyncIteration:
                        return
                    errors = await self._send_after_timeout(frame)
            if request.stop_code:
                return

    async def _send_after_timeout(self, frame: Frame) -> list[BaseException]:
        """Wait for the window on both sides of `frame`. Return a cancellation that was deferred."""
        frames, errors = [frame], list[BaseException]()
        with self._reactor.shield():
            while True:
                try:
                    await self._wait_for_window()
                except BaseException as error:  # On asyncio, a shield defers no new cancellation.
                    if self._request.stop_code or not self._reactor.is_cancellation(error):
                        raise
                    errors = [error.with_traceback(None)]
                else:
                    if not frames:
                        return errors
                    self._send_frame(frames.pop())
