"""The JSON-RPC codecs in both roles, against the specification and against real peers."""

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import trio
from client_adapters import connect, on_all_clients
from clients import expect_remote_error, open_test_client
from processes import require_program
from scripted_peers import open_scripted_connection

from pipeclient import Limits, RemoteError, RequestTimeout, Subprocess
from pipeclient.codecs import EncodeError
from pipeclient.codecs.jsonrpc import JsonRpcCodec, JsonRpcHeaderCodec
from pipeclient.typed import Method, ServerStreamMethod
from server_stub import Server

NODE_DIRECTORY = Path(__file__).parents[1] / "node"
MCP_SERVER = """
import anyio
from mcp.server import MCPServer

server = MCPServer("test")

@server.tool()
def add(x: int, y: int) -> int:
    return x + y

@server.tool()
async def wait() -> None:
    await anyio.sleep_forever()

server.run()
"""


@dataclass
class Point:
    x: int = 0
    y: int = 0


ADD = Method("add", Point, int)
UPPER = Method("upper", str, str)
TOTAL = Method(7, list[int], int, codec="json")
REFUSE = Method("refuse", None, None)


def create_server(**options):
    server = Server(**options)
    server.method(UPPER)(lambda text, request: text.upper())
    server.method(TOTAL)(lambda numbers, request: sum(numbers))

    @server.method(ADD)
    async def add_coordinates(point, request):
        return point.x + point.y

    @server.method(REFUSE)
    async def refuse_request(_, request):
        raise RemoteError(-7, "refused", {"retry": False})

    @server.route("wait", order="none")
    async def wait_for_cancellation(request):
        request.peer.push(b"{}", type="started")
        await trio.sleep_forever()

    @server.method(Method("ask", None, str))
    async def ask_client(_, request):
        return await request.peer.invoke(Method("confirm", dict, str), {"question": "x"})

    return server


async def call_json(client, method, params=None, **options):
    return json.loads((await client.call(json.dumps(params).encode(), type=method, **options)).body)


def encode_call(method, **members):
    return json.dumps({"jsonrpc": "2.0", "method": method, **members}).encode()


def summarize_reply(reply):
    if isinstance(reply, list):
        return sorted(map(summarize_reply, reply), key=repr)
    assert reply["jsonrpc"] == "2.0"
    return reply["id"], reply["error"]["code"] if "error" in reply else reply["result"]


@on_all_clients
@pytest.mark.parametrize("codec", [JsonRpcCodec, JsonRpcHeaderCodec])
async def test_typed_methods_use_json_whatever_their_own_codec(codec):
    async def confirm(request):
        return b'"yes"'

    async with open_test_client(
        create_server(codec=codec), codec=codec, on_request=confirm
    ) as client:
        assert await client.invoke(ADD, Point(50, 3)) == 53
        assert await client.invoke_many(ADD, [Point(1, 2), Point(50, 3)]) == [3, 53]
        async with client.invoke_stream(ServerStreamMethod("add", Point, int), Point(7)) as stream:
            assert [value async for value in stream] == [7]
        assert await client.invoke(UPPER, "é") == "É"
        assert await client.invoke(TOTAL, [4]) == 4
        assert await call_json(client, "ask") == "yes"
        error = await expect_remote_error(call_json(client, "refuse"))
        assert (error.code, error.message, error.details) == (-7, "refused", {"retry": False})
        for body in (b'1, "id": 2', b"{", b'"\xff"'):
            with pytest.raises(EncodeError, match="one JSON value"):
                await client.call(body, type="add")


async def test_health_and_describe_have_json_results():
    server = create_server(codec=JsonRpcCodec, reflection=True)
    async with open_test_client(server, codec=JsonRpcCodec) as client:
        assert await call_json(client, "pipeclient.health") == "serving"
        server.set_serving(False)
        assert await call_json(client, "pipeclient.health") == "not serving"
        routes = (await call_json(client, "pipeclient.describe"))["routes"]
        assert {route["type"] for route in routes} == {"upper", 7, "add", "refuse", "wait", "ask"}
        assert {route["codec"] for route in routes} == {"json", None}


