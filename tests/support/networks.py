"""An in-memory network with simulated outages, and a server that records its requests."""

import random
import socket
from contextlib import asynccontextmanager

import pytest
import trio
from simulation_network import SimulatedConnection

import server_stub
from pipeclient.reactor.trio_backend import open_unwrapping_nursery

RECORD, COUNT = 100, 101

requires_unix_sockets = pytest.mark.skipif(not hasattr(socket, "AF_UNIX"), reason="POSIX only")


def create_recording_server(name=b"", **options):
    """The reference routes, and two that append each request body to `server.handled_bodies`.

    RECORD replies with `name`, in order, after as many seconds as its header `work` says. COUNT
    streams 0, 1 and 2, each after a second.
    """
    server = server_stub.reference(**options)
    server.handled_bodies = []

    @server.route(RECORD)
    async def record_body(request):
        server.handled_bodies.append(request.body)
        await trio.sleep(float(request.headers.get("work", 0)))
        return name

    @server.route(COUNT, order="none")
    async def stream_numbers(request):
        server.handled_bodies.append(request.body)
        for number in range(3):
            await trio.sleep(1)
            yield b"%d" % number

    return server


def create_delay_options(seconds):
    """Return the options of a RECORD request whose handler sleeps for `seconds`."""
    return {"type": RECORD, "headers": {"work": str(seconds)}}


class Network:
    """An address function for `server`. `connect_times` has the time of each attempt."""

    def __init__(self, server, nursery):
        self.server = server
        self.is_reachable = True
        self.latency = 0
        self.capacity = 10**6
        self.connect_times = []
        self.connections = []
        self._nursery = nursery

    async def __call__(self):
        self.connect_times.append(trio.current_time())
        if not self.is_reachable:
            raise ConnectionRefusedError("nobody is listening")
        connection = SimulatedConnection(random.Random(0), self.capacity, self.latency)
        self.connections.append(connection)
        self._nursery.start_soon(self.server.serve, connection.streams[1])
        return connection.streams[0]

    def disconnect(self, failure_mode="reset"):
        for connection in self.connections:
            connection.disconnect_now(failure_mode)

    async def start_outage(self):
        self.is_reachable = False
        self.disconnect()
        await trio.sleep(0.001)


@asynccontextmanager
async def open_network(server):
    async with open_unwrapping_nursery() as nursery:
        yield Network(server, nursery)
        nursery.cancel_scope.cancel()


async def listen_until_stopped(server, address, stop, tls=None, *, task_status):
    """For `nursery.start`: serve until the event `stop` is set, then shut down gracefully."""
    async with server.listen(address, tls=tls) as bound:
        task_status.started(bound)
        await stop.wait()


def open_tcp_stream(address):
    return trio.open_tcp_stream("127.0.0.1", int(address.rpartition(":")[2]))


async def start_recording_server(nursery, address, name=b"", **options):
    """Start a recording server whose `stop()` begins a graceful shutdown."""
    server, stop = create_recording_server(name, **options), trio.Event()
    server.stop = stop.set
    await nursery.start(listen_until_stopped, server, address, stop)
    return server
