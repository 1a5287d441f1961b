"""Which of a pool's connections are ejected because their requests keep failing."""

from collections.abc import Callable
from functools import partial
from typing import Final

from ..protocol.interfaces import Scheduler, Timer
from ..protocol.send_queue import SendQueue
from .dispatcher import log
from .options import Backoff

#: The consecutive failures after which a server counts as failing.
FAILURE_THRESHOLD: Final = 5
_PROBE_BACKOFF: Final = Backoff(first=1.0, longest=10.0)


class HealthTracker:
    """Ejects a queue at `FAILURE_THRESHOLD`, and restores it at its next success.

    Attributes:
        ejected: The timer of each ejected queue's next probe.
        due_probes: The ejected queues that may take one request now, with that probe's number.
    """

    def __init__(self, scheduler: Scheduler, on_change: Callable[[], None]) -> None:
        self._scheduler = scheduler
        self._on_change = on_change
        self.ejected: dict[SendQueue, Timer] = {}
        self.due_probes: dict[SendQueue, int] = {}

    def update_queue(self, queue: SendQueue) -> None:
        is_failing = queue.failure_count >= FAILURE_THRESHOLD
        if is_failing == (queue in self.ejected):
            return
        if is_failing:
            log.info("ejecting %s after %d failures", queue.address, queue.failure_count)
            self._schedule_probe(queue, 1)
        else:
            log.info("restoring %s", queue.address)
            self.remove_queue(queue)
        self._on_change()

    def take_probe(self) -> SendQueue:
        queue, probe_number = self.due_probes.popitem()
        self._schedule_probe(queue, probe_number + 1)
        return queue

    def remove_queue(self, queue: SendQueue) -> None:
        self.due_probes.pop(queue, None)
        if (timer := self.ejected.pop(queue, None)) is not None:
            timer.cancel()

    def _schedule_probe(self, queue: SendQueue, probe_number: int) -> None:
        probe_time = self._scheduler.now() + _PROBE_BACKOFF.compute_delay(probe_number)
        allow_probe = partial(self.due_probes.update, {queue: probe_number})
        self.ejected[queue] = self._scheduler.call_at(probe_time, allow_probe)
