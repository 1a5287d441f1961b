"""A pool's current servers, from its address function and the resolution of its names."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..errors import ConnectFailed
from ..reactor.interface import Reactor, Task
from ..reactor.waiting import WaitQueue
from .balancer import parse_targets
from .callbacks import enter_hook
from .channel import Target
from .dispatcher import Dispatcher
from .options import ClientConfig, normalize_timeout
from .resolution import NameResolver

#: One server, or a pool's list, or a pool's address function.
type Servers = Target | list[Target] | AddressFunction


@dataclass(frozen=True, slots=True)
class AddressFunction:
    function: Callable[[], Any]


class ServerDiscovery:
    """The address function and the name resolution each have `connect_timeout` seconds."""

    def __init__(
        self, reactor: Reactor, dispatcher: Dispatcher, config: ClientConfig, servers: Servers
    ) -> None:
        self._reactor = reactor
        self._dispatcher = dispatcher
        self._servers = servers
        self._timeout = normalize_timeout("connect_timeout", config.connect_timeout)
        self._resolver = NameResolver(reactor) if config.resolve_all else None

    async def fetch_targets(self) -> list[Target]:
        targets, resolver = self._servers, self._resolver
        if isinstance(targets, AddressFunction):
            targets = await self._call_address_function(targets.function)
        assert isinstance(targets, list)
        return await resolver.expand_names(targets, self._timeout) if resolver else targets

    async def _call_address_function(self, function: Callable[[], Any]) -> list[Target]:
        reactor, timeout, changed = self._reactor, self._timeout, WaitQueue(self._reactor)
        results: list[list[Target] | Exception] = []

        async def call_function(_: Task) -> None:
            try:
                with enter_hook(self._dispatcher):
                    addresses = await reactor.run_user_code(function)
                results.append(parse_targets(addresses, is_from_function=True))
            except Exception as error:
                results.append(error)
            changed.wake_all()

        task = reactor.spawn(call_function)
        try:
            if not await changed.wait_until(lambda: results, reactor.now() + timeout):
                raise ConnectFailed(f"the pool's address function timed out after {timeout:g} s")
        finally:
            task.cancel()
        if isinstance(results[0], Exception):
            raise results[0]
        return results[0]
