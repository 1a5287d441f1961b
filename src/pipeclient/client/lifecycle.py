"""A client that opens at first use, and whose cores end with a loop, a fork or the program."""

import atexit
import os
import sys
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Buffer, Callable, Iterable
from functools import cache, partial
from typing import Any, Final
lazy import inspect

from ..errors import ConnectFailed, ConnectionLost, PipeError
from ..limits import validate_count
from ..reactor.interface import Reactor, Task
from ..redaction import make_error
from .client import encode_key
from .options import ClientConfig
lazy from ..reactor.address import Subprocess, parse_address
lazy from ..reactor.child_process import kill_children
lazy from .balancer import AddressList, StreamFactory, parse_targets
lazy from .core import Binding, ClientCore
lazy from .discovery import AddressFunction, Servers
lazy from .dispatcher import create_interrupted_error, log

#: One server, as for `connect`; or a pool's list, or a plain function that returns that list.
type Addresses = str | Subprocess | StreamFactory | AddressList | Callable[[], AddressList]

_EXIT_TIMEOUT: Final = 1.0
# Cores that are open at the same time get disjoint ranges of request IDs.
_ID_RANGE_SIZE: Final = 2**40

_lifecycles: Final = weakref.WeakSet["Lifecycle"]()
# A parent's cores stay here, since collecting their tasks would run their cleanup in the child.
_inherited_cores: Final[list[ClientCore]] = []
open_cores: Final[dict[ClientCore, Lifecycle]] = {}
# A fork waits for this, since a child can never finish an import that another thread had begun.
_import_lock: Final = threading.RLock()


def resolve_lazy_imports(get_objects: Callable[[], object]) -> None:
    """Import what `get_objects` names, since an import fails at exit or with no free descriptor."""
    try:
        with _import_lock:
            get_objects()
    except OSError as error:
        raise ConnectFailed(f"cannot start the client: {error}") from error


