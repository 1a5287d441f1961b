"""Exiting a client's block: normally, by an exception, or by cancellation."""

from contextlib import AsyncExitStack
from operator import methodcaller

import pytest
import trio
from client_adapters import connect, on_all_clients
from clients import create_numbered_bodies, get_bodies, open_test_client
from raw_peers import GOAWAY, NOTIFY, open_scripted_server
from trio.testing import lockstep_stream_pair, wait_all_tasks_blocked

from pipeclient import ClientClosed, ConnectionLost
from server_stub import FAIL, SLEEP

pytestmark = on_all_clients

RECORD = 100


@pytest.fixture
def recorded(server):
    seen = []

    @server.route(RECORD)
    async def record_body(request):
        seen.append(request.body)

    return seen


async def test_exit_waits_for_requests_and_their_callbacks(server, autojump_clock):
    replies = []
    async with open_test_client(server) as client:
        await client.submit(b"2", replies.append, type=SLEEP)
        stored_id = await client.send(b"3", type=SLEEP)
    assert trio.current_time() == 3
    assert get_bodies([*replies, await client.receive(stored_id)]) == [b"2", b"3"]
    assert client.statistics().state == "closed"


async def test_exit_delivers_every_one_way_message(recorded, server, caplog):
    messages = [body * 200 for body in create_numbered_bodies(5000)]
    async with server.listen("127.0.0.1:0") as address, connect(address) as client:
        for body in messages:
            await client.notify(body, type=RECORD)
    assert recorded == messages
    assert not caplog.records


async def test_goaway_is_the_last_frame(autojump_clock):
    with pytest.raises(ConnectionLost, match="1 unconfirmed"):
        async with open_scripted_server() as (client, peer):
            await client.notify(b"last words")
    assert [frame.kind for frame in await peer.arrived()] == [NOTIFY, GOAWAY]


@pytest.mark.parametrize(("timeout", "limit"), [(5, 5), (None, 30)])
async def test_close_is_bounded_when_the_peer_stops_reading(timeout, limit, autojump_clock):
    with pytest.raises(ConnectionLost, match="3 one-way messages may have been lost"):
        async with open_scripted_server(pair=lockstep_stream_pair, timeout=timeout) as (client, _):
            for body in create_numbered_bodies(3):
                await client.notify(body)
                await wait_all_tasks_blocked()
    assert trio.current_time() == pytest.approx(limit, abs=0.01)


async def test_delivered_one_way_message_is_not_reported_unsent(recorded, server, autojump_clock):
    async with open_test_client(server, timeout=5) as client:
        await client.notify(b"note", type=RECORD)
        slow_id = await client.send(b"100", type=SLEEP, timeout=None)
    assert recorded == [b"note"]
    with pytest.raises(ClientClosed) as caught:
        await client.receive(slow_id)
    assert caught.value.maybe_ran


async def test_submit_pending_at_close_still_completes(server, autojump_clock):
    errors = []
    async with open_test_client(server, timeout=5) as client:
        await client.submit(b"100", print, errors.append, type=SLEEP, timeout=None)
    assert [type(error) for error in errors] == [ClientClosed]


async def test_timeout_of_the_last_request_reaches_its_callback(autojump_clock):
    timeouts = []
    async with open_scripted_server(timeout=5) as (client, _):
        request_id = await client.submit(b"", print, on_timeout=timeouts.append)
    assert [error.request_id for error in timeouts] == [request_id]


async def test_unreceived_failures_are_logged(server, caplog):
    async with open_test_client(server) as client:
        await client.send(b"out of stock", type=FAIL)
    assert "never received" in caplog.text
    assert "RemoteError 1000" in caplog.text
    assert "out of stock" not in caplog.text  # A server's error message may quote the request body.


async def test_one_way_messages_possibly_lost_in_a_disconnect_are_logged(caplog, autojump_clock):
    with pytest.raises(ConnectionLost, match="1 unconfirmed"):
        async with open_scripted_server() as (client, peer):
            await client.notify(b"")
            await peer.read()
            await peer.stream.aclose()
            await wait_all_tasks_blocked()
    assert "may have been lost" in caplog.text


PENDING_WORK = {
    "idle": lambda client, stack: wait_all_tasks_blocked(),
    "send": lambda client, stack: client.send(b""),
    "notify": lambda client, stack: client.notify(b""),
    "submit": lambda client, stack: client.submit(b"", print),
    "callback": lambda client, stack: client.submit(
        b"", print, lambda _: client.call(b""), timeout=0
    ),
    "map": lambda client, stack: stack.enter_async_context(client.map(create_numbered_bodies(100))),
    "stream": lambda client, stack: stack.enter_async_context(client.stream(b"")),
}


@pytest.mark.parametrize("pending_work", PENDING_WORK)
@pytest.mark.parametrize(
    "create_error", [KeyError, SystemExit, lambda: ExceptionGroup("mine", [KeyError()])]
)
async def test_exception_propagates_from_the_block_unchanged(
    pending_work, create_error, autojump_clock
):
    error = create_error()
    with pytest.raises(type(error)) as caught:
        async with open_scripted_server() as (client, _), AsyncExitStack() as stack:
            await PENDING_WORK[pending_work](client, stack)
            await wait_all_tasks_blocked()
            raise error
    # trio's cancel scopes copy an exception group as it propagates.
    assert caught.value is error or caught.value.exceptions == error.exceptions
    assert caught.value.__context__ is None
    assert trio.current_time() == 0


@pytest.mark.parametrize("pending_work", PENDING_WORK)
async def test_cancelling_the_block_raises_nothing(pending_work, autojump_clock):
    with trio.move_on_after(1) as scope:
        async with open_scripted_server() as (client, _), AsyncExitStack() as stack:
            await PENDING_WORK[pending_work](client, stack)
            await trio.sleep_forever()
    assert scope.cancelled_caught
    assert trio.current_time() == 1


async def test_cancelling_the_close_ends_it_immediately(autojump_clock):
    with trio.move_on_after(1) as scope:
        async with open_scripted_server() as (client, _):
            await client.submit(b"", print)
    assert scope.cancelled_caught
    assert trio.current_time() == 1


async def read_map(client):
    async with client.map(create_numbered_bodies(100)) as results:
        async for _ in results:
            pass


async def read_stream(client):
    async with client.stream(b"") as items:
        await anext(items)


async def send_and_receive(client):
    await client.receive(await client.send(b""))


WAITING_OPERATIONS = [
    lambda client: client.call(b""),
    lambda client: client.call_many(create_numbered_bodies(100)),
    send_and_receive,
    read_map,
    read_stream,
]


@pytest.mark.parametrize("window", [1, 100])
async def test_tasks_that_outlive_the_block_get_client_closed(window, nursery, autojump_clock):
    ended = []

    async def run_past_close(operation):
        with pytest.raises(ClientClosed):
            await operation(client)
        ended.append(operation)

    with pytest.raises(KeyError):
        async with open_scripted_server({"max_in_flight": window}) as (client, _):
            for operation in WAITING_OPERATIONS:
                nursery.start_soon(run_past_close, operation)
            await wait_all_tasks_blocked()
            raise KeyError
    await wait_all_tasks_blocked()
    assert set(ended) == set(WAITING_OPERATIONS)


async def test_closed_client_rejects_every_operation(server):
    async with open_test_client(server) as client:
        pass
    other_operations = [lambda client: client.notify(b""), lambda client: client.submit(b"", print)]
    for operation in [*WAITING_OPERATIONS, *other_operations, methodcaller("wait_connected")]:
        with pytest.raises(ClientClosed, match="the client is closed"):
            await operation(client)
