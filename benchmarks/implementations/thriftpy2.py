"""thriftpy2's Cython protocol and transport. A connection has one call in flight."""

import io
import threading
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager

import thriftpy2
from thriftpy2 import rpc
from thriftpy2.contrib.aio.protocol import TAsyncBinaryProtocolFactory
from thriftpy2.protocol import TCyBinaryProtocolFactory
from thriftpy2.transport import TCyBufferedTransportFactory

from ..adapter import Adapter
from ..addresses import LOOPBACK, split_address
from ..programs import find_free_port, wait_until_listening

DEFINITION = "service Echo { binary echo(1: binary body) }"
SERVICE = thriftpy2.load_fp(io.StringIO(DEFINITION), "echo_thrift").Echo
OPTIONS = {
    "proto_factory": TCyBinaryProtocolFactory(decode_response=False),
    "trans_factory": TCyBufferedTransportFactory(),
}
TIMEOUT_MS = 30_000


class EchoHandler:
    def echo(self, body):
        return body


@contextmanager
def serve():
    port = find_free_port()
    server = rpc.make_server(SERVICE, EchoHandler(), LOOPBACK, port, client_timeout=None, **OPTIONS)
    thread = threading.Thread(target=server.serve, daemon=True)
    thread.start()
    if not wait_until_listening(port, thread.is_alive):
        raise RuntimeError(f"the thriftpy2 server did not listen on port {port}")
    yield f"{LOOPBACK}:{port}"


@asynccontextmanager
async def connect(address):
    def connect_thread():
        client = rpc.make_client(SERVICE, *split_address(address), timeout=TIMEOUT_MS, **OPTIONS)
        return stack.enter_context(closing(client)).echo

    with ExitStack() as stack:
        adapter = Adapter(None)
        adapter.connect_thread = connect_thread
        yield adapter


@asynccontextmanager
async def connect_aio(address):
    client = await rpc.make_aio_client(
        SERVICE,
        *split_address(address),
        proto_factory=TAsyncBinaryProtocolFactory(decode_response=False),
        timeout=None,  # it would start a timer for each read
    )
    with closing(client):
        yield Adapter(client.echo)
