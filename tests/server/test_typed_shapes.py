"""Named types, the four shapes of typed methods, error details and default headers."""

import itertools
import json
import pickle
from dataclasses import dataclass

import pytest
import trio
from client_adapters import exempt, on_all_clients, trio_only
from clients import collect_stream, expect_remote_error, get_bodies, open_test_client
from timeouts import wait_until

import pipeclient
from pipeclient import ErrorCode, Message, RemoteError
from pipeclient.typed import BidiStreamMethod, ClientStreamMethod, Method, ServerStreamMethod
from server_stub import Server

pytestmark = on_all_clients


@dataclass
class Amount:
    cents: int


class NegativeAmount(RemoteError):
    def __init__(self, cents):
        super().__init__(1001, "negative", {"cents": cents})


def create_method(method_class, name, request=Amount, reply=int):
    return method_class(name, request, reply, errors={1001: NegativeAmount})


def get_cents(amount):
    if amount.cents < 0:
        raise NegativeAmount(amount.cents)
    return amount.cents


GET, SUM = create_method(Method, "get"), create_method(ClientStreamMethod, "sum")
COUNT, ECHO = create_method(ServerStreamMethod, "count"), create_method(BidiStreamMethod, "echo")


def add_async_methods(server):
    @server.method(GET)
    async def get_amount(amount, request):
        return get_cents(amount)

    @server.method(SUM)
    async def sum_amounts(amounts, request):
        return sum([get_cents(amount) async for amount in amounts])

    @server.method(COUNT)
    async def count_cents(amount, request):
        for index in range(get_cents(amount)):
            yield index

    @server.method(ECHO)
    async def echo_amounts(amounts, request):
        async for amount in amounts:
            yield get_cents(amount)


def add_thread_methods(server):
    server.method(GET)(lambda amount, request: get_cents(amount))
    server.method(SUM)(lambda amounts, request: sum(map(get_cents, amounts)))

    @server.method(COUNT)
    def count_cents(amount, request):
        yield from range(get_cents(amount))

    @server.method(ECHO)
    def echo_amounts(amounts, request):
        yield from map(get_cents, amounts)


with_both_handler_kinds = pytest.mark.parametrize(
    "add_methods", [add_async_methods, add_thread_methods]
)


@with_both_handler_kinds
async def test_each_shape_carries_values(add_methods, server, client):
    async def generate_amounts():
        for cents in range(10):
            yield Amount(cents)

    add_methods(server)
    assert await client.invoke(GET, Amount(5)) == 5
    assert await client.invoke_many(GET, map(Amount, range(100))) == list(range(100))
    assert await client.invoke_many(GET, []) == []
    assert await client.invoke(SUM, []) == 0
    assert await client.invoke(SUM, map(Amount, range(100))) == 4950
    assert await client.invoke(SUM, generate_amounts()) == 45
    async with client.invoke_stream(COUNT, Amount(3)) as replies:
        assert [reply async for reply in replies] == [0, 1, 2]
    async with client.invoke_stream(ECHO) as stream:
        for cents in range(3):
            await stream.send(Amount(cents))
            assert await anext(stream) == cents
        await stream.send_eof()
        assert [reply async for reply in stream] == []


@with_both_handler_kinds
async def test_each_shape_raises_the_typed_error(add_methods, server, client):
    async def read_count():
        async with client.invoke_stream(COUNT, invalid) as replies:
            await anext(replies)

    async def read_echo():
        async with client.invoke_stream(ECHO) as stream:
            await stream.send(invalid)
            with pytest.raises(NegativeAmount):
                await anext(stream)
            with pytest.raises(NegativeAmount):
                await stream.send(invalid)
            await stream.send_eof()

    add_methods(server)
    invalid = Amount(-1)
    errors = [
        await expect_remote_error(client.invoke(GET, invalid)),
        await expect_remote_error(client.invoke_many(GET, [Amount(1), invalid])),
        (await client.invoke_many(GET, [Amount(1), invalid], return_errors=True))[1],
        await expect_remote_error(client.invoke(SUM, [invalid])),
        await expect_remote_error(read_count()),
        await expect_remote_error(read_echo()),
    ]
    for error in errors:
        assert type(error) is NegativeAmount and error.request_id
        assert (error.code, error.message, error.details) == (1001, "negative", {"cents": -1})
    for error in errors[0], await expect_remote_error(client.call(GET.encode(invalid), type="get")):
        copied = pickle.loads(pickle.dumps(error))
        assert (type(copied), copied.details) == (type(error), {"cents": -1})


