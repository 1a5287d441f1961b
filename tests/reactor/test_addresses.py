"""How `connect` validates its address and options, and diagnoses the peer's response."""

import json
import socket
import ssl
from contextlib import asynccontextmanager, suppress

import pytest
import trio
import trio.testing
import trustme
from client_adapters import connect, on_all_clients, trio_only
from raw_peers import ERROR, HELLO, REPLY, pack_frame, pack_hello

from pipeclient import ConnectFailed, Limits
from pipeclient.reactor.trio_backend import open_unwrapping_nursery

pytestmark = on_all_clients


async def call_echo(address, **options):
    async with connect(address, **options) as client:
        return (await client.call(b"hi")).body


@asynccontextmanager
async def open_foreign_listener(handle_connection):
    async def run_handler(stream):
        with suppress(trio.BrokenResourceError):
            await handle_connection(stream)

    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    async with open_unwrapping_nursery() as nursery:
        await nursery.start(trio.serve_listeners, run_handler, listeners)
        yield f"127.0.0.1:{listeners[0].socket.getsockname()[1]}"
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize(
    "address_format",
    [
        "127.0.0.1:{}",
        "tcp://127.0.0.1:{}/",
        "TCP://127.0.0.1:{}",
        " 127.0.0.1:{}\n",
        "localhost:{}",
        "tcp://LocalHost:{}",
    ],
)
async def test_common_address_formats_connect(address_format, address):
    assert await call_echo(address_format.format(address.rpartition(":")[2])) == b"hi"


def has_ipv6():
    with suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


@pytest.mark.skipif(not has_ipv6(), reason="no IPv6 loopback")
@pytest.mark.parametrize("address_format", ["[::1]:{}", "tcp://[0:0:0:0:0:0:0:1]:{}"])
async def test_ipv6_address_connects(address_format, server):
    async with server.listen("[::1]:0") as address:
        assert address.startswith("tcp://[::1]:")
        assert await call_echo(address_format.format(address.rpartition(":")[2])) == b"hi"


@pytest.mark.skipif(not hasattr(socket, "AF_UNIX"), reason="no Unix sockets")
async def test_unix_socket_address_connects(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # The length of a Unix socket path is limited.
    with pytest.raises(ConnectFailed, match=r"unix://My app\.sock.*No such file"):
        await call_echo("unix://My app.sock")
    async with server.listen("unix://My app.sock") as address:
        assert await call_echo(address) == b"hi"


@pytest.mark.parametrize(
    ("address", "text"),
    [
        ("", "expected host:port"),
        ("localhost", "expected host:port"),
        ("7400", "expected host:port"),
        ("localhost:http", "expected host:port"),
        ("localhost:-1", "expected host:port"),
        ("::1:7400", r"\[::1\]:7400"),
        ("tcp://localhost:7400/path", "expected host:port"),
        ("tcp://user@localhost:7400", "expected host:port"),
        (":7400", "host is missing"),
        ("localhost:0", "from 1 to 65535"),
        ("localhost:65536", "from 1 to 65535"),
        pytest.param("localhost:" + "9" * 5000, "from 1 to 65535", id="endless port"),
        ("[localhost]:7400", "localhost"),
        ("http://localhost:7400", "tcp, tls, udp, unix"),
        ("unix://", "socket's path"),
    ],
)
async def test_invalid_address_raises_a_descriptive_error(address, text):
    with pytest.raises(ValueError, match=f"bad address.*{text}"):
        await call_echo(address, lazy=True)


@pytest.mark.parametrize("address", [None, 7400, b"localhost:7400", ("localhost", 7400)])
@trio_only("the other clients also take a list of addresses, so their errors differ")
async def test_address_of_the_wrong_type_raises_a_descriptive_error(address):
    with pytest.raises(TypeError, match="an address is a string such as"):
        await call_echo(address)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"timeout": -1}, ValueError, "timeout must be"),
        ({"connect_timeout": float("nan")}, ValueError, "connect_timeout must be"),
        ({"timeout": "5"}, TypeError, "number of seconds"),
        ({"limits": {"max_frame": 100}}, TypeError, "Limits"),
        ({"reconnect": True}, TypeError, "Backoff"),
        ({"on_push": "print"}, TypeError, "on_push must be a function"),
        ({"hello": {"token": 1}}, TypeError, "strings"),
        ({"tls": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}, ValueError, "plain text"),
        ({"timeuot": 5}, TypeError, "timeuot"),
    ],
)
async def test_invalid_option_raises_a_descriptive_error(options, error, text, address):
    with pytest.raises(error, match=text):
        await call_echo(address, **options)


