"""Outgoing calls under a layout that cancels a request with another request, as 9P does."""

from collections.abc import Iterator, Sequence
from typing import Any

from ..errors import ProtocolError
from ..wire.frames import NOTIFY, REPLY, REQUEST, Frame
from .outgoing import OutgoingCalls, log
from .send_queue import OutgoingCall


class FlushingCalls(OutgoingCalls):
    """A cancelled request holds its slot and its ID until the reply to its flush request."""

    __slots__ = ("_allocator", "_flush_frames", "_flushed_ids")

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        assert self._ids is not None
        self._allocator = self._ids
        self._flush_frames: list[Frame] = []
        self._flushed_ids: dict[int, int] = {}  # By the ID of the flush request.
        # Each request may need a second ID.
        self._window_size = min(self._window_size, self._allocator.capacity // 2)
        self.priority_queue.window_size = self._window_size

    def cancel_call(self, call: OutgoingCall) -> None:
        if self._in_flight.get(call.wire_id) is call:
            try:
                self._enqueue_flush(call.wire_id)
            except Exception:
                log.exception("the layout's cancel_request failed")
                error = ProtocolError("the layout's cancel_request failed")
                self._scheduler.call_soon(lambda: self.connection.abort(error))
        super().cancel_call(call)

    def frames_to_send(self) -> Sequence[Frame]:
        frames = super().frames_to_send()
        if self._flush_frames:  # Last, since the batch may hold the request that one cancels.
            frames, self._flush_frames = [*frames, *self._flush_frames], []
        return frames

    def receive_frames(self, frames: list[Frame]) -> None:
        super().receive_frames(list(self._apply_flushes(frames)) if self._flushed_ids else frames)

    def _get_available_window(self) -> int:
        # A request that an observer cancels while its reply is being handled leaves the table.
        answered_count = len(self._flushed_ids) - len(self._cancelled)
        return super()._get_available_window() - max(answered_count, 0)

    def _apply_flushes(self, frames: list[Frame]) -> Iterator[Frame]:
        """Drop the replies to cancelled requests, and put those to their flushes in their place."""
        for frame in frames:
            kind, wire_id, *_ = frame
            if kind == REPLY and wire_id in self._flushed_ids:
                cancelled_id = self._flushed_ids.pop(wire_id)
                self._allocator.quarantined_ids -= {wire_id, cancelled_id}
                if cancelled_id in self._cancelled:
                    yield REPLY, cancelled_id, *frame[2:]
            elif kind == NOTIFY or wire_id not in self._cancelled:
                yield frame

    def _enqueue_flush(self, wire_id: int) -> None:
        assert self._wire.create_cancel_request is not None
        message = self._wire.create_cancel_request(wire_id)
        packed, size = self._wire.prepare_frame(message.type, message.raw_headers, message.body)
        flush_id = self._allocator.allocate_id(self._in_flight)
        self._allocator.quarantined_ids |= {flush_id, wire_id}
        self._flushed_ids[flush_id] = wire_id
        self._flush_frames.append(
            (REQUEST, flush_id, 0, message.type, 0, packed, message.body, size)
        )