@with_both_handler_kinds
async def test_invalid_value_fails_its_request_and_names_the_field(add_methods, server, client):
    add_methods(server)
    error = await expect_remote_error(client.invoke(SUM, [Amount(1), Amount("x")]))
    assert error.code == ErrorCode.BAD_REQUEST and "cents" in error.message
    expects_text = create_method(ServerStreamMethod, "count", reply=str)
    async with client.invoke_stream(expects_text, Amount(1)) as replies:
        with pytest.raises(pipeclient.ProtocolError, match="'count'"):
            await anext(replies)
    assert await client.invoke(GET, Amount(1)) == 1
    assert client.statistics().reconnects == 0


@pytest.mark.parametrize("is_async", [False, True])
async def test_failing_source_aborts_the_upload(is_async, server, client):
    @server.method(SUM)
    async def record_amounts(amounts, request):
        try:
            async for amount in amounts:
                events.append(amount.cents)
            events.append("complete")
        finally:
            events.append("ended")

    def generate_amounts():
        yield Amount(1)
        raise KeyError("source")

    async def generate_amounts_async():
        yield Amount(1)
        await wait_until(lambda: events)
        raise KeyError("source")

    events = []
    with pytest.raises(KeyError, match="source"):
        await client.invoke(SUM, generate_amounts_async() if is_async else generate_amounts())
    await client.call(b"")
    await wait_until(lambda: not events or events[-1] == "ended")
    assert "complete" not in events


async def test_endless_source_stops_when_the_handler_ends(server, client):
    add_async_methods(server)
    with pytest.raises(NegativeAmount):
        await client.invoke(SUM, itertools.repeat(Amount(-1)))


@exempt("blocking", reason="it takes only plain iterables, which run in the caller's thread")
async def test_waiting_source_is_cancelled_when_the_call_ends(server, client, autojump_clock):
    async def generate_amounts():
        try:
            yield Amount(-1)
            await trio.sleep_forever()
        finally:
            events.append("closed")

    add_async_methods(server)
    events = []
    with pytest.raises(NegativeAmount):
        await client.invoke(SUM, generate_amounts())
    assert events == ["closed"]


@trio_only("the adapters wrap a generator in a plain iterator")
@pytest.mark.parametrize("timeout", [0.5, 100])
async def test_async_generator_is_closed_in_its_own_task(timeout, server, client, autojump_clock):
    @server.method(create_method(ClientStreamMethod, "stall", request=bytes))
    async def read_nothing(values, request):
        await trio.sleep(1)
        return 7

    async def generate_chunks():
        try:
            with trio.move_on_after(timeout):
                while True:
                    yield bytes(2**18)
        finally:
            events.append("closed")

    events, method = [], create_method(ClientStreamMethod, "stall")
    if timeout < 1:
        with pytest.raises(pipeclient.RequestCancelled, match="iterable"):
            await client.invoke(method, generate_chunks())
    else:
        assert await client.invoke(method, generate_chunks()) == 7
    assert events == ["closed"]


async def test_wrong_shape_is_a_type_error(client):
    with pytest.raises(TypeError, match="ServerStreamMethod"):
        await client.invoke(COUNT, Amount(1))
    with pytest.raises(TypeError, match="ClientStreamMethod"):
        await client.invoke_many(SUM, [])
    for arguments in (GET, Amount(1)), (COUNT,), (ECHO, Amount(1)):
        with pytest.raises(TypeError, match="invoke_stream takes"):
            async with client.invoke_stream(*arguments):
                pass


