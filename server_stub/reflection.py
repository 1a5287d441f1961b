"""The answer to `pipeclient.describe`: a server's routes, as JSON."""

import json
from collections.abc import Mapping
from typing import Any

from pipeclient.message import RESERVED_PREFIX, MessageType

from .request import Request
from .routes import Route, create_route
lazy from .schemas import create_schema


def create_describe_route(routes: Mapping[MessageType, Route]) -> Route:
    def describe_routes(request: Request) -> bytes:
        descriptions = [
            _describe_route(type, route, request.session.has_json_bodies)
            for type, route in list(routes.items())
            if not str(type).startswith(RESERVED_PREFIX)
        ]
        return json.dumps({"routes": descriptions}).encode()

    return create_route(describe_routes, "none", is_one_way=False)


def _describe_route(type: MessageType, route: Route, has_json_bodies: bool) -> dict[str, Any]:
    method = route.method
    codec = method and (method.codec if isinstance(method.codec, str) else "custom")
    if method and has_json_bodies:
        codec = "json"
    has_schemas = codec not in (None, "custom")
    return {
        "type": type,
        "request_stream": route.streams_requests,
        "reply_stream": route.streams_replies,
        "one_way": route.is_one_way,
        "order": "keyed" if route.is_keyed else route.order,
        "doc": route.docstring,
        "codec": codec,
        "request_schema": create_schema(method.request_type) if method and has_schemas else None,
        "reply_schema": create_schema(method.reply_type) if method and has_schemas else None,
    }
