"""The simulation's servers, and their restarts and crashes."""

import contextlib
from math import inf

import trio
import trio.testing
from simulation_invariants import (
    ANY_ORDER,
    BIDI,
    CALLS_PEER,
    CONFIRM,
    IN_ORDER,
    LOSSY,
    NAMED,
    STREAMED,
    UPLOAD,
    Run,
    check_invariant,
)
from simulation_network import SimulatedConnection

import pipeclient
import server_stub
from pipeclient import ErrorCode, PipeError, RemoteError

GRACE = 30
#: What docs/limits.md excludes from `max_memory` for each busy connection.
SOCKET_IO_SIZE = 250 * 1024


def create_result(job, run):
    if job.error_code:
        # A handler's own SHUTTING_DOWN must not be treated as "never started".
        raise RemoteError(job.error_code, job.name, {"job": job.name})
    return job.create_reply(run)


def check_upload_end(job, item_count):
    is_complete = job.is_eof_sent and item_count == job.sent_item_count
    check_invariant(is_complete, "a handler never sees a truncated upload as complete", job)


class Process:
    """One server instance, from its start to its shutdown or crash."""

    def __init__(self, simulation):
        self.simulation = simulation
        self.connections = []
        self.scopes = []
        self.is_shutting_down = False
        self.peak_memory_excess = -inf
        self.call_tables = []  # Of all its connections, the closed ones too.
        rng, profile, faults = simulation.rng, simulation.profile, None
        limits = simulation.create_random_limits()
        if profile.drops_replies:
            faults = server_stub.Faults(seed=rng.getrandbits(32))
            faults.drop(type=LOSSY, rate=rng.choice([0.5, 1.0]))
        self.server = server = server_stub.Server(
            limits=limits,
            max_memory=rng.choice([4, 4, 6]) * limits.max_frame,
            grace=GRACE,
            on_connect=self.register_peer,
            faults=faults,
        )
        server.route(IN_ORDER)(self.handle_call)
        server.route(LOSSY)(self.handle_call)
        server.route(NAMED)(self.handle_call)
        server.route(CALLS_PEER)(self.call_peer)
        server.route(UPLOAD, request_stream=True)(self.read_upload)
        server.route(BIDI, order="none", request_stream=True)(self.answer_items)
        server.route(ANY_ORDER, order="none")(self.handle_call)
        server.route(STREAMED, order="none")(self.stream)

    def register_peer(self, peer):
        if self.is_shutting_down:
            raise RemoteError(ErrorCode.SHUTTING_DOWN)
        self.call_tables.append(peer._session.calls)
        return next(self.simulation.sequence)

    def get_memory_usage(self):
        return sum(table.get_memory_usage() for table in self.call_tables)

    def sample_memory(self):
        """Record the excess over `max_memory` and the socket I/O that it does not cover."""
        usages = [usage for table in self.call_tables if (usage := table.get_memory_usage())]
        excess = sum(usages) - self.server.config.max_memory - SOCKET_IO_SIZE * len(usages)
        self.peak_memory_excess = max(self.peak_memory_excess, excess)

    @contextlib.contextmanager
    def track_run(self, request):
        simulation = self.simulation
        job = simulation.jobs[request.headers["job"]]
        check_invariant(request.body == job.body, "a request arrives intact", job)
        self.sample_memory()
        run = Run(next(simulation.sequence), connection_number=request.peer.state)
        job.runs.append(run)
        simulation.active_handler_count += 1
        try:
            yield job, run
        finally:
            simulation.active_handler_count -= 1

    async def handle_call(self, request):
        with self.track_run(request) as (job, run):
            if job.duration:
                await trio.sleep(job.duration)
            return create_result(job, run)

    async def call_peer(self, request):
        with self.track_run(request) as (job, run):
            body, headers = b"%d" % run.sequence_number, {"job": job.name}
            accepts_calls = job.client_index in self.simulation.answering_clients
            try:
                reply = await request.peer.call(body, type=CONFIRM, headers=headers, timeout=None)
            except PipeError as error:
                has_run = body in job.confirmed_runs
                check_invariant(error.maybe_ran or not has_run, "maybe_ran is set", job, error)
                if isinstance(error, pipeclient.RequestTimeout):  # It inherits the job's deadline.
                    await trio.sleep_forever()
                if accepts_calls or getattr(error, "code", None) != ErrorCode.UNKNOWN_TYPE:
                    job.peer_call_errors[run] = error
            else:
                is_expected = (reply.type, reply.body) == (CONFIRM, body + job.name.encode())
                check_invariant(is_expected, "a peer call gets its own reply", job, reply)
            return create_result(job, run)

    async def read_upload(self, request):
        with self.track_run(request) as (job, run):
            item_count = 0
            async for item in request.stream:
                item_count = await self.process_item(job, item, item_count)
                if job.error_code:  # The client may still be sending.
                    return create_result(job, run)
            check_upload_end(job, item_count)
            return create_result(job, run)

    async def answer_items(self, request):
        with self.track_run(request) as (job, run):
            item_count = 0
            async for item in request.stream:
                item_count = await self.process_item(job, item, item_count)
                yield job.create_reply(run, item_count - 1)
            check_upload_end(job, item_count)

    async def process_item(self, job, item, index):
        """Return the next index."""
        is_expected = (item.type, item.body) == (job.type, job.create_item(index))
        check_invariant(is_expected, "an upload's items arrive once, in order", job, index)
        self.sample_memory()
        if job.duration:
            await trio.sleep(job.duration)
        return index + 1

    async def stream(self, request):
        with self.track_run(request) as (job, run):
            for index in range(job.items):
                await trio.sleep(job.duration)
                yield job.create_reply(run, index)

    async def serve(self, connection, scope):
        with scope:
            await self.server.serve(connection.streams[1])

    def accept(self, connection):
        self.connections.append(connection)
        if self.simulation.profile.is_overloaded:
            connection.on_read = self.sample_memory
        self.scopes.append(scope := trio.CancelScope())
        self.simulation.nursery.start_soon(self.serve, connection, scope)

    async def shut_down(self):
        """Shut down gracefully, as on exit from `listen`; `serve` has no public API for that."""
        self.is_shutting_down = True
        await trio.testing.wait_all_tasks_blocked()
        for peer in self.server.peers:
            peer._session.calls.start_shutdown()
        for scope in self.scopes:
            scope.relative_deadline = GRACE

    def crash(self):
        for connection, scope in zip(self.connections, self.scopes, strict=True):
            connection.disconnect_now()
            scope.cancel()


