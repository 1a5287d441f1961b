"""The native wire format, version 1."""

import json
import struct
from collections.abc import Sequence
from typing import Any, Final

from ..compilation import mypyc_attr
from ..errors import ErrorCode, ForeignCode, MessageTooLarge, ProtocolError, RemoteError
from ..message import NO_HEADERS, Headers, MessageType
from ..redaction import make_remote_error
from .frames import (
    END,
    ERROR,
    EXTENSIONS,
    FLAG_COMPRESSED,
    FLAG_HEADERS,
    FLAG_NAME,
    FLAG_NOT_RUN,
    FLAG_STREAM,
    FLAG_UPLOAD,
    GOAWAY,
    MAX_DATAGRAM,
    NAMES_EXTENSION,
    NOTIFY,
    REPLY,
    REQUEST,
    SAME_NAME,
    UPLOADS_EXTENSION,
    ZSTD_EXTENSION,
    Capabilities,
    Frame,
    FrameTemplate,
    WireFormat,
    create_extension_error,
    create_size_error,
)
from .ids import IdAllocator
from .prefix import (
    SAME_NAME_PREFIX,
    Prefix,
    PrefixParser,
    decode_finite_json,
    pack_headers,
    pack_name,
    parse_json_object,
)

# Compiled code would unbox each integer of a `Frame`, and box it again for `struct`.
type _UntypedFrame = tuple[Any, Any, Any, Any, Any, Any, bytes, Any]

HEADER: Final = struct.Struct(">IQBBHI")
HEADER_SIZE: Final = HEADER.size
_LENGTH: Final = struct.Struct(">I")
_DETAILS_HEADER: Final = "error"


@mypyc_attr(allow_interpreted_subclasses=True)
class NativeFormat(WireFormat):
    header_size = HEADER_SIZE
    notify_id: int | None = 0

    def __init__(
        self,
        *,
        is_datagram: bool = False,
        extensions: frozenset[str] = EXTENSIONS - {ZSTD_EXTENSION},
    ) -> None:
        has_uploads = UPLOADS_EXTENSION in extensions and not is_datagram
        self._has_names = NAMES_EXTENSION in extensions
        self._last_kind = END if has_uploads else GOAWAY
        flags = FLAG_HEADERS | FLAG_STREAM | FLAG_NOT_RUN
        flags |= FLAG_COMPRESSED * (ZSTD_EXTENSION in extensions)
        self._invalid_flags = ~(flags | FLAG_NAME * self._has_names | FLAG_UPLOAD * has_uploads)
        self.capabilities = Capabilities(
            is_datagram=is_datagram,
            has_control_frames=not is_datagram,
            has_error_frames=True,
            has_string_headers=True,
            has_frame_kinds=True,
            has_unique_ids=True,
            supports_streams=not is_datagram,
            is_stateful=False,
            has_type_in_body=False,
        )
        self.max_frame = MAX_DATAGRAM if is_datagram else 2**32 - 1
        self.frame_template = FrameTemplate(None, HEADER_SIZE, self.max_frame)

    def prepare_frame(
        self,
        type: Any,
        headers: Headers | None,
        body: bytes,
        request: Headers | None = None,
    ) -> tuple[Prefix | None, int]:
        if isinstance(type, int):
            if type >> 16:
                raise ValueError(f"the message type must be from 0 to 65535, not {type}")
            if not headers:
                return None, HEADER_SIZE + len(body)
            block = pack_headers(headers)
            return (FLAG_HEADERS, type, block), HEADER_SIZE + len(block) + len(body)
        if isinstance(type, str):
            if not self._has_names:
                raise create_extension_error("named types", NAMES_EXTENSION)
            prefix = pack_name(type)
        elif type is SAME_NAME:
            prefix = SAME_NAME_PREFIX
        else:
            raise TypeError(f"the message type must be an integer or a name, not {type!r:.60}")
        if headers:
            prefix = FLAG_NAME | FLAG_HEADERS, prefix[1], prefix[2] + pack_headers(headers)
        return prefix, HEADER_SIZE + len(prefix[2]) + len(body)

    def encode_frames(self, frames: Sequence[Frame]) -> list[bytes]:
        pack = HEADER.pack
        parts: list[bytes] = []
        untyped_frames: Sequence[_UntypedFrame] = frames
        for kind, id, flags, type, arg, prefix, body, size in untyped_frames:
            if prefix:
                prefix_flags, type, block = prefix
                parts.append(pack(size - 4, id, kind, flags | prefix_flags, type, arg) + block)
            else:
                parts.append(pack(size - 4, id, kind, flags, type, arg))
            parts.append(body)
        return parts

    def decode_frames(self, data: bytes, max_frame: int, frames: list[Any]) -> tuple[int, int]:
        unpack, last_kind = HEADER.unpack_from, self._last_kind
        prefixes: PrefixParser | None = None
        start, available = 0, len(data)
        last_header = available - HEADER_SIZE
        while start <= last_header:
            header: tuple[int, Any, int, int, Any, Any] = unpack(data, start)
            length, id, kind, flags, type, arg = header
            size = length + 4
            end = start + size
            if length < 16 or size > max_frame or not 0 < kind <= last_kind:
                _validate_size(size, max_frame)
                raise ProtocolError(f"unknown frame kind {kind}")
            if not flags and end <= available:
                frames.append((kind, id, 0, type, arg, NO_HEADERS, data[start + 20 : end], size))
            elif flags & self._invalid_flags:
                raise ProtocolError(f"unknown frame flags {flags:#04x}")
            elif end > available:
                return start, size
            else:
                prefixes = PrefixParser() if prefixes is None else prefixes
                type, headers, body = prefixes.split_frame(kind, flags, type, data, start + 20, end)
                frames.append((kind, id, flags, type, arg, headers, body, size))
            start = end
        if start + 4 <= available:
            _validate_size(_LENGTH.unpack_from(data, start)[0] + 4, max_frame)
        return start, 0

    def get_body_offset(self) -> int:
        return HEADER_SIZE

    def build_frame(self, head: bytes, body: bytes) -> Frame:
        length, id, kind, flags, type, arg = HEADER.unpack(head)
        type, headers, body = PrefixParser().split_frame(kind, flags, type, body, 0, len(body))
        return kind, id, flags, type, arg, headers, body, length + 4

    def decode_datagram(self, data: bytes, max_frame: int) -> Frame:
        frame = super().decode_datagram(data, max_frame)
        if frame[0] not in (REQUEST, REPLY, ERROR, NOTIFY):
            raise ProtocolError(f"frames of kind {frame[0]} are not valid over UDP")
        return frame

    def create_id_allocator(self) -> IdAllocator | None:
        return (
            IdAllocator(1, 2**64 - 1, random_start=True) if self.capabilities.is_datagram else None
        )


