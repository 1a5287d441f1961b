"""TLS over any transport, in memory buffers."""

import contextlib
import ssl
from collections.abc import Buffer
from enum import Enum, auto
from typing import Any, Final

from ..protocol.interfaces import SEND_EOF, Transport, TransportListener
from .decorator import TransportDecorator
from .interface import Reactor
from .socket_transport import coalesce_buffers
from .waiting import WaitQueue

_RECORD_SIZE: Final = 16 * 1024
_RECORD_HEADER_SIZE: Final = 5
#: OpenSSL's buffer keeps the size of the largest write.
MAX_TLS_WRITE: Final = 256 * 1024
_ALERT_TIMEOUT: Final = 1.0
_ACCEPTANCE_TIMEOUT: Final = 0.5
# ChangeCipherSpec and Finished. A longer last flight in TLS 1.3 answers a CertificateRequest.
_MAX_ANONYMOUS_FLIGHT_SIZE: Final = 80
# OpenSSL sends no alert to a client that does not speak TLS at all.
_UNEXPECTED_MESSAGE_ALERT: Final = b"\x15\x03\x03\x00\x02\x02\x0a"


class _State(Enum):
    HANDSHAKE = auto()
    READY = auto()  # The handshake is complete, and `start` has not been called.
    OPEN = auto()
    SHUTTING_DOWN = auto()  # close_notify is queued; the transport's EOF follows it.
    FAILED = auto()  # The handshake's alert is queued; input is discarded.
    CLOSED = auto()


