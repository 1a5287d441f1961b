"""The codec interface on every client, against peers that follow a script."""

import pickle
from functools import partial

import pytest
import trio
from client_adapters import connect, connect_pool, on_all_clients
from clients import collect_stream, expect_remote_error, get_bodies
from line_codec import LineCodec
from scripted_peers import open_scripted_client

import pipeclient
from pipeclient import (
    ConnectionLost,
    ErrorCode,
    Limits,
    Message,
    ProtocolError,
    RequestTimeout,
    RetryPolicy,
)
from pipeclient.codecs import Codec, EncodeError
from pipeclient.layouts import SFTP
from pipeclient.observer import status_of
from server_stub import Server, in_memory

pytestmark = on_all_clients


def open_client(attributes=frozendict(), **options):
    return open_scripted_client(codec=partial(LineCodec, **attributes), **options)


class UnframedCodec(Codec):
    def encode_request(self, id, message):
        return message.body

    def receive_data(self, data):
        return ()


async def test_replies_are_matched_by_id_and_carry_their_value(autojump_clock):
    async with open_client() as (client, accept):
        peer, ids = await accept(), [await client.send(body) for body in (b"a", b"b")]
        assert [await peer.read_line() for _ in ids] == [b"request 1 a", b"request 2 b"]
        await peer.send(b"reply 9 unknown\nreply 2 y\nreply 2 again\nreply 1 x\n")
        replies = [await client.receive(id) for id in ids]
        assert [(each.id, each.body, each.value) for each in replies] == [
            (ids[0], b"x", b"X"),
            (ids[1], b"y", b"Y"),
        ]
        assert client.statistics().unknown_replies == 2


async def test_timed_out_request_of_an_ordered_protocol_does_not_shift_later_replies(
    autojump_clock,
):
    async with open_client({"is_ordered": True}) as (client, accept):
        peer = await accept()
        with pytest.raises(RequestTimeout):
            await client.call(b"slow", timeout=1)
        id = await client.send(b"fast")
        assert [await peer.read_line(), await peer.read_line()] == [
            b"request - slow",
            b"request - fast",
        ]
        await peer.send(b"reply - first\nreply - second\n")
        assert (await client.receive(id)).body == b"second"
        assert client.statistics().late_replies == 1


async def test_encode_error_fails_only_its_request(autojump_clock):
    async with open_client({"is_ordered": True}) as (client, accept):
        peer, ids = await accept(), [await client.send(body) for body in (b"a", b"\n", b"c")]
        with pytest.raises(EncodeError, match="line break") as caught:
            await client.receive(ids[1])
        assert not caught.value.maybe_ran
        assert isinstance(caught.value, ValueError)
        assert [await peer.read_line(), await peer.read_line()] == [b"request - a", b"request - c"]
        await peer.send(b"reply - 1\nreply - 3\n")
        assert get_bodies([await client.receive(id) for id in ids[::2]]) == [b"1", b"3"]


async def test_one_way_message_that_cannot_be_encoded_is_reported_by_the_close(autojump_clock):
    with pytest.raises(ConnectionLost, match="1 unsent"):
        async with open_client() as (client, _):
            await client.notify(b"\n")


@pytest.mark.parametrize(
    ("data", "reason"),
    [(b"reply - extra\n", "no request"), (b"nonsense\n", "ValueError"), (b"x" * 101, "max_frame")],
)
async def test_invalid_input_fails_the_waiting_request_after_earlier_replies(
    data, reason, autojump_clock
):
    async with open_client(limits=Limits(max_frame=100)) as (client, accept):
        peer, first, second = await accept(), await client.send(b"a"), await client.send(b"b")
        await peer.read_line(), await peer.read_line()
        await peer.send(b"reply 1 x\n")
        assert (await client.receive(first)).body == b"x"
        if reason == "no request":
            await peer.send(b"reply - y\n" + data)
            assert (await client.receive(second)).body == b"y"
            assert await peer.read_line() is None
        else:
            await peer.send(data)
            with pytest.raises(ProtocolError, match=reason):
                await client.receive(second)


