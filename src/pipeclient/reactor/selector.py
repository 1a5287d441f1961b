"""Waiting for sockets on a thread that other threads can wake."""

import contextlib
import errno
import selectors
import socket
import threading
from collections.abc import Callable
from selectors import EVENT_READ, EVENT_WRITE
from typing import Any

from .interface import Socket

type Events = list[tuple[selectors.SelectorKey, int]]


class SocketCallbacks:
    """What to call for each ready socket. `masks` is replaced on each change, never mutated."""

    def __init__(self) -> None:
        self._callbacks: dict[tuple[int, int], Callable[[], Any]] = {}
        self.masks: dict[int, int] = {}
        self.only_reader: Callable[[], Any] | None = None  # Set if nothing else is watched.

    def set_callback(self, sock: Socket, event: int, callback: Callable[[], Any] | None) -> None:
        if callback is None:
            self._callbacks.pop((sock.fileno(), event), None)
        else:
            self._callbacks[sock.fileno(), event] = callback
        masks: dict[int, int] = {}
        for descriptor, watched_event in self._callbacks:
            masks[descriptor] = masks.get(descriptor, 0) | watched_event
        self.masks = masks
        has_only_reader = list(masks.values()) == [EVENT_READ]
        self.only_reader = next(iter(self._callbacks.values())) if has_only_reader else None

    def dispatch_events(self, events: Events) -> bool:
        """Return whether a reader has asked for polling."""
        should_spin = False
        for key, mask in events:
            if mask & EVENT_READ and (callback := self._callbacks.get((key.fd, EVENT_READ))):
                should_spin = callback() or should_spin
            if mask & EVENT_WRITE and (callback := self._callbacks.get((key.fd, EVENT_WRITE))):
                callback()
        return should_spin


class Poller:
    """A selector for one thread at a time, with a socket pair that interrupts its wait."""

    def __init__(self) -> None:
        # Unlike epoll, these keep no kernel state that a fork or a reused descriptor could corrupt.
        self._selector = getattr(selectors, "PollSelector", selectors.SelectSelector)()
        self._masks: dict[int, int] = {}
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self._selector.register(self._reader.fileno(), EVENT_READ, self)
        # Keeps a byte from going to a closed descriptor's next owner. A finalizer may reenter it.
        self._close_lock = threading.RLock()
        #: A wake-up is already on its way, so `signal` can be skipped.
        self.is_signaled = False

    def set_masks(self, masks: dict[int, int]) -> None:
        if masks is not self._masks:
            for descriptor in self._masks:
                self._selector.unregister(descriptor)
            for descriptor, mask in masks.items():
                self._selector.register(descriptor, mask)
            self._masks = masks

    def poll(self, timeout: float | None) -> Events:
        try:
            return self._selector.select(timeout)
        except OSError as error:
            if error.errno not in (errno.EBADF, errno.ENOTSOCK):  # A signal handler raised it.
                raise
            return []  # `select` fails if another thread has just closed a socket.

    def signal(self) -> None:
        with self._close_lock, contextlib.suppress(OSError):  # Full, or closed.
            self.is_signaled = True
            self._writer.send(b"!")

    def clear_signal(self, events: Events) -> None:
        """Call this after `poll`, and before looking for work."""
        for key, _ in events:
            if key.data is self:
                with contextlib.suppress(OSError):
                    self._reader.recv(4096)
                self.is_signaled = False

    def close(self, after_fork: bool = False) -> None:
        if after_fork:
            self._close_lock = threading.RLock()
        with self._close_lock:
            self._reader.close()
            self._writer.close()
