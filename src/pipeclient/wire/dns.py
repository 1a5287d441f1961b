"""Whether a DNS message is the response to a query (RFC 5452, section 9.1)."""

from typing import Final

from ..message import Message

_HEADER_SIZE: Final = 12
_QR: Final = 0x80
_OPCODE: Final = 0x78
_UPDATE: Final = 5 << 3
_RCODE: Final = 0x0F
_POINTER: Final = 0xC0
_TRANSFER_TYPES: Final = (b"\0\xfb", b"\0\xfc")  # IXFR and AXFR.


def matches_udp_query(request: Message, reply: Message) -> bool:
    return _matches_query(request.body, reply.body, over_tcp=False)


def matches_tcp_query(request: Message, reply: Message) -> bool:
    return _matches_query(request.body, reply.body, over_tcp=True)


def _matches_query(query: bytes, response: bytes, over_tcp: bool) -> bool:
    if len(response) < _HEADER_SIZE or not response[2] & _QR:
        return False
    if len(query) < _HEADER_SIZE:  # It has no question to compare, and can only be rejected.
        return bool(response[3] & _RCODE)
    if (query[2] ^ response[2]) & _OPCODE:
        return False
    question_count = query[4] << 8 | query[5]
    if response[4] << 8 | response[5] != question_count:
        if response[4] or response[5]:
            return False
        if query[2] & _OPCODE == _UPDATE:  # Its response may omit every section.
            return True
        # Only UDP is exposed to off-path forgery, so only TCP accepts a response with no question.
        end = _skip_name(query, _HEADER_SIZE)
        return over_tcp and (bool(response[3] & _RCODE) or query[end : end + 2] in _TRANSFER_TYPES)
    start = _HEADER_SIZE
    for _ in range(question_count):
        end = _skip_name(query, start)
        # `lower` changes only ASCII letters, and no label length is in their range.
        if (
            query[start:end].lower() != response[start:end].lower()
            or query[end : end + 4] != response[end : end + 4]
        ):
            return False
        start = end + 4
    return True


def _skip_name(message: bytes, offset: int) -> int:
    size = len(message)
    while offset < size and (length := message[offset]):
        if length >= _POINTER:
            return offset + 2
        offset += length + 1
    return offset + 1
