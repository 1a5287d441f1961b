"""The heartbeat timer and the idle timer."""

from collections.abc import Callable
from math import inf
from typing import Final

from .interfaces import Scheduler, Timer

# A peer that announces a tiny idle_timeout must not cause a busy loop.
_MIN_HEARTBEAT_INTERVAL: Final = 0.01
_LOOP_LAG_TOLERANCE: Final = 0.05


class Keepalive:
    """The connection sets `last_receive_time` and `last_send_time`. A timeout of 0 means none."""

    __slots__ = (
        "_due_time",
        "_get_write_progress",
        "_heartbeat_interval",
        "_idle_timeout",
        "_on_idle_timeout",
        "_paused_at",
        "_scheduler",
        "_send_heartbeat",
        "_timer",
        "_write_progress",
        "_write_progress_time",
        "last_receive_time",
        "last_send_time",
    )

    def __init__(
        self,
        scheduler: Scheduler,
        send_heartbeat: Callable[[], None],
        on_idle_timeout: Callable[[str], None],
    ) -> None:
        self._scheduler = scheduler
        self._send_heartbeat = send_heartbeat
        self._on_idle_timeout = on_idle_timeout
        self._paused_at: float | None = None
        self._timer: Timer | None = None
        self.last_receive_time = self.last_send_time = self._due_time = scheduler.now()

    def start(
        self,
        idle_timeout: float,
        heartbeat_interval: float,
        get_write_progress: Callable[[], object] | None,
    ) -> None:
        """With `get_write_progress`, a peer that reads nothing counts as idle too."""
        self._get_write_progress = get_write_progress
        self._write_progress: object = None
        self._write_progress_time = 0.0
        self._idle_timeout = idle_timeout or inf
        self._heartbeat_interval = max(heartbeat_interval or inf, _MIN_HEARTBEAT_INTERVAL)
        self.last_receive_time = self.last_send_time = self._scheduler.now()
        self._check_timers()

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def set_idle_timer_enabled(self, is_enabled: bool) -> None:
        if not is_enabled:
            if self._paused_at is None:
                self._paused_at = self._scheduler.now()
        elif self._paused_at is not None:
            pause_start = max(self._paused_at, self.last_receive_time)
            self.last_receive_time += self._scheduler.now() - pause_start
            self._paused_at = None

    def _check_timers(self) -> None:
        now = self._scheduler.now()
        if now >= self.last_send_time + self._heartbeat_interval:
            self.last_send_time = now
            self._send_heartbeat()
        if self._paused_at is not None:
            remaining = self._idle_timeout - max(self._paused_at - self.last_receive_time, 0)
            idle_deadline = now + max(remaining, self._idle_timeout / 100)
        elif (idle_deadline := self.last_receive_time + self._idle_timeout) <= now:
            if now - self._due_time < _LOOP_LAG_TOLERANCE:
                self._on_idle_timeout("sent")
                return
            idle_deadline = now + _LOOP_LAG_TOLERANCE  # Our own loop was blocked: read first.
        if self._get_write_progress is not None:
            progress = self._get_write_progress()
            if progress is None or progress != self._write_progress:
                self._write_progress, self._write_progress_time = progress, now
            elif now >= self._write_progress_time + self._idle_timeout:
                self._on_idle_timeout("read")
                return
            idle_deadline = min(idle_deadline, now + self._idle_timeout / 3)
        self._due_time = min(idle_deadline, self.last_send_time + self._heartbeat_interval)
        if self._due_time < inf:
            self._timer = self._scheduler.call_at(self._due_time, self._check_timers)
