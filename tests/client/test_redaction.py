"""Peer data reaches the caller's exception, but no log record or span."""

import dataclasses
import logging
from typing import Literal

import pytest
import trio
from client_adapters import connect, on_all_clients, trio_only
from clients import open_test_client
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from raw_peers import ERROR, HEADERS, NOTIFY, REPLY, pack_frame, pack_hello
from timeouts import wait_until

import pipeclient
from pipeclient import ErrorCode, Message, PipeError, RemoteError
from pipeclient.layouts import Const, Id, Layout, Length, Value
from pipeclient.otel import OpenTelemetryObserver
from pipeclient.typed import Method
from server_stub import FAIL, Server, Stub, in_memory

pytestmark = on_all_clients

SECRET = "hunter2"
BODY = SECRET.encode()
LAYOUT = Layout([Length(1, "body"), Id(1)])
INVALID_HEADERS = b"\0\7" + BODY


def parse_number(*messages):
    return int(messages[-1].body)


SERVER_OUTPUTS = {
    "not a hello": (None, BODY * 3),
    "invalid hello": (None, pack_hello(max_frame=SECRET)),
    "refusal": (None, pack_frame(ERROR, 0, BODY, arg=ErrorCode.UNAUTHORIZED)),
    "closing error": (None, pack_hello() + pack_frame(ERROR, 0, BODY, arg=1000)),
    "deadline": (None, pack_hello() + pack_frame(ERROR, 1, BODY, arg=ErrorCode.DEADLINE)),
    "too large": (None, pack_hello() + pack_frame(ERROR, 1, BODY, arg=ErrorCode.TOO_LARGE)),
    "partial frame": (None, pack_hello() + pack_frame(REPLY, 1, BODY * 2)[:-1]),
    "header block": (None, pack_hello() + pack_frame(REPLY, 1, INVALID_HEADERS, flags=HEADERS)),
    "constant": (Layout([Const(8, 0), Length(1, "body"), Id(1)]), BODY * 2),
    "is_reply": (dataclasses.replace(LAYOUT, is_reply=parse_number), b"\7\0" + BODY),
    "matches_request": (dataclasses.replace(LAYOUT, matches_request=parse_number), b"\7\0" + BODY),
}


@pytest.fixture(autouse=True)
def capture_all_levels(caplog):
    caplog.set_level(logging.DEBUG)


@pytest.mark.parametrize("case", SERVER_OUTPUTS)
async def test_client_redacts_logs_and_spans(case, caplog, nursery, autojump_clock):
    layout, output = SERVER_OUTPUTS[case]
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))

    async def send_output(stream):
        hello = pack_hello() if output.startswith(pack_hello()) else b""
        await stream.send_all(hello)
        await trio.sleep(1)
        await stream.send_all(output.removeprefix(hello))
        await stream.send_eof()

    async def open_stream():
        local_stream, remote_stream = trio.testing.memory_stream_pair()
        nursery.start_soon(send_output, remote_stream)
        return local_stream

    observer = OpenTelemetryObserver(tracer_provider=provider)
    options = {"layout": layout, "observer": observer, "lazy": True}
    async with connect(open_stream, **options) as client:
        request_id = await client.send(b"")
    with pytest.raises(PipeError, match=SECRET):
        await client.receive(request_id)
    [span] = exporter.get_finished_spans()
    assert "never received" in caplog.text
    assert SECRET not in caplog.text + span.to_json()


@pytest.mark.parametrize(
    "data",
    [
        BODY * 3,
        pack_hello(max_frame=SECRET),
        pack_hello() + pack_frame(ERROR, 0, BODY, arg=1000),
        pack_hello() + pack_frame(NOTIFY, 0, BODY * 2)[:-1],
        pack_hello() + pack_frame(NOTIFY, 0, INVALID_HEADERS, flags=HEADERS),
    ],
)
@trio_only("it opens no client")
async def test_server_redacts_wire_errors(data, server, caplog, autojump_clock):
    async with in_memory(server) as open_stream:
        stream = await open_stream()
        await stream.send_all(data)
        await stream.send_eof()
        await trio.sleep(5)
    assert caplog.records
    assert SECRET not in caplog.text


@pytest.mark.parametrize(
    ("layout", "data"),
    [(None, pack_frame(NOTIFY, 0, INVALID_HEADERS, flags=HEADERS)), (LAYOUT, BODY)],
)
@trio_only("it opens no client")
async def test_server_redacts_invalid_datagrams(layout, data, caplog):
    async with Server(layout=layout).listen("udp://127.0.0.1:0") as address:
        with trio.socket.socket(type=trio.socket.SOCK_DGRAM) as sock:
            await sock.sendto(data, ("127.0.0.1", int(address.rpartition(":")[2])))
            await wait_until(lambda: "dropped a datagram" in caplog.text)
    assert SECRET not in caplog.text


async def test_traceback_omits_the_decoder_message_but_not_the_users(client, caplog):
    method, proxy = Method(0, str, Literal["ok"]), Server()

    @proxy.route(0)
    async def forward_request(request):
        try:
            await client.invoke(method, request.body.decode())
        except PipeError as error:
            raise LookupError("backend failed") from error

    async with open_test_client(proxy) as proxy_client:
        with pytest.raises(RemoteError, match="INTERNAL"):
            await proxy_client.call(BODY)
    assert "LookupError: backend failed" in caplog.text
    assert "in forward_request" in caplog.text
    assert SECRET not in caplog.text


async def test_invalid_header_value_of_a_reply_is_not_logged(caplog, autojump_clock):
    layout = Layout([Length(1, "body"), Id(1), Value("unit", 1)])
    server = Server(layout=layout, error_reply=lambda request, error: b"failed")

    @server.route(0)
    async def reply_with_invalid_header(request):
        return Message(b"", headers={"unit": SECRET})

    async with open_test_client(server, layout=layout) as client:
        assert (await client.call(b"")).body == b"failed"
    assert "'unit'" in caplog.text
    assert SECRET not in caplog.text


def test_failure_without_a_callback_is_logged_without_the_servers_text(caplog):
    with (
        Stub() as stub,
        pytest.raises(RemoteError, match=SECRET),
        pipeclient.blocking.Client(stub.address) as client,
    ):
        client.submit(BODY, print, type=FAIL)
    assert "RemoteError: error 1000" in caplog.text
    assert SECRET not in caplog.text
