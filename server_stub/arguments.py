"""The server's command line, and the `Server` and TLS context that it describes."""

import argparse
import inspect
import pkgutil
import ssl
from typing import Any, Final, NoReturn

from pipeclient import layouts
from pipeclient.errors import escape_text
from pipeclient.reactor.address import parse_address
from pipeclient.reactor.selection import BACKEND_NAMES

from .reference_routes import reference
from .server import Server
from .testing.fault_option import RULES, add_fault
from .testing.faults import Faults

_LAYOUT_NAMES: Final = ", ".join(layouts.BY_NAME)
_DESCRIPTION: Final = """\
Serve the reference routes, or your own, with faults on request.

The first line of output is "listening on <bound address>". SIGINT or SIGTERM
finishes the accepted work and exits with 0; a second signal does not wait."""
_RULE_LINES: Final = "\n".join(
    f"  {name}{values}\n      {effect}" for name, (values, effect) in RULES.items()
)
_EPILOG: Final = f"""\
reference routes, by message type:
  0 ECHO       the body
  1 SLEEP      the body, after that many seconds
  2 SEQUENCE   how many SEQUENCE messages this connection has sent
  3 SHA256     the body's digest
  4 FAIL       error 1000, with the body as its message
  5 FILE       a stream of the named file under --files
  6 BROADCAST  nothing, after pushing the body to every client

rules for --fault:
{_RULE_LINES}
  A rule matches every request, unless it ends with any of ",type=N" (only that
  message type, or a route named above), ",rate=R" (with probability R, 0 to 1),
  ",times=N" (at most N).

examples:
  %(prog)s 127.0.0.1:0 --fault delay:0.01,0.2 --fault drop,rate=0.1
  %(prog)s --app shop:server --fault disconnect:after,type=7,times=1
  %(prog)s tls://localhost:7443 --cert server.pem --key server.key"""


class Parser(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(
            prog="python -m server_stub",
            description=_DESCRIPTION,
            epilog=_EPILOG,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        add = self.add_argument
        add(
            "address",
            nargs="?",
            default="127.0.0.1:7400",
            help="host:port, or a tcp://, tls://, udp:// or unix:// address; port 0 binds a free "
            "one (default: %(default)s)",
        )
        add("--files", metavar="DIR", help="the directory that the FILE route serves")
        add(
            "--layout",
            metavar="NAME",
            help=f"another protocol's framing: {_LAYOUT_NAMES}, or a Layout's MODULE:NAME",
        )
        add(
            "--app",
            metavar="MODULE:NAME",
            help="your own Server, or a function that returns one, in place of the reference",
        )
        add(
            "--backend",
            choices=BACKEND_NAMES,
            default="trio",
            type=lambda name: name.strip().lower(),
            help="the event loop on which async handlers run (default: %(default)s)",
        )
        add("--fault", metavar="RULE", action="append", help="a rule from below; may be repeated")
        add("--seed", type=int, default=0, help="the random seed for faults (default: 0)")
        add("--cert", metavar="PEM", help="the certificate chain for a tls:// address")
        add("--key", metavar="PEM", help="its private key, unless --cert holds that too")
        add("--client-ca", metavar="PEM", help="require client certificates that this CA signed")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"server_stub: {escape_text(message)}\n")


def build_server(arguments: argparse.Namespace) -> Server:
    faults = Faults(arguments.seed) if arguments.fault else None
    if arguments.app is None:
        layout = _load_layout(arguments.layout)
        server = reference(files=arguments.files, layout=layout, faults=faults)
    elif arguments.files is not None or arguments.layout is not None:
        raise ValueError("--files and --layout are for the reference routes: --app has its own")
    else:
        server = _import_object("--app", arguments.app, Server)
        server = server if faults is None else server.copy_with_config(faults=faults)
    for text in arguments.fault or ():
        assert faults is not None
        try:
            add_fault(faults, text, server.config.routes)
        except ValueError as error:
            raise ValueError(f"--fault {text}: {error}") from None
    return server


def build_tls(arguments: argparse.Namespace) -> ssl.SSLContext | None:
    if parse_address(arguments.address, listening=True).scheme != "tls":
        if arguments.cert or arguments.key or arguments.client_ca:
            raise ValueError("--cert, --key and --client-ca need a tls:// address")
        return None
    if arguments.cert is None:
        raise ValueError("a tls:// address needs --cert")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    loading = f"--cert {arguments.cert}" + (f" with --key {arguments.key}" if arguments.key else "")
    try:
        context.load_cert_chain(arguments.cert, arguments.key)
        if arguments.client_ca is not None:
            loading = f"--client-ca {arguments.client_ca}"
            context.load_verify_locations(arguments.client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except ssl.SSLError as error:
        raise ValueError(f"cannot load {loading}: {error.reason or 'not in PEM format'}") from None
    except OSError as error:
        raise ValueError(f"cannot load {loading}: {error.strerror}") from None
    return context


def _load_layout(name: str | None) -> layouts.Layout | None:
    if name is None:
        return None
    layout = layouts.BY_NAME.get(name.lower().replace("_", "-"))
    if layout is None and ":" not in name:
        raise ValueError(f"--layout {name}: expected {_LAYOUT_NAMES}, or MODULE:NAME")
    return layout or _import_object("--layout", name, layouts.Layout)


def _import_object(option: str, name: str, kind: type) -> Any:
    """Import `name`, which must be an instance of `kind` or a function that returns one."""
    if ":" not in name:
        raise ValueError(f"{option} {name}: expected MODULE:NAME")
    try:
        value = pkgutil.resolve_name(name)
        if callable(value) and not inspect.iscoroutinefunction(value):
            value = value()
    except (Exception, SystemExit) as error:
        raise ValueError(f"{option} {name}: {type(error).__name__}: {error}") from None
    if not isinstance(value, kind):
        raise ValueError(f"{option} {name}: expected a {kind.__name__}, not {value!r:.60}")
    return value
