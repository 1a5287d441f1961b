"""Which failed requests are sent again, when, and to which server."""

from functools import partial
from typing import Final

from ..errors import ErrorCode, PipeError, RemoteError
from ..protocol.send_queue import OutgoingCall, SendQueue
from ..reactor.interface import Reactor
from .balancer import Balancer
from .dispatcher import Dispatcher
from .options import RetryPolicy

_INITIAL_TOKENS: Final = 10.0
_MAX_TOKENS: Final = 100.0
_TOKENS_PER_REQUEST: Final = 0.1
_TOKENS_PER_SECOND: Final = 1.0


class RetryBudget:
    """A token bucket that keeps retries to a fraction of the requests."""

    def __init__(self, reactor: Reactor, dispatcher: Dispatcher) -> None:
        self._reactor = reactor
        self._dispatcher = dispatcher
        self._tokens = _INITIAL_TOKENS
        self._last_id, self._last_time = dispatcher.last_id, reactor.now()

    def acquire_token(self) -> bool:
        # IDs count the requests, which avoids an update for each one.
        last_id, now = self._dispatcher.last_id, self._reactor.now()
        self._tokens += (last_id - self._last_id) * _TOKENS_PER_REQUEST
        self._tokens = min(self._tokens + (now - self._last_time) * _TOKENS_PER_SECOND, _MAX_TOKENS)
        self._last_id, self._last_time = last_id, now
        has_token = self._tokens >= 1
        self._tokens -= has_token
        return has_token


class Retrier:
    """A `RetryListener` that applies a `RetryPolicy`. `balancer` is set for a pool."""

    def __init__(self, reactor: Reactor, dispatcher: Dispatcher, policy: RetryPolicy) -> None:
        self.balancer: Balancer | None = None
        self._reactor = reactor
        self._dispatcher = dispatcher
        self._policy = policy
        self._budget = RetryBudget(reactor, dispatcher)

    def record_failed_attempt(self, call: OutgoingCall) -> bool:
        call.failed_queues += (call.queue,)
        return len(call.failed_queues) < self._policy.max_attempts

    def retry_call(self, call: OutgoingCall, error: PipeError) -> bool:
        if not (
            isinstance(error, RemoteError)
            and call.is_repeatable
            and self.record_failed_attempt(call)
        ):
            return False
        balancer = self._get_balancer(call)
        if balancer is not None and error.code == ErrorCode.OVERLOADED:
            queue = balancer.select_other_server(call.failed_queues)
            if queue is not None:
                self._move_call(call, queue)
                return True
        if error.code not in self._policy.codes or (balancer is None and _is_overtaken(call)):
            return False
        retry_time = self._reactor.now() + self._policy.backoff.compute_delay(
            len(call.failed_queues)
        )
        if retry_time >= call.deadline or not self._budget.acquire_token():
            return False
        # Until then it is still pending on its queue, so it holds its slot and its key.
        self._reactor.call_at(retry_time, partial(self._resend_call, call, error))
        return True

    def _resend_call(self, call: OutgoingCall, error: PipeError) -> None:
        if call.result is not None:
            return
        if (balancer := self._get_balancer(call)) is not None:
            queue = balancer.select_other_server(call.failed_queues)
            self._move_call(call, queue or call.select_queue())
        elif _is_overtaken(call):
            self._dispatcher.fail_call(call, error)
        else:
            call.queue.requeue_calls([call])

    def _get_balancer(self, call: OutgoingCall) -> Balancer | None:
        """Return None if `call` is ordered with the other requests of its connection."""
        balancer = self.balancer
        return balancer if balancer and call.select_queue == balancer.select_least_loaded else None

    def _move_call(self, call: OutgoingCall, queue: SendQueue) -> None:
        call.queue.pending_count -= 1
        call.consumer = None
        self._dispatcher.route_call(call, queue)


def _is_overtaken(call: OutgoingCall) -> bool:
    """Whether a later message was written, or may be on the next connection."""
    return call.queue.last_written_id != call.id or call.queue.consumer is not call.consumer
