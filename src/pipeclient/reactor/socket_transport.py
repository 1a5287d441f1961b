"""Transports over non-blocking sockets, for every backend."""

import contextlib
import errno
import select
import socket
import struct
import sys
from enum import Enum, auto
from time import perf_counter
from typing import Any, Final, Protocol, cast

from ..compilation import mypyc_attr
from ..protocol.interfaces import SEND_EOF, TransportListener
from .interface import SPIN_SECONDS, Reactor, Socket

if sys.platform == "linux":
    import fcntl
    import termios

# Under glibc's threshold for mmap, which would cost page faults on every read.
READ_SIZE: Final = 96 * 1024
DATAGRAMS_PER_READ: Final = 64
_ZERO_COPY_THRESHOLD: Final = 32 * 1024
_MAX_SPIN_BACKOFF: Final = 1024
# After this long without a read, the loop may have been stopped while the peer closed.
_STALE_SECONDS: Final = 1.0
_MIN_DATAGRAM_SEND_BUFFER: Final = 128 * 1024
# Other errors, such as a refused port, concern every datagram to that address.
_SINGLE_DATAGRAM_ERRORS: Final = (errno.EMSGSIZE, errno.ENOBUFS, errno.ENOMEM, errno.EPERM)
_NO_LINGER: Final = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)


class WriteState(Enum):
    IDLE = auto()
    SCHEDULED = auto()  # A flush callback is queued.
    WRITING = auto()
    BLOCKED = auto()  # The socket's buffer is full.
    ENDED = auto()


# Globals avoid the cost of looking a member up for each write.
_IDLE, _SCHEDULED, _WRITING, _BLOCKED, _ENDED = WriteState


@mypyc_attr(allow_interpreted_subclasses=True)
class SocketTransport:
    """A stream socket. After a fast exchange it asks the backend to poll before it sleeps.

    Sleeping and waking costs more time, and more CPU, than a nearby peer takes to answer. Each
    miss halves how often it asks.
    """

    def __init__(self, reactor: Reactor, sock: socket.socket) -> None:
        sock.setblocking(False)
        self._reactor = reactor
        self._socket = self._write_socket = sock  # They differ for a pair of pipes.
        self._listener: TransportListener | None = None
        self._write_state = _IDLE
        self._unsent: list[Any] = []
        self._is_reading = self._is_input_ended = self._is_spinning = False
        self._last_read_time = perf_counter()
        self._spins_to_skip = self._spin_backoff = self._block_count = 0

    def start(self, listener: TransportListener) -> None:
        self._listener = listener
        self.set_reading_paused(False)
        listener.connection_made(self)

    def set_reading_paused(self, is_paused: bool) -> None:
        is_reading = not (is_paused or self._is_input_ended)
        if is_reading != self._is_reading:
            self._is_reading = is_reading
            self._reactor.set_reader(self._socket, self._read if is_reading else None)

    def flush(self) -> None:
        if self._write_state is _IDLE or self._write_state is _SCHEDULED:
            self._write()

    def schedule_flush(self) -> None:
        if self._write_state is _IDLE:
            self._write_state = _SCHEDULED
            self._reactor.call_soon(self.flush)

    def get_write_progress(self) -> object:
        is_blocked = self._write_state is _BLOCKED
        return (self._block_count, self.get_unacknowledged_size()) if is_blocked else None

    def has_pending_eof(self) -> bool:
        return has_pending_eof(self._socket)

    def get_unacknowledged_size(self) -> int:
        return get_unacknowledged_size(self._socket)

    def close(self, reset: bool = False) -> None:
        self._listener, self._unsent, self._write_state = None, [], _ENDED
        self._is_reading, self._is_input_ended = False, True
        if reset:
            with contextlib.suppress(OSError):  # The peer may have reset it first.
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
        self._reactor.close_socket(self._socket)

    def _read(self) -> bool | None:
        listener, now = self._listener, perf_counter()
        assert listener is not None
        if not self._receive(listener):
            return None
        elapsed, self._last_read_time = now - self._last_read_time, now
        if elapsed > _STALE_SECONDS and self._is_reading:
            self._receive(listener)  # Finds an EOF behind old data before a call is written.
        if self._is_spinning:
            if elapsed < 1.25 * SPIN_SECONDS:
                self._spin_backoff //= 2
            else:
                self._spin_backoff = min(2 * self._spin_backoff + 1, _MAX_SPIN_BACKOFF)
                self._spins_to_skip = self._spin_backoff
        is_spinning = elapsed < 2 * SPIN_SECONDS and listener.is_interactive
        if is_spinning and self._spins_to_skip:
            self._spins_to_skip -= 1
            is_spinning = False
        self._is_spinning = is_spinning
        return is_spinning

    def _receive(self, listener: TransportListener) -> bool:
        """Return False if nothing was readable."""
        data, view, has_read = b"", listener.get_buffer(), False
        while True:
            try:
                if view is None:
                    byte_count = len(data := self._socket.recv(READ_SIZE))
                else:
                    with view:
                        byte_count = self._socket.recv_into(view)
            except BlockingIOError:
                return has_read
            except OSError as error:
                listener.connection_lost(error)
                return True
            if not byte_count:
                self._is_input_ended = True
                self.set_reading_paused(True)
                self._report_eof(listener)
            elif view is None:
                listener.receive_data(data)
            else:
                listener.commit_buffer(byte_count)
            # The rest of a large body has usually arrived with its start.
            if byte_count < 1024 or not self._is_reading or (view := listener.get_buffer()) is None:
                return True
            has_read = True

    def _report_eof(self, listener: TransportListener) -> None:
        listener.receive_eof()

    def _write(self) -> None:
        listener, parts = self._listener, self._unsent
        assert listener is not None
        if self._write_state is _BLOCKED:
            self._unsent = []
        was_blocked, self._write_state = self._write_state is _BLOCKED, _WRITING
        while parts or (parts := listener.data_to_send()):
            if self._write_state is _ENDED:
                return
            try:
                parts = self._send_eof() if parts is SEND_EOF else self._send(parts)
            except OSError as error:
                self._end_writing()
                listener.write_failed(error)
            if self._write_state is _ENDED:
                return
            if parts:
                self._unsent, self._write_state = parts, _BLOCKED
                self._block_count += 1
                if not was_blocked:
                    self._reactor.set_writer(self._write_socket, self._write)
                return
        if self._write_state is _WRITING:
            self._write_state = _IDLE
            if was_blocked:
                self._reactor.set_writer(self._write_socket, None)

    def _send(self, parts: list[Any]) -> list[Any]:
        """Return what the socket did not take."""
        parts = coalesce_buffers(parts)
        try:
            if sys.platform != "win32" and len(parts) > 1:
                sent_size = self._write_socket.sendmsg(parts)
            else:
                sent_size = self._write_socket.send(parts[0])
        except BlockingIOError:
            return parts
        while parts and sent_size >= len(parts[0]):
            sent_size -= len(parts.pop(0))
        if sent_size:
            parts[0] = memoryview(parts[0])[sent_size:]
        return parts

    def _send_eof(self) -> list[Any]:
        is_stream = self._socket.type == socket.SOCK_STREAM
        if is_stream:
            self._socket.shutdown(socket.SHUT_WR)
        self._end_writing()
        assert self._listener is not None
        self._listener.eof_sent(is_stream)
        return []

    def _end_writing(self) -> None:
        self._write_state = _ENDED
        self._reactor.set_writer(self._write_socket, None)


