"""`python -m server_stub`."""

import signal
import ssl
import subprocess
import sys

import pytest
import trustme
from processes import run_server_process

import pipeclient
from pipeclient import ConnectFailed, ConnectionLost, ErrorCode, RemoteError, RequestTimeout
from pipeclient.layouts import MODBUS_TCP
from server_stub import FILE, SLEEP, Faults, Stub, reference

ANY_PORT = "127.0.0.1:0"
APP = """
from pipeclient.layouts import MODBUS_TCP as LAYOUT
from server_stub import Server

def create_server():
    server = Server()
    server.route(7)(lambda request: request.body.upper())
    return server

async def create_server_async():
    return create_server()

server = create_server()
"""
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="it sends POSIX signals")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "shop.py").write_text(APP)
    (tmp_path / "broken.py").write_text("raise RuntimeError('no database\\nat all')")
    (tmp_path / "quits.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)


def run_command(*arguments):
    command = [sys.executable, "-m", "server_stub", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def run_server_with_faults(*rules):
    return run_server_process(ANY_PORT, *(f"--fault={rule}" for rule in rules))


@pytest.mark.server_backends("trio", reason="it starts no server")
def test_help_names_every_rule_and_route():
    text = run_command("--help").stdout
    rules = {name for name in vars(Faults) if not name.startswith("_")} - {"clear"}
    rules -= Faults.__base__.__abstractmethods__
    assert [word for word in [*rules, "ECHO", "BROADCAST", "rate="] if word not in text] == []


async def test_each_rule_can_be_given_as_an_option():
    rules = [
        "error:1042,sold out, sorry,type=9",
        "error:overloaded,type=010",
        "hold:2,reverse,type=0",
        "duplicate,type=0",
        "trickle:3,0.001",
        "delay:0.001,0.002,type=1",
        "disconnect:mid_frame,type=1,times=1",
        "drop,type=SEQUENCE",
        "freeze,type=3",
    ]
    with run_server_with_faults(*rules) as (_, address):
        async with pipeclient.connect(address) as client:
            with pytest.raises(RemoteError, match="error 1042: sold out, sorry"):
                await client.call(b"", type=9)
            with pytest.raises(RemoteError) as caught:
                await client.call(b"", type=10)
            assert caught.value.code == ErrorCode.OVERLOADED
            replies = []
            for body in (b"a", b"b"):
                await client.submit(body, lambda reply: replies.append(reply.body))
            await client.drain()
            assert replies == [b"b", b"a"]
            with pytest.raises(ConnectionLost):
                await client.call(b"0", type=SLEEP)
            assert client.statistics().unknown_replies == 2
            assert (await client.call(b"0", type=SLEEP)).body == b"0"
            for type in (2, 3):
                with pytest.raises(RequestTimeout):
                    await client.call(b"", type=type, timeout=0.1)


async def test_seed_selects_the_same_requests_as_in_python():
    async def get_failure_flags(address):
        async with pipeclient.connect(address) as client:
            call_results = await client.call_many([b""] * 64, return_errors=True)
        return [isinstance(call_result, RemoteError) for call_result in call_results]

    with (
        run_server_process(ANY_PORT, "--seed=5", "--fault=error:1000,rate=0.5") as (_, address),
        Stub(faults=Faults(seed=5)) as stub,
    ):
        stub.faults.error(1000, rate=0.5)
        assert await get_failure_flags(address) == await get_failure_flags(stub.address)


@pytest.mark.parametrize("app", ["shop:server", "shop:create_server"])
async def test_app_is_served_with_the_faults(app):
    with run_server_process(ANY_PORT, "--app", app, "--fault", "error:1000,times=1") as (
        _,
        address,
    ):
        async with pipeclient.connect(address) as client:
            with pytest.raises(RemoteError):
                await client.call(b"", type=7)
            assert (await client.call(b"mine", type=7)).body == b"MINE"


@pytest.mark.parametrize("name", ["modbus-tcp", "shop:LAYOUT"])
async def test_layout_is_named_or_imported(name):
    with run_server_process(ANY_PORT, "--layout", name) as (_, address):
        async with pipeclient.connect(address, layout=MODBUS_TCP) as client:
            assert (await client.call(b"coil")).body == b"coil"


async def test_files_are_served():
    with run_server_process(ANY_PORT, "--files", ".") as (_, address):
        async with (
            pipeclient.connect(address) as client,
            client.stream(b"shop.py", type=FILE) as chunks,
        ):
            assert b"def create_server" in b"".join([chunk.body async for chunk in chunks])


async def test_tls_can_require_a_client_certificate():
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path("ca.pem")
    certificate.cert_chain_pems[0].write_to_path("cert.pem")
    certificate.private_key_pem.write_to_path("key.pem")
    context = ssl.create_default_context(cafile="ca.pem")
    options = "--cert", "cert.pem", "--key", "key.pem", "--client-ca", "ca.pem"
    with run_server_process(f"tls://{ANY_PORT}", *options) as (_, address):
        with pytest.raises(ConnectFailed):
            async with pipeclient.connect(address, tls=context):
                pass
        authority.issue_cert("client.test").configure_cert(context)
        async with pipeclient.connect(address, tls=context) as client:
            assert (await client.call(b"secret")).body == b"secret"


@posix_only
@pytest.mark.server_backends("trio", "asyncio", "uvloop")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
async def test_signal_finishes_accepted_work_and_exits_with_zero(number):
    with run_server_process() as (process, address):
        async with pipeclient.connect(address) as client:
            pending = await client.send(b"0.2", type=SLEEP)
            await client.call(b"")
            process.send_signal(number)
            assert (await client.receive(pending)).body == b"0.2"
        assert process.wait(60) == 0


@posix_only
@pytest.mark.server_backends("trio", "asyncio", "uvloop")
async def test_second_signal_does_not_wait():
    with run_server_process() as (process, address):
        async with pipeclient.connect(address) as client:
            pending = await client.send(b"5", type=SLEEP)
            await client.call(b"")
            process.send_signal(signal.SIGINT)
            process.send_signal(signal.SIGTERM)
            with pytest.raises(ConnectionLost):
                await client.receive(pending)
        assert process.wait(60) == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--fault dorp", "there is no rule 'dorp'; the rules are delay, drop"),
        ("--fault drop,rate=2", "rate must be from 0 to 1, not 2"),
        ("--fault drop,rat=1", "there is no option 'rat'"),
        ("--fault delay", "written delay:SECONDS"),
        ("--fault delay:soon", "'soon' is not a number"),
        ("--fault drop,rate=1,rate=0", "rate is given twice"),
        ("--fault error:busy", "OVERLOADED"),
        ("--app quits:server", "SystemExit"),
        ("--app shop:create_server_async", "expected a Server"),
        ("--app nowhere:server", "No module named 'nowhere'"),
        ("--app broken:server", "RuntimeError: no database"),
        ("--app shop:LAYOUT", "expected a Server"),
        ("--app shop", "expected MODULE:NAME"),
        ("--app shop:server --files .", "--app has its own"),
        ("--layout modbus", "modbus-tcp"),
        ("--layout dns-udp", "needs udp://"),
        ("--files missing", "not a directory"),
        ("--seed x", "--seed"),
        ("--cert shop.py", "need a tls:// address"),
        (f"tls://{ANY_PORT}", "needs --cert"),
        (f"tls://{ANY_PORT} --cert shop.py", "cannot load --cert shop.py"),
        (f"udp://{ANY_PORT} --fault trickle:1", "is not supported over UDP"),
    ],
)
@pytest.mark.server_backends("trio", reason="it tests argument parsing")
def test_invalid_option_prints_one_line_that_names_the_cause(arguments, cause):
    result = run_command(*arguments.split(), *([] if ANY_PORT in arguments else [ANY_PORT]))
    assert (result.returncode, result.stdout) == (2, "")
    [line] = result.stderr.splitlines()
    assert cause in line


def test_port_in_use_prints_one_line(server_backend):
    with Stub(reference()) as stub:
        result = run_command(stub.address, f"--backend={server_backend}")
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert line.startswith(f"server_stub: cannot listen on {stub.address}")
