"""Counts a process's user-space instructions with callgrind."""

import os
import re
from pathlib import Path

DIRECTORY_VARIABLE = "CALLGRIND_DIRECTORY"
SUMMARY_PATTERN = re.compile(rb"\nsummary: (\d+)")


def create_callgrind_command(directory):
    """Return a command prefix. Its process writes a dump to `directory` at each `getppid`."""
    return (
        *("env", f"{DIRECTORY_VARIABLE}={directory}", "PYTHONHASHSEED=0"),
        *(
            "valgrind",
            "--quiet",
            "--tool=callgrind",
            "--dump-before=getppid",
        ),
        f"--callgrind-out-file={directory}/callgrind.%p",
    )


def pop_instruction_count():
    """Return the number of instructions that this process has run since the previous call."""
    os.getppid()
    (dump_path,) = Path(os.environ[DIRECTORY_VARIABLE]).glob(f"callgrind.{os.getpid()}.*")
    with dump_path.open("rb") as dump:
        header = dump.read(4096)
    dump_path.unlink()
    return int(SUMMARY_PATTERN.search(header)[1])
