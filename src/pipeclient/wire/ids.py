"""Wire IDs for formats that cannot carry the client's request IDs."""

from collections import OrderedDict
from collections.abc import Container
lazy import secrets


class IdAllocator:
    """Allocates the IDs from `first` to `last` that are not in use, but never `reserved`."""

    def __init__(
        self,
        first: int,
        last: int,
        *,
        reserved: int | None = None,
        random: object = False,
        random_start: bool = False,
    ) -> None:
        self._first = first
        self._last = last
        self._reserved = reserved
        self._random = random
        self._range_size = last - first + 1
        self._previous = first + secrets.randbelow(self._range_size) if random_start else last
        self._recent_ids: OrderedDict[int, None] = OrderedDict()
        self.capacity = self._range_size - (reserved is not None and first <= reserved <= last)
        #: IDs of finished requests for which a reply may still arrive.
        self.quarantined_ids: set[int] = set()

    def allocate_id(self, in_use: Container[int]) -> int:
        """Return a free ID. The caller ensures that one exists."""
        candidate = self._generate_random_id() if self._random else self._previous + 1
        while True:
            if candidate > self._last:
                candidate = self._first
            if not (
                candidate in in_use
                or candidate in self.quarantined_ids
                or candidate == self._reserved
            ):
                self._previous = candidate
                return candidate
            candidate += 1

    def _generate_random_id(self) -> int:
        # Recent IDs are skipped, since the network may still deliver a duplicate reply.
        recent_ids = self._recent_ids
        while (candidate := self._first + secrets.randbelow(self._range_size)) in recent_ids:
            pass
        recent_ids[candidate] = None
        if len(recent_ids) > min(self._range_size // 4, 4096):
            recent_ids.popitem(last=False)
        return candidate
