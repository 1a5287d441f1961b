"""In-memory clients, and helpers that build requests and inspect results."""

from contextlib import asynccontextmanager

import pytest
from client_adapters import connect

import pipeclient
from server_stub import in_memory


@asynccontextmanager
async def open_test_client(server, **options):
    async with (
        in_memory(server) as open_stream,
        connect(open_stream, **options) as client,
    ):
        yield client


class AsyncIteratorAdapter:
    """An async iterable that, unlike a generator, needs no closing after an early exit."""

    is_loop_independent = True

    def __init__(self, items):
        self._items = iter(items)

    def __aiter__(self):
        return self

    async def __anext__(self):
        for item in self._items:
            return item
        raise StopAsyncIteration


def get_retained_counts(client):
    """Return the client's counts of in-flight requests and of unreceived results."""
    statistics = client.statistics()
    return statistics.in_flight, statistics.unreceived


def get_bodies(messages):
    return [message.body for message in messages]


def create_numbered_bodies(count):
    return [b"%d" % number for number in range(count)]


async def expect_remote_error(awaitable):
    with pytest.raises(pipeclient.RemoteError) as caught:
        await awaitable
    return caught.value


async def collect_stream(client, body=b"", **options):
    async with client.stream(body, **options) as items:
        return [item.body async for item in items]


def open_layout_client(server, layout, **options):
    return open_test_client(server, layout=layout, **options)
