"""`map` over an async generator that yields inside a trio cancel scope or nursery."""

from contextlib import aclosing, asynccontextmanager, nullcontext

import pytest
import trio
from clients import open_test_client

from pipeclient import ClientClosed
from server_stub import ECHO, SLEEP


@asynccontextmanager
async def open_cancel_scope():
    with trio.fail_after(1000):
        yield


@asynccontextmanager
async def open_busy_nursery():
    async with trio.open_nursery() as nursery:
        nursery.start_soon(trio.sleep_forever)
        yield


parametrize_scopes = pytest.mark.parametrize("open_scope", [open_cancel_scope, open_busy_nursery])


async def generate_in_scope(open_scope, events):
    try:
        async with open_scope():
            while True:
                yield b"1"
    finally:
        events.append("closed")


@parametrize_scopes
@pytest.mark.parametrize("wrap_source", [aclosing, nullcontext])
@pytest.mark.parametrize("concurrency", [1, 1024], ids=["waits for reader", "waits for capacity"])
async def test_early_exit_closes_the_generator(
    open_scope, wrap_source, concurrency, client, autojump_clock
):
    events = []
    async with wrap_source(generate_in_scope(open_scope, events)) as source:
        async with client.map(source, concurrency=concurrency, type=SLEEP) as results:
            await anext(results)
            await trio.sleep(0.5)
        assert events == ["closed"]
    assert (await client.call(b"next", type=ECHO)).body == b"next"


@parametrize_scopes
async def test_error_from_request_propagates_unchanged(open_scope, client, autojump_clock):
    events = []
    with pytest.raises(KeyError):
        async with client.map(generate_in_scope(open_scope, events), {}.__getitem__) as results:
            await anext(results)
    assert events == ["closed"]


@parametrize_scopes
async def test_closing_the_client_ends_the_map(open_scope, server, autojump_clock):
    events = []

    async def read_results(client):
        with pytest.raises(ClientClosed):
            source = generate_in_scope(open_scope, events)
            async with client.map(source, concurrency=1, type=ECHO) as results:
                async for _ in results:
                    await trio.sleep(10)

    async with trio.open_nursery() as nursery, open_test_client(server) as client:
        nursery.start_soon(read_results, client)
        await trio.sleep(1)
    assert events == ["closed"]


@pytest.mark.parametrize("concurrency", [1, 1024], ids=["waits for reader", "waits for capacity"])
async def test_timeout_of_the_source_loses_no_yielded_item(concurrency, client, autojump_clock):
    yielded = []

    async def generate_until_timeout():
        with trio.move_on_after(2.5):
            while True:
                await trio.lowlevel.checkpoint()
                yielded.append(len(yielded))
                yield yielded[-1]

    source, options = generate_until_timeout(), {"concurrency": concurrency, "timeout": 1000}
    async with client.map(source, lambda _: b"1", type=SLEEP, **options) as results:
        assert [item async for item, _ in results] == yielded
    assert len(yielded) >= 3


async def test_failure_in_the_nursery_of_the_source_follows_the_results(client, autojump_clock):
    async def fail_later():
        await trio.sleep(1.5)
        raise KeyError

    async def generate_beside_task():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(fail_later)
            while True:
                await trio.lowlevel.checkpoint()
                yield b"1"

    replies = []
    with pytest.RaisesGroup(KeyError):
        async with client.map(generate_beside_task(), concurrency=1, type=SLEEP) as results:
            async for _, reply in results:
                replies.append(reply.body)
    assert replies == [b"1", b"1"]


async def test_generator_without_a_scope_stays_open(client, autojump_clock):
    events = []
    async with aclosing(generate_in_scope(nullcontext, events)) as source:
        async with client.map(source, concurrency=1, type=ECHO) as results:
            await anext(results)
        assert await anext(source) == b"1"


async def test_cleanup_error_in_the_nursery_of_the_source_keeps_the_client(client, autojump_clock):
    async def generate_with_failing_cleanup():
        async with open_busy_nursery():
            try:
                while True:
                    yield b"1"
            finally:
                raise OSError("cleanup")

    async with client.map(generate_with_failing_cleanup(), concurrency=1, type=ECHO) as results:
        await anext(results)
    assert (await client.call(b"next", type=ECHO)).body == b"next"


async def test_item_yielded_after_the_exit_waits_for_no_capacity(client, autojump_clock):
    async def generate_shielded():
        with trio.CancelScope(shield=True):
            await trio.sleep(2)
            yield b"1"

    async with trio.open_nursery() as nursery:
        nursery.start_soon(lambda: client.call_many([b"20"] * 100, type=SLEEP, timeout=10_000))
        await trio.sleep(1)
        async with client.map(generate_shielded(), type=ECHO):
            await trio.sleep(1)
        assert trio.current_time() == 3
        nursery.cancel_scope.cancel()
