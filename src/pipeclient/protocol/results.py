"""What a handler returns or raises, and what its caller gets, at either end."""

import contextlib
lazy import inspect

from ..errors import ErrorCode, MessageTooLarge, PipeError, RemoteError, RequestTimeout, escape_text
from ..message import Message, convert_to_bytes, copy_message
from ..redaction import explain_error
from ..wire.frames import Frame
from ..wire.native import parse_error_frame


def convert_result(value: object) -> bytes | Message:
    """Copy what a handler returned, before its next request can change it."""
    if value is None:
        return b""
    try:
        if isinstance(value, Message):
            return copy_message(value)
        return convert_to_bytes(value)
    except TypeError, ValueError:
        text = f"a handler gives bytes, a Message or None, not {type(value).__name__}"
        if inspect.iscoroutine(value):
            value.close()
            text += ": await it, and make any wrapper of an async handler an `async def` too"
        elif inspect.isgenerator(value) or inspect.isasyncgen(value):
            text += ": to stream, make any wrapper of a generator yield its items"
        raise TypeError(text) from None


def extract_remote_error(error: BaseException) -> RemoteError | None:
    """Return a copy of the error that user code raised for its caller; None if it has crashed."""
    error = unwrap_group(error)
    # One with a request ID came from a call that the code made, and is not meant for this caller.
    if isinstance(error, RemoteError) and error.request_id is None:
        with contextlib.suppress(BaseException):  # A subclass may lack a valid code or message.
            return RemoteError(error.code, error.message, error.details)
    return None


def unwrap_group(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def convert_error_frame(frame: Frame, sender: str) -> PipeError:
    if isinstance(frame[5], PipeError):
        return frame[5]
    error = parse_error_frame(frame)
    if error.code == ErrorCode.DEADLINE:
        text = escape_text(error.message)
        return explain_error(RequestTimeout, f"the request timed out on the {sender}: ", text)
    if error.code == ErrorCode.TOO_LARGE:
        return explain_error(MessageTooLarge, "", escape_text(error.message))
    return error
