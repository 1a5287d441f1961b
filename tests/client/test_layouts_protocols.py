"""Headers in the style of protocols that are not shipped, against servers written with struct."""

import struct
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NamedTuple

import pytest
import trio
from client_adapters import connect, on_all_clients
from clients import open_layout_client
from raw_peers import open_raw_connection, receive_exactly

import pipeclient
from pipeclient import Limits, ProtocolError
from pipeclient.layouts import Const, Id, Layout, Length, Type, Value
from pipeclient.reactor.trio_backend import open_unwrapping_nursery
from server_stub import Server

pytestmark = on_all_clients


class Protocol(NamedTuple):
    layout: Layout
    request: str  # The header's struct format.
    body_size: Any  # Computes the body size from the request's fields.
    reply: Any  # Builds the reply header from the body size and the request's fields.


def create_cql_header(version):
    return [Const(1, version), Value("flags", 1), Id(2, signed=True), Type(1), Length(4, "body")]


SMPP = Layout(
    [Length(4, "frame"), Type(4), Value("status", 4), Id(4, first=1, signed=True)],
    is_reply=lambda message: message.type >> 31,
)
CHECKSUMMED = Layout([Id(1), Length(1, "body", plus=2)])
PROTOCOLS = {
    "Kafka": Protocol(
        Layout(
            [Length(4, "after"), Type(2), Value("version", 2), Id(4, signed=True)],
            reply_header=[Length(4, "after"), Id(4, signed=True)],
        ),
        ">ihhi",
        lambda f: f[0] - 8,
        lambda size, f: struct.pack(">ii", size + 4, f[3]),
    ),
    "CQL": Protocol(
        Layout(create_cql_header(0x04), reply_header=create_cql_header(0x84), notify_id=-1),
        ">BBhBI",
        lambda f: f[4],
        lambda size, f: struct.pack(">BBhBI", 0x84, 0, f[2], 0, size),
    ),
    "MongoDB": Protocol(
        Layout(
            [Length(4, "frame"), Id(4, signed=True), Const(4, 0), Type(4)],
            reply_header=[Length(4, "frame"), Value("own_id", 4), Id(4, signed=True), Type(4)],
            byte_order="little",
        ),
        "<iiii",
        lambda f: f[0] - 16,
        lambda size, f: struct.pack("<iiii", size + 16, 0, f[1], 0),
    ),
    "ONC RPC": Protocol(
        Layout([Const(1, 0x80), Length(3, "after"), Id(4)]),
        ">II",
        lambda f: f[0] - 2**31 - 4,
        lambda size, f: struct.pack(">II", 2**31 + size + 4, f[1]),
    ),
    "Diameter": Protocol(
        Layout(
            [
                *(Const(1, 1), Length(3, "frame"), Value("flags", 1), Type(3)),
                *(Value("application", 4), Id(4), Value("end_to_end", 4, default=9, echo=True)),
            ],
            is_reply=lambda message: not message.headers["flags"] & 0x80,
        ),
        ">IIIII",
        lambda f: f[0] - 2**24 - 20,
        lambda size, f: struct.pack(">IIIII", 2**24 + size + 20, 0, 0, f[3], f[4]),
    ),
    "STUN": Protocol(
        Layout(
            [Type(2), Length(2, "body"), Const(4, 0x2112A442), Value("x", 4), Id(8, random=True)]
        ),
        ">HHI12s",
        lambda f: f[1],
        lambda size, f: struct.pack(">HHI12s", 0, size, f[2], f[3]),
    ),
    "a length that leaves out the magic": Protocol(
        Layout([Const(2, 0xAA55), Length(2, "frame", plus=2), Id(1, first=-128, signed=True)]),
        ">HHb",
        lambda f: f[1] - 3,
        lambda size, f: struct.pack(">HHb", 0xAA55, size + 3, f[2]),
    ),
    "a length that leaves out a checksum": Protocol(
        CHECKSUMMED, ">BB", lambda f: f[1] + 2, lambda size, f: bytes([f[0], size - 2])
    ),
    "a length that counts too much": Protocol(
        Layout([Length(2, "frame", plus=-3), Id(1)]),
        ">HB",
        lambda f: f[0] - 6,
        lambda size, f: struct.pack(">HB", size + 6, f[1]),
    ),
}
BODIES = [b"%02d" % number for number in range(600)]
parametrize_protocols = pytest.mark.parametrize("protocol", PROTOCOLS.values(), ids=PROTOCOLS)


@asynccontextmanager
async def open_listener(handler):
    async with open_unwrapping_nursery() as nursery:
        serve = partial(trio.serve_tcp, handler, 0, host="127.0.0.1")
        (listener,) = await nursery.start(serve)
        yield f"127.0.0.1:{listener.socket.getsockname()[1]}"
        nursery.cancel_scope.cancel()


