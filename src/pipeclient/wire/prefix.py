"""What precedes a body in the native format: a type's name, and a block of headers."""

import json
import math
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, Final

from ..errors import MessageTooLarge, ProtocolError
from ..message import NO_HEADERS, Headers
from ..redaction import explain_error
from .frames import FLAG_HEADERS, FLAG_NAME, NOTIFY, REQUEST, SAME_NAME

#: A frame's additional flags, its `type` field, and the bytes in front of its body.
type Prefix = tuple[int, int, bytes]

MAX_NAME_SIZE: Final = 255
SAME_NAME_PREFIX: Final[Prefix] = FLAG_NAME, 0, b""
_MAX_BLOCK_SIZE: Final = 0xFFFF
_quote_json: Final = json.encoder.encode_basestring
_encode_json: Final = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_decode_json: Final = json.JSONDecoder().raw_decode  # Avoids the whitespace scans of `decode`.
_BACKSLASH: Final = ord("\\")
_SURROGATE: Final = re.compile(rb"\\u[dD][89a-fA-F]")


@lru_cache(maxsize=1024)
def pack_name(name: str) -> Prefix:
    encoded = name.encode()
    if not 0 < len(encoded) <= MAX_NAME_SIZE:
        raise ValueError(
            f"a message type's name takes 1 to {MAX_NAME_SIZE} UTF-8 bytes, not {len(encoded)}"
        )
    return FLAG_NAME, len(encoded), encoded


def pack_headers(headers: Headers) -> bytes:
    try:  # Avoids the per-call setup of the general JSON encoder.
        pairs = [f"{_quote_json(name)}:{_quote_json(value)}" for name, value in headers.items()]
    except TypeError, AttributeError:
        validate_headers(headers)
        raise
    block = f"{{{','.join(pairs)}}}".encode()
    if len(block) > _MAX_BLOCK_SIZE:
        raise MessageTooLarge(f"headers take {len(block)} bytes; the limit is {_MAX_BLOCK_SIZE}")
    return len(block).to_bytes(2) + block


class PrefixParser:
    """For the frames of one read, which often repeat the previous one's name and headers."""

    def __init__(self) -> None:
        self._encoded_name, self._name = b"", ""
        self._block: bytes | None = None
        self._headers: dict[str, Any] = {}

    def split_frame(
        self, kind: int, flags: int, type: int, data: bytes, start: int, end: int
    ) -> tuple[Any, Any, bytes]:
        """Return the type, headers and body of the frame whose header ends at `start`."""
        message_type: object = type
        if flags & FLAG_NAME:
            if (
                type > MAX_NAME_SIZE
                or start + type > end
                or (not type and kind in (REQUEST, NOTIFY))
            ):
                raise ProtocolError(f"a frame has an invalid name length of {type}")
            message_type = self._parse_name(data[start : start + type]) if type else SAME_NAME
            start += type
        if not flags & FLAG_HEADERS:
            # Unlike CPython, compiled code copies even a slice of the whole.
            return message_type, NO_HEADERS, data[start:end] if start or end < len(data) else data
        block_end = start + 2 + int.from_bytes(data[start : start + 2])
        if block_end > end:
            raise ProtocolError("a frame's header block extends past its end")
        return message_type, self._parse_headers(data[start + 2 : block_end]), data[block_end:end]

    def _parse_name(self, encoded: bytes) -> str:
        if encoded != self._encoded_name:
            try:
                self._name, self._encoded_name = encoded.decode(), encoded
            except UnicodeDecodeError:
                raise ProtocolError("a frame's name is not UTF-8") from None
        return self._name

    def _parse_headers(self, block: bytes) -> dict[str, Any]:
        if self._block is None or block != self._block:
            headers = parse_json_object(block, "a frame's header block")
            for value in headers.values():
                if value.__class__ is not str:
                    raise ProtocolError("a frame has a header whose value is not a string")
            self._headers, self._block = headers, block
        return self._headers.copy()


def parse_finite_float(text: str) -> float | None:
    value = float(text)
    return value if math.isfinite(value) else None


#: Reads NaN, Infinity and 1e999 as None, since they could not be encoded again.
decode_finite_json: Final = json.JSONDecoder(
    parse_float=parse_finite_float, parse_constant=parse_finite_float
).raw_decode


def parse_json_object(
    text: bytes, subject: str, decode: Callable[[str], tuple[Any, int]] = _decode_json
) -> dict[str, Any]:
    """Parse a JSON object that a peer sent."""
    try:
        source = text.decode().strip(" \t\r\n")
        value, end = decode(source)
        if _BACKSLASH in text and _SURROGATE.search(text):
            _encode_json(value).encode()  # Rejects lone surrogates, which UTF-8 cannot encode.
    except ValueError, RecursionError:
        value = None
    if not isinstance(value, dict) or end < len(source):
        raise explain_error(
            ProtocolError, f"{subject} is not a JSON object in UTF-8: ", repr(text[:40])
        )
    return value


def validate_headers(headers: Headers) -> dict[str, str]:
    if type(headers) is not dict:
        if not isinstance(headers, Mapping):
            raise TypeError(f"headers must be a mapping, not {type(headers).__name__}")
        headers = dict(headers)
    for name, value in headers.items():
        if not (isinstance(name, str) and isinstance(value, str)):
            raise TypeError(
                f"header names and values must be strings: {name!r:.60} has {type(value).__name__}"
            )
    return headers
