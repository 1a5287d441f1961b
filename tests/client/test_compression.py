"""`compression="zstd"`."""

import json
import random
import tracemalloc
from compression import zstd
from contextlib import AsyncExitStack

import pytest
import trio
from client_adapters import connect, on_all_clients, trio_only
from raw_peers import (
    ERROR,
    NOTIFY,
    REPLY,
    REQUEST,
    open_raw_client,
    open_scripted_server,
    pack_frame,
    read_until_eof,
)
from timeouts import wait_until

from pipeclient import ErrorCode, Limits, MessageTooLarge, ProtocolError
from server_stub import Server, reference

pytestmark = on_all_clients

COMPRESSED = 0x20
ROWS = json.dumps([{"account": f"a{index}", "cents": index} for index in range(3000)]).encode()


def get_traffic(client):
    statistics = client.statistics()
    return statistics.bytes_sent, statistics.bytes_received


@pytest.mark.parametrize("body", [ROWS[:2000], ROWS, bytes(8 * 2**20)], ids=["2k", "rows", "zeros"])
async def test_bodies_shrink_in_both_directions(address, body):
    async with connect(address, compression="zstd") as client:
        assert (await client.call(body, headers={"key": "value"})).body == body
        assert max(get_traffic(client)) < 300 + len(body) / 4


async def test_nothing_is_compressed_by_default(address):
    async with connect(address) as client:
        assert (await client.call(ROWS)).body == ROWS
        assert min(get_traffic(client)) > len(ROWS)


@pytest.mark.parametrize("body", [bytes(100), random.Random(1).randbytes(50_000)], ids=len)
async def test_small_and_incompressible_bodies_go_unchanged(body):
    async with open_scripted_server({"extensions": ["zstd"]}, compression="zstd") as (client, peer):
        id = await client.send(body)
        request = await peer.read()
        assert (request.flags, request.body) == (0, body)
        await peer.echo(request)
        await client.receive(id)


async def test_server_without_the_extension_gets_plain_bodies():
    async with open_scripted_server(compression="zstd") as (client, peer):
        id = await client.send(ROWS)
        await peer.echo(request := await peer.read())
        assert request.body == (await client.receive(id)).body == ROWS


async def test_stream_items_shrink_and_take_credit_by_their_full_size(server, address):
    @server.route("mirror", request_stream=True)
    async def mirror_items(request):
        async for item in request.stream:
            yield item.body

    async with connect(address, compression="zstd") as client:
        async with client.open_stream(type="mirror") as stream:
            for _ in range(40):  # Several windows.
                await stream.send(ROWS)
                assert (await anext(stream)).body == ROWS
        assert max(get_traffic(client)) < 40 * len(ROWS) / 4


async def test_max_frame_counts_the_decompressed_size():
    server = reference(limits=Limits(max_frame=10_000))
    async with server.listen() as address, connect(address, compression="zstd") as client:
        with pytest.raises(MessageTooLarge):
            await client.call(bytes(10_000))
        assert (await client.call(bytes(9_000))).body == bytes(9_000)


def compress_without_size(body):
    compressor = zstd.ZstdCompressor()
    return compressor.compress(body) + compressor.flush()


def understate_size(body):
    data = bytearray(zstd.compress(body))
    assert zstd.get_frame_info(data).decompressed_size == len(body)
    data[data.index(len(body).to_bytes(4, "little")) + 2] = 1
    return bytes(data).ljust(2000, b"\0")


INVALID_BODIES = {
    "over the max_frame": lambda: zstd.compress(bytes(2**26)).ljust(2**19, b"\0"),
    "more than 128 times": lambda: zstd.compress(bytes(2**23)),
    "state its size": lambda: compress_without_size(bytes(1000)),
    "invalid": lambda: b"plain text" * 3,
    "stated 2000 bytes": lambda: zstd.compress(ROWS[:2000])[:-5],
    "more than padding": lambda: zstd.compress(ROWS[:2000]) * 2,
    "a compressed body": lambda: understate_size(bytes(2**23)),
}


@trio_only("it opens no client")
@pytest.mark.parametrize("reason", INVALID_BODIES)
async def test_invalid_body_is_refused_before_it_is_held(server, reason):
    frame = pack_frame(REQUEST, 1, INVALID_BODIES[reason](), flags=COMPRESSED)
    async with open_raw_client(server, extensions=["zstd"]) as raw:
        tracemalloc.start()
        try:
            await raw.send(frame)
            [error] = await read_until_eof(raw)
            peak_size = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert (error.kind, error.arg) == (ERROR, ErrorCode.PROTOCOL)
    assert reason in error.body.decode()
    assert peak_size < 2**22


@trio_only("it opens no client")
@pytest.mark.parametrize("body_size", [100_000, 900_000])
async def test_max_memory_counts_the_decompressed_size(body_size):
    server = Server(limits=Limits(max_frame=2**20), max_memory=2**22)
    released, sizes, message_count = trio.Event(), [], 2**24 // body_size

    @server.route(0)
    async def hold_message(request):
        sizes.append(len(request.body))
        await released.wait()

    body = zstd.compress(bytes(body_size)).ljust(body_size // 100, b"\0")
    async with AsyncExitStack() as stack:
        for _ in range(message_count):
            raw = await stack.enter_async_context(open_raw_client(server, extensions=["zstd"]))
            await raw.send(pack_frame(NOTIFY, 0, body, flags=COMPRESSED))
        await trio.testing.wait_all_tasks_blocked()
        held_size = sum(sizes)
        released.set()
        await wait_until(lambda: sizes == [body_size] * message_count)
    assert 2**21 < held_size <= 2**22


async def test_one_way_messages_that_wait_for_memory_survive_a_close():
    server, sizes = Server(limits=Limits(max_frame=2**20), max_memory=2**22), []

    @server.route(0)
    async def count_message(request):
        await trio.sleep(0.01)
        sizes.append(len(request.body))

    async def send_messages(address):
        async with connect(address, compression="zstd") as client:
            for _ in range(4):
                await client.notify(bytes(900_000))

    async with server.listen() as address, trio.open_nursery() as nursery:
        for _ in range(6):
            nursery.start_soon(send_messages, address)
    assert sizes == [900_000] * 24


async def test_unoffered_compression_is_a_protocol_error():
    async with open_scripted_server({"extensions": ["zstd"]}) as (client, peer):
        id = await client.send(b"")
        await peer.send(pack_frame(REPLY, id, zstd.compress(ROWS), flags=COMPRESSED))
        with pytest.raises(ProtocolError, match="flags"):
            await client.receive(id)


@trio_only("it opens no connection")
@pytest.mark.parametrize(
    ("address", "compression"), [("127.0.0.1:7400", "gzip"), ("udp://127.0.0.1:7400", "zstd")]
)
async def test_invalid_option_is_rejected(address, compression):
    with pytest.raises(ValueError, match="compression"):
        async with connect(address, compression=compression):
            pass
