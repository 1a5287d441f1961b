import pytest
import trio
import trio.testing
from client_adapters import connect, on_all_clients, trio_only
from networks import RECORD, create_delay_options, create_recording_server, open_network
from raw_peers import HEARTBEAT, RawPeer

from pipeclient import ConnectionLost, Limits

pytestmark = on_all_clients


@pytest.fixture
def server():
    return create_recording_server(limits=Limits(idle_timeout=6, max_in_flight=4))


@pytest.fixture
async def network(server):
    async with open_network(server) as network:
        yield network


async def test_client_detects_a_silent_server_within_its_idle_timeout(network, autojump_clock):
    async with connect(network, limits=Limits(idle_timeout=9)) as client:
        network.disconnect("silence")
        with pytest.raises(ConnectionLost, match=r"nothing for 9 s \(idle_timeout\)"):
            await client.call(b"", timeout=None)
        assert trio.current_time() == 9
        assert (await client.call(b"back")).body == b"back"


async def test_server_detects_a_silent_client_within_its_idle_timeout(
    network, server, autojump_clock
):
    async with connect(network):
        network.disconnect("silence")
        await trio.sleep(5.9)
        assert len(server.peers) == 1
        await trio.sleep(0.2)
        assert not server.peers


@pytest.mark.parametrize("idle_timeout", [0, 0.3, 600])
async def test_heartbeats_keep_an_idle_connection_and_a_slow_call_alive(
    network, idle_timeout, autojump_clock
):
    async with connect(network, limits=Limits(idle_timeout=idle_timeout)) as client:
        await trio.sleep(20)
        await client.call(b"", **create_delay_options(20))
    assert len(network.connect_times) == 1


@trio_only("it opens no client")
async def test_server_heartbeat_interval_is_a_third_of_the_client_idle_timeout(
    network, autojump_clock
):
    peer = RawPeer(await network())
    await peer.exchange_hello(idle_timeout=3)
    heartbeats = [((await peer.read()).kind, trio.current_time()) for _ in range(3)]
    assert heartbeats == [(HEARTBEAT, 1), (HEARTBEAT, 2), (HEARTBEAT, 3)]


async def test_a_busy_connection_carries_no_idle_heartbeats(network, autojump_clock):
    async with connect(network, limits=Limits(idle_timeout=6)) as client:
        before = client.statistics()
        for _ in range(20):
            await client.call(b"")
            await trio.sleep(1)
        after = client.statistics()
    clock_signal_count = 19  # Each shares the write of a request that follows a pause.
    assert after.bytes_sent - before.bytes_sent == (20 + clock_signal_count) * 20
    assert after.bytes_received - before.bytes_received == 20 * 20


async def test_idle_timeout_of_zero_disables_the_idle_timer_and_heartbeats(network, autojump_clock):
    network.server = create_recording_server(limits=Limits(idle_timeout=0))
    async with connect(network, limits=Limits(idle_timeout=0)) as client:
        before = client.statistics()
        await trio.sleep(10_000)
        assert client.statistics() == before


async def test_connection_busy_with_one_large_frame_does_not_time_out(network, autojump_clock):
    network.latency, network.capacity = 0.5, 1000
    body = bytes(50_000)
    async with connect(network, limits=Limits(idle_timeout=6), timeout=None) as client:
        assert (await client.call(body)).body == body
    assert trio.current_time() > 50


async def test_server_that_has_paused_reading_causes_no_idle_timeout_at_either_peer(
    network, server, autojump_clock
):
    network.capacity = 100
    async with connect(network, limits=Limits(idle_timeout=6), timeout=None) as client:
        await client.notify(b"slow", **create_delay_options(60))
        for _ in range(50):
            await client.notify(b"queued", type=RECORD)
        await client.call(b"last", type=RECORD)
    assert (len(server.handled_bodies), len(network.connect_times)) == (52, 1)


async def test_local_event_loop_stall_does_not_count_as_peer_idle_time(network, autojump_clock):
    network.server = create_recording_server(limits=Limits(idle_timeout=6))
    async with connect(network, limits=Limits(idle_timeout=6)) as client:
        await trio.testing.wait_all_tasks_blocked()
        autojump_clock.jump(100)
        await trio.sleep(1)
        await client.call(b"")
    assert len(network.connect_times) == 1
