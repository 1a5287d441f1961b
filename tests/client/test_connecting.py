"""Names with several addresses, failures to connect, and mistyped options."""

import socket
import ssl
import subprocess
import sys

import pytest
import trio
import trustme
from client_adapters import connect, on_all_clients
from networks import RECORD, create_recording_server, open_network
from timeouts import TEST_TIMEOUT

import pipeclient
from pipeclient import ConnectFailed, ErrorCode, Observer, RemoteError, RequestTimeout
from pipeclient.layouts import MEMCACHED

pytestmark = on_all_clients


class LoopbackResolver:
    """Resolves every name to several ports of 127.0.0.1, since macOS has no other loopback host."""

    def __init__(self, *ports):
        self._ports = ports

    async def getaddrinfo(self, host, port, family, type, *_):
        return [(socket.AF_INET, type, 0, "", ("127.0.0.1", port)) for port in self._ports]


class FailureRecorder(Observer):
    def __init__(self):
        self.errors = []

    def connect_failed(self, address, error):
        self.errors.append(error)


def resolve_to(*ports):
    trio.socket.set_custom_hostname_resolver(LoopbackResolver(*ports))


def reject_client(peer):
    raise RemoteError(ErrorCode.UNAUTHORIZED)


def create_tls_contexts():
    authority = trustme.CA()
    server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    client_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert("orders.test").configure_cert(server_context)
    authority.configure_trust(client_context)
    return server_context, client_context


async def get_server_name(client, **options):
    return (await client.call(b"", type=RECORD, **options)).body


@pytest.fixture
def start_server(nursery):
    """Starts a server that replies to RECORD with its name, and returns its port."""

    async def serve(server, scheme, tls, task_status):
        async with server.listen(f"{scheme}://127.0.0.1:0", tls=tls) as address:
            task_status.started(int(address.rpartition(":")[2]))
            await trio.sleep_forever()

    def start_server(name, scheme="tcp", tls=None, **options):
        return nursery.start(serve, create_recording_server(name, **options), scheme, tls)

    return start_server


@pytest.fixture
def silent_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


async def test_a_first_connection_passes_addresses_that_fail_at_each_step(
    start_server, closed_port
):
    server_tls, client_tls = create_tls_contexts()
    resolve_to(
        closed_port,
        await start_server(b"untrusted", "tls", create_tls_contexts()[0]),
        await start_server(b"refusing", "tls", server_tls, on_connect=reject_client),
        await start_server(b"stale", "tls", server_tls),
        await start_server(b"healthy", "tls", server_tls),
    )

    async def check_server(client):
        if await get_server_name(client) == b"stale":
            raise RuntimeError("stale replica")

    async with connect("tls://orders.test:1", tls=client_tls, on_connect=check_server) as client:
        assert await get_server_name(client) == b"healthy"


@pytest.mark.parametrize("scheme", ["tcp", "tls"])
async def test_a_first_connection_passes_a_silent_address(start_server, silent_port, scheme):
    server_tls, client_tls = create_tls_contexts() if scheme == "tls" else (None, None)
    resolve_to(silent_port, await start_server(b"healthy", scheme, server_tls))
    async with connect(f"{scheme}://orders.test:1", tls=client_tls, connect_timeout=1) as client:
        assert await get_server_name(client) == b"healthy"


async def test_a_slow_address_keeps_the_whole_connect_timeout(start_server, silent_port):
    resolve_to(await start_server(b"slow"), silent_port)
    options = {"connect_timeout": 1.5, "on_connect": lambda _: trio.sleep(0.8)}
    async with connect("orders.test:1", **options) as client:
        assert await get_server_name(client) == b"slow"


async def test_a_refusal_is_reported_rather_than_a_closed_port(start_server, closed_port):
    resolve_to(await start_server(b"", on_connect=reject_client), closed_port)
    async with connect("orders.test:1", lazy=True) as client:
        with pytest.raises(ConnectFailed, match="UNAUTHORIZED"):
            await client.call(b"")


@pytest.mark.parametrize("is_bound", [False, True])
async def test_udp_leaves_an_address_that_does_not_answer(start_server, is_bound):
    port = await start_server(b"healthy", "udp")
    with socket.socket(type=socket.SOCK_DGRAM) as silent:
        silent.bind(("127.0.0.1", 0))
        resolve_to(silent.getsockname()[1], port)
        if not is_bound:
            silent.close()
        async with connect("udp://orders.test:1") as client:
            if is_bound:
                with pytest.raises(RequestTimeout):
                    await client.call(b"", timeout=0.05)
            assert await get_server_name(client, idempotent=True) == b"healthy"


