"""A seeded simulation: random callers and real servers on a faulty network, under a mock clock.

    python tests/support/simulation.py COUNT [FIRST]

runs COUNT seeds and prints each one that violates an invariant. Each seed is deterministic.
"""

import contextlib
import logging
import random
import sys
from collections import Counter
from functools import partial
from itertools import count
from math import inf
from typing import NamedTuple
from unittest import mock

import trio
import trio.testing
from simulation_invariants import (
    ANY_ORDER,
    BIDI,
    CALLS_PEER,
    CONFIRM,
    IN_ORDER,
    LONG_TIMEOUT,
    LOSSY,
    NAMED,
    STREAMED,
    UPLOAD,
    Job,
    Profile,
    check_invariant,
    check_job,
    check_order,
    check_result,
    is_memory_error,
    is_shedding_error,
)
from simulation_servers import GRACE, Host

import pipeclient
from pipeclient import Backoff, ErrorCode, Limits, Message, PipeError

ALL_FAULTS = ("restart", "crash", "disconnect", "disconnect", "freeze", "close peers")
PROFILE_WEIGHTS = {
    Profile("none"): 2,
    Profile("restarts", ("restart",)): 6,
    Profile("all", ALL_FAULTS): 7,
    Profile("lost replies", drops_replies=True): 1,
    Profile("lost replies, restarts", ("restart",), drops_replies=True): 1,
    Profile("overload", is_overloaded=True): 1,
    Profile("overload, restarts", ("restart",), is_overloaded=True): 1,
    Profile("overload, all", ALL_FAULTS, is_overloaded=True): 1,
}
MAX_FRAME = 128 * 1024


class Caller(NamedTuple):
    """Where an action sends. `client` is the result of `pick` if a pool's caller has a key."""

    client: object
    client_index: int
    ordering_key: object = None
    is_small: bool = False  # Its client holds too little to be affected by `max_memory`.


