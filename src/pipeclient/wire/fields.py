"""The integer fields of a layout's header."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal


class Field:
    """An integer that is `size` bytes wide: 1, 2, 3, 4 or 8."""

    size: int
    signed: bool = False

    def __post_init__(self) -> None:
        if type(self.size) is not int or self.size not in (1, 2, 3, 4, 8):
            raise ValueError(f"{self.label} must be 1, 2, 3, 4 or 8 bytes wide, not {self.size!r}")

    @property
    def label(self) -> str:
        return f"the {type(self).__name__} field"

    @cached_property
    def lowest(self) -> int:
        return -(1 << 8 * self.size - 1) if self.signed else 0

    @cached_property
    def highest(self) -> int:
        return self.lowest + (1 << 8 * self.size) - 1

    def check(self, value: object, role: str) -> None:
        """Raise unless this field can hold `value`, which the error message calls `role`."""
        if not isinstance(value, int):
            raise TypeError(f"{role} must be an integer for {self.label}, not {value!r:.60}")
        if not self.lowest <= value <= self.highest:
            raise ValueError(
                f"{role} is {value}, but {self.label} holds {self.lowest} to {self.highest}"
            )


@dataclass(frozen=True)
class Length(Field):
    """The length of the frame.

    Attributes:
        counts: The whole `"frame"`, what comes `"after"` this field, or the `"body"`, which here
            is all that follows the header, wherever `body_at` is.
        plus: What to add to the field's value to get that count, such as 2 for a checksum that it
            excludes. May be negative.
    """

    size: int
    counts: Literal["frame", "after", "body"]
    plus: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.counts not in ("frame", "after", "body"):
            raise ValueError(f'counts must be "frame", "after" or "body", not {self.counts!r}')
        if type(self.plus) is not int:
            raise TypeError(f"plus must be an integer byte count, not {self.plus!r:.60}")


@dataclass(frozen=True)
class Id(Field):
    """The ID that matches a reply to its request.

    Attributes:
        first: The lowest ID that a request may have.
        last: The highest; by default, the largest that fits.
        random: IDs are unpredictable, instead of sequential.
        signed: Two's complement, so that `first` or the layout's `notify_id` may be negative.
    """

    size: int
    first: int = 0
    last: int | None = None
    random: bool = False
    signed: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check(self.first, "first")
        self.check(self.max_id, "last")
        if self.first > self.max_id:
            raise ValueError(f"the Id range from first={self.first} to last={self.last} is empty")

    @property
    def max_id(self) -> int:
        return self.highest if self.last is None else self.last


@dataclass(frozen=True)
class Type(Field):
    """The message's `type`, by which a server routes it.

    Attributes:
        signed: Two's complement, so that a type may be negative.
    """

    size: int
    signed: bool = False


@dataclass(frozen=True)
class Const(Field):
    """A value that never changes, such as a magic number. Any other is a `ProtocolError`."""

    size: int
    value: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check(self.value, "the value")


@dataclass(frozen=True)
class Value(Field):
    """An entry of the message's `headers`.

    Attributes:
        default: The value sent when the message's `headers` omit it.
        signed: Two's complement.
        echo: A server's reply repeats the request's value, unless the handler sets one.
    """

    name: str
    size: int
    default: int = 0
    signed: bool = False
    echo: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ValueError(f"name must be a non-empty str, as in Value('flags', 1): {self!r}")
        super().__post_init__()
        self.check(self.default, "the default")

    @property
    def label(self) -> str:
        return f"the {self.name!r} field"
