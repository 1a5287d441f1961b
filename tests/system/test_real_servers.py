"""The shipped layouts against third-party servers, and third-party clients against the stub."""

import os
import random
import signal
import struct
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import dns.asyncquery
import dns.message
import dns.rrset
import pytest
import real_servers
import trio
from pymodbus.client import ModbusTcpClient
from real_servers import HOST, RECORDS, REGISTERS

import pipeclient
from pipeclient import ConnectionLost, Message, ProtocolError
from pipeclient.layouts import DNS_TCP, DNS_UDP, MEMCACHED, MODBUS_TCP, NINE_P, SFTP, Layout
from server_stub import Server

EXAMPLES = Path(__file__).parents[2] / "examples"
PAST_16_BITS = 70_000
CONTENT = random.Random(0).randbytes(1_000_003)
DNS_LAYOUTS = {"tcp": DNS_TCP, "udp": DNS_UDP}


async def run_example(name, *arguments):
    command = [sys.executable, EXAMPLES / name, *map(str, arguments)]
    completed = await trio.run_process(
        command, capture_stdout=True, capture_stderr=True, check=False
    )
    return completed.returncode, (completed.stdout + completed.stderr).decode()


def get_port(address):
    return int(address.rpartition(":")[2])


# Modbus.


def build_read_request(number):
    return Message(struct.pack(">HH", number % 1990, 3), type=3)


def build_expected_registers(number):
    return struct.pack(">B3H", 6, *REGISTERS[number % 1990 :][:3])


async def test_pymodbus_answers_thousands_of_pipelined_reads(tmp_path):
    async with (
        real_servers.create_pymodbus_server(tmp_path) as server,
        pipeclient.connect(server.address, layout=MODBUS_TCP) as client,
    ):
        replies = await client.call_many(map(build_read_request, range(3000)))
        assert [reply.body for reply in replies] == list(map(build_expected_registers, range(3000)))
        assert {(reply.type, reply.headers["unit"]) for reply in replies} == {(3, 1)}

        error_reply = await client.call(struct.pack(">HH", 60_000, 1), type=3)
        assert (error_reply.type, error_reply.body) == (0x83, b"\x02")


async def test_modbus_example_reads_more_than_one_request_holds(tmp_path):
    async with real_servers.create_pymodbus_server(tmp_path) as server:
        code, output = await run_example("modbus_registers.py", server.address, 5, 1500)
    assert (code, list(map(int, output.split()))) == (0, REGISTERS[5:1505])


async def test_pymodbus_client_uses_our_server():
    server = Server(
        layout=MODBUS_TCP, error_reply=lambda r, error: Message(b"\x01", type=r.type | 0x80)
    )
    registers = {}

    @server.route(6)
    async def write_register(request):
        registers[request.headers["unit"], request.body[:2]] = request.body[2:]
        return request.body

    @server.route(3)
    async def read(request):
        return b"\x02" + registers[request.headers["unit"], request.body[:2]]

    def use_modbus_client(port):
        with ModbusTcpClient(HOST, port=port) as client:
            for unit in range(1, 100):
                assert not client.write_register(9, unit * 3, device_id=unit).isError()
            for unit in range(1, 100):
                assert client.read_holding_registers(9, device_id=unit).registers == [unit * 3]
            assert client.read_coils(0).exception_code == 1

    async with server.listen(f"{HOST}:0") as address:
        await trio.to_thread.run_sync(use_modbus_client, get_port(address))


# DNS.

QUESTIONS = [dns.message.make_query(name, "A").to_wire()[2:] for name in RECORDS]


def build_query(number):
    return (number % 1000).to_bytes(2) + QUESTIONS[number % 250]


def is_matching_answer(reply, number):
    """Check the caller's query ID, its question, and the address in the last four bytes."""
    query = build_query(number)
    return (
        reply.body[:2] == query[:2]
        and reply.body[12 : len(query)] == query[12:]
        and reply.body[-4:] == bytes([192, 0, 2, number % 250])
    )


