"""What compiled modules need and cannot contain: coroutines, and subclasses of built-ins."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

__all__ = ["DefaultInt", "ExactInt", "PeerRequestId", "ValueHeaders", "await_call", "mypyc_attr"]

#: An int that keeps its class. Compiled code unboxes a plain `int`, and allocates it
#: again for each dictionary lookup.
type ExactInt = int | Any

if TYPE_CHECKING:
    from mypy_extensions import mypyc_attr
else:

    def mypyc_attr(**options):
        """Only the compiler reads it, so it is no dependency at run time."""
        return lambda cls: cls


class DefaultInt(int):
    """A default value that `is` distinguishes from an equal, explicitly passed int."""


class PeerRequestId(int):
    """The wire ID of a push under a layout, with the queue of the connection that it came from."""

    queue: Any
    owner: object

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


class ValueHeaders(dict[str, Any]):
    """The headers of a message that has a `value`.

    Every queue and frame carries headers already, so other messages pay nothing for values.
    """

    __slots__ = ("value",)

    value: Any


async def await_call(function: Callable[[Any], Any], argument: object) -> object:
    """Return a native coroutine for any awaitable."""
    return await function(argument)
