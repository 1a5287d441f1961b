"""The wait of a stream's sender, at either end."""

from collections.abc import Callable

from ..protocol.replies import STREAM_BACKLOG, ReplyQueue
from ..protocol.windows import SendWindow
from .waiting import WaitQueue


async def wait_for_window(
    changed: WaitQueue, window: SendWindow, frames: ReplyQueue, is_stopped: Callable[[], object]
) -> None:
    """Wait for credit, and then in turn with the other streams until little is unsent."""

    turns: list[None] = []

    def handle_writable() -> None:
        turns.append(None)
        changed.wake_all()

    # Once woken, a stream sends whatever the others have queued since, or some would starve.
    while not is_stopped():
        if window.credit <= 0:
            await changed.wait()
        elif frames.is_write_paused or (frames.unsent_size > STREAM_BACKLOG and not turns):
            turns.clear()
            frames.call_when_writable(handle_writable)
            await changed.wait_until(lambda: turns or is_stopped())
        else:
            return
