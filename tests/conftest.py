import inspect
import math
import os
import signal

import pytest
from client_adapters import CLIENT_BACKENDS, connect, select_backend
from clients import open_test_client
from hypothesis import HealthCheck, settings

import pipeclient.message
import server_stub
from pipeclient.client import streams

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


IS_COMPILED = not pipeclient.message.__file__.endswith(".py")
# The tests that build a wheel would otherwise each spend minutes in the C compiler.
os.environ["PIPECLIENT_PURE"] = "1"


def pytest_addoption(parser):
    parser.addoption("--compiled", action="store_true", help="require the compiled build")


def pytest_runtest_setup(item):
    if IS_COMPILED and (marker := item.get_closest_marker("pure_only")):
        pytest.skip(marker.args[0])


def pytest_configure(config):
    if config.getoption("--compiled") and not IS_COMPILED:
        raise pytest.UsageError(f"{pipeclient.message.__file__} is not compiled")
    config.addinivalue_line("markers", "pure_only(reason): not on the compiled build")
    config.addinivalue_line("markers", "on_all_clients: run each async test on every client")
    config.addinivalue_line("markers", "exempt(*backends, reason): not on these clients")


def pytest_generate_tests(metafunc):
    test = metafunc.definition
    if test.get_closest_marker("on_all_clients") and inspect.iscoroutinefunction(metafunc.function):
        exempted = {name for mark in test.iter_markers("exempt") for name in mark.args}
        names = [name for name in CLIENT_BACKENDS if name not in exempted]
        metafunc.parametrize("client_backend", names, indirect=True)


@pytest.fixture(autouse=True)
def client_backend(request):
    """The name of the client that `client_adapters.connect` opens."""
    name = getattr(request, "param", "trio")
    with select_backend(name):
        yield name


@pytest.fixture(autouse=True)
def short_link(request, monkeypatch):
    """On a loaded machine, a slow handshake must not pass for a long link and change a window."""
    if "autojump_clock" not in request.fixturenames:
        monkeypatch.setattr(streams, "_LONG_LINK_SECONDS", math.inf)


@pytest.fixture
def default_sigint():
    """A shell starts background jobs with SIGINT ignored, and trio keeps that setting."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture
def server():
    return server_stub.reference()


@pytest.fixture
async def address(server):
    """`server` on a real loopback socket."""
    async with server.listen("tcp://127.0.0.1:0") as bound:
        yield bound


@pytest.fixture
async def tcp_client(address):
    async with connect(address) as client:
        yield client


@pytest.fixture
async def client(server):
    """A client connected to `server` in memory, so that a mock clock works."""
    async with open_test_client(server) as client:
        yield client
