"""JSON-RPC 2.0 in both roles. It needs the `typed` extra.

A message's `type` is the method, and its body is the JSON of `params` or `result`.
"""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Final

from ..errors import ErrorCode, ForeignCode, ProtocolError, RemoteError
from ..message import NO_HEADERS, UNSET_TYPE, Message, create_received_message
from ..redaction import make_error
from ..wire.codec import (
    BufferedCodec,
    Cancellation,
    Codec,
    Event,
    PeerCancel,
    PeerRequest,
    Push,
    Reply,
    Write,
)
from ..wire.prefix import parse_finite_float

try:
    import msgspec
except ImportError as error:
    raise ImportError("JSON-RPC needs the 'typed' extra: pip install msgspec") from error

__all__ = [
    "INTERNAL_ERROR",
    "INVALID_PARAMS",
    "INVALID_REQUEST",
    "MAX_BATCH_SIZE",
    "METHOD_NOT_FOUND",
    "PARSE_ERROR",
    "REQUEST_CANCELLED",
    "JsonRpcCodec",
    "JsonRpcHeaderCodec",
]

PARSE_ERROR: Final = -32700
INVALID_REQUEST: Final = -32600
METHOD_NOT_FOUND: Final = -32601
INVALID_PARAMS: Final = -32602
INTERNAL_ERROR: Final = -32603
REQUEST_CANCELLED: Final = -32800
MAX_BATCH_SIZE: Final = 1024

# Any other `ErrorCode` is subtracted from this, in the range that is reserved for servers.
_SERVER_ERROR: Final = -32000
_STANDARD_CODES: Final = frozendict(
    {
        ErrorCode.INTERNAL: INTERNAL_ERROR,
        ErrorCode.UNKNOWN_TYPE: METHOD_NOT_FOUND,
        ErrorCode.BAD_REQUEST: INVALID_PARAMS,
        ErrorCode.CANCELLED: REQUEST_CANCELLED,
    }
)
_MCP_CANCEL: Final = "notifications/cancelled"
_LSP_CANCEL: Final = "$/cancelRequest"
_ABSENT: Final = msgspec.Raw()
_NUMERIC_METHOD: Final = re.compile(r"0|[1-9][0-9]{0,4}")
_HEADER_LINE: Final = re.compile(rb"([A-Za-z0-9-]+):[ \t]*(.*)")


class _Envelope(msgspec.Struct, gc=False):
    """Values stay as bytes, so that memory does not depend on what they contain."""

    jsonrpc: str = ""
    method: str | None = None
    id: msgspec.Raw = _ABSENT
    params: msgspec.Raw = _ABSENT
    result: msgspec.Raw = _ABSENT
    error: msgspec.Raw = _ABSENT


class _ErrorObject(msgspec.Struct):
    code: int
    message: msgspec.Raw = msgspec.Raw(b'""')
    data: msgspec.Raw = _ABSENT


class _CancelParams(msgspec.Struct):
    id: msgspec.Raw = _ABSENT
    requestId: msgspec.Raw = _ABSENT


@dataclass(slots=True)
class _Batch:
    pending_count: int = 1  # The 1 stands for the entries that have yet to be parsed.
    size: int = 0
    replies: list[bytes] = field(default_factory=list)


class _BatchToken(bytes):
    """The JSON of a request's ID, like any token, with the batch that its reply belongs to."""

    batch: _Batch


