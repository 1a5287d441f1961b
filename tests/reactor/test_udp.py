"""Datagrams in the native format and under a layout, over real loopback sockets.

Loopback delivers a datagram before `sendto` returns, so the mock clock does not jump past one.
"""

import contextlib
import dataclasses
import struct
import sys
from contextlib import asynccontextmanager

import pytest
import trio
import trio.testing
from client_adapters import (
    connect,
    on_all_clients,
    trio_only,
)
from raw_peers import ERROR, HEARTBEAT, NOTIFY, REPLY, REQUEST, pack_frame

import pipeclient
from pipeclient import (
    ConnectionLost,
    ErrorCode,
    Limits,
    MessageTooLarge,
    RemoteError,
    RequestTimeout,
)
from pipeclient.layouts import DNS_UDP, Const, Id, Layout, Length, Type
from server_stub import ECHO, FAIL, SEQUENCE, SLEEP, Server

pytestmark = on_all_clients

ANY_PORT = "udp://127.0.0.1:0"
FOUR_IDS = Layout([Id(1, first=1, last=4)])
FRAMED = Layout([Const(1, 0x5A), Length(2, "frame"), Id(2)])
WITH_NOTIFICATIONS = dataclasses.replace(FOUR_IDS, notify_id=0)


@pytest.fixture
def clock():
    return trio.testing.MockClock(autojump_threshold=0.002)


@asynccontextmanager
async def open_udp_socket(peer_address=None):
    with trio.socket.socket(type=trio.socket.SOCK_DGRAM) as sock:
        await sock.bind(("127.0.0.1", 0))
        if peer_address is not None:
            await sock.connect(("127.0.0.1", int(peer_address.rpartition(":")[2])))
        yield sock


def get_address(sock):
    return f"udp://127.0.0.1:{sock.getsockname()[1]}"


@asynccontextmanager
async def open_client_and_socket(**options):
    async with (
        open_udp_socket() as sock,
        connect(get_address(sock), **options) as client,
    ):
        yield client, sock


@asynccontextmanager
async def open_udp_client(server, **options):
    async with server.listen(ANY_PORT) as address, connect(address, **options) as client:
        yield client


async def collect_datagrams(sock, seconds):
    """Return the arrival time and data of each datagram received within `seconds`."""
    datagrams = []
    with trio.move_on_after(seconds):
        while True:
            data = await sock.recv(65_536)
            datagrams.append((trio.current_time(), data))
    return datagrams


def get_frame_id(frame):
    return int.from_bytes(frame[4:12])


def build_reply(frame, layout=None):
    return frame if layout else pack_frame(REPLY, get_frame_id(frame), frame[20:])


def create_blocking_server(**options):
    """Return a server, the event that its type 0 handler waits for, and the request bodies."""
    server, release_event, started_bodies = Server(**options), trio.Event(), []

    @server.route(0, order="none")
    async def wait_for_release(request):
        started_bodies.append(request.body)
        await release_event.wait()
        return request.body

    return server, release_event, started_bodies


parametrize_wire_formats = pytest.mark.parametrize(
    "layout", [None, FRAMED], ids=["native", "layout"]
)


# Client and server.


async def test_calls_errors_and_one_way_messages_work_over_udp(server, clock):
    bodies = [b"%d" % number for number in range(5000)]
    async with open_udp_client(server) as client:
        assert [reply.body for reply in await client.call_many(bodies, type=ECHO)] == bodies
        await client.notify(b"", type=SEQUENCE)
        assert (await client.call(b"", type=SEQUENCE)).body == b"2"
        with pytest.raises(RemoteError, match="on purpose"):
            await client.call(b"on purpose", type=FAIL)
        with pytest.raises(ValueError, match="UDP"):
            async with client.stream(b""):
                pass


