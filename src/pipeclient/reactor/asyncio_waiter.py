"""The asyncio backend's `Waiter`."""

from asyncio import InvalidStateError
from collections.abc import Awaitable, Callable
from typing import Any

type CancelCallback = Callable[[Any], object] | None


class WaiterFactory:
    """`wait` is the backend's coroutine for a reusable wait, since this module is compiled."""

    def __init__(
        self,
        create_future: Callable[[], Any],
        wait: Callable[[AsyncioWaiter, CancelCallback, object], Awaitable[None]],
    ) -> None:
        self.create_future = create_future
        self.wait = wait

    def create_waiter(self) -> AsyncioWaiter:
        return AsyncioWaiter(self)


class AsyncioWaiter:
    __slots__ = ("_factory", "suspended")

    def __init__(self, factory: WaiterFactory) -> None:
        self.suspended: Any = None
        self._factory = factory

    def wait(self, on_cancel: CancelCallback = None, argument: object = None) -> Awaitable[None]:
        return self._factory.wait(self, on_cancel, argument)

    def wait_once(self, on_cancel: CancelCallback, argument: object) -> Any:
        self.suspended = future = self._factory.create_future()
        return future

    def wake(self, _: object = None) -> None:
        future = self.suspended
        if future is not None:
            self.suspended = None
            try:  # noqa: SIM105 - `suppress` would cost more than the wake-up
                future.set_result(None)
            except InvalidStateError, RuntimeError:  # Cancelled, or its loop has closed.
                pass
