"""pytest fixtures. Turn them on with `pytest_plugins = ["server_stub.fixtures"]` in conftest.py."""

from collections.abc import AsyncIterator, Callable, Generator, Iterator
from contextlib import ExitStack
from typing import Any, Final

import pytest
import trio

import pipeclient

from . import Faults, Stub, in_memory, reference

try:
    from pytest_trio import trio_fixture  # type: ignore[import-untyped]
except ImportError:  # `pipe_server` does without it.

    def _needs_pytest_trio(function: Callable[..., Any]) -> Any:
        def fail_test() -> None:
            pytest.fail("pipe_client needs a plugin: pip install pytest-trio", pytrace=False)

        return pytest.fixture(fail_test, name=function.__name__)

    trio_fixture = _needs_pytest_trio


_STUBS: Final = pytest.StashKey[list[Stub]]()


@pytest.fixture
def pipe_server(request: pytest.FixtureRequest) -> Iterator[Callable[..., Stub]]:
    """A factory that takes the arguments of `Stub`, and gives one that runs until the test ends."""
    stubs = request.node.stash[_STUBS] = list[Stub]()
    with ExitStack() as exit_stack:

        def start_stub(*args: Any, **options: Any) -> Stub:
            stubs.append(exit_stack.enter_context(Stub(*args, **options)))
            return stubs[-1]

        yield start_stub
        stubs.clear()  # pytest keeps the test's item to the end of the run.


@pytest.fixture
def pipe_faults() -> Faults:
    """The faults of the server behind `pipe_client`."""
    return Faults()


@trio_fixture  # type: ignore[untyped-decorator]
async def pipe_client(pipe_faults: Faults) -> AsyncIterator[pipeclient.Client]:
    """A `Client` joined to the reference server in memory, so that `autojump_clock` works."""
    with trio.CancelScope() as scope:
        async with (
            in_memory(reference(faults=pipe_faults)) as address,
            pipeclient.connect(address) as client,
        ):
            yield client
            scope.cancel()  # Leaving normally would wait for what the test has left pending.
            await trio.lowlevel.checkpoint()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    """Have a handler's crash fail the test itself. In teardown it would leave the test passed."""
    __tracebackhide__ = True
    try:
        yield
    except Exception, pytest.fail.Exception:
        _check_stubs(item)
        raise
    _check_stubs(item)


def _check_stubs(item: pytest.Item) -> None:
    __tracebackhide__ = True
    for stub in item.stash.get(_STUBS, []):
        stub.check()
