"""Runs each test here with its servers on trio, and again with them on asyncio.

`@pytest.mark.server_backends(*names, reason=...)` selects other backends. "uvloop" applies only to
`run_server_process`. Handlers may use the trio functions that `server_backends.py` translates.
"""

import selectors

import pytest
from processes import run_server_process
from server_backends import move_servers_to_asyncio

DEFAULT_BACKENDS = "trio", "asyncio"


def pytest_configure(config):
    config.addinivalue_line("markers", "server_backends(*names, reason): the backends to run on")


def pytest_generate_tests(metafunc):
    marker = metafunc.definition.get_closest_marker("server_backends")
    metafunc.parametrize(
        "server_backend", marker.args if marker else DEFAULT_BACKENDS, indirect=True
    )


def pytest_collection_modifyitems(items):
    """Apply the markers of single parameters, which `pytest_generate_tests` cannot see."""

    def is_selected(item):
        marker = item.get_closest_marker("server_backends")
        return marker is None or item.callspec.params["server_backend"] in marker.args

    items[:] = filter(is_selected, items)


@pytest.fixture(autouse=True)
def server_backend(request, monkeypatch):
    def run_process_on_backend(*arguments):
        return run_server_process(*(arguments or ["127.0.0.1:0"]), f"--backend={request.param}")

    if request.param == "uvloop":
        pytest.importorskip("uvloop")
    if request.param == "asyncio":
        if not hasattr(selectors.DefaultSelector, "fileno"):
            pytest.skip("the hosted loop needs an epoll or kqueue selector")
        move_servers_to_asyncio(monkeypatch)
    if hasattr(request.module, "run_server_process"):
        monkeypatch.setattr(request.module, "run_server_process", run_process_on_backend)
    return request.param
