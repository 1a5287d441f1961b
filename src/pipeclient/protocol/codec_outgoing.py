"""A client's calls on a connection whose format is a codec."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Final

from ..errors import ConnectionLost, PipeError, ProtocolError
from ..limits import Limits
from ..wire.codec_format import RAW, CodecFormat, create_raw_frame
from ..wire.frames import FLAG_NOT_RUN, NOTIFY, REQUEST, Frame, create_exception_frame
from .connection import Connection
from .interfaces import Scheduler
from .memory import MESSAGE_OVERHEAD
from .outgoing import OutgoingCalls, log
from .send_queue import OutgoingCall

_CANCELLED_MESSAGE: Final = "a blocking request was cancelled"


class CodecCalls(OutgoingCalls):
    """A `CodecListener`."""

    __slots__ = ("_closing_id", "_format", "_max_raw_size", "_raw_size")

    def __init__(
        self,
        connection: Connection,
        wire: CodecFormat,
        scheduler: Scheduler,
        address: str,
        limits: Limits,
        *args: Any,
    ) -> None:
        self._format = wire
        wire.start(limits, self)
        super().__init__(connection, wire, scheduler, address, limits, *args)
        wire.cancelled_ids = self._cancelled
        self._raw_size, self._max_raw_size = 0, limits.max_buffer
        self._closing_id = 0  # A cancelled request that only closing the connection can stop.

    def complete_handshake(self) -> None:
        self._format.codec.complete_handshake()

    def frames_to_send(self) -> Sequence[Frame]:
        self._raw_size = 0
        return super().frames_to_send()

    def cancel_call(self, call: OutgoingCall) -> None:
        if self._in_flight.get(call.wire_id) is not call:
            return
        self._mark_cancelled(call)
        try:
            data = self._format.cancel_request(call.wire_id)
        except Exception as error:
            log.exception("the codec's cancel_request failed")
            text = f"the codec's cancel_request failed with {type(error).__name__}"
            self.handle_codec_failure(ProtocolError(text))
        else:
            if data:
                self.connection.send_control_frame(create_raw_frame(data))
        self._update_idle_timer()
        self.schedule_flush()
        if self._closing_id:
            self.start_draining(_CANCELLED_MESSAGE)
        self.close_if_drained()

    def connection_lost(self, error: PipeError | None) -> None:
        for kind, wire_id, *_ in self._format.deferred_frames:
            if kind == REQUEST and (call := self._in_flight.get(wire_id)) is not None:
                call.attempt_count -= 1
                if call.queue is not self.priority_queue:
                    self._refused.append(self._in_flight.pop(wire_id))
        self._format.deferred_frames.clear()
        super().connection_lost(error)

    def release_buffers(self) -> None:
        self._format.stop()

    # For the format.

    def handle_encode_error(self, frame: Frame, error: PipeError) -> None:
        kind, wire_id, *_ = frame
        if kind == NOTIFY:
            self._listener.record_unsent_message(error)
        elif kind != REQUEST:
            log.error("an answer of on_request could not be encoded", exc_info=error.__cause__)
        elif (call := self._in_flight.get(wire_id)) is not None:
            self._handle_error_frame(call, create_exception_frame(wire_id, error, FLAG_NOT_RUN))
            self._update_idle_timer()
            self.close_if_drained()

    def handle_codec_failure(self, error: PipeError) -> None:
        self.connection.set_reading_paused(True)  # A reply could now reach the wrong caller.
        self._scheduler.call_soon(partial(self.connection.abort, error))

    def handle_cancellation(self, id: int, action: str) -> None:
        if action == "release_id":
            self._free_bytes += self._in_flight.pop(id).size
            del self._cancelled[id]
        elif action == "close_connection":
            self._closing_id = self._closing_id or id

    def handle_state_change(self, added_size: int) -> None:
        if not added_size:
            self._update_idle_timer()
            self.schedule_flush()

    def _pop_calls(self) -> Sequence[Frame]:
        wire = self._format
        if wire.is_blocked:
            return ()
        if wire.deferred_frames:
            frames, wire.deferred_frames = wire.deferred_frames, []
            return frames
        return super()._pop_calls()

    def _update_idle_timer(self) -> None:
        awaits_reply = len(self._in_flight) > len(self._cancelled) and not self._format.blocking_ids
        self.connection.keepalive.set_idle_timer_enabled(awaits_reply)

    def _handle_other_frame(self, frame: Frame) -> None:
        if frame[0] != RAW:
            super()._handle_other_frame(frame)
        elif self._raw_size > self._max_raw_size:
            raise ConnectionLost("the peer does not read: the codec's answers exceed max_buffer")
        else:
            self._raw_size += frame[7] + MESSAGE_OVERHEAD
            self.connection.send_control_frame(frame)

    def close_if_drained(self) -> None:
        if self._closing_id not in self._cancelled:
            super().close_if_drained()
            return
        for wire_id, call in self._in_flight.items():
            if wire_id == self._closing_id or wire_id in self._format.blocking_ids:
                break
            if call.result is None and call.stream is None:
                return  # An earlier request is about to be answered.
        self.connection.abort(ConnectionLost(_CANCELLED_MESSAGE))
