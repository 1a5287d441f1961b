"""Exception classes and error codes for requests and connections."""

import copy
from enum import IntEnum
from typing import Any

from .compilation import ExactInt


class ErrorCode(IntEnum):
    """The codes that pipeclient itself uses. Those from 1000 up are the application's."""

    INTERNAL = 1
    UNKNOWN_TYPE = 2
    CANCELLED = 3
    DEADLINE = 4
    OVERLOADED = 5
    SHUTTING_DOWN = 6
    TOO_LARGE = 7
    PROTOCOL = 8
    UNAUTHORIZED = 9
    BAD_REQUEST = 10

    def __eq__(self, other: object) -> bool:
        return not isinstance(other, ForeignCode) and int.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return isinstance(other, ForeignCode) or int.__ne__(self, other)

    __hash__ = int.__hash__


class ForeignCode(int):
    """Another protocol's error code. It equals its number, but no `ErrorCode`."""

    def __eq__(self, other: object) -> bool:
        return not isinstance(other, ErrorCode) and int.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return isinstance(other, ErrorCode) or int.__ne__(self, other)

    __hash__ = int.__hash__


class PipeError(Exception):
    """The base of all pipeclient errors.

    Attributes:
        request_id: The ID of the request that failed, if one was assigned.
        maybe_ran: False only when the handler certainly did not run.
    """

    request_id: int | None = None
    maybe_ran: bool = False
    redacted_text: str | None = None  # For logs and spans, if the message quotes peer data.


class ConnectFailed(PipeError):
    """No connection could be made, or the server refused this client."""


class ConnectionLost(PipeError):
    """The connection closed before the reply arrived."""


class RequestTimeout(PipeError, TimeoutError):
    """The request's timeout expired."""


class RequestCancelled(PipeError):
    """The request was cancelled with `cancel`."""


class MessageTooLarge(PipeError):
    """The request or its reply is larger than its receiver accepts."""


class ProtocolError(PipeError):
    """The peer sent bytes that violate the protocol."""


class EncodeError(PipeError, ValueError):
    """The connection's codec refused the request, so it was not sent."""


class UnknownRequest(PipeError):
    """There is no outcome to receive under this ID."""


class ClientClosed(PipeError):
    """The client is closed, or its `with` block has exited."""


class RemoteError(PipeError):
    """The server replied with an error. Handlers raise this to send one.

    Attributes:
        code: An `ErrorCode`, or the application's own from 1000 up. Under a codec it is the other
            protocol's, which may be negative and never equals an `ErrorCode`.
        message: The server's text, unchanged. `str(error)` escapes its control characters.
        details: Any JSON value, of up to about 64 KiB, for the caller's code to read.
    """

    details: Any = None

    def __init__(self, code: ExactInt, message: str = "", details: Any = None) -> None:
        if not (isinstance(code, int) and (-(2**31) <= code < 2**32 or type(code) is ForeignCode)):
            raise ValueError(f"code must be an integer from -2**31 to 2**32 - 1, not {code!r}")
        if not isinstance(message, str):
            raise TypeError(f"message must be a str, not {type(message).__name__}")
        super().__init__(code, message)
        self.code: ExactInt = code
        self.message = message
        self.details = details

    def __reduce__(self) -> tuple[Any, ...]:
        # A subclass's constructor may have other parameters.
        return type(self).__new__, (type(self), *self.args), vars(self)

    def __str__(self) -> str:
        name = _CODE_NAMES.get(self.code) or f"error {self.code}"
        return f"{name}: {escape_text(self.message)}" if self.message else name


_CODE_NAMES: frozendict[int, str] = frozendict({code: code.name for code in ErrorCode})


def escape_text(text: str, limit: int = 1000) -> str:
    """Escape the unprintable characters of `text`, and truncate it to `limit` characters."""
    escaped = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:limit])
    return escaped + "..." if len(text) > limit else escaped


def copy_stored_error[E: BaseException](error: E) -> E:
    """Copy a stored error for raising, so that no cycle through its traceback holds a body."""
    if not isinstance(error, PipeError) or error.__traceback__ is not None:
        return error  # The application has raised it, so it must keep its identity.
    duplicate = copy.copy(error)
    duplicate.__cause__ = error.__cause__
    return duplicate


def clear_tracebacks(error: BaseException | None) -> None:
    """Detach the stack frames of a stored error and its causes, whose locals hold buffers."""
    pending, seen = [error], set()
    while pending:
        if (error := pending.pop()) is not None and id(error) not in seen:
            seen.add(id(error))
            error.__traceback__ = None
            pending += error.__cause__, error.__context__
            pending += error.exceptions if isinstance(error, BaseExceptionGroup) else ()


def format_error(error: BaseException, *, quote_peer: bool = False) -> str:
    """Format the first `PipeError` in the `__cause__` chain of `error`, or else its root cause.

    Peer data that a `PipeError` quotes is omitted unless `quote_peer` is true.
    """
    while error.__cause__ is not None and not isinstance(error, PipeError):
        error = error.__cause__
    if isinstance(error, BaseExceptionGroup):
        texts = (format_error(member, quote_peer=quote_peer) for member in error.exceptions)
        return "; ".join(dict.fromkeys(texts))
    if isinstance(error, PipeError) and error.redacted_text and not quote_peer:
        return error.redacted_text
    return escape_text(str(error)) or type(error).__name__
