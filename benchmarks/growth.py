"""Workloads with `count` concurrent objects, to measure how pipeclient's cost scales."""

import random
from contextlib import AsyncExitStack, asynccontextmanager

import trio

from .adapter import check_equal
from .bodies import encode_item_request, generate_items, get_bodies, repeat_items
from .implementations import pipeclient_protocol as route
from .implementations.pipeclient_client import connect, open_idle_connections
from .workloads import repeat_until_deadline

STALL_TIMEOUT = 0.03  # seconds


async def open_pacing_window(client, count):
    """Raise the number of unanswered `send`s that a new client allows to `count`.

    Replies to a full window enlarge it. The workloads' servers withhold their replies until all
    requests have arrived, which would make a new client wait for many seconds.
    """
    for _ in range(count.bit_length() // 3 + 1):
        ids = [await client.send(b"", type=route.ACQUIRE)]
        with trio.move_on_after(STALL_TIMEOUT) as scope:
            while len(ids) <= count:
                ids.append(await client.send(b""))
                scope.relative_deadline = STALL_TIMEOUT
        await client.call(b"", type=route.RELEASE)
        for request_id in ids:
            await client.receive(request_id)
        if len(ids) > count:
            return


@asynccontextmanager
async def connect_with_open_window(address, count, **options):
    async with connect(address, **options) as adapter:
        await open_pacing_window(adapter.client, count)
        yield adapter


def prepare_in_flight_requests(adapter, count, varied_timeouts=False, cancel=False):
    """Queue `count` requests behind one that blocks until all have arrived."""
    client, requests, generator = (
        adapter.client,
        repeat_items(get_bodies(64), count),
        random.Random(0),
    )
    options = [{"timeout": generator.uniform(30, 60)} if varied_timeouts else {} for _ in requests]

    async def run_step():
        blocking_id = await client.send(b"", type=route.ACQUIRE)
        ids = [
            await client.send(body, **request_options)
            for body, request_options in zip(requests, options, strict=True)
        ]
        await client.call(b"", type=route.UNORDERED)  # so that all have reached the server
        if cancel:
            for request_id in generator.sample(ids, count):
                client.cancel(request_id)
        await client.call(b"", type=route.RELEASE)
        await client.receive(blocking_id)
        if cancel:
            check_equal((await client.call(b"last")).body, b"last")
        else:
            check_equal([(await client.receive(request_id)).body for request_id in ids], requests)

    return repeat_until_deadline(run_step, count)


def prepare_actor_keys(adapter, count):
    """Send `count` requests with distinct keys, whose handlers wait at a barrier."""
    client, requests = adapter.client, [b"%d %d" % (key, count) for key in range(count)]

    async def run_step():
        ids = [await client.send(body, type=route.BARRIER) for body in requests]
        check_equal([(await client.receive(request_id)).body for request_id in ids], requests)

    return repeat_until_deadline(run_step, count)


def prepare_streams(adapter, count):
    client, item_request = adapter.client, encode_item_request(64, 10)

    async def run_step():
        async with AsyncExitStack() as stack:
            enter = stack.enter_async_context
            streams = [
                await enter(client.stream(item_request, type=route.STREAM)) for _ in range(count)
            ]
            for stream in streams:
                check_equal(
                    [item.body async for item in stream], list(generate_items(item_request))
                )

    return repeat_until_deadline(run_step, count)


def prepare_connections(adapter, count):
    async def run_step():
        async with open_idle_connections(adapter.address, count):
            pass

    return repeat_until_deadline(run_step, count)
