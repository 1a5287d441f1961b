"""The arguments that commands share: the address, and the options of connections and requests."""

import math
import pkgutil
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Final, Literal, Self
lazy import ssl

import click

from .. import layouts
from ..client.client import Client
from ..client.options import RequestOptions
from ..errors import format_error
from ..message import MessageType
from ..reactor.address import parse_address
from ..trio_client import ConnectOptions, connect
lazy from ..codecs import Codec, jsonrpc, resp
lazy from ..wire.codec import CodecFactory

# A stateful protocol needs a handshake, which the command cannot perform.
_LAYOUTS: Final = frozendict(item for item in layouts.BY_NAME.items() if not item[1].stateful)
_CODECS: Final[frozendict[str, Callable[[], CodecFactory]]] = frozendict(
    {
        # The command owns its connection, so `--lines` may begin with AUTH or SELECT.
        "resp": lambda: resp.RespCodec(stateful=True),
        "jsonrpc": lambda: jsonrpc.JsonRpcCodec,
        "jsonrpc-header": lambda: jsonrpc.JsonRpcHeaderCodec,
    }
)


@dataclass(frozen=True)
class Target:
    """A server, with the options for connecting to it and for each request."""

    address: str
    connection: ConnectOptions
    request: RequestOptions
    is_resp: bool

    @classmethod
    def from_options(
        cls,
        address: str,
        header: tuple[tuple[str, str], ...],
        hello: tuple[tuple[str, str], ...],
        timeout: float | None,
        compression: Literal["zstd"] | None,
        cert: str | None,
        key: str | None,
        ca: str | None,
        type: MessageType | None = None,
        layout: layouts.Layout | None = None,
        codec: CodecFactory | None = None,
    ) -> Self:
        if layout is not None and codec is not None:
            raise click.UsageError("give --layout or --codec, not both")
        if layout is not None and isinstance(type, str):
            raise click.UsageError(f"--type must be a number under a layout, not {type!r}")
        connection = ConnectOptions(
            layout=layout,
            codec=codec,
            hello=dict(hello) or None,
            compression=compression,
            tls=create_tls_context(address, cert, key, ca),
            wait_for_ready=False,
        )
        request = RequestOptions(headers=dict(header))
        if layout is not None:
            try:
                request["headers"] = {name: parse_integer(value) for name, value in header}
            except ValueError as error:
                raise click.UsageError(f"--header must be a number: {error}") from None
        if type is not None:
            request["type"] = type
        if timeout is not None:
            request["timeout"] = connection["connect_timeout"] = timeout
        is_resp = getattr(codec, "__module__", None) == "pipeclient.codecs.resp"
        return cls(address, connection, request, is_resp)

    @property
    def is_native(self) -> bool:
        return self.connection["layout"] is None and self.connection["codec"] is None

    def connect(self) -> AbstractAsyncContextManager[Client]:
        return connect(self.address, **self.connection)


def create_tls_context(
    address: str, cert: str | None, key: str | None, ca: str | None
) -> ssl.SSLContext | None:
    if cert is None and key is None and ca is None:
        return None
    if parse_address(address).scheme != "tls":
        raise click.UsageError("--cert, --key and --ca need an address that begins with tls://")
    if key is not None and cert is None:
        raise click.UsageError("--key needs --cert")
    try:
        context = ssl.create_default_context(cafile=ca)
    except OSError as error:
        raise click.UsageError(f"--ca {ca} is not a PEM certificate: {error}") from None
    if cert is not None:
        try:
            context.load_cert_chain(cert, key)
        except OSError as error:
            files = f"--cert {cert}" + ("" if key is None else f" with --key {key}")
            text = f"{files} is not a PEM certificate and its private key: {error}"
            raise click.UsageError(text) from None
    return context


def parse_positive_float(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise ValueError(f"{text!r} is not a positive number")


def parse_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f"{name!r} is not a text encoding, such as utf-16 or cp1252") from None
    return name


def parse_integer(text: str) -> int:
    try:
        return int(text, 16 if text.lower().startswith("0x") else 10)
    except ValueError:
        raise ValueError(f"{text!r} is not an integer, such as 16 or 0x10") from None


def parse_message_type(text: str) -> MessageType:
    try:
        return parse_integer(text)
    except ValueError:
        return text


def parse_key_value(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise ValueError("expected NAME=VALUE")
    return name, value


def import_object(name: str) -> Any:
    sys.path.append("")  # An installed script's sys.path omits the working directory.
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:
        raise ValueError(f"cannot load {name}: {format_error(error)}") from None


def parse_codec(name: str) -> CodecFactory:
    if (get_factory := _CODECS.get(name.lower().replace("_", "-"))) is not None:
        return get_factory()
    expected = f"{name!r} is not {', '.join(_CODECS)} or the MODULE:NAME of a Codec"
    if ":" not in name:
        raise ValueError(expected)
    factory: CodecFactory = import_object(name)
    try:
        codec: object = factory()
    except Exception as error:
        raise ValueError(f"{expected}: {format_error(error)}") from None
    if not isinstance(codec, Codec):
        raise ValueError(expected)
    return factory


def parse_layout(name: str) -> layouts.Layout:
    layout = import_object(name) if ":" in name else _LAYOUTS.get(name.lower().replace("_", "-"))
    if not isinstance(layout, layouts.Layout):
        raise ValueError(f"{name!r} is not {', '.join(_LAYOUTS)} or the MODULE:NAME of a Layout")
    return layout


class ParsedParamType(click.ParamType):  # type: ignore[type-arg]
    """An option that `parse` converts. The message of its `ValueError` is the usage error."""

    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


def add_connection_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the required arguments of `Target.from_options` to a command."""
    pair = ParsedParamType("name=value", parse_key_value)
    file = click.Path(exists=True, dir_okay=False)
    decorators = [
        click.argument("address"),
        click.option("-H", "--header", type=pair, multiple=True, help="A header; repeatable."),
        click.option("--hello", type=pair, multiple=True, help="A header for HELLO; repeatable."),
        click.option(
            "--timeout",
            type=ParsedParamType("seconds", parse_positive_float),
            help="For connecting, and for each request.  [default: 10 and 30; none for a stream]",
        ),
        click.option("--compression", type=click.Choice(["zstd"]), help="Compress bodies."),
        click.option("--ca", type=file, help="Trust only these PEM certificates."),
        click.option("--cert", type=file, help="The client's PEM certificate."),
        click.option("--key", type=file, help="The private key, unless --cert contains it."),
    ]
    return _apply_decorators(decorators, command)


def add_target_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add all the arguments of `Target.from_options` to a command."""
    decorators = [
        click.option(
            "-t",
            "--type",
            type=ParsedParamType("type", parse_message_type),
            help="The message type: a name or a number.",
        ),
        add_connection_options,
        click.option(
            "--codec",
            type=ParsedParamType("name", parse_codec),
            help=f"Another protocol: {', '.join(_CODECS)}, or the MODULE:NAME of a Codec.",
        ),
        click.option(
            "--layout",
            type=ParsedParamType("name", parse_layout),
            help=f"Another protocol: {', '.join(_LAYOUTS)}, or the MODULE:NAME of a Layout.",
        ),
    ]
    return _apply_decorators(decorators, command)


def _apply_decorators(decorators: list[Any], command: Callable[..., Any]) -> Callable[..., Any]:
    for decorate in reversed(decorators):
        command = decorate(command)
    return command
