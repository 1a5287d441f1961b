"""Other protocols: describe a header, and pass it as `layout=` to `connect` or `Server`."""

from typing import Final

from .message import Message
from .wire.dns import matches_tcp_query, matches_udp_query
from .wire.fields import Const, Field, Id, Length, Type, Value
from .wire.layout import Layout

__all__ = [
    "BY_NAME",
    "DNS_TCP",
    "DNS_UDP",
    "MEMCACHED",
    "MODBUS_TCP",
    "NINE_P",
    "SFTP",
    "Const",
    "Field",
    "Id",
    "Layout",
    "Length",
    "Type",
    "Value",
]

DNS_TCP: Final = Layout(
    [Length(2, counts="after"), Id(2)], body_at=2, matches_request=matches_tcp_query
)
"""Bodies are whole DNS messages. A reply must be a response to the request's question."""

DNS_UDP: Final = Layout([Id(2, random=True)], body_at=0, matches_request=matches_udp_query)
"""As `DNS_TCP`, over UDP. IDs are random, which makes a reply harder to forge."""

MODBUS_TCP: Final = Layout(
    [
        Id(2),
        Const(2, 0),
        Length(2, counts="after"),
        Value("unit", 1, default=1, echo=True),
        Type(1),
    ],
    max_frame=260,
)
"""The type is the function code; an exception reply has 0x80 added to it."""


def _build_memcached_header(magic: int) -> list[Field]:
    return [
        Const(1, magic),
        Type(1),
        Value("key_length", 2),
        Value("extras_length", 1),
        Value("data_type", 1),
        Value("status", 2),
        Length(4, counts="body"),
        Id(4),
        Value("cas", 8),
    ]


def _is_last_memcached_frame(message: Message) -> bool:
    # Only `stat` (0x10) replies with multiple frames, and the last of those has no key.
    return message.type != 0x10 or not message.headers["key_length"]


MEMCACHED: Final = Layout(
    _build_memcached_header(0x80),
    reply_header=_build_memcached_header(0x81),
    is_last=_is_last_memcached_frame,
)
"""The binary protocol. The type is the opcode; a body is the extras, the key and the value."""

SFTP: Final = Layout(
    [Length(4, counts="after"), Type(1), Id(4)], max_frame=4 + 256 * 1024, stateful=True
)
"""INIT and VERSION carry no ID: exchange them in the function that opens the stream.

`max_frame` is OpenSSH's limit, past which its server exits.
"""


def _create_tflush(tag: int) -> Message:
    return Message(tag.to_bytes(2, "little"), type=108)


NINE_P: Final = Layout(
    [Length(4, counts="frame"), Type(1), Id(2, last=0xFFFE)],
    byte_order="little",
    cancel_request=_create_tflush,
    stateful=True,
)
"""Tversion has the tag 0xFFFF: exchange it in the function that opens the stream."""

BY_NAME: Final = {
    name.lower().replace("_", "-"): layout
    for name, layout in dict(globals()).items()
    if isinstance(layout, Layout)
}
"""The layouts above, under the names that the command lines take."""
