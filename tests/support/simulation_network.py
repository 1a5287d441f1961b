"""The simulation's network: in-memory trio streams with latency and faults."""

from math import inf

import trio


class Pipe:
    """One direction of a `SimulatedConnection`."""

    def __init__(self):
        self.data = bytearray()
        self.ended = False
        self.bytes_until_disconnect = inf


class SimulatedConnection:
    """A connection that delays and splits its data, and may freeze or fail at any byte."""

    def __init__(self, rng, capacity, latency, read_sizes=(7, 60, 10**6, 10**6, 10**6)):
        self.rng, self.capacity, self.latency = rng, capacity, latency
        self.read_sizes = read_sizes
        self.on_read = lambda: None
        self.frozen_until = 0
        self.failure_mode = None
        self.changed = trio.lowlevel.ParkingLot()
        self.pipes = upstream, downstream = Pipe(), Pipe()
        self.streams = (
            SimulatedStream(self, upstream, downstream),
            SimulatedStream(self, downstream, upstream),
        )

    @property
    def is_healthy(self):
        return not self.failure_mode and self.frozen_until <= trio.current_time()

    def schedule_disconnect(self):
        self.rng.choice(self.pipes).bytes_until_disconnect = self.rng.randrange(300)

    def disconnect_now(self, failure_mode=None):
        self.failure_mode = (
            self.failure_mode
            or failure_mode
            or self.rng.choice(["reset", "end of file", "silence"])
        )
        self.changed.unpark_all()


class SimulatedStream(trio.abc.HalfCloseableStream):
    def __init__(self, connection, outgoing, incoming):
        self.connection, self.outgoing, self.incoming = connection, outgoing, incoming
        self.closed = False

    async def _wait_until(self, ready):
        await trio.lowlevel.checkpoint()
        while not (self.closed or self.connection.failure_mode == "reset" or ready()):
            await self.connection.changed.park()
        if self.closed:
            raise trio.ClosedResourceError
        if self.connection.failure_mode == "reset":
            raise trio.BrokenResourceError("reset")

    async def send_all(self, data):
        connection, pipe = self.connection, self.outgoing
        while data:
            await self._wait_until(lambda: len(pipe.data) < connection.capacity)
            free_bytes = connection.capacity - len(pipe.data)
            pipe.data += data[:free_bytes]
            data = data[free_bytes:]
            connection.changed.unpark_all()

    async def wait_send_all_might_not_block(self):
        await trio.lowlevel.checkpoint()

    async def receive_some(self, max_bytes=65536):
        connection, pipe = self.connection, self.incoming
        await self._wait_until(
            lambda: (
                connection.failure_mode != "silence"
                and (pipe.data or pipe.ended or connection.failure_mode)
            )
        )
        if (
            delivery_time := max(trio.current_time() + connection.latency, connection.frozen_until)
        ) > 0:
            await trio.sleep_until(delivery_time)
        if connection.failure_mode:
            await self._wait_until(lambda: connection.failure_mode != "silence")
            return b""
        connection.on_read()
        size = min(
            max_bytes,
            pipe.bytes_until_disconnect + 1,
            connection.rng.choice(connection.read_sizes),
        )
        data = bytes(pipe.data[:size])
        del pipe.data[:size]
        pipe.bytes_until_disconnect -= len(data)
        if pipe.bytes_until_disconnect < 0:
            connection.disconnect_now()
        connection.changed.unpark_all()
        return data

    async def send_eof(self):
        self.outgoing.ended = True
        self.connection.changed.unpark_all()

    async def aclose(self):
        self.closed = True
        await self.send_eof()
