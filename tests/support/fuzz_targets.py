"""The fuzz targets and their seed inputs. Each raises if an input violates an invariant."""

import contextlib
import random
from collections.abc import Callable
from itertools import cycle
from typing import Any

from fuzz_codecs import CODEC_TARGETS
from fuzz_sessions import CLIENT_SEEDS, SERVER_SEEDS, fuzz_client, fuzz_server

from pipeclient import Limits, MessageTooLarge, ProtocolError, RemoteError
from pipeclient.layouts import Const, Field, Id, Layout, Length, Type, Value
from pipeclient.reactor.address import parse_address
from pipeclient.wire.buffer import ReceiveBuffer
from pipeclient.wire.frames import (
    END,
    ERROR,
    FLAG_HEADERS,
    HELLO,
    REQUEST,
    Frame,
    WireFormat,
)
from pipeclient.wire.hello import MAX_HELLO, create_hello_frame, parse_hello, validate_preface
from pipeclient.wire.native import HEADER, NativeFormat, create_error_frame, parse_error_frame

NATIVE, DATAGRAMS = NativeFormat(), NativeFormat(is_datagram=True)
MAX_FRAME = Limits().max_frame


def encode_frame(wire: WireFormat, frame: Frame) -> bytes:
    return b"".join(wire.encode_frames([frame]))


def encode_message(
    wire: WireFormat, body: bytes, headers: Any = None, kind: int = REQUEST, type: int | str = 0
) -> bytes:
    block, size = wire.prepare_frame(type, headers, body)
    return encode_frame(wire, (kind, 1, 0, 0, 0, block, body, size))


