"""An actor is only a mailbox.

While it is busy it is in exactly one place: waiting for a worker, waiting for a thread, or held by
one. Whoever pops a request from a mailbox owns it, and popping is atomic, so a cancellation and a
thread never both get the same one.
"""

import contextlib
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, Final

from .overload import LoadShedder
from .routes import HandlerKind, Route

NO_KEY: Final[Any] = sentinel("NO_KEY")
_RESERVATION_ROUTE: Final = Route(handler=id, kind=HandlerKind.RESERVATION, order="none")


class Actor[Request]:
    """If `is_concurrent`, its requests only start in order, and it is free again at once."""

    __slots__ = ("is_busy", "is_concurrent", "key", "mailbox", "shedder")

    def __init__(self, is_concurrent: bool = False, key: Hashable = NO_KEY) -> None:
        self.mailbox: Any = OrderedDict()  # Its keys are requests and `KeyGroup`s.
        self.is_concurrent = is_concurrent
        self.key = key
        self.is_busy = False
        self.shedder: LoadShedder | None = None  # Created at its first expiry.

    def requeue_request(self, request: Request) -> None:
        """Return a request that a worker has popped and a thread must run, or the reverse."""
        self.mailbox[request] = None
        with contextlib.suppress(KeyError):  # The loop may have removed it already.
            self.mailbox.move_to_end(request, last=False)


class KeyGroup[Request](Actor[Request]):
    """The actor of one request with several keys, which waits in the mailbox of each key's actor.

    All enter their mailboxes in one order, so no two can wait for each other.
    """

    __slots__ = ("held_actors", "key_actors", "route")

    def __init__(self, key_actors: list[Actor[Any]]) -> None:
        super().__init__()
        self.route = _RESERVATION_ROUTE
        self.key_actors = key_actors  # Empty once it has released them.
        self.held_actors: list[Actor[Any]] = []