def create_control_frame(kind: int, id: int = 0, arg: int = 0) -> Frame:
    """Create a frame with no body."""
    return kind, id, 0, 0, arg, b"", b"", HEADER_SIZE


def create_error_frame(
    code: int,
    text: str,
    max_frame: int,
    *,
    id: int = 0,
    type: MessageType = 0,
    flags: int = 0,
    details: Any = None,
) -> Frame:
    """Create an ERROR frame, with `text` truncated to fit `max_frame`. `details` must fit whole."""
    if code < 0 or (isinstance(code, ForeignCode) and not 1000 <= code < 2**32):
        code, text = ErrorCode.INTERNAL, f"error {code}: {text}"
    type, prefix, size = 0 if isinstance(type, str) else type, None, HEADER_SIZE
    if details is not None:
        # As a header, which a peer that knows no details ignores.
        encoded = json.dumps(
            {"details": details}, allow_nan=False, ensure_ascii=False, separators=(",", ":")
        )
        try:
            block = pack_headers({_DETAILS_HEADER: encoded})
        except MessageTooLarge as error:
            raise MessageTooLarge(
                f"the details of error {code} are too large: as {error}"
            ) from None
        prefix, size = (FLAG_HEADERS, type, block), size + len(block)
        if size > max_frame:
            raise create_size_error(f"error {code} with its details", size, max_frame)
    body = text.encode(errors="replace")[: max_frame - size].decode(errors="ignore").encode()
    return ERROR, id, flags, type, code, prefix, body, size + len(body)


def parse_error_frame(frame: Frame) -> RemoteError:
    _, _, _, _, code, headers, body, _ = frame
    error = make_remote_error(code, body.decode(errors="replace"))
    if encoded := headers.get(_DETAILS_HEADER):
        fields = parse_json_object(encoded.encode(), "an error's details", decode_finite_json)
        error.details = fields.get("details")
    return error


def _validate_size(size: int, max_frame: int) -> None:
    if size < HEADER_SIZE:
        raise ProtocolError(f"a frame's length is {size - 4}, which is shorter than its header")
    if size > max_frame:
        raise ProtocolError(f"a frame of {size} bytes is over the max_frame of {max_frame}")
