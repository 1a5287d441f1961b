"""The frame representation that all wire formats share, and the interface of a format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

from ..compilation import ExactInt, mypyc_attr
from ..errors import MessageTooLarge, PipeError, ProtocolError, format_error
from ..message import Headers, Message
from .ids import IdAllocator

HELLO: Final = 1
REQUEST: Final = 2
REPLY: Final = 3
ERROR: Final = 4
CANCEL: Final = 5
NOTIFY: Final = 6
ITEM: Final = 7
CREDIT: Final = 8
HEARTBEAT: Final = 9
GOAWAY: Final = 10
END: Final = 11

FLAG_HEADERS: Final = 0x01
FLAG_STREAM: Final = 0x02
FLAG_NOT_RUN: Final = 0x04
FLAG_NAME: Final = 0x08
FLAG_UPLOAD: Final = 0x10
FLAG_COMPRESSED: Final = 0x20

# The extensions of the native format. One applies if both HELLOs list it.
SIGNALS_EXTENSION: Final = "signals"
NAMES_EXTENSION: Final = "names"
UPLOADS_EXTENSION: Final = "uploads"
CALLS_EXTENSION: Final = "calls"
ZSTD_EXTENSION: Final = "zstd"
EXTENSIONS: Final = frozenset(
    (SIGNALS_EXTENSION, NAMES_EXTENSION, UPLOADS_EXTENSION, CALLS_EXTENSION, ZSTD_EXTENSION)
)

#: The type of a reply or item that has the name of its request, which is not sent again.
SAME_NAME: Final[Any] = sentinel("SAME_NAME")

INITIAL_WINDOW_BYTES: Final = 2**20
MAX_DATAGRAM: Final = 65_507

# (kind, id, flags, type, arg, headers, body, size): a tuple is cheaper to create than an object.
# `size` is the whole frame's. `headers` is a dict when read, and from `prepare_frame` when written.
type Frame = tuple[int, ExactInt, int, Any, int, Any, bytes, int]


class FrameTemplate(NamedTuple):
    """The result of `prepare_frame` for any message without headers, up to `max_frame` bytes."""

    packed_headers: Any
    overhead: int
    max_frame: int


@dataclass(frozen=True, kw_only=True, slots=True)
class Capabilities:
    """What a wire format supports on its transport.

    Attributes:
        is_datagram: Each frame is one datagram, which may be lost or duplicated.
        has_control_frames: There are HELLO, CANCEL, CREDIT, HEARTBEAT and GOAWAY frames.
        has_error_frames: There are ERROR frames.
        has_string_headers: Headers are arbitrary strings, not a layout's integer fields.
        has_frame_kinds: Frames mark one-way messages, stream requests and the end of a stream.
        has_unique_ids: A request whose ID is in flight is a duplicate.
        supports_streams: A reply may consist of several frames.
        is_stateful: Requests refer to the connection's state, so it cannot be replaced.
        has_type_in_body: Outgoing bodies contain their message type.
        has_codec: A `Codec` encodes each frame as it is written, and may refuse it then.
        has_json_bodies: Typed methods use JSON, whatever their own codec.
        has_peer_requests: The server may make calls, although there is no HELLO to agree on that.
    """

    is_datagram: bool
    has_control_frames: bool
    has_error_frames: bool
    has_string_headers: bool
    has_frame_kinds: bool
    has_unique_ids: bool
    supports_streams: bool
    is_stateful: bool
    has_type_in_body: bool
    has_codec: bool = False
    has_json_bodies: bool = False
    has_peer_requests: bool = False


@mypyc_attr(allow_interpreted_subclasses=True)
class WireFormat(ABC):
    """The codec of one wire format, for one endpoint and one kind of transport.

    Attributes:
        header_size: The bytes that `decode_frames` needs to determine a frame's size.
        max_frame: The largest frame that the format and the transport can carry.
        notify_id: The ID that one-way messages carry; None if the format has none.
        frame_template: Set if `prepare_frame` depends only on the length of the body.
        restore_id: If bodies contain the ID, copies it from a request's body into the reply's.
        matches_request: If set, must accept a request and a reply with its ID as a pair.
        create_cancel_request: If set, returns the request that cancels the one with a wire ID.
        keepalive_interval: Seconds between the heartbeats of a format without HELLO; 0 for none.
    """

    capabilities: Capabilities
    header_size: int
    max_frame: int
    notify_id: int | None
    frame_template: FrameTemplate | None = None
    restore_id: Callable[[bytes, bytes], bytes] | None = None
    matches_request: Callable[[Message, Message], object] | None = None
    create_cancel_request: Callable[[int], Message] | None = None
    keepalive_interval: float = 0.0

    @abstractmethod
    def prepare_frame(
        self,
        type: Any,
        headers: Headers | None,
        body: bytes,
        request: Headers | None = None,
    ) -> tuple[Any, int]:
        """Validate a message so that encoding cannot fail; return its packed headers and size.

        `request` holds the headers of the request that the message answers.
        """

    @abstractmethod
    def encode_frames(self, frames: Sequence[Frame]) -> list[bytes]:
        """Return two parts for each frame, so that a large body need not be copied."""

    @abstractmethod
    def decode_frames(self, data: bytes, max_frame: int, frames: list[Frame]) -> tuple[int, int]:
        """Append the complete frames in `data`; raise `ProtocolError` at the first invalid one.

        Returns the offset of the remaining bytes, and their frame's size (0 without a full header).
        """

    @abstractmethod
    def get_body_offset(self) -> int:
        """Return the offset of the body in a received frame."""

    @abstractmethod
    def build_frame(self, head: bytes, body: bytes) -> Frame:
        """Build a frame from its body and a header that `decode_frames` has validated."""

    def decode_datagram(self, data: bytes, max_frame: int) -> Frame:
        """Return the one frame that fills `data`, or raise `ProtocolError`."""
        frames: list[Frame] = []
        try:
            self.decode_frames(data, max_frame, frames)
        except ProtocolError as error:  # It is only logged, so omit the peer's bytes.
            raise ProtocolError(format_error(error)) from None
        if not frames or frames[0][7] != len(data):
            raise ProtocolError("the datagram is not exactly one frame")
        return frames[0]

    def create_connection_format(self) -> WireFormat:
        """Return the format of a new connection: this one, unless it has state."""
        return self

    def resolve_notification_id(self, id: Any) -> int:
        """Return the wire ID for a one-way message, given the one that its sender asked for."""
        if id is not None:
            self.validate_id(id)
        elif (id := self.notify_id) is None:
            raise ValueError(
                "this layout has no notify_id, so one-way messages and pushes need id="
            )
        return int(id)

    def validate_id(self, id: Any) -> None:
        """Raise unless a one-way message may carry this ID."""
        raise ValueError("a one-way message can carry an ID only under a layout")

    @abstractmethod
    def create_id_allocator(self) -> IdAllocator | None:
        """Create a connection's wire ID allocator; None if request IDs are sent unchanged."""


def create_exception_frame(id: int, error: PipeError, flags: int = 0) -> Frame:
    """Create a codec's ERROR frame, which has its exception in place of headers, and the code 0."""
    return ERROR, id, flags, 0, 0, error, b"", len(str(error.args))


def create_size_error(subject: str, size: int, max_frame: int) -> MessageTooLarge:
    return MessageTooLarge(
        f"the {subject} is too large: its frame has {size} bytes, and max_frame is {max_frame}"
    )


def create_extension_error(feature: str, extension: str) -> ProtocolError:
    return ProtocolError(
        f"the peer does not support {feature}: its HELLO lacks the {extension!r} extension"
    )