@trio_only("all clients share the parser")
async def test_details_are_any_json_value_or_fail_only_their_request(server, client):
    @server.route("fail")
    async def raise_details(request):
        raise RemoteError(1000, "text", values[int(request.body)])

    valid = [None, 0, False, "", 'é\n"\\', [], {"a": [1.5, None, 2**70]}, "x" * 60_000]
    values = [*valid, "x" * 70_000, {1, 2}, float("nan"), "\udcff"]
    errors = await client.call_many([b"%d" % i for i in range(len(values))], True, type="fail")
    assert json.dumps([error.details for error in errors[: len(valid)]]) == json.dumps(valid)
    too_large, *others = errors[len(valid) :]
    assert isinstance(too_large, pipeclient.MessageTooLarge) and "details" in str(too_large)
    assert [error.code for error in others] == [ErrorCode.INTERNAL] * 3


async def test_names_work_in_every_request_method(server):
    name, pushes, seen_types = "é" * 127 + "x", [], []

    @server.route(name)
    async def record_type(request):
        seen_types.append(request.type)
        request.peer.push(b"", type="pushed")
        return Message(b"", type=request.body.decode()) if request.body else b""

    async with open_test_client(server, on_push=pushes.append) as client:
        await client.notify(b"", type=name)
        replies = [
            await client.call(b"", type=name, headers={"a": "b"}),
            await client.receive(await client.send(b"", type=name)),
            *await client.call_many([b"", b"", Message(b"other", type=name)], type=name),
        ]
        assert [reply.type for reply in replies] == [name] * 4 + ["other"]
        await wait_until(lambda: len(pushes) == 6)
        error = await expect_remote_error(client.call(b"", type="0\n\x1b"))
        assert error.code == ErrorCode.UNKNOWN_TYPE and error.message.isprintable()
        for invalid in "", name + "x", "\udcff":
            with pytest.raises(ValueError):
                await client.call(b"", type=invalid)
    assert seen_types == [name] * 6 and {push.type for push in pushes} == {"pushed"}


@pytest.mark.parametrize("name", ["", "x" * 256, "pipeclient.health"])
def test_invalid_or_reserved_name_has_no_route(name):
    with pytest.raises(ValueError, match="name"):
        Server().route(name)


async def test_default_headers_reach_every_request(server):
    def record_headers(request):
        seen.append(dict(request.headers))

    server.route("call")(record_headers)
    server.route("upload", request_stream=True)(record_headers)

    @server.route("stream")
    def stream_nothing(request):
        yield record_headers(request)

    counter = itertools.count()
    for headers, get_expected in [
        ({"n": "0", "own": "no"}, lambda index: "0"),
        (lambda: {"n": str(next(counter)), "own": "no"}, str),
    ]:
        seen, options = [], {"headers": {"own": "yes"}}
        async with open_test_client(server, headers=headers) as client:
            await client.notify(b"", type="call", **options)
            await client.call(b"", type="call", **options)
            await client.receive(await client.send(b"", type="call", **options))
            assert get_bodies(await client.call_many([b""] * 5, type="call", **options))
            await client.call_many([Message(b"", type="call", **options)])
            await collect_stream(client, type="stream", **options)
            async with client.open_stream(type="upload", **options) as stream:
                await stream.receive_reply()
        assert seen == [{"n": get_expected(index), "own": "yes"} for index in range(11)]


async def test_failing_headers_function_fails_only_its_request(server):
    results = iter([KeyError("token"), None, {"a": 1}, {}])

    def get_headers():
        if isinstance(result := next(results), Exception):
            raise result
        return result

    async with open_test_client(server, headers=get_headers) as client:
        for error_class in KeyError, TypeError, TypeError:
            with pytest.raises(error_class):
                await client.call(b"")
        assert (await client.call(b"ok")).body == b"ok"


async def test_each_observer_has_its_own_state_and_survives_the_others(caplog):
    class Recorder(pipeclient.Observer):
        def request_started(self, request):
            request.state = self

        def request_ended(self, request, outcome, duration):
            ended.append((request.side, request.type, request.state is self))

    class Crasher(pipeclient.Observer):
        def request_started(self, request):
            raise KeyError("observer")

    ended, observers = [], [Recorder(), Crasher(), Recorder()]
    add_async_methods(server := Server(observer=observers))
    async with open_test_client(server, observer=observers) as client:
        assert await client.invoke(SUM, [Amount(1)]) == 1
    assert sorted(ended) == [("client", "sum", True)] * 2 + [("server", "sum", True)] * 2
    assert "KeyError" in caplog.text
