"""`pipeclient bench`: load generation, and counting of replies and errors."""

import math
import signal
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import trio

from ..client.client import Client
from ..errors import ConnectFailed, PipeError
from ..observer import status_of
from ..reactor.trio_backend import open_unwrapping_nursery
from .arguments import Target
from .latencies import LatencyHistogram


@dataclass(frozen=True)
class BenchmarkConfig:
    """A run ends at `duration` or `requests`, whichever is reached first."""

    body: bytes
    concurrency: int
    duration: float | None
    requests: int | None
    rate: float | None


class BenchmarkRun:
    """One measurement. `latencies` has the requests that got a reply, and `errors` the others."""

    def __init__(self, target: Target, config: BenchmarkConfig) -> None:
        self.target = target
        self.config = config
        self.latencies = LatencyHistogram()
        self.errors = Counter[str]()
        self.last_error: PipeError | None = None
        self.interrupted = False
        self.seconds = 0.0
        self._start_time = 0.0
        self._sent_count = 0
        self._duration = config.duration or math.inf
        self._max_count = config.requests or math.inf

    @property
    def completed_count(self) -> int:
        return self.latencies.count + self.errors.total()

    @property
    def unsent_count(self) -> int:
        """The number of requests that were scheduled at `rate` but never sent."""
        scheduled_count = (self.config.rate or 0) * min(self.seconds, self._duration)
        return max(0, math.floor(min(self._max_count, scheduled_count)) - self._sent_count)

    @property
    def progress_fraction(self) -> float:
        elapsed = trio.current_time() - self._start_time
        return min(1, max(self.completed_count / self._max_count, elapsed / self._duration))

    async def measure(self, show_progress: Callable[[BenchmarkRun], Awaitable[None]]) -> None:
        """Run until completion, SIGINT or `ConnectFailed`, with `show_progress` as a task."""
        async with self.target.connect() as client, open_unwrapping_nursery() as nursery:
            self._start_time = trio.current_time()
            await nursery.start(self._stop_on_interrupt, nursery.cancel_scope)
            nursery.start_soon(show_progress, self)
            async with open_unwrapping_nursery() as callers:
                for _ in range(self.config.concurrency):
                    callers.start_soon(self._run_caller, client, nursery.cancel_scope)
            nursery.cancel_scope.cancel()

    async def _run_caller(self, client: Client, cancel_scope: trio.CancelScope) -> None:
        body, rate, options = self.config.body, self.config.rate, self.target.request
        end_time = self._start_time + self._duration
        while self._sent_count < self._max_count and (send_time := trio.current_time()) < end_time:
            if rate is not None:
                # Measuring from the scheduled time avoids coordinated omission.
                send_time = self._start_time + self._sent_count / rate
                if send_time >= end_time:
                    break
            self._sent_count += 1
            if rate is not None:
                await trio.sleep_until(send_time)
            try:
                await client.call(body, **options)
            except PipeError as error:
                self.errors[status_of(error)] += 1
                self.last_error = error
                if isinstance(error, ConnectFailed):
                    cancel_scope.cancel()
            else:
                self.latencies.add_sample(trio.current_time() - send_time)
            elapsed = trio.current_time() - self._start_time
            self.seconds = max(elapsed, self.completed_count / (rate or math.inf))

    async def _stop_on_interrupt(
        self, cancel_scope: trio.CancelScope, task_status: trio.TaskStatus[None]
    ) -> None:
        with trio.open_signal_receiver(signal.SIGINT) as signals:
            task_status.started()
            await anext(signals)
            self.interrupted = True
            cancel_scope.cancel()
