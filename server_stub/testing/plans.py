"""What the rules have decided for one request."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from typing import Literal

from pipeclient.errors import RemoteError
from pipeclient.limits import validate_count
from pipeclient.wire.frames import Frame

type DisconnectPhase = Literal["before", "after", "mid_frame"]


class HeldReplies:
    """The functions that send the held replies. It may be used from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._send_functions: list[Callable[[], None]] = []
        self._release_count = inf
        self._is_reversed = self.is_released = False

    def set_release_count(self, count: int, is_reversed: bool = False) -> None:
        with self._lock:
            self._release_count, self._is_reversed = count, is_reversed
            self._release_if_count_reached()

    def defer_reply(self, send: Callable[[], None]) -> None:
        with self._lock:
            self._send_functions.append(send)
            self._release_if_count_reached()

    def _release_if_count_reached(self) -> None:
        if self.is_released or len(self._send_functions) >= self._release_count:
            self.is_released = True
            functions, self._send_functions = self._send_functions, []
            for send in reversed(functions) if self._is_reversed else functions:
                send()


class Hold:
    """The replies that one `Faults.hold` keeps, from all connections."""

    def __init__(self, replies: HeldReplies) -> None:
        self._replies = replies

    def release(self, count: int | None = None, reverse: bool = False) -> None:
        """Send the replies, the newest first if `reverse`, and hold no more.

        This does not wait, and works from any thread. With a `count`, the server releases them once
        it holds that many.
        """
        if count is not None:
            validate_count("count", count)
        self._replies.set_release_count(count or 0, reverse)


@dataclass(slots=True, eq=False)
class FaultPlan:
    """Fixed when the request arrives, so that later changes to the rules cannot race with it."""

    generation: int  # How often its rules had been cleared.
    freezes: bool = False
    error: RemoteError | None = None
    disconnect: DisconnectPhase | None = None
    is_dropped: bool = False
    is_duplicated: bool = False
    trickle: tuple[int, float] | None = None  # The size of a chunk, and the pause after each.
    # These two are consumed as the reply waits for them.
    delay: float = 0.0
    holds: list[HeldReplies] = field(default_factory=list)
    deferred_frames: list[Frame] | None = None  # The reply's frames, while it waits.
