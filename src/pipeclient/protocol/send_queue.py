"""One request's record, and the queue in which it waits to be written."""

from collections import deque
from collections.abc import Callable
from operator import attrgetter
from typing import Any, Protocol

from ..compilation import ExactInt
from ..errors import PipeError
from ..message import Message
from ..observer import ObservedRequest
from .connection import BATCH_FRAMES
from .replies import ReplyQueue
from .windows import SendWindow

type CallResult = Message | PipeError
#: Returns the queue that a request belongs in now. It is called again when that server fails.
type QueueSelector = Callable[[], SendQueue]
#: It must not run user code.
type CallCallback = Callable[[OutgoingCall], object]


class ItemReceiver(Protocol):
    """`send_window` is set for an upload. `has_started` is true from its first item, either way."""

    request_flags: int
    has_started: bool
    send_window: SendWindow | None

    def add_item(self, item: Message, size: int) -> None: ...


class QueueConsumer(Protocol):
    """The in-flight table of the connection that takes calls from a queue."""

    priority_queue: SendQueue

    def flush(self) -> None: ...
    def schedule_flush(self) -> None: ...
    def flush_first_call(self) -> None: ...
    def cancel_call(self, call: OutgoingCall) -> None: ...
    def grant_credit(self, call: OutgoingCall, size: int) -> None: ...

    def get_item_queue(self, call: OutgoingCall) -> ReplyQueue | None:
        """Return the queue for the items of an upload; None unless it is in flight here."""


class OutgoingCall:
    """A request from its start to its result, or a one-way message (`id` 0) until it is written.

    Attributes:
        tag: Belongs to `on_complete`; for a one-way message, its wire ID.
        consumer: Where it is in flight; None while it is queued.
        attempt_count: How often it was written and may have run.
        failed_queues: The queue of each failed attempt that counts towards `max_attempts`.
        prior_notification_count: One-way messages written before it on that connection.
        on_sent: Called when it is written, or ends before that.
    """

    __slots__ = (
        "attempt_count",
        "body",
        "consumer",
        "deadline",
        "failed_queues",
        "headers",
        "id",
        "idempotent",
        "in_deadline_heap",
        "observed",
        "on_complete",
        "on_sent",
        "prior_notification_count",
        "queue",
        "result",
        "select_queue",
        "size",
        "stream",
        "tag",
        "type",
        "wire_id",
    )

    queue: SendQueue
    wire_id: ExactInt
    prior_notification_count: int

    def __init__(
        self,
        id: ExactInt,
        type: Any,
        headers: Any,
        body: bytes,
        size: int,
        deadline: float,
        idempotent: object,
        select_queue: QueueSelector,
        on_complete: CallCallback | None,
        tag: Any,
    ) -> None:
        self.id = id
        self.type = type
        self.headers = headers
        self.body = body
        self.size = size
        self.deadline = deadline
        self.idempotent = idempotent
        self.select_queue = select_queue
        self.on_complete = on_complete
        self.tag = tag
        self.attempt_count = 0
        self.failed_queues: tuple[SendQueue, ...] = ()
        self.in_deadline_heap = False
        self.consumer: QueueConsumer | None = None
        self.result: CallResult | None = None
        self.on_sent: CallCallback | None = None
        self.stream: ItemReceiver | None = None
        self.observed: ObservedRequest | None = None

    @property
    def is_repeatable(self) -> bool:
        has_items = self.stream is not None and self.stream.has_started
        return (bool(self.idempotent) or not self.attempt_count) and not has_items

    def notify_sent(self) -> None:
        on_sent, self.on_sent = self.on_sent, None
        if on_sent is not None:
            on_sent(self)


