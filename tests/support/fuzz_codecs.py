"""Fuzz targets for codecs. An input is four bytes of chunk sizes, and then the peer's bytes."""

import contextlib
import json
from collections.abc import Callable, Iterator
from itertools import cycle
from typing import Any

from pipeclient import Message, ProtocolError, RemoteError
from pipeclient.codecs import BufferedCodec, Codec, PeerRequest, Push, Reply, Write
from pipeclient.codecs.jsonrpc import JsonRpcCodec, JsonRpcHeaderCodec
from pipeclient.codecs.resp import RespCodec, encode_command, encode_transaction

MAX_FRAME = 4096
_SPLITS = b"\0\1\6\x21"


class RecordCodec(BufferedCodec):
    """A name up to a three-byte delimiter, a signed two-byte size, and a body."""

    def parse_frame(self) -> Iterator[Push | None]:
        name = yield from self.read_until(b"aab")
        size = int.from_bytes((yield from self.read_exactly(2)), signed=True)
        yield Push(Message((yield from self.read_exactly(size)), value=name))


def collect_events(
    codec: Codec, data: bytes, splits: bytes, errors: type[Exception]
) -> tuple[list[Any], bool]:
    """Return the events and whether decoding failed."""
    codec.max_frame, offset, events = MAX_FRAME, 0, []
    sizes = cycle([split + 1 for split in splits] or [len(data)])
    try:
        while offset < len(data):
            chunk = data[offset : offset + next(sizes)]
            offset += len(chunk)
            events.extend(codec.receive_data(chunk))
    except errors:
        return events, True
    return events, False


def describe_event(event: Any) -> str:
    """`repr` truncates a message's body and omits an error's details."""
    if isinstance(event, Write) and b"max_frame" in event.data:
        return "too large"  # The size that it quotes depends on the chunks.
    payload = getattr(event, "result", getattr(event, "message", None))
    return repr([event, *(getattr(payload, name, None) for name in ("body", "value", "details"))])


def check_splits[CodecT: Codec](
    create_codec: Callable[[], CodecT], data: bytes, errors: type[Exception] = ProtocolError
) -> tuple[CodecT, list[Any]]:
    events, has_failed = collect_events(codec := create_codec(), data[4:], b"", errors)
    split_events, has_split_failed = collect_events(create_codec(), data[4:], data[:4], errors)
    assert list(map(describe_event, events)) == list(map(describe_event, split_events))
    assert has_failed == has_split_failed
    return codec, events


def fuzz_buffered_codec(data: bytes) -> None:
    messages = [event.message for event in check_splits(RecordCodec, data)[1]]
    frames = [each.value + b"aab" + len(each.body).to_bytes(2) + each.body for each in messages]
    assert data[4:].startswith(b"".join(frames))
    assert all(len(frame) <= MAX_FRAME for frame in frames)


def fuzz_resp(data: bytes) -> None:
    def create_codec() -> RespCodec:
        codec = RespCodec()
        for id, body in enumerate(_RESP_REQUESTS, 1):
            codec.encode_request(id, Message(body))
        return codec

    # A connection reports any exception as a ProtocolError, and hiredis raises several kinds.
    check_splits(RespCodec, data, Exception)
    check_splits(create_codec, data, Exception)


def fuzz_jsonrpc_client(data: bytes) -> None:
    for codec_class in JsonRpcCodec, JsonRpcHeaderCodec:
        for event in check_splits(codec_class, frame_input(codec_class, data))[1]:
            if isinstance(event, Reply) and isinstance(event.result, RemoteError):
                # An accepted error can be forwarded, as a proxy does.
                [copy] = JsonRpcCodec().receive_data(
                    JsonRpcCodec().encode_reply(b"1", event.result)
                )
                assert isinstance(copy, Reply) and isinstance(copy.result, RemoteError)
                assert copy.result.args == event.result.args
                assert copy.result.details == event.result.details


