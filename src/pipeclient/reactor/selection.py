"""Choosing between the backends that have an event loop."""

import sys
from collections.abc import Callable, Coroutine
from typing import Any, Literal, get_args
lazy import asyncio
lazy from importlib import import_module

lazy from . import asyncio_backend, trio_backend

type BackendName = Literal["trio", "asyncio", "uvloop"]
type LoopReactor = trio_backend.TrioReactor | asyncio_backend.AsyncioReactor

BACKEND_NAMES: tuple[str, ...] = get_args(BackendName.__value__)


def get_running_loop() -> object | None:
    """Return the current task's asyncio loop or trio token, without importing either library."""
    if _is_in_asyncio_task():
        return asyncio.get_running_loop()
    trio = sys.modules.get("trio")
    return trio.lowlevel.current_trio_token() if trio and trio.lowlevel.in_trio_task() else None


def create_reactor() -> LoopReactor:
    """Return a new reactor on the current task's loop. Its owner must close it."""
    if _is_in_asyncio_task():
        return asyncio_backend.AsyncioReactor()
    return trio_backend.TrioReactor()


def load_backend(name: str) -> Callable[[Callable[[], Coroutine[Any, Any, None]]], None]:
    """Return the function that runs an async function on a new loop of that backend."""
    if name not in BACKEND_NAMES:
        raise ValueError(f"backend must be one of {', '.join(BACKEND_NAMES)}, not {name!r:.60}")
    try:
        run = import_module(name).run
    except ImportError as error:
        raise ValueError(f"the {name} backend needs its library: pip install {name}") from error
    return run if name == "trio" else lambda function: run(function())


def _is_in_asyncio_task() -> bool:
    try:
        return "asyncio" in sys.modules and asyncio.current_task() is not None
    except RuntimeError:
        return False
