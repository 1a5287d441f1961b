"""A streamed reply, as its caller reads it."""

import marshal
from collections import deque
from contextlib import suppress
from math import inf
from typing import Any, Final, Self

from ..errors import MessageTooLarge, PipeError, ProtocolError, RequestCancelled, copy_stored_error
from ..message import NO_HEADERS, Message, create_received_message, get_value_size
from ..protocol.memory import HEADER_OVERHEAD
from ..protocol.send_queue import OutgoingCall
from ..protocol.windows import ReceiveWindow, SendWindow
from ..reactor.interface import Reactor, defer_interrupts
from ..reactor.waiting import TIME_SLICE_SECONDS, YieldBudget
from ..wire.frames import FLAG_STREAM, INITIAL_WINDOW_BYTES
from .dispatcher import Dispatcher
from .results import ResultStore
from .sizes import REPLY_OVERHEAD

_CHUNK_BYTES: Final = 2**17
_LONG_LINK_SECONDS: Final = 0.01
_LONG_LINK_WINDOW_BYTES: Final = 16 * 2**20

#: An item, the size of its frame, and the memory that it takes.
type _Entry = tuple[Message, int, int]


class _Backlog:
    """Items serialized in chunks, which take about as much memory as their frames did.

    Credit cannot be withdrawn, and as objects a window of tiny items takes many times its size.
    """

    def __init__(self, chunk_size: int) -> None:
        self._chunk_size = chunk_size
        self._chunks: deque[tuple[Any, int]] = deque()  # Each with the memory that it saves.
        self._rows: list[tuple[Any, Any, bytes, int, int]] = []
        self._row_bytes = self._item_count = 0

    def __len__(self) -> int:
        return self._item_count

    def add_entry(self, item: Message, size: int, memory: int) -> int:
        """Return the bytes of memory that this has saved."""
        headers = None if item.raw_headers is NO_HEADERS else item.raw_headers
        self._rows.append((item.type, headers, item.body, size, memory))
        self._row_bytes += memory
        self._item_count += 1
        if self._row_bytes < self._chunk_size:
            return 0
        chunk: tuple[Any, int] = self._rows, 0
        with suppress(ValueError):  # A custom layout's header values may be of any class.
            data = marshal.dumps(self._rows)
            chunk = data, self._row_bytes - len(data)
        self._chunks.append(chunk)
        self._rows, self._row_bytes = [], 0
        return chunk[1]

    def pop_entries(self, request_id: int) -> tuple[list[_Entry], int]:
        """Return the oldest chunk's entries, and the bytes of memory that it had saved."""
        if self._chunks:
            rows, saved_bytes = self._chunks.popleft()
        else:
            rows, saved_bytes, self._rows, self._row_bytes = self._rows, 0, [], 0
        if isinstance(rows, bytes):
            rows = marshal.loads(rows)
        self._item_count -= len(rows)
        return [
            (
                create_received_message(
                    request_id, type, NO_HEADERS if headers is None else headers, body
                ),
                size,
                memory,
            )
            for type, headers, body, size, memory in rows
        ], saved_bytes


