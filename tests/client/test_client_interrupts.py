"""Raises Ctrl-C at every unprotected line of the client, and at a sample of the protected ones."""

import gc
import itertools
import os
import signal
from functools import partial

import pytest
import trio
from clients import create_numbered_bodies, open_test_client
from interrupts import check_interrupt_handling, ignore_unawaited_coroutines, run_traced
from processes import run_server_process

import pipeclient
from server_stub import SLEEP

PACKAGE = os.path.dirname(pipeclient.__file__)
pytestmark = pytest.mark.usefixtures("default_sigint")


async def call_every_method(address):
    async with pipeclient.connect(address, limits=pipeclient.Limits(max_in_flight=4)) as client:
        slow_id = await client.submit(b"60", print, type=SLEEP)
        await client.submit(b"", lambda _: client.call(b""))
        await client.receive(await client.send(b""))
        await client.call_many(create_numbered_bodies(6))
        async with client.map(create_numbered_bodies(20)) as results:
            async for _ in results:
                pass
        await client.notify(b"")
        client.cancel(slow_id)
        await client.drain()
    await trio.lowlevel.checkpoint()


def run_with_tracing(address, on_location):
    def on_line(frame, protected):
        on_location((protected, frame.f_code.co_filename, frame.f_lineno, frame.f_back.f_code))

    run_traced(partial(trio.run, call_every_method, address), PACKAGE, on_line)


@ignore_unawaited_coroutines
def test_ctrl_c_propagates_unchanged_from_every_location():
    with run_server_process() as (_, address):
        locations = {}
        run_with_tracing(address, lambda _: None)  # Loads the lazy imports.
        run_with_tracing(address, locations.setdefault)
        unprotected = [location for location in locations if not location[0]]
        sampled = [location for location in locations if location[0]][::20]
        assert sampled
        failures = [
            check_interrupt_handling(partial(run_with_tracing, address), location)
            for location in unprotected + sampled
        ]
    gc.collect()
    assert list(filter(None, failures)) == []


@pytest.mark.parametrize("location", ["call_many", "map source", "map request", "callback"])
def test_ctrl_c_interrupts_user_code_that_the_client_runs(location, server):
    continued = []

    def run_user_code(_=None):
        signal.raise_signal(signal.SIGINT)
        continued.append(location)
        return b""

    async def main():
        source = (run_user_code() for _ in itertools.count())
        async with open_test_client(server) as client:
            if location == "call_many":
                await client.call_many(source)
            elif location == "callback":
                await client.submit(b"", run_user_code)
            else:
                arguments = [source] if location == "map source" else [[1], run_user_code]
                async with client.map(*arguments):
                    await trio.sleep_forever()

    with pytest.raises(KeyboardInterrupt):
        trio.run(main)
    assert not continued
