"""A server of fixed capacity, and an open-loop client that measures its goodput."""

import statistics
import time
from itertools import count

import trio

import pipeclient
import server_stub

from .implementations.pipeclient_server import EPHEMERAL_ADDRESS


def serve(service_time, thread_count):
    """With a `thread_count` of 0, the handler is async and runs on the connection's actor."""

    async def sleep_in_loop(request):
        await trio.sleep(service_time)

    def sleep_in_thread(request):
        time.sleep(service_time)

    if thread_count:
        server = server_stub.Server(threads=thread_count)
        server.route(0, order="none")(sleep_in_thread)
    else:
        server = server_stub.Server()
        server.route(0)(sleep_in_loop)
    return server.listen(EPHEMERAL_ADDRESS)


async def measure_capacity(address, request_count):
    """Return the replies a second of a saturated server, whose sleeps overshoot a little."""
    async with pipeclient.connect(address) as client:
        await client.call(b"")
        start_time = trio.current_time()
        await client.call_many([b""] * request_count)
        return request_count / (trio.current_time() - start_time)


async def measure_goodput(address, rate, timeout, warm_up_seconds, seconds):
    """Start `rate` calls a second, and count the results that arrive after the warm-up."""
    latencies, refusal_count, timeout_count = [], 0, 0

    async def call_once(scheduled_time):
        nonlocal refusal_count, timeout_count
        try:
            await client.call(b"")
        except pipeclient.RequestTimeout:
            timeout_count += trio.current_time() >= window_start
        except pipeclient.RemoteError as error:
            if error.code != pipeclient.ErrorCode.OVERLOADED:
                raise
            refusal_count += trio.current_time() >= window_start
        else:
            if (now := trio.current_time()) >= window_start:
                latencies.append(now - scheduled_time)

    async with pipeclient.connect(address, timeout=timeout) as client:
        start_time = trio.current_time()
        window_start = start_time + warm_up_seconds
        with trio.move_on_at(window_start + seconds):
            async with trio.open_nursery() as nursery:
                for index in count():
                    scheduled_time = start_time + index / rate
                    if scheduled_time > trio.current_time():
                        await trio.sleep_until(scheduled_time)
                    nursery.start_soon(call_once, scheduled_time)
    return {
        "goodput": len(latencies) / seconds,
        "refusal_rate": refusal_count / seconds,
        "timeout_rate": timeout_count / seconds,
        "p50_ms": statistics.median(latencies) * 1e3 if latencies else None,
    }
