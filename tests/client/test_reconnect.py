import socket
from itertools import count, pairwise

import pytest
import trio
import trio.testing
from client_adapters import connect, on_all_clients
from clients import create_numbered_bodies, get_bodies
from networks import COUNT, RECORD, create_delay_options, create_recording_server, open_network

from pipeclient import (
    Backoff,
    ConnectFailed,
    ConnectionLost,
    ErrorCode,
    Limits,
    RemoteError,
    RequestTimeout,
)

pytestmark = on_all_clients


@pytest.fixture
def server():
    return create_recording_server()


@pytest.fixture
async def network(server):
    async with open_network(server) as network:
        yield network


def compute_intervals(times):
    return [later - earlier for earlier, later in pairwise(times)]


def create_authenticating_server(tokens):
    def check_token(peer):
        if peer.hello.get("token") not in tokens:
            raise RemoteError(ErrorCode.UNAUTHORIZED, "bad token")

    return create_recording_server(on_connect=check_token)


# Requests during a disconnect.


@pytest.mark.parametrize("failure_mode", ["reset", "end of file"])
async def test_disconnect_fails_written_requests_immediately_without_retry(
    network, server, failure_mode, autojump_clock
):
    async with connect(network) as client:
        ids = [await client.send(body, **create_delay_options(5)) for body in (b"a", b"b")]
        await trio.sleep(1)
        network.disconnect(failure_mode)
        for id in ids:
            with pytest.raises(ConnectionLost) as caught:
                await client.receive(id)
            assert (caught.value.request_id, caught.value.maybe_ran) == (id, True)
        assert trio.current_time() == 1
        assert (await client.call(b"c", type=RECORD)).id > max(ids)
        assert client.statistics().reconnects == 1
    assert server.handled_bodies == [b"a", b"c"]


async def test_idempotent_and_unwritten_requests_go_in_order_to_the_next_connection(
    network, server, autojump_clock
):
    async with connect(network, limits=Limits(max_in_flight=2)) as client:
        await client.send(b"a", idempotent=True, **create_delay_options(2))
        await client.send(b"b", idempotent=True, type=RECORD)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: client.call(b"unwritten", type=RECORD))
            await trio.sleep(1)
            await network.start_outage()
            nursery.start_soon(lambda: client.call(b"later", type=RECORD))
            await trio.sleep(3)
            network.is_reachable = True
    assert server.handled_bodies == [b"a", b"a", b"b", b"unwritten", b"later"]


async def test_an_idempotent_request_that_expires_in_an_outage_may_have_run(
    network, autojump_clock
):
    async with connect(network) as client:
        id = await client.send(b"a", idempotent=True, timeout=3, **create_delay_options(2))
        await trio.sleep(1)
        await network.start_outage()
        with pytest.raises(RequestTimeout) as caught:
            await client.receive(id)
        assert caught.value.maybe_ran
        assert trio.current_time() == 3


async def test_request_that_expires_in_an_outage_reports_the_cause_and_is_never_sent(
    network, server, autojump_clock
):
    async with connect(network) as client:
        await network.start_outage()
        with pytest.raises(RequestTimeout, match="nobody is listening") as caught:
            await client.call(b"expired", type=RECORD, timeout=2)
        assert isinstance(caught.value.__cause__, ConnectFailed)
        assert not caught.value.maybe_ran
        network.is_reachable = True
        await client.call(b"fresh", type=RECORD)
    assert server.handled_bodies == [b"fresh"]


async def test_idempotent_stream_is_retried_only_before_its_first_item(
    network, server, autojump_clock
):
    async with (
        connect(network) as client,
        client.stream(b"s", type=COUNT, idempotent=True) as items,
    ):
        await trio.sleep(0.5)
        network.disconnect()
        assert (await anext(items)).body == b"0"
        network.disconnect()
        with pytest.raises(ConnectionLost):
            await anext(items)
    assert server.handled_bodies == [b"s", b"s"]


async def test_one_way_messages_stay_queued_during_an_outage(network, server, autojump_clock):
    async with connect(network) as client:
        await network.start_outage()
        await client.notify(b"note", type=RECORD)
        await trio.sleep(100)
        network.is_reachable = True
    assert server.handled_bodies == [b"note"]


async def test_closing_is_bounded_when_the_peer_stops_reading(network, autojump_clock):
    network.capacity = 1000
    with pytest.raises(ConnectionLost, match="may have been lost"):
        async with connect(network, timeout=5) as client:
            network.disconnect("silence")
            await client.notify(bytes(10_000))
    assert trio.current_time() == pytest.approx(5, abs=0.01)


# Connection attempts.


