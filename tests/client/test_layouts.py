"""Defining a layout for another protocol, and using it in the client and the server."""

import dataclasses
import pickle
import struct

import pytest
import trio
import trio.testing
from client_adapters import connect, connect_pool, on_all_clients
from clients import open_layout_client
from raw_peers import open_raw_connection, receive_exactly

import pipeclient
from pipeclient import (
    ConnectionLost,
    Limits,
    Message,
    MessageTooLarge,
    ProtocolError,
    RemoteError,
)
from pipeclient.layouts import (
    DNS_TCP,
    DNS_UDP,
    MEMCACHED,
    MODBUS_TCP,
    Const,
    Id,
    Layout,
    Length,
    Type,
    Value,
)
from server_stub import Server

pytestmark = on_all_clients

LENGTH = Length(2, counts="body")
PLAIN = Layout([LENGTH, Id(1, first=1), Type(1)])
WITH_PUSHES = dataclasses.replace(PLAIN, notify_id=0)


def pack_plain_frame(id, body=b"", type=0):
    return struct.pack(">HBB", len(body), id, type) + body


def create_echo_server(layout, type=0, **options):
    server = Server(layout=layout, **options)

    @server.route(type)
    async def echo_body(request):
        return request.body

    return server


async def async_predicate(message): ...


@pytest.mark.parametrize(
    ("build_layout", "expected_message"),
    [
        (lambda: Type(5), "Type field must be 1, 2, 3, 4 or 8"),
        (lambda: Length(2, counts="rest"), "counts"),
        (lambda: Const(1, 256), "Const field holds 0 to 255"),
        (lambda: Value("flags", 1, default=-1), "'flags' field holds 0 to 255"),
        (lambda: Value("delta", 1, default=128, signed=True), "holds -128 to 127"),
        (lambda: Value(1, 1), "name must be a non-empty str"),
        (lambda: Id(1, last=256), "last is 256"),
        (lambda: Id(1, first=-1), "first is -1"),
        (lambda: Id(1, first=5, last=4), "Id range from .* is empty"),
        (lambda: Layout([]), "needs an Id"),
        (lambda: Layout([Id(1), Id(1)]), "more than one Id"),
        (lambda: Layout([Id(1), LENGTH, LENGTH]), "more than one Length"),
        (lambda: Layout([Id(1), Type(1), Type(2)]), "more than one Type"),
        (lambda: Layout([Id(1), Value("a", 1), Value("a", 2)]), "more than one Value named 'a'"),
        (lambda: Layout([Id(1), 2]), "not 2"),
        (lambda: Layout([Id(1)], reply_header=[LENGTH]), "reply_header needs an Id"),
        (lambda: Layout([Id(1)], reply_header=[Id(2)]), "same size"),
        (lambda: Layout([Id(1)], reply_header=[Id(1), Value("a", 1, echo=True)]), "echoes 'a'"),
        (lambda: Layout([Id(1)], byte_order="network"), "byte_order"),
        (lambda: Layout([Id(4)], max_frame=3), "needs 4 bytes"),
        (lambda: Layout([Id(4)], max_frame=9.5), "max_frame"),
        (lambda: Layout([Id(2)], body_at=1), "body_at"),
        (lambda: Layout([Id(2)], body_at=3), "body_at"),
        (lambda: Layout([Id(1)], notify_id=256), "notify_id is 256"),
        (lambda: Layout([Id(1, last=0)], notify_id=0), "leaves none"),
        (lambda: Layout([Id(1)], is_reply=True), "is_reply"),
        (lambda: Layout([Id(1)], is_last=async_predicate), "is_last"),
    ],
)
def test_invalid_layout_fails_at_construction(build_layout, expected_message):
    with pytest.raises((ValueError, TypeError), match=expected_message):
        build_layout()


async def test_layout_without_a_length_is_rejected_on_a_byte_stream():
    server = create_echo_server(DNS_UDP)
    with pytest.raises(ValueError, match="no Length"):
        async with server.listen("tcp://127.0.0.1:0"):
            pass
    async with create_echo_server(DNS_TCP).listen() as address:
        with pytest.raises(ValueError, match="no Length"):
            async with connect(address, layout=DNS_UDP):
                pass


