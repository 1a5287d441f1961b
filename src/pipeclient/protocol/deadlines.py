"""One timer for all the deadlines in a table.

Adding or removing an entry costs nothing here. Entries enter the heap only when the timer fires,
and most have left the table by then.
"""

import heapq
from collections.abc import Callable
from math import inf
from typing import Final, Protocol

from .interfaces import Scheduler, Timer

MAX_TIMEOUT_MS: Final = 2**32 - 1


class HasDeadline(Protocol):
    deadline: float
    in_deadline_heap: bool  # False on entering the table; then set by `DeadlineQueue`.


class DeadlineQueue[Entry: HasDeadline]:
    """Calls `expire` for each entry of `table` whose deadline has passed.

    The code that adds an entry calls `schedule_timer` if its deadline is before `earliest`.
    """

    __slots__ = ("_expire", "_heap", "_scheduler", "_table", "_timer", "earliest")

    def __init__(
        self, scheduler: Scheduler, table: dict[int, Entry], expire: Callable[[Entry], None]
    ) -> None:
        self._scheduler = scheduler
        self._table = table
        self._expire = expire
        self._heap: list[tuple[float, int]] = []
        self._timer: Timer | None = None
        self.earliest = inf

    def schedule_timer(self, deadline: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self.earliest = deadline
        self._timer = self._scheduler.call_at(deadline, self._handle_timer)

    def stop(self) -> None:
        self.earliest = -inf
        self._heap.clear()
        if self._timer is not None:
            self._timer.cancel()

    def _handle_timer(self) -> None:
        self._timer, self.earliest = None, inf
        self._index_new_entries()
        now, heap = self._scheduler.now(), self._heap
        while heap:
            deadline, key = heap[0]
            is_current = self._is_current_entry(deadline, key)
            if is_current and deadline > now:
                if deadline < self.earliest:
                    self.schedule_timer(deadline)
                return
            heapq.heappop(heap)
            if is_current:
                self._expire(self._table[key])

    def _index_new_entries(self) -> None:
        table, heap = self._table, self._heap
        if len(heap) > 2 * len(table):
            heap[:] = [entry for entry in heap if self._is_current_entry(*entry)]
            heapq.heapify(heap)
        for key, entry in reversed(table.items()):
            if entry.in_deadline_heap:
                break
            entry.in_deadline_heap = True
            heapq.heappush(heap, (entry.deadline, key))

    def _is_current_entry(self, deadline: float, key: int) -> bool:
        entry = self._table.get(key)
        return entry is not None and entry.deadline == deadline
