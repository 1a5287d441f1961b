"""A `Server` under a codec, against clients that follow a script."""

from contextlib import suppress
from functools import partial

import pytest
import trio
from clients import open_test_client
from line_codec import LineCodec
from scripted_peers import open_scripted_connection

from pipeclient import ConnectionLost, ErrorCode, Limits, RequestTimeout
from pipeclient.codecs import EncodeError
from pipeclient.codecs.jsonrpc import JsonRpcCodec
from server_stub import Faults, Server, in_memory


def create_sleep_server(**options):
    """Its handler sleeps for as many seconds as the body says."""
    server, started = Server(codec=LineCodec, **options), []

    @server.route(0, order="none")
    async def sleep_and_echo(request):
        started.append(request.body)
        await trio.sleep(int(request.body))
        return request.body

    return server, started


async def test_requests_without_a_token_are_answered_in_request_order(autojump_clock):
    async with open_scripted_connection(create_sleep_server()[0]) as peer:
        await peer.send(b"request - 3\nrequest - x\nrequest - 1\nrequest 7 2\n")
        assert [await peer.read_line() for _ in range(4)] == [
            b"reply 7 2",
            b"reply - 3",
            b"error - %d" % ErrorCode.INTERNAL,
            b"reply - 1",
        ]


async def test_replies_that_wait_for_an_earlier_one_hold_their_slots(autojump_clock):
    server, started = create_sleep_server(limits=Limits(max_in_flight=8))
    async with open_scripted_connection(server) as peer:
        await peer.send(b"request - 50\n")
        for _ in range(40):
            await peer.send(b"request - 0\n")
            await trio.sleep(1)
        assert len(started) <= 9
        lines = [await peer.read_line() for _ in range(41)]
        assert lines == [b"reply - 50"] + [b"reply - 0"] * 40


async def test_peer_cancel_stops_the_handler_and_a_half_close_gets_its_replies(autojump_clock):
    async with open_scripted_connection(create_sleep_server()[0]) as peer:
        await peer.send(b"request 1 1000\nrequest 2 1\ncancel 1 \ncancel 5 \nping - \n")
        await peer.stream.send_eof()
        lines = [await peer.read_line() for _ in range(4)]
    assert set(lines[:2]) == {b"error 1 %d" % ErrorCode.CANCELLED, b"pong - "}
    assert lines[2:] == [b"reply 2 1", None]


async def test_eof_cancels_the_handlers_if_the_codec_allows_no_half_close(autojump_clock):
    class ClosingCodec(LineCodec):
        allows_half_close = False

    server, completed_requests = Server(codec=ClosingCodec), []

    @server.route(0)
    async def sleep_and_record(request):
        await trio.sleep(5)
        completed_requests.append(request)

    async with open_scripted_connection(server) as peer:
        await peer.send(b"request 1 a\n")
        await trio.sleep(1)
        await peer.stream.send_eof()
        assert await peer.read_line() is None
        await trio.sleep(10)
    assert not completed_requests


async def test_reply_that_cannot_be_encoded_becomes_an_internal_error(caplog, autojump_clock):
    server = Server(codec=LineCodec)

    @server.route(0)
    async def replace_bars(request):
        return request.body.replace(b"|", b"\n")

    async with open_scripted_connection(server) as peer:
        await peer.send(b"request - a|b\nrequest - c\n")
        assert [await peer.read_line(), await peer.read_line()] == [b"error - 1", b"reply - c"]
    assert "line break" in caplog.text


async def test_peer_call_reuses_wire_ids_and_fails_alone(autojump_clock):
    server = Server(codec=partial(LineCodec, max_id=1, action="release_id"))

    @server.route(0)
    async def call_client(request):
        with pytest.raises(EncodeError):
            await request.peer.call(b"\n")
        with pytest.raises(RequestTimeout):
            await request.peer.call(b"ignored", timeout=1)
        return (await request.peer.call(b"question")).value

    async with open_scripted_connection(server) as peer:
        await peer.send(b"request 1 a\n")
        lines = [await peer.read_line() for _ in range(3)]
        assert lines == [b"request 1 ignored", b"cancel 1 ", b"request 1 question"]
        await peer.send(b"reply 1 answer\n")
        assert await peer.read_line() == b"reply 1 ANSWER"


@pytest.mark.parametrize("delay", [0, 2])
async def test_full_queue_closes_the_connection_while_a_peer_call_waits(delay, autojump_clock):
    server, errors = Server(codec=LineCodec, limits=Limits(max_in_flight=4)), []

    @server.route(0)
    async def call_client(request):
        if request.body == b"call":
            await trio.sleep(delay)
            try:
                await request.peer.call(b"question", timeout=1000)
            except ConnectionLost as error:
                errors.append(error)

    async with open_scripted_connection(server) as peer:
        await peer.send(b"push - call\n")
        await trio.sleep(1)
        await peer.send(b"push - a\n" * 10)
        with trio.fail_after(10):
            while await peer.read_line() is not None:
                pass
        await trio.sleep(1)
    assert len(errors) == 1


async def test_partial_frames_count_toward_max_memory(autojump_clock):
    server = Server(codec=LineCodec, limits=Limits(max_frame=2**18), max_memory=2**20)

    async with in_memory(server) as open_stream:
        for _ in range(12):
            await (await open_stream()).send_all(bytes(2**18 - 1))
        await trio.sleep(5)
        assert 0 < len(server.peers) <= 4


async def test_replies_count_toward_max_memory_until_their_batch_is_complete(autojump_clock):
    limits, reply_size, reply_ids = Limits(max_frame=2**18), 2**17, []
    server = Server(codec=JsonRpcCodec, limits=limits, max_memory=2**20, order="none")

    @server.route("large")
    async def return_large_reply(request):
        reply_ids.append(request.id)
        return b'"%b"' % (b"x" * reply_size)

    @server.route("sleep")
    async def sleep_before_reply(request):
        await trio.sleep(int(request.body[1:-1]))

    batch = (
        b'[{"jsonrpc":"2.0","id":%d,"method":"large"},'
        b'{"jsonrpc":"2.0","id":"%d","method":"sleep","params":[%d]}]\n'
    )
    async with open_scripted_connection(server) as peer:
        for id in range(32):
            await peer.send(batch % (id, id, 1))
            assert len(await peer.read_line()) > reply_size
        reply_ids.clear()
        with suppress(trio.BrokenResourceError):  # The server may stop reading, or close.
            for id in range(32):
                await peer.send(batch % (id, id, 60))
                await trio.sleep(0.1)
        assert 0 < len(reply_ids) * reply_size <= 2**20


async def test_faults_apply_under_a_codec(autojump_clock):
    faults = Faults()
    server, _ = create_sleep_server(faults=faults)
    async with open_test_client(server, codec=LineCodec) as client:
        faults.duplicate(times=1)
        assert (await client.call(b"0")).body == b"0"
        faults.drop(times=1)
        with pytest.raises(RequestTimeout):
            await client.call(b"0", timeout=1)
        assert client.statistics().unknown_replies == 1
        faults.disconnect(when="mid_frame", times=1)
        with pytest.raises(ConnectionLost):
            await client.call(b"0")
        assert (await client.call(b"1")).body == b"1"
