"""`connect` and `connect_pool` for trio tests that run on the trio, asyncio and blocking clients.

A module opts in with `pytestmark = on_all_clients`, and opens its clients with these functions,
with the `client` fixtures, or with a helper of this directory. Each of its async tests then runs
once for each backend. A trio cancellation cancels the operation, and the test's async functions
run in trio.
"""

import inspect
import selectors
import sys
from collections.abc import AsyncIterable
from contextlib import asynccontextmanager, contextmanager
from functools import partial, wraps

import pytest
import trio
from hosted_asyncio import open_hosted_loop
from hosted_threads import block_on, host_threads, run_blocking

import pipeclient
from pipeclient.reactor import trio_streams

CLIENT_BACKENDS = ("trio", "asyncio", "blocking")

on_all_clients = pytest.mark.on_all_clients

_USER_FUNCTION_OPTIONS = {"hello", "on_push", "on_request", "on_reply", "on_error", "on_timeout"}
_selected_host = None


def exempt(*backends, reason):
    """Mark a test of behaviour that these backends do not have."""
    assert backends and set(backends) <= set(CLIENT_BACKENDS)
    return pytest.mark.exempt(*backends, reason=reason)


def trio_only(reason):
    return exempt("asyncio", "blocking", reason=reason)


@contextmanager
def select_backend(name):
    """Within the block, `connect` and `connect_pool` open clients of this backend."""
    if name == "trio":
        yield
        return
    if not hasattr(selectors.DefaultSelector, "fileno"):
        pytest.skip("trio can wait only for an epoll or kqueue selector")
    host = _AsyncioHost() if name == "asyncio" else _BlockingHost()
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setitem(globals(), "_selected_host", host)
        monkeypatch.setattr(trio_streams, "start_trio_thread", trio.lowlevel.spawn_system_task)
        if name == "blocking":
            host_threads(monkeypatch)
        yield
    assert host.is_started, f"the test opened no {name} client, so it must be marked trio_only"
    assert not host.unhandled_errors


def connect(address, **options):
    if _selected_host is None:
        return pipeclient.connect(address, **options)

    async def open_stream():  # These clients take a plain function for a pool's address function.
        return await address()

    return _open_client(open_stream if callable(address) else address, 1, options)


def connect_pool(addresses, connections=1, **options):
    if _selected_host is None:
        return pipeclient.connect_pool(addresses, connections, **options)
    if callable(addresses):
        addresses = _BlockingHost.wrap_function(addresses)
    return _open_client(addresses, connections, options)


@asynccontextmanager
async def _open_client(address, connections, options):
    host = _selected_host
    await host.start()
    options = _wrap_options(host, options)
    if callable(on_connect := options.get("on_connect")):
        options["on_connect"] = host.wrap_function(
            lambda bound: on_connect(ClientAdapter(host, bound))
        )
    async with host.enter_block(host.client_class(address, connections, **options)) as client:
        yield ClientAdapter(host, client)


def _wrap_options(host, options):
    return {
        name: host.wrap_function(value) if name in _USER_FUNCTION_OPTIONS else value
        for name, value in options.items()
    }


class ClientAdapter:
    """An asyncio or blocking client, with the interface of the trio client."""

    def __init__(self, host, client):
        self._host = host
        self._client = client

    def __getattr__(self, name):
        method = getattr(self._client, name)
        is_synchronous = name in ("cancel", "statistics")
        return partial(self._host.call if is_synchronous else self._host.run, method)

    def pick(self, key):
        return ClientAdapter(self._host, self._client.pick(key))

    async def submit(self, body, *callbacks, **options):
        host = self._host
        callbacks, options = map(host.wrap_function, callbacks), _wrap_options(host, options)
        return await host.run(self._client.submit, body, *callbacks, **options)

    def map(self, items, *args, **options):
        if isinstance(items, AsyncIterable):
            items = self._host.wrap_source(items)
        return self._open_iterator(self._client.map(items, *args, **options))

    def stream(self, *args, **options):
        return self._open_iterator(self._client.stream(*args, **options))

    def open_stream(self, *args, **options):
        return self._open_iterator(self._client.open_stream(*args, **options))

    def invoke_stream(self, *args, **options):
        return self._open_iterator(self._client.invoke_stream(*args, **options))

    async def invoke(self, method, request, **options):
        if isinstance(request, AsyncIterable):
            request = self._host.wrap_source(request)
        return await self._host.run(self._client.invoke, method, request, **options)

    @asynccontextmanager
    async def _open_iterator(self, block):
        async with self._host.enter_block(block) as iterator:
            yield _StreamAdapter(self._host, iterator)


