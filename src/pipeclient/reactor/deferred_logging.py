"""Log handlers run on a thread of their own when a client logs with its lock held.

A handler may use that client, or wait for a thread that does.
"""

import _thread
import logging
import time
from collections import deque
from collections.abc import Callable
from contextvars import Context, copy_context


class DeferringFilter:
    def __init__(self, logger: logging.Logger, must_defer: Callable[[], bool]) -> None:
        self._logger = logger
        self._must_defer = must_defer
        self.reset()
        logger.filters.insert(0, self)  # The other filters are user code too.

    def __call__(self, record: logging.LogRecord) -> bool:
        if not self._must_defer():
            return True
        self._records.append((copy_context(), record))
        if self._emitting_lock.acquire(False):
            try:
                _thread.start_new_thread(self._emit_records, ())
            except RuntimeError:  # No thread can start, so the next record tries again.
                self._emitting_lock.release()
        return False

    def reset(self) -> None:
        self._records: deque[tuple[Context, logging.LogRecord]] = deque()
        self._emitting_lock = _thread.allocate_lock()

    def flush(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while self._records and time.monotonic() < deadline:
            time.sleep(0.001)

    def _emit_records(self) -> None:
        while True:
            try:
                while self._records:
                    try:
                        context, record = self._records[0]
                        context.run(self._logger.handle, record)
                    finally:
                        self._records.popleft()
            finally:
                self._emitting_lock.release()
            if not (self._records and self._emitting_lock.acquire(False)):
                return
