"""A stream on which the caller sends items too."""

from collections.abc import Buffer
from typing import Any

from ..errors import PipeError, copy_stored_error
from ..message import UNSET_TYPE, Message, convert_to_bytes
from ..protocol.replies import STREAM_BACKLOG, ReplyQueue
from ..protocol.send_queue import OutgoingCall
from ..protocol.windows import SendWindow
from ..reactor.flow_control import wait_for_window
from ..reactor.interface import Reactor, defer_interrupts
from ..reactor.waiting import WaitQueue, YieldBudget
from ..wire.frames import END, FLAG_STREAM, FLAG_UPLOAD, ITEM, SAME_NAME, create_size_error
from ..wire.native import create_control_frame
from .dispatcher import Dispatcher
from .results import ResultStore
from .streams import Stream


class DuplexStream(Stream):
    """An upload. `async for` gives the items that its handler yields, if it does.

    One task may send while another reads.
    """

    request_flags = FLAG_UPLOAD | FLAG_STREAM
    send_window: SendWindow

    def __init__(
        self, reactor: Reactor, dispatcher: Dispatcher, results: ResultStore, max_buffer: int
    ) -> None:
        super().__init__(reactor, dispatcher, results, max_buffer)
        self._changed = WaitQueue(reactor)
        self._send_budget = YieldBudget(reactor)
        self._frames: ReplyQueue | None = None  # Set once the stream is tied to its connection.
        self._is_eof_sent = False
        self.send_window = SendWindow(is_limited=True)
        self.send_window.on_credit = self._changed.wake_all

    @defer_interrupts
    async def send(self, item: Buffer | Message) -> None:
        """Queue an item once the server has granted credit. If this is cancelled, nothing is sent.

        Raises the stream's error if it has failed. Once the handler has returned, the item is
        discarded.
        """
        call, window, frames = self.call, self.send_window, self._frames
        type: Any = SAME_NAME if isinstance(call.type, str) else call.type
        headers = None
        if isinstance(item, Message):
            type = type if item.type is UNSET_TYPE else item.type
            headers, item = item.raw_headers, item.body
        body = item if item.__class__ is bytes else convert_to_bytes(item)
        packed, size = self._dispatcher.wire.prepare_frame(type, headers, body)
        if self._send_budget.is_exhausted():
            await self._send_budget.yield_control()
        if self._reactor.check_cancelled is not None:
            await self._reactor.check_cancelled()
        if (
            frames is None
            or window.credit <= 0
            or frames.unsent_size > STREAM_BACKLOG
            or call.result
        ):
            if (frames := await self._wait_for_connection()) is not None:
                await wait_for_window(self._changed, window, frames, lambda: call.result)
            self._check_result()
        if self._is_eof_sent:
            raise RuntimeError("send() cannot follow send_eof()")
        if frames is None or call.result:
            return
        if size > call.queue.max_frame:
            raise create_size_error("item", size, call.queue.max_frame)
        window.credit -= size
        frames.enqueue_frame((ITEM, call.wire_id, 0, type, 0, packed, body, size))

    @defer_interrupts
    async def send_eof(self) -> None:
        """End the handler's `request.stream`. A second call has no effect."""
        if self._reactor.check_cancelled is not None:
            await self._reactor.check_cancelled()
        frames = await self._wait_for_connection()
        self._check_result()
        was_sent, self._is_eof_sent = self._is_eof_sent, True
        if frames is not None and not was_sent:
            frames.enqueue_frame(create_control_frame(END, self.call.wire_id), flush=True)

    @defer_interrupts
    async def receive_reply(self) -> Message:
        """Wait until the handler has ended, and return its reply or raise its error.

        A handler that yields ends only if its items are read. Cancelling this stops only the wait.
        """
        if self.call.result is not None:
            await self._reactor.checkpoint()
        await self._changed.wait_until(lambda: self.call.result)
        self._check_result()
        assert isinstance(self.call.result, Message)
        return self.call.result

    def complete_stream(self, call: OutgoingCall) -> None:
        super().complete_stream(call)
        self._changed.wake_all()

    async def _wait_for_connection(self) -> ReplyQueue | None:
        """Return the queue for this stream's frames; None if it has ended."""
        call = self.call
        while self._frames is None and call.result is None:
            self._frames = None if call.consumer is None else call.consumer.get_item_queue(call)
            if self._frames is None:
                call.on_sent = self._changed.wake_all
                await self._changed.wait()
            else:
                self.has_started = True
        return self._frames if call.result is None else None

    def _check_result(self) -> None:
        if isinstance(self.call.result, PipeError):
            raise copy_stored_error(self.call.result)


class UploadStream(DuplexStream):
    """For a caller that reads no items, so the server refuses it if the handler yields."""

    request_flags = FLAG_UPLOAD
