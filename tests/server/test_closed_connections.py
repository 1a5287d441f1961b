"""A closed connection holds no buffers, loses nothing silently, and logs no message content."""

import gc
import logging
import threading
import tracemalloc

import pytest
import trio
import trio.testing
from clients import collect_stream, expect_remote_error, open_test_client
from raw_peers import (
    ERROR,
    NOTIFY,
    REQUEST,
    open_raw_client,
    open_unbuffered_client,
    pack_frame,
    read_until_eof,
)
from timeouts import wait_until

import pipeclient
import server_stub
from pipeclient import ErrorCode
from pipeclient.layouts import Id, Layout, Length, Type
from server_stub import FAIL, SLEEP, Faults, in_memory

LARGE = 100
SIZE = 2**20
SECRET = "s3cr3t"
LAYOUT = Layout([Length(2, "body"), Type(1), Id(2)], notify_id=0)


@pytest.fixture
def count_retained_buffers():
    """Disable the garbage collector, and count live allocations in multiples of `SIZE`."""
    gc.disable()
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[0] // SIZE
    tracemalloc.stop()
    gc.enable()


def create_server(peers, **options):
    server = server_stub.reference(on_connect=peers.append, **options)

    @server.route(LARGE)
    async def create_large_reply(request):
        return bytes(SIZE)

    return server


@pytest.mark.parametrize("fault", [None, "hold"])
async def test_unsent_replies_are_released(fault, count_retained_buffers, autojump_clock):
    peers, faults = [], Faults()
    if fault == "hold":
        faults.hold()
    server = create_server(peers, faults=fault and faults)
    async with open_unbuffered_client(server) as raw:
        await raw.send(*(pack_frame(REQUEST, n, type=LARGE) for n in range(1, 9)))
        await trio.sleep(1)
        assert count_retained_buffers() >= 1
    assert (len(peers), count_retained_buffers()) == (1, 0)


async def test_frozen_request_is_released(count_retained_buffers, autojump_clock):
    peers, faults = [], Faults()
    faults.freeze(type=LARGE)
    async with open_raw_client(create_server(peers, faults=faults)) as raw:
        await raw.send(pack_frame(REQUEST, 1, bytes(SIZE), type=LARGE))
        await trio.sleep(1)
        assert count_retained_buffers() >= 1
    assert (len(peers), count_retained_buffers()) == (1, 0)


async def test_pushes_to_a_refused_peer_are_released(count_retained_buffers):
    peers = []

    def push_then_refuse(peer):
        peers.append(peer)
        peer.push(bytes(SIZE))
        raise pipeclient.RemoteError(ErrorCode.UNAUTHORIZED)

    async with open_raw_client(server_stub.Server(on_connect=push_then_refuse)):
        peers[0].push(bytes(SIZE))
        assert count_retained_buffers() == 0


@pytest.mark.parametrize("defect", ["exception", "invalid item"])
async def test_failed_stream_is_released(defect, server, client, count_retained_buffers, caplog):
    caplog.set_level(logging.CRITICAL, "server_stub")  # A captured record holds the traceback.

    @server.route(LARGE)
    def export(request):
        rows = [bytes(SIZE)]
        if defect == "exception":
            raise ValueError
        yield rows

    await expect_remote_error(collect_stream(client, type=LARGE))
    assert count_retained_buffers() == 0


async def test_peer_state_is_released(count_retained_buffers):
    async with open_raw_client(server_stub.Server(on_connect=lambda peer: bytes(SIZE))):
        assert count_retained_buffers() == 1
    assert count_retained_buffers() == 0


def test_result_of_a_thread_that_outlives_the_loop_is_released(count_retained_buffers):
    peers, threads, resume = [], [], threading.Event()
    server = create_server(peers)

    @server.route(LARGE + 1)
    def reply_late(request):
        threads.append(threading.current_thread())
        resume.wait(20)
        return bytes(SIZE)

    async def start_request():
        async with open_raw_client(server) as raw:
            await raw.send(pack_frame(REQUEST, 1, type=LARGE + 1))
            await wait_until(lambda: threads)

    trio.run(start_request)
    resume.set()
    threads[0].join(20)
    assert (len(peers), count_retained_buffers()) == (1, 0)


async def test_peer_close_does_not_confirm_unread_one_way_messages(server):
    async with open_raw_client(server) as raw:
        await trio.testing.wait_all_tasks_blocked()
        server.peers[0].close()
        await raw.send(pack_frame(NOTIFY))
        await raw.stream.send_eof()
        frames = await read_until_eof(raw)
    assert [(frame.kind, frame.id, frame.arg) for frame in frames] == [
        (ERROR, 0, ErrorCode.CANCELLED)
    ]


async def test_input_discarded_under_a_layout_is_logged(caplog, autojump_clock):
    server = server_stub.reference(layout=LAYOUT)
    async with in_memory(server) as open_stream, await open_stream() as stream:
        await trio.sleep(1)
        server.peers[0].close()
        await stream.send_all(bytes(5))
        await stream.send_eof()
        await trio.sleep(2)
    assert "discarded up to 5 bytes" in caplog.text


async def test_one_way_messages_dropped_at_shutdown_are_logged(server, caplog, autojump_clock):
    async with open_raw_client(server) as raw:
        await raw.send(*[pack_frame(NOTIFY, body=b"100", type=SLEEP)] * 3)
        await trio.sleep(1)
    assert "closing with 3 unfinished one-way messages" in caplog.text


def get_server_log(caplog):
    return "\n".join(each.getMessage() for each in caplog.records if each.name == "server_stub")


async def test_refusal_is_logged_without_its_message(caplog):
    caplog.set_level(logging.DEBUG, "server_stub")

    def refuse(peer):
        raise pipeclient.RemoteError(ErrorCode.UNAUTHORIZED, f"invalid token {SECRET}")

    async with open_raw_client(server_stub.Server(on_connect=refuse)):
        assert "UNAUTHORIZED" in get_server_log(caplog)
    assert SECRET not in get_server_log(caplog)


async def test_failure_under_a_layout_is_logged_without_its_message(caplog):
    caplog.set_level(logging.DEBUG, "server_stub")
    async with open_test_client(server_stub.reference(layout=LAYOUT), layout=LAYOUT) as client:
        with pytest.raises(pipeclient.ConnectionLost):
            await client.call(SECRET.encode(), type=FAIL)
    assert "no error_reply: 1000" in get_server_log(caplog)
    assert SECRET not in get_server_log(caplog)


async def test_error_frame_is_logged_without_its_body(server, caplog):
    caplog.set_level(logging.DEBUG, "server_stub")
    async with open_raw_client(server) as raw:
        await raw.send(pack_frame(ERROR, body=SECRET.encode(), arg=ErrorCode.PROTOCOL))
        await read_until_eof(raw)
    assert "PROTOCOL" in get_server_log(caplog)
    assert SECRET not in get_server_log(caplog)