def decode_chunks(wire: WireFormat, data: bytes, splits: bytes = b"") -> tuple[list[Frame], bool]:
    """Return the frames and whether decoding failed. Each split selects a size and read method."""
    decoder, offset = ReceiveBuffer(wire, MAX_FRAME), 0
    frames: list[Frame] = []
    try:
        for split in cycle(splits or b"\0"):
            size = (split // 2 + 1) * (len(data) // 512 + 1) if splits else len(data)
            chunk = data[offset : offset + size]
            if not chunk:
                break
            if split % 2 and (buffer := decoder.get_buffer()) is not None:
                with buffer:
                    assert len(buffer) > 0
                    chunk = chunk[: len(buffer)]
                    buffer[: len(chunk)] = chunk
                decoder.commit_buffer(len(chunk), frames)
            else:
                decoder.feed(chunk, frames)
            offset += len(chunk)
    except ProtocolError:
        return frames, True
    return frames, False


def check_stream(wire: WireFormat, data: bytes, splits: bytes) -> list[Frame]:
    unsplit = decode_chunks(wire, data)
    assert decode_chunks(wire, data, splits) == unsplit
    assert sum(frame[7] for frame in unsplit[0]) <= len(data)
    return unsplit[0]


def check_datagram(wire: WireFormat, data: bytes) -> None:
    with contextlib.suppress(ProtocolError):
        assert wire.decode_datagram(data, MAX_FRAME)[7] == len(data)


def fuzz_frames(data: bytes) -> None:
    splits, padding, data = data[:4], data[4:5], data[5:]
    # Padding reaches the path for large frames without slowing every mutation down.
    data += bytes(range(256)) * 80 * (padding == b"L") + b"h" * 1_200_000 * (padding == b"H")
    offset = 0
    for frame in check_stream(NATIVE, data, splits):
        if not frame[2] & FLAG_HEADERS:
            prefix = NATIVE.prepare_frame(frame[3], None, frame[6])[0]
            encoded = encode_frame(NATIVE, (*frame[:5], prefix, *frame[6:]))
            assert encoded == data[offset : offset + frame[7]]
        offset += frame[7]
    check_datagram(DATAGRAMS, data)


def fuzz_hello(data: bytes) -> None:
    # Once unchanged, and once after a valid header, so that mutations reach the JSON.
    for sent in (
        data,
        encode_frame(NATIVE, (*create_hello_frame(Limits())[:6], data, 20 + len(data))),
    ):
        with contextlib.suppress(ProtocolError, RemoteError):
            for end in range(1, 14):
                validate_preface(sent[:end], "server")
            found: list[Frame] = []
            NATIVE.decode_frames(sent, MAX_HELLO, found)
            if found:
                announced = parse_hello(found[0])
                with contextlib.suppress(MessageTooLarge):
                    assert parse_hello(create_hello_frame(*announced[:2]))[:2] == announced[:2]


def fuzz_headers(data: bytes) -> None:
    texts = data.decode(errors="ignore").split("|")
    expected = dict(zip(texts[::2], texts[1::2], strict=False))
    with contextlib.suppress(MessageTooLarge):
        (frame,), rejected = decode_chunks(NATIVE, encode_message(NATIVE, data, expected))
        assert (frame[5], frame[6], rejected) == (expected, data, False)
    for block in data, len(data).to_bytes(2) + data:
        sent = HEADER.pack(16 + len(block), 1, REQUEST, FLAG_HEADERS, 0, 0) + block
        for frame in decode_chunks(NATIVE, sent)[0]:
            # Accepted headers can be forwarded, as an echo or a proxy does.
            with contextlib.suppress(MessageTooLarge):
                assert (
                    decode_chunks(NATIVE, encode_message(NATIVE, b"", frame[5]))[0][0][5]
                    == frame[5]
                )


def fuzz_details(data: bytes) -> None:
    with contextlib.suppress(MessageTooLarge, ProtocolError):
        sent = encode_message(NATIVE, b"", {"error": data.decode(errors="ignore")}, ERROR)
        details = parse_error_frame(decode_chunks(NATIVE, sent)[0][0]).details
        # Accepted details can be forwarded, as a proxy does.
        sent = encode_frame(NATIVE, create_error_frame(1000, "", MAX_FRAME, details=details))
        assert parse_error_frame(decode_chunks(NATIVE, sent)[0][0]).details == details


def draw_header(draw: Callable[[Any], Any], id: Id) -> list[Field]:
    fields: list[Field] = [id]
    for number in range(draw(range(6))):
        size = draw([1, 2, 3, 4, 8])
        choices = [
            Length(size, draw(["frame", "after", "body"]), draw([0, 0, 2, -3])),
            Type(size),
            Const(size, draw([0, 1, 255])),
            Value(f"v{number}", size, draw([0, 127]), signed=draw([False, True])),
        ]
        fields.insert(draw(range(len(fields) + 1)), choices[number and draw(range(4))])
    return fields


def fuzz_layouts(data: bytes) -> None:
    choice_bytes, splits, data = cycle(data[:48] or b"\0"), data[48:52], data[52:]

    def draw(choices: Any) -> Any:
        return choices[next(choice_bytes) % len(choices)]

    try:
        id = Id(draw([1, 2, 3, 4, 8]), signed=draw([False, True]))
        layout = Layout(
            draw_header(draw, id),
            reply_header=draw_header(draw, id) if draw([False, True]) else None,
            byte_order=draw(["big", "little"]),
            max_frame=draw([None, None, 16, 300]),
            body_at=draw([None, None, None, 0, 0, 1, 2, 4]),
            notify_id=draw([None, 0, -1]),
            is_last=draw([None, lambda reply: reply.body[0] % 2]),
        )
        datagrams, server = draw([False, True]), draw([False, True])
        local_format, peer_format = (
            layout.wire(is_server=s, is_datagram=datagrams) for s in (server, not server)
        )
    except ValueError:
        return
    if datagrams:
        check_datagram(local_format, data)
    else:
        check_stream(local_format, data + bytes(20_000 * draw([0, 0, 0, 0, 0, 0, 0, 1])), splits)
    fields = (layout.reply_header if server else None) or layout.header
    values = {f.name: draw([f.lowest, f.highest]) for f in fields if isinstance(f, Value)}
    try:
        sent = encode_message(local_format, data, values)
    except ValueError, MessageTooLarge:
        return
    if server and layout.is_last and not data:
        return
    (frame,) = (
        [peer_format.decode_datagram(sent, MAX_FRAME)]
        if datagrams
        else decode_chunks(peer_format, sent)[0]
    )
    overlap = peer_format.header_size - peer_format.get_body_offset()
    assert (frame[1], frame[5], frame[6][overlap:]) == (1, values, data[overlap:])


def fuzz_address(data: bytes) -> None:
    for listening in False, True:
        try:
            parsed = parse_address(data.decode(errors="surrogateescape"), listening=listening)
        except ValueError:
            continue
        assert parse_address(str(parsed), listening=listening) == parsed


SMALL_FRAMES = [
    encode_message(NATIVE, b"hi", {"a": "b"} if k % 2 else None, k, type)
    for k in range(HELLO, END + 1)
    for type in (0, "a.é")
]
HELLO_FRAME = create_hello_frame(Limits(), {"token": "é"})
TARGETS: dict[Callable[[bytes], None], list[bytes]] = {
    fuzz_frames: [
        *(b"\0\1\6\x51-" + data for data in [*SMALL_FRAMES, b"".join(SMALL_FRAMES)]),
        b"\1\2\xff\x50L" + encode_message(NATIVE, bytes(20_480), {"a": "b"})[:-20_480],
        b"\xff\xfe\xff\xffH" + encode_message(NATIVE, bytes(1_200_000))[:20],
    ],
    fuzz_hello: [
        encode_frame(NATIVE, HELLO_FRAME),
        encode_frame(NATIVE, create_error_frame(9, "no", MAX_FRAME)),
        HELLO_FRAME[6],
        rb'{"idle_timeout":1e308,"max_frame":20,"headers":{"\u00e9":"\ud83d\ude00"},"x":[NaN]}',
        b"HTTP/1.1 400 Bad Request\r\n",
    ],
    fuzz_headers: ['a|b|é|"\n'.encode(), b'{"a":"b"}', rb'{"\ud83d\ude00":"\n"}', b"[" * 2000],
    fuzz_details: [
        b'{"details":[1e999,NaN,-Infinity]}',
        b'{"details":{"a":[1,-2.5e30,null,true,"\\u00e9"]}}',
        b'{"details":[[[[]]]]}',
    ],
    fuzz_server: SERVER_SEEDS,
    fuzz_client: CLIENT_SEEDS,
    **CODEC_TARGETS,
    fuzz_layouts: [random.Random(seed).randbytes(52) + bytes(seed % 40) for seed in range(300)],
    fuzz_address: [
        b"a.b:1",
        b":0",
        b"tls://[::1%lo]:443/",
        b"UDP://[::ffff:1.2.3.4]:53",
        b"unix:///a",
    ],
}