@pytest.mark.parametrize(
    ("layout", "largest"),
    [(None, 65_487), (dataclasses.replace(DNS_UDP, matches_request=None), 65_507)],
)
async def test_body_too_large_for_a_datagram_fails_alone(layout, largest, clock):
    server, release_event, _ = create_blocking_server(layout=layout)
    release_event.set()
    async with open_udp_client(server, layout=layout) as client:
        with pytest.raises(MessageTooLarge, match="65507"):
            await client.call(bytes(largest + 1))
        assert (await client.call(bytes(largest))).body == bytes(largest)


async def test_reply_too_large_for_a_datagram_fails_its_request(clock):
    server = Server()

    @server.route(0)
    async def allocate_reply(request):
        return bytes(int(request.body))

    async with open_udp_client(server) as client:
        with pytest.raises(MessageTooLarge):
            await client.call(b"70000")
        assert (await client.call(b"3")).body == bytes(3)


@trio_only("it opens no client")
async def test_graceful_shutdown_answers_accepted_requests(server, clock):
    async with open_udp_socket() as sock:
        async with server.listen(ANY_PORT) as address:
            await sock.connect(("127.0.0.1", int(address.rpartition(":")[2])))
            await sock.send(pack_frame(REQUEST, 1, b"2", type=SLEEP))
            await trio.sleep(1)
        assert await sock.recv(99) == pack_frame(REPLY, 1, b"2", type=SLEEP)


# The client.


@parametrize_wire_formats
async def test_only_idempotent_requests_are_retransmitted_with_increasing_delay(layout, clock):
    async with open_client_and_socket(layout=layout, timeout=4) as (client, sock):
        ids = [await client.send(b"once"), await client.send(b"again", idempotent=True)]
        datagrams = await collect_datagrams(sock, 60)
        for id in ids:
            with pytest.raises(RequestTimeout) as caught:
                await client.receive(id)
            assert caught.value.maybe_ran
    assert [arrival_time for arrival_time, data in datagrams if data.endswith(b"once")] == [0]
    retransmit_times = [arrival_time for arrival_time, data in datagrams if data.endswith(b"again")]
    assert retransmit_times == pytest.approx([0, 0.2, 0.6, 1.4, 3.0])


@parametrize_wire_formats
async def test_retransmission_stops_after_the_first_reply(layout, clock):
    async with open_client_and_socket(layout=layout) as (client, sock):
        id = await client.send(b"x", idempotent=True)
        copies = [await sock.recvfrom(99) for _ in range(2)]
        for frame, sender in copies:
            await sock.sendto(build_reply(frame, layout), sender)
        assert (await client.receive(id)).body == b"x"
        assert await collect_datagrams(sock, 60) == []
        assert client.statistics().late_replies == 1


async def test_retransmitted_request_carries_its_remaining_timeout(clock):
    async with open_client_and_socket() as (client, sock):
        id = await client.send(b"", idempotent=True, timeout=1)
        remaining_ms = [int.from_bytes(data[16:20]) for _, data in await collect_datagrams(sock, 2)]
        client.cancel(id)
    assert remaining_ms == pytest.approx([1000, 800, 400], abs=1)


async def test_request_with_the_maximum_timeout_is_retransmitted(clock):
    async with open_client_and_socket() as (client, sock):
        id = await client.send(b"", idempotent=True, timeout=sys.float_info.max)
        assert len(await collect_datagrams(sock, 1)) == 3
        client.cancel(id)


async def test_cancelled_request_is_not_retransmitted(clock):
    async with open_client_and_socket() as (client, sock):
        id = await client.send(b"", idempotent=True)
        await sock.recv(99)
        client.cancel(id)
        assert await collect_datagrams(sock, 60) == []


