"""The server's side of the wire format, tested with raw frames."""

import json
import socket
import struct
import time

import pytest
import trio
import trio.testing
from clients import open_test_client
from handlers import OTHER, WORK, parametrize_handler_kinds, register_handler
from raw_peers import (
    CANCEL,
    CREDIT,
    ERROR,
    GOAWAY,
    HEADERS,
    HEARTBEAT,
    HELLO,
    ITEM,
    NOT_RUN,
    NOTIFY,
    REPLY,
    REQUEST,
    STREAM,
    RawPeer,
    open_raw_client,
    open_raw_socket,
    open_unbuffered_client,
    pack_frame,
    pack_hello,
    read_until_eof,
)
from server_backends import run_shielded
from timeouts import wait_until
from trio.testing import wait_all_tasks_blocked

import server_stub
from pipeclient import ErrorCode, Limits, RemoteError
from server_stub import FAIL, SEQUENCE, SHA256, SLEEP, in_memory

MAGIC = int.from_bytes(b"pipeclnt")
KIB, MIB = 2**10, 2**20


def create_limited_server(**limits):
    return server_stub.reference(limits=Limits(**limits))


def pack_request_with_headers(block, body=b""):
    return pack_frame(REQUEST, 1, len(block).to_bytes(2) + block + body, flags=HEADERS, type=WORK)


# Handshake.


@pytest.mark.parametrize("version", [1, 2])
async def test_hello_announces_the_limits_and_the_lower_version(version):
    async with in_memory(create_limited_server(max_in_flight=5)) as open_stream:
        raw = RawPeer(await open_stream())
        await raw.send(
            pack_frame(HELLO, MAGIC, b'{"future": [1]}', type=version), pack_frame(REQUEST, 1)
        )
        frame = await raw.read()
        assert (await raw.read()).kind == REPLY
    assert frame[:5] == (MAGIC, HELLO, 0, 1, 0)
    assert json.loads(frame.body) == {
        "max_frame": 16 * MIB,
        "max_in_flight": 5,
        "max_buffer": 32 * MIB,
        "idle_timeout": 60,
        "headers": {},
        "extensions": ["calls", "names", "signals", "uploads", "zstd"],
    }


INVALID_HANDSHAKES = {
    "GET / HTTP": b"GET / HTTP/1.1\r\n\r\n",
    "SSH-2.0": b"SSH-2.0-OpenSSH\r\n",
    "TLS": b"\x16\x03\x01",
    "not a pipeclient": pack_frame(REQUEST, 1),
    "it sent": pack_frame(HELLO, MAGIC, bytes(64 * KIB + 1), type=1)[:20],
    "version 0": pack_frame(HELLO, MAGIC, b"{}"),
    "JSON object": pack_frame(HELLO, MAGIC, b"[" * 60_000, type=1),
    "max_frame": pack_hello(max_frame=19),
    "max_in_flight": pack_hello(max_in_flight=0),
    "max_buffer": pack_hello(max_buffer="much"),
    "idle_timeout": pack_hello(idle_timeout=float("nan")),
    "strings": pack_hello(headers={"k": 1}),
}


@pytest.mark.parametrize("expected_text", INVALID_HANDSHAKES)
async def test_invalid_handshake_is_rejected_with_its_cause(expected_text, address, tcp_client):
    async with open_raw_socket(address) as raw:
        await raw.send(INVALID_HANDSHAKES[expected_text])
        (frame,) = await read_until_eof(raw)
    assert (frame.id, frame.kind, frame.arg) == (0, ERROR, ErrorCode.PROTOCOL)
    assert expected_text in frame.body.decode()
    assert (await tcp_client.call(b"on")).body == b"on"


@pytest.mark.parametrize(
    "sent", [b"", pack_hello()[:-1], pack_hello()], ids=["none", "part", "on_connect"]
)
async def test_incomplete_handshake_is_closed_after_ten_seconds(sent, autojump_clock):
    server = server_stub.reference(on_connect=lambda peer: trio.sleep_forever())
    async with in_memory(server) as open_stream:
        raw = RawPeer(await open_stream())
        await raw.send(sent)
        await read_until_eof(raw)
    assert trio.current_time() == 10


# Requests.


