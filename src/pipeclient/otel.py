"""Spans and metrics by OpenTelemetry's conventions for RPC. This needs the `otel` extra."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, Final

try:
    from opentelemetry import context, metrics, propagate, trace
except ImportError as error:
    text = "pipeclient.otel needs the library of the 'otel' extra: pip install opentelemetry-api"
    raise ImportError(text) from error

from .errors import ErrorCode, PipeError, RemoteError
from .message import Message
from .observer import ObservedRequest, Observer, status_of
from .reactor.address import parse_address
from .redaction import redact

__all__ = ["OpenTelemetryObserver"]

_SYSTEM: Final = "pipeclient"
_OTHER: Final = "_OTHER"
_SCHEMA: Final = "https://opentelemetry.io/schemas/1.45.0"
# A client has no routes to check a server's types against, so it counts them instead.
_MAX_PEER_CALL_METHODS: Final = 128
# The conventions' buckets, and three below them for round trips on a local network.
_BUCKETS: Final = (
    *(0.0001, 0.0005, 0.001),
    *(0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10),
)
# As with HTTP's 4xx, the other codes are client errors.
_SERVER_ERROR_CODES: Final = frozenset(
    ("INTERNAL", "UNKNOWN_TYPE", "DEADLINE", "OVERLOADED", "SHUTTING_DOWN", "TOO_LARGE")
)


class OpenTelemetryObserver(Observer):
    """Records a span and a duration for each request. Clients and servers can share one.

    A server's span is a child of its client's, and is the current span inside the handler.

    Args:
        names: The `rpc.method` of each message type; by default, its name or number.
        error_codes: The application's codes that get metric series of their own. The others share
            `_OTHER`, since a peer can choose them. Spans always have the code.
        tracer_provider: By default, the global one.
        meter_provider: By default, the global one.
    """

    def __init__(
        self,
        names: Mapping[Any, str] | None = None,
        *,
        error_codes: Iterable[int] = (),
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
    ) -> None:
        self._names = dict(names or {})
        self._error_codes = frozenset((*ErrorCode, *error_codes))
        self._peer_call_methods: set[str | int] = set()
        self._tracer = trace.get_tracer(_SYSTEM, None, tracer_provider, _SCHEMA)
        meter = metrics.get_meter(_SYSTEM, "", meter_provider, _SCHEMA)
        self._durations = {
            side: meter.create_histogram(
                f"rpc.{side}.call.duration",
                unit="s",
                description=f"The duration of an {direction} remote procedure call.",
                explicit_bucket_boundaries_advisory=_BUCKETS,
            )
            for side, direction in (("client", "outgoing"), ("server", "incoming"))
        }

    def request_started(self, request: ObservedRequest) -> None:
        """Start the span, and propagate its context to the server or the handler."""
        attributes = self._build_attributes(request)
        name = str(attributes["rpc.method"]) if request.is_known_type else _SYSTEM
        if request.side == "client":
            if request.is_peer_call:
                attributes |= _get_endpoint_attributes(request.address, "network.peer")
            span = self._tracer.start_span(name, None, trace.SpanKind.CLIENT, attributes)
            propagate.inject(request.headers, trace.set_span_in_context(span))
        else:
            # An empty context keeps a span that encloses `listen` from becoming the parent.
            parent = propagate.extract(request.headers, context.Context())
            attributes |= _get_endpoint_attributes(request.address, "network.peer")
            span = self._tracer.start_span(name, parent, trace.SpanKind.SERVER, attributes)
            # Never detached: these context variables end with the request.
            context.attach(trace.set_span_in_context(span, parent))
        request.state = span

    def request_ended(
        self, request: ObservedRequest, outcome: Message | PipeError | None, duration: float
    ) -> None:
        """End the span, and record the duration."""
        span: trace.Span = request.state or trace.INVALID_SPAN
        attributes = self._build_attributes(request)
        status = attributes["rpc.status_code"] = status_of(outcome)
        code = outcome.code if isinstance(outcome, RemoteError) else None
        if code == ErrorCode.UNKNOWN_TYPE or not request.is_known_type:
            span.set_attribute("rpc.method_original", self._get_method_name(request))
            span.update_name(_SYSTEM)
            attributes["rpc.method"] = _OTHER
        if status in _SERVER_ERROR_CODES or (request.side == "client" and status != "OK"):
            attributes["error.type"] = status
            description = None
            if isinstance(outcome, PipeError) and not isinstance(outcome, RemoteError):
                description = redact(outcome)
            span.set_status(trace.StatusCode.ERROR, description)
        span.set_attributes(attributes)
        span.end()
        if code is not None and code not in self._error_codes:
            for name in attributes.keys() & {"rpc.status_code", "error.type"}:
                attributes[name] = _OTHER
        if request.is_peer_call and request.side == "server":
            attributes["rpc.method"] = self._limit_method_cardinality(attributes["rpc.method"])
        self._durations[request.side].record(duration, attributes, trace.set_span_in_context(span))

    def _limit_method_cardinality(self, method: str | int) -> str | int:
        methods = self._peer_call_methods
        if method in methods or method == _OTHER or method in self._names.values():
            return method
        if len(methods) >= _MAX_PEER_CALL_METHODS:
            return _OTHER
        methods.add(method)
        return method

    def _get_method_name(self, request: ObservedRequest) -> str:
        return self._names.get(request.type) or (
            request.type if isinstance(request.type, str) else str(int(request.type))
        )

    def _build_attributes(self, request: ObservedRequest) -> dict[str, str | int]:
        """Return the attributes that spans and metrics share, which must have low cardinality."""
        method = self._get_method_name(request) if request.is_known_type else _OTHER
        # In a peer call, the address is a client's, which differs for each connection.
        has_server = request.side == "client" and not request.is_peer_call
        server = _get_endpoint_attributes(request.address, "server") if has_server else {}
        return {"rpc.system.name": _SYSTEM, "rpc.method": method, **server}


@lru_cache(maxsize=1024)
def _get_endpoint_attributes(address: str, prefix: str) -> Mapping[str, str | int]:
    try:
        host, port = parse_address(address)[1:3]
    except ValueError:  # A stream that the application opened has no address.
        return {}
    return {f"{prefix}.address": host, **({f"{prefix}.port": port} if port else {})}
