"""One received call, and the interface of whatever runs it."""

from enum import Enum, auto
from typing import Protocol

from ..compilation import ExactInt, mypyc_attr
from ..errors import PipeError, RemoteError
from ..message import Message, MessageType
from ..observer import ObservedRequest
from ..wire.frames import Frame
from .windows import SendWindow

#: A handler's result, which no other code can change any more.
type HandlerResult = bytes | Message | RemoteError


class ReplyMode(Enum):
    EMPTY = auto()  # The handler's result is dropped.
    STREAM = auto()


@mypyc_attr(allow_interpreted_subclasses=True)
class IncomingCall(Message):
    """A received request or one-way message.

    Attributes:
        frame: As it arrived, whatever its handler changes.
        key: In the table: its ID, or a negative number if the ID need not be unique.
        stop_code: The `ErrorCode` for which its result is no longer needed; otherwise 0.
        reply_mode: None for one ordinary reply. A `STREAM` has a `window`.
    """

    __slots__ = (
        "deadline",
        "frame",
        "in_deadline_heap",
        "is_one_way",
        "key",
        "observed",
        "reply_mode",
        "stop_code",
        "window",
    )

    deadline: float
    frame: Frame
    key: ExactInt
    is_one_way: bool
    stop_code: int
    in_deadline_heap: bool
    reply_mode: ReplyMode | None
    window: SendWindow
    observed: ObservedRequest | None


class CallHandler[Call: IncomingCall](Protocol):
    """Runs the calls. It ends each one with `complete_call`, exactly once."""

    def is_one_way_type(self, type: MessageType) -> bool:
        """Asked only for formats whose frames do not say so."""

    def start_calls(self, calls: list[Call], rejection: RemoteError | None = None) -> None:
        """Run `calls`, or complete them with `rejection`."""

    def cancel_call(self, call: Call) -> None:
        """Its `stop_code` has just been set."""

    def remove_call(self, call: Call) -> bool:
        """Take a call out of its queue; return False if it has been started."""

    def is_ordered_call(self, call: Call) -> bool:
        """Whether the peer's later calls may have to wait for this one."""

    def set_calls_paused(self, is_paused: bool) -> None:
        """While paused, start none of the calls. The same value may be set twice."""

    def convert_exception(self, call: Call, error: BaseException) -> RemoteError: ...

    def create_error_reply(self, call: Call, error: RemoteError) -> Frame | None:
        """Asked only for formats without ERROR frames."""

    def report_call_end(self, call: Call, result: HandlerResult) -> None:
        """Called for calls that are observed, and for one-way messages that have failed."""

    def connection_lost(self, error: PipeError | None) -> None: ...

    def calls_changed(self) -> None:
        """A call has ended after the connection did."""
