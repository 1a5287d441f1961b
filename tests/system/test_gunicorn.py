"""The worker classes under a real gunicorn, and the systemd command of docs/deploying.md."""

import os
import re
import signal
import socket
import ssl
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, asynccontextmanager, suppress
from itertools import count
from pathlib import Path

import pytest
import trio
import trustme
from processes import require_program
from timeouts import wait_until

from pipeclient import ConnectFailed, ConnectionLost, PipeError, connect

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Linux spreads connections")
on_both_workers = pytest.mark.parametrize("worker", ["TrioWorker", "AsyncioWorker"])

PAGE = Path(__file__).parents[2] / "docs" / "deploying.md"
CLIENT_COUNT, CALLER_COUNT = 16, 2

APPLICATION = """
import asyncio, os, time, trio, server_stub

import_pid = os.getpid()

def create_server():
    server = server_stub.Server(grace=0)
    request_log = open("requests.log", "ab", buffering=0)
    with open("workers.log", "a") as worker_log:
        print(os.getpid(), file=worker_log)

    @server.route(0, order="none")
    async def handle_request(request):
        request_log.write(request.body + b"\\n")
        time.sleep(float(request.headers.get("block", 0)))
        sleep = trio.sleep if trio.lowlevel.in_trio_task() else asyncio.sleep
        await sleep(float(request.headers.get("delay", 0.02)))
        return b"%d %d %s" % (os.getpid(), import_pid, sleep.__module__.encode())

    return server

def create_keyed_server():
    server = create_server()
    server.route(7, order=lambda request: request.body)(lambda request: b"")
    server.route("transfer", order_keys=lambda request: [request.body])(lambda request: b"")
    return server

def create_nothing():
    pass
"""


class Deployment:
    """A process group whose workers log their process IDs, and each request that they start."""

    def __init__(self, directory, stack):
        self.directory, self._stack = directory, stack
        (directory / "app.py").write_text(APPLICATION)
        for name in ("requests.log", "workers.log"):
            (directory / name).touch()
        # Bound and not listening, this reserves the port and gets no connection.
        reservation = stack.enter_context(socket.socket())
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{reservation.getsockname()[1]}"

    def start_process(self, *command):
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))
        with (self.directory / "output.log").open("wb") as output:
            self.process = subprocess.Popen(
                command,
                cwd=self.directory,
                env={**os.environ, "PYTHONPATH": search_path},
                stdout=output,
                stderr=output,
                process_group=0,
            )
        self._stack.enter_context(self.process)
        self._stack.callback(self._kill_group)

    def start_gunicorn(self, *options, worker="TrioWorker", factory="create_server"):
        command = [sys.executable, "-m", "gunicorn", "--no-control-socket", "-b", self.address]
        self.start_process(
            *command, "-k", f"server_stub.gunicorn.{worker}", *options, f"app:{factory}"
        )

    def read_log(self, name="output.log"):
        return (self.directory / name).read_text()

    def count_runs(self):
        return Counter(self.read_log("requests.log").encode().split())

    async def wait_for_workers(self, total_count):
        """Return the IDs of all the workers that have loaded the application, oldest first."""
        await wait_until(lambda: len(self.read_log("workers.log").split()) >= total_count)
        return [int(pid) for pid in self.read_log("workers.log").split()]

    async def wait_for_exit(self):
        await wait_until(lambda: self.process.poll() is not None)
        return self.process.returncode

    def _kill_group(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)


class LoadGenerator:
    def __init__(self):
        self.numbers = count()
        self.answered, self.failed = [], {}
        self.served_by = {}  # The worker that last answered each client.
        self.is_stopping = False

    async def make_call(self, client):
        body = b"%d" % next(self.numbers)
        try:
            self.served_by[client] = int((await client.call(body)).body.split()[0])
        except PipeError as error:
            self.failed[body] = client, error
        else:
            self.answered.append(body)

    async def run_caller(self, client):
        while not self.is_stopping:
            await self.make_call(client)

    async def run_client(self, address, options):
        async with connect(address, **options) as client, trio.open_nursery() as nursery:
            for _ in range(CALLER_COUNT):
                nursery.start_soon(self.run_caller, client)

    async def run_short_lived_clients(self, address):
        while not self.is_stopping:
            async with connect(address) as client:
                await self.make_call(client)
            self.served_by.pop(client, None)


@asynccontextmanager
async def generate_load(address, **options):
    load = LoadGenerator()
    async with trio.open_nursery() as load.nursery:
        for _ in range(CLIENT_COUNT):
            load.nursery.start_soon(load.run_client, address, options)
        await wait_until(lambda: len(load.served_by) == CLIENT_COUNT)
        yield load
        load.is_stopping = True


