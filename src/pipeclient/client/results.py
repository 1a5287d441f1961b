"""The results of `send`, each stored until it is received once."""

from typing import Any, Final

from ..errors import PipeError, RemoteError, UnknownRequest
from ..limits import Limits
from ..message import NO_HEADERS, Message
from ..observer import status_of
from ..protocol.send_queue import CallResult, OutgoingCall
from ..reactor.interface import Reactor
from ..wire.native import HEADER_SIZE
from .dispatcher import Dispatcher, log
from .pacing import Pacer, PausedCalls
from .sizes import REPLY_OVERHEAD, get_result_size

MAX_STORED_RESULTS: Final = 1_000_000
MAX_STORED_BYTES: Final = 2**30


class ResultStore:
    """Unread stream items count toward the same limits: streams add to `item_count` and `size`."""

    def __init__(
        self, reactor: Reactor, dispatcher: Dispatcher, paused: PausedCalls, limits: Limits
    ) -> None:
        self._reactor = reactor
        self._calls = dispatcher.calls
        self._results: dict[int, CallResult] = {}
        self._awaited_ids: set[int] = set()
        self.item_count = self.size = 0
        self.reserved_window_size = 0  # Of the streams that have opened with a large window.
        self.store_result = self._store_result  # As `on_complete`, it marks a call as ours.
        self.pacer = Pacer(reactor, dispatcher, paused, limits.max_in_flight, self._get_free_bytes)

    @property
    def unreceived_count(self) -> int:
        return len(self._results) + self.item_count

    def check_capacity(self) -> None:
        item_count = self.item_count
        if self.reserved_window_size:  # Two large windows alone hold over a million tiny items.
            item_count = max(item_count - self.reserved_window_size // HEADER_SIZE, 0)
        if len(self._results) + item_count >= MAX_STORED_RESULTS or self.size >= MAX_STORED_BYTES:
            raise PipeError(
                f"{len(self._results)} results and {self.item_count} stream items ({self.size} "
                "bytes) are unreceived, and the limit is a million or 1 GiB: receive or cancel "
                "every ID that send returns, or use submit or notify, which store nothing"
            )

    def track_call(self, call: OutgoingCall) -> None:
        if call.result is None:
            call.on_complete = self.store_result
        else:
            self._store_result(call)

    def pop_result(self, request_id: int) -> CallResult | None:
        result = self._results.pop(request_id, None)
        if type(result) is Message and result.raw_headers is NO_HEADERS:
            self.size -= len(result.body) + REPLY_OVERHEAD
        elif result is not None:
            self.size -= get_result_size(result)
        return result

    def restore_result(self, request_id: int, result: CallResult) -> None:
        """Store again a result that was taken, but did not reach its caller."""
        self._results[request_id] = result
        self.size += get_result_size(result)

    def discard_result(self, request_id: int) -> None:
        self._awaited_ids.discard(request_id)
        self.pop_result(request_id)

    async def wait_for_result(self, request_id: int) -> CallResult:
        """Wait for a result that `pop_result` did not find. Cancelling this only stops waiting."""
        call = self._calls.get(request_id)
        # An asyncio task that was just cancelled has yet to give the call back.
        if call is not None and call.on_complete is not self.store_result:
            await self._reactor.checkpoint()
            if (result := self.pop_result(request_id)) is not None:
                return result
            call = self._calls.get(request_id)
        if call is None or call.on_complete is not self.store_result:
            error = UnknownRequest(
                f"there is nothing to receive for ID {request_id!r:.60}: send did not return it, "
                "or it was already received or cancelled, or another task is receiving it"
            )
            error.request_id, error.maybe_ran = request_id, True
            raise error
        waiter = self._reactor.create_waiter()
        call.on_complete = waiter.wake
        self._awaited_ids.add(request_id)
        await waiter.wait(self._return_call, call)
        self._awaited_ids.discard(request_id)
        assert call.result is not None
        self.pacer.record_reply(get_result_size(call.result))
        return call.result

    def log_failures(self) -> None:
        failures = [error for error in self._results.values() if isinstance(error, PipeError)]
        if failures:
            text = "%d requests failed and were never received; the first: %s"
            first = failures[0]
            reason = f"RemoteError {status_of(first)}" if isinstance(first, RemoteError) else first
            log.warning(text, len(failures), reason)

    def _get_free_bytes(self) -> int:
        self.check_capacity()  # Waiting could deadlock, since the sender may be the receiver.
        return MAX_STORED_BYTES - self.size

    def _return_call(self, call: OutgoingCall) -> None:
        if call.id in self._awaited_ids:
            self._awaited_ids.remove(call.id)
            self.track_call(call)

    def _store_result(self, call: OutgoingCall) -> None:
        result: Any = call.result
        self._results[call.id] = result
        if type(result) is Message and result.raw_headers is NO_HEADERS:
            size = len(result.body) + REPLY_OVERHEAD
        else:
            size = get_result_size(result)
        self.size += size
        self.pacer.record_reply(size)
