"""Running a server on an event loop of its own, until another thread or a signal stops it."""

import socket
import ssl
from collections.abc import Callable
from functools import partial

from pipeclient.reactor.interface import Reactor, Task
from pipeclient.reactor.selection import create_reactor, load_backend
from pipeclient.reactor.waiting import WaitQueue

from .server import Server


class ServerRunner:
    """`reactor` is set, and `stop` may be called, from when `on_listening` gets an address."""

    reactor: Reactor

    def __init__(
        self,
        server: Server,
        address: str | list[socket.socket],
        tls: ssl.SSLContext | None,
        backend: str,
        on_listening: Callable[[str], None],
    ) -> None:
        self._addresses = [address] if isinstance(address, str) else address
        self._listen = partial(server.listen, tls=tls)
        self._run_loop = load_backend(backend)
        self._on_listening = on_listening
        self._error: BaseException | None = None
        self._is_stopping = False
        self._ended_count = 0

    def run(self) -> None:
        self._run_loop(self._run_listeners)
        if self._error is not None:
            raise self._error

    def stop(self, is_graceful: bool) -> None:
        """This does not wait, and works from any thread."""
        self._is_stopping = self._is_stopping or is_graceful
        self.reactor.call_soon_threadsafe(
            self._changed.wake_all if is_graceful else self._cancel_tasks
        )

    def _cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _run_listeners(self) -> None:
        self.reactor = reactor = create_reactor()
        self._changed = WaitQueue(reactor)
        self._tasks = [reactor.spawn(partial(self._run_listener, each)) for each in self._addresses]
        try:
            await self._changed.wait_until(lambda: self._ended_count == len(self._tasks))
        finally:
            reactor.close()
            with reactor.shield():
                await reactor.wait_closed()

    async def _run_listener(self, requested: str | socket.socket, _: Task) -> None:
        try:
            async with self._listen(requested) as address:
                self._on_listening(address)
                await self._changed.wait_until(lambda: self._is_stopping)
        except BaseException as error:
            if not self.reactor.is_cancellation(error):
                self._error = error
                self.stop(is_graceful=False)
        self._ended_count += 1
        self._changed.wake_all()