async def test_used_layout_can_be_passed_to_another_process():
    async with open_layout_client(create_echo_server(MEMCACHED), MEMCACHED) as client:
        await client.call(b"")
    assert pickle.loads(pickle.dumps(MEMCACHED)) == MEMCACHED


@pytest.mark.parametrize(
    ("options", "error", "expected_message"),
    [
        ({"type": 256}, ValueError, "Type field holds 0 to 255"),
        ({"type": "3"}, TypeError, "Type field"),
        ({"headers": {"unit": 256}}, ValueError, "'unit' field holds 0 to 255"),
        ({"headers": {"unit": -1}}, ValueError, "'unit' field"),
        ({"headers": {"unit": "1"}}, TypeError, "'unit' field"),
        ({"headers": {"slave": 1}}, ValueError, "no Value named 'slave'; it has 'unit'"),
        ({"headers": [("unit", 1)]}, TypeError, "mapping"),
        ({"body": bytes(253)}, MessageTooLarge, "261 bytes, and max_frame is 260"),
    ],
)
async def test_request_that_does_not_fit_fails_alone(options, error, expected_message):
    async with open_layout_client(create_echo_server(MODBUS_TCP, 3), MODBUS_TCP) as client:
        unrelated_id = await client.send(bytes(252), type=3)
        with pytest.raises(error, match=expected_message):
            await client.call(**{"body": b"", "type": 3} | options)
        assert (await client.receive(unrelated_id)).body == bytes(252)


async def test_bulk_call_returns_an_encoding_error_at_the_index_of_its_item():
    requests = [b"a", Message(b"b", headers={"unit": 999}), b"c"]
    async with open_layout_client(create_echo_server(MODBUS_TCP, 3), MODBUS_TCP) as client:
        first, unencodable, last = await client.call_many(requests, return_errors=True, type=3)
    assert (first.body, last.body) == (b"a", b"c")
    assert "'unit'" in str(unencodable)


@pytest.mark.parametrize(
    ("length", "valid_request", "unencodable", "error"),
    [
        (Length(1, counts="body"), bytes(255), bytes(256), MessageTooLarge),
        (Length(1, counts="body", plus=2), bytes(2), bytes(1), ValueError),
    ],
)
async def test_bulk_call_checks_the_length_of_every_body(length, valid_request, unencodable, error):
    layout = Layout([length, Id(2)], reply_header=[LENGTH, Id(2)])
    async with open_layout_client(create_echo_server(layout), layout) as client:
        bodies = [valid_request] * 5 + [unencodable] + [valid_request] * 5
        replies = await client.call_many(bodies, return_errors=True)
    assert isinstance(replies.pop(5), error)
    assert [reply.body for reply in replies] == [valid_request] * 10


@pytest.mark.parametrize(
    ("reply_header", "type", "body"),
    [
        ([Length(1, counts="body"), Id(1), Type(2)], 1, bytes(256)),
        ([Length(1, counts="body", plus=2), Id(1), Type(2)], 1, bytes(1)),
        ([LENGTH, Id(1), Type(1)], 256, b""),
    ],
)
async def test_reply_that_does_not_fit_its_header_fails_alone(reply_header, type, body):
    layout = Layout([LENGTH, Id(1), Type(2)], reply_header=reply_header)
    server = create_echo_server(layout, type, error_reply=lambda *_: Message(b"misfit", type=0))
    async with open_layout_client(server, layout) as client:
        replies = await client.call_many([body, body], type=type)
    assert [reply.body for reply in replies] == [b"misfit"] * 2


async def test_served_stream_ends_with_its_last_item_and_no_further_frame():
    layout = dataclasses.replace(PLAIN, is_last=lambda message: message.body != b"more")
    server = create_echo_server(layout)

    @server.route(1)
    async def stream_parts(request):
        yield b"more"
        yield b"last"

    async with open_layout_client(server, layout) as client:
        async with client.stream(b"", type=1) as items:
            assert [item.body async for item in items] == [b"more", b"last"]
        await client.call(b"")
        assert client.statistics().unknown_replies == 0


