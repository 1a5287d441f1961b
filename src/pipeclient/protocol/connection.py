"""One connection in either role: its handshake, framing, keepalive and closing.

A listener queues frames on its own side and asks for a flush. The transport pulls them only when
it has nothing left unsent. So no cancellation can cut a frame, and a frame that has not been
pulled has certainly not been written.

    CONNECTING -> HANDSHAKE -> READY -> OPEN -> CLOSING -> LAST_FRAME -> HALF_CLOSED -> CLOSED

A format without control frames skips HANDSHAKE and LAST_FRAME. Any state can go to CLOSED.
"""

from collections.abc import Buffer, Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from math import inf
from operator import add
from typing import Any, Final, Protocol

from ..errors import ConnectionLost, ErrorCode, PipeError, ProtocolError, clear_tracebacks
from ..limits import Limits
from ..message import Headers
from ..redaction import explain_error, make_remote_error
from ..wire.buffer import ReceiveBuffer
from ..wire.frames import ERROR, EXTENSIONS, HEARTBEAT, ZSTD_EXTENSION, Frame, WireFormat
from ..wire.hello import MAX_HELLO, Hello, create_hello_frame
from ..wire.native import create_control_frame, create_error_frame
from ..wire.selection import select_native_format
from .handshake import HelloReader, Side
from .interfaces import SEND_EOF, Scheduler, Timer, Transport
from .keepalive import Keepalive
lazy from ..wire.compression import DecompressionQueue

#: Listeners flush at this many frames, so that both ends work at once.
BATCH_FRAMES: Final = 128
#: A pull ends with the frame that takes it past this size.
BATCH_BYTES: Final = 128 * 1024
#: Seconds that a closing side keeps reading, so that a reset does not discard its last frames.
LINGER_TIMEOUT: Final = 1.0
_SLICE_SIZE: Final = 1024


class State(Enum):
    CONNECTING = auto()
    HANDSHAKE = auto()  # Waiting for the peer's HELLO.
    READY = auto()  # Waiting for the owner to call `open` or `reject_handshake`.
    OPEN = auto()
    CLOSING = auto()  # Writing what is queued.
    LAST_FRAME = auto()  # Writing GOAWAY or ERROR.
    HALF_CLOSED = auto()  # Everything is written; waiting for the peer's EOF.
    CLOSED = auto()


_OPEN: Final = State.OPEN  # A global avoids the cost of looking the member up for each write.


class FrameListener(Protocol):
    """A table of calls. None of these methods waits."""

    def receive_frames(self, frames: list[Frame]) -> None:
        """Take a batch. Raising `PipeError` ends the connection."""

    def frames_to_send(self) -> Sequence[Frame]:
        """Return the next batch, which counts as written from now on."""

    def reserve_buffer(self, size: int, retry: Callable[[], None]) -> bool:
        """Return whether a partial frame may take `size` bytes. If not, call `retry` later."""

    def is_memory_low(self) -> bool:
        """Whether input is decoded a slice at a time, so that it can pause within a read."""

    def receive_eof(self) -> bool:
        """Return True to keep the connection open for writing, until `start_shutdown`."""

    def connection_lost(self, error: PipeError | None) -> None:
        """Called once, as soon as the end is certain. None is a graceful close."""

    def release_buffers(self) -> None:
        """Called after `connection_lost`, when no frame can be read or written any more."""


class FrameWriter(Protocol):
    """What a server's table needs of a `Connection`, or of its share of a UDP socket."""

    def flush(self) -> None: ...
    def schedule_flush(self) -> None: ...
    def set_reading_paused(self, is_paused: bool) -> None: ...
    def close_with_error(self, error: PipeError, code: int | None = None) -> None: ...
    def start_shutdown(
        self, timeout: float, last_frame: Frame | None = None, wait_for_peer: bool = True
    ) -> None: ...


@dataclass(slots=True)
class TrafficCounters:
    """Several connections may share one."""

    bytes_sent: int = 0
    bytes_received: int = 0
    invalid_datagram_count: int = 0


