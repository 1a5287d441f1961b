"""The routes that `Stub.reply` puts in place of handlers."""

import dataclasses
from collections.abc import AsyncIterator, Callable
from typing import Any

from pipeclient.errors import ProtocolError, RemoteError
from pipeclient.message import Message, convert_to_bytes, format_type
from pipeclient.typed import BaseMethod

from ..request import Request
from ..routes import Route, create_route

type _Answer = bytes | Message | RemoteError


def create_stubbed_route(
    answer: object,
    method: BaseMethod[Any, Any] | None,
    own_route: Route | None,
    request_stream: bool,
    record_upload: Callable[[Request, list[Message]], None],
) -> Route:
    """The route has the shape of `method`, or else of `own_route` and the other arguments."""
    shape = method or own_route
    streams_requests = request_stream or (shape is not None and shape.streams_requests)
    streams_replies = shape is not None and shape.streams_replies
    values = [answer]
    # For a method with one reply, a list is that reply's value.
    if isinstance(answer, list) and (method is None or streams_replies):
        values, streams_replies = answer, True
    answers = [_encode_answer(value, method) for value in values]

    async def read_upload(request: Request) -> None:
        if streams_requests:
            record_upload(request, [item async for item in request.stream])

    async def return_answer(request: Request) -> bytes | Message:
        await read_upload(request)
        return _return_or_raise(answers[0])

    async def stream_answers(request: Request) -> AsyncIterator[bytes | Message]:
        # The items come first, since a client may read one before it sends the next.
        for each in answers:
            yield _return_or_raise(each)
        await read_upload(request)

    handler = stream_answers if streams_replies else return_answer
    route = create_route(handler, "connection", False, streams_requests)
    return dataclasses.replace(route, method=method or (own_route.method if own_route else None))


def _encode_answer(value: Any, method: BaseMethod[Any, Any] | None) -> _Answer:
    if isinstance(value, Message | RemoteError):
        return value
    if method is None:
        return convert_to_bytes(value)
    body = convert_to_bytes(method.encode(value))
    try:
        method.decode_reply(Message(body))
    except ProtocolError as error:
        raise TypeError(
            f"{value!r:.60} is not a reply of {format_type(method.type)}: {error.__cause__}"
        ) from None
    return body


def _return_or_raise(answer: _Answer) -> bytes | Message:
    if isinstance(answer, RemoteError):  # A shared instance would accumulate tracebacks.
        raise RemoteError(answer.code, answer.message, answer.details)
    return answer
