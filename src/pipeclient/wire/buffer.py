"""Incremental decoding of frames from a byte stream."""

import io
from typing import Final

from .frames import Frame, WireFormat

# A partial frame of at least this size gets its own buffer, which avoids quadratic copying.
LARGE_FRAME_BYTES: Final = 16 * 1024
# The first allocation for a large body. The buffer then grows as bytes arrive.
_INITIAL_BUFFER_BYTES: Final = 2**20 + 2**16


class ReceiveBuffer:
    """Methods append to `frames`, so that those before a `ProtocolError` are not lost."""

    __slots__ = ("_body", "_body_size", "_offset", "_pending", "_wire", "capacity", "max_frame")

    def __init__(self, wire: WireFormat, max_frame: int) -> None:
        self._wire = wire
        self.max_frame = min(max_frame, wire.max_frame)
        self._pending = b""  # A partial frame; only its header while `_body` is set.
        self._body: io.BytesIO | None = None
        self._body_size = self.capacity = self._offset = 0

    @property
    def partial_frame(self) -> bytes:
        """The first bytes of a frame that has not fully arrived."""
        return self._pending[:32]

    def get_next_capacity(self) -> int:
        """Return the size to which a full buffer must `grow`; 0 if it is not full."""
        if self._body is None or self._offset < self.capacity:
            return 0
        return min(self._body_size, max(4 * self._offset, _INITIAL_BUFFER_BYTES))

    def grow(self) -> None:
        assert self._body is not None
        self.capacity = self.get_next_capacity()
        self._body.seek(self.capacity - 1)
        self._body.write(b"\0")

    def feed(self, data: bytes, frames: list[Frame]) -> None:
        if self._body is not None:
            missing = self._body_size - self._offset
            self._body.seek(self._offset)
            self.commit_buffer(self._body.write(data[:missing]), frames)
            data = data[missing:]
            if not data:
                return
        if self._pending:
            data = self._pending + data
        start, size = self._wire.decode_frames(data, self.max_frame, frames)
        if size < LARGE_FRAME_BYTES:
            self._pending = data[start:]
            return
        offset = self._wire.get_body_offset()
        self._pending = data[start : start + self._wire.header_size]
        self._body_size = size - offset
        self._body = io.BytesIO()
        self._offset = self._body.write(memoryview(data)[start + offset :])

    def get_buffer(self) -> memoryview | None:
        """Return the unfilled part of a large body. Release the view before `commit_buffer`."""
        if self._body is None or self._offset >= self.capacity:
            return None
        return self._body.getbuffer()[self._offset :]

    def commit_buffer(self, count: int, frames: list[Frame]) -> None:
        self._offset += count
        if self._body is not None and self._offset == self._body_size:
            # With no exported views, BytesIO returns its buffer without a copy.
            head, body = self._pending, self._body.getvalue()
            self._pending, self._body, self.capacity = b"", None, 0
            frames.append(self._wire.build_frame(head, body))
