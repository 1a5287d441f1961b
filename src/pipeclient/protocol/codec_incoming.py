"""A server's calls on a connection whose format is a codec."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Final

from ..errors import ConnectionLost, PipeError, RequestCancelled
from ..limits import Limits
from ..wire.codec_format import RAW, CodecFormat
from ..wire.frames import ERROR, FLAG_NOT_RUN, ITEM, REPLY, REQUEST, Frame, create_exception_frame
from ..wire.ids import IdAllocator
from .connection import FrameWriter
from .incoming import CALL_OVERHEAD, MEMORY_MESSAGE, IncomingCalls
from .incoming_call import IncomingCall
from .interfaces import Scheduler
from .memory import SMALL_SIZE
from .peer_calls import PeerCalls

log = logging.getLogger("server_stub")

_ANSWER_KINDS: Final = frozenset((REPLY, ERROR, ITEM))


class CodecIncomingCalls[Call: IncomingCall](IncomingCalls[Call]):
    """A `CodecListener`. It maps the IDs of `peer_calls`, which never repeat, to wire IDs."""

    __slots__ = ("_call_ids", "_format", "_held_reply_size", "_ids", "_peer_calls", "_wire_ids")

    def __init__(
        self,
        writer: FrameWriter,
        wire: CodecFormat,
        scheduler: Scheduler,
        limits: Limits,
        *args: Any,
    ) -> None:
        self._format = wire
        wire.start(limits, self)
        super().__init__(writer, wire, scheduler, limits, *args)
        self._held_reply_size = 0  # The codec's, when it was last reported to the budget.
        self._ids = IdAllocator(1, wire.codec.max_id)
        self._call_ids: dict[int, int] = {}
        self._wire_ids: dict[int, int] = {}
        if self._ids.capacity < limits.max_in_flight:
            limits = replace(limits, max_in_flight=self._ids.capacity)
        self.peer_calls = self._peer_calls = PeerCalls(scheduler, self._send_call_frame, limits)

    def get_message_memory(self) -> int:
        return super().get_message_memory() + self._get_codec_memory()

    def shed_memory(self, size: int) -> None:
        if self._get_codec_memory() > max(SMALL_SIZE, super().get_message_memory()):
            self.replies.discard_frames()
            self.replies.writer.close_with_error(ConnectionLost(MEMORY_MESSAGE))
            self._format.stop()  # Now, or the budget would close other connections too.
        else:
            super().shed_memory(size)

    def receive_frames(self, frames: list[Frame]) -> None:
        # An answer must not queue behind the handler that awaits it.
        if answers := [frame for frame in frames if frame[0] in _ANSWER_KINDS]:
            frames = [frame for frame in frames if frame[0] not in _ANSWER_KINDS]
        super().receive_frames(frames)
        for frame in answers:
            self._receive_answer(frame)
        self._close_if_deadlocked()
        if self._format.codec.held_reply_size != self._held_reply_size:
            self._report_held_replies()

    def frames_to_send(self) -> Sequence[Frame]:
        # The transport pulls again after each batch, by when that has been encoded.
        if self._format.codec.held_reply_size != self._held_reply_size:
            self._report_held_replies()
        return self.replies.pop_frames()

    def receive_eof(self) -> bool:
        self._peer_calls.close()
        return bool(self._format.codec.allows_half_close) and super().receive_eof()

    def release_buffers(self) -> None:
        self._format.stop()
        super().release_buffers()

    # For the format.

    def handle_encode_error(self, frame: Frame, error: PipeError) -> None:
        if frame[0] == REQUEST:
            self._receive_answer(create_exception_frame(frame[1], error, FLAG_NOT_RUN))
        else:
            log.error("a reply or a push could not be encoded", exc_info=error.__cause__ or error)

    def handle_codec_failure(self, error: PipeError) -> None:
        log.error("the codec failed", exc_info=error.__cause__)
        self.replies.discard_frames()
        self._close_soon(error)

    def handle_cancellation(self, id: int, action: str) -> None:
        if action == "release_id":
            self._receive_answer(create_exception_frame(id, RequestCancelled()))
        elif action == "close_connection":
            self._close_soon(ConnectionLost("a call to the client was cancelled"))

    def handle_state_change(self, added_size: int) -> None:
        if added_size:
            self._add_usage(added_size)
        elif self._unread_frames is not None:
            self._scheduler.call_soon(self._resume_reading)

    def _get_codec_memory(self) -> int:
        wire = self._format
        size: int = wire.partial_size + wire.held_size + wire.codec.held_reply_size
        return size + CALL_OVERHEAD * len(wire.held_replies)

    def _report_held_replies(self) -> None:
        previous_size = self._held_reply_size
        self._held_reply_size = self._format.codec.held_reply_size
        if self._held_reply_size > previous_size:
            self._add_usage(self._held_reply_size - previous_size)

    def _get_available_window(self) -> int:
        wire = self._format
        if wire.held_size > self._max_buffer:
            return 0
        return super()._get_available_window() - len(wire.held_replies)

    def _resume_reading(self) -> None:
        if self._unread_frames is not None:
            self._process_buffered_frames()

    def _set_write_paused(self, is_paused: bool) -> None:
        super()._set_write_paused(is_paused)
        self._close_if_deadlocked()

    def _handle_control_frame(self, frame: Frame) -> None:
        if frame[0] == RAW:
            self.replies.enqueue_frame(frame)
        else:
            super()._handle_control_frame(frame)

    def _send_call_frame(self, frame: Frame) -> None:
        kind, call_id, *_ = frame
        if kind == REQUEST:
            wire_id = self._wire_ids[call_id] = self._ids.allocate_id(self._call_ids)
            self._call_ids[wire_id] = call_id
        self.replies.enqueue_frame((kind, self._wire_ids[call_id], *frame[2:]))
        self._close_if_deadlocked()

    def _receive_answer(self, frame: Frame) -> None:
        if frame[0] != ITEM and (call_id := self._call_ids.pop(frame[1], 0)):
            del self._wire_ids[call_id]
            self._peer_calls.receive_frame((frame[0], call_id, *frame[2:]))

    def _close_if_deadlocked(self) -> None:
        """No frame limits what the client sends, so the answer may be behind unread requests."""
        is_full = self._unread_frames is not None and not self.replies.is_write_paused
        if is_full and self._peer_calls.calls:
            text = "the client's messages fill the queue while a call to it awaits its answer"
            self._close_soon(ConnectionLost(text))

    def _close_soon(self, error: PipeError) -> None:
        self._scheduler.call_soon(partial(self.replies.writer.close_with_error, error))