@pytest.mark.parametrize("scheme", DNS_LAYOUTS)
async def test_unbound_answers_more_queries_than_there_are_ids(tmp_path, scheme):
    async with (
        real_servers.create_unbound_server(tmp_path) as server,
        pipeclient.connect(f"{scheme}://{server.address}", layout=DNS_LAYOUTS[scheme]) as client,
    ):
        replies = await client.call_many(map(build_query, range(PAST_16_BITS)), idempotent=True)
        assert client.statistics().reconnects == 0
    assert [
        number for number, reply in enumerate(replies) if not is_matching_answer(reply, number)
    ] == []
    assert len({reply.id for reply in replies}) == PAST_16_BITS


@pytest.mark.parametrize("scheme", DNS_LAYOUTS)
async def test_dns_example_prints_addresses_and_failures(tmp_path, scheme):
    names = "host7.pipe.test", "absent.pipe.test"
    async with real_servers.create_unbound_server(tmp_path) as server:
        result = await run_example("dns_lookup.py", f"{scheme}://{server.address}", *names)
    assert result == (0, "host7.pipe.test 192.0.2.7\nabsent.pipe.test NXDOMAIN\n")


@pytest.mark.parametrize("scheme", DNS_LAYOUTS)
async def test_dnspython_client_uses_our_server(scheme):
    server = Server(layout=DNS_LAYOUTS[scheme])

    @server.route(0)
    async def resolve_query(request):
        response = dns.message.make_response(dns.message.from_wire(request.body))
        name = response.question[0].name
        response.answer.append(dns.rrset.from_text(name, 60, "IN", "A", RECORDS[str(name)]))
        return response.to_wire()

    send_query = getattr(dns.asyncquery, scheme)
    async with server.listen(f"{scheme}://{HOST}:0") as address:
        for name, ip in list(RECORDS.items())[:50]:
            response = await send_query(
                dns.message.make_query(name, "A"), HOST, 10, get_port(address)
            )
            assert response.answer[0][0].address == ip


# memcached.

GET, SET, STAT = 0x00, 0x01, 0x10


def build_get(key):
    return Message(key, type=GET, headers={"key_length": len(key)})


def build_set(key, value, **headers):
    headers |= {"key_length": len(key), "extras_length": 8}
    return Message(bytes(8) + key + value, type=SET, headers=headers)


async def test_memcached_stores_and_returns_thousands_of_values(tmp_path):
    values = {b"key%d" % n: CONTENT[n : n + n % 700] for n in range(5000)}
    values[b"large"] = CONTENT[:900_000]
    async with (
        real_servers.create_memcached_server(tmp_path) as server,
        pipeclient.connect(server.address, layout=MEMCACHED) as client,
    ):
        stored = await client.call_many(build_set(key, value) for key, value in values.items())
        assert {reply.headers["status"] for reply in stored} == {0}
        found = await client.call_many(map(build_get, values))
        assert [reply.body[4:] for reply in found] == list(values.values())
        assert [r.headers["cas"] for r in found] == [r.headers["cas"] for r in stored]

        failed = await client.call_many(
            [build_get(b"absent"), build_set(b"large", b"", cas=2**64 - 1)]
        )
        assert [reply.headers["status"] for reply in failed] == [1, 2]


async def test_memcached_stat_is_a_stream_that_ends_with_an_empty_key(tmp_path):
    async with (
        real_servers.create_memcached_server(tmp_path) as server,
        pipeclient.connect(server.address, layout=MEMCACHED) as client,
    ):
        async with client.stream(b"", type=STAT) as items:
            keys = [item.body[: item.headers["key_length"]] async for item in items]
        assert {b"pid", b"version"} < set(keys)
        assert keys.index(b"") == len(keys) - 1
        assert (await client.call(b"", type=STAT)).body == b""
        assert client.statistics().unknown_replies == 0


async def test_wrong_layout_for_a_real_server_is_an_error_that_shows_its_bytes(tmp_path):
    wrong_layout = Layout(MEMCACHED.header)
    async with (
        real_servers.create_memcached_server(tmp_path) as server,
        pipeclient.connect(server.address, layout=wrong_layout) as client,
    ):
        with pytest.raises(ProtocolError, match=r"Const.*offset 0.*it sent b'\\x81"):
            await client.call(b"k", headers={"key_length": 1})


