"""The workloads that clients are timed on.

A workload takes an adapter, prepares its data, and returns `run_workload(deadline)`, which runs
until `deadline`, checks every reply, and returns the reply count.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from time import perf_counter

from .adapter import ReplyMismatch, check_equal
from .bodies import encode_item_request, generate_items, get_bodies, get_json_bodies, repeat_items
from .loops import open_task_group


def repeat_until_deadline(run_step, count):
    """Return a workload that calls `run_step`, which does `count` operations, at least once."""

    async def run_workload(deadline):
        completed_count = 0
        while not completed_count or perf_counter() < deadline:
            await run_step()
            completed_count += count
        return completed_count

    return run_workload


def create_request_pairs(adapter, size, json_bodies=False):
    return list(map(adapter.prepare, get_json_bodies(size) if json_bodies else get_bodies(size)))


def prepare_calls(adapter, size=64, tasks=1, json_bodies=False):
    """Tasks that each loop on `call`."""
    call, unwrap = adapter.call, adapter.unwrap
    pairs = cycle(create_request_pairs(adapter, size, json_bodies))

    async def run_caller(deadline, counts):
        for count, (request, expected) in enumerate(pairs, 1):
            if (actual := unwrap(await call(request))) != expected:
                raise ReplyMismatch(actual, expected)
            if perf_counter() >= deadline:
                return counts.append(count)

    async def run_workload(deadline):
        counts = []
        async with open_task_group() as start_task:
            for _ in range(tasks):
                start_task(run_caller, deadline, counts)
        return sum(counts)

    return run_workload


def prepare_counted_calls(adapter, count, tasks):
    """Steps of about `count` calls, divided equally among `tasks`."""
    call, unwrap = adapter.call, adapter.unwrap
    pairs = repeat_items(create_request_pairs(adapter, 64), max(1, count // tasks))

    async def run_caller(offset):
        for request, expected in pairs[offset:] + pairs[:offset]:
            check_equal(unwrap(await call(request)), expected)

    async def run_step():
        async with open_task_group() as start_task:
            for index in range(tasks):
                start_task(run_caller, index % len(pairs))

    return repeat_until_deadline(run_step, len(pairs) * tasks)


def prepare_blocking_calls(adapter, size=64, threads=1):
    """Threads that each loop on a blocking `call`."""
    unwrap, pairs = adapter.unwrap, create_request_pairs(adapter, size)
    # The threads outlive the warm-up, because some libraries connect once for each thread.
    executors = [ThreadPoolExecutor(1) for _ in range(threads)]
    calls = [executor.submit(adapter.connect_thread).result() for executor in executors]

    def run_caller(deadline, index):
        call = calls[index]
        for count, (request, expected) in enumerate(cycle(pairs[index::threads]), 1):
            if (actual := unwrap(call(request))) != expected:
                raise ReplyMismatch(actual, expected)
            if perf_counter() >= deadline:
                return count

    async def run_workload(deadline):
        futures = [
            asyncio.wrap_future(executor.submit(run_caller, deadline, index))
            for index, executor in enumerate(executors)
        ]
        return sum(await asyncio.gather(*futures))

    return run_workload


def prepare_batches(adapter, count, size=64, method="call_many"):
    """Sequential batches, through a method that takes requests and returns their replies."""
    requests, expected = map(
        list, zip(*repeat_items(create_request_pairs(adapter, size), count), strict=True)
    )

    async def run_step():
        replies = await getattr(adapter, method)(requests)
        check_equal(list(map(adapter.unwrap, replies)), expected)

    return repeat_until_deadline(run_step, count)


def prepare_notifications(adapter, count, size=64):
    """Batches of one-way messages, each checked against the server's byte count."""
    messages = repeat_items(get_bodies(size), count)
    expected = b"%d" % sum(map(len, messages))

    async def run_step():
        check_equal(await adapter.notify_then_count(messages), expected)

    return repeat_until_deadline(run_step, count)


def prepare_uploads(adapter, count, size=64):
    """Uploads of `count` items. The server replies with the number that it found correct."""
    item_request = encode_item_request(size, count)

    async def run_step():
        reply = await adapter.upload(item_request, generate_items(item_request))
        check_equal(reply, b"%d" % count)

    return repeat_until_deadline(run_step, count)


def prepare_items(adapter, count, size=64, method="stream", tasks=1):
    """Sequences of items that the server sends for one request, or echoes on a stream."""
    item_request, unwrap = encode_item_request(size, count), adapter.unwrap

    async def read_items():
        remaining = generate_items(item_request)

        def on_item(item):
            if (actual := unwrap(item)) != (expected := next(remaining, None)):
                raise ReplyMismatch(actual, expected)

        await getattr(adapter, method)(item_request, on_item)
        check_equal(None, next(remaining, None))

    async def run_step():
        async with open_task_group() as start_task:
            for _ in range(tasks):
                start_task(read_items)

    return repeat_until_deadline(run_step, count * tasks)
