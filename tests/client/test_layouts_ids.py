"""Wire IDs with fewer bits than the client's request IDs."""

import random

import pytest
import trio
from client_adapters import on_all_clients
from clients import open_layout_client
from raw_peers import open_raw_connection, receive_exactly

from pipeclient import Limits, RequestTimeout
from pipeclient.layouts import Id, Layout, Length
from server_stub import Server

pytestmark = on_all_clients


def create_small_id_layout(first=1, last=4, random=False, **options):
    """Frames here are three bytes: a length of 1, the ID, and a body."""
    return Layout([Length(1, "body"), Id(1, first, last, random, signed=True)], **options)


async def complete_round_trip(client, peer):
    """Complete one request and return its wire ID."""
    id = await client.send(b"x")
    frame = await receive_exactly(peer, 3)
    await peer.send_all(frame)
    assert (await client.receive(id)).id == id
    return int.from_bytes(frame[1:2], signed=True)


def create_sleep_server(layout):
    server = Server(layout=layout)

    @server.route(0, order="none")
    async def sleep_and_echo(request):
        await trio.sleep(float(request.body))
        return request.body

    return server


async def test_id_wraps_past_in_flight_and_reserved_values(autojump_clock):
    async with open_raw_connection(create_small_id_layout(-2, 2, notify_id=0)) as (client, peers):
        in_flight_id = await client.send(b"L")
        pending_frame = await receive_exactly(peers[0], 3)
        assert [await complete_round_trip(client, peers[0]) for _ in range(7)] == [
            -1,
            1,
            2,
            -1,
            1,
            2,
            -1,
        ]
        await peers[0].send_all(pending_frame)
        assert (await client.receive(in_flight_id)).body == b"L"


async def test_random_ids_cover_their_range_in_no_order(autojump_clock):
    async with open_raw_connection(create_small_id_layout(10, 17, random=True, notify_id=12)) as (
        client,
        peers,
    ):
        ids = [await complete_round_trip(client, peers[0]) for _ in range(500)]
    assert set(ids) == {10, 11, 13, 14, 15, 16, 17}
    assert ids[:7] != ids[7:14] or ids[:7] != ids[14:21]


async def test_timed_out_request_keeps_its_id_until_the_late_reply(autojump_clock):
    async with open_raw_connection(create_small_id_layout()) as (client, peers):
        with pytest.raises(RequestTimeout):
            await client.call(b"T", timeout=1)
        late_frame = await receive_exactly(peers[0], 3)
        assert [await complete_round_trip(client, peers[0]) for _ in range(4)] == [2, 3, 4, 2]
        await peers[0].send_all(late_frame)
        assert [await complete_round_trip(client, peers[0]) for _ in range(3)] == [3, 4, 1]
        assert (client.statistics().late_replies, len(peers)) == (1, 1)


async def test_duplicate_reply_and_unknown_id_are_counted_and_dropped(autojump_clock):
    async with open_raw_connection(create_small_id_layout()) as (client, peers):
        await complete_round_trip(client, peers[0])
        await peers[0].send_all(b"\1\1x" + b"\1\x63x")
        await complete_round_trip(client, peers[0])
        assert client.statistics().unknown_replies == 2


async def test_requests_wait_for_an_id_when_all_are_in_flight(autojump_clock):
    async with open_layout_client(
        create_sleep_server(create_small_id_layout()), create_small_id_layout()
    ) as client:
        bodies = [b"1.%020d" % number for number in range(12)]
        assert [reply.body for reply in await client.call_many(bodies)] == bodies
        assert trio.current_time() == pytest.approx(3)
        assert client.statistics().reconnects == 0


async def test_client_recovers_from_cancelled_ids_and_completes_the_active_request(autojump_clock):
    async with open_layout_client(
        create_sleep_server(create_small_id_layout()), create_small_id_layout()
    ) as client:
        in_flight_id = await client.send(b"5")
        for _ in range(3):
            with pytest.raises(RequestTimeout):
                await client.call(b"9999", timeout=1)
        assert (await client.call(b"0")).body == b"0"
        assert (await client.receive(in_flight_id)).body == b"5"
        assert client.statistics().reconnects == 1


async def test_client_recovers_when_cancelled_requests_fill_a_window_smaller_than_the_id_space(
    autojump_clock,
):
    layout = create_small_id_layout(last=100)
    async with open_layout_client(
        create_sleep_server(layout), layout, limits=Limits(max_in_flight=2)
    ) as client:
        for _ in range(2):
            with trio.move_on_after(1):
                await client.call(b"9999")
        assert (await client.call(b"0")).body == b"0"


async def test_stateful_client_waits_for_its_ids_instead_of_replacing_the_socket(autojump_clock):
    layout = create_small_id_layout(stateful=True)
    async with open_layout_client(create_sleep_server(layout), layout) as client:
        for _ in range(4):
            with pytest.raises(RequestTimeout):
                await client.call(b"20", timeout=1)
        assert (await client.call(b"0")).body == b"0"
        assert trio.current_time() == pytest.approx(20)
        assert client.statistics().reconnects == 0


@pytest.mark.parametrize("seed", range(5))
async def test_no_reply_reaches_the_wrong_caller_during_timeouts(seed, autojump_clock):
    rng, layout = random.Random(seed), create_small_id_layout(last=8, random=seed % 2)
    answered = []

    async def run_caller():
        for _ in range(60):
            body = b"%.12f" % rng.expovariate(1)
            with trio.move_on_after(rng.uniform(0, 4)):
                answered.append((body, (await client.call(body)).body))

    async with (
        open_layout_client(create_sleep_server(layout), layout) as client,
        trio.open_nursery() as nursery,
    ):
        for _ in range(10):
            nursery.start_soon(run_caller)
    assert len(answered) > 100
    assert all(sent_body == reply_body for sent_body, reply_body in answered)
