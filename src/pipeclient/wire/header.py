"""The header of one direction: its field offsets, and validation of received bytes."""

from collections.abc import Sequence
from itertools import accumulate
from string.templatelib import Template
from typing import Literal

from ..errors import ProtocolError
from ..redaction import make_error
from .fields import Const, Field, Id, Length, Type, Value

type ByteOrder = Literal["big", "little"]


class HeaderFormat:
    """Raises `ValueError` or `TypeError` if `fields` is not a valid header.

    Attributes:
        field_offsets: Each field with its offset.
        body_at: Where a message's body starts in the frame; `size` unless they overlap.
        length_adjustment: The bytes of a frame that its Length excludes.
        min_frame: The smallest frame that holds the header and needs no negative Length.
        max_frame: The largest frame that the Length and the layout allow.
    """

    def __init__(
        self,
        name: str,
        fields: Sequence[Field],
        byte_order: ByteOrder,
        body_at: int | None,
        max_frame: int | None,
    ) -> None:
        for field in fields:
            if not isinstance(field, Length | Id | Type | Const | Value):
                raise TypeError(f"{name} accepts Length, Id, Type, Const and Value, not {field!r}")
        offsets = list(accumulate((field.size for field in fields), initial=0))
        self.name = name
        self.byte_order = byte_order
        self.field_offsets = list(zip(offsets, fields, strict=False))
        self.size = offsets[-1]

        id_at, id = self._find_unique_field(Id)
        if id is None:
            raise ValueError(f"{name} needs an Id, to match replies to requests")
        self.id_at, self.id = id_at, id
        _, self.type = self._find_unique_field(Type)
        self.values: dict[str, Value] = {}
        for field in fields:
            if isinstance(field, Value):
                if field.name in self.values:
                    raise ValueError(f"{name} has more than one Value named {field.name!r}")
                self.values[field.name] = field

        self.body_at = self.size if body_at is None else body_at
        if type(self.body_at) is not int or self.body_at not in offsets:
            raise ValueError(f"body_at must be at a field boundary of {name}: one of {offsets}")

        length_at, self.length = self._find_unique_field(Length)
        self.length_adjustment = 0
        self.max_frame = 2**63 - 1 if max_frame is None else max_frame
        if self.length is not None:
            starts = {"frame": 0, "after": length_at + self.length.size, "body": self.size}
            self.length_adjustment = starts[self.length.counts] + self.length.plus
            self.max_frame = min(self.max_frame, self.length.highest + self.length_adjustment)
        self.min_frame = max(self.size, self.length_adjustment)
        if self.max_frame < self.min_frame:
            raise ValueError(
                f"{name} needs {self.min_frame} bytes, but max_frame and the Length limit a frame "
                f"to {self.max_frame}"
            )

    def _find_unique_field[FieldT: Field](self, kind: type[FieldT]) -> tuple[int, FieldT | None]:
        matches = [(offset, f) for offset, f in self.field_offsets if isinstance(f, kind)]
        if len(matches) > 1:
            raise ValueError(f"{self.name} has more than one {kind.__name__}")
        return matches[0] if matches else (0, None)

    def validate_prefix(self, prefix: bytes, max_frame: int) -> None:
        """Raise `ProtocolError` if no valid frame begins with `prefix`, which has any length."""
        for offset, field in self.field_offsets:
            part = prefix[offset : offset + field.size]
            if isinstance(field, Const):
                expected = field.value.to_bytes(field.size, self.byte_order)
                if not expected.startswith(part):
                    raise create_layout_error(
                        t"{field!r} at offset {offset} is {expected!r}, not {part!r:secret}", prefix
                    )
            elif isinstance(field, Length) and part:
                # In either byte order, zeros for the missing bytes give a lower bound.
                length = int.from_bytes(part.ljust(field.size, b"\0"), self.byte_order)
                size, is_complete = length + self.length_adjustment, len(part) == field.size
                if size > max_frame:
                    amount = size if is_complete else f"at least {size}"
                    reason = f"the Length means {amount} bytes, over the max_frame of {max_frame}"
                    raise create_layout_error(reason, prefix)
                if is_complete and size < self.size:
                    raise create_layout_error(
                        f"a Length of {length} is shorter than the header", prefix
                    )


def create_layout_error(reason: str | Template, prefix: bytes) -> ProtocolError:
    detail = Template(reason) if isinstance(reason, str) else reason
    excerpt = t"; it sent {prefix[:32]!r:secret}"
    return make_error(ProtocolError, t"the peer does not follow the layout: " + detail + excerpt)
