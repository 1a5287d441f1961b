"""The URL-category example, a legacy service over TCP and UDP."""

import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import trio
from raw_peers import receive_exactly

from pipeclient import MessageTooLarge

PATH = Path(__file__).parents[2] / "examples" / "url_categories.py"
example = SimpleNamespace(**runpy.run_path(str(PATH)))


@pytest.mark.parametrize("scheme", ["tcp", "udp"])
async def test_lookups_are_answered_and_the_log_message_arrives(scheme):
    log, lines = trio.open_memory_channel(1)
    urls = ["http://shop.example/1", "https://www.casino.example", "nonsense", "http://["] * 500
    async with example.create_stub_server(log.send_nowait).listen(
        f"{scheme}://127.0.0.1:0"
    ) as address:
        categories = await example.fetch_categories(address, urls)
        assert await lines.receive() == "looked up 2000 URLs"
    assert categories == ["shopping", "gambling", "unknown", "invalid"] * 500


async def test_frame_may_have_65535_bytes_and_no_more():
    longest_url = "http://news.example/".ljust(65_535 - 7, "a")
    async with example.create_stub_server(len).listen() as address:
        assert await example.fetch_categories(address, [longest_url]) == ["news"]
        with pytest.raises(MessageTooLarge, match="65535"):
            await example.fetch_categories(address, [longest_url + "a"])


async def test_stub_server_uses_the_legacy_wire_format():
    lines = []
    async with (
        example.create_stub_server(lines.append).listen() as address,
        await trio.open_tcp_stream("127.0.0.1", int(address.rpartition(":")[2])) as stream,
    ):
        await stream.send_all(b"\0\x09\xae\0\0\0\x05hi" + b"\0\x15\xaf\0\0\0\x06//news.example")
        assert await receive_exactly(stream, 11) == b"\0\x0b\xaf\0\0\0\x06news"
    assert lines == ["hi"]


def test_script_queries_its_stub_server_over_both_transports():
    output = subprocess.check_output([sys.executable, PATH], text=True)
    assert output.count("https://www.news.example/today news\n") == 2
    assert output.count("server log: looked up 2 URLs\n") == 2
