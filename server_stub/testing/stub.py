"""`Stub`: a server on a thread of its own, controlled from a test."""

import ssl
import threading
import time
from collections import ChainMap
from collections.abc import Buffer, Callable, MutableMapping
from concurrent.futures import Future
from contextlib import AbstractContextManager
from functools import partial
from types import TracebackType
from typing import Any, Final, Self, overload
from weakref import WeakKeyDictionary

from pipeclient.errors import RemoteError
from pipeclient.message import UNSET_TYPE, Headers, Message, MessageType, convert_to_bytes
from pipeclient.reactor.interface import Reactor, Task
from pipeclient.reactor.selection import BackendName, load_backend
from pipeclient.typed import (
    BaseMethod,
    BidiStreamMethod,
    ClientStreamMethod,
    Method,
    ServerStreamMethod,
)
from pipeclient.wire.frames import WireFormat

from ..config import FaultSource
from ..interceptors import intercept_route
from ..peer import Peer
from ..reference_routes import reference
from ..request import Request
from ..routes import Route
from ..runner import ServerRunner
from ..server import Server
from .answers import create_stubbed_route
from .faults import Faults
from .injector import FaultInjector
from .recorder import RequestRecorder, yield_to_scheduler
from .type_selector import TypeSelector, get_message_type, resolve_type_filter

type Answer = Buffer | Message | RemoteError

# How long after the last arrival a handler on a thread may take to show that it fails.
_THREAD_TIMEOUT: Final = 0.25


class _RecordingFaults(FaultSource):
    """Adds recording to a `Faults`, which other servers may share."""

    def __init__(self, faults: Faults, recorder: RequestRecorder) -> None:
        self._faults = faults
        self._recorder = recorder
        self.injectors = WeakKeyDictionary[FaultInjector, None]()

    def register_listener(
        self, is_datagram: bool, has_errors: bool
    ) -> AbstractContextManager[None]:
        return self._faults.register_listener(is_datagram, has_errors)

    def create_decorator(
        self, reactor: Reactor, wire: WireFormat, routes: MutableMapping[MessageType, Route]
    ) -> FaultInjector:
        injector = self._faults.create_decorator(reactor, wire, routes)
        injector.on_request = self._recorder.record_request
        self.injectors[injector] = None
        return injector


