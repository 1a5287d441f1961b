"""`Stub`: a server on its own thread."""

import asyncio
import subprocess
import sys
import threading
import traceback

import psutil
import pytest
import trio
from clients import collect_stream, expect_remote_error, get_bodies
from handlers import parametrize_handler_kinds, register_handler

import pipeclient
from pipeclient import ConnectionLost, Message, RemoteError
from pipeclient.layouts import Id, Layout, Length, Type
from server_stub import ECHO, FILE, SHA256, SLEEP, Faults, Server, Stub, reference


@pytest.fixture
def stub():
    with Stub() as stub:
        yield stub


def call_once(address, body=b"", **options):
    async def connect_and_call():
        async with pipeclient.connect(address) as client:
            return await client.call(body, **options)

    return trio.run(connect_and_call)


@pytest.mark.parametrize("scheme", ["tcp", "udp"])
async def test_requests_are_recorded_regardless_of_their_result(scheme):
    with Stub(address=f"{scheme}://127.0.0.1:0") as stub:
        stub.faults.error(1000, type=SLEEP)
        async with pipeclient.connect(stub.address) as client:
            await client.notify(b"one way")
            requests = [Message(b"refused", type=SLEEP), Message(b"", type=99, headers={"k": "v"})]
            await client.call_many(requests, return_errors=True)
    assert [(request.type, request.body, request.headers) for request in stub.requests] == [
        (ECHO, b"one way", {}),
        (SLEEP, b"refused", {}),
        (99, b"", {"k": "v"}),
    ]
    assert stub.requests[0].peer.address.startswith(f"{scheme}://127.0.0.1:")


def test_stubbed_reply_is_a_body_a_message_or_an_error(stub):
    stub.reply(ECHO, b"canned")
    assert call_once(stub.address, b"asked").body == b"canned"
    stub.reply(50, Message(b"", type=51, headers={"k": "v"}))
    reply = call_once(stub.address, type=50)
    assert (reply.type, reply.headers) == (51, {"k": "v"})
    stub.reply(50, RemoteError(1001, "declined"))
    with pytest.raises(RemoteError, match="declined"):
        call_once(stub.address, type=50)
    with pytest.raises(TypeError, match="encode it"):
        stub.reply(50, "text")


async def test_stubbed_reply_replaces_a_stream_handler(tmp_path):
    with Stub(reference(files=tmp_path)) as stub:
        async with pipeclient.connect(stub.address) as client:
            stub.reply(FILE, b"canned")
            assert await collect_stream(client, type=FILE) == [b"canned"]
            stub.reply(FILE, RemoteError(1001, "gone"))
            assert (await expect_remote_error(collect_stream(client, type=FILE))).code == 1001


async def test_stubbed_list_is_streamed_up_to_its_error(stub):
    stub.reply(50, [b"a", Message(b"b"), RemoteError(1001, "cut short")])
    seen = []
    async with pipeclient.connect(stub.address) as client, client.stream(b"", type=50) as items:
        with pytest.raises(RemoteError, match="cut short"):
            async for item in items:
                seen.append(item.body)
    assert seen == [b"a", b"b"]


def test_stubs_of_one_server_share_nothing():
    server = reference()
    with Stub(server) as one, Stub(server) as other:
        one.reply(ECHO, b"canned")
        one.faults.error(1000)
        assert call_once(other.address, b"own").body == b"own"
        assert (len(one.requests), len(other.requests)) == (0, 1)


def test_stub_takes_its_servers_faults_unless_given_others():
    server_faults, explicit_faults = Faults(), Faults()
    assert Stub(Server(faults=server_faults)).faults is server_faults
    assert Stub(Server(faults=server_faults), faults=explicit_faults).faults is explicit_faults


def test_wait_for_returns_the_requests_of_its_type(stub):
    call_once(stub.address, b"other")
    caller = threading.Thread(target=call_once, args=[stub.address, b"0"], kwargs={"type": SLEEP})
    caller.start()
    assert [request.body for request in stub.wait_for(1, SLEEP, timeout=60)] == [b"0"]
    caller.join()