async def test_max_frame_bytes_without_an_event_are_a_protocol_error(autojump_clock):
    options = {"codec": UnframedCodec, "limits": Limits(max_frame=100)}
    async with open_scripted_client(**options) as (client, accept):
        peer, id = await accept(), await client.send(b"a\n")
        await peer.read_line()
        await peer.send(bytes(101))
        with pytest.raises(ProtocolError, match="max_frame=100"):
            await client.receive(id)
        with pytest.raises(ValueError, match="encode_notification"):
            await client.notify(b"")


@pytest.mark.parametrize("code", [*map(int, ErrorCode), 0, -7])
async def test_foreign_code_is_never_read_as_an_error_code(code, autojump_clock):
    async with open_client(retry=RetryPolicy(codes=list(ErrorCode))) as (client, accept):
        peer, id = await accept(), await client.send(b"a", idempotent=True)
        await peer.read_line()
        await peer.send(b"error 1 %d\n" % code)
        error = await expect_remote_error(client.receive(id))
    for each in (error, pickle.loads(pickle.dumps(error))):
        assert (each.code, status_of(each)) == (code, str(code))
        assert str(each) == f"error {code}: refused"
    assert not any(error.code == member for member in ErrorCode)


async def test_retry_policy_applies_to_a_foreign_code_given_as_a_number(autojump_clock):
    async with open_client(retry=RetryPolicy(codes=[5])) as (client, accept):
        peer, id = await accept(), await client.send(b"a", idempotent=True)
        await peer.read_line()
        await peer.send(b"error 1 5\n")
        assert await peer.read_line() == b"request 2 a"
        await peer.send(b"reply 2 x\n")
        assert (await client.receive(id)).body == b"x"


async def test_release_id_frees_the_slot_of_a_request_that_is_never_answered(autojump_clock):
    async with open_client({"action": "release_id", "max_id": 1}) as (client, accept):
        peer = await accept()
        for _ in range(3):
            with pytest.raises(RequestTimeout):
                await client.call(b"a", timeout=1)
            assert [await peer.read_line(), await peer.read_line()] == [
                b"request 1 a",
                b"cancel 1 ",
            ]
        assert (client.statistics().cancelled_in_flight, client.statistics().reconnects) == (0, 0)


async def test_close_connection_spares_the_earlier_and_the_later_requests(autojump_clock):
    attributes = {"is_ordered": True, "action": "close_connection", "blocks_later_requests": True}
    async with open_client(attributes) as (client, accept):
        peer = await accept()
        earlier, blocking, later = [await client.send(body) for body in (b"a", b"block", b"c")]
        await peer.read_line(), await peer.read_line()
        client.cancel(blocking)
        await peer.send(b"reply - x\n")
        assert (await client.receive(earlier)).body == b"x"
        assert await peer.read_line() is None
        peer = await accept()
        assert await peer.read_line() == b"request - c"
        await peer.send(b"reply - z\n")
        assert (await client.receive(later)).body == b"z"


async def test_only_a_blocking_request_suspends_idle_timeout(autojump_clock):
    async with open_client(limits=Limits(idle_timeout=2), timeout=None) as (client, accept):
        peer, id = await accept(), await client.send(b"block")
        await trio.sleep(100)
        await peer.send(b"reply 1 x\n")
        assert (await client.receive(id)).body == b"x"
        with pytest.raises(ConnectionLost, match="idle_timeout"):
            await client.call(b"plain")


async def test_keepalives_pushes_and_automatic_answers(autojump_clock):
    pushes = []
    async with open_client({"keepalive_interval": 7}, on_push=pushes.append) as (_, accept):
        peer, start_time = await accept(), trio.current_time()
        await peer.send(b"push - news\nping - \n")
        assert [await peer.read_line() for _ in range(3)] == [b"pong - ", b"ping - ", b"ping - "]
        assert trio.current_time() - start_time == pytest.approx(14, abs=0.1)
    assert [(push.body, push.value) for push in pushes] == [(b"news", b"NEWS")]