async def test_backoff_doubles_with_jitter_up_to_its_maximum(network, autojump_clock):
    network.is_reachable = False
    async with connect(network, lazy=True, reconnect=Backoff(first=1, longest=8)):
        await trio.sleep(100)
    delays = compute_intervals(network.connect_times)
    for delay, max_delay in zip(delays[:6], [1, 2, 4, 8, 8, 8], strict=True):
        assert max_delay / 2 <= delay <= max_delay
    assert len(set(delays)) == len(delays)


async def test_backoff_resets_after_a_reply(network, autojump_clock):
    network.is_reachable = False
    async with connect(network, lazy=True, reconnect=Backoff(first=1, longest=64)) as client:
        await trio.sleep(200)
        network.is_reachable = True
        await client.call(b"", timeout=None)
        network.disconnect()
        await client.call(b"", idempotent=True)
    assert compute_intervals(network.connect_times)[-1] <= 1


async def test_a_proxy_that_accepts_and_closes_does_not_reset_the_backoff(autojump_clock):
    connect_times = []

    async def accept_and_close():
        connect_times.append(trio.current_time())
        local_stream, remote_stream = trio.testing.memory_stream_pair()
        await remote_stream.send_eof()
        return local_stream

    async with connect(accept_and_close, lazy=True, reconnect=Backoff(first=1, longest=8)):
        await trio.sleep(50)
    assert min(compute_intervals(connect_times)[3:]) >= 4


@pytest.mark.parametrize("options", [{"first": 0}, {"first": -1}, {"longest": float("inf")}])
def test_invalid_backoff_is_rejected(options):
    with pytest.raises(ValueError, match=r"zero or more|without a pause"):
        Backoff(**options)


async def test_concurrent_callers_share_one_connection_attempt(network, autojump_clock):
    async with connect(network) as client:
        network.disconnect()
        await trio.sleep(0.001)
        async with trio.open_nursery() as nursery:
            for _ in range(100):
                nursery.start_soon(client.call, b"")
    assert len(network.connect_times) == 2


async def test_disconnect_is_permanent_without_reconnect(network, autojump_clock):
    async with connect(network, reconnect=None) as client:
        network.disconnect()
        await trio.sleep(100)
        with pytest.raises(ConnectionLost) as caught:
            await client.call(b"")
        assert not caught.value.maybe_ran
        with pytest.raises(ConnectionLost):
            await client.wait_connected()
        assert client.statistics().state == "closed"
    assert len(network.connect_times) == 1


async def test_a_first_failure_raises_unless_the_client_is_lazy(network, autojump_clock):
    network.is_reachable = False
    with pytest.raises(ConnectFailed, match="nobody is listening"):
        async with connect(network):
            pass
    async with connect(network, lazy=True) as client:
        assert client.statistics().state == "connecting"
        with trio.move_on_after(20):
            await client.wait_connected()
        assert client.statistics().state == "reconnecting"
        network.is_reachable = True
        await client.wait_connected()
        assert (client.statistics().state, client.statistics().reconnects) == ("connected", 0)


async def test_without_wait_for_ready_requests_fail_immediately_while_the_server_is_down(
    network, autojump_clock
):
    async with connect(network, wait_for_ready=False) as client:
        network.disconnect()
        await trio.sleep(0.001)
        await client.call(b"a drop alone does not say that it is down")
        await network.start_outage()
        await trio.sleep(1)
        before = trio.current_time()
        with pytest.raises(ConnectFailed, match="nobody is listening") as caught:
            await client.call(b"")
        assert (caught.value.maybe_ran, trio.current_time()) == (False, before)
        network.is_reachable = True
        await client.wait_connected()
        await client.call(b"")


@pytest.mark.parametrize(
    "step", ["the connection attempt", "the hello function", "HELLO", "on_connect"]
)
async def test_connect_timeout_covers_each_step_and_names_it(
    network, server, step, client_backend, autojump_clock
):
    network.latency = 100 if step == "HELLO" else 0
    options = {
        "the hello function": {"hello": trio.sleep_forever},
        "on_connect": {"on_connect": lambda handle: handle.call(b"", **create_delay_options(9))},
    }
    address = trio.sleep_forever if step == "the connection attempt" else network
    with pytest.raises(ConnectFailed, match=f"{step} timed out after 3 s"):
        async with connect(address, connect_timeout=3, **options.get(step, {})):
            pass
    assert trio.current_time() == 3
    if client_backend != "trio":  # A trio stream is closed on a thread of its own.
        await trio.testing.wait_all_tasks_blocked()
    assert all(connection.streams[0].closed for connection in network.connections)


async def test_hostname_is_resolved_for_each_connection_attempt():
    class Resolver:
        async def getaddrinfo(self, host, *_):
            assert host == b"service.test"
            return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", ports.pop(0)))]

    old, new = create_recording_server(b"old"), create_recording_server(b"new")
    async with old.listen() as first, new.listen() as second:
        ports = [int(address.rpartition(":")[2]) for address in (first, second)]
        trio.socket.set_custom_hostname_resolver(Resolver())
        async with connect("service.test:1") as client:
            assert (await client.call(b"", type=RECORD)).body == b"old"
            old.peers[0].close()
            assert (await client.call(b"", type=RECORD, idempotent=True)).body == b"new"