@parametrize_wire_formats
async def test_invalid_and_truncated_datagrams_do_not_affect_the_pending_request(layout, clock):
    async with (
        open_client_and_socket(layout=layout) as (client, sock),
        open_udp_socket() as other_socket,
    ):
        id = await client.send(b"right")
        frame, sender = await sock.recvfrom(99)
        reply = build_reply(frame, layout)
        other_id = reply[:4] + bytes([reply[4] ^ 1]) + reply[5:]
        invalid_datagrams = [
            b"",
            b"?",
            reply[:-1],
            reply + b"!",
            reply * 2,
            b"\xff" + reply[1:],
            other_id,
        ]
        for invalid_datagram in invalid_datagrams:
            await sock.sendto(invalid_datagram, sender)
        await other_socket.sendto(reply[:-5] + b"wrong", sender)
        await sock.sendto(reply, sender)
        assert (await client.receive(id)).body == b"right"
        statistics = client.statistics()
        assert (statistics.unknown_replies, statistics.reconnects) == (len(invalid_datagrams), 0)


async def test_datagram_on_which_a_predicate_raises_counts_as_invalid(clock):
    layout = Layout([Id(2, random=True)], body_at=0, is_reply=lambda m: m.body[2] & 0x80)
    async with open_client_and_socket(layout=layout) as (client, sock):
        id = await client.send(b"me\0")
        frame, sender = await sock.recvfrom(99)
        for response in (frame[:2], frame, frame[:2] + b"\x80"):
            await sock.sendto(response, sender)
        assert (await client.receive(id)).body == b"me\x80"


async def test_at_most_64_requests_are_in_flight_by_default(clock):
    async with open_client_and_socket() as (client, sock), trio.open_nursery() as nursery:
        for _ in range(100):
            nursery.start_soon(client.call, b"")
        assert len(await collect_datagrams(sock, 1)) == 64
        nursery.cancel_scope.cancel()


async def test_native_ids_start_at_a_random_value(clock):
    first_ids = set()
    for _ in range(3):
        async with open_client_and_socket() as (client, sock):
            id = await client.send(b"")
            first_ids.add(get_frame_id(await sock.recv(99)))
            client.cancel(id)
    assert len(first_ids) == 3


@pytest.mark.parametrize("resent", [False, True], ids=["timed out", "resent"])
async def test_id_that_may_still_be_answered_is_not_reused(resent, clock):
    async with open_client_and_socket(layout=FOUR_IDS, timeout=0.5) as (client, sock):
        id = await client.send(b"old", idempotent=resent)
        old, sender = await sock.recvfrom(99)
        if resent:
            await sock.sendto(await sock.recv(99), sender)
        with contextlib.suppress(RequestTimeout):
            await client.receive(id)
        for _ in range(8):
            id = await client.send(b"new")
            new = await sock.recv(99)
            await sock.sendto(old, sender)
            await sock.sendto(new, sender)
            assert (await client.receive(id)).body == b"new"
        assert client.statistics().late_replies == 8


async def test_client_opens_a_new_socket_when_lost_requests_exhaust_the_ids(clock):
    server, release_event, _ = create_blocking_server(layout=FOUR_IDS)
    async with open_udp_client(server, layout=FOUR_IDS) as client:
        in_flight_id = await client.send(b"live", timeout=None)
        for _ in range(10):
            with pytest.raises(RequestTimeout):
                await client.call(b"lost", timeout=1)
        release_event.set()
        assert (await client.call(b"new")).body == b"new"
        assert (await client.receive(in_flight_id)).body == b"live"
        assert client.statistics().reconnects > 0


async def test_stateful_client_closes_when_lost_requests_exhaust_the_ids(clock):
    layout = dataclasses.replace(FOUR_IDS, stateful=True)
    async with open_client_and_socket(layout=layout, timeout=1) as (client, sock):
        for _ in range(4):
            with pytest.raises(RequestTimeout, match="no reply"):
                await client.call(b"lost")
        for _ in range(2):
            with pytest.raises(ConnectionLost, match="IDs"):
                await client.call(b"")
        assert len(await collect_datagrams(sock, 1)) == 4


