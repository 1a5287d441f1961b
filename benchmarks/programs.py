"""Runs a server that is a separate program, such as redis-server, on loopback."""

import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from tempfile import TemporaryFile

from .addresses import LOOPBACK

STARTUP_TIMEOUT = 20  # seconds


def find_program(name):
    if path := shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin"):
        return path
    raise FileNotFoundError(f"this row requires {name}: apt-get install {name}")


def find_free_port():
    """Return a port for a server that cannot report an ephemeral one."""
    with socket.create_server((LOOPBACK, 0)) as probe_socket:
        return probe_socket.getsockname()[1]


def wait_until_listening(port, is_running):
    """Return whether `port` accepts a connection while `is_running()`, within `STARTUP_TIMEOUT`."""
    deadline = time.monotonic() + STARTUP_TIMEOUT
    while is_running() and time.monotonic() < deadline:
        with suppress(ConnectionRefusedError), socket.create_connection((LOOPBACK, port)):
            return True
        time.sleep(0.01)
    return False


@contextmanager
def run_server_program(command, port):
    """Yield the address once `command` listens on `port`. On exit, kill it and its children."""
    with (
        TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log, process_group=0) as process,
    ):
        try:
            if not wait_until_listening(port, lambda: process.poll() is None):
                log.seek(0)
                raise RuntimeError(f"{command} did not listen on port {port}:\n{log.read()}")
            yield f"{LOOPBACK}:{port}"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
