import asyncio
import contextlib
import subprocess
import sys

import pytest
import trio
from client_adapters import connect, on_all_clients, trio_only
from opentelemetry import baggage, context, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

import pipeclient
import server_stub
from pipeclient import aio, blocking
from pipeclient.layouts import MODBUS_TCP
from pipeclient.otel import OpenTelemetryObserver
from pipeclient.typed import ClientStreamMethod
from server_stub import FAIL, SLEEP

pytestmark = on_all_clients

ON_LOOP, ON_THREAD, STREAMED, CRASH, UNKNOWN = range(100, 105)


class Telemetry:
    def __init__(self):
        self._exporter, self._reader = InMemorySpanExporter(), InMemoryMetricReader()
        tracer_provider = TracerProvider(shutdown_on_exit=False)
        tracer_provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        meter_provider = MeterProvider([self._reader], shutdown_on_exit=False)
        self.span = tracer_provider.get_tracer("test").start_as_current_span
        self.observer = OpenTelemetryObserver(
            {0: "demo/echo"}, tracer_provider=tracer_provider, meter_provider=meter_provider
        )

    def get_spans(self, kind):
        return [span for span in self._exporter.get_finished_spans() if span.kind == kind]

    def get_metrics(self):
        [resource] = self._reader.get_metrics_data().resource_metrics
        return {metric.name: metric for metric in resource.scope_metrics[0].metrics}


@pytest.fixture
def telemetry():
    return Telemetry()


@pytest.fixture
def server(telemetry):
    server = server_stub.reference(observer=telemetry.observer)

    @server.route(ON_THREAD)
    def get_current_span_info(request):
        return b"%d %s" % (
            trace.get_current_span().get_span_context().span_id,
            baggage.get_baggage("tenant").encode(),
        )

    @server.route(ON_LOOP)
    async def handle_on_loop(request):
        await trio.lowlevel.checkpoint()
        return get_current_span_info(request)

    @server.route(STREAMED)
    async def stream_span_info(request):
        yield get_current_span_info(request)

    server.route(CRASH)(lambda request: 1 / 0)
    return server


@pytest.fixture
async def client(address, telemetry):
    async with connect(address, observer=telemetry.observer) as client:
        yield client


@contextlib.contextmanager
def open_caller_span(telemetry):
    token = context.attach(baggage.set_baggage("tenant", "acme"))
    with telemetry.span("caller") as span:
        yield
        assert trace.get_current_span() is span
    context.detach(token)


async def call_with_async_client(client_context, telemetry):
    async with client_context as client:
        with open_caller_span(telemetry):
            replies = [await client.call(b"", type=ON_LOOP)]
            replies += await client.call_many([b""], type=ON_THREAD)
            async with client.map([b""], type=ON_LOOP) as results:
                replies += [reply async for _, reply in results]
            async with client.stream(b"", type=STREAMED) as items:
                replies += [item async for item in items]
    return replies


def call_from_trio(address, telemetry):
    return trio.run(
        call_with_async_client, connect(address, observer=telemetry.observer), telemetry
    )


def call_from_asyncio(address, telemetry):
    return asyncio.run(
        call_with_async_client(aio.Client(address, observer=telemetry.observer), telemetry)
    )


def call_from_thread(address, telemetry):
    with (
        blocking.Client(address, observer=telemetry.observer) as client,
        open_caller_span(telemetry),
    ):
        replies = [client.call(b"", type=ON_LOOP), *client.call_many([b""], type=ON_THREAD)]
        with client.map([b""], type=ON_LOOP) as results:
            replies += [reply for _, reply in results]
        with client.stream(b"", type=STREAMED) as items:
            return [*replies, *items]


@pytest.mark.parametrize("make_calls", [call_from_trio, call_from_asyncio, call_from_thread])
@trio_only("it opens each kind of client itself")
async def test_trace_context_propagates_from_the_caller_to_the_handler(
    address, telemetry, make_calls
):
    replies = await trio.to_thread.run_sync(make_calls, address, telemetry)
    [caller] = telemetry.get_spans(SpanKind.INTERNAL)
    client_spans, server_spans = (
        telemetry.get_spans(SpanKind.CLIENT),
        telemetry.get_spans(SpanKind.SERVER),
    )
    assert len(replies) == 4
    for client_span, server_span, reply in zip(client_spans, server_spans, replies, strict=True):
        assert client_span.parent == caller.context
        assert server_span.parent.span_id == client_span.context.span_id
        assert server_span.context.trace_id == caller.context.trace_id
        assert reply.body == b"%d acme" % server_span.context.span_id


