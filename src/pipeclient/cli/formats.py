"""How the shell's input becomes a body, and a reply its output."""

import json
import shlex
from typing import Any

lazy import msgspec

from ..errors import ProtocolError
from ..message import Message
from ..wire.json_schema import Schema
from .json_values import convert_from_json, format_json, parse_json
lazy from ..codecs import resp


class BodyFormat:
    """Bytes pass unchanged.

    Attributes:
        is_text: Each reply is followed by a newline, and blank input lines are skipped.
    """

    is_text = False

    def encode_request(self, data: bytes) -> bytes:
        """Raise `ValueError` if `data` is invalid."""
        return data

    def format_reply(self, reply: Message) -> bytes:
        return reply.body


class ValueFormat(BodyFormat):
    """A codec's reply may have a value in place of a body."""

    def format_reply(self, reply: Message) -> bytes:
        if reply.body or reply.value is None:
            return reply.body
        return _format_codec_value(reply.value, as_json=False)


class RespFormat(BodyFormat):
    """A request is a command whose words are quoted as in a shell."""

    is_text = True

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json

    def encode_request(self, data: bytes) -> bytes:
        try:
            words = shlex.split(data.decode("latin-1"))  # It preserves every byte.
        except ValueError as error:
            raise ValueError(f"invalid command: {error}") from None
        return resp.encode_command(*(word.encode("latin-1") for word in words))

    def format_reply(self, reply: Message) -> bytes:
        return _format_codec_value(reply.value, self._as_json)


class JsonFormat(BodyFormat):
    """JSON bodies. Their text is kept, so that no number is rounded."""

    is_text = True

    def __init__(self, request_schema: Schema | None = None) -> None:
        self._schema = request_schema or {}

    def encode_request(self, data: bytes) -> bytes:
        self._parse_request(data)
        return data.decode(json.detect_encoding(data)).encode()

    def format_reply(self, reply: Message) -> bytes:
        if not reply.body and reply.value is not None:
            return _format_codec_value(reply.value, as_json=True)
        try:
            parse_json(reply.body.decode())
        except ValueError as error:
            raise ProtocolError(f"the reply is not JSON: {error}") from None
        return reply.body.translate(None, b"\r\n")  # In JSON, these can only be whitespace.

    def _parse_request(self, data: bytes) -> Any:
        value = parse_json(data)
        try:
            return convert_from_json(value, self._schema, self._schema)
        except RecursionError:
            raise ValueError("the JSON value is nested too deeply") from None
        except (LookupError, TypeError, AttributeError, StopIteration) as error:
            raise ProtocolError(f"the server's request_schema is invalid: {error!r}") from None


class MsgpackFormat(JsonFormat):
    """JSON in the shell, and msgpack on the wire."""

    def encode_request(self, data: bytes) -> bytes:
        try:
            return msgspec.msgpack.encode(self._parse_request(data))
        except OverflowError as error:
            raise ValueError(f"msgpack cannot hold the value: {error}") from None

    def format_reply(self, reply: Message) -> bytes:
        try:
            return format_json(msgspec.msgpack.decode(reply.body), _convert_msgpack_scalar)
        except (msgspec.DecodeError, ValueError, TypeError, RecursionError) as error:
            raise ProtocolError(f"the reply is not valid msgpack: {error}") from None


def _convert_msgpack_scalar(value: object) -> Any:
    if isinstance(value, msgspec.msgpack.Ext):
        return {"code": value.code, "data": msgspec.to_builtins(value.data)}
    return msgspec.to_builtins(value)


def _format_codec_value(value: object, as_json: bool) -> bytes:
    def convert_scalar(value: object) -> str:
        return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)

    if isinstance(value, bytes) and not as_json:
        return value
    try:
        return format_json(value, convert_scalar)
    except RecursionError:
        raise ProtocolError("the reply's value is nested too deeply") from None
