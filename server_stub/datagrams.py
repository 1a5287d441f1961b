"""Serving a UDP socket: a session for each recent sender, within fixed bounds."""

import errno
import socket
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextvars import copy_context
from functools import partial
from typing import Any, Final

from pipeclient.errors import ErrorCode, PipeError, ProtocolError
from pipeclient.protocol.incoming import CALL_OVERHEAD
from pipeclient.protocol.interfaces import Timer
from pipeclient.reactor.address import Address
from pipeclient.reactor.socket_transport import DATAGRAMS_PER_READ, READ_SIZE
from pipeclient.wire.frames import MAX_DATAGRAM, NOTIFY, REPLY, REQUEST, Frame
from pipeclient.wire.hello import Hello
from pipeclient.wire.native import create_error_frame
from pipeclient.wire.selection import select_format

from .binding import format_peer_address
from .config import log
from .reply_cache import ReplyCache
from .session import Session
from .state import ServerState
from .wildcard import pin_reply_source

# A sender's address is free to forge, so their number and their work are bounded for the socket.
_MAX_PEERS: Final = 4096
# One datagram may cause a scan of this many peers; all are scanned only at _RECOUNT_INTERVAL.
_MAX_SCAN_COUNT: Final = 64
_RECOUNT_INTERVAL: Final = 0.02


class _DatagramPeer:
    """One sender's share of the socket: the `FrameWriter` of its session."""

    session: Session

    def __init__(
        self,
        send_frames: Callable[[Sequence[Frame]], None],
        remove: Callable[[_DatagramPeer, PipeError | None], None],
        address: Any,
    ) -> None:
        self._send_frames = send_frames
        self._remove = remove
        self.address = address
        self.last_receive_time = 0.0

    def flush(self) -> None:
        while frames := self.session.listener.frames_to_send():
            self._send_frames(frames)

    schedule_flush = flush

    def set_reading_paused(self, is_paused: bool) -> None:
        """UDP has no backpressure: what is past the limits is refused."""

    def close_with_error(self, error: PipeError, code: int | None = None) -> None:
        self._remove(self, error)

    def start_shutdown(
        self, timeout: float, last_frame: Frame | None = None, wait_for_peer: bool = True
    ) -> None:
        self._remove(self, None)


