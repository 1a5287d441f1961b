"""Running callbacks and push handlers in a task of their own, so that reading never waits."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Final

from ..errors import ConnectionLost, PipeError, RequestCancelled, RequestTimeout, copy_stored_error
from ..limits import Limits, validate_callable
from ..message import NO_HEADERS, Message
from ..protocol.memory import HEADER_OVERHEAD
from ..protocol.send_queue import CallResult, OutgoingCall
from ..reactor.interface import Reactor, Task
from ..reactor.waiting import YieldBudget
from .dispatcher import Dispatcher, callback_dispatcher
from .pacing import Pacer, PausedCalls
from .sizes import REPLY_OVERHEAD, get_result_size

type OnReply = Callable[[Message], object]
type OnError = Callable[[PipeError], object]
type OnTimeout = Callable[[RequestTimeout], object]
type Callbacks = tuple[OnReply, OnError | None, OnTimeout | None]

_callback_task: Final = ContextVar[Task | None]("callback_task", default=None)
# Holds one item until the hook returns, which the tasks that the hook has started can see.
_running_hook: Final = ContextVar[list[None] | None]("running_hook", default=None)


class CallbackQueue:
    """A request's `tag` is its `Callbacks`.

    A callback's exception goes to `on_failure`. Without that it is raised from the task.
    """

    def __init__(
        self,
        reactor: Reactor,
        dispatcher: Dispatcher,
        paused: PausedCalls,
        limits: Limits,
        on_idle: Callable[[], None],
        on_failure: Callable[[BaseException], None] | None,
    ) -> None:
        self._reactor = reactor
        self._dispatcher = dispatcher
        self._paused = paused
        self._max_count, self._max_bytes = limits.max_in_flight, limits.max_buffer
        self._on_idle = on_idle
        self._on_failure = on_failure
        # Results under their request's ID, so that `cancel` finds them; pushes count down from 0.
        self._queue: OrderedDict[int, tuple[Callable[[Any], object], CallResult, int]] = (
            OrderedDict()
        )
        self._unreturned_ids: set[int] = set()
        self._last_push_key = 0
        self._result_bytes = self._push_count = self._push_bytes = 0
        self._is_stopped = self._is_between_callbacks = False
        self._task: Task | None = None
        self._budget = YieldBudget(reactor)
        self.pacer = Pacer(
            reactor,
            dispatcher,
            paused,
            self._max_count,
            lambda: self._max_bytes - self._result_bytes,
        )

    @property
    def is_idle(self) -> bool:
        return self._task is None and not self._queue

    @property
    def queued_count(self) -> int:
        return len(self._queue)

    def has_outlived_callback(self) -> bool:
        """Whether the current task was started by a callback or hook that has returned."""
        if (task := _callback_task.get()) is None:
            return _running_hook.get() == []
        return task is not self._task or self._is_between_callbacks

    def enqueue_result(self, call: OutgoingCall) -> None:
        on_reply, on_error, on_timeout = call.tag
        result: Any = call.result
        if isinstance(result, Message):
            callback = on_reply
            size = (
                len(result.body) + REPLY_OVERHEAD
                if result.raw_headers is NO_HEADERS
                else get_result_size(result)
            )
        elif isinstance(result, RequestCancelled):
            return
        else:
            has_timeout_callback = on_timeout is not None and isinstance(result, RequestTimeout)
            callback = on_timeout if has_timeout_callback else on_error
            callback, size = _raise_error if callback is None else callback, get_result_size(result)
        self._queue[call.id] = callback, result, size
        self._result_bytes += size
        self.pacer.record_reply(size)
        if (
            len(self._queue) - self._push_count > self._max_count
            or self._result_bytes > self._max_bytes
        ):
            self._paused.set_backed_up(True)
        if self._task is None:
            self._start_task()

    def enqueue_push(self, on_push: OnReply, message: Message, size: int) -> None:
        size += REPLY_OVERHEAD + len(message.raw_headers) * HEADER_OVERHEAD
        if self._push_bytes and self._push_bytes + size > self._max_bytes:
            raise ConnectionLost(
                "on_push cannot keep up: the queued pushes exceed max_buffer "
                f"({self._max_bytes} bytes)"
            )
        self._push_count += 1
        self._push_bytes += size
        self._last_push_key -= 1
        self._queue[self._last_push_key] = on_push, message, size
        self._start_task()

    def defer_callback(self, request_id: int) -> None:
        """Run no callback for this ID until `submit` is about to return it."""
        self._unreturned_ids.add(request_id)

    def allow_callback(self, request_id: int) -> None:
        self._unreturned_ids.discard(request_id)
        self._start_task()

    def remove_callback(self, request_id: int) -> None:
        if request_id in self._queue and request_id > 0:
            self._release_result(self._queue.pop(request_id)[2])

    def stop(self) -> None:
        """Cancel the running callback, and start no other."""
        self._is_stopped = True
        task, self._task = self._task, None
        if task is not None:
            task.cancel()

    def discard_pending_callbacks(self) -> list[Callable[[Any], object]]:
        callbacks = [callback for callback, _, _ in self._queue.values()]
        self._queue.clear()
        self._on_idle()
        return callbacks

    def _start_task(self) -> None:
        if self._task is None and self._has_runnable_callback():
            self._task = self._reactor.spawn(self._run_callbacks)

    def _has_runnable_callback(self) -> bool:
        if self._is_stopped or not self._queue:
            return False
        return not (self._unreturned_ids and next(iter(self._queue)) in self._unreturned_ids)

    async def _run_callbacks(self, task: Task) -> None:
        callback_dispatcher.set(self._dispatcher)
        _callback_task.set(task)
        reactor, budget = self._reactor, self._budget
        queue, unreturned_ids = self._queue, self._unreturned_ids
        try:
            # The common case avoids a call.
            while queue and (
                not (self._is_stopped or unreturned_ids) or self._has_runnable_callback()
            ):
                key, (callback, argument, size) = queue.popitem(False)
                if key < 0:
                    self._push_count -= 1
                    self._push_bytes -= size
                else:
                    self._release_result(size)
                try:
                    await reactor.run_user_code(callback, argument)
                except BaseException as error:
                    if self._on_failure is None:
                        self._is_stopped = True
                        raise
                    ends_loop = isinstance(error, KeyboardInterrupt | SystemExit | GeneratorExit)
                    if reactor.is_cancellation(error) or (ends_loop and not reactor.is_threaded):
                        raise
                    self._on_failure(error)
                if budget.is_exhausted():
                    self._is_between_callbacks = True
                    await budget.yield_control()
                    self._is_between_callbacks = False
        finally:
            self._task, self._is_between_callbacks = None, False
            self._start_task()  # The end of `asyncio.run` may have cancelled this task.
            self._on_idle()

    def _release_result(self, size: int) -> None:
        self._result_bytes -= size
        if self._dispatcher.is_paused:
            if (
                2 * (len(self._queue) - self._push_count) <= self._max_count
                and 2 * self._result_bytes <= self._max_bytes
            ):
                self._paused.set_backed_up(False)
            self._paused.schedule_resume()


@contextmanager
def enter_hook(dispatcher: Dispatcher) -> Iterator[None]:
    """Mark a task that runs `hello`, `on_connect` or an address function, to its end.

    Like a callback, these cannot wait for a backlog of callbacks, or for the opening or the close.
    """
    callback_dispatcher.set(dispatcher)
    _running_hook.set(marker := [None])
    try:
        yield
    finally:
        marker.clear()


def validate_callbacks(
    on_reply: OnReply, on_error: OnError | None, on_timeout: OnTimeout | None
) -> Callbacks:
    if not callable(on_reply):
        raise TypeError(f"on_reply must be a function, not {on_reply!r:.60}")
    if on_error is not None or on_timeout is not None:
        validate_callable("on_error", on_error)
        validate_callable("on_timeout", on_timeout)
    return on_reply, on_error, on_timeout


def _raise_error(error: PipeError) -> None:
    raise copy_stored_error(error)
