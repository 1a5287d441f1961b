"""JSON-RPC 2.0: `echo` takes `{"text": ...}` and returns the text, on each library's own server."""

import asyncio
import itertools
import socket
import socketserver
import threading
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from operator import itemgetter

from ..adapter import Adapter
from ..addresses import LOOPBACK, get_socket_address, split_address
from ..programs import find_free_port


def prepare_params(body):
    return {"text": body.decode()}, body.decode()


def create_pylsp_endpoint(connection):
    """Return an endpoint, and the function that reads its messages until the end of input."""
    from pylsp_jsonrpc.endpoint import Endpoint
    from pylsp_jsonrpc.streams import JsonRpcStreamReader, JsonRpcStreamWriter

    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    reader = JsonRpcStreamReader(connection.makefile("rb"))
    writer = JsonRpcStreamWriter(connection.makefile("wb"))
    # The default ID is a UUID, which is slower.
    endpoint = Endpoint({"echo": itemgetter("text")}, writer.write, itertools.count().__next__)
    return endpoint, partial(reader.listen, endpoint.consume)


@contextmanager
def serve_pylsp():
    def handle_connection(connection, *_):
        _, read_messages = create_pylsp_endpoint(connection)
        read_messages()

    server = socketserver.TCPServer((LOOPBACK, 0), handle_connection)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield get_socket_address(server.socket)


@asynccontextmanager
async def connect_pylsp(address):
    with socket.create_connection(split_address(address)) as connection:
        endpoint, read_messages = create_pylsp_endpoint(connection)
        threading.Thread(target=read_messages, daemon=True).start()
        try:
            yield Adapter(
                lambda params: asyncio.wrap_future(endpoint.request("echo", params)),
                prepare=prepare_params,
            )
        finally:
            connection.shutdown(socket.SHUT_RDWR)


@asynccontextmanager
async def serve_tw2():
    import tw2_jsonrpc

    server, port = tw2_jsonrpc.Server(), find_free_port()

    @server.method("echo")
    def echo(text):
        return text

    async with await server.serve_tcp(LOOPBACK, port, peer_cls=tw2_jsonrpc.TcpPeer):
        yield f"{LOOPBACK}:{port}"


@asynccontextmanager
async def connect_tw2(address):
    import tw2_jsonrpc

    async with await tw2_jsonrpc.connect_tcp(*split_address(address)) as peer:
        yield Adapter(partial(peer.call, "echo"), prepare=prepare_params)


def create_echo_method():
    from pipeclient.typed import Method

    return Method("echo", dict[str, str], str, codec="json")


def serve_pipeclient():
    from pipeclient.codecs.jsonrpc import JsonRpcCodec
    from server_stub import Server

    server = Server()

    @server.method(create_echo_method())
    async def echo(params, request):
        return params["text"]

    return server.listen(f"tcp://{LOOPBACK}:0", codec=JsonRpcCodec)


@asynccontextmanager
async def connect_pipeclient(address):
    from pipeclient import aio
    from pipeclient.codecs.jsonrpc import JsonRpcCodec

    async with aio.Client(address, codec=JsonRpcCodec) as client:
        yield Adapter(partial(client.invoke, create_echo_method()), prepare=prepare_params)
