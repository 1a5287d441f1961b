"""`resolve_all=True`, with a replaced resolver and a server on each of several loopback hosts."""

import socket
import ssl
import sys
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
import trio
import trustme
from client_adapters import connect, connect_pool, on_all_clients
from networks import RECORD, create_delay_options, create_recording_server
from timeouts import wait_until

from pipeclient import ConnectFailed
from pipeclient.client import core

pytestmark = [on_all_clients, pytest.mark.skipif(sys.platform != "linux", reason="needs 127/8")]

NAME = "orders.test"
KEYS = [f"key {index}" for index in range(60)]


class Resolver:
    """`records` has the last octets of each name's addresses; None makes the lookup hang."""

    def __init__(self, records):
        self.records = records
        self.lookup_count = 0
        trio.socket.set_custom_hostname_resolver(self)

    async def getaddrinfo(self, host, port, family, type, *_):
        self.lookup_count += 1
        if host.decode() not in self.records:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        if (octets := self.records[host.decode()]) is None:
            await trio.sleep(1)
        return [(socket.AF_INET, type, 0, "", (f"127.0.0.{each}", port)) for each in octets or ()]

    async def wait_refreshed(self):
        expected_count = self.lookup_count + 3
        await wait_until(lambda: self.lookup_count >= expected_count)


@pytest.fixture(autouse=True)
def short_refresh_interval(monkeypatch):
    monkeypatch.setattr(core, "_REFRESH_INTERVAL", 0.02)


@asynccontextmanager
async def open_servers(scheme="tcp", tls=None):
    """Serve on one port of 127.0.0.1 to 127.0.0.3. Each server replies with its last octet."""
    servers, port = {}, 0
    async with AsyncExitStack() as stack:
        for octet in (1, 2, 3):
            servers[octet] = server = create_recording_server(b"%d" % octet)
            listen = server.listen(f"{scheme}://127.0.0.{octet}:{port}", tls=tls)
            port = (await stack.enter_async_context(listen)).rpartition(":")[2]
        yield f"{scheme}://{NAME}:{port}", servers


async def get_owners(pool):
    return {key: int((await pool.pick(key).call(b"", type=RECORD)).body) for key in KEYS}


@pytest.mark.parametrize("scheme", ["tcp", "udp"])
@pytest.mark.parametrize("is_function", [False, True])
async def test_pool_uses_every_address(scheme, is_function):
    Resolver({NAME: [1, 2, 3]})
    async with open_servers(scheme) as (address, _):
        addresses = (lambda: [address]) if is_function else [address]
        async with connect_pool(addresses, resolve_all=True) as pool:
            assert set((await get_owners(pool)).values()) == {1, 2, 3}


async def test_single_address_becomes_a_pool():
    Resolver({NAME: [1, 2, 3]})
    async with open_servers() as (address, servers), connect(address, resolve_all=True) as client:
        await wait_until(lambda: all(server.peers for server in servers.values()))
        assert (await client.call(b"x")).body == b"x"


async def test_changes_are_followed_and_move_only_the_affected_keys():
    resolver = Resolver({NAME: [1, 2]})
    async with (
        open_servers() as (address, servers),
        connect_pool([address], resolve_all=True) as pool,
    ):
        before = await get_owners(pool)
        resolver.records[NAME] = [2, 1]
        await resolver.wait_refreshed()
        assert await get_owners(pool) == before
        assert pool.statistics().reconnects == 0

        resolver.records[NAME] = [3, 2, 1]
        await wait_until(lambda: servers[3].peers)
        after = await get_owners(pool)
        assert {after[key] for key in KEYS if after[key] != before[key]} == {3}

        key = next(key for key in KEYS if after[key] == 1)
        pending_id = await pool.pick(key).send(b"", **create_delay_options(0.2))
        resolver.records[NAME] = [2, 3]
        assert (await pool.receive(pending_id)).body == b"1"
        await wait_until(lambda: not servers[1].peers)
        final = await get_owners(pool)
        assert {after[key] for key in KEYS if after[key] != final[key]} == {1}


@pytest.mark.parametrize("failure", [{}, {NAME: []}, {NAME: None}], ids=["error", "empty", "hang"])
async def test_failed_lookup_keeps_its_servers_while_other_names_change(failure, caplog):
    resolver = Resolver({NAME: [1, 2], "other.test": [1]})
    async with open_servers() as (address, servers):
        addresses = [address, address.replace(NAME, "other.test")]
        async with connect_pool(addresses, resolve_all=True, connect_timeout=0.5) as pool:
            resolver.records = {**failure, "other.test": [3]}
            await wait_until(lambda: servers[3].peers)
            assert set((await get_owners(pool)).values()) == {1, 2, 3}
    assert f"keeping the addresses of {address}" in caplog.text


async def test_unknown_name_fails_the_opening_unless_lazy():
    resolver = Resolver({})
    async with open_servers() as (address, servers):
        with pytest.raises(ConnectFailed, match=f"{NAME}.*not known"):
            async with connect_pool([address], resolve_all=True):
                pass
        async with connect_pool([address], resolve_all=True, lazy=True) as pool:
            request_id = await pool.send(b"early")
            resolver.records[NAME] = [1, 2, 3]
            assert (await pool.receive(request_id)).body == b"early"
            await wait_until(lambda: all(len(server.peers) == 1 for server in servers.values()))


@pytest.mark.parametrize("resolve_all", [False, True])
async def test_empty_lookup_names_the_cause(resolve_all):
    Resolver({NAME: []})
    with pytest.raises(ConnectFailed, match="the name has no addresses"):
        async with connect_pool([f"{NAME}:7400"], resolve_all=resolve_all):
            pass


async def test_tls_verifies_the_name_and_not_the_address():
    Resolver({NAME: [1, 2, 3], "other.test": [1]})
    authority = trustme.CA()
    server_tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    client_tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert(NAME, "127.0.0.1").configure_cert(server_tls)
    authority.configure_trust(client_tls)
    options = {"resolve_all": True, "tls": client_tls}
    async with open_servers("tls", server_tls) as (address, _):
        async with connect_pool([address], **options) as pool:
            assert set((await get_owners(pool)).values()) == {1, 2, 3}
        with pytest.raises(ConnectFailed, match=r"not valid for 'other\.test'"):
            async with connect_pool([address.replace(NAME, "other.test")], **options):
                pass
