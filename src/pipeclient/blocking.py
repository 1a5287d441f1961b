"""The client for threaded programs, which have no event loop."""

import copy
import dataclasses
import sys
import threading
import traceback
import weakref
from collections.abc import Buffer, Callable, Coroutine, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, Concatenate, Final, Literal, Self, Unpack, cast, overload
lazy from concurrent.futures import Future

from .client.blocking_streams import (
    BlockingDuplexStream,
    BlockingIterator,
    BlockingTypedStream,
)
from .client.client import NO_REQUEST, get_stream_block, resolve_method
from .client.client import Client as _CoreClient
from .client.lifecycle import Addresses, Lifecycle, resolve_lazy_imports
from .client.options import (
    CLIENT_TIMEOUT,
    MAX_CONCURRENCY,
    InvokeOptions,
    RequestOptions,
    SharedOptions,
    create_config,
)
from .errors import ClientClosed, ConnectFailed
from .message import UNSET_TYPE, Headers, Message, MessageType, convert_to_bytes
from .observer import notify_observer
from .redaction import make_error
lazy from .client.core import Binding, ClientCore, Statistics
lazy from .client.dispatcher import create_closed_error
lazy from .client.futures import DoneCallbacks, ReplyFuture
lazy from .protocol.send_queue import CallResult
lazy from .reactor.signals import call_uninterrupted
lazy from .reactor.thread_backend import ReentrantCallError, ThreadReactor
lazy from .typed import BidiStreamMethod, ClientStreamMethod, Method, ServerStreamMethod

__all__ = ["Client"]

_SELF_CONTAINED_METHODS: Final = ("call", "invoke", "invoke_many", "call_many", "notify")


