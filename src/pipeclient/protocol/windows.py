"""A stream's flow control, at its sender and at its receiver."""

from collections.abc import Callable
from typing import Final

from ..limits import Limits
from ..wire.frames import CALLS_EXTENSION, INITIAL_WINDOW_BYTES, UPLOADS_EXTENSION

#: With either, one-way messages take credit, so they never pause the input that a handler awaits.
CREDIT_EXTENSIONS: Final = frozenset((CALLS_EXTENSION, UPLOADS_EXTENSION))

_MAX_WINDOW_BYTES: Final = 8 * INITIAL_WINDOW_BYTES
# Small items take several times their size in memory, so they increase the window less.
_MAX_BUFFERED_ITEMS: Final = 4096
_MAX_NOTIFICATION_CREDIT: Final = 2**30  # A grant has to fit the 32 bits of a CREDIT frame.


class SendWindow:
    """An item may be sent while `credit` is above zero."""

    __slots__ = ("credit", "on_credit")

    def __init__(self, is_limited: bool) -> None:
        self.credit: float = INITIAL_WINDOW_BYTES if is_limited else float("inf")
        self.on_credit: Callable[[], None] | None = None

    def add_credit(self, size: float) -> None:
        self.credit += size
        if self.on_credit is not None:
            self.on_credit()


class ReceiveWindow:
    """Methods that change the window return the credit to grant, or 0."""

    def __init__(self, max_buffer: int, size: int = INITIAL_WINDOW_BYTES) -> None:
        self._max_size = min(_MAX_WINDOW_BYTES, max_buffer)
        self._size = size
        self._update_threshold = size // 4
        self._ungranted_size = 0
        self._bytes_at_this_size = self._items_at_this_size = 0
        self._unread_size = 0

    def add_item(self, size: int) -> bool:
        """Return False, and add nothing, if the sender had no credit."""
        if self._unread_size + self._ungranted_size >= self._size:
            return False
        self._unread_size += size
        return True

    def consume_item(self, size: int, item_count: int = 1) -> int:
        self._unread_size -= size
        self._items_at_this_size += item_count
        self._ungranted_size = credit = self._ungranted_size + size
        if credit < self._update_threshold:
            return 0
        self._ungranted_size = 0
        self._bytes_at_this_size += credit
        return credit

    def set_initial_size(self, size: int) -> int:
        credit, self._size = size - self._size, size
        return credit

    def increase_size(self) -> int:
        """For a reader that had to wait, perhaps for lack of credit on a long link."""
        if self._bytes_at_this_size < self._size:
            return 0
        size_of_max_items = (
            _MAX_BUFFERED_ITEMS * self._bytes_at_this_size // self._items_at_this_size
        )
        credit = min(self._max_size, size_of_max_items) - self._size
        if credit <= 0:
            return 0
        self._size += credit
        self._bytes_at_this_size = self._items_at_this_size = 0
        return credit


def get_notification_window(limits: Limits) -> tuple[int, int]:
    """Return the initial credit for one-way messages, and the least that each of them takes."""
    size = min(limits.max_buffer, _MAX_NOTIFICATION_CREDIT)
    return size, -(-size // limits.max_in_flight)
