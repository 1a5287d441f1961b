"""The client for trio programs."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Annotated, Unpack

from trio.lowlevel import enable_ki_protection
from typing_extensions import Doc

from .client.balancer import AddressList, StreamFactory, parse_targets
from .client.client import Client, Pool
from .client.core import ClientCore
from .client.discovery import AddressFunction, Servers
from .client.options import ClientConfig, SharedOptions, create_config
from .limits import validate_count
from .reactor.address import Subprocess, parse_address
from .reactor.trio_backend import TrioReactor, open_unwrapping_nursery


class ConnectOptions(SharedOptions, total=False):
    """The options of `connect` and `connect_pool`: the `SharedOptions`, and one more."""

    on_connect: Annotated[
        Callable[[Client], object] | None,
        Doc("Gets a client bound to each new connection, before other requests are written."),
    ]


def connect(
    address: str | Subprocess | StreamFactory, **options: Unpack[ConnectOptions]
) -> AbstractAsyncContextManager[Client]:
    """Open a client for an `async with` block.

    `address` is `host:port`, a `tcp://`, `tls://`, `udp://` or `unix://` address, a
    `Subprocess`, or an async function that returns a new `trio.abc.Stream`. Leaving the block
    normally waits for what is pending; leaving it by an exception closes at once.
    """
    target = address if callable(address) else parse_address(address)
    return _open_client(Client, create_config(connect, **options), target, 1)


def connect_pool(
    addresses: AddressList | Callable[[], AddressList | Awaitable[AddressList]],
    connections: int = 1,
    **options: Unpack[ConnectOptions],
) -> AbstractAsyncContextManager[Pool]:
    """Open a pool for an `async with` block, once any one of the servers is up.

    `addresses` is a list, or a function, plain or async, that is called again every five seconds.
    Each server gets `connections` connections. The options are those of `connect`.
    """
    validate_count("connections", connections)
    servers = AddressFunction(addresses) if callable(addresses) else parse_targets(addresses)
    return _open_client(Pool, create_config(connect_pool, **options), servers, connections)


@asynccontextmanager
@enable_ki_protection
async def _open_client[ClientT: Client](
    client_class: type[ClientT], config: ClientConfig, servers: Servers, connections: int
) -> AsyncIterator[ClientT]:
    async with open_unwrapping_nursery() as nursery:
        reactor = TrioReactor(nursery)
        try:
            core = ClientCore(reactor, config, servers, connections, Client)
            try:
                await core.open()
                yield client_class((core, core.select_queue))
                await core.close()
            finally:
                core.abort()
        finally:
            reactor.close()
