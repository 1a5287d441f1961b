"""The wire format that a `Codec` describes: its events as frames, and frames as calls to it."""

from collections import OrderedDict, deque
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Final, Protocol

from ..compilation import ValueHeaders
from ..errors import (
    ConnectionLost,
    EncodeError,
    ErrorCode,
    ForeignCode,
    PipeError,
    ProtocolError,
    RemoteError,
    format_error,
)
from ..limits import Limits, validate_count, validate_duration
from ..message import (
    NO_HEADERS,
    Headers,
    Message,
    convert_to_bytes,
    copy_headers,
    create_received_message,
    get_value_size,
)
from ..redaction import explain_error, redact
from .codec import (
    Cancellation,
    Codec,
    CodecFactory,
    PeerCancel,
    PeerRequest,
    Push,
    Reply,
    ValueCodec,
    Write,
)
from .frames import (
    CANCEL,
    ERROR,
    HEARTBEAT,
    ITEM,
    NOTIFY,
    REPLY,
    REQUEST,
    Capabilities,
    Frame,
    FrameTemplate,
    WireFormat,
    create_exception_frame,
)
from .ids import IdAllocator

# A user's codec or event. Compiled code checks each value that it reads against its annotation,
# and would refuse a bytearray as bytes, or 1 as True.
type _Unchecked = Any

#: The kind of a frame whose body is written unchanged.
RAW: Final = 0
# A codec's framing is unknown before it encodes, but no frame may count as empty.
_OVERHEAD: Final = 1
_MAX_FRAME: Final = 2**60


class CodecListener(Protocol):
    """The table of calls on the format's connection. None of these methods may write."""

    def handle_encode_error(self, frame: Frame, error: PipeError) -> None:
        """Nothing was written for `frame`."""

    def handle_codec_failure(self, error: PipeError) -> None:
        """The connection cannot continue."""

    def handle_cancellation(self, id: int, action: str) -> None:
        """The codec has chosen `action` for a cancelled request."""

    def handle_state_change(self, added_size: int) -> None:
        """The held replies, the blocking requests or `partial_size` have changed."""


