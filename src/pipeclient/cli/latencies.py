"""A latency histogram with logarithmic buckets."""

import math
from collections import Counter
from itertools import count
from typing import Final

_BUCKET_RATIO: Final = 1.01


class LatencyHistogram:
    """Buckets are 1% wide, so a percentile is overestimated by at most 1%."""

    def __init__(self) -> None:
        self._buckets = Counter[int]()
        self.count = 0
        self._max_seconds = 0.0

    def add_sample(self, seconds: float) -> None:
        self._buckets[math.ceil(math.log(max(seconds, 1e-6), _BUCKET_RATIO))] += 1
        self.count += 1
        self._max_seconds = max(self._max_seconds, seconds)

    def get_percentile(self, percent: float) -> float | None:
        """Return the latency in seconds at `percent`; None if there are no samples."""
        remaining_count = round(self.count * percent / 100, 6)
        for bucket in sorted(self._buckets):
            remaining_count -= self._buckets[bucket]
            if remaining_count <= 0:
                return self._get_upper_bound(bucket)
        return None

    def get_rows(self) -> list[tuple[float, int]]:
        """Return `(upper bound in seconds, count)` in 1-2-5 steps, from the first non-empty row."""
        bounds = (float(f"{digit}e{power}") for power in count(-6) for digit in (1, 2, 5))
        bound = next(bounds)
        rows = Counter[float]()
        for bucket in sorted(self._buckets):
            while self._get_upper_bound(bucket) > bound:
                bound = next(bounds)
                if rows:
                    rows[bound] = 0
            rows[bound] += self._buckets[bucket]
        return list(rows.items())

    def _get_upper_bound(self, bucket: int) -> float:
        return min(_BUCKET_RATIO**bucket, self._max_seconds)
