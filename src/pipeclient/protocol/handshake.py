"""Reading the peer's HELLO."""

from enum import StrEnum

from ..errors import ProtocolError
from ..wire.frames import HELLO, Frame
from ..wire.hello import MAX_HELLO, VERSION, Hello, parse_hello, validate_preface
from ..wire.native import HEADER_SIZE, NativeFormat

_FORMAT = NativeFormat()


class Side(StrEnum):
    CLIENT = "client"
    SERVER = "server"

    @property
    def peer(self) -> Side:
        return Side.SERVER if self is Side.CLIENT else Side.CLIENT


class HelloReader:
    """`data` holds the bytes so far, and after the HELLO those that follow it."""

    def __init__(self, side: Side) -> None:
        self._side = side
        self._frame_size = 0
        self.data = bytearray()

    def receive_data(self, data: bytes) -> Hello | None:
        """Return the HELLO once it is complete. An ERROR in its place is raised."""
        frames: list[Frame] = []
        self.data += data
        if not self._frame_size:
            header = bytes(self.data[:HEADER_SIZE])
            validate_preface(header, self._side.peer)
            self._frame_size = _FORMAT.decode_frames(header, MAX_HELLO, frames)[1]
        if self._frame_size and len(self.data) >= self._frame_size:
            _FORMAT.decode_frames(bytes(self.data[: self._frame_size]), MAX_HELLO, frames)
        if not frames:
            return None
        kind, _, _, version, _, _, _, size = frames[0]
        del self.data[:size]
        if self._side is Side.CLIENT and kind == HELLO and version > VERSION:
            raise ProtocolError(f"the server chose wire version {version}, which was not offered")
        return parse_hello(frames[0])
