import subprocess
import sys
import textwrap
import threading
from dataclasses import dataclass, field

import msgspec
import pytest
import trio
from client_adapters import connect, on_all_clients
from google.protobuf.duration_pb2 import Duration
from google.protobuf.wrappers_pb2 import StringValue
from raw_peers import RawPeer

import pipeclient
from pipeclient import ErrorCode, ProtocolError, RemoteError
from pipeclient.typed import Method

pytestmark = on_all_clients

PROTOBUF = (lambda message: message.SerializeToString(), lambda body, cls: cls.FromString(body))


@dataclass
class Line:
    sku: str
    count: int = 1

    def __post_init__(self):
        if self.count < 1:
            raise ValueError("a count starts at 1")


@dataclass
class Order:
    customer: str
    lines: list[Line] = field(default_factory=list)


class Receipt(msgspec.Struct):
    customer: str
    items: int


async def place_order(order, request):
    return Receipt(order.customer, sum(line.count for line in order.lines))


def place_order_on_thread(order, request):
    return Receipt(order.customer, sum(line.count for line in order.lines))


PLACE_ORDER = Method(100, Order, Receipt, codec="json")
parametrize_handlers = pytest.mark.parametrize("handler", [place_order, place_order_on_thread])


@parametrize_handlers
@pytest.mark.parametrize("codec", ["msgpack", "json"])
async def test_dataclasses_and_structs_round_trip_unchanged(server, tcp_client, codec, handler):
    method = Method(100, Order, Receipt, codec=codec)
    assert server.method(method)(handler) is handler
    order = Order("Zoë 山田", [Line("a", 2), Line("b")])
    assert await tcp_client.invoke(method, order) == Receipt("Zoë 山田", 3)


async def test_json_is_plain_json_to_an_untyped_caller(server, tcp_client):
    server.method(PLACE_ORDER)(place_order)
    reply = await tcp_client.call(b'{"customer": "ann", "newer_field": 1}', type=PLACE_ORDER.type)
    assert reply.body == b'{"customer":"ann","items":0}'


async def test_protobuf_round_trips_through_a_pair_of_codec_functions(server, tcp_client):
    method = Method(100, StringValue, Duration, codec=PROTOBUF)
    server.method(method)(lambda text, request: Duration(seconds=len(text.value)))
    assert await tcp_client.invoke(method, StringValue(value="four")) == Duration(seconds=4)
    with pytest.raises(RemoteError, match="BAD_REQUEST"):
        await tcp_client.call(b"\xff", type=100)


async def test_unions_containers_and_none_are_types_too(server, tcp_client):
    first = Method(100, list[int], int | None)
    server.method(first)(lambda numbers, request: next(iter(numbers), None))
    assert await tcp_client.invoke(first, [7]) == 7
    assert await tcp_client.invoke(first, []) is None


@parametrize_handlers
@pytest.mark.parametrize(
    ("body", "expected_text"),
    [
        (b'{"customer": 5}', "$.customer"),
        (b"{}", "`customer`"),
        (b'{"customer": "a", "lines": [{"sku": null}]}', "$.lines[0].sku"),
        (b'{"customer": "a", "lines": [{"sku": "s", "count": 0}]}', "at 1 - at `$.lines[0]`"),
        (b"", "truncated"),
        (b'{"other":' + b"[" * 4_000_000, "while deserializing"),
    ],
    ids=["type", "missing", "nested", "post_init", "empty", "deep"],
)
async def test_invalid_body_fails_alone_and_names_the_field(
    server, tcp_client, handler, body, expected_text
):
    server.method(PLACE_ORDER)(handler)
    valid_body = b'{"customer": "ann"}'
    before, error, after = await tcp_client.call_many(
        [valid_body, body, valid_body], True, type=PLACE_ORDER.type
    )
    assert error.code == ErrorCode.BAD_REQUEST
    assert expected_text in error.message
    assert before.body == after.body


async def test_reply_of_the_wrong_type_fails_that_request_alone(server, tcp_client):
    server.method(PLACE_ORDER)(lambda order, request: {"customer": "ann", "items": "many"})
    with pytest.raises(ProtocolError, match=r"\$\.items") as caught:
        await tcp_client.invoke(PLACE_ORDER, Order("ann"))
    assert (caught.value.request_id, caught.value.maybe_ran) == (1, True)
    assert (await tcp_client.call(b"next")).body == b"next"
    assert tcp_client.statistics().reconnects == 0


