"""The calls that one end has in flight on a connection, matched to their replies by ID.

A cancelled request stays in flight until its final frame, since until then it holds a slot of the
peer's window, and its wire ID must not reach another caller.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from math import ceil, inf
from typing import Final, Protocol

from ..compilation import PeerRequestId
from ..errors import (
    ConnectionLost,
    ErrorCode,
    PipeError,
    ProtocolError,
    format_error,
)
from ..limits import Limits
from ..message import Message, create_received_message
from ..redaction import copy_error, explain_error
from ..wire.frames import (
    CANCEL,
    CREDIT,
    ERROR,
    FLAG_NOT_RUN,
    FLAG_UPLOAD,
    GOAWAY,
    HEARTBEAT,
    ITEM,
    NAMES_EXTENSION,
    NOTIFY,
    REPLY,
    REQUEST,
    SAME_NAME,
    SIGNALS_EXTENSION,
    UPLOADS_EXTENSION,
    Frame,
    WireFormat,
    create_extension_error,
    create_size_error,
)
from ..wire.native import create_control_frame
from .connection import (
    BATCH_BYTES,
    LINGER_TIMEOUT,
    Connection,
    State,
    TrafficCounters,
    create_unexpected_frame_error,
)
from .deadlines import MAX_TIMEOUT_MS
from .interfaces import Scheduler, Timer
from .memory import SharedBodies
from .replies import ReplyQueue
from .results import convert_error_frame
from .send_queue import CallResult, OutgoingCall, SendQueue
from .signals import CLOCK_INTERVAL, Signal, create_signal_frame
from .windows import CREDIT_EXTENSIONS, get_notification_window

log = logging.getLogger("pipeclient")

# Seconds for which a connection that is being replaced may still deliver its one-way messages.
_DRAIN_TIMEOUT: Final = 30.0
# After this long without input, an EOF may be waiting unread, so reading comes before writing.
_STALE_SECONDS: Final = 1.0
# Any other code is the answer of a healthy server.
_FAULT_CODES: Final = (ErrorCode.INTERNAL, ErrorCode.OVERLOADED, ErrorCode.DEADLINE)
# A cancelled request that stays unanswered for this long has probably lost its reply.
_LOST_REPLY_TIMEOUT: Final = 1.0


class CallsState(Enum):
    ACCEPTING = auto()
    DRAINING = auto()  # No more calls are written; the next connection waits for those in flight.
    RETIRED = auto()  # The next connection may take over. Streams can outlive this.


_ACCEPTING: Final = CallsState.ACCEPTING  # Avoids looking the member up for each batch.


@dataclass(slots=True)
class CallCounters(TrafficCounters):
    late_replies: int = 0
    unknown_replies: int = 0
    dropped_pushes: int = 0
    reconnects: int = 0


class CallListener(Protocol):
    """The owner of the calls, which gives each its one result."""

    cached_time: float

    def refresh_time(self) -> float: ...
    def complete_call(self, call: OutgoingCall, result: CallResult) -> None: ...
    def fail_call(self, call: OutgoingCall, error: PipeError) -> None: ...
    def expire_call(self, call: OutgoingCall) -> None: ...
    def record_unsent_message(self, error: PipeError) -> None: ...
    def report_call_end(self, call: OutgoingCall, result: CallResult | None) -> None: ...


class RetryListener(Protocol):
    def record_failed_attempt(self, call: OutgoingCall) -> bool:
        """Return whether `call` has an attempt left."""

    def retry_call(self, call: OutgoingCall, error: PipeError) -> bool:
        """Take over a call that the peer answered with `error`, or return False."""


class PeerRequestListener(Protocol):
    """Answers the calls that the server makes on one connection."""

    @property
    def is_idle(self) -> bool: ...

    def receive_frame(self, frame: Frame) -> None: ...

    def frames_to_send(self) -> Sequence[Frame]: ...

    def close(self, error: PipeError | None) -> None: ...


class OutgoingCalls:
    """A `FrameListener` that writes from `priority_queue` first, and then from an attached queue.

    Attributes:
        error: Why it stopped accepting calls.
        peer_requests: Set if the server may make calls.
        has_received: The peer has answered or pushed since the handshake and `on_connect`.
    """

    # Past 30 attributes, CPython's access to an instance dictionary is slower.
    __slots__ = (
        "_cancelled",
        "_capabilities",
        "_confirmed_count",
        "_counters",
        "_free_bytes",
        "_ids",
        "_immediate_flush_deadline",
        "_in_flight",
        "_is_released",
        "_item_queue",
        "_listener",
        "_lost_reply_timer",
        "_max_frame",
        "_min_notification_cost",
        "_missing_extensions",
        "_next_clock_time",
        "_notification_count",
        "_notification_credit",
        "_on_change",
        "_on_push",
        "_queue",
        "_refused",
        "_retrier",
        "_scheduler",
        "_start_time",
        "_stream_count",
        "_window_size",
        "_wire",
        "connection",
        "error",
        "flush",
        "has_received",
        "is_serving",
        "peer_requests",
        "priority_queue",
        "schedule_flush",
        "state",
    )

    def __init__(
        self,
        connection: Connection,
        wire: WireFormat,
        scheduler: Scheduler,
        address: str,
        limits: Limits,
        counters: CallCounters,
        listener: CallListener,
        retrier: RetryListener,
        on_push: Callable[[Message, int], None],
        on_change: Callable[[], None],
    ) -> None:
        self.connection = connection
        self.flush = connection.flush
        self.schedule_flush = connection.schedule_flush
        self._wire = wire
        self._capabilities = capabilities = wire.capabilities
        self._scheduler = scheduler
        self._counters = counters
        self._listener = listener
        self._retrier = retrier
        self._on_push = on_push
        self._on_change = on_change
        self._ids = wire.create_id_allocator()
        peer_limits = connection.peer_hello.limits
        self._window_size = min(
            limits.get_window_size(capabilities.is_datagram),
            peer_limits.get_window_size(capabilities.is_datagram),
        )
        if self._ids is not None:
            self._window_size = min(self._window_size, self._ids.capacity)
        self._max_frame = min(peer_limits.max_frame, wire.max_frame)
        self._free_bytes = peer_limits.max_buffer
        self.priority_queue = self._queue = SendQueue(address, self._window_size, self._max_frame)
        self.priority_queue.consumer = self
        self._in_flight: dict[int, OutgoingCall] = {}
        # By wire ID: when a cancelled request's reply counts as lost; inf while its handler runs.
        self._cancelled: dict[int, float] = {}
        self._lost_reply_timer: Timer | None = None
        self._stream_count = 0
        extensions = connection.peer_hello.extensions
        self._missing_extensions = (
            {NAMES_EXTENSION, UPLOADS_EXTENSION} - extensions
            if capabilities.has_control_frames
            else set()
        )
        self._item_queue: ReplyQueue | None = None
        self.peer_requests: PeerRequestListener | None = None
        credit, self._min_notification_cost = get_notification_window(peer_limits)
        self._notification_credit = credit if extensions & CREDIT_EXTENSIONS else inf
        has_signals = SIGNALS_EXTENSION in extensions
        self._start_time = scheduler.now()
        self._next_clock_time = self._start_time + CLOCK_INTERVAL if has_signals else inf
        self._is_released: bool | None = False if has_signals else None
        self._notification_count = self._confirmed_count = 0
        self._refused: list[OutgoingCall] = []
        # Until then, a call need not wait for others to share its write.
        self._immediate_flush_deadline = scheduler.now() + _STALE_SECONDS
        self.state = _ACCEPTING
        self.has_received = False
        self.is_serving = True
        self.error: PipeError | None = None
        connection.set_listener(self)

    @property
    def has_queue(self) -> bool:
        return self._queue is not self.priority_queue

    @property
    def unconfirmed_count(self) -> int:
        """Written one-way messages that neither a later request's reply nor EOF has confirmed."""
        is_exempt = self._capabilities.is_datagram
        return 0 if is_exempt else self._notification_count - self._confirmed_count

    @property
    def is_answering(self) -> bool:
        return self.peer_requests is not None and not self.peer_requests.is_idle

    @property
    def cancelled_count(self) -> int:
        return len(self._cancelled)

    def complete_handshake(self) -> None:
        """`on_connect` has returned."""

    def attach_queue(self, queue: SendQueue) -> None:
        self._queue = queue
        queue.consumer = self
        queue.window_size = self._window_size
        queue.max_frame = self._max_frame
        queue.round_trip_time = self.connection.handshake_seconds
        self.schedule_flush()

    def close(self, timeout: float) -> None:
        """Send GOAWAY after the queues are empty, and close within `timeout` seconds."""
        if not (self.unconfirmed_count or self.priority_queue.calls):
            timeout = min(timeout, LINGER_TIMEOUT)  # A reset could lose nothing.
        has_goaway = self._capabilities.has_control_frames
        self.connection.start_shutdown(
            timeout, create_control_frame(GOAWAY) if has_goaway else None
        )

    # Writing.

    def flush_first_call(self) -> None:
        if self._listener.cached_time < self._immediate_flush_deadline:
            self._immediate_flush_deadline = -inf
            self.flush()
        else:
            self.schedule_flush()

    def frames_to_send(self) -> Sequence[Frame]:
        frames = self._pop_calls()
        # Neither of these waits for the window, or stops while the connection drains.
        if self.peer_requests is not None:
            frames = [*self.peer_requests.frames_to_send(), *frames]
        if self._item_queue is not None:
            frames = [*frames, *self._item_queue.pop_frames()]
        return frames

    def get_item_queue(self, call: OutgoingCall) -> ReplyQueue | None:
        if self._in_flight.get(call.wire_id) is not call:
            return None
        if self._item_queue is None:
            # Senders wait for its backlog, so it needs no pause and no share of a memory budget.
            self._item_queue = ReplyQueue(self.connection, 2**62, _ignore, _ignore, SharedBodies())
        return self._item_queue

    def _pop_calls(self) -> Sequence[Frame]:
        queue = self.priority_queue if self.priority_queue.calls else self._queue
        calls = queue.calls
        if not calls or self.state is not _ACCEPTING:
            return ()
        frames: list[Frame] = []
        in_flight, ids, now = self._in_flight, self._ids, self._scheduler.now()
        free_slots, max_frame = self._get_available_window(), self._max_frame
        batch_bytes, deadline, timeout_ms, lacks_extensions = (
            0,
            inf,
            0,
            bool(self._missing_extensions),
        )
        pop_call = calls.popleft
        while batch_bytes < BATCH_BYTES and calls:
            call = pop_call()
            size, wire_id = call.size, call.id
            if call.deadline != deadline:  # The items of a bulk call share theirs.
                deadline = call.deadline
                remaining_ms = (deadline - now) * 1e3
                if remaining_ms < 4_294_967_295.0:
                    timeout_ms = ceil(remaining_ms)
                else:
                    timeout_ms = 0 if deadline == inf else MAX_TIMEOUT_MS
            if call.result is not None:
                continue
            if size > max_frame or (deadline <= now and wire_id):
                self._reject_call(call)
                continue
            if lacks_extensions and (error := self._find_missing_extension(call)):
                self._listener.fail_call(call, error)
                continue
            if not wire_id:
                if self._notification_credit <= 0:
                    calls.appendleft(call)
                    break
                self._notification_credit -= max(size, self._min_notification_cost)
                self._notification_count += 1
                if call.observed is not None:
                    self._listener.report_call_end(call, None)
                frames.append((NOTIFY, call.tag, 0, call.type, 0, call.headers, call.body, size))
            elif free_slots > 0 and (size <= self._free_bytes or not in_flight):
                free_slots -= 1
                self._free_bytes -= size
                if ids is not None:
                    wire_id = ids.allocate_id(in_flight)
                call.wire_id = wire_id
                call.prior_notification_count = self._notification_count
                call.attempt_count += 1
                in_flight[wire_id] = call
                flags = 0
                if call.stream is not None:
                    flags = call.stream.request_flags
                    self._stream_count += 1
                frames.append(
                    (REQUEST, wire_id, flags, call.type, timeout_ms, call.headers, call.body, size)
                )
            else:
                calls.appendleft(call)
                if not self._capabilities.has_control_frames:
                    self._reconnect_if_ids_exhausted()
                if self._cancelled and self._lost_reply_timer is None:
                    self._lost_reply_timer = self._scheduler.call_at(now, self._check_lost_replies)
                break
            queue.queued_bytes -= size
            batch_bytes += size
            queue.last_written_id = call.id
            call.consumer = self
            if call.on_sent is not None:
                call.notify_sent()
        if not self._capabilities.has_control_frames:
            self._update_idle_timer()
        if queue.on_empty is not None:
            queue.notify_if_empty()
        if not frames and queue is not self._queue and not calls:
            return self._pop_calls()
        if now >= self._next_clock_time and frames:
            frames.insert(0, self._create_clock_frame(Signal.CLOCK))
        return frames

    def grant_credit(self, call: OutgoingCall, size: int) -> None:
        if self._capabilities.has_control_frames:
            self.connection.send_control_frame(create_control_frame(CREDIT, call.wire_id, size))

    def cancel_call(self, call: OutgoingCall) -> None:
        """A written request has been given its result without the peer."""
        if self._in_flight.get(call.wire_id) is not call:
            return
        self._mark_cancelled(call)
        if self._capabilities.has_control_frames:
            self.connection.send_control_frame(create_control_frame(CANCEL, call.wire_id))
        else:
            self._update_idle_timer()
            self.schedule_flush()
        self.close_if_drained()

    def _mark_cancelled(self, call: OutgoingCall) -> None:
        self._cancelled[call.wire_id] = self._scheduler.now() + _LOST_REPLY_TIMEOUT
        self._stream_count -= call.stream is not None

    def _create_clock_frame(self, signal: Signal) -> Frame:
        now = self._scheduler.now()
        self._next_clock_time = now + CLOCK_INTERVAL
        return create_signal_frame(signal, int((now - self._start_time) * 1000))

    def _check_lost_replies(self) -> None:
        """Replace the connection if the next request waits only for replies that will not come."""
        self._lost_reply_timer, now = None, self._scheduler.now()
        calls = self.priority_queue.calls or self._queue.calls
        call = next((each for each in calls if each.result is None), None)
        if call is None or self.state is not _ACCEPTING or self._capabilities.is_stateful:
            return

        def fits_without(wire_ids: list[int]) -> bool:
            count = len(self._in_flight) - len(wire_ids)
            free_bytes = self._free_bytes + sum(self._in_flight[each].size for each in wire_ids)
            return count < self._window_size and (call.size <= free_bytes or not count)

        if fits_without([]):
            return
        lost_ids = [wire_id for wire_id, deadline in self._cancelled.items() if deadline <= now]
        if fits_without(lost_ids):
            self.start_draining(
                f"{len(lost_ids)} cancelled requests have been unanswered for over "
                f"{_LOST_REPLY_TIMEOUT:g} s, and block new ones"
            )
        elif any(now < deadline < inf for deadline in self._cancelled.values()):
            next_time = now + _LOST_REPLY_TIMEOUT / 4
            self._lost_reply_timer = self._scheduler.call_at(next_time, self._check_lost_replies)

    def _reject_call(self, call: OutgoingCall) -> None:
        if call.size > self._max_frame:
            self._listener.fail_call(call, create_size_error("request", call.size, self._max_frame))
        else:
            self._listener.expire_call(call)

    def _find_missing_extension(self, call: OutgoingCall) -> PipeError | None:
        is_upload = call.stream is not None and call.stream.request_flags & FLAG_UPLOAD
        if is_upload and UPLOADS_EXTENSION in self._missing_extensions:
            return create_extension_error("uploads", UPLOADS_EXTENSION)
        if isinstance(call.type, str) and NAMES_EXTENSION in self._missing_extensions:
            return create_extension_error("named types", NAMES_EXTENSION)
        return None

    def _get_available_window(self) -> int:
        return self._window_size - len(self._in_flight)

    def _update_idle_timer(self) -> None:
        awaits_reply = len(self._in_flight) > len(self._cancelled)
        self.connection.keepalive.set_idle_timer_enabled(awaits_reply)

    def _reconnect_if_ids_exhausted(self) -> None:
        cancelled_count, total_count = len(self._cancelled), len(self._in_flight)
        if 2 * cancelled_count >= total_count and not self._capabilities.is_stateful:
            self.start_draining(
                f"{cancelled_count} cancelled requests hold at least half of the {total_count} "
                "slots in use"
            )

    # Reading.

    def receive_frames(self, frames: list[Frame]) -> None:
        if not self.has_received and self.has_queue:
            self.has_received = any(map(_is_response, frames))
        now = self._listener.refresh_time()
        # A single reply wakes one caller, whose next request has no others to wait for.
        self._immediate_flush_deadline = now + _STALE_SECONDS if len(frames) == 1 else -inf
        in_flight, restore_id = self._in_flight, self._wire.restore_id
        pop_call = in_flight.pop
        complete_call = self._listener.complete_call
        # Lazy, since each reply changes `in_flight` for the next.
        for frame in filter(self._is_match, frames) if self._wire.matches_request else frames:
            kind, wire_id, _, type, _, headers, body, _ = frame
            if kind != REPLY:
                self._handle_other_frame(frame)
                continue
            call = pop_call(wire_id, None)
            if call is None:
                self._count_unknown_reply(wire_id)
                continue
            self._free_bytes += call.size
            if call.prior_notification_count > self._confirmed_count:
                self._confirmed_count = call.prior_notification_count
            if call.result is not None:
                self._count_late_reply(wire_id)
                continue
            if restore_id is not None:
                body = restore_id(call.body, body)
            if call.stream is not None:
                self._stream_count -= 1
            if type is SAME_NAME:
                type = call.type
            complete_call(call, create_received_message(call.id, type, headers, body))
            if call.queue.failure_count:
                call.queue.record_success()
        if not self._capabilities.has_control_frames:
            self._update_idle_timer()
        if self.state is not _ACCEPTING:
            self.close_if_drained()
        elif self._queue.calls or self.priority_queue.calls:
            self.flush()

    def _is_match(self, frame: Frame) -> bool:
        """Return False for a reply that `matches_request` rejects, and count it."""
        kind, wire_id, _, type, _, headers, body, _ = frame
        wire, call = self._wire, self._in_flight.get(wire_id)
        if kind == NOTIFY or call is None or call.result is not None:
            return True
        assert wire.matches_request is not None
        if wire.restore_id is not None:
            body = wire.restore_id(call.body, body)
        request = create_received_message(call.id, call.type, dict(call.headers), call.body)
        try:
            if wire.matches_request(request, create_received_message(call.id, type, headers, body)):
                return True
        except Exception as error:
            if not self._capabilities.is_datagram:
                reason = f"{error.__class__.__name__}: {format_error(error)}"
                raise explain_error(
                    ProtocolError, "the layout's matches_request failed: ", reason
                ) from error
        self._counters.unknown_replies += 1
        return False

    def _handle_other_frame(self, frame: Frame) -> None:
        kind, wire_id, _, type, credit, headers, body, size = frame
        if kind == NOTIFY:
            push = create_received_message(wire_id, type, headers, body)
            if wire_id != self._wire.notify_id:
                push.id = id = PeerRequestId(wire_id)
                id.queue, id.owner = self.priority_queue, self._listener
            self._on_push(push, size)
        elif kind == GOAWAY:
            self._handle_goaway()
        elif kind == ITEM or (kind == ERROR and wire_id):
            call = self._in_flight.get(wire_id)
            if call is None:
                self._count_unknown_reply(wire_id)
                return
            self._confirmed_count = max(self._confirmed_count, call.prior_notification_count)
            if kind == ERROR:
                self._handle_error_frame(call, frame)
            elif call.stream is None:
                if self._capabilities.has_frame_kinds:
                    raise ProtocolError(f"the server sent an ITEM for plain request {wire_id}")
            elif call.result is None:
                if self._wire.restore_id is not None:
                    body = self._wire.restore_id(call.body, body)
                type = call.type if type is SAME_NAME else type
                call.stream.add_item(create_received_message(call.id, type, headers, body), size)
        elif self._capabilities.is_datagram:
            self._count_unknown_reply(wire_id)
        elif kind in (REQUEST, CANCEL) and self.peer_requests is not None:
            self.peer_requests.receive_frame(frame)
        elif kind == CREDIT and self.connection.peer_hello.extensions & CREDIT_EXTENSIONS:
            self._add_credit(wire_id, credit)
        elif kind != HEARTBEAT:
            raise create_unexpected_frame_error(frame)
        elif self._is_released is not None:
            self._handle_signal(type, wire_id)

    def _add_credit(self, wire_id: int, size: int) -> None:
        call = self._in_flight.get(wire_id)
        if not wire_id:
            self._notification_credit += size
        elif call is not None and call.stream is not None and call.stream.send_window is not None:
            call.stream.send_window.add_credit(size)

    def _handle_signal(self, signal: int, wire_id: int) -> None:
        if signal == Signal.PING:
            self.connection.send_control_frame(self._create_clock_frame(Signal.PONG))
        elif signal == Signal.RUNNING and wire_id in self._cancelled:
            self._cancelled[wire_id] = inf
        elif signal == Signal.RELEASE and self.state is not _ACCEPTING:
            self._is_released = True
        elif signal in (Signal.SERVING, Signal.NOT_SERVING):
            self.is_serving = signal == Signal.SERVING
            self._on_change()

    def _handle_error_frame(self, call: OutgoingCall, frame: Frame) -> None:
        _, wire_id, flags, _, code, *_ = frame
        error = convert_error_frame(frame, "server")  # First, since it may be invalid.
        del self._in_flight[wire_id]
        self._free_bytes += call.size
        if call.result is not None:
            self._count_late_reply(wire_id)
            return
        self._stream_count -= call.stream is not None
        if flags & FLAG_NOT_RUN:
            call.attempt_count -= 1
            can_resend = call.queue is not self.priority_queue and not (
                call.stream is not None and call.stream.has_started
            )
            if code == ErrorCode.SHUTTING_DOWN and can_resend:
                self._refused.append(call)
                self._handle_goaway()
                return
        queue = call.queue
        if not self._retrier.retry_call(call, error):
            self._listener.fail_call(call, error)
        if code in _FAULT_CODES:
            queue.record_failure(call)
        elif queue.failure_count:
            queue.record_success()

    def _count_late_reply(self, wire_id: int) -> None:
        self._cancelled.pop(wire_id, None)
        self._counters.late_replies += 1

    def _count_unknown_reply(self, wire_id: int) -> None:
        self._counters.unknown_replies += 1

    # Ending.

    def start_draining(self, reason: str) -> None:
        """Write no more calls, and retire once none in flight could be overtaken."""
        if self.state is _ACCEPTING:
            if self._is_released is not None:
                self.connection.send_control_frame(create_signal_frame(Signal.FENCE))
            self._stop_accepting(ConnectionLost(f"{self._queue.address}: {reason}"))
            self.close_if_drained()

    def reserve_buffer(self, size: int, retry: Callable[[], None]) -> bool:
        return True

    def is_memory_low(self) -> bool:
        return False

    def receive_eof(self) -> bool:
        return False

    def connection_lost(self, error: PipeError | None) -> None:
        address = self._queue.address
        if self.connection.is_close_confirmed:
            self._confirmed_count = self._notification_count
        if self.unconfirmed_count:
            text = "%d one-way messages to %s may have been lost: %s"
            log.warning(text, self.unconfirmed_count, address, error or "the client was closed")
        kind = ProtocolError if isinstance(error, ProtocolError) else ConnectionLost
        reason = explain_error(
            kind, f"{address}: ", error or PipeError("the connection was closed")
        )
        reason.__cause__ = error and error.__cause__
        calls = [call for call in self._in_flight.values() if call.result is None]
        self._in_flight.clear()
        self._cancelled.clear()
        self._stream_count, self._is_released = 0, None
        if self._item_queue is not None:
            self._item_queue.close()
            self._item_queue.discard_frames()
        if self.peer_requests is not None:
            self.peer_requests.close(error)
            self.peer_requests = None
        if self._lost_reply_timer is not None:
            self._lost_reply_timer.cancel()
        self._stop_accepting(reason)
        retried_calls = []
        for call in calls:
            # A peer that breaks the protocol would only do so again.
            if (
                call.is_repeatable
                and not (call.queue is self.priority_queue or kind is ProtocolError)
                and (self._capabilities.is_datagram or self._retrier.record_failed_attempt(call))
            ):
                retried_calls.append(call)
            else:
                self._listener.fail_call(call, copy_error(reason))
        if calls:
            self._queue.record_failure(calls[0])
        self._requeue_calls(retried_calls)

    def release_buffers(self) -> None:
        """`connection_lost` has released them."""

    def _handle_goaway(self) -> None:
        self.start_draining("the server is shutting down")

    def _stop_accepting(self, reason: PipeError) -> None:
        if self.state is _ACCEPTING:
            self.state = CallsState.DRAINING
        self.error = reason
        for queue in (self.priority_queue, self._queue):
            if queue.consumer is self:
                queue.consumer, queue.last_error = None, reason
        self.priority_queue.create_rejection_error = lambda: copy_error(reason, ConnectionLost)
        for call in self.priority_queue.get_queued_calls():
            self._listener.fail_call(call, copy_error(reason, ConnectionLost))
        self._on_change()

    def close_if_drained(self) -> None:
        live_count = len(self._in_flight) - len(self._cancelled)
        is_released = self._is_released
        if is_released is None:  # Without signals, any request may be an ordered one.
            is_released = live_count <= self._stream_count or self._capabilities.is_datagram
        if self.state is _ACCEPTING or not is_released:
            return
        self._requeue_calls([])
        if not (live_count or self.is_answering) and self.connection.state is State.OPEN:
            self.close(_DRAIN_TIMEOUT)

    def _requeue_calls(self, calls: list[OutgoingCall]) -> None:
        """Queue `calls`, and those that the peer refused, for the next connection."""
        calls = [call for call in (*self._refused, *calls) if call.result is None]
        self._refused.clear()
        self._queue.requeue_calls(calls)
        if calls or self.state is not CallsState.RETIRED:
            self.state = CallsState.RETIRED
            self._on_change()


def _is_response(frame: Frame) -> bool:
    return frame[0] in (REPLY, ITEM, NOTIFY) or (frame[0] == ERROR and frame[1] != 0)


def _ignore(_: object) -> None:
    pass
