"""Binding the listening sockets of an address."""

import contextlib
import errno
import os
import socket
import stat
import sys
from collections.abc import AsyncIterator, Iterator
from typing import Any, Final

from pipeclient.reactor.address import Address, parse_address
from pipeclient.reactor.connecting import (
    get_socket_type,
    open_sockets,
    resolve_address,
    set_receive_buffer_size,
)
from pipeclient.reactor.interface import Reactor
from pipeclient.reactor.socket_transport import allow_large_datagrams

_BACKLOG: Final = 0xFFFF  # The system lowers it to its own limit.


def parse_listen_address(address: str | socket.socket, has_tls: bool, reuse_port: bool) -> Address:
    """Return the address to bind, or the one to which a socket is already bound."""
    if not isinstance(address, socket.socket):
        parsed = parse_address(address, listening=True)
        if reuse_port and parsed.scheme == "unix":
            raise ValueError("reuse_port=True needs a port, and a unix:// address has none")
        return parsed
    if reuse_port:
        raise ValueError("reuse_port=True cannot apply to a socket that is already bound")
    if address.fileno() == -1:
        raise ValueError("the socket to listen on is closed")
    name, is_stream = address.getsockname(), address.type == socket.SOCK_STREAM
    is_ip = address.family in (socket.AF_INET, socket.AF_INET6)
    if is_ip and name[1] and (is_stream or address.type == socket.SOCK_DGRAM):
        return Address(("tls" if has_tls else "tcp") if is_stream else "udp", *name[:2])
    if address.family == getattr(socket, "AF_UNIX", None) and name and is_stream:
        return Address("unix", os.fsdecode(name))
    raise ValueError(f"expected a bound TCP, UDP or Unix stream socket, not {address!r}")


@contextlib.asynccontextmanager
async def bind_sockets(
    reactor: Reactor, address: Address, source: str | socket.socket, reuse_port: bool
) -> AsyncIterator[tuple[list[socket.socket], Address]]:
    """Bind each address of a name, all on one port. The block may close the sockets early."""
    with contextlib.ExitStack() as stack:
        try:
            if isinstance(source, socket.socket):
                sockets = [stack.enter_context(source)]
                _adopt_socket(source)
            elif address.scheme == "unix":
                sockets = [stack.enter_context(_bind_unix(address.host))]
            else:
                sockets, address = await _bind_name(reactor, address, reuse_port, stack)
        except OSError as error:
            text = f"cannot listen on {address}: {error.strerror or error}"
            raise (OSError(error.errno, text) if error.errno else OSError(text)) from error
        for sock in sockets:
            sock.setblocking(False)
            open_sockets.add(sock)
        yield sockets, address


def _adopt_socket(sock: socket.socket) -> None:
    sock.set_inheritable(False)  # A handler's child process would keep the port open.
    if sock.type == socket.SOCK_DGRAM:
        allow_large_datagrams(sock)
    # The backlog of a socket that already listens is its creator's choice.
    elif sys.platform != "linux" or not sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
        sock.listen(_BACKLOG)


async def _bind_name(
    reactor: Reactor, address: Address, reuse_port: bool, stack: contextlib.ExitStack
) -> tuple[list[socket.socket], Address]:
    socket_type = get_socket_type(address)
    sockets, port, family_error = [], address.port, None
    for family, socket_address in await resolve_address(reactor, address):
        bind_address = socket_address[0], port, *socket_address[2:]
        try:
            sock = _bind_socket(family, socket_type, bind_address, reuse_port)
        except OSError as error:
            if error.errno not in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):
                raise
            family_error = error  # A name may list a family that this machine lacks.
        else:
            sockets.append(stack.enter_context(sock))
            port = sockets[0].getsockname()[1]
    if family_error is not None and not sockets:
        raise family_error
    return sockets, address._replace(port=port)


def _bind_socket(
    family: socket.AddressFamily, socket_type: int, socket_address: Any, reuse_port: bool
) -> socket.socket:
    if socket_type == socket.SOCK_STREAM:
        return socket.create_server(
            socket_address, family=family, backlog=_BACKLOG, reuse_port=reuse_port
        )
    sock = socket.socket(family, socket_type)
    try:
        if reuse_port and sys.platform == "win32":
            raise ValueError("reuse_port is not supported on Windows")
        if sys.platform != "win32" and reuse_port:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        set_receive_buffer_size(sock)
        allow_large_datagrams(sock)
        if family == socket.AF_INET6:  # As `create_server` does for TCP.
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        sock.bind(socket_address)
    except OSError:
        sock.close()
        raise
    return sock


class _UnixListener(socket.socket):
    """Removes its file as it closes, unless another has taken that file's place."""

    file: tuple[str, os.stat_result] | None = None

    def close(self) -> None:
        # Only while the socket is open does it pin the inode, which a successor's file might reuse.
        if self.file is not None:
            (path, own_status), self.file = self.file, None
            with contextlib.suppress(OSError):
                if os.path.samestat(own_status, os.lstat(path)):
                    os.unlink(path)
        super().close()


@contextlib.contextmanager
def _bind_unix(path: str) -> Iterator[socket.socket]:
    family = getattr(socket, "AF_UNIX", None)
    if family is None:
        raise OSError("this system has no Unix sockets")
    has_file = not path.startswith("\0")
    if has_file:
        _remove_if_stale(family, path)
    with _UnixListener(family) as sock:
        sock.bind(path)
        if has_file:
            sock.file = os.path.abspath(path), os.stat(path)
        sock.listen(_BACKLOG)
        yield sock


def _remove_if_stale(family: int, path: str) -> None:
    try:
        mode = os.lstat(path).st_mode
    except FileNotFoundError:
        return
    if not stat.S_ISSOCK(mode):
        raise OSError(errno.EEXIST, "a file that is not a socket is in the way")
    with socket.socket(family) as probe:
        probe.setblocking(False)
        if probe.connect_ex(path) != errno.ECONNREFUSED:
            raise OSError(errno.EADDRINUSE, "another server is listening there")
    os.unlink(path)


def format_peer_address(listening: Address, socket_address: Any) -> str:
    if listening.scheme == "unix":
        return str(listening)
    return str(Address(listening.scheme, socket_address[0], socket_address[1]))
