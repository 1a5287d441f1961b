"""A timer heap, for backends whose loop has no callback timers."""

import heapq
from itertools import count
from math import inf
from typing import Any, Final

from .interface import Callback

_MIN_COMPACTION_SIZE: Final = 64


class HeapTimer:
    """`entry` is `[deadline, sequence number, callback]`."""

    __slots__ = ("_entry",)

    def __init__(self, entry: list[Any]) -> None:
        self._entry = entry

    def cancel(self) -> None:
        self._entry[2] = None


class TimerHeap:
    def __init__(self) -> None:
        self._heap: list[list[Any]] = []
        self._sequence = count()
        self._compaction_size = _MIN_COMPACTION_SIZE
        self.earliest = inf

    def add_timer(self, deadline: float, callback: Callback) -> HeapTimer:
        heap = self._heap
        if len(heap) > self._compaction_size:  # Cancelled timers must not accumulate.
            heap[:] = sorted(entry for entry in heap if entry[2] is not None)
            self._compaction_size = 2 * len(heap) + _MIN_COMPACTION_SIZE
        heapq.heappush(heap, entry := [deadline, next(self._sequence), callback])
        self.earliest = heap[0][0]
        return HeapTimer(entry)

    def pop_due_callback(self, now: float) -> Callback | None:
        heap, callback = self._heap, None
        while heap and callback is None and (heap[0][0] <= now or heap[0][2] is None):
            entry = heapq.heappop(heap)
            callback, entry[2] = entry[2], None
        self.earliest = heap[0][0] if heap else inf
        return callback

    def clear(self) -> None:
        self._heap.clear()
        self.earliest = inf
