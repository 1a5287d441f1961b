"""Flow control: backpressure from the window and the buffers, ordering and memory bounds."""

import gc
import os

import pytest
import trio
from client_adapters import connect, on_all_clients
from clients import create_numbered_bodies, get_bodies, get_retained_counts, open_test_client
from raw_peers import CANCEL, ERROR, NOTIFY, REPLY, REQUEST, open_scripted_server, pack_frame
from trio.testing import lockstep_stream_pair, wait_all_tasks_blocked

import server_stub
from pipeclient import Limits, PipeError, RequestTimeout
from pipeclient.client import results
from server_stub import FILE, SEQUENCE, SLEEP

pytestmark = on_all_clients

TWO_SLOTS = {
    "the server's window": {"announced": {"max_in_flight": 2}},
    "the client's window": {"limits": Limits(max_in_flight=2)},
    "the server's buffer": {"announced": {"max_buffer": 42}},
}


@pytest.mark.parametrize("bound", TWO_SLOTS)
async def test_requests_stay_within_the_limits_and_in_order(bound, autojump_clock):
    async with (
        open_scripted_server(**TWO_SLOTS[bound]) as (client, peer),
        trio.open_nursery() as nursery,
    ):
        for body in create_numbered_bodies(6):
            nursery.start_soon(client.call, body)
            await wait_all_tasks_blocked()
        for first in (0, 2, 4):
            requests = await peer.arrived()
            assert get_bodies(requests) == create_numbered_bodies(6)[first : first + 2]
            await peer.echo(*requests)


async def test_full_window_makes_send_wait_with_its_timeout_running(autojump_clock):
    async with open_scripted_server({"max_in_flight": 1}) as (client, peer):
        await client.send(b"first")
        with pytest.raises(RequestTimeout, match="before it was written") as caught:
            await client.send(b"expires", timeout=2)
        assert (trio.current_time(), caught.value.maybe_ran) == (2, False)
        with trio.move_on_after(1):
            await client.send(b"cancelled")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: client.send(b"patient", timeout=10))
            await trio.sleep(4)
            await peer.echo(await peer.read())
        assert [(frame.body, frame.arg) for frame in await peer.arrived()] == [(b"patient", 6000)]
        assert get_retained_counts(client) == (1, 1)


async def test_cancelled_request_keeps_its_slot_until_the_server_replies(autojump_clock):
    async with open_scripted_server({"max_in_flight": 1}) as (client, peer):
        first = await client.send(b"first")
        await wait_all_tasks_blocked()
        client.cancel(first)
        await client.send(b"second")
        request, cancel = await peer.arrived()
        assert cancel.kind == CANCEL
        await peer.echo(request)
        assert get_bodies(await peer.arrived()) == [b"second"]


async def test_request_larger_than_either_buffer_is_sent_alone():
    limits = Limits(max_buffer=100)
    async with open_test_client(server_stub.reference(limits=limits), limits=limits) as client:
        assert get_bodies(await client.call_many([bytes(1000)] * 5)) == [bytes(1000)] * 5


@pytest.mark.parametrize("size", [0, 1000])
@pytest.mark.parametrize("method", ["send", "notify"])
async def test_full_write_buffer_makes_senders_wait(method, size, autojump_clock):
    options = {"pair": lockstep_stream_pair, "limits": Limits(max_buffer=10_000)}
    async with open_scripted_server(**options) as (client, peer):
        accepted = 0
        with pytest.raises(RequestTimeout) as caught:
            while accepted < 1000:
                # Each deadline precedes the last, even after pacing, so only one request expires.
                await getattr(client, method)(bytes(size), timeout=20 * 0.98**accepted)
                accepted += 1
                await wait_all_tasks_blocked()
        assert not caught.value.maybe_ran
        assert 1 < accepted <= 1 + 10_000 / (20 + size)
        written = [frame for frame in await peer.arrived() if frame.kind in (REQUEST, NOTIFY)]
        assert len(written) == accepted
        if method == "notify":  # The reply confirms the one-way messages.
            request_id = await client.send(b"")
            await peer.echo(*await peer.arrived())
            await client.receive(request_id)


async def test_cancel_during_a_large_write_does_not_truncate_the_frame(autojump_clock):
    body = os.urandom(2**20)
    async with open_scripted_server(pair=lockstep_stream_pair) as (client, peer):
        with trio.move_on_after(1):
            await client.call(body)
        await client.send(b"next")
        frames = [(frame.kind, frame.body) for frame in await peer.arrived()]
    assert frames == [(REQUEST, body), (CANCEL, b""), (REQUEST, b"next")]


async def test_cancels_during_large_socket_writes_affect_no_other_call(tcp_client):
    large_body = os.urandom(6 * 2**20)
    for yield_count in range(6):
        request_id = await tcp_client.send(large_body)
        for _ in range(yield_count):
            await trio.lowlevel.checkpoint()
        tcp_client.cancel(request_id)
        assert (await tcp_client.call(b"%d" % yield_count)).body == b"%d" % yield_count
    assert get_retained_counts(tcp_client) == (0, 0)


