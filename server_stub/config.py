"""What a server's sessions have in common, and the seam at which faults are injected."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, MutableMapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

from pipeclient.errors import RemoteError
from pipeclient.limits import Limits
from pipeclient.message import Message, MessageType, format_type
from pipeclient.observer import Observer, status_of
from pipeclient.protocol.connection import FrameListener, FrameWriter
from pipeclient.protocol.interfaces import Transport
from pipeclient.reactor.interface import Reactor
from pipeclient.wire.frames import WireFormat
lazy from pipeclient.wire.codec import CodecFactory
lazy from pipeclient.wire.layout import Layout

from .health import Health
from .interceptors import Interceptor
from .peer import Peer
from .request import Request, RequestOwner
from .routes import Order, Route

log = logging.getLogger("server_stub")


class ConnectionDecorator(FrameListener, FrameWriter, Protocol):
    """Stands between one client's calls and their writer, and is each to the other."""

    def wrap_transport(self, transport: Transport) -> Transport: ...
    def attach_session(self, session: RequestOwner, peer: Peer, writer: FrameWriter) -> None: ...


class FaultSource(ABC):
    @abstractmethod
    def register_listener(
        self, is_datagram: bool, has_errors: bool
    ) -> AbstractContextManager[None]:
        """Return a block that lasts as long as a listener. Raise if a fault cannot apply there."""

    @abstractmethod
    def create_decorator(
        self, reactor: Reactor, wire: WireFormat, routes: MutableMapping[MessageType, Route]
    ) -> ConnectionDecorator: ...


@dataclass(kw_only=True)
class ServerConfig:
    """`connection_count` includes those that are opening, or closed with work still running."""

    layout: Layout | None
    codec: CodecFactory | None
    limits: Limits
    thread_count: int
    max_connections: int
    max_memory: int
    grace: float
    on_connect: Callable[[Peer], object] | None
    on_disconnect: Callable[[Peer], object] | None
    error_reply: Callable[[Request, RemoteError], Message | bytes] | None
    observer: Observer | None
    faults: FaultSource | None
    order: Order[Request]
    interceptors: tuple[Interceptor, ...]
    on_crash: Callable[[str, BaseException], None] | None = None
    routes: MutableMapping[MessageType, Route] = field(default_factory=dict)
    peers: dict[Peer, None] = field(default_factory=dict)
    health: Health = field(default_factory=Health)
    connection_count: int = 0
    _notification_error_count: int = 0

    def log_notification_error(self, request: Request, error: RemoteError) -> None:
        """Warn at powers of two, so that no client floods the log."""
        self._notification_error_count = count = self._notification_error_count + 1
        level = logging.INFO if count & (count - 1) else logging.WARNING
        type = format_type(request.type) if isinstance(request.type, str) else request.type
        text = "a one-way message of type %s failed (%d so far): %s"
        log.log(level, text, type, count, status_of(error))

    def report_exception(self, source: str, error: BaseException) -> None:
        """User code has raised. This may be called on any thread."""
        log.error("%s failed", source, exc_info=error)
        if self.on_crash is not None:
            self.on_crash(source, error)
