"""`map`: a bulk call whose items start while the caller reads its results."""

from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Buffer, Callable, Iterable, Iterator
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from itertools import chain
from typing import Any, Self

from ..errors import RequestCancelled, copy_stored_error
from ..message import Message
from ..reactor.interface import Reactor, Task, defer_interrupts, is_builtin_sequence
from ..reactor.waiting import MAX_STEPS_PER_SLICE, WaitQueue, YieldBudget
from .bulk import BulkCall, copy_body
from .dispatcher import create_closed_error
from .gathering import wait_for_capacity


class Results[Item, Reply]:
    """The `(item, reply)` pairs of a `map`, for `async for`.

    An error from the source, or from `request`, comes after the results of the items before it.
    """

    def __init__(
        self,
        reactor: Reactor,
        bulk: BulkCall,
        request: Callable[[Item], Buffer | Message] | None,
        concurrency: int,
        ordered: bool,
    ) -> None:
        self._reactor = reactor
        self._bulk = bulk
        self._results, self._large_sizes = bulk.results, bulk.large_sizes
        self._check_cancelled = reactor.check_cancelled
        self._request = request
        self._concurrency = concurrency
        self._is_ordered = ordered
        self._items: dict[int, Item] = {}  # Taken and not yet yielded, so never past `concurrency`.
        self._completed_indexes: deque[int] = deque()
        self._next_index = 0
        self._has_source_ended = self._is_in_memory = False
        self._source_error: Exception | None = None
        self._consumed = reactor.create_waiter()
        self._budget = YieldBudget(reactor)
        # The source runs in a task of its own; on threads, the reader takes from it instead.
        self._task: Task | None = None
        self._task_ended = WaitQueue(reactor)
        self._inline_bodies: Iterator[Any] | None = None

    def __aiter__(self) -> Self:
        return self

    @defer_interrupts
    async def __anext__(self) -> tuple[Item, Reply]:
        if self._budget.is_exhausted():
            await self._budget.yield_control()
        if self._check_cancelled is not None:
            await self._check_cancelled()
        # A source that cannot block refills the pipeline before that has run empty.
        if self._is_in_memory and 2 * len(self._items) <= self._concurrency:
            self._start_inline()
        while (pair := self.pop_completed()) is None:
            if self._has_source_ended and not self._items:
                raise StopAsyncIteration if self._source_error is None else self._source_error
            if not self._start_inline():
                await self._bulk.result_waiter.wait()
                if self._reactor.is_threaded:
                    self._bulk.offer_capacity()  # This reader may now be busy for long.
        return pair

    def pop_completed(self) -> tuple[Item, Reply] | None:
        """Return the next pair if it has arrived, without waiting."""
        results = self._results
        if self._is_ordered:
            index = self._next_index
            if index not in results:
                return None
            self._next_index += 1
        else:
            if not self._completed_indexes:
                if not results:
                    return None
                self._completed_indexes.extend(results)
            index = self._completed_indexes.popleft()
        reply: Any = results.pop(index)
        item = self._items.pop(index)
        if self._large_sizes:
            self._bulk.release_result(index)
        if self._consumed.suspended is not None:
            self._consumed.wake()
        if type(reply) is not Message and not self._bulk.return_errors:
            raise copy_stored_error(reply)
        return item, reply

    def start(self, source: Iterable[Item] | AsyncIterable[Item]) -> None:
        if self._reactor.is_threaded:
            self._inline_bodies = self._iterate_bodies(source)  # type: ignore[arg-type]
            self._is_in_memory = is_builtin_sequence(source)
        else:
            submit_items = partial(self._submit_items, source)
            self._task = self._reactor.spawn(
                submit_items, copy_context(), isolate=isinstance(source, AsyncIterable)
            )

    async def close(self) -> None:
        is_unfinished = bool(self._items) or not self._has_source_ended
        try:
            if self._task is not None:
                self._task.cancel()
                self._bulk.cancel()
                with self._reactor.shield():
                    await self._task_ended.wait_until(lambda: self._task is None)
        finally:
            self._bulk.cancel()
            self._results.clear()
            self._items.clear()
            self._completed_indexes.clear()
            self._end_source(
                RequestCancelled("the map's block was left") if is_unfinished else None
            )

    def _start_inline(self) -> bool:
        """Return whether the source was asked for an item."""
        if self._inline_bodies is None:
            return False
        free_count = self._concurrency - len(self._items)
        capacity = free_count and min(free_count, self._bulk.get_capacity())
        if not capacity:
            return False
        try:
            # A source may block, so each of its items is sent before it is asked again.
            if not self._bulk.start_items(
                self._inline_bodies, capacity if self._is_in_memory else 1
            ):
                self._end_source(None)
        except Exception as error:
            self._end_source(error)
        except BaseException as error:
            self._end_source(RuntimeError(f"items raised {type(error).__name__}"))
            raise
        return True

    async def _submit_items(self, source: Iterable[Item] | AsyncIterable[Item], task: Task) -> None:
        try:
            if isinstance(source, AsyncIterable):
                await self._submit_async_items(source, task)
            else:
                await self._submit_sync_items(source)
        except Exception as error:
            self._end_source(error)
        except BaseException as error:  # The map must not end normally with items missing.
            reason = RuntimeError(f"items raised {type(error).__name__}")
            self._end_source(create_closed_error() if task.is_cancelled else reason)
            if isinstance(error, BaseExceptionGroup):  # Its errors must not end the client.
                raise error.split(Exception)[1] or error from None
            raise
        else:
            self._end_source(create_closed_error() if task.is_cancelled else None)
        finally:
            task.detach_leaks()
            self._task = None
            self._task_ended.wake_all()

    def _end_source(self, error: Exception | None) -> None:
        if isinstance(error, StopAsyncIteration):  # It would end the map normally.
            cause, error = error, RuntimeError("items raised StopAsyncIteration")
            error.__cause__ = cause
        if error is not None:
            self._source_error = error
        self._has_source_ended, self._inline_bodies = True, None
        for index in () if error is None else list(self._items):
            if not self._bulk.has_result_for(index):  # Taken, but never started.
                del self._items[index]
        self._bulk.result_waiter.wake()

    async def _submit_sync_items(self, source: Iterable[Item]) -> None:
        bodies = self._iterate_bodies(source)
        for body in bodies:  # Only an item that exists is worth waiting for capacity.
            body = copy_body(body)
            capacity = await wait_for_capacity(self._reactor, self._bulk)
            free_count = self._concurrency - len(self._items) + 1
            self._bulk.start_items(chain((body,), bodies), min(capacity, free_count))
            await self._wait_for_reader()

    async def _submit_async_items(self, source: AsyncIterable[Item], task: Task) -> None:
        bulk, must_wait, items = self._bulk, True, aiter(source)
        try:
            while not task.is_cancelled:
                try:
                    item = await anext(items)
                except StopAsyncIteration:
                    return
                # The source's own timeout must reach the source, and lose no item that it yielded.
                if not task.is_cancelled and (must_wait or not bulk.has_capacity()):
                    with task.shield_from_user_scopes():
                        await wait_for_capacity(self._reactor, bulk)
                if task.is_cancelled:  # The source or the shield has suppressed the cancellation.
                    return
                must_wait = bulk.start_items(self._iterate_bodies((item,)), MAX_STEPS_PER_SLICE)
                if len(self._items) >= self._concurrency:
                    with task.shield_from_user_scopes():
                        await self._wait_for_reader()
        finally:
            if task.has_user_scopes() and isinstance(items, AsyncGenerator):
                with suppress(GeneratorExit):  # A nursery raises it in a group.
                    await items.aclose()  # No other task can exit its cancel scopes.

    async def _wait_for_reader(self) -> None:
        while len(self._items) >= self._concurrency:
            await self._consumed.wait()

    def _iterate_bodies(self, source: Iterable[Item]) -> Iterator[Any]:
        request, items, reactor = self._request, self._items, self._reactor
        for index, item in enumerate(reactor.iterate_user_code(source), self._bulk.started_count):
            try:
                body = item if request is None else reactor.call_user_code(request, item)
            except (StopIteration, StopAsyncIteration) as error:  # It would look like the end.
                raise RuntimeError(f"request raised {type(error).__name__}") from error
            items[index] = item
            yield body
