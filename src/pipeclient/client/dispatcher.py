"""Where each request gets its ID, its deadline and its one result.

A request is in the table and in a send queue from the moment of its call, before any waiting. That
fixes its position in the order and starts its timeout. A sender that finds the window or the buffer
full then waits for its own request to be written, so each waiting sender adds one request at most.
"""

import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextvars import ContextVar
from itertools import repeat
from math import inf
from operator import call as call_function
from typing import Any, Final

from ..compilation import ExactInt, PeerRequestId
from ..errors import ClientClosed, PipeError, RequestCancelled, RequestTimeout
from ..limits import validate_type
from ..message import Headers, Message, convert_to_bytes
from ..observer import ObservedRequest, notify_observer
from ..protocol.deadlines import DeadlineQueue
from ..protocol.memory import MESSAGE_OVERHEAD
from ..protocol.send_queue import (
    CallCallback,
    CallResult,
    ItemReceiver,
    OutgoingCall,
    QueueSelector,
    SendQueue,
)
from ..reactor.interface import Reactor
from ..redaction import explain_error
from ..wire.frames import WireFormat, create_size_error
from .options import CLIENT_TIMEOUT, ClientConfig, normalize_timeout

log = logging.getLogger("pipeclient")

#: Whose callback or hook is running. Its requests wait for neither the backlog nor the opening.
callback_dispatcher: Final = ContextVar["Dispatcher | None"]("callback_dispatcher", default=None)

#: In `on_request`: the queue of the connection that asked, while its `on_connect` runs.
handshake_queue: Final = ContextVar[Callable[[], SendQueue | None] | None](
    "handshake_queue", default=None
)

_CLIENT_TIMEOUT: Final[object] = (
    CLIENT_TIMEOUT  # Compiled code looks an imported name up each time.
)
_get_class: Final = type  # For functions with a parameter of that name; `__class__` is slower.


