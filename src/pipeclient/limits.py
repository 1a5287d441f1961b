"""The resource limits of a connection, and validators for numeric options."""

import sys
from dataclasses import dataclass
from typing import Final

from .compilation import DefaultInt

_DEFAULT_IN_FLIGHT: Final[int] = DefaultInt(16_384)
# A larger burst overflows the receiver's socket buffer, and is lost.
_DEFAULT_DATAGRAMS_IN_FLIGHT: Final = 64


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The limits that one endpoint of a connection enforces.

    Attributes:
        max_frame: The largest frame that it reads, header included, in bytes.
        max_in_flight: The maximum of unanswered requests per connection. The UDP default is 64.
        max_buffer: The bytes that each of a connection's queues may hold. One frame always fits.
        idle_timeout: Seconds without input after which the connection fails; 0 disables it.
    """

    max_frame: int = 16 * 2**20
    max_in_flight: int = _DEFAULT_IN_FLIGHT
    max_buffer: int = 32 * 2**20
    idle_timeout: float = 60

    def __post_init__(self) -> None:
        validate_count("max_frame", self.max_frame, minimum=20)
        validate_count("max_in_flight", self.max_in_flight)
        validate_count("max_buffer", self.max_buffer)
        validate_duration("idle_timeout", self.idle_timeout, finite=True)

    def get_window_size(self, is_datagram: bool) -> int:
        """Return `max_in_flight`, whose default depends on the transport."""
        if is_datagram and self.max_in_flight is _DEFAULT_IN_FLIGHT:
            return _DEFAULT_DATAGRAMS_IN_FLIGHT
        return int(self.max_in_flight)


def validate_count(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r:.60}")


def validate_duration(name: str, value: object, finite: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number of seconds, not {value!r:.60}")
    if not (0 <= value <= sys.float_info.max or (value == float("inf") and not finite)):
        kind = "a finite number of" if finite else "a number of"
        raise ValueError(f"{name} must be {kind} seconds, zero or more, not {value!r:.60}")
    return float(value)


def validate_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be of type {kind.__name__}, not {value!r:.60}")


def validate_callable(name: str, value: object) -> None:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be a function, not {value!r:.60}")
