"""The workers and threads that take turns running actors.

A worker runs many requests in one task, stepping each handler inside a context of its own, which
avoids the cost of a task for each.
"""

from collections import deque
from collections.abc import Callable, Hashable
from contextvars import Context
from functools import partial
from math import inf
from sys import getrefcount
from typing import Any, Final

from pipeclient.errors import RemoteError
from pipeclient.protocol.connection import BATCH_FRAMES
from pipeclient.protocol.incoming_call import HandlerResult
from pipeclient.protocol.memory import MemoryBudget
from pipeclient.protocol.results import convert_result
from pipeclient.reactor.interface import Reactor, Task, Waiter
from pipeclient.reactor.waiting import TIME_SLICE_SECONDS

from .actor import NO_KEY, Actor, KeyGroup
from .overload import LoadShedder, has_expired_after_queueing, has_queued
from .request import (
    LEAK_MESSAGE,
    Request,
    convert_exception,
    normalize_result,
)
from .routes import HandlerKind
from .stepping import DONE
from .streams import AsyncStreamRunner
from .thread_streams import ThreadGeneratorRunner, ThreadUploadRunner
from .threads import ThreadPool

_MAX_IDLE_WORKERS: Final = 32
# Constants avoid the cost of looking a name or a member up for each request.
_DONE: Final[object] = DONE
_copy_context: Final[Any] = Context.copy
_run_in_context: Final[Any] = Context.run
_get_reference_count: Final[Any] = getrefcount
_ASYNC: Final = HandlerKind.ASYNC
_THREAD: Final = HandlerKind.THREAD
_STREAM: Final = HandlerKind.STREAM
_RESERVATION: Final = HandlerKind.RESERVATION


class Worker:
    """The state of one worker task.

    Attributes:
        step: Starts a request's handler, whose result it stores in `results[0]`.
        request: The one whose handler waits, with its `context` and what it has yielded as `trap`.
        actor: The actor that the worker holds during that wait.
        is_reusable: False once the task must run no further handler.
    """

    def __init__(
        self,
        task: Task,
        asyncio_task: Any,
        step: Callable[[Request], Any],
        results: list[HandlerResult],
    ) -> None:
        self.task = task
        self.asyncio_task = asyncio_task
        self.is_cancelling: Any = asyncio_task and asyncio_task.cancelling
        self.detach_leaks = task.detach_leaks
        self.step = step
        self.results = results
        self.is_reusable = True
        self.budget = 0
        self.end_time = 0.0
        self.actor: Actor[Request] | None = None
        self.request: Request | None = None
        self.shedder: LoadShedder | None = None
        self.context: Any = None
        self.trap: object = None


