"""One connection's outgoing frames: delayed, held, dropped or duplicated as their plans say."""

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from math import inf, isclose, nextafter

from pipeclient.protocol.interfaces import Timer
from pipeclient.reactor.interface import Reactor
from pipeclient.wire.frames import ERROR, ITEM, REPLY, Frame

from .plans import FaultPlan


class ReplyScheduler:
    """A stream's frames share one plan, and wait together, so that they stay in order.

    Attributes:
        plans: By request ID, until the final frame has been queued.
        ready_frames: Frames to write, each with its plan if the transport has a part in that.
        deferred_plans: Those of the replies that are delayed or held, with the timer of a delay.
    """

    def __init__(self, reactor: Reactor, schedule_flush: Callable[[], None]) -> None:
        self._reactor = reactor
        self._schedule_flush = schedule_flush
        self._generation = 0
        self._last_deadline = -inf
        self.plans: dict[int, FaultPlan] = {}
        self.ready_frames: deque[tuple[Frame, FaultPlan | None]] = deque()
        self.deferred_plans: dict[FaultPlan, Timer | None] = {}

    def add_frames(self, frames: Iterable[Frame]) -> None:
        for frame in frames:
            kind, id = frame[:2]
            plan = self.plans.get(id) if kind in (REPLY, ERROR, ITEM) else None
            if plan is None:
                self.ready_frames.append((frame, None))
                continue
            if kind != ITEM:
                del self.plans[id]
            if plan.deferred_frames is not None:
                plan.deferred_frames.append(frame)
            elif plan.delay or plan.holds:
                plan.deferred_frames, self.deferred_plans[plan] = [frame], None
                self._start_next_delay(plan)
            else:
                self._emit_frame(frame, plan)

    def set_generation(self, generation: int) -> None:
        """End the delays of rules that have been cleared."""
        self._generation = generation
        for plan, timer in list(self.deferred_plans.items()):
            if timer is not None and plan.generation < generation:
                timer.cancel()
                self._start_next_delay(plan)

    def discard_deferred_frames(self) -> None:
        for plan, timer in self.deferred_plans.items():
            plan.deferred_frames = None  # A hold keeps the plan itself.
            if timer is not None:
                timer.cancel()
        self.deferred_plans.clear()

    def _start_next_delay(self, plan: FaultPlan) -> None:
        """Begin a reply's next wait, or emit it."""
        if plan not in self.deferred_plans:
            return
        reactor, resume = self._reactor, partial(self._start_next_delay, plan)
        delay, plan.delay, self.deferred_plans[plan] = plan.delay, 0.0, None
        if delay and plan.generation >= self._generation:
            deadline = reactor.now() + delay
            if isclose(deadline, self._last_deadline, rel_tol=0, abs_tol=1e-9):
                deadline = nextafter(self._last_deadline, inf)  # asyncio runs ties in any order.
            self._last_deadline = deadline
            self.deferred_plans[plan] = reactor.call_at(deadline, resume)
        elif plan.holds:
            plan.holds.pop().defer_reply(partial(reactor.call_soon_threadsafe, resume))
        else:
            frames, plan.deferred_frames = plan.deferred_frames or [], None
            for frame in frames:
                self._emit_frame(frame, plan)
            del self.deferred_plans[plan]
            self._schedule_flush()

    def _emit_frame(self, frame: Frame, plan: FaultPlan) -> None:
        if plan.disconnect is not None:
            self.ready_frames.append((frame, plan))
        elif not plan.is_dropped:
            copy_count = 2 if plan.is_duplicated and frame[0] != ITEM else 1
            self.ready_frames.extend([(frame, plan if plan.trickle else None)] * copy_count)
