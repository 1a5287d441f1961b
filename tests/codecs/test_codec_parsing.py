"""The events of a byte stream do not depend on how it is split."""

import json
import tracemalloc
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeclient import Message, ProtocolError, RemoteError
from pipeclient.codecs import BufferedCodec, Push, Reply
from pipeclient.codecs.jsonrpc import JsonRpcCodec, JsonRpcHeaderCodec
from pipeclient.codecs.resp import RespCodec, encode_command, encode_transaction

JSON_CODECS = [JsonRpcCodec, JsonRpcHeaderCodec]
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.text(max_size=3), values),
    max_leaves=5,
)
RESP_VALUES = st.recursive(
    st.none() | st.integers(-(2**63), 2**63 - 1) | st.binary(max_size=6),
    lambda values: st.lists(values, max_size=3),
    max_leaves=5,
)


class RecordCodec(BufferedCodec):
    """A name up to a three-byte delimiter, a one-byte size, and a body."""

    def parse_frame(self):
        name = yield from self.read_until(b"aab")
        [size] = yield from self.read_exactly(1)
        yield Push(Message((yield from self.read_exactly(size)), value=name))


def generate_splits(data):
    """Whole, byte by byte, and in two at every position."""
    yield [data]
    yield [data[start:end] for start, end in pairwise(range(len(data) + 1))]
    for index in range(1, len(data)):
        yield [data[:index], data[index:]]


def collect_events(codec, chunks):
    return [event for chunk in chunks for event in codec.receive_data(chunk)]


def encode_resp(value):
    if isinstance(value, list):
        return b"*%d\r\n" % len(value) + b"".join(map(encode_resp, value))
    if isinstance(value, bytes):
        return b"$%d\r\n%b\r\n" % (len(value), value)
    return b"$-1\r\n" if value is None else b":%d\r\n" % value


@settings(max_examples=50)
@given(st.lists(st.tuples(st.text("ac", max_size=4), st.binary(max_size=6)), max_size=4))
def test_buffered_codec(records):
    data = b"".join(b"%baab%c%b" % (name.encode(), len(body), body) for name, body in records)
    for chunks in generate_splits(data):
        messages = [event.message for event in collect_events(RecordCodec(), chunks)]
        assert [(each.value.decode(), each.body) for each in messages] == records


@pytest.mark.parametrize("data", [b"aab\x20", b"c" * 30, b"c" * 28 + b"aab"])
def test_buffered_codec_refuses_a_frame_over_max_frame_as_soon_as_that_is_certain(data):
    for chunks in generate_splits(b"aab\x1a" + bytes(26) + data):
        codec = RecordCodec()
        codec.max_frame, events = 30, []
        with pytest.raises(ProtocolError, match="max_frame of 30"):
            for chunk in chunks:
                events.extend(codec.receive_data(chunk))
        assert len(events) == 1


@settings(max_examples=50)
@given(st.lists(RESP_VALUES, max_size=4))
def test_resp_values(values):
    for chunks in generate_splits(b"".join(map(encode_resp, values))):
        assert [event.result.value for event in collect_events(RespCodec(), chunks)] == values


@pytest.mark.parametrize(
    "header", [b"*1000000000\r\n", b"$20000000\r\n", b"*2\r\n:1\r\n" + b"*3000000\r\n" * 2]
)
def test_resp_refuses_an_oversized_reply_at_its_header_but_not_inside_a_string(header):
    values = [header, [b"\r\n" + header, 1]]
    for chunks in generate_splits(b"".join(map(encode_resp, values)) + header):
        codec, events = RespCodec(), []
        with pytest.raises(ProtocolError, match="max_frame"):
            for chunk in chunks:
                events.extend(codec.receive_data(chunk))
        assert [event.result.value for event in events] == values


@pytest.mark.parametrize("terminator", [b"xx", b"\n+", b"\n-"])
def test_resp_refuses_an_oversized_array_after_a_string_without_its_line_break(terminator):
    for chunks in generate_splits(b"*2\r\n$1\r\na%b*10000000\r\n" % terminator):
        with pytest.raises(ProtocolError, match="max_frame"):
            collect_events(RespCodec(), chunks)


