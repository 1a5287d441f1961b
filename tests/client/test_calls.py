"""Single requests: their fields, reply matching, timeouts and cancellation."""

import array
import dataclasses
import json

import pytest
import trio
from client_adapters import on_all_clients
from clients import create_numbered_bodies, get_bodies, get_retained_counts, open_test_client
from raw_peers import (
    CANCEL,
    CREDIT,
    ERROR,
    ITEM,
    NOT_RUN,
    NOTIFY,
    REPLY,
    REQUEST,
    open_scripted_server,
    pack_frame,
    pack_hello,
)
from trio.testing import wait_all_tasks_blocked

import server_stub
from pipeclient import (
    ConnectionLost,
    ErrorCode,
    Limits,
    Message,
    MessageTooLarge,
    ProtocolError,
    RemoteError,
    RequestCancelled,
    RequestTimeout,
    UnknownRequest,
)
from server_stub import FAIL, SEQUENCE, SLEEP

pytestmark = on_all_clients

MIRROR, INFLATE = 100, 101


async def test_call_carries_type_headers_and_body(server, tcp_client):
    @server.route(MIRROR)
    async def reverse_body(request):
        return Message(request.body[::-1], headers=request.headers)

    headers = {"naïve": "☃\n", "": ""}
    reply = await tcp_client.call(b"abc", type=MIRROR, headers=headers)
    assert (reply.type, reply.headers, reply.body) == (MIRROR, headers, b"cba")


@pytest.mark.parametrize(
    "body",
    [b"", bytearray(b"abc"), memoryview(b"abcdef")[::2], array.array("I", [1, 2]), bytes(3 << 20)],
    ids=lambda body: type(body).__name__,
)
async def test_body_is_any_bytes_like_object(body, tcp_client):
    reply = await tcp_client.call(body)
    assert type(reply.body) is bytes
    assert reply.body == bytes(body)


async def test_changing_arguments_after_the_call_changes_nothing(autojump_clock):
    body, headers = bytearray(b"old"), {"key": "old"}
    async with open_scripted_server() as (client, peer):
        await client.send(memoryview(body).toreadonly(), headers=headers)
        body[:], headers["key"] = b"new", "new"
        assert (await peer.read()).body == b'\0\x0d{"key":"old"}old'


async def open_stream(client, body, **options):
    async with client.stream(body, **options):
        pass


METHODS = {
    "call": lambda client, body, **options: client.call(body, **options),
    "send": lambda client, body, **options: client.send(body, **options),
    "notify": lambda client, body, **options: client.notify(body, **options),
    "submit": lambda client, body, **options: client.submit(body, print, **options),
    "call_many": lambda client, body, **options: client.call_many([body], **options),
    "stream": open_stream,
}
INVALID_REQUESTS = [
    ("text", {}, TypeError, "encode it"),
    (5, {}, TypeError, "bytes-like, not int"),
    (None, {}, TypeError, "bytes-like, not NoneType"),
    (b"", {"type": -1}, ValueError, "0 to 65535"),
    (b"", {"type": 2**16}, ValueError, "0 to 65535"),
    (b"", {"type": b"echo"}, TypeError, "type must be an integer or a name"),
    (b"", {"type": "x" * 256}, ValueError, "1 to 255 UTF-8 bytes"),
    (b"", {"timeout": -1}, ValueError, "zero or more"),
    (b"", {"timeout": -0.5}, ValueError, "zero or more"),
    (b"", {"timeout": float("nan")}, ValueError, "not nan"),
    (b"", {"timeout": "1"}, TypeError, "number of seconds"),
    (b"", {"headers": {"a": 1}}, TypeError, "strings: 'a' has int"),
    (b"", {"headers": [("a", "b")]}, TypeError, "mapping"),
    (b"", {"headers": {"a": "x" * 2**16}}, MessageTooLarge, "headers"),
    (bytes(81), {}, MessageTooLarge, "101 bytes, and max_frame is 100"),
]


@pytest.mark.parametrize("method", METHODS)
async def test_invalid_request_raises_a_descriptive_error_and_affects_no_other(
    method, autojump_clock
):
    async with open_scripted_server({"max_frame": 100}) as (client, peer):
        unrelated_id = await client.send(bytes(80))
        for body, options, error, text in INVALID_REQUESTS:
            with pytest.raises(error, match=text):
                await METHODS[method](client, body, **options)
        [request] = await peer.arrived()
        await peer.echo(request)
        assert (await client.receive(unrelated_id)).body == bytes(80)
        assert get_retained_counts(client) == (0, 0)


