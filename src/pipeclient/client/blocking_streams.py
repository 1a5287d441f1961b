"""The blocking client's forms of a `map`'s results and of streams."""

from collections import deque
from collections.abc import Buffer
from typing import Any, Final, Self

from ..errors import RemoteError
from ..message import Message
lazy from ..reactor.thread_backend import ThreadReactor
lazy from ..typed import BaseMethod
lazy from .streams import Stream

# A stream's items leave the core in batches of this size, which avoids taking its lock for each.
_STREAM_BATCH_BYTES: Final = 2**20


class BlockingIterator:
    def __init__(self, reactor: ThreadReactor, source: Any) -> None:
        self._reactor = reactor
        self._source = source
        self._buffer: deque[Any] = deque()  # An interrupt after a read must not lose its items.

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if not self._buffer:
            try:
                self._reactor.run(self._fill_buffer)
            except StopAsyncIteration:
                raise StopIteration from None
        return self._buffer.popleft()

    def discard_buffer(self) -> None:
        if isinstance(self._source, Stream):
            self._source.close(has_unread_items=bool(self._buffer))
        self._buffer.clear()

    async def _fill_buffer(self) -> None:
        self._buffer.append(await anext(self._source))
        if isinstance(self._source, Stream):
            self._buffer.extend(self._source.pop_available(_STREAM_BATCH_BYTES))


class BlockingDuplexStream(BlockingIterator):
    """A `DuplexStream` without `await`. One thread may send while another reads."""

    def __next__(self) -> Message:
        return super().__next__()  # type: ignore[no-any-return]

    def send(self, item: Buffer | Message) -> None:
        self._reactor.run(self._source.send, item)

    def send_eof(self) -> None:
        self._reactor.run(self._source.send_eof)

    def receive_reply(self) -> Message:
        return self._reactor.run(self._source.receive_reply)  # type: ignore[no-any-return]


class BlockingTypedStream[RequestT, ReplyT]:
    """A `TypedDuplexStream` without `await`. It encodes and decodes outside the client's lock."""

    def __init__(self, method: BaseMethod[RequestT, ReplyT], stream: BlockingDuplexStream) -> None:
        self._method = method
        self._stream = stream

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> ReplyT:
        return self._method.decode_reply(self._call_converting_errors(next, self._stream))

    def send(self, value: RequestT) -> None:
        self._call_converting_errors(self._stream.send, self._method.encode(value))

    def send_eof(self) -> None:
        self._call_converting_errors(self._stream.send_eof)

    def _call_converting_errors(self, function: Any, *args: object) -> Any:
        try:
            return function(*args)
        except RemoteError as error:
            raise self._method.convert_error(error) from None
