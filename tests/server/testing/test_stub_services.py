"""The test kit with names, typed methods, uploads, interceptors and calls from the server."""

from dataclasses import dataclass

import pytest
import trio
from clients import expect_remote_error, get_bodies

import pipeclient
from pipeclient import ConnectionLost, ErrorCode, Limits, Message, RemoteError, RequestTimeout
from pipeclient.typed import BidiStreamMethod, ClientStreamMethod, Method, ServerStreamMethod
from server_stub import Faults, Server, Stub
from server_stub.testing.fault_option import add_fault


@dataclass
class Point:
    x: int


class Declined(RemoteError):
    pass


GET = Method("points.get", int, Point, errors={1001: Declined})
LIST = Method("points.list", None, list[Point])
STORE = ClientStreamMethod("points.store", Point, int, errors={1001: Declined})
WATCH = ServerStreamMethod("points.watch", None, Point, errors={1001: Declined})
SHIFT = BidiStreamMethod("points.shift", Point, Point)


@pytest.fixture
def server():
    server = Server(limits=Limits(max_in_flight=8))

    @server.method(STORE)
    async def count_points(points, request):
        return len([point async for point in points])

    @server.route("ask")
    async def ask_client(request):
        return await request.peer.call(request.body, type="confirm")

    server.route("echo")(lambda request: request.body)
    return server


@pytest.fixture
def stub(server):
    with Stub(server) as stub:
        yield stub


@pytest.fixture
async def client(stub):
    async with pipeclient.connect(stub.address, on_request=lambda call: call.body * 2) as client:
        yield client


async def test_method_is_stubbed_with_a_value_even_if_that_is_a_list(stub, client):
    stub.reply(GET, Point(3))
    stub.reply(LIST, [Point(1), Point(2)])
    assert await client.invoke(GET, 7) == Point(3)
    assert await client.invoke(LIST, None) == [Point(1), Point(2)]
    assert [GET.decode_request(each) for each in await stub.arrived(1, GET)] == [7]
    assert stub.wait_for(1, LIST) == stub.wait_for(1, "points.list") == stub.requests[1:]


def test_value_of_the_wrong_type_is_refused_when_it_is_stubbed(stub):
    with pytest.raises(TypeError, match=r"not a reply of 'points\.get'.*\$\.x"):
        stub.reply(GET, Point("3"))


async def test_message_stubs_an_invalid_reply(stub, client):
    stub.reply(GET, Message(b"\xc1"))
    with pytest.raises(pipeclient.ProtocolError):
        await client.invoke(GET, 7)


async def test_stubbed_stream_ends_with_a_typed_error_and_its_details(stub, client):
    stub.reply(WATCH, [Point(1), RemoteError(1001, "no", {"limit": 5})])
    async with client.invoke_stream(WATCH, None) as points:
        assert await anext(points) == Point(1)
        with pytest.raises(Declined) as caught:
            await anext(points)
    assert caught.value.details == {"limit": 5}


async def test_stubbed_upload_is_read_to_its_end_and_recorded(stub, client):
    stub.reply(STORE, -1)
    assert await client.invoke(STORE, [Point(1), Point(2)]) == -1
    assert await client.invoke(STORE, []) == -1
    assert stub.get_uploads(STORE) == [[Point(1), Point(2)], []]


@pytest.mark.parametrize(("type", "options"), [(STORE.type, {}), (9, {"request_stream": True})])
async def test_only_a_complete_upload_is_recorded(stub, client, type, options):
    stub.reply(type, b"stored", **options)
    async with client.open_stream(type=type) as stream:
        await stream.send(b"cancelled")
        await stub.arrived(1, type)
    chunks = [bytes([index]) * 2**19 for index in range(5)]  # More than one window.
    async with client.open_stream(type=type) as stream:
        for chunk in chunks:
            await stream.send(chunk)
        await stream.send_eof()
        assert (await stream.receive_reply()).body == b"stored"
    assert list(map(get_bodies, stub.get_uploads(type))) == [chunks]


async def test_stubbed_bidirectional_stream_can_be_read_between_sends(stub, client):
    stub.reply(SHIFT, [Point(10), Point(20)])
    async with client.invoke_stream(SHIFT) as stream:
        for x in (1, 2):
            await stream.send(Point(x))
            assert await anext(stream) == Point(10 * x)
        await stream.send_eof()
        assert [point async for point in stream] == []
    assert stub.get_uploads(SHIFT) == [[Point(1), Point(2)]]


