"""The example codec, against mosquitto."""

import sys
from pathlib import Path

import real_servers
import trio

EXAMPLE = Path(__file__).parents[2] / "examples" / "mqtt_publish.py"


async def test_example_receives_what_it_publishes_in_order(tmp_path):
    texts = [*map(str, range(200)), "x" * 20_000]
    async with real_servers.create_mosquitto_server(tmp_path) as broker:
        command = [sys.executable, EXAMPLE, broker.address, "a/b", *texts]
        completed = await trio.run_process(command, capture_stdout=True)
    assert completed.stdout.decode().splitlines() == [f"'a/b': {text!r}" for text in texts]