async def test_layout_rejects_values_without_a_header_field():
    async with open_layout_client(create_echo_server(DNS_TCP), DNS_TCP) as client:
        with pytest.raises(ValueError, match="no Type field"):
            await client.call(b"id", type=1)
        with pytest.raises(ValueError, match="notify_id"):
            await client.notify(b"id")
        with pytest.raises(ValueError, match="begins with 2 bytes of the header"):
            await client.call(b"i")


async def test_each_direction_is_limited_by_its_own_length():
    layout = Layout([Length(1, "body"), Id(1)], reply_header=[Length(4, "body"), Id(1)])
    server = Server(layout=layout)
    server.route(0)(lambda request: request.body * 1000)
    async with open_layout_client(server, layout) as client:
        assert (await client.call(bytes(255))).body == bytes(255_000)
        with pytest.raises(MessageTooLarge):
            await client.call(bytes(256))


@pytest.mark.parametrize(
    ("sent", "expected_message"),
    [
        (b"HTTP/1.1 400 Bad Request\r\n", r"Const\(size=2, value=0\) at offset 2.*HTTP/1.1 400"),
        (b"\0\0\7", r"Const.*it sent b'\\x00\\x00\\x07'"),
        (b"\0\0\0\0\2", "at least 518 bytes, over the max_frame of 260"),
        (b"\0\0\0\0\0\1", "Length of 1 is shorter than the header"),
    ],
)
async def test_layout_violation_by_the_server_is_detected_at_the_earliest_byte(
    sent, expected_message, autojump_clock
):
    async with open_raw_connection(MODBUS_TCP) as (client, peers):
        id = await client.send(b"")
        await peers[0].send_all(sent)
        with pytest.raises(ProtocolError, match=expected_message):
            await client.receive(id)
        assert trio.current_time() == 0


async def test_reply_before_invalid_bytes_is_still_delivered(autojump_clock):
    async with open_raw_connection(MODBUS_TCP) as (client, peers):
        valid_id, invalid_id = await client.send(b"a"), await client.send(b"b")
        await peers[0].send_all((await receive_exactly(peers[0], 18))[:9] + b"garbage!")
        assert (await client.receive(valid_id)).body == b"a"
        with pytest.raises(ProtocolError, match="garbage!"):
            await client.receive(invalid_id)


async def test_invalid_bytes_from_one_client_close_only_its_connection():
    async with (
        create_echo_server(MODBUS_TCP).listen() as address,
        connect(address, layout=MODBUS_TCP) as client,
        await trio.open_tcp_stream("127.0.0.1", int(address.rpartition(":")[2])) as invalid_client,
    ):
        await invalid_client.send_all(b"GET / HTTP/1.1\r\n\r\n")
        assert await invalid_client.receive_some() == b""
        assert (await client.call(b"fine")).body == b"fine"


@pytest.mark.parametrize("name", ["is_reply", "is_last"])
async def test_predicate_that_raises_is_a_protocol_error(name):
    layout = dataclasses.replace(PLAIN, **{name: lambda message: message.body[9]})
    async with open_layout_client(create_echo_server(PLAIN), layout) as client:
        with pytest.raises(ProtocolError, match=f"{name} failed on .*b'short'.*IndexError"):
            await client.call(b"short")


async def test_server_request_with_an_in_flight_id_is_a_push(autojump_clock):
    layout = dataclasses.replace(PLAIN, is_reply=lambda message: message.type & 0x80)
    pushes = []
    async with open_raw_connection(layout, on_push=pushes.append) as (client, peers):
        id = await client.send(b"", type=1)
        assert await receive_exactly(peers[0], 4) == pack_plain_frame(1, type=1)
        await peers[0].send_all(
            pack_plain_frame(1, b"ping", 2) + pack_plain_frame(1, b"answer", 0x81)
        )
        assert (await client.receive(id)).body == b"answer"
    assert [(push.id, push.type, push.body) for push in pushes] == [(1, 2, b"ping")]


