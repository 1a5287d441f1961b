"""Strict mypy finds each wrong request, reply and handler type in a user's program."""

import subprocess
import sys

# Strict mypy also reports an `ignore` that was not needed.
SERVER_PROGRAM = """
from collections.abc import AsyncIterator, Iterator
from typing import assert_type
import pipeclient
from pipeclient import Message
from pipeclient.typed import BidiStreamMethod, ClientStreamMethod, Method, ServerStreamMethod
from server_stub import CallNext, Request, Server, Values

ONE = Method("one", str, int)
UP = ClientStreamMethod("up", str, int)
DOWN = ServerStreamMethod("down", str, int)
BOTH = BidiStreamMethod("both", str, int)

async def intercept(request: Request, call_next: CallNext) -> bytes | Message:
    return await call_next(request)

server = Server(interceptors=[intercept])
Server(interceptors=[len])  # type: ignore
server.method(ONE, order_keys=lambda text: text.split())
server.method(ONE, order_keys=lambda text: text.missing)  # type: ignore

async def call_peer(request: Request) -> None:
    assert_type(await request.peer.invoke(ONE, ""), int)
    assert_type(request.peer.blocking.invoke(ONE, ""), int)
    await request.peer.invoke(ONE, 1)  # type: ignore
    await request.peer.invoke(UP, "")  # type: ignore
"""

CLIENT_PROGRAM = """
async def use_{name}(client: pipeclient.{client_class}) -> None:
    assert_type(await client.invoke(ONE, ""), int)
    assert_type(await client.invoke(UP, [""]), int)
    assert_type(await client.invoke_many(ONE, [""]), list[int])
    assert_type(await client.invoke_many(ONE, [""], return_errors=True), list[int | Exception])
    await client.invoke(ONE, 1)  # type: ignore
    await client.invoke(ONE, [""])  # type: ignore
    await client.invoke(UP, [1])  # type: ignore
    await client.invoke(DOWN, "")  # type: ignore
    await client.invoke(ONE, "", type=1)  # type: ignore
    await client.invoke_many(ONE, [1])  # type: ignore
    await client.invoke_many(UP, [""])  # type: ignore
    text: str = await client.invoke(ONE, "")  # type: ignore
    client.invoke_stream(ONE, "")  # type: ignore
    client.invoke_stream(DOWN, 1)  # type: ignore
    client.invoke_stream(DOWN)  # type: ignore
    client.invoke_stream(BOTH, "")  # type: ignore
    async with client.invoke_stream(DOWN, "") as replies:
        await replies.send("")  # type: ignore
        async for reply in replies:
            assert_type(reply, int)
    async with client.invoke_stream(BOTH) as stream:
        await stream.send("")
        await stream.send(1)  # type: ignore
        async for reply in stream:
            assert_type(reply, int)
    async with client.open_stream(type="name") as upload:
        await upload.send("")  # type: ignore
        assert_type(await upload.receive_reply(), Message)
        async for item in upload:
            assert_type(item, Message)
"""


def create_handlers():
    """Yield a handler of every signature for every method. All but the right ones are errors."""
    expected = {
        "ONE": ("str", False),
        "UP": ("Values[str]", False),
        "DOWN": ("str", True),
        "BOTH": ("Values[str]", True),
    }
    signatures = [
        (prefix, value, reply, is_generator)
        for prefix in ("", "async ")
        for value in ("str", "bytes", "Values[str]", "Values[bytes]")
        for reply in ("int", "str")
        for is_generator in (False, True)
    ]
    for method, shape in expected.items():
        for index, (prefix, value, reply, is_generator) in enumerate(signatures):
            is_valid = (value, is_generator) == shape and reply == "int"
            result = f"{prefix.strip().title()}Iterator[{reply}]" if is_generator else reply
            yield (
                f"@server.method({method}){'' if is_valid else '  # type: ignore'}\n"
                f"{prefix}def handle_{method}_{index}(_: {value}, request: Request) -> {result}:\n"
                f"    {'yield' if is_generator else 'return'} {reply}()\n"
            )


def test_mypy_finds_each_wrong_type(tmp_path, pytestconfig):
    blocking_program = CLIENT_PROGRAM.replace("await ", "").replace("async ", "")
    parts = [
        SERVER_PROGRAM,
        CLIENT_PROGRAM.format(name="trio", client_class="Client"),
        CLIENT_PROGRAM.format(name="asyncio", client_class="aio.Client"),
        blocking_program.format(name="blocking", client_class="blocking.Client"),
        *create_handlers(),
    ]
    (path := tmp_path / "program.py").write_text("\n".join(parts))
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", path]
    completed = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert completed.returncode == 0, completed.stdout + completed.stderr
