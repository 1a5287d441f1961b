"""How much memory a result takes, and how much the next reply is expected to take."""

from math import inf
from typing import Final

from ..message import Message, get_value_size
from ..protocol.memory import HEADER_OVERHEAD
from ..protocol.send_queue import CallResult

#: What Python spends on a held message besides its bytes: its objects, and its container's entry.
REPLY_OVERHEAD: Final = 300
_ERROR_OVERHEAD: Final = 800
_DECAY: Final = 31 / 32


class ReplySizeEstimate:
    """A moving average over about the last 32 replies."""

    def __init__(self) -> None:
        self._weighted_size = self._weight = 0.0

    def add_replies(self, reply_count: int, total_size: int) -> None:
        if reply_count:
            weight = 1 - _DECAY**reply_count
            self._weighted_size += weight * (total_size / reply_count - self._weighted_size)
            self._weight += weight * (1 - self._weight)

    def get_request_limit(self, free_bytes: int) -> float:
        """Return how many replies are expected to fit in `free_bytes`. One fits in any space."""
        if free_bytes < 0:
            return 0
        if self._weighted_size < 1:
            return inf
        return max(free_bytes * self._weight // self._weighted_size, 1)


def get_result_size(result: CallResult) -> int:
    if not isinstance(result, Message):
        return len(str(result.args)) + _ERROR_OVERHEAD
    size = len(result.body) + REPLY_OVERHEAD + get_value_size(result.raw_headers)
    for name, value in result.raw_headers.items():
        size += HEADER_OVERHEAD + (len(name) + len(value) if type(value) is str else 0)
    return size