class DatagramListener:
    def __init__(self, state: ServerState, sock: socket.socket, address: Address) -> None:
        self._state, self._config, self._reactor = state, state.config, state.reactor
        self._socket = sock
        self._datagrams = pin_reply_source(sock)
        self._address = address
        self._wire = select_format(state.config.layout, None, is_server=True, is_datagram=True)
        # Under a layout, a client may reuse an ID as soon as it has the reply.
        has_error_frames = self._wire.capabilities.has_error_frames
        self._reply_cache = ReplyCache(self._reactor) if has_error_frames else None
        self._context = copy_context()
        self._peers: OrderedDict[Any, _DatagramPeer] = OrderedDict()  # The longest idle first.
        self._max_peers = min(state.config.max_connections, _MAX_PEERS)
        self._sessions: set[Session] = set()  # Those of removed peers too, until their work ends.
        self._bytes_since_count = self._dropped_count = 0
        self._last_count_time = 0.0
        self._is_full = False
        self._timer: Timer | None = None
        self._reactor.set_reader(sock, self._read_datagrams)
        self._remove_idle_peers()

    @property
    def is_finished(self) -> bool:
        return not self._sessions

    def start_shutdown(self) -> None:
        self._reactor.set_reader(self._socket, None)
        for peer in list(self._peers.values()):
            peer.session.calls.start_shutdown()

    def abort(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        for peer in list(self._peers.values()):
            self._remove_peer(peer, None)
        for session in self._sessions:
            session.abort()
        if self._reply_cache is not None:
            self._reply_cache.clear()
        self._reactor.close_socket(self._socket)

    def _read_datagrams(self) -> None:
        max_frame = self._config.limits.max_frame
        for _ in range(DATAGRAMS_PER_READ):
            try:
                data, address = self._datagrams.recvfrom(READ_SIZE)
                self._handle_datagram(self._wire.decode_datagram(data, max_frame), address)
            except BlockingIOError:
                break
            except (OSError, ProtocolError) as error:
                self._dropped_count += 1
                log.debug("dropped a datagram (%d so far): %s", self._dropped_count, str(error))

    def _send_frames(self, address: Any, frames: Sequence[Frame]) -> None:
        parts = self._wire.encode_frames(frames)
        for index, frame in enumerate(frames):
            datagram = parts[2 * index] + parts[2 * index + 1]
            if self._reply_cache is not None and frame[0] != NOTIFY:
                self._reply_cache.add_reply(address, frame[1], datagram)
            try:
                self._datagrams.sendto(datagram, address)
            except OSError as error:  # Any other is the same as a loss on the way.
                if error.errno == errno.EMSGSIZE and frame[0] == REPLY:
                    text = f"cannot send a reply of {len(datagram)} bytes: {error}"
                    self._send_error(address, frame, ErrorCode.TOO_LARGE, text)

    def _send_error(self, address: Any, frame: Frame, code: ErrorCode, text: str) -> None:
        if self._wire.capabilities.has_error_frames:
            error = create_error_frame(code, text, MAX_DATAGRAM, id=frame[1], type=frame[3])
            self._send_frames(address, [error])

    def _handle_datagram(self, frame: Frame, address: Any) -> None:
        if frame[0] != REQUEST and frame[0] != NOTIFY:
            raise ProtocolError("it is not a request")
        if self._reply_cache is not None and frame[0] == REQUEST:
            if reply := self._reply_cache.find_reply(address, frame[1]):
                self._datagrams.sendto(reply, address)
                return
            if reply is not None:
                text = "the request is a duplicate, and its reply is no longer stored"
                self._send_error(address, frame, ErrorCode.OVERLOADED, text)
                return
        now = self._reactor.now()
        if self._exceeds_memory_limit(frame[7], now):
            raise ProtocolError("the senders' work together is over max_buffer")
        peer = self._peers.get(address) or self._add_peer(address)
        self._peers.move_to_end(address)
        peer.last_receive_time = now
        peer.session.listener.receive_frames([frame])

    def _exceeds_memory_limit(self, size: int, now: float) -> bool:
        """Recount all peers' work after each sixteenth of the limit has arrived.

        While it is exceeded, recount as often as that is cheap, so as to notice when it has ended.
        """
        limit, sessions = self._config.limits.max_buffer, self._sessions
        self._bytes_since_count += size + CALL_OVERHEAD
        is_cheap = (
            len(sessions) < _MAX_SCAN_COUNT or now > self._last_count_time + _RECOUNT_INTERVAL
        )
        if self._bytes_since_count > limit // 16 or (self._is_full and is_cheap):
            self._bytes_since_count, self._last_count_time = 0, now
            # `max_buffer` bounds messages. The handlers' tasks count only toward `max_memory`.
            self._is_full = sum(each.calls.get_message_memory() for each in sessions) > limit
        return self._is_full

    def _add_peer(self, address: Any) -> _DatagramPeer:
        if len(self._sessions) >= self._max_peers + _MAX_PEERS:
            raise ProtocolError("too many removed senders are still being cleaned up")
        if len(self._peers) >= self._max_peers:
            self._evict_idle_peer()
        config, wire = self._config, self._wire
        peer = _DatagramPeer(partial(self._send_frames, address), self._remove_peer, address)
        decorator = None
        if config.faults is not None:
            decorator = config.faults.create_decorator(self._reactor, wire, config.routes)
        details = format_peer_address(self._address, address), Hello(config.limits, {})
        peer.session = Session(self._state, self._context, wire, peer, decorator, *details)
        self._peers[address] = peer
        self._sessions.add(peer.session)
        peer.session.report_connected()
        return peer

    def _evict_idle_peer(self) -> None:
        for _ in range(_MAX_SCAN_COUNT):
            oldest = next(iter(self._peers.values()))
            if not oldest.session.calls.calls:
                self._remove_peer(oldest, None)
                return
            self._peers.move_to_end(oldest.address)
        raise ProtocolError("there are too many senders")

    def _remove_idle_peers(self) -> None:
        idle_timeout, now = self._config.limits.idle_timeout, self._reactor.now()
        if idle_timeout:
            for peer in list(self._peers.values()):
                if peer.last_receive_time < now - idle_timeout and not peer.session.calls.calls:
                    self._remove_peer(peer, None)
            self._timer = self._reactor.call_at(now + idle_timeout / 4, self._remove_idle_peers)

    def _remove_peer(self, peer: _DatagramPeer, error: PipeError | None) -> None:
        if self._peers.get(peer.address) is peer:
            del self._peers[peer.address]
            session = peer.session
            session.listener.connection_lost(error)
            session.listener.release_buffers()
            session.start_cleanup(partial(self._remove_session, session))

    def _remove_session(self, session: Session) -> None:
        self._sessions.discard(session)
        self._state.changed.wake_all()