@pytest.mark.parametrize(
    "wait",
    [
        lambda stub, *args: stub.wait_for(*args),
        lambda stub, *args: trio.run(stub.arrived, *args),
        lambda stub, *args: asyncio.run(stub.arrived(*args)),
    ],
    ids=["plain", "trio", "asyncio"],
)
def test_wait_that_times_out_lists_the_received_requests(stub, wait):
    call_once(stub.address, b"the only one")
    with pytest.raises(TimeoutError, match=r"(?s)0 of 2 requests of type 7.*b'the only one'"):
        wait(stub, 2, 7, 0.01)


@pytest.mark.parametrize(
    "run", [trio.run, lambda main: asyncio.run(main())], ids=["trio", "asyncio"]
)
def test_wait_for_that_blocks_a_loop_points_to_arrived(stub, run):
    async def main():
        stub.wait_for(1, timeout=0)

    with pytest.raises(TimeoutError, match=r"await stub\.arrived"):
        run(main)


async def test_replies_are_held_by_the_time_that_their_requests_have_arrived(stub):
    replies = []
    async with pipeclient.connect(stub.address) as client:
        for iteration in range(1, 51):
            hold = stub.faults.hold()
            for body in (b"a", b"b", b"c"):
                await client.submit(body, replies.append)
            await stub.arrived(3 * iteration, timeout=60)
            hold.release(reverse=True)
            await client.drain()
    assert get_bodies(replies) == [b"c", b"b", b"a"] * 50


async def test_arrived_lets_a_trio_client_run(stub):
    async with pipeclient.connect(stub.address) as client:
        await client.notify(b"x")
        assert [request.body for request in await stub.arrived(1, timeout=60)] == [b"x"]


def test_arrived_lets_an_asyncio_client_run(stub):
    async def main():
        waiting = stub.arrived(1, timeout=60)
        return await asyncio.gather(waiting, asyncio.to_thread(call_once, stub.address, b"x"))

    assert [request.body for request in asyncio.run(main())[0]] == [b"x"]


@pytest.mark.parametrize(
    "layout", [None, Layout([Length(2, counts="after"), Id(2), Type(1)], notify_id=0)]
)
async def test_push_reaches_a_client_that_has_just_connected(layout):
    push_sender, push_receiver = trio.open_memory_channel(1)
    with Stub(Server(layout=layout)) as stub, push_sender, push_receiver:
        async with pipeclient.connect(stub.address, layout=layout, on_push=push_sender.send):
            stub.push(b"news", type=9)
            push = await push_receiver.receive()
    assert (push.type, push.body) == (9, b"news")


async def test_push_keeps_a_type_that_is_part_of_its_body():
    layout = Layout([Length(2, counts="after"), Id(2), Type(1)], notify_id=0, body_at=4)
    push_sender, push_receiver = trio.open_memory_channel(1)
    with Stub(Server(layout=layout)) as stub, push_sender, push_receiver:
        async with pipeclient.connect(stub.address, layout=layout, on_push=push_sender.send):
            stub.push(b"\x09news")
            push = await push_receiver.receive()
    assert (push.type, push.body) == (9, b"\x09news")


async def test_drop_connections_fails_what_is_pending_and_keeps_listening(stub):
    async with pipeclient.connect(stub.address) as client:
        pending = await client.send(b"3600", type=SLEEP)
        await stub.arrived(1)
        stub.drop_connections()
        with pytest.raises(ConnectionLost):
            await client.receive(pending)
        assert (await client.call(b"back")).body == b"back"


async def test_restart_keeps_the_address_the_recorded_requests_and_the_stubbed_replies(stub):
    stub.reply(50, b"canned")
    async with pipeclient.connect(stub.address) as client:
        pending = await client.send(b"3600", type=SLEEP)
        await stub.arrived(1)
        stub.stop()
        with pytest.raises(ConnectionLost):
            await client.receive(pending)
        stub.start()
        assert (await client.call(b"", type=50)).body == b"canned"
    assert [request.type for request in stub.requests] == [SLEEP, 50]