@pytest.mark.parametrize("chunk_size", [1, 7, 21, 1000])
async def test_frames_split_or_joined_anywhere_get_the_same_replies(chunk_size, server):
    bodies = {2**64 - 1: b"", 1: b"a" * 40, 2: b"b"}
    data = pack_hello() + b"".join(pack_frame(REQUEST, id, body) for id, body in bodies.items())
    async with in_memory(server) as open_stream:
        raw = RawPeer(await open_stream())
        for start in range(0, len(data), chunk_size):
            await raw.send(data[start : start + chunk_size])
            await wait_all_tasks_blocked()
        await raw.send(pack_frame(GOAWAY))
        _, *replies = await read_until_eof(raw)
    assert replies == [(id, REPLY, 0, 0, 0, body) for id, body in bodies.items()]


async def test_headers_are_sent_as_a_length_prefixed_json_block(server):
    register_handler("async", server, WORK)(lambda request: request)
    async with open_raw_client(server) as raw:
        await raw.send(pack_request_with_headers('{"k": "é"}'.encode(), b"body"))
        frame = await raw.read()
    end = 2 + int.from_bytes(frame.body[:2])
    assert frame.flags == HEADERS
    assert (json.loads(frame.body[2:end]), frame.body[end:]) == ({"k": "é"}, b"body")


@pytest.mark.parametrize(
    ("fields", "code", "flags"),
    [
        ({"type": 999}, ErrorCode.UNKNOWN_TYPE, NOT_RUN),
        ({"type": 0, "flags": STREAM}, ErrorCode.BAD_REQUEST, NOT_RUN),
        ({"type": FAIL}, 1000, 0),
        ({"type": WORK}, ErrorCode.SHUTTING_DOWN, 0),
        ({"type": 0, "body": bytes(81)}, ErrorCode.TOO_LARGE, 0),
        ({"type": FAIL, "body": "x€".encode() * 99 + b"x"}, 1000, 0),
    ],
)
async def test_failed_request_gets_one_error_and_affects_no_other(fields, code, flags, server):
    @server.route(WORK)
    async def raise_shutting_down(request):
        raise RemoteError(ErrorCode.SHUTTING_DOWN)

    async with open_raw_client(server, max_frame=100) as raw:
        await raw.send(
            pack_frame(REQUEST, 1, **fields), pack_frame(REQUEST, 2, bytes(80)), pack_frame(GOAWAY)
        )
        error, reply = await read_until_eof(raw)
    assert error[:5] == (1, ERROR, flags, fields["type"], code)
    assert len(error.body.decode().encode()) <= 80
    assert (reply.id, reply.body) == (2, bytes(80))


async def test_frames_that_need_no_answer_get_none(server):
    async with open_raw_client(server) as raw:
        await raw.send(pack_frame(CANCEL, 9), pack_frame(CREDIT, 9, arg=1), pack_frame(HEARTBEAT))
        await raw.send(
            *(pack_frame(NOTIFY, type=type) for type in (0, FAIL, SHA256, 999, SEQUENCE))
        )
        await raw.send(
            pack_frame(REQUEST, 9, type=SEQUENCE), pack_frame(CREDIT, 9, arg=1), pack_frame(GOAWAY)
        )
        assert await read_until_eof(raw) == [(9, REPLY, 0, SEQUENCE, 0, b"2")]


async def test_reused_id_does_not_inherit_its_old_deadline(server, autojump_clock):
    async with open_raw_client(server) as raw:
        for seconds, ms, kind in [(b"1", 2000, REPLY), (b"5", 0, REPLY), (b"5", 1000, ERROR)]:
            await raw.send(pack_frame(REQUEST, 1, seconds, type=SLEEP, arg=ms))
            assert (await raw.read()).kind == kind
    assert trio.current_time() == 7


PROTOCOL_VIOLATIONS = {
    "kind 11": pack_frame(11),
    "kind 0": pack_frame(0),
    "flags": pack_frame(REQUEST, 1, flags=8),
    "shorter than its header": (15).to_bytes(4),
    "max_frame": (16 * MIB - 3).to_bytes(4),
    "is zero": pack_frame(REQUEST, 0),
    "already in flight": pack_frame(REQUEST, 1, b"60", type=SLEEP) * 2,
    "kind 3": pack_frame(REPLY, 1),
    "kind 7": pack_frame(ITEM, 1),
    "kind 1": pack_hello(),
    "past its end": pack_frame(REQUEST, 1, b"\0\x09{}", flags=HEADERS),
    "JSON object": pack_request_with_headers(b"[]"),
    "not a string": pack_request_with_headers(b'{"k": 1}'),
}


