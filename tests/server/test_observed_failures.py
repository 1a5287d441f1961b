"""What a server's observer is told of refusals and crashes, and which metric series result."""

import gc
import socket
import ssl
import traceback
import weakref

import pytest
import trustme
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from timeouts import wait_until

import pipeclient
from pipeclient import ConnectFailed, ErrorCode, Limits, Message, Observer, RemoteError
from pipeclient.otel import OpenTelemetryObserver
from server_stub import SLEEP, Server, reference


class Recorder(Observer):
    def __init__(self):
        self.events, self.outcomes, self.tracebacks = [], [], []

    def connected(self, address):
        self.events.append("connected")

    def connect_failed(self, address, error):
        self.events.append(error)

    def request_ended(self, request, outcome, duration):
        self.outcomes.append(outcome)
        self.tracebacks.append("".join(traceback.format_exception(outcome)))


class Local:
    """Stands for a body, since bytes cannot be weakly referenced."""


@pytest.mark.parametrize(
    "error", [RemoteError(ErrorCode.UNAUTHORIZED), KeyError("token")], ids=repr
)
async def test_observer_is_told_of_a_refusal_by_on_connect(error):
    def refuse_peer(peer):
        raise error

    recorder = Recorder()
    async with Server(observer=recorder, on_connect=refuse_peer).listen() as address:
        with pytest.raises(ConnectFailed):
            async with pipeclient.connect(address, reconnect=None):
                pass
    [refusal] = recorder.events
    is_crash = isinstance(error, KeyError)
    expected = (ErrorCode.INTERNAL, error) if is_crash else (ErrorCode.UNAUTHORIZED, None)
    assert (refusal.code, refusal.__cause__) == expected


async def test_observer_is_told_of_a_connection_past_max_connections():
    recorder = Recorder()
    server = Server(observer=recorder, max_connections=1)
    async with server.listen() as address, pipeclient.connect(address):
        with pytest.raises(ConnectFailed):
            async with pipeclient.connect(address, reconnect=None):
                pass
    connected, refusal = recorder.events
    assert (connected, refusal.code) == ("connected", ErrorCode.OVERLOADED)


@pytest.mark.parametrize("scheme", ["tcp", "tls"])
async def test_observer_is_told_of_a_failed_handshake(scheme):
    recorder, context = Recorder(), None
    if scheme == "tls":
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    async with Server(observer=recorder).listen(f"{scheme}://127.0.0.1:0", tls=context) as address:
        with socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2]))) as sock:
            sock.sendall(b"GET / HTTP/1.1\r\nHost: example\r\n\r\n")
        await wait_until(lambda: recorder.events)
    [error] = recorder.events
    assert type(error) is (ConnectFailed if context else pipeclient.ProtocolError)


@pytest.mark.parametrize("kind", ["thread", "async", "generator", "async generator", "group"])
async def test_crash_is_the_cause_for_the_observer_only_and_holds_no_locals(kind, monkeypatch):
    monkeypatch.setattr("server_stub.config.log.disabled", True)  # pytest stores log records.
    recorder, references = Recorder(), []

    def crash(request):
        local = Local()
        references.append(weakref.ref(local))
        raise KeyError("secret")

    async def crash_on_loop(request):
        crash(request)

    def crash_in_generator(request):
        yield crash(request)

    async def crash_in_async_generator(request):
        yield crash(request)

    def crash_in_group(request):
        try:
            crash(request)
        except KeyError as error:
            raise ExceptionGroup("", [error]) from None

    handlers = {"thread": crash, "async": crash_on_loop, "group": crash_in_group}
    handlers |= {"generator": crash_in_generator, "async generator": crash_in_async_generator}
    server = Server(observer=recorder)
    server.route(0)(handlers[kind])

    async def send_request(client):
        if "generator" not in kind:
            await client.call(b"")
        async with client.stream(b"") as items:
            await anext(items)

    gc.disable()
    try:
        async with server.listen() as address, pipeclient.connect(address) as client:
            with pytest.raises(RemoteError) as caught:
                await send_request(client)
            await wait_until(lambda: recorder.outcomes and references[0]() is None)
    finally:
        gc.enable()
    assert "secret" not in caught.value.message
    assert type(recorder.outcomes[0].__cause__) is (ExceptionGroup if kind == "group" else KeyError)
    assert "in crash\n" in recorder.tracebacks[0]


def create_metric_observer(**options):
    reader = InMemoryMetricReader()

    def get_series(side):
        metrics = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
        [metric] = [each for each in metrics if each.name == f"rpc.{side}.call.duration"]
        names = "rpc.method", "rpc.status_code", "error.type"
        return {tuple(map(point.attributes.get, names)) for point in metric.data.data_points}

    provider = MeterProvider([reader], shutdown_on_exit=False)
    return OpenTelemetryObserver(meter_provider=provider, **options), get_series


async def test_rejected_requests_and_one_way_messages_of_unknown_types_share_series():
    observer, get_series = create_metric_observer()
    server = reference(observer=observer, limits=Limits(max_in_flight=1))
    async with server.listen("udp://127.0.0.1:0") as address, pipeclient.connect(address) as client:
        id = await client.send(b"0.2", type=SLEEP)
        for type in range(1000, 1010):
            await client.notify(b"", type=type)
        await client.call_many([Message(b"", type=n) for n in range(1000, 1010)], True)
        await client.receive(id)
    assert {method for method, _, _ in get_series("server")} == {"_OTHER", str(SLEEP)}
    assert ("_OTHER", "OVERLOADED", "OVERLOADED") in get_series("server")


async def test_only_listed_application_codes_get_series():
    observer, get_series = create_metric_observer(error_codes=[1001])
    server = Server(observer=observer)

    @server.route(0)
    async def fail_with_code(request):
        raise RemoteError(int(request.body))

    async with server.listen() as address, pipeclient.connect(address, observer=observer) as client:
        await client.call_many([b"%d" % code for code in range(1000, 1010)], return_errors=True)
    assert get_series("client") == {("0", "1001", "1001"), ("0", "_OTHER", "_OTHER")}
    assert get_series("server") == {("0", "1001", None), ("0", "_OTHER", None)}