async def test_push_takes_a_name_or_a_method(stub):
    pushes = []
    async with pipeclient.connect(stub.address, on_push=pushes.append) as client:
        stub.push(b"a", type="news")
        stub.push(b"b", type=GET)
        await client.call(b"", type="echo")
    assert [(push.type, push.body) for push in pushes] == [("news", b"a"), (GET.type, b"b")]


def test_timeout_quotes_the_name(stub):
    with pytest.raises(TimeoutError, match=r"of type 'points\.get'"):
        stub.wait_for(1, GET, timeout=0)


@pytest.mark.parametrize("type", ["", "x" * 256, b"echo", -1, Point])
def test_type_that_no_request_can_have_is_refused(stub, type):
    with pytest.raises((TypeError, ValueError), match="type"):
        stub.wait_for(1, type)
    with pytest.raises((TypeError, ValueError), match="type"):
        stub.faults.drop(type=type)


async def test_error_fault_refuses_an_upload_with_details(stub, client):
    stub.faults.error(1001, "no", {"retry": True}, type=STORE, times=1)
    assert (await client.call(b"x", type="echo")).body == b"x"
    with pytest.raises(Declined) as caught:
        await client.invoke(STORE, map(Point, range(1000)))
    assert caught.value.details == {"retry": True}
    assert await client.invoke(STORE, map(Point, range(1000))) == 1000


def test_error_fault_refuses_details_that_are_not_json():
    with pytest.raises(TypeError, match="JSON"):
        Faults().error(1001, "no", {1, 2})


@pytest.mark.parametrize(
    ("rule", "arguments", "error_class"),
    [
        ("delay", [0.01], None),
        ("duplicate", [], None),
        ("trickle", [3], None),
        ("drop", [], RequestTimeout),
        ("hold", [], RequestTimeout),
        ("freeze", [], RequestTimeout),
        ("disconnect", ["before"], ConnectionLost),
        ("disconnect", ["after"], ConnectionLost),
        ("disconnect", ["mid_frame"], ConnectionLost),
    ],
)
async def test_each_rule_selects_an_upload_by_its_method(
    stub, client, rule, arguments, error_class
):
    getattr(stub.faults, rule)(*arguments, type=STORE)
    assert (await client.call(b"x", type="echo")).body == b"x"
    if error_class is None:
        assert await client.invoke(STORE, [Point(1)] * 3) == 3
    else:
        timeout = 0.1 if error_class is RequestTimeout else 5
        with pytest.raises(error_class):
            await client.invoke(STORE, [Point(1)] * 3, timeout=timeout)
    stub.faults.clear()
    assert await client.invoke(STORE, [Point(1)]) == 1


async def test_peer_call_is_unaffected_by_a_fault_of_the_request_with_its_id(stub, client):
    hold = stub.faults.hold(type="ask")
    hold.release(2)
    replies = await client.call_many([b"a", b"b"], type="ask")
    assert get_bodies(replies) == [b"aa", b"bb"]
    assert [request.type for request in stub.requests] == ["ask", "ask"]


async def test_test_calls_the_client_through_a_recorded_peer(stub, client):
    await client.call(b"", type="echo")
    peer = stub.requests[0].peer
    assert (await peer.call(b"a")).body == b"aa"
    assert (await trio.to_thread.run_sync(peer.call, b"b")).body == b"bb"


async def test_one_way_messages_that_a_fault_discards_return_their_credit(stub, client):
    stub.faults.error(1000, type="echo")
    for _ in range(50):
        await client.notify(b"", type="echo")
    assert len(await stub.arrived(50, "echo")) == 50


async def test_interceptors_wrap_stubbed_routes():
    async def check_token(request, call_next):
        if "token" not in request.headers:
            raise RemoteError(ErrorCode.UNAUTHORIZED)
        return await call_next(request)

    with Stub(Server(interceptors=[check_token])) as stub:
        stub.reply(GET, Point(1))
        stub.reply(STORE, 5)
        async with pipeclient.connect(stub.address) as client:
            for method, value, expected in [(GET, 1, Point(1)), (STORE, [Point(1)], 5)]:
                error = await expect_remote_error(client.invoke(method, value))
                assert error.code == ErrorCode.UNAUTHORIZED
                assert await client.invoke(method, value, headers={"token": "t"}) == expected


@pytest.mark.parametrize("name", ["echo", " echo "])
async def test_fault_option_prefers_a_named_route_to_a_reference_route(server, stub, client, name):
    add_fault(stub.faults, f"error:1042,type={name}", server.config.routes)
    assert (await expect_remote_error(client.call(b"", type="echo"))).code == 1042
    with pytest.raises(ValueError, match="nor the name of a route"):
        add_fault(stub.faults, "drop,type=ehco", server.config.routes)