class Stub:
    """Serves for a `with` block, in plain, asyncio and trio tests alike.

    Leaving the block stops it at once, and raises the exception of a handler that has crashed.

    Args:
        server: Whose routes to serve; by default the reference routes. It is not changed.
        address: Where to listen; by default on a free TCP port of the loopback interface.
        tls: The context for a `tls://` address.
        faults: By default the server's own, or else a new `Faults()`.
        backend: The event loop of its thread, on which async handlers run.
    """

    def __init__(
        self,
        server: Server | None = None,
        address: str = "tcp://127.0.0.1:0",
        *,
        tls: ssl.SSLContext | None = None,
        faults: Faults | None = None,
        backend: BackendName = "trio",
    ) -> None:
        server = reference() if server is None else server
        if not isinstance(server, Server):
            raise TypeError(f"a stub runs a server_stub.Server, not {server!r:.60}")
        load_backend(backend)
        own_faults = server.config.faults
        #: The rules by which it misbehaves.
        self.faults: Faults = faults or (own_faults if isinstance(own_faults, Faults) else Faults())
        self._recorder = RequestRecorder()
        self._recording_faults = _RecordingFaults(self.faults, self._recorder)
        self._stubbed_routes: dict[MessageType, Route] = {}
        self._own_routes = server.config.routes
        self._server = server.copy_with_config(
            routes=ChainMap(self._stubbed_routes, self._own_routes),
            faults=self._recording_faults,
            on_crash=self._recorder.record_crash,
        )
        self._requested_address = address
        self._bound_address: str | None = None
        self._tls = tls
        self._backend = backend
        self._thread: threading.Thread | None = None
        self._runner: ServerRunner

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        __tracebackhide__ = True
        try:
            self._wait_for_threads()
        finally:
            self.stop()
        if not isinstance(error, KeyboardInterrupt):
            self.check()

    @property
    def address(self) -> str:
        """The bound address, which stays the same across `stop` and `start`."""
        if self._bound_address is None:
            raise RuntimeError("the stub has no address until it starts: use `with Stub() as stub`")
        return self._bound_address

    @property
    def requests(self) -> list[Request]:
        """A new list of the requests and one-way messages so far, in order of arrival."""
        return self._recorder.get_requests()

    @overload
    def reply[ReplyT](
        self,
        type: Method[Any, ReplyT] | ClientStreamMethod[Any, ReplyT],
        answer: ReplyT | Message | RemoteError,
    ) -> None: ...
    @overload
    def reply[ReplyT](
        self,
        type: ServerStreamMethod[Any, ReplyT] | BidiStreamMethod[Any, ReplyT],
        answer: list[ReplyT] | list[ReplyT | Message | RemoteError] | RemoteError,
    ) -> None: ...
    @overload
    def reply(
        self, type: MessageType, answer: Answer | list[Answer], *, request_stream: bool = False
    ) -> None: ...
    def reply(self, type: TypeSelector, answer: object, *, request_stream: bool = False) -> None:
        """From now on, give requests of `type` this answer, in place of any handler's.

        With a typed method, answers are values of its reply type. Otherwise a list is streamed,
        and so is a lone answer in place of a handler that streams. `request_stream` makes it an
        upload route, which a method or the replaced route implies.
        """
        method, type = type if isinstance(type, BaseMethod) else None, get_message_type(type)
        self._server.validate_message_type(
            type, "reply takes a message type first, as in reply(7, body)"
        )
        route = create_stubbed_route(
            answer, method, self._own_routes.get(type), request_stream, self._recorder.record_upload
        )
        route = intercept_route(route, self._server.config.interceptors)
        # On the loop, so that a request which has been recorded keeps the answer that it had.
        self._call_in_loop(lambda: self._stubbed_routes.update({type: route}))

    @overload
    def get_uploads[RequestT](self, type: BaseMethod[RequestT, Any]) -> list[list[RequestT]]: ...
    @overload
    def get_uploads(self, type: MessageType) -> list[list[Message]]: ...
    def get_uploads(self, type: TypeSelector) -> list[list[Any]]:
        """Return the items of each complete upload that `reply` has answered, in order of ending.

        With a typed method, they are decoded.
        """
        uploads = self._recorder.get_uploads(resolve_type_filter(type))
        if isinstance(type, BaseMethod):
            return [list(map(type.decode_request, items)) for items in uploads]
        return uploads

    def wait_for(
        self, count: int, type: TypeSelector | None = None, timeout: float = 5
    ) -> list[Request]:
        """Block until `count` requests, of `type` if given, have arrived in all; return them.

        Raises `TimeoutError`, which lists what did arrive. Async tests use `arrived`.
        """
        __tracebackhide__ = True
        return self._recorder.wait_blocking(count, resolve_type_filter(type), timeout)

    async def arrived(
        self, count: int, type: TypeSelector | None = None, timeout: float = 5
    ) -> list[Request]:
        """`wait_for`, for tests on trio or asyncio."""
        __tracebackhide__ = True
        return await self._recorder.wait_async(count, resolve_type_filter(type), timeout)

    def push(
        self,
        body: Buffer | Message,
        *,
        type: TypeSelector = UNSET_TYPE,
        headers: Headers | None = None,
    ) -> None:
        """Send a message to every client that is connected."""
        message = body if isinstance(body, Message) else convert_to_bytes(body)
        type = get_message_type(type)
        self._for_each_peer(lambda _, peer: peer.push(message, type=type, headers=headers))

    def drop_connections(self) -> None:
        """Reset every connection, and go on listening."""
        if self.address.startswith("udp://"):
            raise ValueError("UDP has no connections to drop: use faults.drop() or stop()")
        self._for_each_peer(lambda injector, _: injector.reset())

    def check(self) -> None:
        """Raise the first exception that has crashed a handler since the last check, if any."""
        __tracebackhide__ = True
        self._wait_for_threads()
        self._recorder.raise_crash()

    def start(self) -> None:
        """Listen, on the same address as before if it has been stopped."""
        if self._thread is not None:
            raise RuntimeError("the stub is already running")
        bound: Future[str] = Future()
        address = self._bound_address or self._requested_address
        self._runner = ServerRunner(
            self._server, address, self._tls, self._backend, bound.set_result
        )
        thread = threading.Thread(target=self._run_server, args=[bound], name="stub", daemon=True)
        thread.start()
        if bound.exception() is not None:
            thread.join()
        self._bound_address = bound.result()
        self._thread = thread

    def stop(self, graceful: bool = False) -> None:
        """Close the listener and its connections: at once, or after the work it has accepted."""
        if self._thread is threading.current_thread():
            raise RuntimeError("a handler cannot wait for its own stub to stop")
        if self._thread is not None:
            self._runner.stop(graceful)
            self._thread.join()
            self._thread = None

    def _wait_for_threads(self) -> None:
        """Otherwise a test that ends as a one-way message arrives would miss a failed assertion."""

        def has_thread_handler() -> bool:
            tables = {request.session.calls for request in self.requests}
            requests = (request for table in tables for request in table.calls.values())
            return any(
                request.route.is_blocking and not request.route.is_stream for request in requests
            )

        deadline = self._recorder.last_arrival_time + _THREAD_TIMEOUT
        while self._is_other_thread() and time.monotonic() < deadline:
            if not self._call_in_loop(has_thread_handler):
                return
            time.sleep(0.001)

    def _is_other_thread(self) -> bool:
        thread = self._thread
        return thread is not None and thread is not threading.current_thread() and thread.is_alive()

    def _for_each_peer(self, action: Callable[[FaultInjector, Peer], None]) -> None:
        def apply_action() -> None:
            for injector in list(self._recording_faults.injectors):
                if injector.peer is not None and injector.peer in self._server.config.peers:
                    action(injector, injector.peer)

        self._call_in_loop(apply_action)

    def _call_in_loop[T](self, function: Callable[[], T]) -> T:
        if not self._is_other_thread():
            return function()
        result: Future[T] = Future()
        reactor = self._runner.reactor

        async def call_function(_: Task) -> None:
            # Under a layout there is no HELLO, so a client is connected before it is accepted.
            await yield_to_scheduler(reactor)
            try:
                result.set_result(function())
            except Exception as error:
                result.set_exception(error)

        reactor.call_soon_threadsafe(partial(reactor.spawn, call_function))
        return result.result()

    def _run_server(self, bound: Future[str]) -> None:
        try:
            self._runner.run()
        except BaseException as error:
            if bound.done():
                self._recorder.record_crash("its own loop", error)
            else:
                bound.set_exception(error)
