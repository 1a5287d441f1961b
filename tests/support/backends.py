"""Runs one async test against the trio, asyncio and blocking clients."""

import asyncio
import inspect
import threading
import time
from contextlib import asynccontextmanager
from functools import partial

import pytest
import trio
from clients import AsyncIteratorAdapter

import pipeclient
import server_stub

HOLD, COUNT, RECORD, HEADERS = range(100, 104)


class StubService:
    """The reference server, with routes that record their requests for a test to inspect."""

    def __init__(self, **options):
        self.server = server = server_stub.reference(**options)
        self.handler_started = threading.Semaphore(0)
        self.handler_finished = threading.Semaphore(0)
        self.recorded = []

        @server.route(HOLD, order="none")
        async def block_until_cancelled(request):
            self.handler_started.release()
            try:
                await trio.sleep_forever()
            finally:
                self.handler_finished.release()

        @server.route(COUNT)
        async def stream_numbers(request):
            for number in range(int(request.body)):
                yield b"%d" % number
            if "then" in request.headers:
                raise pipeclient.RemoteError(1000, "no more")

        @server.route(RECORD)
        async def record_body(request):
            self.recorded.append(request.body)

        @server.route(HEADERS)
        async def echo_headers(request):
            return pipeclient.Message(b"", headers={**request.peer.hello, **request.headers})

    def __enter__(self):
        self._stub = server_stub.Stub(self.server)
        self.address = self._stub.__enter__().address
        return self

    def __exit__(self, *exc_info):
        return self._stub.__exit__(*exc_info)


def run_synchronously(coroutine):
    """Run a coroutine that never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("the coroutine suspended, so it cannot run synchronously")


def convert_to_sync(value):
    if not inspect.iscoroutinefunction(value):
        return value
    return lambda *args: run_synchronously(
        value(*(_wrap_blocking_client(argument) for argument in args))
    )


def _wrap_blocking_client(value):
    return AsyncClientAdapter(value) if isinstance(value, pipeclient.blocking.Client) else value


class AsyncClientAdapter:
    """Wraps a blocking client in the interface of an async client."""

    def __init__(self, client):
        self._client = client
        self.cancel, self.statistics = client.cancel, client.statistics

    def pick(self, key):
        return AsyncClientAdapter(self._client.pick(key))

    def __getattr__(self, name):
        method = getattr(self._client, name)

        async def call_method(*args, **options):
            return method(
                *map(convert_to_sync, args), **{k: convert_to_sync(v) for k, v in options.items()}
            )

        @asynccontextmanager
        async def open_iterator(*args, **options):
            with method(*args, **options) as items:
                yield AsyncIteratorAdapter(items)

        return open_iterator if name in ("map", "stream") else call_method


class TrioBackend:
    sleep = staticmethod(trio.sleep)

    def run(self, test):
        trio.run(test)

    def connect(self, address, **options):
        open_client = pipeclient.connect if isinstance(address, str) else pipeclient.connect_pool
        return open_client(address, **options)

    async def wait_until(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            await self.sleep(0.002)


class AsyncioBackend(TrioBackend):
    sleep = staticmethod(asyncio.sleep)

    def run(self, test):
        asyncio.run(test())

    def connect(self, address, **options):
        return pipeclient.aio.Client(address, **options)


class BlockingBackend(TrioBackend):
    async def sleep(self, seconds):
        time.sleep(seconds)

    def run(self, test):
        run_synchronously(test())

    @asynccontextmanager
    async def connect(self, address, **options):
        options = {name: convert_to_sync(value) for name, value in options.items()}
        with pipeclient.blocking.Client(address, **options) as client:
            yield AsyncClientAdapter(client)


BACKENDS = {"trio": TrioBackend(), "asyncio": AsyncioBackend(), "blocking": BlockingBackend()}


def parametrize_backends(*names):
    """Run `async def test(backend, ...)` as a sync test on each of the named backends."""

    def decorate_test(test):
        def run(backend, **fixtures):
            backend.run(partial(test, backend, **fixtures))

        run.__signature__ = inspect.signature(test)
        return pytest.mark.parametrize("backend", [BACKENDS[name] for name in names], ids=names)(
            run
        )

    return decorate_test


parametrize_all_backends = parametrize_backends(*BACKENDS)
parametrize_non_trio_backends = parametrize_backends("asyncio", "blocking")


@pytest.fixture
def service():
    with StubService() as running:
        yield running
