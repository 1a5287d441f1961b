"""The client for asyncio programs."""

import copy
import threading
import weakref
from collections.abc import AsyncGenerator, Buffer, Callable
from contextlib import suppress
from functools import partial
from typing import Any, Self, Unpack
lazy import asyncio
lazy from asyncio import get_running_loop

from .client import client
from .client.lifecycle import Addresses, Lifecycle, open_cores, resolve_lazy_imports
from .client.options import SharedOptions, create_config
lazy from .client.core import Binding, ClientCore, Statistics
lazy from .client.dispatcher import create_closed_error
lazy from .reactor.asyncio_backend import AsyncioReactor

__all__ = ["Client"]


class _LoopLifecycle(Lifecycle):
    """Keeps a core for each loop that uses the client."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._lock = threading.RLock()
        self.cores: dict[asyncio.AbstractEventLoop, ClientCore] = {}
        self._shutdown_hooks: dict[ClientCore, AsyncGenerator[None]] = {}

    def get_core(self, loop: asyncio.AbstractEventLoop) -> ClientCore:
        core = self.cores.get(loop)
        if core is not None and (self.is_closed or not core.is_closed):
            return core
        if self.is_closed:
            raise create_closed_error()
        _abort_cores_of_closed_loops()
        with self._lock:
            self.cores = {key: each for key, each in self.cores.items() if not key.is_closed()}
            core = self.cores[loop] = self.create_core(AsyncioReactor())
        # A loop closes its async generators after it has cancelled its tasks, and waits for them.
        hook = self._shutdown_hooks[core] = self._close_with_loop(core)
        with suppress(StopIteration):
            anext(hook).send(None)
        return core

    def close_at_exit(self, core: ClientCore) -> None:
        loop = _get_loop(core)
        if loop.is_closed():
            core.abort()
        elif not loop.is_running():
            loop.run_until_complete(self.close_unattended(core, is_exiting=True))
        else:  # On a daemon thread.
            closing = self.close_unattended(core, is_exiting=True)
            asyncio.run_coroutine_threadsafe(closing, loop).result()

    def close_dropped_client(self) -> None:
        super().close_dropped_client()
        _abort_cores_of_closed_loops()

    def reset_after_fork(self) -> None:
        self._lock, self.cores = threading.RLock(), {}

    async def _close_with_loop(self, core: ClientCore) -> AsyncGenerator[None]:
        try:
            yield
        finally:
            if core in self.get_open_cores():
                await self.close_unattended(core, is_exiting=True)

    def _wrap_address_function(self, function: Callable[[], Any]) -> Callable[[], Any]:
        return partial(asyncio.to_thread, super()._wrap_address_function(function))

    def _handle_closed(self, core: ClientCore, *args: Any) -> None:
        super()._handle_closed(core, *args)
        hook = self._shutdown_hooks.pop(core, None)
        if hook is not None and not hook.ag_running:  # type: ignore[attr-defined]
            with suppress(StopIteration):
                hook.aclose().send(None)


class Client(client.Client):
    """Pipelines the requests of any number of asyncio tasks, over one connection for each loop.

    It connects on entering an `async with` block, or at first use. A list of addresses, or a plain
    function that returns one, makes a pool with `connections` to each server. The options are those
    of `pipeclient.connect`. Callbacks are plain or async, and run in order on the event loop.
    """

    def __init__(
        self,
        address: Addresses,
        connections: int = 1,
        *,
        on_connect: Callable[[Client], object] | None = None,
        **options: Unpack[SharedOptions],
    ) -> None:
        resolve_lazy_imports(lambda: (Statistics, AsyncioReactor, create_closed_error))
        config = create_config(Client.__init__, on_connect=on_connect, **options)
        self._lifecycle = _LoopLifecycle(address, connections, config, _BoundClient)
        self._owner: Client | None = None  # Set in a client from `pick`, which closes nothing.
        self._key: bytes | None = None
        self._cached: tuple[asyncio.AbstractEventLoop | None, Any] = None, None
        weakref.finalize(self, self._lifecycle.close_dropped_client).atexit = False

    @property
    def _binding(self) -> Binding:  # type: ignore[override]
        loop, binding = self._cached
        if loop is not get_running_loop() or binding[0].is_closed:
            loop = get_running_loop()
            core = self._lifecycle.get_core(loop)
            binding = (core, core.select_queue) if self._key is None else core.bind_key(self._key)
            self._cached = loop, binding
        return binding  # type: ignore[no-any-return]

    async def __aenter__(self) -> Self:
        if self._owner is None:
            self._lifecycle.is_closed = False
        core = self._binding[0]
        try:
            await self._lifecycle.wait_open(core)
        except asyncio.CancelledError:
            await self._close(is_graceful=False)
            raise
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await self._close(is_graceful=kind is None)

    async def aclose(self) -> None:
        """Wait for what is pending, and close. Raises the first error that a callback had."""
        await self._close(is_graceful=True)

    def pick(self, key: Buffer | str) -> Self:
        """Return a client whose requests all go over the pool's one connection that owns `key`.

        The owner is the same in every process, and changes only when it fails or comes back.
        """
        handle = copy.copy(self)
        handle._set_key(self, self._lifecycle.encode_pool_key(key))
        return handle

    def cancel(self, id: int) -> None:
        for core in list(self._lifecycle.cores.values()):
            if _get_loop(core) is _find_running_loop():
                core.cancel_request(id)
            else:
                core.reactor.call_soon_threadsafe(partial(core.cancel_request, id))

    def statistics(self) -> Statistics:
        lifecycle, loop = self._lifecycle, _find_running_loop()
        core = lifecycle.cores.get(loop) if loop else lifecycle.last_core
        if core is None or (core.is_closed and not lifecycle.is_closed):
            return Statistics("closed" if lifecycle.is_closed else "connecting")
        return core.get_statistics()

    def _set_key(self, owner: Client, key: bytes) -> None:
        self._owner, self._key, self._cached = owner, key, (None, None)

    async def _close(self, is_graceful: bool) -> None:
        lifecycle, loop = self._lifecycle, get_running_loop()
        if self._owner is not None:
            return
        lifecycle.is_closed = True
        for core in lifecycle.get_open_cores():
            if _get_loop(core).is_closed():
                core.abort()
            elif _get_loop(core) is not loop:
                close = partial(lifecycle.start_closing, core) if is_graceful else core.abort
                core.reactor.call_soon_threadsafe(close)
        if (own_core := lifecycle.cores.get(loop)) is not None:
            await lifecycle.close_core(own_core, is_graceful)
        if is_graceful:
            lifecycle.raise_first_error()


class _BoundClient(client.Client):
    """What `on_connect` gets."""

    async def aclose(self) -> None:
        """Like a client from `pick`, it closes nothing."""


def _abort_cores_of_closed_loops() -> None:
    """A loop that is closed without `shutdown_asyncgens` gives no notice."""
    for core in list(open_cores):
        is_stranded = isinstance(core.reactor, AsyncioReactor) and core.reactor.loop.is_closed()
        if is_stranded and open_cores.pop(core, None) is not None:  # One thread aborts it.
            core.abort()


def _get_loop(core: ClientCore) -> asyncio.AbstractEventLoop:
    assert isinstance(core.reactor, AsyncioReactor)
    return core.reactor.loop


def _find_running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return get_running_loop()
    except RuntimeError:
        return None
