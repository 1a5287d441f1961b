"""An upload, as its handler reads it."""

import threading
from collections.abc import Awaitable, Callable
from typing import Final, Self

from pipeclient.errors import RequestCancelled
from pipeclient.message import Message, MessageType, create_received_message
from pipeclient.protocol.uploads import Uploads, get_item_memory
from pipeclient.reactor.interface import Reactor, Task
from pipeclient.reactor.waiting import TIME_SLICE_SECONDS, WaitQueue, YieldBudget
from pipeclient.wire.frames import SAME_NAME

from .threads import ThreadPool

# Items are reported in batches of this size, which avoids a switch to the loop for each.
_RELEASE_BYTES: Final = 64 * 1024


class RequestStream:
    """The messages of an upload: for `async for`, or in a plain `def` handler for `for`.

    It ends only at the client's `send_eof`. Once the request is cancelled, it raises.
    """

    def __init__(
        self, reactor: Reactor, pool: ThreadPool, uploads: Uploads, id: int, type: MessageType
    ) -> None:
        self._reactor = reactor
        self._pool = pool
        self._uploads = uploads
        self._upload = uploads.open_upload(id)
        self._type = type
        self._changed = WaitQueue(reactor)
        self._upload.on_change = self._changed.wake_all
        self._is_aborted = False
        self._budget = YieldBudget(reactor)
        self._count = self._size = self._memory = 0  # Of the items read, and not yet released.
        self.on_first_read: Callable[[], None] | None = None
        # By thread ID: how a plain handler's own thread waits, without a thread of the pool.
        self.thread_waits: dict[int, Callable[[Callable[[], Awaitable[object]]], None]] = {}

    def abort(self) -> None:
        """Make reads raise although the request goes on, as it does in an interceptor."""
        self._is_aborted = True
        self._changed.wake_all()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        if self._budget.is_exhausted():
            await self._budget.yield_control()
            if self._reactor.check_cancelled is not None:
                await self._reactor.check_cancelled()
        while (item := self._pop_item()) is None:
            if self._upload.is_closed:  # The handler's own cancellation comes first.
                await self._reactor.checkpoint()
            if self._has_ended():
                raise StopAsyncIteration
            await self._wait_for_item()
        return item

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Message:
        if self._pool.is_loop_thread:
            raise TypeError("an async handler reads request.stream with `async for`")
        while (item := self._pop_item()) is None:
            if self._has_ended():
                raise StopIteration
            self.thread_waits.get(threading.get_ident(), self._block_thread)(self._wait_for_item)
        return item

    def _block_thread(self, wait: Callable[[], Awaitable[object]]) -> None:
        """Wait on a thread that the handler has started."""
        completed = threading.Event()

        async def run_wait(_: Task) -> None:
            try:
                await wait()
            finally:
                completed.set()

        self._pool.call_in_loop(self._reactor.spawn, run_wait)
        self._pool.wait_for_event(completed)
        if self._pool.is_stopped:
            raise RequestCancelled("the server has stopped")

    def _pop_item(self) -> Message | None:
        if self.on_first_read is not None:
            on_first_read, self.on_first_read = self.on_first_read, None
            self._pool.call_in_loop(on_first_read)
        if self._is_aborted:
            return None
        try:
            frame = self._upload.frames.popleft()
        except IndexError:
            return None
        _, id, _, type, _, headers, body, size = frame
        self._count += 1
        self._size += size
        self._memory += get_item_memory(frame)
        if self._size >= _RELEASE_BYTES:
            self._release_items()
        return create_received_message(id, self._type if type is SAME_NAME else type, headers, body)

    def _release_items(self) -> None:
        counts = self._count, self._size, self._memory
        self._count = self._size = self._memory = 0
        self._pool.call_in_loop(self._uploads.release_items, self._upload, *counts)

    def _has_ended(self) -> bool:
        upload = self._upload
        has_ended = upload.is_complete and not upload.frames
        if upload.is_closed or self._is_aborted:  # Last, since closing discards the frames.
            raise RequestCancelled("the upload has ended before its client's send_eof")
        return has_ended

    async def _wait_for_item(self) -> None:
        upload, start_time = self._upload, self._reactor.now()
        self._release_items()
        await self._changed.wait_until(
            lambda: upload.frames or upload.is_complete or upload.is_closed or self._is_aborted
        )
        if upload.frames and self._reactor.now() - start_time > TIME_SLICE_SECONDS:
            self._uploads.increase_window(upload)