_encode_json: Final = msgspec.json.Encoder().encode
_decode_envelope: Final = msgspec.json.Decoder(_Envelope).decode
_decode_error: Final = msgspec.json.Decoder(_ErrorObject).decode
_decode_details: Final = msgspec.json.Decoder(float_hook=parse_finite_float).decode
_decode_raw: Final = msgspec.json.Decoder(msgspec.Raw).decode
_DECODE_ERRORS: Final = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class _JsonRpcBase(Codec):
    """Everything but the framing."""

    has_json_bodies = True

    def __init__(self) -> None:
        # By token: whether the peer still expects the reply.
        self._peer_requests: dict[bytes, bool] = {}

    def _frame_message(self, text: bytes) -> bytes:
        raise NotImplementedError

    def encode_request(self, id: int, message: Message) -> bytes:
        return self._frame_message(b'{"jsonrpc":"2.0","id":%d,%b}' % (id, _encode_call(message)))

    def encode_notification(self, message: Message) -> bytes:
        return self._frame_message(b'{"jsonrpc":"2.0",%b}' % _encode_call(message))

    def encode_reply(self, token: Any, result: Message | RemoteError) -> bytes:
        if isinstance(result, RemoteError):
            text = _encode_error(token, result)
        else:
            value = _validate_json(result.body) or b"null"
            text = b'{"jsonrpc":"2.0","id":%b,"result":%b}' % (token, value)
        is_expected = self._peer_requests.pop(token, True)
        if type(token) is bytes:
            return self._frame_message(text) if is_expected else b""
        batch = token.batch
        if batch.size + len(text) > self.max_frame:
            reason = f"the replies of the batch exceed the max_frame of {self.max_frame}"
            text = _encode_error(token, RemoteError(ErrorCode.TOO_LARGE, reason))
        if is_expected:
            self._add_batch_reply(batch, text)
        return self._complete_batch_entry(batch)

    def _add_batch_reply(self, batch: _Batch, text: bytes) -> None:
        batch.replies.append(text)
        batch.size += len(text)
        self.held_reply_size += len(text)

    def _complete_batch_entry(self, batch: _Batch) -> bytes:
        batch.pending_count -= 1
        if batch.pending_count or not batch.replies:
            return b""
        replies, batch.replies = batch.replies, []  # A token may outlive its batch.
        self.held_reply_size -= batch.size
        return self._frame_message(b"[%b]" % b",".join(replies))

    def _parse_message(self, text: bytes, events: list[Event]) -> None:
        try:
            if not text.isascii():
                text = text.removeprefix(BOM_UTF8)
                text.decode()  # msgspec does not validate the strings that it skips.
            envelope = _decode_json(_decode_envelope, text)
        except msgspec.ValidationError:
            self._parse_batch(text, events)
        except _DECODE_ERRORS:
            events.append(self._reject_message(text, PARSE_ERROR, "Parse error"))
        else:
            events.append(self._create_event(envelope, text, None))

    def _parse_batch(self, text: bytes, events: list[Event]) -> None:
        try:
            _decode_json(_decode_raw, text)
        except _DECODE_ERRORS:
            events.append(self._reject_message(text, PARSE_ERROR, "Parse error"))
            return
        if not (entries := _split_batch(text)):
            reason = f"Invalid Request: expected an object, or an array of 1 to {MAX_BATCH_SIZE}"
            events.append(self._reject_message(text, INVALID_REQUEST, reason))
            return
        batch = _Batch()
        for entry in entries:
            try:
                envelope = _decode_json(_decode_envelope, entry)
            except _DECODE_ERRORS:
                envelope = _Envelope()
            events.append(self._create_event(envelope, entry, batch))
        events.append(Write(self._complete_batch_entry(batch)))

    def _create_event(self, envelope: _Envelope, text: bytes, batch: _Batch | None) -> Event:
        id, method = bytes(envelope.id), envelope.method
        is_id_valid = not id.startswith((b"{", b"[", b"t", b"f"))
        if envelope.jsonrpc == "2.0" and is_id_valid:
            if method is None:
                if id and (reply := self._create_reply(envelope, id, text)) is not None:
                    return reply
            # The specification allows only an object or an array, but peers also send null.
            elif (params := bytes(envelope.params))[:1] in b"{[n":
                return self._create_call(method, b"" if params == b"null" else params, id, batch)
        # The ID of an invalid response is one of ours, and means something else to the peer.
        id = id if id and is_id_valid and method is not None else b"null"
        return self._reject_message(text, INVALID_REQUEST, "Invalid Request", id, batch)

    def _create_call(self, method: str, params: bytes, id: bytes, batch: _Batch | None) -> Event:
        type: Any = method
        if method.isdigit() and _NUMERIC_METHOD.fullmatch(method):
            type = int(method)
        message = create_received_message(0, type, NO_HEADERS, params)
        if not id:
            is_cancel = method in (_MCP_CANCEL, _LSP_CANCEL)
            return self._create_cancel(method, params) if is_cancel else Push(message)
        if batch is not None:
            id = _BatchToken(id)
            id.batch = batch
            batch.pending_count += 1
        self._peer_requests[id] = True
        return PeerRequest(id, message)

    def _create_cancel(self, method: str, params: bytes) -> Event:
        try:
            fields = msgspec.json.decode(params, type=_CancelParams)
        except _DECODE_ERRORS:
            return Write(b"")  # A notification gets no error reply.
        token = bytes(fields.requestId if method == _MCP_CANCEL else fields.id)
        if method == _MCP_CANCEL and token in self._peer_requests:
            self._peer_requests[token] = False
        return PeerCancel(token)

    def _create_reply(self, envelope: _Envelope, id: bytes, text: bytes) -> Event | None:
        wire_id = int(id) if id.isdigit() and len(id) < 20 else 0  # No request has the ID 0.
        if not envelope.error or bytes(envelope.error) == b"null":
            if not envelope.result:
                return None
            return Reply(wire_id, create_received_message(0, 0, NO_HEADERS, bytes(envelope.result)))
        if (error := _parse_error_object(bytes(envelope.error))) is None:
            return None
        if envelope.result and bytes(envelope.result) != b"null":
            return None
        if id == b"null" and not self.is_server:
            raise make_error(
                ProtocolError, t"the peer could not read a request: {text[:200]!r:secret}"
            )
        return Reply(wire_id, error)

    def _reject_message(
        self, text: bytes, code: int, reason: str, id: bytes = b"null", batch: _Batch | None = None
    ) -> Event:
        if not self.is_server:
            raise make_error(
                ProtocolError, t"the peer does not speak JSON-RPC 2.0: {text[:60]!r:secret}"
            )
        reply = _encode_error(id, RemoteError(code, reason))
        if batch is None:
            return Write(self._frame_message(reply))
        self._add_batch_reply(batch, reply)
        return Write(b"")

    def _reject_stream(self, error: ProtocolError) -> Iterator[Event]:
        """The next message cannot be found, so the connection ends."""
        if self.is_server:
            yield self._reject_message(b"", PARSE_ERROR, f"Parse error: {error}")
        raise error


