"""Waiting for conditions and sharing the loop, on any backend."""

from collections.abc import Callable
from math import inf
from typing import Final

from .interface import Reactor, Waiter

MAX_STEPS_PER_SLICE: Final = 256
TIME_SLICE_SECONDS: Final = 0.002


class WaitQueue:
    """Any number of tasks that wait for a change. They are woken in order."""

    __slots__ = ("_reactor", "waiters")

    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self.waiters: dict[Waiter, None] = {}

    async def wait(self, deadline: float = inf) -> None:
        waiter = self._reactor.create_waiter()
        timer = self._reactor.call_at(deadline, waiter.wake) if deadline < inf else None
        self.waiters[waiter] = None
        try:
            await waiter.wait()
        finally:
            self.waiters.pop(waiter, None)
            if timer is not None:
                timer.cancel()

    async def wait_until(self, condition: Callable[[], object], deadline: float = inf) -> bool:
        """Return True once `condition()` holds after a wake-up, or False at `deadline`."""
        while not condition():
            if self._reactor.now() >= deadline:
                return False
            await self.wait(deadline)
        return True

    def wake_all(self, _: object = None) -> None:
        while self.waiters:
            waiters, self.waiters = self.waiters, {}
            for waiter in waiters:
                waiter.wake()


async def sleep(reactor: Reactor, seconds: float) -> None:
    await (WaitQueue(reactor).wait(reactor.now() + seconds) if seconds else reactor.checkpoint())


async def wait_uncancelled(
    reactor: Reactor, changed: WaitQueue, condition: Callable[[], object]
) -> None:
    """Wait for `condition` in a task that is about to raise its cancellation."""
    with reactor.shield():
        while not condition():
            try:
                await changed.wait()
            except BaseException as error:  # On asyncio, a shield defers no new cancellation.
                if not reactor.is_cancellation(error):
                    raise


class YieldBudget:
    """Tells a loop that has nothing to wait for when to let other tasks run.

    That is after 256 steps, or after 2 ms if its steps block, which avoids a switch for each step.
    """

    __slots__ = ("_end_time", "_reactor", "_step_count", "_stride")

    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._end_time = reactor.now() + TIME_SLICE_SECONDS
        self._step_count = 0
        self._stride = 1  # The clock is read at every eighth step while steps are fast.

    def is_exhausted(self) -> bool:
        self._step_count = step_count = self._step_count + 1
        if step_count % self._stride:
            return False
        is_late = self._reactor.now() >= self._end_time
        self._stride = 1 if is_late else 8
        return is_late or step_count >= MAX_STEPS_PER_SLICE

    async def yield_control(self) -> None:
        self._step_count = 0
        await self._reactor.yield_control()
        self._end_time = self._reactor.now() + TIME_SLICE_SECONDS
