"""The message that callers and handlers exchange."""

from collections.abc import Buffer, Mapping
from sys import getsizeof
from typing import Any, Final
lazy import reprlib

from .compilation import DefaultInt, ExactInt, ValueHeaders, mypyc_attr

# Values are strings in the native format, and integers under a layout.
type Headers = Mapping[str, Any]
#: A number, or a name of up to 255 UTF-8 bytes.
type MessageType = int | str


UNSET_TYPE: Final[Any] = DefaultInt(0)
#: Routes cannot have names that start with this. Every server answers `HEALTH_TYPE`.
RESERVED_PREFIX: Final = "pipeclient."
HEALTH_TYPE: Final = "pipeclient.health"
DESCRIBE_TYPE: Final = "pipeclient.describe"

#: Replaced by a dict on the first access to `headers`, which avoids an allocation per message.
NO_HEADERS: Final[Any] = frozendict()


@mypyc_attr(allow_interpreted_subclasses=True)
class Message:
    """A body with its message type and headers.

    A message built without a `type` reads as type 0, but takes the type of the request that it
    answers, or of the bulk call that sends it.

    Attributes:
        id: The ID of the request that it belongs to; 0 if there is none.
        type: The application's message type: a number or a name.
        body: The payload.
    """

    __slots__ = ("body", "id", "raw_headers", "type")

    id: ExactInt
    type: MessageType
    body: bytes
    raw_headers: Any

    def __init__(
        self,
        body: Buffer,
        *,
        type: MessageType = UNSET_TYPE,
        headers: Headers | None = None,
        value: Any = None,
    ) -> None:
        self.id = 0
        self.type = type
        self.body = convert_to_bytes(body)
        self.raw_headers = dict(headers) if headers else NO_HEADERS
        if value is not None:
            self.value = value

    @property
    def value(self) -> Any:
        """What a codec has decoded; otherwise None."""
        headers = self.raw_headers
        return headers.value if type(headers) is ValueHeaders else None

    @value.setter
    def value(self, value: Any) -> None:
        self.raw_headers = headers = ValueHeaders(self.raw_headers)
        headers.value = value

    @property
    def headers(self) -> dict[str, Any]:
        """String metadata, or the named header fields under a layout."""
        if self.raw_headers is NO_HEADERS:
            self.raw_headers = {}
        headers: dict[str, Any] = self.raw_headers
        return headers

    @headers.setter
    def headers(self, headers: Headers) -> None:
        value, self.raw_headers = self.value, dict(headers)
        if value is not None:
            self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        type = self.type if isinstance(self.type, str) else int(self.type)
        return create_received_message, (self.id, type, self.headers, self.body)

    def __repr__(self) -> str:
        body = repr(self.body[:60]) + (f"... ({len(self.body)} bytes)" if self.body[60:61] else "")
        headers = f", headers={self.headers!r}" if self.headers else ""
        headers += "" if self.value is None else f", value={reprlib.repr(self.value)}"
        name = format_type(self.type)
        return f"{type(self).__name__}(id={self.id}, type={name}, body={body}{headers})"


def format_type(type: MessageType) -> str:
    """Return a number, or a name in quotes and with its control characters escaped."""
    return repr(str(type)[:255]) if isinstance(type, str) else f"{type}"


def convert_to_bytes(body: Any) -> bytes:
    """Return `body` as immutable bytes, copying any other buffer."""
    if type(body) is bytes:
        return body
    if isinstance(body, str):
        raise TypeError("body must be bytes, not str: encode it first, as in text.encode()")
    try:
        return memoryview(body).tobytes()
    except TypeError:
        raise TypeError(f"body must be bytes-like, not {type(body).__name__}") from None


def copy_message(message: Message) -> Message:
    """Copy `message`, so that later changes by the caller have no effect."""
    return Message(
        message.body, type=message.type, headers=message.raw_headers, value=message.value
    )


def copy_headers(headers: Headers) -> Any:
    """Copy a message's `raw_headers`, with its value."""
    if type(headers) is not ValueHeaders:
        return dict(headers) if headers else NO_HEADERS
    duplicate = ValueHeaders(headers)
    duplicate.value = headers.value
    return duplicate


def get_value_size(headers: Headers) -> int:
    """Estimate the memory of the value that a message's `raw_headers` carry."""
    if type(headers) is not ValueHeaders:
        return 0
    size, pending, seen_ids = 0, [headers.value], set()
    while pending:
        value = pending.pop()
        size += getsizeof(value)
        if isinstance(value, list | tuple | dict) and id(value) not in seen_ids:
            seen_ids.add(id(value))
            pending += value
            pending += value.values() if isinstance(value, dict) else ()
    return size


def create_received_message(id: ExactInt, type: MessageType, headers: Any, body: bytes) -> Message:
    """Build a message from parts that need no validation or copying."""
    message = Message.__new__(Message)
    message.id = id
    message.type = type
    message.raw_headers = headers
    message.body = body
    return message
