"""What the state machines need from a backend, and what a transport reports to them."""

from collections.abc import Buffer, Callable
from typing import Final, Protocol

#: Returned by `data_to_send`, and compared by identity: close the sending half.
SEND_EOF: Final[list[Buffer]] = [b""]


class Timer(Protocol):
    def cancel(self) -> None: ...


class Scheduler(Protocol):
    """A clock and its timers. Callbacks run one at a time, never inside the scheduling call."""

    @property
    def now(self) -> Callable[[], float]: ...

    def call_soon(self, callback: Callable[[], object]) -> None: ...

    def call_at(self, deadline: float, callback: Callable[[], object]) -> Timer: ...


class Transport(Protocol):
    """Moves bytes. It pulls from its listener only when it has nothing left unsent."""

    def start(self, listener: TransportListener) -> None:
        """Call `connection_made`, and begin to read."""

    def flush(self) -> None:
        """Pull and write now if that is possible, and otherwise soon."""

    def schedule_flush(self) -> None:
        """Pull soon, after the other runnable tasks have queued their frames."""

    def set_reading_paused(self, is_paused: bool) -> None: ...

    def get_write_progress(self) -> object:
        """Return a value that changes as the peer reads; None if no write is blocked."""

    def has_pending_eof(self) -> bool:
        """Whether the peer's EOF is known to have arrived, although it has not been read."""

    def get_unacknowledged_size(self) -> int:
        """Return how many written bytes are known not to have reached the peer."""

    def close(self, reset: bool = False) -> None:
        """Close now, and call the listener no more. With `reset`, TCP sends RST."""


class TransportListener(Protocol):
    """None of these methods raises or waits."""

    @property
    def is_interactive(self) -> bool:
        """Whether the last read held exactly one message, as in a call-and-reply exchange."""

    def connection_made(self, transport: Transport) -> None: ...

    def receive_data(self, data: bytes) -> None: ...

    def receive_datagrams(self, datagrams: list[bytes]) -> None: ...

    def get_buffer(self) -> memoryview | None:
        """Return where the next bytes of a large body belong, so that they need no copy."""

    def commit_buffer(self, byte_count: int) -> None:
        """`byte_count` bytes were read into the view from `get_buffer`, which is now released."""

    def receive_eof(self) -> None: ...

    def data_to_send(self) -> list[Buffer]:
        """Return buffers, of which only the last can be large; or datagrams; or `SEND_EOF`.

        The calls in them may have run from now on.
        """

    def eof_sent(self, is_half_closed: bool) -> None:
        """`SEND_EOF` is done. `is_half_closed` is False if the transport has no half-close."""

    def write_failed(self, error: Exception) -> None:
        """Nothing more can be written. What the peer has sent may still be readable."""

    def connection_lost(self, error: Exception | None) -> None: ...
