"""`pipeclient call --json`, `pipeclient list`, and the descriptions that they read."""

import enum
import json
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import NamedTuple
from uuid import UUID

import msgspec
import pytest
from cli_processes import assert_fails, posix_only, run_command, run_in_terminal

from pipeclient import RemoteError
from pipeclient.typed import BidiStreamMethod, ClientStreamMethod, Method, ServerStreamMethod
from server_stub import Server


class Level(enum.IntEnum):
    HIGH = 2


class Text(msgspec.Struct, tag=True):
    content: str
    index: dict[str, int] = {}


class Blob(msgspec.Struct, tag=True):
    content: bytes
    index: dict[int, int] = {}


class Row(msgspec.Struct, tag=True, array_like=True):
    cells: dict[int, bytes]


class Gap(msgspec.Struct, tag=True, array_like=True):
    cells: dict[str, str]


class Pair(NamedTuple):
    name: str
    data: bytes


class Record(msgspec.Struct, rename="camel"):
    created_at: datetime
    duration: timedelta
    id: UUID
    price: Decimal
    ratio: float
    parts: list[Text | Blob]
    rows: tuple[Row | Gap, ...]
    pair: Pair
    token: bytes | Level
    by_level: dict[Level, dict[bytes, dict[float, str]]] | None
    children: list[Record]


@dataclass
class Query:
    account: str
    limit: int = 10


RECORD = Record(
    datetime(2026, 1, 2, 3, 4, 5, tzinfo=UTC),
    timedelta(seconds=90),
    UUID(int=7),
    Decimal("0.10000000000000000001"),
    0.1,
    [Text("YQ== 語", {"1": 1}), Blob(b"\xff\0", {-1: 1})],
    (Row({1: b"a"}), Gap({"1": "YQ=="})),
    Pair("YQ==", b"a"),
    b"token",
    {Level.HIGH: {b"\xfe": {1.5: "x"}}},
    [],
)


def create_server(codec="msgpack"):
    server = Server(reflection=True)

    @server.method(Method("ledger.get_balance", Query, int, codec=codec))
    async def get_balance(query, request):
        """Return [bold]cents[/] :smile: \x1b[2J.

        More text.
        """
        if query.account == "closed":
            raise RemoteError(1001, "account closed", {"since": 2020, "note": "\x9b" + "x" * 2000})
        return query.limit

    @server.method(Method("ping", None, str, codec=codec))
    async def answer_ping(_, request):
        return "pong"

    @server.method(ServerStreamMethod("count", int, list[int], codec=codec))
    async def count_up(count, request):
        for number in range(count):
            yield [number]

    @server.method(ClientStreamMethod("sum", int, int, codec=codec))
    async def add_numbers(numbers, request):
        return sum([number async for number in numbers])

    @server.method(BidiStreamMethod("reverse", bytes, bytes, codec=codec))
    async def reverse_items(items, request):
        async for item in items:
            yield item[::-1]

    server.route(7, one_way=True)(lambda request: None)
    return server


@pytest.fixture
def server():
    return create_server()


@pytest.mark.parametrize("codec", ["msgpack", "json"])
async def test_values_keep_their_types_in_both_directions(codec):
    server, received = Server(reflection=True), []
    expected = msgspec.structs.replace(RECORD, children=[RECORD])

    @server.method(Method("echo", Record, Record, codec=codec))
    async def echo_record(record, request):
        received.append(record)
        return record

    text = msgspec.json.format(msgspec.json.Encoder(decimal_format="number").encode(expected))
    async with server.listen() as address:
        saved = text.decode().replace("\n", "\r\n").encode("utf-16")
        result = await run_command("call", address, "-t", "echo", "--json", stdin=saved)
    assert (result.status, result.err, received) == (0, "", [expected])
    assert json.loads(result.out) == json.loads(msgspec.json.encode(expected))
    assert result.out.count(b"\n") == 1


async def test_keys_that_only_msgpack_has_are_json_text(server, address):
    table_type = dict[tuple[int, int], dict[bool, int]]
    server.method(Method("echo", table_type, table_type))(lambda table, request: table)
    text = '{"[1, 2]": {"true": 3}}'
    result = await run_command("call", address, text, "-t", "echo", "--json")
    assert result == (0, f"{text}\n".encode(), "")
    result = await run_command("call", address, '{"x": {}}', "-t", "echo", "--json")
    assert_fails(result, 1, "expected a key of type array at `$.x`")