async def test_unencodable_value_is_an_error_of_its_sender(server, tcp_client):
    server.method(PLACE_ORDER)(lambda order, request: object())
    with pytest.raises(TypeError, match="object"):
        await tcp_client.invoke(PLACE_ORDER, object())
    with pytest.raises(RemoteError, match="INTERNAL"):
        await tcp_client.invoke(PLACE_ORDER, Order("ann"))


async def test_handler_gets_the_request_and_may_reject_it(server, tcp_client):
    @server.method(PLACE_ORDER)
    async def reject_order(order, request):
        raise RemoteError(1001, request.headers["tenant"])

    with pytest.raises(RemoteError, match="error 1001: acme"):
        await tcp_client.invoke(PLACE_ORDER, Order("ann"), headers={"tenant": "acme"})


async def test_sync_handler_decodes_and_encodes_on_its_own_thread(server, tcp_client):
    threads = []

    def record_thread(value, _=None):
        threads.append(threading.current_thread())
        return value

    server.method(Method(100, bytes, bytes, codec=(record_thread, record_thread)))(record_thread)
    await tcp_client.call(b"x", type=100)
    decode_thread, handler_thread, encode_thread = threads
    assert decode_thread is handler_thread is encode_thread is not threading.current_thread()


async def test_invoke_keeps_its_timeout(server, client, autojump_clock):
    @server.method(PLACE_ORDER)
    async def block_forever(order, request):
        await trio.sleep_forever()

    with trio.fail_after(2), pytest.raises(pipeclient.RequestTimeout):
        await client.invoke(PLACE_ORDER, Order("ann"), timeout=1)


@pytest.mark.parametrize("idempotent", [True, False])
async def test_only_an_idempotent_method_is_retried(address, nursery, idempotent):
    async def read_request_and_close(stream):
        async with stream:
            peer = RawPeer(stream)
            await peer.exchange_hello()
            await peer.read()

    local_stream, remote_stream = trio.testing.memory_stream_pair()
    nursery.start_soon(read_request_and_close, remote_stream)
    first = [local_stream]

    async def open_stream():
        port = int(address.rpartition(":")[2])
        return first.pop() if first else await trio.open_tcp_stream("127.0.0.1", port)

    echo = Method(0, int, int, idempotent=idempotent)
    async with connect(open_stream) as client:
        if idempotent:
            assert await client.invoke(echo, 5) == 5
        else:
            with pytest.raises(pipeclient.ConnectionLost):
                await client.invoke(echo, 5)


def test_invalid_arguments_are_rejected_at_the_call_site(server):
    with pytest.raises(ValueError, match="codec must be"):
        Method(1, int, int, codec="pickle")
    with pytest.raises(TypeError, match="message type"):
        Method(b"place", Order, Receipt)
    with pytest.raises(TypeError, match="generator"):
        server.method(PLACE_ORDER)(lambda order, request: (yield))


def test_without_msgspec_only_the_built_in_codecs_are_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "msgspec", None)
    assert Method(1, StringValue, Duration, codec=PROTOBUF).encode(StringValue()) == b""
    with pytest.raises(ImportError, match="pip install msgspec"):
        Method(1, int, int)


def test_mypy_infers_the_reply_and_finds_wrong_types(tmp_path, pytestconfig):
    # Strict mypy also reports an `ignore` that was not needed.
    program = """
        from typing import assert_type
        from pipeclient import Client, aio, blocking
        from pipeclient.typed import Method
        from server_stub import Request, Server

        LENGTH = Method(1, str, int)
        FIRST = Method(2, list[int], int | None)
        server = Server()

        async def invoke_all(client: Client, aio_client: aio.Client, sync: blocking.Client) -> None:
            assert_type(await aio_client.invoke(LENGTH, "abc"), int)
            assert_type(sync.invoke(LENGTH, "abc"), int)
            assert_type(await client.invoke(LENGTH, "abc"), int)
            assert_type(await client.invoke(FIRST, [1]), int | None)
            await client.invoke(LENGTH, b"abc")  # type: ignore

        @server.method(LENGTH)
        async def handle_on_loop(text: str, request: Request) -> int: return 1

        @server.method(LENGTH)
        def handle_on_thread(text: str, request: Request) -> int: return 1

        @server.method(LENGTH)  # type: ignore
        async def return_wrong_type(text: str, request: Request) -> str: return ""
    """
    (tmp_path / "program.py").write_text(textwrap.dedent(program))
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "program.py"]
    completed = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert completed.returncode == 0, completed.stdout + completed.stderr