async def test_request_cancelled_while_its_batch_is_built_affects_no_other(clock):
    class CancelOnWrite(pipeclient.Observer):
        def request_ended(self, request, outcome, seconds):
            if not request.id:
                client.cancel(cancelled_id)

    async with open_client_and_socket(observer=CancelOnWrite(), layout=WITH_NOTIFICATIONS) as (
        client,
        sock,
    ):
        first = await client.send(b"first")
        cancelled_id = await client.send(b"doomed", idempotent=True)
        await client.notify(b"note")
        data, sender = await sock.recvfrom(99)
        await sock.sendto(data, sender)
        assert (await client.receive(first)).body == b"first"


@parametrize_wire_formats
async def test_refused_port_fails_a_request_immediately_and_later_ones_reach_a_new_server(
    layout, clock
):
    server, release_event, _ = create_blocking_server(layout=layout)
    release_event.set()
    async with server.listen(ANY_PORT) as address:
        pass
    async with connect(address, layout=layout) as client:
        with pytest.raises(ConnectionLost, match="refused"):
            await client.call(b"")
        assert trio.current_time() == 0
        idempotent_id = await client.send(b"patient", idempotent=True)
        await trio.sleep(3)
        async with server.listen(address):
            assert (await client.receive(idempotent_id)).body == b"patient"


async def test_idempotent_request_to_a_refused_port_times_out_with_that_cause(clock):
    async with open_udp_socket() as sock:
        address = get_address(sock)
    async with connect(address) as client:
        with pytest.raises(RequestTimeout) as caught:
            await client.call(b"", idempotent=True)
        assert "refused" in str(caught.value.__cause__)
        assert client.statistics().reconnects < 30


# The server.


@trio_only("it opens no client")
async def test_server_drops_datagrams_that_are_not_one_complete_request(server, clock):
    valid_frame = pack_frame(REQUEST, 7, b"good")
    invalid_datagrams = [
        b"",
        b"GET /",
        valid_frame[:-1],
        valid_frame + b"!",
        pack_frame(REQUEST, 0),
    ]
    invalid_datagrams += [pack_frame(kind, 7) for kind in (REPLY, ERROR, HEARTBEAT, 99)]
    async with server.listen(ANY_PORT) as address, open_udp_socket(address) as sock:
        for data in [*invalid_datagrams, valid_frame]:
            await sock.send(data)
        assert [data for _, data in await collect_datagrams(sock, 1)] == [
            pack_frame(REPLY, 7, b"good")
        ]


@trio_only("it opens no client")
async def test_request_in_flight_from_the_same_sender_is_not_run_twice(clock):
    server, release_event, started_bodies = create_blocking_server()
    async with (
        server.listen(ANY_PORT) as address,
        open_udp_socket(address) as one,
        open_udp_socket(address) as other,
    ):
        for sock, body in [(one, b"one"), (one, b"one"), (other, b"other")]:
            await sock.send(pack_frame(REQUEST, 7, body))
        await trio.sleep(1)
        release_event.set()
        assert [data for _, data in await collect_datagrams(one, 1)] == [
            pack_frame(REPLY, 7, b"one")
        ]
        assert await other.recv(99) == pack_frame(REPLY, 7, b"other")
    assert sorted(started_bodies) == [b"one", b"other"]


@trio_only("it opens no client")
async def test_negative_id_is_not_confused_with_a_one_way_message(clock):
    layout = Layout([Id(1, first=-5, signed=True), Type(1)], notify_id=0)
    server, release_event, started_bodies = create_blocking_server(layout=layout)
    async with server.listen(ANY_PORT) as address, open_udp_socket(address) as sock:
        for id in (0, -1, -2, 0):
            await sock.send(struct.pack("bB", id, 0))
        await trio.sleep(1)
        release_event.set()
        assert sorted(data for _, data in await collect_datagrams(sock, 1)) == [
            b"\xfe\0",
            b"\xff\0",
        ]
    assert len(started_bodies) == 4