class _ThreadLifecycle(Lifecycle):
    """Keeps one core, which is replaced after a failure to open, a close or a fork."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._lock = threading.RLock()
        self._is_starting = self.is_exiting = False

    def clone(self) -> _ThreadLifecycle:
        clone = copy.copy(self)
        clone._lock, clone._is_starting = threading.RLock(), False
        clone.last_core = clone._first_error = None
        clone._config = dataclasses.replace(self._config, observer=None, on_push=None)
        return clone

    def get_core(self) -> ClientCore:
        return call_uninterrupted(self._get_core)

    def close_at_exit(self, core: ClientCore) -> None:
        self.is_closed = self.is_exiting = True
        _get_reactor(core).run(self.close_unattended, core, is_exiting=True)
        _get_reactor(core).join()

    def reset_after_fork(self) -> None:
        self._lock, self._is_starting = threading.RLock(), False
        for core in self.get_open_cores():
            core.is_closed = True
            _get_reactor(core).close_after_fork()

    def _get_core(self, _: object) -> ClientCore:
        with self._lock:
            if self._is_starting:
                raise ReentrantCallError("this code runs inside the client, which is opening")
            core = self.last_core
            is_ours = core is not None and not _get_reactor(core).is_inherited
            if core is not None and is_ours and (self.is_closed or not core.is_closed):
                return core
            if self.is_closed or sys.is_finalizing():
                raise create_closed_error()
            self._is_starting = True
            try:
                reactor = ThreadReactor()
            except OSError as error:
                raise make_error(ConnectFailed, t"cannot start the client: {error}") from error
            else:
                return reactor.call_locked(self._start_core, reactor)
            finally:
                self._is_starting = False

    def _start_core(self, reactor: ThreadReactor) -> ClientCore:
        try:
            reactor.start()
        except RuntimeError as error:  # No thread is available.
            raise make_error(ConnectFailed, t"cannot start the client: {error}") from error
        try:
            core = self.create_core(reactor)
        except BaseException:
            reactor.close()
            raise
        if (cause := reactor.thread_error) is not None:
            failure = make_error(ConnectFailed, t"cannot start the client: {cause}")
            core.abort(failure)
            raise failure from cause
        if self.is_closed:  # Another thread's `close` came too early to find this core.
            core.abort()
        return core

    def _handle_closed(
        self, core: ClientCore, log_callbacks: Callable[[Any], None], callbacks: list[Any]
    ) -> None:
        of_futures = [each for each in callbacks if isinstance(each, DoneCallbacks)]
        others = [each for each in callbacks if not isinstance(each, DoneCallbacks)]
        super()._handle_closed(core, log_callbacks, others)
        if of_futures and not self.is_exiting:
            threading.Thread(target=_run_each, args=[of_futures], daemon=False).start()


def _make_blocking[**P, R](
    method: Callable[Concatenate[_CoreClient, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate[Client, P], R]:
    @wraps(method)
    def run_method(self: Client, /, *args: P.args, **options: P.kwargs) -> R:
        core, reactor, client = self._cached
        try:
            if core is None or core.is_closed:
                core, reactor, client = self._bind()
            return reactor.run(method, client, *args, **options)  # type: ignore[no-any-return]
        except ClientClosed:
            self._exit_daemon_thread()
            raise
        except ReentrantCallError:
            if method.__name__ not in _SELF_CONTAINED_METHODS or _is_in_observer():
                raise
        return self._run_reentrant(method.__name__, args, options)  # type: ignore[no-any-return]

    return run_method


class Client:
    """Pipelines the requests of any number of threads over one connection.

    It connects on entering a `with` block, or at first use. A list of addresses, or a plain
    function that returns one, makes a pool with `connections` to each server. The options are those
    of `pipeclient.connect`, and the request methods those of `pipeclient.Client`, without `await`.
    Ctrl-C acts as a cancellation. Callbacks are plain functions, run in order on a worker thread.
    """

    def __init__(
        self,
        address: Addresses,
        connections: int = 1,
        *,
        on_connect: Callable[[Client], object] | None = None,
        **options: Unpack[SharedOptions],
    ) -> None:
        resolve_lazy_imports(lambda: (Statistics, ThreadReactor, ReplyFuture, call_uninterrupted))
        resolve_lazy_imports(lambda: (create_closed_error, ReentrantCallError))
        config = create_config(Client.__init__, on_connect=on_connect, **options)
        lifecycle = _ThreadLifecycle(address, connections, config, _BoundClient)
        self._lifecycle: _ThreadLifecycle | None = lifecycle
        self._owner: Client | None = None  # Set in a client from `pick`, which closes nothing.
        self._key: bytes | None = None
        self._cached: tuple[ClientCore | None, Any, Any] = None, None, None
        weakref.finalize(self, lifecycle.close_dropped_client).atexit = False

    def __enter__(self) -> Self:
        if self._lifecycle is not None and self._owner is None:
            self._lifecycle.is_closed = False
            try:
                core, reactor, _ = self._bind()
                reactor.run(self._lifecycle.wait_open, core)
            except BaseException as error:
                if not isinstance(error, Exception):
                    self._close(is_graceful=False)
                raise
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._close(is_graceful=kind is None)

    def close(self) -> None:
        """Wait for what is pending, and close. Raises the first error that a callback had."""
        self._close(is_graceful=True)

    call = _make_blocking(_CoreClient.call)
    send = _make_blocking(_CoreClient.send)
    submit = _make_blocking(_CoreClient.submit)
    notify = _make_blocking(_CoreClient.notify)
    drain = _make_blocking(_CoreClient.drain)
    wait_connected = _make_blocking(_CoreClient.wait_connected)

    if TYPE_CHECKING:  # A decorator cannot carry overloads.

        @overload
        def call_many(
            self,
            bodies: Iterable[Buffer | Message],
            return_errors: Literal[False] = False,
            **options: Unpack[RequestOptions],
        ) -> list[Message]: ...

        @overload
        def call_many(
            self,
            bodies: Iterable[Buffer | Message],
            return_errors: bool,
            **options: Unpack[RequestOptions],
        ) -> list[Message | Exception]: ...

        def call_many(self, *args: Any, **options: Any) -> Any: ...

        @overload
        def map[Item](
            self,
            items: Iterable[Item],
            request: Callable[[Item], Buffer | Message] | None = None,
            concurrency: int = MAX_CONCURRENCY,
            ordered: bool = True,
            return_errors: Literal[False] = False,
            **options: Unpack[RequestOptions],
        ) -> AbstractContextManager[Iterator[tuple[Item, Message]]]: ...

        @overload
        def map[Item](
            self,
            items: Iterable[Item],
            request: Callable[[Item], Buffer | Message] | None = None,
            concurrency: int = MAX_CONCURRENCY,
            ordered: bool = True,
            return_errors: bool = False,
            **options: Unpack[RequestOptions],
        ) -> AbstractContextManager[Iterator[tuple[Item, Message | Exception]]]: ...

        def map(self, *args: Any, **options: Any) -> Any: ...

        def stream(
            self, body: Buffer, **options: Unpack[RequestOptions]
        ) -> AbstractContextManager[Iterator[Message]]: ...

        def open_stream(
            self, body: Buffer = b"", **options: Unpack[RequestOptions]
        ) -> AbstractContextManager[BlockingDuplexStream]: ...

        @overload
        def invoke[RequestT, ReplyT](
            self,
            method: Method[RequestT, ReplyT],
            request: RequestT,
            **options: Unpack[InvokeOptions],
        ) -> ReplyT: ...
        @overload
        def invoke[RequestT, ReplyT](
            self,
            method: ClientStreamMethod[RequestT, ReplyT],
            request: Iterable[RequestT],
            **options: Unpack[InvokeOptions],
        ) -> ReplyT: ...
        def invoke(self, *args: Any, **options: Any) -> Any: ...

        @overload
        def invoke_many[RequestT, ReplyT](
            self,
            method: Method[RequestT, ReplyT],
            requests: Iterable[RequestT],
            return_errors: Literal[False] = False,
            **options: Unpack[InvokeOptions],
        ) -> list[ReplyT]: ...
        @overload
        def invoke_many[RequestT, ReplyT](
            self,
            method: Method[RequestT, ReplyT],
            requests: Iterable[RequestT],
            return_errors: bool,
            **options: Unpack[InvokeOptions],
        ) -> list[ReplyT | Exception]: ...
        def invoke_many(self, *args: Any, **options: Any) -> Any: ...

    else:
        call_many = _make_blocking(_CoreClient.call_many)
        invoke = _make_blocking(_CoreClient.invoke)
        invoke_many = _make_blocking(_CoreClient.invoke_many)

        @wraps(_CoreClient.map)
        def map(self, *args, **options):
            return self._enter_block(_CoreClient.map, args, options)

        @wraps(_CoreClient.stream)
        def stream(self, *args, **options):
            return self._enter_block(_CoreClient.stream, args, options)

        @wraps(_CoreClient.open_stream)
        def open_stream(self, *args, **options):
            return self._enter_block(_CoreClient.open_stream, args, options, BlockingDuplexStream)

    @overload
    def invoke_stream[RequestT, ReplyT](
        self,
        method: ServerStreamMethod[RequestT, ReplyT],
        request: RequestT,
        **options: Unpack[InvokeOptions],
    ) -> AbstractContextManager[Iterator[ReplyT]]: ...
    @overload
    def invoke_stream[RequestT, ReplyT](
        self, method: BidiStreamMethod[RequestT, ReplyT], **options: Unpack[InvokeOptions]
    ) -> AbstractContextManager[BlockingTypedStream[RequestT, ReplyT]]: ...
    @contextmanager
    def invoke_stream(
        self, method: Any, request: Any = NO_REQUEST, **options: Unpack[InvokeOptions]
    ) -> Iterator[Any]:
        """`stream` or `open_stream`, with the types of a streaming method."""
        classes = ServerStreamMethod, BidiStreamMethod
        method = resolve_method(self._bind()[2], method, "invoke_stream", *classes)
        with get_stream_block(self, method, request, **options) as stream:
            yield BlockingTypedStream(method, stream)

    def receive(self, id: int) -> Message:
        """Return the reply to a `send`, or raise its error, once.

        Ctrl-C only stops the waiting: the result can still be received.
        """
        core, reactor, _ = self._cached
        taken: list[CallResult] = []
        try:
            if core is None or core.is_closed:
                core, reactor, _ = self._bind()
            reactor.run(_take_result, core, id, taken)
            if isinstance(taken[0], Message):
                return taken[0]
            raise taken[0]
        except BaseException as error:
            if core is not None and taken and error is not taken[0]:  # A signal handler raised.
                reactor.call_locked(core.results.restore_result, id, taken[0])
            elif isinstance(error, ClientClosed):
                self._exit_daemon_thread()
            taken.clear()  # A cycle through the traceback would retain the error.
            raise

    def call_future(
        self,
        body: Buffer,
        *,
        type: MessageType = UNSET_TYPE,
        headers: Headers | None = None,
        timeout: float | None = CLIENT_TIMEOUT,
        idempotent: bool = False,
    ) -> Future[Message]:
        """Queue a request, and return a future of its reply. Cancelling that cancels the request.

        Waits while the window or the write buffer is full.
        """
        core, reactor, _ = self._bind()
        future = ReplyFuture(reactor, self._get_binding(core))
        reactor.run(future.start_call, (body, type, headers, timeout, idempotent))
        return future

    def pick(self, key: Buffer | str) -> Self:
        """Return a client whose requests all go over the pool's one connection that owns `key`.

        The owner is the same in every process, and changes only when it fails or comes back.
        """
        if self._lifecycle is None:
            raise TypeError("pick needs a pool, and this client is bound to one connection")
        handle = copy.copy(self)
        handle._set_key(self, self._lifecycle.encode_pool_key(key))
        return handle

    @wraps(_CoreClient.cancel)
    def cancel(self, id: int) -> None:
        if (core := self._find_core()) is not None:
            _get_reactor(core).call_or_defer(partial(core.cancel_request, id))

    @wraps(_CoreClient.statistics)
    def statistics(self) -> Statistics:
        core, lifecycle = self._find_core(), self._lifecycle
        if core is None or core.open_error is not None:
            return Statistics("closed" if lifecycle and lifecycle.is_closed else "connecting")
        return _get_reactor(core).call_locked(core.get_statistics)

    def _set_key(self, owner: Client, key: bytes) -> None:
        self._owner, self._key, self._cached = owner, key, (None, None, None)

    def _find_core(self) -> ClientCore | None:
        core = self._cached[0] if self._lifecycle is None else self._lifecycle.last_core
        return None if core is None or _get_reactor(core).is_inherited else core

    def _get_binding(self, core: ClientCore) -> Binding:
        return (core, core.select_queue) if self._key is None else core.bind_key(self._key)

    def _bind(self) -> tuple[ClientCore, ThreadReactor, _CoreClient]:
        core, reactor, client = self._cached
        if self._lifecycle is not None and (core is None or core.is_closed):
            core = self._lifecycle.get_core()
            reactor, client = _get_reactor(core), _CoreClient(self._get_binding(core))
            self._cached = core, reactor, client
        assert core is not None
        return core, reactor, client

    def _run_reentrant(self, name: str, args: Any, options: Any) -> Any:
        """Serve a finalizer that has interrupted the client's own work, and cannot wait for it."""
        core, lifecycle = self._find_core(), self._lifecycle
        if lifecycle is None or lifecycle.is_closed:
            raise create_closed_error()
        if name == "notify" and core and not (core.is_closed or core.dispatcher.is_opening):
            start = partial(core.dispatcher.start_notification, self._get_binding(core)[1])
            arguments = _get_notify_arguments(*args, **options)
            return _get_reactor(core).call_or_defer(partial(start, *arguments))
        client = copy.copy(self)
        client._lifecycle, client._owner = lifecycle.clone(), None
        client._cached = None, None, None
        with client:
            return getattr(client, name)(*args, **options)

    def _exit_daemon_thread(self) -> None:
        if self._lifecycle and self._lifecycle.is_exiting and threading.current_thread().daemon:
            raise SystemExit from None  # Ends it quietly, as the interpreter is about to.

    @contextmanager
    def _enter_block(
        self,
        method: Callable[..., Any],
        args: Any,
        options: Any,
        iterator_class: type[BlockingIterator] = BlockingIterator,
    ) -> Iterator[Any]:
        _, reactor, client = self._bind()
        block, iterators = method(client, *args, **options), list[BlockingIterator]()

        async def enter_block() -> None:
            iterators.append(iterator_class(reactor, await block.__aenter__()))

        async def exit_block() -> None:
            iterators.pop().discard_buffer()
            await block.__aexit__(None, None, None)

        def exit_once() -> None:
            if iterators and not reactor.is_inherited:
                try:
                    reactor.run(exit_block)
                except ReentrantCallError:  # The collector is closing an abandoned generator.
                    reactor.call_or_defer(partial(reactor.spawn, lambda _: exit_block()))

        try:
            reactor.run(enter_block)
            yield iterators[0]
            exit_once()
        finally:
            exit_once()  # Also if an interrupt has come just before the first.

    def _close(self, is_graceful: bool) -> None:
        lifecycle = self._lifecycle
        if lifecycle is None or self._owner is not None:
            return
        lifecycle.is_closed = True
        if (core := self._find_core()) is not None:
            reactor = _get_reactor(core)
            try:
                reactor.run(lifecycle.close_core, core, is_graceful)
            except ReentrantCallError:
                reactor.call_or_defer(partial(lifecycle.start_closing, core))
                return
            if core.is_closed:
                reactor.join()
        if is_graceful:
            lifecycle.raise_first_error()


