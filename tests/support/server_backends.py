"""Moves the servers of a trio test to asyncio, while its clients and its clock stay on trio."""

import asyncio
import math
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial

import trio
from hosted_asyncio import open_hosted_loop

from pipeclient.reactor import trio_streams
from server_stub import Server, Stub

#: For an `except` clause in a handler.
CANCELLATION_ERRORS = trio.Cancelled, asyncio.CancelledError

_current_host = trio.lowlevel.RunVar("current_host", default=None)


def is_in_asyncio():
    return asyncio._get_running_loop() is not None


async def run_shielded(function, *args):
    """Await `function(*args)` to its end on either backend, even if the handler is cancelled."""
    if not is_in_asyncio():
        with trio.CancelScope(shield=True):
            return await function(*args)
    task = asyncio.create_task(function(*args))
    while not task.done():
        with suppress(asyncio.CancelledError):
            await asyncio.shield(task)
    return task.result()


@asynccontextmanager
async def open_task_group(function):
    """Run `function` beside the block, in a nursery or an `asyncio.TaskGroup`."""
    if is_in_asyncio():
        async with asyncio.TaskGroup() as group:
            group.create_task(function())
            yield
    else:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(function)
            yield


class _LoopHost:
    """The loop of a trio run's open listeners. They close in any order, so none can own it."""

    def __init__(self):
        self.user_count = 0
        self.opened, self.released, self.closed = trio.Event(), trio.Event(), trio.Event()
        trio.lowlevel.spawn_system_task(self._run_loop)

    async def _run_loop(self):
        with suppress(AssertionError):  # The last user reports it: a system task must not raise.
            async with open_hosted_loop() as self.loop:
                self.opened.set()
                await self.released.wait()
        self.closed.set()


@asynccontextmanager
async def _acquire_loop():
    _current_host.set(host := _current_host.get() or _LoopHost())
    host.user_count += 1
    try:
        with trio.CancelScope(shield=True):
            await host.opened.wait()
        yield host.loop
    finally:
        host.user_count -= 1
        if not host.user_count:
            _current_host.set(None)
            host.released.set()
            with trio.CancelScope(shield=True):
                await host.closed.wait()
            for context in host.loop.unhandled_errors:
                # asyncio logs this as it closes a generator that has ignored GeneratorExit.
                assert isinstance(context.get("exception"), StopAsyncIteration), context


@asynccontextmanager
async def _listen_on_asyncio(listen, *args, **options):
    manager = listen(*args, **options)
    async with _acquire_loop() as loop:
        address = await loop.run_asyncio(manager.__aenter__)
        try:
            yield address
        except BaseException as error:
            with trio.CancelScope(shield=True):
                await loop.run_asyncio(manager.__aexit__, type(error), error, error.__traceback__)
            raise
        await loop.run_asyncio_unchecked(manager.__aexit__, None, None, None)


@contextmanager
def _fail_after(seconds):
    """`asyncio.timeout` never suspends, so a plain `with` can drive it."""
    timeout = asyncio.timeout(seconds)
    with suppress(StopIteration):
        timeout.__aenter__().send(None)
    error = None
    try:
        yield
    except BaseException as caught:
        error = caught
        raise
    finally:
        with suppress(StopIteration):
            timeout.__aexit__(error and type(error), error, None).send(None)


@contextmanager
def _move_on_after(seconds):
    with suppress(TimeoutError), _fail_after(seconds):
        yield


_ASYNCIO_EQUIVALENTS = [
    (trio, "sleep", asyncio.sleep),
    (trio, "sleep_forever", partial(asyncio.sleep, math.inf)),
    (trio, "fail_after", _fail_after),
    (trio, "move_on_after", _move_on_after),
    (trio.lowlevel, "checkpoint", partial(asyncio.sleep, 0)),
    (trio.to_thread, "run_sync", asyncio.to_thread),
]


def _dispatch_by_backend(on_trio, on_asyncio):
    def call_function(*args, **options):
        return (on_asyncio if is_in_asyncio() else on_trio)(*args, **options)

    return call_function


def move_servers_to_asyncio(monkeypatch):
    """Patch `listen`, `serve` and `Stub`, and the trio functions in `_ASYNCIO_EQUIVALENTS`."""
    listen, serve = Server.listen, Server.serve
    hosted_listen = partial(_listen_on_asyncio, listen)
    monkeypatch.setattr(Server, "listen", _dispatch_by_backend(hosted_listen, listen))

    async def hosted_serve(server, stream):
        async with _acquire_loop() as loop:
            await loop.run_asyncio_unchecked(serve, server, stream)

    monkeypatch.setattr(Server, "serve", hosted_serve)
    monkeypatch.setattr(trio_streams, "start_trio_thread", trio.lowlevel.spawn_system_task)
    monkeypatch.setitem(Stub.__init__.__kwdefaults__, "backend", "asyncio")
    for module, name, equivalent in _ASYNCIO_EQUIVALENTS:
        monkeypatch.setattr(module, name, _dispatch_by_backend(getattr(module, name), equivalent))