@pytest.fixture
def deployment(tmp_path):
    with ExitStack() as stack:
        yield Deployment(tmp_path, stack)


async def call_once(address, **options):
    async with connect(address, **options) as client:
        return (await client.call(b"")).body.split()


@on_both_workers
async def test_sighup_under_load_fails_no_call_and_no_new_client(deployment, worker):
    deployment.start_gunicorn("-w2", "--reuse-port", worker=worker)
    await deployment.wait_for_workers(2)
    async with generate_load(deployment.address) as load:
        for _ in range(4):
            load.nursery.start_soon(load.run_short_lived_clients, deployment.address)
        for total_count in (4, 6):
            deployment.process.send_signal(signal.SIGHUP)
            pids = set((await deployment.wait_for_workers(total_count))[-2:])
            await wait_until(lambda pids=pids: set(load.served_by.values()) == pids)
    assert not load.failed
    assert deployment.count_runs() == Counter(load.answered)
    assert not re.search("Traceback|Warning|ERROR", deployment.read_log())


@on_both_workers
async def test_sigterm_under_load_fails_no_accepted_call(deployment, worker):
    deployment.start_gunicorn("-w2", "--reuse-port", "--preload", worker=worker)
    await deployment.wait_for_workers(2)
    _, import_pid, sleep_module = await call_once(deployment.address)
    assert int(import_pid) == deployment.process.pid
    assert sleep_module.decode().startswith(worker.removesuffix("Worker").lower())
    async with generate_load(deployment.address, wait_for_ready=False) as load:
        deployment.process.terminate()
        await wait_until(lambda: load.failed)
    assert await deployment.wait_for_exit() == 0
    assert all(type(e) is ConnectFailed and not e.maybe_ran for _, e in load.failed.values())
    assert deployment.count_runs() == Counter(load.answered)


@on_both_workers
async def test_killed_worker_fails_only_its_own_calls_and_is_replaced(deployment, worker):
    deployment.start_gunicorn("-w2", "--reuse-port", worker=worker)
    await deployment.wait_for_workers(2)
    async with generate_load(deployment.address) as load:
        killed_pid = next(iter(load.served_by.values()))
        affected = {client for client, pid in load.served_by.items() if pid == killed_pid}
        os.kill(killed_pid, signal.SIGKILL)
        await wait_until(lambda: killed_pid not in load.served_by.values())
    failure_counts = Counter(client for client, _ in load.failed.values())
    assert failure_counts and failure_counts.keys() <= affected
    assert max(failure_counts.values()) <= CALLER_COUNT
    assert all(type(e) is ConnectionLost and e.maybe_ran for _, e in load.failed.values())
    assert set(deployment.count_runs().values()) == {1}
    replacement_pid = (await deployment.wait_for_workers(3))[-1]
    while int((await call_once(deployment.address))[0]) != replacement_pid:
        pass


async def test_graceful_timeout_replaces_grace_and_outlasts_the_worker_timeout(deployment):
    deployment.start_gunicorn("--graceful-timeout=4", "--timeout=2")
    await deployment.wait_for_workers(1)
    async with connect(deployment.address) as client:
        short_id = await client.send(b"short", headers={"delay": "2.5"})
        long_id = await client.send(b"long", headers={"delay": "60"})
        await wait_until(lambda: len(deployment.count_runs()) == 2)
        deployment.process.send_signal(signal.SIGHUP)
        await client.receive(short_id)
        with trio.fail_after(15), pytest.raises(ConnectionLost):
            await client.receive(long_id)
    assert "WORKER TIMEOUT" not in deployment.read_log()


@on_both_workers
async def test_sigint_closes_every_listener_at_once(deployment, worker):
    deployment.start_gunicorn("-b", f"unix:{deployment.directory}/s", worker=worker)
    await deployment.wait_for_workers(1)
    assert await call_once(f"unix://{deployment.directory}/s")
    async with connect(deployment.address) as client:
        request_id = await client.send(b"long", headers={"delay": "60"})
        await wait_until(deployment.count_runs)
        deployment.process.send_signal(signal.SIGINT)
        with trio.fail_after(15), pytest.raises(ConnectionLost):
            await client.receive(request_id)
    assert await deployment.wait_for_exit() == 0
    assert "Traceback" not in deployment.read_log()