async def test_request_from_the_server_is_answered_under_its_own_id(autojump_clock):
    async def send_reply(request):
        await client.notify(b"pong", type=0x82, id=request.id)

    layout = dataclasses.replace(PLAIN, is_reply=lambda message: message.type & 0x80)
    with pytest.raises(ConnectionLost, match="2 unconfirmed"):
        async with open_raw_connection(layout, on_push=send_reply) as (client, peers):
            await peers[0].send_all(
                pack_plain_frame(200, b"ping", 2) + pack_plain_frame(0, b"ping", 2)
            )
            assert await receive_exactly(peers[0], 16) == pack_plain_frame(
                200, b"pong", 0x82
            ) + pack_plain_frame(0, b"pong", 0x82)
            with pytest.raises(ValueError, match="Id field holds 0 to 255"):
                await client.notify(b"", id=256)


async def test_login_is_sent_first_on_every_connection():
    server, seen = Server(layout=PLAIN), []

    @server.route(0)
    async def record_body(request):
        seen.append(request.body)

    async def authenticate(connection):
        await connection.call(b"login")

    async with open_layout_client(server, PLAIN, on_connect=authenticate) as client:
        with pytest.raises(ConnectionLost):
            await client.call(b"", type=1)
        await client.call(b"work")
    assert seen == [b"login", b"login", b"work"]


async def test_pool_supports_a_layout():
    bodies = [b"%d" % number for number in range(2000)]
    async with (
        create_echo_server(PLAIN).listen() as one,
        create_echo_server(PLAIN).listen() as other,
        connect_pool([one, other], layout=PLAIN) as pool,
    ):
        assert [reply.body for reply in await pool.call_many(bodies)] == bodies


async def test_one_way_messages_and_pushes_carry_a_negative_notify_id(autojump_clock):
    layout = Layout([LENGTH, Id(4, signed=True)], byte_order="little", notify_id=-1)
    pushes = []
    with pytest.raises(ConnectionLost, match="1 unconfirmed"):
        async with open_raw_connection(layout, on_push=pushes.append) as (client, peers):
            await client.notify(b"up")
            assert await receive_exactly(peers[0], 8) == b"\2\0\xff\xff\xff\xffup"
            await peers[0].send_all(b"\4\0\xff\xff\xff\xffdown")
            await trio.testing.wait_all_tasks_blocked()
    assert [(push.id, push.body) for push in pushes] == [(-1, b"down")]


async def test_stub_server_supports_one_way_messages_and_pushes():
    server, pushes = create_echo_server(WITH_PUSHES), []

    @server.route(1)
    async def push_uppercase(request):
        request.peer.push(request.body.upper(), type=9)

    async with open_layout_client(server, WITH_PUSHES, on_push=pushes.append) as client:
        await client.notify(b"news", type=1)
        await client.call(b"")
        assert client.statistics().unknown_replies == 0
    assert [(push.type, push.body) for push in pushes] == [(9, b"NEWS")]


def create_countdown_server():
    layout = dataclasses.replace(PLAIN, is_last=lambda message: message.body == b"0")
    server = Server(layout=layout)

    @server.route(0)
    async def count_down(request):
        for number in reversed(range(int(request.body))):
            yield b"%d" % number

    return server, layout


async def test_stream_yields_the_last_frame_too_and_a_call_only_that():
    async with open_layout_client(*create_countdown_server()) as client:
        async with client.stream(b"3") as items:
            assert [item.body async for item in items] == [b"2", b"1", b"0"]
        assert (await client.call(b"3")).body == b"0"


async def test_stream_left_unread_past_max_buffer_fails_alone():
    async with open_layout_client(
        *create_countdown_server(), limits=Limits(max_buffer=2000)
    ) as client:
        async with client.stream(b"5000") as items:
            await trio.testing.wait_all_tasks_blocked()
            with pytest.raises(pipeclient.PipeError, match="max_buffer"):
                async for _ in items:
                    pass
        assert (await client.call(b"1")).body == b"0"


async def test_reply_repeats_the_type_and_the_echo_values_unless_the_handler_sets_them():
    server = create_echo_server(MODBUS_TCP, 3)
    server.route(4)(lambda request: Message(b"", type=0x84, headers={"unit": 0}))
    async with open_layout_client(server, MODBUS_TCP) as client:
        replies = [await client.call(b"", type=type, headers={"unit": 7}) for type in (3, 4)]
    assert [(r.type, r.headers) for r in replies] == [(3, {"unit": 7}), (0x84, {"unit": 0})]


