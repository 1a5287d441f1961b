"""Layouts: cancelling with a request, answering after a reconnect, and signed or limited fields."""

import dataclasses
import struct

import pytest
import trio
from client_adapters import on_all_clients
from clients import open_layout_client
from scripted_peers import open_scripted_client

from pipeclient import MessageTooLarge, RequestTimeout
from pipeclient.layouts import NINE_P, SFTP, Id, Layout, Length, Type
from server_stub import Server

pytestmark = on_all_clients

TFLUSH, RFLUSH, TREAD, RREAD = 108, 109, 116, 117


def pack_9p(type, tag, body=b""):
    return struct.pack("<IBH", 7 + len(body), type, tag) + body


@pytest.mark.parametrize("is_answered", [False, True])
async def test_9p_tag_is_free_after_rflush_and_not_before(autojump_clock, is_answered):
    layout = dataclasses.replace(NINE_P, header=[*NINE_P.header[:2], Id(2, last=1)])
    async with open_scripted_client(layout=layout) as (client, accept):
        peer = await accept()
        with pytest.raises(RequestTimeout):
            await client.call(b"", type=TREAD, timeout=1)
        assert await peer.read_exactly(16) == pack_9p(TREAD, 0) + pack_9p(TFLUSH, 1, b"\0\0")
        id = await client.send(b"", type=TREAD)
        if is_answered:
            await peer.send(pack_9p(RREAD, 0, b"late"))
        with trio.move_on_after(5) as scope:
            await peer.read_exactly(1)
        assert scope.cancelled_caught
        await peer.send(pack_9p(RFLUSH, 1))
        assert await peer.read_exactly(7) == pack_9p(TREAD, 0)
        await peer.send(pack_9p(RREAD, 0, b"own"))
        assert (await client.receive(id)).body == b"own"
        assert client.statistics().cancelled_in_flight == 0


async def test_answer_to_a_request_of_an_earlier_connection_is_dropped(autojump_clock):
    layout = Layout([Length(1, "body"), Id(1)], is_reply=lambda message: message.body == b"r")
    send_channel, receive_channel = trio.open_memory_channel(2)
    async with open_scripted_client(layout=layout, on_push=send_channel.send) as (client, accept):
        peer = await accept()
        await peer.send(b"\0\7")
        old_request = await receive_channel.receive()
        await peer.stream.aclose()
        peer = await accept()
        await peer.send(b"\0\7")
        new_request = await receive_channel.receive()
        await client.notify(b"old", id=old_request.id)
        await client.notify(b"new", id=new_request.id)
        assert await peer.read_exactly(5) == b"\3\7new"
        id = await client.send(b"")
        await peer.send(b"\1" + (await peer.read_exactly(2))[1:] + b"r")
        await client.receive(id)


async def test_signed_type_carries_a_negative_number():
    layout = Layout([Length(4, "after"), Id(4), Type(4, signed=True)])
    server = Server(layout=layout)
    server.route(-11)(lambda request: b"closed")
    async with open_layout_client(server, layout) as client:
        reply = await client.call(b"", type=-11)
        assert (reply.type, reply.body) == (-11, b"closed")
        with pytest.raises(ValueError, match="Type field holds"):
            await client.call(b"", type=2**31)


async def test_sftp_write_over_256_kib_fails_alone():
    server = Server(layout=SFTP)
    server.route(6)(lambda request: b"%d" % len(request.body))
    async with open_layout_client(server, SFTP) as client:
        with pytest.raises(MessageTooLarge):
            await client.call(bytes(300 * 1024), type=6)
        assert (await client.call(bytes(2**18 - 5), type=6)).body == b"%d" % (2**18 - 5)
