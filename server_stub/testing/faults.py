"""`Faults`: the rules by which a server misbehaves."""

from collections.abc import MutableMapping
from contextlib import AbstractContextManager
from random import Random
from typing import Unpack, get_args

from pipeclient.errors import RemoteError
from pipeclient.limits import validate_count, validate_duration
from pipeclient.message import MessageType
from pipeclient.reactor.interface import Reactor
from pipeclient.wire.frames import WireFormat
from pipeclient.wire.native import create_error_frame

from ..config import FaultSource
from ..routes import Route
from .injector import FaultInjector
from .plans import DisconnectPhase, FaultPlan, HeldReplies, Hold
from .rules import Effect, RuleFilter, RuleSet


class Faults(FaultSource):
    """Rules for `Server(faults=)`. Add them at any time, from any thread.

    Each rule takes `type=None, rate=1.0, times=None`, and selects among the requests that arrive
    after it was added. The same `seed`, rules and order of arrival give the same selection.
    """

    def __init__(self, seed: int = 0) -> None:
        if not isinstance(seed, int):
            raise TypeError(f"seed must be an integer, not {seed!r:.60}")
        self._rules = RuleSet(seed)

    def delay(self, seconds: float | tuple[float, float], **options: Unpack[RuleFilter]) -> None:
        """Delay each reply by `seconds`, or by a random time in `(low, high)`."""
        span = seconds if isinstance(seconds, tuple) and len(seconds) == 2 else (seconds, seconds)
        low, high = (validate_duration("a delay", each, finite=True) for each in span)
        if low > high:
            raise ValueError(f"a delay's range is (low, high), not ({low:g}, {high:g})")

        def add_delay(plan: FaultPlan, random: Random) -> None:
            plan.delay += random.uniform(low, high)

        self._rules.add_rule("delay", add_delay, options)

    def drop(self, **options: Unpack[RuleFilter]) -> None:
        """Run the handler, and send no reply."""
        self._rules.add_rule("drop", _create_setter("is_dropped", True), options)

    def duplicate(self, **options: Unpack[RuleFilter]) -> None:
        """Run the handler once, and send its reply twice."""
        self._rules.add_rule("duplicate", _create_setter("is_duplicated", True), options)

    def error(
        self, code: int, message: str = "", details: object = None, **options: Unpack[RuleFilter]
    ) -> None:
        """Answer with this error, without running the handler."""
        effect = _create_setter("error", RemoteError(code, message, details))
        create_error_frame(code, message, 2**32 - 1, details=details)  # Validates `details`.
        self._rules.add_rule("error", effect, options, needs_reply=False)

    def disconnect(self, when: DisconnectPhase, **options: Unpack[RuleFilter]) -> None:
        """Reset the connection "before" the handler, "after" it, or "mid_frame" in its reply."""
        if when not in get_args(DisconnectPhase.__value__):
            raise ValueError(f"disconnect takes before, after or mid_frame, not {when!r:.60}")
        effect = _create_setter("disconnect", when)
        self._rules.add_rule("disconnect", effect, options, needs_reply=when != "before")

    def hold(self, **options: Unpack[RuleFilter]) -> Hold:
        """Run the handlers, and keep their replies until the result's `release`."""
        replies = HeldReplies()

        def add_hold(plan: FaultPlan, _: Random) -> None:
            if not replies.is_released:
                plan.holds.append(replies)

        self._rules.add_rule("hold", add_hold, options)
        self._rules.add_hold(replies)
        return Hold(replies)

    def trickle(self, size: int, pause: float = 0.0, **options: Unpack[RuleFilter]) -> None:
        """Write each reply `size` bytes at a time, `pause` seconds apart."""
        validate_count("size", size)
        effect = _create_setter("trickle", (size, validate_duration("pause", pause, finite=True)))
        self._rules.add_rule("trickle", effect, options)

    def freeze(self, **options: Unpack[RuleFilter]) -> None:
        """Neither read nor write until `clear`, and keep the sockets open.

        Alone, this freezes every connection now, and each new one. With `type`, `rate` or
        `times`, it freezes the connection on which a selected request arrives, before its handler.
        """
        self._rules.add_rule("freeze", _create_setter("freezes", True), options, needs_reply=False)

    def clear(self) -> None:
        """Remove the rules, resume frozen connections, and send the held or delayed replies."""
        self._rules.clear()

    def register_listener(
        self, is_datagram: bool, has_errors: bool
    ) -> AbstractContextManager[None]:
        reasons = {}
        if is_datagram:
            reasons["disconnect"] = "over UDP, which has no connections: use drop"
            reasons["trickle"] = "over UDP, where a datagram arrives whole: use delay"
        if not has_errors:
            reasons["error"] = "under a layout, unless Server(error_reply=) encodes the error"
        return self._rules.forbid_rules(reasons)

    def create_decorator(
        self, reactor: Reactor, wire: WireFormat, routes: MutableMapping[MessageType, Route]
    ) -> FaultInjector:
        return FaultInjector(reactor, wire, routes, self._rules)


def _create_setter(name: str, value: object) -> Effect:
    return lambda plan, _: setattr(plan, name, value)
