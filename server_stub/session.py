"""One client on the server: routing its calls to actors, and its hooks and observer events."""

from collections.abc import Awaitable, Callable
from contextvars import Context
from functools import partial
from math import inf
from typing import Any, Final

from pipeclient.errors import ConnectionLost, ErrorCode, PipeError, RemoteError, clear_tracebacks
from pipeclient.message import HEALTH_TYPE, Message, MessageType
from pipeclient.observer import ObservedRequest
from pipeclient.protocol.connection import FrameListener, FrameWriter
from pipeclient.protocol.incoming import IncomingCalls
from pipeclient.protocol.incoming_call import HandlerResult, ReplyMode
from pipeclient.protocol.interfaces import Timer
from pipeclient.reactor.interface import Reactor
from pipeclient.reactor.selection import get_running_loop
from pipeclient.reactor.waiting import WaitQueue
from pipeclient.typed import Method
from pipeclient.wire.frames import FLAG_STREAM, FLAG_UPLOAD, Frame, WireFormat
from pipeclient.wire.hello import Hello
lazy from pipeclient.protocol.codec_incoming import CodecIncomingCalls

from .actor import Actor
from .config import ConnectionDecorator
from .hooks import clean_up_session, notify_server_observer, wait_draining
from .peer import Peer
from .peer_caller import PeerCaller
from .request import (
    Request,
    convert_exception,
    normalize_result,
)
from .request_stream import RequestStream
from .routes import HandlerKind, Route, validate_call_type
from .state import ServerState
from .workers import run_in_thread

_STREAM_FLAGS: Final = FLAG_STREAM | FLAG_UPLOAD