async def test_spans_and_durations_follow_the_conventions(client, address, telemetry):
    await client.call_many([b"a", b"b"])
    common_attributes = {
        "rpc.system.name": "pipeclient",
        "rpc.method": "demo/echo",
        "rpc.status_code": "OK",
    }
    server_attributes = {
        "server.address": "127.0.0.1",
        "server.port": int(address.rpartition(":")[2]),
    }
    client_span, server_span = (
        telemetry.get_spans(SpanKind.CLIENT)[0],
        telemetry.get_spans(SpanKind.SERVER)[0],
    )
    assert client_span.name == server_span.name == "demo/echo"
    assert client_span.attributes == common_attributes | server_attributes
    assert (
        server_span.attributes.items()
        > (common_attributes | {"network.peer.address": "127.0.0.1"}).items()
    )
    for name, attributes in [
        ("rpc.client.call.duration", common_attributes | server_attributes),
        ("rpc.server.call.duration", common_attributes),
    ]:
        metric = telemetry.get_metrics()[name]
        [point] = metric.data.data_points
        assert (metric.unit, point.count, point.attributes) == ("s", 2, attributes)
        assert point.explicit_bounds[-1] == 10


@pytest.mark.parametrize(
    ("type", "status", "is_server_error"),
    [(FAIL, "1000", False), (SLEEP, "BAD_REQUEST", False), (CRASH, "INTERNAL", True)],
)
async def test_server_span_fails_only_on_a_server_error(
    client, telemetry, type, status, is_server_error
):
    with pytest.raises(pipeclient.RemoteError):
        await client.call(b"hunter2", type=type, headers={"token": "hunter2"})
    for kind, failed in [(SpanKind.CLIENT, True), (SpanKind.SERVER, is_server_error)]:
        [span] = telemetry.get_spans(kind)
        assert (span.name, span.attributes["rpc.status_code"]) == (str(type), status)
        assert span.attributes.get("error.type") == (status if failed else None)
        assert span.status.status_code == (StatusCode.ERROR if failed else StatusCode.UNSET)
        assert "hunter2" not in span.to_json()


async def test_failure_in_the_client_is_named_by_its_class(telemetry, autojump_clock):
    async with connect(trio.sleep_forever, lazy=True, observer=telemetry.observer) as c:
        with pytest.raises(pipeclient.RequestTimeout) as caught:
            await c.call(b"", timeout=1)
    [span] = telemetry.get_spans(SpanKind.CLIENT)
    assert span.attributes["error.type"] == "RequestTimeout"
    assert span.status.description == str(caught.value)


async def test_unknown_types_share_one_time_series(client, telemetry):
    await client.call_many([pipeclient.Message(b"", type=UNKNOWN + n) for n in range(5)], True)
    [point] = telemetry.get_metrics()["rpc.server.call.duration"].data.data_points
    assert (point.count, point.attributes["rpc.method"]) == (5, "_OTHER")
    span = telemetry.get_spans(SpanKind.SERVER)[0]
    assert (span.name, span.attributes["rpc.method_original"]) == ("pipeclient", str(UNKNOWN))


@pytest.mark.parametrize("headers", [None, {"traceparent": "nonsense"}])
async def test_request_without_a_parent_starts_its_own_trace(server, telemetry, headers):
    with telemetry.span("main"):
        async with server.listen() as address, connect(address) as client:
            await client.call(b"", headers=headers)
    assert [span.parent for span in telemetry.get_spans(SpanKind.SERVER)] == [None]


async def test_layout_gets_spans_that_are_not_linked(telemetry, caplog):
    options = {"layout": MODBUS_TCP, "observer": telemetry.observer}
    async with (
        server_stub.reference(**options).listen() as address,
        connect(address, **options) as client,
    ):
        await client.call(b"x", headers={"unit": 3})
    spans = telemetry.get_spans(SpanKind.CLIENT) + telemetry.get_spans(SpanKind.SERVER)
    assert [span.parent for span in spans] == [None, None]
    assert not caplog.records


async def test_without_an_sdk_requests_still_work(address, caplog):
    async with connect(address, observer=OpenTelemetryObserver()) as client:
        assert (await client.call(b"x")).body == b"x"
    assert not caplog.records


