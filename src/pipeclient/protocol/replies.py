"""The frames that one end has yet to send in answer to its peer's calls."""

from collections.abc import Callable, Iterable, Sequence
from typing import Final

from ..errors import ConnectionLost, ErrorCode
from ..wire.frames import NOTIFY, REPLY, Frame
from .connection import BATCH_BYTES, BATCH_FRAMES, FrameWriter
from .memory import MESSAGE_OVERHEAD, SharedBodies

#: Streams wait while this much is unsent, so a small reply never queues behind much more.
STREAM_BACKLOG: Final = 2 * BATCH_BYTES
# A smaller push is charged in full to each queue, which avoids the cost of tracking its body.
_MIN_SHARED_SIZE: Final = 512


class ReplyQueue:
    """Writing is paused from `max_buffer` unsent bytes down to half of that."""

    __slots__ = (
        "_flush_size",
        "_frames",
        "_max_buffer",
        "_on_growth",
        "_on_pause",
        "_pause_size",
        "_pulled_bodies",
        "_pulled_size",
        "_shared_bodies",
        "_shared_size",
        "_unsent_push_size",
        "_unsent_shared_size",
        "_writable_callbacks",
        "is_closed",
        "is_write_paused",
        "unsent_size",
        "writer",
    )

    def __init__(
        self,
        writer: FrameWriter,
        max_buffer: int,
        on_pause: Callable[[bool], None],
        on_growth: Callable[[int], None],
        shared_bodies: SharedBodies,
    ) -> None:
        self.writer = writer
        self._max_buffer = self._pause_size = max_buffer
        self._on_pause = on_pause
        self._on_growth = on_growth
        self._flush_size = min(BATCH_BYTES, max_buffer)
        self._pulled_size = 0  # Of the batch that the transport may still be writing.
        self._shared_bodies = shared_bodies
        self._pulled_bodies: Sequence[bytes] = ()  # The shared ones in that batch.
        self._shared_size = self._unsent_shared_size = 0  # With and without that batch.
        self._frames: list[Frame] = []
        self._writable_callbacks: list[Callable[[], None]] = []
        self.unsent_size = self._unsent_push_size = 0
        self.is_write_paused = self.is_closed = False

    def enqueue_frame(self, frame: Frame, flush: bool = False) -> None:
        """Send a frame soon or, with `flush`, now, since no other is likely to join it."""
        if self.is_closed:
            return
        self._frames.append(frame)
        self.unsent_size = unsent_size = self.unsent_size + frame[7]
        count = len(self._frames)
        if flush or not count % BATCH_FRAMES or unsent_size > self._flush_size:
            self.writer.flush()
            if self.unsent_size or self._pulled_size:
                self._on_growth(frame[7])
                self._update_pause()
        elif count == 1:
            self.writer.schedule_flush()

    def enqueue_push(self, frame: Frame) -> None:
        if self.is_closed:
            return
        if self._exceeds_push_limit(frame):
            self.writer.flush()
        if self._exceeds_push_limit(frame):
            self.close_for_pushes("max_buffer")
        elif not self.is_closed:  # The flush may have failed.
            self._unsent_push_size += frame[7]
            if (size := len(frame[6])) >= _MIN_SHARED_SIZE:
                self._shared_bodies.add_body(frame[6])
                self._shared_size += size
                self._unsent_shared_size += size
            self.enqueue_frame(frame)

    def close_for_pushes(self, limit_name: str) -> None:
        self.discard_frames()
        error = ConnectionLost(f"the client cannot keep up: its pushes exceed {limit_name}")
        self.writer.close_with_error(error, ErrorCode.OVERLOADED)

    @property
    def push_backlog_size(self) -> int:
        return self._unsent_push_size + self._shared_size - self._unsent_shared_size

    def get_memory_usage(self) -> int:
        size = self.unsent_size + self._pulled_size - self._shared_size
        size += self._shared_bodies.get_share(self._shared_size)
        return size + MESSAGE_OVERHEAD * len(self._frames)

    def set_throttled(self, is_throttled: bool) -> None:
        """While throttled, writing is paused whenever a frame has to wait."""
        self._pause_size = 0 if is_throttled else self._max_buffer
        self._flush_size = min(BATCH_BYTES, self._pause_size)
        self._update_pause()

    def replace_replies(self, size: int, create_error: Callable[[Frame], Frame]) -> int:
        """Replace the newest replies until `size` bytes are released, and return how many were."""
        frames, kept_frames, released_size = self._frames, [], 0
        while frames and released_size < size:
            frame = frames.pop()
            if frame[0] == REPLY and frame[7] > 2 * MESSAGE_OVERHEAD:
                released_size += frame[7]
                frame = create_error(frame)
                released_size -= frame[7]
            kept_frames.append(frame)
        frames.extend(reversed(kept_frames))
        self.unsent_size -= released_size
        return released_size

    def call_when_writable(self, callback: Callable[[], None]) -> None:
        """Call `callback` once, after those before it, when little is unsent."""
        self._writable_callbacks.append(callback)

    def pop_frames(self) -> Sequence[Frame]:
        frames = self._frames
        if self._pulled_bodies:
            self._release_pulled_bodies()
        if not frames:
            self._pulled_size = 0
            return ()
        previous_size = self.unsent_size
        if self.unsent_size <= BATCH_BYTES:
            batch, self._frames = frames, []
            self.unsent_size = self._unsent_push_size = 0
        else:
            count, remaining_size = 0, self.unsent_size - BATCH_BYTES
            while self.unsent_size > remaining_size:
                frame = frames[count]
                count += 1
                self.unsent_size -= frame[7]
                if frame[0] == NOTIFY:
                    self._unsent_push_size -= frame[7]
            batch = frames[:count]
            del frames[:count]
        self._pulled_size = previous_size - self.unsent_size
        if self._unsent_shared_size:
            self._pulled_bodies = _get_shared_bodies(batch)
            self._unsent_shared_size -= sum(map(len, self._pulled_bodies))
        if self.is_write_paused:
            self._update_pause()
        if self._writable_callbacks and 2 * self.unsent_size <= STREAM_BACKLOG:
            callbacks, self._writable_callbacks = self._writable_callbacks, []
            for callback in callbacks:
                callback()
        return batch

    def close(self) -> None:
        """Accept no more frames. Those that are queued may still be written."""
        self.is_closed, self.is_write_paused = True, False
        self._writable_callbacks.clear()

    def discard_frames(self) -> None:
        self._pulled_bodies = [*self._pulled_bodies, *_get_shared_bodies(self._frames)]
        self._release_pulled_bodies()
        self._frames.clear()
        self.unsent_size = self._unsent_push_size = self._pulled_size = 0
        self._unsent_shared_size = 0

    def _release_pulled_bodies(self) -> None:
        bodies, self._pulled_bodies = self._pulled_bodies, ()
        for body in bodies:
            self._shared_bodies.remove_body(body)
            self._shared_size -= len(body)

    def _update_pause(self) -> None:
        size = 2 * self.unsent_size if self.is_write_paused else self.unsent_size
        is_paused = size > self._pause_size and not self.is_closed
        if is_paused != self.is_write_paused:
            self.is_write_paused = is_paused
            self._on_pause(is_paused)

    def _exceeds_push_limit(self, frame: Frame) -> bool:
        return 0 < self._unsent_push_size > self._max_buffer - frame[7]


def _get_shared_bodies(frames: Iterable[Frame]) -> list[bytes]:
    return [each[6] for each in frames if each[0] == NOTIFY and len(each[6]) >= _MIN_SHARED_SIZE]
