"""The pytest fixtures, in a user project that has installed the wheel."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.server_backends("trio", reason="the sample project selects its own")

ROOT = Path(__file__).parents[3]

PASSING_TESTS = """
import os

import pytest
import trio

import pipeclient.aio
import pipeclient.blocking
import server_stub
from server_stub import SLEEP

CHARGE = 20


def test_the_wheel_is_what_runs():
    for package in (pipeclient, server_stub):
        assert package.__file__.startswith(os.environ["PYTHONPATH"])


def test_plain(pipe_server):
    stub = pipe_server()
    stub.reply(CHARGE, b"ok")
    stub.faults.disconnect("after", times=1)
    with pipeclient.blocking.Client(stub.address) as client:
        assert client.call(b"", type=CHARGE, idempotent=True).body == b"ok"
    assert len(stub.wait_for(2, CHARGE)) == 2


@pytest.mark.asyncio
async def test_asyncio(pipe_server):
    stub = pipe_server()
    held = stub.faults.hold()
    async with pipeclient.aio.Client(stub.address) as client:
        id = await client.send(b"held")
        await stub.arrived(1, timeout=60)
        held.release()
        assert (await client.receive(id)).body == b"held"


@pytest.mark.trio
async def test_trio(pipe_server):
    stub = pipe_server()
    async with pipeclient.connect(stub.address) as client:
        await client.notify(b"seen")
        assert (await stub.arrived(1, timeout=60))[0].body == b"seen"


@pytest.mark.trio
async def test_an_hour_in_memory(pipe_client, pipe_faults, autojump_clock):
    pipe_faults.drop()
    with pytest.raises(pipeclient.RequestTimeout):
        await pipe_client.call(b"", timeout=3600)
    assert trio.current_time() == 3600


@pytest.mark.trio
async def test_teardown_does_not_wait_for_what_is_pending(pipe_client):
    await pipe_client.submit(b"3600", print, type=SLEEP)
"""

FAILING_TESTS = """
import contextlib

import pytest

import pipeclient.blocking
import server_stub

server = server_stub.Server()


@server.route(0)
def assert_expected_body(request):
    assert request.body == b"expected"


@pytest.mark.parametrize("swallowed", [(), pipeclient.RemoteError])
def test_wrong_request(pipe_server, swallowed):
    with pipeclient.blocking.Client(pipe_server(server).address) as client:
        with contextlib.suppress(swallowed):
            client.call(b"surprise")
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "-d", directory]
    subprocess.run(build, cwd=ROOT, check=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index"]
    subprocess.run([*pip, "--target", directory / "site", *directory.glob("*.whl")], check=True)
    return directory / "site"


@pytest.fixture
def run_project(site, tmp_path):
    def run_pytest(tests, *options):
        (tmp_path / "conftest.py").write_text('pytest_plugins = ["server_stub.fixtures"]')
        (tmp_path / "test_shop.py").write_text(tests)
        command = [sys.executable, "-m", "pytest", "-q", *options]
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    return run_pytest


@pytest.mark.parametrize("options", [[], ["-n", "2"]], ids=["alone", "xdist"])
def test_plain_asyncio_and_trio_tests_pass(run_project, options):
    result = run_project(PASSING_TESTS, *options)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "6 passed" in result.stdout


def test_handlers_failed_assertion_fails_the_test_and_is_shown(run_project):
    output = run_project(FAILING_TESTS, "--show-capture=no").stdout
    assert output.splitlines()[-1].startswith("2 failed in"), output
    assert output.count('>       assert request.body == b"expected"') == 2


def test_testing_extra_requires_pytest_and_pytest_trio(site):
    [metadata] = site.glob("*.dist-info/METADATA")
    requirements = [
        line for line in metadata.read_text().splitlines() if "extra == 'testing'" in line
    ]
    assert {line.split()[1].partition(">")[0] for line in requirements} == {"pytest", "pytest-trio"}