async def test_one_server_answers_its_own_wire_and_jsonrpc():
    server = create_server()
    async with (
        server.listen() as native_address,
        server.listen(codec=JsonRpcCodec) as json_address,
        connect(native_address) as native_client,
        connect(json_address, codec=JsonRpcCodec) as json_client,
    ):
        assert await native_client.invoke(ADD, Point(1, 2)) == 3
        assert await call_json(json_client, "add", {"x": 1, "y": 2}) == 3
        error = await expect_remote_error(native_client.invoke(REFUSE, None))
        assert str(error) == "INTERNAL: error -7: refused"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (encode_call("add", id="é", params={"x": 1}), ("é", 1)),
        (encode_call("add", id=None), (None, 0)),
        (b"\xef\xbb\xbf" + encode_call("7", id=2**70, params=[1, 2]) + b"\r", (2**70, 3)),
        (encode_call("missing", id=1), (1, -32601)),
        (encode_call("add", id=1, params={"x": "a"}), (1, -32602)),
        (encode_call("upper", id="\ud83d", params=["\ud83d"]), ("\ud83d", -32602)),
        (b"[%b]" % encode_call("upper", id=1, params=["\udc00"]), [(1, -32602)]),
        (encode_call("add", id=1, params=5), (1, -32600)),
        (encode_call("add", id=[1]), (None, -32600)),
        (encode_call(1, params="a"), (None, -32600)),
        (b'{"method": "add", "id": 1}', (1, -32600)),
        (b'{"jsonrpc": "2.0", "method": "add', (None, -32700)),
        (b'[{"jsonrpc": "2.0"}, {"', (None, -32700)),
        pytest.param(b"[" * 10**6, (None, -32700), id="nested"),
        (b"[]", (None, -32600)),
        (b"5", (None, -32600)),
        (b"[1, []]", [(None, -32600)] * 2),
        (
            b"[%b, %b, {}, %b]"
            % (encode_call("add", id=1), encode_call("add"), encode_call("missing", id="a")),
            [("a", -32601), (1, 0), (None, -32600)],
        ),
        (b"[%b, %b]" % (encode_call("add"), encode_call("missing")), None),
        (encode_call("missing"), None),
        (b" \r", None),
    ],
)
async def test_server_follows_the_specification_and_keeps_the_connection(line, expected):
    async with open_scripted_connection(create_server(codec=JsonRpcCodec)) as peer:
        await peer.send(line + b"\n")
        if expected is not None:
            assert summarize_reply(json.loads(await peer.read_line())) == expected
        await peer.send(encode_call("add", id="last") + b"\n")
        assert summarize_reply(json.loads(await peer.read_line())) == ("last", 0)


async def test_mcp_cancellation_gets_no_reply_and_lsp_cancellation_gets_an_error():
    async with open_scripted_connection(create_server(codec=JsonRpcCodec)) as peer:
        for id in ("a", "b"):
            await peer.send(encode_call("wait", id=id) + b"\n")
            assert json.loads(await peer.read_line())["method"] == "started"
        await peer.send(encode_call("notifications/cancelled", params={"requestId": "a"}) + b"\n")
        await peer.send(encode_call("$/cancelRequest", params={"id": "b"}) + b"\n")
        await peer.stream.send_eof()
        assert summarize_reply(json.loads(await peer.read_line())) == ("b", -32800)
        assert await peer.read_line() is None


