"""Redis GET through redis-py with hiredis, valkey-glide, and pipeclient's `RespCodec`.

Each body is the value of its own key. Every client encodes its commands within the measured time.
"""

from contextlib import asynccontextmanager, closing, contextmanager
from operator import attrgetter
from tempfile import TemporaryDirectory

from ..adapter import Adapter
from ..addresses import LOOPBACK, split_address
from ..bodies import get_bodies
from ..programs import find_free_port, find_program, run_server_program

TIMEOUT_MS = 30_000


def prepare_get(body):
    return b"key:" + body[:12], body


def import_redis():
    import redis.asyncio

    if not redis.utils.HIREDIS_AVAILABLE:
        raise ImportError("redis-py is slower without hiredis: pip install hiredis")
    return redis


@contextmanager
def serve():
    port = find_free_port()
    with TemporaryDirectory() as directory:
        options = ["--bind", LOOPBACK, "--port", str(port), "--dir", directory, "--save", ""]
        with run_server_program([find_program("redis-server"), *options], port) as address:
            with import_redis().Redis(LOOPBACK, port) as client:
                client.mset(dict(map(prepare_get, get_bodies(64))))
            yield address


def add_gets(batch, keys):
    for key in keys:
        batch.get(key)
    return batch


def create_adapter(call, call_many=None, **options):
    adapter = Adapter(call, prepare=prepare_get, **options)
    if call_many:
        adapter.call_many = call_many
    return adapter


@asynccontextmanager
async def connect_redis_blocking(address):
    async def call_many(keys):
        return add_gets(client.pipeline(transaction=False), keys).execute()

    # With `single_connection_client`, a command skips the pool.
    with import_redis().Redis(*split_address(address), single_connection_client=True) as client:
        yield create_adapter(client.get, call_many)


@asynccontextmanager
async def connect_redis_aio(address, connection_count):
    """redis-py does not multiplex, so each task needs a connection of its own."""
    host, port = split_address(address)
    client = import_redis().asyncio.Redis(host=host, port=port, max_connections=connection_count)
    async with client:
        yield create_adapter(client.get)


def create_glide_configuration(glide, address):
    node = glide.NodeAddress(*split_address(address))
    return glide.GlideClientConfiguration([node], request_timeout=TIMEOUT_MS)


@asynccontextmanager
async def connect_glide_blocking(address):
    import glide_sync as glide

    async def call_many(keys):
        return client.exec(add_gets(glide.Batch(is_atomic=False), keys), raise_on_error=True)

    with closing(glide.GlideClient.create(create_glide_configuration(glide, address))) as client:
        yield create_adapter(client.get, call_many)


@asynccontextmanager
async def connect_glide_aio(address):
    import glide

    def call_many(keys):
        return client.exec(add_gets(glide.Batch(is_atomic=False), keys), raise_on_error=True)

    client = await glide.GlideClient.create(create_glide_configuration(glide, address))
    try:
        yield create_adapter(client.get, call_many)
    finally:
        await client.close()


def create_pipeclient_adapter(client):
    from pipeclient.codecs.resp import encode_command

    return create_adapter(
        lambda key: client.call(encode_command("GET", key)),
        lambda keys: client.call_many([encode_command("GET", key) for key in keys]),
        unwrap=attrgetter("value"),
    )


@asynccontextmanager
async def connect_pipeclient_blocking(address):
    from pipeclient import blocking
    from pipeclient.codecs.resp import RespCodec

    with blocking.Client(address, codec=RespCodec) as client:
        yield create_pipeclient_adapter(client)


@asynccontextmanager
async def connect_pipeclient_aio(address):
    from pipeclient import aio
    from pipeclient.codecs.resp import RespCodec

    async with aio.Client(address, codec=RespCodec) as client:
        yield create_pipeclient_adapter(client)
