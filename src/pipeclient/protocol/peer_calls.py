"""The calls that a server has made to one client."""

from collections import OrderedDict
from collections.abc import Callable
from math import ceil, inf
from typing import Any

from ..errors import ConnectionLost, PipeError, RequestCancelled, RequestTimeout
from ..limits import Limits
from ..message import Message, MessageType, create_received_message
from ..wire.frames import CANCEL, FLAG_NOT_RUN, REPLY, REQUEST, SAME_NAME, Frame
from ..wire.native import create_control_frame
from .deadlines import MAX_TIMEOUT_MS, DeadlineQueue
from .interfaces import Scheduler
from .results import convert_error_frame


class PeerCall:
    """`on_complete` is called once, when `result` has been set."""

    def __init__(
        self, type: MessageType, headers: Any, body: bytes, size: int, deadline: float
    ) -> None:
        self.id = 0
        self.type = type
        self.headers = headers
        self.body = body
        self.size = size
        self.deadline = deadline
        self.in_deadline_heap = False
        self.result: Message | PipeError | None = None
        self.on_complete: Callable[[], object] | None = None


class PeerCalls:
    """They belong to the connection, so none is ever sent again. `calls` holds the unfinished."""

    def __init__(
        self, scheduler: Scheduler, send_frame: Callable[[Frame], None], peer_limits: Limits
    ) -> None:
        self._now = scheduler.now
        self._send_frame = send_frame
        self._window_size, self._free_bytes = peer_limits.max_in_flight, peer_limits.max_buffer
        self.calls: dict[int, PeerCall] = {}
        self._queued = OrderedDict[int, PeerCall]()
        self._in_flight: dict[int, int] = {}  # The size of each; a cancelled one stays in it.
        self._deadlines = DeadlineQueue(scheduler, self.calls, self._expire_call)
        self._last_id = 0
        self._is_closed = False

    def start_call(self, call: PeerCall) -> None:
        call.id = self._last_id = self._last_id + 1
        self.calls[call.id] = self._queued[call.id] = call
        if self._is_closed:
            self.close()
            return
        if call.deadline < self._deadlines.earliest:
            self._deadlines.schedule_timer(call.deadline)
        self._send_queued_calls()

    def cancel_call(self, call: PeerCall) -> None:
        self._fail_call(call, RequestCancelled(f"request {call.id} was cancelled"))

    def receive_frame(self, frame: Frame) -> None:
        """Take a REPLY or an ERROR."""
        kind, id, flags, type, _, headers, body, _ = frame
        error = None if kind == REPLY else convert_error_frame(frame, "client")
        if id not in self._in_flight:
            return
        self._free_bytes += self._in_flight.pop(id)
        if (call := self.calls.get(id)) is not None:
            if error is not None:
                error.request_id, error.maybe_ran = id, not flags & FLAG_NOT_RUN
            type = call.type if type is SAME_NAME else type
            self._complete_call(call, error or create_received_message(id, type, headers, body))
        self._send_queued_calls()

    def close(self) -> None:
        """No more replies can come."""
        self._is_closed = True
        self._deadlines.stop()
        self.fail_calls(lambda: ConnectionLost("the client closed the connection"))

    def fail_calls(self, create_error: Callable[[], PipeError]) -> None:
        for call in list(reversed(self.calls.values())):  # So that no queued one is sent.
            self._fail_call(call, create_error())

    def _send_queued_calls(self) -> None:
        while self._queued and len(self._in_flight) < self._window_size and not self._is_closed:
            call = next(iter(self._queued.values()))
            if call.size > self._free_bytes and self._in_flight:
                return
            del self._queued[call.id]
            remaining_ms = (call.deadline - self._now()) * 1000
            if remaining_ms > 0:  # Otherwise its timer is due.
                self._in_flight[call.id] = call.size
                self._free_bytes -= call.size
                timeout_ms = 0 if call.deadline == inf else ceil(min(remaining_ms, MAX_TIMEOUT_MS))
                self._send_frame(
                    (REQUEST, call.id, 0, call.type, timeout_ms, call.headers, call.body, call.size)
                )

    def _expire_call(self, call: PeerCall) -> None:
        self._fail_call(call, RequestTimeout(f"request {call.id} to the client timed out"))

    def _fail_call(self, call: PeerCall, error: PipeError) -> None:
        if call.id not in self.calls:
            return
        error.request_id, error.maybe_ran = call.id, call.id in self._in_flight
        self._queued.pop(call.id, None)
        self._complete_call(call, error)
        if error.maybe_ran and not self._is_closed:
            self._send_frame(create_control_frame(CANCEL, call.id))
        self._send_queued_calls()

    def _complete_call(self, call: PeerCall, result: Message | PipeError) -> None:
        del self.calls[call.id]
        call.result, call.body = result, b""
        if call.on_complete is not None:
            call.on_complete()
