"""One bound on the memory that all of a server's connections hold.

Holders report only growth, a batch at a time. The total is recounted when that growth could have
reached a threshold, so a connection that keeps up pays almost nothing.
"""

from collections.abc import Callable
from enum import Enum, auto
from operator import itemgetter
from typing import Final, Protocol

from .interfaces import Scheduler, Timer

#: A frame or a holder of up to this size is small.
SMALL_SIZE: Final = 16 * 1024
#: What Python spends on a queued message besides its bytes, so that tiny ones are bounded too.
MESSAGE_OVERHEAD: Final = 128
#: What it spends on each header of a held message: two objects, and a share of the dict.
HEADER_OVERHEAD: Final = 256
#: What the task of a waiting handler or a stream takes, without the handler's own variables.
TASK_OVERHEAD: Final = 5 * 1024
_MIN_RECOUNT_INTERVAL: Final = 0.005
_MAX_RECOUNT_INTERVAL: Final = 0.25
_RECOUNT_SECONDS_PER_HOLDER: Final = 20e-6


class Pressure(Enum):
    NONE = auto()
    THROTTLED = auto()  # It takes on more only as it releases what it holds.
    OVERLOADED = auto()  # It also refuses new requests.


class MemoryHolder(Protocol):
    def get_memory_usage(self) -> int: ...

    def set_pressure(self, pressure: Pressure) -> None: ...

    def shed_memory(self, size: int) -> None:
        """Try to release `size` bytes, by failing requests."""


