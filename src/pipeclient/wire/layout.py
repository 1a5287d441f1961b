"""Another protocol's framing, described as data."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any
lazy from inspect import iscoroutinefunction

from ..limits import validate_count
from ..message import Message
from .fields import Field
from .frames import WireFormat
from .header import ByteOrder, HeaderFormat
from .layout_format import LayoutFormat


@dataclass(frozen=True)
class Layout:
    """The positions of a protocol's length, ID and other header fields, for `connect` and `Server`.

    An invalid layout raises `ValueError` or `TypeError` here. `dataclasses.replace` makes a
    variant of an existing one.

    Attributes:
        header: The fields in front of a request's body, in order.
        reply_header: Those of the frames that the server sends, if they differ.
        byte_order: `"big"` or `"little"`, for every field.
        max_frame: The largest frame that the protocol allows, header included.
        body_at: Starts the body at this offset, inside the header, for codecs that need whole
            messages. The client writes its own ID over the caller's, and restores it in the reply.
        notify_id: The ID that one-way messages and pushes carry. Without it there are none to send.
        is_reply: False makes a frame from the server a push, whatever its ID.
        is_last: False says that more frames of this reply will follow. Like `is_reply`, it runs in
            the reader, so it must be fast, and the message that it receives has the wire ID.
        matches_request: Gets a request and a reply with the same ID. False drops the reply and
            counts it in `unknown_replies`, and the request keeps waiting. It runs in the reader.
        cancel_request: Gets the wire ID of a cancelled request, and returns a request that cancels
            it. The reply to that frees both IDs. It is not used over UDP.
        stateful: Requests refer to the connection's state, so a client never replaces it.
    """

    header: Sequence[Field]
    _: KW_ONLY
    reply_header: Sequence[Field] | None = None
    byte_order: ByteOrder = "big"
    max_frame: int | None = None
    body_at: int | None = None
    notify_id: int | None = None
    is_reply: Callable[[Message], object] | None = None
    is_last: Callable[[Message], object] | None = None
    matches_request: Callable[[Message, Message], object] | None = None
    cancel_request: Callable[[int], Message] | None = None
    stateful: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "header", tuple(self.header))
        if self.reply_header is not None:
            object.__setattr__(self, "reply_header", tuple(self.reply_header))
        if self.byte_order not in ("big", "little"):
            raise ValueError(f'byte_order must be "big" or "little", not {self.byte_order!r}')
        if self.max_frame is not None:
            validate_count("max_frame", self.max_frame)
        for name in ("is_reply", "is_last", "matches_request", "cancel_request"):
            function = getattr(self, name)
            if function is not None and (not callable(function) or iscoroutinefunction(function)):
                raise TypeError(f"{name} must be a synchronous function, not {function!r:.60}")

        request, reply = self._build_header_formats()
        id = request.id
        if (id.size, id.signed) != (reply.id.size, reply.id.signed):
            raise ValueError("the Id must have the same size and sign in header and reply_header")
        if self.notify_id is not None:
            id.check(self.notify_id, "notify_id")
            if id.first == id.max_id == self.notify_id:
                raise ValueError("notify_id is the only Id, which leaves none for requests")
        if self.cancel_request is not None and id.max_id - id.first < 1 + (
            self.notify_id is not None
        ):
            raise ValueError("cancel_request needs a second Id, for the request that it returns")
        for name, field in reply.values.items():
            if field.echo and name not in request.values:
                raise ValueError(f"reply_header echoes {name!r}, but header has no such Value")

    def _build_header_formats(self) -> tuple[HeaderFormat, HeaderFormat]:
        shared = self.byte_order, self.body_at, self.max_frame
        request = HeaderFormat("header", self.header, *shared)
        if self.reply_header is None:
            return request, request
        return request, HeaderFormat("reply_header", self.reply_header, *shared)

    @property
    def requires_datagrams(self) -> bool:
        """Whether a header has no `Length`, so that only `udp://` can delimit its frames."""
        return any(header.length is None for header in self._build_header_formats())

    @cached_property
    def _format_cache(self) -> dict[tuple[bool, bool], WireFormat]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        # Compiled functions cannot be pickled.
        return {name: value for name, value in vars(self).items() if name != "_format_cache"}

    def wire(self, *, is_server: bool, is_datagram: bool) -> WireFormat:
        """Return the format for one endpoint and kind of transport, for `connect` and `Server`."""
        if (is_server, is_datagram) not in self._format_cache:
            wire = LayoutFormat(
                *self._build_header_formats(),
                is_server=is_server,
                is_datagram=is_datagram,
                is_stateful=self.stateful,
                notify_id=self.notify_id,
                is_reply=self.is_reply,
                is_last=self.is_last,
                matches_request=self.matches_request,
                cancel_request=self.cancel_request,
            )
            self._format_cache[is_server, is_datagram] = wire
        return self._format_cache[is_server, is_datagram]