class Executor:
    """`run_worker` is the coroutine of a worker task, which gets the executor and its `Task`."""

    def __init__(
        self,
        reactor: Reactor,
        pool: ThreadPool,
        memory_budget: MemoryBudget,
        run_worker: Callable[..., Any],
    ) -> None:
        self._get_time = reactor.now
        self._run_worker = partial(run_worker, reactor, self)
        self._reactor = reactor
        self._pool = pool
        self._memory_budget = memory_budget
        self._keyed_actors: dict[Hashable, Actor[Request]] = {}
        self._ready_actors: deque[Actor[Request]] = deque()
        self._idle_workers: dict[Waiter, None] = {}
        self._waking_worker_count = 0  # Workers that are about to look at `_ready_actors`.
        self._loop_shedder, self._pool_shedder = LoadShedder(), LoadShedder()
        self._shedding_end_time = -inf  # The latest `end_time` of any shedder.

    def get_actor(self, key: Hashable) -> Actor[Request]:
        actor = self._keyed_actors.get(key)
        if actor is None:
            actor = self._keyed_actors[key] = Actor(key=key)
        return actor

    def enqueue_request(self, actor: Actor[Request], request: Request) -> None:
        request.actor = actor
        actor.mailbox[request] = None
        if actor.is_concurrent and request.route.kind is _THREAD:
            self._submit_to_pool(actor)  # Such an actor is never busy.
        elif not actor.is_busy:
            self.schedule_actor(actor)

    def enqueue_with_keys(self, keys: set[Hashable], request: Request) -> None:
        group = KeyGroup[Request](actors := list(map(self.get_actor, keys)))
        request.actor = group
        group.mailbox[request] = None
        for actor in group.key_actors:
            actor.mailbox[group] = None
            if not actor.is_busy:
                self.schedule_actor(actor)
        if not actors:
            self.schedule_actor(group)

    def schedule_actor(self, actor: Actor[Request]) -> None:
        """Queue an actor that no worker holds for its next turn, or mark it idle."""
        if not actor.mailbox:
            actor.is_busy = False
            if actor.key is not NO_KEY:
                del self._keyed_actors[actor.key]
            elif type(actor) is KeyGroup:
                self._release_keys(actor)
            return
        actor.is_busy = True
        head = next(iter(actor.mailbox))
        kind = head.route.kind if isinstance(head, Request) else _RESERVATION
        if kind is _THREAD:
            self._submit_to_pool(actor)
        elif kind is _RESERVATION:
            self._acquire_key(actor)
        else:
            self._ready_actors.append(actor)
            if not self._waking_worker_count:
                self._wake_worker()

    def _acquire_key(self, actor: Actor[Any]) -> None:
        group: KeyGroup[Request] = actor.mailbox.popitem(last=False)[0]
        if not group.key_actors:  # A thread had popped it just as it was released.
            self.schedule_actor(actor)
            return
        group.held_actors.append(actor)
        if len(group.held_actors) == len(group.key_actors):
            self.schedule_actor(group)

    def _release_keys(self, group: KeyGroup[Request]) -> None:
        actors, group.key_actors = group.key_actors, []
        for actor in actors:
            actor.mailbox.pop(group, None)
        while group.held_actors:
            self.schedule_actor(group.held_actors.pop())

    def remove_request(self, request: Request) -> bool:
        """Take a request out of its mailbox; return False if it has been started."""
        actor = request.actor
        if actor is None or actor.mailbox.pop(request, actor) is actor:
            return False
        request.actor = None
        # Its new head may not need the thread that it is waiting for.
        if actor.is_busy and request.route.kind is _THREAD and self._cancel_unneeded_job(actor):
            self.schedule_actor(actor)
        elif actor.is_concurrent and not actor.mailbox:
            self._pool.cancel_job(actor)
        elif type(actor) is KeyGroup and not actor.is_busy:
            self._release_keys(actor)
        return True

    def run_unless_shed(self, handler: Callable[[Request], Any], request: Request) -> object:
        """On a thread, for an interceptor."""
        now = self._reactor.now()
        shedder = now < self._shedding_end_time and self._get_active_shedder(request, now)
        if shedder and (refusal := self._find_refusal(shedder, request, now)):
            raise refusal
        request.start_time = now
        result = convert_result(handler(request))
        if shedder:
            shedder.record_duration(request, self._reactor.now() - now)
        return result

    def _submit_to_pool(self, actor: Actor[Request]) -> None:
        if actor not in self._pool.queued_jobs:
            self._pool.submit_job(actor, partial(self._run_actor_in_thread, actor))

    def _cancel_unneeded_job(self, actor: Actor[Request]) -> bool:
        if actor not in self._pool.queued_jobs:
            return False
        try:
            if next(iter(actor.mailbox)).route.kind is _THREAD:
                return False
        except StopIteration, RuntimeError:  # Empty; or a thread has just taken the actor.
            pass
        return self._pool.cancel_job(actor)

    # Load shedding. A request waits in two queues: its actor's, and the loop's or the pool's.

    def record_stop(self, request: Request, started_at: float, now: float) -> None:
        """A request that has entered a mailbox was cancelled, or has expired."""
        actor, start_time = request.actor, None if started_at == inf else started_at
        if actor is None or not has_expired_after_queueing(request, start_time, now):
            return
        actor.shedder = actor.shedder or LoadShedder()
        for shedder in filter(None, [actor.shedder, self._get_shared_shedder(request)]):
            shedder.record_expiry(request, start_time, now)
            self._shedding_end_time = max(self._shedding_end_time, shedder.end_time)

    def _skip_request(self, request: Request, now: float) -> None:
        self.record_stop(request, inf, now)
        request.calls.skip_call(request)

    def _get_shared_shedder(self, request: Request) -> LoadShedder | None:
        """Return the shedder of the loop or the pool, if other requests are queueing for it."""
        if request.route.is_blocking and request.route.kind is not _STREAM:
            return self._pool_shedder if self._pool.is_saturated else None
        if self._ready_actors and (actor := self._ready_actors[0]) is not request.actor:
            head = next(iter(actor.mailbox), None)
            if isinstance(head, Request) and has_queued(head, self._reactor.now()):
                return self._loop_shedder
        return None

    def _get_active_shedder(self, request: Request, now: float) -> LoadShedder | None:
        actor_shedder = None if request.actor is None else request.actor.shedder
        for shedder in self._get_shared_shedder(request), actor_shedder:
            if shedder is not None and now < shedder.end_time:
                return shedder
        return None

    def _find_refusal(
        self, shedder: LoadShedder, request: Request, now: float
    ) -> RemoteError | None:
        refusal = shedder.find_refusal(request, now)
        self._shedding_end_time = max(self._shedding_end_time, shedder.end_time)
        return refusal

    # On the loop.

    def _wake_worker(self) -> None:
        self._waking_worker_count += 1
        if self._idle_workers:
            self._idle_workers.popitem()[0].wake()
        else:
            self._memory_budget.add_task()
            self._reactor.spawn(self._run_worker, isolate=True)

    def _wake_replacement_workers(self) -> None:
        """This worker is about to wait. Two replace it, so that many can start quickly."""
        ready = self._ready_actors
        for _ in range(2):
            if ready and self._waking_worker_count < len(ready) + len(ready[0].mailbox) - 1:
                self._wake_worker()
        if ready and not self._waking_worker_count:
            self._wake_worker()

    def start_worker(self) -> None:
        self._waking_worker_count -= 1

    def start_slice(self, worker: Worker) -> bool:
        """Return False if no actor is ready."""
        worker.budget = BATCH_FRAMES
        worker.end_time = self._get_time() + TIME_SLICE_SECONDS
        return bool(self._ready_actors)

    def end_slice(self) -> bool:
        """Return whether actors are still ready."""
        if self._ready_actors and not self._waking_worker_count:
            self._wake_worker()
        return bool(self._ready_actors)

    def add_idle_worker(self, waiter: Waiter) -> bool:
        """Return False if there are enough."""
        if len(self._idle_workers) >= _MAX_IDLE_WORKERS:
            return False
        self._idle_workers[waiter] = None
        return True

    def remove_idle_worker(self, waiter: Waiter) -> None:
        if self._idle_workers.pop(waiter, True):  # It was woken.
            self._waking_worker_count -= 1

    def run_slice(self, worker: Worker) -> bool:
        """Run requests until the slice ends, or return True once a handler has begun to wait.

        The worker then resumes that handler until it has a result, and calls this again.
        """
        ready, get_time, step, results = (
            self._ready_actors,
            self._get_time,
            worker.step,
            worker.results,
        )
        actor, asyncio_task, detach_leaks = worker.actor, worker.asyncio_task, worker.detach_leaks
        if worker.request is not None:
            self._complete_waiting_request(worker, worker.request)
        now, budget, end_time = get_time(), worker.budget, worker.end_time
        # A handler that never waits may still cancel or keep its asyncio task. The reference
        # count shows that it has been kept, without the cost of a task for each request.
        is_cancelling = worker.is_cancelling
        reference_count = _get_reference_count(asyncio_task)
        while actor is not None or (ready and budget > 0 and now < end_time):
            actor = ready.popleft() if actor is None else actor
            mailbox = actor.mailbox
            pop_request = mailbox.popitem
            while budget > 0 and now < end_time and mailbox:
                request = pop_request(False)[0]
                if not isinstance(request, Request) or (kind := request.route.kind) is _THREAD:
                    actor.requeue_request(request)
                    break
                budget -= 1
                if request.stop_code > 0 or request.deadline <= now:
                    self._skip_request(request, now)
                    continue
                shedder = None
                if now < self._shedding_end_time:
                    shedder = self._get_active_shedder(request, now)
                if shedder is not None and (refusal := self._find_refusal(shedder, request, now)):
                    request.calls.complete_call(request, refusal, has_run=False)
                    continue
                request.start_time = now
                if kind is not _ASYNC:
                    self._start_stream(request, actor)
                    actor = None
                    break
                context = _copy_context(request.context)
                trap = _run_in_context(context, step, request)
                if trap is not _DONE:
                    worker.budget, worker.shedder = budget, shedder
                    worker.context, worker.trap = context, trap
                    self._suspend_request(worker, actor, request)
                    return True
                if asyncio_task is not None:
                    if _get_reference_count(asyncio_task) != reference_count or is_cancelling():
                        worker.is_reusable, budget = False, 0
                elif detach_leaks():
                    worker.is_reusable, budget = False, 0
                    results[0] = convert_exception(request, RuntimeError(LEAK_MESSAGE))
                request.calls.complete_call(request, results[0], True)
                now = get_time()
                if shedder is not None and not request.stop_code:
                    shedder.record_duration(request, now - request.start_time)
            if actor is not None:
                self.schedule_actor(actor)
            actor = worker.actor = None
        results[0] = b""  # An idle worker must not hold a reply.
        return False

    def _suspend_request(self, worker: Worker, actor: Actor[Request], request: Request) -> None:
        worker.results[0] = b""
        worker.request, worker.actor = request, None if actor.is_concurrent else actor
        if actor.is_concurrent:
            self.schedule_actor(actor)
        self._wake_replacement_workers()
        request.task = worker.task
        request.calls.task_count += 1
        if request.stop_code:
            worker.task.cancel()

    def _complete_waiting_request(self, worker: Worker, request: Request) -> None:
        task, shedder, result = worker.task, worker.shedder, worker.results[0]
        request.task = worker.request = worker.context = worker.trap = worker.shedder = None
        request.calls.task_count -= 1
        if has_leaked := task.detach_leaks():
            result = convert_exception(request, RuntimeError(LEAK_MESSAGE))
        if has_leaked or task.is_cancelled or not task.is_reusable:
            worker.is_reusable, worker.budget = False, 0
        request.calls.complete_call(request, result, True)
        if shedder is not None and not request.stop_code:
            shedder.record_duration(request, self._get_time() - request.start_time)

    def _start_stream(self, request: Request, actor: Actor[Request]) -> None:
        self._memory_budget.add_task()
        release_actor = partial(self.schedule_actor, actor)
        route = request.route
        if not route.is_blocking:
            AsyncStreamRunner(request, release_actor, self._pool)
        elif route.streams_requests:
            ThreadUploadRunner(request, release_actor, self._pool)
        else:
            ThreadGeneratorRunner(request, release_actor, self._pool)

    # On a thread.

    def _run_actor_in_thread(self, actor: Actor[Request]) -> None:
        pool, get_time, pop = self._pool, self._reactor.now, actor.mailbox.popitem
        now = get_time()
        count, end_time = 0, now + TIME_SLICE_SECONDS
        while True:
            try:
                request = pop(False)[0]
            except KeyError:
                break
            if request.route.kind is not _THREAD:
                actor.requeue_request(request)
                break
            if actor.is_concurrent and actor.mailbox:
                self._submit_to_pool(actor)
            if request.stop_code or request.deadline <= now:
                pool.post_result(0, self._skip_request, (request, now))
                continue
            shedder = now < self._shedding_end_time and self._get_active_shedder(request, now)
            if shedder and (refusal := self._find_refusal(shedder, request, now)):
                pool.post_result(0, request.calls.complete_call, (request, refusal, False))
                continue
            request.start_time = now
            try:
                result = request.context.copy().run(request.route.handler, request)
            except BaseException as error:
                result = convert_exception(request, error)
            else:
                if type(result) is not bytes:
                    result = normalize_result(request, result)
            size = len(result if type(result) is bytes else getattr(result, "body", b""))
            pool.post_result(size, request.calls.complete_call, (request, result))
            now = get_time()
            if shedder:
                shedder.record_duration(request, now - request.start_time)
            count += 1
            if pool.is_stopped or (pool.queued_jobs and (count >= BATCH_FRAMES or now >= end_time)):
                break
        if not actor.is_concurrent:
            pool.post_result(0, self.schedule_actor, (actor,))
