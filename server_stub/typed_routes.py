"""The routes of typed methods, whose handlers take and give values."""

import dataclasses
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, closing
from typing import Any, Self

from pipeclient.typed import BaseMethod

from .request import Request
from .routes import Order, OrderKeys, Route, create_route


class Values[T]:
    """The values of an upload: for `async for`, or in a plain `def` handler for `for`."""

    def __init__(self, method: BaseMethod[T, Any], request: Request) -> None:
        self._decode = method.decode_request
        self._items = request.stream

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        return self._decode(await self._items.__anext__())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        return self._decode(next(self._items))


def create_typed_route(
    method: BaseMethod[Any, Any],
    handler: Callable[..., Any],
    order: Order[Any],
    order_keys: OrderKeys[Any] | None,
) -> Route:
    """Wrap `handler` in a function of the same kind, so that a plain one decodes on a thread."""
    route = create_route(handler, order, False, method.streams_requests, order_keys)
    if route.streams_replies != method.streams_replies:
        replies, verb = (
            ("many replies", "must") if method.streams_replies else ("one reply", "cannot")
        )
        name = type(method).__name__
        raise TypeError(f"a {name} has {replies}, so its handler {verb} be a generator")

    decode: Callable[[Any, Request], Any] = (
        Values if method.streams_requests else type(method).decode_request
    )

    def handle_in_thread(request: Request) -> object:
        variant = method.json_variant if request.session.has_json_bodies else method
        return variant.encode(handler(decode(variant, request), request))

    async def handle_in_loop(request: Request) -> object:
        variant = method.json_variant if request.session.has_json_bodies else method
        return variant.encode(await handler(decode(variant, request), request))

    def stream_in_thread(request: Request) -> Iterator[object]:
        with closing(handler(decode(method, request), request)) as replies:
            yield from map(method.encode, replies)

    async def stream_in_loop(request: Request) -> AsyncIterator[object]:
        async with aclosing(handler(decode(method, request), request)) as replies:
            resume = replies.__anext__()
            while True:
                try:
                    reply = await resume
                except StopAsyncIteration:
                    return
                body = method.encode(reply)
                try:
                    yield body
                except GeneratorExit:
                    raise
                except BaseException as error:  # A timeout that `handler` holds across its yield.
                    resume = replies.athrow(error)
                else:
                    resume = replies.__anext__()

    def get_keys(request: Request) -> Any:
        assert order_keys is not None
        variant = method.json_variant if request.session.has_json_bodies else method
        return order_keys(decode(variant, request))

    wrappers: Any = (
        (stream_in_loop, stream_in_thread)
        if route.streams_replies
        else (handle_in_loop, handle_in_thread)
    )
    return dataclasses.replace(
        route,
        handler=wrappers[route.is_blocking],
        order_keys=get_keys if order_keys and not method.streams_requests else order_keys,
        method=method,
    )
