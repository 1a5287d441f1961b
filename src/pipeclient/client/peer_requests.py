"""Answering the calls that a server makes, with `on_request`."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Final

from ..errors import ConnectionLost, ErrorCode, PipeError, RemoteError
from ..message import Message, MessageType, format_type
from ..observer import ObservedRequest, notify_observer
from ..protocol.connection import Connection
from ..protocol.incoming import IncomingCalls
from ..protocol.incoming_call import HandlerResult, IncomingCall
from ..protocol.memory import MemoryBudget
from ..protocol.outgoing import OutgoingCalls
from ..protocol.results import convert_result, extract_remote_error
from ..protocol.send_queue import SendQueue
from ..reactor.interface import Reactor, Task
from ..wire.frames import Frame
from ..wire.hello import Hello
from .callbacks import enter_hook
from .dispatcher import Dispatcher, handshake_queue, log
from .options import ClientConfig

#: How many handlers run at once for one connection. On the blocking client, each takes a thread.
MAX_RUNNING_HANDLERS: Final = 64
# In `max_buffer`s: unsent replies, unfinished requests, and requests that wait for those.
_MAX_BACKLOG: Final = 4


class _Writer:
    """A client never stops reading, and only its own calls close its connection gracefully."""

    def __init__(self, connection: Connection) -> None:
        self.flush = connection.flush
        self.schedule_flush = connection.schedule_flush
        self.close_with_error = connection.close_with_error

    def set_reading_paused(self, is_paused: bool) -> None:
        pass

    def start_shutdown(
        self, timeout: float, last_frame: Frame | None = None, wait_for_peer: bool = True
    ) -> None:
        pass


class PeerRequests:
    """The `PeerRequestListener` of one connection, and the `CallHandler` of its table."""

    def __init__(
        self,
        reactor: Reactor,
        config: ClientConfig,
        dispatcher: Dispatcher,
        outgoing: OutgoingCalls,
        on_idle: Callable[[], None],
    ) -> None:
        self._reactor = reactor
        self._config = config
        self._dispatcher = dispatcher
        self._outgoing = outgoing
        self._on_idle = on_idle
        connection, limits = outgoing.connection, config.limits
        hello = Hello(connection.peer_hello.limits, {})  # No extension applies in this direction.
        budget = MemoryBudget(reactor, 2**62)  # `receive_frame` has the bound.
        self._calls: IncomingCalls[IncomingCall] = IncomingCalls(
            _Writer(connection),
            connection.wire,
            reactor,
            limits,
            hello,
            budget,
            0,
            IncomingCall,
            self,
        )
        self._max_backlog = _MAX_BACKLOG * max(limits.max_buffer, limits.max_frame)
        self._unchecked_size = 0
        self._queued = OrderedDict[IncomingCall, None]()
        self._tasks: dict[IncomingCall, Task] = {}
        self._is_paused = False

    @property
    def is_idle(self) -> bool:
        return not self._calls.calls

    # For its connection.

    def receive_frame(self, frame: Frame) -> None:
        self._calls.receive_frames([frame])
        self._unchecked_size += frame[7]
        if self._unchecked_size > self._max_backlog // 256:  # A count may scan the backlog.
            self._unchecked_size = 0
            if self._calls.get_message_memory() > self._max_backlog:
                raise ConnectionLost("on_request cannot keep up: its backlog exceeds max_buffer")

    def frames_to_send(self) -> Sequence[Frame]:
        return self._calls.frames_to_send()

    def close(self, error: PipeError | None) -> None:
        self._calls.connection_lost(error)
        self._calls.release_buffers()

    # For its table.

    def is_one_way_type(self, type: MessageType) -> bool:
        return False

    def start_calls(self, calls: list[IncomingCall], rejection: RemoteError | None = None) -> None:
        if self._config.on_request is None:
            rejection = RemoteError(ErrorCode.UNKNOWN_TYPE, "the client has no on_request")
        for call in calls:
            if rejection is None:
                self._queued[call] = None
            else:
                self._calls.complete_call(call, rejection, has_run=False)
        self._start_handlers()

    def cancel_call(self, call: IncomingCall) -> None:
        if self.remove_call(call):
            self._calls.complete_call(call, b"", has_run=False)
            self.calls_changed()
        elif call in self._tasks:
            self._tasks[call].cancel()

    def remove_call(self, call: IncomingCall) -> bool:
        return self._queued.pop(call, self) is None

    def is_ordered_call(self, call: IncomingCall) -> bool:
        return False

    def set_calls_paused(self, is_paused: bool) -> None:
        self._is_paused = is_paused
        self._start_handlers()

    def convert_exception(self, call: IncomingCall, error: BaseException) -> RemoteError:
        if (remote_error := extract_remote_error(error)) is not None:
            return remote_error
        if self._reactor.is_cancellation(error):
            return RemoteError(ErrorCode.CANCELLED)
        log.error("on_request failed for type %s", format_type(call.type), exc_info=error)
        return RemoteError(ErrorCode.INTERNAL, "on_request failed; the client's log has the cause")

    def create_error_reply(self, call: IncomingCall, error: RemoteError) -> Frame | None:
        return None

    def report_call_end(self, call: IncomingCall, result: HandlerResult) -> None:
        observer, observed = self._config.observer, call.observed
        if observer is not None and observed is not None:
            outcome = Message(result, type=call.type) if isinstance(result, bytes) else result
            duration = self._reactor.now() - observed.started
            notify_observer(observer.request_ended, observed, outcome, duration)

    def connection_lost(self, error: PipeError | None) -> None:
        pass

    def calls_changed(self) -> None:
        if self.is_idle:
            self._on_idle()

    def _start_handlers(self) -> None:
        while self._queued and len(self._tasks) < MAX_RUNNING_HANDLERS and not self._is_paused:
            call = self._queued.popitem(last=False)[0]
            self._tasks[call] = self._reactor.spawn(partial(self._run_handler, call))

    async def _run_handler(self, call: IncomingCall, task: Task) -> None:
        config, result = self._config, None
        assert config.on_request is not None
        handshake_queue.set(self._find_handshake_queue)
        if config.observer is not None:
            address, now = self._outgoing.priority_queue.address, self._reactor.now()
            call.observed = ObservedRequest(
                "server",
                address,
                call.id,
                call.type,
                dict(call.raw_headers),
                now,
                is_peer_call=True,
            )
            notify_observer(config.observer.request_started, call.observed)
        try:
            if not task.is_cancelled:
                with enter_hook(self._dispatcher):
                    result = await self._reactor.run_user_code(config.on_request, call)
            outcome: HandlerResult = convert_result(result)
        except BaseException as error:
            outcome = self.convert_exception(call, error)
            if isinstance(error, KeyboardInterrupt) and not self._reactor.is_threaded:
                raise
        finally:
            del self._tasks[call]
        self._calls.complete_call(call, outcome)
        self._start_handlers()
        self.calls_changed()

    def _find_handshake_queue(self) -> SendQueue | None:
        """Until `on_connect` has returned, which may wait for this handler, no other is written."""
        outgoing = self._outgoing
        return None if outgoing.has_queue or outgoing.error else outgoing.priority_queue
