"""Containing the cancel scopes and nurseries that user code leaves open.

Trio offers no way to close them, so the task that ran the code ends instead: it exits its own
`CancelScope`, which raises `RuntimeError` and cancels what was left inside, and then returns.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, Final
from weakref import WeakSet, ref

import trio
from trio.lowlevel import Task

_guarded_tasks: Final = WeakSet[Task]()
_deferred_finalizers: Final[dict[Task, list[Callable[[], object]]]] = {}
_hooks_installed: Final = trio.lowlevel.RunVar("pipeclient.hooks_installed", default=False)


def guard_task() -> None:
    """Declare that the current task runs user code, and calls `detach_leaks` after it."""
    _guarded_tasks.add(trio.lowlevel.current_task())
    if not _hooks_installed.get():
        _hooks_installed.set(True)
        _wrap_generator_hooks()  # Trio restores the thread's hooks when its run ends.


def _wrap_generator_hooks() -> None:
    """Defer until `detach_leaks` the closing of an abandoned generator that may hold a nursery.

    Trio closes it in another task, but the nursery then wakes its own parent: that ends the run.
    """
    trio_firstiter, trio_finalizer = sys.get_asyncgen_hooks()
    assert trio_firstiter is not None
    assert trio_finalizer is not None
    # By ID, since weak references to a generator are cleared before it is finalized.
    origins: dict[int, tuple[ref[Task], int]] = {}

    @trio.lowlevel.enable_ki_protection
    def record_origin(generator: Any) -> None:
        trio_firstiter(generator)
        origins.pop(id(generator), None)
        if trio.lowlevel.in_trio_task() and _find_guard(task := trio.lowlevel.current_task()):
            origins[id(generator)] = ref(task), len(task.child_nurseries)

    @trio.lowlevel.enable_ki_protection
    def finalize(generator: Any) -> None:
        origin = origins.pop(id(generator), None)
        if (
            origin is not None
            and (task := origin[0]()) is not None
            and len(task.child_nurseries) > origin[1]
            and task.coro.cr_frame is not None  # It has not exited.
            and (guard := _find_guard(task)) is not None
        ):
            _deferred_finalizers.setdefault(guard, []).append(partial(trio_finalizer, generator))
        else:
            trio_finalizer(generator)

    sys.set_asyncgen_hooks(record_origin, finalize)


def is_shielded(task: Task) -> bool:
    """Trio has no public way to ask this."""
    status: Any = task._cancel_status
    while status is not None and not status._scope.shield:
        status = status.parent
    return status is not None


def _find_guard(task: Task) -> Task | None:
    while task not in _guarded_tasks:
        if task.parent_nursery is None:
            return None
        task = task.parent_nursery.parent_task
    return task


class LeakDetector:
    """A mixin for a task that runs user code inside `_scope`."""

    _task: Task
    _scope: trio.CancelScope
    _has_leaked: bool

    def has_user_scopes(self) -> bool:
        return self._task._cancel_status is not self._scope._cancel_status  # A nursery has one too.

    def detach_leaks(self) -> bool:
        """Return whether anything is open in it. If so, the task must end with no checkpoint.

        This uses trio's private attributes, since the public check is a scope per request.
        """
        task = self._task
        if _deferred_finalizers:
            for finalize in _deferred_finalizers.pop(task, ()):
                finalize()  # This only schedules the closing.
        if task._cancel_status is self._scope._cancel_status and not task._child_nurseries:
            return False
        # As trio does when a task exits, except that it would also raise in the task's parent.
        while task._child_nurseries:
            nursery = task._child_nurseries.pop()
            nursery.cancel_scope.cancel()
            nursery._closed = True
        self._has_leaked = True
        return True
