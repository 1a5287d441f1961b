"""pipeclient's server, with a route for everything that is timed."""

import os
import ssl
import time
from collections import Counter, defaultdict

import trio

import server_stub

from ..addresses import LOOPBACK
from ..bodies import generate_items
from ..instructions import pop_instruction_count
from . import pipeclient_protocol as route

EPHEMERAL_ADDRESS = f"tcp://{LOOPBACK}:0"


def serve(
    address=EPHEMERAL_ADDRESS,
    certificate_directory=None,
    typed=False,
    named=False,
    intercepted=False,
    request_streams=False,
    **options,
):
    """Listen on the running event loop. Only the waiting routes require it to be trio."""
    options = route.create_options(**options)
    if intercepted:
        options["interceptors"] = [call_next_handler]
    server = server_stub.Server(**options)
    add_echo_routes(server)
    add_one_way_routes(server)
    add_waiting_routes(server)
    if named:
        server.route(route.NAMED_ECHO)(echo)
    if request_streams:
        add_request_stream_routes(server)
    if typed:

        @server.method(route.get_typed_echo_method())
        async def echo_record(record, request):
            return record

    tls = None
    if certificate_directory:
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(certificate_directory / "server.pem")
    return server.listen(address, tls=tls)


def create_worker_server():
    """Return a server without keyed routes, which gunicorn can run in several workers."""
    server = server_stub.Server()
    server.route(route.ECHO)(echo)

    @server.route(route.CPU_BOUND)
    async def append_checksum(request):
        return request.body + route.compute_checksum(request.body[0])

    @server.route(route.PROCESS_ID)
    async def get_process_id(request):
        return b"%d" % os.getpid()

    # The operating system's figure for another process has only clock-tick resolution.
    @server.route(route.CPU_TIME)
    async def get_cpu_time(request):
        return b"%r" % time.process_time()

    @server.route(route.INSTRUCTION_COUNT)
    async def get_instruction_count(request):
        return b"%d" % pop_instruction_count()

    return server


def serve_echo():
    return create_worker_server().listen(EPHEMERAL_ADDRESS)


def serve_reference():
    return server_stub.reference().listen(EPHEMERAL_ADDRESS)


async def echo(request):
    return request.body


async def call_next_handler(request, call_next):
    return await call_next(request)


def add_echo_routes(server):
    server.route(route.ECHO)(echo)
    server.route(route.KEYED, order=lambda request: request.body[:8])(echo)
    server.route(route.UNORDERED, order="none")(echo)

    @server.route(route.THREAD)
    def echo_on_thread(request):
        return request.body

    @server.route(route.HEADERS)
    async def echo_with_headers(request):
        return request


def add_request_stream_routes(server):
    @server.route(route.UPLOAD, request_stream=True)
    async def check_upload(request):
        expected_items, correct_count = generate_items(request.body), 0
        async for item in request.stream:
            correct_count += item.body == next(expected_items)
        return b"%d" % correct_count

    @server.route(route.ECHO_ITEMS, request_stream=True)
    async def echo_items(request):
        async for item in request.stream:
            yield item.body


def add_one_way_routes(server):
    byte_counts = Counter()

    @server.route(route.NOTIFY)
    async def count_bytes(request):
        byte_counts[request.peer] += len(request.body)

    @server.route(route.BYTE_COUNT)
    async def pop_byte_count(request):
        return b"%d" % byte_counts.pop(request.peer, 0)

    @server.route(route.STREAM)
    async def stream_items(request):
        for item in generate_items(request.body):
            yield item

    @server.route(route.PUSH)
    async def push_items(request):
        for item in generate_items(request.body):
            request.peer.push(item)


def add_waiting_routes(server):
    """Add routes that keep requests in flight until the client has sent them all."""
    semaphore, barriers, arrival_counts = trio.Semaphore(0), defaultdict(trio.Event), Counter()

    @server.route(route.ACQUIRE)
    async def acquire_semaphore(request):
        await semaphore.acquire()

    @server.route(route.RELEASE, order="none")
    async def release_semaphore(request):
        semaphore.release()

    @server.route(route.BARRIER, order=lambda request: request.body)
    async def wait_at_barrier(request):
        size = int(request.body.split()[1])
        arrival_counts[size] += 1
        if arrival_counts[size] % size:
            await barriers[size].wait()
        else:
            barriers.pop(size).set()
        return request.body
