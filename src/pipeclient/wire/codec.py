"""The interface through which an application describes another protocol."""

from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, Self

from ..compilation import ValueHeaders
from ..errors import ProtocolError, RemoteError
from ..limits import Limits
from ..message import Message

type Event = Reply | Push | PeerRequest | PeerCancel | Write
#: A `Codec` class, or a function that returns a new instance.
type CodecFactory = Callable[[], Codec]

# The events are not frozen, which would triple the cost of creating one.


@dataclass(slots=True)
class Reply:
    """An answer to a request of this endpoint.

    Attributes:
        id: The ID that `encode_request` got; None for the oldest unanswered request.
        result: The reply, or an error with the protocol's own code.
        is_final: False for an item of a streamed reply. An error is always final.
    """

    id: int | None
    result: Message | RemoteError
    is_final: bool = True


@dataclass(slots=True)
class Push:
    """A message that expects no answer. It goes to `on_push`, or on a `Server` to a route."""

    message: Message


@dataclass(slots=True)
class PeerRequest:
    """A request from the peer. It goes to `on_request`, or on a `Server` to a route.

    Attributes:
        token: Passed to `encode_reply`. Requests whose token is None are answered in order.
        message: The request.
    """

    token: object
    message: Message


@dataclass(slots=True)
class PeerCancel:
    """Cancels the handler of the request with an equal token. `encode_reply` still follows."""

    token: object


@dataclass(slots=True)
class Write:
    """Bytes to send without involving the application, such as an acknowledgement."""

    data: bytes


@dataclass(frozen=True, slots=True)
class Cancellation:
    """What to do about a written request whose caller no longer waits.

    Attributes:
        action: `"discard_reply"` holds the ID until the reply arrives. `"release_id"` frees it now,
            for a peer that may never answer. `"close_connection"` closes the connection once the
            earlier requests have been answered.
        data: Bytes that tell the peer.
    """

    action: Literal["discard_reply", "release_id", "close_connection"] = "discard_reply"
    data: bytes = b""

    def __post_init__(self) -> None:
        if self.action not in ("discard_reply", "release_id", "close_connection"):
            raise ValueError(
                'action must be "discard_reply", "release_id" or "close_connection", '
                f"not {self.action!r:.60}"
            )


class Codec:
    """Translates between one connection's bytes and messages. It does no I/O and must not block.

    A client needs `encode_request` and `receive_data`; a server, `receive_data` and `encode_reply`.

    Attributes:
        max_id: Wire IDs are 1 to `max_id`.
        stateful: Requests refer to the connection's state, so a client never replaces it.
        keepalive_interval: Seconds without output after which `encode_keepalive` is called.
        blocks_later_requests: The peer reads nothing while a blocking request waits, so later
            requests are held back, and survive its cancellation.
        has_json_bodies: Typed methods use JSON, whatever their own codec.
        allows_half_close: A `Server` still answers after the client's EOF. If False, the EOF
            cancels the handlers.
        held_reply_size: The bytes of replies that the codec holds for a later write, as for an
            unfinished batch. A `Server` counts them toward `max_memory`.
        is_server: Set before the first method call: whether a `Server` owns the connection.
        max_frame: Set before the first method call, from the endpoint's `Limits`.
    """

    max_id: int = 2**31 - 1
    stateful: bool = False
    keepalive_interval: float | None = None
    blocks_later_requests: bool = False
    has_json_bodies: bool = False
    allows_half_close: bool = True
    held_reply_size: int = 0
    is_server: bool = False
    max_frame: int = Limits().max_frame

    def encode_request(self, id: int, message: Message) -> bytes:
        """Called in wire order. An exception fails this request alone."""
        raise NotImplementedError(f"{type(self).__name__} has no encode_request")

    def receive_data(self, data: bytes) -> Iterable[Event]:
        """Return the events that `data` completes. An exception ends the connection."""
        raise NotImplementedError(f"{type(self).__name__} has no receive_data")

    def encode_notification(self, message: Message) -> bytes:
        """Encode a one-way message or a push. Without an override, those are refused."""
        raise NotImplementedError(f"{type(self).__name__} has no encode_notification")

    def encode_reply(self, token: object, result: Message | RemoteError) -> bytes:
        """Answer a `PeerRequest`. After an exception it is called again, with an error."""
        raise NotImplementedError(f"{type(self).__name__} has no encode_reply")

    def encode_keepalive(self) -> bytes:
        """Encode what keeps an idle connection open."""
        raise NotImplementedError(f"{type(self).__name__} has no encode_keepalive")

    def cancel_request(self, id: int) -> Cancellation:
        """Called when a written request is cancelled or times out."""
        return Cancellation()

    def is_blocking_request(self, id: int) -> bool:
        """Called after `encode_request`. True suspends `idle_timeout` until the reply."""
        return False

    def complete_handshake(self) -> None:
        """Called after `on_connect`, or in its place."""