@pytest.mark.parametrize(
    "field", [{"max_frame": 19}, {"max_in_flight": 0}, {"max_buffer": 1.5}, {"idle_timeout": -1}]
)
def test_invalid_limit_is_named_in_the_error(field):
    with pytest.raises(ValueError, match=next(iter(field))):
        Limits(**field)


async def test_refused_connection_is_reported():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(ConnectFailed, match=f"{address}.*refused") as caught:
            await call_echo(address)
    assert not caught.value.maybe_ran


async def test_unresolvable_hostname_is_reported():
    class FailingResolver:
        async def getaddrinfo(self, *_):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    trio.socket.set_custom_hostname_resolver(FailingResolver())
    with pytest.raises(ConnectFailed, match=r"nowhere\.invalid:7400.*not known"):
        await call_echo("nowhere.invalid:7400")


async def test_address_function_must_return_a_stream():
    with pytest.raises(ConnectFailed, match=r"not a trio\.abc\.Stream"):
        await call_echo(trio.lowlevel.checkpoint)


PREFACES = {
    "HTTP": (b"HTTP/1.1 400 Bad Request\r\n\r\n", "it sent b'HTTP/1.1 400.*looks like HTTP"),
    "SSH": (b"SSH-2.0-OpenSSH_9.6\r\n", "looks like SSH"),
    "TLS alert": (b"\x15\x03\x01\x00\x02\x02\x46", "looks like TLS"),
    "short banner": (b"+OK\r\n", r"not a pipeclient server: it sent b'\+OK"),
    "HTTP/2": (bytes.fromhex("000006 04 00 00000000 000500004000"), "not a pipeclient server"),
    "no HELLO": (pack_frame(REPLY, 1), "not a pipeclient server"),
    "refusal": (pack_frame(ERROR, 0, b"go\x1baway", arg=9), r"UNAUTHORIZED: go\\x1baway"),
    "invalid limit": (pack_hello(max_in_flight=0), "invalid HELLO: max_in_flight"),
    "version 0": (pack_frame(HELLO, int.from_bytes(b"pipeclnt"), b"{}"), "version 0"),
    "version 2": (pack_frame(HELLO, int.from_bytes(b"pipeclnt"), b"{}", type=2), "version 2"),
}


@pytest.mark.parametrize("case", PREFACES)
async def test_foreign_preface_is_identified_without_waiting_for_a_close(case):
    preface, text = PREFACES[case]

    async def handle_connection(stream):
        await stream.send_all(preface)
        await trio.sleep_forever()

    async with open_foreign_listener(handle_connection) as address:
        with pytest.raises(ConnectFailed, match=f"{address}.*{text}"):
            await call_echo(address)


async def test_refusal_in_place_of_hello_keeps_its_details():
    block = json.dumps({"error": json.dumps({"details": {"realm": "test"}})}).encode()

    async def handle_connection(stream):
        body = len(block).to_bytes(2) + block + b"no token"
        await stream.send_all(pack_frame(ERROR, 0, body, flags=1, arg=9))
        await trio.sleep_forever()

    async with open_foreign_listener(handle_connection) as address:
        with pytest.raises(ConnectFailed, match="UNAUTHORIZED: no token") as caught:
            await call_echo(address)
    assert caught.value.__cause__.details == {"realm": "test"}


async def test_http_server_that_waits_for_a_complete_request_is_identified():
    async def handle_connection(stream):
        request = b""
        while b"\r\n\r\n" not in request:
            request += await stream.receive_some()
        await stream.send_all(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    async with open_foreign_listener(handle_connection) as address:
        with pytest.raises(ConnectFailed, match="looks like HTTP"):
            await call_echo(address)


@pytest.fixture
def server_tls():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    return context


async def test_plaintext_connection_to_a_tls_server_is_identified(server, server_tls):
    async with server.listen("tls://127.0.0.1:0", tls=server_tls) as address:
        with pytest.raises(ConnectFailed, match=r"TLS|tls://"):
            await call_echo(address.replace("tls://", "tcp://"))


async def test_close_without_an_alert_suggests_a_tls_port(server_tls):
    async def handle_connection(stream):
        await trio.SSLStream(stream, server_tls, server_side=True).do_handshake()

    async with open_foreign_listener(handle_connection) as address:
        with pytest.raises(ConnectFailed, match=r"TLS|tls://"):
            await call_echo(address)


@pytest.mark.parametrize("sent", [b"", pack_hello()[:-1]])
async def test_port_that_never_finishes_its_hello_times_out(sent, autojump_clock):
    async def open_stream():
        local_stream, remote_stream = trio.testing.memory_stream_pair()
        await remote_stream.send_all(sent)
        return local_stream

    with pytest.raises(ConnectFailed, match="HELLO timed out after 3 s"):
        await call_echo(open_stream, connect_timeout=3)
    assert trio.current_time() == 3
