"""Random sends, receives, cancels, replies and timeouts, against a simple model of the client."""

import queue
import threading
from dataclasses import dataclass

import trio
import trio.testing
from clients import get_retained_counts
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from raw_peers import CANCEL, ERROR, HEARTBEAT, REPLY, REQUEST, open_scripted_server, pack_frame
from trio.testing import wait_all_tasks_blocked

from pipeclient import PipeError, RemoteError, RequestCancelled, RequestTimeout, UnknownRequest

RUNNING = 4
indices = st.integers(0, 1000)


@dataclass
class Request:
    """The model's state for one request."""

    id: int
    method: str
    deadline: float
    scope: trio.CancelScope
    accepted: bool = False  # `send` or `submit` has returned the ID.
    written: bool = False
    result: object = None
    stored: bool = False
    receiver: trio.CancelScope | None = None

    @property
    def body(self):
        return b"request %d" % self.id


class SteppedLoop:
    """Runs trio in a thread one step at a time, because hypothesis rules are synchronous."""

    def __init__(self, window):
        self.clock = trio.testing.MockClock()
        self._steps, self._results = queue.SimpleQueue(), queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=[window], daemon=True)
        self._thread.start()
        self.run_step(lambda: None)

    def run_step(self, step):
        """Run `step`, and then every task until all are blocked."""
        self._steps.put(step)
        if error := self._results.get():
            self._results.put(error)  # The loop has ended, so later steps fail too.
            raise error

    def stop(self):
        self._steps.put(None)
        self._thread.join()

    def _run(self, window):
        try:
            trio.run(self._main, window, clock=self.clock)
        except BaseException as error:
            self._results.put(error)

    async def _main(self, window):
        announced = {"max_in_flight": window, "extensions": ["signals"]}
        async with (
            trio.open_nursery() as self.nursery,
            open_scripted_server(announced) as (self.client, self.peer),
        ):
            self.frames = []
            self.nursery.start_soon(self._read_frames)
            while step := self._steps.get():
                step()
                await wait_all_tasks_blocked()
                self._results.put(None)
            self.nursery.cancel_scope.cancel()

    async def _read_frames(self):
        while frame := await self.peer.read():
            if frame.kind != HEARTBEAT:
                self.frames.append((frame.kind, frame.id, frame.body))
            if frame.kind == CANCEL:  # Otherwise the client would replace the connection.
                await self.peer.send(pack_frame(HEARTBEAT, frame.id, type=RUNNING))


