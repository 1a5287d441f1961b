"""`python -m server_stub`: the reference server as a program."""

import logging
import signal
import sys
from typing import Final

from pipeclient.errors import escape_text

from .arguments import Parser, build_server, build_tls
from .runner import ServerRunner

# On Windows, SIGBREAK is the one that a parent can send to a single child.
_SIGNALS: Final = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, name)
]


def main() -> None:
    parser = Parser()
    arguments = parser.parse_args()
    received_signals: list[int] = []

    def handle_signal(number: int, _: object) -> None:
        received_signals.append(number)
        runner.stop(is_graceful=len(received_signals) == 1)

    def handle_listening(address: str) -> None:
        for number in _SIGNALS:
            signal.signal(number, handle_signal)
        print(f"listening on {address}", flush=True)

    try:
        server, tls = build_server(arguments), build_tls(arguments)
        logging.basicConfig(level=logging.WARNING)  # After `--app`, which may set up its own.
        runner = ServerRunner(server, arguments.address, tls, arguments.backend, handle_listening)
        runner.run()
    except ValueError as error:
        parser.error(str(error))
    except OSError as error:
        sys.exit(f"server_stub: {escape_text(error.strerror or str(error))}")


if __name__ == "__main__":
    main()
