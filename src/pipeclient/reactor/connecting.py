"""From an address to a transport: resolving, connecting and socket options."""

import contextlib
import errno
import os
import socket
import sys
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import chain, zip_longest
from typing import Any, Final
from weakref import WeakSet
lazy import ssl

from ..errors import format_error
from ..protocol.interfaces import Transport
from .address import Address
from .interface import Reactor
from .socket_transport import DatagramTransport, SocketTransport
from .waiting import WaitQueue
lazy from . import child_process, trio_streams
lazy from .tls import TlsTransport

_KEEPALIVE_OPTIONS: Final = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}
_DATAGRAM_BUFFER_BYTES: Final = 4 * 2**20
_CONNECTION_ATTEMPT_DELAY: Final = 0.25  # RFC 8305, section 5.

open_sockets: Final = WeakSet[socket.socket]()


class Connector:
    """Opens transports to one target, and prefers the addresses that have not failed.

    Attributes:
        candidates: The `(family, socket address)` pairs that this attempt has not used.
        address_count: How many addresses the name last resolved to.
    """

    def __init__(self, reactor: Reactor, target: Address | Callable[[], Any]) -> None:
        self._reactor = reactor
        self._target = target
        self.candidates: deque[Any] = deque()
        self.address_count = 0
        self._unanswered: list[Any] = []  # Addresses used without an answer, oldest first.

    def reset_candidates(self) -> None:
        """Make the next `open_transport` resolve the name again."""
        self.candidates = deque()

    def prefer_address(self, socket_address: Any) -> None:
        self._unanswered = [each for each in self._unanswered if each != socket_address]

    async def open_transport(
        self, tls: ssl.SSLContext | None, on_connected: Callable[[Any], None]
    ) -> Transport:
        """Connect to the first candidate that accepts. `on_connected` gets it, before TLS."""
        reactor, target, candidates = self._reactor, self._target, self.candidates
        if not isinstance(target, Address):
            return await trio_streams.open_stream_transport(reactor, target)
        if target.command is not None:
            return child_process.SubprocessTransport(reactor, target.command)
        if not candidates:
            candidates.extend(await self._resolve_candidates(target))
        sock, socket_address = await _connect_first(reactor, candidates, get_socket_type(target))
        self.prefer_address(socket_address)
        self._unanswered.append(socket_address)
        on_connected(socket_address)
        if target.scheme == "udp":
            return DatagramTransport(reactor, sock)
        transport = wrap_socket(reactor, sock)
        if tls is None:
            return transport
        server_name = (target.server_name or target.host).removesuffix(".")
        tls_transport = TlsTransport(reactor, transport, tls, server_name)
        await tls_transport.perform_handshake()
        return tls_transport

    async def _resolve_candidates(self, target: Address) -> list[Any]:
        if target.scheme == "unix":
            if not hasattr(socket, "AF_UNIX"):
                raise OSError("this system has no Unix sockets")
            return [(socket.AF_UNIX, target.host)]
        resolved = await resolve_address(self._reactor, target)
        # UDP does not show which family answers, and IPv4 is more likely to.
        family = socket.AF_INET if target.scheme == "udp" else resolved[0][0]
        preferred = [each for each in resolved if each[0] == family]
        others = [each for each in resolved if each[0] != family]
        self.address_count = len(resolved)
        addresses = {socket_address for _, socket_address in resolved}
        self._unanswered = [each for each in self._unanswered if each in addresses]
        ranks = {socket_address: rank for rank, socket_address in enumerate(self._unanswered)}
        interleaved = filter(None, chain.from_iterable(zip_longest(preferred, others)))
        return sorted(interleaved, key=lambda each: ranks.get(each[1], -1))


def get_socket_type(address: Address) -> int:
    return socket.SOCK_DGRAM if address.scheme == "udp" else socket.SOCK_STREAM


