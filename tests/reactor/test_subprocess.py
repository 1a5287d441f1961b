import os
import subprocess
import sys
from functools import partial

import pytest
import trio
from client_adapters import connect, connect_pool, on_all_clients, trio_only

import pipeclient
from pipeclient import ConnectFailed, ConnectionLost, Subprocess
from pipeclient.layouts import Id, Layout, Length

pytestmark = [on_all_clients, pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")]

# `cat` is an echo server for this layout.
LAYOUT = Layout([Length(4, counts="after"), Id(4)])
SERVER = """
import os, trio, server_stub
server = server_stub.Server()
server.route(0)(lambda request: b"%d" % os.getpid())
pipes = trio.lowlevel.FdStream(os.dup(1)), trio.lowlevel.FdStream(os.dup(0))
trio.run(server.serve, trio.StapledStream(*pipes))
"""


@pytest.fixture(autouse=True)
def children(monkeypatch):
    """Every child that the test starts, which must be reaped and have no open pipe at its end."""
    started = []

    class RecordingPopen(subprocess.Popen):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            started.append(self)

    monkeypatch.setattr(subprocess, "Popen", RecordingPopen)
    yield started
    for child in started:
        assert child.returncode is not None
        assert all(pipe.closed for pipe in (child.stdin, child.stdout, child.stderr) if pipe)


def connect_shell(script, env=None, cwd=None, **options):
    return connect(Subprocess(["/bin/sh", "-c", script], env, cwd), layout=LAYOUT, **options)


def open_fifo(directory):
    """Its EOF shows that every process that had `directory/fifo` open has exited."""
    os.mkfifo(directory / "fifo")
    return trio.lowlevel.FdStream(os.open(directory / "fifo", os.O_RDONLY | os.O_NONBLOCK))


async def test_pipelined_calls_larger_than_the_pipe_buffer(children):
    bodies = [bytes([index]) * 10**index for index in range(7)] * 3
    async with connect_shell("exec cat") as client:
        assert [reply.body for reply in await client.call_many(bodies)] == bodies
    assert [child.returncode for child in children] == [0]


async def test_pool_has_one_child_for_each_connection(children):
    async with connect_pool([Subprocess([sys.executable, "-c", SERVER])], 2) as pool:
        replies = [await pool.pick(str(key)).call(b"") for key in range(20)]
    assert {int(reply.body) for reply in replies} == {child.pid for child in children}
    assert [child.returncode for child in children] == [0, 0]


async def test_env_and_cwd_reach_the_child(tmp_path):
    env = {**os.environ, "GREETING": "a $b"}
    async with connect_shell('printf %s "$GREETING" > output; exec cat', env, tmp_path):
        pass
    assert (tmp_path / "output").read_text() == "a $b"


async def test_close_waits_for_the_exit_and_ignores_the_status(children):
    async with connect_shell("cat; exec >&-; sleep 0.2; exit 3") as client:
        await client.call(b"x")
    assert children[0].returncode == 3


async def test_child_that_ignores_eof_is_killed_at_the_timeout(children):
    async with connect_shell("exec sleep 60", timeout=0.2):
        pass
    assert children[0].returncode == -9


async def test_exception_in_the_block_kills_the_child(children):
    with pytest.raises(KeyError):
        async with connect_shell("exec sleep 60"):
            raise KeyError
    assert children[0].returncode == -9


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("exit 3", "exited with status 3"),
        ("kill -TERM $$", "killed by signal 15"),
        ("exec sleep 60 >&-", "closed its standard output"),
    ],
)
async def test_early_exit_reports_the_status_and_the_escaped_stderr_tail(ending, expected):
    flood = "head -c 1000000 /dev/zero | tr '\\0' x >&2"
    script = rf"read line; {flood}; printf '\033[2Jlast\377\nline\n' >&2; {ending}"
    async with connect_shell(script, reconnect=None) as client:
        with pytest.raises(ConnectionLost, match=expected) as caught:
            await client.call(b"\n")
    text = str(caught.value)
    assert text.endswith("xxx\\x1b[2Jlast\ufffd\\nline")
    assert len(text) < 1300
    assert "last" not in caught.value.redacted_text


