"""Raises Ctrl-C at every unprotected line of a server and a pool that run in one process."""

import gc
import os
from functools import partial

import pytest
import trio
from clients import collect_stream
from handlers import WORK
from interrupts import check_interrupt_handling, ignore_unawaited_coroutines, run_traced
from trio.testing import MockClock

import pipeclient
import server_stub
from server_stub import SLEEP

PACKAGES = tuple(os.path.dirname(package.__file__) for package in (pipeclient, server_stub))
pytestmark = [
    pytest.mark.usefixtures("default_sigint"),
    pytest.mark.server_backends("trio", reason="it tests trio's Ctrl-C protection"),
]


async def stream_items(request):
    yield b""


async def use_server_and_pool(server):
    async with server_stub.in_memory(server) as old, server_stub.in_memory(server) as new:
        addresses = [old]
        async with pipeclient.connect_pool(lambda: addresses) as pool:
            addresses = [new]
            await pool.call_many([b"1", b"9"], type=SLEEP, timeout=7, return_errors=True)
            await collect_stream(pool, type=WORK)
    await trio.lowlevel.checkpoint()


def run_with_tracing(on_location):
    def on_line(frame, protected):
        if not protected:
            on_location(f"{frame.f_code.co_filename}:{frame.f_lineno}")

    server = server_stub.reference()
    server.route(WORK)(stream_items)
    program = partial(trio.run, use_server_and_pool, server, clock=MockClock(autojump_threshold=0))
    run_traced(program, PACKAGES, on_line)


@ignore_unawaited_coroutines
def test_ctrl_c_propagates_unchanged_from_every_location():
    unprotected = {}
    run_with_tracing(lambda _: None)  # Loads the lazy imports.
    run_with_tracing(unprotected.setdefault)
    failures = list(
        filter(
            None, (check_interrupt_handling(run_with_tracing, location) for location in unprotected)
        )
    )
    gc.collect()
    assert failures == []
