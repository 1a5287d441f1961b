"""Load shedding: refusing, when its turn comes, a request that can no longer finish in time.

Without it, each request of a long queue starts just before its deadline, and none is answered.
"""

from math import inf
from typing import Final

from pipeclient.errors import ErrorCode, RemoteError
from pipeclient.protocol.incoming_call import IncomingCall

# The share of a timeout that is left for the network, and below which a wait is no queueing.
_MARGIN: Final = 0.1
_SAMPLE_COUNT: Final = 16


class LoadShedder:
    """One queue's. Threads may update it too, since a lost update only delays the estimate.

    Attributes:
        end_time: It sheds until then, which is one timeout after the last expiry or refusal.
    """

    __slots__ = ("_durations", "_run_time", "end_time")

    def __init__(self) -> None:
        self.end_time = -inf
        self._durations: dict[object, tuple[float, ...]] = {}  # By message type.
        self._run_time = 0.0  # Of the handlers since the first expiry.

    def record_expiry(self, call: IncomingCall, start_time: float | None, now: float) -> None:
        if now >= self.end_time:
            self._durations, self._run_time = {}, 0.0
        self._extend_shedding(call, now)
        if start_time is not None:  # It needed longer than it got, by an unknown amount.
            if self._durations:  # The first may be the single slow request.
                self._run_time += now - start_time
            self._add_sample(call, 2 * (now - start_time))

    def record_duration(self, call: IncomingCall, seconds: float) -> None:
        self._add_sample(call, seconds)
        self._run_time += seconds

    def find_refusal(self, call: IncomingCall, now: float) -> RemoteError | None:
        margin, remaining = _get_margin(call), call.deadline - now
        # The backlog behind a single slow request gets the time to drain.
        if self._run_time < margin or not has_queued(call, now):
            return None
        # The second longest, so that one outlier refuses nothing.
        durations = sorted(self._durations.get(_get_received_type(call), ()))
        needed = margin + (durations[-2] if len(durations) > 1 else 0.0)
        if remaining >= needed:
            return None
        self._extend_shedding(call, now)
        text = f"the request has {remaining:.3f} s left after queueing, and needs {needed:.3f} s"
        return RemoteError(ErrorCode.OVERLOADED, text)

    def _add_sample(self, call: IncomingCall, seconds: float) -> None:
        type = _get_received_type(call)
        durations = self._durations.get(type, ())
        self._durations[type] = *durations[1 - _SAMPLE_COUNT :], seconds

    def _extend_shedding(self, call: IncomingCall, now: float) -> None:
        self.end_time = max(self.end_time, now + _get_timeout(call))


def has_expired_after_queueing(call: IncomingCall, start_time: float | None, now: float) -> bool:
    """For a stopped call. Its caller's CANCEL may come just before its deadline."""
    is_expiry = call.deadline - now < _get_margin(call)
    return is_expiry and has_queued(call, now if start_time is None else start_time)


def has_queued(call: IncomingCall, start_time: float) -> bool:
    return call.deadline - start_time < (1 - _MARGIN) * _get_timeout(call)


def _get_margin(call: IncomingCall) -> float:
    return _MARGIN * _get_timeout(call)


def _get_timeout(call: IncomingCall) -> float:
    """Return the seconds that the caller allowed; 0 if it set no limit."""
    _, _, _, _, timeout_ms, _, _, _ = call.frame
    return timeout_ms / 1000


def _get_received_type(call: IncomingCall) -> object:
    """Unlike `call.type`, a handler cannot change this."""
    _, _, _, type, _, _, _, _ = call.frame
    return type
