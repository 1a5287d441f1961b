"""Duplicate requests, send errors, stalls and wildcard listeners over UDP."""

import dataclasses
import errno
import os
import socket
import time
from contextlib import asynccontextmanager

import pytest
import trio
import trio.testing
from client_adapters import connect, on_all_clients, trio_only
from raw_peers import ERROR, REPLY, REQUEST, pack_frame

from pipeclient import ConnectionLost, ErrorCode, MessageTooLarge
from pipeclient.layouts import Id, Layout
from server_stub import Server, Stub

pytestmark = on_all_clients
server_only = trio_only("no client takes part")

ANY_PORT = "udp://127.0.0.1:0"
LAYOUT = Layout([Id(2)])


def create_server(**options):
    """Its reply is as many zero bytes as the request's body says."""
    server = Server(**options)
    server.handled_bodies = []

    @server.route(0)
    async def allocate_reply(request):
        server.handled_bodies.append(request.body)
        return bytes(int(request.body))

    return server


def get_port(address):
    return int(address.rpartition(":")[2])


@asynccontextmanager
async def open_raw_client(server):
    async with server.listen(ANY_PORT) as address:
        with trio.socket.socket(type=socket.SOCK_DGRAM) as sock:
            await sock.connect(("127.0.0.1", get_port(address)))

            async def exchange_frames(id, body):
                await sock.send(pack_frame(REQUEST, id, body))
                return await sock.recv(65_536)

            yield exchange_frames


def fail_sends(monkeypatch, method_name, should_fail, code):
    original = getattr(socket.socket, method_name)

    def send_or_fail(sock, data, *args):
        if sock.type == socket.SOCK_DGRAM and should_fail(data):
            raise OSError(code, os.strerror(code))
        return original(sock, data, *args)

    monkeypatch.setattr(socket.socket, method_name, send_or_fail)


@server_only
async def test_duplicate_gets_the_stored_reply_until_that_expires(mock_clock):
    server = create_server()
    async with open_raw_client(server) as exchange_frames:
        for id in (1, 2, 1, 2):
            assert await exchange_frames(id, b"3") == pack_frame(REPLY, id, bytes(3))
            mock_clock.jump(2)
        assert len(server.handled_bodies) == 2
        for _ in range(2):
            mock_clock.jump(5)
            await trio.testing.wait_all_tasks_blocked()
        await exchange_frames(1, b"3")
        assert len(server.handled_bodies) == 3


@server_only
async def test_duplicate_does_not_run_after_its_reply_was_evicted():
    server = create_server()
    async with open_raw_client(server) as exchange_frames:
        for id in range(1, 301):
            await exchange_frames(id, b"60000")
        response = await exchange_frames(1, b"60000")
    assert (response[12], response[13]) == (ERROR, 0)  # No NOT_RUN flag.
    assert int.from_bytes(response[16:20]) == ErrorCode.OVERLOADED
    assert len(server.handled_bodies) == 300


@pytest.mark.parametrize(("evicting_count", "run_count"), [(0, 1), (4, 2)])
async def test_idempotent_request_survives_a_lost_reply(monkeypatch, evicting_count, run_count):
    monkeypatch.setattr("server_stub.reply_cache._MAX_REPLY_BYTES", 1000)
    losses = iter([True])
    fail_sends(monkeypatch, "sendto", lambda data: next(losses, False), errno.ENOBUFS)
    server = create_server()
    async with server.listen(ANY_PORT) as address, connect(address, timeout=5) as client:
        id = await client.send(b"3", idempotent=True)
        await client.call_many([b"2000"] * evicting_count)
        assert (await client.receive(id)).body == bytes(3)
    assert server.handled_bodies.count(b"3") == run_count


@pytest.mark.parametrize("layout", [None, LAYOUT], ids=["native", "layout"])
async def test_stalled_client_fails_and_repeats_no_request(layout):
    server, bodies = create_server(layout=layout), [b"%d" % size for size in range(200)]
    with Stub(server, ANY_PORT) as stub:
        async with connect(stub.address, layout=layout) as client:
            ids = [await client.send(body, idempotent=True) for body in bodies[:64]]
            await trio.lowlevel.checkpoint()
            time.sleep(0.25)
            # Not idempotent, or a delay of the server's thread would cause a valid resend.
            replies = await client.call_many(bodies[64:])
            replies = [await client.receive(id) for id in ids] + replies
    assert [len(reply.body) for reply in replies] == list(range(200))
    assert server.handled_bodies == bodies


@pytest.mark.parametrize(
    ("code", "error_class"), [(errno.EMSGSIZE, MessageTooLarge), (errno.ENOBUFS, ConnectionLost)]
)
@pytest.mark.parametrize("layout", [None, LAYOUT], ids=["native", "layout"])
async def test_send_error_fails_only_its_request(monkeypatch, layout, code, error_class):
    fail_sends(monkeypatch, "send", lambda data: data.endswith(b"fails"), code)
    async with (
        create_server(layout=layout).listen(ANY_PORT) as address,
        connect(address, layout=layout) as client,
    ):
        first, error, last = await client.call_many([b"1", b"fails", b"2"], return_errors=True)
        assert client.statistics().reconnects == 0
    assert (first.body, last.body) == (bytes(1), bytes(2))
    assert (type(error), error.maybe_ran) == (error_class, False)


async def test_idempotent_request_is_sent_again_after_a_send_error(monkeypatch):
    failures = iter([True])
    fail_sends(monkeypatch, "send", lambda data: next(failures, False), errno.ENOBUFS)
    async with create_server().listen(ANY_PORT) as address, connect(address) as client:
        assert (await client.call(b"1", idempotent=True)).body == bytes(1)


async def test_one_way_message_that_cannot_be_sent_is_logged(monkeypatch, caplog):
    fail_sends(monkeypatch, "send", lambda data: data.endswith(b"fails"), errno.EMSGSIZE)
    async with create_server().listen(ANY_PORT) as address, connect(address) as client:
        await client.notify(b"fails")
        assert (await client.call(b"1")).body == bytes(1)
    assert "a one-way message was not sent" in caplog.text


async def test_reply_that_the_system_refuses_fails_its_request(monkeypatch):
    fail_sends(monkeypatch, "sendto", lambda data: len(data) > 9216, errno.EMSGSIZE)
    async with create_server().listen(ANY_PORT) as address, connect(address) as client:
        with pytest.raises(MessageTooLarge) as caught:
            await client.call(b"10000")
    assert caught.value.maybe_ran


async def test_stream_is_refused_at_both_ends_under_a_layout():
    layout = dataclasses.replace(LAYOUT, is_last=lambda message: True)
    server = Server(layout=layout, error_reply=lambda request, error: error.message.encode())

    @server.route(0)
    async def stream_items(request):
        yield b"item"

    async with server.listen(ANY_PORT) as address, connect(address, layout=layout) as client:
        with pytest.raises(ValueError, match="UDP"):
            async with client.stream(b""):
                pass
        assert b"UDP cannot carry" in (await client.call(b"")).body
