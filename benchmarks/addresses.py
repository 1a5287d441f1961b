"""Addresses pass between processes as `host:port`, or in pipeclient's forms."""

LOOPBACK = "127.0.0.1"


def split_address(address):
    host, _, port = address.rpartition("://")[2].rpartition(":")
    return host, int(port)


def get_socket_address(socket):
    return f"{LOOPBACK}:{socket.getsockname()[1]}"
