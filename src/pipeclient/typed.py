"""Requests and replies as Python types. The built-in codecs need the `typed` extra."""

import copy
from collections.abc import Buffer, Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, ClassVar, Literal, Self, TypeForm

from .errors import ErrorCode, ProtocolError, RemoteError, escape_text
from .message import Message, MessageType, format_type
from .redaction import make_error, make_remote_error

__all__ = ["BidiStreamMethod", "ClientStreamMethod", "Codec", "Method", "ServerStreamMethod"]

#: A built-in codec's name, or `(encode(value) -> bytes, decode(body, cls) -> value)`.
type Codec = (
    Literal["msgpack", "json"] | tuple[Callable[[Any], Buffer], Callable[[bytes, Any], Any]]
)
type _ErrorClass = type[RemoteError]


class BaseMethod[RequestT, ReplyT]:
    """A message type with the types of its requests and replies.

    Args:
        type: A name, such as "ledger.get_balance", or a number.
        request: With the built-in codecs, any type that msgspec supports, such as a dataclass.
        reply: Likewise.
        codec: "msgpack", "json", or a pair of functions.
        idempotent: A call may be sent again when its connection breaks.
        errors: The `RemoteError` subclass that the caller gets for each code.
    """

    streams_requests: ClassVar[bool] = False
    streams_replies: ClassVar[bool] = False

    def __init__(
        self,
        type: MessageType,
        request: TypeForm[RequestT],
        reply: TypeForm[ReplyT],
        *,
        codec: Codec = "msgpack",
        idempotent: bool = False,
        errors: Mapping[int, _ErrorClass] | None = None,
    ) -> None:
        if not isinstance(type, int | str):
            raise TypeError(f"the message type must be an integer or a name, not {type!r:.60}")
        self.type = type
        self.request_type: Any = request
        self.reply_type: Any = reply
        self.codec = codec
        self.idempotent = idempotent
        self.errors = dict(errors or {})
        for code, error_class in self.errors.items():
            if not (isinstance(code, int) and _is_error_class(error_class)):
                raise TypeError(
                    f"errors maps codes to RemoteError subclasses, not {code!r:.20} to "
                    f"{error_class!r:.60}"
                )
        self.encode: Callable[[RequestT], Buffer]
        self._decode_request: Callable[[bytes], RequestT]
        self._decode_reply: Callable[[bytes], ReplyT]
        if codec in ("msgpack", "json"):
            try:
                import msgspec
            except ImportError as error:
                text = f"the {codec} codec needs the 'typed' extra: pip install msgspec"
                raise ImportError(text) from error
            module = getattr(msgspec, str(codec))
            self.encode = module.Encoder().encode
            self._decode_request = module.Decoder(request).decode
            self._decode_reply = module.Decoder(reply).decode
        elif isinstance(codec, tuple) and len(codec) == 2 and all(map(callable, codec)):
            self.encode, decode = codec
            self._decode_request = lambda body: decode(body, request)
            self._decode_reply = lambda body: decode(body, reply)
        else:
            raise ValueError(
                f"codec must be 'msgpack', 'json' or (encode, decode), not {codec!r:.60}"
            )

    @cached_property
    def json_variant(self) -> Self:
        """This method as JSON-RPC carries it, whatever its own codec."""
        import msgspec

        variant, decode = copy.copy(self), msgspec.json.Decoder(self.request_type).decode

        def decode_params(body: bytes) -> Any:
            try:
                return decode(body or b"null")
            except msgspec.ValidationError:
                for alternative in _get_equivalent_params(body):
                    with suppress(msgspec.ValidationError):
                        return decode(alternative)
                raise

        variant.codec, variant.encode = "json", msgspec.json.Encoder().encode
        variant._decode_request = decode_params
        variant._decode_reply = msgspec.json.Decoder(self.reply_type).decode
        return variant

    def decode_request(self, request: Message) -> RequestT:
        """Decode on the server; an invalid body is a `BAD_REQUEST`."""
        try:
            return self._decode_request(request.body)
        except Exception as error:
            raise make_remote_error(ErrorCode.BAD_REQUEST, _format_decode_error(error)) from error

    def decode_reply(self, reply: Message) -> ReplyT:
        """Decode on the client; an invalid body is a `ProtocolError` of that request."""
        try:
            return self._decode_reply(reply.body)
        except Exception as cause:
            error = make_error(
                ProtocolError,
                t"the reply to type {format_type(self.type)} is invalid: "
                t"{_format_decode_error(cause):secret}",
            )
            error.request_id, error.maybe_ran = reply.id, True
            raise error from cause

    def decode_result(self, result: Message | Exception) -> ReplyT | Exception:
        """Like `decode_reply`, but errors are converted and returned."""
        if not isinstance(result, Message):
            return self.convert_error(result) if isinstance(result, RemoteError) else result
        try:
            return self.decode_reply(result)
        except ProtocolError as error:
            return error

    def convert_error(self, error: RemoteError) -> RemoteError:
        """Return `error`, as an instance of the class that `errors` has for its code."""
        error_class = self.errors.get(error.code)
        if error_class is None:
            return error
        converted = error_class.__new__(error_class, *error.args)  # Its constructor may differ.
        vars(converted).update(vars(error))
        return converted


class Method[RequestT, ReplyT](BaseMethod[RequestT, ReplyT]):
    """One request and one reply, for `invoke` and `invoke_many`."""


class ClientStreamMethod[RequestT, ReplyT](BaseMethod[RequestT, ReplyT]):
    """Many requests and one reply, for `invoke` with an iterable."""

    streams_requests = True


class ServerStreamMethod[RequestT, ReplyT](BaseMethod[RequestT, ReplyT]):
    """One request and many replies, for `invoke_stream`."""

    streams_replies = True


class BidiStreamMethod[RequestT, ReplyT](BaseMethod[RequestT, ReplyT]):
    """Many requests and many replies, for `invoke_stream`."""

    streams_requests = streams_replies = True


def validate_method(method: object, usage: str, *classes: type) -> None:
    if not isinstance(method, classes):
        expected = " or ".join(each.__name__ for each in classes)
        raise TypeError(f"{usage} takes a {expected}, not {type(method).__name__}")


def _get_equivalent_params(body: bytes) -> tuple[bytes, ...]:
    """`params` is an object or an array: a scalar is an array's only item, and None is omitted."""
    import msgspec

    if not body[1:-1].strip():
        return b"null", b"{}", b"[]"
    try:
        return (bytes(msgspec.json.decode(body, type=tuple[msgspec.Raw])[0]),)
    except msgspec.DecodeError:
        return ()


def _is_error_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, RemoteError)


def _format_decode_error(error: Exception) -> str:
    # Unlike `format_error`, this ignores the causes: the outermost error names the field.
    return escape_text(str(error)) or type(error).__name__
