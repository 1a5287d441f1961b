"""Making a call to a client, and waiting for it on the server's loop, another loop or a thread."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any, Final

from pipeclient.errors import ConnectionLost, ErrorCode, RemoteError, RequestCancelled
from pipeclient.limits import validate_duration
from pipeclient.message import Headers, Message, MessageType
from pipeclient.observer import ObservedRequest, Observer, notify_observer
from pipeclient.protocol.incoming import IncomingCalls
from pipeclient.protocol.peer_calls import PeerCall
from pipeclient.reactor.interface import Reactor
from pipeclient.reactor.selection import create_reactor
from pipeclient.reactor.waiting import WaitQueue
from pipeclient.typed import Method

from .threads import STOP_POLL_INTERVAL, ThreadPool

_UNSUPPORTED_MESSAGE: Final = (
    "the client accepts no calls from the server: it has no on_request, or its format or version "
    "lacks the 'calls' extension"
)


@dataclass(slots=True)
class PeerCaller:
    """One call."""

    reactor: Reactor
    pool: ThreadPool
    calls: IncomingCalls[Any]
    observer: Observer | None
    address: str
    body: bytes
    type: MessageType
    headers: Headers | None
    timeout: float | None
    method: Method[Any, Any] | None

    def call_blocking(self) -> Any:
        completed = threading.Event()
        with self._run_call(None, completed.set) as call:
            self.pool.wait_for_event(completed)
        return self._get_result(call)

    async def call_async(self) -> Any:
        is_own_loop = self.pool.is_loop_thread
        reactor = self.reactor if is_own_loop else create_reactor()
        changed = WaitQueue(reactor)
        wake = (
            changed.wake_all
            if is_own_loop
            else partial(reactor.call_soon_threadsafe, changed.wake_all)
        )
        try:
            if reactor.check_cancelled is not None:
                await reactor.check_cancelled()
            with self._run_call(reactor, wake) as call:
                if call.result is not None:
                    await reactor.checkpoint()
                while call.result is None and not self.pool.is_stopped:
                    await changed.wait(inf if is_own_loop else reactor.now() + STOP_POLL_INTERVAL)
        finally:
            if not is_own_loop:
                reactor.close()
        return self._get_result(call)

    @contextmanager
    def _run_call(self, reactor: Reactor | None, wake: Callable[[], object]) -> Iterator[PeerCall]:
        timeout = inf if self.timeout is None else validate_duration("timeout", self.timeout)
        timeout = timeout if reactor is None else reactor.limit_timeout(timeout)
        now, table, observer = self.reactor.now(), self.calls.peer_calls, self.observer
        call = PeerCall(self.type, None, self.body, 0, now + timeout)
        if table is None:
            call.result = RemoteError(ErrorCode.UNKNOWN_TYPE, _UNSUPPORTED_MESSAGE)
            call.result.request_id = 0  # So that it is not taken for the handler's own error.
            yield call
            return
        observed = ObservedRequest(
            "client", self.address, 0, self.type, dict(self.headers or {}), now, is_peer_call=True
        )
        if observer is not None:
            notify_observer(observer.request_started, observed)
        try:
            call.headers, call.size = self.calls.prepare_frame(
                "request", self.type, observed.headers, self.body
            )
            call.on_complete = wake
            self.pool.call_in_loop(table.start_call, call)
            yield call
        finally:
            if call.result is None:
                self.pool.call_in_loop(table.cancel_call, call)
            if observer is not None:
                observed.id, outcome = (
                    call.id,
                    call.result or RequestCancelled("it was not completed"),
                )
                notify_observer(observer.request_ended, observed, outcome, self.reactor.now() - now)

    def _get_result(self, call: PeerCall) -> Any:
        result, method = call.result or ConnectionLost("the server has stopped"), self.method
        if isinstance(result, Message):
            return result if method is None else method.decode_reply(result)
        call.result = None  # A cycle through the traceback would retain the body.
        try:
            raise (
                method.convert_error(result)
                if method and isinstance(result, RemoteError)
                else result
            )
        finally:
            del result
