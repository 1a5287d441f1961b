import os
import socket
import struct
import sys

import pytest
import trio
from networks import create_recording_server, open_network, open_tcp_stream
from processes import run_server_process
from raw_peers import RawPeer, pack_hello
from timeouts import wait_until

from pipeclient import ConnectFailed, ErrorCode, RemoteError, connect


async def test_client_past_max_connections_is_rejected_across_listeners():
    server = create_recording_server(max_connections=1)
    async with server.listen() as first, server.listen() as second, connect(first) as admitted:
        with pytest.raises(ConnectFailed, match="too many connections") as caught:
            async with connect(second):
                pass
        assert caught.value.__cause__.code == ErrorCode.OVERLOADED
        assert (await admitted.call(b"x")).body == b"x"


async def test_requests_wait_for_a_connection_slot_on_a_full_server(autojump_clock):
    async def occupy_connection_slot(task_status):
        async with connect(network):
            task_status.started()
            await trio.sleep(10)

    server = create_recording_server(max_connections=1)
    async with open_network(server) as network, trio.open_nursery() as nursery:
        await nursery.start(occupy_connection_slot)
        async with connect(network, lazy=True) as client:
            assert (await client.call(b"x")).body == b"x"
        assert trio.current_time() > 10


async def test_clients_being_rejected_use_no_connection_slot(autojump_clock):
    async with open_network(create_recording_server(max_connections=1)) as network:
        async with connect(network):
            assert (await RawPeer(await network()).exchange_hello()).arg == ErrorCode.OVERLOADED
        await trio.sleep(0.1)
        async with connect(network) as client:
            assert (await client.call(b"x")).body == b"x"


async def test_on_connect_rejects_a_client_with_its_own_code():
    def authorize_peer(peer):
        if peer.hello.get("plan") != "paid":
            raise RemoteError(1402, "pay first")

    server = create_recording_server(on_connect=authorize_peer)
    async with server.listen() as address:
        with pytest.raises(ConnectFailed, match="pay first") as caught:
            async with connect(address):
                pass
        assert (caught.value.__cause__.code, server.peers) == (1402, [])
        async with connect(address, hello={"plan": "paid"}) as client:
            assert (await client.call(b"x")).body == b"x"


@pytest.mark.parametrize("sent", [b"", pack_hello()[:9], pack_hello(), b"GET / HTTP/1.1\r\n\r\n"])
async def test_clients_that_reset_affect_no_other_client(server, address, tcp_client, sent, caplog):
    for _ in range(20):
        async with await open_tcp_stream(address) as stream:
            stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            await stream.send_all(sent)
    async with connect(address) as new_client:
        assert (await new_client.call(b"x")).body == (await tcp_client.call(b"x")).body
    await wait_until(lambda: len(server.peers) == 1)
    assert not caplog.records


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
async def test_accepting_resumes_after_descriptor_exhaustion(capfd):
    import resource

    with run_server_process() as (process, address):
        async with connect(address) as existing_client:
            limit = len(os.listdir(f"/proc/{process.pid}/fd")) + 5
            resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (limit, limit))
            idle_streams = [await open_tcp_stream(address) for _ in range(20)]
            await wait_until(lambda: "cannot accept" in capfd.readouterr().err)
            assert (await existing_client.call(b"x")).body == b"x"
            async with connect(address, lazy=True) as waiting_client:
                id = await waiting_client.send(b"y")
                for stream in idle_streams:
                    await stream.aclose()
                assert (await waiting_client.receive(id)).body == b"y"