# Restarts.


@pytest.mark.parametrize(
    ("start", "scheme", "layout", "build_request", "is_correct"),
    [
        (
            real_servers.create_pymodbus_server,
            "tcp",
            MODBUS_TCP,
            build_read_request,
            lambda reply, n: reply.body == build_expected_registers(n),
        ),
        (real_servers.create_unbound_server, "tcp", DNS_TCP, build_query, is_matching_answer),
        (real_servers.create_unbound_server, "udp", DNS_UDP, build_query, is_matching_answer),
        (
            real_servers.create_memcached_server,
            "tcp",
            MEMCACHED,
            # GETK repeats the key, even on a miss.
            lambda n: Message(b"%05d" % n, type=0x0C, headers={"key_length": 5}),
            lambda reply, n: reply.body == b"%05d" % n,
        ),
    ],
    ids=["pymodbus", "unbound-tcp", "unbound-udp", "memcached"],
)
async def test_idempotent_requests_survive_a_restart(
    tmp_path, start, scheme, layout, build_request, is_correct
):
    backoff = pipeclient.Backoff(first=0.02, longest=0.1)
    correct_count = 0
    async with (
        start(tmp_path) as server,
        pipeclient.connect(
            f"{scheme}://{server.address}", layout=layout, reconnect=backoff
        ) as client,
        client.map(range(2000), build_request, concurrency=200, idempotent=True) as results,
    ):
        async for number, reply in results:
            correct_count += is_correct(reply, number)
            if number == 500:
                server.kill()
                await server.start()
        assert scheme == "udp" or client.statistics().reconnects >= 1
    assert correct_count == 2000


async def assert_closes_permanently(client, pending, opened_streams):
    for id in pending:
        with pytest.raises(ConnectionLost):
            await client.receive(id)
    with pytest.raises(ConnectionLost) as later_error:
        await client.call(b"", idempotent=True)
    assert not later_error.value.maybe_ran
    assert (client.statistics().state, len(opened_streams)) == ("closed", 1)


async def perform_handshake(stream, handshake, byte_order, length_adjustment):
    await stream.send_all(handshake)
    reply = b""
    while len(reply) < 4 or len(reply) < int.from_bytes(reply[:4], byte_order) + length_adjustment:
        chunk = await stream.receive_some()
        assert chunk, "the server closed during the handshake"
        reply += chunk
    return reply


# SFTP.


@asynccontextmanager
async def open_sftp_file(directory):
    """Yields a client, the handle of an open file, and the server processes that were started."""
    (directory / "file").write_bytes(CONTENT)
    command, processes = real_servers.build_sftp_command(directory), []

    async def open_stream():
        pipe = subprocess.PIPE
        processes.append(await trio.lowlevel.open_process(command, stdin=pipe, stdout=pipe))
        stream = processes[-1].stdio
        assert (await perform_handshake(stream, struct.pack(">IBI", 5, 1, 3), "big", 4))[4] == 2
        return stream

    try:
        async with pipeclient.connect(open_stream, layout=SFTP) as client:
            opened = await client.call(struct.pack(">I4sII", 4, b"file", 1, 0), type=3)
            assert opened.type == 102
            yield client, opened.body, processes
    finally:
        for process in processes:
            process.kill()
            await process.wait()


async def test_sftp_server_answers_thousands_of_pipelined_reads(tmp_path):
    offsets = range(0, 1_000_000, 200)
    async with open_sftp_file(tmp_path) as (client, handle, _):
        reads = (handle + struct.pack(">QI", offset, 200) for offset in offsets)
        replies = await client.call_many(reads, type=5)
    assert {reply.type for reply in replies} == {103}
    assert b"".join(reply.body[4:] for reply in replies) == CONTENT[:1_000_000]


