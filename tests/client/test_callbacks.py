"""`submit`, `on_push` and `drain`."""

import pytest
import trio
from client_adapters import on_all_clients
from clients import create_numbered_bodies, get_bodies, get_retained_counts, open_test_client
from raw_peers import NOTIFY, REPLY, open_scripted_server, pack_frame
from trio.testing import wait_all_tasks_blocked

from pipeclient import ConnectionLost, Limits, RemoteError, RequestTimeout, UnknownRequest
from server_stub import BROADCAST, FAIL, SLEEP

pytestmark = on_all_clients


@pytest.mark.parametrize("is_async", [False, True])
async def test_each_result_goes_to_exactly_one_callback(is_async, client, autojump_clock):
    seen = []

    def create_recorder(name):
        async def record_result(result):
            await trio.sleep(0.1)
            seen.append((name, type(result).__name__))

        return (
            record_result if is_async else lambda result: seen.append((name, type(result).__name__))
        )

    callbacks = [create_recorder(name) for name in ("reply", "error", "timeout")]
    await client.submit(b"", *callbacks)
    await client.submit(b"", *callbacks, type=FAIL)
    await client.submit(b"9", *callbacks, type=SLEEP, timeout=1)
    await client.submit(b"9", *callbacks[:2], type=SLEEP, timeout=2)
    await client.drain()
    assert seen == [
        ("reply", "Message"),
        ("error", "RemoteError"),
        ("timeout", "RequestTimeout"),
        ("error", "RequestTimeout"),
    ]
    assert get_retained_counts(client) == (0, 0)


async def test_submit_stores_no_result_for_receive(client):
    request_id = await client.submit(b"", bool)
    with pytest.raises(UnknownRequest):
        await client.receive(request_id)


@pytest.mark.parametrize("name", ["on_reply", "on_error", "on_timeout"])
async def test_non_callable_callback_is_rejected(name, client):
    with pytest.raises(TypeError, match=f"{name} must be a function"):
        await client.submit(b"", **{"on_reply": print, name: "print"})


async def test_callbacks_and_pushes_run_one_at_a_time_in_arrival_order(autojump_clock):
    seen = []

    async def record_result(message):
        await trio.sleep(int(message.body))
        seen.append(message.body)

    async with open_scripted_server(on_push=record_result) as (client, peer):
        first, second = [await client.submit(b"", record_result) for _ in range(2)]
        await peer.arrived()
        await peer.send(
            pack_frame(REPLY, second, b"3"),
            pack_frame(NOTIFY, 0, b"2"),
            pack_frame(REPLY, first, b"1"),
        )
    assert seen == [b"3", b"2", b"1"]


async def test_slow_callback_does_not_delay_replies(client, autojump_clock):
    await client.submit(b"", lambda _: trio.sleep(10))
    await wait_all_tasks_blocked()
    assert (await client.call(b"1", type=SLEEP)).body == b"1"
    assert trio.current_time() == 1


async def test_drain_waits_for_what_callbacks_start(server, autojump_clock):
    visited = []

    async def visit_node(reply):
        await trio.sleep(0.01)
        visited.append(reply.body)
        if len(reply.body) < 6:
            for branch in (b"l", b"r"):
                await client.submit(reply.body + branch, visit_node)

    async with open_test_client(server, limits=Limits(max_in_flight=2)) as client:
        await client.submit(b"", visit_node)
        await client.drain()
        assert len(set(visited)) == len(visited) == 2**7 - 1


async def test_drain_inside_a_callback_is_an_error(server):
    with pytest.raises(RuntimeError, match="inside a callback"):
        async with open_test_client(server) as client:
            await client.submit(b"", lambda _: client.drain())


@pytest.mark.parametrize(
    ("request_type", "error"),
    [(0, ZeroDivisionError), (FAIL, RemoteError), (SLEEP, RequestTimeout)],
)
@pytest.mark.parametrize("keep_callback_running", [0, 100])
async def test_callback_error_or_unhandled_failure_propagates_from_the_block(
    request_type, error, keep_callback_running, server, client_backend, autojump_clock
):
    with pytest.raises(error):
        async with open_test_client(server) as client:
            await client.submit(b"20", print, type=SLEEP)
            await client.submit(b"9", lambda _: 1 / 0, type=request_type, timeout=1)
            await trio.sleep(keep_callback_running)
    if client_backend == "trio":
        assert trio.current_time() <= 1
    else:  # The error is raised on closing, which waits for the first request.
        assert trio.current_time() == max(20, keep_callback_running)


