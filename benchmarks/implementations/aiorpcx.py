"""aiorpcX. Its protocol is JSON, so its bodies are text."""

from contextlib import asynccontextmanager
from functools import partial

import aiorpcx

from ..adapter import Adapter
from ..addresses import LOOPBACK, get_socket_address, split_address

MAX_CONCURRENCY = 100_000


class UnthrottledSession(aiorpcx.RPCSession):
    cost_hard_limit = 0
    bw_cost_per_byte = 0
    initial_concurrent = MAX_CONCURRENCY

    def __init__(self, transport):
        super().__init__(transport)
        # No public setting raises the limit of 50 to 250 outgoing requests.
        self._outgoing_concurrency = aiorpcx.session.Concurrency(MAX_CONCURRENCY)

    def _recalc_concurrency(self):
        self._req_times.clear()

    def default_framer(self):
        return aiorpcx.NewlineFramer(max_size=0)

    async def handle_request(self, request):
        return request.args[0]


@asynccontextmanager
async def serve():
    server = await aiorpcx.serve_rs(UnthrottledSession, LOOPBACK, 0)
    yield get_socket_address(server.sockets[0])


@asynccontextmanager
async def connect(address):
    async with aiorpcx.connect_rs(
        *split_address(address), session_factory=UnthrottledSession
    ) as client:
        call = partial(client.send_request, "echo")
        yield Adapter(call, prepare=lambda body: ([body.decode()], body.decode()))
