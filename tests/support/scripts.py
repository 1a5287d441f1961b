"""Runs scripts that use a client in a subprocess, against a `StubService`."""

import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager

import pytest
from backends import COUNT, HOLD, RECORD
from timeouts import TEST_TIMEOUT

from server_stub import SEQUENCE, SLEEP

PROCESS_TIMEOUT = 3 * TEST_TIMEOUT
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs signals or fork")

CONSTANTS = f"""
import sys
ADDRESS, HOLD, RECORD, SEQUENCE, SLEEP = sys.argv[1], {HOLD}, {RECORD}, {SEQUENCE}, {SLEEP}
COUNT = {COUNT}
"""
PRELUDE = """
import asyncio, gc, multiprocessing, os, signal, sys, threading, warnings
import pipeclient
signal.signal(signal.SIGINT, signal.default_int_handler)
warnings.simplefilter("error")
warnings.filterwarnings("ignore", ".*multi-threaded.*")
"""


@contextmanager
def start_script(service, source, prelude=PRELUDE):
    """Run `source` and assert exit status 0 and empty standard error."""
    command = [sys.executable, "-c", CONSTANTS + prelude + textwrap.dedent(source), service.address]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
            error_output = process.communicate(timeout=PROCESS_TIMEOUT)[1]
            assert (error_output, process.returncode) == ("", 0), error_output
        finally:
            process.kill()


def run_script(service, source, prelude=PRELUDE):
    with start_script(service, source, prelude):
        pass


def wait_for_records(service, count):
    deadline = time.monotonic() + PROCESS_TIMEOUT
    while len(service.recorded) < count and time.monotonic() < deadline:
        time.sleep(0.002)
    return service.recorded
