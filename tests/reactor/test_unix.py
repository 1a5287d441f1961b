import errno
import socket
import sys
from pathlib import Path

import pytest
import trio
from client_adapters import connect, on_all_clients, trio_only
from networks import (
    RECORD,
    create_delay_options,
    create_recording_server,
    listen_until_stopped,
    requires_unix_sockets,
)

from pipeclient import ConnectFailed

pytestmark = [on_all_clients, requires_unix_sockets]

ADDRESS = "unix://server.sock"


@pytest.fixture(autouse=True)
def path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # The length of a Unix socket path is limited.
    return Path("server.sock")


async def is_echoing(address):
    async with connect(address) as client:
        return (await client.call(b"x")).body == b"x"


async def test_a_unix_listener_serves_and_then_removes_its_file(server, path):
    async with server.listen(ADDRESS) as address:
        assert address == ADDRESS
        assert await is_echoing(address)
    assert not path.exists()
    with pytest.raises(ConnectFailed, match=r"server\.sock"):
        await is_echoing(ADDRESS)


async def test_a_stale_socket_file_is_replaced(server, path):
    with socket.socket(socket.AF_UNIX) as stale_socket:
        stale_socket.bind(str(path))
    async with server.listen(ADDRESS):
        assert await is_echoing(ADDRESS)


async def test_active_socket_file_is_not_replaced(server):
    async with server.listen(ADDRESS):
        with pytest.raises(OSError, match="another server") as caught:
            async with create_recording_server().listen(ADDRESS):
                pass
        assert caught.value.errno == errno.EADDRINUSE
        assert await is_echoing(ADDRESS)


@pytest.mark.parametrize(
    "create_file", [Path.touch, Path.mkdir, lambda path: path.symlink_to("gone")]
)
@trio_only("it opens no client")
async def test_non_socket_file_is_not_replaced(server, path, create_file):
    create_file(path)
    before = path.lstat()
    with pytest.raises(OSError, match="not a socket"):
        async with server.listen(ADDRESS):
            pass
    assert path.lstat() == before


@trio_only("it opens no client")
async def test_file_that_replaced_the_socket_is_not_removed_at_shutdown(server, path):
    async with server.listen(ADDRESS):
        path.unlink()
        path.write_text("mine")
    assert path.read_text() == "mine"


async def test_draining_server_does_not_remove_the_socket_file_of_its_successor(
    path, autojump_clock
):
    stop = trio.Event()
    async with trio.open_nursery() as nursery:
        await nursery.start(listen_until_stopped, create_recording_server(), ADDRESS, stop)
        async with connect(ADDRESS) as client:
            await client.notify(b"", **create_delay_options(5))
        stop.set()
        await trio.sleep(1)
        assert (
            not path.exists()
        )  # Otherwise its inode, which has no open reference now, could be reused.
        async with create_recording_server(b"new").listen(ADDRESS):
            await trio.sleep(10)
            async with connect(ADDRESS) as client:
                assert (await client.call(b"", type=RECORD)).body == b"new"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has abstract names")
async def test_an_abstract_name_needs_no_file(server, tmp_path):
    async with server.listen(f"unix://\0{tmp_path}"[:100]) as address:
        assert await is_echoing(address)
        assert not list(tmp_path.iterdir())
