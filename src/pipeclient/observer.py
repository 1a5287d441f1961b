"""Events for metrics and tracing, on clients and servers."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal
lazy from inspect import iscoroutinefunction

from .errors import ErrorCode, PipeError, RemoteError
from .message import Message, MessageType

log = logging.getLogger("pipeclient")


@dataclass(eq=False)
class ObservedRequest:
    """One request or one-way message, as an `Observer` sees it from start to end.

    Attributes:
        side: The role of the endpoint that reports it. In a `Peer.call`, the roles are swapped.
        address: The peer's address.
        id: The request's ID; 0 for a one-way message.
        type: Its message type.
        headers: Its headers. What a client's observer adds is sent, except under a layout.
        started: When it started, on trio's clock.
        state: Reserved for the observer's data, such as a span.
        is_known_type: False on a server that has no route for `type`, which the peer chose.
        is_peer_call: A server made it with `Peer.call`, so the peer chose `address` or `type`.
    """

    side: Literal["client", "server"]
    address: str
    id: int
    type: MessageType
    headers: dict[str, Any]
    started: float
    state: Any = None
    is_known_type: bool = True
    is_peer_call: bool = False


class Observer:
    """Override any of the event methods. They run on the I/O loop, so they must not block.

    An exception from an event method is logged, and does not affect the request.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__ == __name__:  # Avoids importing `inspect` with the package.
            return
        for event in (
            "connected",
            "connect_failed",
            "disconnected",
            "request_started",
            "request_ended",
        ):
            if iscoroutinefunction(getattr(cls, event)):
                raise TypeError(f"{cls.__name__}.{event} must be synchronous: it is not awaited")

    def connected(self, address: str) -> None:
        """A connection is ready for requests."""

    def connect_failed(self, address: str, error: PipeError) -> None:
        """A connection attempt has failed or was refused."""

    def disconnected(self, address: str, error: PipeError | None) -> None:
        """A connection has ended; `error` is None after a graceful close."""

    def request_started(self, request: ObservedRequest) -> None:
        """Runs in the caller's context, or on a server in the one that the handler inherits."""

    def request_ended(
        self, request: ObservedRequest, outcome: Message | PipeError | None, duration: float
    ) -> None:
        """`outcome` is the reply or the error; None for a one-way message that succeeded.

        If a handler crashed, its exception is the error's `__cause__`. That has its traceback only
        until this method returns.
        """


class _ObserverGroup(Observer):
    """Each member has its own `state`, and is unaffected by the others' exceptions."""

    def __init__(self, members: Sequence[Observer]) -> None:
        self._members = tuple(members)

    def connected(self, address: str) -> None:
        for member in self._members:
            notify_observer(member.connected, address)

    def connect_failed(self, address: str, error: PipeError) -> None:
        for member in self._members:
            notify_observer(member.connect_failed, address, error)

    def disconnected(self, address: str, error: PipeError | None) -> None:
        for member in self._members:
            notify_observer(member.disconnected, address, error)

    def request_started(self, request: ObservedRequest) -> None:
        request.state = []
        for member in self._members:
            request.state.append(own_request := replace(request, state=None))
            notify_observer(member.request_started, own_request)
            request.headers = own_request.headers

    def request_ended(
        self, request: ObservedRequest, outcome: Message | PipeError | None, duration: float
    ) -> None:
        for member, own_request in zip(self._members, request.state, strict=False):
            own_request.id, own_request.address = request.id, request.address
            notify_observer(member.request_ended, own_request, outcome, duration)


def combine_observers(option: Observer | Sequence[Observer] | None) -> Observer | None:
    """Validate the `observer` option, and return one observer that stands for all of it."""
    if option is None:
        return None
    members: Sequence[Any] = option if isinstance(option, list | tuple) else [option]
    for member in members:
        if not isinstance(member, Observer):
            raise TypeError(f"observer must be of type Observer, or a list, not {member!r:.60}")
    return _ObserverGroup(members) if len(members) > 1 else next(iter(members), None)


def status_of(outcome: Message | PipeError | None) -> str:
    """Return a metric label: "OK", a `RemoteError`'s code, or another error's class name."""
    if isinstance(outcome, RemoteError):
        return next((code.name for code in ErrorCode if code == outcome.code), f"{outcome.code:d}")
    return type(outcome).__name__ if isinstance(outcome, PipeError) else "OK"


def notify_observer(event: Callable[..., object], *args: object) -> None:
    try:
        event(*args)
    except Exception:
        log.exception("an observer failed")
