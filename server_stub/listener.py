"""Accepting byte-stream connections, and each one's life from its handshake to its cleanup."""

import socket
import ssl
from contextvars import Context, copy_context
from typing import Final

from pipeclient.errors import ConnectFailed, ConnectionLost, ErrorCode, PipeError, RemoteError
from pipeclient.protocol.connection import Connection, State, TrafficCounters
from pipeclient.protocol.handshake import Side
from pipeclient.protocol.interfaces import Transport
from pipeclient.reactor.address import Address
from pipeclient.reactor.connecting import wrap_socket
from pipeclient.reactor.interface import Task
from pipeclient.reactor.tls import TlsTransport
from pipeclient.reactor.waiting import WaitQueue
from pipeclient.redaction import make_error, redact
from pipeclient.wire.frames import WireFormat

from .binding import format_peer_address
from .config import log
from .hooks import notify_server_observer, run_on_connect
from .session import Session
from .state import ServerState

HANDSHAKE_TIMEOUT: Final = 10.0
_ACCEPT_BATCH_SIZE: Final = 64
_ACCEPT_RETRY_DELAY: Final = 0.1


class Listener:
    """The connections of one listening socket, or the one connection of a `serve`."""

    def __init__(self, state: ServerState, wire: WireFormat) -> None:
        self._state = state
        self._wire = wire
        self._context = copy_context()
        self._connections: dict[_ServerConnection, None] = {}
        self._socket: socket.socket | None = None
        self._is_failing = False

    @property
    def is_finished(self) -> bool:
        return not self._connections

    def add_connection(
        self, transport: Transport, address: str, tls: ssl.SSLContext | None = None
    ) -> None:
        shared = self._state, self._context, self._wire, self._connections
        _ServerConnection(*shared, transport, address, tls)

    def start_accepting(
        self, sock: socket.socket, address: Address, tls: ssl.SSLContext | None
    ) -> None:
        """No error ends this: each is one client's, or is temporary."""
        reactor, self._socket = self._state.reactor, sock

        def resume_accepting() -> None:
            if self._socket is not None:
                reactor.set_reader(sock, accept_connections)

        def accept_connections() -> None:
            try:
                for _ in range(_ACCEPT_BATCH_SIZE):
                    accepted, source = sock.accept()
                    self._is_failing = False
                    transport = wrap_socket(reactor, accepted)
                    self.add_connection(transport, format_peer_address(address, source), tls)
            except BlockingIOError, ConnectionAbortedError:
                pass
            except OSError as error:
                if not self._is_failing:
                    log.warning("cannot accept on %s for now: %s", address, error)
                self._is_failing = True
                reactor.set_reader(sock, None)
                reactor.call_at(reactor.now() + _ACCEPT_RETRY_DELAY, resume_accepting)

        resume_accepting()

    def start_shutdown(self) -> None:
        self._stop_accepting()
        for connection in list(self._connections):
            connection.start_shutdown()

    def abort(self) -> None:
        self._stop_accepting()
        for connection in list(self._connections):
            connection.abort()

    def _stop_accepting(self) -> None:
        sock, self._socket = self._socket, None
        if sock is not None:
            self._state.reactor.close_socket(sock)


