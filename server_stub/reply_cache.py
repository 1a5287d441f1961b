"""The recent replies of a UDP socket, so that a duplicate request does not run again."""

from typing import Any, Final

from pipeclient.protocol.interfaces import Scheduler, Timer

# Each limit is for one of the two generations.
_RETENTION_SECONDS: Final = 5.0
_MAX_REPLY_BYTES: Final = 4 * 2**20
_MAX_BITMAPS: Final = 32_768
_REPLY_OVERHEAD: Final = 192
_BITMAP_SIZE: Final = 256


class ReplyCache:
    """A client's IDs are consecutive, so bitmaps record them long after their replies are evicted.

    Dropping a whole generation avoids the cost of an expiry time for each entry.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._bitmaps: dict[tuple[Any, int], int] = {}
        self._old_bitmaps: dict[tuple[Any, int], int] = {}
        self._replies: dict[tuple[Any, int], bytes] = {}
        self._old_replies: dict[tuple[Any, int], bytes] = {}
        self._reply_bytes = 0
        self._timer: Timer | None = None

    def find_reply(self, address: Any, id: int) -> bytes | None:
        """Return None if the request has not been answered, and b"" if its reply was evicted."""
        key = address, id // _BITMAP_SIZE
        if (self._bitmaps.get(key, 0) | self._old_bitmaps.get(key, 0)) >> id % _BITMAP_SIZE & 1:
            return self._replies.get((address, id)) or self._old_replies.get((address, id), b"")
        return None

    def add_reply(self, address: Any, id: int, datagram: bytes) -> None:
        key, bitmaps = (address, id // _BITMAP_SIZE), self._bitmaps
        bitmaps[key] = bitmaps.get(key, 0) | 1 << id % _BITMAP_SIZE
        self._replies[address, id] = datagram
        self._reply_bytes += len(datagram) + _REPLY_OVERHEAD
        if self._timer is None or len(bitmaps) >= _MAX_BITMAPS:
            self._rotate_generations()
        elif self._reply_bytes > _MAX_REPLY_BYTES:
            self._rotate_replies()

    def clear(self) -> None:
        self._bitmaps, self._replies = {}, {}
        self._rotate_generations()

    def _rotate_replies(self) -> None:
        self._old_replies, self._replies, self._reply_bytes = self._replies, {}, 0

    def _rotate_generations(self) -> None:
        self._rotate_replies()
        self._old_bitmaps, self._bitmaps = self._bitmaps, {}
        if self._timer is not None:
            self._timer.cancel()
        self._timer = None
        if self._old_bitmaps:
            deadline = self._scheduler.now() + _RETENTION_SECONDS
            self._timer = self._scheduler.call_at(deadline, self._rotate_generations)