@pytest.mark.parametrize(
    ("codec", "arguments", "stdin", "expected"),
    [
        ("msgpack", ["ping"], b"", b'"pong"\n'),
        ("json", ["count", "2"], b"", b"[0]\n[1]\n"),
        ("msgpack", ["count", "--stream"], b"2\n", b"[0]\n[1]\n"),
        ("json", ["sum"], b"\xef\xbb\xbf1\r\n\r\n2", b"3\n"),
        ("msgpack", ["sum", "--request-stream"], b"", b"0\n"),
        ("msgpack", ["sum", "5"], b"1", b"5\n"),
        ("msgpack", ["reverse"], b'"YWI="\n""\n', b'"YmE="\n""\n'),
        ("json", ["ledger.get_balance", "--lines"], b'{"account":"a"}\n\n' * 2, b"10\n10\n"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
async def test_shape_comes_from_the_description(codec, arguments, stdin, expected):
    async with create_server(codec).listen() as address:
        result = await run_command("call", address, "--json", "-t", *arguments, stdin=stdin)
    assert result == (0, expected, "")


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["ledger.get_balanse", "{}"], "did you mean 'ledger.get_balance'?"),
        (["Get_Balance", "{}"], "did you mean 'ledger.get_balance'?"),
        (["zzz", "{}"], "no route for type 'zzz'; `pipeclient list`"),
        (["ledger.get_balance", "{account: 1}"], "invalid JSON: Expecting property name"),
        (["ledger.get_balance", '{"account": 1}'], "Expected `str`, got `int` - at `$.account`"),
        (["ledger.get_balance", '{"account": "a", "limt": 1}'], "`$.limt`; did you mean 'limit'?"),
        (["ledger.get_balance", "[" * 50_000 + "]" * 50_000], "JSON"),
        (["count", "9" * 30], "msgpack cannot hold"),
        (["reverse", '"not base64"'], "expected bytes in base64 at `$`"),
        (["7", "1"], "drop --json"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_mistyped_call_prints_its_cause(address, arguments, text):
    assert_fails(await run_command("call", address, "--json", "-t", *arguments), 1, text)


@pytest.mark.parametrize("arguments", [["call"], ["call", "--lines"], ["bench", "-n", 1]])
async def test_mistyped_name_gets_suggestions_without_json(address, arguments):
    result = await run_command(*arguments, address, "-t", "cuont", stdin=b"1")
    assert_fails(result, 1, "no route for type 'cuont'; did you mean 'count'?")


async def test_invalid_line_follows_the_replies_before_it(address):
    arguments = "call", address, "-t", "ledger.get_balance", "--json", "--lines"
    result = await run_command(*arguments, stdin=b'{"account": "a"}\n\n{\n{"account": "a"}\n')
    assert_fails(result, 1, "line 3: invalid JSON")
    assert result.out == b"10\n"


async def test_invalid_line_cancels_an_upload(server, address):
    totals = []

    @server.method(ClientStreamMethod("commit", int, None))
    async def commit_total(numbers, request):
        totals.append(sum([number async for number in numbers]))

    result = await run_command("call", address, "-t", "commit", "--json", stdin=b"1\ntwo\n3\n")
    assert_fails(result, 1, "line 2: invalid JSON")
    assert totals == []


async def test_error_details_are_printed(address):
    arguments = '{"account": "closed"}', "-t", "ledger.get_balance", "--json"
    details = '{"since": 2020, "note": "\\x9b' + "x" * 2000 + '"}'
    result = await run_command("call", address, *arguments)
    assert result == (1, b"", f"pipeclient: error 1001: account closed; details: {details}\n")


async def test_list_prints_a_line_for_each_route(address):
    lines = (await run_command("list", address)).out.decode().splitlines()
    assert [" ".join(line.split()) for line in lines[1:]] == [
        r"ledger.get_balance Query integer msgpack connection "
        r"Return [bold]cents[/] :smile: \x1b[2J.",
        "ping null string msgpack connection",
        "count integer stream of array[integer] msgpack connection",
        "sum stream of integer integer msgpack connection",
        "reverse stream of bytes stream of bytes msgpack connection",
        "7 bytes none connection",
    ]
    routes = json.loads((await run_command("list", address, "--json")).out)["routes"]
    assert routes[0]["request_schema"]["$defs"]["Query"]["required"] == ["account"]


@posix_only
async def test_text_from_the_server_stays_text_on_a_terminal():
    server = Server(reflection=True)
    server.method(Method("[/]\x1b[2J", None, str))(lambda _, request: "\x1b\x9b\u202e[red]")
    async with server.listen() as address:
        status, table = await run_in_terminal("list", address)
        reply = await run_in_terminal("call", address, "-t", "[/]\x1b[2J", "--json")
    assert (status, "\x1b" in table, r"[/]\x1b[2J" in table) == (0, False, True)
    assert reply == (0, r'"\u001b\x9b\u202e[red]"' + "\n")


async def test_server_without_reflection_is_named_as_the_cause():
    async with Server().listen() as address:
        assert_fails(await run_command("list", address), 1, "Server(reflection=True)")
        result = await run_command("call", address, "-t", "absent")
    assert result.err == "pipeclient: UNKNOWN_TYPE: there is no route for type 'absent'\n"


def create_description(**fields):
    route = {"type": "m", "order": "none", "codec": "msgpack"}
    route |= dict.fromkeys(["request_stream", "reply_stream", "one_way"], False)
    route |= dict.fromkeys(["doc", "request_schema", "reply_schema"])
    return json.dumps({"routes": [route | fields]}).encode()


@pytest.mark.parametrize(
    ("description", "text"),
    [
        (b"\xff<html>", "description is invalid"),
        (b"[" * 1_000_000, "description is invalid"),
        (b'{"routes": [1]}', "routes[0].type"),
        (create_description(doc=5), "routes[0].doc"),
        (create_description(request_schema={"$ref": "#/$defs/A"}), "request_schema is invalid"),
        (create_description(request_schema={"anyOf": 1}), "request_schema is invalid"),
        (create_description(), "the reply is not valid msgpack"),
        (create_description(codec="json"), "the reply is not JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_malformed_description_or_reply_prints_one_line(description, text):
    async def replace_description(request, call_next):
        return b"\xc1" if request.type == "m" else description

    server = Server(reflection=True, interceptors=[replace_description])
    server.route("m")(lambda request: None)
    async with server.listen() as address:
        assert_fails(await run_command("call", address, "{}", "-t", "m", "--json"), 1, text)
