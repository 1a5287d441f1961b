"""The deadline that an async handler passes on to the calls that it makes."""

from contextvars import Context, ContextVar, copy_context
from typing import Final, Protocol


class DeadlineSource(Protocol):
    def get_inherited_timeout(self) -> float:
        """Return the seconds that a call may take; inf once the handler has ended or stopped."""


deadline_source: Final = ContextVar[DeadlineSource | None]("deadline_source", default=None)


def copy_detached_context() -> Context:
    """Copy the context for work that must not inherit a handler's deadline, or keep its request."""
    context = copy_context()
    if deadline_source.get() is not None:
        context.run(deadline_source.set, None)
    return context
