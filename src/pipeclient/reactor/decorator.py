"""The base of a transport that wraps another, as TLS and fault injection do."""

from collections.abc import Buffer

from ..protocol.interfaces import Transport, TransportListener


class TransportDecorator:
    """A `Transport` to its listener and a `TransportListener` to `inner`. It forwards all calls."""

    def __init__(self, inner: Transport) -> None:
        self._inner = inner
        self._listener: TransportListener

    def start(self, listener: TransportListener) -> None:
        self._listener = listener
        self._inner.start(self)

    def flush(self) -> None:
        self._inner.flush()

    def schedule_flush(self) -> None:
        self._inner.schedule_flush()

    def set_reading_paused(self, is_paused: bool) -> None:
        self._inner.set_reading_paused(is_paused)

    def get_write_progress(self) -> object:
        return self._inner.get_write_progress()

    def has_pending_eof(self) -> bool:
        return self._inner.has_pending_eof()

    def get_unacknowledged_size(self) -> int:
        return self._inner.get_unacknowledged_size()

    def close(self, reset: bool = False) -> None:
        self._inner.close(reset)

    @property
    def is_interactive(self) -> bool:
        return self._listener.is_interactive

    def connection_made(self, transport: Transport) -> None:
        self._listener.connection_made(self)

    def receive_data(self, data: bytes) -> None:
        self._listener.receive_data(data)

    def receive_datagrams(self, datagrams: list[bytes]) -> None:
        self._listener.receive_datagrams(datagrams)

    def get_buffer(self) -> memoryview | None:
        return self._listener.get_buffer()

    def commit_buffer(self, byte_count: int) -> None:
        self._listener.commit_buffer(byte_count)

    def receive_eof(self) -> None:
        self._listener.receive_eof()

    def data_to_send(self) -> list[Buffer]:
        return self._listener.data_to_send()

    def eof_sent(self, is_half_closed: bool) -> None:
        self._listener.eof_sent(is_half_closed)

    def write_failed(self, error: Exception) -> None:
        self._listener.write_failed(error)

    def connection_lost(self, error: Exception | None) -> None:
        self._listener.connection_lost(error)