async def test_tls_options_apply_and_sighup_rotates_the_certificate(deployment):
    client_authority, contexts = trustme.CA(), []
    client_authority.cert_pem.write_to_path(deployment.directory / "ca.pem")

    def install_certificate():
        authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        pem = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
        pem.write_to_path(deployment.directory / "server.pem")
        authority.configure_trust(context)
        contexts.append(context)

    install_certificate()
    deployment.start_gunicorn("--certfile=server.pem", "--ca-certs=ca.pem", "--cert-reqs=2")
    await deployment.wait_for_workers(1)
    address = f"tls://{deployment.address}"
    with pytest.raises(ConnectFailed, match=r"(?i)certificate.required"):
        await call_once(address, tls=contexts[0])
    install_certificate()
    for context in contexts:
        client_authority.issue_cert("client.test").configure_cert(context)
    [old_pid, *_] = await call_once(address, tls=contexts[0])
    deployment.process.send_signal(signal.SIGHUP)
    await wait_until(lambda: f"Worker exiting (pid: {int(old_pid)})" in deployment.read_log())
    assert await call_once(address, tls=contexts[1])


@pytest.mark.parametrize(
    ("options", "factory", "expected"),
    [
        (
            ["-w2", "--reuse-port"],
            "create_keyed_server",
            r"2 workers.*pool\.pick.*routes: 7, 'transfer'",
        ),
        (["-w2"], "create_server", "2 workers: without --reuse-port"),
        (["--reuse-port", "-b", "unix:app.sock"], "create_server", "needs a TCP port"),
        ([], "create_nothing", "returns a Server, but it returned None"),
        ([], "create_server()", "MODULE:NAME .* without parentheses"),
        (["--max-requests=9"], "create_nothing", "--max-requests has no effect"),
    ],
)
async def test_invalid_deployment_refuses_to_start(deployment, options, factory, expected):
    deployment.start_gunicorn(*options, factory=factory)
    assert await deployment.wait_for_exit() != 0
    assert re.search(expected, deployment.read_log())


async def test_reuse_port_refuses_to_start_on_a_port_in_use(deployment):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        deployment.address = f"127.0.0.1:{listener.getsockname()[1]}"
        deployment.start_gunicorn("--reuse-port")
        assert await deployment.wait_for_exit() != 0
    assert re.search("cannot listen on .* already in use", deployment.read_log())


@on_both_workers
async def test_blocked_worker_is_replaced_without_waiting_for_its_calls(deployment, worker):
    deployment.start_gunicorn("--timeout=2", "--graceful-timeout=600", worker=worker)
    await deployment.wait_for_workers(1)
    async with connect(deployment.address) as client:
        long_id = await client.send(b"long", headers={"delay": "600"})
        with pytest.raises(PipeError):
            await client.call(b"blocking", headers={"block": "600"})
        with pytest.raises(ConnectionLost):
            await client.receive(long_id)
        replacement_pid = (await deployment.wait_for_workers(2))[-1]
        assert int((await client.call(b"")).body.split()[0]) == replacement_pid


async def test_sigttin_is_refused_for_keyed_routes_and_the_worker_keeps_serving(deployment):
    deployment.start_gunicorn("--reuse-port", factory="create_keyed_server")
    for total_count in (1, 2):  # The second time, after a reload.
        pid = (await deployment.wait_for_workers(total_count))[-1]
        while int((await call_once(deployment.address))[0]) != pid:
            pass
        deployment.process.send_signal(signal.SIGTTIN)
        await wait_until(lambda n=total_count: deployment.read_log().count("7, 'transfer'") == n)
        assert int((await call_once(deployment.address))[0]) == pid
        assert deployment.read_log().count("Booting worker") == total_count
        deployment.process.send_signal(signal.SIGHUP)


async def test_sigttin_adds_a_worker_without_keyed_routes(deployment):
    deployment.start_gunicorn("--reuse-port")
    await deployment.wait_for_workers(1)
    await call_once(deployment.address)
    deployment.process.send_signal(signal.SIGTTIN)
    pids = set(await deployment.wait_for_workers(2))
    while pids:
        pids.discard(int((await call_once(deployment.address))[0]))


async def test_documented_socket_activation_serves_the_first_connection(deployment):
    activator = require_program("systemd-socket-activate", "systemd")
    [program] = re.findall(r"```python\n(# serve\.py\n.*?)```", PAGE.read_text(), re.DOTALL)
    (deployment.directory / "serve.py").write_text(program)
    deployment.start_process(
        activator, "-l", deployment.address, "-E", "PYTHONPATH", sys.executable, "serve.py"
    )
    await wait_until(lambda: "Listening on" in deployment.read_log())
    assert int((await call_once(deployment.address))[0]) == deployment.process.pid
    deployment.process.terminate()
    assert await deployment.wait_for_exit() == 0