async def test_stream_yields_every_item_and_call_returns_the_last(autojump_clock):
    async def answer(peer):
        for id in (1, 2):
            await peer.read_line()
            await peer.send(b"item %d a\nitem %d b\nreply %d c\n" % (id, id, id))

    async with open_client() as (client, accept), trio.open_nursery() as nursery:
        nursery.start_soon(answer, await accept())
        assert await collect_stream(client) == [b"a", b"b", b"c"]
        assert (await client.call(b"")).body == b"c"


async def test_peer_requests_without_ids_are_answered_in_order(autojump_clock):
    async def handle_request(request):
        await trio.sleep(int(request.body))
        return request.body

    async with open_client(on_request=handle_request) as (_, accept):
        peer = await accept()
        await peer.send(b"request - 3\nrequest - 1\nrequest 8 2\nrequest 9 100\ncancel 9 \n")
        assert [await peer.read_line() for _ in range(4)] == [
            b"error 9 %d" % ErrorCode.CANCELLED,
            b"reply 8 2",
            b"reply - 3",
            b"reply - 1",
        ]


async def test_peer_request_without_on_request_is_an_unknown_type(autojump_clock):
    async with open_client() as (_, accept):
        peer = await accept()
        await peer.send(b"request 4 a\n")
        assert await peer.read_line() == b"error 4 %d" % ErrorCode.UNKNOWN_TYPE


async def test_answer_to_a_peer_request_is_never_sent_on_the_next_connection(autojump_clock):
    async def handle_request(request):
        with trio.CancelScope(shield=True):
            await trio.sleep(int(request.body))
        return request.body

    async with open_client(on_request=handle_request) as (_, accept):
        peer = await accept()
        await peer.send(b"request 1 5\n")
        await trio.sleep(1)
        await peer.stream.aclose()
        peer = await accept()
        await peer.send(b"request 1 10\n")
        assert await peer.read_line() == b"reply 1 10"


async def test_pool_has_a_codec_for_each_connection(autojump_clock):
    server = Server(codec=LineCodec)

    @server.route(0)
    async def echo_value(request):
        return Message(b"", value=request.value)

    bodies = [b"a%d" % number for number in range(100)]
    async with in_memory(server) as address:
        codec = partial(LineCodec, is_ordered=True)
        async with connect_pool([address], 3, codec=codec) as pool:
            assert get_bodies(await pool.call_many(bodies)) == [body.upper() for body in bodies]


@pytest.mark.exempt("asyncio", "blocking", reason="the options are validated in shared code")
@pytest.mark.parametrize(
    ("address", "options", "reason"),
    [
        ("127.0.0.1:1", {"codec": LineCodec, "layout": SFTP}, "only one"),
        ("127.0.0.1:1", {"codec": LineCodec()}, "codec must be"),
        ("127.0.0.1:1", {"codec": dict}, "must return"),
        ("127.0.0.1:1", {"codec": Codec}, "no encode_request"),
        ("127.0.0.1:1", {"codec": partial(LineCodec, max_id=0)}, "max_id"),
        ("udp://127.0.0.1:1", {"codec": LineCodec}, "udp"),
    ],
)
async def test_invalid_options_are_refused_before_connecting(
    address, options, reason, autojump_clock
):
    with pytest.raises((TypeError, ValueError), match=reason):
        async with connect(address, **options):
            pass


def test_value_survives_pickling_and_new_headers():
    message = pipeclient.Message(b"a", value=[1], headers={"k": 1})
    message.headers = {"k": 2}
    duplicate = pickle.loads(pickle.dumps(message))
    assert (duplicate.value, duplicate.headers, Message(b"").value) == ([1], {"k": 2}, None)
