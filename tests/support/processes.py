"""Starts the stub server in a subprocess, and locates external programs."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest


@contextmanager
def run_server_process(*arguments):
    """Run `python -m server_stub`; yield the process and its bound address."""
    command = [sys.executable, "-m", "server_stub", *(arguments or ["127.0.0.1:0"])]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stdout.readline().removeprefix("listening on ").strip()
        finally:
            process.kill()


# Debian installs servers in directories that are not on a non-root user's PATH.
_EXTRA_DIRECTORIES = ["/usr/sbin", "/usr/lib/openssh"]


def require_program(name, package):
    """Return the program's path. Without it the test is skipped, or under CI fails."""
    path = shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), *_EXTRA_DIRECTORIES]))
    if path is None:
        reason = f"{name} is missing: apt-get install {package}"
        if os.environ.get("CI"):
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)
    return path
