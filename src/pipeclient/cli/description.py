"""A server's answer to `pipeclient.describe`, which is validated before it is used."""

import difflib
import json
from collections.abc import Sequence
from typing import Any, Final, TypedDict

from ..client.client import Client
from ..errors import ErrorCode, ProtocolError, RemoteError
from ..message import DESCRIBE_TYPE, MessageType, format_type
from ..wire.json_schema import Schema
from .arguments import Target


class RouteDescription(TypedDict):
    type: MessageType
    request_stream: bool
    reply_stream: bool
    one_way: bool
    order: str
    doc: str | None
    codec: str | None
    request_schema: Schema | None
    reply_schema: Schema | None


_FIELD_TYPES: Final[frozendict[str, Any]] = frozendict(
    type=int | str,
    request_stream=bool,
    reply_stream=bool,
    one_way=bool,
    order=str,
    doc=str | None,
    codec=str | None,
    request_schema=dict | None,
    reply_schema=dict | None,
)


async def fetch_routes(target: Target, client: Client | None = None) -> list[RouteDescription]:
    if client is None:
        async with target.connect() as client:
            return await fetch_routes(target, client)
    options = target.request.copy()
    options["type"] = DESCRIBE_TYPE
    try:
        reply = await client.call(b"", **options)
    except RemoteError as error:
        if error.code != ErrorCode.UNKNOWN_TYPE:
            raise
        text = "the server does not describe its routes: it needs Server(reflection=True)"
        raise ValueError(text) from None
    try:
        return _parse_routes(reply.body)
    except (ValueError, RecursionError) as error:
        raise ProtocolError(f"the server's description is invalid: {error}") from None


def _parse_routes(body: bytes) -> list[RouteDescription]:
    description = json.loads(body)
    routes = description.get("routes") if isinstance(description, dict) else None
    if not isinstance(routes, list):
        raise ValueError("expected an object with the array 'routes'")
    for index, route in enumerate(routes):
        for name, expected in _FIELD_TYPES.items():
            if not (isinstance(route, dict) and isinstance(route.get(name, ...), expected)):
                raise ValueError(f"routes[{index}].{name} is missing or has the wrong type")
    return routes


def find_route(routes: Sequence[RouteDescription], type: MessageType) -> RouteDescription:
    for route in routes:
        if route["type"] == type:
            return route
    raise ValueError(f"there is no route for type {format_type(type)}{suggest_types(routes, type)}")


def suggest_types(routes: Sequence[RouteDescription], type: MessageType) -> str:
    names = [route["type"] for route in routes if isinstance(route["type"], str)]
    return suggest_names(str(type), names) or "; `pipeclient list` prints the routes"


def suggest_names(name: str, candidates: Sequence[str]) -> str:
    """Return a clause with the nearest `candidates`, or "" if none is similar."""
    folded = name.casefold()[:255]
    by_folded = {each.casefold()[:255]: each for each in candidates}
    # A method's name without its service's prefix may be too short to be similar.
    matches = [each for each in by_folded if each.endswith(f".{folded}")]
    matches += difflib.get_close_matches(folded, by_folded)
    nearest = [format_type(by_folded[each]) for each in dict.fromkeys(matches)][:3]
    return f"; did you mean {' or '.join(nearest)}?" if nearest else ""
