"""What a stub has received: written on its thread, and read or awaited on the test's."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from math import inf
from typing import Final

from pipeclient.limits import validate_count, validate_duration
from pipeclient.message import Message, MessageType, format_type
from pipeclient.reactor.interface import Reactor, Task
from pipeclient.reactor.selection import create_reactor, get_running_loop
from pipeclient.reactor.waiting import WaitQueue

from ..request import Request

_MAX_LISTED_REQUESTS: Final = 20
_YIELD_COUNT: Final = 8


async def yield_to_scheduler(reactor: Reactor) -> None:
    """Yield until the server has accepted a new client, or run a handler that never waits."""
    for _ in range(_YIELD_COUNT):
        await reactor.yield_control()


class RequestRecorder:
    def __init__(self) -> None:
        self.last_arrival_time = -inf  # By `time.monotonic`.
        self._lock = threading.Lock()
        self._requests: list[Request] = []
        self._uploads: list[tuple[MessageType, list[Message]]] = []
        self._counts = Counter[MessageType | None]()  # As the waiters know them; all under None.
        self._waiters: dict[Callable[[], object], tuple[int, MessageType | None]] = {}
        self._first_crash: tuple[str, BaseException] | None = None
        self._crash_count = 0

    def record_request(self, request: Request) -> None:
        self.last_arrival_time = time.monotonic()
        with self._lock:
            if len(self._requests) == self._counts[None]:
                reactor = request.session.reactor
                reactor.spawn(partial(self._notify_waiters, reactor))
            self._requests.append(request)

    def get_requests(self, type: MessageType | None = None) -> list[Request]:
        with self._lock:
            return [request for request in self._requests if type in (None, request.type)]

    def record_upload(self, request: Request, items: list[Message]) -> None:
        with self._lock:
            self._uploads.append((request.type, items))

    def get_uploads(self, type: MessageType | None) -> list[list[Message]]:
        with self._lock:
            return [list(items) for each, items in self._uploads if type in (None, each)]

    def wait_blocking(self, count: int, type: MessageType | None, timeout: float) -> list[Request]:
        __tracebackhide__ = True
        event = threading.Event()
        with self._register_waiter(count, type, timeout, event.set):
            event.wait(min(timeout, threading.TIMEOUT_MAX))
        advice = "\nwait_for blocks this test's event loop: use `await stub.arrived(...)`"
        return self._require_request_count(
            count, type, timeout, advice if get_running_loop() else ""
        )

    async def wait_async(
        self, count: int, type: MessageType | None, timeout: float
    ) -> list[Request]:
        __tracebackhide__ = True
        reactor = create_reactor()
        arrived = WaitQueue(reactor)
        wake = partial(reactor.call_soon_threadsafe, arrived.wake_all)
        try:
            with self._register_waiter(count, type, timeout, wake):
                await arrived.wait(reactor.now() + timeout)
        finally:
            reactor.close()
        return self._require_request_count(count, type, timeout)

    def record_crash(self, source: str, error: BaseException) -> None:
        with self._lock:
            self._first_crash = self._first_crash or (source, error)
            self._crash_count += 1

    def raise_crash(self) -> None:
        __tracebackhide__ = True
        with self._lock:
            crash, self._first_crash = self._first_crash, None
            count, self._crash_count = self._crash_count, 0
        if crash is not None:
            source, error = crash
            others = f"; the log has {count - 1} more" if count > 1 else ""
            error.add_note(f"Raised on the stub server, in {source}{others}.")
            raise error

    async def _notify_waiters(self, reactor: Reactor, _: Task) -> None:
        """Wake the test a little late, or its next step would race with the handlers."""
        while new_requests := self._requests[self._counts[None] :]:
            try:
                await yield_to_scheduler(reactor)
            except BaseException:  # The stub is stopping, and no later task would count these.
                new_requests = self._requests[self._counts[None] :]
                raise
            finally:
                with self._lock:
                    self._counts.update(request.type for request in new_requests)
                    self._counts[None] += len(new_requests)
                    self._wake_waiters()

    @contextmanager
    def _register_waiter(
        self, count: int, type: MessageType | None, timeout: float, wake: Callable[[], object]
    ) -> Iterator[None]:
        validate_count("count", count, minimum=0)
        validate_duration("timeout", timeout)
        with self._lock:
            self._waiters[wake] = count, type
            self._wake_waiters()
        try:
            yield
        finally:
            with self._lock:
                self._waiters.pop(wake, None)

    def _wake_waiters(self) -> None:
        for wake, (count, type) in list(self._waiters.items()):
            if self._counts[type] >= count:
                del self._waiters[wake]
                wake()

    def _require_request_count(
        self, count: int, type: MessageType | None, timeout: float, advice: str = ""
    ) -> list[Request]:
        __tracebackhide__ = True
        matching = self.get_requests(type)
        if len(matching) >= count:
            return matching
        requests = self.get_requests()
        of_type = "" if type is None else f" of type {format_type(type)}"
        lines = [
            f"{len(matching)} of {count} requests{of_type} arrived within {timeout:g} s; "
            + ("the stub has received:" if requests else "the stub has received nothing")
        ]
        if len(requests) > _MAX_LISTED_REQUESTS:
            lines.append(f"({len(requests) - _MAX_LISTED_REQUESTS} earlier ones)")
        lines += map(repr, requests[-_MAX_LISTED_REQUESTS:])
        raise TimeoutError("\n  ".join(lines) + advice)
