"""The `signals` extension: HEARTBEAT frames whose `type` says something about calls."""

from collections.abc import Callable, Container
from enum import IntEnum
from typing import Final

from ..wire.frames import HEARTBEAT, Frame
from ..wire.native import HEADER_SIZE
from .interfaces import Scheduler, Timer

#: A caller sends CLOCK before a batch, unless it has within this many seconds.
CLOCK_INTERVAL: Final = 0.02
_PONG_TIMEOUT: Final = 1.0
_RUNNING_REPORT_DELAY: Final = 0.25


class Signal(IntEnum):
    CLOCK = 1  # `id` is the caller's milliseconds since the handshake.
    PING = 2
    PONG = 3  # As CLOCK, behind the CANCEL of every request that has timed out.
    RUNNING = 4  # The handler of the cancelled request `id` has not ended.
    FENCE = 5  # The caller writes no more calls.
    RELEASE = 6  # Every ordered call before the FENCE has ended.
    NOT_SERVING = 7  # A pool should prefer its other servers.
    SERVING = 8


def create_signal_frame(signal: Signal, id: int = 0) -> Frame:
    return HEARTBEAT, id, 0, signal, 0, b"", b"", HEADER_SIZE


class CalleeSignals:
    """The end that receives calls. `calls` is its table, by key.

    A request that seems to have expired in a buffer is held until its caller has answered a PING.
    The caller's clock alone is no proof, since it stands still while its machine is suspended.

    Attributes:
        delay_ms: The time that the current input has spent on its way, by the caller's clock.
        fenced_keys: The calls that RELEASE waits for; None before FENCE.
    """

    __slots__ = (
        "_calls",
        "_late_keys",
        "_on_resolved",
        "_origin",
        "_pong_timer",
        "_scheduler",
        "_send_frame",
        "_unreported_ids",
        "delay_ms",
        "fenced_keys",
    )

    def __init__(
        self,
        scheduler: Scheduler,
        calls: Container[int],
        send_frame: Callable[[Frame], None],
        on_resolved: Callable[[list[int]], None],
    ) -> None:
        """`on_resolved` ends a hold. It gets the late keys if the caller has not answered."""
        self._scheduler = scheduler
        self._calls = calls
        self._send_frame = send_frame
        self._on_resolved = on_resolved
        self._origin = scheduler.now()
        self._late_keys: list[int] = []
        self._pong_timer: Timer | None = None
        self._unreported_ids: set[int] = set()
        self.delay_ms = 0
        self.fenced_keys: set[int] | None = None

    @property
    def is_holding(self) -> bool:
        return self._pong_timer is not None

    def receive_clock(self, milliseconds: int, is_pong: bool) -> None:
        origin = self._scheduler.now() - milliseconds / 1000
        self._origin = origin if is_pong else min(self._origin, origin)
        self.delay_ms = int((origin - self._origin - CLOCK_INTERVAL) * 1000)
        if is_pong:
            self.end_hold()

    def hold_late_call(self, key: int) -> bool:
        """Return True if this begins a hold, during which no call may start."""
        self._late_keys.append(key)
        if self._pong_timer is not None:
            return False
        deadline = self._scheduler.now() + _PONG_TIMEOUT
        self._pong_timer = self._scheduler.call_at(
            deadline, lambda: self.end_hold(has_expired=True)
        )
        self._scheduler.call_soon(lambda: self._send_frame(create_signal_frame(Signal.PING)))
        return True

    def end_hold(self, has_expired: bool = False) -> None:
        timer, self._pong_timer = self._pong_timer, None
        keys, self._late_keys = self._late_keys, []
        if timer is not None:
            timer.cancel()
            self._on_resolved(keys if has_expired else [])

    def set_fence(self, ordered_keys: set[int]) -> None:
        self.fenced_keys = ordered_keys
        self._release_if_empty()

    def pass_fence(self, key: int) -> None:
        if self.fenced_keys and key in self.fenced_keys:
            self.fenced_keys.remove(key)
            self._release_if_empty()

    def report_if_running(self, id: int) -> None:
        """The caller has cancelled this request. Tell it soon if the handler has yet to end."""
        if id in self._calls:
            if not self._unreported_ids:
                deadline = self._scheduler.now() + _RUNNING_REPORT_DELAY
                self._scheduler.call_at(deadline, self._report_running)
            self._unreported_ids.add(id)

    def _release_if_empty(self) -> None:
        if not self.fenced_keys:
            self._send_frame(create_signal_frame(Signal.RELEASE))

    def _report_running(self) -> None:
        ids, self._unreported_ids = self._unreported_ids, set()
        for id in filter(self._calls.__contains__, ids):
            self._send_frame(create_signal_frame(Signal.RUNNING, id))
