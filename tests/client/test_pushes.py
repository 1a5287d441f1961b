"""Server pushes, and closing a peer."""

import pytest
import trio
from client_adapters import (
    connect,
    on_all_clients,
    trio_only,
)
from clients import open_test_client
from handlers import WORK, parametrize_handler_kinds, register_handler
from raw_peers import (
    ERROR,
    NOTIFY,
    REPLY,
    REQUEST,
    open_raw_client,
    open_raw_socket,
    open_unbuffered_client,
    pack_frame,
    read_until_eof,
)
from timeouts import wait_until

import server_stub
from pipeclient import ErrorCode, Limits, Message, MessageTooLarge
from server_stub import BROADCAST, SLEEP

pytestmark = on_all_clients


@parametrize_handler_kinds
@trio_only("it opens no client")
async def test_pushes_keep_their_order_among_replies(kind, server):
    @register_handler(kind, server, WORK)
    def push_parts(request):
        for part in (b"a", b"b"):
            request.peer.push(part, type=request.id)

    async with open_raw_client(server) as raw:
        await raw.send(*(pack_frame(REQUEST, id, type=WORK) for id in range(1, 201)))
        for id in range(1, 201):
            assert await raw.read() == (0, NOTIFY, 0, id, 0, b"a")
            assert await raw.read() == (0, NOTIFY, 0, id, 0, b"b")
            assert (await raw.read())[:2] == (id, REPLY)


@pytest.mark.parametrize("on_thread", [False, True])
async def test_push_from_outside_a_handler_reaches_on_push(on_thread, server, address):
    def send_pushes(peer):
        buffer = bytearray(b"a")
        peer.push(buffer, type=1, headers={"k": "1"})
        buffer[:] = b"b"
        peer.push(Message(buffer, type=2, headers={"k": "2"}))

    received = []
    async with connect(address, on_push=received.append):
        await trio.to_thread.run_sync(send_pushes, *server.peers) if on_thread else send_pushes(
            *server.peers
        )
        await wait_until(lambda: len(received) == 2)
    assert [(m.body, m.type, m.headers) for m in received] == [
        (b"a", 1, {"k": "1"}),
        (b"b", 2, {"k": "2"}),
    ]


@trio_only("it opens no client")
async def test_pushes_from_on_connect_follow_the_hello():
    server = server_stub.Server(on_connect=lambda peer: [peer.push(b"hi") for _ in range(200)])
    async with server.listen() as address, open_raw_socket(address) as raw:
        assert (await raw.exchange_hello()).id == int.from_bytes(b"pipeclnt")
        assert [(await raw.read()).body for _ in range(200)] == [b"hi"] * 200


@pytest.mark.parametrize(
    ("body", "options", "error"),
    [
        ("text", {}, TypeError),
        (b"", {"type": -1}, ValueError),
        (b"", {"headers": {"k": 1}}, TypeError),
        (bytes(81), {}, MessageTooLarge),
    ],
)
@trio_only("it opens no client")
async def test_invalid_push_raises_and_sends_nothing(body, options, error, server):
    async with open_raw_client(server, max_frame=100) as raw:
        (peer,) = server.peers
        with pytest.raises(error):
            peer.push(body, **options)
        peer.push(bytes(80))
        assert (await raw.read()).body == bytes(80)


@parametrize_handler_kinds
@trio_only("it opens no client")
async def test_close_flushes_pushes_and_cancels_requests(kind, server, address):
    @register_handler(kind, server, WORK)
    def close_peer(request):
        request.peer.push(b"bye")
        request.peer.close()
        request.peer.close()
        request.peer.push(b"too late")

    async with open_raw_socket(address) as raw:
        await raw.exchange_hello()
        await raw.send(
            pack_frame(REQUEST, 1, b"inf", type=SLEEP), pack_frame(REQUEST, 2, type=WORK)
        )
        bodies = [frame.body for frame in await read_until_eof(raw)]
        assert bodies == [b"bye", b"the server closed the connection"]
    assert server.peers == []


@trio_only("it opens no client")
async def test_push_to_a_closed_peer_does_not_discard_queued_frames():
    server = server_stub.reference(limits=Limits(max_buffer=1000))
    async with open_raw_client(server) as raw:
        (peer,) = server.peers
        peer.push(b"bye")
        peer.close()
        peer.push(bytes(1000))
        bodies = [frame.body for frame in await read_until_eof(raw)]
        assert bodies == [b"bye", b"the server closed the connection"]


@trio_only("it opens no client")
async def test_closing_a_peer_that_never_reads_is_bounded(autojump_clock):
    disconnected = trio.Event()
    server = server_stub.Server(on_disconnect=lambda peer: disconnected.set())
    async with open_unbuffered_client(server):
        (peer,) = server.peers
        peer.push(b"unread")
        peer.close()
        with trio.fail_after(10):
            await disconnected.wait()


@trio_only("it opens no client")
async def test_broadcast_reaches_every_client_whose_limits_allow_it(server):
    async with (
        open_raw_client(server, max_frame=25) as small_frame_client,
        open_raw_client(server) as listener,
        open_raw_client(server) as sender,
    ):
        await sender.send(pack_frame(REQUEST, 1, b"a long one", type=BROADCAST))
        push_frame = (0, NOTIFY, 0, BROADCAST, 0, b"a long one")
        assert await listener.read() == await sender.read() == push_frame
        assert await sender.read() == (1, REPLY, 0, BROADCAST, 0, b"")
        await sender.send(pack_frame(NOTIFY, 0, b"short", type=BROADCAST))
        assert (await small_frame_client.read()).body == b"short"


async def test_listener_that_never_reads_is_closed_without_delaying_the_others(mock_clock):
    server, received = server_stub.reference(limits=Limits(max_buffer=100_000)), []
    async with (
        open_unbuffered_client(server) as stalled_client,
        open_test_client(server, on_push=received.append) as client,
    ):
        for _ in range(50):
            await client.call(bytes(10_000), type=BROADCAST)
        await client.drain()
        assert (len(received), len(server.peers)) == (50, 1)
        *_, last = await read_until_eof(stalled_client)
    assert (last.id, last.kind, last.arg) == (0, ERROR, ErrorCode.OVERLOADED)
    assert b"cannot keep up" in last.body


async def test_socket_that_is_never_read_is_closed():
    server = server_stub.reference(limits=Limits(max_buffer=2**20))
    async with (
        server.listen() as address,
        open_raw_socket(address) as stalled_client,
        connect(address) as client,
    ):
        await stalled_client.exchange_hello()
        for _ in range(1000):
            await client.call(bytes(2**17), type=BROADCAST)
            if len(server.peers) == 1:
                break
        assert len(server.peers) == 1
        assert (await client.call(b"on")).body == b"on"
