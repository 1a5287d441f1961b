"""The engine of `call_many` and `map`, which takes items only as fast as the server answers."""

import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, islice
from math import inf
from typing import Any, Final, Self

from ..compilation import ValueHeaders
from ..errors import PipeError
from ..message import (
    UNSET_TYPE,
    Message,
    convert_to_bytes,
    copy_message,
)
from ..protocol.memory import MESSAGE_OVERHEAD
from ..protocol.send_queue import CallResult, OutgoingCall, QueueSelector
from ..reactor.interface import Reactor, Waiter
from ..reactor.waiting import MAX_STEPS_PER_SLICE, TIME_SLICE_SECONDS
from .dispatcher import Dispatcher, callback_dispatcher
from .options import CLIENT_TIMEOUT, MAX_CONCURRENCY
from .sizes import REPLY_OVERHEAD, ReplySizeEstimate, get_result_size

MIN_CONCURRENCY: Final = 16
# Other calls queue behind a bulk call's. Where replies are this quick, a short queue costs no rate.
_LOW_LATENCY_SECONDS: Final = 0.001
_SHARED_CONCURRENCY: Final = 192
_SHARING_SECONDS: Final = 0.1


class ConcurrencyLimit:
    """The limit that a client's bulk calls share, so that none times out in a slow queue."""

    def __init__(self) -> None:
        self.limit = MIN_CONCURRENCY
        self.in_flight_count = self.bulk_call_count = 0
        self.waiters: dict[Waiter, None] = {}
        self.last_id = 0  # The dispatcher's, after a bulk call last started items.
        self.sharing_end_time = 0.0  # Until then, other callers count as active.

    def wake_next(self) -> None:
        """Wake the bulk call that has waited longest."""
        while self.waiters:
            waiter = next(iter(self.waiters))
            del self.waiters[waiter]
            if waiter.suspended is not None:
                waiter.wake()
                return