@pytest.mark.parametrize("ending", ["exec cat", "cat; wait"], ids=["exits", "ignores EOF"])
async def test_close_kills_the_descendants(tmp_path, ending):
    async with open_fifo(tmp_path) as fifo:
        script = f"exec 3> fifo; sleep 30 & {ending}"
        async with connect_shell(script, cwd=tmp_path, timeout=0.5) as client:
            await client.call(b"x", timeout=10)
        with trio.fail_after(10):
            assert await fifo.receive_some() == b""


async def test_exit_is_reported_while_a_descendant_has_the_output_open():
    async with connect_shell("sleep 30 & read line; exit 3", reconnect=None) as client:
        with pytest.raises(ConnectionLost, match="exited with status 3"):
            await client.call(b"\n", timeout=10)


def test_sigint_for_the_parents_process_group_does_not_reach_the_child():
    script = """
import os, signal, pipeclient
from pipeclient.layouts import Id, Layout, Length
signal.signal(signal.SIGINT, lambda *_: None)
address, layout = pipeclient.Subprocess(["cat"]), Layout([Length(4, counts="after"), Id(4)])
with pipeclient.blocking.Client(address, layout=layout, reconnect=None) as client:
    client.call(b"before")
    os.killpg(os.getpid(), signal.SIGINT)
    client.call(b"after")
"""
    subprocess.run([sys.executable, "-c", script], check=True, process_group=0)


@trio_only("the client is in another process")
async def test_sigint_during_the_close_at_exit_kills_the_child(tmp_path):
    script = """
import pipeclient
from pipeclient.layouts import Id, Layout, Length
address = pipeclient.Subprocess(["sh", "-c", "exec 3> fifo; cat; kill -INT $PPID; exec sleep 30"])
client = pipeclient.blocking.Client(address, layout=Layout([Length(4, counts="after"), Id(4)]))
client.call(b"x")
"""
    async with open_fifo(tmp_path) as fifo:
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        run = partial(subprocess.run, cwd=tmp_path, env=environment, capture_output=True)
        result = await trio.to_thread.run_sync(run, [sys.executable, "-c", script])
        assert b"KeyboardInterrupt" in result.stderr
        with trio.fail_after(10):
            assert await fifo.receive_some() == b""


async def test_exit_during_the_handshake_is_connect_failed():
    with pytest.raises(ConnectFailed, match=r"subprocess://sh: .*status 2.*no such option"):
        async with connect(Subprocess(["sh", "-c", "echo no such option >&2; exit 2"])):
            pass


async def test_missing_program_is_connect_failed(tmp_path):
    with pytest.raises(ConnectFailed, match=r"No such file.*missing"):
        async with connect(Subprocess([tmp_path / "missing"])):
            pass


async def test_reconnecting_restarts_the_child(children):
    async with connect_shell("exec cat") as client:
        await client.call(b"first")
        children[0].kill()
        while len(children) < 2:
            await trio.sleep(0.01)
        assert (await client.call(b"second")).body == b"second"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ruff server"], "argv is a list"),
        ([[]], "argv is empty"),
        ([["sleep", 1]], "each item of argv"),
        ([["cat"], {"PORT": 1}], "PORT"),
    ],
)
def test_invalid_arguments_are_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Subprocess(*arguments)


def test_pool_needs_a_list():
    with pytest.raises(TypeError, match="a pool takes a list"):
        pipeclient.connect_pool(Subprocess(["cat"]))


def test_blocking_client_imports_no_event_loop_and_survives_a_fork(tmp_path):
    script = """
import os, sys, pipeclient
from pipeclient.layouts import Id, Layout, Length
address = pipeclient.Subprocess(["sh", "-c", "cat; echo > exited"], cwd=sys.argv[1])
reader, writer = os.pipe()
layout = Layout([Length(4, counts="after"), Id(4)])
with pipeclient.blocking.Client(address, layout=layout, timeout=5) as client:
    assert client.call(b"x").body == b"x"
    if not os.fork():
        os.close(writer)
        os.read(reader, 1)
        os._exit(0)
assert not {"trio", "asyncio"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", script, tmp_path], check=True)
    assert (tmp_path / "exited").exists()
