"""The table of `pipeclient list`."""

from collections.abc import Sequence
from typing import Any, Final

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ..errors import escape_text
from .description import RouteDescription

_MAX_DEPTH: Final = 4
_PIPE_WIDTH: Final = 10_000  # So that each route is one line, for `grep`.


def render_routes(routes: Sequence[RouteDescription]) -> bytes:
    """Every cell is a `Text`, in which rich interprets neither markup nor emoji codes."""
    titles = "Type", "Request", "Reply", "Codec", "Order", "Description"
    table = Table(*(Column(title, overflow="fold") for title in titles), box=None, pad_edge=False)
    for route in routes:
        reply = _format_body(route, route["reply_schema"], route["reply_stream"])
        cells = (
            str(route["type"]),
            _format_body(route, route["request_schema"], route["request_stream"]),
            "none" if route["one_way"] else reply,
            route["codec"] or "",
            route["order"],
            (route["doc"] or "").partition("\n")[0],
        )
        table.add_row(*(Text(escape_text(cell)) for cell in cells))
    console = Console(color_system=None)
    if not console.file.isatty():
        console.size = _PIPE_WIDTH, console.height
    with console.capture() as capture:
        console.print(table)
    return "".join(f"{line.rstrip()}\n" for line in capture.get().splitlines()).encode()


def _format_body(route: RouteDescription, schema: Any, is_stream: bool) -> str:
    name = _format_schema(schema, _MAX_DEPTH) if route["codec"] in ("json", "msgpack") else "bytes"
    return f"stream of {name}" if is_stream else name


def _format_schema(schema: Any, depth: int) -> str:
    match schema if depth else None:
        case {"$ref": str(reference)}:
            return reference.rpartition("/")[2]
        case {"anyOf": list(members)}:
            return " | ".join(_format_schema(member, depth - 1) for member in members)
        case {"type": "array", "items": dict(items)}:
            return f"array[{_format_schema(items, depth - 1)}]"
        case {"contentEncoding": "base64"}:
            return "bytes"
        case {"format": str(name)} | {"type": str(name)}:
            return name
        case {"enum": _}:
            return "enum"
    return "any"
