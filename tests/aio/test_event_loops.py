"""The asyncio client on different loops, and at their end."""

import asyncio
import gc
import threading

import backends
import pytest
from backends import RECORD
from scripts import wait_for_records

from pipeclient.aio import Client

service = backends.service


class LoopWithoutReaders(asyncio.SelectorEventLoop):
    def add_reader(self, *_):
        raise NotImplementedError

    add_writer = remove_reader = remove_writer = add_reader


def create_uvloop():
    return pytest.importorskip("uvloop").new_event_loop()


async def get_headers():
    await asyncio.sleep(0.01)
    return {"token": "t"}


@pytest.mark.parametrize("create_loop", [None, create_uvloop, LoopWithoutReaders])
@pytest.mark.parametrize(
    "options",
    [{}, {"lazy": True, "hello": get_headers}, {"lazy": True, "on_connect": lambda _: None}],
)
def test_the_end_of_a_run_delivers_the_messages_of_a_dropped_client(service, create_loop, options):
    async def send_message():
        await Client(service.address, **options).notify(b"event", type=RECORD)

    asyncio.run(send_message(), loop_factory=create_loop)
    assert wait_for_records(service, 1) == [b"event"]


@pytest.mark.parametrize("create_loop", [None, create_uvloop])
def test_the_client_starts_no_thread(service, create_loop):
    async def get_threads():
        async with Client(service.address) as client:
            await client.call(b"")
            return set(threading.enumerate())

    before = set(threading.enumerate())
    assert asyncio.run(get_threads(), loop_factory=create_loop) <= before


def test_dropping_a_client_releases_the_connection_of_a_closed_loop(service):
    loop, client = asyncio.new_event_loop(), Client(service.address)
    loop.run_until_complete(client.call(b""))
    loop.close()
    assert len(service.server.peers) == 1
    del client
    gc.collect()
    asyncio.run(backends.AsyncioBackend().wait_until(lambda: not service.server.peers))