@pytest.mark.parametrize("text", [b"*10000000", b"+*10000000", b"a$20000000", b"|1", b"a-|1"])
def test_resp_simple_string_is_not_read_as_a_header(text):
    for chunks in generate_splits(b"+%b\r\n-%b\r\n" % (text, text)):
        status, error = collect_events(RespCodec(), chunks)
        assert (status.result.value, error.result.message.encode()) == (text, text)


@pytest.mark.parametrize("prefix", [b"", b"*2\r\n"])
def test_resp_attribute_never_becomes_a_reply(prefix):
    for chunks in generate_splits(b":1\r\n%b|1\r\n+ttl\r\n:5\r\n:2\r\n:3\r\n" % prefix):
        codec, events = RespCodec(), []
        with pytest.raises(ProtocolError, match="attribute"):
            for chunk in chunks:
                events.extend(codec.receive_data(chunk))
        assert [event.result.value for event in events] == [1]


@pytest.mark.parametrize("chunk_size", [1, 7, 5000, 20_000])
def test_resp_checks_the_header_that_follows_a_large_string(chunk_size):
    value = b"\r\n|1\r\n*" * 2000
    data, codec, events = encode_resp(value) + b"*10000000\r\n", RespCodec(), []
    with pytest.raises(ProtocolError, match="max_frame"):
        for start in range(0, len(data), chunk_size):
            events.extend(codec.receive_data(data[start : start + chunk_size]))
    assert [event.result.value for event in events] == [value]


def test_encode_command_follows_the_strides_of_a_memoryview():
    view = memoryview(b"abcd")
    assert encode_command("SET", view[::2], view[::-1]) == encode_command("SET", "ac", "dcba")


def test_resp_size_limit_applies_to_each_reply_separately():
    codec, values = RespCodec(), [bytes(20_000), [0] * 10_000] * 3
    codec.max_frame = 45_000
    events = collect_events(codec, [b"".join(map(encode_resp, values))])
    assert [event.result.value for event in events] == values


@pytest.mark.parametrize("push", [b"*", b">"], ids=["RESP2", "RESP3"])
def test_resp_transactions_subscriptions_and_errors(push):
    def encode_push(*parts):
        return push + encode_resp(list(parts))[1:]

    exchanges = [
        (encode_transaction([("INCR", "a")]), b"+OK\r\n+QUEUED\r\n*1\r\n:1\r\n"),
        (
            encode_command("subscribe", "a", "b"),
            encode_push(b"subscribe", b"a", 1)
            + encode_push(b"message", b"a", b"x")
            + encode_push(b"subscribe", b"b", 2),
        ),
        (encode_command("NOPE"), b"-ERR no\r\n"),
        (
            encode_command("UNSUBSCRIBE"),
            encode_push(b"unsubscribe", b"b", 1) + encode_push(b"unsubscribe", b"a", 0),
        ),
        (encode_command("LRANGE", "k", 0, -1), encode_resp([b"message", b"a", b"x"])),
    ]
    for chunks in generate_splits(b"".join(reply for _, reply in exchanges)):
        codec = RespCodec()
        for id, (body, _) in enumerate(exchanges, 1):
            assert codec.encode_request(id, Message(body)) == body
        first, message, subscribed, error, unsubscribed, last = collect_events(codec, chunks)
        assert first.result.value == [1]
        assert message.message.value == last.result.value == [b"message", b"a", b"x"]
        assert subscribed.result.value == [[b"subscribe", b"a", 1], [b"subscribe", b"b", 2]]
        assert (error.result.code, error.result.message) == (1000, "ERR no")
        assert len(unsubscribed.result.value) == 2