class BulkCall:
    """Results enter `results` under the index of their item, as they arrive.

    Attributes:
        capacity_waiter: For the task that starts the items.
        result_waiter: For the task that reads `results`. On threads, that is the same one.
        large_sizes: The sizes of the `results` that count toward the memory limit, by index.
    """

    def __init__(
        self,
        reactor: Reactor,
        dispatcher: Dispatcher,
        shared: ConcurrencyLimit,
        select_queue: QueueSelector,
        has_one_queue: bool,
        return_errors: object,
        *,
        type: Any = UNSET_TYPE,
        headers: Any = None,
        timeout: Any = CLIENT_TIMEOUT,
        idempotent: object = False,
    ) -> None:
        self._reactor = reactor
        self._dispatcher = dispatcher
        self._shared = shared
        self._select_queue = select_queue
        # A pool routes each request by itself.
        self._is_batched = has_one_queue and dispatcher.can_batch
        self._type = type
        self._headers = headers
        self._timeout = dispatcher.inherit_timeout(timeout)
        self._idempotent = idempotent
        # A reply is fast if it leaves more than this of its timeout.
        self._margin = 0.75 * self._timeout if self._timeout < inf else 0.0
        self._calls: dict[int, OutgoingCall] = {}
        # While a limit can still grow: how many were in flight when each item started.
        self._queue_depths: dict[int, int] = {}
        # Each bulk call also has its own limit, since its requests may be slower than the others'.
        self._limit = MIN_CONCURRENCY
        self._is_low_latency = False
        self.stops_on_error = False
        self.fatal_error: Exception | None = None
        self.slice_end_time = reactor.now() + TIME_SLICE_SECONDS
        self._is_measured = self._is_paced = False
        self._free_bytes = self._max_small_size = self._sampled_count = self._sampled_bytes = 0
        self._estimate = ReplySizeEstimate()
        self.large_sizes: dict[int, int] = {}
        self.return_errors = return_errors
        self.started_count = 0
        self.results: dict[int, Message | Exception] = {}
        self.capacity_waiter = reactor.create_waiter()
        self.result_waiter = (
            self.capacity_waiter if reactor.is_threaded else reactor.create_waiter()
        )

    def __enter__(self) -> Self:
        if not self._shared.bulk_call_count:
            self._shared.limit = MIN_CONCURRENCY  # Earlier work says nothing about this work.
        self._shared.bulk_call_count += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._shared.bulk_call_count -= 1
        self.cancel()
        self.results.clear()

    def cancel(self) -> None:
        self._shared.waiters.pop(self.capacity_waiter, None)
        for call in list(self._calls.values()):
            self._dispatcher.cancel_call(call)
        self._shared.wake_next()

    def limit_memory(self, max_bytes: int, max_results: int) -> None:
        """Keep `results` and the replies in flight near `max_bytes`, given `release_result`."""
        self._is_measured, self._free_bytes = True, max_bytes
        # Smaller replies cannot add up to much, which avoids the cost of accounting for each.
        self._max_small_size = max_bytes // (4 * max_results) - REPLY_OVERHEAD

    def release_result(self, index: int) -> None:
        if size := self.large_sizes.pop(index, 0):
            self._free_bytes += size
            self.capacity_waiter.wake()

    @property
    def has_pending_items(self) -> bool:
        return bool(self._calls)

    def get_results(self) -> list[Any]:
        results = self.results
        return [results[index] for index in range(self.started_count)]

    def get_capacity(self) -> int:
        """Return how many items may start now. If none, `capacity_waiter` will be woken."""
        shared, dispatcher = self._shared, self._dispatcher
        last_call = self._calls.get(self.started_count - 1)
        if last_call is not None and dispatcher.is_backpressured(last_call):
            last_call.on_sent = self.capacity_waiter.wake
            return 0
        if self.capacity_waiter in shared.waiters:
            return 0
        own_capacity = (self._get_paced_limit() if self._is_paced else self._limit) - len(
            self._calls
        )
        if self._has_other_callers() and self._is_low_latency:
            own_capacity = min(own_capacity, _SHARED_CONCURRENCY - len(self._calls))
        capacity = min(shared.limit - shared.in_flight_count, own_capacity, MAX_STEPS_PER_SLICE)
        # The other bulk calls' requests may be paused until this callback returns.
        is_in_callback = callback_dispatcher.get() is dispatcher
        if is_in_callback and own_capacity > 0 and not self._calls:
            capacity = max(capacity, 1)
        self.offer_capacity()
        if capacity > 0:
            if (now := self._reactor.now()) >= self.slice_end_time:
                self.slice_end_time = now + TIME_SLICE_SECONDS
            return capacity
        if own_capacity > 0 and not is_in_callback:
            shared.waiters[self.capacity_waiter] = None
        return 0

    def _has_other_callers(self) -> bool:
        shared, dispatcher = self._shared, self._dispatcher
        if dispatcher.last_id != shared.last_id and self.started_count:
            shared.sharing_end_time = dispatcher.cached_time + _SHARING_SECONDS
        return dispatcher.cached_time < shared.sharing_end_time

    def offer_capacity(self) -> None:
        """Wake another bulk call, since this one may not use the capacity that it was woken for."""
        if self._shared.waiters and self._shared.in_flight_count < self._shared.limit:
            self._shared.wake_next()

    def has_capacity(self) -> bool:
        shared = self._shared
        return (
            shared.in_flight_count < shared.limit
            and len(self._calls) < self._limit
            and not self._is_paced
            and not (self._is_low_latency and self._has_other_callers())
        )

    def has_result_for(self, index: int) -> bool:
        """Whether an item's result is in `results`, or will be."""
        return index in self.results or index in self._calls

    def start_items(self, bodies: Iterator[Any], capacity: int, is_in_memory: bool = False) -> bool:
        """Start up to `capacity` items. Return False once `bodies` has ended."""
        dispatcher, is_batched = self._dispatcher, self._is_batched
        free_bytes = sys.maxsize
        if is_batched:
            slot_count, free_bytes = dispatcher.get_available_capacity(self._select_queue())
            capacity = min(capacity, slot_count)
        get_time, end_time = self._reactor.now, self.slice_end_time
        batch: list[bytes] = []
        try:
            for body in bodies:
                if type(body) is bytes and is_batched:
                    batch.append(body)
                    free_bytes -= len(body) + MESSAGE_OVERHEAD
                else:
                    if batch:
                        self._start_batch(batch)
                    if self.fatal_error is not None:
                        return True
                    call = self._start_item(body)
                    if call is None or (not is_batched and dispatcher.is_backpressured(call)):
                        return True
                    free_bytes -= call.size + MESSAGE_OVERHEAD
                capacity -= 1
                if capacity <= 0 or free_bytes < 0 or not (is_in_memory or get_time() < end_time):
                    return True
            return False
        finally:
            self._start_batch(batch)
            self._shared.last_id = dispatcher.last_id

    def _start_batch(self, bodies: list[bytes]) -> None:
        remaining, shared = deque(bodies), self._shared
        bodies.clear()
        while remaining and self.fatal_error is None:
            first = self._start_item(remaining.popleft())
            if first is not None and remaining:
                calls = self._dispatcher.start_calls(first, self._headers, remaining)
                indexes = range(self.started_count, self.started_count + len(calls))
                self._calls.update(zip(indexes, calls, strict=True))
                self._record_queue_depths(indexes)
                self.started_count = indexes.stop
                shared.in_flight_count += len(calls)
                remaining = deque(islice(remaining, len(calls), None))
                first.queue.enqueue_calls(calls)

    def _start_item(self, body: Any) -> OutgoingCall | None:
        """Return None if it has failed already."""
        index, type, headers = self.started_count, self._type, self._headers
        self.started_count += 1
        if isinstance(body, Message):
            type = type if body.type is UNSET_TYPE else body.type
            headers = {**headers, **body.raw_headers} if headers else body.raw_headers
            body = body.body
        try:
            call = self._calls[index] = self._dispatcher.start_call(
                self._select_queue,
                body,
                type,
                headers,
                self._timeout,
                self._idempotent,
                None,
                index,
            )
        except (PipeError, TypeError, ValueError) as error:
            self._record_failure(index, error)
            if self._dispatcher.create_closed_error is not None:
                raise
        else:
            call.on_complete = self._complete_item
            self._record_queue_depths(range(index, index + 1))
            self._shared.in_flight_count += 1
            if call.result is None:
                return call
            self._complete_item(call)
        self.slice_end_time = 0.0
        return None

    def _record_queue_depths(self, indexes: range) -> None:
        if self._limit < MAX_CONCURRENCY or self._shared.limit < MAX_CONCURRENCY:
            depths = count(self._shared.in_flight_count + 1)
            self._queue_depths.update(zip(indexes, depths, strict=False))

    def _complete_item(self, call: OutgoingCall) -> None:
        index, result, shared = call.tag, call.result, self._shared
        del self._calls[index]
        shared.in_flight_count -= 1
        if isinstance(result, Message):
            self.results[index] = result
            if self._is_measured and (
                len(result.body) > self._max_small_size
                or type(result.raw_headers) is ValueHeaders
                or (result.raw_headers and self._dispatcher.wire.capabilities.has_string_headers)
            ):
                self._measure_result(index, result)
        else:
            self._record_failure(index, result)  # type: ignore[arg-type]
            if self._is_measured:
                self._measure_result(index, result)  # type: ignore[arg-type]
        if self._queue_depths or call.deadline - self._dispatcher.cached_time <= self._margin:
            self._adjust_limits(call)
        if shared.waiters:
            shared.wake_next()
        if self.capacity_waiter.suspended is not None:
            self.capacity_waiter.wake()
        if self._is_measured and self.result_waiter.suspended is not None:  # Only in a `map`.
            self.result_waiter.wake()

    def _measure_result(self, index: int, result: CallResult) -> None:
        if (size := get_result_size(result)) > self._max_small_size + REPLY_OVERHEAD:
            if not self._is_paced:
                self._is_paced, self._sampled_count = (
                    True,
                    self.started_count - len(self._calls) - 1,
                )
            self.large_sizes[index] = size
            self._free_bytes -= size
            self._sampled_bytes += size

    def _get_paced_limit(self) -> int:
        ended_count = self.started_count - len(self._calls)
        self._estimate.add_replies(ended_count - self._sampled_count, self._sampled_bytes)
        self._sampled_count, self._sampled_bytes = ended_count, 0
        limit = self._estimate.get_request_limit(self._free_bytes)
        self._is_paced = limit < MAX_CONCURRENCY or bool(self.large_sizes)
        return int(min(limit, self._limit))

    def _adjust_limits(self, call: OutgoingCall) -> None:
        shared, depth = self._shared, self._queue_depths.pop(call.tag, 0)
        remaining = call.deadline - self._dispatcher.cached_time
        if remaining <= self._margin:
            shared.limit = max(shared.limit - 1, MIN_CONCURRENCY)
            self._limit = max(self._limit - 1, MIN_CONCURRENCY)
        elif depth and call.attempt_count:
            duration = 0.0 if remaining == inf else self._timeout - remaining
            if 0 < duration < _LOW_LATENCY_SECONDS and isinstance(call.result, Message):
                self._is_low_latency = True
            # A reply from the head of a queue is fast at any limit, so scale it to the tail.
            shared.limit = _compute_next_limit(shared.limit, duration / depth, self._timeout / 4)
            self._limit = _compute_next_limit(self._limit, duration / depth, self._timeout / 4)
            if shared.limit == self._limit == MAX_CONCURRENCY:
                self._queue_depths.clear()

    def _record_failure(self, index: int, error: Exception) -> None:
        self.results[index] = error
        self.result_waiter.wake()
        if self.stops_on_error and self.fatal_error is None:
            self.fatal_error = error


def copy_body(body: Any) -> Any:
    """Copy a body that has to wait for capacity, since other tasks may share its buffer."""
    if type(body) is not bytes:
        with suppress(TypeError, ValueError):  # Starting it makes that this one item's error.
            return copy_message(body) if isinstance(body, Message) else convert_to_bytes(body)
    return body


def _compute_next_limit(limit: int, item_time: float, target_time: float) -> int:
    """Double the limit in a round trip, or quadruple it if even that is far from slow."""
    step = 3 if 64 * limit * item_time < target_time else int(limit * item_time < target_time)
    return min(limit + step, MAX_CONCURRENCY)
