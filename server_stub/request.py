"""What a handler is given, and what it may return."""

from collections.abc import Awaitable, Callable
from contextvars import Context
from math import inf
from typing import Any, Final, Protocol

from pipeclient.compilation import mypyc_attr
from pipeclient.errors import ErrorCode, RemoteError, RequestCancelled, RequestTimeout
from pipeclient.message import format_type
from pipeclient.protocol.incoming import IncomingCalls
from pipeclient.protocol.incoming_call import HandlerResult, IncomingCall
from pipeclient.protocol.results import convert_result, extract_remote_error, unwrap_group
from pipeclient.reactor.interface import Reactor

from .actor import Actor
from .peer import Peer
from .request_stream import RequestStream
from .routes import Route

# The clocks of a handler's deadline and of the calls that inherit it may differ by this much.
_DEADLINE_TOLERANCE: Final = 0.005
LEAK_MESSAGE: Final = (
    "a cancel scope or nursery was left open: close each async generator that holds one with "
    "contextlib.aclosing"
)


class RequestOwner(Protocol):
    """One client's session, as its requests see it."""

    reactor: Reactor
    calls: IncomingCalls[Request]
    is_aborted: bool
    has_json_bodies: bool

    def report_exception(self, source: str, error: BaseException) -> None: ...
    def run_in_thread(
        self, handler: Callable[[Request], Any], request: Request
    ) -> Awaitable[Any]: ...


class Cancellable(Protocol):
    def cancel(self) -> None: ...


@mypyc_attr(allow_interpreted_subclasses=True)
class Request(IncomingCall):
    """A message for a handler.

    Attributes:
        deadline: When its caller stops waiting, on the event loop's clock; `math.inf` if never.
        peer: Who sent it.
        stream: The items of its upload, if its route has `request_stream=True`.
    """

    __slots__ = (
        "actor",
        "actor_key",
        "calls",
        "context",
        "crash",
        "peer",
        "route",
        "session",
        "start_time",
        "stream",
        "task",
    )

    peer: Peer
    stream: RequestStream
    session: RequestOwner
    calls: IncomingCalls[Request]  # Its session's.
    route: Route
    actor: Actor[Request] | None  # Whose mailbox it has entered.
    actor_key: Any  # Only if its route is keyed: one key, or the set from `order_keys`.
    context: Context  # What its handler's context is copied from.
    crash: BaseException | None  # Only while it is observed.
    start_time: float  # When its handler started; inf while it waits for a thread again.
    task: Cancellable | None  # Set while its async handler waits, or its stream runs.

    def time_left(self) -> float:
        """Seconds until `deadline`, and 0 once the caller has cancelled. Works from any thread."""
        return 0.0 if self.stop_code else max(self.deadline - self.session.reactor.now(), 0.0)

    def get_inherited_timeout(self) -> float:
        is_running = not self.stop_code and self.session.calls.calls.get(self.key) is self
        return self.time_left() if is_running else inf


def normalize_result(request: Request, value: object) -> HandlerResult:
    """Turn what a handler returned into a result, before its next request can change it.

    Neither this nor `convert_exception` raises: that would end a worker or a thread.
    """
    try:
        return convert_result(value)
    except BaseException as error:
        return convert_exception(request, error)


def convert_exception(request: Request, error: BaseException) -> RemoteError:
    """Return what the client is told of a handler's exception. Only a deliberate one has text."""
    if (remote_error := extract_remote_error(error)) is not None:
        return remote_error
    is_stopped = request.stop_code or request.session.is_aborted
    cause, reactor = unwrap_group(error), request.session.reactor
    if is_stopped and (reactor.is_cancellation(error) or isinstance(cause, RequestCancelled)):
        return RemoteError(ErrorCode(request.stop_code or ErrorCode.CANCELLED))
    if isinstance(cause, RequestTimeout) and request.deadline < reactor.now() + _DEADLINE_TOLERANCE:
        return RemoteError(ErrorCode.DEADLINE, "its deadline passed")  # A call inherited it.
    request.session.report_exception(f"the handler for type {format_type(request.type)}", error)
    if getattr(request, "observed", None) is not None and request.crash is None:
        request.crash = error  # Not yet the `__cause__`, which `error_reply` could send.
    return RemoteError(ErrorCode.INTERNAL, "the handler failed; the server's log has the cause")
