"""The client of test_release_interop.py. It runs on the released commit too.

python interop_client.py SCENARIO ADDRESSES_JSON CERTIFICATE_DIRECTORY

It prints its package's path if the scenario's assertions hold.
"""

import asyncio
import hashlib
import json
import ssl
import sys
from pathlib import Path
from types import SimpleNamespace

import interop_server as routes
import pytest
import trio

import pipeclient
from pipeclient import ErrorCode, RemoteError
from server_stub import FAIL, SHA256

SCENARIO_TIMEOUT = 60
BODIES = [b"%d" % index for index in range(5000)]
LARGE_BODY = bytes(range(256)) * 4096
ITEM_INDEXES = range(routes.ITEM_COUNT)


def get_bodies(messages):
    return [message.body for message in messages]


async def wait_for_event(client, name):
    assert (await client.call(name, type=routes.WAIT_FOR_EVENT)).body == name


async def check_calls(server):
    async with pipeclient.connect(server.tcp) as client:
        for body in (b"", b"small", LARGE_BODY):
            assert (await client.call(body)).body == body
        reply = await client.call(b"data", type=SHA256)
        assert (reply.type, reply.body) == (SHA256, hashlib.sha256(b"data").digest())
        assert get_bodies(await client.call_many(BODIES)) == BODIES

        blocked_id = await client.send(b"reorder", type=routes.WAIT_FOR_EVENT)
        assert (await client.call(b"second")).body == b"second"
        await client.call(b"reorder", type=routes.SET_EVENT)
        assert (await client.receive(blocked_id)).body == b"reorder"


async def check_headers(server):
    headers = {"tenant": "caf\N{LATIN SMALL LETTER E WITH ACUTE}", "empty": ""}
    async with pipeclient.connect(server.tcp, hello={"token": "valid"}) as client:
        reply = await client.call(b"body", type=routes.ECHO_HEADERS, headers=headers)
        assert (reply.body, reply.headers) == (b"body", headers | {"server": "added"})
        reply = await client.call(b"", type=routes.GET_HELLO)
        assert json.loads(reply.body) == {"token": "valid"}


async def check_errors(server):
    async with pipeclient.connect(server.tcp) as client:
        with pytest.raises(RemoteError, match="no stock") as caught:
            await client.call(b"no stock", type=FAIL)
        assert (caught.value.code, caught.value.maybe_ran) == (1000, True)
        with pytest.raises(RemoteError) as caught:
            await client.call(b"", type=999)
        assert (caught.value.code, caught.value.maybe_ran) == (ErrorCode.UNKNOWN_TYPE, False)
        with pytest.raises(RemoteError) as caught:
            await client.call(b"", type=routes.RAISE_EXCEPTION)
        assert caught.value.code == ErrorCode.INTERNAL
        with pytest.raises(pipeclient.MessageTooLarge):
            await client.call(bytes(routes.MAX_FRAME))
        assert (await client.call(b"usable")).body == b"usable"
        assert client.statistics().reconnects == 0
    with pytest.raises(pipeclient.ConnectFailed, match="invalid token"):
        async with pipeclient.connect(server.tcp, hello={"token": "invalid"}):
            pass


async def check_cancellation(server):
    async with pipeclient.connect(server.tcp) as client:
        request_id = await client.send(b"cancel", type=routes.BLOCK, timeout=None)
        await wait_for_event(client, b"cancel started")
        client.cancel(request_id)
        await wait_for_event(client, b"cancel cancelled")
        with pytest.raises(pipeclient.RequestTimeout):
            await client.call(b"timeout", type=routes.BLOCK, timeout=0.05)
        assert (await client.call(b"usable")).body == b"usable"
        assert client.statistics().reconnects == 0


async def check_streams(server):
    async def get_item_count(key):
        return int((await client.call(key, type=routes.GET_ITEM_COUNT)).body)

    async with pipeclient.connect(server.tcp) as client:
        async with client.stream(b"credit", type=routes.STREAM) as items:
            window_item_count = 2**20 // routes.ITEM_SIZE
            while await get_item_count(b"credit") < window_item_count:
                await trio.sleep(0.01)
            for _ in range(50):
                assert await get_item_count(b"credit") <= window_item_count + 2
            # The stream is 32 initial windows long, so it ends only if the server gets credit.
            bodies = [item.body async for item in items]
        assert bodies == list(map(routes.create_item, ITEM_INDEXES))

        async with client.stream(b"early exit", type=routes.STREAM) as items:
            assert (await anext(aiter(items))).body == routes.create_item(0)
        await wait_for_event(client, b"early exit closed")
        assert await get_item_count(b"early exit") < routes.ITEM_COUNT

        bodies = []
        with pytest.raises(RemoteError, match="stream error"):
            async with client.stream(b"", type=routes.STREAM_THEN_FAIL) as items:
                async for item in items:
                    bodies.append(item.body)
        assert bodies == [b"first"]


async def check_pushes(server):
    send_channel, receive_channel = trio.open_memory_channel(100)
    async with pipeclient.connect(server.tcp, on_push=send_channel.send_nowait) as client:
        await client.call(b"100", type=routes.PUSH)
        for index in range(100):
            push = await receive_channel.receive()
            assert (push.type, push.body) == (routes.PUSH, b"%d" % index)
            assert push.headers == {"index": str(index)}