class Connection:
    """A `TransportListener` and a `FrameWriter`. `on_change` is called at READY and at CLOSED.

    Attributes:
        wire: Its format; after the handshake, with the extensions that both ends have.
        peer_hello: What the peer announced; our own limits if the format has no HELLO.
        handshake_seconds: From a client's HELLO to the server's; 0 if the format has none.
        error: Why the connection ended; None for a graceful close.
        is_close_confirmed: The peer's EOF followed our last frame or half-close.
        discarded_size: Bytes that were read after `close_with_error`.
    """

    __slots__ = (
        "_buffer",
        "_close_deadline",
        "_close_timer",
        "_control_frames",
        "_counters",
        "_decompression",
        "_extensions",
        "_hello_reader",
        "_is_awaiting_memory",
        "_is_eof_early",
        "_is_input_ended",
        "_is_listener_paused",
        "_is_loss_reported",
        "_is_paused",
        "_last_frame",
        "_limits",
        "_listener",
        "_on_change",
        "_scheduler",
        "_side",
        "_transport",
        "_undecoded",
        "_waits_for_peer",
        "_write_error",
        "discarded_size",
        "error",
        "handshake_seconds",
        "is_close_confirmed",
        "is_interactive",
        "keepalive",
        "peer_hello",
        "state",
        "wire",
    )

    def __init__(
        self,
        side: Side,
        wire: WireFormat,
        limits: Limits,
        scheduler: Scheduler,
        counters: TrafficCounters,
        on_change: Callable[[], object],
        hello_headers: Headers | None = None,
        extensions: frozenset[str] = EXTENSIONS,
    ) -> None:
        self._side = side
        self.wire = wire = wire.create_connection_format()
        self._limits = limits
        self._extensions = extensions
        self._scheduler = scheduler
        self._counters = counters
        self._on_change: Callable[[], object] | None = on_change
        self._transport: Transport
        self._listener: FrameListener | None = None
        self._hello_reader = HelloReader(side) if wire.capabilities.has_control_frames else None
        self._buffer: ReceiveBuffer | None = ReceiveBuffer(wire, limits.max_frame)  # None discards.
        self._decompression: DecompressionQueue | None = None
        self._control_frames: list[Frame] = []
        if self._hello_reader is not None and side is Side.CLIENT:
            self._control_frames.append(create_hello_frame(limits, hello_headers, extensions))
        self._last_frame: Frame | None = None
        self._close_timer: Timer | None = None
        self._close_deadline = inf
        self._is_input_ended = False
        self._is_eof_early = False  # It came before our last frame, so it confirms nothing.
        self._write_error: PipeError | None = None
        self._waits_for_peer: bool | None = None  # Set by `start_shutdown`.
        self._is_paused = self._is_listener_paused = self._is_awaiting_memory = False
        self._is_loss_reported = False
        self._undecoded = b""  # While there is any, the transport stays paused.
        self.keepalive = Keepalive(scheduler, self._send_heartbeat, self._handle_idle_timeout)
        self.state = State.CONNECTING
        self.peer_hello = Hello(limits, {})
        self.error: PipeError | None = None
        self.is_interactive = self.is_close_confirmed = False
        self.discarded_size = 0
        self.handshake_seconds = 0.0

    # For the owner and the listener.

    def set_listener(self, listener: FrameListener) -> None:
        self._listener = listener

    def open(self) -> None:
        """Accept the handshake, and start to exchange the listener's frames."""
        if self.state is not State.READY:
            return
        capabilities, reader, self._hello_reader = self.wire.capabilities, self._hello_reader, None
        if reader is not None and self._side is Side.SERVER:
            self._control_frames.insert(0, create_hello_frame(self._limits))
        self.state = _OPEN if self._waits_for_peer is None else State.CLOSING
        self.keepalive.start(
            0 if capabilities.is_datagram else self._limits.idle_timeout,
            self.peer_hello.limits.idle_timeout / 3
            if capabilities.has_control_frames
            else self.wire.keepalive_interval,
            # A server may stop reading for backpressure, but a client never does.
            self._transport.get_write_progress if self._side is Side.SERVER else None,
        )
        # Without heartbeats, a silent peer is not a dead one.
        self.keepalive.set_idle_timer_enabled(
            capabilities.has_control_frames and not self._is_paused
        )
        self._transport.set_reading_paused(self._is_paused)
        self._transport.schedule_flush()
        if reader is not None and reader.data:
            self._counters.bytes_received -= len(reader.data)  # They were counted on arrival.
            self.receive_data(bytes(reader.data))

    def reject_handshake(self, error: PipeError, code: int, text: str) -> None:
        """Send an ERROR in place of HELLO, if the format has one, and close."""
        if self._hello_reader is None:
            self.abort(error)
        elif self.state is not State.CLOSED:
            self._report_loss(error)
            self._release_buffers()
            self._last_frame = create_error_frame(code, text, MAX_HELLO)
            self.state, self._waits_for_peer = State.CLOSING, True
            self._set_close_timeout(LINGER_TIMEOUT)
            self._transport.set_reading_paused(False)
            self._transport.schedule_flush()

    def flush(self) -> None:
        self._transport.flush()

    def schedule_flush(self) -> None:
        self._transport.schedule_flush()

    def send_control_frame(self, frame: Frame) -> None:
        """Send a frame ahead of what the listener has queued."""
        self._control_frames.append(frame)
        self._transport.schedule_flush()

    def set_reading_paused(self, is_paused: bool) -> None:
        self._is_listener_paused = is_paused
        is_paused = is_paused or self._is_awaiting_memory
        if is_paused == self._is_paused or self.state is State.CLOSED:
            return
        self._is_paused = is_paused
        if self._undecoded and not is_paused:
            self._scheduler.call_soon(self._decode_slices)
        elif self.state is not State.READY:
            self._transport.set_reading_paused(is_paused)
        if self.wire.capabilities.has_control_frames and not self._is_input_ended:
            self.keepalive.set_idle_timer_enabled(not is_paused)
        if self._write_error is not None:
            self._drain_input()

    def start_shutdown(
        self, timeout: float, last_frame: Frame | None = None, wait_for_peer: bool = True
    ) -> None:
        """Write all that is queued, then `last_frame`, and read until EOF, within `timeout`."""
        self._set_close_timeout(timeout)
        if self._waits_for_peer is None:
            self._last_frame, self._waits_for_peer = last_frame, wait_for_peer
            if self.state is _OPEN:
                self.state = State.CLOSING
                self._transport.schedule_flush()

    def close_with_error(self, error: PipeError, code: int | None = None) -> None:
        """End now for the listener. The peer still gets what is queued, and an ERROR of `code`."""
        self._buffer, self._is_awaiting_memory, last_frame = None, False, None
        self._report_loss(error)
        self.set_reading_paused(False)
        if code is not None and self.wire.capabilities.has_control_frames:
            last_frame = create_error_frame(code, str(error), self.peer_hello.limits.max_frame)
        self.start_shutdown(LINGER_TIMEOUT, last_frame)

    def abort(self, error: PipeError | None, reset: bool = False) -> None:
        """Close now, and write nothing more."""
        state, self.state = self.state, State.CLOSED
        if state is State.CLOSED:
            return
        if state is not State.CONNECTING:
            self._transport.close(reset)
        self.keepalive.stop()
        if self._close_timer is not None:
            self._close_timer.cancel()
        self._report_loss(error)
        self._release_buffers()
        on_change, self._on_change = self._on_change, None
        assert on_change is not None
        on_change()

    # For the transport.

    def connection_made(self, transport: Transport) -> None:
        self._transport = transport
        if self._hello_reader is None:
            self._complete_handshake()
        else:
            self.state = State.HANDSHAKE
            transport.flush()

    def receive_data(self, data: bytes) -> None:
        if self._hello_reader is None:
            size, listener = len(data), self._listener
            if self._undecoded or (size > _SLICE_SIZE and listener and listener.is_memory_low()):
                self._undecoded += data
                self._decode_slices()
            else:
                self._receive(ReceiveBuffer.feed, data, size)
            return
        self._counters.bytes_received += len(data)
        if self.state is not State.HANDSHAKE:  # The transport had read this before it was paused.
            self._hello_reader.data += data
            return
        try:
            hello = self._hello_reader.receive_data(data)
        except PipeError as error:
            if self._side is Side.SERVER:
                self.reject_handshake(error, ErrorCode.PROTOCOL, str(error))
            else:
                self.abort(error)
            return
        if hello is not None:
            self.handshake_seconds = self._scheduler.now() - self.keepalive.last_send_time
            self.peer_hello = hello._replace(extensions=hello.extensions & self._extensions)
            self.wire = select_native_format(self.peer_hello.extensions)
            if ZSTD_EXTENSION in self.peer_hello.extensions:
                self._decompression = DecompressionQueue(self._limits.max_frame)
            self._buffer = ReceiveBuffer(self.wire, self._limits.max_frame)
            self._complete_handshake()

    def get_buffer(self) -> memoryview | None:
        return None if self._buffer is None else self._buffer.get_buffer()

    def commit_buffer(self, byte_count: int) -> None:
        self._receive(ReceiveBuffer.commit_buffer, byte_count, byte_count)

    def receive_datagrams(self, datagrams: list[bytes]) -> None:
        self._receive(self._decode_datagrams, datagrams, sum(map(len, datagrams)))

    def receive_eof(self) -> None:
        state = self.state
        if self._is_input_ended:
            return
        self._is_input_ended = True
        if state is State.HANDSHAKE or state is State.READY:
            text = f"the {self._side.peer} closed the connection before its HELLO"
            self.abort(ConnectionLost(text))
        elif self._buffer is not None and (start := self._buffer.partial_frame):
            text = "the peer closed the connection in the middle of a frame: "
            self.abort(explain_error(ConnectionLost, text, repr(start)))
        elif state is State.HALF_CLOSED:
            self._complete_close()
        elif self._write_error is not None:
            self.abort(self._write_error)
        elif (
            state is State.LAST_FRAME  # The EOF may answer that frame before its write returns.
            or self._is_loss_reported
            or (self._listener is not None and self._listener.receive_eof())
        ):
            self.keepalive.set_idle_timer_enabled(False)
        else:
            self.abort(ConnectionLost("the peer closed the connection"))

    def data_to_send(self) -> list[Buffer]:
        frames: Sequence[Frame] = ()
        if self._listener is not None and (self.state is _OPEN or self.state is State.CLOSING):
            frames = self._listener.frames_to_send()
        if self._control_frames and self.state not in (State.LAST_FRAME, State.HALF_CLOSED):
            frames, self._control_frames = [*self._control_frames, *frames], []
        elif not frames:
            if self.state is _OPEN or (last_frame := self._advance_shutdown()) is None:
                return SEND_EOF if self.state is State.HALF_CLOSED else []
            frames = [last_frame]
        parts: list[Any] = self.wire.encode_frames(frames)
        byte_count = 0
        for part in parts:  # Compiled, this is several times faster than `sum` and `map`.
            byte_count += len(part)
        self._counters.bytes_sent += byte_count
        self.keepalive.last_send_time = self._scheduler.now()
        if self.wire.capabilities.is_datagram:
            return list(map(add, parts[::2], parts[1::2], strict=True))
        return parts

    def eof_sent(self, is_half_closed: bool) -> None:
        peer_will_close = is_half_closed or self.wire.capabilities.has_control_frames
        if self._is_input_ended:
            self._complete_close()
        elif not (self._waits_for_peer and peer_will_close):
            self.abort(None)

    def write_failed(self, error: Exception) -> None:
        self._write_error = _wrap_transport_error(error)
        if self.state is State.HALF_CLOSED and self._is_input_ended:
            self._complete_close()
        elif not (self._is_input_ended or self.wire.capabilities.is_datagram):
            self._drain_input()  # What the peer sent first is still useful: replies, or a reason.
        else:
            self.abort(self._write_error)

    def datagram_failed(self, index: int, error: OSError) -> None:
        listener: Any = self._listener  # Over datagrams, it is a `DatagramCalls`.
        listener.datagram_failed(index, error)

    def connection_lost(self, error: Exception | None) -> None:
        self.abort(_wrap_transport_error(error) if error else None)

    def _complete_handshake(self) -> None:
        self.state = State.READY
        self._transport.set_reading_paused(True)
        assert self._on_change is not None
        self._on_change()

    def _receive(
        self, decode: Callable[[ReceiveBuffer, Any, list[Frame]], None], data: object, size: int
    ) -> None:
        self._counters.bytes_received += size
        self.keepalive.last_receive_time = self._scheduler.now()
        buffer, listener = self._buffer, self._listener
        if buffer is None or listener is None:
            self.discarded_size += size
            return
        frames: list[Frame] = []
        try:
            try:
                decode(buffer, data, frames)
            finally:
                self.is_interactive = len(frames) == 1
                if self._decompression is not None:
                    self._decompress_frames(self._decompression, frames)
                elif frames and self._buffer is not None:  # Those before an invalid one count.
                    listener.receive_frames(frames)
        except ProtocolError as error:
            self.close_with_error(error, ErrorCode.PROTOCOL)
        except PipeError as error:
            self.abort(error)
        if self._buffer is not None and (self._decompression or buffer.get_next_capacity()):
            self._grow_buffer()

    def _decompress_frames(self, queue: DecompressionQueue, received: list[Frame]) -> None:
        """Deliver frames, up to a large one for whose decompressed size there is no memory."""
        queue.frames += received
        while queue.frames and self._buffer is not None and (listener := self._listener):
            size, frames = queue.get_next_reservation(), list[Frame]()
            if size and not listener.reserve_buffer(size, self._resume_decompression):
                return
            try:
                queue.pop_frames(frames)
            finally:
                if frames:
                    listener.receive_frames(frames)

    def _resume_decompression(self) -> None:
        self._receive(ReceiveBuffer.feed, b"", 0)

    def _decode_slices(self) -> None:
        """A whole read of tiny frames would take megabytes once decoded."""
        while self._undecoded and not self._is_paused:
            data, self._undecoded = self._undecoded[:_SLICE_SIZE], self._undecoded[_SLICE_SIZE:]
            self._receive(ReceiveBuffer.feed, data, len(data))
        if self.state is not State.CLOSED:
            self._transport.set_reading_paused(self._is_paused)

    def _grow_buffer(self) -> None:
        buffer, listener = self._buffer, self._listener
        if buffer is None or listener is None:
            return
        if self._decompression is not None and self._decompression.frames:
            self._is_awaiting_memory = True
            self.set_reading_paused(self._is_listener_paused)
            return
        size = buffer.get_next_capacity()
        self._is_awaiting_memory = bool(size) and not listener.reserve_buffer(
            size, self._grow_buffer
        )
        if size and not self._is_awaiting_memory:
            buffer.grow()
        self.set_reading_paused(self._is_listener_paused)

    def _decode_datagrams(
        self, buffer: ReceiveBuffer, datagrams: list[bytes], frames: list[Frame]
    ) -> None:
        for datagram in datagrams:
            try:
                frames.append(self.wire.decode_datagram(datagram, buffer.max_frame))
            except ProtocolError:
                self._counters.invalid_datagram_count += 1

    def _advance_shutdown(self) -> Frame | None:
        """With nothing left to write, take the next step. Return the last frame when it is due."""
        if self.state is State.CLOSING:
            self._is_eof_early = self._is_input_ended or self._transport.has_pending_eof()
            if self._last_frame is not None:
                self.state = State.LAST_FRAME
                return self._last_frame
        if self.state is State.CLOSING or self.state is State.LAST_FRAME:
            self.state = State.HALF_CLOSED
        return None

    def _complete_close(self) -> None:
        # A peer that has read GOAWAY may close before the half-close, which then fails.
        self.is_close_confirmed = not (
            self._is_eof_early
            or (self._write_error and not self.wire.capabilities.has_control_frames)
            or self._transport.get_unacknowledged_size() > 0
        )
        self.abort(None)

    def _drain_input(self) -> None:
        # Only time spent reading counts, or a backlog of one-way messages would be cut short.
        self._close_deadline = inf
        if self._close_timer is not None:
            self._close_timer.cancel()
        if self._is_paused:
            self._report_loss(self._write_error)
        else:
            self._set_close_timeout(LINGER_TIMEOUT)

    def _set_close_timeout(self, timeout: float) -> None:
        deadline = self._scheduler.now() + timeout
        if deadline < self._close_deadline and self.state is not State.CLOSED:
            if self._close_timer is not None:
                self._close_timer.cancel()
            self._close_deadline = deadline
            self._close_timer = self._scheduler.call_at(deadline, self._handle_close_timeout)

    def _handle_close_timeout(self) -> None:
        self.abort(self._write_error or ConnectionLost("the connection was closed"))

    def _report_loss(self, error: PipeError | None) -> None:
        if not self._is_loss_reported:
            clear_tracebacks(error)
            self._is_loss_reported, self.error = True, error
            if self._listener is not None:
                self._listener.connection_lost(error)

    def _release_buffers(self) -> None:
        listener, self._listener = self._listener, None
        self._buffer = self._hello_reader = self._decompression = None
        self._control_frames, self._undecoded = [], b""
        if listener is not None:
            listener.release_buffers()

    def _handle_idle_timeout(self, verb: str) -> None:
        timeout = self._limits.idle_timeout
        self.abort(ConnectionLost(f"the peer {verb} nothing for {timeout:g} s (idle_timeout)"))

    def _send_heartbeat(self) -> None:
        if not self._control_frames:  # Otherwise the transport is blocked, or about to write.
            self.send_control_frame(create_control_frame(HEARTBEAT))


def create_unexpected_frame_error(frame: Frame) -> PipeError:
    """For a frame that a listener cannot use: the peer's reason for closing, or its mistake."""
    kind, id, _, _, code, _, body, _ = frame
    if kind != ERROR or id != 0:
        return ProtocolError(f"unexpected frame of kind {kind} with ID {id}")
    reason = make_remote_error(code, body.decode(errors="replace"))
    error = explain_error(ConnectionLost, "the peer closed the connection: ", reason)
    error.__cause__ = reason
    return error


def _wrap_transport_error(cause: BaseException) -> ConnectionLost:
    clear_tracebacks(cause)
    error = explain_error(ConnectionLost, "the connection broke: ", cause)
    error.__cause__ = cause
    return error