@pytest.mark.parametrize("method", METHODS)
async def test_caller_that_is_already_cancelled_sends_nothing(method, autojump_clock):
    async with open_scripted_server() as (client, peer):
        with trio.move_on_after(0) as scope:
            await METHODS[method](client, b"")
        assert scope.cancelled_caught
        assert await peer.arrived() == []


async def test_reply_that_is_too_large_fails_alone(server):
    @server.route(INFLATE)
    async def allocate_reply(request):
        return bytes(int(request.body))

    async with open_test_client(server, limits=Limits(max_frame=1000)) as client:
        oversized, within_limit = [
            await client.send(size, type=INFLATE) for size in (b"981", b"980")
        ]
        with pytest.raises(MessageTooLarge, match="1000") as caught:
            await client.receive(oversized)
        assert caught.value.maybe_ran
        assert len((await client.receive(within_limit)).body) == 980


async def test_request_queued_before_hello_is_checked_against_the_server_limit():
    async with open_test_client(
        server_stub.reference(limits=Limits(max_frame=100)), lazy=True
    ) as client:
        oversized, within_limit = await client.call_many([bytes(81), b"fits"], return_errors=True)
    assert (type(oversized), oversized.maybe_ran, within_limit.body) == (
        MessageTooLarge,
        False,
        b"fits",
    )


@pytest.mark.parametrize(
    ("request_type", "code", "text", "maybe_ran"),
    [(FAIL, 1000, "no\nluck", True), (999, ErrorCode.UNKNOWN_TYPE, "999", False)],
)
async def test_remote_error_describes_the_failure(request_type, code, text, maybe_ran, client):
    request_id = await client.send(b"no\nluck", type=request_type)
    with pytest.raises(RemoteError) as caught:
        await client.receive(request_id)
    error = caught.value
    assert (error.code, error.request_id, error.maybe_ran) == (code, request_id, maybe_ran)
    assert text in error.message
    assert "\n" not in str(error)


@pytest.mark.parametrize(
    ("code", "error"),
    [(ErrorCode.DEADLINE, RequestTimeout), (ErrorCode.SHUTTING_DOWN, RemoteError)],
)
async def test_only_the_not_run_flag_marks_a_request_as_not_run(code, error, autojump_clock):
    async with open_scripted_server() as (client, peer):
        unflagged, flagged = await client.send(b""), await client.send(b"")
        await peer.arrived()
        await peer.send(
            pack_frame(ERROR, unflagged, b"\xff", arg=code),
            pack_frame(ERROR, flagged, flags=NOT_RUN),
        )
        for request_id, kind in [(unflagged, error), (flagged, RemoteError)]:
            with pytest.raises(kind) as caught:
                await client.receive(request_id)
            assert caught.value.maybe_ran is (request_id == unflagged)


async def test_fast_reply_arrives_before_a_slow_one(client, autojump_clock):
    slow, fast = await client.send(b"5", type=SLEEP), await client.send(b"1", type=SLEEP)
    for request_id, seconds in [(fast, 1), (slow, 5)]:
        reply = await client.receive(request_id)
        assert (reply.id, int(reply.body), trio.current_time()) == (request_id, seconds, seconds)


async def test_frames_are_sent_in_call_order_across_tasks(tcp_client):
    order, replies = [], {}

    async def run_caller(name):
        for iteration in range(20):
            order.append((name, iteration))
            replies[name, iteration] = await tcp_client.call(b"", type=SEQUENCE)

    async with trio.open_nursery() as nursery:
        for name in range(50):
            nursery.start_soon(run_caller, name)
    assert [int(replies[key].body) for key in order] == list(range(1, 1001))


async def test_result_is_received_once(client):
    received, cancelled, answered = [await client.send(b"") for _ in range(3)]
    client.cancel(cancelled)
    await client.receive(received)
    await client.drain()
    client.cancel(answered)
    for request_id in (received, cancelled, answered, 0, -1, 999, "1", None):
        with pytest.raises(UnknownRequest, match=f"ID {request_id!r}"):
            await client.receive(request_id)
        client.cancel(request_id)
    assert get_retained_counts(client) == (0, 0)


async def test_second_receiver_is_rejected_and_the_first_is_unaffected(client, autojump_clock):
    request_id = await client.send(b"2", type=SLEEP)

    async def second():
        await trio.sleep(1)
        with pytest.raises(UnknownRequest, match="another task"):
            await client.receive(request_id)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(second)
        assert (await client.receive(request_id)).body == b"2"


@pytest.mark.parametrize("timeout", [0, 1, 2])
async def test_cancelling_receive_only_stops_waiting(timeout, client, autojump_clock):
    request_id = await client.send(b"2", type=SLEEP)
    reply = None
    with trio.move_on_after(timeout):
        reply = await client.receive(request_id)
    assert (reply or await client.receive(request_id)).body == b"2"