class _AsyncIterator:
    def __init__(self, get_next):
        self._get_next = get_next

    def __aiter__(self):
        return self

    def __anext__(self):
        return self._get_next()


class _StreamAdapter(_AsyncIterator):
    def __init__(self, host, stream):
        super().__init__(partial(host.get_next, stream))
        for name in ("send", "send_eof", "receive_reply"):
            if hasattr(stream, name):
                setattr(self, name, partial(host.run, getattr(stream, name)))


class _AsyncioHost:
    client_class = pipeclient.aio.Client

    def __init__(self):
        self.is_started = False
        self.unhandled_errors = []
        self._loop = None
        self._is_ready = trio.Event()

    async def start(self):
        """Start one loop for the whole trio run, since a test may use a client after its block."""
        if not self.is_started:
            self.is_started = True
            trio.lowlevel.spawn_system_task(self._run_loop)
        if not self._is_ready.is_set():
            await self._is_ready.wait()

    def run(self, function, /, *args, **options):
        return self._loop.run_asyncio(function, *args, **options)

    def call(self, function, /, *args, **options):
        with self._loop.activate():
            return function(*args, **options)

    def get_next(self, iterator):
        return self.run(anext, iterator)

    def wrap_function(self, function):
        @wraps(function)
        def call_function(*args):
            result = function(*args)
            return self._loop.run_trio(lambda: result) if inspect.isawaitable(result) else result

        return call_function if callable(function) else function

    def wrap_source(self, source):
        if getattr(source, "is_loop_independent", False):
            return source
        return _AsyncIterator(partial(self._loop.run_trio, anext, aiter(source)))

    @asynccontextmanager
    async def enter_block(self, block):
        value = await self.run(block.__aenter__)
        try:
            yield value
        except BaseException as error:
            with trio.CancelScope(shield=True):
                await self.run(block.__aexit__, type(error), error, error.__traceback__)
            raise
        await self._loop.run_asyncio_unchecked(block.__aexit__, None, None, None)

    async def _run_loop(self):
        async with open_hosted_loop() as self._loop:
            self.unhandled_errors = self._loop.unhandled_errors
            self._loop.run_in_executor = self._run_in_executor
            self._loop.getaddrinfo = self._resolve_host
            self._is_ready.set()
            await trio.sleep_forever()

    def _resolve_host(self, *args, **options):
        """A test may have replaced trio's resolver."""
        return self._loop.run_trio(partial(trio.socket.getaddrinfo, *args, **options))

    def _run_in_executor(self, _, function, *args):
        """A mock clock would not wait for a real thread."""
        return self._loop.run_trio(run_blocking, function, *args)


class _BlockingHost:
    client_class = pipeclient.blocking.Client
    unhandled_errors = ()

    def __init__(self):
        self.is_started = False
        self._switch_time = 0.0

    async def start(self):
        self.is_started = True

    def call(self, function, /, *args, **options):
        return function(*args, **options)

    async def run(self, function, /, *args, **options):
        await trio.lowlevel.checkpoint_if_cancelled()
        return await run_blocking(function, *args, **options)

    async def get_next(self, iterator):
        if trio.current_time() >= self._switch_time:  # The interpreter would preempt this thread.
            await trio.lowlevel.checkpoint()
            self._switch_time = trio.current_time() + sys.getswitchinterval()
        if (item := await self.run(next, iterator, None)) is None:
            raise StopAsyncIteration
        return item

    @staticmethod
    def wrap_function(function):
        @wraps(function, assigned=("__name__", "__qualname__"), updated=())
        def call_function(*args):
            result = function(*args)
            return block_on(result) if inspect.isawaitable(result) else result

        return call_function if callable(function) else function

    def wrap_source(self, source):
        iterator, end = aiter(source), object()
        return iter(lambda: block_on(anext(iterator, end)), end)

    @asynccontextmanager
    async def enter_block(self, block):
        value = await self.run(block.__enter__)
        try:
            yield value
        except BaseException as error:
            await run_blocking(block.__exit__, type(error), error, error.__traceback__)
            raise
        await run_blocking(block.__exit__, None, None, None)