class CodecFormat(WireFormat):
    """An endpoint's instance only describes the codec. Each connection starts a copy.

    An ERROR frame may carry its exception in place of headers.

    Attributes:
        cancelled_ids: Requests that are not encoded if they have yet to be.
        blocking_ids: Unanswered requests that the peer may take any time to answer.
        is_blocked: Requests and one-way messages go to `deferred_frames` instead of the wire.
        held_replies: Replies that wait for those of earlier requests, by ID.
        partial_size: The bytes received since the last event.
    """

    header_size = _OVERHEAD
    max_frame = _MAX_FRAME
    notify_id: int | None = 0
    codec: _Unchecked

    def __init__(self, factory: CodecFactory, *, is_server: bool) -> None:
        self._factory, self._is_server = factory, is_server
        self.frame_template = FrameTemplate(NO_HEADERS, _OVERHEAD, self.max_frame)
        codec = self._create_codec()
        if not _is_overridden(codec, required := "encode_reply" if is_server else "encode_request"):
            role = "server" if is_server else "client"
            raise TypeError(f"{type(codec).__name__} has no {required}, which a {role} needs")
        self._has_notifications = _is_overridden(codec, "encode_notification")
        self.capabilities = Capabilities(
            is_datagram=False,
            has_control_frames=False,
            has_error_frames=True,
            has_string_headers=False,
            has_frame_kinds=is_server,  # A client's stream ends with its last item.
            has_unique_ids=True,
            supports_streams=not is_server,
            is_stateful=bool(codec.stateful),
            has_type_in_body=False,
            has_codec=True,
            has_json_bodies=bool(codec.has_json_bodies),
            has_peer_requests=_is_overridden(codec, "encode_reply"),
        )

    def create_connection_format(self) -> CodecFormat:
        return CodecFormat(self._factory, is_server=self._is_server)

    def start(self, limits: Limits, listener: CodecListener) -> None:
        self.codec = codec = self._create_codec()
        codec.is_server, codec.max_frame = self._is_server, limits.max_frame
        self.keepalive_interval = codec.keepalive_interval or 0.0
        self._listener = listener
        self._max_held_count = 2 * limits.max_in_flight
        self._may_block = _is_overridden(codec, "is_blocking_request")
        self._accept_plain_request: Callable[[bytes], bool] | None = None
        self._receive_events: Callable[[bytes], Iterable[Any]] = codec.receive_data
        if type(codec).__base__ is ValueCodec:
            self._accept_plain_request = codec.accept_plain_request
            self._receive_events = codec.receive_values
        self._unanswered_ids = OrderedDict[int, None]()
        self.cancelled_ids: Container[int] = ()
        self.blocking_ids: set[int] = set()
        self.is_blocked = False
        self.deferred_frames: list[Frame] = []
        # The peer's requests, under IDs of our own.
        self._last_peer_id = 0
        self._tokens: dict[int, object] = {}
        self._ids_by_token: dict[object, int] = {}
        self._ordered_ids: deque[int] = deque()
        self.held_replies: dict[int, Frame] = {}
        self.held_size = self.partial_size = 0

    def stop(self) -> None:
        """Release the codec's buffers, since the format may outlive its connection."""
        self.codec = codec = Codec()
        self._accept_plain_request, self._receive_events = None, codec.receive_data
        self._tokens.clear()
        self._ids_by_token.clear()
        self.held_replies.clear()
        self.deferred_frames.clear()
        self.held_size = self.partial_size = 0

    def _create_codec(self) -> _Unchecked:
        if not callable(self._factory):
            raise TypeError(
                "codec must be a Codec class, or a function that returns a new instance, "
                f"not {self._factory!r:.60}"
            )
        create_codec: Callable[[], _Unchecked] = self._factory
        codec = create_codec()
        if not issubclass(codec.__class__, Codec):
            raise TypeError(f"codec must return a pipeclient.codecs.Codec, not {codec!r:.60}")
        validate_count("max_id", codec.max_id)
        if codec.keepalive_interval is not None:
            validate_duration("keepalive_interval", codec.keepalive_interval)
        return codec

    def create_id_allocator(self) -> IdAllocator | None:
        max_id = self.codec.max_id
        return None if max_id >= 2**63 else IdAllocator(1, max_id)

    def resolve_notification_id(self, id: Any) -> int:
        if not self._has_notifications:
            raise ValueError("the codec has no encode_notification, so it has no one-way messages")
        return super().resolve_notification_id(id)

    def prepare_frame(
        self,
        type: Any,
        headers: Any,
        body: bytes,
        request: Headers | None = None,
    ) -> tuple[Any, int]:
        if headers is None:
            return NO_HEADERS, _OVERHEAD + len(body)
        if not isinstance(headers, Mapping):
            raise TypeError(f"headers must be a mapping, not {headers.__class__.__name__}")
        return copy_headers(headers), _OVERHEAD + len(body) + get_value_size(headers)

    # Writing.

    def encode_frames(self, frames: Sequence[Frame]) -> list[bytes]:
        """Only the last frame has two parts, which is all that a fault injector needs."""
        codec, unanswered_ids, cancelled_ids = self.codec, self._unanswered_ids, self.cancelled_ids
        encode_request, may_block = codec.encode_request, self._may_block
        accept_plain_request = self._accept_plain_request
        parts: list[bytes] = []
        failures: list[tuple[Frame, PipeError]] = []
        previous_id: int | None = None
        for frame in frames:
            kind, id, _, type, _, headers, body, _ = frame
            try:
                if kind != REQUEST:
                    is_duplicate = id == previous_id and kind in (REPLY, ERROR)
                    parts.append(parts[-1] if is_duplicate else self._encode_frame(frame, failures))
                    previous_id = id if kind in (REPLY, ERROR) else None
                elif self.is_blocked:
                    self.deferred_frames.append(frame)
                elif id in cancelled_ids:
                    raise EncodeError("the request was cancelled before it was encoded")
                elif accept_plain_request is not None and accept_plain_request(body):
                    parts.append(body)
                    unanswered_ids[id] = None
                else:
                    data = encode_request(id, create_received_message(id, type, headers, body))
                    if data.__class__ is not bytes:
                        data = convert_to_bytes(data)
                    parts.append(data)
                    unanswered_ids[id] = None
                    if may_block:
                        self._check_blocking(id)
            except Exception as error:
                if kind in (REQUEST, NOTIFY) and not (kind == REQUEST and id in unanswered_ids):
                    failures.append((frame, _create_encode_error(error)))
                else:
                    self._listener.handle_codec_failure(_create_codec_error(error))
                    break
        for frame, failure in failures:
            self._listener.handle_encode_error(frame, failure)
        parts[-1:] = b"", b"".join(parts[-1:])
        return parts

    def cancel_request(self, id: int) -> bytes:
        """Apply the codec's `Cancellation` to a request that awaits its reply; return its data."""
        if id not in self._unanswered_ids:
            return b""
        cancellation = self.codec.cancel_request(id)
        if not issubclass(cancellation.__class__, Cancellation):
            raise TypeError(f"cancel_request must return a Cancellation, not {cancellation!r:.60}")
        data = convert_to_bytes(cancellation.data)
        if cancellation.action == "release_id":
            del self._unanswered_ids[id]
        if cancellation.action != "close_connection":
            self._end_blocking(id)
        self._listener.handle_cancellation(id, cancellation.action)
        return data

    def _check_blocking(self, id: int) -> None:
        if self.codec.is_blocking_request(id):
            self.blocking_ids.add(id)
            self.is_blocked = bool(self.codec.blocks_later_requests) and not self._is_server
            self._listener.handle_state_change(0)

    def _end_blocking(self, id: int) -> None:
        if id in self.blocking_ids:
            self.blocking_ids.remove(id)
            self.is_blocked = False
            self._listener.handle_state_change(0)

    def _encode_frame(self, frame: Frame, failures: list[tuple[Frame, PipeError]]) -> bytes:
        kind, id, _, type, _, headers, body, size = frame
        if kind == NOTIFY:
            if self.is_blocked:
                self.deferred_frames.append(frame)
                return b""
            message = create_received_message(0, type, headers, body)
            return convert_to_bytes(self.codec.encode_notification(message))
        if kind == RAW:
            return body
        if kind == HEARTBEAT:
            return convert_to_bytes(self.codec.encode_keepalive())
        if kind == CANCEL:
            return self.cancel_request(id)
        if id not in self._tokens:
            return b""
        if self._tokens[id] is not None:
            return self._encode_reply(frame, failures)
        ordered_ids, held_replies, parts = self._ordered_ids, self.held_replies, []
        held_replies[id] = frame
        self.held_size += size
        while ordered_ids and ordered_ids[0] in held_replies:
            frame = held_replies.pop(ordered_ids.popleft())
            self.held_size -= frame[7]
            parts.append(self._encode_reply(frame, failures))
        if len(parts) != 1:
            self._listener.handle_state_change(0 if parts else size)
        return b"".join(parts)

    def _encode_reply(self, frame: Frame, failures: list[tuple[Frame, PipeError]]) -> bytes:
        kind, id, _, type, code, headers, body, _ = frame
        token = self._tokens.pop(id)
        try:
            if self._ids_by_token.get(token) == id:
                del self._ids_by_token[token]
        except TypeError:
            pass
        result: Message | RemoteError
        if kind == REPLY:
            result = create_received_message(id, type, headers, body)
        else:
            is_attached = isinstance(headers, RemoteError)
            result = headers if is_attached else RemoteError(code, body.decode(errors="replace"))
        try:
            return convert_to_bytes(self.codec.encode_reply(token, result))
        except Exception as error:
            failures.append((frame, _create_encode_error(error)))
            result = RemoteError(ErrorCode.INTERNAL, "the reply could not be encoded")
            return convert_to_bytes(self.codec.encode_reply(token, result))

    # Reading.

    def decode_frames(self, data: bytes, max_frame: int, frames: list[Frame]) -> tuple[int, int]:
        id: Any
        unanswered_ids, blocking_ids, event = self._unanswered_ids, self.blocking_ids, None
        try:
            # The first two branches avoid the cost of `_convert_event` for the most common events.
            for event in self._receive_events(data):
                fields: _Unchecked = event
                if type(event) is ValueHeaders and unanswered_ids:
                    id = unanswered_ids.popitem(False)[0]
                    frames.append((REPLY, id, 0, 0, 0, event, b"", 0))
                elif (
                    type(event) is Reply
                    and (id := fields.id) in unanswered_ids
                    and fields.is_final
                    and type(reply := fields.result) is Message
                ):
                    del unanswered_ids[id]
                    frames.append((REPLY, id, 0, reply.type, 0, reply.raw_headers, reply.body, 0))
                else:
                    self._convert_event(event, frames)
                    continue
                if blocking_ids:
                    self._end_blocking(id)
        except ProtocolError, ConnectionLost:
            raise
        except Exception as error:
            raise _create_codec_error(error) from error
        if event is not None:
            self.partial_size = 0
        else:
            self.partial_size += len(data)
            if self.partial_size > max_frame:
                raise ProtocolError(f"the peer sent over max_frame={max_frame} bytes of one frame")
            self._listener.handle_state_change(len(data))
        return len(data), 0

    def _convert_event(self, event: _Unchecked, frames: list[Frame]) -> None:
        fields: _Unchecked = event
        if isinstance(event, PeerRequest):
            id = self._last_peer_id = self._last_peer_id + 1
            frames.append(_create_message_frame(REQUEST, id, fields.message))
            self._tokens[id] = token = event.token
            if token is not None:
                try:
                    self._ids_by_token[token] = id
                except TypeError:  # An unhashable token cannot be cancelled.
                    return
            elif not self._is_server and len(self.held_replies) > self._max_held_count:
                raise ConnectionLost("too many answers wait behind one slow on_request call")
            else:
                self._ordered_ids.append(id)
        elif isinstance(event, Push):
            frames.append(_create_message_frame(NOTIFY, 0, fields.message))
        elif isinstance(event, Reply):
            frames.append(self._convert_reply(event))
        elif isinstance(event, ValueHeaders):
            frames.append(self._convert_reply(Reply(None, Message(b"", value=event.value))))
        elif isinstance(event, Write):
            if data := convert_to_bytes(fields.data):
                frames.append(create_raw_frame(data))
        elif isinstance(event, PeerCancel):
            with suppress(KeyError):
                frames.append((CANCEL, self._ids_by_token[event.token], 0, 0, 0, None, b"", 0))
        else:
            raise TypeError(f"receive_data must return events, not {type(event).__name__}")

    def _convert_reply(self, reply: _Unchecked) -> Frame:
        id, result = reply.id, reply.result
        if id is None:
            if not self._unanswered_ids:
                text = "the peer sent a reply with no request: "
                raise explain_error(ProtocolError, text, repr(result))
            id = next(iter(self._unanswered_ids))
        if id not in self._unanswered_ids:
            return REPLY, 0, 0, 0, 0, NO_HEADERS, b"", 0  # No request has the ID 0.
        if isinstance(result, RemoteError):
            error = RemoteError(ForeignCode(result.code), result.message, result.details)
            error.redacted_text = redact(error)
            frame = create_exception_frame(id, error)
        else:
            frame = _create_message_frame(REPLY if reply.is_final else ITEM, id, result)
        if frame[0] != ITEM:
            del self._unanswered_ids[id]
            self._end_blocking(id)
        return frame

    def get_body_offset(self) -> int:
        raise AssertionError("a codec buffers its partial frames itself")

    def build_frame(self, head: bytes, body: bytes) -> Frame:
        raise AssertionError("a codec buffers its partial frames itself")


