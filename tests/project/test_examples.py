"""The example programs, run as a user runs them."""

import random
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from subprocess import PIPE

import pytest
from processes import run_server_process

EXAMPLES = Path(__file__).parents[2] / "examples"


def build_command(name, *arguments):
    return [sys.executable, EXAMPLES / f"{name}.py", *map(str, arguments)]


def run_example(*arguments):
    return subprocess.run(build_command(*arguments), input="", capture_output=True, text=True)


@contextmanager
def start_example(*arguments):
    with subprocess.Popen(build_command(*arguments), stdin=PIPE, stdout=PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def file_server(tmp_path_factory):
    """A file server's address, and the content of its file `data`."""
    directory = tmp_path_factory.mktemp("served")
    (directory / "data").write_bytes(content := random.Random(1).randbytes(3_000_000))
    with run_server_process("127.0.0.1:0", "--files", str(directory)) as (_, address):
        yield address, content


def test_demo_runs():
    result = run_example("demo")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("size", [[], [3_000_000]], ids=["size unknown", "size given"])
def test_download_saves_the_file_and_completes_its_progress_bar(size, file_server, tmp_path):
    address, content = file_server
    result = run_example("download", address, "data", tmp_path / "copy", *size)
    assert result.returncode == 0, result.stderr
    assert result.stderr.endswith(f"[{'#' * 30}] 3,000,000 bytes\n")
    assert (tmp_path / "copy").read_bytes() == content


def test_failed_download_reports_the_cause_and_does_not_modify_the_target(file_server, tmp_path):
    (target := tmp_path / "copy").write_text("old")
    result = run_example("download", file_server[0], "missing", target)
    assert result.returncode == 1
    assert result.stderr.strip() == "download failed: BAD_REQUEST: 'missing': no such file"
    assert (list(tmp_path.iterdir()), target.read_text()) == ([target], "old")


def test_chat_members_receive_each_others_messages():
    with start_example("chat", "host", "127.0.0.1:0") as host:
        address = host.stdout.readline().split()[-1]
        with start_example("chat", "join", address, "ann") as ann:
            assert "you are ann" in ann.stdout.readline()
            assert "letters and digits" in run_example("chat", "join", address, "* ann").stderr
            with start_example("chat", "join", address, "bob") as bob:
                assert ann.stdout.readline() == "* bob joined\n"
                assert "you are bob" in bob.stdout.readline()
                print("hello\a", file=ann.stdin, flush=True)
                assert bob.stdout.readline() == "ann: hello\n"
                assert bob.communicate("bye\n")[0] == ""
                assert bob.returncode == 0
            assert [ann.stdout.readline() for _ in range(2)] == ["bob: bye\n", "* bob left\n"]


def test_crawler_finds_every_file_and_exits(tmp_path):
    for number in range(200):
        directory = tmp_path.joinpath(*str(number))
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "file").write_bytes(bytes(number))
    result = run_example("crawler", tmp_path)
    assert (result.returncode, result.stdout) == (0, "200 files, 19,900 bytes\n")


def test_crawler_reports_a_directory_that_it_cannot_list(tmp_path):
    result = run_example("crawler", tmp_path / "missing")
    assert result.returncode == 1
    assert result.stderr.startswith(f"{tmp_path / 'missing'}: error 1000")


def test_sqlite_store_handlers_use_aiosqlite_and_asyncio_timeout():
    result = run_example("sqlite_store")
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.splitlines() == [
        "WAIT color: green",
        "GET color: green",
        "WAIT size: no such key after 0.5 s",
    ]


def run_module(*arguments):
    command = [sys.executable, "-m", *arguments]
    return subprocess.run(command, cwd=EXAMPLES, capture_output=True, text=True)


def test_ledger_passes_its_own_tests():
    result = run_module("pytest", "-q", "-p", "no:cacheprovider", "ledger")
    assert result.returncode == 0, result.stdout + result.stderr


def test_ledger_client_uses_each_method(monkeypatch):
    monkeypatch.setenv("LEDGER_TOKEN", "token")
    monkeypatch.chdir(EXAMPLES)
    with run_server_process("127.0.0.1:0", "--app", "ledger.service:create_server") as (_, address):
        result = run_module("ledger", address)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.splitlines() == [
        "imported 2",
        "confirming Transfer(source='checking', destination='savings', amount=200000)",
        "Balance(account='checking', amount=50000)",
        "refused at a balance of 50000",
        "Balance(account='savings', amount=200500)",
        "entries [250000, -200000]",
        "Balance(account='checking', amount=50000)",
        "Balance(account='savings', amount=200500)",
    ]
