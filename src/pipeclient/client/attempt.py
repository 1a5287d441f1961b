"""One connection attempt, over all the addresses of a server's name."""

import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any, Final
lazy import ssl

from ..errors import ConnectFailed, ConnectionLost, ErrorCode, ProtocolError, RemoteError
from ..protocol.connection import Connection
from ..protocol.interfaces import Timer, Transport
from ..protocol.outgoing import OutgoingCalls
from ..reactor.connecting import Connector
from ..reactor.interface import Reactor, Task
from ..redaction import make_error

CONNECT_STEP: Final = "the connection attempt"
HELLO_STEP: Final = "the wait for its HELLO"
# The most seconds for which a stalled handshake delays the next address.
_MAX_ADDRESS_DELAY: Final = 5.0
_TRANSIENT_ERROR_CODES: Final = (ErrorCode.INTERNAL, ErrorCode.OVERLOADED, ErrorCode.SHUTTING_DOWN)


@dataclass(eq=False)
class Handshake:
    """The steps from connecting to `on_connect`, for the first remaining address that accepts."""

    step: str = CONNECT_STEP
    task: Task | None = None
    socket_address: Any = None
    connection: Connection | None = None

    def cancel(self) -> None:
        if self.task is not None:
            self.task.cancel()
        if self.connection is not None:
            self.connection.abort(ConnectionLost(f"{self.step} did not finish"))

    def check_cancelled(self) -> None:
        if self.task is not None and self.task.is_cancelled:  # User code has suppressed that.
            raise ConnectionLost("the connection attempt was cancelled")


class ConnectionAttempt:
    """Starts the next handshake when the latest fails or uses up its share of `timeout`.

    A slow handshake goes on meanwhile, so it has all of `timeout`. The first to finish wins.
    `on_failure` gets None if the event loop has cancelled the attempt.
    """

    def __init__(
        self,
        reactor: Reactor,
        connector: Connector,
        address: str,
        timeout: float,
        run_handshake: Callable[[Handshake], Awaitable[OutgoingCalls]],
        on_success: Callable[[OutgoingCalls, Any], None],
        on_failure: Callable[[ConnectFailed | None], None],
    ) -> None:
        self._reactor = reactor
        self._connector = connector
        self._address = address
        self._timeout = timeout
        self._run_handshake = run_handshake
        self._on_success = on_success
        self._on_failure = on_failure
        self._deadline = reactor.now() + timeout
        self._handshakes: list[Handshake] = []
        self._errors: list[ConnectFailed] = []
        self._timers: list[Timer] = []

    def start(self) -> None:
        self._connector.reset_candidates()
        self._start_handshake()
        if self._deadline < inf:
            self._timers.append(self._reactor.call_at(self._deadline, self._handle_timeout))

    def cancel(self) -> None:
        while self._timers:
            self._timers.pop().cancel()
        while self._handshakes:
            self._handshakes.pop().cancel()

    async def open_transport(self, handshake: Handshake, tls: ssl.SSLContext | None) -> Transport:
        def handle_connected(socket_address: Any) -> None:
            handshake.socket_address = socket_address
            if candidate_count := len(self._connector.candidates):
                now = self._reactor.now()
                delay = min((self._deadline - now) / (candidate_count + 1), _MAX_ADDRESS_DELAY)
                start_next = partial(self._start_next_handshake, handshake)
                self._timers.append(self._reactor.call_at(now + delay, start_next))

        transport = await self._connector.open_transport(tls, handle_connected)
        try:
            handshake.check_cancelled()
        except ConnectionLost:
            transport.close()
            raise
        return transport

    def _start_handshake(self) -> None:
        self._latest = handshake = Handshake()
        self._handshakes.append(handshake)
        handshake.task = self._reactor.spawn(partial(self._run_task, handshake))

    def _start_next_handshake(self, previous: Handshake) -> None:
        if previous is self._latest and previous.socket_address and self._connector.candidates:
            self._start_handshake()

    async def _run_task(self, handshake: Handshake, task: Task) -> None:
        try:
            calls = await self._run_handshake(handshake)
        except BaseException as error:
            if not task.is_cancelled:
                handshake.task = None
                if isinstance(error, Exception) or self._reactor.is_threaded:
                    self._handle_error(handshake, error)
                    return
                self.cancel()  # The end of `asyncio.run` has cancelled the task.
                self._on_failure(None)
            if not isinstance(error, Exception):
                raise
        else:
            if not task.is_cancelled:
                self._handshakes.remove(handshake)
                self.cancel()
                self._on_success(calls, handshake.socket_address)

    def _handle_error(self, handshake: Handshake, cause: BaseException) -> None:
        template = t"cannot connect to {self._address}: {cause}"
        is_eof = isinstance(cause, ConnectionLost) and handshake.step == HELLO_STEP
        if is_eof and self._address.startswith("tcp:"):
            # OpenSSL closes the connection without an alert.
            template += t"; if the port speaks TLS, use tls://"
        error = make_error(ConnectFailed, template)
        error.__cause__ = cause
        self._handshakes.remove(handshake)
        # An address that accepted the connection explains more than those that did not.
        if handshake.socket_address or not (self._errors or self._handshakes):
            self._errors.append(error)
        self._start_next_handshake(handshake)
        is_last = not self._handshakes
        handshake.cancel()
        if is_last:
            self._fail_attempt()

    def _handle_timeout(self) -> None:
        text = f"{self._handshakes[0].step} timed out after {self._timeout:g} s"
        if self._handshakes[0].socket_address or not self._errors:
            self._errors.append(ConnectFailed(f"cannot connect to {self._address}: {text}"))
        self._fail_attempt()

    def _fail_attempt(self) -> None:
        self.cancel()
        # It is a refusal only if no address that accepted the connection may yet recover.
        self._on_failure(min(self._errors, key=is_permanent_error))


def is_dropped_handshake(error: BaseException, address: str) -> bool:
    """Whether a listener accepted the connection, and ended it without giving a reason."""
    while error.__cause__ is not None:
        error = error.__cause__
    kinds = ConnectionLost | ConnectionResetError | BrokenPipeError | ssl.SSLEOFError
    return address.startswith(("tcp:", "tls:", "unix:")) and isinstance(error, kinds)


def is_permanent_error(error: BaseException | None) -> bool:
    while error is not None:
        if isinstance(error, RemoteError):
            return error.code not in _TRANSIENT_ERROR_CODES
        if isinstance(error, ProtocolError):
            return True
        if "ssl" in sys.modules and isinstance(error, ssl.SSLError):  # No descriptor may be free.
            return not isinstance(
                error, ssl.SSLEOFError | ssl.SSLSyscallError | ssl.SSLZeroReturnError
            )
        error = error.__cause__
    return False
