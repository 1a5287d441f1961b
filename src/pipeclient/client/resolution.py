"""`resolve_all`: a pool's names, each replaced by all of its addresses."""

from collections.abc import Sequence
from functools import partial

from ..errors import format_error
from ..reactor.address import Address
from ..reactor.connecting import resolve_all_addresses
from ..reactor.interface import Reactor, Task
from ..reactor.waiting import WaitQueue
from .channel import Target
from .dispatcher import log


class NameResolver:
    """A name whose lookup fails keeps its last addresses.

    One that has never resolved stands for itself, so its channel reports the error and retries.
    """

    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._addresses: dict[Target, Sequence[Target]] = {}

    async def expand_names(self, targets: list[Target], timeout: float) -> list[Target]:
        names = [each for each in dict.fromkeys(targets) if isinstance(each, Address) and each.port]
        results: dict[Address, list[Address] | Exception] = {}
        changed = WaitQueue(self._reactor)

        async def resolve_name(name: Address, _: Task) -> None:
            try:
                results[name] = await resolve_all_addresses(self._reactor, name)
            except Exception as error:
                results[name] = error
            changed.wake_all()

        deadline = self._reactor.now() + timeout
        tasks = [self._reactor.spawn(partial(resolve_name, name)) for name in names]
        try:
            await changed.wait_until(lambda: len(results) == len(names), deadline)
        finally:
            for task in tasks:
                task.cancel()
        previous, self._addresses = self._addresses, {}
        for name in names:
            result = results.get(name, TimeoutError(f"timed out after {timeout:g} s"))
            if not isinstance(result, Exception):
                self._addresses[name] = result
            elif name in previous:
                log.warning("keeping the addresses of %s: %s", name, format_error(result))
                self._addresses[name] = previous[name]
        return [each for target in targets for each in self._addresses.get(target) or [target]]
