import contextlib
import contextvars
import logging
import threading
from typing import Literal

import pytest
import trio
from client_adapters import connect, connect_pool, on_all_clients
from trio.testing import wait_all_tasks_blocked

import pipeclient
import server_stub
from pipeclient import Limits, Observer, PipeError
from pipeclient.layouts import MODBUS_TCP
from pipeclient.observer import status_of
from pipeclient.typed import Method
from server_stub import ECHO, FAIL, SHA256, SLEEP, in_memory

pytestmark = on_all_clients

CRASH, COUNT, HEADERS, TYPED, UNKNOWN = range(100, 105)
tenant = contextvars.ContextVar("tenant", default="nobody")


class Recorder(Observer):
    def __init__(self):
        self.connections, self.started, self.ended = [], [], []

    def connected(self, address):
        self.connections.append("connected")

    def disconnected(self, address, error):
        self.connections.append(status_of(error))

    def request_started(self, request):
        self.started.append(request)

    def request_ended(self, request, outcome, duration):
        self.ended.append((request, outcome, duration))

    def get_statuses(self):
        """Return each request's status, in start order. Each must have ended exactly once."""
        results_by_request = {request: result for request, result, _ in self.ended}
        assert len(self.started) == len(results_by_request) == len(self.ended)
        return [status_of(results_by_request[request]) for request in self.started]


def create_server(observer=None):
    server = server_stub.reference(observer=observer, limits=Limits(max_frame=4096))

    @server.route(CRASH)
    async def raise_error(request):
        raise KeyError

    @server.route(COUNT)
    async def stream_items(request):
        for _ in range(int(request.body)):
            yield b"item"

    @server.route(HEADERS)
    async def echo_headers(request):
        return pipeclient.Message(tenant.get().encode(), headers=request.headers)

    server.method(Method(TYPED, Literal["on", "off"], int, codec="json"))(max)
    return server


@contextlib.asynccontextmanager
async def open_observed_client(client_observer=None, server_observer=None):
    async with in_memory(create_server(server_observer)) as open_stream:
        async with connect(open_stream, observer=client_observer) as client:
            yield client
        await wait_all_tasks_blocked()


async def cancel_by_id(client):
    id = await client.send(b"9", type=SLEEP)
    await wait_all_tasks_blocked()
    client.cancel(id)
    client.cancel(id)


async def cancel_caller(client):
    with trio.move_on_after(1):
        await client.call(b"9", type=SLEEP)


async def read_stream(client):
    async with client.stream(b"3", type=COUNT) as items:
        assert len([item async for item in items]) == 3


async def exit_stream_early(client):
    async with client.stream(b"1000000000", type=COUNT) as items:
        await anext(items)


async def exit_map_early(client):
    async with client.map([b"0", b"9"], type=SLEEP) as results:
        await anext(results)


SCENARIOS = {
    "reply": (lambda client: client.call(b""), ["OK"], ["OK"]),
    "never received": (lambda client: client.send(b""), ["OK"], ["OK"]),
    "callback": (lambda client: client.submit(b"", id), ["OK"], ["OK"]),
    "bulk": (lambda client: client.call_many([b""] * 40), ["OK"] * 40, ["OK"] * 40),
    "one way": (lambda client: client.notify(b""), ["OK"], ["OK"]),
    "one way fails": (lambda client: client.notify(b"", type=FAIL), ["OK"], ["1000"]),
    "refusal": (lambda client: client.call(b"", type=FAIL), ["1000"], ["1000"]),
    "crash": (lambda client: client.call(b"", type=CRASH), ["INTERNAL"], ["INTERNAL"]),
    "no route": (lambda client: client.call(b"", type=UNKNOWN), ["UNKNOWN_TYPE"], ["UNKNOWN_TYPE"]),
    "too large": (lambda client: client.call(bytes(5000)), ["MessageTooLarge"], []),
    "cancelled by id": (cancel_by_id, ["RequestCancelled"], ["CANCELLED"]),
    "caller cancelled": (cancel_caller, ["RequestCancelled"], ["CANCELLED"]),
    "stream": (read_stream, ["OK"], ["OK"]),
    "stream left": (exit_stream_early, ["RequestCancelled"], ["CANCELLED"]),
    "map left": (exit_map_early, ["OK", "RequestCancelled"], ["OK", "CANCELLED"]),
}


@pytest.mark.parametrize(
    ("run_scenario", "client_statuses", "server_statuses"), SCENARIOS.values(), ids=SCENARIOS
)
async def test_each_request_ends_once_at_the_client_and_at_the_server(
    run_scenario, client_statuses, server_statuses, autojump_clock
):
    client_observer, server_observer = Recorder(), Recorder()
    async with open_observed_client(client_observer, server_observer) as client:
        with contextlib.suppress(PipeError):
            await run_scenario(client)
    assert (client_observer.get_statuses(), server_observer.get_statuses()) == (
        client_statuses,
        server_statuses,
    )
    assert client_observer.connections == server_observer.connections == ["connected", "OK"]


async def test_timeout_ends_once_and_reports_its_duration(autojump_clock):
    client_observer, server_observer = Recorder(), Recorder()
    async with open_observed_client(client_observer, server_observer) as client:
        with pytest.raises(pipeclient.RequestTimeout) as caught:
            await client.call(b"9", type=SLEEP, timeout=2)
    [(request, result, duration)] = client_observer.ended
    assert (request.side, request.id, request.type) == ("client", 1, SLEEP)
    assert (result, duration) == (caught.value, pytest.approx(2, abs=0.1))
    assert server_observer.get_statuses() in (["DEADLINE"], ["CANCELLED"])


