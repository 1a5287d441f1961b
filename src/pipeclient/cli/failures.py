"""The line that reports a failure."""

import json
from contextlib import suppress

import trio

from ..errors import ErrorCode, PipeError, RemoteError, format_error
from .arguments import Target
from .call import LineError
from .description import fetch_routes, suggest_types


def format_failure(error: Exception, target: Target | None = None) -> str:
    """With `target`, an unknown name costs a connection that asks for the nearest names."""
    if isinstance(error, LineError):
        return f"line {error.line_number}: {format_failure(error.error, target)}"
    text = format_error(error, quote_peer=True)
    if not isinstance(error, RemoteError):
        return text
    if error.details is not None:
        text += f"; details: {json.dumps(error.details, ensure_ascii=False, default=str)}"
    if target is not None and target.is_native and error.code == ErrorCode.UNKNOWN_TYPE:
        with suppress(PipeError, ValueError):  # The server need not describe its routes.
            text += suggest_types(trio.run(fetch_routes, target), target.request.get("type", 0))
    return text