class Stream:
    """The items of one reply, for `async for`. An error comes after the items before it."""

    call: OutgoingCall
    request_flags = FLAG_STREAM
    send_window: SendWindow | None = None

    def __init__(
        self, reactor: Reactor, dispatcher: Dispatcher, results: ResultStore, max_buffer: int
    ) -> None:
        self._reactor = reactor
        self._dispatcher = dispatcher
        self._results = results
        self._max_buffer = max_buffer
        self._has_credit = dispatcher.wire.capabilities.has_control_frames
        self._items: deque[_Entry] = deque()
        self._backlog: _Backlog | None = None  # The items after `_items`, for a slow reader.
        self._memory = 0
        self._max_object_bytes = max_buffer // 2
        self._window = ReceiveWindow(max_buffer)
        self._waiter = reactor.create_waiter()
        self._budget = YieldBudget(reactor)
        self._has_discarded_items = False
        self._reserved_size = 0
        self.has_started = False

    def __aiter__(self) -> Self:
        return self

    @defer_interrupts
    async def __anext__(self) -> Message:
        reactor = self._reactor
        if self._budget.is_exhausted():
            await self._budget.yield_control()
        if reactor.check_cancelled is not None:
            await reactor.check_cancelled()
        while not self._items:
            if self._backlog is not None:
                self._load_backlog(self._backlog)
                break
            if isinstance(self.call.result, PipeError):
                raise copy_stored_error(self.call.result)
            if self._has_discarded_items:
                raise RequestCancelled("the stream's block was left with items unread")
            if self.call.result is not None:
                raise StopAsyncIteration
            if not (self.has_started or self._reserved_size):
                self._open_long_link_window()
            start_time = reactor.now()
            await self._waiter.wait()
            if self._items and reactor.now() - start_time > TIME_SLICE_SECONDS:
                self._grant_credit(self._window.increase_size())
        return self._pop_item()

    def pop_available(self, max_bytes: float = inf) -> list[Message]:
        """Return items that have already arrived, up to about `max_bytes`, without waiting."""
        items, remaining_memory = [], self._memory - max_bytes
        while self._items and self._memory > remaining_memory:
            items.append(self._pop_item())
        return items

    def add_item(self, item: Message, size: int) -> None:
        memory = size + REPLY_OVERHEAD + len(item.raw_headers) * HEADER_OVERHEAD
        if self._has_credit:
            if not self._window.add_item(size):
                raise ProtocolError(f"the server sent more of stream {item.id} than its credit")
        elif self._memory + memory > self._max_buffer and self._memory and self.call.result is None:
            text = f"the stream's unread items exceed max_buffer ({self._max_buffer} bytes)"
            self._dispatcher.fail_call(self.call, MessageTooLarge(text))
            return
        self.has_started = True
        if self._backlog is None and self._memory <= self._max_object_bytes:
            self._items.append((item, size, memory))
        else:
            if self._backlog is None:
                self._backlog = _Backlog(min(_CHUNK_BYTES, self._max_buffer // 8))
            memory -= self._backlog.add_entry(item, size, memory)
        self._memory += memory
        self._results.item_count += 1
        self._results.size += memory
        if self._waiter.suspended is not None:
            self._waiter.wake()

    def complete_stream(self, call: OutgoingCall) -> None:
        has_end_marker = self._dispatcher.wire.capabilities.has_frame_kinds
        if isinstance(call.result, Message) and not has_end_marker:
            size = len(call.result.body) + get_value_size(call.result.raw_headers)
            self.add_item(call.result, size)
        self._waiter.wake()

    def close(self, has_unread_items: bool = False) -> None:
        self._dispatcher.cancel_call(self.call)
        item_count = len(self._items) + len(self._backlog or ())
        self._results.item_count -= item_count
        self._results.size -= self._memory
        self._results.reserved_window_size -= self._reserved_size
        self._reserved_size = 0
        self._items.clear()
        self._backlog, self._memory = None, 0
        if item_count or has_unread_items:
            self._has_discarded_items = True

    def _open_long_link_window(self) -> None:
        """Growing the window would take several round trips. Two streams at a time skip that."""
        call, results = self.call, self._results
        size = min(self._max_buffer // 2, _LONG_LINK_WINDOW_BYTES)
        if (
            call.queue.round_trip_time <= _LONG_LINK_SECONDS
            or not INITIAL_WINDOW_BYTES < size <= 2 * size - results.reserved_window_size
        ):
            return
        if call.consumer is None:  # Credit must follow the request, so the reader tries again.
            call.on_sent = call.on_sent or self._waiter.wake
        else:
            self._reserved_size = size
            results.reserved_window_size += size
            self._grant_credit(self._window.set_initial_size(size))

    def _load_backlog(self, backlog: _Backlog) -> None:
        entries, saved_bytes = backlog.pop_entries(self.call.id)
        self._items.extend(entries)
        self._memory += saved_bytes
        self._results.size += saved_bytes
        if not backlog:
            self._backlog = None

    def _pop_item(self) -> Message:
        item, size, memory = self._items.popleft()
        self._memory -= memory
        self._results.item_count -= 1
        self._results.size -= memory
        if credit := self._window.consume_item(size):
            self._grant_credit(credit)
        return item

    def _grant_credit(self, credit: int) -> None:
        call = self.call
        if credit and call.result is None and call.consumer is not None:
            call.consumer.grant_credit(call, credit)
