"""The native format with the `zstd` extension. Above it, every size is the decompressed one."""

from collections import deque
from collections.abc import Sequence
from compression import zstd
from typing import Final

from ..errors import ProtocolError
from .buffer import LARGE_FRAME_BYTES
from .frames import FLAG_COMPRESSED, ITEM, NOTIFY, REPLY, REQUEST, Frame
from .native import NativeFormat

_MIN_BODY_SIZE: Final = 256
_LEVEL: Final = 1
#: A body is padded to keep to this, which bounds the memory and time that one read can cause.
MAX_RATIO: Final = 128
_KINDS: Final = (REQUEST, REPLY, NOTIFY, ITEM)


class CompressedFormat(NativeFormat):
    """It decodes bodies as they are, for a `DecompressionQueue`."""

    def encode_frames(self, frames: Sequence[Frame]) -> list[bytes]:
        return super().encode_frames(
            [each if len(each[6]) < _MIN_BODY_SIZE else _compress_frame(each) for each in frames]
        )


class DecompressionQueue:
    """Received frames, in order. A large one waits here until its memory has been reserved."""

    def __init__(self, max_frame: int) -> None:
        self._max_frame = max_frame
        self.frames: deque[Frame] = deque()

    def get_next_reservation(self) -> int:
        """Return the size that the first frame expands to if that is large, and otherwise 0."""
        frame = self.frames[0]
        if not frame[2] & FLAG_COMPRESSED:
            return 0
        size = frame[7] - len(frame[6]) + self._get_body_size(frame)
        return size if size >= LARGE_FRAME_BYTES else 0

    def pop_frames(self, frames: list[Frame]) -> None:
        """Append the first frame to `frames`, and those after it that need no reservation."""
        frames.append(self._decompress_frame(self.frames.popleft()))
        while self.frames and not self.get_next_reservation():
            frames.append(self._decompress_frame(self.frames.popleft()))

    def _get_body_size(self, frame: Frame) -> int:
        kind, *_, data, size = frame
        try:
            body_size = zstd.get_frame_info(data).decompressed_size
        except zstd.ZstdError as error:
            raise ProtocolError(f"a compressed body is invalid: {error}") from None
        if body_size is None or kind not in _KINDS:
            raise ProtocolError("a compressed frame must be a message, and state its size")
        if (size := size + body_size - len(data)) > self._max_frame:
            raise ProtocolError(
                f"a compressed frame expands to {size} bytes, over the max_frame of "
                f"{self._max_frame}"
            )
        if body_size > MAX_RATIO * len(data):
            raise ProtocolError(f"a compressed body expands more than {MAX_RATIO} times")
        return body_size

    def _decompress_frame(self, frame: Frame) -> Frame:
        kind, id, flags, type, arg, headers, data, size = frame
        if not flags & FLAG_COMPRESSED:
            return frame
        body_size, decompressor = self._get_body_size(frame), zstd.ZstdDecompressor()
        try:
            body = decompressor.decompress(data, body_size + 1)
        except zstd.ZstdError as error:
            raise ProtocolError(f"a compressed body is invalid: {error}") from None
        if len(body) != body_size or not decompressor.eof:
            raise ProtocolError(f"a compressed body does not have its stated {body_size} bytes")
        if decompressor.unused_data.strip(b"\0"):
            raise ProtocolError("a compressed body has more than padding after its zstd frame")
        size += body_size - len(data)
        return kind, id, flags ^ FLAG_COMPRESSED, type, arg, headers, body, size


def _compress_frame(frame: Frame) -> Frame:
    kind, id, flags, type, arg, prefix, body, size = frame
    if kind not in _KINDS:
        return frame
    data = zstd.compress(body, _LEVEL).ljust(-(-len(body) // MAX_RATIO), b"\0")
    if len(data) > len(body) - len(body) // 16:  # Too little to be worth the receiver's time.
        return frame
    return kind, id, flags | FLAG_COMPRESSED, type, arg, prefix, data, size - len(body) + len(data)