async def read_request(stream, protocol):
    fields = struct.unpack(
        protocol.request, await receive_exactly(stream, struct.calcsize(protocol.request))
    )
    return fields, await receive_exactly(stream, protocol.body_size(fields))


@parametrize_protocols
async def test_client_matches_out_of_order_replies(protocol):
    async def reply_in_swapped_pairs(stream):
        for _ in BODIES[::2]:
            pair = [await read_request(stream, protocol) for _ in range(2)]
            for fields, body in reversed(pair):
                await stream.send_all(protocol.reply(len(body), fields) + body)

    async with (
        open_listener(reply_in_swapped_pairs) as address,
        connect(address, layout=protocol.layout) as client,
    ):
        assert [reply.body for reply in await client.call_many(BODIES)] == BODIES


@parametrize_protocols
@pytest.mark.parametrize("scheme", ["tcp", "udp"])
async def test_stub_server_uses_the_same_layout(protocol, scheme):
    server = Server(layout=protocol.layout)

    @server.route(0)
    async def echo_body(request):
        return request.body

    async with (
        server.listen(f"{scheme}://127.0.0.1:0") as address,
        connect(address, layout=protocol.layout) as client,
    ):
        assert [reply.body for reply in await client.call_many(BODIES)] == BODIES


async def test_body_shorter_than_the_length_adjustment_fails_alone():
    async with open_raw_connection(CHECKSUMMED) as (client, peers):
        with pytest.raises(ValueError, match="Length excludes 2 bytes"):
            await client.call(b"x")
        with pytest.raises(pipeclient.MessageTooLarge):
            await client.call(bytes(258))
        id = await client.send(bytes(257))
        await peers[0].send_all(await receive_exactly(peers[0], 259))
        assert (await client.receive(id)).body == bytes(257)
        await peers[0].aclose()


async def test_length_that_is_adjusted_to_less_than_the_header_is_a_protocol_error():
    async with open_raw_connection(PROTOCOLS["a length that counts too much"].layout) as (
        client,
        peers,
    ):
        id = await client.send(b"")
        await peers[0].send_all(b"\0\1\0")
        with pytest.raises(ProtocolError, match="shorter than the header"):
            await client.receive(id)


@pytest.mark.parametrize(
    ("length", "expected_message"),
    [
        (partial(Length, 1, "frame", plus=1.5), "plus"),
        (partial(Length, 1, "frame", plus=-254), "limit a frame to 1"),
        (partial(Length, 1, "frame", plus=101), "limit a frame to 100"),
    ],
)
def test_unsatisfiable_length_adjustment_fails_at_construction(length, expected_message):
    with pytest.raises((TypeError, ValueError), match=expected_message):
        Layout([length(), Id(1)], max_frame=100)


@pytest.mark.parametrize("requests", [2, 3])
async def test_server_is_answered_while_the_window_is_full(requests):
    async def send_server_request(stream):
        sent = [await receive_exactly(stream, 16) for _ in range(2)]
        await stream.send_all(struct.pack(">IIII", 16, 0x15, 0, 1))
        assert await receive_exactly(stream, 16) == struct.pack(">IIII", 16, 2**31 + 0x15, 0, 1)
        for _ in range(requests):
            request = sent.pop() if sent else await receive_exactly(stream, 16)
            await stream.send_all(request[:4] + b"\x80" + request[5:])
        assert await stream.receive_some() == b""

    async def send_reply(request):
        await client.notify(b"", type=2**31 + request.type, id=request.id)

    options = {"on_push": send_reply, "limits": Limits(max_in_flight=2), "timeout": 2}
    async with (
        open_listener(send_server_request) as address,
        connect(address, layout=SMPP, **options) as client,
        trio.open_nursery() as nursery,
    ):
        for _ in range(requests):
            nursery.start_soon(partial(client.call, b"", type=4))


async def test_stub_server_starts_a_request_with_its_own_id():
    server, (reply_sender, reply_receiver) = Server(layout=SMPP), trio.open_memory_channel(1)

    @server.route(4)
    async def handle_submit(request):
        request.peer.push(b"", type=5, id=77)
        return pipeclient.Message(b"", type=2**31 + 4)

    @server.route(2**31 + 5, one_way=True)
    async def record_reply(request):
        await reply_sender.send(request.id)

    async def send_reply(request):
        await client.notify(b"", type=2**31 + request.type, id=request.id)

    async with open_layout_client(server, SMPP, on_push=send_reply) as client:
        await client.call(b"", type=4)
        assert await reply_receiver.receive() == 77
