"""Busy polling of a socket after a low-latency round trip."""

import time

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from pipeclient.reactor import socket_transport, trio_backend


class StepCounter(trio.abc.Instrument):
    count = 0

    def before_task_step(self, task):
        self.count += 1


@pytest.mark.parametrize("clock", [time.perf_counter, lambda: 0.0], ids=["running", "frozen"])
async def test_idle_connection_is_not_polled(clock, tcp_client, monkeypatch):
    for module in (socket_transport, trio_backend):
        # With a frozen clock, every round trip counts as low-latency.
        monkeypatch.setattr(module, "perf_counter", clock)
    for _ in range(100):
        await tcp_client.call(b"")
    with trio.fail_after(30):
        await wait_all_tasks_blocked()
    trio.lowlevel.add_instrument(steps := StepCounter())
    await trio.sleep(0.05)
    trio.lowlevel.remove_instrument(steps)
    assert steps.count == 1  # The steps of this task.
