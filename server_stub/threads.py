"""The fixed thread pool, and the way back from it to the loop."""

import queue
import threading
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any, Final

from pipeclient.reactor.interface import Reactor
from pipeclient.reactor.waiting import WaitQueue

# Threads wait for the loop once their results are this far ahead of it, so that a peer that
# does not read stops them in time.
_MAX_PENDING_RESULT_BYTES: Final = 4 * 2**20
#: A stopped pool drops what other threads post, so they check `is_stopped` at this interval.
STOP_POLL_INTERVAL: Final = 0.1


class ThreadPool:
    """Runs jobs in order. A job is a whole run of requests, which avoids a switch for each.

    Each step on a shared container is a single atomic call, so there are no locks.
    """

    def __init__(self, reactor: Reactor, size: int) -> None:
        self._reactor = reactor
        self._size = size
        self._loop_thread_id = threading.get_ident()
        self._threads: list[threading.Thread] = []
        self._busy_threads: set[threading.Thread] = set()
        self.queued_jobs: OrderedDict[object, Callable[[], None]] = OrderedDict()
        self._wakeup_queue: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._results: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._pending_result_bytes = 0
        self._is_loop_notified = self.is_stopped = False
        self.wait_queues: set[WaitQueue] = set()  # Woken by `stop`.
        self.upload_thread_count = 0

    @property
    def is_loop_thread(self) -> bool:
        return threading.get_ident() == self._loop_thread_id

    @property
    def is_saturated(self) -> bool:
        return bool(self.queued_jobs) and len(self._busy_threads) == self._size

    def submit_job(self, key: object, job: Callable[[], None]) -> None:
        """Queue `job`, unless one is queued under `key`."""
        if key in self.queued_jobs:
            return
        self.queued_jobs[key] = job
        if not self._threads:
            self._start_threads()
        if self._wakeup_queue.qsize() < self._size:
            self._wakeup_queue.put(True)

    def cancel_job(self, key: object) -> bool:
        """Return False if a thread has the job already."""
        return self.queued_jobs.pop(key, None) is not None

    def call_in_loop(self, function: Callable[..., object], *args: object) -> None:
        """Call `function` now, or from another thread in order with that thread's results."""
        if self.is_loop_thread:
            function(*args)
        else:
            self.post_result(0, function, args)

    def post_result(
        self, size: int, function: Callable[..., object], args: tuple[Any, ...]
    ) -> None:
        """From any thread: have the loop call `function`, in order. `args` hold `size` bytes."""
        if self.is_stopped:
            return
        self._results.append((function, args))
        if not self._is_loop_notified:
            self._is_loop_notified = True
            self._reactor.call_soon_threadsafe(self._process_results)
        if size:
            self._pending_result_bytes = pending_bytes = self._pending_result_bytes + size
            if pending_bytes > _MAX_PENDING_RESULT_BYTES:
                self._wait_for_loop()

    def wait_for_event(self, event: threading.Event) -> None:
        """Block until `event` is set, or the pool has stopped and drops what would set it."""
        while not (event.wait(STOP_POLL_INTERVAL) or self.is_stopped):
            pass

    def stop(self) -> None:
        """End the threads. One that is inside a handler is left to finish it."""
        self.is_stopped = True
        self._results.clear()
        for changed in self.wait_queues:
            changed.wake_all()
        for _ in self._threads:
            self._wakeup_queue.put(False)
        for thread in self._threads:
            # An idle thread ends at once, and one that is just leaving its job very soon.
            thread.join(0.01 if thread in self._busy_threads else 1)

    def _start_threads(self) -> None:
        for number in range(self._size):
            name = f"server_stub-{number}"
            self._threads.append(threading.Thread(target=self._run_jobs, name=name, daemon=True))
            self._threads[-1].start()

    def _run_jobs(self) -> None:
        thread = threading.current_thread()
        while self._wakeup_queue.get():
            self._busy_threads.add(thread)
            while True:
                try:
                    job = self.queued_jobs.popitem(last=False)[1]
                except KeyError:
                    break
                job()
                del job  # An idle thread must not keep a connection alive.
            self._busy_threads.discard(thread)

    def _wait_for_loop(self) -> None:
        processed = threading.Event()
        self.post_result(0, processed.set, ())
        self.wait_for_event(processed)

    def _process_results(self) -> None:
        self._is_loop_notified = False
        self._pending_result_bytes = 0
        results = self._results
        for _ in range(len(results)):
            function, args = results.popleft()
            if len(args) == 2:  # The most common case avoids the cost of `*`.
                function(args[0], args[1])
            else:
                function(*args)