async def check_notifications(server):
    for scheme, options in [("tcp", {}), ("tls", {"tls": server.tls_context})]:
        key, bodies = scheme.encode(), [*BODIES, b"last"]
        # No call follows the messages, so only the close can confirm their delivery.
        async with pipeclient.connect(getattr(server, scheme), **options) as client:
            for body in bodies:
                await client.notify(b"%s %s" % (key, body), type=routes.APPEND)
        async with pipeclient.connect(server.tcp) as client:
            assert (await client.call(key, type=routes.GET_APPENDED)).body.split() == bodies


async def check_graceful_shutdown(server):
    async with (
        pipeclient.connect(server.tcp) as control_client,
        pipeclient.connect(server.shutdown) as client,
    ):
        request_id = await client.send(b"accepted", type=routes.WAIT_FOR_EVENT)
        await wait_for_event(control_client, b"accepted awaited")
        await control_client.call(b"shutdown", type=routes.SET_EVENT)
        while client.statistics().state != "draining":
            await trio.sleep(0.01)
        await control_client.call(b"accepted", type=routes.SET_EVENT)
        assert (await client.receive(request_id)).body == b"accepted"
        await wait_for_event(control_client, b"shutdown complete")


async def check_tls(server):
    async with pipeclient.connect(server.tls, tls=server.tls_context) as client:
        assert (await client.call(LARGE_BODY)).body == LARGE_BODY
        assert get_bodies(await client.call_many(BODIES)) == BODIES


async def check_udp(server):
    async with pipeclient.connect(server.udp) as client:
        assert get_bodies(await client.call_many(BODIES[:500], idempotent=True)) == BODIES[:500]
        reply = await client.call(
            b"", type=routes.ECHO_HEADERS, headers={"key": "value"}, idempotent=True
        )
        assert reply.headers == {"key": "value", "server": "added"}
        with pytest.raises(RemoteError, match="no stock"):
            await client.call(b"no stock", type=FAIL, idempotent=True)


async def check_blocking_client(server):
    def run_client():
        with pipeclient.blocking.Client(server.tcp) as client:
            assert client.call(LARGE_BODY).body == LARGE_BODY
            assert get_bodies(client.call_many(BODIES)) == BODIES
            with client.stream(b"blocking", type=routes.STREAM) as items:
                assert get_bodies(items) == list(map(routes.create_item, ITEM_INDEXES))
            client.notify(b"blocking last", type=routes.APPEND)
        with pipeclient.blocking.Client(server.tcp) as client:
            assert client.call(b"blocking", type=routes.GET_APPENDED).body == b"last"

    await trio.to_thread.run_sync(run_client, abandon_on_cancel=True)


async def check_asyncio_client(server):
    async def run_client():
        async with pipeclient.aio.Client(server.tcp) as client:
            assert (await client.call(LARGE_BODY)).body == LARGE_BODY
            assert get_bodies(await client.call_many(BODIES)) == BODIES
            async with client.stream(b"asyncio", type=routes.STREAM) as items:
                bodies = [item.body async for item in items]
            assert bodies == list(map(routes.create_item, ITEM_INDEXES))
            await client.notify(b"asyncio last", type=routes.APPEND)
        async with pipeclient.aio.Client(server.tcp) as client:
            assert (await client.call(b"asyncio", type=routes.GET_APPENDED)).body == b"last"

    await trio.to_thread.run_sync(asyncio.run, run_client(), abandon_on_cancel=True)


async def check_extensions(server):
    """Each use of an extension that the other end lacks fails alone, and names the feature."""
    await (use_client_extensions if routes.HAS_EXTENSIONS else use_server_extensions)(server)


async def use_client_extensions(server):
    options = {"on_request": lambda message: b"", "headers": {"default": "yes"}}
    async with pipeclient.connect(server.tcp, **options) as client:
        with pytest.raises(pipeclient.ProtocolError, match="named types"):
            await client.call(b"", type="name")
        with pytest.raises(pipeclient.ProtocolError, match="uploads"):
            async with client.open_stream() as stream:
                await stream.send(b"item")
        with pytest.raises(RemoteError) as caught:
            await client.call(b"", type=FAIL)
        assert caught.value.details is None
        for _ in range(40):  # More than the credit that a server with the extension would grant.
            await client.notify(LARGE_BODY)
        assert (await client.call(b"", type=routes.ECHO_HEADERS)).headers["default"] == "yes"
        assert client.statistics().reconnects == 0
    with pytest.raises(pipeclient.ConnectionLost, match="1 unsent"):
        async with pipeclient.connect(server.tcp) as client:
            await client.notify(b"", type="name")


async def use_server_extensions(server):
    async with pipeclient.connect(server.tcp) as client:
        for type, code, text in [
            (routes.FAIL_WITH_DETAILS, 1001, "declined"),
            (routes.REPLY_WITH_NAME, ErrorCode.PROTOCOL, "named types"),
            (routes.UPLOAD, ErrorCode.BAD_REQUEST, "open_stream"),
        ]:
            with pytest.raises(RemoteError, match=text) as caught:
                await client.call(b"", type=type)
            assert caught.value.code == code
        assert b"'calls' extension" in (await client.call(b"", type=routes.CALL_PEER)).body
        assert b"named types" in (await client.call(b"", type=routes.PUSH_WITH_NAME)).body
        assert client.statistics().reconnects == 0


SCENARIOS = {
    name.removeprefix("check_"): function
    for name, function in list(globals().items())
    if name.startswith("check_")
}


async def main(scenario, addresses_json, certificate_directory):
    tls_context = ssl.create_default_context(cafile=Path(certificate_directory, "ca.pem"))
    server = SimpleNamespace(**json.loads(addresses_json), tls_context=tls_context)
    with trio.fail_after(SCENARIO_TIMEOUT):
        await SCENARIOS[scenario](server)
    print(pipeclient.__file__)


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
