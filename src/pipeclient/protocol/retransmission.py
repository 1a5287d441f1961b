"""Outgoing calls over datagrams, where any frame may be lost or duplicated."""

import errno
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any, Final

from ..errors import ConnectionLost, ErrorCode, MessageTooLarge, PipeError
from ..wire.frames import FLAG_NOT_RUN, REQUEST, Frame
from .deadlines import DeadlineQueue
from .outgoing import CallsState, OutgoingCalls, log
from .send_queue import OutgoingCall

_INITIAL_RETRANSMIT_DELAY: Final = 0.2
# A timer this late shows that the loop was stalled, so the reply may be waiting unread.
_STALL_SECONDS: Final = 0.01
# Only a new socket frees quarantined IDs, so this bounds their memory.
_MAX_QUARANTINED_IDS: Final = 32_768
# A stateful client ends with its socket, so it keeps that for much longer.
_MAX_QUARANTINED_IDS_STATEFUL: Final = 2**20


@dataclass(slots=True)
class _Retransmission:
    call: OutgoingCall
    frame: Frame
    delay: float
    deadline: float
    is_postponed: bool
    in_deadline_heap: bool = False


class DatagramCalls(OutgoingCalls):
    """An ID that was cancelled or sent twice may be answered at any time, so it is quarantined:
    it leaves the window, but is not used again on this socket.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        assert self._ids is not None
        self._allocator = self._ids
        self._retransmissions: dict[int, _Retransmission] = {}
        self._deadlines = DeadlineQueue(self._scheduler, self._retransmissions, self._retransmit)
        self._due_frames: list[Frame] = []
        self._last_batch: Sequence[Frame] = ()

    def frames_to_send(self) -> Sequence[Frame]:
        if self._allocator.quarantined_ids and self._queue.calls:
            self._reconnect_if_ids_exhausted()
        frames = super().frames_to_send()
        for frame in frames:
            # An observer may have cancelled it while the rest of the batch was gathered.
            if frame[0] == REQUEST and (call := self._in_flight.get(frame[1])) and call.idempotent:
                self._schedule_retransmission(_INITIAL_RETRANSMIT_DELAY, call, frame)
        if self._due_frames:
            frames, self._due_frames = [*self._due_frames, *frames], []
        self._last_batch = frames
        return frames

    def datagram_failed(self, index: int, cause: OSError) -> None:
        kind, wire_id, *_, size = self._last_batch[index]
        text = f"cannot send a datagram of {size} bytes to {self._queue.address}: {cause}"
        if kind != REQUEST:
            log.warning("a one-way message was not sent: %s", text)
        elif (call := self._in_flight.get(wire_id)) is not None:
            call.attempt_count -= 1
            if cause.errno == errno.EMSGSIZE:
                self._listener.fail_call(call, MessageTooLarge(text))
            elif not call.idempotent:
                self._listener.fail_call(call, ConnectionLost(text))

    def receive_frames(self, frames: list[Frame]) -> None:
        super().receive_frames(frames)
        for frame in frames if self._retransmissions else ():
            entry = self._retransmissions.get(frame[1])
            if entry is not None and self._in_flight.get(frame[1]) is not entry.call:
                del self._retransmissions[frame[1]]

    def cancel_call(self, call: OutgoingCall) -> None:
        if self._in_flight.get(call.wire_id) is call:
            del self._in_flight[call.wire_id]
            self._free_bytes += call.size
            self._allocator.quarantined_ids.add(call.wire_id)
            self._retransmissions.pop(call.wire_id, None)
            self.schedule_flush()
            self.close_if_drained()

    def connection_lost(self, error: PipeError | None) -> None:
        self._deadlines.stop()
        self._retransmissions.clear()
        self._due_frames, self._last_batch = [], ()
        super().connection_lost(error)

    def _handle_error_frame(self, call: OutgoingCall, frame: Frame) -> None:
        _, wire_id, flags, _, code, *_ = frame
        was_resent = wire_id in self._allocator.quarantined_ids
        is_reply_discarded = code == ErrorCode.OVERLOADED and not flags & FLAG_NOT_RUN
        if was_resent and is_reply_discarded and self.state is CallsState.ACCEPTING:
            self.cancel_call(call)  # The server runs it again only under a new ID.
            call.queue.requeue_calls([call])
        else:
            super()._handle_error_frame(call, frame)

    def _get_available_window(self) -> int:
        ids = self._allocator
        is_id_space_low = len(ids.quarantined_ids) + self._window_size > ids.capacity
        used_count = len(self._in_flight.keys() | ids.quarantined_ids) if is_id_space_low else 0
        return min(super()._get_available_window(), ids.capacity - used_count)

    def _reconnect_if_ids_exhausted(self) -> None:
        if self._capabilities.is_stateful:
            limit = min(self._allocator.capacity, _MAX_QUARANTINED_IDS_STATEFUL)
        else:
            limit = min(self._allocator.capacity // 2 or 1, _MAX_QUARANTINED_IDS)
        if len(self._allocator.quarantined_ids) >= limit:
            self.start_draining(f"cancelled requests have used up {limit} of the socket's IDs")

    def _count_unknown_reply(self, wire_id: int) -> None:
        if wire_id in self._allocator.quarantined_ids:
            self._counters.late_replies += 1
        else:
            self._counters.unknown_replies += 1

    def _schedule_retransmission(
        self, delay: float, call: OutgoingCall, frame: Frame, is_postponed: bool = False
    ) -> None:
        deadline = self._scheduler.now() + (_STALL_SECONDS if is_postponed else delay)
        entry = _Retransmission(call, frame, delay, deadline, is_postponed)
        self._retransmissions.pop(call.wire_id, None)  # Only entries at the end are indexed.
        self._retransmissions[call.wire_id] = entry
        if deadline < self._deadlines.earliest:
            self._deadlines.schedule_timer(deadline)

    def _retransmit(self, entry: _Retransmission) -> None:
        call, now = entry.call, self._scheduler.now()
        remaining = call.deadline - now
        if remaining <= 0:
            del self._retransmissions[call.wire_id]
            return
        if now > entry.deadline + _STALL_SECONDS and not entry.is_postponed:
            self._schedule_retransmission(entry.delay, call, entry.frame, is_postponed=True)
            return
        kind, wire_id, flags, type, timeout_ms, headers, body, size = entry.frame
        timeout_ms = ceil(min(timeout_ms, remaining * 1000))
        call.attempt_count += 1
        self._allocator.quarantined_ids.add(wire_id)
        self._due_frames.append((kind, wire_id, flags, type, timeout_ms, headers, body, size))
        self.schedule_flush()
        self._schedule_retransmission(2 * entry.delay, call, entry.frame)
