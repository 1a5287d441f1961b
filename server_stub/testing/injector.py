"""The decorator of one connection in which requests are recorded and faults happen."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import inf
from typing import Final

from pipeclient.errors import ConnectionLost, ErrorCode, PipeError
from pipeclient.message import HEALTH_TYPE, MessageType
from pipeclient.protocol.connection import Connection, FrameWriter
from pipeclient.protocol.interfaces import Transport
from pipeclient.reactor.interface import Reactor
from pipeclient.wire.frames import NOTIFY, REQUEST, Frame, WireFormat

from ..peer import Peer
from ..request import Request, RequestOwner
from ..routes import Route
from .plans import FaultPlan
from .replies import ReplyScheduler
from .rules import RuleSet
from .transport import FaultyTransport

_MAX_STALE_PLANS: Final = 1024


class FaultInjector:
    """A `ConnectionDecorator`.

    Attributes:
        peer: None before the handshake and after the connection has ended.
        on_request: Gets each request as it arrives.
    """

    def __init__(
        self,
        reactor: Reactor,
        wire: WireFormat,
        routes: Mapping[MessageType, Route],
        rules: RuleSet,
    ) -> None:
        self._reactor = reactor
        self._capabilities = wire.capabilities
        self._routes = routes
        self._rules = rules
        self._replies = ReplyScheduler(reactor, self.schedule_flush)
        self._transport: FaultyTransport | None = None
        self._frozen_generation: int | None = None
        self._suspending_request: tuple[Frame, FaultPlan] | None = None  # It caused the freeze.
        self._unread_frames: list[Frame] = []  # What had been read behind it.
        self._pending_shutdown: Callable[[], None] | None = None
        self._is_paused = self._is_pulling = self._was_reset = False
        self.peer: Peer | None = None
        self.on_request: Callable[[Request], None] | None = None
        rules.add_listener(self)

    def wrap_transport(self, transport: Transport) -> Transport:
        self._transport = FaultyTransport(self._reactor, transport, self._is_frozen, self.reset)
        return self._transport

    def attach_session(self, session: RequestOwner, peer: Peer, writer: FrameWriter) -> None:
        self._session, self._calls, self._writer = session, session.calls, writer
        self.peer = self._request_peer = peer
        self._replies.set_generation(self._rules.generation)
        self.set_reading_paused(False)

    def reset(self) -> None:
        self._was_reset = True
        if isinstance(self._writer, Connection):
            self._writer.abort(ConnectionLost("the connection was reset on request"), reset=True)

    def rules_changed(self) -> None:
        self._reactor.call_soon_threadsafe(self._apply_rules)

    # The writer's listener.

    def receive_frames(self, frames: list[Frame]) -> None:
        self._remove_stale_plans()
        accepted_frames: list[Frame] = []
        if self._suspending_request is not None and not self._is_frozen():
            request, self._suspending_request = self._suspending_request, None
            self._admit_request(*request, accepted_frames)
        frames, self._unread_frames = self._unread_frames + frames, []
        for index, frame in enumerate(frames):
            if self._was_reset:
                return
            if self._is_frozen() or self._suspending_request is not None:
                if not self._capabilities.is_datagram:  # Those have no backpressure, and are lost.
                    self._unread_frames = frames[index:]
                break
            plan = self._create_fault_plan(frame)
            if plan is None:
                accepted_frames.append(frame)
            elif plan.freezes:
                self._frozen_generation, self._suspending_request = plan.generation, (frame, plan)
            else:
                self._admit_request(frame, plan, accepted_frames)
        if accepted_frames and not self._calls.replies.is_closed:
            self._calls.receive_frames(accepted_frames)
        if self._is_frozen():
            self._writer.set_reading_paused(True)

    def frames_to_send(self) -> Sequence[Frame]:
        if self._was_reset or self._is_pulling or (self._transport is None and self._is_frozen()):
            return ()
        replies, batch = self._replies, []
        self._is_pulling = True  # Over UDP, a flush from in here would pull again at once.
        while not replies.ready_frames and (frames := self._calls.frames_to_send()):
            replies.add_frames(frames)
        self._is_pulling = False
        while replies.ready_frames:
            frame, plan = replies.ready_frames.popleft()
            batch.append(frame)
            if plan is not None and self._transport is not None:
                self._transport.last_frame_plan = plan
                break
        if self._pending_shutdown is not None and not (batch or replies.deferred_plans):
            self._pending_shutdown()
        return batch

    def is_memory_low(self) -> bool:
        return self._calls.is_memory_low()

    def reserve_buffer(self, size: int, retry: Callable[[], None]) -> bool:
        return self._calls.reserve_buffer(size, retry)

    def receive_eof(self) -> bool:
        return self._calls.receive_eof()

    def connection_lost(self, error: PipeError | None) -> None:
        self.peer = None
        self._replies.discard_deferred_frames()
        self._calls.connection_lost(error)

    def release_buffers(self) -> None:
        self._unread_frames, self._suspending_request = [], None
        del self._request_peer  # So that `peer.state` is freed with the application's reference.
        self._replies.discard_deferred_frames()
        self._replies.plans.clear()
        self._replies.ready_frames.clear()
        self._calls.release_buffers()

    # The calls' writer.

    def flush(self) -> None:
        self._writer.flush()

    def schedule_flush(self) -> None:
        self._writer.schedule_flush()

    def set_reading_paused(self, is_paused: bool) -> None:
        self._is_paused = is_paused
        self._writer.set_reading_paused(is_paused or self._is_frozen())

    def close_with_error(self, error: PipeError, code: int | None = None) -> None:
        self._writer.close_with_error(error, code)

    def start_shutdown(
        self, timeout: float, last_frame: Frame | None = None, wait_for_peer: bool = True
    ) -> None:
        start = partial(
            self._writer.start_shutdown, last_frame=last_frame, wait_for_peer=wait_for_peer
        )
        if self._capabilities.has_control_frames:  # After its GOAWAY, the client awaits no reply.
            start(timeout)
        elif self._pending_shutdown is None:  # Replies that are deferred still have to go first.
            self._pending_shutdown = partial(start, timeout)
            self._reactor.call_at(self._reactor.now() + timeout, partial(start, 0))
            self.schedule_flush()

    def _is_frozen(self) -> bool:
        return self._rules.is_all_frozen or self._frozen_generation == self._rules.generation

    def _apply_rules(self) -> None:
        if self._transport is not None:
            self._transport.schedule_flush()
        if self.peer is None:
            return
        self._replies.set_generation(self._rules.generation)
        if not self._is_frozen():
            try:
                self.receive_frames([])
            except PipeError as error:
                self.close_with_error(error, ErrorCode.PROTOCOL)
            self.schedule_flush()
        self.set_reading_paused(self._is_paused)

    def _create_fault_plan(self, frame: Frame) -> FaultPlan | None:
        kind, id, _, type, *_ = frame
        if (kind != REQUEST and kind != NOTIFY) or type == HEALTH_TYPE:
            return None
        plan = None
        # A datagram that repeats a running request is ignored.
        if not (self._capabilities.is_datagram and id in self._calls.calls):
            plan = self._rules.evaluate_rules(type, self._is_one_way(frame))
            if kind == REQUEST and not self._capabilities.has_frame_kinds:
                self._replies.plans.pop(id, None)  # That of a stream which had this ID before.
        if self.on_request is not None:
            self.on_request(self._create_request(frame))
        return plan

    def _admit_request(self, frame: Frame, plan: FaultPlan, accepted_frames: list[Frame]) -> None:
        if plan.disconnect == "before":
            self._calls.receive_frames(accepted_frames)
            self.reset()
            return
        is_one_way = self._is_one_way(frame)
        if not is_one_way:
            self._replies.plans[frame[1]] = plan
        if plan.error is None:
            accepted_frames.append(frame)
        elif not is_one_way:
            self._calls.send_reply(self._create_request(frame), plan.error, has_run=False)
        else:
            self._calls.discard_notification(frame)

    def _is_one_way(self, frame: Frame) -> bool:
        route = None if self._capabilities.has_frame_kinds else self._routes.get(frame[3])
        return frame[0] == NOTIFY or (route is not None and route.is_one_way)

    def _create_request(self, frame: Frame) -> Request:
        _, id, _, type, timeout_ms, headers, body, _ = frame
        request = Request(body, type=type, headers=headers)
        request.id, request.frame, request.stop_code, request.reply_mode = id, frame, 0, None
        request.peer, request.session = self._request_peer, self._session
        request.deadline = self._reactor.now() + timeout_ms / 1000 if timeout_ms else inf
        return request

    def _remove_stale_plans(self) -> None:
        """Under a layout, a stream has no final frame that would remove its plan."""
        calls, plans = self._calls.calls, self._replies.plans
        is_large = len(plans) > 2 * len(calls) + _MAX_STALE_PLANS
        if is_large and not (self._calls.replies.unsent_size or self._is_paused):
            for id in plans.keys() - {request.id for request in calls.values()}:
                del plans[id]
