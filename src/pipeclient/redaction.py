"""Redaction of the peer data in error messages, for logs and spans."""

import logging
import traceback
from collections.abc import Iterator
from string.templatelib import Template, convert

from .errors import PipeError, RemoteError, format_error


def make_error[E: PipeError](kind: type[E], template: Template) -> E:
    """Build an error whose `{value:secret}` fields and nested errors `redact` can omit."""
    full, redacted = [], []
    for part in template:
        if isinstance(part, str):
            text = safe_text = part
        elif isinstance(part.value, BaseException):
            error = part.value
            text = (
                str(error) if isinstance(error, PipeError) else format_error(error, quote_peer=True)
            )
            safe_text = redact(error)
        elif part.format_spec == "secret":
            text, safe_text = str(convert(part.value, part.conversion)), "<redacted>"
        else:
            text = safe_text = format(convert(part.value, part.conversion), part.format_spec)
        full.append(text)
        redacted.append(safe_text)
    result = kind("".join(full))
    if redacted != full:
        result.redacted_text = "".join(redacted)
    return result


def explain_error[E: PipeError](kind: type[E], text: str, reason: BaseException | str) -> E:
    """`make_error` for `text` and a nested error or peer data. mypyc cannot compile a template."""
    return make_error(kind, t"{text}{reason:secret}")


def copy_error(error: PipeError, kind: type[PipeError] | None = None) -> PipeError:
    """Copy an error that fails many requests for one of them, as class `kind` if given."""
    copy = (kind or type(error))(str(error))
    copy.redacted_text = error.redacted_text
    copy.__cause__ = error.__cause__
    return copy


def redact(error: BaseException) -> str:
    """Like `format_error`, with no body, header value, decoder message or text from the peer."""
    while error.__cause__ is not None and not isinstance(error, PipeError):
        error = error.__cause__
    if isinstance(error, BaseExceptionGroup):
        return "; ".join(dict.fromkeys(map(redact, error.exceptions)))
    if isinstance(error, RemoteError):
        return str(RemoteError(error.code))
    if isinstance(error, PipeError):
        return error.redacted_text or str(error)
    return format_error(error) if _is_transport_error(error) else type(error).__name__


def make_remote_error(code: int, message: str) -> RemoteError:
    """Build a `RemoteError` whose message is a peer's or a decoder's, not the application's."""
    error = RemoteError(code, message)
    error.redacted_text = redact(error)
    return error


def _is_transport_error(error: BaseException) -> bool:
    return isinstance(error, OSError) or type(error).__module__ == "trio"


def _has_peer_data(error: object) -> bool:
    return isinstance(error, PipeError) and error.redacted_text is not None


def _walk_chain(
    error: BaseException, seen: set[int], is_redacted: bool = False
) -> Iterator[tuple[BaseException, bool]]:
    """Yield each exception of a traceback, and whether its message may quote peer data."""
    if id(error) in seen:
        return
    seen.add(id(error))
    is_redacted = is_redacted or _has_peer_data(error)
    if error.__cause__ is not None:
        yield from _walk_chain(error.__cause__, seen, is_redacted)
    elif error.__context__ is not None and not error.__suppress_context__:
        inherits = is_redacted and not isinstance(error, PipeError)
        yield from _walk_chain(error.__context__, seen, inherits)
    for member in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
        yield from _walk_chain(member, seen, is_redacted)
    yield error, is_redacted


def _format_exception(error: BaseException, is_redacted: bool) -> str:
    lines = ["Traceback (most recent call last):\n", *traceback.format_tb(error.__traceback__)]
    if not is_redacted:
        lines += traceback.format_exception_only(error)
    elif isinstance(error, PipeError) or _is_transport_error(error):
        lines.append(f"{type(error).__name__}: {redact(error)}")
    else:
        lines.append(f"{type(error).__name__}: <redacted>")
    return "".join(lines).rstrip()


def redact_record(record: logging.LogRecord) -> bool:
    """A logging filter for the errors among a record's arguments and in its traceback."""
    if isinstance(record.args, tuple):
        record.args = tuple(
            redact(arg) if isinstance(arg, PipeError) else arg for arg in record.args
        )
    if record.exc_info and record.exc_info[1] is not None:
        chain = list(_walk_chain(record.exc_info[1], set()))
        if any(is_redacted for _, is_redacted in chain):
            # As text, since a handler could read the full messages from the exceptions.
            record.exc_info = None
            record.exc_text = "\n\n".join(_format_exception(*entry) for entry in chain)
    return True


for _name in ("pipeclient", "server_stub"):
    logging.getLogger(_name).addFilter(redact_record)
