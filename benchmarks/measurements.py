"""One round of an entry: connect, warm up, measure."""

import gc
import statistics
from itertools import cycle, islice
from time import perf_counter, process_time

from .adapter import check_equal
from .instructions import pop_instruction_count
from .loops import get_async_library, open_task_group
from .workloads import create_request_pairs, prepare_calls

WARM_UP_FRACTION = 0.25  # of a round's duration
TIMER_SLACK = 0.002  # event loops' timers have millisecond resolution


async def measure_throughput(
    connect, address, seconds, workload, warm_up=True, include_server_cpu=False
):
    async with connect(address) as adapter:
        run_workload = workload(adapter)
        if warm_up:
            await run_workload(perf_counter() + seconds * WARM_UP_FRACTION)
        if include_server_cpu:
            server_start_cpu = await adapter.get_server_cpu_time()
        start, start_cpu = perf_counter(), process_time()
        count = await run_workload(start + seconds)
        elapsed, cpu = perf_counter() - start, process_time() - start_cpu
        figures = {"rate": count / elapsed, "cpu_us": cpu / count * 1e6}
        if include_server_cpu:
            server_cpu = await adapter.get_server_cpu_time() - server_start_cpu
            figures["server_cpu_us"] = server_cpu / count * 1e6
    return figures


async def measure_instructions(connect, address, seconds, workload):
    """Count both ends' instructions for each call. Both processes must run under callgrind.

    `workload` runs one step, whatever `seconds` is, so that every version makes the same calls.
    """
    async with connect(address) as adapter:
        run_workload = workload(adapter)
        await run_workload(0)
        gc.collect()  # so that the same collections fall within the measurement
        await adapter.pop_server_instruction_count()
        pop_instruction_count()
        count = await run_workload(0)
        return {
            "instructions": pop_instruction_count() / count,
            "server_instructions": await adapter.pop_server_instruction_count() / count,
        }


async def measure_latency(connect, address, seconds, rate, background_workload=None):
    """Time 64 B calls from their scheduled start, which avoids coordinated omission."""
    async with connect(address) as adapter:
        pairs, latencies = create_request_pairs(adapter, 64), []
        sleep = get_async_library().sleep

        async def time_call(scheduled_time, request, expected):
            reply = await adapter.call(request)
            latencies.append(perf_counter() - scheduled_time)
            check_equal(adapter.unwrap(reply), expected)

        await prepare_calls(adapter)(perf_counter() + seconds * WARM_UP_FRACTION)
        run_background = background_workload and background_workload(adapter)
        async with open_task_group() as start_task:
            start_time = perf_counter() + 0.01
            if run_background:
                start_task(run_background, start_time + seconds)
            for index, pair in enumerate(islice(cycle(pairs), max(2, int(rate * seconds)))):
                scheduled_time = start_time + index / rate
                while (delay := scheduled_time - perf_counter()) > 0:
                    await sleep(max(0, delay - TIMER_SLACK))
                start_task(time_call, scheduled_time, *pair)
    percentiles = statistics.quantiles(latencies, n=100, method="inclusive")
    return {"p50_ms": percentiles[49] * 1e3, "p99_ms": percentiles[98] * 1e3}