def fuzz_jsonrpc_server(data: bytes) -> None:
    for codec_class in JsonRpcCodec, JsonRpcHeaderCodec:

        def create_codec(codec_class: type[Codec] = codec_class) -> Codec:
            codec = codec_class()
            codec.is_server = True
            return codec

        codec, events = check_splits(create_codec, frame_input(codec_class, data))
        outputs = [event.data for event in events if isinstance(event, Write)]
        for event in events:
            if isinstance(event, PeerRequest):
                result: Message | RemoteError = RemoteError(1000, "not encodable")
                with contextlib.suppress(ValueError):
                    outputs.append(codec.encode_reply(event.token, event.message))
                    continue
                outputs.append(codec.encode_reply(event.token, result))
        for output in filter(None, outputs):
            replies = json.loads(output.rpartition(b"\r\n\r\n")[2], parse_int=float)
            for reply in replies if isinstance(replies, list) else [replies]:
                assert set(reply) in ({"jsonrpc", "id", "result"}, {"jsonrpc", "id", "error"})
                assert type(reply["id"]) in (str, float, type(None))


def frame_input(codec_class: type[Codec], data: bytes) -> bytes:
    """Give each line a valid header unless the input has its own, so mutations reach the JSON."""
    if codec_class is JsonRpcCodec or data[4:].startswith(b"Content"):
        return data
    lines = data[4:].split(b"\n")[:-1]
    return data[:4] + b"".join(b"Content-Length: %d\r\n\r\n%b" % (len(x), x) for x in lines)


_RESP_REQUESTS = [
    encode_transaction([("INCR", "a")]),
    encode_command("SUBSCRIBE", "a"),
    encode_command("UNSUBSCRIBE"),
    encode_command("BLPOP", "a", 0),
]
_RESP_SEEDS = [
    b"+OK\r\n+QUEUED\r\n*1\r\n:1\r\n*3\r\n+subscribe\r\n$1\r\na\r\n:1\r\n"
    b"*3\r\n+message\r\n+a\r\n+x\r\n*3\r\n+unsubscribe\r\n+a\r\n:0\r\n*-1\r\n",
    b"-ERR no\r\n%1\r\n+a\r\n~2\r\n#t\r\n,1.5\r\n>2\r\n+invalidate\r\n_\r\n=5\r\ntxt:a\r\n",
    b"$12\r\n\r\n*1000000\r\n\r\n+*1000000\r\n*2\r\n$1\r\na\r\n*1000000\r\n",
    b":1\r\n|1\r\n+a\r\n+b\r\n:2\r\n",
]
_REQUEST = b'{"jsonrpc":"2.0","id":"a","method":"m","params":[1,"\\u00e9"]}'
_JSONRPC_SEEDS = [
    _REQUEST + b'\n{"jsonrpc":"2.0","method":"$/cancelRequest","params":{"id":"a"}}\n',
    b'[%b,{"jsonrpc":"2.0","method":"7"},{"jsonrpc":"2.0","id":2,"method":"m"}]\n' % _REQUEST,
    b'{"jsonrpc":"2.0","id":1,"result":{"a":"\\ud83d"}}\r\n',
    b'{"jsonrpc":"2.0","id":1,"error":{"code":-1,"message":"no","data":[0.5,1e999,"a"]}}\n',
    b"Content-Length: %d\r\nContent-Type: a\r\n\r\n%b" % (len(_REQUEST), _REQUEST),
]
CODEC_TARGETS: dict[Callable[[bytes], None], list[bytes]] = {
    target: [_SPLITS + seed for seed in seeds]
    for target, seeds in [
        (fuzz_buffered_codec, [b"aaab\0\2hiaab\0\0", b"aab\x0f\xfb" + bytes(4091), b"aab\xff\xff"]),
        (fuzz_resp, _RESP_SEEDS),
        (fuzz_jsonrpc_client, _JSONRPC_SEEDS),
        (fuzz_jsonrpc_server, _JSONRPC_SEEDS),
    ]
}