class TlsTransport(TransportDecorator):
    """The server's end if `server_hostname` is None. Await `perform_handshake` before `start`."""

    def __init__(
        self,
        reactor: Reactor,
        inner: Transport,
        context: ssl.SSLContext,
        server_hostname: str | None,
    ) -> None:
        super().__init__(inner)
        self._reactor = reactor
        self._context = context
        self._server_hostname = server_hostname
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._plaintext: list[Any] = []  # Pulled, and not yet encrypted.
        self._received: list[bytes] = []  # Decrypted, and held while reading is paused.
        self._partial_header, self._missing_size = b"", 0  # Of the record that is arriving.
        self._is_paused = self._is_input_ended = self._has_close_notify = False
        self._is_end_reported = self._awaits_acceptance = False
        self._state = _State.HANDSHAKE
        self._start_time = reactor.now()
        self._close_notify_size = 0
        self._changed = WaitQueue(reactor)
        self._error: Exception | None = None

    async def perform_handshake(self) -> dict[str, Any] | None:
        """Return the peer's verified certificate, if it sent one. A failure closes `inner`."""
        hostname = self._server_hostname
        try:
            self._tls = self._context.wrap_bio(
                self._incoming, self._outgoing, hostname is None, hostname
            )
            self._inner.start(self)
            await self._changed.wait_until(lambda: self._state is not _State.HANDSHAKE)
            if self._error is not None:
                # Without the alert, a refused certificate would look like an outage to the peer.
                deadline = self._reactor.now() + _ALERT_TIMEOUT
                await self._changed.wait_until(lambda: self._state is _State.CLOSED, deadline)
                raise self._error
            return self._tls.getpeercert() or None
        except BaseException:
            self.close()
            raise

    async def wait_for_acceptance(self) -> None:
        """Raise if the server rejects this client's certificate. A failure closes `inner`.

        In TLS 1.3 that alert follows the client's handshake. Acceptance has no message of its own,
        but most servers then send a session ticket.
        """
        now = self._reactor.now()
        deadline = now + _ACCEPTANCE_TIMEOUT + 2 * (now - self._start_time)
        try:
            await self._changed.wait_until(lambda: not self._awaits_acceptance, deadline)
            if self._error is not None and not self._received:
                raise self._error
        except BaseException:
            self.close()
            raise

    def start(self, listener: TransportListener) -> None:
        self._listener = listener
        if self._state is _State.CLOSED:
            listener.connection_lost(self._error)
            return
        self._state = _State.OPEN
        self.set_reading_paused(False)
        listener.connection_made(self)

    def set_reading_paused(self, is_paused: bool) -> None:
        self._is_paused = is_paused
        self._inner.set_reading_paused(is_paused or self._is_input_ended)
        if not is_paused and (self._received or self._is_input_ended):
            self._reactor.call_soon(self._deliver_input)

    def has_pending_eof(self) -> bool:
        return self._is_input_ended or self._inner.has_pending_eof()

    def get_unacknowledged_size(self) -> int:
        return self._inner.get_unacknowledged_size() - self._close_notify_size

    def close(self, reset: bool = False) -> None:
        state, self._state = self._state, _State.CLOSED
        if state is _State.CLOSED:
            return
        # A server's EOF confirms one-way messages, so it must not hide input that went unread.
        reset = reset or bool(self._received)
        may_notify = self._has_close_notify or self._server_hostname is not None
        if not reset and state in (_State.READY, _State.OPEN):
            if may_notify and self._error is None and not self._plaintext:
                self._queue_close_notify()
            self._inner.flush()  # That, or the alert of a failure.
        self._plaintext, self._received = [], []
        self._incoming.read()
        self._outgoing.read()
        self._inner.close(reset)
        self._changed.wake_all()

    @property
    def is_interactive(self) -> bool:
        return self._state is _State.OPEN and self._listener.is_interactive

    def connection_made(self, transport: Transport) -> None:
        self._continue_handshake()

    def get_buffer(self) -> None:
        return None

    def receive_data(self, data: bytes) -> None:
        if self._state is _State.FAILED:
            return
        self._incoming.write(data)
        self._track_records(data)
        if self._state is _State.HANDSHAKE:
            self._continue_handshake()
        else:
            self._decrypt()

    def receive_eof(self) -> None:
        if self._state in (_State.HANDSHAKE, _State.FAILED):
            self.connection_lost(ssl.SSLEOFError(ssl.SSL_ERROR_EOF, "EOF in the TLS handshake"))
        elif self._partial_header or self._missing_size:
            self._incoming.write_eof()
            self._decrypt()  # It fails, and queues an alert.
        else:
            self._end_input(None)  # Many peers omit close_notify, and frames have their lengths.

    def data_to_send(self) -> list[Buffer]:
        if self._state is _State.OPEN and not self._outgoing.pending:
            parts = self._plaintext or self._listener.data_to_send()
            if parts is SEND_EOF:
                self._state = _State.SHUTTING_DOWN
                self._queue_close_notify()
            elif parts and self._state is _State.OPEN:
                self._encrypt(coalesce_buffers(parts))
        if self._outgoing.pending:
            return [self._outgoing.read()]
        return SEND_EOF if self._state in (_State.SHUTTING_DOWN, _State.FAILED) else []

    def eof_sent(self, is_half_closed: bool) -> None:
        if self._has_listener():
            self._listener.eof_sent(is_half_closed)
        elif self._server_hostname is not None:
            self.close()  # A server reads on, since unread input would reset the connection.

    def write_failed(self, error: Exception) -> None:
        if self._has_listener():
            self._listener.write_failed(error)
        elif self._state is not _State.READY:  # Otherwise reading finds the reason.
            self.connection_lost(error)

    def connection_lost(self, error: Exception | None) -> None:
        if self._has_listener() or self._state is _State.READY:
            self._end_input(error or ConnectionAbortedError("the transport was closed"))
        else:
            self._error = self._error or error
            self.close()

    def _has_listener(self) -> bool:
        return self._state is _State.OPEN or self._state is _State.SHUTTING_DOWN

    def _continue_handshake(self) -> None:
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            self._state, self._error = _State.FAILED, error
            if self._server_hostname is None and not self._outgoing.pending:
                self._outgoing.write(_UNEXPECTED_MESSAGE_ALERT)
        else:
            self._state = _State.READY
            self._awaits_acceptance = (
                self._tls.version() == "TLSv1.3"
                and self._outgoing.pending > _MAX_ANONYMOUS_FLIGHT_SIZE
            )
        self._inner.flush()
        if self._state is _State.READY and self._incoming.pending:
            self._decrypt()
        self._changed.wake_all()

    def _queue_close_notify(self) -> None:
        with contextlib.suppress(ssl.SSLError):  # It also tries to read the peer's alert.
            self._tls.unwrap()
        self._close_notify_size = self._outgoing.pending

    def _track_records(self, data: bytes) -> None:
        """OpenSSL does not report whether it holds a part of a record."""
        data, offset = self._partial_header + data, self._missing_size
        size = len(data)
        while offset + _RECORD_HEADER_SIZE <= size:
            offset += _RECORD_HEADER_SIZE + (data[offset + 3] << 8 | data[offset + 4])
        self._partial_header = data[offset:]
        self._missing_size = offset - size if offset > size else 0

    def _encrypt(self, parts: list[Any]) -> None:
        self._plaintext = parts
        try:
            while parts and self._outgoing.pending < MAX_TLS_WRITE:
                view = memoryview(parts[0])
                written_size = self._tls.write(view[:MAX_TLS_WRITE])
                parts[:1] = [view[written_size:]] if written_size < len(view) else []
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            self._listener.connection_lost(error)

    def _decrypt(self) -> None:
        """Read every complete record even while paused: `unwrap` fails if it finds one."""
        try:
            while record := self._tls.read(_RECORD_SIZE):
                self._received.append(record)
                if not self._incoming.pending:
                    break
            else:
                self._has_close_notify = True
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLZeroReturnError:
            self._has_close_notify = True
        except ssl.SSLError as error:
            self._error = error.with_traceback(None)
        if self._has_close_notify or self._error is not None:
            self._end_input(None)
            return
        self._deliver_input()
        if self._outgoing.pending or self._plaintext:
            self._inner.schedule_flush()

    def _end_input(self, error: Exception | None) -> None:
        self._is_input_ended, self._error = True, self._error or error
        self._inner.set_reading_paused(True)
        self._deliver_input()

    def _deliver_input(self) -> None:
        """As from a socket, a paused listener gets neither the data nor the EOF behind it."""
        if self._state is _State.READY:
            if self._is_input_ended or not (self._partial_header or self._missing_size):
                self._awaits_acceptance = False
                self._changed.wake_all()
            if self._received:
                self._inner.set_reading_paused(True)
            return
        if self._received and not self._is_paused:
            data, self._received = b"".join(self._received), []
            self._listener.receive_data(data)
        if self._is_input_ended and self._has_listener():
            if self._is_paused or self._is_end_reported:
                return
            self._is_end_reported = True
            if self._error is None:
                self._listener.receive_eof()
            else:
                self._listener.connection_lost(self._error)