class Lifecycle(ABC):
    """Creates a client's cores. It holds no reference to the client, so a dropped one closes.

    Attributes:
        is_closed: The user has closed the client, so no use opens it.
        last_core: The latest core, even if it has closed.
    """

    def __init__(
        self,
        addresses: Addresses,
        connections: int,
        config: ClientConfig,
        create_client: Callable[[Binding], object],
    ) -> None:
        validate_count("connections", connections)
        self._servers: Servers
        if isinstance(addresses, str | Subprocess) or inspect.iscoroutinefunction(addresses):
            target = addresses if callable(addresses) else parse_address(addresses)
            self._servers = target if connections == 1 and not config.resolve_all else [target]
        elif callable(addresses):
            self._servers = AddressFunction(self._wrap_address_function(addresses))
        elif isinstance(addresses, bytes) or not isinstance(addresses, Iterable):
            raise TypeError(f"an address is a str, or a list of them, not {addresses!r:.60}")
        else:
            self._servers = parse_targets(addresses)
        self._connections = connections
        self._config = config
        self._create_client = create_client
        self._first_error: BaseException | None = None
        self.is_closed = False
        self.last_core: ClientCore | None = None
        _lifecycles.add(self)

    def get_open_cores(self) -> list[ClientCore]:
        return [core for core, owner in list(open_cores.items()) if owner is self]

    def encode_pool_key(self, key: Buffer | str) -> bytes:
        if not isinstance(self._servers, list | AddressFunction):
            raise TypeError("pick needs a pool: create the client with a list of addresses")
        return encode_key(key)

    def create_core(self, reactor: Reactor) -> ClientCore:
        last_id = 0
        if (previous := self.last_core) is not None:
            last_id = previous.dispatcher.last_id + (0 if previous.is_closed else _ID_RANGE_SIZE)
        arguments = self._config, self._servers, self._connections, self._create_client
        self.last_core = core = ClientCore(reactor, *arguments, self._record_failure, last_id)
        core.dispatcher.is_opening = core.has_dynamic_servers or not self._config.lazy
        core.on_closed = partial(self._handle_closed, core, core.on_closed)
        open_cores[core] = self
        _register_worker_exit_hook(os.getpid())
        reactor.spawn(partial(self._open_core, core))
        return core

    async def wait_open(self, core: ClientCore) -> None:
        await core.changed.wait_until(lambda: not core.dispatcher.is_opening or core.is_closed)
        core.check_open()

    async def close_core(self, core: ClientCore, is_graceful: bool) -> None:
        """Close for the user. Cancelling this closes at once."""
        if is_graceful and core.is_blocking_callback():  # The close waits for this callback.
            self.start_closing(core)
            return
        try:
            if is_graceful and not core.is_closed:
                core.reject_new_requests()
                await core.close()
        except PipeError as error:
            self._first_error = self._first_error or error
        finally:
            core.abort()

    def start_closing(self, core: ClientCore) -> None:
        core.reject_new_requests()
        core.reactor.spawn(lambda _: self.close_unattended(core))

    async def close_unattended(self, core: ClientCore, is_exiting: bool = False) -> None:
        """Close with no caller to raise to. At an exit, only one-way messages are worth a wait."""
        core.reject_new_requests()
        if is_exiting and not await core.drain(core.reactor.now() + _EXIT_TIMEOUT):
            core.callbacks.stop()
            core.dispatcher.fail_requests(create_interrupted_error)
            if count := len(core.callbacks.discard_pending_callbacks()):
                log.info("%d callbacks were not run before the exit", count)
        try:
            if not core.is_closed:
                await core.close()
        except PipeError as error:
            log.warning("a client that was left open could not close gracefully: %s", error)
            self._first_error = self._first_error or error
        core.abort()

    def close_dropped_client(self) -> None:
        for core in self.get_open_cores():
            core.reactor.call_soon_threadsafe(partial(self.start_closing, core))

    def raise_first_error(self) -> None:
        """Raise, once, the first error of a callback or of a close."""
        error, self._first_error = self._first_error, None
        if error is not None:
            try:
                raise error
            finally:
                del error  # A cycle through the traceback would retain the client.

    @abstractmethod
    def close_at_exit(self, core: ClientCore) -> None: ...

    @abstractmethod
    def reset_after_fork(self) -> None: ...

    def _wrap_address_function(self, function: Callable[[], Any]) -> Callable[[], Any]:
        def get_addresses() -> Any:
            addresses = function()
            return addresses if isinstance(addresses, str | Subprocess) else list(addresses)

        return get_addresses

    def _handle_closed(
        self, core: ClientCore, log_callbacks: Callable[[Any], None], callbacks: list[Any]
    ) -> None:
        open_cores.pop(core, None)
        if core.open_error is None:
            log_callbacks(callbacks)

    def _record_failure(self, error: BaseException) -> None:
        log.error("a callback failed, or a request that had no callback for that", exc_info=error)
        self._first_error = self._first_error or error

    async def _open_core(self, core: ClientCore, task: Task) -> None:
        try:
            await core.open()
        except Exception as error:
            if core.dispatcher.create_closed_error is None:
                core.abort(_convert_open_error(error))
        except BaseException:
            if not task.is_cancelled:  # The end of `asyncio.run` has cancelled it.
                core.reactor.spawn(partial(self._open_core, core))
            raise
        else:
            core.finish_opening()


def _convert_open_error(cause: Exception) -> PipeError:
    if isinstance(cause, ConnectFailed | ConnectionLost):
        return cause
    error = make_error(ConnectFailed, t"cannot get the pool's addresses: {cause}")
    error.__cause__ = cause
    return error


class _LastExitHook:
    """`atexit` releases its hooks once all have run, and the earlier ones may use a client."""

    def __call__(self) -> None:
        pass

    def __del__(self) -> None:
        _close_all()


def _close_all() -> None:
    try:
        for core, lifecycle in list(open_cores.items()):
            lifecycle.close_at_exit(core)
    except BaseException:  # Ctrl-C. The process's exit closes its sockets, but ends no child.
        kill_children()
        raise


@cache
def _register_worker_exit_hook(_pid: int) -> None:
    """A `multiprocessing` child leaves by `os._exit`, which skips the parent's `atexit` hooks."""
    util = sys.modules.get("multiprocessing.util")
    if util is not None and sys.modules["multiprocessing"].parent_process() is not None:
        util.Finalize(None, _close_all, exitpriority=0)


def _reset_after_fork() -> None:
    for lifecycle in _lifecycles:
        lifecycle.reset_after_fork()
    _inherited_cores.extend(open_cores)
    open_cores.clear()


atexit.register(_LastExitHook())
if sys.platform != "win32":
    os.register_at_fork(
        before=_import_lock.acquire,
        after_in_parent=_import_lock.release,
        after_in_child=_import_lock.release,
    )
    os.register_at_fork(after_in_child=_reset_after_fork)
