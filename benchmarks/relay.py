"""A loopback relay that simulates a link with latency or limited bandwidth."""

import asyncio
from contextlib import asynccontextmanager, suppress
from math import inf
from time import perf_counter

from .addresses import LOOPBACK, get_socket_address, split_address
from .bodies import MIB

MAX_CHUNK_SECONDS = 0.002  # a chunk arrives whole, so a longer one would add latency


@asynccontextmanager
async def serve(upstream_address, round_trip_time=0, bits_per_second=inf):
    """`bits_per_second` limits each direction of each connection."""
    bytes_per_second = bits_per_second / 8
    max_chunk_size = int(min(MIB, bytes_per_second * MAX_CHUNK_SECONDS))

    async def forward_data(reader, writer):
        queue = asyncio.Queue()  # one timer for each chunk could fire out of order

        async def write_chunks():
            while chunk := await queue.get():
                delivery_time, data = chunk
                await asyncio.sleep(max(0, delivery_time - perf_counter()))
                if not writer.is_closing():
                    writer.write(data)
            writer.close()

        writer_task, transmit_end_time = asyncio.create_task(write_chunks()), 0
        with suppress(ConnectionError):
            while data := await reader.read(max_chunk_size):
                transmit_start_time = max(transmit_end_time, perf_counter())
                transmit_end_time = transmit_start_time + len(data) / bytes_per_second
                queue.put_nowait((transmit_end_time + round_trip_time / 2, data))
        queue.put_nowait(None)
        await writer_task

    async def handle_connection(client_reader, client_writer):
        upstream_reader, upstream_writer = await asyncio.open_connection(
            *split_address(upstream_address), limit=MIB
        )
        await asyncio.gather(
            forward_data(client_reader, upstream_writer),
            forward_data(upstream_reader, client_writer),
        )

    async with await asyncio.start_server(handle_connection, LOOPBACK, 0, limit=MIB) as server:
        yield get_socket_address(server.sockets[0])
