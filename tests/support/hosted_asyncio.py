"""An asyncio loop that a trio task drives, on the test's thread and on trio's clock.

To trio the loop is one more task, so `autojump_clock` and `wait_all_tasks_blocked` cover it.
"""

import asyncio
import math
import selectors
import sys
from contextlib import asynccontextmanager, contextmanager
from unittest import mock

import outcome
import pytest
import sniffio
import trio

from pipeclient.reactor import trio_streams
from pipeclient.reactor.trio_backend import open_unwrapping_nursery


class _NonblockingSelector(selectors.DefaultSelector):
    def select(self, timeout=None):
        return super().select(0)


class HostedLoop(asyncio.SelectorEventLoop):
    """It is the running loop only during an iteration, or inside `activate`."""

    def __init__(self, nursery):
        self.time = trio.lowlevel.current_clock().current_time
        self._idle_scope = trio.CancelScope()
        self._nursery = nursery
        self._has_resumed_caller = False
        super().__init__(_NonblockingSelector())
        self.unhandled_errors = []
        self.set_exception_handler(lambda _, context: self.unhandled_errors.append(context))

    def call_soon(self, *args, **options):
        self._idle_scope.cancel()
        return super().call_soon(*args, **options)

    def call_at(self, *args, **options):
        self._idle_scope.cancel()
        return super().call_at(*args, **options)

    @contextmanager
    def activate(self):
        """Make this the running loop, for synchronous asyncio code that a trio task calls."""
        if self.is_running():
            yield
            return
        library, sniffio.thread_local.name = sniffio.thread_local.name, "asyncio"
        hooks = sys.get_asyncgen_hooks()
        self._run_forever_setup()
        try:
            yield
        finally:
            self._run_forever_cleanup()
            sys.set_asyncgen_hooks(*hooks)
            sniffio.thread_local.name = library

    async def run_asyncio(self, function, /, *args, **options):
        """From trio, await `function(...)` in a new asyncio task, which starts at once.

        A trio cancellation cancels that task, and waits for it to end.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        return await self.run_asyncio_unchecked(function, *args, **options)

    async def run_asyncio_unchecked(self, function, /, *args, **options):
        """Like `run_asyncio`, but the task starts even in a cancelled scope, as cleanup must."""

        async def call_function():
            return await function(*args, **options)

        def cancel_task(raise_cancel):
            cancellations.append(raise_cancel)
            task.cancel()
            return trio.lowlevel.Abort.FAILED

        cancellations, results, caller = [], [], None

        async def store_result():  # A task would let KeyboardInterrupt escape into the loop.
            results.append(await outcome.acapture(call_function))
            if caller is not None:
                trio.lowlevel.reschedule(caller)
                self._has_resumed_caller = True

        with self.activate():
            task = asyncio.Task(store_result(), loop=self, eager_start=True)
        if not task.done():
            caller = trio.lowlevel.current_task()
            await trio.lowlevel.wait_task_rescheduled(cancel_task)
        if cancellations and isinstance(getattr(results[0], "error", None), asyncio.CancelledError):
            cancellations[0]()
        return results.pop().unwrap()

    async def run_trio(self, function, /, *args):
        """From asyncio, await `function(*args)` in a new trio task.

        An asyncio cancellation cancels that task, and waits for it to end.
        """
        scope, ended, results = trio.CancelScope(shield=True), asyncio.Event(), []

        async def call_function():
            with scope:
                return await function(*args)

        async def store_result():
            results.append(await outcome.acapture(call_function))
            ended.set()

        self._nursery.start_soon(store_result)
        cancellation = None
        while not ended.is_set():
            try:
                await ended.wait()
            except asyncio.CancelledError as error:
                cancellation = error
                scope.cancel()
        value = results.pop().unwrap()
        if cancellation is not None:
            raise cancellation
        return value

    async def _drive(self, scope):
        with scope:
            while True:
                self._clock_resolution = math.ulp(self.time())  # No timer fires early.
                with self.activate():
                    self._run_once()
                if self._has_resumed_caller:  # In asyncio, it would run before the next iteration.
                    self._has_resumed_caller = False
                    await trio.lowlevel.checkpoint()
                if self._ready:
                    await trio.lowlevel.checkpoint()
                    continue
                deadline = self._scheduled[0].when() if self._scheduled else math.inf
                if self._scheduled and self._scheduled[0].cancelled():
                    continue  # The next iteration discards it; a mock clock must not jump to it.
                with trio.CancelScope(deadline=deadline) as self._idle_scope:
                    await trio.lowlevel.wait_readable(self._selector.fileno())

    async def _shut_down(self):
        """Do what the end of `asyncio.run` does."""
        tasks = asyncio.all_tasks(self) - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self.shutdown_asyncgens()


@asynccontextmanager
async def open_hosted_loop():
    """Yield a `HostedLoop`. An error that reaches the loop's exception handler fails the test."""
    if not hasattr(selectors.DefaultSelector, "fileno"):
        pytest.skip("trio can wait only for an epoll or kqueue selector")
    loop = None
    try:
        async with open_unwrapping_nursery() as nursery:
            loop, scope = HostedLoop(nursery), trio.CancelScope(shield=True)
            nursery.start_soon(loop._drive, scope)
            try:
                yield loop
            finally:
                with trio.CancelScope(shield=True):
                    await loop.run_asyncio(loop._shut_down)
                scope.cancel()
    finally:
        if loop is not None:
            loop.close()
    assert not loop.unhandled_errors


@contextmanager
def host_trio_streams():
    """Run the I/O of `trio.abc.Stream` transports in the current trio run, not on a new thread."""
    token = trio.lowlevel.current_trio_token()

    def start_task(function):
        token.run_sync_soon(trio.lowlevel.spawn_system_task, function)

    with mock.patch.object(trio_streams, "start_trio_thread", start_task):
        yield
