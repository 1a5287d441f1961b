"""A server with one thread for each client. It uses the frame format of `raw_asyncio`."""

import socket
import socketserver
import threading
from contextlib import ExitStack, contextmanager, suppress

from ..adapter import check_equal
from ..addresses import LOOPBACK, get_socket_address, split_address
from .raw_asyncio import HEADER


class Echo(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            while header := self.rfile.read(HEADER.size):
                self.wfile.write(header + self.rfile.read(HEADER.unpack(header)[0]))


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = socket.SOMAXCONN


@contextmanager
def serve():
    server = Server((LOOPBACK, 0), Echo)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield get_socket_address(server.socket)


@contextmanager
def open_idle_connections(address, count):
    """Hold connections that have each made one call."""
    frame = HEADER.pack(2, 1) + b"hi"
    with ExitStack() as stack:
        for _ in range(count):
            connection = stack.enter_context(socket.create_connection(split_address(address)))
            connection.sendall(frame)
            check_equal(connection.recv(len(frame), socket.MSG_WAITALL), frame)
        yield