class _DatagramListener(Protocol):
    def datagram_failed(self, index: int, error: OSError) -> None:
        """One datagram of the last batch was not sent. `index` is negative: from the end."""


class DatagramTransport(SocketTransport):
    """A connected UDP socket."""

    def __init__(self, reactor: Reactor, sock: socket.socket) -> None:
        super().__init__(reactor, sock)
        allow_large_datagrams(sock)

    def _read(self) -> bool | None:
        listener, datagrams, failure = self._listener, [], None
        assert listener is not None
        try:
            for _ in range(DATAGRAMS_PER_READ):
                datagrams.append(self._socket.recv(READ_SIZE))
        except BlockingIOError:
            pass
        except OSError as error:
            # EMSGSIZE reports a router's ICMP message: one datagram was lost.
            failure = None if error.errno == errno.EMSGSIZE else error
        listener.receive_datagrams(datagrams)
        if failure is not None:
            listener.connection_lost(failure)
        return False

    def _send(self, parts: list[Any]) -> list[Any]:
        for index, datagram in enumerate(parts):
            try:
                try:
                    self._socket.send(datagram)
                except OSError as error:
                    if error.errno != errno.EMSGSIZE:
                        raise
                    self._socket.send(datagram)  # That may have been an earlier one's ICMP error.
            except BlockingIOError:
                return parts[index:]
            except OSError as error:
                if error.errno not in _SINGLE_DATAGRAM_ERRORS:
                    raise
                cast("_DatagramListener", self._listener).datagram_failed(index - len(parts), error)
                if self._write_state is _ENDED:
                    break
        return []


def allow_large_datagrams(sock: socket.socket) -> None:
    """macOS and the BSDs send no datagram over SO_SNDBUF, which is 9,216 bytes by default."""
    with contextlib.suppress(OSError):
        if sock.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) < _MIN_DATAGRAM_SEND_BUFFER:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _MIN_DATAGRAM_SEND_BUFFER)


def coalesce_buffers(parts: list[Any]) -> list[Any]:
    """Join `parts`, except for a large last one, which is not worth copying."""
    if len(parts) == 1:
        return parts
    if len(parts[-1]) < _ZERO_COPY_THRESHOLD:
        return [b"".join(parts)]
    return [b"".join(parts[:-1]), parts[-1]]


def has_pending_eof(sock: Socket) -> bool:
    if sys.platform != "win32" and sock.fileno() != -1:
        poller = select.poll()
        poller.register(sock.fileno(), getattr(select, "POLLRDHUP", select.POLLHUP))
        return bool(poller.poll(0))
    return False


def get_unacknowledged_size(sock: Any) -> int:
    """Only Linux reports this."""
    if sys.platform == "linux" and sock.family != socket.AF_UNIX:
        with contextlib.suppress(OSError, ValueError):
            count = fcntl.ioctl(sock.fileno(), termios.TIOCOUTQ, bytes(4))
            return int.from_bytes(count, sys.byteorder) - 1  # Our FIN counts as one byte.
    return 0
