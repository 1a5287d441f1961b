import hashlib
import json
import os
import re
import shutil
import signal
import socket
import sys
import sysconfig

import pytest
import trio
from cli_processes import (
    COMMAND,
    CommandResult,
    assert_fails,
    posix_only,
    read_all,
    run_command,
    run_in_terminal,
    start_command,
)
from processes import require_program

import server_stub
from pipeclient import Message, RemoteError
from pipeclient.cli.latencies import LatencyHistogram
from pipeclient.layouts import MODBUS_TCP
from server_stub import FAIL, FILE, SHA256, SLEEP

HEX, ENDLESS, BYTES, HANG, DESCRIBE = (str(type) for type in range(100, 105))
CONTROL_SEQUENCES = "\x1b]0;title\x07\x1b[2J\r\x9b\u202e".encode() + b"\xff\x00"


@pytest.fixture
def hang_started():
    """Set once a request has reached the HANG route."""
    return trio.Event()


@pytest.fixture
def server(tmp_path, hang_started):
    server = server_stub.reference(files=tmp_path)

    @server.route(int(HEX))
    async def decode_hex(request):
        try:
            return bytes.fromhex(request.body.decode())
        except ValueError:
            raise RemoteError(1000, "not hex") from None

    @server.route(int(ENDLESS))
    async def stream_forever(request):
        while True:
            yield b"y\n" * 500

    @server.route(int(BYTES))
    async def stream_single_bytes(request):
        for byte in request.body:
            yield bytes([byte])
        raise RemoteError(1000, "no more")

    @server.route(int(HANG))
    async def block_forever(request):
        hang_started.set()
        await trio.sleep_forever()

    @server.route(int(DESCRIBE))
    async def describe_request(request):
        return json.dumps([request.headers, request.peer.hello]).encode()

    return server


async def test_body_is_the_argument_or_standard_input_and_is_echoed_unchanged(address):
    assert await run_command("call", address, "héllo") == (0, "héllo".encode(), "")
    assert await run_command("call", address, "", stdin=b"unread") == (0, b"", "")
    body = CONTROL_SEQUENCES + os.urandom(2**20)
    assert await run_command("call", address, stdin=body) == (0, body, "")


async def test_headers_and_hello_reach_the_server(address):
    options = ["-H", "a=1=2", "--header", "b=", "--hello", "token=t"]
    result = await run_command("call", address, "-t", DESCRIBE, *options)
    assert json.loads(result.out) == [{"a": "1=2", "b": ""}, {"token": "t"}]


@pytest.mark.parametrize("name", ["MODBUS_TCP", "mine:LAYOUT"])
async def test_layout_is_built_in_or_user_defined(name, tmp_path):
    (tmp_path / "mine.py").write_text("from pipeclient.layouts import MODBUS_TCP as LAYOUT")
    server = server_stub.Server(layout=MODBUS_TCP)
    server.route(0x10)(lambda request: Message(b"unit %d" % request.headers["unit"]))
    script = [shutil.which("pipeclient", path=sysconfig.get_path("scripts"))]
    async with server.listen() as address:
        arguments = "call", address, "--layout", name, "-t", "0x10", "-H", "unit=7"
        assert await run_command(*arguments, command=script, cwd=tmp_path) == (0, b"unit 7", "")


