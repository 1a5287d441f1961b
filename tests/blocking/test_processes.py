"""Tests in subprocesses: Ctrl-C, fork, exit, and the web examples."""

import json
import os
import re
import signal
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import backends
import pytest
from scripts import PROCESS_TIMEOUT, posix_only, run_script, start_script, wait_for_records

service = backends.service
EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_blocking_client_imports_no_event_loop(service):
    source = """
        import pipeclient
        assert "pipeclient.blocking" not in sys.modules and not hasattr(pipeclient, "other")
        with pipeclient.blocking.Client([ADDRESS]) as client:
            client.call_future(b"").result()
            client.call_many([b""])
            client.submit(b"", repr)
            with client.stream(b"1", type=COUNT) as items, client.map([b""]) as results:
                assert list(items) and list(results)
        assert not {"trio", "asyncio"} & set(sys.modules)
    """
    run_script(service, source, prelude="")


def test_the_asyncio_client_does_not_import_trio(service):
    source = """
        async def main():
            async with pipeclient.aio.Client([ADDRESS]) as client:
                await client.call_many([b""])
                await client.submit(b"", repr)
                async with client.map([b""]) as results:
                    assert [pair async for pair in results]

        asyncio.run(main())
        assert "trio" not in sys.modules
    """
    run_script(service, source)


@posix_only
def test_ctrl_c_cancels_a_blocked_call_and_the_client_stays_usable(service):
    source = """
        with pipeclient.blocking.Client(ADDRESS, timeout=None) as client:
            try:
                client.call(b"", type=HOLD)
            except KeyboardInterrupt:
                assert client.statistics().in_flight == 0
            assert client.call(b"after").body == b"after"
    """
    with start_script(service, source) as process:
        assert service.handler_started.acquire(timeout=PROCESS_TIMEOUT)
        process.send_signal(signal.SIGINT)
    assert service.handler_finished.acquire(timeout=PROCESS_TIMEOUT)


@posix_only
def test_interrupts_at_any_time_never_mismatch_replies(service):
    source = """
        def raise_interrupt(*_):
            raise KeyboardInterrupt

        def call_forever(body):  # On CPython 3.14, a loop inside a `try` can leak the interrupt.
            while True:
                assert client.call(body).body == body

        signal.signal(signal.SIGALRM, raise_interrupt)
        with pipeclient.blocking.Client(ADDRESS) as client:
            for iteration in range(400):
                try:
                    signal.setitimer(signal.ITIMER_REAL, (1 + iteration) * 1e-6)
                    call_forever(b"%d" % iteration)
                except KeyboardInterrupt:
                    assert client.call(b"next").body == b"next"
            assert client.statistics().in_flight == 0
    """
    run_script(service, source)


@posix_only
def test_a_fork_with_requests_in_flight_gives_the_child_its_own_connection(service):
    source = """
        client = pipeclient.blocking.Client(ADDRESS)
        assert client.call(b"", type=SEQUENCE).body == b"1"
        pending_future = client.call_future(b"", type=HOLD)
        slow_id = client.send(b"0.1", type=SLEEP)
        futures = [client.call_future(b"%d" % number) for number in range(200)]
        if not os.fork():
            gc.collect()
            assert client.call(b"", type=SEQUENCE).body == b"1"
            assert isinstance(pending_future.exception(), pipeclient.ClientClosed)
            try:
                client.receive(slow_id)
            except pipeclient.UnknownRequest:
                sys.exit()
            sys.exit("the child received its parent's request")
        assert os.wait()[1] == 0
        assert [int(future.result().body) for future in futures] == list(range(200))
        assert client.receive(slow_id).body == b"0.1"
        assert client.call(b"", type=SEQUENCE).body == b"2"
        assert pending_future.cancel()
    """
    run_script(service, source)


@posix_only
def test_a_child_forked_inside_a_loop_runs_callbacks_on_its_own(service):
    source = """
        client = pipeclient.aio.Client(
            ADDRESS, on_connect=lambda handle: handle.call(b"", type=SEQUENCE)
        )

        async def check_count():
            assert (await client.call(b"", type=SEQUENCE)).body == b"2"

        async def main():
            await check_count()
            child = multiprocessing.get_context("fork").Process(
                target=lambda: asyncio.run(check_count())
            )
            child.start()
            child.join()
            assert child.exitcode == 0

        asyncio.run(main())
    """
    run_script(service, source)


@posix_only
def test_multiprocessing_children_deliver_their_one_way_messages(service):
    source = """
        client = pipeclient.blocking.Client(ADDRESS, lazy=True)
        client.wait_connected()
        child = multiprocessing.get_context("fork").Process(
            target=lambda: client.notify(b"child", type=RECORD)
        )
        child.start()
        child.join()
    """
    run_script(service, source)
    assert wait_for_records(service, 1) == [b"child"]


def test_a_script_that_never_closes_exits_with_its_one_way_messages_sent(service):
    source = """
        client = pipeclient.blocking.Client(ADDRESS, timeout=None)
        threading.Thread(target=lambda: client.call(b"", type=HOLD), daemon=True).start()
        for number in range(500):
            client.notify(b"%d" % number, type=RECORD)
    """
    run_script(service, source)
    assert wait_for_records(service, 500) == [b"%d" % number for number in range(500)]


def test_unreferenced_client_whose_callback_has_no_loop_does_not_block_exit(service):
    source = """
        import time

        async def main():
            client = pipeclient.aio.Client(ADDRESS, timeout=60)
            await client.submit(b"0.05", print, type=SLEEP)

        asyncio.run(main())
        time.sleep(0.2)
    """
    with start_script(service, source) as process:
        process.wait(15)


def test_an_asyncio_script_that_never_closes_exits_with_its_one_way_messages_sent(service):
    source = """
        client = pipeclient.aio.Client(ADDRESS)
        asyncio.run(client.notify(b"first", type=RECORD))
        asyncio.run(client.submit(b"0.05", print, type=SLEEP))
        asyncio.run(client.notify(b"second", type=RECORD))
    """
    run_script(service, source)
    assert wait_for_records(service, 2) == [b"first", b"second"]


@posix_only
@pytest.mark.parametrize(
    "command",
    [
        "gunicorn --preload --workers 2 --threads 4 --no-control-socket --bind 127.0.0.1:0"
        " flask_app:app",
        "uvicorn --host 127.0.0.1 --port 0 --no-access-log fastapi_app:app",
    ],
    ids=["flask", "fastapi"],
)
def test_web_example_answers_each_request_and_stops_cleanly(service, command):
    environment = {**os.environ, "BACKEND": service.address}
    proxyless_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen(
        [sys.executable, "-m", *command.split()],
        cwd=EXAMPLES,
        env=environment,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            url = next(m[0] for line in process.stderr if (m := re.search(r"http://[\d.:]+", line)))

            def fetch_echo(word):
                with proxyless_opener.open(
                    f"{url}/echo/{word}", timeout=PROCESS_TIMEOUT
                ) as response:
                    return json.load(response)["echo"]

            words = [f"word{number}" for number in range(100)]
            with ThreadPoolExecutor(8) as executor:
                assert list(executor.map(fetch_echo, words)) == words
        finally:
            process.terminate()
        assert "Traceback" not in process.communicate(timeout=PROCESS_TIMEOUT)[1]
