"""Replying from the address that a datagram came to (RFC 1122, section 4.1.3.5)."""

import socket
import sys
from typing import Any, Final, Protocol

_PACKET_INFO_SIZE: Final = 64


class DatagramSocket(Protocol):
    def recvfrom(self, size: int, /) -> tuple[bytes, Any]: ...
    def sendto(self, data: bytes, address: Any, /) -> object: ...


if sys.platform == "linux" or sys.platform == "darwin":

    class _WildcardSocket:
        """Its addresses have one more element: the ancillary data that sets a reply's source."""

        def __init__(self, sock: socket.socket) -> None:
            self._socket = sock
            if sock.family == socket.AF_INET:
                sock.setsockopt(socket.IPPROTO_IP, socket.IP_PKTINFO, 1)
            else:
                sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, 1)

        def recvfrom(self, size: int, /) -> tuple[bytes, Any]:
            data, ancillary, _, address = self._socket.recvmsg(size, _PACKET_INFO_SIZE)
            for level, kind, info in ancillary:
                if level == socket.IPPROTO_IP:
                    # in_pktinfo: interface, local address (zero on macOS), destination.
                    source = info[4:8] if any(info[4:8]) else info[8:12]
                    return data, (*address, ((level, kind, bytes(4) + source + bytes(4)),))
                if info[0] != 0xFF:  # A multicast address cannot be a source.
                    return data, (*address, ((level, kind, info),))
            return data, (*address, ())

        def sendto(self, data: bytes, address: Any, /) -> object:
            return self._socket.sendmsg((data,), address[-1], 0, address[:-1])

    def pin_reply_source(sock: socket.socket) -> DatagramSocket:
        return _WildcardSocket(sock) if sock.getsockname()[0] in ("0.0.0.0", "::") else sock

else:

    def pin_reply_source(sock: socket.socket) -> DatagramSocket:
        return sock  # Python has no `recvmsg` on Windows.
