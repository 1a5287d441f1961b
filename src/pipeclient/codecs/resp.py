"""The client side of RESP2 and RESP3, for Redis and Valkey. It needs the `resp` extra."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, takewhile
from typing import Any, Final, Self

from ..compilation import ValueHeaders
from ..errors import ProtocolError, RemoteError
from ..message import Message
from ..wire.codec import Cancellation, Event, Push, Reply, ValueCodec

try:
    import hiredis
except ImportError as error:
    raise ImportError("RespCodec needs the 'resp' extra: pip install hiredis") from error

__all__ = ["ERROR_CODE", "RespCodec", "encode_command", "encode_transaction"]

type Argument = str | bytes | int | float | memoryview

ERROR_CODE: Final = 1000
"""The code of every error reply. Its text starts with the server's own, such as `WRONGTYPE`."""

_INCOMPLETE: Final = object()
_SUBSCRIPTION_COMMANDS: Final = frozenset(
    b"SUBSCRIBE UNSUBSCRIBE PSUBSCRIBE PUNSUBSCRIBE SSUBSCRIBE SUNSUBSCRIBE".split()
)
_CONFIRMATION_KINDS: Final = tuple(name.lower() for name in _SUBSCRIPTION_COMMANDS)
_PUSH_KINDS: Final = (b"message", b"pmessage", b"smessage", *_CONFIRMATION_KINDS)
_TRANSACTION_COMMANDS: Final = frozenset(b"MULTI EXEC DISCARD WATCH".split())
_STATE_COMMANDS: Final = frozenset(
    [
        *_SUBSCRIPTION_COMMANDS,
        *_TRANSACTION_COMMANDS,
        *b"UNWATCH SELECT AUTH HELLO RESET QUIT READONLY READWRITE ASKING".split(),
        *(
            b"CLIENT " + name
            for name in b"SETNAME SETINFO TRACKING CACHING NO-EVICT NO-TOUCH CAPA".split()
        ),
    ]
)
_BLOCKING_COMMANDS: Final = frozenset(
    b"BLPOP BRPOP BRPOPLPUSH BLMOVE BLMPOP BZPOPMIN BZPOPMAX BZMPOP WAIT WAITAOF".split()
)
# After these, the server no longer sends one reply for each command.
_UNSUPPORTED_COMMANDS: Final = frozenset(
    b"MONITOR,SYNC,PSYNC,REPLCONF,CLIENT REPLY,SCRIPT DEBUG,DEBUG PROTOCOL".split(b",")
)
_CONTAINER_COMMANDS: Final = frozenset(b"CLIENT SCRIPT DEBUG".split())
_STREAM_COMMANDS: Final = frozenset(b"XREAD XREADGROUP".split())
_SPECIAL_COMMANDS: Final = _STATE_COMMANDS.union(
    _BLOCKING_COMMANDS, _UNSUPPORTED_COMMANDS, _CONTAINER_COMMANDS, _STREAM_COMMANDS
)
# A header need not follow a line break, since hiredis accepts any two bytes after a string.
_CHECKED_HEADER: Final = re.compile(rb"([$=*~>%|])([0-9]{5,20}|(?<=\|)[0-9]{1,4})\r")
_PARTIAL_HEADER: Final = re.compile(rb"[+-]?(?:[$=*~>%|][0-9]{0,20})?\Z")
_MIN_ELEMENT_SIZE: Final = 3
_ARRAY_BYTE: Final = ord("*")  # After any other first byte, the server runs each line as a command.
_INVALID_BODY: Final = "a body must be the result of one encode_command or encode_transaction"


def encode_command(*arguments: Argument) -> bytes:
    """Return the body of one command, as in `encode_command("SET", "key", 1)`."""
    if not arguments:
        raise ValueError("a command needs at least its name")
    for argument in arguments:
        if type(argument) is memoryview and not argument.c_contiguous:  # hiredis ignores strides.
            arguments = tuple(bytes(x) if type(x) is memoryview else x for x in arguments)
            break
    return hiredis.pack_command(arguments)  # type: ignore[arg-type,no-any-return]


def encode_transaction(commands: Iterable[Sequence[Argument] | bytes]) -> bytes:
    """Return one body that runs `commands` between MULTI and EXEC. Its reply is EXEC's.

    Each command is a sequence of arguments, or the result of `encode_command`.
    """
    parts = [encode_command("MULTI")]
    for command in commands:
        if isinstance(command, str):
            raise TypeError('each command is a sequence of arguments, such as ("INCR", "key")')
        parts.append(command if isinstance(command, bytes) else encode_command(*command))
    return b"".join([*parts, encode_command("EXEC")])


@dataclass(slots=True)
class _SpecialRequest:
    """A request that blocks, changes the connection's state, or has several replies."""

    index: int
    id: int
    name: bytes
    reply_count: int  # 0 for an unsubscription from everything.
    replies: list[Any] = field(default_factory=list)


