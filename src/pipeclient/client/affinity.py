"""Which connection a key of `pick` uses, so that its requests stay in order."""

import hashlib
from collections.abc import Callable
from itertools import chain
from typing import Final

from ..protocol.send_queue import OutgoingCall, SendQueue
from .channel import Channel

# A draining server keeps its keys, listed or not, or their next requests would overtake.
_OWNER_STATES: Final = ("connecting", "connected", "draining")
# While a key waits to move, each of its requests pays for scanning this many pending calls.
_SCAN_CREDIT: Final = 64


class KeyRouter:
    """A key belongs to its rendezvous hash's channel, but stays where it has calls pending.

    Those are found by a scan after each change of servers, which avoids a count for each key.

    Attributes:
        generation: Increases with each change of servers.
    """

    def __init__(
        self,
        channels: list[Channel],
        calls: dict[int, OutgoingCall],
        get_fallback_channels: Callable[[], list[Channel]],
        get_usable_queues: Callable[[], list[SendQueue]],
    ) -> None:
        self._channels = channels
        self._calls = calls
        self._get_fallback_channels = get_fallback_channels
        self._get_usable_queues = get_usable_queues
        self._pending_queues: dict[bytes, SendQueue] | None = None
        self._scan_credit = self.generation = 0

    def invalidate_routes(self) -> None:
        self.generation += 1
        self._pending_queues = None

    def route_key(self, key: bytes) -> tuple[SendQueue, bool]:
        """Return the queue for the next request, and whether it is valid for this generation."""

        def compute_weight(channel: Channel) -> bytes:
            return hashlib.blake2b(channel.name.encode() + b"\0" + key, digest_size=8).digest()

        channels = [channel for channel in self._channels if channel.state in _OWNER_STATES]
        serving = [channel for channel in channels if channel.is_serving]
        owner = max(serving or channels or self._get_fallback_channels(), key=compute_weight).queue
        if self._pending_queues is not None and self._pending_queues.get(key, owner) is not owner:
            self._scan_credit += _SCAN_CREDIT
            if self._scan_credit >= len(self._calls):
                self._pending_queues = None
        if self._pending_queues is None:
            self._pending_queues, self._scan_credit = self._find_pending_queues(channels), 0
        queue = self._pending_queues.get(key, owner)
        return queue, queue is owner

    def _find_pending_queues(self, channels: list[Channel]) -> dict[bytes, SendQueue]:
        # While no server is connected, one that is reconnecting keeps its queued calls too.
        queues = {channel.queue for channel in channels}.union(self._get_usable_queues())
        # One-way messages are only in the queues.
        calls = chain(self._calls.values(), *(queue.get_queued_calls() for queue in queues))
        return {
            call.select_queue.key: call.queue
            for call in calls
            if isinstance(call.select_queue, KeySelector) and call.queue in queues
        }


class KeySelector:
    """The `QueueSelector` of one client from `pick`."""

    __slots__ = ("_generation", "_queue", "_router", "key")

    def __init__(self, router: KeyRouter, key: bytes, initial_queue: SendQueue) -> None:
        self.key = key
        self._router = router
        self._queue = initial_queue
        self._generation = 0

    def __call__(self) -> SendQueue:
        if self._generation != self._router.generation:
            self._queue, is_final = self._router.route_key(self.key)
            if is_final:
                self._generation = self._router.generation
        return self._queue
