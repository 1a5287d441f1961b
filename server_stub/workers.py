"""The executor's coroutines: a worker task, and an interceptor's wait for a thread."""

from collections.abc import Callable
from math import inf
from typing import Any
lazy import asyncio

from pipeclient.protocol.incoming_call import HandlerResult
from pipeclient.reactor.inheritance import copy_detached_context
from pipeclient.reactor.interface import Reactor, Task
from pipeclient.reactor.waiting import WaitQueue, wait_uncancelled

from .executor import Executor, Worker
from .request import Request
from .stepping import resume_handler, run_handlers
from .threads import ThreadPool


async def run_worker(reactor: Reactor, executor: Executor, task: Task) -> None:
    executor.start_worker()
    results: list[HandlerResult] = [b""]
    handlers, waiter = run_handlers(results), reactor.create_waiter()
    next(handlers)
    worker = Worker(
        task, None if task.is_reusable else asyncio.current_task(), handlers.send, results
    )
    while not task.is_cancelled:
        if executor.start_slice(worker):
            while executor.run_slice(worker):
                await resume_handler(worker.context, handlers, worker.trap)
            has_ready_actors = executor.end_slice()
            if not worker.is_reusable or task.is_cancelled:
                return
            if has_ready_actors:
                await reactor.checkpoint()
                continue
        if not executor.add_idle_worker(waiter):
            return
        try:
            await waiter.wait_once(_ignore_cancellation, None)
        finally:
            executor.remove_idle_worker(waiter)


def _ignore_cancellation(_: object) -> None:
    pass


async def run_in_thread(
    executor: Executor, pool: ThreadPool, handler: Callable[[Request], Any], request: Request
) -> Any:
    """Run a plain handler for an interceptor. A cancellation waits until a started one ends."""
    reactor = request.session.reactor
    changed, context = WaitQueue(reactor), copy_detached_context()
    outcomes: list[tuple[Any, BaseException | None]] = []

    def run_job() -> None:
        try:
            outcomes.append((context.run(executor.run_unless_shed, handler, request), None))
        except BaseException as error:
            outcomes.append((None, error))
        pool.post_result(0, changed.wake_all, ())

    request.start_time = inf
    pool.submit_job(changed, run_job)
    pool.wait_queues.add(changed)
    try:
        await changed.wait_until(lambda: outcomes)
    except BaseException:
        if not pool.cancel_job(changed):
            await wait_uncancelled(reactor, changed, lambda: outcomes or pool.is_stopped)
        raise
    finally:
        pool.wait_queues.discard(changed)
        request.start_time = min(request.start_time, reactor.now())
    if outcomes[0][1] is not None:
        raise outcomes.pop()[1]  # type: ignore[misc]
    return outcomes.pop()[0]