class RespCodec(ValueCodec):
    """A reply has only a `value`; an error reply is a `RemoteError` with `ERROR_CODE`.

    Args:
        stateful: Allows commands that change the connection's state outside `on_connect`. The
            client then never reconnects, and cannot be a pool.
    """

    max_id = 2**64 - 1  # IDs are not sent.
    blocks_later_requests = True

    def __init__(self, *, stateful: bool = False) -> None:
        self.stateful = stateful
        self._is_handshake_complete = False
        self._reader = _create_reader()
        self._body_reader = _create_reader()
        self._tail = b""  # What may be the start of a header, which the reader has yet to get.
        self._string_size = 0  # The rest of a large string, which needs no search for headers.
        self._declared_size = 0  # What the headers of the incomplete value have announced.
        self._request_count = self._reply_count = 0
        self._special_requests: deque[_SpecialRequest] = deque()
        self._blocking_ids: set[int] = set()
        # By the first letters of the command: channels, patterns and shard channels.
        self._subscriptions: dict[bytes, set[bytes]] = {b"": set(), b"p": set(), b"s": set()}
        self._are_arrays_pushes = False  # RESP2 has no push type.

    def __call__(self) -> Self:
        """Return a new codec with these options, so that an instance can be passed as `codec=`."""
        return type(self)(stateful=self.stateful)

    def complete_handshake(self) -> None:
        self._is_handshake_complete = True

    def accept_plain_request(self, body: bytes) -> bool:
        # Anything but one command would shift every later reply to the wrong caller.
        reader = self._body_reader
        try:
            reader.feed(body)
            name = reader.gets()[0].upper()
            if body[0] == _ARRAY_BYTE and name not in _SPECIAL_COMMANDS and not reader.has_data():
                self._request_count += 1
                return True
        except Exception:
            pass  # `encode_request` says why.
        self._body_reader = _create_reader()
        return False

    def encode_request(self, id: int, message: Message) -> bytes:
        self._add_special_request(id, _parse_commands(message.body))
        self._request_count += 1
        return message.body

    def is_blocking_request(self, id: int) -> bool:
        return id in self._blocking_ids

    def cancel_request(self, id: int) -> Cancellation:
        return Cancellation("close_connection" if id in self._blocking_ids else "discard_reply")

    def receive_values(self, data: bytes) -> Iterator[Event | ValueHeaders]:
        is_aligned = not (self._tail or self._string_size) and data.endswith(b"\n")
        if is_aligned and not _CHECKED_HEADER.search(data):  # Avoids the cost of two generators.
            self._reader.feed(data)
            return self._read_values()
        return chain.from_iterable(self._feed_segments(self._tail + data))

    def _feed_segments(self, data: bytes) -> Iterator[Iterator[Event | ValueHeaders]]:
        """Stop before each header that `_check_header` must see before hiredis does."""
        reader, start, end = self._reader, 0, len(data)
        if data[-1:] != b"\n" and (match := _PARTIAL_HEADER.search(data, max(end - 22, 0))):
            end = match.start()
        self._tail, offset = data[end:], self._string_size
        while match := _CHECKED_HEADER.search(data, offset, end):
            index, offset = match.span()
            if data[index - 1 : index] in (b"+", b"-"):
                reader.feed(data, start, index - 1 - start)
                start = index - 1
                yield self._read_values()
                if not reader.has_data():  # The match is the text of a simple string or an error.
                    continue
            reader.feed(data, start, index - start)
            start = index
            yield self._read_values()
            if not reader.has_data():  # Otherwise these bytes are inside a string.
                offset += self._check_header(match[1], int(match[2]))
        self._string_size = offset - end if offset > end else 0
        reader.feed(data, start, end - start)
        yield self._read_values()

    def _check_header(self, kind: bytes, length: int) -> int:
        """Return the size of the string that follows the header, or 0."""
        if kind == b"|":  # hiredis returns it as a value, which would shift the later ones.
            raise ProtocolError("a reply has a RESP3 attribute, which is not supported")
        # hiredis allocates whatever an array announces.
        is_string = kind in b"$="
        self._declared_size += length if is_string else length * _MIN_ELEMENT_SIZE
        if self._declared_size > self.max_frame:
            raise ProtocolError(
                f"a reply of at least {self._declared_size} bytes is over the max_frame "
                f"of {self.max_frame}"
            )
        return length if is_string else 0

    def _read_values(self) -> Iterator[Event | ValueHeaders]:
        get_value, special_requests = self._reader.gets, self._special_requests
        while (value := get_value()) is not _INCOMPLETE:
            self._declared_size = 0
            if type(value) is not bytes or special_requests:
                if self._is_push(value):
                    if not self._accept_confirmation(value):
                        yield Push(Message(b"", value=list(value)))
                        continue
                    if (value := self._get_confirmations()) is None:
                        continue
                if special_requests and not self._complete_special_request(value):
                    continue
                if type(value) is RemoteError:
                    self._reply_count += 1
                    yield Reply(None, value)
                    continue
            self._reply_count += 1
            headers = ValueHeaders()
            headers.value = value
            yield headers

    def _add_special_request(self, id: int, commands: list[list[bytes]]) -> None:
        names = list(map(_get_command_name, commands))
        name, reply_count = names[0], len(commands)
        if len(names) > 1:
            if name != b"MULTI" or names[-1] != b"EXEC":
                raise ValueError(_INVALID_BODY)
            names = names[1:-1]
        for each in names:
            self._validate_command(each, is_in_transaction=reply_count > 1)
        if name in _SUBSCRIPTION_COMMANDS:
            reply_count = len(commands[0]) - 1
        elif name in _BLOCKING_COMMANDS or (name in _STREAM_COMMANDS and _has_block(commands[0])):
            self._blocking_ids.add(id)
        elif name not in _STATE_COMMANDS:
            return
        self._special_requests.append(_SpecialRequest(self._request_count, id, name, reply_count))

    def _validate_command(self, name: bytes, is_in_transaction: bool) -> None:
        if name in _UNSUPPORTED_COMMANDS:
            raise ValueError(f"{name.decode()} is not supported: its replies cannot be matched")
        if name not in _STATE_COMMANDS:
            return
        if is_in_transaction and name != b"SELECT":
            raise ValueError(f"{name.decode()} cannot be part of a transaction")
        if self._is_handshake_complete and not self.stateful:
            hint = "; a transaction needs neither: use encode_transaction"
            raise ValueError(
                f"{name.decode()} changes the state of a connection that is shared and may be "
                "replaced: send it in on_connect, or use codec=RespCodec(stateful=True)"
                + (hint if name in _TRANSACTION_COMMANDS else "")
            )

    def _get_special_request(self) -> _SpecialRequest | None:
        """Return the oldest unanswered request, if it is a special one."""
        requests = self._special_requests
        return requests[0] if requests and requests[0].index == self._reply_count else None

    def _is_push(self, value: object) -> bool:
        if type(value) is not list:
            return isinstance(value, hiredis.PushNotification)
        if self._are_arrays_pushes:
            return bool(value) and value[0] in _PUSH_KINDS
        request = self._get_special_request()
        return request is not None and request.name in _SUBSCRIPTION_COMMANDS

    def _accept_confirmation(self, value: list[Any]) -> bool:
        """Record a change of subscription, and return whether the oldest request asked for it."""
        if not value or value[0] not in _CONFIRMATION_KINDS:
            return False
        kind, channel, _ = value
        prefix = kind.removesuffix(b"subscribe")
        channels = self._subscriptions[prefix.removesuffix(b"un")]
        (channels.discard if prefix.endswith(b"un") else channels.add)(channel)
        self._are_arrays_pushes = type(value) is list and any(self._subscriptions.values())
        request = self._get_special_request()
        if request is None or request.name != kind.upper():
            return False
        request.replies.append(list(value))
        if not request.reply_count and not channels:
            request.reply_count = len(request.replies)
        return True

    def _get_confirmations(self) -> list[Any] | None:
        request = self._special_requests[0]
        return request.replies if len(request.replies) == request.reply_count else None

    def _complete_special_request(self, value: object) -> bool:
        """Return False if `value` is not the last reply to the oldest request."""
        if (request := self._get_special_request()) is None:
            return True
        if request.name == b"MULTI" and request.reply_count > 1:
            request.reply_count -= 1
            if isinstance(value, RemoteError):
                request.replies.append(value.message)
            return False
        if isinstance(value, RemoteError):
            if request.name == b"MULTI":  # EXECABORT does not say which command was refused.
                value.details = request.replies or None
        elif request.name == b"RESET":
            self._are_arrays_pushes = False
            for channels in self._subscriptions.values():
                channels.clear()
        elif request.name == b"HELLO":
            self._are_arrays_pushes = type(value) is list and any(self._subscriptions.values())
        self._blocking_ids.discard(request.id)
        self._special_requests.popleft()
        return True


def _create_reader() -> hiredis.Reader:
    return hiredis.Reader(replyError=partial(RemoteError, ERROR_CODE), notEnoughData=_INCOMPLETE)


def _parse_commands(body: bytes) -> list[list[bytes]]:
    reader, commands = _create_reader(), list[list[bytes]]()
    reader.feed(body)
    while reader.has_data() or not commands:
        try:
            command = reader.gets()
        except hiredis.ProtocolError:
            command = None
        if type(command) is not list or set(map(type, command)) != {bytes}:
            raise ValueError(_INVALID_BODY)
        commands.append(command)
    if b"".join(encode_command(*command) for command in commands) != body:
        raise ValueError(_INVALID_BODY)
    return commands


def _get_command_name(command: list[bytes]) -> bytes:
    name = command[0].upper()
    return b" ".join(command[:2]).upper() if name in _CONTAINER_COMMANDS else name


def _has_block(command: list[bytes]) -> bool:
    # The group and the consumer may have any name.
    start = 4 if command[1:2] and command[1].upper() == b"GROUP" else 1
    return b"BLOCK" in takewhile(b"STREAMS".__ne__, map(bytes.upper, command[start:]))
