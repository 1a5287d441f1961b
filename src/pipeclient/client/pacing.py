"""Holding back the requests whose callers do not wait for the replies, to bound those replies.

The client never stops reading, so the only way to bound a reply is to delay its request.
"""

from collections.abc import Callable
from math import inf
from typing import Final

from ..errors import PipeError
from ..protocol.send_queue import OutgoingCall
from ..reactor.interface import Reactor
from .dispatcher import Dispatcher, callback_dispatcher
from .sizes import ReplySizeEstimate

_INITIAL_WINDOW: Final = 16
_WINDOW_INCREMENT: Final = 7  # For each reply, so a full window grows eightfold in a round trip.
_PROBE_INTERVAL: Final = 0.05
_MAX_PROBE_DELAY: Final = 100  # In intervals.
_PROBES_PER_DOUBLING: Final = 20
_IDLE_TIMEOUT: Final = 1.0


class PausedCalls:
    """Resumes the dispatcher's paused calls in call order, each paced one when its pacer allows.

    Attributes:
        pacers: The pacer of each paused request that has one, by ID.
    """

    def __init__(self, reactor: Reactor, dispatcher: Dispatcher) -> None:
        self._reactor = reactor
        self._dispatcher = dispatcher
        self._is_backed_up = self._is_resume_scheduled = False
        self.pacers: dict[int, Pacer] = {}

    def set_backed_up(self, is_backed_up: bool) -> None:
        """While callbacks are backed up, every call is paused."""
        self._is_backed_up = is_backed_up
        self.pause_calls()

    def pause_calls(self) -> None:
        self._dispatcher.is_paused = True
        self.schedule_resume()

    def schedule_resume(self) -> None:
        if not (self._is_resume_scheduled or self._is_backed_up):
            self._is_resume_scheduled = True
            self._reactor.call_soon(self._resume_calls)

    def _resume_calls(self) -> None:
        self._is_resume_scheduled = False
        dispatcher, queue = self._dispatcher, self._dispatcher.paused_queue
        while not self._is_backed_up:
            if not queue.calls:
                dispatcher.is_paused = False
                return
            call = queue.calls[0]
            if call.result is not None:
                queue.calls.popleft()
                continue
            try:
                if call.id in self.pacers and not self.pacers[call.id].admit_call(call):
                    return
            except PipeError as error:
                dispatcher.fail_call(call, error)
            else:
                dispatcher.route_call(queue.pop_call(), call.select_queue())
                if not dispatcher.is_backpressured(call):
                    call.notify_sent()  # Its sender need not wait for a connection.


