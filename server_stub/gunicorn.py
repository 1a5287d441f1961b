"""Worker classes for gunicorn, whose application is a function that returns a `Server`."""

import inspect
import mmap
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import Any, ClassVar, Final

from gunicorn.errors import AppImportError  # type: ignore[import-untyped]
from gunicorn.sock import ssl_context  # type: ignore[import-untyped]
from gunicorn.workers.base import Worker  # type: ignore[import-untyped]

from .runner import ServerRunner
from .server import Server

__all__ = ["AsyncioWorker", "TrioWorker"]

_POLL_INTERVAL: Final = 0.05
# The most seconds by which `grace` ends before gunicorn's SIGKILL, so that cleanup can run.
_KILL_MARGIN: Final = 1.0
_MAX_REASON_BYTES: Final = 4096
_USAGE: Final = "the application must be MODULE:NAME of a plain function that returns a Server"


class _SharedState:
    """Memory that the master maps as it imports this module, and that every worker inherits.

    A worker's age is its sequence number.
    """

    def __init__(self) -> None:
        self._ages = memoryview(mmap.mmap(-1, 16)).cast("q")  # Last spawned, last to end its boot.
        self._reason = mmap.mmap(-1, _MAX_REASON_BYTES)

    @property
    def has_newest_worker_booted(self) -> bool:
        return self._ages[0] == self._ages[1]

    def record_spawn(self, age: int) -> None:
        self._ages[0] = age

    def record_boot_end(self, age: int) -> None:
        if age == self._ages[0]:
            self._ages[1] = age

    def get_single_worker_reason(self) -> str:
        return self._reason[:].rstrip(b"\0").decode(errors="replace")

    def set_single_worker_reason(self, reason: str) -> None:
        self._reason[:] = reason.encode()[:_MAX_REASON_BYTES].ljust(_MAX_REASON_BYTES, b"\0")


_shared: Final = _SharedState()


class _WorkerCountHook:
    """Wraps `nworkers_changed` in the master, where a refused SIGTTIN causes no outage."""

    def __init__(self, config: Any) -> None:
        self._user_hook: Callable[[Any, int, int], object] = config.nworkers_changed
        self.worker_count: int = config.workers

    def __call__(self, arbiter: Any, new_count: int, old_count: int) -> None:
        self.worker_count = new_count
        self._user_hook(arbiter, new_count, old_count)
        if new_count > 1 and (reason := _shared.get_single_worker_reason()):
            arbiter.log.error("cannot run %d workers: %s", new_count, reason)
            arbiter.num_workers = 1


