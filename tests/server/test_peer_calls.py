"""Calls from the server to the client."""

import asyncio

import pytest
import trio
from client_adapters import connect, exempt, on_all_clients, trio_only
from clients import expect_remote_error, get_bodies, open_test_client
from timeouts import wait_until

import pipeclient
import server_stub
from pipeclient import ErrorCode, Message, RemoteError
from pipeclient.client.peer_requests import MAX_RUNNING_HANDLERS
from pipeclient.typed import Method
from server_stub import in_memory

pytestmark = on_all_clients


class Declined(RemoteError):
    pass


CONFIRM = Method("confirm", int, int, errors={1001: Declined})


def create_server(**options):
    server = server_stub.reference(**options)

    @server.route("ask", order="none")
    async def ask_client(request):
        timeout = float(request.headers.get("timeout", 30))
        try:
            return await request.peer.call(request.body, type="question", timeout=timeout)
        except RemoteError as error:
            return f"{error.code} {error.message} {error.details}".encode()
        except pipeclient.PipeError as error:
            return type(error).__name__.encode()

    return server


@pytest.fixture
def server():
    return create_server()


async def ask(client, body=b"", **options):
    return (await client.call(body, type="ask", **options)).body


async def test_both_handler_kinds_call_and_invoke(server):
    def answer_request(message):
        if message.type == "confirm":
            if CONFIRM.decode_request(message) < 0:
                raise RemoteError(1001, "declined", [1])
            return message.body
        return Message(message.body * 2, headers={"seen": message.headers["sent"]})

    @server.route("async")
    async def ask_on_loop(request):
        assert await request.peer.invoke(CONFIRM, 5) == 5
        with pytest.raises(Declined):
            await request.peer.invoke(CONFIRM, -1)
        return await request.peer.call(request.body, type=9, headers={"sent": "yes"})

    @server.route("thread")
    def ask_on_thread(request):
        assert request.peer.invoke(CONFIRM, 5) == 5
        with pytest.raises(Declined):
            request.peer.blocking.invoke(CONFIRM, -1)
        return request.peer.call(request.body, type=9, headers={"sent": "yes"})

    async with open_test_client(server, on_request=answer_request) as client:
        for type in "async", "thread":
            reply = await client.call(b"ab", type=type)
            assert (reply.body, reply.type, reply.headers) == (b"abab", 9, {"seen": "yes"})


async def test_failures_of_on_request_reach_the_server(server, caplog):
    def answer_request(message):
        if message.body == b"refuse":
            raise RemoteError(1001, "no", {"a": 1})
        return {b"none": None, b"text": "text", b"large": bytes(2**24)}[message.body]

    async with open_test_client(server, on_request=answer_request) as client:
        assert await ask(client, b"refuse") == b"1001 no {'a': 1}"
        assert await ask(client, b"large") == b"MessageTooLarge"
        for body in b"secret", b"text":
            reply = await ask(client, body)
            assert reply.startswith(b"%d " % ErrorCode.INTERNAL) and body not in reply
        assert await ask(client, b"none") == b""
    assert "KeyError" in caplog.text


async def test_client_without_on_request_is_unknown_type(client):
    reply = await ask(client)
    assert reply.startswith(b"%d " % ErrorCode.UNKNOWN_TYPE) and b"on_request" in reply


async def test_handlers_run_concurrently_within_a_bound(server, autojump_clock):
    async def answer_later(message):
        await trio.sleep(1)
        return message.body

    async def check_answer(body):
        assert await ask(client, body) == body

    async with open_test_client(server, on_request=answer_later) as client:
        for count, duration in (MAX_RUNNING_HANDLERS, 1), (MAX_RUNNING_HANDLERS + 1, 2):
            start_time = trio.current_time()
            async with trio.open_nursery() as nursery:
                for index in range(count):
                    nursery.start_soon(check_answer, b"%d" % index)
            assert trio.current_time() - start_time == pytest.approx(duration, abs=0.1)


async def test_calls_wait_for_the_limits_of_the_client(server):
    limits, bodies = pipeclient.Limits(max_in_flight=2), [b"%d" % index for index in range(20)]
    async with open_test_client(server, limits=limits, on_request=lambda m: m.body) as client:
        assert get_bodies(await client.call_many(bodies, type="ask")) == bodies


async def test_on_request_makes_calls(server):
    async def answer_with_call(message):
        return await client.call(message.body + b"!")

    async with open_test_client(server, on_request=answer_with_call) as client:
        assert await ask(client, b"a") == b"a!"


@exempt("blocking", reason="a thread cannot be cancelled")
@pytest.mark.parametrize("cause", ["timeout", "cancellation", "outage"])
async def test_on_request_is_cancelled_with_its_call(cause, server, autojump_clock):
    async def wait_forever(message):
        try:
            await trio.sleep_forever()
        finally:
            end_times.append(trio.current_time() - start_time)

    end_times = []
    async with open_test_client(server, on_request=wait_forever) as client:
        start_time = trio.current_time()
        id = await client.send(b"", type="ask", headers={"timeout": "2"})
        if cause == "timeout":
            assert (await client.receive(id)).body == b"RequestTimeout"
        else:
            await trio.sleep(1)
            client.cancel(id) if cause == "cancellation" else server.peers[0].close()
        await trio.sleep(0.5)
        assert end_times == [pytest.approx(2 if cause == "timeout" else 1, abs=0.01)]


async def test_answer_never_goes_to_a_later_connection(server, autojump_clock):
    async def answer_later(message):
        with trio.CancelScope(shield=True):
            await trio.sleep(float(message.body))
        return message.body

    async with open_test_client(server, on_request=answer_later) as client:
        id = await client.send(b"5", type="ask")
        await trio.sleep(1)
        server.peers[0].close()
        with pytest.raises(pipeclient.PipeError):
            await client.receive(id)
        assert await ask(client, b"10") == b"10"  # It has the same ID on the new connection.