class Pacer:
    """Keeps the expected size of the replies in flight within `get_free_bytes()`.

    That function may raise `PipeError` to fail a paused request. To avoid a call for each request,
    a sender calls `check_limit` only if `len(ids) >= limit`. It then adds its request to `ids`,
    unless that is backpressured, in which case it awaits `wait_until_sent`.

    Attributes:
        ids: The requests that count as in flight. Those that have ended are removed lazily.
        record_reply: Takes the size of each result.
    """

    def __init__(
        self,
        reactor: Reactor,
        dispatcher: Dispatcher,
        paused: PausedCalls,
        max_in_flight: int,
        get_free_bytes: Callable[[], int],
    ) -> None:
        self._reactor = reactor
        self._dispatcher = dispatcher
        self._paused = paused
        self._max_window = max(2 * max_in_flight, _INITIAL_WINDOW)
        self._get_free_bytes = get_free_bytes
        self._reply_sizes: list[int] = []
        self._has_probe_timer = self._has_idle_timer = False
        self._in_flight_count = self._reply_count = 0
        self.ids: list[int] = []
        self.record_reply: Callable[[int], None] = self._reply_sizes.append
        self._reset_window()

    def check_limit(self) -> None:
        """Pause the request that is about to start, unless its reply is expected to fit."""
        if callback_dispatcher.get() is self._dispatcher:  # Waiting there could deadlock.
            if len(self.ids) > 2 * self._in_flight_count + _INITIAL_WINDOW:
                self._update_limit()
        elif not (self._dispatcher.is_paused or self._update_limit()):
            self._paused.pause_calls()

    async def wait_until_sent(self, call: OutgoingCall) -> None:
        if call.queue is self._dispatcher.paused_queue:
            self._paused.pacers[call.id] = self
        else:
            self.ids.append(call.id)
        try:
            await wait_until_sent(self._reactor, self._dispatcher, call)
        finally:
            if self._paused.pacers.pop(call.id, None) and self._dispatcher.is_paused:
                self._paused.schedule_resume()  # It may have been blocking the calls behind it.

    def admit_call(self, call: OutgoingCall) -> bool:
        """Return whether a paused request may start. If not, a reply or a probe tries again."""
        if len(self.ids) < self.limit or self._update_limit():
            del self._paused.pacers[call.id]
            self.ids.append(call.id)
            return True
        self.record_reply = self._record_and_resume
        if not self._has_probe_timer:
            self._schedule_probe()
        return False

    def _record_and_resume(self, size: int) -> None:
        self.record_reply = self._reply_sizes.append
        self.record_reply(size)
        self._paused.schedule_resume()

    def _reset_window(self) -> None:
        self._window = _INITIAL_WINDOW
        self.limit: float = _INITIAL_WINDOW
        self._estimate = ReplySizeEstimate()
        self._is_window_used = False
        self._silent_count = self._probe_delay = 0
        self._request_limit = inf
        self._probe_count = self._probe_window = 0  # Since the latest reply.

    def _update_limit(self) -> bool:
        """Return whether another request may start."""
        self.ids[:] = filter(self._dispatcher.calls.__contains__, self.ids)
        self._in_flight_count = count = len(self.ids)
        if sizes := self._reply_sizes:
            self._estimate.add_replies(len(sizes), sum(sizes))
            self._reply_count += len(sizes)
            if self._is_window_used:
                self._window = min(self._window + _WINDOW_INCREMENT * len(sizes), self._max_window)
            self._is_window_used = False
            self._probe_count = self._probe_window = 0
            sizes.clear()
            if not self._has_idle_timer:
                self._schedule_idle_check()
        self._request_limit = self._estimate.get_request_limit(self._get_free_bytes())
        window = max(self._window, self._probe_window)
        limit = min(window, self._request_limit)
        self._is_window_used |= limit == window and 2 * count >= limit
        # Starting requests in batches avoids the cost of filtering `ids` for each.
        self.limit = limit if limit - count > count // 16 else 0
        return self.limit > 0

    def _get_reply_count(self) -> int:
        return self._reply_count + len(self._reply_sizes)

    def _grow_probe_window(self) -> None:
        """Double it for each second of silence, while all replies are expected to fit."""
        if len(self._dispatcher.calls) >= self._request_limit:
            self._probe_count = 0
        doubling_count = self._probe_count // _PROBES_PER_DOUBLING
        self._probe_window = min(_INITIAL_WINDOW << doubling_count, self._max_window)
        if self._probe_window < self._max_window:
            self._probe_count += 1

    def _schedule_probe(self) -> None:
        """Stop counting old requests while no reply comes: they may be waiting for later ones."""
        reply_count = self._get_reply_count()

        def probe_server() -> None:
            self._has_probe_timer = False
            if self._get_reply_count() > reply_count:
                # A server that was this slow with large replies will be so again.
                delay = min(2 * self._silent_count, _MAX_PROBE_DELAY)
                self._probe_delay, self._silent_count = max(self._probe_delay, delay), 0
            elif self._paused.pacers and self.ids:
                self._silent_count += 1
                if self._is_window_used:
                    self._grow_probe_window()
                    del self.ids[: self._probe_window]
                elif self._silent_count > self._probe_delay:
                    del self.ids[: min(len(self.ids) // 8 + 1, _INITIAL_WINDOW)]
            if self._dispatcher.is_paused:
                self._paused.schedule_resume()

        self._has_probe_timer = True
        self._reactor.call_at(self._reactor.now() + _PROBE_INTERVAL, probe_server)

    def _schedule_idle_check(self) -> None:
        """Start again after an idle period: earlier work says nothing about the next."""
        reply_count = self._get_reply_count()

        def reset_if_idle() -> None:
            is_busy = any(map(self._dispatcher.calls.__contains__, self.ids))
            if is_busy or self._paused.pacers or self._get_reply_count() > reply_count:
                self._schedule_idle_check()
            else:
                self._has_idle_timer = False
                self._reply_sizes.clear()
                self._reset_window()

        self._has_idle_timer = True
        self._reactor.call_at(self._reactor.now() + _IDLE_TIMEOUT, reset_if_idle)


async def wait_until_sent(reactor: Reactor, dispatcher: Dispatcher, call: OutgoingCall) -> None:
    """Wait until a backpressured call is written or has ended. Cancelling this cancels it."""
    waiter, timer = reactor.create_waiter(), None
    call.on_sent = waiter.wake
    # One-way messages are not in the table, since they stop expiring once they are accepted.
    if not call.id and call.deadline < inf:
        timer = reactor.call_at(call.deadline, lambda: dispatcher.expire_if_queued(call))
    try:
        await waiter.wait(dispatcher.cancel_call, call)
    finally:
        if timer is not None:
            timer.cancel()
