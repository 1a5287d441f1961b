"""Addresses as people write them."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final, NamedTuple
lazy import ipaddress

_SCHEMES: Final = ("tcp", "tls", "udp", "unix")
_HOST_AND_PORT: Final = re.compile(
    r"(?:\[(?P<ipv6>[^\]\s]+)\]|(?P<name>[\w.-]*)):(?P<port>[0-9]+)/?"
)


@dataclass(frozen=True, slots=True)
class Subprocess:
    """An address: the standard input and output of a child process, one for each connection.

    A graceful close closes the child's input and waits for its exit, within the client's
    `timeout`. When the connection has ended, the child's process group is killed.

    Attributes:
        argv: The program and its arguments. No shell is involved.
        env: The child's whole environment; by default, that of this process.
        cwd: Its working directory.
    """

    argv: Sequence[str | os.PathLike[str]]
    env: Mapping[str, str] | None = field(default=None, repr=False, hash=False)
    cwd: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.argv, str | bytes) or not isinstance(self.argv, Sequence):
            raise TypeError(f"argv is a list such as ['ruff', 'server'], not {self.argv!r:.60}")
        if not self.argv:
            raise ValueError("argv is empty: its first item is the program")
        for argument in self.argv:
            if not isinstance(argument, str | bytes | os.PathLike):
                raise TypeError(f"each item of argv must be a str or a path, not {argument!r:.60}")
        object.__setattr__(self, "argv", tuple(map(os.fsdecode, self.argv)))
        if self.env is not None:
            object.__setattr__(self, "env", environment := dict(self.env))
            for name, value in environment.items():
                if not (isinstance(name, str) and isinstance(value, str)):
                    raise TypeError(f"env maps str to str, but its entry {name!r:.60} does not")
        if self.cwd is not None:
            object.__setattr__(self, "cwd", os.fsdecode(self.cwd))


class Address(NamedTuple):
    scheme: str
    host: str  # The path, for a Unix socket; the program, for a subprocess.
    port: int = 0
    command: Subprocess | None = None
    server_name: str | None = None  # What TLS verifies, if `host` is one address of that name.

    def __str__(self) -> str:
        if self.scheme in ("unix", "subprocess"):
            return f"{self.scheme}://{self.host}"
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}"


def parse_address(text: str | Subprocess, *, listening: bool = False) -> Address:
    """Read `host:port`, with or without a scheme, or `unix://path`. No host means loopback."""
    if isinstance(text, Subprocess) and not listening:
        return Address("subprocess", os.fspath(text.argv[0]), command=text)
    if not isinstance(text, str):
        raise TypeError(f"an address is a string such as '127.0.0.1:7400', not {text!r:.80}")
    try:
        return _parse_text(text.strip(), listening)
    except ValueError as error:
        raise ValueError(f"bad address {text!r:.200}: {error}") from None


def _parse_text(text: str, listening: bool) -> Address:
    scheme, rest = text.split("://", 1) if "://" in text else ("tcp", text)
    scheme = scheme.lower()
    if scheme not in _SCHEMES:
        raise ValueError(f"the scheme must be one of {', '.join(_SCHEMES)}")
    if scheme == "unix":
        if not rest or "\0" in rest[1:]:
            raise ValueError("expected a socket's path, as in unix:///run/app.sock")
        return Address(scheme, rest)
    match = _HOST_AND_PORT.fullmatch(rest)
    if match is None:
        raise ValueError("expected host:port, as in 127.0.0.1:7400 or [::1]:7400")
    min_port = 0 if listening else 1
    if len(match["port"]) > 10 or not min_port <= int(match["port"]) <= 65535:
        raise ValueError(f"the port must be from {min_port} to 65535")
    if match["ipv6"]:
        host = str(ipaddress.IPv6Address(match["ipv6"]))
    elif match["name"] or listening:
        # The lower case of a dotted capital I ends in a combining mark, which is no letter.
        host = "\u0130".join(map(str.lower, match["name"].split("\u0130"))) or "127.0.0.1"
    else:
        raise ValueError("the host is missing, as in 127.0.0.1:7400")
    return Address(scheme, host, int(match["port"]))


def validate_tls(scheme: str | None, tls: object) -> None:
    if tls is not None and scheme != "tls":
        raise ValueError("tls= needs a tls:// address: this one would be plain text")