@pytest.mark.parametrize("expected_text", PROTOCOL_VIOLATIONS)
async def test_protocol_violation_closes_that_connection_with_its_cause(
    expected_text, address, tcp_client
):
    async with open_raw_socket(address) as raw:
        await raw.exchange_hello()
        await raw.send(PROTOCOL_VIOLATIONS[expected_text])
        (frame,) = await read_until_eof(raw)
    assert (frame.id, frame.kind, frame.arg) == (0, ERROR, ErrorCode.PROTOCOL)
    assert expected_text in frame.body.decode()
    assert (await tcp_client.call(b"on")).body == b"on"


@pytest.mark.parametrize(
    "sent",
    [
        b"",
        pack_hello()[:9],
        pack_hello() + pack_frame(REQUEST, 1, bytes(MIB)) + pack_frame(REQUEST, 2)[:9],
    ],
    ids=["at once", "in HELLO", "in a frame"],
)
async def test_reset_affects_no_other_client(sent, server, address, tcp_client, caplog):
    for _ in range(5):
        async with open_raw_socket(address) as raw:
            raw.stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            await raw.send(sent)
    assert (await tcp_client.call(b"on")).body == b"on"
    await wait_until(lambda: len(server.peers) == 1)
    assert not caplog.records


# Flow control.


@pytest.mark.parametrize(
    ("limits", "body"),
    [({"max_in_flight": 2}, b"1"), ({"max_buffer": 250}, b"1".rjust(100))],
    ids=["max_in_flight", "max_buffer"],
)
async def test_request_past_the_limits_is_rejected_and_cancel_is_still_processed(
    limits, body, autojump_clock
):
    async with open_raw_client(create_limited_server(**limits)) as raw:
        await raw.send(*(pack_frame(REQUEST, id, body, type=SLEEP) for id in (1, 2, 3)))
        assert (await raw.read())[:5] == (3, ERROR, NOT_RUN, SLEEP, ErrorCode.OVERLOADED)
        await raw.send(pack_frame(CANCEL, 1))
        assert (await raw.read()).arg == ErrorCode.CANCELLED
        await raw.send(pack_frame(REQUEST, 4, body, type=SLEEP))
        assert {(await raw.read())[:2] for _ in range(2)} == {(2, REPLY), (4, REPLY)}


async def test_one_frame_always_fits():
    async with open_raw_client(
        create_limited_server(max_buffer=1, max_in_flight=1, max_frame=1020)
    ) as raw:
        for _ in range(3):
            await raw.send(pack_frame(NOTIFY, 0, bytes(1000)), pack_frame(REQUEST, 1, bytes(1000)))
            assert (await raw.read()).body == bytes(1000)


async def test_sending_and_cancelling_keeps_running_handlers_within_the_window(autojump_clock):
    server, started = create_limited_server(max_in_flight=4), []

    @server.route(WORK, order="none")
    async def delay_cancellation(request):
        started.append(request.id)
        await run_shielded(trio.sleep, 1)

    async with open_raw_client(server) as raw:
        for id in range(1, 51):
            await raw.send(pack_frame(REQUEST, id, type=WORK))
            await wait_all_tasks_blocked()
            await raw.send(pack_frame(CANCEL, id))
        codes = [(await raw.read()).arg for _ in range(50)]
    assert started == [1, 2, 3, 4]
    assert codes == [ErrorCode.OVERLOADED] * 46 + [ErrorCode.CANCELLED] * 4


@parametrize_handler_kinds
@pytest.mark.parametrize("order", ["connection", lambda request: "key"], ids=["own", "shared"])
async def test_no_more_requests_start_while_the_client_does_not_read(kind, order):
    server, started = server_stub.reference(limits=Limits(max_buffer=MIB), threads=1), []

    @register_handler(kind, server, WORK, order=order)
    def return_large_reply(request):
        started.append(request.id)
        return bytes(256 * KIB)

    ids = list(range(1, 201))
    async with open_unbuffered_client(server) as raw, open_test_client(server) as other:
        await raw.send(*(pack_frame(REQUEST, id, type=WORK) for id in ids))
        await wait_all_tasks_blocked()
        await other.call(b"", type=WORK)
        await other.call(b"", type=SHA256)
        await wait_all_tasks_blocked()
        assert len(started) <= 32  # The thread pool may be 4 MiB ahead of the loop.
        assert [(await raw.read()).id for _ in ids] == ids