async def test_server_routes_by_a_type_that_its_replies_do_not_carry():
    layout = Layout([LENGTH, Type(2), Value("version", 2), Id(4)], reply_header=[LENGTH, Id(4)])
    async with open_layout_client(create_echo_server(layout, 18), layout) as client:
        reply = await client.call(b"topics", type=18, headers={"version": 3})
    assert (reply.type, reply.headers, reply.body) == (0, {}, b"topics")


HEADER_IN_BODY = Layout(
    [LENGTH, Type(1), Id(2, first=0x0102), Value("flags", 1, default=9)], body_at=2
)


async def test_fields_inside_the_body_keep_the_callers_bytes_unless_given(autojump_clock):
    async with open_raw_connection(HEADER_IN_BODY) as (client, peers):
        default_id = await client.send(b"TmeFrest")
        override_id = await client.send(b"TusFrest", type=0, headers={"flags": 0})
        sent = await receive_exactly(peers[0], 20)
        assert sent == b"\0\4T\1\2Frest" + b"\0\4\0\1\3\0rest"
        await peers[0].send_all(sent)
        reply = await client.receive(default_id)
        assert (reply.body, reply.type, reply.headers) == (b"TmeFrest", 84, {"flags": 70})
        assert (await client.receive(override_id)).body == b"\0us\0rest"


async def test_type_inside_a_reply_or_a_push_keeps_the_handlers_bytes():
    layout = dataclasses.replace(HEADER_IN_BODY, notify_id=0)
    server, pushes = Server(layout=layout), []

    @server.route(ord("Q"))
    async def send_reply(request):
        request.peer.push(b"P..F")
        return b"A..F"

    async with open_layout_client(server, layout, on_push=pushes.append) as client:
        reply = await client.call(b"QmeF")
    assert (reply.body, pushes[0].body) == (b"AmeF", b"P\0\0F")


@pytest.mark.parametrize(
    ("type", "code"), [(1, 1000), (2, pipeclient.ErrorCode.TOO_LARGE), (3, 1), (4, 2)]
)
async def test_error_reply_encodes_every_kind_of_failure(type, code):
    def build_error_reply(request, error):
        return Message(error.code.to_bytes(2), type=request.type | 0x80)

    def reject_request(request):
        raise RemoteError(1000, "no")

    server = Server(layout=MODBUS_TCP, error_reply=build_error_reply)
    server.route(1)(reject_request)
    server.route(2)(lambda request: bytes(253))
    server.route(3)(lambda request: Message(b"", headers={"unit": 256}))
    async with open_layout_client(server, MODBUS_TCP) as client:
        reply = await client.call(b"", type=type, headers={"unit": 5})
    assert (reply.type, reply.headers["unit"], reply.body) == (type | 0x80, 5, code.to_bytes(2))


async def test_failure_without_an_error_reply_closes_the_connection():
    async with open_layout_client(create_echo_server(PLAIN), PLAIN) as client:
        with pytest.raises(ConnectionLost):
            await client.call(b"", type=1)
        assert (await client.call(b"again")).body == b"again"


async def test_idle_timeout_counts_only_while_a_request_waits(autojump_clock):
    async with open_raw_connection(PLAIN) as (client, peers):
        await trio.sleep(3600)
        assert len(peers) == 1
        with pytest.raises(ConnectionLost, match="idle_timeout"):
            await client.call(b"", timeout=None)
        assert trio.current_time() == pytest.approx(3660)


async def test_closing_is_a_half_close_after_the_one_way_messages():
    received = bytearray()

    async def read_until_eof(stream):
        async for data in stream:
            received.extend(data)
        await stream.aclose()

    async with trio.open_nursery() as nursery, open_raw_connection(WITH_PUSHES) as (client, peers):
        nursery.start_soon(read_until_eof, peers[0])
        await client.notify(b"bye")
    assert received == pack_plain_frame(0, b"bye")
