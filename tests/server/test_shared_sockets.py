"""`listen` with `reuse_port=True`, and with a socket that is already bound."""

import socket
import sys

import pytest

import server_stub
from pipeclient import connect, connect_pool

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Linux spreads connections")


@pytest.mark.parametrize("scheme", ["tcp", "udp"])
async def test_reuse_port_spreads_connections_over_the_servers(scheme):
    first, second = server_stub.Server(), server_stub.Server()
    first.route(0)(lambda request: b"first")
    second.route(0)(lambda request: b"second")
    async with (
        first.listen(f"{scheme}://127.0.0.1:0", reuse_port=True) as address,
        second.listen(address, reuse_port=True),
        connect_pool([address], 32) as pool,
    ):
        replies = [await pool.pick(str(key)).call(b"") for key in range(200)]
        assert {reply.body for reply in replies} == {b"first", b"second"}
        with pytest.raises(OSError, match="already in use"):
            async with server_stub.Server().listen(address):
                pass


@pytest.mark.parametrize(
    ("family", "socket_type", "name", "expected"),
    [
        (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0), "tcp://127.0.0.1:"),
        (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0), "udp://127.0.0.1:"),
        (socket.AF_UNIX, socket.SOCK_STREAM, "app.sock", "unix://app.sock"),
    ],
)
async def test_bound_socket_is_served_and_closed(
    server, family, socket_type, name, expected, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    sock = socket.socket(family, socket_type)
    sock.bind(name)
    sock.set_inheritable(True)
    async with server.listen(sock) as address, connect(address) as client:
        assert address.startswith(expected)
        assert (await client.call(b"x")).body == b"x"
        assert not sock.get_inheritable()
    assert sock.fileno() == -1
    assert (tmp_path / "app.sock").exists() == (family == socket.AF_UNIX)


async def test_unusable_socket_or_option_is_refused(server):
    closed = socket.socket()
    closed.close()
    with socket.socket() as unbound, socket.create_server(("127.0.0.1", 0)) as bound:
        for address, reuse_port, message in [
            (closed, False, "is closed"),
            (unbound, False, "expected a bound"),
            (bound, True, "already bound"),
            ("unix://app.sock", True, "needs a port"),
        ]:
            with pytest.raises(ValueError, match=message):
                async with server.listen(address, reuse_port=reuse_port):
                    pass