async def test_retried_request_starts_and_ends_once(autojump_clock):
    client_observer, server_observer, streams = Recorder(), Recorder(), []

    def create_stream_pair():
        streams.extend(trio.testing.memory_stream_pair())
        return streams[-2:]

    async with (
        in_memory(create_server(server_observer), create_stream_pair) as open_stream,
        connect(open_stream, observer=client_observer) as client,
    ):
        for idempotent in (True, False):
            await client.send(b"5", type=SLEEP, idempotent=idempotent)
        await wait_all_tasks_blocked()
        await streams[1].aclose()
    assert client_observer.get_statuses() == ["OK", "ConnectionLost"]
    assert server_observer.get_statuses() == ["CANCELLED", "CANCELLED", "OK"]
    assert client_observer.connections == ["connected", "ConnectionLost", "connected", "OK"]


async def test_requests_that_never_had_a_connection_end_with_the_client():
    client_observer = Recorder()
    with contextlib.suppress(KeyError):
        async with connect(trio.sleep_forever, lazy=True, observer=client_observer) as client:
            await client.send(b"")
            await client.notify(b"")
            raise KeyError
    assert client_observer.get_statuses() == ["ClientClosed"] * 2
    assert client_observer.connections == []


async def test_in_flight_requests_end_when_the_server_stops():
    server_observer, running, release = Recorder(), trio.Event(), threading.Event()
    server = server_stub.reference(observer=server_observer, grace=0)

    @server.route(100)
    def block_until_released(request):
        trio.from_thread.run_sync(running.set, trio_token=token)
        release.wait()

    token = trio.lowlevel.current_trio_token()
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(release.set)
        async with trio.open_nursery() as nursery, server.listen() as address:

            @nursery.start_soon
            async def _():
                async with connect(address, reconnect=None) as client:
                    await client.send(b"99", type=SLEEP)
                    await client.call_many([b"", b""], True, type=100)

            await running.wait()
        assert server_observer.get_statuses() == ["CANCELLED"] * 3


@pytest.mark.parametrize(("scheme", "layout"), [("udp", None), ("tcp", MODBUS_TCP)])
async def test_datagrams_and_layouts_are_observed_too(scheme, layout):
    client_observer, server_observer = Recorder(), Recorder()
    async with (
        server_stub.reference(observer=server_observer, layout=layout).listen(
            f"{scheme}://:0"
        ) as address,
        connect_pool([address], observer=client_observer, layout=layout) as pool,
    ):
        await pool.call(b"x", type=SHA256)
    assert client_observer.get_statuses() == server_observer.get_statuses() == ["OK"]
    assert client_observer.started[0].address == address
    assert len(client_observer.connections) == len(server_observer.connections) == 2


async def test_context_propagates_from_the_caller_through_headers_to_one_handler():
    class TenantObserver(Observer):
        def request_started(self, request):
            if request.side == "client" and tenant.get() != "nobody":
                request.headers["tenant"] = tenant.get()
            elif "tenant" in request.headers:
                tenant.set(request.headers["tenant"])

    async with open_observed_client(TenantObserver(), TenantObserver()) as client:
        caller_headers, before = {"own": "1"}, tenant.set("acme")
        replies = [await client.call(b"", type=HEADERS, headers=caller_headers)]
        replies += await client.call_many([b""], type=HEADERS)
        tenant.reset(before)
        replies += [await client.call(b"", type=HEADERS)]
    assert [reply.body for reply in replies] == [b"acme", b"acme", b"nobody"]
    assert (caller_headers, replies[0].headers) == ({"own": "1"}, {"own": "1", "tenant": "acme"})


async def test_observer_exception_is_logged_and_affects_no_request(caplog):
    class RaisingObserver(Observer):
        def connected(self, *_):
            raise KeyError

        disconnected = request_started = request_ended = connected

    async with open_observed_client(RaisingObserver(), RaisingObserver()) as client:
        assert (await client.call(b"x")).body == b"x"
    assert caplog.messages == ["an observer failed"] * 8


@pytest.mark.parametrize("added", [5, "x" * 70_000, "x" * 5000], ids=["int", "huge", "over frame"])
async def test_unencodable_header_is_omitted(added, caplog):
    class InvalidHeaderObserver(Observer):
        def request_started(self, request):
            request.headers["added"] = added

    async with open_observed_client(InvalidHeaderObserver()) as client:
        reply = await client.call(b"", type=HEADERS, headers={"own": "1"})
    assert reply.headers == {"own": "1"}
    assert "an observer added" in caplog.text


def test_async_event_method_is_rejected():
    with pytest.raises(TypeError, match="request_ended must be synchronous"):

        class AsyncObserver(Observer):
            async def request_ended(self, request, outcome, duration): ...


@pytest.mark.parametrize("invalid_observer", [Recorder, print])
async def test_only_an_instance_of_observer_is_accepted(invalid_observer):
    with pytest.raises(TypeError, match="Observer"):
        server_stub.Server(observer=invalid_observer)
    with pytest.raises(TypeError, match="Observer"):
        async with connect(trio.sleep_forever, lazy=True, observer=invalid_observer):
            pass


async def test_logs_contain_no_bodies_or_headers(caplog):
    class InvalidHeaderObserver(Observer):
        def request_started(self, request):
            request.headers["token"] = body

    caplog.set_level(logging.DEBUG)
    body, headers = b'"hunter2"', {"token": "hunter2"}
    async with open_observed_client(InvalidHeaderObserver(), InvalidHeaderObserver()) as client:
        for type in (ECHO, CRASH, UNKNOWN, TYPED):
            await client.notify(body, type=type, headers=headers)
            await client.send(body, type=type, headers=headers)
    async with open_observed_client() as client:
        await client.send(body, type=TYPED)
    assert "BAD_REQUEST" in caplog.text
    assert "hunter2" not in caplog.text
