"""close_notify, half-closes, truncation and rejected certificates, in TLS 1.2 and 1.3."""

import asyncio
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import trio
import trustme
from backends import parametrize_all_backends

from pipeclient import ConnectFailed, ConnectionLost, Limits
from pipeclient.layouts import Id, Layout, Length, Type
from server_stub import Server, Stub

LAYOUT = Layout([Length(1, "body"), Id(1), Type(1)], notify_id=0)
AUTHORITY = trustme.CA()
SERVER_CERTIFICATE = AUTHORITY.issue_cert("127.0.0.1")
CLIENT_CERTIFICATE = AUTHORITY.issue_cert("client.test")
UNTRUSTED_CERTIFICATE = trustme.CA().issue_cert("client.test")


@pytest.fixture(params=[ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3], ids=["1.2", "1.3"])
def client_context(request):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.maximum_version = request.param
    AUTHORITY.configure_trust(context)
    return context


def create_server_context(is_mutual=False):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    SERVER_CERTIFICATE.configure_cert(context)
    if is_mutual:
        AUTHORITY.configure_trust(context)
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def create_echo_server(sleep=trio.sleep, **options):
    server = Server(layout=LAYOUT, **options)

    @server.route(0)
    async def echo_after_delay(request):
        await sleep(0.002)
        return request.body

    return server


def open_stub(server, context, backend="trio"):
    return Stub(server, address="tls://127.0.0.1:0", tls=context, backend=backend)


def pack_requests(count):
    return b"".join(bytes([1, id, 0, id]) for id in range(1, count + 1))


class RawTlsPeer:
    """Sends nothing until it must read, so that one segment can hold several records."""

    def __init__(self, sock, context, hostname=None):
        sock.settimeout(5)
        self.socket, self.incoming, self.outgoing = sock, ssl.MemoryBIO(), ssl.MemoryBIO()
        self.tls = context.wrap_bio(self.incoming, self.outgoing, hostname is None, hostname)
        self.run_operation(self.tls.do_handshake)

    def run_operation(self, operation):
        while True:
            try:
                return operation()
            except ssl.SSLWantReadError:
                self.flush()
                if data := self.socket.recv(65_536):
                    self.incoming.write(data)
                else:
                    self.incoming.write_eof()

    def flush(self):
        if self.outgoing.pending:
            self.socket.sendall(self.outgoing.read())

    def queue_close_notify(self):
        with pytest.raises(ssl.SSLWantReadError):
            self.tls.unwrap()

    def read_until_close_notify(self):
        data = b""
        try:
            while record := self.run_operation(self.tls.read):
                data += record
        except ssl.SSLZeroReturnError:
            pass
        return data


@contextmanager
def connect_raw_client(server, context, backend="trio"):
    with open_stub(server, create_server_context(), backend) as stub:
        port = int(stub.address.rpartition(":")[2])
        with socket.create_connection(("127.0.0.1", port)) as sock:
            yield RawTlsPeer(sock, context, "127.0.0.1")


@contextmanager
def run_raw_server(serve):
    """Yield an address, and the future of `serve(peer)` for its one connection."""

    def accept_connection():
        with listener.accept()[0] as sock:
            return serve(RawTlsPeer(sock, create_server_context()))

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as executor:
        listener.settimeout(5)
        yield f"tls://127.0.0.1:{listener.getsockname()[1]}", executor.submit(accept_connection)


@pytest.mark.parametrize("library", [trio, asyncio], ids=["trio", "asyncio"])
@pytest.mark.parametrize("max_in_flight", [100, 2], ids=["reading", "paused"])
@pytest.mark.parametrize("ending", ["close_notify", "FIN"])
def test_half_closed_client_gets_every_reply_and_close_notify(
    client_context, ending, max_in_flight, library
):
    server = create_echo_server(library.sleep, limits=Limits(max_in_flight=max_in_flight))
    with connect_raw_client(server, client_context, library.__name__) as peer:
        peer.tls.write(pack_requests(10))  # In TLS 1.3, these share a segment with Finished.
        if ending == "close_notify":
            peer.queue_close_notify()
        else:
            peer.flush()
            peer.socket.shutdown(socket.SHUT_WR)
        assert peer.read_until_close_notify() == pack_requests(10)


