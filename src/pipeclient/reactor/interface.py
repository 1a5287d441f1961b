"""What the client and the server need from a backend."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from contextvars import Context
from typing import Any, Final, Protocol
lazy from inspect import isawaitable

from ..protocol.interfaces import Timer
from .inheritance import deadline_source

type Callback = Callable[[], object]
#: Returns None if nothing was readable, and True to have the socket polled for `SPIN_SECONDS`.
type ReadCallback = Callable[[], bool | None]
type TaskFunction = Callable[[Task], Coroutine[Any, Any, object]]

SPIN_SECONDS: Final = 0.0002  # Long enough for a sleeping peer to wake, even on a busy host.
MAX_SPIN_COUNT: Final = 256  # Ends the polling even where a user's test has frozen the clock.

#: Functions with their Ctrl-C protection, which the trio backend applies when it starts.
interrupt_protection: Final[list[tuple[Any, bool]]] = []


def defer_interrupts[F](function: F) -> F:
    """Mark a function in which trio must defer Ctrl-C, since it updates shared state."""
    interrupt_protection.append((function, True))
    return function


def allow_interrupts[F](function: F) -> F:
    """Mark a function that calls user code, which may block for long."""
    interrupt_protection.append((function, False))
    return function


class Socket(Protocol):
    def fileno(self) -> int: ...
    def close(self) -> None: ...


class Waiter(Protocol):
    """Suspends one task at a time, and can be reused.

    A `wake` while no task waits has no effect, so check the condition before each `wait`.

    Attributes:
        suspended: The backend's handle on the waiting task; None if there is none.
    """

    suspended: Any

    def wait(
        self, on_cancel: Callable[[Any], object] | None = None, argument: object = None
    ) -> Awaitable[object]:
        """Wait for `wake`. If the wait raises instead, `on_cancel(argument)` is called first."""

    def wait_once(self, on_cancel: Callable[[Any], object], argument: object) -> Awaitable[object]:
        """A cheaper `wait`, after whose exception the caller cancels and drops the waiter."""

    def wake(self, _: object = None) -> None:
        """Resume the waiting task. The unused parameter lets this serve as a callback."""


class Task(ABC):
    """A running `TaskFunction`. It always starts, even if it is cancelled first.

    Attributes:
        is_reusable: Unrelated user code may follow user code that has waited in this task.
    """

    is_cancelled = False
    is_reusable = False

    @abstractmethod
    def cancel(self) -> None: ...

    def has_user_scopes(self) -> bool:
        """Return whether user code, such as a suspended generator, has a cancel scope open."""
        return False

    def shield_from_user_scopes(self) -> AbstractContextManager[object]:
        """Only `cancel` interrupts the block, which may then end without an exception."""
        return nullcontext()

    def detach_leaks(self) -> bool:
        """Return whether user code left a cancel scope open. The task must then end at once."""
        return False


class Reactor(ABC):
    """A `Scheduler` that also watches sockets and runs tasks.

    Attributes:
        now: Returns the loop's time, on any thread.
        check_cancelled: Raises if the task is already cancelled; None where that cannot be.
        is_threaded: I/O continues while user code blocks, and callers are threads.
        create_waiter: Returns a new `Waiter`.
    """

    now: Callable[[], float]
    check_cancelled: Callable[[], Awaitable[None]] | None = None
    is_threaded = False
    create_waiter: Callable[[], Waiter]

    @abstractmethod
    def call_soon(self, callback: Callback) -> None: ...

    @abstractmethod
    def call_soon_threadsafe(self, callback: Callback) -> None:
        """`call_soon` for any thread or finalizer. It has no effect once the loop has ended."""

    @abstractmethod
    def call_at(self, deadline: float, callback: Callback) -> Timer: ...

    @abstractmethod
    def set_reader(self, sock: Socket, callback: ReadCallback | None) -> None: ...

    @abstractmethod
    def set_writer(self, sock: Socket, callback: Callback | None) -> None: ...

    def close_socket(self, sock: Socket) -> None:
        if sock.fileno() != -1:
            self.set_reader(sock, None)
            self.set_writer(sock, None)
            sock.close()

    @abstractmethod
    async def resolve_host(self, host: str, port: int, socket_type: int) -> list[Any]:
        """Return the result of `getaddrinfo`."""

    @abstractmethod
    def spawn(
        self, function: TaskFunction, context: Context | None = None, isolate: bool = False
    ) -> Task:
        """Run `function` in a copy of `context`. With `isolate` it may call `detach_leaks`."""

    @abstractmethod
    def close(self) -> None:
        """Cancel all tasks and timers."""

    @abstractmethod
    def yield_control(self) -> Awaitable[object]:
        """Let other tasks run. Under trio this never raises `Cancelled`."""

    async def checkpoint(self) -> None:
        """Let other tasks run, and raise if this task is cancelled."""
        await self.yield_control()

    def shield(self) -> AbstractContextManager[object]:
        """Return a block in which an earlier cancellation is not raised again."""
        return nullcontext()

    def is_shielded(self) -> bool:
        """Whether user code has shielded the current task from its handler's cancellation."""
        return False

    def limit_timeout(self, timeout: float) -> float:
        """Return `timeout`, or the remaining time of the async handler that runs this code."""
        source = deadline_source.get()
        if source is None or self.is_threaded or self.is_shielded():
            return timeout
        return min(timeout, source.get_inherited_timeout())

    @abstractmethod
    def is_cancellation(self, error: BaseException) -> bool: ...

    def request_iteration(self) -> None:  # noqa: B027 - only a loop that can stand by needs it
        """Have the loop read promptly although no caller will wait for the reply."""

    def is_own_task(self) -> bool:
        """Whether a task of this reactor may be waiting for the current task."""
        return True

    @allow_interrupts
    def call_user_code(self, function: Callable[[Any], Any], argument: object) -> Any:
        return function(argument)

    @allow_interrupts
    async def run_user_code(self, function: Callable[..., Any], *args: object) -> Any:
        """Call a function that may be plain or async."""
        result = function(*args)
        return await result if result is not None and isawaitable(result) else result

    def iterate_user_code[T](self, items: Iterable[T]) -> Iterator[T]:
        if is_builtin_sequence(items):
            return iter(items)
        return self._iterate_items(self.call_user_code(iter, items))

    def _iterate_items[T](self, items: Iterator[T]) -> Iterator[T]:
        while True:
            try:
                yield self.call_user_code(next, items)
            except StopIteration:
                return


def is_builtin_sequence(items: object) -> bool:
    """Whether iterating over `items` runs no user code."""
    return type(items) in (list, tuple, range)
