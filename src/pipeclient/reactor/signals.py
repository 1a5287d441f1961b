"""Deferring Python signal handlers while the main thread updates a client's state.

A handler that raises, as Ctrl-C's does, could otherwise leave that state half changed.
"""

import _signal  # type: ignore[import-not-found]  # `signal` converts each value to an enum.
import os
import sys
import threading
from collections.abc import Callable
from functools import cache
from types import FrameType
from typing import Any, Final
lazy import ctypes

type Handler = Callable[[int, FrameType | None], Any]

_SIGNAL_NAMES: Final = "INT TERM HUP QUIT ABRT ALRM VTALRM PROF USR1 USR2 XCPU CHLD WINCH BREAK"
_SIGNALS: Final = [
    getattr(_signal, f"SIG{name}")
    for name in _SIGNAL_NAMES.split()
    if hasattr(_signal, f"SIG{name}")
]
_SIGACTION_SIZE: Final = 256  # More than `struct sigaction` takes on any system.


class _DeferringHandler:
    def __init__(self, guard: SignalGuard, number: int, handler: Handler) -> None:
        self._guard = guard
        self._number = number
        self.handler = handler
        self._has_saved_action = False
        # Installing a handler resets flags such as SA_RESTART, which Python cannot read.
        has_flags = sys.platform != "win32" and handler is not _signal.default_int_handler
        self._saved_action = ctypes.create_string_buffer(_SIGACTION_SIZE) if has_flags else None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._guard.is_deferring:
            self._guard.pending.append((self.handler, number, frame))
        else:
            self._guard.run_handler(self.handler, number, frame)

    def install(self) -> None:
        if self._saved_action is not None:
            _load_sigaction()(self._number, None, self._saved_action)
            self._has_saved_action = True
        _signal.signal(self._number, self)

    def uninstall(self) -> None:
        if _signal.getsignal(self._number) is self:  # User code may have replaced it.
            _signal.signal(self._number, self.handler)
        if self._has_saved_action:
            if _signal.getsignal(self._number) is self.handler:
                _load_sigaction()(self._number, self._saved_action, None)
            self._has_saved_action = False


class SignalGuard:
    """For the main thread only. Handlers are wrapped from `install` until `restore`.

    Attributes:
        is_deferring: Signals are added to `pending`. A plain store, since a call could be
            interrupted.
        before_handler: Called before each wrapped handler, which may block for long.
    """

    def __init__(self) -> None:
        self.is_deferring = False
        self.pending: list[tuple[Handler, int, FrameType | None]] = []
        self.is_installed = False
        self.before_handler: Callable[[], None] = lambda: None
        self._handlers: list[object] = []
        self._wrappers: list[_DeferringHandler] = []

    def install(self) -> None:
        handlers = list(map(_signal.getsignal, _SIGNALS))
        if handlers != self._handlers:
            # User code may have saved a wrapper and installed it again.
            self._wrappers = [
                _DeferringHandler(
                    self, number, each.handler if isinstance(each, _DeferringHandler) else each
                )
                for number, each in zip(_SIGNALS, handlers, strict=True)
                if callable(each)
            ]
            self._handlers = handlers
        for wrapper in self._wrappers:
            wrapper.install()

    def restore(self, is_installed: bool, is_deferring: bool) -> None:
        """Return to an earlier state. If a handler interrupts this, it can be repeated."""
        if not is_installed:
            for wrapper in self._wrappers:
                wrapper.uninstall()
        self.is_installed, self.is_deferring = is_installed, is_deferring
        if self.pending and not is_deferring:
            self.run_pending()

    def run_handler(self, handler: Handler, number: int, frame: FrameType | None) -> None:
        try:
            self.before_handler()
        finally:
            handler(number, frame)

    def run_pending(self) -> None:
        """Run each deferred handler, even if an earlier one raises."""
        if self.pending:
            try:
                self.run_handler(*self.pending.pop(0))
            finally:
                self.run_pending()


def call_uninterrupted[T](function: Callable[..., T], *args: Any) -> T:
    """Return `function(guard, *args)`, with signal handlers deferred until it has ended.

    `guard` is None except on the main thread, where the function may lift the deferral to wait.
    """
    if threading.get_ident() != threading.main_thread().ident:
        return function(None, *args)
    guard = main_guard
    was_installed, was_deferring = guard.is_installed, guard.is_deferring
    try:
        guard.is_installed = guard.is_deferring = True
        if not was_installed:
            guard.install()
        result = function(guard, *args)
        guard.restore(was_installed, was_deferring)
    except BaseException:
        try:
            guard.restore(was_installed, was_deferring)
        except BaseException:
            guard.restore(was_installed, was_deferring)
            raise
        raise
    return result


@cache
def _load_sigaction() -> Any:
    return ctypes.PyDLL(None).sigaction


main_guard: Final = SignalGuard()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=main_guard.pending.clear)