async def test_on_request_makes_calls_during_on_connect(server, autojump_clock):
    async def answer_with_call(message):
        return await clients[0].call(b"proof")

    async def log_in(bound):
        proofs.append(await ask(bound))

    async def skip_first_login(bound):
        if clients:
            await log_in(bound)

    clients, proofs = [], []
    options = {"on_connect": skip_first_login, "on_request": answer_with_call}
    async with open_test_client(server, **options) as client:
        clients.append(client)
        server.peers[0].close()
        await trio.sleep(5)
        assert proofs == [b"proof"]
    options = {"on_connect": log_in, "on_request": lambda message: b"first"}
    async with open_test_client(server, **options):
        assert proofs == [b"proof", b"first"]


async def test_call_in_the_on_connect_of_the_server_raises():
    async def call_too_early(peer):
        with pytest.raises(RuntimeError, match="on_connect"):
            await peer.call(b"")
        return "raised"

    server = create_server(on_connect=call_too_early)
    async with open_test_client(server, on_request=lambda message: b""):
        assert server.peers[0].state == "raised"


@pytest.mark.parametrize("body_size", [0, 3000])
async def test_answer_passes_a_backlog_of_one_way_messages(body_size, autojump_clock):
    server = create_server(limits=pipeclient.Limits(max_in_flight=8, max_buffer=8192))

    @server.route("note")
    async def ask_later(request):
        await trio.sleep(0.1)
        answers.append((await request.peer.call(b"%d" % len(answers), timeout=1)).body)

    answers = []
    async with open_test_client(server, on_request=lambda message: message.body) as client:
        for _ in range(40):
            await client.notify(bytes(body_size), type="note")
        await client.call(b"")
    assert answers == [b"%d" % index for index in range(40)]


async def test_close_delivers_one_way_messages_that_wait_for_credit(autojump_clock):
    server, bodies = create_server(limits=pipeclient.Limits(max_in_flight=4)), []

    @server.route("note")
    async def record_later(request):
        await trio.sleep(0.01)
        bodies.append(request.body)

    async with in_memory(server) as address:
        async with connect(address, on_request=lambda message: b"") as client:
            for _ in range(50):
                await client.notify(b"a", type="note")
                await client.notify(b"b", type="missing")
        await trio.sleep(5)
    assert bodies == [b"a"] * 50


async def test_close_waits_for_an_answer_and_fails_later_calls(server, autojump_clock):
    async def answer_later(message):
        events.append("asked")
        await trio.sleep(1)
        return b"answer"

    @server.route("note")
    async def ask_twice(request):
        events.append((await request.peer.call(b"")).body)
        await trio.sleep(1)
        with pytest.raises(pipeclient.ConnectionLost):
            await request.peer.call(b"")
        events.append("lost")

    events = []
    async with in_memory(server) as address:
        async with connect(address, on_request=answer_later) as client:
            await client.notify(b"", type="note")
            await wait_until(lambda: events)
        await trio.sleep(5)
    assert events == ["asked", b"answer", "lost"]


async def test_call_works_during_a_graceful_close_by_the_server(server, autojump_clock):
    @server.route("drain")
    async def ask_while_draining(request):
        request.peer.close(graceful=True)
        await trio.sleep(1)
        return await request.peer.call(b"a")

    async with open_test_client(server, on_request=lambda message: message.body) as client:
        assert (await client.call(b"", type="drain")).body == b"a"


async def test_uncaught_error_of_the_client_is_not_forwarded(server):
    def refuse_request(message):
        raise RemoteError(ErrorCode.UNAUTHORIZED, "private")

    @server.route("forward")
    async def forward_call(request):
        return await request.peer.call(b"")

    async with open_test_client(server, on_request=refuse_request) as client:
        error = await expect_remote_error(client.call(b"", type="forward"))
    assert error.code == ErrorCode.INTERNAL


@trio_only("it tests the server")
async def test_answer_is_read_under_memory_pressure(autojump_clock):
    limits = pipeclient.Limits(max_frame=2**20, max_buffer=2**22)
    server, answers = create_server(limits=limits, max_memory=5 * 2**20), []

    @server.route("note")
    async def ask_later(request):
        await trio.sleep(0.1)
        answers.append((await request.peer.call(b"a", timeout=5)).body)

    async with open_test_client(server, on_request=lambda message: message.body) as client:
        for _ in range(16):
            await client.notify(bytes(2**19), type="note", timeout=None)
        await trio.sleep(100)
    assert answers == [b"a"] * 16


async def test_drain_in_on_request_does_not_wait_for_itself(server, autojump_clock):
    async def drain_client(message):
        with pytest.raises(RuntimeError, match="drain"):
            await client.drain()
        return b"raised"

    async with open_test_client(server, on_request=drain_client) as client:
        assert await ask(client) == b"raised"


def test_call_from_another_thread_or_loop_to_a_blocking_client(server):
    async def call_peer(body):
        return (await peer.call(body)).body

    def answer_with_call(message):
        return client.call(message.body + b"!")

    with (
        server_stub.Stub(server) as stub,
        pipeclient.blocking.Client(stub.address, on_request=answer_with_call) as client,
    ):
        client.call(b"")
        peer = server.peers[0]
        assert peer.call(b"thread").body == b"thread!"
        assert trio.run(call_peer, b"trio") == b"trio!"
        assert asyncio.run(call_peer(b"asyncio")) == b"asyncio!"
    with pytest.raises(pipeclient.ConnectionLost):
        peer.call(b"")
