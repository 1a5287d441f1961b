"""Any pipelined protocol: write a `Codec`, and pass it as `codec=` to a client or a `Server`."""

from ..errors import EncodeError
from ..wire.codec import (
    BufferedCodec,
    Cancellation,
    Codec,
    Event,
    PeerCancel,
    PeerRequest,
    Push,
    Reply,
    Write,
)

__all__ = [
    "BufferedCodec",
    "Cancellation",
    "Codec",
    "EncodeError",
    "Event",
    "PeerCancel",
    "PeerRequest",
    "Push",
    "Reply",
    "Write",
]