class Simulation(pipeclient.Observer):
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        [self.profile] = rng.choices(list(PROFILE_WEIGHTS), list(PROFILE_WEIGHTS.values()))
        self.has_network_faults = self.profile.breaks_connections
        self.pooled = rng.random() < 0.35
        self.sequence = count(1)
        self.jobs = {}
        self.notifications = []
        self.processes = []
        self.active_handler_count = self.connections_per_host = 0
        self.ids = set()
        self.answering_clients = set()  # The indexes of those with `on_request`.
        self.counts = Counter()

    def create_random_limits(self):
        rng, is_overloaded = self.rng, self.profile.is_overloaded
        return Limits(
            max_frame=MAX_FRAME,
            max_in_flight=rng.choice([5, 1000, 1000] if is_overloaded else [2, 5, 1000]),
            max_buffer=rng.choice([2**17, 2**23, 2**23] if is_overloaded else [700, 2**20, 2**20]),
            idle_timeout=rng.choice([3, 9]),
        )

    def create_job(self, caller, type=None):
        rng, profile = self.rng, self.profile
        if type is None:
            types = [IN_ORDER, IN_ORDER, NAMED, CALLS_PEER, ANY_ORDER, ANY_ORDER]
            type = rng.choice(types + [LOSSY] * 4 * profile.drops_replies)
        is_large = profile.is_overloaded and not caller.is_small
        paddings = [0, 20_000, 120_000, 120_000] if is_large else [0, 0, 0, 150]
        job = Job(
            f"job-{len(self.jobs)}",
            caller.client_index,
            caller.ordering_key,
            type=type,
            timeout=rng.choice([0.01, 0.3, 2] + [LONG_TIMEOUT] * 3 * (type != LOSSY)),
            idempotent=rng.random() < 0.35,
            duration=rng.choice([0, 0, 0.01, 0.3]),
            error_code=rng.choice([0] * 12 + [1000, ErrorCode.SHUTTING_DOWN]),
            items=rng.randrange(5),
            body_padding=rng.choice(paddings),
            reply_padding=rng.choice(paddings),
            is_from_small_client=caller.is_small,
        )
        self.jobs[job.name] = job
        return job

    # Observer methods.

    def request_started(self, request):
        if request.is_peer_call:
            return
        request.state = job = self.jobs[request.headers["job"]]
        job.started = next(self.sequence)
        if request.id:
            check_invariant((job.client_index, request.id) not in self.ids, "an ID is unique", job)
            self.ids.add((job.client_index, request.id))

    def request_ended(self, request, outcome, duration):
        if request.is_peer_call:
            return
        job = request.state
        job.results.append(outcome)
        self.counts[type(outcome).__name__] += 1
        self.counts["over max_memory"] += is_memory_error(outcome)
        self.counts["shed"] += is_shedding_error(outcome)
        check_invariant(
            not request.id or duration <= job.timeout + 1e-6, "a request ends by its timeout", job
        )

    # The callers.

    async def call(self, caller):
        job = self.create_job(caller)
        check_result(job, await capture_result(caller.client.call(job.body, **job.options)))

    async def send_and_receive(self, caller):
        sent = {}
        try:
            for _ in range(self.rng.randint(1, 6)):
                job = self.create_job(caller)
                id = await capture_result(caller.client.send(job.body, **job.options))
                if isinstance(id, PipeError):
                    check_result(job, id)
                else:
                    sent[id] = job
            for id in self.rng.sample(list(sent), len(sent)):
                with trio.move_on_after(self.rng.choice([0, 0.01, 0.3])):
                    check_result(sent[id], await capture_result(caller.client.receive(id)))
                    continue
                if self.rng.random() < 0.7:
                    check_result(sent[id], await capture_result(caller.client.receive(id)))
                caller.client.cancel(id)
        finally:
            for id in sent:
                caller.client.cancel(id)

    async def call_many(self, caller):
        jobs = [self.create_job(caller) for _ in range(self.rng.randint(1, 8))]
        timeout = next((job for job in jobs if job.type == LOSSY), jobs[0]).timeout
        idempotent = jobs[0].idempotent
        for job in jobs:
            job.timeout, job.idempotent = timeout, idempotent
        messages = [Message(j.body, type=j.type, headers=j.options["headers"]) for j in jobs]
        results = await caller.client.call_many(
            messages, True, timeout=timeout, idempotent=idempotent
        )
        for job, result in zip(jobs, results, strict=True):
            check_result(job, result)

    async def submit(self, caller, job=None):
        job, calls = job or self.create_job(caller), count()

        def on_complete(result):
            check_invariant(next(calls) == 0, "one callback per request", job)
            check_result(job, result)

        with contextlib.suppress(pipeclient.ConnectFailed):
            await caller.client.submit(job.body, on_complete, on_complete, **job.options)

    async def notify(self, caller):
        job = self.create_job(caller, self.rng.choice([IN_ORDER, NAMED]))
        job.idempotent, job.is_one_way = False, True
        with contextlib.suppress(pipeclient.ConnectFailed, pipeclient.RequestTimeout):
            await caller.client.notify(job.body, **job.options)
            self.notifications.append(job)

    async def stream(self, caller):
        job, bodies = self.create_job(caller, STREAMED), []
        with contextlib.suppress(PipeError):
            async with caller.client.stream(job.body, **job.options) as items:
                async for item in items:
                    check_invariant(
                        job.find_run(item.body, len(bodies)), "items come once, in order", job
                    )
                    bodies.append(item.body)
                    await trio.sleep(self.rng.choice([0, 0, 0.2]))
            check_invariant(len(bodies) == job.items, "a successful stream is complete", job)

    def create_upload_job(self, caller, type):
        job = self.create_job(caller, type)
        if self.profile.is_overloaded:  # With large items, more than one window.
            job.items *= 4
        return job

    async def send_items(self, job, stream):
        for index in range(job.items):
            await trio.sleep(self.rng.choice([0, 0, 0, 0.1]))
            await stream.send(job.create_item(index))
            job.sent_item_count += 1
        job.is_eof_sent = True
        await stream.send_eof()

    async def upload(self, caller):
        job = self.create_upload_job(caller, UPLOAD)
        with contextlib.suppress(PipeError):
            async with caller.client.open_stream(job.body, **job.options) as stream:
                if self.rng.random() < 0.15:  # Leave the block without `send_eof`.
                    await stream.send(job.create_item(0))
                    await trio.sleep(self.rng.choice([0, 0.05]))
                    self.counts["truncated uploads"] += bool(job.runs)
                    return
                await self.send_items(job, stream)
                check_result(job, await stream.receive_reply())
                self.counts["complete uploads"] += 1

    async def exchange_items(self, caller):
        job, item_count = self.create_upload_job(caller, BIDI), 0
        with contextlib.suppress(PipeError):  # Also inside the nursery's exception group.
            async with (
                caller.client.open_stream(job.body, **job.options) as stream,
                trio.open_nursery() as nursery,
            ):
                nursery.start_soon(lambda: capture_result(self.send_items(job, stream)))
                async for item in stream:
                    check_invariant(
                        job.find_run(item.body, item_count), "items come once, in order", job
                    )
                    item_count += 1
                    await trio.sleep(self.rng.choice([0, 0, 0.2]))
            check_invariant(item_count == job.items, "a successful stream is complete", job)
            self.counts["bidirectional streams"] += 1

    async def answer_peer_call(self, client_index, request):
        job = self.jobs[request.headers["job"]]
        is_expected = (job.client_index, request.type) == (client_index, CONFIRM)
        check_invariant(is_expected, "a peer call reaches the client that caused it", job)
        job.confirmed_runs.append(request.body)
        self.counts["peer calls"] += 1
        self.active_handler_count += 1
        try:
            await trio.sleep(job.duration)
        finally:
            self.active_handler_count -= 1
        return request.body + job.name.encode()

    async def send_burst(self, caller):
        """Mix requests and one-way messages, without waiting for any reply."""
        for _ in range(self.rng.randint(10, 25) if self.profile.is_overloaded else 4):
            await self.rng.choice([self.submit, self.submit, self.notify])(caller)

    async def exceed_capacity(self, caller):
        """Submit small requests at three times the rate at which their actor ends them."""
        for _ in range(12):
            job = self.create_job(caller, IN_ORDER)
            job.timeout, job.duration, job.body_padding, job.reply_padding = 0.7, 0.3, 0, 0
            await self.submit(caller, job)
            await trio.sleep(0.1)

    async def run_caller(self, client, client_index):
        rng = self.rng
        ordering_key = rng.choice([None, "a", "a", "b"]) if self.pooled else "all"
        actions = [self.call, self.call, self.call_many, self.send_and_receive, self.submit]
        actions += [self.notify, self.stream, self.send_burst, self.upload, self.exchange_items]
        if self.profile.is_overloaded:
            actions += [self.send_burst] * 8 + [self.exceed_capacity] * 3
        for _ in range(rng.randint(1, 2) if self.profile.is_overloaded else rng.randint(2, 6)):
            await trio.sleep(rng.choice([0, 0, 0.01, 0.3]))
            target = client.pick(ordering_key) if self.pooled and ordering_key else client
            with trio.move_on_after(rng.choice([0.002, 0.01, 0.3, *[inf] * 7])):
                await rng.choice(actions)(Caller(target, client_index, ordering_key))

    async def run_small_caller(self, client, client_index):
        for _ in range(3):
            await trio.sleep(self.rng.choice([0, 0.01, 0.3]))
            await self.call(Caller(client, client_index, is_small=True))

    async def inject_faults(self, hosts):
        rng, faults = self.rng, self.profile.faults
        for _ in range(rng.randint(1, 6) if faults else 0):
            await trio.sleep(rng.choice([0, 0.002, 0.01, 0.05, 0.3, 0.6]))
            await rng.choice(hosts).inject_fault(rng.choice(faults))

    def open_client(self, hosts, client_index):
        rng = self.rng
        retried_codes = rng.choice([[], [ErrorCode.OVERLOADED]])
        options = {
            "limits": self.create_random_limits(),
            "lazy": True,
            "timeout": LONG_TIMEOUT,
            "connect_timeout": 3,
            "wait_for_ready": not self.has_network_faults or rng.random() < 0.8,
            "reconnect": Backoff(0.05, 1),
            # Only timeouts end resends.
            "retry": pipeclient.RetryPolicy(max_attempts=1000, codes=retried_codes),
            "observer": self,
        }
        if rng.random() < 0.7:  # This also makes its one-way messages take credit.
            options["on_request"] = partial(self.answer_peer_call, client_index)
            self.answering_clients.add(client_index)
        connection_count = rng.randint(1, 2) if self.pooled else 1
        self.connections_per_host += connection_count
        if self.pooled:
            return pipeclient.connect_pool(
                [h.open_stream for h in hosts], connection_count, **options
            )
        return pipeclient.connect(hosts[0].open_stream, **options)

    async def run(self):
        with trio.move_on_after(5000) as scope:
            async with trio.open_nursery() as self.nursery, contextlib.AsyncExitStack() as stack:
                hosts = [Host(self) for _ in range(self.rng.randint(2, 3) if self.pooled else 1)]
                clients = [
                    await stack.enter_async_context(self.open_client(hosts, index))
                    for index in range(self.rng.randint(2, 3) if self.profile.is_overloaded else 1)
                ]
                await self.run_callers(clients, hosts)
                if self.has_network_faults or self.rng.random() < 0.5:
                    await self.check_recovery(clients, hosts)
                self.counts["reconnects"] = sum(each.statistics().reconnects for each in clients)
        check_invariant(not scope.cancelled_caught, "nothing hangs")
        self.check_final_state()

    async def run_callers(self, clients, hosts):
        async with trio.open_nursery() as callers:
            callers.start_soon(self.inject_faults, hosts)
            for index, client in enumerate(clients):
                if index == 1:
                    callers.start_soon(self.run_small_caller, client, index)
                    continue
                for _ in range(self.rng.randint(1, 2 if self.profile.is_overloaded else 5)):
                    callers.start_soon(self.run_caller, client, index)

    async def check_recovery(self, clients, hosts):
        """Check that after the last fault each client works, and that neither end retains calls."""
        self.has_network_faults = False
        for client in clients:
            await client.drain()
        for connection in self.get_connections():
            for pipe in connection.pipes:
                pipe.bytes_until_disconnect = inf
        if self.profile.breaks_connections:
            await self.wait_for_reconnection(clients, hosts)
        for index, client in enumerate(clients):
            job = self.create_job(Caller(client, index, is_small=True), ANY_ORDER)
            job.timeout, job.error_code = LONG_TIMEOUT, 0
            # The client's one-way messages may still count against the server's `max_memory`.
            await self.wait_for_idle_servers()
            check_result(job, await client.call(job.body, **job.options))
            statistics = client.statistics()
            retained = statistics.in_flight, statistics.unreceived, statistics.unknown_replies
            check_invariant(retained == (0, 0, 0), "nothing leaks", statistics)

    async def wait_for_reconnection(self, clients, hosts):
        """Wait until the clients have replaced each faulty connection, to every server.

        Before that, a close may rightly report unconfirmed one-way messages.
        """

        def is_recovered():
            return (
                all(client.statistics().state == "connected" for client in clients)
                and all(
                    host.count_open_connections() >= self.connections_per_host for host in hosts
                )
                and all(
                    each.streams[0].closed or each.is_healthy for each in self.get_connections()
                )
            )

        deadline, was_recovered = trio.current_time() + GRACE + 20, False
        # Twice in succession, since an EOF or an ERROR may still be in transit.
        while not (was_recovered and is_recovered()):
            check_invariant(trio.current_time() < deadline, "a client reconnects")
            was_recovered = is_recovered()
            await trio.sleep(0.5)

    async def wait_for_idle_servers(self):
        deadline = trio.current_time() + LONG_TIMEOUT
        while usage := sum(process.get_memory_usage() for process in self.processes):
            check_invariant(trio.current_time() < deadline, "idle servers hold no memory", usage)
            await trio.sleep(0.5)

    def get_connections(self):
        return [connection for process in self.processes for connection in process.connections]

    def check_final_state(self):
        for job in self.jobs.values():
            check_job(job, self.profile)
            self.counts["run again"] += len(job.runs) > 1
        check_order(self.jobs.values(), self.profile, self.pooled)
        if not self.profile.breaks_connections:
            for job in self.notifications:
                check_invariant(job.runs, "a one-way message is delivered", job)
        for process in self.processes:
            excess, usage = process.peak_memory_excess, process.get_memory_usage()
            check_invariant(excess <= 0, "memory stays within max_memory", excess)
            check_invariant(not usage, "memory is released", usage)
        check_invariant(
            all(end.closed for connection in self.get_connections() for end in connection.streams),
            "connections are closed",
        )
        check_invariant(
            not any(process.server.peers for process in self.processes), "no peer is left"
        )
        check_invariant(not self.active_handler_count, "no handler is left")


