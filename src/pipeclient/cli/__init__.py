"""The `pipeclient` command. It needs the `cli` extra."""

import signal
import sys
from importlib.util import find_spec

lazy from .commands import run_command

_LIBRARIES = ("click", "rich")


def main() -> None:
    """Run the command in `sys.argv`, and exit."""
    # The default SIGINT action prints no traceback, interrupts blocked I/O and stops a shell loop.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if not all(map(find_spec, _LIBRARIES)):
        install = f"{sys.executable} -m pip install {' '.join(_LIBRARIES)}"
        sys.exit(f"pipeclient: the command needs the libraries of the 'cli' extra: {install}")
    sys.exit(run_command())
