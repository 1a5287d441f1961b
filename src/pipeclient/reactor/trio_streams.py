"""A transport over a `trio.abc.Stream`, for every backend.

The stream's I/O runs in trio: in the reactor's own run, or else on a thread of its own.
"""

import contextlib
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Final

import trio

from ..protocol.interfaces import SEND_EOF, TransportListener
from .interface import Reactor, Task
from .socket_transport import READ_SIZE, coalesce_buffers, get_unacknowledged_size, has_pending_eof
from .trio_backend import TrioReactor, TrioWaiter
from .waiting import WaitQueue

# Each write shows that the peer is reading, and OpenSSL's buffer keeps the size of the largest.
_MIN_WRITE_SIZE: Final = 512
_MAX_WRITE_SIZE: Final = 64 * 1024
_SLOW_WRITE_SECONDS: Final = 0.1
_STREAM_ERRORS: Final = (OSError, trio.BrokenResourceError, trio.ClosedResourceError)


def start_trio_thread(function: Callable[[], Awaitable[None]]) -> None:
    threading.Thread(target=trio.run, args=[function], name="pipeclient trio", daemon=True).start()


async def open_stream_transport(reactor: Reactor, factory: Callable[[], Any]) -> StreamTransport:
    transport = StreamTransport(reactor, factory)
    await transport.wait_open()
    return transport