class ValueCodec(Codec):
    """A `Codec` with two shortcuts, which avoid the cost of two messages and an event a request.

    They are used only for a direct subclass, since one of that may override what they bypass.
    """

    def accept_plain_request(self, body: bytes) -> bool:
        """Return True, in place of `encode_request`, if `body` is sent as is and cannot block."""
        raise NotImplementedError

    def receive_values(self, data: bytes) -> Iterable[Event | ValueHeaders]:
        """Like `receive_data`, with bare headers for a reply in order that has only a value."""
        raise NotImplementedError

    def receive_data(self, data: bytes) -> Iterable[Event]:
        for event in self.receive_values(data):
            if isinstance(event, ValueHeaders):
                event = Reply(None, Message(b"", value=event.value))
            yield event


class BufferedCodec(Codec):
    """A `Codec` whose subclass parses one frame at a time, in the generator `parse_frame`."""

    _buffer: bytearray
    _offset: int
    _frame_offset: int
    _parser: Iterator[Event | None] | None

    def __new__(cls, *args: Any, **options: Any) -> Self:
        self = super().__new__(cls)  # So that a subclass need not call `super().__init__`.
        self._buffer, self._offset, self._frame_offset, self._parser = bytearray(), 0, 0, None
        return self

    def parse_frame(self) -> Iterator[Event | None]:
        """Read one frame with `yield from self.read_...`, and yield its events."""
        raise NotImplementedError(f"{type(self).__name__} has no parse_frame")

    def read_exactly(self, size: int) -> Generator[None, None, bytes]:
        """Return the next `size` bytes. A frame over `max_frame` raises before it is buffered."""
        if size < 0:
            raise ProtocolError(f"a frame has a field with the negative size {size}")
        self._check_frame_end(self._offset + size)
        while len(self._buffer) - self._offset < size:
            yield
        self._offset += size
        return bytes(self._buffer[self._offset - size : self._offset])

    def read_until(self, delimiter: bytes) -> Generator[None, None, bytes]:
        """Return the bytes before the next `delimiter`, and drop the delimiter."""
        scanned_size = 0
        while (end := self._buffer.find(delimiter, self._offset + scanned_size)) < 0:
            self._check_frame_end(len(self._buffer) + 1)
            scanned_size = max(len(self._buffer) - self._offset - len(delimiter) + 1, 0)
            yield
        start, self._offset = self._offset, end + len(delimiter)
        self._check_frame_end(self._offset)
        return bytes(self._buffer[start:end])

    def receive_data(self, data: bytes) -> Iterable[Event]:
        self._buffer += data
        return self._parse_frames()

    def _parse_frames(self) -> Iterator[Event]:
        while self._parser is not None or self._offset < len(self._buffer):
            if self._parser is None:
                self._parser, self._frame_offset = self.parse_frame(), self._offset
            for event in self._parser:
                if event is None:
                    self._discard_parsed_bytes()
                    return
                yield event
            self._parser = None
            if self._offset == self._frame_offset:
                raise RuntimeError("parse_frame returned without reading: use `yield from`")
        self._discard_parsed_bytes()

    def _discard_parsed_bytes(self) -> None:
        del self._buffer[: self._offset]
        self._frame_offset -= self._offset
        self._offset = 0

    def _check_frame_end(self, end: int) -> None:
        if (size := end - self._frame_offset) > self.max_frame:
            raise ProtocolError(
                f"a frame of at least {size} bytes is over the max_frame of {self.max_frame}"
            )
