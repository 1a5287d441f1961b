"""The calls that one end has received on a connection, each from its arrival to its final frame."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Final

from ..compilation import ExactInt
from ..errors import (
    ConnectionLost,
    ErrorCode,
    MessageTooLarge,
    PipeError,
    ProtocolError,
    RemoteError,
)
from ..limits import Limits
from ..message import UNSET_TYPE, Message
from ..observer import status_of
from ..wire.frames import (
    CALLS_EXTENSION,
    CANCEL,
    CREDIT,
    END,
    ERROR,
    FLAG_NAME,
    FLAG_NOT_RUN,
    GOAWAY,
    HEARTBEAT,
    ITEM,
    NOTIFY,
    REPLY,
    REQUEST,
    SAME_NAME,
    SIGNALS_EXTENSION,
    UPLOADS_EXTENSION,
    Frame,
    FrameTemplate,
    WireFormat,
    create_exception_frame,
    create_size_error,
)
from ..wire.hello import Hello
from ..wire.native import create_control_frame, create_error_frame
from ..wire.prefix import SAME_NAME_PREFIX
from .connection import LINGER_TIMEOUT, FrameWriter, create_unexpected_frame_error
from .deadlines import DeadlineQueue
from .incoming_call import CallHandler, HandlerResult, IncomingCall, ReplyMode
from .interfaces import Scheduler, Timer
from .memory import SMALL_SIZE, TASK_OVERHEAD, MemoryBudget, Pressure
from .peer_calls import PeerCalls
from .replies import ReplyQueue
from .signals import CalleeSignals, Signal, create_signal_frame
from .uploads import Uploads
from .windows import CREDIT_EXTENSIONS, ReceiveWindow, SendWindow, get_notification_window

# What Python spends on a request besides its frame.
CALL_OVERHEAD: Final = 512
_INF: Final = math.inf  # Compiled code looks an imported name up each time.
_MAX_BLOCKED_SECONDS: Final = 1.0
MEMORY_MESSAGE: Final = "the server is at its max_memory"
_CANCELLATION_MESSAGES: Final[dict[int, str]] = {
    ErrorCode.CANCELLED: "the request was cancelled",
    ErrorCode.DEADLINE: "its deadline passed",
    ErrorCode.OVERLOADED: MEMORY_MESSAGE,
}


class IncomingCalls[Call: IncomingCall]:
    """A `FrameListener` and a `MemoryHolder`. `calls` holds the unfinished ones, by `key`."""

    # Slots keep an idle connection small.
    __slots__ = (
        "_blocked_timer",
        "_budget",
        "_buffer_size",
        "_call_class",
        "_capabilities",
        "_deadlines",
        "_flushes_next_reply",
        "_handler",
        "_has_signals",
        "_has_uploads",
        "_is_closing",
        "_is_overloaded",
        "_is_peer_done",
        "_is_refusing",
        "_last_key",
        "_max_buffer",
        "_max_frame",
        "_max_plain_body",
        "_min_notification_cost",
        "_notification_count",
        "_notification_size",
        "_notification_window",
        "_now",
        "_plain_headers",
        "_plain_overhead",
        "_read_limit",
        "_request_count",
        "_request_size",
        "_scheduler",
        "_shutdown_timeout",
        "_signals",
        "_stopped_count",
        "_unread_frames",
        "_unread_size",
        "_window_size",
        "_wire",
        "calls",
        "on_draining",
        "peer_calls",
        "replies",
        "task_count",
        "uploads",
    )

    def __init__(
        self,
        writer: FrameWriter,
        wire: WireFormat,
        scheduler: Scheduler,
        limits: Limits,
        peer_hello: Hello,
        budget: MemoryBudget,
        shutdown_timeout: float,
        call_class: type[Call],
        handler: CallHandler[Call],
    ) -> None:
        self._wire = wire
        self._capabilities = capabilities = wire.capabilities
        self._scheduler, self._now = scheduler, scheduler.now
        self._blocked_timer: Timer | None = None
        self._budget = budget
        self._buffer_size = 0  # Reserved for a partial frame.
        self._is_overloaded = False
        self._has_signals = SIGNALS_EXTENSION in peer_hello.extensions
        self._call_class = call_class
        self._handler = handler
        self._shutdown_timeout = max(shutdown_timeout, LINGER_TIMEOUT)
        self._max_buffer = self._read_limit = limits.max_buffer
        self._max_frame = min(peer_hello.limits.max_frame, wire.max_frame)
        self._window_size = limits.get_window_size(capabilities.is_datagram)
        template = wire.frame_template or FrameTemplate(None, 0, -1)
        self._plain_headers, self._plain_overhead = template.packed_headers, template.overhead
        max_plain_frame = min(template.max_frame, self._max_frame, SMALL_SIZE)
        self._max_plain_body = max_plain_frame - template.overhead
        self.replies = ReplyQueue(
            writer, limits.max_buffer, self._set_write_paused, self._add_usage, budget.push_bodies
        )
        self.calls: dict[int, Call] = {}
        self.task_count = 0  # The handler counts the calls that hold a task.
        send_frame = self.replies.enqueue_frame
        self.uploads = Uploads(send_frame, limits.max_buffer)
        self.on_draining: Callable[[], None] | None = None
        self._has_uploads = UPLOADS_EXTENSION in peer_hello.extensions
        self.peer_calls: PeerCalls | None = None  # Set if the peer accepts calls.
        self._notification_window: ReceiveWindow | None = None
        if CALLS_EXTENSION in peer_hello.extensions:
            self.peer_calls = PeerCalls(scheduler, self._send_peer_frame, peer_hello.limits)
        if peer_hello.extensions & CREDIT_EXTENSIONS:
            size, self._min_notification_cost = get_notification_window(limits)
            self._notification_window = ReceiveWindow(size, size)
        self._signals = CalleeSignals(scheduler, self.calls, send_frame, self._resolve_late_calls)
        self._deadlines = DeadlineQueue(scheduler, self.calls, self._expire_call)
        self._last_key = -(2**63) if capabilities.is_datagram else 0  # Below any signed ID.
        self._request_count = self._request_size = self._stopped_count = 0
        self._notification_count = self._notification_size = 0
        self._unread_frames: deque[Frame] | None = None  # Not None while reading is paused.
        self._unread_size = 0  # Cached, so that a recount need not scan them; 0 if unknown.
        self._flushes_next_reply = False  # The last read held one frame, so no others will join it.
        self._is_refusing = False  # We have begun to shut down.
        self._is_peer_done = False  # It has sent GOAWAY or EOF.
        self._is_closing = False  # The connection closes once no reply is awaited.

    @property
    def max_body_size(self) -> int:
        return max(self._max_frame - self._wire.header_size, 1)

    @property
    def is_draining(self) -> bool:
        """Whether either end has begun to close the connection, or it is lost."""
        return self._is_refusing or self._signals.fenced_keys is not None

    # Memory.

    def get_memory_usage(self) -> int:
        return self.get_message_memory() + TASK_OVERHEAD * self.task_count

    def get_message_memory(self) -> int:
        size = self._request_size + self._notification_size + CALL_OVERHEAD * len(self.calls)
        size += self.uploads.memory_usage
        if self._unread_frames:
            if not self._unread_size:
                self._unread_size = sum(
                    each[7] + CALL_OVERHEAD // 2 for each in self._unread_frames
                )
            size += self._unread_size
        return size + self._buffer_size + self.replies.get_memory_usage()

    def reserve_buffer(self, size: int, retry: Callable[[], None]) -> bool:
        is_reserved = self._budget.reserve_buffer(self, size - self._buffer_size, retry)
        if is_reserved:
            self._buffer_size = size
        else:
            self._watch_blocked_input()
        return is_reserved

    def is_memory_low(self) -> bool:
        return self._budget.exceeds_soft_limit()

    def set_pressure(self, pressure: Pressure) -> None:
        self._is_overloaded = pressure is Pressure.OVERLOADED
        self._read_limit = self._max_buffer if pressure is Pressure.NONE else 0
        self.replies.set_throttled(pressure is not Pressure.NONE)
        if self._unread_frames is not None:
            self._process_buffered_frames()
        elif self._get_available_window() <= 0 and not self.replies.is_closed:
            self._pause_reading()  # One more read of tiny frames would take megabytes.

    def shed_memory(self, size: int) -> None:
        if self._capabilities.has_error_frames:
            size -= self.replies.replace_replies(size, self._create_overload_frame)
        elif self.replies.unsent_size > SMALL_SIZE:  # No frame could say that a reply is missing.
            self.replies.discard_frames()
            self.replies.writer.close_with_error(ConnectionLost(MEMORY_MESSAGE))
            return
        # A scan at each recount would be costly where every call is one-way or running.
        may_be_queued = self._request_count > (0 if self._notification_count else self.task_count)
        can_shed_calls = may_be_queued and self._has_announced_limits()
        for call in list(reversed(self.calls.values())) if can_shed_calls else ():
            if size <= 0:
                break
            if not call.is_one_way and self._handler.remove_call(call):
                size -= call.frame[7] + CALL_OVERHEAD
                error = RemoteError(ErrorCode.OVERLOADED, MEMORY_MESSAGE)
                self.complete_call(call, error, has_run=False)
        uploads = self.uploads.open_uploads.values()
        for upload in sorted(uploads, key=lambda each: each.memory_usage, reverse=True):
            if size > 0 and upload.memory_usage and upload.id in self.calls:
                size -= upload.memory_usage
                self.stop_call(self.calls[upload.id], ErrorCode.OVERLOADED)
        if size > 0 and self.replies.push_backlog_size > SMALL_SIZE:
            self.replies.close_for_pushes("the server's max_memory")

    def _create_overload_frame(self, reply: Frame) -> Frame:
        text = f"{MEMORY_MESSAGE}, and has discarded the reply"
        return create_error_frame(
            ErrorCode.OVERLOADED, text, self._max_frame, id=reply[1], type=reply[3]
        )

    def _add_usage(self, size: int) -> None:
        self._budget.add_usage(self, size)

    def _release_buffer(self) -> None:
        self._buffer_size = 0
        self._budget.release_buffer(self)

    # Arriving.

    def start_clock(self) -> None:
        """The handshake is complete, and the peer's CLOCK counts from now."""
        self._signals.receive_clock(0, is_pong=True)

    def receive_frames(self, frames: list[Frame]) -> None:
        if self._buffer_size:
            self._release_buffer()
        self._flushes_next_reply = len(frames) == 1
        size = self._request_size + self._notification_size + self.uploads.memory_usage
        if self._unread_frames is not None:
            self._unread_frames.extend(frames)
            self._unread_size = 0
        elif self._capabilities.is_datagram or len(frames) < self._get_available_window():
            self._handle_frames(frames)
        else:
            self._unread_frames, self._unread_size = deque(frames), 0
            self._process_buffered_frames()
        size = self._request_size + self._notification_size + self.uploads.memory_usage - size
        self._budget.add_usage(self, (size if size > 0 else 0) + CALL_OVERHEAD * len(frames))

    def open_stream(self, call: Call) -> None:
        call.reply_mode = ReplyMode.STREAM
        call.window = SendWindow(is_limited=self._capabilities.has_control_frames)

    def _get_available_window(self) -> int:
        """Return how many more frames may be handled. Requests within HELLO's limits always may."""
        count, size = self._notification_count, self._notification_size
        if not self._capabilities.has_control_frames:
            count, size = count + self._request_count, size + self._request_size
        elif self._notification_window is not None and (
            self._read_limit or (self._awaits_input() and not self._is_overloaded)
        ):
            count = size = 0
        is_full = self.replies.is_write_paused or size > self._read_limit
        return 0 if is_full else self._window_size - count

    def _awaits_input(self) -> bool:
        """Whether a handler waits for the peer, perhaps with one-way messages queued behind it."""
        has_peer_calls = self.peer_calls is not None and bool(self.peer_calls.calls)
        return has_peer_calls or bool(self.uploads.open_uploads)

    def _watch_blocked_input(self) -> None:
        if self._blocked_timer is None and self._notification_window is not None:
            deadline = self._now() + _MAX_BLOCKED_SECONDS
            self._blocked_timer = self._scheduler.call_at(deadline, self._fail_blocked_handlers)

    def _fail_blocked_handlers(self) -> None:
        """Input waits for the memory of messages that may be queued behind these handlers."""
        self._blocked_timer = None
        needs_buffer = self._budget.is_waiting(self)
        if self._unread_frames is None and not needs_buffer:
            return
        self._watch_blocked_input()
        if (needs_buffer and len(self.calls) > 1) or (
            self._is_overloaded and self._notification_size
        ):
            if self.peer_calls is not None:
                self.peer_calls.fail_calls(
                    lambda: RemoteError(ErrorCode.OVERLOADED, MEMORY_MESSAGE)
                )
            self._stop_incomplete_uploads(ErrorCode.OVERLOADED)

    def _send_peer_frame(self, frame: Frame) -> None:
        """Even short of memory, read the answer: the handler that would free some awaits it."""
        self.replies.enqueue_frame(frame)
        if self._unread_frames is not None and frame[0] == REQUEST:
            self._process_buffered_frames()

    def _process_buffered_frames(self) -> None:
        # Set to None, so that a call which ends inside `_handle_frames` does not recurse.
        frames, self._unread_frames, writer = self._unread_frames, None, self.replies.writer
        assert frames is not None
        try:
            while (available := self._get_available_window()) > 0 and frames:
                self._unread_size = 0
                self._handle_frames([frames.popleft() for _ in range(min(available, len(frames)))])
        except PipeError as error:
            code = ErrorCode.PROTOCOL if type(error) is ProtocolError else None
            writer.close_with_error(error, code)
            return
        if available <= 0:
            self._unread_frames = frames
            self._watch_blocked_input()
        writer.set_reading_paused(available <= 0)

    def _handle_frames(self, frames: list[Frame]) -> None:
        now, calls, capabilities, handler = (
            self._now(),
            self.calls,
            self._capabilities,
            self._handler,
        )
        has_frame_kinds, has_unique_ids = capabilities.has_frame_kinds, capabilities.has_unique_ids
        call_class, allocate = self._call_class, self._call_class.__new__
        last_timeout_ms, deadline, is_late, batch = 0, _INF, False, list[Call]()
        is_refusing = self._is_refusing or self._is_overloaded
        key: ExactInt
        for frame in frames:
            kind, id, _, type, timeout_ms, headers, body, size = frame
            if kind == REQUEST and (has_frame_kinds or not handler.is_one_way_type(type)):
                is_one_way, key = False, id
                if not has_unique_ids:
                    key = self._last_key = self._last_key - 1
                elif id in calls or (not id and has_frame_kinds):
                    if capabilities.is_datagram:
                        continue
                    handler.start_calls(batch)  # That may refuse the first request with this ID.
                    batch = []
                    if id in calls or not id:
                        raise ProtocolError(f"request ID {id} is zero, or already in flight")
                if timeout_ms != last_timeout_ms:
                    last_timeout_ms = timeout_ms
                    deadline = now + timeout_ms / 1000.0 if timeout_ms else _INF
                    if deadline < self._deadlines.earliest:
                        self._deadlines.schedule_timer(deadline)
                    is_late = 0 < timeout_ms <= self._signals.delay_ms
                if is_late and self._signals.hold_late_call(key):
                    handler.start_calls(batch)
                    batch = []
                    handler.set_calls_paused(True)
                self._request_count = count = self._request_count + 1
                self._request_size = total_size = self._request_size + size
                may_reject = (
                    count > self._window_size or total_size > self._max_buffer or is_refusing
                )
            elif kind in (REQUEST, NOTIFY):
                if self._notification_window is not None and not self._charge_notification(size):
                    handler.start_calls(batch)
                    raise ProtocolError("the client sent a one-way message without credit")
                is_one_way, may_reject = True, capabilities.is_datagram
                key = self._last_key = self._last_key - 1
                self._notification_count += 1
                self._notification_size += size
            elif not batch and kind == ITEM and (upload := self.uploads.open_uploads.get(id)):
                self.uploads.receive_frame(upload, frame)
                continue
            else:
                handler.start_calls(batch)
                last_timeout_ms, deadline, is_late, batch = 0, _INF, False, []
                self._handle_control_frame(frame)
                continue
            call = calls[key] = allocate(call_class)  # `__init__` would validate and copy again.
            call.id = id
            call.type = type
            call.raw_headers = headers
            call.body = body
            call.frame = frame
            call.key = key
            call.is_one_way = is_one_way
            call.deadline = _INF if is_one_way else deadline
            call.stop_code = 0
            call.in_deadline_heap = False
            call.reply_mode = call.observed = None
            if may_reject and (rejection := self._find_rejection(is_one_way)) is not None:
                del calls[key]  # The handler must not see it in the table before it has started.
                handler.start_calls(batch)
                batch, calls[key] = [], call
                handler.start_calls([call], rejection)
            else:
                batch.append(call)
        handler.start_calls(batch)

    def _charge_notification(self, size: int) -> bool:
        assert self._notification_window is not None
        return self._notification_window.add_item(max(size, self._min_notification_cost))

    def _refund_notification(self, size: int) -> None:
        assert self._notification_window is not None
        if credit := self._notification_window.consume_item(max(size, self._min_notification_cost)):
            self.replies.enqueue_frame(create_control_frame(CREDIT, 0, credit))

    def discard_notification(self, frame: Frame) -> None:
        """Return the credit of a one-way message that is kept from `receive_frames`."""
        if self._notification_window is not None and self._charge_notification(frame[7]):
            self._refund_notification(frame[7])

    def _find_rejection(self, is_one_way: bool) -> RemoteError | None:
        count, size = self._request_count, self._request_size
        if is_one_way:
            count, size = self._notification_count, self._notification_size
        # A refused request could be overtaken by a later one-way message, so a peer that has
        # signals may go on until its FENCE.
        elif self._is_refusing and (self.replies.is_closed or not self._has_signals):
            return RemoteError(ErrorCode.SHUTTING_DOWN, "the server is shutting down")
        if not self._has_announced_limits():
            return None
        if self._is_overloaded:
            return RemoteError(ErrorCode.OVERLOADED, MEMORY_MESSAGE)
        if count > self._window_size or (size > self._max_buffer and count > 1):
            text = "past the server's max_in_flight or max_buffer"
            return RemoteError(ErrorCode.OVERLOADED, text)
        return None

    def _has_announced_limits(self) -> bool:
        """Whether excess requests are refused. Otherwise the limits are kept by not reading."""
        return self._capabilities.is_datagram or self._capabilities.has_control_frames

    def _handle_control_frame(self, frame: Frame) -> None:
        kind, id, _, type, credit, *_ = frame
        call = self.calls.get(id)
        if self._capabilities.is_datagram:
            return
        if kind == HEARTBEAT:
            if type and self._has_signals:
                self._handle_signal(type, id)
        elif kind == CANCEL:
            if call is not None:
                self.stop_call(call, ErrorCode.CANCELLED)
                if self._has_signals:
                    self._signals.report_if_running(id)
        elif kind == CREDIT:
            if call is not None and call.reply_mode is ReplyMode.STREAM:
                call.window.add_credit(credit)
        elif kind == GOAWAY:
            self._is_peer_done = self._is_closing = True
            self._signals.end_hold()
            self._end_input()
            self._close_if_drained()
        elif kind in (ITEM, END) and self._has_uploads:
            if (upload := self.uploads.open_uploads.get(id)) is not None:
                self.uploads.receive_frame(upload, frame)
            elif call is not None and not call.stop_code:
                raise ProtocolError(f"request {id} is not an upload")
        elif kind in (REPLY, ERROR) and id and self.peer_calls is not None:
            self.peer_calls.receive_frame(frame)
        else:
            raise create_unexpected_frame_error(frame)

    def _end_input(self) -> None:
        """The peer sends nothing more, so fail what waits for it."""
        if self.peer_calls is not None:
            self.peer_calls.close()
        self._stop_incomplete_uploads(ErrorCode.CANCELLED)

    def _stop_incomplete_uploads(self, code: int) -> None:
        for upload in list(self.uploads.open_uploads.values()):
            if not upload.is_complete and upload.id in self.calls:
                self.stop_call(self.calls[upload.id], code)

    def _handle_signal(self, signal: int, id: int) -> None:
        if signal == Signal.CLOCK or signal == Signal.PONG:
            self._signals.receive_clock(id, is_pong=signal == Signal.PONG)
        elif signal == Signal.FENCE and self._signals.fenced_keys is None:
            calls = [call for call in self.calls.values() if not call.stop_code]
            self._signals.set_fence(
                {call.key for call in filter(self._handler.is_ordered_call, calls)}
            )
            self._report_draining()

    def _resolve_late_calls(self, expired_keys: list[int]) -> None:
        for call in filter(None, map(self.calls.get, expired_keys)):
            self._expire_call(call)
        self._handler.set_calls_paused(self.replies.is_write_paused)

    # Ending a call.

    def complete_call(self, call: Call, result: HandlerResult, has_run: bool = True) -> None:
        """Its handler has ended, or will never start."""
        del self.calls[call.key]
        _, id, flags, message_type, _, _, _, size = call.frame
        if call.is_one_way:
            self._notification_count -= 1
            self._notification_size -= size
            if self._notification_window is not None:
                self._refund_notification(size)
            if call.observed is None and isinstance(result, RemoteError):
                self._handler.report_call_end(call, result)
        else:
            self._request_count -= 1
            self._request_size -= size
            flush = self._flushes_next_reply or not self._request_count
            self._flushes_next_reply = False
            if call.stop_code:
                self._stopped_count -= 1
                result = RemoteError(
                    ErrorCode(call.stop_code), _CANCELLATION_MESSAGES[call.stop_code]
                )
            if (
                type(result) is bytes
                and len(result) <= self._max_plain_body
                and call.reply_mode is None
            ):
                # The most common reply needs none of the validation in `send_reply`.
                size, packed = self._plain_overhead + len(result), self._plain_headers
                if flags and flags & FLAG_NAME:
                    packed = SAME_NAME_PREFIX
                frame = REPLY, id, 0, message_type, 0, packed, result, size
                self.replies.enqueue_frame(frame, flush)
            else:
                self.uploads.close_upload(call.key)
                result = self.send_reply(call, result, has_run, flush)
        if call.observed is not None:
            self._handler.report_call_end(call, result)
        if (
            self._unread_frames is not None
            and 2 * self._get_available_window() >= self._window_size
        ):
            self._process_buffered_frames()
        if self._signals.fenced_keys is not None:
            self._signals.pass_fence(call.key)
        if self._is_closing:
            self._close_if_drained()

    def skip_call(self, call: Call) -> None:
        """End a call that was cancelled, or had expired, when its turn came."""
        self._mark_stopped(call, ErrorCode.DEADLINE)
        self.complete_call(call, b"", has_run=False)

    def stop_call(self, call: Call, code: int) -> None:
        if not call.stop_code and call.key in self.calls:
            self._mark_stopped(call, code)
            self.uploads.close_upload(call.key)
            self._handler.cancel_call(call)
            self._signals.pass_fence(call.key)

    def _expire_call(self, call: Call) -> None:
        self.stop_call(call, ErrorCode.DEADLINE)

    def _mark_stopped(self, call: Call, code: int) -> None:
        if not call.stop_code:
            call.stop_code = code
            self._stopped_count += not call.is_one_way

    # Writing.

    def frames_to_send(self) -> Sequence[Frame]:
        return self.replies.pop_frames()

    def send_reply(
        self, call: Call, result: HandlerResult, has_run: bool, flush: bool = True
    ) -> HandlerResult:
        """Queue a call's final frame. Return `result`, or the error that was sent in its place."""
        frame: Frame | None
        if not isinstance(result, RemoteError):
            if call.reply_mode is ReplyMode.STREAM and not self._capabilities.has_frame_kinds:
                return result  # There, the last item is what ends a stream.
            try:
                is_empty = call.reply_mode is ReplyMode.EMPTY
                frame = self.create_reply_frame(call, b"" if is_empty else result)
            except Exception as error:
                result = self._handler.convert_exception(call, error)
            else:
                self.replies.enqueue_frame(frame, flush)
                return result
        if self._capabilities.has_error_frames:
            try:
                frame = self._create_error_frame(call, result, has_run)
            except MessageTooLarge as error:
                return self.send_reply(call, RemoteError(ErrorCode.TOO_LARGE, str(error)), has_run)
            except Exception as error:  # Its details are not JSON.
                return self.send_reply(call, self._handler.convert_exception(call, error), has_run)
        elif self.replies.is_closed or (
            result.code == ErrorCode.SHUTTING_DOWN and self._is_refusing
        ):
            return result
        else:
            frame = self._handler.create_error_reply(call, result)
        if frame is not None:
            self.replies.enqueue_frame(frame, flush)
        elif not self._capabilities.is_datagram:
            text = f"a request failed, with no error_reply: {status_of(result)}"
            self.replies.writer.close_with_error(ConnectionLost(text))
        return result

    def _create_error_frame(self, call: Call, error: RemoteError, has_run: bool) -> Frame:
        if self._capabilities.has_codec:
            return create_exception_frame(call.frame[1], error)
        _, id, _, type, *_ = call.frame
        flags = 0 if has_run else FLAG_NOT_RUN
        return create_error_frame(
            error.code,
            error.message,
            self._max_frame,
            id=id,
            type=type,
            flags=flags,
            details=error.details,
        )

    def create_reply_frame(
        self, call: Call, reply: bytes | Message, is_item: bool = False
    ) -> Frame:
        """Raise `RemoteError` if it is too large, and as `prepare_frame` does if it is invalid."""
        type, headers = UNSET_TYPE if self._capabilities.has_type_in_body else call.type, None
        if isinstance(reply, Message):
            type = type if reply.type is UNSET_TYPE else reply.type
            headers, reply = reply.raw_headers, reply.body
        is_same_name = call.frame[2] & FLAG_NAME and type == call.frame[3]
        try:
            wire_type = SAME_NAME if is_same_name else type
            packed, size = self._wire.prepare_frame(wire_type, headers, reply, call.raw_headers)
            if size > self._max_frame:
                raise create_size_error("reply", size, self._max_frame)
        except MessageTooLarge as error:
            raise RemoteError(ErrorCode.TOO_LARGE, str(error)) from None
        except ProtocolError as error:  # The peer lacks an extension.
            raise RemoteError(ErrorCode.PROTOCOL, str(error)) from None
        if size > SMALL_SIZE and not self._budget.has_capacity(size):
            raise RemoteError(
                ErrorCode.OVERLOADED, f"{MEMORY_MESSAGE}, and has discarded the reply"
            )
        return ITEM if is_item else REPLY, call.frame[1], 0, type, 0, packed, reply, size

    def create_push_frame(self, body: bytes, type: Any, headers: Any, id: Any) -> Frame:
        id = self._wire.resolve_notification_id(id)
        packed, size = self.prepare_frame("push", type, headers, body)
        return NOTIFY, id, 0, type, 0, packed, body, size

    def prepare_frame(
        self, subject: str, type: Any, headers: Any, body: bytes
    ) -> tuple[object, int]:
        packed, size = self._wire.prepare_frame(type, headers, body)
        if size > self._max_frame:
            raise create_size_error(subject, size, self._max_frame)
        return packed, size

    def _set_write_paused(self, is_paused: bool) -> None:
        self._handler.set_calls_paused(is_paused or self._signals.is_holding)
        if not is_paused and self._unread_frames is not None:
            self._process_buffered_frames()
        elif is_paused:
            self._pause_reading()

    def _pause_reading(self) -> None:
        if self._unread_frames is None and not self._capabilities.is_datagram:
            self._unread_frames = deque()
            self.replies.writer.set_reading_paused(True)
            self._watch_blocked_input()

    # Ending the connection.

    def report_serving(self, is_serving: bool) -> None:
        if self._has_signals:
            signal = Signal.SERVING if is_serving else Signal.NOT_SERVING
            self.replies.enqueue_frame(create_signal_frame(signal))

    def start_shutdown(self) -> None:
        """Finish the calls that have been accepted, and refuse later requests."""
        if self._is_refusing:
            return
        self._is_refusing = True
        self._report_draining()
        if self._capabilities.has_control_frames:
            self.replies.enqueue_frame(create_control_frame(GOAWAY))
        else:
            self._is_closing = True
            self._close_if_drained()

    def receive_eof(self) -> bool:
        if self._is_peer_done or not self._capabilities.has_control_frames:
            self._is_peer_done = self._is_closing = True
            for call in self.calls.values():
                if call.reply_mode is ReplyMode.STREAM:
                    call.window.add_credit(_INF)  # No more credit can come.
            self._close_if_drained()
        return self._is_peer_done

    def connection_lost(self, error: PipeError | None) -> None:
        self._is_refusing = self._is_closing = True
        self._report_draining()
        self.replies.close()
        self._deadlines.stop()
        if self._blocked_timer is not None:
            self._blocked_timer.cancel()
        self._handler.connection_lost(error)
        if self.peer_calls is not None:
            self.peer_calls.close()
        self._notification_window = None
        frames, self._unread_frames = self._unread_frames, None
        for call in list(reversed(self.calls.values())):
            if not call.is_one_way:
                self.stop_call(call, ErrorCode.CANCELLED)
        self._signals.end_hold()
        self._handler.set_calls_paused(False)
        if frames:  # One-way messages that have arrived are still handled.
            has_kinds = self._capabilities.has_frame_kinds
            self._handle_frames([frame for frame in frames if frame[0] == NOTIFY or not has_kinds])
        self.replies.writer.set_reading_paused(False)
        self._close_if_drained()

    def release_buffers(self) -> None:
        self.replies.close()
        self.replies.discard_frames()
        self._release_buffer()
        self._budget.remove_if_empty(self)

    def cancel_all_calls(self) -> int:
        """Cancel the one-way messages too, and return how many of those were unfinished."""
        frames, self._unread_frames = self._unread_frames or (), None
        count = self._notification_count + sum(frame[0] == NOTIFY for frame in frames)
        for call in list(reversed(self.calls.values())):
            self.stop_call(call, ErrorCode.CANCELLED)
        return count

    def _report_draining(self) -> None:
        if self.on_draining is not None:
            self.on_draining()

    def _close_if_drained(self) -> None:
        if self.replies.is_closed:
            if not self.calls:
                self._budget.remove_if_empty(self)
            self._handler.calls_changed()
        elif self._request_count == self._stopped_count:
            writer = self.replies.writer
            writer.start_shutdown(self._shutdown_timeout, wait_for_peer=not self._is_peer_done)
