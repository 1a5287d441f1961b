"""Graceful shutdown. A Unix socket delivers synchronously, so a mock clock works with it."""

import signal
from functools import partial

import pytest
import trio
from networks import (
    COUNT,
    RECORD,
    create_delay_options,
    create_recording_server,
    listen_until_stopped,
    open_tcp_stream,
    requires_unix_sockets,
    start_recording_server,
)
from processes import run_server_process
from raw_peers import ERROR, GOAWAY, NOT_RUN, NOTIFY, REPLY, REQUEST, RawPeer, pack_frame
from timeouts import wait_until

from pipeclient import ConnectionLost, ErrorCode, Limits, connect
from server_stub import SLEEP

pytestmark = requires_unix_sockets

ADDRESS = "unix://server.sock"


@pytest.fixture
async def start_server(nursery, tmp_path, monkeypatch):
    """Starts a server at `ADDRESS`."""
    monkeypatch.chdir(tmp_path)
    return partial(start_recording_server, nursery, ADDRESS)


async def test_a_restart_fails_no_call_and_keeps_their_order(start_server, autojump_clock):
    old = await start_server(b"old")
    async with connect(ADDRESS) as client:
        ids = [await client.send(b"%d" % n, **create_delay_options(2)) for n in range(2)]
        await trio.sleep(1)
        old.stop()
        await trio.sleep(0.1)
        new = await start_server(b"new")
        ids += [await client.send(b"%d" % n, type=RECORD) for n in range(2, 4)]
        await trio.sleep(2)
        assert (client.statistics().state, new.handled_bodies) == ("draining", [])
        assert [(await client.receive(id)).body for id in ids] == [b"old"] * 2 + [b"new"] * 2
    assert old.handled_bodies + new.handled_bodies == [b"0", b"1", b"2", b"3"]


async def test_requests_that_race_with_goaway_go_in_order_to_the_next_server(nursery):
    old, new = create_recording_server(b"old"), create_recording_server(b"new")
    stop, bodies = trio.Event(), [b"%d" % n for n in range(5000)]
    first = await nursery.start(listen_until_stopped, old, "127.0.0.1:0", stop)
    async with (
        new.listen() as second,
        connect(lambda: open_tcp_stream(second if stop.is_set() else first)) as client,
    ):
        ids = []
        for body in bodies:
            ids.append(await client.send(body, type=RECORD))
            if len(ids) == 1000:
                stop.set()
        for id in ids:
            await client.receive(id)
    assert old.handled_bodies and new.handled_bodies
    assert old.handled_bodies + new.handled_bodies == bodies


async def test_after_goaway_a_request_is_rejected_as_not_run_and_a_one_way_message_is_handled(
    start_server, autojump_clock
):
    server = await start_server()
    async with await trio.open_unix_socket("server.sock") as stream:
        peer = RawPeer(stream)
        await peer.exchange_hello()
        await peer.send(pack_frame(REQUEST, 1, b"2", type=SLEEP))
        await trio.sleep(1)
        server.stop()
        assert (await peer.read()).kind == GOAWAY
        await peer.send(
            pack_frame(REQUEST, 2, b"late", type=RECORD), pack_frame(NOTIFY, 0, b"n", type=RECORD)
        )
        assert (await peer.read())[:5] == (2, ERROR, NOT_RUN, RECORD, ErrorCode.SHUTTING_DOWN)
        assert (await peer.read())[:2] == (1, REPLY)
        await peer.send(pack_frame(GOAWAY))
        assert await peer.read() is None
    assert server.handled_bodies == [b"n"]


async def test_an_open_stream_finishes_and_does_not_delay_the_next_connection(
    start_server, autojump_clock
):
    old = await start_server(b"old")
    async with connect(ADDRESS) as client, client.stream(b"", type=COUNT) as items:
        await anext(items)
        old.stop()
        await trio.sleep(0.01)
        await start_server(b"new")
        assert (await client.call(b"", type=RECORD)).body == b"new"
        assert trio.current_time() < 2
        assert [item.body async for item in items] == [b"1", b"2"]


async def test_work_past_the_grace_period_is_cancelled(start_server, autojump_clock):
    server = await start_server(grace=5)
    async with connect(ADDRESS) as client:
        fast_id, slow_id = [await client.send(body, type=SLEEP) for body in (b"5.9", b"20")]
        await trio.sleep(1)
        server.stop()
        assert (await client.receive(fast_id)).body == b"5.9"
        with pytest.raises(ConnectionLost) as caught:
            await client.receive(slow_id)
        assert (caught.value.maybe_ran, trio.current_time()) == (True, 6)


@pytest.mark.parametrize(("client_kind", "seconds"), [("idle", 0), ("opening", 0), ("frozen", 7)])
@pytest.mark.usefixtures("start_server")
async def test_only_a_client_that_ignores_goaway_takes_the_whole_grace_period(
    nursery, client_kind, seconds, autojump_clock
):
    async def stay_connected(task_status):
        if client_kind == "idle":
            async with connect(ADDRESS):
                task_status.started()
                await trio.sleep_forever()
        async with await trio.open_unix_socket("server.sock") as stream:
            if client_kind == "frozen":
                await RawPeer(stream).exchange_hello()
            task_status.started()
            await trio.sleep_forever()

    async with create_recording_server(grace=7, limits=Limits(idle_timeout=0)).listen(ADDRESS):
        await nursery.start(stay_connected)
        await trio.sleep(1)
    assert trio.current_time() == 1 + seconds


@pytest.mark.usefixtures("start_server")
async def test_shutdown_waits_for_one_way_messages_of_a_disconnected_client(autojump_clock):
    server = create_recording_server()
    async with server.listen(ADDRESS), connect(ADDRESS) as client:
        for body in (b"a", b"b", b"c"):
            await client.notify(body, **create_delay_options(2))
    assert (server.handled_bodies, trio.current_time()) == ([b"a", b"b", b"c"], 6)


@pytest.mark.usefixtures("start_server")
async def test_exit_by_an_exception_closes_immediately(autojump_clock):
    async with connect(ADDRESS, lazy=True) as client:
        with pytest.raises(KeyError):
            async with create_recording_server().listen(ADDRESS):
                await client.wait_connected()
                id = await client.send(b"5", type=SLEEP)
                await trio.sleep(1)
                raise KeyError
        with pytest.raises(ConnectionLost):
            await client.receive(id)
    assert trio.current_time() < 2


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
async def test_a_signal_lets_the_work_finish_and_exits_with_zero(number):
    with run_server_process() as (process, address):
        async with connect(address) as client:
            id = await client.send(b"0.3", type=SLEEP)
            await client.call(b"the request before this one has been accepted")
            process.send_signal(number)
            assert (await client.receive(id)).body == b"0.3"
            await wait_until(lambda: process.poll() is not None)
        assert process.returncode == 0
