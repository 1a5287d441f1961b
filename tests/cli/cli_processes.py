"""Runs the `pipeclient` command in a process."""

import contextlib
import os
import re
import subprocess
import sys
from collections import namedtuple

import pytest
import trio

COMMAND = [sys.executable, "-m", "pipeclient"]
CommandResult = namedtuple("CommandResult", "status out err")
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals, a pty or a shell")


async def run_command(*arguments, stdin=b"", command=COMMAND, **options):
    capture_options = {"capture_stdout": True, "capture_stderr": True, "check": False}
    completed = await trio.run_process(
        [*command, *map(str, arguments)], stdin=stdin, **capture_options, **options
    )
    return CommandResult(completed.returncode, completed.stdout, completed.stderr.decode())


@contextlib.asynccontextmanager
async def start_command(*arguments, **streams):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE) | streams
    process = await trio.lowlevel.open_process([*COMMAND, *map(str, arguments)], **pipes)
    try:
        yield process
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()
            for pipe in filter(None, [process.stdin, process.stdout, process.stderr]):
                await pipe.aclose()


async def read_all(stream):
    return b"".join([chunk async for chunk in stream])


async def run_in_terminal(*arguments):
    """Return the exit status and everything that the command wrote to its terminal."""
    master_fd, slave_fd = os.openpty()
    environment = os.environ | {"TERM": "xterm", "PYTHONIOENCODING": "utf-8"}
    async with (
        trio.lowlevel.FdStream(master_fd) as terminal,
        start_command(*arguments, stdout=slave_fd, stderr=slave_fd, env=environment) as process,
    ):
        os.close(slave_fd)
        terminal_output = b""
        with contextlib.suppress(
            trio.BrokenResourceError
        ):  # Linux reports the end of a pty as an error.
            async for chunk in terminal:
                terminal_output += chunk
        return await process.wait(), terminal_output.decode().replace("\r\n", "\n")


def assert_fails(result, status, text):
    assert re.fullmatch(rf"pipeclient: .*{re.escape(text)}.*\r?\n", result.err)
    assert result.status == status