class Host:
    """An address whose server process is replaced on each restart or crash."""

    def __init__(self, simulation):
        self.simulation = simulation
        self.down_until = 0
        self.start()

    def start(self):
        self.process = Process(self.simulation)
        self.simulation.processes.append(self.process)

    def count_open_connections(self):
        return sum(not each.streams[0].closed for each in self.process.connections)

    async def open_stream(self):
        rng = self.simulation.rng
        await trio.sleep(rng.choice([0, 0.01]))
        if trio.current_time() < self.down_until:
            raise ConnectionRefusedError("connection refused")
        latency = rng.choice([0, 0, 0.002, 0.01])
        if self.simulation.profile.is_overloaded:  # Small reads of large frames would be slow.
            capacity, read_sizes = rng.choice([2**16, 10**6]), (20_000, 10**6, 10**6, 10**6)
            connection = SimulatedConnection(rng, capacity, latency, read_sizes)
        else:
            connection = SimulatedConnection(rng, rng.choice([100, 2000, 10**6]), latency)
        if self.simulation.has_network_faults and rng.random() < 0.3:
            connection.schedule_disconnect()
        self.process.accept(connection)
        return connection.streams[0]

    async def inject_fault(self, fault):
        rng, process = self.simulation.rng, self.process
        if fault in ("restart", "crash"):
            self.down_until = trio.current_time() + rng.choice([0, 0, 0.2, 2])
            self.start()
            if fault == "restart":
                await process.shut_down()
            else:
                process.crash()
        elif fault == "close peers":
            for peer in process.server.peers:
                peer.close()
        elif process.connections:
            # An earlier process may still be draining.
            connection = rng.choice([process, *self.simulation.processes[-2:]]).connections[-1:]
            for selected in connection:
                if fault == "disconnect":
                    selected.schedule_disconnect()
                else:
                    selected.frozen_until = trio.current_time() + rng.choice([0.3, 2, 10])
