"""Call order across a graceful restart, and replies that never come."""

import pytest
import trio
from client_adapters import connect
from clients import open_test_client

import server_stub
from pipeclient import Limits, RequestTimeout
from pipeclient.layouts import Id, Layout, Length
from server_stub import SLEEP

pytestmark = pytest.mark.on_all_clients
WRITE = 100


@pytest.fixture
async def restart(server, tmp_path):
    """Serve on a Unix socket. The result has the `address`, and starts a successor when awaited."""
    stop_events = []

    async def serve(task_status):
        stop_events.append(stop := trio.Event())
        async with server.listen(restart_server.address):
            task_status.started()
            await stop.wait()

    async def restart_server():
        stop_events[-1].set()
        await trio.sleep(1e-6)
        await nursery.start(serve)

    restart_server.address = f"unix://{tmp_path}/s"
    async with trio.open_nursery() as nursery:
        await nursery.start(serve)
        yield restart_server
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize("one_way_period", [1, 2])
async def test_requests_and_one_way_messages_keep_their_order(
    one_way_period, server, restart, autojump_clock
):
    applied = []

    @server.route(WRITE)
    async def apply_write(request):
        await trio.sleep(0.01)
        applied.append(int(request.body))

    async with connect(restart.address) as client:
        for index in range(120):
            if index % one_way_period:
                await client.submit(b"%d" % index, bool, type=WRITE)
            else:
                await client.notify(b"%d" % index, type=WRITE)
            if index == 60:
                await restart()
        await client.call(b"120", type=WRITE)
        assert client.statistics().reconnects == 1
    assert applied == list(range(121))


async def test_a_slow_unordered_call_delays_no_new_call(restart, autojump_clock):
    async with connect(restart.address) as client:
        slow_id = await client.send(b"8", type=SLEEP)
        await trio.sleep(0.1)
        await restart()
        await trio.sleep(0.01)
        assert (await client.call(b"new", timeout=1)).body == b"new"
        assert client.statistics().reconnects == 1
        assert (await client.receive(slow_id)).body == b"8"


@pytest.mark.parametrize("limits", [Limits(max_in_flight=4), Limits(max_buffer=500)])
async def test_lost_replies_that_block_new_calls_replace_the_connection(limits, autojump_clock):
    faults = server_stub.Faults()
    faults.drop(times=4)
    async with open_test_client(server_stub.reference(limits=limits, faults=faults)) as client:
        await client.call_many([bytes(100)] * 4, return_errors=True, timeout=1)
        assert client.statistics().cancelled_in_flight == 4
        assert (await client.call(bytes(100), timeout=2)).body == bytes(100)
        await trio.sleep(2)
        statistics = client.statistics()
        assert (statistics.reconnects, statistics.cancelled_in_flight) == (1, 0)


async def test_lost_replies_that_block_nothing_keep_the_connection(autojump_clock):
    faults = server_stub.Faults()
    faults.drop(times=3)
    server = server_stub.reference(limits=Limits(max_in_flight=4), faults=faults)
    async with open_test_client(server) as client:
        await client.call_many([b""] * 3, return_errors=True, timeout=1)
        for _ in range(3):
            await client.call(b"2", type=SLEEP)
        assert client.statistics().reconnects == 0


async def test_handlers_that_still_run_keep_the_connection(autojump_clock):
    server = server_stub.reference(limits=Limits(max_in_flight=1))

    @server.route(WRITE)
    async def ignore_cancellation(request):
        with trio.CancelScope(shield=True):
            await trio.sleep(4)

    async with open_test_client(server) as client:
        with pytest.raises(RequestTimeout):
            await client.call(b"", type=WRITE, timeout=1)
        await client.call(b"")
        assert (trio.current_time(), client.statistics().reconnects) == (4, 0)


async def test_a_stateful_client_keeps_its_connection(autojump_clock):
    layout, faults = Layout([Length(2, "body"), Id(2)], stateful=True), server_stub.Faults()
    faults.drop(times=1)
    server = server_stub.reference(layout=layout, faults=faults)
    async with open_test_client(server, layout=layout, limits=Limits(max_in_flight=1)) as client:
        for _ in range(2):
            with pytest.raises(RequestTimeout):
                await client.call(b"", timeout=5)
        assert client.statistics().state == "connected"