async def test_no_callback_runs_after_cancel(client, autojump_clock):
    seen = []
    await client.submit(b"", lambda _: trio.sleep(1))
    answered = await client.submit(b"", seen.append, seen.append)
    unanswered = await client.submit(b"5", seen.append, seen.append, type=SLEEP)
    await wait_all_tasks_blocked()
    client.cancel(answered)
    client.cancel(unanswered)
    await client.drain()
    assert (seen, trio.current_time()) == ([], 1)


async def test_callback_never_runs_before_submit_returns_its_id(autojump_clock):
    returned, id_was_returned = set(), []

    def on_error(error):
        id_was_returned.append(error.request_id in returned)

    async with open_scripted_server({"max_in_flight": 1}) as (client, _):
        await client.send(b"takes the only slot")
        for _ in range(40):
            returned.add(await client.submit(b"", print, on_error, timeout=0.1))
    assert id_was_returned == [True] * 40


async def test_callback_makes_a_request_while_the_window_is_full(server, autojump_clock):
    seen = []

    async def send_follow_up(reply):
        seen.append(await client.call(reply.body))

    async with open_test_client(server, limits=Limits(max_in_flight=2)) as client:
        for body in create_numbered_bodies(50):
            await client.submit(body, send_follow_up)
    assert get_bodies(seen) == create_numbered_bodies(50)


@pytest.mark.parametrize("limits", [Limits(max_in_flight=4), Limits(max_buffer=5500)])
async def test_callback_backlog_applies_backpressure_to_senders(limits, server, autojump_clock):
    release, seen = trio.Event(), []

    async def on_reply(reply):
        await release.wait()
        seen.append(reply.id)

    async with open_test_client(server, limits=limits) as client:
        submitted = []
        with trio.move_on_after(1):
            for _ in range(100):
                submitted.append(await client.submit(bytes(1000), on_reply))
                await wait_all_tasks_blocked()
        assert len(submitted) == 6
        with pytest.raises(RequestTimeout, match="backlog of callbacks") as caught:
            await client.call(b"", timeout=1)
        assert not caught.value.maybe_ran
        release.set()
        assert (await client.call(b"again")).body == b"again"
    assert seen == submitted


async def test_bulk_call_in_a_callback_bypasses_senders_blocked_by_the_backlog(
    server, autojump_clock
):
    seen = []

    async def on_reply(_):
        await trio.sleep(1)
        seen.extend(await client.call_many([b"inside"] * 3))

    async with open_test_client(server, limits=Limits(max_in_flight=2), timeout=None) as client:
        for _ in range(4):
            await client.submit(b"", on_reply)
            await wait_all_tasks_blocked()
        with trio.fail_after(10):
            async with trio.open_nursery() as nursery:
                for _ in range(20):
                    nursery.start_soon(client.call_many, [b"outside"])
    assert get_bodies(seen) == [b"inside"] * 12


async def test_push_handler_may_make_requests(server):
    seen = []

    async def on_push(push):
        seen.append((push.type, (await client.call(push.body)).body))

    async with open_test_client(server, on_push=on_push) as client:
        await client.call(b"news", type=BROADCAST)
    assert seen == [(BROADCAST, b"news")]


async def test_push_without_a_handler_is_counted_and_dropped(client):
    await client.call(b"news", type=BROADCAST)
    assert client.statistics().dropped_pushes == 1


async def test_push_handler_error_propagates_from_the_block(server):
    with pytest.raises(ZeroDivisionError):
        async with open_test_client(server, on_push=lambda _: 1 / 0) as client:
            await client.call(b"", type=BROADCAST)


async def test_pushes_that_exceed_the_buffer_close_the_connection(autojump_clock):
    options = {"limits": Limits(max_buffer=10_000), "on_push": lambda _: trio.sleep(1)}
    async with open_scripted_server(**options) as (client, peer):
        pending = await client.send(b"")
        await peer.send(pack_frame(NOTIFY, 0, bytes(1000)) * 20)
        with pytest.raises(ConnectionLost, match=r"on_push cannot keep up.*max_buffer"):
            await client.receive(pending)


async def test_consecutive_blocking_callbacks_do_not_stop_reading(client, mock_clock):
    started = trio.Event()

    def block_loop(_):
        started.set()
        mock_clock.jump(0.1)

    for _ in range(200):
        await client.submit(b"", block_loop)
    await started.wait()
    assert (await client.call(b"beside")).body == b"beside"
    assert trio.current_time() < 5


async def test_task_that_outlives_its_callback_may_call_drain(client, autojump_clock):
    async def drain_client():
        await trio.sleep(1)
        await client.drain()
        drained.set()

    drained = trio.Event()
    async with trio.open_nursery() as nursery:
        await client.submit(b"", lambda _: nursery.start_soon(drain_client))
        await drained.wait()
    assert get_retained_counts(client) == (0, 0)