async def resolve_address(reactor: Reactor, address: Address) -> list[Any]:
    """Return the distinct `(family, socket address)` pairs of `address`."""
    socket_type = get_socket_type(address)
    try:  # A numeric host needs no thread.
        entries: list[Any] = socket.getaddrinfo(
            address.host.encode(), address.port, 0, socket_type, 0, socket.AI_NUMERICHOST
        )
    except socket.gaierror:
        entries = []
    entries = entries or await reactor.resolve_host(address.host, address.port, socket_type)
    if not entries:
        raise OSError("the name has no addresses")
    return list(dict.fromkeys((entry[0], entry[4]) for entry in entries))


async def resolve_all_addresses(reactor: Reactor, name: Address) -> list[Address]:
    """Return a numeric `Address` for each address of `name`."""
    server_name, addresses = name.host if name.scheme == "tls" else None, []
    for _, (host, port, *ipv6_fields) in await resolve_address(reactor, name):
        scope = f"%{ipv6_fields[1]}" if ipv6_fields and ipv6_fields[1] else ""
        addresses.append(Address(name.scheme, host + scope, port, server_name=server_name))
    return addresses


def wrap_socket(reactor: Reactor, sock: socket.socket) -> SocketTransport:
    open_sockets.add(sock)
    if sock.family in (socket.AF_INET, socket.AF_INET6):
        with contextlib.suppress(OSError):  # The peer may already have reset it.
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _KEEPALIVE_OPTIONS.items():
                if hasattr(socket, name):
                    sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return SocketTransport(reactor, sock)


def set_receive_buffer_size(sock: socket.socket) -> None:
    with contextlib.suppress(OSError):  # Some systems refuse a size that others cap.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _DATAGRAM_BUFFER_BYTES)


def _close_inherited_sockets() -> None:
    """In a forked child, close the descriptors of the parent's sockets. Peers notice nothing."""
    for sock in list(open_sockets):
        socket.socket.close(sock)  # A Unix listener's own `close` would remove the parent's file.


def _create_socket(family: int, socket_type: int) -> socket.socket:
    sock = socket.socket(family, socket_type)
    sock.setblocking(False)
    open_sockets.add(sock)
    return sock


async def _connect_first(
    reactor: Reactor, candidates: deque[Any], socket_type: int
) -> tuple[socket.socket, Any]:
    """Try each address after the previous one has failed or taken 250 ms; the first one wins.

    Those that have neither won nor failed remain in `candidates`.
    """
    sockets: dict[socket.socket, Any] = {}  # The candidate of each open socket.
    connected: list[socket.socket] = []
    errors: list[OSError] = []
    changed = WaitQueue(reactor)

    def finish_attempt(sock: socket.socket) -> None:
        reactor.set_writer(sock, None)
        if code := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            errors.append(OSError(code, os.strerror(code)))
            del sockets[sock]
            reactor.close_socket(sock)
        else:
            connected.append(sock)
        changed.wake_all()

    def start_attempt(family: int, socket_address: Any) -> None:
        sock = _create_socket(family, socket_type)
        if socket_type == socket.SOCK_DGRAM:
            set_receive_buffer_size(sock)
        try:
            sock.connect(socket_address)
        except OSError as error:
            # On a Unix socket, EAGAIN means a full backlog and not a connection in progress.
            is_unix_eagain = error.errno == errno.EAGAIN and isinstance(socket_address, str)
            if is_unix_eagain or not isinstance(error, BlockingIOError):
                sock.close()
                raise
        sockets[sock] = family, socket_address
        if socket_type == socket.SOCK_DGRAM:
            connected.append(sock)
        else:
            reactor.set_writer(sock, partial(finish_attempt, sock))

    try:
        while not connected and (candidates or sockets):
            if not candidates:
                await changed.wait()
                continue
            try:
                start_attempt(*candidates.popleft())
            except OSError as error:
                errors.append(error)
            else:
                if not connected:
                    await changed.wait(reactor.now() + _CONNECTION_ATTEMPT_DELAY)
        if connected:
            return connected[0], sockets.pop(connected[0])[1]
        raise errors[0] if len(errors) == 1 else OSError(format_error(ExceptionGroup("", errors)))
    finally:
        candidates.extendleft(reversed(sockets.values()))
        for sock in sockets:
            reactor.close_socket(sock)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_inherited_sockets)