async def test_cancel_wakes_the_receiver_and_notifies_the_server(autojump_clock):
    async def cancel_request():
        await trio.sleep(1)
        client.cancel(request_id)
        client.cancel(request_id)

    async with open_scripted_server() as (client, peer), trio.open_nursery() as nursery:
        request_id = await client.send(b"")
        nursery.start_soon(cancel_request)
        with pytest.raises(RequestCancelled) as caught:
            await client.receive(request_id)
        assert (caught.value.request_id, caught.value.maybe_ran) == (request_id, True)
        assert [f[:2] for f in await peer.arrived()] == [(1, REQUEST), (1, CANCEL)]
        assert get_retained_counts(client) == (0, 0)


@pytest.mark.parametrize("cancelled", [False, True])
async def test_late_reply_does_not_reach_the_next_caller(cancelled, autojump_clock):
    async with open_scripted_server() as (client, peer):
        with pytest.raises(trio.TooSlowError if cancelled else TimeoutError), trio.fail_after(2):
            await client.call(b"late", timeout=None if cancelled else 1)
        request_id = await client.send(b"mine")
        late, cancel_frame, current_request = await peer.arrived()
        assert (cancel_frame.kind, cancel_frame.id) == (CANCEL, late.id)
        await peer.echo(late, current_request)
        assert (await client.receive(request_id)).body == b"mine"
        assert (client.statistics().late_replies, client.statistics().unknown_replies) == (1, 0)


async def test_simultaneous_reply_and_deadline_give_one_result(client, autojump_clock):
    results = []
    for _ in range(30):
        await client.submit(b"1", results.append, results.append, type=SLEEP, timeout=1)
        await trio.sleep(1)
    await client.drain()
    ids = [result.id if type(result) is Message else result.request_id for result in results]
    assert ids == list(range(1, 31))


async def test_duplicate_and_unsolicited_replies_are_counted_and_dropped(autojump_clock):
    async with open_scripted_server() as (client, peer):
        request_id = await client.send(b"")
        await peer.read()
        unsolicited_frames = [pack_frame(kind, 99) for kind in (REPLY, ERROR, ITEM)]
        await peer.send(
            *unsolicited_frames,
            pack_frame(REPLY, request_id, b"first"),
            pack_frame(REPLY, request_id),
        )
        assert (await client.receive(request_id)).body == b"first"
        assert client.statistics().unknown_replies == 4


async def test_push_with_an_in_flight_id_is_not_the_reply(autojump_clock):
    pushes = []
    async with open_scripted_server(on_push=pushes.append) as (client, peer):
        request_id = await client.send(b"")
        await peer.read()
        await peer.send(
            pack_frame(NOTIFY, request_id, b"push"), pack_frame(REPLY, request_id, b"reply")
        )
        assert (await client.receive(request_id)).body == b"reply"
    assert get_bodies(pushes) == [b"push"]


async def test_replies_received_byte_by_byte_decode_identically(autojump_clock):
    async with open_scripted_server() as (client, peer):
        ids = [await client.send(body) for body in create_numbered_bodies(3)]
        for byte in b"".join(
            pack_frame(REPLY, frame.id, frame.body) for frame in await peer.arrived()
        ):
            await peer.send(bytes([byte]))
            await wait_all_tasks_blocked()
        assert get_bodies(
            [await client.receive(request_id) for request_id in ids]
        ) == create_numbered_bodies(3)


@pytest.mark.parametrize(
    "invalid_bytes",
    [
        bytes(4),
        b"\xff" * 4,
        pack_frame(11),
        pack_hello(),
        pack_frame(CREDIT, 2),
        pack_frame(CANCEL, 2),
        pack_frame(ITEM, 2),
    ],
    ids=["short", "huge", "kind", "hello", "credit", "cancel", "item"],
)
async def test_protocol_error_fails_pending_requests_and_is_sent_to_the_peer(
    invalid_bytes, autojump_clock
):
    async with open_scripted_server() as (client, peer):
        answered, pending = await client.send(b"a"), await client.send(b"b")
        await peer.arrived()
        await peer.send(pack_frame(REPLY, answered, b"a"), invalid_bytes)
        with pytest.raises(ProtocolError) as caught:
            await client.receive(pending)
        assert (caught.value.request_id, caught.value.maybe_ran) == (pending, True)
        assert (await client.receive(answered)).body == b"a"
        [error_frame] = await peer.arrived()
        assert (error_frame.kind, error_frame.id, error_frame.arg) == (ERROR, 0, ErrorCode.PROTOCOL)


