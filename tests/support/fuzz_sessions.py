"""Fuzz targets that send frames to a real server or client, in memory and on a mock clock.

An input is a sequence of records: kind, flags, ID, type, argument, body length, and the body.
Every frame therefore has a valid length, so mutations reach the call tables.
"""

import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator
from unittest import mock

import trio
import trio.testing

import pipeclient
from pipeclient import Limits, Message, PipeError
from pipeclient.wire.frames import (
    CANCEL,
    CREDIT,
    END,
    ERROR,
    FLAG_NAME,
    FLAG_STREAM,
    FLAG_UPLOAD,
    ITEM,
    NOTIFY,
    REPLY,
    REQUEST,
)
from pipeclient.wire.hello import create_hello_frame
from pipeclient.wire.native import HEADER, NativeFormat
from server_stub import Request, Server, in_memory

LIMITS = Limits(max_in_flight=4, max_buffer=1024)
HELLO_BYTES = b"".join(NativeFormat().encode_frames([create_hello_frame(LIMITS)]))
ECHO, UPLOAD, BIDI, CALLS_PEER = range(4)
_RECORD_HEADER_SIZE = 6


def pack_record(kind: int, id: int, type: int = 0, flags: int = 0, body: bytes = b"") -> bytes:
    return bytes([kind, flags, id, type, 0, len(body)]) + body


def parse_records(data: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Yield the kind, the ID and the bytes of each frame."""
    while len(data) >= _RECORD_HEADER_SIZE:
        kind, flags, id, type, argument, size = data[:_RECORD_HEADER_SIZE]
        body, data = data[_RECORD_HEADER_SIZE:][:size], data[_RECORD_HEADER_SIZE + size :]
        yield kind, id, HEADER.pack(16 + len(body), id, kind, flags, type, argument) + body


async def send_records(stream: trio.abc.Stream, data: bytes, ended_ids: set[int]) -> None:
    with contextlib.suppress(trio.BrokenResourceError):
        await stream.send_all(HELLO_BYTES)
        for kind, id, frame in parse_records(data):
            if len(frame) % 2 == 0:  # The others arrive in one read with their predecessor.
                await trio.sleep(0.001)
            if kind == END:
                ended_ids.add(id)
            await stream.send_all(frame)
    await trio.sleep(0.01)


def run_without_errors(main: Callable[[], Awaitable[None]]) -> None:
    """The library logs a crash, including a handler's failed assertion, instead of raising it."""
    records: list[logging.LogRecord] = []
    handler = mock.Mock(level=logging.ERROR, handle=records.append)
    with mock.patch.object(logging.root, "handlers", [handler]):
        trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
    assert not records, [logging.Formatter().format(record) for record in records]


def create_server(ended_ids: set[int]) -> Server:
    server = Server(limits=LIMITS)

    @server.route("e")
    @server.route(ECHO)
    async def echo_body(request: Request) -> bytes:
        return request.body

    @server.route("u", request_stream=True)
    @server.route(UPLOAD, request_stream=True)
    async def read_upload(request: Request) -> None:
        async for _ in request.stream:
            pass
        assert request.id in ended_ids, "a truncated upload looked complete"

    @server.route(BIDI, request_stream=True)
    async def echo_items(request: Request):
        async for item in request.stream:
            yield item
        assert request.id in ended_ids, "a truncated upload looked complete"

    @server.route(CALLS_PEER)
    async def call_peer(request: Request) -> Message | None:
        with contextlib.suppress(PipeError):
            return await request.peer.call(request.body, type="q")

    return server


def fuzz_server(data: bytes) -> None:
    async def main() -> None:
        ended_ids: set[int] = set()
        with trio.fail_after(600):
            async with in_memory(server := create_server(ended_ids)) as open_stream:
                async with await open_stream() as stream:
                    await send_records(stream, data, ended_ids)
                async with pipeclient.connect(open_stream) as client:
                    assert (await client.call(b"x", type="e")).body == b"x"
                while server.peers:
                    await trio.sleep(1)

    run_without_errors(main)


def fuzz_client(data: bytes) -> None:
    async def call(client: pipeclient.Client) -> None:
        with contextlib.suppress(PipeError):
            reply = await client.call(b"", type="e")
            assert isinstance(reply.type, int | str)

    async def exchange_items(client: pipeclient.Client) -> None:
        with contextlib.suppress(PipeError):
            async with client.open_stream(type="u") as stream:
                await stream.send(b"x")
                async for item in stream:
                    assert isinstance(item.type, int | str)
                    await stream.send(item)

    async def main() -> None:
        client_end, server_end = trio.testing.memory_stream_pair()

        async def open_stream() -> trio.abc.Stream:
            return client_end

        options = {"lazy": True, "reconnect": None, "on_request": lambda request: request}
        with trio.fail_after(600), contextlib.suppress(PipeError):
            async with (
                pipeclient.connect(open_stream, **options) as client,
                trio.open_nursery() as nursery,
            ):
                for function in (call, exchange_items):  # Their IDs are 1 and 2.
                    nursery.start_soon(function, client)
                    await trio.sleep(0.001)
                async with server_end:
                    await send_records(server_end, data, set())

    run_without_errors(main)


_DETAILS = rb'{"error":"{\"details\":[1]}"}'
_ERROR_RECORD = pack_record(ERROR, 1, 0, 1, len(_DETAILS).to_bytes(2) + _DETAILS + b"no")
SERVER_SEEDS = [
    pack_record(REQUEST, 1, 1, FLAG_NAME, b"ehi") + pack_record(NOTIFY, 0, 1, FLAG_NAME, b"e") * 5,
    pack_record(REQUEST, 1, 1, FLAG_NAME | FLAG_UPLOAD, b"u")
    + pack_record(ITEM, 1, 0, FLAG_NAME, b"ab")
    + pack_record(END, 1),
    pack_record(REQUEST, 1, UPLOAD, FLAG_UPLOAD) + pack_record(ITEM, 1) + pack_record(CANCEL, 1),
    pack_record(REQUEST, 1, BIDI, FLAG_UPLOAD | FLAG_STREAM)
    + pack_record(ITEM, 1, body=b"ab")
    + pack_record(CREDIT, 1)
    + pack_record(END, 1),
    pack_record(REQUEST, 1, CALLS_PEER) + pack_record(REPLY, 1, 0, FLAG_NAME, b"ab"),
    pack_record(REQUEST, 1, CALLS_PEER) + _ERROR_RECORD,
]
CLIENT_SEEDS = [
    pack_record(REPLY, 1, 0, FLAG_NAME)
    + pack_record(ITEM, 2, 0, FLAG_NAME)
    + pack_record(REPLY, 2),
    pack_record(CREDIT, 2) + pack_record(CREDIT, 0) + _ERROR_RECORD,
    pack_record(REQUEST, 1, 1, FLAG_NAME, b"qx") + pack_record(CANCEL, 1) + pack_record(REQUEST, 2),
]
