"""A transport over the standard input and output of a child process, for every backend."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Buffer
from functools import partial
from typing import IO, Any, Final, cast
from weakref import WeakSet

from ..errors import ConnectionLost, escape_text
from ..protocol.interfaces import Timer, TransportListener
from ..redaction import make_error
from .address import Subprocess
from .interface import Reactor
from .socket_transport import READ_SIZE, SocketTransport

_STDERR_TAIL_BYTES: Final = 1000
# Under LINGER_TIMEOUT, after which a failed write would be reported in place of the exit status.
_EXIT_STATUS_TIMEOUT: Final = 0.5
_MIN_POLL_INTERVAL: Final = 0.001
_MAX_POLL_INTERVAL: Final = 0.05
_EXIT_CHECK_INTERVAL: Final = 0.25
# Bounds the wait for a killed process that is in uninterruptible I/O.
_KILL_TIMEOUT: Final = 1.0

_open_pipes: Final = WeakSet["_Pipe"]()
_transports: Final = WeakSet["SubprocessTransport"]()


class _Pipe:
    """One end of a pipe, with the socket methods that `SocketTransport` uses."""

    def __init__(self, file: IO[bytes] | None) -> None:
        assert file is not None
        self._file, self._descriptor = file, file.fileno()
        self.setblocking(False)
        _open_pipes.add(self)

    def fileno(self) -> int:
        return self._descriptor

    def setblocking(self, is_blocking: bool) -> None:
        os.set_blocking(self._descriptor, is_blocking)

    def recv(self, size: int) -> bytes:
        return os.read(self._descriptor, size)

    def recv_into(self, buffer: memoryview) -> int:
        return os.readinto(self._descriptor, buffer)

    def send(self, data: Buffer) -> int:
        return os.write(self._descriptor, data)

    if sys.platform != "win32":

        def sendmsg(self, parts: list[Buffer]) -> int:
            return os.writev(self._descriptor, parts)

    def close(self) -> None:
        self._descriptor = -1
        self._file.close()


class SubprocessTransport(SocketTransport):
    """Starts the child. Its EOF is reported once it has exited, so a graceful close reaps it."""

    _process: subprocess.Popen[bytes]
    _stderr: _Pipe
    _stderr_tail: bytes

    def __init__(self, reactor: Reactor, command: Subprocess) -> None:
        if sys.platform == "win32":
            raise OSError("Subprocess needs a POSIX system: Windows cannot poll pipes")
        self._process = process = subprocess.Popen(
            command.argv,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=command.env,
            cwd=command.cwd,
            start_new_session=True,  # Its own process group, which gets no Ctrl-C from a terminal.
        )
        super().__init__(reactor, cast("Any", _Pipe(process.stdout)))
        self._write_socket = cast("Any", _Pipe(process.stdin))
        self._stderr, self._stderr_tail = _Pipe(process.stderr), b""
        self._parent_pid, self._is_killed = os.getpid(), False
        self._exit_timer: Timer = reactor.call_at(reactor.now(), self._check_exit)
        reactor.set_reader(self._stderr, self._read_stderr)
        _transports.add(self)

    def get_unacknowledged_size(self) -> int:
        return 0

    def close(self, reset: bool = False) -> None:
        self._exit_timer.cancel()
        self._reactor.close_socket(self._write_socket)
        self._reactor.close_socket(self._stderr)
        super().close()
        self.kill_group()

    def kill_group(self) -> None:
        """Under a launcher such as `sh`, `npx` or `uv run`, the server is a grandchild."""
        # Only once, because the system can then reuse the group's ID.
        if sys.platform == "win32" or self._is_killed or os.getpid() != self._parent_pid:
            return
        self._is_killed = True
        # A child that has changed its user, as sudo does, cannot be killed.
        with contextlib.suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait(_KILL_TIMEOUT)
        self._process.poll()  # macOS refuses to signal a group that has only zombies.

    def _check_exit(self) -> None:
        """The child's exit causes no EOF while a descendant has its standard output open."""
        if self._process.poll() is None:
            deadline = self._reactor.now() + _EXIT_CHECK_INTERVAL
            self._exit_timer = self._reactor.call_at(deadline, self._check_exit)
        else:
            self.kill_group()

    def _send_eof(self) -> list[Any]:
        self._end_writing()
        self._reactor.close_socket(self._write_socket)
        assert self._listener is not None
        self._listener.eof_sent(True)
        return []

    def _report_eof(self, listener: TransportListener) -> None:
        self._exit_timer.cancel()
        is_expected = self._write_socket.fileno() == -1
        self._poll_exit(listener, is_expected, self._reactor.now())

    def _poll_exit(self, listener: TransportListener, is_expected: bool, eof_time: float) -> None:
        """The close's own timeout bounds the wait for an expected exit."""
        status, now = self._process.poll(), self._reactor.now()
        if status is None and (is_expected or now < eof_time + _EXIT_STATUS_TIMEOUT):
            delay = min(max(now - eof_time, _MIN_POLL_INTERVAL), _MAX_POLL_INTERVAL)
            poll_again = partial(self._poll_exit, listener, is_expected, eof_time)
            self._exit_timer = self._reactor.call_at(now + delay, poll_again)
        elif is_expected:
            listener.receive_eof()
        else:
            listener.connection_lost(self._create_exit_error(status))

    def _create_exit_error(self, status: int | None) -> ConnectionLost:
        if status is None:
            template = t"the subprocess closed its standard output"
        elif status < 0:
            template = t"the subprocess was killed by signal {-status}"
        else:
            template = t"the subprocess exited with status {status}"
        if self._stderr.fileno() != -1:
            self._read_stderr()
        if text := escape_text(self._stderr_tail.decode(errors="replace").strip()):
            template += t"; its stderr ended with: {text:secret}"
        return make_error(ConnectionLost, template)

    def _read_stderr(self) -> None:
        with contextlib.suppress(BlockingIOError):
            if data := self._stderr.recv(READ_SIZE):
                self._stderr_tail = (self._stderr_tail + data)[-_STDERR_TAIL_BYTES:]
            else:
                self._reactor.close_socket(self._stderr)


def kill_children() -> None:
    for transport in list(_transports):
        transport.kill_group()


def _close_inherited_pipes() -> None:
    """A forked process that kept a child's input open would withhold its EOF."""
    for pipe in list(_open_pipes):
        pipe.close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_inherited_pipes)