class JsonRpcCodec(_JsonRpcBase):
    """One message a line, as in MCP. It cancels with `notifications/cancelled`."""

    def __init__(self) -> None:
        super().__init__()
        self._partial_line = bytearray()
        self._initialize_id = 0

    def encode_request(self, id: int, message: Message) -> bytes:
        if message.type == "initialize":
            self._initialize_id = id
        return super().encode_request(id, message)

    def cancel_request(self, id: int) -> Cancellation:
        if id == self._initialize_id:  # MCP forbids cancelling it.
            return Cancellation("release_id")
        message = Message(b'{"requestId":%d}' % id, type=_MCP_CANCEL)
        return Cancellation("release_id", self.encode_notification(message))

    def receive_data(self, data: bytes) -> Iterator[Event]:
        lines, partial_line = data.split(b"\n"), self._partial_line
        remainder = lines.pop()
        if lines and partial_line:
            lines[0] = b"".join((partial_line, lines[0]))
            partial_line.clear()
        partial_line += remainder
        events: list[Event] = []
        is_too_large = len(partial_line) >= self.max_frame
        try:
            for line in lines:
                if len(line) >= self.max_frame:
                    is_too_large = True
                    break
                if line and not line.isspace():
                    self._parse_message(line, events)
        except ProtocolError:
            yield from events
            raise
        yield from events
        if is_too_large:
            text = f"a line is over the max_frame of {self.max_frame}"
            yield from self._reject_stream(ProtocolError(text))

    def _frame_message(self, text: bytes) -> bytes:
        # In valid JSON, a line break can only be whitespace.
        return text.replace(b"\n", b"").replace(b"\r", b"") + b"\n"


