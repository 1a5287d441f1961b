import hashlib
import os
import ssl

import pytest
import trio
import trustme
from client_adapters import connect, connect_pool, on_all_clients, trio_only
from networks import RECORD, create_recording_server, listen_until_stopped, open_tcp_stream
from timeouts import wait_until

from pipeclient import ConnectFailed, ErrorCode, RemoteError
from server_stub import SHA256, SLEEP

pytestmark = on_all_clients

ANY_PORT = "tls://127.0.0.1:0"
AUTHORITY, UNTRUSTED_AUTHORITY = trustme.CA(), trustme.CA()


def create_server_context(name="127.0.0.1", authority=AUTHORITY, mutual=False):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(name).configure_cert(context)
    if mutual:
        AUTHORITY.configure_trust(context)
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def create_client_context(name=None, authority=AUTHORITY, version=ssl.TLSVersion.TLSv1_3):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.maximum_version = version
    AUTHORITY.configure_trust(context)
    if name:
        authority.issue_cert(name).configure_cert(context)
    return context


@pytest.fixture
def server():
    return create_recording_server()


@pytest.fixture
async def address(server):
    async with server.listen(ANY_PORT, tls=create_server_context()) as bound:
        yield bound


async def test_pipelined_and_large_requests_work_over_tls(server, address):
    bodies = [b"%d" % n for n in range(500)] + [os.urandom(2**22)] * 3
    async with connect(address, tls=create_client_context()) as client:
        assert [reply.body for reply in await client.call_many(bodies)] == bodies
        assert server.peers[0].certificate is None


async def test_default_tls_context_trusts_only_the_system_roots(address, monkeypatch):
    with pytest.raises(ConnectFailed, match="CERTIFICATE_VERIFY_FAILED"):
        async with connect(address):
            pass
    with AUTHORITY.cert_pem.tempfile() as path:
        monkeypatch.setenv("SSL_CERT_FILE", path)
        async with connect(address) as client:
            assert (await client.call(b"x")).body == b"x"


@pytest.mark.parametrize(
    "invalid_options", [{"name": "other.test"}, {"authority": UNTRUSTED_AUTHORITY}]
)
async def test_invalid_server_certificate_fails_waiting_requests_immediately(
    server, invalid_options
):
    async with (
        server.listen(ANY_PORT, tls=create_server_context(**invalid_options)) as address,
        connect(address, tls=create_client_context(), lazy=True) as client,
    ):
        with pytest.raises(ConnectFailed, match="CERTIFICATE_VERIFY_FAILED") as caught:
            await client.call(b"", type=RECORD)
    assert (caught.value.maybe_ran, server.handled_bodies) == (False, [])


async def test_mutual_tls_exposes_the_client_certificate_to_the_server():
    def authorize_peer(peer):
        if ("DNS", "billing.test") not in peer.certificate["subjectAltName"]:
            raise RemoteError(ErrorCode.UNAUTHORIZED, "billing only")

    server = create_recording_server(on_connect=authorize_peer)
    async with server.listen(ANY_PORT, tls=create_server_context(mutual=True)) as address:
        async with connect(address, tls=create_client_context("billing.test")) as client:
            assert (await client.call(b"x")).body == b"x"
        with pytest.raises(ConnectFailed, match="UNAUTHORIZED: billing only"):
            async with connect(address, tls=create_client_context("sales.test")):
                pass


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
@pytest.mark.parametrize("name", [None, "forged.test"])
async def test_missing_or_untrusted_client_certificate_is_a_rejection(server, name, version):
    async with (
        server.listen(ANY_PORT, tls=create_server_context(mutual=True)) as address,
        connect(
            address, tls=create_client_context(name, UNTRUSTED_AUTHORITY, version), lazy=True
        ) as client,
    ):
        with pytest.raises(ConnectFailed, match="ALERT"):
            await client.call(b"", type=RECORD)
    assert not server.handled_bodies


async def test_cancel_during_a_large_write_keeps_the_connection_usable(address):
    body = os.urandom(15 * 2**20)
    async with connect(address, tls=create_client_context()) as client:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: client.call(body, type=SHA256))
            while client.statistics().bytes_sent < len(body):  # Counted as the write starts.
                await trio.lowlevel.checkpoint()
            nursery.cancel_scope.cancel()
        assert (await client.call(body, type=SHA256)).body == hashlib.sha256(body).digest()
        assert (client.statistics().late_replies, client.statistics().reconnects) == (1, 0)


async def test_client_that_stalls_in_the_tls_handshake_blocks_no_other_and_is_closed(
    address, mock_clock
):
    async with await open_tcp_stream(address) as stalled:
        await stalled.send_all(b"\x16\x03\x01\x02\x00\x01")
        async with connect(address, tls=create_client_context()) as client:
            await client.call(b"")
            mock_clock.jump(10)
            assert await stalled.receive_some() == b""
            assert (await client.call(b"x")).body == b"x"


async def test_stalled_tls_handshake_is_limited_by_connect_timeout():
    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    async with listener:
        address = f"tls://127.0.0.1:{listener.socket.getsockname()[1]}"
        with pytest.raises(ConnectFailed, match="timed out"):
            async with connect(address, tls=create_client_context(), connect_timeout=0.05):
                pass


async def test_plaintext_client_error_reports_that_the_port_uses_tls(address):
    async with connect(address.replace("tls:", "tcp:"), lazy=True) as client:
        with pytest.raises(ConnectFailed, match="TLS"):
            await client.call(b"")


async def test_a_tls_client_does_not_fall_back_to_plain_text(server):
    async with server.listen() as address:
        with pytest.raises(ConnectFailed, match=r"WRONG_VERSION_NUMBER|RECORD_LAYER_FAILURE"):
            async with connect(address.replace("tcp:", "tls:"), tls=create_client_context()):
                pass


@pytest.mark.parametrize("address", ["127.0.0.1:1", "udp://127.0.0.1:1", "unix://none.sock"])
async def test_a_context_with_a_plain_address_is_an_error(server, address):
    for block in (
        connect(address, tls=create_client_context()),
        connect_pool([address], tls=create_client_context()),
        server.listen(address, tls=create_server_context()),
    ):
        with pytest.raises(ValueError, match="plain text"):
            async with block:
                pass


@pytest.mark.parametrize("context", [None, create_client_context()])
@trio_only("it opens no client")
async def test_a_tls_listener_needs_a_servers_context(server, context):
    with pytest.raises(ValueError, match="SSLContext"):
        async with server.listen(ANY_PORT, tls=context):
            pass


async def test_a_restart_over_tls_fails_no_call(nursery):
    stop, context = trio.Event(), create_server_context()
    address = await nursery.start(
        listen_until_stopped, create_recording_server(), ANY_PORT, stop, context
    )
    async with connect(address, tls=create_client_context()) as client:
        id = await client.send(b"0.1", type=SLEEP)
        await client.call(b"")
        stop.set()
        await wait_until(lambda: client.statistics().state != "connected")
        async with create_recording_server(b"new").listen(address, tls=context):
            assert (await client.call(b"", type=RECORD)).body == b"new"
        assert (await client.receive(id)).body == b"0.1"


async def test_one_way_messages_are_delivered_when_a_tls_client_closes(server, address):
    async with connect(address, tls=create_client_context()) as client:
        for _ in range(200):
            await client.notify(bytes(50_000), type=RECORD)
    await wait_until(lambda: len(server.handled_bodies) == 200)
    assert server.handled_bodies == [bytes(50_000)] * 200
