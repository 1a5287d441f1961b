"""The simulation's record of each request, and the invariants on its results and its order."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import combinations
from typing import NamedTuple

import pipeclient
from pipeclient import ErrorCode, PipeError, RemoteError

# Message types. LOSSY shares the actor of IN_ORDER, and a server may drop its replies.
IN_ORDER, ANY_ORDER, STREAMED, LOSSY = range(4)
# NAMED and CALLS_PEER share that actor too. The handler of CALLS_PEER calls the client's CONFIRM.
NAMED, CALLS_PEER, CONFIRM, UPLOAD, BIDI = "named", "calls_peer", "confirm", "upload", "bidi.é"
ORDERED_TYPES = IN_ORDER, LOSSY, NAMED, CALLS_PEER
STREAM_TYPES = STREAMED, UPLOAD, BIDI
#: No injected fault lasts long enough to expire this timeout.
LONG_TIMEOUT = 300


class InvariantError(Exception):
    """An invariant was violated."""


def check_invariant(condition, invariant, *details):
    if not condition:
        raise InvariantError(invariant, *details)


@dataclass(frozen=True)
class Profile:
    """What goes wrong in one run. `faults` are injected at random times."""

    name: str
    faults: tuple = ()
    is_overloaded: bool = False
    drops_replies: bool = False

    @property
    def breaks_connections(self):
        return "disconnect" in self.faults


class Run(NamedTuple):
    """One start of a handler."""

    sequence_number: int
    connection_number: int


@dataclass
class Job:
    """The parameters of one request or one-way message, its handler runs and its results."""

    name: str
    client_index: int
    ordering_key: object  # A client's jobs with one key keep their order; None is unordered.
    type: int | str
    timeout: float
    idempotent: bool
    duration: float
    error_code: int
    items: int
    body_padding: int
    reply_padding: int
    is_one_way: bool = False
    is_from_small_client: bool = False
    started: int = 0
    runs: list = field(default_factory=list)
    results: list = field(default_factory=list, repr=False)
    answered_by: Run | None = None
    sent_item_count: int = 0  # Of its upload, like `is_eof_sent`.
    is_eof_sent: bool = False
    confirmed_runs: list = field(default_factory=list)  # The runs whose peer call reached a client.
    peer_call_errors: dict = field(default_factory=dict)  # By run.

    @property
    def body(self):
        return self.name.encode() + b"." * self.body_padding

    @property
    def options(self):
        return {
            "type": self.type,
            "timeout": self.timeout,
            "idempotent": self.idempotent,
            "headers": {"job": self.name},
        }

    @property
    def effective_run(self):
        """The run that the caller can rely on. A request that failed may run at any time."""
        return self.runs[0] if self.is_one_way and self.runs else self.answered_by

    def create_item(self, index):
        return f"{self.name} {index}".encode() + b"." * self.body_padding

    def create_reply(self, run, item_index=0):
        prefix = f"{run.sequence_number} {self.name} {item_index}"
        return prefix.encode() + b"." * self.reply_padding

    def find_run(self, reply, item_index=0):
        """Return the run that produced `reply`, or None."""
        return next((run for run in self.runs if reply == self.create_reply(run, item_index)), None)


def check_result(job, result):
    """Check the `result` that the caller of `job` received."""
    # A raised error is a copy of the stored one, so errors compare by their fields.
    observed = [get_identity(each) for each in job.results]
    check_invariant(observed == [get_identity(result)], "one result per request", job, result)
    if not isinstance(result, PipeError):
        job.answered_by = job.find_run(result.body)
        check_invariant(job.answered_by, "the reply matches the request", job)
        check_invariant(result.type == job.type, "a reply has its request's type", job, result)


def check_job(job, profile):
    """Check the runs and the result of `job` after the client has closed."""
    check_invariant(len(job.results) == bool(job.started), "one result per request", job)
    check_invariant(len(job.runs) <= 1 or job.idempotent, "nothing runs twice", job)
    check_invariant(
        len(set(job.confirmed_runs)) == len(job.confirmed_runs), "no peer call runs twice", job
    )
    # Its reply arrived, so its connection outlasted the peer call.
    error = job.peer_call_errors.get(job.answered_by)
    is_allowed = error is None or (is_memory_error(error) and profile.is_overloaded)
    check_invariant(is_allowed, "only an injected fault fails a peer call", error, job)
    for error in job.results:
        if isinstance(error, PipeError):
            check_invariant(
                error.maybe_ran or not job.runs, "maybe_ran is set if a handler ran", job, error
            )
            check_invariant(
                is_error_allowed(job, error, profile),
                "only an injected fault fails a request",
                error,
                job,
            )


def is_error_allowed(job, error, profile):
    if isinstance(error, pipeclient.RequestTimeout):
        return job.timeout < LONG_TIMEOUT
    if isinstance(error, pipeclient.ConnectionLost):
        return profile.breaks_connections and (job.type in STREAM_TYPES or not job.idempotent)
    if isinstance(error, pipeclient.ConnectFailed):
        return profile.breaks_connections
    if is_memory_error(error):
        return profile.is_overloaded and not job.is_from_small_client
    if is_shedding_error(error):
        return job.timeout < LONG_TIMEOUT
    if isinstance(error, RemoteError):
        expected = job.error_code, job.name, {"job": job.name}
        return (error.code, error.message, error.details) == expected
    return isinstance(error, pipeclient.RequestCancelled)


def is_memory_error(result):
    return is_overloaded_error(result) and "max_memory" in result.message


def is_shedding_error(result):
    return is_overloaded_error(result) and "after queueing" in result.message


def is_overloaded_error(result):
    return isinstance(result, RemoteError) and result.code == ErrorCode.OVERLOADED


def check_order(jobs, profile, is_pooled):
    """Check that the requests and one-way messages of each key ran in call order."""
    jobs_by_key = defaultdict(list)
    for job in sorted(jobs, key=lambda job: job.started):
        if job.type in ORDERED_TYPES and job.ordering_key and (run := job.effective_run):
            jobs_by_key[job.client_index, job.ordering_key].append((job, run))
    for ordered_jobs in jobs_by_key.values():
        for (first, first_run), (second, second_run) in combinations(ordered_jobs, 2):
            if first_run.sequence_number < second_run.sequence_number:
                continue
            is_allowed = first_run.connection_number != second_run.connection_number and (
                # A server still handles the one-way messages that a broken connection delivered,
                # while later calls and resent requests use the next connection.
                (profile.breaks_connections and (first.is_one_way or second.is_one_way))
                # A one-way message holds its key in a pool only until it is written.
                or (is_pooled and first.is_one_way)
            )
            check_invariant(is_allowed, "order is preserved", first, second)


def get_identity(result):
    return (type(result), result.args, vars(result)) if isinstance(result, PipeError) else result