async def test_sftp_client_closes_with_its_server_instead_of_starting_another(tmp_path):
    async with open_sftp_file(tmp_path) as (client, handle, processes):
        processes[0].send_signal(signal.SIGSTOP)
        os.waitpid(processes[0].pid, os.WUNTRACED)
        read = handle + struct.pack(">QI", 0, 10)
        pending = [await client.send(read, type=5, idempotent=True) for _ in range(100)]
        processes[0].kill()
        await assert_closes_permanently(client, pending, processes)


@pytest.mark.parametrize("size", [0, 65_536, len(CONTENT)])
async def test_sftp_example_downloads_a_file(tmp_path, size):
    (tmp_path / "file").write_bytes(CONTENT[:size])
    command = real_servers.build_sftp_command(tmp_path)
    assert await run_example("sftp_download.py", "file", tmp_path / "copy", *command) == (0, "")
    assert (tmp_path / "copy").read_bytes() == CONTENT[:size]


async def test_sftp_example_reports_a_missing_file(tmp_path):
    command = real_servers.build_sftp_command(tmp_path)
    result = await run_example("sftp_download.py", "absent", tmp_path / "copy", *command)
    assert result == (1, "cannot download absent: No such file\n")


# 9P2000.L.

TLOPEN, TVERSION, TATTACH, TWALK, TREAD = 12, 100, 104, 110, 116


def pack_string(value):
    return struct.pack("<H", len(value)) + value


@asynccontextmanager
async def open_9p_file(directory):
    """Yields a client whose fid 1 is an open file, the server, and the opened streams."""
    (directory / "file").write_bytes(CONTENT)
    opened_streams = []

    async def open_stream():
        opened_streams.append(await trio.open_tcp_stream(HOST, server.port))
        version = struct.pack("<BHI", TVERSION, 0xFFFF, 65_536) + pack_string(b"9P2000.L")
        handshake = struct.pack("<I", 4 + len(version)) + version
        assert (await perform_handshake(opened_streams[-1], handshake, "little", 0))[
            4
        ] == TVERSION + 1
        return opened_streams[-1]

    attach = struct.pack("<II", 0, 2**32 - 1) + pack_string(b"") + pack_string(bytes(directory))
    steps = {
        TATTACH: attach + struct.pack("<I", os.getuid()),
        TWALK: struct.pack("<IIH", 0, 1, 1) + pack_string(b"file"),
        TLOPEN: struct.pack("<II", 1, os.O_RDONLY),
    }
    async with (
        real_servers.create_diod_server(directory) as server,
        pipeclient.connect(open_stream, layout=NINE_P) as client,
    ):
        for type, body in steps.items():
            assert (await client.call(body, type=type)).type == type + 1
        yield client, server, opened_streams


async def test_diod_answers_more_reads_than_there_are_tags(tmp_path):
    async with open_9p_file(tmp_path) as (client, _, _):
        reads = (struct.pack("<IQI", 1, 14 * number, 14) for number in range(PAST_16_BITS))
        replies = await client.call_many(reads, type=TREAD)
    assert {reply.type for reply in replies} == {TREAD + 1}
    assert b"".join(reply.body[4:] for reply in replies) == CONTENT[: 14 * PAST_16_BITS]


async def test_diod_answers_the_tflush_of_each_cancelled_read(tmp_path):
    async with open_9p_file(tmp_path) as (client, _, _):
        read = struct.pack("<IQI", 1, 0, 10)
        for _ in range(20):
            id = await client.send(read, type=TREAD)
            await trio.lowlevel.checkpoint()
            client.cancel(id)
            assert (await client.call(read, type=TREAD)).body[4:] == CONTENT[:10]
        with trio.fail_after(10):
            while client.statistics().cancelled_in_flight:
                await trio.sleep(0.01)
        assert client.statistics().late_replies > 0
        assert client.statistics().unknown_replies == 0


async def test_9p_client_closes_instead_of_reconnecting_to_a_restarted_server(tmp_path):
    async with open_9p_file(tmp_path) as (client, server, opened_streams):
        server.freeze()
        read = struct.pack("<IQI", 1, 0, 10)
        pending = [await client.send(read, type=TREAD, idempotent=True) for _ in range(100)]
        server.kill()
        await server.start()
        await assert_closes_permanently(client, pending, opened_streams)