class ClientModel(RuleBasedStateMachine):
    loop = None

    @initialize(window=st.integers(1, 4))
    def connect(self, window):
        self.window, self.now = window, 0
        self.requests, self.in_flight = [], []
        self.late = self.unknown = 0
        self.expected_frames, self.expected, self.seen = [], [], []
        self.loop = SteppedLoop(window)

    # The model.

    def get_active_requests(self):
        return [request for request in self.requests if request.result is None]

    def complete_request(self, request, result, caller_cancelled=False):
        request.result = result
        if request in self.in_flight:
            self.expected_frames.append((CANCEL, request.id, b""))
        if caller_cancelled or (request.method == "submit" and result is RequestCancelled):
            return
        if request.method == "send" and request.accepted and request.receiver is None:
            request.stored = result is not RequestCancelled
        else:
            request.receiver = None
            self.expect_result(request)

    def expect_result(self, request):
        self.expected.append((request.id, request.result, request.written))

    def write_queued_requests(self):
        for request in self.get_active_requests():
            if not request.written and len(self.in_flight) < self.window:
                request.written = request.accepted = True
                self.in_flight.append(request)
                self.expected_frames.append((REQUEST, request.id, request.body))

    # The callers.

    def record_result(self, result):
        if isinstance(result, PipeError):
            self.seen.append((result.request_id, type(result), result.maybe_ran))
        else:
            self.seen.append((result.id, result.body, True))

    def spawn_task(self, scope, function, *args, **options):
        async def run_operation():
            with scope:
                try:
                    return_value = await function(*args, **options)
                except PipeError as error:
                    return_value = error
                if not isinstance(return_value, int):
                    self.record_result(return_value)

        self.loop.run_step(lambda: self.loop.nursery.start_soon(run_operation))

    def select_request(self, number, condition=bool):
        candidates = list(filter(condition, self.requests))
        return candidates[-1 - number % len(candidates)] if candidates else None

    @rule(method=st.sampled_from(["call", "send", "submit"]), timeout=st.sampled_from([1, 3, None]))
    def start_request(self, method, timeout):
        deadline = self.now + (timeout or float("inf"))
        request = Request(len(self.requests) + 1, method, deadline, trio.CancelScope())
        request.accepted = len(self.get_active_requests()) < self.window
        self.requests.append(request)
        callbacks = [self.record_result] * 2 if method == "submit" else []
        function = getattr(self.loop.client, method)
        self.spawn_task(request.scope, function, request.body, *callbacks, timeout=timeout)
        self.write_queued_requests()

    @rule(number=indices)
    def receive(self, number):
        if request := self.select_request(number, lambda candidate: candidate.accepted):
            scope = trio.CancelScope()
            if request.stored:
                request.stored = False
                self.expect_result(request)
            elif request.method == "send" and not (request.result or request.receiver):
                request.receiver = scope
            else:
                self.expected.append((request.id, UnknownRequest, True))
            self.spawn_task(scope, self.loop.client.receive, request.id)

    @rule(number=indices)
    def stop_receiving(self, number):
        if request := self.select_request(number, lambda candidate: candidate.receiver):
            self.loop.run_step(request.receiver.cancel)
            request.receiver = None

    @rule(number=indices)
    def cancel_by_id(self, number):
        if request := self.select_request(
            number, lambda candidate: candidate.accepted and candidate.method != "call"
        ):
            self.loop.run_step(lambda: self.loop.client.cancel(request.id))
            request.stored = False
            if request.result is None:
                self.complete_request(request, RequestCancelled)

    @rule(number=indices)
    def cancel_caller(self, number):
        if request := self.select_request(number, lambda candidate: candidate.result is None):
            self.loop.run_step(request.scope.cancel)
            if request.method == "call" or not request.accepted:
                self.complete_request(request, RequestCancelled, caller_cancelled=True)

    @rule()
    def advance_clock(self):
        self.now += 1
        self.loop.run_step(lambda: self.loop.clock.jump(1))
        for request in self.get_active_requests():
            if request.deadline <= self.now:
                self.complete_request(request, RequestTimeout)

    # The server.

    @precondition(lambda self: self.in_flight)
    @rule(number=indices, fails=st.booleans(), duplicate=st.booleans())
    def send_reply(self, number, fails, duplicate):
        request = self.in_flight.pop(number % len(self.in_flight))
        frames = [pack_frame(ERROR if fails else REPLY, request.id, request.body)] * (1 + duplicate)
        self.loop.run_step(lambda: self.loop.nursery.start_soon(self.loop.peer.send, *frames))
        self.unknown += duplicate
        if request.result is None:
            self.complete_request(request, RemoteError if fails else request.body)
        else:
            self.late += 1
        self.write_queued_requests()

    @invariant()
    def check_client_matches_model(self):
        assert self.loop.frames == self.expected_frames
        assert sorted(self.seen, key=repr) == sorted(self.expected, key=repr)
        statistics = self.loop.client.statistics()
        assert statistics.in_flight == min(len(self.get_active_requests()), self.window)
        assert statistics.unreceived == sum(request.stored for request in self.requests)
        assert (statistics.late_replies, statistics.unknown_replies) == (self.late, self.unknown)

    def teardown(self):
        if self.loop is None:
            return
        try:
            while self.in_flight:
                self.send_reply(0, fails=False, duplicate=False)
            for request in self.requests:
                if request.stored:
                    self.expect_result(request)
                    request.stored = False
                    self.spawn_task(trio.CancelScope(), self.loop.client.receive, request.id)
            self.check_client_matches_model()
            assert get_retained_counts(self.loop.client) == (0, 0)
        finally:
            self.loop.stop()


TestClientAgainstModel = ClientModel.TestCase
TestClientAgainstModel.settings = settings(max_examples=80, stateful_step_count=40)