class _BoundClient(Client):
    """What `on_connect` gets. It closes nothing."""

    def __init__(self, binding: Binding) -> None:
        self._lifecycle, self._binding = None, binding
        self._cached = binding[0], binding[0].reactor, _CoreClient(binding)

    def _get_binding(self, core: ClientCore) -> Binding:
        return self._binding


async def _take_result(core: ClientCore, id: int, taken: list[CallResult]) -> None:
    """Append to `taken`, since a deferred signal handler's error would discard a return value."""
    if core.budget.is_exhausted():
        await core.budget.yield_control()
    result = core.results.pop_result(id)
    taken.append(await core.results.wait_for_result(id) if result is None else result)


def _get_reactor(core: ClientCore) -> ThreadReactor:
    return cast(ThreadReactor, core.reactor)


def _get_notify_arguments(
    body: Buffer,
    *,
    type: MessageType = UNSET_TYPE,
    headers: Headers | None = None,
    timeout: float | None = CLIENT_TIMEOUT,
    idempotent: bool = False,
    id: int | None = None,
) -> tuple[bytes, MessageType, Headers | None, float | None, int | None]:
    return convert_to_bytes(body), type, headers and dict(headers), timeout, id


def _is_in_observer() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code is notify_observer.__code__ for frame, _ in frames)


def _run_each(functions: list[Callable[[], None]]) -> None:
    for function in functions:
        function()
