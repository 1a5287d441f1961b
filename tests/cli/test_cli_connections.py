"""`pipeclient health`, uploads, TLS files, compression and codecs."""

import hashlib
import random
import ssl

import pytest
import trio
import trustme
from cli_processes import assert_fails, read_all, run_command, start_command
from real_servers import create_redis_server

from pipeclient import Limits, RemoteError
from pipeclient.codecs.jsonrpc import JsonRpcCodec, JsonRpcHeaderCodec
from pipeclient.codecs.resp import encode_command
from pipeclient.typed import Method
from server_stub import Server


@pytest.mark.parametrize("scheme", ["tcp", "udp"])
async def test_health_exits_with_0_only_while_serving(server, scheme):
    async with server.listen(f"{scheme}://127.0.0.1:0") as address:
        assert await run_command("health", address) == (0, b"serving\n", "")
        server.set_serving(False)
        assert await run_command("health", address) == (1, b"not serving\n", "")
    assert_fails(await run_command("health", address, "--timeout", 0.2), 1, "")


@pytest.mark.parametrize("max_frame", [2000, 2**24])
async def test_upload_may_exceed_max_frame(max_frame):
    server = Server(limits=Limits(max_frame=max_frame))

    @server.route("digest", request_stream=True)
    async def compute_digest(request):
        digest = hashlib.sha256(request.body)
        async for item in request.stream:
            digest.update(item.body)
        return digest.digest()

    content = random.Random(1).randbytes(max_frame + 100_000)
    async with server.listen() as address:
        arguments = "call", address, "name", "-t", "digest", "--request-stream"
        result = await run_command(*arguments, stdin=content)
    assert result == (0, hashlib.sha256(b"name" + content).digest(), "")


async def test_upload_reads_no_more_input_than_the_handler_takes(server, address):
    started = trio.Event()

    @server.route("stall", request_stream=True)
    async def read_nothing(request):
        started.set()
        await trio.sleep_forever()

    async with start_command("call", address, "-t", "stall", "--request-stream") as process:
        await started.wait()
        for _ in range(32):
            with trio.move_on_after(0.5) as stalled:
                await process.stdin.send_all(bytes(2**20))
            if stalled.cancelled_caught:
                break
        assert stalled.cancelled_caught


@pytest.mark.parametrize(("last_line", "status"), [(b"end\n", 0), (b"fail\n", 1)])
async def test_upload_is_interactive_and_ends_with_its_handler(server, address, last_line, status):
    @server.route("upper", request_stream=True)
    async def convert_items(request):
        async for item in request.stream:
            if item.body == b"fail":
                raise RemoteError(1000, "refused")
            if item.body == b"end":
                return
            yield item.body.upper()

    arguments = "call", address, "-t", "upper", "--request-stream", "--lines"
    async with start_command(*arguments) as process:
        await process.stdin.send_all(b"a\n")
        assert await process.stdout.receive_some() == b"A\n"
        await process.stdin.send_all(last_line)
        assert await process.wait() == status
        assert await read_all(process.stderr) == b"pipeclient: error 1000: refused\n" * status


async def test_tls_files_authenticate_both_ends(server, tmp_path):
    authority = trustme.CA()
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.verify_mode = ssl.CERT_REQUIRED
    authority.configure_trust(context)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    certificate = authority.issue_cert("client")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")

    async def check_health(address, options):
        return await run_command("health", address, *options.split(), cwd=tmp_path)

    async with server.listen("tls://127.0.0.1:0", tls=context) as address:
        result = await check_health(address, "--ca ca.pem --cert cert.pem --key key.pem")
        assert result == (0, b"serving\n", "")
        assert_fails(await check_health(address, "--ca ca.pem"), 1, "")
        assert_fails(await check_health(address, "--cert cert.pem --key key.pem"), 1, "verif")
        assert_fails(await check_health(address, "--cert cert.pem"), 2, "--cert cert.pem")
        assert_fails(await check_health(address, "--ca key.pem"), 2, "--ca key.pem")
        plain_address = address.removeprefix("tls://")
        assert_fails(await check_health(plain_address, "--ca ca.pem"), 2, "tls://")


async def test_compression_shrinks_the_traffic(address, nursery):
    sizes = []

    async def copy_bytes(source, destination):
        async for chunk in source:
            sizes.append(len(chunk))
            await destination.send_all(chunk)
        await destination.send_eof()

    async def relay_connection(client):
        upstream = await trio.open_tcp_stream("127.0.0.1", int(address.rpartition(":")[2]))
        async with upstream, trio.open_nursery() as copies:
            copies.start_soon(copy_bytes, client, upstream)
            copies.start_soon(copy_bytes, upstream, client)

    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    await nursery.start(trio.serve_listeners, relay_connection, [listener])
    relay_address, body = f"127.0.0.1:{listener.socket.getsockname()[1]}", b"row," * 50_000
    result = await run_command("call", relay_address, "--compression", "zstd", stdin=body)
    assert result == (0, body, "")
    assert sum(sizes) < len(body) / 10


async def test_resp_takes_commands_and_prints_values(tmp_path):
    commands = "SELECT 1\nSET k 'à b'\n\nGET k\nGET absent\nRPUSH l 1 2\nLRANGE l 0 -1\nINCR k\n"
    async with create_redis_server(tmp_path) as redis:
        arguments = redis.address, "--codec", "resp"
        result = await run_command("call", *arguments, "--lines", stdin=commands.encode())
        assert result.out.decode() == 'OK\nOK\nà b\nnull\n2\n["1", "2"]\n'
        assert_fails(result, 1, "line 8: error 1000: ERR value is not an integer")
        result = await run_command("call", *arguments, "--json", stdin=b"ECHO \xff\n")
        assert result == (0, b'"\\udcff"\n', "")
        assert_fails(await run_command("call", *arguments, "GET 'k"), 1, "No closing quotation")
        assert (await run_command("bench", *arguments, "INCR n", "-n", 20)).status == 0
        assert await run_command("call", *arguments, "GET n") == (0, b"20\n", "")


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("jsonrpc", JsonRpcCodec),
        ("jsonrpc-header", JsonRpcHeaderCodec),
        ("pipeclient.codecs.jsonrpc:JsonRpcCodec", JsonRpcCodec),
    ],
)
async def test_jsonrpc_calls_a_method(name, codec):
    server = Server()
    server.method(Method("sum", list[int], int))(lambda numbers, request: sum(numbers))
    async with server.listen(codec=codec) as address:
        arguments = "call", address, "[1, 2]", "--codec", name
        assert await run_command(*arguments, "-t", "sum", "--json") == (0, b"3\n", "")
        assert_fails(await run_command(*arguments, "-t", "absent"), 1, "-32601")


async def test_value_from_a_user_defined_codec_is_printed(tmp_path):
    module = "from pipeclient.codecs.resp import RespCodec\nclass Mine(RespCodec): pass"
    (tmp_path / "mine.py").write_text(module)
    async with create_redis_server(tmp_path) as redis:
        arguments = "call", redis.address, "--codec", "mine:Mine"
        result = await run_command(*arguments, stdin=encode_command("MGET", "k"), cwd=tmp_path)
    assert result == (0, b"[null]", "")