class StreamTransport:
    """The methods without an underscore are called from the reactor, and the rest run in trio."""

    def __init__(self, reactor: Reactor, factory: Callable[[], Any]) -> None:
        self._reactor = reactor
        self._is_local = isinstance(reactor, TrioReactor)
        self._changed = WaitQueue(reactor)
        self._listener: TransportListener | None = None
        self._token: trio.lowlevel.TrioToken | None = None
        self._scope = trio.CancelScope()
        self._reader, self._writer = TrioWaiter(), TrioWaiter()
        self._error: Exception | None = None
        self._is_open = self._is_closed = self._has_ended = self._needs_flush = False
        self._is_paused, self._is_writing, self._write_count = True, False, 0
        self._write_size = _MIN_WRITE_SIZE
        self._socket: trio.socket.SocketType | None = None
        if self._is_local:
            reactor.spawn(partial(self._run, factory))
        else:
            start_trio_thread(partial(self._run, factory))

    async def wait_open(self) -> None:
        try:
            await self._changed.wait_until(lambda: self._is_open or self._has_ended)
            if not self._is_open:
                raise self._error or OSError("the stream was closed while it was opening")
        except BaseException:
            self.close()
            raise

    async def wait_closed(self) -> None:
        await self._changed.wait_until(lambda: self._has_ended)

    def start(self, listener: TransportListener) -> None:
        self._listener = listener
        self.set_reading_paused(False)
        listener.connection_made(self)

    def schedule_flush(self) -> None:
        if not self._needs_flush:
            self._needs_flush = True
            self._call_in_trio(self._writer.wake)

    flush = schedule_flush

    def set_reading_paused(self, is_paused: bool) -> None:
        was_paused, self._is_paused = self._is_paused, is_paused
        if was_paused and not is_paused:
            self._call_in_trio(self._reader.wake)

    def get_write_progress(self) -> object:
        return (self._write_count, self.get_unacknowledged_size()) if self._is_writing else None

    def has_pending_eof(self) -> bool:
        return self._socket is not None and has_pending_eof(self._socket)

    def get_unacknowledged_size(self) -> int:
        return 0 if self._socket is None else get_unacknowledged_size(self._socket)

    def close(self, reset: bool = False) -> None:
        self._listener, self._is_closed = None, True
        self._call_in_trio(self._scope.cancel)

    def _call_in_trio(self, function: Callable[[], object]) -> None:
        if self._is_local:
            function()
        elif self._token is not None:
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(function)

    def _call_in_reactor(self, function: Callable[[], object]) -> None:
        if self._is_local:
            function()
        else:
            self._reactor.call_soon_threadsafe(function)

    async def _call_listener(self, method_name: str, *args: object) -> Any:
        """Call a method of the listener from the reactor, unless the transport has closed."""
        if self._is_local:
            return self._listener and getattr(self._listener, method_name)(*args)
        waiter, results = TrioWaiter(), []

        def call_method() -> None:
            results.append(self._listener and getattr(self._listener, method_name)(*args))
            self._call_in_trio(waiter.wake)

        self._call_in_reactor(call_method)
        await waiter.wait()
        return results[0]

    async def _run(self, factory: Callable[[], Any], _: Task | None = None) -> None:
        self._token = trio.lowlevel.current_trio_token()
        if self._is_closed:
            self._scope.cancel()
        try:
            with self._scope:
                stream = await factory()
                if not isinstance(stream, trio.abc.Stream):
                    text = f"the address function returned {stream!r:.80}, not a trio.abc.Stream"
                    raise TypeError(text)
                try:
                    if isinstance(inner := _unwrap_tls(stream), trio.SocketStream):
                        self._socket = inner.socket
                    self._is_open = True
                    self._call_in_reactor(self._changed.wake_all)
                    async with trio.open_nursery() as nursery:
                        nursery.start_soon(self._write, stream)
                        await self._read(stream)
                        await trio.sleep_forever()
                finally:
                    with contextlib.suppress(*_STREAM_ERRORS):
                        await trio.aclose_forcefully(stream)
        except Exception as error:
            self._error = error
        finally:
            self._call_in_reactor(self._report_end)

    def _report_end(self) -> None:
        self._has_ended = True
        self._changed.wake_all()
        if self._listener is not None:
            self._listener.connection_lost(
                self._error or OSError("the stream's task was cancelled")
            )

    async def _read(self, stream: trio.abc.Stream) -> None:
        while True:
            while self._is_paused:
                await self._reader.wait()
            try:
                data = bytes(await stream.receive_some(READ_SIZE))
            except _STREAM_ERRORS as error:
                await self._call_listener("connection_lost", error)
                return
            if not data:
                await self._call_listener("receive_eof")
                return
            await self._call_listener("receive_data", data)
            del data  # An idle connection holds no buffer.

    @trio.lowlevel.enable_ki_protection
    async def _write(self, stream: trio.abc.Stream) -> None:
        try:
            while True:
                while not self._needs_flush:
                    await self._writer.wait()
                self._needs_flush = False
                while parts := await self._call_listener("data_to_send"):
                    if parts is SEND_EOF:
                        await self._call_listener("eof_sent", await _send_eof(stream))
                        return
                    await self._send_buffers(stream, parts)
        except _STREAM_ERRORS as error:
            self._is_writing = False
            await self._call_listener("write_failed", error)

    async def _send_buffers(self, stream: trio.abc.Stream, parts: list[Any]) -> None:
        self._is_writing = True
        for part in coalesce_buffers(parts):
            offset = 0
            while offset < len(part):
                size, start_time = self._write_size, trio.current_time()
                self._write_count += 1
                await stream.send_all(part[offset : offset + size])
                offset += size
                if trio.current_time() - start_time > _SLOW_WRITE_SECONDS:
                    self._write_size = _MIN_WRITE_SIZE
                elif offset <= len(part):
                    self._write_size = min(2 * size, _MAX_WRITE_SIZE)
        self._is_writing = False


def _unwrap_tls(stream: trio.abc.Stream) -> trio.abc.Stream:
    return stream.transport_stream if isinstance(stream, trio.SSLStream) else stream


async def _send_eof(stream: trio.abc.Stream) -> bool:
    stream = _unwrap_tls(stream)  # trio's TLS has no half-close of its own.
    if not isinstance(stream, trio.abc.HalfCloseableStream):
        return False
    await stream.send_eof()
    return True
