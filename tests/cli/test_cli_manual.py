"""The shell sessions of docs/cli.md print what the page shows."""

import os
import re
import sysconfig
from pathlib import Path

import pytest
from cli_processes import posix_only, run_command
from processes import require_program
from real_servers import create_redis_server

import server_stub

MANUAL = (Path(__file__).parents[2] / "docs/cli.md").read_text(encoding="utf-8")
SESSIONS = re.findall(r"(?s)```console\n(.*?)```", MANUAL)


@posix_only
@pytest.mark.parametrize("session", SESSIONS, ids=range(len(SESSIONS)))
async def test_session_prints_the_documented_output(session, tmp_path):
    (tmp_path / "notes.txt").write_text("first\nsecond\n")
    program = {}
    exec(re.search(r"(?s)```python\n(.*?)```", MANUAL)[1], program)
    async with (
        server_stub.reference(files=tmp_path).listen() as reference_address,
        program["server"].listen() as ledger_address,
    ):
        session = session.replace("127.0.0.1:7400", reference_address)
        session = session.replace("127.0.0.1:7401", ledger_address)
        if "127.0.0.1:6379" in session:
            async with create_redis_server(tmp_path) as redis:
                await assert_session_output(
                    session.replace("127.0.0.1:6379", redis.address), tmp_path
                )
        else:
            await assert_session_output(session, tmp_path)


async def assert_session_output(session, directory):
    examples = re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", session)
    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    assert examples
    for line, expected in examples:
        shell = [require_program("bash", "bash"), "-c"]
        result = await run_command(
            line, command=shell, cwd=directory, env=os.environ | {"PATH": path}
        )
        if " bench " in line:  # Its measurements vary between runs.
            assert (result.status, result.err) == (0, "")
        else:
            assert (result.out.decode() + result.err).splitlines() == expected.splitlines()