@pytest.mark.parametrize("sent_size", [2, 12], ids=["header", "payload"])
def test_server_answers_a_truncated_record_with_an_alert(client_context, sent_size):
    with connect_raw_client(create_echo_server(), client_context) as peer:
        peer.flush()
        peer.tls.write(b"\1\0\0x")
        peer.socket.sendall(peer.outgoing.read(sent_size))
        peer.outgoing.read()
        peer.socket.shutdown(socket.SHUT_WR)
        with pytest.raises(ssl.SSLError, match="ALERT"):
            peer.read_until_close_notify()


def test_server_answers_a_corrupt_record_with_an_alert(client_context):
    with connect_raw_client(create_echo_server(), client_context) as peer:
        peer.outgoing.write(b"\x17\x03\x03\x00\x20" + bytes(32))
        with pytest.raises(ssl.SSLError, match="BAD_RECORD_MAC"):
            peer.read_until_close_notify()


@parametrize_all_backends
async def test_close_notify_in_both_directions_confirms_one_way_messages(backend, client_context):
    def serve(peer):
        data = peer.read_until_close_notify()
        peer.tls.unwrap()
        peer.flush()
        return data

    with run_raw_server(serve) as (address, result):
        async with backend.connect(address, layout=LAYOUT, tls=client_context) as client:
            await client.notify(b"x")
        assert result.result() == b"\1\0\0x"


@parametrize_all_backends
async def test_truncated_record_confirms_no_one_way_message(backend, client_context):
    def serve(peer):
        peer.read_until_close_notify()
        peer.flush()
        peer.tls.unwrap()
        peer.socket.sendall(peer.outgoing.read()[:-1])

    with run_raw_server(serve) as (address, _), pytest.raises(ConnectionLost) as caught:
        async with backend.connect(address, layout=LAYOUT, tls=client_context) as client:
            await client.notify(b"x")
    assert caught.value.maybe_ran


@parametrize_all_backends
async def test_client_reads_the_reply_before_close_notify_and_answers_it(backend, client_context):
    def serve(peer):
        peer.tls.write(peer.run_operation(peer.tls.read))
        peer.queue_close_notify()
        return peer.read_until_close_notify()

    with run_raw_server(serve) as (address, result):
        options = {"layout": LAYOUT, "tls": client_context, "reconnect": None}
        async with backend.connect(address, **options) as client:
            assert (await client.call(b"x")).body == b"x"
            await backend.wait_until(result.done)
        assert result.result() == b""


@parametrize_all_backends
async def test_push_that_arrives_with_the_handshake_is_delivered(backend, client_context):
    pushed_bodies = []

    def serve(peer):
        peer.tls.write(b"\1\0\0x")  # In TLS 1.2, it shares a segment with Finished.
        peer.read_until_close_notify()

    options = {"tls": client_context, "on_push": lambda push: pushed_bodies.append(push.body)}
    with run_raw_server(serve) as (address, _):
        async with backend.connect(address, layout=LAYOUT, **options):
            await backend.wait_until(lambda: pushed_bodies)
    assert pushed_bodies == [b"x"]


@pytest.mark.parametrize("certificate", [None, UNTRUSTED_CERTIFICATE], ids=["none", "untrusted"])
@parametrize_all_backends
async def test_rejected_certificate_is_a_refusal_under_a_layout(
    backend, client_context, certificate
):
    if certificate is not None:
        certificate.configure_cert(client_context)
    with open_stub(create_echo_server(), create_server_context(is_mutual=True)) as stub:
        options = {"layout": LAYOUT, "tls": client_context, "lazy": True}
        async with backend.connect(stub.address, **options) as client:
            with pytest.raises(ConnectFailed, match="ALERT") as caught:
                await client.call(b"x", idempotent=True)
    assert not caught.value.maybe_ran


@pytest.mark.parametrize("ticket_count", [2, 0])
@parametrize_all_backends
async def test_accepted_certificate_connects_under_a_layout(backend, client_context, ticket_count):
    CLIENT_CERTIFICATE.configure_cert(client_context)
    server_context = create_server_context(is_mutual=True)
    server_context.num_tickets = ticket_count
    with open_stub(create_echo_server(), server_context) as stub:
        async with backend.connect(stub.address, layout=LAYOUT, tls=client_context) as client:
            assert (await client.call(b"x")).body == b"x"