class _ServerWorker(Worker):  # type: ignore[misc]
    backend: ClassVar[str]

    def __init__(self, *args: Any, **options: Any) -> None:
        """This runs in the master, before the fork."""
        super().__init__(*args, **options)
        self._runner: ServerRunner | None = None
        self._listener_count = 0
        self._is_aborted = False
        self._stop_deadline: float | None = None
        if not isinstance(self.cfg.nworkers_changed, _WorkerCountHook):  # SIGHUP replaces `cfg`.
            self.cfg.set("nworkers_changed", _WorkerCountHook(self.cfg))
        _shared.record_spawn(self.age)

    @classmethod
    def check_config(cls, config: Any, log: Any) -> None:
        if config.max_requests:
            log.warning("--max-requests has no effect on %s", cls.__name__)
        for address in config.address if config.reuse_port else ():
            if not isinstance(address, tuple) or not address[1]:
                raise RuntimeError(f"--reuse-port needs a TCP port other than 0, not {address!r}")
            _check_bindable(address)

    def init_process(self) -> None:
        try:
            super().init_process()
        finally:  # The other workers must not wait for one that has failed to boot.
            _shared.record_boot_end(self.age)

    def load_wsgi(self) -> None:
        try:
            create_server = self.app.wsgi()
        except AppImportError as error:
            raise AppImportError(f"{_USAGE}, without parentheses: {error}") from error
        server = create_server()
        if not isinstance(server, Server):
            if inspect.iscoroutine(server):
                server.close()
            raise AppImportError(f"{_USAGE}, but it returned {server!r:.60}")
        reason = _find_single_worker_reason(server, self.cfg.reuse_port)
        _shared.set_single_worker_reason(reason)
        if reason and (worker_count := self.cfg.nworkers_changed.worker_count) > 1:
            raise AppImportError(f"cannot run {worker_count} workers: {reason}")
        timeout = self.cfg.graceful_timeout
        server.config.grace = timeout - min(_KILL_MARGIN, timeout / 10)
        self._server = server

    def run(self) -> None:
        self.booted = False  # gunicorn stops at a failure to boot, and restarts after any other.
        signal.set_wakeup_fd(-1)  # The event loop sets its own.
        tls = ssl_context(self.cfg) if self.cfg.is_ssl else None
        sockets = [listener.sock for listener in self.sockets]
        self._runner = ServerRunner(self._server, sockets, tls, self.backend, self._count_listener)
        self._runner.run()

    def handle_quit(self, number: int, frame: object) -> None:
        if self._runner is None or not self.booted:
            super().handle_quit(number, frame)
        else:  # The base class would raise SystemExit inside the event loop.
            self.cfg.worker_int(self)
            self._runner.stop(is_graceful=False)

    def handle_abort(self, number: int, frame: object) -> None:
        """`--timeout` has expired. The SystemExit fails only the handler that blocked the loop."""
        self._is_aborted = True
        super().handle_abort(number, frame)

    def _count_listener(self, _address: str) -> None:
        self._listener_count += 1
        if self._listener_count == len(self.sockets):
            self.booted = True
            _shared.record_boot_end(self.age)
            self._poll_master()

    def _poll_master(self) -> None:
        assert self._runner is not None
        reactor, now = self._runner.reactor, time.monotonic()
        reactor.call_at(reactor.now() + _POLL_INTERVAL, self._poll_master)
        if not self._is_aborted:  # A heartbeat would delay the replacement by the whole `grace`.
            self.notify()
        if self.alive and os.getppid() == self.ppid:
            return
        # A reload signals the old workers before the new ones have bound their sockets.
        self._stop_deadline = self._stop_deadline or now + self.cfg.graceful_timeout / 2
        if _shared.has_newest_worker_booted or now >= self._stop_deadline:
            self._runner.stop(is_graceful=True)


class TrioWorker(_ServerWorker):
    """Runs the server on trio: `gunicorn -k server_stub.gunicorn.TrioWorker app:create_server`."""

    backend = "trio"


class AsyncioWorker(_ServerWorker):
    """Runs the server on asyncio."""

    backend = "asyncio"


def _check_bindable(address: tuple[str, int]) -> None:
    """Under --reuse-port only the workers bind, and gunicorn restarts them forever if they fail."""
    if sys.platform == "win32":
        raise OSError("gunicorn needs a POSIX system")
    with socket.socket(socket.AF_INET6 if ":" in address[0] else socket.AF_INET) as sock:
        for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
            sock.setsockopt(socket.SOL_SOCKET, option, 1)
        try:
            sock.bind(address)
        except OSError as error:
            raise RuntimeError(f"cannot listen on {address!r}: {error}") from None


def _find_single_worker_reason(server: Server, reuse_port: bool) -> str:
    """Return why `server` cannot have several workers, or an empty string."""
    routes = server.config.routes.items()
    if keyed_types := [repr(type) for type, route in routes if route.is_keyed]:
        return (
            "keyed order holds only within one process. Run one worker for each address, and "
            f"use pool.pick(key) over those addresses. The keyed routes: {', '.join(keyed_types)}"
        )
    if not reuse_port:
        return "without --reuse-port, one worker may accept all the connections"
    return ""
