"""All faults combined. For a long run, set SOAK_REQUESTS and pass `-s --timeout=0`."""

import gc
import os
import sys
from collections import Counter

import trio

import pipeclient
from pipeclient import Backoff, PipeError
from server_stub import Faults, reference

REQUESTS = int(os.environ.get("SOAK_REQUESTS", 20_000))


def add_fault_rules(faults):
    faults.delay((0, 0.01), rate=0.1)
    faults.drop(rate=0.002)
    faults.duplicate(rate=0.05)
    faults.error(1000, "injected", rate=0.02)
    faults.trickle(7, rate=0.01)
    for phase in ("before", "after", "mid_frame"):
        faults.disconnect(phase, rate=0.0002)
    faults.freeze(rate=0.0001)


async def cycle_faults(faults):
    """Add hold rules periodically, and end the freezes."""
    while True:
        add_fault_rules(faults)
        for _ in range(10):
            faults.hold(rate=0.02).release(5, reverse=True)
            await trio.sleep(0.02)
        faults.clear()


def build_request(number):
    return b"%d." % number * (1 + number % 9)


async def test_under_every_fault_each_request_ends_with_its_own_reply_or_an_error(nursery):
    faults = Faults(seed=1)
    results, blocks = Counter(), []
    nursery.start_soon(cycle_faults, faults)
    async with (
        reference(faults=faults).listen() as address,
        pipeclient.connect(address, timeout=0.25, reconnect=Backoff(0.001, 0.01)) as client,
    ):
        async with client.map(
            range(REQUESTS), build_request, concurrency=128, ordered=False, return_errors=True
        ) as pairs:
            async for number, result in pairs:
                if not isinstance(result, PipeError):
                    assert result.body == build_request(number)
                results[type(result).__name__] += 1
                if results.total() % (REQUESTS // 10) == 0:
                    gc.collect()
                    blocks.append(sys.getallocatedblocks())
        faults.clear()
        counts = client.statistics()
    print(dict(results), counts, "allocated blocks at each tenth:", blocks, sep="\n")

    assert results.total() == REQUESTS
    assert results.keys() <= {"Message", "RemoteError", "ConnectionLost", "RequestTimeout"}
    assert results["Message"] and results["RemoteError"] and counts.reconnects
    assert counts.in_flight == 0
    # The minimum of each interval is retained memory; the excess was in flight.
    assert min(blocks[-3:]) - min(blocks[:3]) < 5_000