@pytest.mark.parametrize("codec_class", JSON_CODECS)
@settings(max_examples=20)
@given(values=st.lists(JSON_VALUES, min_size=1, max_size=3))
def test_jsonrpc_requests_and_replies(codec_class, values):
    bodies = [json.dumps([value], indent=1, ensure_ascii=False).encode() for value in values]
    messages = [Message(body, type="é\n") for body in bodies]
    data = b"".join(map(codec_class().encode_request, range(1, 9), messages, strict=False))
    for chunks in generate_splits(data):
        requests = collect_events(server := codec_class(), chunks)
        assert [(each.message.type, json.loads(each.message.body)) for each in requests] == [
            ("é\n", [value]) for value in values
        ]
    data = b"".join(server.encode_reply(each.token, each.message) for each in requests)
    for chunks in generate_splits(data):
        replies = collect_events(codec_class(), chunks)
        assert [(each.id, json.loads(each.result.body)) for each in replies] == [
            (id, [value]) for id, value in enumerate(values, 1)
        ]


@pytest.mark.parametrize(
    "line",
    [
        b"HTTP/1.1 400 Bad Request",
        b'{"id":1,"result":1}',
        b'{"jsonrpc":"2.0","id":1}',
        b'{"jsonrpc":"2.0","id":1,"result":"\xff"}',
        b'{"jsonrpc":"2.0","id":1,"result":1,"error":{"code":1,"message":""}}',
        b'{"jsonrpc":"2.0","id":1,"error":{"code":"1"}}',
        b'{"jsonrpc":"2.0","id":null,"error":{"code":-32700,"message":""}}',
        pytest.param(
            b'{"jsonrpc":"2.0","id":1,"result":%b%b}' % (b"[" * 10**6, b"]" * 10**6), id="nested"
        ),
    ],
)
def test_jsonrpc_client_refuses_an_invalid_message(line):
    with pytest.raises(ProtocolError):
        collect_events(JsonRpcCodec(), [line + b"\n"])


def test_jsonrpc_ids_of_other_types_match_no_request():
    lines = [b'{"jsonrpc":"2.0","id":%b,"result":1}\n' % id for id in (b'"1"', b"1.5", b"-1")]
    events = collect_events(JsonRpcCodec(), lines)
    assert [(type(event), event.id) for event in events] == [(Reply, 0)] * 3


def test_jsonrpc_error_keeps_its_code_and_data():
    codec = JsonRpcCodec()
    [event] = collect_events(codec, [codec.encode_reply(b"3", RemoteError(-5, "no", {"a": [1]}))])
    assert (event.id, event.result.code, event.result.details) == (3, -5, {"a": [1]})


def test_jsonrpc_error_data_that_overflows_a_float_becomes_none():
    line = b'{"jsonrpc":"2.0","id":1,"error":{"code":1,"message":"","data":[1e999,-1e999,0.5]}}\n'
    [event] = collect_events(JsonRpcCodec(), [line])
    assert event.result.details == [None, None, 0.5]


def test_jsonrpc_result_with_a_lone_surrogate_is_delivered_unchanged():
    result = rb'["\ud83d","\uD83D\uDE00","\\ud"]'
    [event] = collect_events(JsonRpcCodec(), [b'{"jsonrpc":"2.0","id":1,"result":%b}\n' % result])
    assert event.result.body == result


@pytest.mark.parametrize("data", [rb'"\ud83d"', b"9" * 5000], ids=["surrogate", "long integer"])
def test_jsonrpc_error_with_undecodable_data_reaches_its_request(data):
    error = rb'{"code":5,"message":"\ud83d\ude00\ud83d","data":%b}' % data
    [event] = collect_events(JsonRpcCodec(), [b'{"jsonrpc":"2.0","id":1,"error":%b}\n' % error])
    assert (event.id, event.result.message, event.result.details) == (1, "😀?", None)


def test_oversized_jsonrpc_batch_is_refused_without_allocating_its_entries():
    codec, line = JsonRpcCodec(), b"[%b1]\n" % (b"1," * 10**6)
    codec.is_server = True
    tracemalloc.start()
    try:
        [event] = collect_events(codec, [line])
        peak_size = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert json.loads(event.data)["error"]["code"] == -32600
    assert peak_size < 3 * len(line)