@trio_only("it opens no client")
async def test_sender_that_exceeds_its_window_is_rejected(clock):
    server, release_event, started_bodies = create_blocking_server(limits=Limits(max_in_flight=4))
    async with server.listen(ANY_PORT) as address, open_udp_socket(address) as sock:
        for id in range(1, 11):
            await sock.send(pack_frame(REQUEST, id))
            await sock.send(pack_frame(NOTIFY))
        rejections = [data for _, data in await collect_datagrams(sock, 1)]
        release_event.set()
    assert len(started_bodies) == 8
    assert [get_frame_id(data) for data in rejections] == list(range(5, 11))
    assert {int.from_bytes(data[16:20]) for data in rejections} == {ErrorCode.OVERLOADED}


@trio_only("it opens no client")
async def test_server_bounds_the_number_and_lifetime_of_peers(clock):
    disconnected = []

    async def record_disconnect(peer):
        disconnected.append(peer)

    server, release_event, _ = create_blocking_server(
        max_connections=10, on_disconnect=record_disconnect
    )
    release_event.set()
    async with server.listen(ANY_PORT) as address, contextlib.AsyncExitStack() as stack:
        for _ in range(50):
            sock = await stack.enter_async_context(open_udp_socket(address))
            await sock.send(pack_frame(REQUEST, 1))
            assert await sock.recv(99) == pack_frame(REPLY, 1)
        assert len(server.peers) == 10
        await trio.sleep(90)
        assert (len(server.peers), len(disconnected)) == (0, 50)


async def test_new_sender_evicts_an_idle_one_and_never_a_busy_one(clock):
    server, release_event, _ = create_blocking_server(max_connections=2)

    @server.route(1)
    async def reply_immediately(request):
        return b""

    async with server.listen(ANY_PORT) as address, open_udp_socket(address) as busy:
        await busy.send(pack_frame(REQUEST, 1))
        for _ in range(3):
            async with connect(address) as client:
                await client.call(b"", type=1)
        release_event.set()
        assert await busy.recv(99) == pack_frame(REPLY, 1)


@trio_only("it opens no client")
async def test_senders_that_wait_for_a_slow_on_disconnect_are_bounded(clock, monkeypatch):
    monkeypatch.setattr("server_stub.datagrams._MAX_PEERS", 8)
    disconnecting, release_event = [], trio.Event()

    async def on_disconnect(peer):
        disconnecting.append(peer)
        await release_event.wait()

    server, reply_event, _ = create_blocking_server(
        layout=FOUR_IDS, max_connections=2, on_disconnect=on_disconnect
    )
    reply_event.set()
    async with server.listen(ANY_PORT) as address:
        for _ in range(50):
            async with open_udp_socket(address) as sock:
                await sock.send(b"\1")
                await collect_datagrams(sock, 0.01)
        count = len(disconnecting)
        release_event.set()
    assert count <= 10


async def test_total_work_of_all_senders_is_bounded_and_the_server_recovers(clock):
    server, release_event, started_bodies = create_blocking_server(
        limits=Limits(max_buffer=100_000)
    )
    async with server.listen(ANY_PORT) as address, contextlib.AsyncExitStack() as stack:
        for _ in range(200):
            sock = await stack.enter_async_context(open_udp_socket(address))
            await sock.send(pack_frame(NOTIFY, 0, bytes(1000)))
            await trio.testing.wait_all_tasks_blocked()
        assert 64 < len(started_bodies) <= 100
        release_event.set()
        await trio.sleep(1)
        async with connect(address) as client:
            assert (await client.call(b"again")).body == b"again"


@trio_only("it opens no client")
async def test_udp_listener_cannot_be_combined_with_on_connect():
    with pytest.raises(ValueError, match="on_connect"):
        async with Server(on_connect=lambda peer: None).listen(ANY_PORT):
            pass