# Handshake.


async def test_on_connect_finishes_before_other_requests_on_each_connection(
    network, server, autojump_clock
):
    async def authenticate(handle):
        await trio.sleep(1)
        await handle.call(b"log in", **create_delay_options(1))
        await handle.notify(b"subscribe", type=RECORD)

    async with connect(network, lazy=True, on_connect=authenticate) as client:
        await client.call(b"a", type=RECORD)
        network.disconnect()
        await trio.sleep(0.5)
        await client.call(b"b", type=RECORD)
    assert server.handled_bodies == [b"log in", b"subscribe", b"a", b"log in", b"subscribe", b"b"]


async def test_the_handle_of_on_connect_ends_with_its_connection(network, autojump_clock):
    handles = []
    async with connect(network, on_connect=handles.append) as client:
        assert (await handles[0].call(b"x")).body == b"x"
        network.disconnect()
        await client.call(b"", idempotent=True)
        with pytest.raises(ConnectionLost):
            await handles[0].call(b"", idempotent=True)
        assert (await handles[1].call(b"y")).body == b"y"


async def test_disconnect_during_on_connect_restarts_it(network, server, autojump_clock):
    async with connect(
        network,
        lazy=True,
        on_connect=lambda handle: handle.call(b"log in", **create_delay_options(2)),
    ) as client:
        await client.send(b"a", type=RECORD)
        await trio.sleep(1)
        network.disconnect()
    assert server.handled_bodies == [b"log in", b"log in", b"a"]


async def test_an_error_in_on_connect_fails_the_connection(network, autojump_clock):
    with pytest.raises(ConnectFailed) as caught:
        async with connect(network, on_connect=lambda handle: 1 / 0):
            pass
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


async def test_hello_function_is_called_for_each_connection(network, server, autojump_clock):
    tokens = count()
    async with connect(network, hello=lambda: {"token": str(next(tokens))}) as client:
        network.disconnect()
        await client.call(b"", idempotent=True)
        assert [peer.hello for peer in server.peers] == [{"token": "1"}]


# Rejections.


async def test_rejection_fails_waiting_requests_and_only_a_later_request_reconnects(
    network, autojump_clock
):
    tokens = {"secret"}
    network.server = create_authenticating_server(tokens)
    async with connect(network, hello={"token": "secret"}, reconnect=Backoff(1, 1)) as client:
        tokens.clear()
        network.disconnect()
        await trio.sleep(0.001)
        for _ in range(2):
            with pytest.raises(ConnectFailed, match="UNAUTHORIZED: bad token") as caught:
                await client.call(b"")
            assert not caught.value.maybe_ran
        assert 1 <= trio.current_time() <= 2
        await trio.sleep(100)
        assert len(network.connect_times) == 3
        tokens.add("secret")
        await client.call(b"")


async def test_wait_connected_reconnects_after_a_rejection(network, autojump_clock):
    tokens = set()
    network.server = create_authenticating_server(tokens)
    async with connect(network, lazy=True, hello={"token": "secret"}) as client:
        for _ in range(2):
            with pytest.raises(ConnectFailed) as caught:
                await client.wait_connected()
            assert caught.value.__cause__.code == ErrorCode.UNAUTHORIZED
        tokens.add("secret")
        await client.wait_connected()
    assert len(network.connect_times) == 3


async def test_crash_in_the_server_on_connect_is_transient_and_not_a_rejection(
    network, autojump_clock
):
    failures = [OSError("the database of tokens is down")]

    def look_up_token(peer):
        if failures:
            raise failures.pop()

    network.server = create_recording_server(on_connect=look_up_token)
    async with connect(network, lazy=True) as client:
        assert (await client.call(b"x")).body == b"x"


async def test_ids_are_not_reused_on_a_new_connection(server, autojump_clock):
    ids = []
    async with open_network(server) as network, connect(network) as client:
        for body in create_numbered_bodies(3):
            ids.append(await client.send(body))
            await client.drain()
            network.disconnect()
            await trio.sleep(1)
        assert client.statistics().reconnects == len(set(ids)) == 3
        assert get_bodies(
            [await client.receive(request_id) for request_id in ids]
        ) == create_numbered_bodies(3)


async def test_callers_during_an_outage_do_not_shorten_the_backoff(server, autojump_clock):
    backoff = Backoff(first=10, longest=10)
    async with open_network(server) as network, connect(network, reconnect=backoff) as client:
        await network.start_outage()
        for body in create_numbered_bodies(40):
            await client.send(body)
            await trio.sleep(0.1)
        assert len(network.connect_times) == 1
        network.is_reachable = True
        await client.drain()
        assert len(network.connect_times) == 2