class _ServerConnection:
    """It is in `registry` until it has closed and its work has ended. An open one has no task."""

    def __init__(
        self,
        state: ServerState,
        context: Context,
        wire: WireFormat,
        registry: dict[_ServerConnection, None],
        transport: Transport,
        address: str,
        tls: ssl.SSLContext | None,
    ) -> None:
        config, reactor = state.config, state.reactor
        self._state, self._context, self._wire, self._registry = state, context, wire, registry
        self._transport, self._address, self._tls = transport, address, tls
        self._has_capacity = config.connection_count < config.max_connections
        config.connection_count += self._has_capacity  # One that is being refused takes none.
        self._connection = Connection(
            Side.SERVER, wire, config.limits, reactor, TrafficCounters(), self._handle_change
        )
        self._session: Session | None = None  # Set once the client is admitted.
        self._changed = WaitQueue(reactor)
        self._task: Task | None = reactor.spawn(
            self._open_connection, context, config.on_connect is not None
        )
        registry[self] = None

    def start_shutdown(self) -> None:
        if self._session is None:
            self.abort()
        else:
            self._session.calls.start_shutdown()

    def abort(self) -> None:
        if self._task is not None:
            self._task.cancel()
        if self._session is not None:
            self._session.abort()
        if self._connection.state is State.CONNECTING:
            self._transport.close()
        self._connection.abort(ConnectionLost("the connection was closed"))

    async def _open_connection(self, task: Task) -> None:
        reactor = self._state.reactor
        timer = reactor.call_at(reactor.now() + HANDSHAKE_TIMEOUT, self.abort)
        failure: PipeError | None = None
        try:
            await self._perform_handshake(task)
        except BaseException as error:
            if isinstance(error, Exception):
                log.info("%s did not finish its handshake: %s", self._address, redact(error))
                failure = make_error(ConnectFailed, t"the handshake failed: {error}")
                failure.__cause__ = error.with_traceback(None)
            self.abort()
        timer.cancel()
        if self._session is None and (observer := self._state.config.observer) is not None:
            notify_server_observer(
                observer.connect_failed, self._address, failure or self._connection.error
            )
        self._task = None
        self._handle_change()

    async def _perform_handshake(self, task: Task) -> None:
        state, connection, wire = self._state, self._connection, self._wire
        config, certificate, decorator = state.config, None, None
        if task.is_cancelled:
            return
        if self._tls is not None:
            self._transport = TlsTransport(state.reactor, self._transport, self._tls, None)
            certificate = await self._transport.perform_handshake()
        if config.faults is not None:
            decorator = config.faults.create_decorator(state.reactor, wire, config.routes)
            self._transport = decorator.wrap_transport(self._transport)
        if task.is_cancelled:
            return
        self._transport.start(connection)
        if not self._has_capacity:
            self._reject_client(
                RemoteError(ErrorCode.OVERLOADED, "the server has too many connections")
            )
            return
        await self._changed.wait_until(lambda: connection.state in (State.READY, State.CLOSED))
        if connection.state is State.CLOSED:
            log.info("%s did not finish its handshake: %s", self._address, connection.error)
            return
        details = self._address, connection.peer_hello, certificate
        session = Session(state, self._context, connection.wire, connection, decorator, *details)
        connection.set_listener(session.listener)
        refusal = await run_on_connect(session, config, task)
        if task.is_cancelled:
            return
        if refusal is not None:
            self._reject_client(refusal)
            return
        self._session = session
        session.report_connected()
        connection.open()

    def _reject_client(self, error: RemoteError) -> None:
        log.info("refused %s: %s", self._address, error)
        self._connection.reject_handshake(error, error.code, error.message)

    def _handle_change(self) -> None:
        self._changed.wake_all()
        if self._connection.state is not State.CLOSED or self._task is not None:
            return
        if self._session is None:
            self._unregister_connection()
        else:
            self._warn_of_discarded_input()
            self._session.start_cleanup(self._unregister_connection)

    def _warn_of_discarded_input(self) -> None:
        """A format without ERROR frames cannot tell the client."""
        size, routes = self._connection.discarded_size, self._state.config.routes.values()
        if not size or self._wire.capabilities.has_error_frames:
            return
        if self._wire.notify_id is not None or any(route.is_one_way for route in routes):
            text = "discarded up to %d bytes from %s at close, which may include one-way messages"
            log.warning(text, size, self._address)

    def _unregister_connection(self) -> None:
        del self._registry[self]
        self._state.config.connection_count -= self._has_capacity
        self._state.changed.wake_all()
