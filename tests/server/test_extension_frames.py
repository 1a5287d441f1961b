"""A malformed or unoffered frame of an extension is a PROTOCOL error on its connection alone."""

import pytest
import trio
from raw_peers import (
    CANCEL,
    CREDIT,
    ERROR,
    GOAWAY,
    HEADERS,
    ITEM,
    NOTIFY,
    REPLY,
    REQUEST,
    open_raw_socket,
    open_scripted_server,
    pack_frame,
    read_until_eof,
)
from timeouts import wait_until

import pipeclient
import server_stub
from pipeclient import ErrorCode

END, NAME, UPLOAD = 11, 0x08, 0x10
STALL, STORE = 100, 101
ALL = ["names", "uploads", "calls"]
OPEN_UPLOAD = pack_frame(REQUEST, 1, flags=UPLOAD, type=STALL)
INVALID_DETAILS = b'\x00\x0d{"error":"["}'

INVALID_CLIENT_FRAMES = {
    "unoffered name": ([], [pack_frame(REQUEST, 1, b"a", flags=NAME, type=1)]),
    "unoffered upload": ([], [OPEN_UPLOAD]),
    "unoffered item": ([], [pack_frame(ITEM, 1)]),
    "unoffered end": ([], [pack_frame(END, 1)]),
    "unoffered reply": ([], [pack_frame(REPLY, 1)]),
    "empty name": (ALL, [pack_frame(REQUEST, 1, flags=NAME)]),
    "long name": (ALL, [pack_frame(REQUEST, 1, b"a" * 256, flags=NAME, type=256)]),
    "truncated name": (ALL, [pack_frame(REQUEST, 1, b"a", flags=NAME, type=2)]),
    "name is not UTF-8": (ALL, [pack_frame(NOTIFY, 0, b"\xff", flags=NAME, type=1)]),
    "no headers after name": (ALL, [pack_frame(REQUEST, 1, b"a", flags=NAME | HEADERS, type=1)]),
    "item after end": (ALL, [OPEN_UPLOAD, pack_frame(END, 1), pack_frame(ITEM, 1)]),
    "second end": (ALL, [OPEN_UPLOAD, pack_frame(END, 1), pack_frame(END, 1)]),
    "item without credit": (ALL, [OPEN_UPLOAD, pack_frame(ITEM, 1, bytes(2**20)) * 2]),
    "item of a call": (ALL, [pack_frame(REQUEST, 1, b"9", type=1), pack_frame(ITEM, 1)]),
    "notify without credit": (ALL, [pack_frame(NOTIFY, 0, b"9", type=1) * 9]),
    "reply without ID": (ALL, [pack_frame(REPLY)]),
    "invalid details": (ALL, [pack_frame(ERROR, 1, INVALID_DETAILS, flags=HEADERS, arg=1000)]),
}


@pytest.fixture
def server():
    server = server_stub.reference(limits=pipeclient.Limits(max_in_flight=8), grace=0)

    @server.route(STALL, request_stream=True)
    async def read_nothing(request):
        await trio.sleep_forever()

    return server


@pytest.mark.parametrize("case", INVALID_CLIENT_FRAMES)
async def test_server_closes_only_that_connection(case, address, tcp_client):
    extensions, frames = INVALID_CLIENT_FRAMES[case]
    async with open_raw_socket(address) as raw:
        await raw.exchange_hello(extensions=extensions)
        await raw.send(*frames)
        last_frame = (await read_until_eof(raw))[-1]
    assert (last_frame.kind, last_frame.id, last_frame.arg) == (ERROR, 0, ErrorCode.PROTOCOL)
    assert (await tcp_client.call(b"alive")).body == b"alive"
    assert tcp_client.statistics().reconnects == 0


@pytest.mark.parametrize("ending", ["EOF", "GOAWAY"])
async def test_end_of_input_does_not_complete_an_upload(ending, server, address):
    @server.route(STORE, request_stream=True)
    def store_items(request):
        try:
            events.extend(item.body for item in request.stream)
        except pipeclient.RequestCancelled:
            events.append("aborted")
        else:
            events.append("complete")

    events = []
    async with open_raw_socket(address) as raw:
        await raw.exchange_hello(extensions=ALL)
        await raw.send(pack_frame(REQUEST, 1, flags=UPLOAD, type=STORE), pack_frame(ITEM, 1, b"a"))
        await wait_until(lambda: events)
        await (raw.stream.send_eof() if ending == "EOF" else raw.send(pack_frame(GOAWAY)))
        await wait_until(lambda: len(events) == 2)
    assert events == [b"a", "aborted"]


async def test_late_frames_of_an_ended_call_are_ignored(address):
    async with open_raw_socket(address) as raw:
        await raw.exchange_hello(extensions=ALL)
        late_frames = pack_frame(ITEM, 1), pack_frame(END, 1), pack_frame(REPLY, 5)
        await raw.send(OPEN_UPLOAD, pack_frame(CANCEL, 1), *late_frames, pack_frame(REQUEST, 2))
        assert {(await raw.read())[:2] for _ in range(2)} == {(1, ERROR), (2, REPLY)}


@pytest.mark.server_backends("trio", reason="the server is scripted")
@pytest.mark.parametrize(
    ("extensions", "frame"),
    [
        ([], pack_frame(REPLY, 1, b"a", flags=NAME, type=1)),
        ([], pack_frame(CREDIT, 1, arg=1)),
        ([], pack_frame(REQUEST, 1)),
        (ALL, pack_frame(END, 1)),
        (ALL, pack_frame(REQUEST, 0)),
        (ALL, pack_frame(REPLY, 1, b"\xff", flags=NAME, type=1)),
        (ALL, pack_frame(ERROR, 1, INVALID_DETAILS, flags=HEADERS, arg=1000)),
    ],
    ids=range(7),
)
async def test_client_fails_the_connection(extensions, frame, autojump_clock):
    announced = {"extensions": extensions}
    async with open_scripted_server(announced, on_request=lambda message: b"") as (client, peer):
        id = await client.send(b"", timeout=5)
        await peer.read()
        await peer.send(frame)
        with pytest.raises(pipeclient.ProtocolError):
            await client.receive(id)
