"""pipeclient's clients, with their defaults."""

import asyncio
import ssl
from contextlib import asynccontextmanager
from functools import cache, partial
from operator import attrgetter

import trio

import pipeclient

from ..adapter import Adapter, create_echo_pair
from ..addresses import split_address
from ..bodies import create_record_fields, decode_item_count, generate_items
from ..loops import open_task_group
from . import pipeclient_protocol as route


class PipeclientAdapter(Adapter):
    def __init__(self, client, **request_options):
        def bind_options(method):
            return partial(method, **request_options) if request_options else method

        super().__init__(bind_options(client.call), unwrap=attrgetter("body"))
        self.client, self.call_many = client, bind_options(client.call_many)
        if headers := request_options.get("headers"):
            self.unwrap = attrgetter("body", "headers")
            self.prepare = lambda body: (body, (body, headers))

    async def send_then_receive(self, requests):
        send, receive = self.client.send, self.client.receive
        ids = [await send(request) for request in requests]
        return [await receive(request_id) for request_id in ids]

    async def map(self, requests):
        async with self.client.map(requests) as results:
            return [reply async for _, reply in results]

    async def submit(self, requests):
        replies = []  # one actor handles them, so they arrive in order
        for request in requests:
            await self.client.submit(request, replies.append)
        await self.client.drain()
        return replies

    async def notify_then_count(self, messages):
        for message in messages:
            await self.client.notify(message, type=route.NOTIFY)
        return (await self.client.call(b"", type=route.BYTE_COUNT)).body

    async def get_server_cpu_time(self):
        return float((await self.client.call(b"", type=route.CPU_TIME)).body)

    async def pop_server_instruction_count(self):
        return int((await self.client.call(b"", type=route.INSTRUCTION_COUNT)).body)

    async def upload(self, item_request, items):
        async with self.client.open_stream(item_request, type=route.UPLOAD) as stream:
            await send_items(stream, items)
            return (await stream.receive_reply()).body

    async def echo_items(self, item_request, on_item):
        async with (
            self.client.open_stream(b"", type=route.ECHO_ITEMS) as stream,
            open_task_group() as start_task,
        ):
            start_task(send_items, stream, generate_items(item_request))
            async for item in stream:
                on_item(item)

    async def stream(self, item_request, on_item):
        async with self.client.stream(item_request, type=route.STREAM) as items:
            async for item in items:
                on_item(item)


async def send_items(stream, items):
    for item in items:
        await stream.send(item)
    await stream.send_eof()


def create_client_options(address, certificate_directory, compression=None, **shared_options):
    """Return the address and the client's options: none, unless the row measures one."""
    options = route.create_options(**shared_options)
    if compression:
        options["compression"] = compression
    if certificate_directory:
        options["tls"] = ssl.create_default_context(cafile=certificate_directory / "ca.pem")
        address = "tls://{}:{}".format(*split_address(address))
    return address, options


@asynccontextmanager
async def connect(
    address, certificate_directory=None, layout=False, limits=None, **request_options
):
    address, options = create_client_options(
        address, certificate_directory, layout=layout, limits=limits
    )
    async with pipeclient.connect(address, **options) as client:
        adapter = PipeclientAdapter(client, **request_options)
        adapter.address = address
        yield adapter


@asynccontextmanager
async def connect_for_pushes(address):
    item_callback, remaining_count, finished = None, 0, None

    def on_push(message):
        nonlocal remaining_count
        item_callback(message)
        remaining_count -= 1
        if not remaining_count:
            finished.set()

    async def receive_pushes(item_request, on_item):
        nonlocal item_callback, remaining_count, finished
        item_callback, remaining_count, finished = (
            on_item,
            decode_item_count(item_request),
            trio.Event(),
        )
        await client.call(item_request, type=route.PUSH)
        with trio.fail_after(30):
            await finished.wait()

    async with pipeclient.connect(address, on_push=on_push) as client:
        adapter = PipeclientAdapter(client)
        adapter.receive_pushes = receive_pushes
        yield adapter


@asynccontextmanager
async def connect_typed(address):
    def prepare_record(body):
        return create_echo_pair(route.get_record_class()(**create_record_fields(body)))

    async with pipeclient.connect(address) as client:
        yield Adapter(partial(client.invoke, route.get_typed_echo_method()), prepare=prepare_record)


@asynccontextmanager
async def connect_pool(address):
    async with pipeclient.connect_pool([address]) as pool:
        yield PipeclientAdapter(pool)


@asynccontextmanager
async def connect_aio(address, certificate_directory=None, compression=None, **request_options):
    from pipeclient import aio

    address, options = create_client_options(address, certificate_directory, compression)
    async with aio.Client(address, **options) as client:
        yield PipeclientAdapter(client, **request_options)


get_expected_checksum = cache(route.compute_checksum)


@asynccontextmanager
async def connect_cpu_bound_pool(address, connection_count):
    from pipeclient import aio

    async with aio.Client([address], connection_count) as pool:
        adapter = PipeclientAdapter(pool, type=route.CPU_BOUND)
        adapter.prepare = lambda body: (body, body + get_expected_checksum(body[0]))
        yield adapter


@asynccontextmanager
async def connect_blocking(address):
    from pipeclient import blocking

    with blocking.Client(address) as client:
        adapter = PipeclientAdapter(client)
        adapter.call_many = partial(asyncio.to_thread, client.call_many)
        yield adapter


@asynccontextmanager
async def open_idle_connections(address, count):
    """Hold connections that have each made one call."""

    async def hold_connection(task_status):
        async with pipeclient.connect(address) as client:
            await client.call(b"hi")
            task_status.started()
            await trio.sleep_forever()

    async def open_connections(indexes):
        for _ in indexes:
            await connection_nursery.start(hold_connection)

    async with trio.open_nursery() as connection_nursery:
        async with trio.open_nursery() as opener_nursery:
            for start_index in range(32):
                opener_nursery.start_soon(open_connections, range(start_index, count, 32))
        yield
        connection_nursery.cancel_scope.cancel()
