"""Raises Ctrl-C at chosen lines of a trio program."""

import signal
import sys

import pytest
import trio

# Any Python program may be interrupted between creating a coroutine and awaiting it.
ignore_unawaited_coroutines = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")


def run_traced(program, directories, on_line):
    """Run `program`, and call `on_line(frame, protected)` for each line run in `directories`."""

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(directories):
            return None
        if event == "line":
            on_line(frame, trio.lowlevel.currently_ki_protected())
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        program()
    finally:
        sys.settrace(previous)


def check_interrupt_handling(run_program, target):
    """Raise SIGINT when `run_program` first reaches `target`. Return a failure message or None."""
    fired = []

    def on_location(location):
        if location == target and not fired:
            fired.append(location)
            signal.raise_signal(signal.SIGINT)

    try:
        run_program(on_location)
    except KeyboardInterrupt:
        return None
    except BaseException as error:
        return f"{target}: {error!r}"
    return f"{target}: the interrupt was lost" if fired else None