async def capture_result(awaitable):
    try:
        return await awaitable
    except PipeError as error:
        return error


class ErrorLogHandler(logging.Handler):
    """The library logs what handlers and observers raise, including `InvariantError`."""

    def __init__(self):
        super().__init__(logging.ERROR)
        self.messages = []

    def emit(self, record):
        self.messages.append(self.format(record))


def run_simulation(seed):
    """Run one seed, and raise if it violates an invariant. Return the counts of its events."""
    simulation, error_log = Simulation(seed), ErrorLogHandler()
    with (
        # The other two sources of randomness: trio's scheduler, and the backoff jitter.
        mock.patch("trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING", True),
        mock.patch("trio._core._run._r", random.Random(seed)),
        mock.patch("random.SystemRandom", return_value=random.Random(seed)),
        mock.patch.object(logging.root, "handlers", [error_log]),
    ):
        try:
            trio.run(simulation.run, clock=trio.testing.MockClock(autojump_threshold=0))
            check_invariant(not error_log.messages, "nothing crashes", *error_log.messages)
        except Exception as error:
            error.add_note(f"seed {seed}: {simulation.profile.name}, pooled={simulation.pooled}")
            raise
    return simulation.counts


def main(seed_count, first=0):
    counts, failures = Counter(), 0
    for seed in range(first, first + seed_count):
        try:
            counts += run_simulation(seed)
        except Exception as error:
            if seed_count == 1:
                raise
            failures += 1
            print(f"{error.__notes__[-1]}: {error!r:.900}", flush=True)
    print(f"{seed_count} seeds, {failures} failed: {dict(counts)}")
    return failures > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
