"""A codec may give any buffer for bytes and any truth value for a flag, compiled or not."""

import pytest
import trio
from clients import get_bodies, open_test_client
from line_codec import LineCodec

import server_stub
from pipeclient import Message
from pipeclient.codecs import Cancellation, Reply, Write


class BytearrayCodec(LineCodec):
    def encode_request(self, id, message):
        return bytearray(super().encode_request(id, message))

    def encode_reply(self, token, result):
        return memoryview(super().encode_reply(token, result))

    def encode_notification(self, message):
        return bytearray(super().encode_notification(message))

    def cancel_request(self, id):
        return Cancellation(data=bytearray(b"cancel %d \n" % id))

    def receive_data(self, data):
        return [Write(bytearray()), *super().receive_data(data)]


class IntegerFlagCodec(LineCodec):
    stateful = has_json_bodies = 0
    allows_half_close = blocks_later_requests = 1

    def is_blocking_request(self, id):
        return id & 1

    def receive_data(self, data):
        for event in super().receive_data(data):
            yield Reply(event.id, event.result, 1) if isinstance(event, Reply) else event


class ForeignIdCodec(LineCodec):
    def receive_data(self, data):
        if not self.is_server:
            yield Reply("unknown", Message(b""))
        yield from super().receive_data(data)


@pytest.mark.parametrize("codec", [BytearrayCodec, IntegerFlagCodec, ForeignIdCodec])
async def test_codec_values_need_not_have_their_annotated_types(autojump_clock, codec):
    server, handled_bodies = server_stub.Server(codec=codec), []

    @server.route(0)
    async def echo_after_delay(request):
        handled_bodies.append(request.body)
        await trio.sleep(1)
        return request.body

    async with open_test_client(server, codec=codec) as client:
        assert get_bodies(await client.call_many([b"a", b"b"])) == [b"a", b"b"]
        await client.notify(b"one-way")
        with trio.move_on_after(1.5):
            await client.call(b"cancelled")
        assert (await client.call(b"last")).body == b"last"
        assert client.statistics().reconnects == 0
    assert handled_bodies == [b"a", b"b", b"one-way", b"cancelled", b"last"]