async def test_stream_items_are_concatenated(address, tmp_path):
    content = os.urandom(3_000_000)
    (tmp_path / "f").write_bytes(content)
    assert await run_command("call", address, "f", "-t", FILE, "--stream") == (0, content, "")


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["call", "@", "two\nlines \x1b[2J", "-t", FAIL], 1, r"error 1000: two\nlines \x1b[2J"),
        (["call", "@", "-t", HANG, "--timeout", "1"], 1, "timed out"),
        (["call", "@", "-t", 70_000], 1, "0 to 65535"),
        (["call", "nonsense"], 1, "bad address"),
        (["call"], 2, "ADDRESS"),
        (["call", "@", "--timeout", "nan"], 2, "not a positive number"),
        (["call", "@", "-H", "bare"], 2, "NAME=VALUE"),
        (["call", "@", "--layout", "http"], 2, "modbus-tcp"),
        (["call", "@", "--layout", "absent:X"], 2, "cannot load"),
        (["call", "@", "--layout", "memcached", "-H", "cas=x"], 2, "must be a number"),
        (["call", "@", "body", "--lines"], 2, "neither BODY"),
        (["call", "@", "--lines", "--encoding", "hex"], 2, "not a text encoding"),
        (["call", "@", "--layout", "memcached", "-t", "get"], 2, "--type must be a number"),
        (["call", "@", "--layout", "memcached", "--codec", "resp"], 2, "not both"),
        (["call", "@", "--codec", "http"], 2, "jsonrpc-header"),
        (["call", "@", "--codec", "builtins:object"], 2, "MODULE:NAME of a Codec"),
        (["call", "@", "--compression", "gzip"], 2, "zstd"),
        (["bench", "@", "-t", 70_000], 1, "0 to 65535"),
        (["bench", "@", "body", "--size", 1], 2, "not both"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_failure_prints_one_line(address, arguments, status, text):
    result = await run_command(*(address if word == "@" else word for word in arguments))
    assert_fails(result, status, text)
    assert result.out == b""


async def test_connect_error_names_the_address():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        assert_fails(await run_command("call", address), 1, address)


@pytest.mark.parametrize("options", [[], ["--lines"]])
async def test_unbounded_input_is_rejected_at_the_size_limit(address, options):
    assert_fails(await run_command("call", address, *options, stdin=bytes(17 << 20)), 1, "16 MiB")


async def test_missing_extra_prints_the_install_command():
    program = "import sys; sys.modules['rich'] = None; from pipeclient.cli import main; main()"
    assert_fails(
        await run_command(command=[sys.executable, "-c", program]), 1, "pip install click rich"
    )


async def test_no_arguments_lists_the_commands():
    assert re.search(
        rb"(?s)Usage: pipeclient .* bench .* call .* health .* list ", (await run_command()).out
    )


WORDS = ["naïve", "", " 日本語\u2028\x85\x0c ", "مرحبا", "🙂" * 40_000, "last"]


@pytest.mark.parametrize(
    ("line_ending", "encoding", "options"),
    [
        ("\n", "utf-8", []),
        ("\r\n", "utf-8-sig", []),
        ("\r\n", "utf-16", ["--encoding", "utf-16"]),
    ],
)
async def test_lines_accept_any_line_ending_and_script(address, line_ending, encoding, options):
    text = line_ending.join(WORDS).encode(encoding)
    result = await run_command("call", address, "--lines", "-t", SHA256, *options, stdin=text)
    digests = [hashlib.sha256(word.encode()).digest() + b"\n" for word in WORDS]
    assert result == (0, b"".join(digests), "")


async def test_lines_that_are_not_utf8_pass_unchanged(address):
    text = "café\n".encode("cp1252") + "日本語\n".encode("shift_jis")
    assert await run_command("call", address, "--lines", stdin=text) == (0, text, "")


async def test_lines_are_pipelined_and_printed_in_order(server, address):
    last_received = trio.Event()

    @server.route(200, order="none")
    async def wait_for_last_line(request):
        if request.body == b"c":
            last_received.set()
        await last_received.wait()
        return request.body

    assert (
        await run_command("call", address, "--lines", "-t", 200, stdin=b"a\nb\nc")
    ).out == b"a\nb\nc\n"


async def test_each_reply_or_failure_is_printed_without_waiting_for_more_input(address):
    async with start_command("call", address, "--lines", "-t", HEX) as process:
        for line, reply in [(b"61\n", b"a\n"), (b"62\r\n", b"b\n")]:
            await process.stdin.send_all(line)
            assert await process.stdout.receive_some() == reply
        await process.stdin.send_all(b"63\nzz\n64\n")
        out, err = await read_all(process.stdout), await read_all(process.stderr)
        assert_fails(
            CommandResult(await process.wait(), out, err.decode()), 1, "line 4: error 1000"
        )
        assert out == b"c\n"


async def test_input_is_paused_while_standard_output_is_not_read(address):
    async with start_command("call", address, "--lines") as process:
        for _ in range(200):
            with trio.move_on_after(1) as stalled:
                await process.stdin.send_all((b"x" * 999 + b"\n") * 100)
            if stalled.cancelled_caught:
                break
        assert stalled.cancelled_caught


@posix_only
@pytest.mark.parametrize(
    "pipeline",
    [f'"$@" y --stream -t {ENDLESS} | head -1', 'yes | "$@" --lines | head -1'],
    ids=["stream", "lines"],
)
async def test_broken_pipe_exits_silently(address, pipeline):
    shell = [require_program("bash", "bash"), "-c", pipeline, "bash", *COMMAND]
    assert await run_command("call", address, command=shell) == (0, b"y\n", "")


@posix_only
@pytest.mark.parametrize("mode", [[], ["--lines"]])
async def test_closed_standard_input_is_reported(address, mode):
    shell = [require_program("bash", "bash"), "-c", '"$@" <&-', "bash", *COMMAND]
    assert_fails(
        await run_command("call", address, *mode, command=shell), 1, "standard input is closed"
    )


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("first", ["call", "--help"])
async def test_full_disk_prints_one_line(address, first):
    with open("/dev/full", "wb") as full_device:
        async with start_command(first, address, "x", stdout=full_device) as process:
            err = await read_all(process.stderr)
            assert_fails(CommandResult(await process.wait(), b"", err.decode()), 1, "No space left")


@posix_only
@pytest.mark.parametrize(
    ("arguments", "status"), [(["call", "--lines"], -signal.SIGINT), (["bench", "-d", 99], 130)]
)
async def test_ctrl_c_exits_silently(address, hang_started, arguments, status):
    # A shell's background job inherits an ignored SIGINT, which the command would respect.
    default_sigint_options = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    async with start_command(*arguments, address, "-t", HANG, **default_sigint_options) as process:
        await process.stdin.send_all(b"x\n")
        await hang_started.wait()
        process.send_signal(signal.SIGINT)
        assert (await read_all(process.stderr), await process.wait()) == (b"", status)


@posix_only
async def test_control_characters_are_escaped_on_a_terminal(address):
    text = "a\tb\n日本語 👩\u200d🔬 "
    terminal_output = text + r"\x1b]0;title\x07\x1b[2J\r\x9b\u202e\xff\x00" + "\n"
    body = (text.encode() + CONTROL_SEQUENCES).hex()
    assert await run_in_terminal("call", address, body, "-t", HEX) == (0, terminal_output)


@posix_only
async def test_terminal_gets_a_streams_items_and_then_its_error_on_a_new_line(address):
    terminal_output = await run_in_terminal("call", address, "語\x9b", "-t", BYTES, "--stream")
    assert terminal_output == (1, "語\\x9b\npipeclient: error 1000: no more\n")


@posix_only
async def test_bench_on_a_terminal_shows_progress_and_restores_the_cursor(address):
    status, terminal_output = await run_in_terminal("bench", address, "-n", 100)
    assert re.search(r"(?s)0%.* replies.*\x1b\[\?25h.*Replies.*100 in .*p99\.9.*█", terminal_output)
    assert status == 0


async def test_bench_in_a_pipe_is_plain_text(address):
    result = await run_command(
        "bench", address, "-d", 0.2, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert re.fullmatch(rb"Replies[ -~\s]*p50[ -~\s]*#[ -~\s]*", result.out)
    assert (result.status, result.err) == (0, "")


async def test_bench_counts_every_request(server, address):
    sizes = []
    server.route(200)(lambda request: sizes.append(len(request.body)))
    result = await run_command("bench", address, "-t", 200, "-n", 500, "--size", 7, "--json")
    report = json.loads(result.out)
    assert sizes == [7] * 500
    assert report["replies"] == sum(row["count"] for row in report["histogram"]) == 500
    assert list(report["latency"].values()) == sorted(report["latency"].values())
    assert (report["errors"], report["unsent"], result.status) == ({}, 0, 0)


async def test_bench_reports_errors_and_fails(address):
    result = await run_command("bench", address, "no", "-t", FAIL, "-n", 10, "--json")
    assert_fails(result, 1, "10 of 10 requests failed; the last: error 1000: no")
    report = json.loads(result.out)
    assert (report["errors"], report["latency"]["p50"]) == ({"1000": 10}, None)


async def test_bench_at_a_fixed_rate_includes_queueing_delay(address):
    bench_arguments = "bench", address, "0.05", "-t", SLEEP, "-c", 1, "--rate", 1000, "--json"
    report = json.loads((await run_command(*bench_arguments, "-n", 5)).out)
    assert report["latency"]["max"] >= 5 * 0.05 - 4 / 1000
    report = json.loads((await run_command(*bench_arguments, "-d", 0.25)).out)
    assert report["replies"] + report["unsent"] == 250
    assert report["replies"] <= 5


async def test_bench_stops_when_the_server_disconnects(server, hang_started, nursery):
    async def serve_until_first_request(task_status):
        with trio.CancelScope() as scope:
            async with server.listen() as address:
                task_status.started(address)
                await hang_started.wait()
                scope.cancel()
                await trio.lowlevel.checkpoint()

    address = await nursery.start(serve_until_first_request)
    assert_fails(await run_command("bench", address, "-t", HANG, "-d", 999), 1, "requests failed")


def test_percentiles_are_within_one_percent():
    latencies = LatencyHistogram()
    for milliseconds in range(1, 1001):
        latencies.add_sample(milliseconds / 1000)
    for percent in (50, 99, 99.9, 100):
        assert 1 <= latencies.get_percentile(percent) / (percent / 100) <= 1.01
