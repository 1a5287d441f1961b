"""What a client owns on one reactor, whether it has one server or many, from open to close."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from math import inf
from typing import Any, Final
lazy import ssl

from ..errors import ClientClosed, ConnectFailed, ConnectionLost, PipeError, format_error
from ..message import Message
from ..protocol.connection import LINGER_TIMEOUT
from ..protocol.send_queue import OutgoingCall, QueueSelector, SendQueue
from ..reactor.address import validate_tls
from ..reactor.interface import Reactor, Task, defer_interrupts
from ..reactor.waiting import WaitQueue, YieldBudget
from ..redaction import copy_error, make_error
from ..wire.hello import create_hello_frame
from ..wire.selection import select_format
from . import duplex, gathering, mapping  # noqa: F401 - later, no descriptor may be free
from .attempt import is_dropped_handshake
from .balancer import Balancer, get_common_scheme
from .bulk import BulkCall, ConcurrencyLimit
from .callbacks import CallbackQueue
from .channel import Channel, ChannelContext, ChannelState, Target
from .discovery import AddressFunction, ServerDiscovery, Servers
from .dispatcher import (
    Dispatcher,
    callback_dispatcher,
    create_closed_error,
    create_interrupted_error,
    log,
)
from .options import ClientConfig, RequestOptions, normalize_timeout, validate_option_names
from .pacing import PausedCalls
from .results import ResultStore
from .retry import Retrier

#: A client's core, and the selector of the queue that its requests go to.
type Binding = tuple[ClientCore, QueueSelector]

_CLOSE_TIMEOUT: Final = 30.0
# Lets a request that was made just before the close time out, and its callback run.
_CLOSE_TIMEOUT_MARGIN: Final = 0.001
# Seconds for the callbacks of the requests that the close itself has ended.
_CALLBACK_DRAIN_TIMEOUT: Final = 0.1
_REFRESH_INTERVAL: Final = 5.0
_STATE_PRIORITY: Final[Sequence[ChannelState]] = (
    "connected",
    "draining",
    "connecting",
    "reconnecting",
)


@dataclass(frozen=True, slots=True)
class Statistics:
    """A snapshot of a client, or of a whole pool.

    Attributes:
        state: "connecting", "connected", "draining" (the server is finishing what it accepted),
            "reconnecting" or "closed". A pool has the state of its best server.
        in_flight: Requests that hold a slot of the window.
        unreceived: Results that wait for `receive`, and unread stream items.
        late_replies: Replies to requests that had timed out or been cancelled.
        unknown_replies: Replies that matched no request, and datagrams that did not parse.
        dropped_pushes: Pushes that came with no `on_push` to take them.
        bytes_sent: Bytes of frames written.
        bytes_received: Bytes of frames read.
        reconnects: Connections made after the first.
        cancelled_in_flight: Cancelled or timed-out requests whose replies have yet to come.
    """

    state: ChannelState
    in_flight: int = 0
    unreceived: int = 0
    late_replies: int = 0
    unknown_replies: int = 0
    dropped_pushes: int = 0
    bytes_sent: int = 0
    bytes_received: int = 0
    reconnects: int = 0
    cancelled_in_flight: int = 0


class ClientCore:
    """Creating it starts to connect.

    Attributes:
        request_gate: If set, each request method awaits this first, and it may raise.
        open_error: Why a client that opens at first use could not.
        on_closed: Gets the callbacks that were never run.
    """

    def __init__(
        self,
        reactor: Reactor,
        config: ClientConfig,
        servers: Servers,
        connections: int,
        create_client: Callable[[Binding], object],
        on_callback_failure: Callable[[BaseException], None] | None = None,
        last_id: int = 0,
    ) -> None:
        self.reactor = reactor
        self.config = config
        self.request_gate: Callable[[], Awaitable[None]] | None = reactor.check_cancelled
        self.budget = YieldBudget(reactor)
        self.changed = WaitQueue(reactor)
        # The format for an address function is provisional until that has been called.
        is_datagram = getattr(config.layout, "requires_datagrams", False)
        wire = select_format(config.layout, config.codec, is_server=False, is_datagram=is_datagram)
        self.dispatcher = dispatcher = Dispatcher(reactor, wire, config, last_id)
        self.cancel_call = dispatcher.cancel_call
        paused = PausedCalls(reactor, dispatcher)
        self.results = ResultStore(reactor, dispatcher, paused, config.limits)
        self.callbacks = CallbackQueue(
            reactor, dispatcher, paused, config.limits, self.changed.wake_all, on_callback_failure
        )
        self.is_closed = False
        self.open_error: PipeError | None = None
        self.on_closed: Callable[[list[Callable[[Any], object]]], None] = _log_unrun_callbacks
        self._concurrency_limit = ConcurrencyLimit()
        self._channels: list[Channel] = []
        if config.resolve_all and not isinstance(servers, list | AddressFunction):
            servers = [servers]
        self._servers = servers
        self._discovery = ServerDiscovery(reactor, dispatcher, config, servers)
        self.has_dynamic_servers = config.resolve_all or isinstance(servers, AddressFunction)
        self._scheme: str | None = None
        self._is_list_frozen = False
        is_pool = isinstance(servers, list | AddressFunction)
        retrier = Retrier(reactor, dispatcher, config.retry)
        self._context = ChannelContext(
            reactor=reactor,
            config=config,
            dispatcher=dispatcher,
            retrier=retrier,
            create_client=lambda queue: create_client((self, _create_selector(queue))),
            on_push=self._handle_push,
            on_change=self._handle_channel_change,
            # A pool sends no request to a server that has refused, and a subscriber may send none.
            reconnects_on_demand=not is_pool and config.on_push is None,
        )
        self.balancer = Balancer(self._context, self._channels, connections) if is_pool else None
        retrier.balancer = self.balancer
        if is_pool and wire.capabilities.is_stateful:
            raise ValueError(
                "a stateful layout or codec needs one connection, so it cannot be pooled"
            )
        if not isinstance(servers, AddressFunction):
            targets = servers if isinstance(servers, list) else [servers]
            self._configure_scheme(targets)
            if not self.has_dynamic_servers:
                self._set_servers(targets)
        self.select_queue = (
            _create_selector(self._channels[0].queue)
            if self.balancer is None
            else self.balancer.select_least_loaded
        )

    @property
    def is_closing(self) -> bool:
        return self._context.is_closing

    def is_in_callback(self) -> bool:
        return callback_dispatcher.get() is self.dispatcher

    def is_blocking_callback(self) -> bool:
        """Whether a running callback or hook may be waiting for the current task."""
        return self.is_in_callback() and not self.callbacks.has_outlived_callback()

    def bind_key(self, key: bytes) -> Binding:
        assert self.balancer is not None
        return self, self.balancer.create_key_selector(key)

    def cancel_request(self, id: int) -> None:
        if (call := self.dispatcher.calls.get(id)) is not None:
            self.cancel_call(call)
        self.results.discard_result(id)
        self.callbacks.remove_callback(id)

    async def yield_after_call(self, call: OutgoingCall) -> None:
        """Let other tasks run. If that raises, the caller never gets the ID, so cancel `call`."""
        try:
            await self.budget.yield_control()
        except BaseException:
            self.cancel_call(call)
            self.cancel_request(call.id)
            raise

    def create_bulk_call(
        self,
        method: Callable[..., Any],
        select_queue: QueueSelector,
        return_errors: bool,
        options: Any,
    ) -> BulkCall:
        validate_option_names(method, options, RequestOptions.__optional_keys__)
        shared = self.reactor, self.dispatcher, self._concurrency_limit
        return BulkCall(*shared, select_queue, len(self._channels) == 1, return_errors, **options)

    def get_statistics(self) -> Statistics:
        counters, channels = self._context.counters, self._channels
        is_closed = self.dispatcher.create_closed_error is not None
        states = set() if is_closed else {channel.state for channel in channels}
        queues = [channel.queue for channel in channels]
        tables = [calls for channel in channels for calls in channel.open_calls.values()]
        queues += [calls.priority_queue for calls in tables]
        default_state: ChannelState = "closed" if channels or is_closed else "connecting"
        return Statistics(
            state=next((state for state in _STATE_PRIORITY if state in states), default_state),
            in_flight=sum(min(queue.pending_count, queue.window_size) for queue in queues),
            unreceived=self.results.unreceived_count,
            late_replies=counters.late_replies,
            unknown_replies=counters.unknown_replies + counters.invalid_datagram_count,
            dropped_pushes=counters.dropped_pushes,
            bytes_sent=counters.bytes_sent,
            bytes_received=counters.bytes_received,
            reconnects=counters.reconnects,
            cancelled_in_flight=sum(calls.cancelled_count for calls in tables),
        )

    # Opening.

    async def open(self) -> None:
        """Get a pool's first addresses and, unless `lazy`, wait for a first connection."""
        if self.has_dynamic_servers and not self._channels:
            targets = await self._discovery.fetch_targets()
            if isinstance(self._servers, AddressFunction):
                self._configure_scheme(targets)
            self._set_servers(targets)
            self._schedule_refresh()
        if not self.config.lazy:
            await self.wait_connected(is_first_attempt=True)

    @defer_interrupts
    async def wait_connected(self, is_first_attempt: bool = False) -> None:
        """Return once a server is up. Raise when all have refused, or failed a first attempt."""
        await self.reactor.checkpoint()
        channels = self._channels
        old_errors = [channel.queue.last_error for channel in channels if channel.is_refused]
        for channel in channels:
            channel.request_connection()
        dropped_errors: dict[Channel, PipeError] = {}

        def has_failed(channel: Channel, error: PipeError) -> bool:
            # A listener that closes in a reload drops its backlog, so that gets a second attempt.
            is_dropped = is_dropped_handshake(error, channel.queue.address)
            return not is_dropped or dropped_errors.setdefault(channel, error) is not error

        while True:
            self.check_open()
            if any(channel.state == "connected" for channel in channels):
                return
            errors = [
                error
                for channel in channels
                if (error := channel.queue.last_error) is not None
                and (
                    channel.state == "closed"
                    or (channel.is_down and is_first_attempt and has_failed(channel, error))
                    or (channel.is_refused and error not in old_errors)
                )
            ]
            if len(errors) == len(channels) == 1:
                raise copy_error(errors[0])
            if errors and len(errors) == len(channels):
                raise make_error(ConnectFailed, t"{ExceptionGroup('', errors)}") from errors[0]
            await self.changed.wait()

    def finish_opening(self) -> None:
        """Release the senders that waited only for the opening: a lazy one has no connection."""
        self.dispatcher.is_opening = False
        for queue in self._get_queues():
            for call in queue.get_queued_calls():
                if not self.dispatcher.is_backpressured(call):
                    call.notify_sent()
        self.changed.wake_all()

    def check_open(self) -> None:
        if self.dispatcher.create_closed_error is not None:
            raise self.dispatcher.create_closed_error()

    def _configure_scheme(self, targets: list[Target]) -> None:
        config = self.config
        self._scheme = scheme = get_common_scheme(targets)
        validate_tls(scheme, config.tls)
        wire = select_format(
            config.layout, config.codec, is_server=False, is_datagram=scheme == "udp"
        )
        if config.hello is not None and not wire.capabilities.has_control_frames:
            raise ValueError("hello= needs a HELLO, which neither UDP nor a layout has")
        if config.compression is not None and not wire.capabilities.has_control_frames:
            raise ValueError("compression= needs a HELLO, which UDP, layouts and codecs lack")
        if not callable(config.hello):
            create_hello_frame(config.limits, config.hello)  # Invalid headers fail now, and once.
        self.dispatcher.wire = wire
        if scheme == "tls":
            self._context.tls = config.tls or ssl.create_default_context()

    def _set_servers(self, targets: list[Target]) -> None:
        if self.balancer is None:
            self._channels.append(Channel(self._context, targets[0], "the server"))
        else:
            self.balancer.set_servers(targets)

    def _schedule_refresh(self) -> None:
        async def refresh_addresses(_: Task) -> None:
            assert self.balancer is not None
            try:
                targets = await self._discovery.fetch_targets()
                if get_common_scheme(targets) != self._scheme:
                    raise ValueError(f"the pool's scheme cannot change from {self._scheme}")
            except Exception as error:
                log.warning("keeping the pool's servers as they are: %s", format_error(error))
            else:
                if not self._is_list_frozen:
                    self.balancer.set_servers(targets)
            self._schedule_refresh()

        if not self._is_list_frozen:
            start_task = partial(self.reactor.spawn, refresh_addresses)
            self.reactor.call_at(self.reactor.now() + _REFRESH_INTERVAL, start_task)

    def _handle_push(self, message: Message, size: int) -> None:
        if self.config.on_push is None:
            self._context.counters.dropped_pushes += 1
        else:
            self.callbacks.enqueue_push(self.config.on_push, message, size)

    def _handle_channel_change(self) -> None:
        if self.balancer is not None and self.dispatcher.create_closed_error is None:
            self.balancer.rebalance()
        self.changed.wake_all()

    # Closing.

    @defer_interrupts
    async def drain(self, deadline: float = inf) -> bool:
        """Return False if requests or callbacks are still pending at `deadline`."""
        await self.reactor.checkpoint()
        self.dispatcher.on_idle = self.changed.wake_all
        return await self.changed.wait_until(lambda: self.is_closed or self._is_idle(), deadline)

    def _is_idle(self) -> bool:
        tables = (calls for channel in self._channels for calls in channel.open_calls.values())
        is_idle = not self.dispatcher.calls and self.callbacks.is_idle
        return is_idle and not any(calls.is_answering for calls in tables)

    def reject_new_requests(self) -> None:
        """From now on only callbacks may make requests, or busy callers would delay the close."""

        async def check_caller() -> None:
            self.check_open()
            if not self.is_in_callback():
                raise create_closed_error()

        self.request_gate = check_caller

    async def close(self) -> None:
        """Wait for what is pending, and raise unless all was delivered. Call `abort` afterwards."""
        reactor, context, callbacks = self.reactor, self._context, self.callbacks
        timeout = normalize_timeout("timeout", self.config.timeout)
        timeout = _CLOSE_TIMEOUT if timeout == inf else timeout
        deadline = reactor.now() + timeout + _CLOSE_TIMEOUT_MARGIN
        context.is_closing = True
        is_drained = await self.drain(deadline)
        self._is_list_frozen = True
        if any(calls.unconfirmed_count for calls in context.checked_calls):
            # Slow requests must not leave the peer without time to confirm the one-way messages.
            if not is_drained:
                self.dispatcher.fail_requests(create_interrupted_error)
            deadline = max(deadline, reactor.now() + min(LINGER_TIMEOUT, timeout))
        if reactor.now() < deadline and await self._close_channels(deadline):
            # Pushes may have arrived before the peer's EOF.
            await self.changed.wait_until(lambda: callbacks.is_idle, deadline)
        was_idle = callbacks.is_idle
        connection_errors = [channel.queue.last_error for channel in self._channels]
        self._disconnect()
        if was_idle:
            callback_deadline = reactor.now() + _CALLBACK_DRAIN_TIMEOUT
            await self.changed.wait_until(lambda: callbacks.is_idle, callback_deadline)
        if self.is_closed:  # Another task has aborted it, or finished the close first.
            return
        self._check_one_way_delivery(connection_errors, timeout)
        if not callbacks.is_idle:
            raise ClientClosed(
                f"the close timed out after {timeout:g} s with a callback running and "
                f"{callbacks.queued_count} not run"
            )

    @defer_interrupts
    def abort(self, open_error: PipeError | None = None) -> None:
        if self.is_closed:
            return
        self.is_closed, self.open_error = True, open_error
        # First, or a callback's own request would add ClientClosed to the block's exception.
        self.callbacks.stop()
        self._disconnect()
        self.on_closed(self.callbacks.discard_pending_callbacks())
        self.reactor.close()

    async def _close_channels(self, deadline: float) -> bool:
        # A pool may yet move calls from one server to another, so none closes before all are sent.
        for queue in self._get_queues():
            queue.on_empty = self.changed.wake_all
        if not await self.changed.wait_until(
            lambda: not any(queue.queued_bytes for queue in self._get_queues()), deadline
        ):
            return False
        for channel in list(self._channels):
            channel.stop_reconnecting()
            for calls in list(channel.open_calls.values()):
                calls.close(inf)  # `deadline` is the bound.
        return await self.changed.wait_until(
            lambda: all(channel.is_finished for channel in self._channels), deadline
        )

    def _get_queues(self) -> list[SendQueue]:
        queues = [channel.queue for channel in self._channels]
        return queues if self.balancer is None else [*queues, self.balancer.unassigned_queue]

    def _disconnect(self) -> None:
        if self.dispatcher.create_closed_error is None:
            self._is_list_frozen = True
            for channel in self._channels:
                channel.stop_reconnecting()
            open_error = partial(copy_error, self.open_error) if self.open_error else None
            self.dispatcher.close(self._get_queues(), open_error)
            self.results.log_failures()
            for channel in self._channels:
                channel.abort()
            self.changed.wake_all()

    def _check_one_way_delivery(
        self, connection_errors: list[PipeError | None], timeout: float
    ) -> None:
        unsent_count, checked = self.dispatcher.unsent_count, self._context.checked_calls
        unconfirmed_count = sum(calls.unconfirmed_count for calls in checked)
        if not (unsent_count or unconfirmed_count):
            return
        causes = [calls.connection.error for calls in checked if calls.unconfirmed_count]
        cause = next(filter(None, causes + connection_errors if unsent_count else causes), None)
        reason = cause or f"the server did not confirm reading them (timeout={timeout:g} s)"
        error = make_error(
            ConnectionLost,
            t"{unsent_count + unconfirmed_count} one-way messages may have been lost "
            t"({unsent_count} unsent, {unconfirmed_count} unconfirmed): {reason}",
        )
        error.maybe_ran = unconfirmed_count > 0
        raise error from cause


def _create_selector(queue: SendQueue) -> QueueSelector:
    return repeat(queue).__next__  # Avoids the cost of a Python call for each request.


def _log_unrun_callbacks(callbacks: list[Callable[[Any], object]]) -> None:
    if callbacks:
        log.warning("the client closed with %d callbacks not run", len(callbacks))
