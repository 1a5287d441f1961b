"""A trio client's way to a server in the same loop, without sockets."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import trio
lazy from trio.testing import memory_stream_pair

from pipeclient.reactor.trio_backend import open_unwrapping_nursery

from ..server import Server


@asynccontextmanager
async def in_memory(
    server: Server, pair: Callable[[], tuple[trio.abc.Stream, trio.abc.Stream]] | None = None
) -> AsyncIterator[Callable[[], Awaitable[trio.abc.Stream]]]:
    """Give an address for `connect` that reaches `server` in memory, so a mock clock works.

    `pair` creates each connection's two ends, as `trio.testing.lockstep_stream_pair` does.
    """
    async with open_unwrapping_nursery() as nursery:

        async def open_stream() -> trio.abc.Stream:
            client_end, server_end = (pair or memory_stream_pair)()
            nursery.start_soon(server.serve, server_end)
            return client_end

        yield open_stream
        nursery.cancel_scope.cancel()
