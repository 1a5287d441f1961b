"""The fault rules that are in force, and which requests they select."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from random import Random
from typing import Protocol, TypedDict
from weakref import WeakSet

from pipeclient.limits import validate_count
from pipeclient.message import MessageType

from .plans import FaultPlan, HeldReplies
from .type_selector import TypeSelector, resolve_type_filter

type Effect = Callable[[FaultPlan, Random], None]


class RuleFilter(TypedDict, total=False):
    """Which requests a rule selects. By default, all.

    Attributes:
        type: Only those of this message type: a number, a name or a typed method.
        rate: Each with this probability, from 0 to 1.
        times: At most this many.
    """

    type: TypeSelector | None
    rate: float
    times: int | None


class RuleListener(Protocol):
    def rules_changed(self) -> None:
        """This may be called on any thread."""


@dataclass(slots=True)
class _Rule:
    name: str
    effect: Effect
    needs_reply: bool
    random: Random  # Its own, so that a rule added later does not change its selection.
    type: MessageType | None
    rate: float
    times: int | None

    def __post_init__(self) -> None:
        if self.times is not None:
            validate_count("times", self.times)
        if not isinstance(self.rate, int | float) or not 0 <= self.rate <= 1:
            raise ValueError(f"rate must be from 0 to 1, not {self.rate!r:.60}")

    def matches_request(self, type: MessageType, is_one_way: bool) -> bool:
        if self.times == 0 or self.type not in (None, type) or (is_one_way and self.needs_reply):
            return False
        if self.random.random() >= self.rate:
            return False
        if self.times is not None:
            self.times -= 1
        return True


class RuleSet:
    """It may be used from any thread. `generation` counts the calls to `clear`."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._lock = threading.Lock()
        self._rules: list[_Rule] = []
        self._holds: list[HeldReplies] = []
        self._unsupported_rules: list[dict[str, str]] = []  # For each listener: reasons by name.
        self._listeners = WeakSet[RuleListener]()
        self.is_all_frozen = False
        self.generation = 0

    def add_rule(
        self, name: str, effect: Effect, options: RuleFilter, needs_reply: bool = True
    ) -> None:
        for option in options.keys() - RuleFilter.__annotations__.keys():
            raise TypeError(f"{name} has no option {option!r}: a rule takes type, rate and times")
        type = resolve_type_filter(options.get("type"))
        rate, times = options.get("rate", 1.0), options.get("times")
        with self._lock:
            random = Random(f"{self._seed}/{self.generation}/{len(self._rules)}")
            rule = _Rule(name, effect, needs_reply, random, type, rate, times)
            for reasons in self._unsupported_rules:
                _validate_rule(rule, reasons)
            self._rules.append(rule)
            if name == "freeze" and (rule.type, rule.rate, rule.times) == (None, 1, None):
                self.is_all_frozen = True
                self._notify_listeners()

    def add_hold(self, hold: HeldReplies) -> None:
        with self._lock:
            self._holds.append(hold)

    def add_listener(self, listener: RuleListener) -> None:
        with self._lock:
            self._listeners.add(listener)

    def clear(self) -> None:
        with self._lock:
            for hold in self._holds:
                hold.set_release_count(0)
            self._rules, self._holds, self.is_all_frozen = [], [], False
            self.generation += 1
            self._notify_listeners()

    @contextmanager
    def forbid_rules(self, reasons: dict[str, str]) -> Iterator[None]:
        """Refuse the named rules, now and for as long as the block runs."""
        with self._lock:
            for rule in self._rules:
                _validate_rule(rule, reasons)
            self._unsupported_rules.append(reasons)
        try:
            yield
        finally:
            with self._lock:
                self._unsupported_rules.remove(reasons)

    def evaluate_rules(self, type: MessageType, is_one_way: bool) -> FaultPlan | None:
        plan = None
        with self._lock:
            for rule in self._rules:
                if rule.matches_request(type, is_one_way):
                    plan = plan or FaultPlan(self.generation)
                    rule.effect(plan, rule.random)
        return plan

    def _notify_listeners(self) -> None:
        for listener in self._listeners:
            listener.rules_changed()


def _validate_rule(rule: _Rule, reasons: dict[str, str]) -> None:
    if rule.name in reasons:
        raise ValueError(f"the {rule.name} fault is not supported {reasons[rule.name]}")
