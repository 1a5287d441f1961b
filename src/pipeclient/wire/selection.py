"""Selection of an endpoint's wire format."""

from functools import lru_cache

from .frames import ZSTD_EXTENSION, WireFormat
from .native import NativeFormat
lazy from .codec import CodecFactory
lazy from .codec_format import CodecFormat
lazy from .compression import CompressedFormat
lazy from .layout import Layout


def select_format(
    layout: Layout | None, codec: CodecFactory | None, *, is_server: bool, is_datagram: bool
) -> WireFormat:
    if layout is not None and codec is not None:
        raise ValueError("layout= and codec= each describe the protocol, so pass only one")
    if codec is not None:
        if is_datagram:
            raise ValueError("a codec reads a byte stream, so it cannot be used with udp://")
        return CodecFormat(codec, is_server=is_server)
    if layout is None:
        return NativeFormat(is_datagram=is_datagram)
    if not isinstance(layout, Layout):
        raise TypeError(f"layout must be a pipeclient.layouts.Layout, not {layout!r:.60}")
    return layout.wire(is_server=is_server, is_datagram=is_datagram)


@lru_cache(maxsize=64)
def select_native_format(extensions: frozenset[str]) -> WireFormat:
    """Return the format of a connection whose HELLOs have these extensions in common."""
    if ZSTD_EXTENSION in extensions:
        return CompressedFormat(extensions=extensions)
    return NativeFormat(extensions=extensions)
