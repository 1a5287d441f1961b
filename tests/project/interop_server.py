"""The server of test_release_interop.py. It runs on the released commit too.

python interop_server.py CERTIFICATE_DIRECTORY

It prints one JSON line with its package's path and its addresses, and serves until it is killed.
"""

import json
import ssl
import sys
from collections import Counter, defaultdict
from pathlib import Path

import pytest
import trio

import pipeclient
import server_stub
from pipeclient import ErrorCode, Message, RemoteError

ECHO_HEADERS, GET_HELLO, RAISE_EXCEPTION, SET_EVENT, WAIT_FOR_EVENT, BLOCK = range(100, 106)
STREAM, STREAM_THEN_FAIL, GET_ITEM_COUNT, PUSH, APPEND, GET_APPENDED = range(106, 112)
FAIL_WITH_DETAILS, CALL_PEER, REPLY_WITH_NAME, PUSH_WITH_NAME, UPLOAD = range(112, 117)
HAS_EXTENSIONS = hasattr(pipeclient.Client, "open_stream")
ITEM_SIZE, ITEM_COUNT = 2**16, 512
MAX_FRAME = 2**21


def create_item(index):
    return index.to_bytes(4) * (ITEM_SIZE // 4)


def check_token(peer):
    if peer.hello.get("token") == "invalid":
        raise RemoteError(ErrorCode.UNAUTHORIZED, "invalid token")


def create_server(events, **options):
    # Retransmitted datagrams count against max_in_flight, so it exceeds the UDP client's 64.
    limits = pipeclient.Limits(max_frame=MAX_FRAME, max_in_flight=16_384)
    server = server_stub.reference(limits=limits, **options)
    item_counts, appended_bodies = Counter(), defaultdict(list)

    @server.route(ECHO_HEADERS)
    async def echo_headers(request):
        return Message(request.body, headers={**request.headers, "server": "added"})

    @server.route(GET_HELLO)
    async def get_hello(request):
        return json.dumps(dict(request.peer.hello)).encode()

    @server.route(RAISE_EXCEPTION)
    async def raise_exception(request):
        raise RuntimeError("internal detail")

    @server.route(SET_EVENT, order="none")
    async def set_event(request):
        events[request.body].set()

    @server.route(WAIT_FOR_EVENT, order="none")
    async def wait_for_event(request):
        events[request.body + b" awaited"].set()
        await events[request.body].wait()
        return request.body

    @server.route(BLOCK, order="none")
    async def block_until_cancelled(request):
        events[request.body + b" started"].set()
        try:
            await trio.sleep_forever()
        finally:
            events[request.body + b" cancelled"].set()

    @server.route(STREAM)
    async def stream_items(request):
        try:
            for index in range(ITEM_COUNT):
                item_counts[request.body] += 1
                yield create_item(index)
        finally:
            events[request.body + b" closed"].set()

    @server.route(STREAM_THEN_FAIL)
    async def stream_then_fail(request):
        yield b"first"
        raise RemoteError(1001, "stream error")

    @server.route(GET_ITEM_COUNT, order="none")
    async def get_item_count(request):
        return b"%d" % item_counts[request.body]

    @server.route(PUSH)
    async def push_messages(request):
        for index in range(int(request.body)):
            request.peer.push(b"%d" % index, type=PUSH, headers={"index": str(index)})

    @server.route(APPEND)
    async def append_body(request):
        key, body = request.body.split()
        appended_bodies[key].append(body)
        if body == b"last":
            events[key + b" appended"].set()

    @server.route(GET_APPENDED)
    async def get_appended(request):
        await events[request.body + b" appended"].wait()
        return b" ".join(appended_bodies[request.body])

    if HAS_EXTENSIONS:
        add_extension_routes(server)
    return server


def add_extension_routes(server):
    @server.route(FAIL_WITH_DETAILS)
    async def fail_with_details(request):
        raise RemoteError(1001, "declined", {"balance": 5})

    @server.route(CALL_PEER)
    async def call_peer(request):
        with pytest.raises(RemoteError) as caught:
            await request.peer.call(b"")
        return str(caught.value).encode()

    @server.route(REPLY_WITH_NAME)
    async def reply_with_name(request):
        return Message(b"", type="name")

    @server.route(PUSH_WITH_NAME)
    async def push_with_name(request):
        with pytest.raises(pipeclient.ProtocolError) as caught:
            request.peer.push(b"", type="name")
        return str(caught.value).encode()

    @server.route(UPLOAD, request_stream=True)
    async def read_upload(request):
        return b"".join([item.body async for item in request.stream])


async def main(certificate_directory):
    events = defaultdict(trio.Event)
    server = create_server(events, on_connect=check_token)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(certificate_directory / "server.pem")
    async with (
        server.listen("tcp://127.0.0.1:0") as tcp_address,
        server.listen("tls://127.0.0.1:0", tls=tls) as tls_address,
        create_server(events).listen("udp://127.0.0.1:0") as udp_address,  # UDP bars on_connect.
    ):
        addresses = {"tcp": tcp_address, "tls": tls_address, "udp": udp_address}
        async with server.listen("tcp://127.0.0.1:0") as addresses["shutdown"]:
            print(json.dumps({"package": pipeclient.__file__, "addresses": addresses}), flush=True)
            await events[b"shutdown"].wait()
        events[b"shutdown complete"].set()
        await trio.sleep_forever()


if __name__ == "__main__":
    trio.run(main, Path(sys.argv[1]))
