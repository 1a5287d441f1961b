"""The items that a peer has streamed to its calls, until their handlers read them."""

from collections import deque
from collections.abc import Callable
from typing import Final

from ..errors import ProtocolError
from ..wire.frames import CREDIT, END, Frame
from ..wire.native import create_control_frame
from .memory import HEADER_OVERHEAD
from .windows import ReceiveWindow

# What Python spends on an unread item besides the frame's bytes.
_ITEM_OVERHEAD: Final = 192


class Upload:
    """One call's. A reader on any thread pops `frames`, and reports them to `release_items`."""

    def __init__(self, id: int, max_buffer: int) -> None:
        self.id = id
        self.frames: deque[Frame] = deque()
        self.window = ReceiveWindow(max_buffer)
        self.memory_usage = 0
        self.is_complete = self.is_closed = False
        self.on_change: Callable[[], None] | None = None


class Uploads:
    """Those of one connection. `open_uploads` is by request ID."""

    __slots__ = ("_max_buffer", "_send_frame", "memory_usage", "open_uploads")

    def __init__(self, send_frame: Callable[[Frame], None], max_buffer: int) -> None:
        self._send_frame = send_frame
        self._max_buffer = max_buffer
        self.open_uploads: dict[int, Upload] = {}
        self.memory_usage = 0

    def open_upload(self, id: int) -> Upload:
        upload = self.open_uploads[id] = Upload(id, self._max_buffer)
        return upload

    def receive_frame(self, upload: Upload, frame: Frame) -> None:
        if upload.is_complete:
            raise ProtocolError(f"upload {upload.id} continues after its END")
        if frame[0] == END:
            upload.is_complete = True
        elif upload.window.add_item(frame[7]):
            upload.frames.append(frame)
            upload.memory_usage += (size := get_item_memory(frame))
            self.memory_usage += size
        else:
            raise ProtocolError(f"the client sent more of upload {upload.id} than its credit")
        if upload.on_change is not None:
            upload.on_change()

    def release_items(self, upload: Upload, count: int, size: int, memory: int) -> None:
        if self.open_uploads.get(upload.id) is upload:
            upload.memory_usage -= memory
            self.memory_usage -= memory
            self._grant_credit(upload, upload.window.consume_item(size, count))

    def increase_window(self, upload: Upload) -> None:
        self._grant_credit(upload, upload.window.increase_size())

    def close_upload(self, id: int) -> None:
        """Discard its items, and those still to come."""
        if (upload := self.open_uploads.pop(id, None)) is not None:
            self.memory_usage -= upload.memory_usage
            upload.is_closed = True  # First, or a thread could take it for a complete, short one.
            upload.frames.clear()
            on_change, upload.on_change = upload.on_change, None
            if on_change is not None:
                on_change()

    def _grant_credit(self, upload: Upload, size: int) -> None:
        if size and not upload.is_complete:
            self._send_frame(create_control_frame(CREDIT, upload.id, size))


def get_item_memory(frame: Frame) -> int:
    return frame[7] + _ITEM_OVERHEAD + len(frame[5]) * HEADER_OVERHEAD