class JsonRpcHeaderCodec(_JsonRpcBase, BufferedCodec):
    """Messages after a `Content-Length` header, as in LSP. It cancels with `$/cancelRequest`."""

    def cancel_request(self, id: int) -> Cancellation:
        message = Message(b'{"id":%d}' % id, type=_LSP_CANCEL)
        return Cancellation("discard_reply", self.encode_notification(message))

    def parse_frame(self) -> Iterator[Event | None]:
        size = None
        try:
            while line := (yield from self.read_until(b"\n")).strip():
                if (match := _HEADER_LINE.fullmatch(line)) is None:
                    raise make_error(ProtocolError, t"expected a header, got {line[:60]!r:secret}")
                if match[1].lower() == b"content-length":
                    if size is not None or not match[2].isdigit() or len(match[2]) > 20:
                        raise ProtocolError("a message must have one decimal Content-Length")
                    size = int(match[2])
            if size is None:
                raise ProtocolError("a message has no Content-Length")
            text = yield from self.read_exactly(size)
        except ProtocolError as error:
            yield from self._reject_stream(error)
        else:
            events: list[Event] = []
            self._parse_message(text, events)
            yield from events

    def _frame_message(self, text: bytes) -> bytes:
        return b"Content-Length: %d\r\n\r\n%b" % (len(text), text)


def _decode_json[T](decode: Callable[[bytes | bytearray], T], text: bytes) -> T:
    """Accept lone surrogates in `Raw` values. JavaScript emits them, and msgspec refuses them."""
    try:
        return decode(text)
    except msgspec.DecodeError:
        masked = text.replace(rb"\ud", rb"\u0").replace(rb"\uD", rb"\u0")
        if masked == text:
            raise
    result = decode(buffer := bytearray(masked))
    memoryview(buffer)[:] = text  # Each `Raw` is a view of the buffer.
    return result


def _parse_error_object(text: bytes) -> RemoteError | None:
    """Return None if it is invalid. Valid JSON in `data` that cannot be decoded is dropped."""
    try:
        fields = _decode_json(_decode_error, text)
    except _DECODE_ERRORS:
        return None
    if not (message := bytes(fields.message)).startswith(b'"'):
        return None
    try:
        details = _decode_details(fields.data) if fields.data else None
    except _DECODE_ERRORS:
        details = None
    message = json.loads(message).encode(errors="replace")
    return RemoteError(ForeignCode(fields.code), message.decode(), details)


def _validate_json(body: bytes) -> bytes:
    """Return `body` without padding. Unchecked, it could add members or messages."""
    try:
        if not body.isascii():
            body = body.removeprefix(BOM_UTF8)
            body.decode()
        if body := body.strip():
            _decode_raw(body)
    except _DECODE_ERRORS:
        raise ValueError("a JSON-RPC body must be empty, or one JSON value in UTF-8") from None
    return body


def _encode_call(message: Message) -> bytes:
    if message.type is UNSET_TYPE:
        raise ValueError('a JSON-RPC message needs its method, as in type="tools/list"')
    method, params = _encode_json(str(message.type)), _validate_json(message.body)
    if not params or params == b"null":
        return b'"method":' + method
    if params[0] in b"{[":
        return b'"method":%b,"params":%b' % (method, params)
    return b'"method":%b,"params":[%b]' % (method, params)


def _encode_error(id: bytes, error: RemoteError) -> bytes:
    code = error.code
    if isinstance(code, ErrorCode):
        code = _STANDARD_CODES.get(code, _SERVER_ERROR - code)
    fields = {"code": int(code), "message": error.message.encode(errors="replace").decode()}
    if error.details is not None:
        fields["data"] = error.details
    return b'{"jsonrpc":"2.0","id":%b,"error":%b}' % (id, _encode_json(fields))


def _split_batch(text: bytes) -> list[bytes]:
    """Return the entries of a JSON array; none if it is anything else, or too long."""
    try:
        entries = msgspec.structs.astuple(_decode_json(_create_batch_decoder().decode, text))
    except _DECODE_ERRORS:
        return []
    return list(map(bytes, filter(None, entries)))


@cache
def _create_batch_decoder() -> msgspec.json.Decoder[Any]:
    # A list would be checked for its length only after all its entries had been allocated.
    fields = [(f"entry{index}", msgspec.Raw, _ABSENT) for index in range(MAX_BATCH_SIZE)]
    return msgspec.json.Decoder(
        msgspec.defstruct("Batch", fields, array_like=True, forbid_unknown_fields=True)
    )
