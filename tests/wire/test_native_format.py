"""The version 1 codec and HELLO, with no I/O."""

import itertools
import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from raw_peers import ERROR, HEADERS, HELLO, REPLY, pack_frame, pack_hello

from pipeclient import ErrorCode, Limits, MessageTooLarge, ProtocolError, RemoteError
from pipeclient.wire.buffer import ReceiveBuffer
from pipeclient.wire.frames import EXTENSIONS
from pipeclient.wire.hello import create_hello_frame, parse_hello, validate_preface
from pipeclient.wire.native import NativeFormat, create_error_frame

WIRE = NativeFormat()
MAX_FRAME = 2**24

text_headers = st.dictionaries(st.text(max_size=5), st.text(max_size=5), max_size=3)
# The larger sizes straddle the threshold at which a frame gets a dedicated buffer.
body_sizes = st.integers(0, 40) | st.integers(16_350, 16_400) | st.just(70_000)
messages = st.tuples(
    st.integers(1, 10),
    st.integers(0, 2**64 - 1),
    st.sampled_from([0, 2, 4, 6]),
    st.integers(0, 2**16 - 1),
    st.integers(0, 2**32 - 1),
    text_headers,
    st.builds(lambda seed, size: (seed * size)[:size], st.binary(min_size=1), body_sizes),
)
chunk_sizes = st.lists(st.integers(1, 45) | st.integers(1, 40_000), min_size=1, max_size=12)


def encode_messages(*messages):
    frames = []
    for kind, id, flags, type, arg, headers, body in messages:
        block, size = WIRE.prepare_frame(type, headers, body)
        frames.append((kind, id, flags, type, arg, block, body, size))
    return b"".join(WIRE.encode_frames(frames))


def decode_chunks(data, sizes=(2**30,), in_place=False, max_frame=MAX_FRAME, frames=None):
    """Feed `data` in chunks; `in_place` reads large bodies into the decoder's buffer."""
    decoder = ReceiveBuffer(WIRE, max_frame)
    frames = [] if frames is None else frames
    offset, sizes = 0, itertools.cycle(sizes)
    while chunk := data[offset : offset + next(sizes)]:
        if in_place and (buffer := decoder.get_buffer()) is not None:
            with buffer:
                chunk = chunk[: len(buffer)]
                buffer[: len(chunk)] = chunk
            decoder.commit_buffer(len(chunk), frames)
        else:
            decoder.feed(chunk, frames)
        offset += len(chunk)
    return frames


def test_bytes_are_those_of_the_specification():
    assert encode_messages(
        (REPLY, 0x0102030405060708, 4, 0x0A0B, 0x0C0D0E0F, {"é": "v"}, b"hi")
    ) == (
        bytes.fromhex("0000001e 0102030405060708 03 05 0a0b 0c0d0e0f 000a") + '{"é":"v"}hi'.encode()
    )


@given(st.lists(messages, max_size=5), chunk_sizes, st.booleans())
def test_any_split_of_any_frames_decodes_the_same(sent, sizes, in_place):
    frames = decode_chunks(encode_messages(*sent), sizes, in_place)
    assert [(*f[:2], f[2] & ~HEADERS, *f[3:7]) for f in frames] == sent
    assert [frame[7] for frame in frames] == [len(encode_messages(message)) for message in sent]
    assert all(type(frame[6]) is bytes for frame in frames)


@st.composite
def draw_corrupted_frames(draw):
    data = bytearray(encode_messages(*draw(st.lists(messages, min_size=1, max_size=3))))
    for offset, value in draw(
        st.lists(st.tuples(st.integers(0, 80), st.integers(0, 255)), max_size=3)
    ):
        data[offset % len(data)] = value
    return bytes(data)


@given(st.binary(max_size=80) | draw_corrupted_frames(), chunk_sizes, st.booleans())
def test_arbitrary_bytes_give_frames_or_a_protocol_error_whatever_the_split(data, sizes, in_place):
    def try_decode(*decode_options):
        frames = []
        try:
            return decode_chunks(data, *decode_options, frames=frames), "good"
        except ProtocolError:
            return frames, "bad"

    assert try_decode(sizes, in_place) == try_decode()


def pack_reply_with_headers(block):
    return pack_frame(REPLY, 1, len(block).to_bytes(2) + block, flags=HEADERS)


INVALID_FRAMES = {
    "length 0": (bytes(4), "shorter than its header"),
    "length 15": ((15).to_bytes(4), "shorter than its header"),
    "one byte over": ((MAX_FRAME - 3).to_bytes(4), "over the max_frame"),
    "4 GiB": (b"\xff" * 4, "over the max_frame"),
    "kind 0": (pack_frame(0), "unknown frame kind 0"),
    "kind 12": (pack_frame(12), "unknown frame kind 12"),
    "flag 128": (pack_frame(REPLY, flags=128), "unknown frame flags 0x80"),
    "no header size": (pack_frame(REPLY, 1, b"\0", flags=HEADERS), "past its end"),
    "short headers": (pack_frame(REPLY, 1, b"\0\3{}", flags=HEADERS), "past its end"),
    "list": (pack_reply_with_headers(b"[]"), "not a JSON object"),
    "two objects": (pack_reply_with_headers(b"{} {}"), "not a JSON object"),
    "not UTF-8": (pack_reply_with_headers(b'{"\xff":""}'), "not a JSON object"),
    "deep": (pack_reply_with_headers(b"[" * 60_000), "not a JSON object"),
    "long number": (pack_reply_with_headers(b'{"a":%s}' % (b"1" * 9000)), "header"),
    "number": (pack_reply_with_headers(b'{"a":1}'), "not a string"),
}


