"""`Server`: its routes, and the blocks in which it serves."""

import copy
import dataclasses
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, nullcontext
from math import inf
from typing import Any, Final, Self, overload

lazy import trio

from pipeclient.errors import RemoteError
from pipeclient.limits import (
    Limits,
    validate_callable,
    validate_count,
    validate_duration,
    validate_type,
)
from pipeclient.message import DESCRIBE_TYPE, RESERVED_PREFIX, Message, MessageType, format_type
from pipeclient.observer import Observer, combine_observers
from pipeclient.reactor.address import validate_tls
from pipeclient.reactor.interface import defer_interrupts
from pipeclient.reactor.selection import get_running_loop
from pipeclient.typed import (
    BaseMethod,
    BidiStreamMethod,
    ClientStreamMethod,
    Method,
    ServerStreamMethod,
    validate_method,
)
from pipeclient.wire.frames import WireFormat
from pipeclient.wire.prefix import pack_name
from pipeclient.wire.selection import select_format
lazy from pipeclient.reactor.trio_streams import StreamTransport
lazy from pipeclient.wire.codec import CodecFactory
lazy from pipeclient.wire.layout import Layout

from .binding import bind_sockets, parse_listen_address
from .config import FaultSource, ServerConfig
from .datagrams import DatagramListener
from .interceptors import Interceptor, intercept_route, validate_interceptors
from .listener import Listener
from .peer import Peer
from .reflection import create_describe_route
from .request import Request
from .routes import Order, OrderKeys, Route, create_route, validate_order
from .state import ServerState
from .typed_routes import Values, create_typed_route

type TypedHandler[RequestT, ReplyT] = Callable[[RequestT, Request], ReplyT | Awaitable[ReplyT]]
type StreamHandler[RequestT, ReplyT] = Callable[
    [RequestT, Request], Iterator[ReplyT] | AsyncIterator[ReplyT]
]
type _Decorator[HandlerT] = Callable[[HandlerT], HandlerT]

_DEFAULT_LIMITS: Final = Limits()
_DEFAULT_MAX_MEMORY: Final = 512 * 2**20