@pytest.mark.parametrize(
    ("codec", "data"),
    [
        (JsonRpcCodec, b"x" * 1001),
        (JsonRpcHeaderCodec, b"Content-Length: 1001\r\n\r\n"),
        (JsonRpcHeaderCodec, b"Content-Length: -1\r\n\r\n"),
        (JsonRpcHeaderCodec, b"Content-Type: a\r\n\r\n"),
        (JsonRpcHeaderCodec, b'{"jsonrpc": "2.0"}\n'),
    ],
    ids=["long line", "large size", "negative size", "no size", "no header"],
)
async def test_invalid_framing_gets_a_parse_error_and_closes_the_connection(codec, data):
    server = create_server(codec=codec, limits=Limits(max_frame=1000))
    async with open_scripted_connection(server) as peer:
        await peer.send(data)
        output = b"".join([chunk async for chunk in peer.stream])
    assert summarize_reply(json.loads(output.split(b"\r\n\r\n")[-1])) == (None, -32700)


async def test_node_client_on_vscode_jsonrpc():
    node = require_program("node", "nodejs")
    if not (NODE_DIRECTORY / "node_modules").is_dir():
        reason = "vscode-jsonrpc is missing: make tests/node/node_modules"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    async with create_server().listen(codec=JsonRpcHeaderCodec) as address:
        command = [node, NODE_DIRECTORY / "jsonrpc_client.js", address.rpartition(":")[2]]
        output = (await trio.run_process(command, capture_stdout=True)).stdout
    assert json.loads(output) == {
        "cancelled": {"code": -32800},
        "sums": list(range(1, 201)),
        "scalar": "É😀X",
        "unknown": {"code": -32601},
        "invalid": {"code": -32602},
        "refused": {"code": -7, "data": {"retry": False}},
        "callback": "yes to x",
    }


@on_all_clients
async def test_ruff_language_server(tmp_path):
    send_channel, receive_channel = trio.open_memory_channel(100)
    capabilities = {"workspace": {"didChangeWatchedFiles": {"dynamicRegistration": True}}}
    document = {"uri": (tmp_path / "a.py").as_uri()}

    async def initialize(client):
        params = {"rootUri": tmp_path.as_uri(), "capabilities": capabilities}
        assert (await call_json(client, "initialize", params))["serverInfo"]["name"] == "ruff"
        await client.notify(b"{}", type="initialized")

    async with connect(
        Subprocess([sys.executable, "-m", "ruff", "server"], cwd=tmp_path),
        codec=JsonRpcHeaderCodec,
        on_connect=initialize,
        on_request=send_channel.send,
    ) as client:
        assert (await receive_channel.receive()).type == "client/registerCapability"
        opened = {**document, "languageId": "python", "version": 1, "text": "x  =  'é'\n"}
        body = json.dumps({"textDocument": opened}).encode()
        await client.notify(body, type="textDocument/didOpen")
        params = {"textDocument": document, "options": {"tabSize": 4, "insertSpaces": True}}
        [edit] = await call_json(client, "textDocument/formatting", params)
        assert edit["newText"] == 'x = "é"\n'
        assert (await expect_remote_error(call_json(client, "missing"))).code == -32601
        assert await call_json(client, "shutdown") is None


async def test_mcp_server_with_cancelled_requests_that_it_never_answers():
    async def initialize(client):
        info = {"name": "test", "version": "1"}
        params = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": info}
        await call_json(client, "initialize", params)
        await client.notify(b"", type="notifications/initialized")

    async with connect(
        Subprocess([sys.executable, "-c", MCP_SERVER]),
        codec=JsonRpcCodec,
        on_connect=initialize,
        connect_timeout=60,
        limits=Limits(max_in_flight=2),
    ) as client:
        for _ in range(4):
            with pytest.raises(RequestTimeout):
                await call_json(client, "tools/call", {"name": "wait"}, timeout=0.05)
        params = {"name": "add", "arguments": {"x": 1, "y": 2}}
        assert (await call_json(client, "tools/call", params))["structuredContent"] == {"result": 3}
        assert (client.statistics().cancelled_in_flight, client.statistics().reconnects) == (0, 0)
