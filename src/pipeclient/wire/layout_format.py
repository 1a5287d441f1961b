"""The wire format that a `Layout` describes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..errors import ProtocolError, format_error
from ..message import UNSET_TYPE, Headers, Message, create_received_message
from ..redaction import make_error
from .compiler import TYPE_KEY, ClassifyFrame, compile_decoder, compile_encoder
from .fields import Type, Value
from .frames import (
    ITEM,
    MAX_DATAGRAM,
    NOTIFY,
    REPLY,
    REQUEST,
    Capabilities,
    Frame,
    FrameTemplate,
    WireFormat,
    create_size_error,
)
from .header import HeaderFormat
from .ids import IdAllocator

type Predicate = Callable[[Message], object] | None


class LayoutFormat(WireFormat):
    """An outgoing frame carries a dict with every `Value` of its header."""

    def __init__(
        self,
        request: HeaderFormat,
        reply: HeaderFormat,
        *,
        is_server: bool,
        is_datagram: bool,
        is_stateful: bool,
        notify_id: int | None,
        is_reply: Predicate,
        is_last: Predicate,
        matches_request: Callable[[Message, Message], object] | None,
        cancel_request: Callable[[int], Message] | None,
    ) -> None:
        for header in (request, reply):
            if header.length is None and not is_datagram:
                raise ValueError(f"the layout's {header.name} has no Length, so it needs udp://")
        outgoing, incoming = (reply, request) if is_server else (request, reply)
        self._header, self._incoming_body_at = outgoing, incoming.body_at
        self.notify_id = notify_id
        self.matches_request = matches_request
        self.create_cancel_request = cancel_request
        self.header_size = incoming.size
        # `prepare_frame` enforces the outgoing limit, and the Length field bounds incoming frames.
        self.max_frame = max(outgoing.max_frame, incoming.max_frame)
        if is_datagram:
            self.max_frame = min(self.max_frame, MAX_DATAGRAM)
        if not is_server and all(header.id_at >= header.body_at for header in (request, reply)):
            self.restore_id = _create_id_restorer(request, reply)

        self._subject = "reply" if is_server else "request"
        self._id = request.id
        self._body_at = outgoing.body_at
        max_size = min(outgoing.max_frame, self.max_frame)
        self._size_range = outgoing.min_frame, max_size
        # A reply takes its request's type, even if the reply header has no Type field.
        type_field = outgoing.type or (request.type if is_server else None)
        self._lowest_type = type_field.lowest if type_field else 0
        self._highest_type = type_field.highest if type_field else 0
        self._defaults = {name: field.default for name, field in outgoing.values.items()}
        self._echoed_names = [
            name
            for name, field in outgoing.values.items()
            if is_server and name in request.values and (field.echo or request.values[name].echo)
        ]
        self._body_fields = [
            (field.name if isinstance(field, Value) else TYPE_KEY, offset - outgoing.body_at, field)
            for offset, field in outgoing.field_offsets
            if offset >= outgoing.body_at and isinstance(field, Type | Value)
        ]
        self.capabilities = Capabilities(
            is_datagram=is_datagram,
            has_control_frames=False,
            has_error_frames=False,
            has_string_headers=False,
            has_frame_kinds=False,
            has_unique_ids=is_datagram,
            supports_streams=not is_datagram,  # A lost item would go unnoticed.
            is_stateful=bool(is_stateful),
            has_type_in_body=any(name == TYPE_KEY for name, _, _ in self._body_fields),
        )
        self._has_static_defaults = not (self._echoed_names or self._body_fields)
        field = request.type
        types_fit = field is None or (
            field.lowest >= self._lowest_type and field.highest <= self._highest_type
        )
        if self._has_static_defaults and types_fit and outgoing.min_frame <= outgoing.body_at:
            self.frame_template = FrameTemplate(self._defaults, outgoing.body_at, max_size)
        self._encode = compile_encoder(outgoing)
        kind = REQUEST if is_server else _create_frame_classifier(is_reply, is_last)
        self._decode, self._build = compile_decoder(incoming, kind, notify_id)

    def prepare_frame(
        self, type: Any, headers: Headers | None, body: bytes, request: Headers | None = None
    ) -> tuple[dict[str, int], int]:
        size = self._body_at + len(body)
        min_size, max_size = self._size_range
        if not min_size <= size <= max_size:
            if size > max_size:
                raise create_size_error(self._subject, size, max_size)
            if min_size > self._header.size:
                raise ValueError(
                    f"the Length excludes {min_size - self._body_at} bytes of a body, but this "
                    f"one has only {len(body)}"
                )
            raise ValueError(
                f"with body_at={self._body_at}, a body begins with {min_size - self._body_at} "
                f"bytes of the header, but this one has only {len(body)}"
            )
        if not (isinstance(type, int) and self._lowest_type <= type <= self._highest_type):
            if self._header.type is not None:
                self._header.type.check(type, "the message's type")
            raise ValueError(f"{self._header.name} has no Type field for type={type!r:.60}")
        if self._has_static_defaults and not headers:
            return self._defaults, size

        values = self._defaults.copy()
        for name, offset, field in self._body_fields:
            if name == TYPE_KEY and type is not UNSET_TYPE:
                values[name] = type
            else:
                part = body[offset : offset + field.size]
                values[name] = int.from_bytes(part, self._header.byte_order, signed=field.signed)
        if headers and not (headers.__class__ is dict or isinstance(headers, Mapping)):
            raise TypeError(f"headers must be a mapping, not {headers.__class__.__name__}")
        if request:
            for name in self._echoed_names:
                if name in request and not (headers and name in headers):
                    values[name] = self._validate_header_value(name, request[name])
        if headers:
            for name, value in headers.items():
                values[name] = self._validate_header_value(name, value)
        return values, size

    def _validate_header_value(self, name: str, value: int) -> int:
        field = self._header.values.get(name)
        if field is None:
            names = ", ".join(map(repr, self._header.values)) or "none"
            raise ValueError(f"{self._header.name} has no Value named {name!r:.60}; it has {names}")
        if value.__class__ is not int or not field.lowest <= value <= field.highest:
            # Unlike `check`, these omit the value, since a server logs them.
            if not isinstance(value, int):
                kind = value.__class__.__name__
                raise TypeError(f"the value must be an integer for {field.label}, not {kind}")
            if not field.lowest <= value <= field.highest:
                bounds = f"{field.lowest} to {field.highest}"
                raise ValueError(f"the value is out of range: {field.label} holds {bounds}")
        return value

    def validate_id(self, id: int) -> None:
        self._id.check(id, "the message's id")

    def encode_frames(self, frames: Sequence[Frame]) -> list[bytes]:
        return self._encode(frames)

    def decode_frames(self, data: bytes, max_frame: int, frames: list[Frame]) -> tuple[int, int]:
        return self._decode(data, max_frame, frames)

    def get_body_offset(self) -> int:
        return self._incoming_body_at

    def build_frame(self, head: bytes, body: bytes) -> Frame:
        return self._build(head, body)

    def decode_datagram(self, data: bytes, max_frame: int) -> Frame:
        if len(data) > max_frame or len(data) > self.max_frame:
            raise ProtocolError(f"a datagram of {len(data)} bytes exceeds max_frame")
        return super().decode_datagram(data, max_frame)

    def create_id_allocator(self) -> IdAllocator:
        id = self._id
        return IdAllocator(id.first, id.max_id, reserved=self.notify_id, random=id.random)


def _create_frame_classifier(is_reply: Predicate, is_last: Predicate) -> int | ClassifyFrame:
    if is_reply is None and is_last is None:
        return REPLY

    def classify(id: int, type: int, headers: dict[str, int], body: bytes) -> int:
        message, predicate_name = create_received_message(id, type, headers, body), "is_reply"
        try:
            if is_reply is not None and not is_reply(message):
                return NOTIFY
            predicate_name = "is_last"
            return REPLY if is_last is None or is_last(message) else ITEM
        except Exception as error:
            reason = f"{error.__class__.__name__}: {format_error(error)}"
            raise make_error(
                ProtocolError,
                t"the layout's {predicate_name} failed on {message!r:secret}: {reason:secret}",
            ) from error

    return classify


def _create_id_restorer(
    request: HeaderFormat, reply: HeaderFormat
) -> Callable[[bytes, bytes], bytes]:
    source, target = request.id_at - request.body_at, reply.id_at - reply.body_at
    id_slice = slice(source, source + request.id.size)
    id_end = target + reply.id.size
    return lambda sent, body: b"".join((body[:target], sent[id_slice], body[id_end:]))
