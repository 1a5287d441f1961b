"""The programs and names in the released commit's docs still work on the working tree."""

import json
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import documented_names
import pytest
from doc_programs import read_programs, run_program

from benchmarks.environments import EnvironmentUnavailable, export_release


def list_release_pages():
    with TemporaryDirectory() as directory:
        try:
            export_release(directory, "README.md", "docs")
        except EnvironmentUnavailable:
            return ["README.md"]  # One test remains, which `release_docs_root` skips or fails.
        return list(read_programs(Path(directory)))


@pytest.mark.parametrize("page", list_release_pages())
def test_released_program_runs(page, release_docs_root, tmp_path):
    result = run_program(read_programs(release_docs_root)[page], tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture(scope="module")
def released_names(release_environment, release_docs_root):
    command = [release_environment.python, documented_names.__file__, release_docs_root]
    output = json.loads(subprocess.check_output(command, env=release_environment.get_variables()))
    assert Path(output["package"]).is_relative_to(release_environment.import_paths[0])
    return output["names"]


def test_released_names_resolve(released_names):
    assert [name for name in released_names if not documented_names.is_defined(name)] == []


@pytest.mark.parametrize(
    "name",
    [
        "pipeclient.client.options.SharedOptions",
        "pipeclient.Client:call_many",
        "pipeclient.aio.Client:statistics",
        "pipeclient.ConnectOptions:connect_timeout",
        "pipeclient.Limits:max_frame",
        "pipeclient.ErrorCode:OVERLOADED",
        "pipeclient.errors.RemoteError:code",
        "pipeclient.layouts.NINE_P",
        "server_stub.SHA256",
        "server_stub.Peer:hello",
        "server_stub.fixtures.pipe_server",
    ],
)
def test_each_kind_of_name_is_collected(name, released_names):
    assert name in released_names


@pytest.mark.parametrize(
    "name", ["pipeclient.absent", "pipeclient.absent.Client:call", "pipeclient.Client:absent"]
)
def test_an_absent_name_is_detected(name):
    assert not documented_names.is_defined(name)