async def test_a_tls_name_may_end_with_a_dot(start_server):
    server_tls, client_tls = create_tls_contexts()
    resolve_to(await start_server(b"healthy", "tls", server_tls))
    async with connect("tls://orders.test.:1", tls=client_tls) as client:
        assert await get_server_name(client) == b"healthy"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports a full backlog as EAGAIN")
async def test_a_full_unix_backlog_is_a_failure_to_connect(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as first_client:
        listener.bind("full")
        listener.listen(0)
        first_client.connect("full")
        with pytest.raises(ConnectFailed) as caught:
            async with connect("unix://full", layout=MEMCACHED):
                pass
    assert not caught.value.maybe_ran


async def test_a_subscriber_reconnects_after_refusals_that_its_observer_gets(autojump_clock):
    refusal_count, observer = 0, FailureRecorder()

    async def reject_three_times(peer):
        nonlocal refusal_count
        if (refusal_count := refusal_count + 1) <= 3:
            reject_client(peer)

    async with (
        open_network(create_recording_server(on_connect=reject_three_times)) as network,
        connect(network, lazy=True, on_push=print, observer=observer) as client,
    ):
        await trio.sleep(10)
        assert client.statistics().state == "connected"
    assert [error.__cause__.code for error in observer.errors] == [ErrorCode.UNAUTHORIZED] * 3


async def test_an_observer_gets_a_failed_first_attempt(closed_port):
    observer = FailureRecorder()
    with pytest.raises(ConnectFailed) as caught:
        async with connect(f"127.0.0.1:{closed_port}", observer=observer):
            pass
    assert list(map(str, observer.errors)) == [str(caught.value)]


EXHAUSTION_PROGRAM = """
import asyncio, contextlib, os, resource, sys, threading, trio
from pipeclient import ConnectFailed, aio, blocking, connect

entry_points = aio.Client, blocking.Client, connect  # Completes the lazy imports.

@contextlib.contextmanager
def expect_failure(free_count):
    for thread in threading.enumerate()[1:]:  # A failed client's thread may yet free descriptors.
        thread.join()
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    descriptors = []
    with contextlib.suppress(OSError):
        while True:
            descriptors.append(os.dup(1))
    for _ in range(free_count):
        os.close(descriptors.pop())
    try:
        yield
    except ConnectFailed as error:
        print(error.maybe_ran, "Too many open files" in str(error))
    for descriptor in descriptors:
        os.close(descriptor)

async def open_client(create_client):
    with expect_failure(0):
        async with create_client(sys.argv[1]):
            pass

for free_count in (0, 2, 4):
    client = blocking.Client(sys.argv[1])
    with expect_failure(free_count):
        client.call(b"")
    client.close()
trio.run(open_client, connect)
asyncio.run(open_client(aio.Client))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs RLIMIT_NOFILE")
def test_descriptor_exhaustion_is_a_failure_to_connect(silent_port):
    command = [sys.executable, "-W", "error", "-c", EXHAUSTION_PROGRAM, f"127.0.0.1:{silent_port}"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TEST_TIMEOUT)
    assert (result.stdout, result.stderr) == ("False True\n" * 5, "")


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (pipeclient.connect, "connect"),
        (lambda address, **options: pipeclient.connect_pool([address], **options), "connect_pool"),
        (pipeclient.aio.Client, "Client.__init__"),
        (pipeclient.blocking.Client, "Client.__init__"),
    ],
)
def test_a_mistyped_client_option_names_the_entry_point(function, name):
    with pytest.raises(TypeError, match=rf"^{name}\(\) .* 'retyr'. Did you mean 'retry'\?"):
        function("127.0.0.1:1", retyr=None)


@pytest.mark.parametrize(
    "name", ["call", "invoke", "send", "submit", "notify", "call_many", "map", "stream"]
)
async def test_a_mistyped_request_option_names_the_method(client, name):
    arguments = {"invoke": [None, None], "submit": [b"", print], "call_many": [[]]}.get(name, [b""])
    with pytest.raises(TypeError, match=rf"^Client.{name}\(\) .* Did you mean 'timeout'\?"):
        result = getattr(client, name)(*arguments, timeuot=1)
        await (result.__aenter__() if name in ("map", "stream") else result)


async def test_a_mistyped_parameter_of_a_bulk_call_is_suggested(client):
    with pytest.raises(TypeError, match="Did you mean 'return_errors'"):
        await client.call_many([], return_error=True)