def test_import_without_the_extra_names_the_install_command():
    program = "import sys; sys.modules['opentelemetry'] = None; import pipeclient.otel"
    completed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert completed.stderr.endswith("pip install opentelemetry-api\n")


def get_points(telemetry, side):
    return telemetry.get_metrics()[f"rpc.{side}.call.duration"].data.data_points


async def test_name_is_the_method_unless_it_has_no_route(server, client, telemetry):
    server.route("demo.ping")(lambda request: None)
    names = ["demo.ping", *(f"unknown.{index}" for index in range(5))]
    await client.call_many([pipeclient.Message(b"", type=name) for name in names], True)
    for side, kind in [("client", SpanKind.CLIENT), ("server", SpanKind.SERVER)]:
        counts = {each.attributes["rpc.method"]: each.count for each in get_points(telemetry, side)}
        assert counts == {"demo.ping": 1, "_OTHER": 5}
        assert {span.name for span in telemetry.get_spans(kind)} == {"demo.ping", "pipeclient"}


@pytest.mark.parametrize("is_blocking", [False, True])
async def test_upload_is_one_span_that_is_current_in_its_handler(
    server, client, telemetry, is_blocking
):
    def get_span_id(values, request):
        assert list(values) == [1, 2, 3]
        return trace.get_current_span().get_span_context().span_id

    async def get_span_id_on_loop(values, request):
        return get_span_id([value async for value in values], request)

    method = ClientStreamMethod("demo.upload", int, int)
    server.method(method)(get_span_id if is_blocking else get_span_id_on_loop)
    span_id = await client.invoke(method, [1, 2, 3])
    [client_span], [server_span] = map(telemetry.get_spans, [SpanKind.CLIENT, SpanKind.SERVER])
    assert (client_span.name, server_span.name) == ("demo.upload", "demo.upload")
    assert server_span.parent.span_id == client_span.context.span_id
    assert server_span.context.span_id == span_id


async def test_each_of_several_observers_ends_its_own_span(address, telemetry):
    first, second = Telemetry(), Telemetry()
    async with connect(address, observer=[first.observer, second.observer]) as client:
        await client.call(b"")
    [first_span], [second_span] = (each.get_spans(SpanKind.CLIENT) for each in (first, second))
    assert first_span.context != second_span.context
    assert telemetry.get_spans(SpanKind.SERVER)[0].parent.span_id == second_span.context.span_id


@pytest.fixture
def peer_call_route(server):
    @server.route("ask")
    async def call_peer(request):
        return await request.peer.call(b"", type=request.body.decode())


def get_current_span_id(message):
    return b"%d" % trace.get_current_span().get_span_context().span_id


async def test_peer_call_continues_the_trace_and_has_no_series_for_each_client(
    peer_call_route, address, telemetry
):
    client_telemetry = Telemetry()
    options = {"observer": client_telemetry.observer, "on_request": get_current_span_id}
    for _ in range(3):
        async with connect(address, **options) as client:
            reply = await client.call(b"confirm", type="ask")
    handler_span = telemetry.get_spans(SpanKind.SERVER)[-1]
    call_span = telemetry.get_spans(SpanKind.CLIENT)[-1]
    answer_span = client_telemetry.get_spans(SpanKind.SERVER)[-1]
    assert call_span.name == answer_span.name == "confirm"
    assert call_span.parent == handler_span.context
    assert call_span.attributes["network.peer.address"] == "127.0.0.1"
    assert answer_span.parent.span_id == call_span.context.span_id
    assert reply.body == b"%d" % answer_span.context.span_id
    [point] = get_points(telemetry, "client")
    assert (point.count, point.attributes["rpc.method"]) == (3, "confirm")


async def test_names_that_a_server_chooses_have_a_bounded_number_of_series(
    peer_call_route, address
):
    telemetry = Telemetry()
    async with connect(address, observer=telemetry.observer, on_request=get_current_span_id) as c:
        await c.call_many([b"%d" % index for index in [*range(140), 0]], type="ask")
    counts = {each.attributes["rpc.method"]: each.count for each in get_points(telemetry, "server")}
    assert (len(counts), counts["_OTHER"], counts["0"]) == (129, 12, 2)
    assert telemetry.get_spans(SpanKind.SERVER)[-2].name == "139"
