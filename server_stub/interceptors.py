"""Wrapping a route's handler in the server's interceptors."""

import dataclasses
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import Any

from pipeclient.message import Message
from pipeclient.protocol.results import convert_result

from .request import Request
from .routes import HandlerKind, Route, is_async_callable

#: Runs the inner interceptors and the handler. It returns the reply, or raises what they raised.
type CallNext = Callable[[Request], Awaitable[bytes | Message]]
type Interceptor = Callable[[Request, CallNext], Awaitable[Any]]


def validate_interceptors(interceptors: Iterable[Interceptor]) -> tuple[Interceptor, ...]:
    if not isinstance(interceptors, Iterable):
        raise TypeError(f"interceptors must be a list, not {interceptors!r:.60}")
    interceptors = tuple(interceptors)
    for each in interceptors:
        if not is_async_callable(each):
            raise TypeError(f"an interceptor is an async function, not {each!r:.60}")
    return interceptors


def intercept_route(route: Route, interceptors: tuple[Interceptor, ...]) -> Route:
    if not interceptors:
        return route
    if route.is_stream:
        return dataclasses.replace(route, interceptors=interceptors)
    handler = partial(_call_in_thread, route.handler) if route.is_blocking else route.handler
    return dataclasses.replace(
        route, handler=chain_interceptors(interceptors, handler), kind=HandlerKind.ASYNC
    )


def chain_interceptors(
    interceptors: Sequence[Interceptor], handler: Callable[[Request], Awaitable[Any]]
) -> Callable[[Request], Awaitable[Any]]:
    """Return a function whose result is a native coroutine, which is all that workers can step."""
    for interceptor in reversed(interceptors):
        handler = _bind_interceptor(interceptor, handler)
    return handler


def _bind_interceptor(
    interceptor: Interceptor, handler: Callable[[Request], Awaitable[Any]]
) -> Callable[[Request], Awaitable[Any]]:
    async def call_next(request: Request) -> bytes | Message:
        result = await handler(request)
        return result if type(result) is bytes else convert_result(result)

    async def call_interceptor(request: Request) -> Any:
        return await interceptor(request, call_next)

    return call_interceptor


def _call_in_thread(handler: Callable[[Request], Any], request: Request) -> Awaitable[Any]:
    return request.session.run_in_thread(handler, request)