@pytest.mark.parametrize("max_buffer", [2**16, 2**25])
async def test_both_peers_exceeding_the_socket_buffers_do_not_deadlock(max_buffer):
    limits = Limits(max_buffer=max_buffer)
    blocks = [os.urandom(2**20 + extra) for extra in range(4)] * 10
    async with (
        server_stub.reference(limits=limits).listen("127.0.0.1:0") as address,
        connect(address, limits=limits) as client,
    ):
        ids = [await client.send(block) for block in blocks]
        for request_id, block in zip(ids, blocks, strict=True):
            assert (await client.receive(request_id)).body == block


async def test_unreceived_results_hold_no_slot(server):
    async with open_test_client(server, limits=Limits(max_in_flight=2)) as client:
        ids = [await client.send(b"", type=SEQUENCE) for _ in range(100)]
        await client.drain()
        assert get_retained_counts(client) == (0, 100)
        assert (
            get_bodies([await client.receive(request_id) for request_id in ids])
            == create_numbered_bodies(101)[1:]
        )


@pytest.mark.parametrize(("bound", "value"), [("MAX_STORED_RESULTS", 3), ("MAX_STORED_BYTES", 900)])
async def test_too_many_unreceived_results_are_an_error(bound, value, client, monkeypatch):
    monkeypatch.setattr(results, bound, value)
    ids = [await client.send(bytes(10)) for _ in range(3)]
    await client.drain()
    with pytest.raises(PipeError, match="receive or cancel"):
        await client.send(b"")
    with pytest.raises(PipeError, match="receive or cancel"):
        async with client.stream(b"", type=FILE):
            pass
    assert (await client.call(b"keeps nothing")).body == b"keeps nothing"
    client.cancel(ids[0])
    assert (await client.receive(await client.send(b"room"))).body == b"room"


@pytest.mark.parametrize("method", ["send", "notify", "submit"])
async def test_loop_that_never_has_to_wait_lets_other_tasks_run(method, client, nursery):
    task_ran = trio.Event()

    async def run_other_task():
        task_ran.set()

    nursery.start_soon(run_other_task)
    for _ in range(600):
        await getattr(client, method)(b"", *[bool] * (method == "submit"))
    assert task_ran.is_set()


@pytest.mark.parametrize("window", [1, 100])
@pytest.mark.parametrize("termination", ["cancel", "timeout"])
async def test_cancelled_requests_leak_nothing(termination, window, autojump_clock):
    async def measure_retained_objects():
        for _ in range(500):
            with pytest.raises((trio.TooSlowError, RequestTimeout)), trio.fail_after(0.002):
                await client.call(
                    b"9", type=SLEEP, timeout=0.001 if termination == "timeout" else 99
                )
        await wait_all_tasks_blocked()
        gc.collect()
        # Count only pipeclient's objects: trio retains a bounded number of exited cancel scopes.
        return sum("pipeclient" in str(type(instance).__module__) for instance in gc.get_objects())

    async with open_test_client(
        server_stub.reference(), limits=Limits(max_in_flight=window)
    ) as client:
        await client.send(b"20", type=SLEEP)
        before = await measure_retained_objects()
        assert await measure_retained_objects() - before < 5


@pytest.mark.parametrize("blocks_after", ["send", "receive"])
async def test_loop_that_blocks_between_requests_causes_no_timeout(
    blocks_after, client, mock_clock
):
    ids = []
    for body in create_numbered_bodies(300):
        ids.append(await client.send(body, timeout=10))
        mock_clock.jump(0.1 if blocks_after == "send" else 0)
    await client.drain()
    ids.append(await client.send(b"300", timeout=10))
    for request_id, body in zip(ids, create_numbered_bodies(301), strict=True):
        assert (await client.receive(request_id)).body == body
        mock_clock.jump(0.1 if blocks_after == "receive" else 0)


async def test_client_reads_while_its_own_write_is_blocked(autojump_clock):
    large_body = bytes(2**20)
    async with open_scripted_server(pair=lockstep_stream_pair) as (client, peer):
        ids = [await client.send(b"") for _ in range(3)]
        await peer.arrived()
        blocked_id = await client.send(large_body)
        await wait_all_tasks_blocked()
        with trio.fail_after(1):
            for request_id in ids:
                await peer.send(pack_frame(REPLY, request_id, large_body))
                assert (await client.receive(request_id)).body == large_body
        await peer.echo(await peer.read())
        assert (await client.receive(blocked_id)).body == large_body


@pytest.mark.parametrize("kind", [REPLY, ERROR], ids=["reply", "error"])
async def test_late_reply_is_counted_and_frees_its_share_of_the_buffer(kind, autojump_clock):
    async with open_scripted_server({"max_buffer": 42}) as (
        client,
        peer,
    ):  # Capacity for two requests.
        with pytest.raises(RequestTimeout):
            await client.call(b"x", timeout=1)
        request, _cancel = await peer.arrived()
        await peer.send(pack_frame(kind, request.id, arg=1000))
        await wait_all_tasks_blocked()
        assert (client.statistics().late_replies, get_retained_counts(client)) == (1, (0, 0))
        for body in create_numbered_bodies(2):
            await client.send(body)
        requests = await peer.arrived()
        assert get_bodies(requests) == create_numbered_bodies(2)
        await peer.echo(*requests)
