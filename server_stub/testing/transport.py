"""The faults that need a byte stream: half a frame, a trickle, a reset, and silence."""

from collections.abc import Buffer, Callable, Iterator
from typing import Any

from pipeclient.protocol.interfaces import Timer, Transport
from pipeclient.reactor.decorator import TransportDecorator
from pipeclient.reactor.interface import Reactor

from .plans import FaultPlan


class FaultyTransport(TransportDecorator):
    """Heartbeats and HELLO pass no frame listener, so a freeze has to stop them here.

    Attributes:
        last_frame_plan: Applies to the last frame of the batch that is being pulled.
    """

    def __init__(
        self,
        reactor: Reactor,
        inner: Transport,
        is_frozen: Callable[[], bool],
        reset: Callable[[], None],
    ) -> None:
        super().__init__(inner)
        self._reactor = reactor
        self._is_frozen = is_frozen
        self._reset = reset
        self._writes: Iterator[list[Buffer]] = iter(())
        self._pause_timer: Timer | None = None
        self.last_frame_plan: FaultPlan | None = None

    def data_to_send(self) -> list[Buffer]:
        if self._is_frozen() or self._pause_timer is not None:
            return []
        if (write := next(self._writes, None)) is not None:
            return write
        parts = super().data_to_send()
        plan, self.last_frame_plan = self.last_frame_plan, None
        if plan is None:
            return parts
        self._writes = self._split_writes(parts, plan)
        return next(self._writes)

    def close(self, reset: bool = False) -> None:
        self._writes = iter(())
        if self._pause_timer is not None:
            self._pause_timer.cancel()
        super().close(reset)

    def _split_writes(self, parts: list[Any], plan: FaultPlan) -> Iterator[list[Buffer]]:
        *earlier_parts, head, body = parts
        if earlier_parts:
            yield earlier_parts
        frame = head + body
        if plan.disconnect is not None:
            frame = frame[: len(frame) // 2] if plan.disconnect == "mid_frame" else b""
        size, pause = plan.trickle or (len(frame) + 1, 0.0)
        for offset in range(0, len(frame), size):
            if offset:
                self._pause_timer = self._reactor.call_at(
                    self._reactor.now() + pause, self._resume_writing
                )
                yield []
            yield [frame[offset : offset + size]]
        if plan.disconnect is not None:
            self._reset()
            yield []

    def _resume_writing(self) -> None:
        self._pause_timer = None
        self.flush()