class Server:
    """Runs each request's handler on its actor: by default, one actor for each connection.

    It runs under trio or asyncio, and so do its async handlers.

    Args:
        layout: Another protocol's framing, to stand in for that protocol's server.
        codec: Another protocol: a `Codec` class, or a function that makes one.
        limits: What it accepts from each client.
        threads: The size of the pool for plain `def` handlers.
        max_connections: Clients past this many are refused with `OVERLOADED`.
        max_memory: Bytes of partial frames, requests, and unsent replies and pushes, over all
            connections. At least 4 x `max_frame`, and by default 512 MiB if that is more.
        grace: Seconds that a graceful shutdown waits for accepted work.
        on_connect: Gets each new `Peer`, and returns its `state`; raises `RemoteError` to refuse.
        on_disconnect: Gets each `Peer` that has disconnected, once its handlers have ended.
        error_reply: Under a layout, encodes a failure. Without it, one closes the connection.
        faults: A `Faults`: rules by which to misbehave, for tests.
        observer: One or more, for metrics and tracing.
        order: The `order` of the routes that set none.
        interceptors: Async functions `(request, call_next)` around every handler, outermost first.
        reflection: Answer `pipeclient.describe` with the routes, their docstrings and schemas.
    """

    def __init__(
        self,
        *,
        layout: Layout | None = None,
        codec: CodecFactory | None = None,
        limits: Limits = _DEFAULT_LIMITS,
        threads: int = 8,
        max_connections: int = 50_000,
        max_memory: int | None = None,
        grace: float = 10.0,
        on_connect: Callable[[Peer], object] | None = None,
        on_disconnect: Callable[[Peer], object] | None = None,
        error_reply: Callable[[Request, RemoteError], Message | bytes] | None = None,
        faults: FaultSource | None = None,
        observer: Observer | Sequence[Observer] | None = None,
        order: Order[Request] = "connection",
        interceptors: Iterable[Interceptor] = (),
        reflection: bool = False,
    ) -> None:
        validate_count("threads", threads)
        validate_count("max_connections", max_connections)
        validate_type("limits", limits, Limits)
        # The quarter above the soft limit must hold one whole frame, or none might complete.
        min_memory = 4 * limits.max_frame
        max_memory = max(_DEFAULT_MAX_MEMORY, min_memory) if max_memory is None else max_memory
        validate_count("max_memory (4 x max_frame or more)", max_memory, minimum=min_memory)
        if faults is not None and not isinstance(faults, FaultSource):
            raise TypeError(f"faults must be of type Faults, not {faults!r:.60}")
        validate_order(order)
        if codec is not None:
            select_format(layout, codec, is_server=True, is_datagram=False)  # Validates both.
        validate_callable("on_connect", on_connect)
        validate_callable("on_disconnect", on_disconnect)
        validate_callable("error_reply", error_reply)
        self.config = ServerConfig(
            layout=layout,
            codec=codec,
            limits=limits,
            thread_count=threads,
            max_connections=max_connections,
            max_memory=max_memory,
            grace=validate_duration("grace", grace),
            on_connect=on_connect,
            on_disconnect=on_disconnect,
            error_reply=error_reply,
            faults=faults,
            observer=combine_observers(observer),
            order=order,
            interceptors=validate_interceptors(interceptors),
        )
        self._states: dict[object, ServerState] = {}
        if reflection:
            self._add_route(DESCRIBE_TYPE, create_describe_route(self.config.routes))

    @property
    def peers(self) -> list[Peer]:
        """The clients that are connected now."""
        return list(self.config.peers)

    def set_serving(self, is_serving: bool) -> None:
        """Set the answer to health checks, and tell the clients' pools. Works from any thread.

        A server that is not serving still handles the requests that it gets.
        """
        validate_type("is_serving", is_serving, bool)
        self.config.health.set_serving(is_serving)

    def route[HandlerT: Callable[[Request], Any]](
        self,
        type: MessageType,
        *,
        order: Order[Request] | None = None,
        order_keys: OrderKeys[Request] | None = None,
        one_way: bool = False,
        request_stream: bool = False,
    ) -> Callable[[HandlerT], HandlerT]:
        """Decorate the handler for a message type: `async def`, `def`, or a generator of either.

        Args:
            type: A number, or a name of up to 255 UTF-8 bytes.
            order: "connection" for one request at a time on each, "none" for all at once, or a
                function that gives a request's key, for one at a time for each key.
            order_keys: A function that gives several keys, all of which a request holds.
            one_way: It sends no reply under a layout, and an empty one on pipeclient's own wire.
            request_stream: It takes an upload, which the handler reads from `request.stream`.
        """
        self.validate_message_type(type, "route takes a message type, as in @server.route(7)")
        route_order = self._resolve_order(order, order_keys)

        def register(handler: HandlerT) -> HandlerT:
            self._add_route(
                type, create_route(handler, route_order, one_way, request_stream, order_keys)
            )
            return handler

        return register

    @overload
    def method[RequestT, ReplyT](
        self,
        method: Method[RequestT, ReplyT],
        *,
        order: Order[Request] | None = None,
        order_keys: OrderKeys[RequestT] | None = None,
    ) -> _Decorator[TypedHandler[RequestT, ReplyT]]: ...
    @overload
    def method[RequestT, ReplyT](
        self,
        method: ClientStreamMethod[RequestT, ReplyT],
        *,
        order: Order[Request] | None = None,
        order_keys: OrderKeys[Request] | None = None,
    ) -> _Decorator[TypedHandler[Values[RequestT], ReplyT]]: ...
    @overload
    def method[RequestT, ReplyT](
        self,
        method: ServerStreamMethod[RequestT, ReplyT],
        *,
        order: Order[Request] | None = None,
        order_keys: OrderKeys[RequestT] | None = None,
    ) -> _Decorator[StreamHandler[RequestT, ReplyT]]: ...
    @overload
    def method[RequestT, ReplyT](
        self,
        method: BidiStreamMethod[RequestT, ReplyT],
        *,
        order: Order[Request] | None = None,
        order_keys: OrderKeys[Request] | None = None,
    ) -> _Decorator[StreamHandler[Values[RequestT], ReplyT]]: ...
    def method(
        self,
        method: BaseMethod[Any, Any],
        *,
        order: Order[Request] | None = None,
        order_keys: OrderKeys[Any] | None = None,
    ) -> _Decorator[Any]:
        """Decorate the handler of a typed method. It gets the value or values, and the `Request`.

        `order_keys` gets the decoded value or, if the method takes many, the `Request`.
        """
        validate_method(
            method,
            "server.method",
            Method,
            ClientStreamMethod,
            ServerStreamMethod,
            BidiStreamMethod,
        )
        self.validate_message_type(method.type, "a method needs a message type")
        route_order = self._resolve_order(order, order_keys)

        def register(handler: Any) -> Any:
            self._add_route(
                method.type, create_typed_route(method, handler, route_order, order_keys)
            )
            return handler

        return register

    @asynccontextmanager
    @defer_interrupts
    async def listen(
        self,
        address: str | socket.socket = "tcp://127.0.0.1:0",
        *,
        tls: ssl.SSLContext | None = None,
        codec: CodecFactory | None = None,
        reuse_port: bool = False,
    ) -> AsyncIterator[str]:
        """Serve for an `async with` block, which gets the bound address.

        Leaving the block normally finishes accepted work, for at most `grace` seconds; leaving
        it by an exception closes at once. `codec` replaces the server's for this listener.
        `address` may be a bound socket, which the server then owns and closes. `reuse_port` lets
        several processes listen on one port.
        """
        requested = parse_listen_address(address, tls is not None, reuse_port)
        validate_tls(requested.scheme, tls)
        if requested.scheme == "tls" and not isinstance(tls, ssl.SSLContext):
            raise ValueError("a tls:// listener needs tls=, an SSLContext with its certificate")
        if tls is not None and tls.protocol == ssl.PROTOCOL_TLS_CLIENT:
            advice = "use ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)"
            raise ValueError(f"tls= is a client's SSLContext: {advice}")
        codec, is_datagram = codec or self.config.codec, requested.scheme == "udp"
        wire = select_format(self.config.layout, codec, is_server=True, is_datagram=is_datagram)
        if is_datagram and self.config.on_connect is not None:
            raise ValueError("UDP has no connections, so its senders would get past on_connect")
        async with (
            self._acquire_state(wire) as state,
            bind_sockets(state.reactor, requested, address, reuse_port) as (sockets, bound),
        ):
            listeners: list[Listener | DatagramListener] = []
            try:
                for sock in sockets:
                    if bound.scheme == "udp":
                        listeners.append(DatagramListener(state, sock, bound))
                    else:
                        listeners.append(listener := Listener(state, wire))
                        listener.start_accepting(sock, bound, tls)
                yield str(bound)
                for each in listeners:
                    each.start_shutdown()
                await _wait_finished(state, listeners, self.config.grace)
            finally:
                await _abort_listeners(state, listeners)

    @defer_interrupts
    async def serve(self, stream: trio.abc.Stream) -> None:
        """Serve one connection until it ends, and close `stream`."""

        async def get_stream() -> trio.abc.Stream:
            return stream

        config = self.config
        wire = select_format(config.layout, config.codec, is_server=True, is_datagram=False)
        async with self._acquire_state(wire) as state:
            transport, listeners = StreamTransport(state.reactor, get_stream), []
            try:
                listeners.append(listener := Listener(state, wire))
                await transport.wait_open()
                listener.add_connection(transport, "stream")
                await _wait_finished(state, listeners)
            finally:
                await _abort_listeners(state, listeners)
                transport.close()
                with state.reactor.shield():
                    await transport.wait_closed()

    def validate_message_type(self, type: object, usage: str) -> None:
        if isinstance(type, str) and self.config.layout is None:
            pack_name(type)
            if type.startswith(RESERVED_PREFIX):
                raise ValueError(
                    f"names that start with {RESERVED_PREFIX!r} are reserved: {type!r}"
                )
        elif not isinstance(type, int):
            raise TypeError(f"{usage}, not {type!r:.60}")
        elif self.config.layout is None and self.config.codec is None and not 0 <= type <= 0xFFFF:
            raise ValueError(f"a message type is from 0 to 65535, not {type}")

    def copy_with_config(self, **changes: Any) -> Self:
        """Return a server with the same routes and `peers`, and these changes to its `config`."""
        server = copy.copy(self)
        server._set_config(dataclasses.replace(self.config, connection_count=0, **changes))
        return server

    def _resolve_order(self, order: Order[Request] | None, order_keys: object) -> Order[Request]:
        if order_keys is None:
            return self.config.order if order is None else order
        if order is not None:
            raise ValueError("a route takes order= or order_keys=, not both")
        return "none"

    def _add_route(self, type: MessageType, route: Route) -> None:
        if type in self.config.routes:
            raise ValueError(f"type {format_type(type)} already has a route")
        self.config.routes[type] = intercept_route(route, self.config.interceptors)

    def _set_config(self, config: ServerConfig) -> None:
        self.config, self._states = config, {}

    @asynccontextmanager
    @defer_interrupts
    async def _acquire_state(self, wire: WireFormat) -> AsyncIterator[ServerState]:
        config, loop = self.config, get_running_loop()
        state = self._states.get(loop)
        if state is None:
            state = self._states[loop] = ServerState(config)
        state.listener_count += 1
        try:
            faults, is_datagram = config.faults, wire.capabilities.is_datagram
            has_errors = wire.capabilities.has_error_frames or bool(config.error_reply)
            with faults.register_listener(is_datagram, has_errors) if faults else nullcontext():
                yield state
        finally:
            state.listener_count -= 1
            if not state.listener_count:
                del self._states[loop]
                await state.close()


async def _wait_finished(
    state: ServerState, listeners: Sequence[Listener | DatagramListener], timeout: float = inf
) -> None:
    deadline = state.reactor.now() + timeout
    await state.changed.wait_until(lambda: all(each.is_finished for each in listeners), deadline)


async def _abort_listeners(
    state: ServerState, listeners: Sequence[Listener | DatagramListener]
) -> None:
    for listener in listeners:
        listener.abort()
    with state.reactor.shield():
        await _wait_finished(state, listeners)