def create_raw_frame(data: bytes) -> Frame:
    return RAW, 0, 0, 0, 0, None, data, len(data)


def _create_message_frame(kind: int, id: int, message: object) -> Frame:
    if not isinstance(message, Message):
        raise TypeError(f"an event must carry a Message, not {type(message).__name__}")
    headers, body = message.raw_headers, message.body
    size = _OVERHEAD + len(body) + (0 if headers is NO_HEADERS else get_value_size(headers))
    hash(message.type)  # A server looks its route up.
    return kind, id, 0, message.type, 0, headers, body, size


def _is_overridden(codec: Codec, name: str) -> bool:
    return getattr(getattr(codec, name), "__func__", None) is not getattr(Codec, name)


def _create_encode_error(cause: Exception) -> PipeError:
    if isinstance(cause, PipeError):
        return cause
    text = format_error(cause)
    if not isinstance(cause, ValueError):
        text = f"{type(cause).__name__}: {text}"
    error = explain_error(EncodeError, "the codec cannot encode the message: ", text)
    error.__cause__ = cause
    return error


def _create_codec_error(cause: Exception) -> ProtocolError:
    name, text = type(cause).__name__, format_error(cause, quote_peer=True)
    error = explain_error(ProtocolError, f"the codec failed with {name}: ", text)
    error.__cause__ = cause
    return error
