"""Several servers behind one dispatcher: which of them a request goes to."""

import itertools
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from ..errors import ConnectFailed
from ..protocol.send_queue import QueueSelector, SendQueue
from ..reactor.address import Address, Subprocess, parse_address
from .affinity import KeyRouter, KeySelector
from .channel import Channel, ChannelContext, Target
from .health import HealthTracker

#: An async function that returns a new `trio.abc.Stream`.
type StreamFactory = Callable[[], Awaitable[Any]]
type AddressList = Iterable[str | Subprocess | StreamFactory]


class Balancer:
    """It adds to and removes from `channels`, which also holds those that are still draining.

    Attributes:
        unassigned_queue: Holds the calls that start before the first list of servers is known.
    """

    def __init__(self, context: ChannelContext, channels: list[Channel], connections: int) -> None:
        self._context = context
        self._channels = channels
        self._connection_count = connections
        self._members: dict[tuple[Target, int], Channel] = {}
        self._names: dict[Target, str] = {}
        self._generated_names = (f"server {number}" for number in itertools.count())
        self.unassigned_queue = SendQueue(
            "the pool's servers", -1, context.dispatcher.wire.max_frame
        )
        self._usable_queues = [self.unassigned_queue]
        self._unserved_queues: set[SendQueue] = set()  # These get no probes either.
        self._next_index = 0
        self._router = KeyRouter(
            channels,
            context.dispatcher.calls,
            self._get_fallback_channels,
            lambda: self._usable_queues,
        )
        self._health = HealthTracker(context.reactor, context.on_change)
        self._due_probes = self._health.due_probes
        context.on_health_change = self._update_health

    def select_least_loaded(self) -> SendQueue:
        while self._due_probes:
            queue = self._health.take_probe()
            if queue.consumer is not None and queue not in self._unserved_queues:
                return queue
        queues = self._usable_queues
        if len(queues) == 1:
            return queues[0]
        # Starting at a different one each time spreads the ties.
        self._next_index = index = (self._next_index + 1) % len(queues)
        best = queues[index]
        for queue in queues:
            if queue.pending_count < best.pending_count:
                best = queue
        return best

    def select_other_server(self, failed_queues: tuple[SendQueue, ...]) -> SendQueue | None:
        """Return the least loaded healthy connection to a server that has none of these queues."""
        members = self._members.items()
        failed = {target for (target, _), channel in members if channel.queue in failed_queues}
        queues = [
            channel.queue
            for (target, _), channel in members
            if target not in failed and self._is_healthy(channel)
        ]
        return min(queues, key=lambda queue: queue.pending_count, default=None)

    def create_key_selector(self, key: bytes) -> QueueSelector:
        return KeySelector(self._router, key, self.unassigned_queue)

    def set_servers(self, targets: list[Target]) -> None:
        self._names = {target: self._get_server_name(target) for target in targets}
        old_members, self._members = self._members, {}
        for target, number in itertools.product(self._names, range(self._connection_count)):
            channel = old_members.pop((target, number), None)
            if channel is None:
                channel = Channel(self._context, target, f"{self._names[target]}#{number}")
                self._channels.append(channel)
            self._members[target, number] = channel
        for channel in old_members.values():
            channel.stop_reconnecting()
            self._health.remove_queue(channel.queue)
            for calls in list(channel.open_calls.values()):
                calls.start_draining("the server is no longer among the pool's addresses")
        self.rebalance()
        self._context.dispatcher.reroute_calls(self.unassigned_queue)

    def rebalance(self) -> None:
        self._router.invalidate_routes()
        members = list(self._members.values())
        connected = [channel for channel in members if channel.state == "connected"]
        serving = [channel for channel in connected if channel.is_serving] or connected
        ready = list(filter(self._is_healthy, serving)) or serving
        self._unserved_queues = {channel.queue for channel in connected if channel not in serving}
        self._usable_queues = [channel.queue for channel in ready or self._get_fallback_channels()]
        channels = list(self._channels)
        self._channels[:] = [each for each in channels if each in members or not each.is_finished]
        for channel in channels:
            # What a draining server refuses has to go first, so its queue waits for that.
            keeps_calls = channel.state in ("connected", "draining")
            if not (keeps_calls or channel.queue in self._usable_queues) and channel.queue.calls:
                self._context.dispatcher.reroute_calls(channel.queue)

    def _is_healthy(self, channel: Channel) -> bool:
        is_ready = channel.state == "connected" and channel.is_serving
        return is_ready and channel.queue not in self._health.ejected

    def _update_health(self, queue: SendQueue) -> None:
        if any(channel.queue is queue for channel in self._members.values()):
            self._health.update_queue(queue)

    def _get_fallback_channels(self) -> list[Channel]:
        """Return the best of the servers, for when none is connected."""

        def get_failure_rank(channel: Channel) -> tuple[bool, bool, bool]:
            return channel.state == "closed", channel.is_refused, channel.is_down

        best_rank = min(map(get_failure_rank, self._members.values()))
        return [each for each in self._members.values() if get_failure_rank(each) == best_rank]

    def _get_server_name(self, target: Target) -> str:
        """Return what `pick` hashes. A stream function or a subprocess has only its index."""
        if isinstance(target, Address) and target.command is None:
            return str(target)
        return self._names.get(target) or next(self._generated_names)


def parse_targets(addresses: AddressList, is_from_function: bool = False) -> list[Target]:
    if isinstance(addresses, str | Subprocess):
        raise TypeError(f"a pool takes a list of addresses, such as [{addresses!r}]")
    targets: list[Target] = [each if callable(each) else parse_address(each) for each in addresses]
    if not targets:
        raise (ConnectFailed if is_from_function else ValueError)("the pool has no addresses")
    return targets


def get_common_scheme(targets: list[Target]) -> str | None:
    """Return "tls" or "udp" if all have it. TCP, Unix sockets and streams can be mixed."""
    schemes = {getattr(target, "scheme", None) for target in targets}
    special_schemes = schemes & {"tls", "udp"}
    if special_schemes and len(schemes) > 1:
        raise ValueError(
            f"a pool cannot mix {special_schemes.pop()}:// with other kinds of address"
        )
    return special_schemes.pop() if special_schemes else None