class Dispatcher:
    """A `CallListener`.

    Attributes:
        can_batch: No user code runs for each request, so `start_calls` may be used.
        cached_time: The time of the latest start or read, for code that need not read the clock.
        is_opening: Senders wait until their calls are written, so that they learn of a failure.
        is_paused: New calls wait in `paused_queue`, in order, except those of callbacks.
        create_closed_error: Set once the client is closed.
        on_idle: Called whenever the last request ends.
        unsent_count: One-way messages that were accepted, and will never be written.
    """

    def __init__(
        self, reactor: Reactor, wire: WireFormat, config: ClientConfig, last_id: int
    ) -> None:
        self.wire = wire
        self.calls: dict[int, OutgoingCall] = {}
        self.last_id = last_id
        self.observer = config.observer
        self._default_headers = config.headers
        self.can_batch = config.observer is None and not callable(config.headers)
        self.cached_time = reactor.now()
        self.is_opening = False
        self.create_closed_error: Callable[[], PipeError] | None = None
        self.on_idle: Callable[[], None] | None = None
        self.unsent_count = 0
        self._reactor = reactor
        self._now = reactor.now
        self._create_waiter = reactor.create_waiter
        self._cancel_call = self.cancel_call
        self._timeout = normalize_timeout("timeout", config.timeout)
        self._max_buffer = config.limits.max_buffer
        self._deadlines = DeadlineQueue(reactor, self.calls, self.expire_call)
        self.is_paused = False
        self.paused_queue = SendQueue("", -1, 0)  # With no window, so that every sender waits.

    def start_call(
        self,
        select_queue: QueueSelector,
        body: Any,
        type: Any,
        headers: Any,
        timeout: Any,
        idempotent: Any,
        on_complete: CallCallback | None = None,
        tag: Any = None,
        stream: ItemReceiver | None = None,
        is_one_way: bool = False,
    ) -> OutgoingCall:
        """Validate a request and queue it, or raise. It may have its result when this returns."""
        if _get_class(body) is not bytes:
            body = convert_to_bytes(body)
        if self._default_headers is not None:
            headers = self._merge_headers(headers)
        packed, size = self.wire.prepare_frame(type, headers, body, None)
        seconds: float
        if timeout is _CLIENT_TIMEOUT:
            seconds = self._timeout
        elif timeout.__class__ is float and timeout >= 0.0:
            seconds = timeout
        else:
            seconds = normalize_timeout("timeout", timeout)
        if self.create_closed_error is not None:
            raise self.create_closed_error()
        queue = select_queue()
        if queue.consumer is None and (find_queue := handshake_queue.get()) is not None:
            queue = (callback_dispatcher.get() is self and find_queue()) or queue

        get_time = self._now
        self.cached_time = now = get_time()
        deadline = now + seconds
        id: ExactInt
        if not is_one_way:
            id = self.last_id = self.last_id + 1
        else:
            id = 0
            if tag != self.wire.notify_id and queue.consumer is not None:
                # It answers the server, which may free no slot before then, on this connection.
                queue = queue.consumer.priority_queue
        call = OutgoingCall(
            id, type, packed, body, size, deadline, idempotent, select_queue, on_complete, tag
        )
        if stream is not None:
            call.stream = stream
        if self.observer is not None:
            self._report_call_start(call, headers, queue)
        if call.size > queue.max_frame:
            raise self._reject_call(call, create_size_error("request", call.size, queue.max_frame))
        if queue.create_rejection_error is not None:
            raise self._reject_call(call, queue.create_rejection_error())

        if not is_one_way:
            self.calls[id] = call
            if deadline < self._deadlines.earliest:
                self._deadlines.schedule_timer(deadline)
        if self.is_paused and callback_dispatcher.get() is not self:
            queue = self.paused_queue
        queue.enqueue_call(call)
        return call

    def start_calls(
        self, first: OutgoingCall, headers: Any, bodies: Iterable[bytes]
    ) -> list[OutgoingCall]:
        """Create requests that differ from a pending, unobserved one only in body and `tag`.

        This avoids repeating the validation that `first` has passed. It stops short at any body
        that needs `start_call`. The caller enqueues the result.
        """
        queue, calls, template = first.queue, list[OutgoingCall](), self.wire.frame_template
        prepare_frame = None if template else self.wire.prepare_frame
        max_frame = min(queue.max_frame, (template or self.wire).max_frame)
        select, type, packed, deadline = (
            first.select_queue,
            first.type,
            first.headers,
            first.deadline,
        )
        idempotent, on_complete, tag = first.idempotent, first.on_complete, int(first.tag)
        if self._default_headers is not None:
            headers = self._merge_headers(headers)
        overhead, table, id = first.size - len(first.body), self.calls, self.last_id
        with contextlib.suppress(Exception):  # `start_call` raises it again, for that item.
            for body in bodies:
                size = overhead + len(body)
                if prepare_frame is not None:
                    packed, size = prepare_frame(type, headers, body)
                if size > max_frame:
                    break
                id += 1
                tag += 1
                call = OutgoingCall(
                    id, type, packed, body, size, deadline, idempotent, select, on_complete, tag
                )
                table[call.id] = call
                call.queue = queue
                calls.append(call)
        self.last_id = id
        return calls

    def start_notification(
        self,
        select_queue: QueueSelector,
        body: Any,
        type: Any,
        headers: Any,
        timeout: Any,
        id: Any,
    ) -> OutgoingCall:
        wire_id = self.wire.resolve_notification_id(id)
        if isinstance(id, PeerRequestId) and id.owner is self:
            queue = id.queue
            if queue.consumer is None and self.create_closed_error is None:
                # On another connection, this ID would answer another request.
                call = OutgoingCall(0, type, None, b"", 0, inf, False, select_queue, None, wire_id)
                call.queue, call.result = queue, Message(b"")
                return call
            select_queue = repeat(queue).__next__
        return self.start_call(
            select_queue, body, type, headers, timeout, False, None, wire_id, None, True
        )

    def inherit_timeout(self, timeout: Any) -> float:
        """Return `timeout` in seconds, at most what a running async handler has left."""
        seconds = (
            self._timeout if timeout is CLIENT_TIMEOUT else normalize_timeout("timeout", timeout)
        )
        return self._reactor.limit_timeout(seconds)

    def refresh_time(self) -> float:
        self.cached_time = now = self._now()
        return now

    def get_available_capacity(self, queue: SendQueue) -> tuple[int, int]:
        """Return how many requests, of how many bytes in all, can start without backpressure."""
        queued_bytes = queue.queued_bytes + len(queue.calls) * MESSAGE_OVERHEAD
        slot_count = queue.window_size - queue.pending_count
        is_blocked = self.is_paused or self.is_opening
        return 0 if is_blocked else slot_count, self._max_buffer - queued_bytes

    def is_backpressured(self, call: OutgoingCall) -> bool:
        """Whether the sender of a call that has just started must wait until it is written."""
        queue = call.queue
        count = len(queue.calls)
        if (
            queue.pending_count > queue.window_size
            or (queue.queued_bytes + count * MESSAGE_OVERHEAD > self._max_buffer and count > 1)
            or self.is_opening
        ):
            if self.is_opening and queue.consumer is None and callback_dispatcher.get() is self:
                return False  # The connection waits for the hook that made this call.
            return call.consumer is None and call.result is None
        return False

    def wait_for_result(self, call: OutgoingCall) -> Awaitable[object]:
        """If the wait raises, the caller cancels `call`."""
        if call.result is not None:
            return self._reactor.checkpoint()
        waiter = self._create_waiter()
        call.on_complete = waiter.wake
        return waiter.wait_once(self._cancel_call, call)

    def complete_call(self, call: OutgoingCall, result: CallResult) -> None:
        """Give a call that is neither queued nor in flight its one result."""
        call.result = result
        call.body = b""
        if call.id:
            del self.calls[call.id]
            call.queue.pending_count -= 1
            if self.on_idle is not None and not self.calls:
                self.on_idle()
        if call.observed is not None:
            self.report_call_end(call, result)
        on_complete = call.on_complete
        if on_complete is not None:
            on_complete(call)

    def fail_call(self, call: OutgoingCall, error: PipeError) -> None:
        """End a call wherever it is, unless it has ended already."""
        if call.result is not None:
            return
        error.request_id = call.id or None
        error.maybe_ran = call.attempt_count > 0
        call.result = error
        self.refresh_time()
        if call.consumer is None:
            call.queue.discard_call(call)
        else:
            call.consumer.cancel_call(call)
        if not call.id and call.on_sent is None and not isinstance(error, RequestCancelled):
            self.record_unsent_message(error)
        self.complete_call(call, error)
        call.notify_sent()

    def record_unsent_message(self, error: PipeError) -> None:
        self.unsent_count = count = self.unsent_count + 1
        if not count & (count - 1):  # At powers of two, so that logs stay short.
            log.warning("a one-way message was not sent (%d so far): %s", count, error)

    def cancel_call(self, call: OutgoingCall) -> None:
        if call.result is None and (call.id or call.consumer is None):
            self.fail_call(call, RequestCancelled(f"request {call.id} was cancelled"))

    def expire_call(self, call: OutgoingCall) -> None:
        self.fail_call(call, self._create_timeout_error(call))
        if call.consumer is not None:
            call.queue.record_failure(call)

    def fail_queued_calls(
        self, queue: SendQueue, create_error: Callable[[], PipeError], include_one_way: bool
    ) -> None:
        for call in queue.get_queued_calls():
            if call.id or include_one_way or call.on_sent is not None:
                self.fail_call(call, create_error())

    def fail_requests(self, create_error: Callable[[], PipeError]) -> None:
        for call in list(self.calls.values()):
            self.fail_call(call, create_error())

    def reroute_calls(self, queue: SendQueue) -> None:
        for call in queue.remove_all_calls():
            self.route_call(call, call.select_queue())

    def route_call(self, call: OutgoingCall, queue: SendQueue) -> None:
        queue.enqueue_call(call)
        if queue.create_rejection_error is not None:
            self.fail_call(call, queue.create_rejection_error())

    def close(self, queues: list[SendQueue], open_error: Callable[[], PipeError] | None) -> None:
        self.create_closed_error = open_error or create_closed_error
        self._deadlines.stop()
        self.fail_requests(open_error or create_interrupted_error)
        for queue in (self.paused_queue, *queues):
            self.fail_queued_calls(queue, open_error or create_interrupted_error, True)

    def report_call_end(self, call: OutgoingCall, result: CallResult | None) -> None:
        observed, call.observed = call.observed, None
        if self.observer is not None and observed is not None:
            duration = self._now() - observed.started
            notify_observer(self.observer.request_ended, observed, result, duration)

    def _merge_headers(self, headers: Any) -> Headers:
        defaults: Any = self._default_headers
        if callable(defaults):
            defaults = self._reactor.call_user_code(call_function, defaults)
            validate_type("the result of the headers function", defaults, Mapping)
        if headers:
            validate_type("headers", headers, Mapping)
            defaults = {**defaults, **headers}
        return defaults  # type: ignore[no-any-return]

    def _report_call_start(self, call: OutgoingCall, headers: Any, queue: SendQueue) -> None:
        assert self.observer is not None
        call.observed = observed = ObservedRequest(
            "client", queue.address, call.id, call.type, dict(headers or {}), self._now()
        )
        notify_observer(self.observer.request_started, observed)
        if self.wire.capabilities.has_string_headers and observed.headers != (headers or {}):
            try:
                packed, size = self.wire.prepare_frame(call.type, observed.headers, call.body)
                if call.size <= queue.max_frame < size:
                    raise create_size_error("request", size, queue.max_frame)
                call.headers, call.size = packed, size
            except TypeError, ValueError, PipeError:
                log.exception("the headers that an observer added cannot be sent")

    def _reject_call(self, call: OutgoingCall, error: PipeError) -> PipeError:
        error.request_id = call.id or None
        self.report_call_end(call, error)
        return error

    def expire_if_queued(self, call: OutgoingCall) -> None:
        if call.consumer is None:
            self.expire_call(call)

    def _create_timeout_error(self, call: OutgoingCall) -> RequestTimeout:
        subject = f"request {call.id}" if call.id else "a one-way message"
        queue = call.queue
        if call.consumer is not None:
            return RequestTimeout(f"{subject} timed out: no reply from {queue.address}")
        if queue is self.paused_queue:
            return RequestTimeout(f"{subject} timed out behind a backlog of callbacks or replies")
        if queue.consumer is not None:
            return RequestTimeout(f"{subject} timed out before it was written to {queue.address}")
        text = f"{subject} timed out waiting for a connection"
        if queue.last_error is None:
            return RequestTimeout(f"{text} to {queue.address}")
        error = explain_error(RequestTimeout, f"{text}: ", queue.last_error)
        error.__cause__ = queue.last_error
        return error


def create_closed_error() -> PipeError:
    return ClientClosed("the client is closed")


def create_interrupted_error() -> PipeError:
    return ClientClosed("the client was closed before this request ended")
