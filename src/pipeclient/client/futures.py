"""The futures of the blocking client's `call_future`."""

from collections.abc import Callable
from concurrent.futures import Future
from math import inf
from typing import Any, cast

from ..errors import ClientClosed, PipeError, RequestCancelled
from ..message import Message
from ..protocol.send_queue import OutgoingCall
from ..reactor.thread_backend import ThreadReactor
from ..reactor.waiting import WaitQueue
from .core import Binding
from .dispatcher import log
from .sizes import get_result_size


class ReplyFuture(Future[Message]):
    """Its methods run under the client's lock, so that Ctrl-C cannot leave its own lock held.

    Its done-callbacks are user code, so they join the queue of the client's other callbacks.
    """

    def __init__(self, reactor: ThreadReactor, binding: Binding) -> None:
        super().__init__()
        self._reactor = reactor
        self._core, self._select_queue = binding
        self._call: OutgoingCall | None = None
        self._finished = WaitQueue(reactor)
        self._user_callbacks: list[Callable[[Any], object]] = []

    async def start_call(self, arguments: tuple[Any, Any, Any, Any, Any]) -> None:
        core, pacer = self._core, self._core.callbacks.pacer
        try:
            if core.request_gate is not None:
                await core.request_gate()
            if len(pacer.ids) >= pacer.limit:
                pacer.check_limit()
            call = core.dispatcher.start_call(self._select_queue, *arguments, self._handle_result)
        except (PipeError, ValueError) as error:
            self._set_result(error)
            return
        self._call = None if call.result else call
        self._reactor.request_iteration()
        if core.dispatcher.is_backpressured(call):
            await pacer.wait_until_sent(call)
        else:
            pacer.ids.append(call.id)

    def done(self) -> bool:
        return self._reactor.call_locked(super().done)

    def running(self) -> bool:
        return False  # It can be cancelled until it is done.

    def cancelled(self) -> bool:
        return self._reactor.call_locked(super().cancelled)

    def cancel(self) -> bool:
        is_cancelled = self._reactor.call_locked(self._cancel_call)
        if is_cancelled:
            DoneCallbacks(self, self._user_callbacks)()
        return is_cancelled

    def add_done_callback(self, fn: Callable[[Future[Message]], object]) -> None:
        def add_unless_done() -> bool:
            is_done = Future.done(self)
            if not is_done:
                self._user_callbacks.append(fn)
            return is_done

        if self._reactor.call_locked(add_unless_done):
            DoneCallbacks(self, [fn])()

    def result(self, timeout: float | None = None) -> Message:
        return cast(Message, self._reactor.run(self._wait_for_value, super().result, timeout))

    def exception(self, timeout: float | None = None) -> BaseException | None:
        return cast(
            Exception | None, self._reactor.run(self._wait_for_value, super().exception, timeout)
        )

    async def _wait_for_value[T](self, get_value: Callable[[float], T], timeout: float | None) -> T:
        if self._reactor.is_inherited and self._call is not None:
            self._set_result(ClientClosed("the reply goes to the parent of this process"))
        deadline = inf if timeout is None else self._reactor.now() + timeout
        await self._finished.wait_until(lambda: self._call is None, deadline)
        return get_value(0)

    def _cancel_call(self) -> bool:
        if self._call is not None and not self._reactor.is_inherited:
            self._core.cancel_call(self._call)
        return super().cancel()

    def _handle_result(self, call: OutgoingCall) -> None:
        self._set_result(call.result)
        if self._user_callbacks:
            # Not an attribute: that cycle would retain the reply until a garbage collection.
            callbacks = DoneCallbacks(self, self._user_callbacks)
            call.tag = callbacks, callbacks, None
            self._core.callbacks.enqueue_result(call)
        elif isinstance(call.result, Message):
            self._core.callbacks.pacer.record_reply(get_result_size(call.result))

    def _set_result(self, result: Any) -> None:
        self._call = None
        if isinstance(result, RequestCancelled):
            super().cancel()
            self.set_running_or_notify_cancel()
        elif isinstance(result, Message):
            self.set_result(result)
        else:
            self.set_exception(result)
        self._finished.wake_all()


class DoneCallbacks:
    """A future's callbacks. They run even if the client closes first."""

    def __init__(self, future: ReplyFuture, callbacks: list[Callable[[Any], object]]) -> None:
        self._future = future
        self._pending = callbacks

    def __call__(self, _: object = None) -> None:
        callbacks, self._pending[:] = self._pending[:], []
        for callback in callbacks:
            try:
                callback(self._future)
            except Exception:
                log.exception("a future's callback failed")
