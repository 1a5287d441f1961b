"""The HELLO frame, which opens each direction with the sender's limits and headers."""

import dataclasses
import json
from typing import Final, NamedTuple

from ..errors import MessageTooLarge, ProtocolError
from ..limits import Limits
from ..message import Headers
from ..redaction import make_error
from .frames import ERROR, EXTENSIONS, HELLO, Frame
from .native import HEADER_SIZE, parse_error_frame
from .prefix import parse_json_object, validate_headers

VERSION: Final = 1
MAX_HELLO: Final = HEADER_SIZE + 64 * 1024
_MAGIC: Final = b"pipeclnt"
_LIMIT_NAMES: Final = tuple(field.name for field in dataclasses.fields(Limits))
_VALID_PREFACES: Final = (_MAGIC + bytes([HELLO]), bytes(8) + bytes([ERROR]))
_SIGNATURES: Final = frozendict(
    HTTP=(b"HTTP/", b"GET ", b"POST", b"HEAD", b"PUT ", b"PRI ", b"<!DOC", b"<html"),
    SSH=(b"SSH-",),
    TLS=(b"\x15\x03", b"\x16\x03"),
)


class Hello(NamedTuple):
    limits: Limits
    headers: dict[str, str]
    extensions: frozenset[str] = frozenset()


def create_hello_frame(
    limits: Limits, headers: Headers | None = None, extensions: frozenset[str] = EXTENSIONS
) -> Frame:
    fields = {name: getattr(limits, name) for name in _LIMIT_NAMES}
    fields["headers"] = validate_headers(headers or {})
    fields["extensions"] = sorted(extensions)
    # The blank line makes an HTTP server respond immediately instead of waiting for more input.
    body = json.dumps(fields, ensure_ascii=False).encode() + b"\r\n\r\n"
    size = HEADER_SIZE + len(body)
    if size > MAX_HELLO:
        raise MessageTooLarge(f"the hello headers take {len(body)} bytes; the limit is 64 KiB")
    return HELLO, int.from_bytes(_MAGIC), 0, VERSION, 0, b"", body, size


def validate_preface(prefix: bytes, expected: str) -> None:
    """Raise `ProtocolError` if `prefix` cannot begin a HELLO or ERROR frame."""
    size = int.from_bytes(prefix[:4].ljust(4, b"\0")) + 4
    if size <= MAX_HELLO and any(valid.startswith(prefix[4:13]) for valid in _VALID_PREFACES):
        return
    protocol_hint = "".join(
        f", which looks like {name}"
        for name, signatures in _SIGNATURES.items()
        if prefix.startswith(signatures)
    )
    raise make_error(
        ProtocolError,
        t"the peer is not a pipeclient {expected}: it sent {prefix[:32]!r:secret}{protocol_hint}",
    )


def parse_hello(frame: Frame) -> Hello:
    """Return the peer's limits and headers, or raise the `RemoteError` that it sent instead."""
    kind, _, _, version, _, _, body, _ = frame
    if kind == ERROR:
        raise parse_error_frame(frame)
    if version < 1:
        raise ProtocolError(f"invalid wire version {version}")
    fields = parse_json_object(body, "HELLO")
    try:
        limits = Limits(**{name: fields[name] for name in _LIMIT_NAMES if name in fields})
        offered = fields.get("extensions", [])
        if not isinstance(offered, list):
            raise TypeError(f"extensions must be a list, not {type(offered).__name__}")
        extensions = frozenset(name for name in EXTENSIONS if name in offered)
        return Hello(limits, validate_headers(fields.get("headers", {})), extensions)
    except (TypeError, ValueError) as error:
        raise make_error(ProtocolError, t"invalid HELLO: {str(error):secret}") from None