class SendQueue:
    """The calls that have yet to be written to one server, in call order.

    Attributes:
        pending_count: Its requests that have not ended, the written ones too.
        window_size: How many may be pending before senders wait.
        max_frame: What the server last said that it accepts.
        round_trip_time: That of the connection's handshake, in seconds.
        create_rejection_error: If set, new requests fail at once with its result.
        last_error: Why there is no connection.
        last_written_id: The ID of the call that left it last; 0 for a one-way message.
        failure_count: Consecutive failures that suggest a fault of the server.
        on_health_change: Called when `failure_count` changes, with the call that failed if any.
        on_demand: Called for each call that finds no connection.
        on_empty: Called when the last queued call has left.
    """

    def __init__(self, address: str, window_size: int, max_frame: int) -> None:
        self.address = address
        self.calls: deque[OutgoingCall] = deque()
        self.queued_bytes = 0
        self.pending_count = 0
        self.window_size = window_size
        self.max_frame = max_frame
        self.round_trip_time = 0.0
        self.consumer: QueueConsumer | None = None
        self.create_rejection_error: Callable[[], PipeError] | None = None
        self.last_error: PipeError | None = None
        self.on_demand: Callable[[], None] | None = None
        self.on_empty: Callable[[], None] | None = None
        self.on_health_change: Callable[[OutgoingCall | None], None] | None = None
        self.last_written_id: ExactInt = 0
        self.failure_count = self._ended_count = 0

    def enqueue_call(self, call: OutgoingCall) -> None:
        call.queue = self
        calls = self.calls
        calls.append(call)
        self.queued_bytes += call.size
        if call.id:
            self.pending_count += 1
        consumer = self.consumer
        if consumer is None:
            if self.on_demand is not None:
                self.on_demand()
        elif (length := len(calls)) == 1:
            if call.id:
                consumer.flush_first_call()
            else:
                consumer.schedule_flush()
        elif not length % BATCH_FRAMES:
            consumer.flush()

    def enqueue_calls(self, calls: list[OutgoingCall]) -> None:
        """Queue a batch of requests whose `queue` is already set."""
        self.calls.extend(calls)
        for call in calls:
            self.queued_bytes += call.size
        self.pending_count += len(calls)
        if self.consumer is not None:
            self.consumer.flush()

    def requeue_calls(self, calls: list[OutgoingCall]) -> None:
        """Return written requests to the front."""
        for call in sorted(calls, key=attrgetter("id"), reverse=True):
            call.consumer = None
            self.calls.appendleft(call)
            self.queued_bytes += call.size
        if self.consumer is not None:
            self.consumer.schedule_flush()

    def discard_call(self, call: OutgoingCall) -> None:
        """Account for a queued call that has ended. A later sweep removes it."""
        self.queued_bytes -= call.size
        self._ended_count += 1
        if self._ended_count > len(self.calls) // 2:
            self._ended_count = 0
            live_calls = self.get_queued_calls()
            self.calls.clear()
            self.calls.extend(live_calls)
        self.notify_if_empty()
        if self.consumer is not None:
            self.consumer.schedule_flush()  # It may have been blocking the calls behind it.

    def pop_call(self) -> OutgoingCall:
        """Remove the first call, which must not have ended."""
        call = self.calls.popleft()
        self.queued_bytes -= call.size
        self.pending_count -= bool(call.id)
        return call

    def get_queued_calls(self) -> list[OutgoingCall]:
        return [call for call in self.calls if call.result is None]

    def remove_all_calls(self) -> list[OutgoingCall]:
        calls = self.get_queued_calls()
        self.calls.clear()
        self.queued_bytes = 0
        self.pending_count -= sum(1 for call in calls if call.id)
        self.notify_if_empty()
        return calls

    def record_failure(self, call: OutgoingCall) -> None:
        self.failure_count += 1
        if self.on_health_change is not None:
            self.on_health_change(call)

    def record_success(self) -> None:
        self.failure_count = 0
        if self.on_health_change is not None:
            self.on_health_change(None)

    def notify_if_empty(self) -> None:
        if self.on_empty is not None and not self.queued_bytes:
            self.on_empty()
