"""One server: connecting to it, and reconnecting."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from ..errors import ConnectFailed, ConnectionLost, PipeError, RequestTimeout
from ..message import Message
from ..observer import notify_observer
from ..protocol.connection import Connection, State
from ..protocol.handshake import Side
from ..protocol.interfaces import Timer
from ..protocol.outgoing import CallCounters, CallsState, OutgoingCalls, RetryListener
from ..protocol.send_queue import OutgoingCall, SendQueue
from ..reactor.address import Address
from ..reactor.connecting import Connector
from ..reactor.interface import Reactor
from ..reactor.waiting import WaitQueue
from ..redaction import copy_error
from ..wire.frames import CALLS_EXTENSION, WireFormat
from .attempt import CONNECT_STEP, HELLO_STEP, ConnectionAttempt, Handshake, is_permanent_error
from .callbacks import enter_hook
from .dispatcher import Dispatcher, log
from .health import FAILURE_THRESHOLD
from .options import Backoff, ClientConfig, TlsOption, normalize_timeout
lazy from ..protocol.codec_outgoing import CodecCalls
lazy from ..protocol.flushing import FlushingCalls
lazy from ..protocol.retransmission import DatagramCalls
lazy from ..reactor.tls import TlsTransport
lazy from .peer_requests import PeerRequests

type ChannelState = Literal["connecting", "connected", "draining", "reconnecting", "closed"]
#: An address, or an async function that returns a `trio.abc.Stream`.
type Target = Address | Callable[[], Any]


@dataclass(kw_only=True)
class ChannelContext:
    """What a client's channels share.

    Attributes:
        create_client: Returns the client that `on_connect` gets, whose calls go to this queue.
        checked_calls: The connections whose one-way messages the close must confirm.
    """

    reactor: Reactor
    config: ClientConfig
    dispatcher: Dispatcher
    retrier: RetryListener
    create_client: Callable[[SendQueue], object]
    on_push: Callable[[Message, int], None]
    on_change: Callable[[], None]
    reconnects_on_demand: bool
    on_health_change: Callable[[SendQueue], None] | None = None
    tls: TlsOption = None
    counters: CallCounters = field(default_factory=CallCounters)
    checked_calls: dict[OutgoingCalls, None] = field(default_factory=dict)
    is_closing: bool = False


class Channel:
    """Keeps one connection at a time attached to `queue`.

    Attributes:
        is_refused: The last attempt failed in a way that waiting will not fix.
        is_down: The last attempt failed.
        open_calls: The tables of its open connections, draining ones included.
    """

    def __init__(self, context: ChannelContext, target: Target, name: str) -> None:
        self._context = context
        self._reactor, self._config = context.reactor, context.config
        self._connector = Connector(context.reactor, target)
        self.name = name
        wire, limits = context.dispatcher.wire, context.config.limits
        # Until HELLO has said otherwise, only the format limits a request's size.
        max_frame = wire.max_frame if wire.capabilities.has_control_frames else limits.max_frame
        self.queue = SendQueue(
            str(target) if isinstance(target, Address) else name,
            limits.get_window_size(wire.capabilities.is_datagram),
            min(max_frame, wire.max_frame),
        )
        self.queue.on_demand = self.request_connection
        self.queue.on_health_change = self._handle_health_change
        self.state: ChannelState = "connecting"
        self.is_refused = self.is_down = self._is_stopped = False
        self.open_calls: dict[Connection, OutgoingCalls] = {}
        self._last_calls: OutgoingCalls | None = None
        self._connected_at: float | None = None  # None once the last connection has retired.
        self._changed = WaitQueue(context.reactor)
        self._attempt: ConnectionAttempt | None = None
        self._socket_address: Any = None  # That of the last connection.
        self._timer: Timer | None = None  # The delay before the next attempt.
        self._backoff_count = 0
        self._on_demand_time: float | None = None  # Set while only a request causes an attempt.
        self._start_attempt()

    @property
    def is_finished(self) -> bool:
        return self._is_stopped and not self.open_calls

    @property
    def is_serving(self) -> bool:
        """False while its server asks pools to move away."""
        calls = self._last_calls
        return self.state != "connected" or calls is None or calls.is_serving

    def request_connection(self) -> None:
        """Connect again even after a refusal."""
        start_time, self._on_demand_time = self._on_demand_time, None
        if start_time is not None and not self._is_stopped:
            self._timer = self._reactor.call_at(start_time, self._start_attempt)

    def stop_reconnecting(self) -> None:
        self._is_stopped = True
        if self._timer is not None:
            self._timer.cancel()
        if self._attempt is not None:
            self._attempt.cancel()

    def abort(self) -> None:
        self.stop_reconnecting()
        for connection in list(self.open_calls):
            connection.abort(None)

    def _start_attempt(self) -> None:
        self._attempt = ConnectionAttempt(
            self._reactor,
            self._connector,
            self.queue.address,
            normalize_timeout("connect_timeout", self._config.connect_timeout),
            self._run_handshake,
            self._activate_connection,
            self._handle_connect_error,
        )
        self._attempt.start()

    async def _run_handshake(self, handshake: Handshake) -> OutgoingCalls:
        with enter_hook(self._context.dispatcher):
            return await self._open_connection(handshake)

    async def _open_connection(self, handshake: Handshake) -> OutgoingCalls:
        handshake.check_cancelled()
        attempt = self._attempt
        assert attempt is not None
        context, reactor, config = self._context, self._reactor, self._config
        wire, headers = context.dispatcher.wire, config.hello
        if callable(headers):
            handshake.step = "the hello function"
            headers = await reactor.run_user_code(headers)
            handshake.check_cancelled()
            handshake.step = CONNECT_STEP
        connection = Connection(
            Side.CLIENT,
            wire,
            config.limits,
            reactor,
            context.counters,
            self._handle_connection_change,
            headers,
            config.extensions,
        )
        transport = await attempt.open_transport(handshake, context.tls)
        if (
            context.tls is not None
            and isinstance(transport, TlsTransport)
            and not wire.capabilities.has_control_frames
        ):
            await transport.wait_for_acceptance()  # No HELLO will show it.
        handshake.step, handshake.connection = HELLO_STEP, connection
        transport.start(connection)
        await self._changed.wait_until(lambda: connection.state in (State.READY, State.CLOSED))
        if connection.state is State.CLOSED:
            raise connection.error or ConnectionLost("the connection ended")
        calls = self.open_calls[connection] = _select_calls_class(wire)(
            connection,
            connection.wire if wire.capabilities.has_codec else wire,
            reactor,
            self.queue.address,
            config.limits,
            context.counters,
            context.dispatcher,
            context.retrier,
            context.on_push,
            self._handle_calls_change,
        )
        if (
            CALLS_EXTENSION in connection.peer_hello.extensions
            or wire.capabilities.has_peer_requests
        ):
            on_idle = partial(self._handle_peer_requests_idle, calls)
            calls.peer_requests = PeerRequests(reactor, config, context.dispatcher, calls, on_idle)
        context.checked_calls[calls] = None
        connection.open()
        if config.on_connect is not None:
            handshake.step = "on_connect"
            client = context.create_client(calls.priority_queue)
            await reactor.run_user_code(config.on_connect, client)
            if calls.state is not CallsState.ACCEPTING:
                raise copy_error(calls.error or ConnectionLost("the connection ended"))
        calls.complete_handshake()
        return calls

    def _handle_peer_requests_idle(self, calls: OutgoingCalls) -> None:
        if calls.connection.state is State.OPEN:
            calls.close_if_drained()
        if self._context.dispatcher.on_idle is not None:
            self._context.dispatcher.on_idle()

    def _handle_connect_error(self, error: ConnectFailed | None) -> None:
        self._attempt = None
        if error is None:
            self._schedule_reconnect()
            return
        # A first use raises it. A log handler that uses the client would open it again, for ever.
        if not self._context.dispatcher.is_opening:
            log.info("%s", error)
        if self._config.observer is not None:
            notify_observer(self._config.observer.connect_failed, self.queue.address, error)
        self.is_down, self.is_refused = True, is_permanent_error(error)
        self.queue.last_error = error
        if self._config.reconnect is None:
            self._close_permanently(error)
            return
        self.state = "reconnecting"
        self._context.on_change()
        create_error, waits = partial(copy_error, error), self._config.wait_for_ready
        if self.is_refused or not waits:
            self._context.dispatcher.fail_queued_calls(self.queue, create_error, self.is_refused)
        # After a refusal it is a request that causes the next attempt, so requests must get in.
        self.queue.create_rejection_error = None if waits or self.is_refused else create_error
        self._schedule_reconnect()

    def _schedule_reconnect(self) -> None:
        backoff = self._config.reconnect or Backoff()
        self._backoff_count += 1
        self._on_demand_time = self._reactor.now() + backoff.compute_delay(self._backoff_count)
        waits_for_demand = self.is_refused and self._context.reconnects_on_demand
        if not waits_for_demand or self.queue.get_queued_calls():
            self.request_connection()

    def _activate_connection(self, calls: OutgoingCalls, socket_address: Any) -> None:
        self._attempt, self._socket_address = None, socket_address
        previous, self._last_calls = self._last_calls, calls
        if previous is not None:
            self._context.counters.reconnects += 1
            self._update_checked_calls(previous)
        self._connected_at = self._reactor.now()
        self.is_refused = self.is_down = False
        self.queue.create_rejection_error = self.queue.last_error = None
        self.state = "connected"
        is_accepting = calls.state is CallsState.ACCEPTING  # The HELLO may come with a GOAWAY.
        if is_accepting:
            calls.attach_queue(self.queue)
            if self._config.observer is not None:
                notify_observer(self._config.observer.connected, self.queue.address)
        self._handle_calls_change()

    def _handle_connection_change(self) -> None:
        self._changed.wake_all()
        for connection in [each for each in self.open_calls if each.state is State.CLOSED]:
            calls = self.open_calls.pop(connection)
            self._update_checked_calls(calls)
            if calls.has_queue and self._config.observer is not None:
                observer = self._config.observer
                notify_observer(observer.disconnected, self.queue.address, connection.error)
            self._context.on_change()

    def _update_checked_calls(self, calls: OutgoingCalls) -> None:
        """A loss on a connection that was replaced before the close began is only logged."""
        is_replaced = calls is not self._last_calls and not self._context.is_closing
        if calls.connection.state is State.CLOSED and (is_replaced or not calls.unconfirmed_count):
            self._context.checked_calls.pop(calls, None)

    def _handle_calls_change(self) -> None:
        calls, connected_at = self._last_calls, self._connected_at
        if calls is not None and connected_at is not None:
            if calls.state is CallsState.DRAINING:
                self.state = "draining"
            elif calls.state is CallsState.RETIRED:
                self.state, self._connected_at = "reconnecting", None
                if not self._is_stopped:
                    self._replace_connection(calls, self._reactor.now() - connected_at)
        self._context.on_change()
        create_error = self.queue.create_rejection_error
        if create_error is not None:  # A stream may be requeued long after the other calls.
            self._context.dispatcher.fail_queued_calls(self.queue, create_error, False)

    def _replace_connection(self, calls: OutgoingCalls, lifetime: float) -> None:
        backoff = self._config.reconnect
        if backoff is None or self._context.dispatcher.wire.capabilities.is_stateful:
            self._close_permanently(calls.error or ConnectionLost("the connection ended"))
            return
        log.info("reconnecting: %s", calls.error)
        # A handshake alone proves nothing: a server may complete it and fail on every request.
        if calls.has_received or lifetime > backoff.longest:
            self._backoff_count = 0
        if calls.has_received and self.queue.failure_count < FAILURE_THRESHOLD:
            self._connector.prefer_address(self._socket_address)
        self._schedule_reconnect()

    def _handle_health_change(self, call: OutgoingCall | None) -> None:
        calls, capabilities = self._last_calls, self._context.dispatcher.wire.capabilities
        # Without a HELLO, only requests can show that an address does not answer.
        if (
            call is not None
            and isinstance(call.result, RequestTimeout)
            and not (capabilities.has_control_frames or capabilities.is_stateful)
            and self._config.reconnect is not None
            and self._connector.address_count > 1
            and calls is not None
            and call.consumer is calls
            and (not calls.has_received or self.queue.failure_count >= FAILURE_THRESHOLD)
        ):
            calls.start_draining("requests time out, and the name has other addresses")
        if self._context.on_health_change is not None:
            self._context.on_health_change(self.queue)

    def _close_permanently(self, error: PipeError) -> None:
        kind = ConnectFailed if isinstance(error, ConnectFailed) else ConnectionLost
        self.state, self.is_down = "closed", True
        self.queue.last_error = error
        self.queue.create_rejection_error = create_error = partial(copy_error, error, kind)
        self._context.on_change()
        self._context.dispatcher.fail_queued_calls(self.queue, create_error, True)


def _select_calls_class(wire: WireFormat) -> type[OutgoingCalls]:
    if wire.capabilities.is_datagram:
        return DatagramCalls
    if wire.capabilities.has_codec:
        return CodecCalls
    return OutgoingCalls if wire.create_cancel_request is None else FlushingCalls