@pytest.mark.parametrize(
    ("last_bytes", "text"),
    [
        (b"", "closed the connection"),
        (pack_frame(REPLY, 1, b"cut")[:-1], "middle of a frame"),
        (pack_frame(REPLY, 1, bytes(50_000))[:-1], "middle of a frame"),
        (pack_frame(ERROR, 0, b"too busy", arg=ErrorCode.OVERLOADED), "OVERLOADED: too busy"),
    ],
    ids=["clean", "small frame", "large frame", "error frame"],
)
async def test_closed_connection_fails_pending_requests_immediately(
    last_bytes, text, autojump_clock
):
    async with open_scripted_server() as (client, peer):
        request_id = await client.send(b"")
        await peer.read()
        await peer.send(last_bytes)
        await peer.stream.aclose()
        with pytest.raises(ConnectionLost, match=text):
            await client.receive(request_id)
        assert trio.current_time() == 0


async def test_each_timeout_fires_at_its_own_deadline(autojump_clock):
    fired = []

    def record_timeout(error):
        fired.append((error.request_id, trio.current_time()))

    async with open_scripted_server(timeout=7) as (client, _):
        for options in [{"timeout": 9}, {}, {"timeout": 2}, {"timeout": 50}]:
            await client.submit(b"", print, record_timeout, **options)
        await trio.sleep(3)
        await client.submit(b"", print, record_timeout, timeout=1)
        no_timeout_id = await client.send(b"", timeout=None)
        await trio.sleep(10_000)
        assert fired == [(3, 2), (5, 4), (2, 7), (1, 9), (4, 50)]
        assert get_retained_counts(client) == (1, 0)
        client.cancel(no_timeout_id)


@pytest.mark.parametrize(
    ("timeout", "ms"),
    [(1.5, 1500), (0.0001, 1), (1e7, 2**32 - 1), (1e308, 2**32 - 1), (None, 0), (float("inf"), 0)],
)
async def test_request_carries_its_remaining_timeout(timeout, ms, autojump_clock):
    async with open_scripted_server() as (client, peer):
        await client.send(b"", timeout=timeout)
        assert (await peer.read()).arg == ms


async def test_expired_request_is_never_written(autojump_clock):
    async with open_scripted_server() as (client, peer):
        with pytest.raises(RequestTimeout) as caught:
            await client.call(b"", timeout=0)
        assert not caught.value.maybe_ran
        assert await peer.arrived() == []


async def test_notify_uses_no_id_or_slot_and_preserves_order(autojump_clock):
    with pytest.raises(ConnectionLost, match="1 unconfirmed"):
        async with open_scripted_server() as (client, peer):
            await client.send(b"a")
            await client.notify(b"b", type=7)
            await client.send(b"c")
            frames = await peer.arrived()
            assert get_bodies(frames) == [b"a", b"b", b"c"]
            assert (frames[1].kind, frames[1].id, frames[1].type) == (NOTIFY, 0, 7)
            assert get_retained_counts(client) == (2, 0)


async def test_hello_announces_the_clients_limits_and_headers(autojump_clock):
    limits = Limits(max_frame=100, max_in_flight=2, max_buffer=300, idle_timeout=4)
    async with open_scripted_server(limits=limits, hello={"token": "t"}) as (_, peer):
        announced = json.loads(peer.hello.body)
    other_fields = {"headers": {"token": "t"}, "extensions": ["names", "signals", "uploads"]}
    assert announced == dataclasses.asdict(limits) | other_fields


async def test_statistics_are_a_frozen_snapshot(autojump_clock):
    async with open_scripted_server() as (client, peer):
        before = client.statistics()
        for body in create_numbered_bodies(3):
            await client.send(body)
        await peer.echo((await peer.arrived())[0])
        await wait_all_tasks_blocked()
        after = client.statistics()
    assert (before.state, before.in_flight, before.reconnects) == ("connected", 0, 0)
    assert (after.in_flight, after.unreceived) == (2, 1)
    assert after.bytes_sent - before.bytes_sent == 3 * 21
    assert after.bytes_received - before.bytes_received == 21
    with pytest.raises(dataclasses.FrozenInstanceError):
        after.in_flight = 0


@pytest.mark.parametrize("length", [0, 15])
async def test_complete_header_with_too_short_a_length_is_a_protocol_error(length, autojump_clock):
    async with open_scripted_server() as (client, peer):
        request_id = await client.send(b"")
        await peer.read()
        await peer.send(length.to_bytes(4) + pack_frame(REPLY, request_id)[4:])
        with pytest.raises(ProtocolError, match="shorter than its header"):
            await client.receive(request_id)
