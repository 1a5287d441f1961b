"""Two server processes behind a real HAProxy, configured as docs/deploying.md shows."""

import re
import socket
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, asynccontextmanager
from itertools import count
from pathlib import Path

import pytest
import trio
from processes import require_program
from timeouts import wait_until

from pipeclient import ConnectionLost, PipeError, connect

PAGE = Path(__file__).parents[2] / "docs" / "deploying.md"
CLIENTS, CALLERS = 4, 8

SERVER = """
import os, signal, sys, trio, server_stub

server = server_stub.Server()
request_log = open(sys.argv[2], "ab", buffering=0)

@server.route(0, order="none")
async def handle_request(request):
    request_log.write(request.body + b"\\n")
    await trio.sleep(0.01)
    return b"%d %s" % (os.getpid(), request.body)

async def main():
    with trio.open_signal_receiver(signal.SIGTERM) as signals:
        async with server.listen(sys.argv[1]) as address:
            print(address, flush=True)
            await anext(signals)

trio.run(main)
"""


class Deployment:
    """HAProxy and two servers, which append each request that they start to one log file."""

    def __init__(self, directory, stack):
        self.request_log = directory / "requests.log"
        self.stack = stack
        haproxy = require_program("haproxy", "haproxy")
        self.servers = dict(self.start_server("127.0.0.1:0") for _ in range(2))
        [config] = re.findall(r"```haproxy\n(.*?)```", PAGE.read_text(), re.DOTALL)
        with socket.create_server(("127.0.0.1", 0)) as frontend_socket:
            self.address = f"127.0.0.1:{frontend_socket.getsockname()[1]}"
            addresses = [f"fd@{frontend_socket.fileno()}", *self.servers]
            config, substitution_count = re.subn(
                r"127\.0\.0\.1:740(\d)", lambda m: addresses[int(m[1])], config
            )
            assert (
                substitution_count
                == len(re.findall(r"^ *(bind|server) ", config, re.MULTILINE))
                == 3
            )
            (directory / "haproxy.cfg").write_text(config)
            self.start_process(
                [haproxy, "-db", "-f", directory / "haproxy.cfg"],
                pass_fds=[frontend_socket.fileno()],
            )

    def start_process(self, command, **options):
        process = self.stack.enter_context(subprocess.Popen(command, **options))
        self.stack.callback(process.kill)
        return process

    def start_server(self, address):
        command = [sys.executable, "-c", SERVER, address, self.request_log]
        process = self.start_process(command, stdout=subprocess.PIPE, text=True)
        return process.stdout.readline().split("://")[1].strip(), process

    def count_runs(self):
        return Counter(self.request_log.read_bytes().split())


class LoadGenerator:
    """Clients that send requests continuously."""

    def __init__(self):
        self.numbers = count()
        self.answered = []
        self.failed = {}
        self.served_by = {}  # The process that last answered each client.
        self.stopping = False

    async def run_caller(self, client):
        while not self.stopping:
            body = b"%d" % next(self.numbers)
            try:
                pid, echoed = (await client.call(body)).body.split()
            except PipeError as error:
                self.failed[body] = client, error
            else:
                assert echoed == body
                self.answered.append(body)
                self.served_by[client] = int(pid)

    async def client(self, address, task_status):
        async with connect(address) as client, trio.open_nursery() as nursery:
            for _ in range(CALLERS):
                nursery.start_soon(self.run_caller, client)
            await wait_until(lambda: client in self.served_by)
            task_status.started()

    def get_clients_of(self, process):
        return [client for client, pid in self.served_by.items() if pid == process.pid]


@asynccontextmanager
async def generate_load(deployment):
    load = LoadGenerator()
    async with trio.open_nursery() as nursery:
        for _ in range(CLIENTS):
            await nursery.start(load.client, deployment.address)
        yield load
        load.stopping = True


@pytest.fixture
def deployment(tmp_path):
    with ExitStack() as stack:
        yield Deployment(tmp_path, stack)


async def test_a_rolling_restart_under_load_fails_no_call(deployment):
    async with generate_load(deployment) as load:
        for address, old in deployment.servers.items():
            assert load.get_clients_of(old)
            old.terminate()
            assert await trio.to_thread.run_sync(old.wait) == 0
            await trio.to_thread.run_sync(deployment.start_server, address)
            await wait_until(lambda old=old: not load.get_clients_of(old))
    assert not load.failed
    assert deployment.count_runs() == Counter(load.answered)


async def test_a_killed_server_fails_only_what_was_in_flight_and_nothing_runs_twice(deployment):
    killed_server, remaining_server = deployment.servers.values()
    async with generate_load(deployment) as load:
        affected_clients = load.get_clients_of(killed_server)
        killed_server.kill()
        await wait_until(lambda: len(load.get_clients_of(remaining_server)) == CLIENTS)
    failures = Counter(client for client, _ in load.failed.values())
    assert affected_clients and failures.keys() == set(affected_clients)
    assert max(failures.values()) <= CALLERS
    assert all(type(e) is ConnectionLost and e.maybe_ran for _, e in load.failed.values())
    run_counts = deployment.count_runs()
    assert set(run_counts.values()) == {1}
    assert run_counts.keys() - load.failed.keys() == set(load.answered)
