"""The streams of typed methods, whose items are values."""

from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Iterator
from contextlib import aclosing, contextmanager, nullcontext
from contextvars import copy_context
from typing import Any, Final, Self

from ..errors import RemoteError, RequestCancelled
from ..message import Message
from ..reactor.interface import Reactor, Task
from ..reactor.waiting import WaitQueue, wait_uncancelled
from ..typed import BaseMethod
from .duplex import DuplexStream
from .streams import Stream

_CANCELLED_MESSAGE: Final = "the upload's iterable was cancelled before its end"


class TypedStream[ReplyT]:
    """The replies of a `ServerStreamMethod`, for `async for`."""

    def __init__(self, method: BaseMethod[Any, ReplyT], stream: Stream) -> None:
        self._method = method
        self._stream = stream

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ReplyT:
        try:
            return self._method.decode_reply(await self._stream.__anext__())
        except RemoteError as error:
            raise self._method.convert_error(error) from None


class TypedDuplexStream[RequestT, ReplyT](TypedStream[ReplyT]):
    """A call of a `BidiStreamMethod`. Its methods are those of `DuplexStream`, with values."""

    _stream: DuplexStream

    async def send(self, value: RequestT) -> None:
        try:
            await self._stream.send(self._method.encode(value))
        except RemoteError as error:
            raise self._method.convert_error(error) from None

    async def send_eof(self) -> None:
        with convert_errors(self._method):
            await self._stream.send_eof()


@contextmanager
def convert_errors(method: BaseMethod[Any, Any]) -> Iterator[None]:
    try:
        yield
    except RemoteError as error:
        raise method.convert_error(error) from None


async def upload_values(
    reactor: Reactor, stream: DuplexStream, method: BaseMethod[Any, Any], values: Any
) -> Message:
    """Send `values` until they or the handler end, and return the reply."""
    if isinstance(values, AsyncIterable) and not reactor.is_threaded:
        await _send_async_values(reactor, stream, method, values)
    else:
        await _send_values(reactor, stream, method, values)
    with convert_errors(method):
        await stream.send_eof()
        return await stream.receive_reply()


async def _send_values(
    reactor: Reactor, stream: DuplexStream, method: BaseMethod[Any, Any], values: Iterable[Any]
) -> None:
    for body in reactor.iterate_user_code(map(method.encode, values)):
        try:
            await stream.send(body)
        except RemoteError:  # The caller raises it again, converted.
            return
        if stream.call.result is not None:
            return


async def _send_async_values(
    reactor: Reactor, stream: DuplexStream, method: BaseMethod[Any, Any], values: AsyncIterable[Any]
) -> None:
    """`values` run in a task, so that a source which waits cannot outlast the call."""
    call, changed, outcomes = stream.call, WaitQueue(reactor), list[BaseException | None]()

    async def send_values(task: Task) -> None:
        try:
            # A generator may hold a cancel scope, which only this task can leave.
            async with aclosing(values) if isinstance(values, AsyncGenerator) else nullcontext():
                async for value in values:
                    if call.result is not None or task.is_cancelled:
                        break
                    await stream.send(method.encode(value))
            outcomes.append(RequestCancelled(_CANCELLED_MESSAGE) if task.is_cancelled else None)
        except BaseException as error:  # A cancellation belongs to this task, not to the caller's.
            is_cancellation = reactor.is_cancellation(error)
            outcomes.append(RequestCancelled(_CANCELLED_MESSAGE) if is_cancellation else error)
        changed.wake_all()

    def handle_result(_: object) -> None:
        stream.complete_stream(call)
        changed.wake_all()

    call.on_complete = handle_result
    task = reactor.spawn(send_values, copy_context())
    try:
        await changed.wait_until(lambda: outcomes or call.result)
        if outcomes and outcomes[0] is not None and call.result is None:
            raise outcomes[0]
    finally:
        task.cancel()
        await wait_uncancelled(reactor, changed, lambda: outcomes)
        outcomes.clear()