class Session:
    """A `CallHandler`, a `RequestOwner` and a `PeerOwner`.

    Attributes:
        listener: Gets the client's frames: `calls`, or the decorator in front of it.
    """

    __deletable__ = ("peer",)

    def __init__(
        self,
        state: ServerState,
        context: Context,
        wire: WireFormat,
        writer: FrameWriter,
        decorator: ConnectionDecorator | None,
        address: str,
        hello: Hello,
        certificate: Any = None,
    ) -> None:
        self._config = config = state.config
        self._executor, self._pool = state.executor, state.pool
        self.reactor: Reactor = state.reactor
        self._context = context
        self._capabilities = wire.capabilities
        self.has_json_bodies = wire.capabilities.has_json_bodies
        self.peer = Peer(self, address, hello.headers, certificate)
        limits = config.limits, hello, state.memory_budget
        calls_class: Any = CodecIncomingCalls if wire.capabilities.has_codec else IncomingCalls
        self.calls: IncomingCalls[Request] = calls_class(
            decorator or writer, wire, state.reactor, *limits, config.grace, Request, self
        )
        self.listener: FrameListener = decorator or self.calls
        self._actor: Actor[Request] = Actor()
        self._unordered_actors: dict[bool, Actor[Request]] = {}
        self._paused_requests: dict[Request, None] = {}
        self.changed = WaitQueue(state.reactor)
        self.error: PipeError | None = None
        self._address = address
        self._drain_timer: Timer | None = None
        self.is_aborted = self._is_paused = self._is_connected = False
        if decorator is not None:
            decorator.attach_session(self, self.peer, writer)

    # For its listener.

    def report_connected(self) -> None:
        self._is_connected = True
        self.calls.start_clock()
        if not self.calls.replies.is_closed:
            self._config.peers[self.peer] = None
            self._config.health.listeners[self._handle_health_change] = None
            if not self._config.health.is_serving:
                self.calls.report_serving(False)
        if self._config.observer is not None:
            notify_server_observer(self._config.observer.connected, self.peer.address)

    def start_cleanup(self, on_finished: Callable[[], None]) -> None:
        """Its connection has closed. Let its work end, then tell the application."""
        run_cleanup = partial(clean_up_session, self, self._config, on_finished)
        self.reactor.spawn(run_cleanup, self._context, self._config.on_disconnect is not None)

    def release_peer(self) -> None:
        del self.peer  # So that `peer.state` is freed with the application's last reference.

    def abort(self) -> None:
        """Have the cleanup cancel the remaining work, instead of waiting for it."""
        self.is_aborted = True
        self.changed.wake_all()

    # For its requests and its peer.

    def report_exception(self, source: str, error: BaseException) -> None:
        self._config.report_exception(source, error)

    def push(self, body: bytes, type: Any, headers: Any, id: Any) -> None:
        frame = self.calls.create_push_frame(body, type, headers, id)
        self._pool.call_in_loop(self.calls.replies.enqueue_push, frame)

    def run_in_thread(self, handler: Callable[[Request], Any], request: Request) -> Awaitable[Any]:
        return run_in_thread(self._executor, self._pool, handler, request)

    def call_peer(
        self,
        body: bytes,
        type: Any,
        headers: Any,
        timeout: Any,
        method: Method[Any, Any] | None,
    ) -> Any:
        if not self._is_connected:
            raise RuntimeError("peer.call cannot be answered until on_connect has returned")
        shared = self.reactor, self._pool, self.calls, self._config.observer, self._address
        caller = PeerCaller(*shared, body, type, headers, timeout, method)
        is_async = self._pool.is_loop_thread or get_running_loop() is not None
        return caller.call_async() if is_async else caller.call_blocking()

    @property
    def is_draining(self) -> bool:
        return self.calls.is_draining

    def wait_draining(self) -> Awaitable[None]:
        if not self._pool.is_loop_thread:
            raise RuntimeError("wait_draining needs the server's loop: elsewhere, read is_draining")
        self.calls.on_draining = self.changed.wake_all
        return wait_draining(self)

    def start_draining(self) -> None:
        self._pool.call_in_loop(self._start_draining)

    def close(self) -> None:
        # Unread input is discarded, and a bare EOF would confirm its one-way messages.
        error = ConnectionLost("the server closed the connection")
        close_with_error = self.calls.replies.writer.close_with_error
        self._pool.call_in_loop(close_with_error, error, ErrorCode.CANCELLED)

    # For its table of calls.

    def is_one_way_type(self, type: MessageType) -> bool:
        route = self._config.routes.get(type)
        return route is not None and route.is_one_way

    def start_calls(self, calls: list[Request], rejection: RemoteError | None = None) -> None:
        if not calls:
            return
        peer, context, actor, routes = self.peer, self._context, self._actor, self._config.routes
        for request in calls:  # First all of them, since starting one can cancel the others.
            request.peer = peer
            request.session = self
            request.calls = self.calls
            request.context = context
            request.actor = request.task = None
        mailbox = actor.mailbox
        needs_checks = rejection is not None or self._config.observer is not None
        last_type: object = None
        route: Route | None = None
        for request in calls:
            if (type := request.frame[3]) is not last_type:
                route, last_type = routes.get(type), type
            if (
                needs_checks
                or route is None
                or not route.is_simple
                or request.frame[2] & _STREAM_FLAGS
                or self._is_paused
            ):
                self._admit_request(request, rejection)
            else:
                # The most common request needs none of the checks in `_admit_request`.
                request.route = route
                request.actor = actor
                mailbox[request] = None
                if not actor.is_busy:
                    self._executor.schedule_actor(actor)

    def cancel_call(self, call: Request) -> None:
        if call.actor is not None and not call.route.is_stream:
            self._executor.record_stop(call, getattr(call, "start_time", inf), self.reactor.now())
        if self.remove_call(call):
            self.calls.complete_call(call, b"", has_run=False)
        elif call.task is not None:
            call.task.cancel()

    def remove_call(self, call: Request) -> bool:
        return self._paused_requests.pop(call, self) is None or self._executor.remove_request(call)

    def is_ordered_call(self, call: Request) -> bool:
        return (call.route.order != "none" or call.route.is_keyed) and not call.route.is_stream

    def set_calls_paused(self, is_paused: bool) -> None:
        if is_paused == self._is_paused:
            return
        self._is_paused = is_paused
        if is_paused:
            # Out of its mailbox, a request blocks no actor that other connections share. Last
            # first, or a thread could start one whose predecessor has just been removed.
            requests = filter(self._executor.remove_request, reversed(self.calls.calls.values()))
            self._paused_requests = dict.fromkeys(reversed(list(requests)))
        else:
            paused_requests, self._paused_requests = self._paused_requests, {}
            for request in paused_requests:
                self._enqueue_request(request)

    def convert_exception(self, call: Request, error: BaseException) -> RemoteError:
        return convert_exception(call, error)

    def create_error_reply(self, call: Request, error: RemoteError) -> Frame | None:
        if self._config.error_reply is None:
            return None
        try:
            value: object = self._config.error_reply(call, error)
            if value is None:  # As an empty reply, it would look like a success.
                raise TypeError("error_reply must return bytes or a Message, got None")
            reply = normalize_result(call, value)
            if not isinstance(reply, RemoteError):
                return self.calls.create_reply_frame(call, reply)
        except BaseException as crash:
            self.report_exception("error_reply", crash)
        return None

    def report_call_end(self, call: Request, result: HandlerResult) -> None:
        if call.is_one_way and isinstance(result, RemoteError) and call.key not in self.calls.calls:
            self._config.log_notification_error(call, result)
        observed, call.observed = call.observed, None
        if self._config.observer is None or observed is None:
            return
        outcome = None if call.is_one_way and not isinstance(result, RemoteError) else result
        if isinstance(outcome, bytes):
            outcome = Message(outcome, type=call.type)
        duration = self.reactor.now() - observed.started
        crash, call.crash = call.crash, None
        if isinstance(outcome, RemoteError):
            outcome.__cause__ = crash
        notify_server_observer(self._config.observer.request_ended, observed, outcome, duration)
        if crash is not None and self._config.on_crash is None:  # A `Stub` raises it later.
            clear_tracebacks(crash)

    def connection_lost(self, error: PipeError | None) -> None:
        self.error = error
        self._config.peers.pop(self.peer, None)
        self._config.health.listeners.pop(self._handle_health_change, None)
        if self._drain_timer is not None:
            self._drain_timer.cancel()

    def calls_changed(self) -> None:
        self.changed.wake_all()

    def _start_draining(self) -> None:
        if self._drain_timer is None and not self.calls.replies.is_closed:
            deadline = self.reactor.now() + self._config.grace
            self._drain_timer = self.reactor.call_at(deadline, self.close)
            self.calls.start_shutdown()

    def _handle_health_change(self) -> None:
        self._pool.call_in_loop(lambda: self.calls.report_serving(self._config.health.is_serving))

    def _admit_request(self, request: Request, rejection: RemoteError | None) -> None:
        if request.type == HEALTH_TYPE:
            is_serving = self._config.health.is_serving and not self.calls.is_draining
            status = b"serving" if is_serving else b"not serving"
            self.calls.complete_call(request, b'"%b"' % status if self.has_json_bodies else status)
            return
        if (observer := self._config.observer) is not None:
            id, headers = 0 if request.is_one_way else request.id, dict(request.raw_headers)
            request.observed = observed = ObservedRequest(
                "server", self.peer.address, id, request.type, headers, self.reactor.now()
            )
            observed.is_known_type, request.crash = request.type in self._config.routes, None
            request.context = request.context.copy()  # The handler inherits what it sets there.
            request.context.run(notify_server_observer, observer.request_started, observed)
        try:
            if rejection is None:
                self._route_request(request)
        except BaseException as error:
            rejection = convert_exception(request, error)
        if rejection is None:
            self._enqueue_request(request)
        else:
            self.calls.complete_call(request, rejection, has_run=False)

    def _route_request(self, request: Request) -> None:
        route = self._config.routes.get(request.type)
        request.route = route = validate_call_type(route, request, self._capabilities)
        if route.is_stream:
            self.calls.open_stream(request)
        elif route.is_one_way:
            request.reply_mode = ReplyMode.EMPTY
        if route.streams_requests:
            uploads = self.calls.uploads
            request.stream = RequestStream(
                self.reactor, self._pool, uploads, request.id, request.type
            )
        if route.order_keys is not None:
            request.actor_key = request.context.copy().run(_get_keys, route.order_keys, request)
        elif callable(route.order):
            request.actor_key = request.context.copy().run(route.order, request)
            hash(request.actor_key)

    def _enqueue_request(self, request: Request) -> None:
        if self._is_paused:
            self._paused_requests[request] = None
            return
        route = request.route
        if route.order_keys is not None:
            self._executor.enqueue_with_keys(request.actor_key, request)
            return
        if route.order == "none":
            is_thread = route.kind is HandlerKind.THREAD
            actor = self._unordered_actors.get(is_thread)
            if actor is None:
                actor = self._unordered_actors[is_thread] = Actor(is_concurrent=True)
        elif route.order == "connection":
            actor = self._actor
        else:
            actor = self._executor.get_actor(request.actor_key)
        self._executor.enqueue_request(actor, request)


def _get_keys(order_keys: Callable[[Request], Any], request: Request) -> set[Any]:
    keys = order_keys(request)
    if isinstance(keys, str | bytes):
        raise TypeError("order_keys must return several keys, such as a tuple, not one string")
    return set(keys)
