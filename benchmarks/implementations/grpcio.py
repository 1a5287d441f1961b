"""grpcio's two servers and two clients. Only the typed call uses protobuf."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from functools import cache
from itertools import chain
from operator import eq

import grpc

from ..adapter import Adapter, create_echo_pair
from ..addresses import LOOPBACK
from ..bodies import create_record_fields, generate_items

OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    # The server would start to reject calls at 1,000 pending requests.
    ("grpc.server.max_pending_requests", 100_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.enable_channelz", 0),
]


@cache
def get_record_class():
    """Build the message from a descriptor, which avoids a `protoc` step and runs as fast."""
    from google.protobuf import descriptor_pb2, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="record.proto", syntax="proto3")
    add = file.message_type.add(name="Record").field.add
    add(name="id", number=1, type="TYPE_INT64")
    add(name="name", number=2, type="TYPE_STRING")
    add(name="tags", number=3, type="TYPE_STRING", label="LABEL_REPEATED")
    add(name="data", number=4, type="TYPE_BYTES")
    return message_factory.GetMessages([file])["Record"]


def get_codec(typed):
    """Return the encoder and the decoder."""
    return (
        (get_record_class().SerializeToString, get_record_class().FromString)
        if typed
        else (None, None)
    )


def configure_server(
    server, echo, stream_items, check_upload, echo_items, typed, certificate_directory
):
    encode, decode = get_codec(typed)
    handlers = {
        "Echo": grpc.unary_unary_rpc_method_handler(echo, decode, encode),
        "Items": grpc.unary_stream_rpc_method_handler(stream_items),
        "Upload": grpc.stream_unary_rpc_method_handler(check_upload),
        "EchoItems": grpc.stream_stream_rpc_method_handler(echo_items),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Bench", handlers)])
    server.add_registered_method_handlers("Bench", handlers)
    if certificate_directory:
        pem = (certificate_directory / "server.pem").read_bytes()
        port = server.add_secure_port(f"{LOOPBACK}:0", grpc.ssl_server_credentials([(pem, pem)]))
    else:
        port = server.add_insecure_port(f"{LOOPBACK}:0")
    return f"{LOOPBACK}:{port}"


@contextmanager
def serve_sync(typed=False, certificate_directory=None):
    def echo(request, context):
        return request

    def stream_items(item_request, context):
        yield from generate_items(item_request)

    def check_upload(items, context):
        return b"%d" % sum(map(eq, generate_items(next(items)), items, strict=True))

    def echo_items(items, context):
        yield from items

    server = grpc.server(ThreadPoolExecutor(8), options=OPTIONS)
    handlers = echo, stream_items, check_upload, echo_items
    address = configure_server(server, *handlers, typed, certificate_directory)
    server.start()
    yield address


@asynccontextmanager
async def serve_aio(typed=False, certificate_directory=None):
    async def echo(request, context):
        return request

    async def stream_items(item_request, context):
        for item in generate_items(item_request):
            await context.write(item)

    async def check_upload(_, context):
        expected_items, correct_count = generate_items(await context.read()), 0
        while (item := await context.read()) is not grpc.aio.EOF:
            correct_count += item == next(expected_items)
        return b"%d" % correct_count

    async def echo_items(_, context):
        while (item := await context.read()) is not grpc.aio.EOF:
            await context.write(item)

    server = grpc.aio.server(options=OPTIONS)
    handlers = echo, stream_items, check_upload, echo_items
    address = configure_server(server, *handlers, typed, certificate_directory)
    await server.start()
    yield address


def open_channel(api, address, certificate_directory=None, options=OPTIONS):
    if not certificate_directory:
        return api.insecure_channel(address, options)
    credentials = grpc.ssl_channel_credentials((certificate_directory / "ca.pem").read_bytes())
    return api.secure_channel(address, credentials, options)


class AioAdapter(Adapter):
    def __init__(self, channel, typed=False):
        def prepare_record(body):
            return create_echo_pair(get_record_class()(**create_record_fields(body)))

        # Generated stubs pass `_registered_method` too.
        echo = channel.unary_unary("/Bench/Echo", *get_codec(typed), _registered_method=True)
        self.open_stream = channel.unary_stream("/Bench/Items", _registered_method=True)
        self.open_upload = channel.stream_unary("/Bench/Upload", _registered_method=True)
        self.open_echo = channel.stream_stream("/Bench/EchoItems", _registered_method=True)
        super().__init__(echo, prepare=prepare_record if typed else create_echo_pair)

    async def stream(self, item_request, on_item):
        await self.read_items(self.open_stream(item_request), on_item)

    async def echo_items(self, item_request, on_item):
        await self.read_items(self.open_echo(generate_items(item_request)), on_item)

    async def upload(self, item_request, items):
        return await self.open_upload(chain([item_request], items))

    async def read_items(self, stream, on_item):
        read = stream.read
        while (item := await read()) is not grpc.aio.EOF:
            on_item(item)


class BlockingAdapter(AioAdapter):
    """Its coroutines block the event loop, which has no other work."""

    async def upload(self, item_request, items):
        return self.open_upload(chain([item_request], items))

    async def read_items(self, stream, on_item):
        for item in stream:
            on_item(item)


@asynccontextmanager
async def connect_aio(address, typed=False, certificate_directory=None):
    async with open_channel(grpc.aio, address, certificate_directory) as channel:
        yield AioAdapter(channel, typed)


@asynccontextmanager
async def connect_blocking(address):
    # Reads a stream on the caller's thread, which is faster.
    options = [*OPTIONS, ("SingleThreadedUnaryStream", 1)]
    with open_channel(grpc, address, options=options) as channel:
        yield BlockingAdapter(channel)