async def test_graceful_stop_finishes_accepted_work(stub):
    async with pipeclient.connect(stub.address) as client:
        pending = await client.send(b"0.05", type=SLEEP)
        await stub.arrived(1)
        await trio.to_thread.run_sync(stub.stop, True)
        assert (await client.receive(pending)).body == b"0.05"


async def test_stop_waits_for_no_handler_hold_or_freeze():
    with Stub(reference(grace=3600)) as stub:
        stub.faults.hold(type=ECHO)
        async with pipeclient.connect(stub.address, timeout=None) as client:
            pending = [await client.send(b"3600", type=type) for type in (ECHO, SLEEP)]
            await stub.arrived(2)
            stub.faults.freeze()
            stub.stop()
            for id in pending:
                with pytest.raises(ConnectionLost):
                    await client.receive(id)


def test_failed_handler_assertion_propagates_from_the_block_with_its_traceback():
    server = Server()

    @server.route(0)
    def assert_expected_body(request):
        assert request.body == b"expected"

    with pytest.raises(AssertionError) as caught, Stub(server) as stub:
        call_once(stub.address, b"something else")
    assert traceback.extract_tb(caught.value.__traceback__)[-1].name == "assert_expected_body"
    assert "the handler for type 0" in caught.value.__notes__[0]


@parametrize_handler_kinds
async def test_failed_assertion_about_the_last_one_way_message_is_not_missed(kind):
    server = Server(threads=1)

    @register_handler(kind, server, 0)
    def assert_expected_body(request):
        assert request.body == b"expected"

    for _ in range(10):
        with Stub(server) as stub:
            async with pipeclient.connect(stub.address) as client:
                await client.notify(b"something else")
                await stub.arrived(1, timeout=60)
                with pytest.raises(AssertionError):
                    stub.check()


def test_crash_that_has_been_checked_is_not_raised_again():
    server = Server(on_connect=lambda peer: 1 / 0)
    with Stub(server) as stub:
        with pytest.raises(pipeclient.ConnectFailed):
            call_once(stub.address)
        with pytest.raises(ZeroDivisionError):
            stub.check()


def test_misuse_names_its_cause(stub):
    with pytest.raises(OSError, match="cannot listen"):
        Stub(address=stub.address).start()
    with pytest.raises(RuntimeError, match="already running"):
        stub.start()
    with pytest.raises(RuntimeError, match="until it starts"):
        _ = Stub().address
    with pytest.raises(TypeError, match="Server"):
        Stub(reference)
    with pytest.raises(ValueError, match="65535"):
        stub.reply(70_000, b"")
    with pytest.raises(TypeError, match="type first"):
        stub.reply(b"body", ECHO)
    with pytest.raises(TypeError, match="encode it"):
        stub.push("to nobody")
    with Stub(address="udp://127.0.0.1:0") as udp, pytest.raises(ValueError, match="UDP"):
        udp.drop_connections()


def test_a_thousand_stubs_leak_no_thread_or_descriptor():
    process = psutil.Process()
    count_descriptors = getattr(process, "num_fds", None) or process.num_handles

    async def use_stubs(count):
        for number in range(count):
            with Stub(reference(threads=2)) as stub:
                async with pipeclient.connect(stub.address) as client:
                    await client.call(b"", type=ECHO if number % 10 else SHA256)

    trio.run(use_stubs, 1)
    threads, descriptors = set(threading.enumerate()), count_descriptors()
    trio.run(use_stubs, 1000)
    assert set(threading.enumerate()) <= threads
    assert count_descriptors() <= descriptors


def test_stub_runs_where_pytest_is_not_installed():
    program = """
import sys
sys.modules["pytest"] = None
import server_stub
with server_stub.Stub() as stub:
    print(stub.address)
"""
    assert subprocess.check_output([sys.executable, "-c", program]).startswith(b"tcp://127.0.0.1:")