@pytest.mark.parametrize("case", INVALID_FRAMES)
@pytest.mark.parametrize("chunk", [3, 2**20])
def test_invalid_frame_is_reported_and_earlier_frames_are_delivered(case, chunk):
    data, text = INVALID_FRAMES[case]
    frames = []
    with pytest.raises(ProtocolError, match=text):
        decode_chunks(pack_frame(REPLY, 1, b"good") + data, [chunk], frames=frames)
    assert [frame[6] for frame in frames] == [b"good"]


def test_max_frame_bounds_the_whole_frame():
    assert decode_chunks(pack_frame(REPLY, 1, bytes(80)), max_frame=100)[0][7] == 100
    with pytest.raises(ProtocolError):
        decode_chunks(pack_frame(REPLY, 1, bytes(81)), max_frame=100)


def test_header_alone_allocates_little():
    tracemalloc.start()
    try:
        decode_chunks(
            (2**30).to_bytes(4) + pack_frame(REPLY, 1, b"x")[4:], [20], True, max_frame=2**31
        )
        assert tracemalloc.get_traced_memory()[1] < 3 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("in_place", [False, True])
def test_large_frame_in_small_chunks_is_not_reparsed_for_each_chunk(in_place, monkeypatch):
    parsed, parse = [], WIRE.decode_frames
    monkeypatch.setattr(
        WIRE, "decode_frames", lambda *args: parsed.append(len(args[0])) or parse(*args)
    )
    body = bytes(range(251)) * 25_000
    assert [frame[6] for frame in decode_chunks(pack_frame(REPLY, 1, body), [1000], in_place)] == [
        body
    ]
    assert sum(parsed) <= len(body)


def test_error_text_is_truncated_at_a_character_boundary():
    assert create_error_frame(1, "é" * 10, max_frame=25)[6] == "éé".encode()


@given(
    st.builds(
        Limits,
        max_frame=st.integers(20, 2**40),
        max_in_flight=st.integers(1, 2**40),
        max_buffer=st.integers(1, 2**40),
        idle_timeout=st.floats(0, 1e9),
    ),
    text_headers,
)
def test_hello_carries_limits_and_headers(limits, headers):
    data = b"".join(WIRE.encode_frames([create_hello_frame(limits, headers)]))
    assert data[4:16] == b"pipeclnt\x01\x00\x00\x01"
    for length in range(21):
        validate_preface(data[:length], "server")
    assert parse_hello(*decode_chunks(data)) == (limits, headers, EXTENSIONS)


def test_hello_has_defaults_and_ignores_unknown_keys():
    limits = Limits(max_frame=2**24, max_in_flight=16_384, max_buffer=2**25, idle_timeout=60)
    assert parse_hello(*decode_chunks(pack_hello(compression=["zstd"]))) == (limits, {}, set())


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *itertools.product(["max_frame", "max_in_flight", "max_buffer"], [0, 1.5, "9", True, None]),
        *itertools.product(["idle_timeout"], [-1, float("nan"), float("inf"), "9", None]),
        pytest.param("idle_timeout", 10**400, id="beyond a float"),
        *itertools.product(["headers"], [None, [], {"a": 1}]),
        ("max_frame", 19),
    ],
)
def test_invalid_hello_is_a_protocol_error(key, value):
    with pytest.raises(ProtocolError, match=f"invalid HELLO: {key.removesuffix('s')}"):
        parse_hello(*decode_chunks(pack_hello(**{key: value})))


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)
hello_keys = st.sampled_from(
    ["max_frame", "max_in_flight", "max_buffer", "idle_timeout", "headers"]
)


@given(st.binary() | st.dictionaries(hello_keys, json_values).map(json.dumps).map(str.encode))
def test_any_hello_gives_usable_limits_or_a_protocol_error(body):
    try:
        limits, headers, _ = parse_hello(*decode_chunks(pack_frame(HELLO, 0, body, type=1)))
    except ProtocolError:
        return
    assert min(limits.max_frame - 19, limits.max_in_flight, limits.max_buffer) >= 1
    assert all(type(value) is str for value in headers.values())


def test_error_frame_instead_of_hello_is_a_remote_error():
    with pytest.raises(RemoteError, match="UNAUTHORIZED: who are you"):
        parse_hello(
            *decode_chunks(pack_frame(ERROR, 0, b"who are you", arg=ErrorCode.UNAUTHORIZED))
        )


def test_hello_is_at_most_64_kib():
    with pytest.raises(MessageTooLarge, match="64 KiB"):
        create_hello_frame(Limits(), {"token": "x" * 2**16})
    with pytest.raises(ProtocolError):
        validate_preface((16 + 2**16 + 1).to_bytes(4) + b"pipeclnt\x01", "server")


def test_headers_may_have_white_space_around_them():
    frames = []
    WIRE.decode_frames(pack_reply_with_headers(b' \r\n{"a": "b"}\t\n'), MAX_FRAME, frames)
    assert frames[0][5] == {"a": "b"}
