"""Clients that measure their own memory and their server's, under loads that must not grow it."""

import threading
from itertools import cycle, islice
from time import perf_counter

import psutil
import trio

import pipeclient
from server_stub import BROADCAST

from .adapter import check_equal
from .bodies import KIB, MIB, encode_item_request, generate_items, get_bodies
from .implementations import pipeclient_protocol as route
from .implementations.pipeclient_client import connect, connect_aio
from .workloads import prepare_batches, prepare_calls, prepare_items, prepare_uploads

ITEM_SIZE = 64 * KIB


class MemoryMonitor:
    """Each process's growth in resident memory since this object was created."""

    def __init__(self, server_pid):
        self.processes = {"client": psutil.Process(), "server": psutil.Process(server_pid)}
        self.start = {side: process.memory_info().rss for side, process in self.processes.items()}
        self.peak = dict.fromkeys(self.processes, 0)

    def sample_growth(self):
        """Return the current growth in MiB, and update `peak`."""
        growth = {
            side: (process.memory_info().rss - self.start[side]) / MIB
            for side, process in self.processes.items()
        }
        self.peak = {side: max(self.peak[side], growth[side]) for side in growth}
        return growth


async def run_many_requests(address, server_pid, count):
    batch_size = min(count, 10_000)
    async with connect(address) as adapter:
        run_batch = prepare_batches(adapter, batch_size)
        for _ in range(5):
            await run_batch(0)
        monitor = MemoryMonitor(server_pid)
        for _ in range(count // batch_size):
            await run_batch(0)
        return monitor.sample_growth()


async def run_long_map(address, server_pid, count):
    async def run_map(count, monitor):
        completed_count = 0
        async with client.map(islice(cycle(get_bodies(64)), count)) as results:
            async for body, reply in results:
                check_equal(reply.body, body)
                completed_count += 1
                if completed_count % 5000 == 0 or completed_count == count:
                    monitor.sample_growth()
        check_equal(completed_count, count)
        return monitor.peak

    async with pipeclient.connect(address) as client:
        await run_map(count // 50, MemoryMonitor(server_pid))
        return await run_map(count, MemoryMonitor(server_pid))


async def run_long_upload(address, server_pid, size):
    def sample_while_iterating(items):
        for index, item in enumerate(items):
            if index % 16 == 0:
                monitor.sample_growth()
            yield item

    count = size // ITEM_SIZE
    item_request = encode_item_request(ITEM_SIZE, count)
    async with connect_aio(address) as adapter:
        await prepare_uploads(adapter, 1, ITEM_SIZE)(0)  # so that both ends have cached the items
        monitor = MemoryMonitor(server_pid)
        items = sample_while_iterating(generate_items(item_request))
        check_equal(await adapter.upload(item_request, items), b"%d" % count)
        monitor.sample_growth()
        return monitor.peak


async def run_unread_stream(address, server_pid, size, seconds, rounds):
    async with connect(address) as adapter:
        await prepare_items(adapter, 1, ITEM_SIZE)(0)  # so that the server has cached its items
        run_workload = prepare_calls(adapter)
        await run_workload(0)
        monitor, baseline, under_load = MemoryMonitor(server_pid), 0, 0
        for _ in range(rounds):
            baseline += await run_workload(perf_counter() + seconds)
            async with adapter.client.stream(
                encode_item_request(ITEM_SIZE, size // ITEM_SIZE), type=route.STREAM
            ):
                under_load += await run_workload(perf_counter() + seconds)
                monitor.sample_growth()
        return monitor.peak | {"relative_rate": under_load / baseline}


async def run_stalled_subscriber(address, server_pid):
    """Broadcast twice `max_buffer`, with and without a subscriber that never reads."""
    body, count = get_bodies(ITEM_SIZE)[0], 2 * pipeclient.Limits().max_buffer // ITEM_SIZE
    server, subscribed = psutil.Process(server_pid), threading.Event()

    async def subscribe_and_block():
        async with pipeclient.connect(address) as subscriber:
            await subscriber.call(b"")
            subscribed.set()
            threading.Event().wait()  # blocks the event loop, including the reader

    async def time_broadcasts(monitor):
        start = perf_counter()
        for index in range(count):
            await client.call(body, type=BROADCAST)
            if index % 32 == 0:
                monitor.sample_growth()
        return perf_counter() - start

    async with pipeclient.connect(
        address, on_push=lambda push: check_equal(push.body, body)
    ) as client:
        baseline = min([await time_broadcasts(MemoryMonitor(server_pid)) for _ in range(2)])
        descriptor_count = server.num_fds()
        threading.Thread(target=trio.run, args=(subscribe_and_block,), daemon=True).start()
        check_equal(await trio.to_thread.run_sync(subscribed.wait, 10), True)
        monitor = MemoryMonitor(server_pid)
        under_load = await time_broadcasts(monitor)
        with trio.move_on_after(15):
            while server.num_fds() > descriptor_count:
                await trio.sleep(0.02)
        return monitor.peak | {
            "relative_rate": baseline / under_load,
            "leaked_descriptors": server.num_fds() - descriptor_count,
        }
