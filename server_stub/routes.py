"""A handler, and how its requests are to be run."""

import inspect
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from types import FunctionType
from typing import Any, Literal, cast

from pipeclient.compilation import await_call
from pipeclient.errors import ErrorCode, RemoteError
from pipeclient.message import format_type
from pipeclient.protocol.incoming_call import IncomingCall
from pipeclient.typed import BaseMethod
from pipeclient.wire.frames import FLAG_STREAM, FLAG_UPLOAD, Capabilities

type Order[Request] = Literal["connection", "none"] | Callable[[Request], Hashable]
type OrderKeys[Value] = Callable[[Value], Iterable[Hashable]]


class HandlerKind(Enum):
    """How the executor starts a request."""

    ASYNC = auto()
    THREAD = auto()
    STREAM = auto()  # In either direction, with a task of its own.
    RESERVATION = auto()  # Not a request: it holds a key for one that has several.


@dataclass(frozen=True, slots=True, kw_only=True)
class Route:
    """A handler, and how its requests are to be run.

    Attributes:
        handler: What the executor calls. Except for a stream, that includes the interceptors.
        is_blocking: The application's function runs on a thread.
        is_simple: It has one ordinary reply, from the connection's actor.
        interceptors: Those that a stream's runner has to apply.
    """

    handler: Callable[[Any], Any]
    kind: HandlerKind
    order: Order[Any]
    order_keys: OrderKeys[Any] | None = None
    is_one_way: bool = False
    is_blocking: bool = False
    is_simple: bool = False
    streams_requests: bool = False
    streams_replies: bool = False
    interceptors: tuple[Callable[..., Any], ...] = ()
    method: BaseMethod[Any, Any] | None = None
    docstring: str | None = None

    @property
    def is_stream(self) -> bool:
        return self.kind is HandlerKind.STREAM

    @property
    def is_keyed(self) -> bool:
        return callable(self.order) or self.order_keys is not None


def validate_order(order: object) -> None:
    if not callable(order) and order not in ("connection", "none"):
        raise ValueError(f"order is 'connection', 'none' or a function, not {order!r:.60}")
    if inspect.iscoroutinefunction(order):
        raise TypeError("an order function returns its key at once, so it cannot be async")


def create_route(
    handler: Callable[..., Any],
    order: Any,
    is_one_way: Any,
    streams_requests: Any = False,
    order_keys: OrderKeys[Any] | None = None,
) -> Route:
    if not callable(handler):
        raise TypeError(f"a handler is a function, not {handler!r:.60}")
    validate_order(order)
    if order_keys is not None and (not callable(order_keys) or is_async_callable(order_keys)):
        raise TypeError(f"order_keys must be a synchronous function, not {order_keys!r:.60}")
    functions, docstring = _get_functions(handler), inspect.getdoc(_unwrap_partial(handler))
    is_async_generator = any(map(inspect.isasyncgenfunction, functions))
    streams_replies = is_async_generator or any(map(inspect.isgeneratorfunction, functions))
    is_coroutine = not streams_replies and is_async_callable(handler)
    if is_coroutine and not any(map(_is_async_def, functions)):
        handler = partial(await_call, handler)
    if not streams_replies and any(map(_wraps_generator, functions)):
        raise TypeError(
            f"{handler!r:.80} wraps a generator but is not one, so it cannot stream: make the "
            "decorator's wrapper yield the items, or if it returns one reply, delete `__wrapped__`"
        )
    is_stream = streams_replies or streams_requests
    if is_stream and is_one_way:
        raise ValueError("a one-way route cannot stream")
    kind = HandlerKind.ASYNC if is_coroutine else HandlerKind.THREAD
    return Route(
        handler=handler,
        kind=HandlerKind.STREAM if is_stream else kind,
        order=order,
        order_keys=order_keys,
        is_one_way=bool(is_one_way),
        is_blocking=not (is_coroutine or is_async_generator),
        is_simple=order == "connection" and not (is_stream or is_one_way or order_keys),
        streams_requests=bool(streams_requests),
        streams_replies=streams_replies,
        docstring=docstring,
    )


def is_async_callable(function: Any) -> bool:
    return any(map(inspect.iscoroutinefunction, _get_functions(function)))


def validate_call_type(
    route: Route | None, call: IncomingCall, capabilities: Capabilities
) -> Route:
    """Return the route, or raise why it cannot take this call."""
    if route is None:
        text = f"there is no route for type {format_type(call.type)}"
        raise RemoteError(ErrorCode.UNKNOWN_TYPE, text)
    flags = 0 if call.is_one_way else call.frame[2]
    reason: object
    if capabilities.has_codec and (route.streams_requests or route.streams_replies):
        reason = "streams, which a server cannot do under a codec"
    elif route.streams_requests != bool(flags & FLAG_UPLOAD):
        reason = (
            "takes a stream of items: use open_stream(), or --request-stream on the command line"
            if route.streams_requests
            else "takes no stream of items: its route needs request_stream=True"
        )
    elif not route.streams_replies:
        is_mismatch = flags & FLAG_STREAM and not route.streams_requests
        reason = is_mismatch and "does not stream its reply: use call(), or drop --stream"
    elif call.is_one_way or (capabilities.has_frame_kinds and not flags & FLAG_STREAM):
        reason = "streams its reply: use stream(), or --stream on the command line"
    else:
        reason = not capabilities.supports_streams and "streams, which UDP cannot carry"
    if reason:
        raise RemoteError(ErrorCode.BAD_REQUEST, f"type {format_type(call.type)} {reason}")
    return route


def _get_functions(handler: Any) -> tuple[Any, ...]:
    return handler, type(handler).__call__, type(_unwrap_partial(handler)).__call__


def _unwrap_partial(function: object) -> object:
    while isinstance(function, partial):
        function = function.func
    return function


def _wraps_generator(function: Any) -> bool:
    function = inspect.unwrap(cast("Any", _unwrap_partial(function)))
    return inspect.isasyncgenfunction(function) or inspect.isgeneratorfunction(function)


def _is_async_def(function: object) -> bool:
    """Whether it is sure to return a native coroutine: workers can step no other awaitable."""
    function = _unwrap_partial(function)
    function = getattr(function, "__func__", function)
    return type(function) is FunctionType and bool(
        function.__code__.co_flags & inspect.CO_COROUTINE
    )
