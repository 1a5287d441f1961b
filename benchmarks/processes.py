"""Runs each server and each client in a new process, on any environment's interpreter."""

import asyncio
import inspect
import multiprocessing
import os
import pkgutil
import resource
import signal
import subprocess
import sys
import traceback
from contextlib import AbstractContextManager, suppress
from functools import cache
from multiprocessing.connection import Connection

from .environments import create_working_tree_environment

JOB_TIMEOUT, EXIT_TIMEOUT = 180, 2  # seconds


class JobFailed(Exception):
    """A job raised an exception or timed out, or its process exited."""


class Job:
    """A function of this package with its options. Only the process that calls it imports it.

    Attributes:
        loop: "trio", "asyncio" or "uvloop": the event loop that runs an async function.
    """

    def __init__(self, target, *, loop="uvloop", **options):
        self.target, self.loop, self.options = target, loop, options

    def with_options(self, **options):
        return Job(self.target, loop=self.loop, **self.options | options)

    def __call__(self, *args, **options):
        function = pkgutil.resolve_name(f"{__package__}.{self.target}")
        return function(*args, **self.options, **options)

    def __repr__(self):
        return f"{self.target}({self.options}) on {self.loop}"


class Worker:
    """A process that runs jobs in `environment`, by default the working tree's.

    If a job returns a context manager, as a server's does, the worker enters it, sends its value
    as the result, and holds it open until the worker exits.
    """

    def __init__(self, environment=None):
        environment = environment or create_working_tree_environment()
        self._pipe, child_pipe = multiprocessing.Pipe()
        program = f"from {__name__} import run_worker; run_worker()"
        # Without -P, server_stub/ in the current directory would shadow the environment's.
        command = [*environment.launcher, environment.python, "-P", "-c", program]
        with child_pipe:
            self._process = subprocess.Popen(
                [*command, str(child_pipe.fileno())],
                env=environment.get_variables(),
                stdin=subprocess.DEVNULL,
                stdout=sys.__stderr__,  # a library's logging must stay out of the Markdown
                pass_fds=[child_pipe.fileno()],
            )
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._pipe.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_TIMEOUT)
        self._process.kill()
        self._process.wait()

    def run(self, job, timeout=JOB_TIMEOUT):
        try:
            self._pipe.send(job)
            if not self._pipe.poll(timeout):
                self._process.kill()
                raise JobFailed(f"{job.target} timed out after {timeout} s")
            result = self._pipe.recv()
        except EOFError, OSError:
            raise JobFailed(f"process {self.pid} exited while running {job.target}") from None
        if isinstance(result, JobFailed):
            raise result
        return result


def confirm_startup():
    """A no-op job: its result shows that the worker has started."""


def run_worker():
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C the parent closes the pipe
    pipe = Connection(int(sys.argv[1]))
    with suppress(ValueError):  # macOS rejects its own hard limit
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    with suppress(EOFError, OSError):
        while True:
            job = pipe.recv()
            try:
                _run_job(job, pipe)
            except Exception:
                pipe.send(JobFailed(traceback.format_exc()))
    os._exit(0)  # some peers' threads would block a normal exit


def _run_job(job, pipe):
    result = job()
    if isinstance(result, AbstractContextManager):
        with result as value:
            pipe.send(value)
            pipe.poll(None)
    elif not (inspect.iscoroutine(result) or hasattr(result, "__aenter__")):
        pipe.send(result)
    elif job.loop == "trio":
        import trio

        trio.run(_send_async_result, result, pipe, trio.lowlevel.wait_readable)
    else:
        _get_loop(job.loop).run_until_complete(_send_async_result(result, pipe, _wait_readable))


async def _send_async_result(result, pipe, wait_readable):
    if inspect.iscoroutine(result):
        pipe.send(await result)
        return
    async with result as value:
        pipe.send(value)
        await wait_readable(pipe.fileno())
        os._exit(0)  # a graceful shutdown would only cost time


async def _wait_readable(descriptor):
    readable = asyncio.Event()
    asyncio.get_running_loop().add_reader(descriptor, readable.set)
    await readable.wait()


@cache
def _get_loop(module_name):
    """Return one loop for all of a process's rounds, since grpcio stays bound to its first."""
    return pkgutil.resolve_name(module_name).new_event_loop()