class SharedBodies:
    """The bodies of unsent pushes. A broadcast puts one body in many queues, and it counts once."""

    def __init__(self) -> None:
        self._reference_counts: dict[int, int] = {}  # By `id`; the queues keep the bodies alive.
        self._unique_size = self._total_size = 0

    def add_body(self, body: bytes) -> None:
        self._reference_counts[id(body)] = count = self._reference_counts.get(id(body), 0) + 1
        self._total_size += len(body)
        if count == 1:
            self._unique_size += len(body)

    def remove_body(self, body: bytes) -> None:
        self._total_size -= len(body)
        if count := self._reference_counts.pop(id(body)) - 1:
            self._reference_counts[id(body)] = count
        else:
            self._unique_size -= len(body)

    def get_share(self, size: int) -> int:
        """Return the part of the memory that is charged to a queue with `size` bytes of bodies."""
        return size and -(-size * self._unique_size // self._total_size)


class MemoryBudget:
    """Above three quarters of `limit` it throttles the largest holders, and at `limit` sheds."""

    def __init__(self, scheduler: Scheduler, limit: int) -> None:
        self._scheduler = scheduler
        self._limit = limit
        self._soft_limit = limit * 3 // 4
        self._step = limit // 64
        self._holders: dict[MemoryHolder, Pressure] = {}  # Those that may hold anything.
        self._estimate = 0  # The last count, and all growth since.
        self._recount_threshold = self._soft_limit
        self._waiters: dict[MemoryHolder, tuple[int, Callable[[], None]]] = {}
        # The one holder whose frame may grow past the soft limit, so that some frame completes.
        self._priority_holder: MemoryHolder | None = None
        self._timer: Timer | None = None
        self._interval = _MIN_RECOUNT_INTERVAL
        self._is_recounting = False
        self.push_bodies = SharedBodies()

    def add_usage(self, holder: MemoryHolder, size: int) -> None:
        """`holder` has grown by up to `size` bytes. This may throttle or shed any holder."""
        self._holders.setdefault(holder, Pressure.NONE)
        self._estimate += size
        if self._estimate > self._recount_threshold:
            self._recount_usage()
        elif (  # Or each new holder could grow by a whole step before the next recount.
            self._estimate > self._limit
            and self._holders[holder] is Pressure.NONE
            and holder.get_memory_usage() > SMALL_SIZE
        ):
            self._holders[holder] = Pressure.THROTTLED
            holder.set_pressure(Pressure.THROTTLED)

    def exceeds_soft_limit(self) -> bool:
        return self._estimate > self._soft_limit

    def add_task(self) -> None:
        """A task is starting. Unlike `add_usage`, this calls no holder."""
        self._estimate += TASK_OVERHEAD
        if self._estimate > self._recount_threshold:
            self._schedule_recount()

    def has_capacity(self, size: int) -> bool:
        """Whether a large reply may be queued. This may be called on any thread."""
        is_near_limit = self._recount_threshold > self._soft_limit
        return not is_near_limit or self._estimate + size <= self._limit

    def reserve_buffer(self, holder: MemoryHolder, size: int, retry: Callable[[], None]) -> bool:
        """Return whether a partial frame may grow by `size`. If not, `retry` is called later."""
        if self._estimate + size > self._soft_limit and self._timer is None:
            self._recount_usage()
        if not self._can_reserve(holder, size):
            self._waiters[holder] = size, retry
            self._schedule_recount()
            return False
        if self._estimate + size > self._soft_limit:
            self._priority_holder = holder
        self._holders.setdefault(holder, Pressure.NONE)
        self._estimate += size
        return True

    def is_waiting(self, holder: MemoryHolder) -> bool:
        return holder in self._waiters

    def release_buffer(self, holder: MemoryHolder) -> None:
        self._waiters.pop(holder, None)
        if self._priority_holder is holder:
            self._priority_holder = None

    def remove_if_empty(self, holder: MemoryHolder) -> None:
        if not holder.get_memory_usage():
            self._holders.pop(holder, None)

    def _can_reserve(self, holder: MemoryHolder, size: int) -> bool:
        total = self._estimate + size
        return total <= self._soft_limit or (
            total <= self._limit and self._priority_holder in (None, holder)
        )

    def _recount_usage(self) -> None:
        if self._is_recounting:
            return
        self._is_recounting = True
        try:
            self._apply_limits()
        finally:
            self._is_recounting = False
        is_near_limit = self._estimate > self._soft_limit - self._step
        self._recount_threshold = self._estimate + self._step if is_near_limit else self._soft_limit
        if is_near_limit or self._waiters:
            self._schedule_recount()

    def _apply_limits(self) -> None:
        usages = [(holder, holder.get_memory_usage()) for holder in self._holders]
        total = sum(map(itemgetter(1), usages))
        small_size = min(SMALL_SIZE, self._limit // (4 * len(usages) or 1))
        # Shedding a little early leaves space for the growth before the next recount.
        excess, soft_excess = total - self._limit + 2 * self._step, total - self._soft_limit
        if soft_excess > 0:
            usages.sort(key=itemgetter(1), reverse=True)
        changes = []
        for holder, usage in usages:
            pressure = Pressure.NONE
            if usage > small_size and soft_excess > 0:
                pressure = Pressure.OVERLOADED if excess > 0 else Pressure.THROTTLED
                if excess > 0:
                    holder.shed_memory(excess)
                    released_size = usage - holder.get_memory_usage()
                    excess, total = excess - released_size, total - released_size
                elif usage * len(usages) < total:  # Below the mean, it is not among the largest.
                    pressure = Pressure.NONE
            if pressure is not self._holders.get(holder, pressure):
                self._holders[holder] = pressure
                changes.append((holder, pressure))
            if not usage:
                self._holders.pop(holder, None)
        self._estimate = total
        for holder, pressure in changes:
            holder.set_pressure(pressure)

    def _schedule_recount(self) -> None:
        if self._timer is None:
            interval = max(self._interval, len(self._holders) * _RECOUNT_SECONDS_PER_HOLDER)
            self._timer = self._scheduler.call_at(
                self._scheduler.now() + interval, self._poll_usage
            )

    def _poll_usage(self) -> None:
        """Nothing reports a release, so look for one, less often while nothing changes."""
        self._timer, previous_total = None, self._estimate
        self._recount_usage()
        is_unchanged = self._estimate == previous_total
        self._interval = (
            min(2 * self._interval, _MAX_RECOUNT_INTERVAL)
            if is_unchanged
            else _MIN_RECOUNT_INTERVAL
        )
        for holder, (size, retry) in list(self._waiters.items()):
            if holder in self._waiters and self._can_reserve(holder, size):
                del self._waiters[holder]
                retry()
