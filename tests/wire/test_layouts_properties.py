"""Random layouts, against frames that are packed here with `int.to_bytes`."""

import contextlib

import trio
import trio.testing
from hypothesis import given, settings
from hypothesis import strategies as st
from raw_peers import open_raw_connection, receive_exactly

from pipeclient import Message, ProtocolError, RequestTimeout
from pipeclient.layouts import Const, Id, Layout, Length, Type, Value
from server_stub import Server

SIZES = st.sampled_from([1, 2, 3, 4, 8])
# Some names would break generated code if they were pasted into it.
NAMES = ["unit", "id", "type", "size", "a'b\"\n{0}"]


def create_integer_strategy(size, signed=False):
    low = -(256**size // 2) if signed else 0
    return st.sampled_from([low, low + 256**size - 1]) | st.integers(low, low + 256**size - 1)


@st.composite
def draw_header(draw, id):
    fields = [id, Length(draw(SIZES), draw(st.sampled_from(["frame", "after", "body"])))]
    fields += [Type(size) for size in draw(st.lists(SIZES, max_size=1))]
    fields += [
        Const(size, draw(create_integer_strategy(size)))
        for size in draw(st.lists(SIZES, max_size=2))
    ]
    for name in draw(st.lists(st.sampled_from(NAMES), unique=True, max_size=3)):
        size, signed = draw(SIZES), draw(st.booleans())
        fields.append(Value(name, size, draw(create_integer_strategy(size, signed)), signed))
    return draw(st.permutations(fields))


def get_field_boundaries(fields):
    return [sum(field.size for field in fields[:count]) for count in range(len(fields) + 1)]


@st.composite
def draw_layout(draw):
    size, signed = draw(SIZES), draw(st.booleans())
    first = min(draw(create_integer_strategy(size, signed)), 256**size // (1 + signed) - 8)
    id = Id(size, first, signed=signed)
    request = draw(draw_header(id))
    reply = draw(st.just(request) | draw_header(id))
    body_at = draw(
        st.none()
        | st.sampled_from(sorted({*get_field_boundaries(request)} & {*get_field_boundaries(reply)}))
    )
    order = draw(st.sampled_from(["big", "little"]))
    return Layout(request, reply_header=reply, byte_order=order, body_at=body_at)


class Sample:
    """One frame, and the message that it decodes to."""

    def __init__(self, draw, layout, fields, number):
        self.id = next(field for field in fields if isinstance(field, Id)).first + number
        self.type, self.headers = 0, {}
        payload = draw(st.binary(max_size=40))
        if not any(isinstance(field, Length) and field.size == 1 for field in fields):
            payload *= draw(st.sampled_from([1, 1, 1, 1000]))
        self.frame, size = b"", get_field_boundaries(fields)[-1]
        for field in fields:
            match field:
                case Length():
                    skipped = {"frame": 0, "after": len(self.frame) + field.size, "body": size}
                    value = size + len(payload) - skipped[field.counts]
                case Id():
                    value, self.id_span = self.id, (len(self.frame), len(self.frame) + field.size)
                case Const():
                    value = field.value
                case Type():
                    value = self.type = draw(create_integer_strategy(field.size))
                case Value():
                    value = self.headers[field.name] = draw(
                        create_integer_strategy(field.size, field.signed)
                    )
            self.frame += value.to_bytes(field.size, layout.byte_order, signed=value < 0)
        self.frame += payload
        self.body_at = size if layout.body_at is None else layout.body_at
        self.body = self.frame[self.body_at :]
        self.id_is_in_body = self.id_span[0] >= self.body_at
        # The encoder must overwrite the bytes that overlap the header, so they are filler.
        filler = b"\xee" * (size - self.body_at)
        self.message = Message(filler + payload, type=self.type, headers=self.headers)

    def replace_id_with_filler(self):
        start, end = self.id_span
        return (self.frame[:start] + b"\xee" * (end - start) + self.frame[end:])[self.body_at :]


@st.composite
def draw_exchange(draw):
    layout = draw(draw_layout())
    pairs = [
        (Sample(draw, layout, layout.header, n), Sample(draw, layout, layout.reply_header, n))
        for n in range(draw(st.integers(1, 4)))
    ]
    return layout, pairs, draw(st.lists(st.integers(1, 30), max_size=12))


async def send_in_chunks(stream, data, sizes):
    for size in sizes:
        await stream.send_all(data[:size])
        await trio.testing.wait_all_tasks_blocked()
        data = data[size:]
    await stream.send_all(data)


def run_with_mock_clock(function):
    trio.run(function, clock=trio.testing.MockClock(autojump_threshold=0))


@settings(max_examples=200)
@given(draw_exchange())
def test_client_writes_and_reads_any_layout(exchange):
    layout, pairs, chunk_sizes = exchange

    async def main():
        async with open_raw_connection(layout) as (client, peers):
            sent = [request.message for request, _ in pairs]
            ids = [await client.send(m.body, type=m.type, headers=m.headers) for m in sent]
            for request, _ in pairs:
                assert await receive_exactly(peers[0], len(request.frame)) == request.frame
            await send_in_chunks(peers[0], b"".join(r.frame for _, r in pairs[::-1]), chunk_sizes)
            for id, (request, reply) in zip(ids, pairs, strict=True):
                received = await client.receive(id)
                restored = request.id_is_in_body and reply.id_is_in_body
                assert received.body == (reply.replace_id_with_filler() if restored else reply.body)
                assert (received.id, received.type, received.headers) == (
                    id,
                    reply.type,
                    reply.headers,
                )

    run_with_mock_clock(main)


@settings(max_examples=200)
@given(draw_exchange())
def test_server_reads_and_writes_any_layout(exchange):
    layout, pairs, chunk_sizes = exchange
    server, seen = Server(layout=layout), []

    async def send_reply(request):
        seen.append((request.id, request.type, request.headers, request.body))
        return pairs[len(seen) - 1][1].message

    for type in {request.type for request, _ in pairs}:
        server.route(type)(send_reply)

    async def main():
        local_stream, remote_stream = trio.testing.memory_stream_pair()
        async with trio.open_nursery() as nursery, local_stream:
            nursery.start_soon(server.serve, remote_stream)
            await send_in_chunks(
                local_stream, b"".join(request.frame for request, _ in pairs), chunk_sizes
            )
            for _, reply in pairs:
                assert await receive_exactly(local_stream, len(reply.frame)) == reply.frame

    run_with_mock_clock(main)
    assert seen == [(r.id, r.type, r.headers, r.body) for r, _ in pairs]


@given(draw_layout(), st.binary(min_size=1, max_size=120))
def test_any_bytes_end_a_request_cleanly(layout, random_bytes):
    async def main():
        async with open_raw_connection(layout) as (client, peers):
            id = await client.send(bytes(80))
            await peers[0].send_all(random_bytes)
            with contextlib.suppress(ProtocolError, RequestTimeout):
                await client.receive(id)
            assert client.statistics().in_flight == 0

    run_with_mock_clock(main)