async def test_thread_with_small_replies_stays_a_bounded_amount_ahead_of_a_busy_loop():
    server, started = server_stub.reference(limits=Limits(max_buffer=MIB), threads=1), []

    @server.route(WORK)
    def return_small_reply(request):
        started.append(request.id)
        return bytes(4 * KIB)

    @server.route(OTHER, order="none")
    async def block_loop(request):
        time.sleep(0.5)

    calls = [pack_frame(REQUEST, id, type=WORK) for id in range(1, 3001)]
    async with open_unbuffered_client(server) as raw:
        await raw.send(*calls, pack_frame(NOTIFY, type=OTHER))
        await wait_all_tasks_blocked()
        assert len(started) * 4 * KIB < 10 * MIB


@pytest.mark.parametrize(
    "frame",
    [pack_frame(NOTIFY, 0, b"inf", type=SLEEP), pack_frame(REQUEST, 1, type=999)],
    ids=["one-way messages", "refused requests"],
)
async def test_server_stops_reading_a_flood(frame, autojump_clock):
    async with open_unbuffered_client(
        create_limited_server(max_in_flight=100, max_buffer=10 * KIB)
    ) as raw:
        with trio.move_on_after(50) as blocked:  # At idle_timeout the server would close.
            for _ in range(100):
                await raw.send(frame * 50)
        assert blocked.cancelled_caught


@parametrize_handler_kinds
@pytest.mark.parametrize(
    "last",
    [b"", pack_frame(GOAWAY), pack_frame(11), b"\0\0"],
    ids=["close", "GOAWAY", "invalid bytes", "half"],
)
async def test_one_way_messages_outlive_their_connection(kind, last):
    server, seen = create_limited_server(max_in_flight=4), []
    register_handler(kind, server, WORK)(lambda request: seen.append(request.body))
    bodies = [b"%d" % n for n in range(50)]
    local_stream, remote_stream = trio.testing.memory_stream_pair()
    await local_stream.send_all(
        pack_hello() + b"".join(pack_frame(NOTIFY, 0, b, type=WORK) for b in bodies) + last
    )
    await local_stream.send_eof()
    await server.serve(remote_stream)
    assert seen == bodies


async def test_unread_one_way_messages_outlive_a_failed_heartbeat(autojump_clock):
    server, seen = create_limited_server(max_in_flight=4), []

    @server.route(WORK)
    async def handle_slowly(request):
        await trio.sleep(1)
        seen.append(request.type)

    async with open_raw_client(server, idle_timeout=9) as raw:
        await raw.send(pack_frame(NOTIFY, 0, bytes(2000), type=WORK) * 200, pack_frame(GOAWAY))
        await raw.stream.aclose()
        await trio.sleep(1000)
    assert len(seen) == 200


# Keepalive and closing.


async def test_server_sends_heartbeats_and_closes_on_idle_timeout(autojump_clock):
    async with open_raw_client(create_limited_server(idle_timeout=10), idle_timeout=9) as raw:
        times = [(await raw.read(), trio.current_time()) for _ in range(4)]
    heartbeat = (0, HEARTBEAT, 0, 0, 0, b"")
    assert times == [(heartbeat, 3), (heartbeat, 6), (heartbeat, 9), (None, 10)]


@pytest.mark.parametrize("idle_timeout", [0, 10])
async def test_slowly_arriving_bytes_reset_the_idle_timer(idle_timeout, autojump_clock):
    async with open_raw_client(create_limited_server(idle_timeout=idle_timeout)) as raw:
        for byte in pack_frame(REQUEST, 1, b"slow"):
            await trio.sleep(9 if idle_timeout else 9000)
            await raw.send(bytes([byte]))
        assert (await raw.read()).body == b"slow"


async def test_paused_reading_does_not_count_as_idle_time(autojump_clock):
    async with open_raw_client(create_limited_server(idle_timeout=10, max_in_flight=1)) as raw:
        await raw.send(pack_frame(NOTIFY, 0, b"100", type=SLEEP), pack_frame(REQUEST, 1))
        assert (await raw.read()).kind == REPLY
    assert trio.current_time() == 100


async def test_requests_before_a_clients_goaway_are_answered(server, autojump_clock):
    async with open_raw_client(server) as raw:
        await raw.send(pack_frame(REQUEST, 1, b"100", type=SLEEP), pack_frame(GOAWAY))
        await raw.stream.send_eof()
        assert await read_until_eof(raw) == [(1, REPLY, 0, SLEEP, 0, b"100")]
