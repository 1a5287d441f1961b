"""The commands, and the mapping of their results to exit statuses."""

import json
import logging
import os
import sys
from typing import Any, Final

import click
import trio

from ..errors import PipeError, escape_text
from ..message import HEALTH_TYPE
from .arguments import (
    ParsedParamType,
    Target,
    add_connection_options,
    add_target_options,
    parse_encoding,
    parse_positive_float,
)
from .bench import BenchmarkConfig, BenchmarkRun
from .call import CallConfig, LineError, run_call, select_format
from .description import fetch_routes
from .failures import format_failure
from .stdio import MAX_BODY_BYTES, Output, discard_output, read_body
lazy from . import listing, report  # So that `call` does not import rich.

# A shell reports 128 plus the signal number for a process that a signal terminated.
_EXIT_SIGINT: Final = 130
_EXIT_SIGPIPE: Final = 141
_MAX_ERROR_LENGTH: Final = 2**17  # Enough for an error's details.


class _CommandGroup(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            discard_output()
            return _EXIT_SIGPIPE


@click.group(cls=_CommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="pipeclient")
def commands() -> None:
    """Call, inspect or measure a server.

    An ADDRESS is host:port, or begins with tcp://, tls://, udp:// or unix://.
    """


@commands.command()
@add_target_options
@click.argument("body", required=False)
@click.option("--stream", is_flag=True, help="Print the items of a streamed reply as they come.")
@click.option("--request-stream", is_flag=True, help="Upload standard input as a stream of items.")
@click.option("--json", "as_json", is_flag=True, help="JSON in and out, for a typed method.")
@click.option("--lines", is_flag=True, help="Pipeline a request for each line of standard input.")
@click.option(
    "--encoding",
    type=ParsedParamType("name", parse_encoding),
    help="Convert --lines input from this encoding to UTF-8.",
)
def call(
    body: str | None,
    stream: bool,
    request_stream: bool,
    as_json: bool,
    lines: bool,
    encoding: str | None,
    **options: Any,
) -> None:
    """Send BODY, or standard input, and print the reply.

    A pipe or a file gets the exact bytes. On a terminal, control characters are escaped.
    """
    target = Target.from_options(**options)
    if lines and (stream or body is not None) and not request_stream:
        raise click.UsageError("--lines reads standard input, and takes neither BODY nor --stream")
    if encoding and not lines:
        raise click.UsageError("--encoding is for --lines; any other body is sent as it is")
    content = None if body is None else os.fsencode(body)
    if content is None and not (lines or request_stream or as_json):
        content = read_body()
    config = CallConfig(content, stream, request_stream, lines, as_json, encoding or "utf-8-sig")
    try:
        trio.run(run_call, target, config)
    except (PipeError, LineError) as error:
        raise click.ClickException(format_failure(error, target)) from None


@commands.command()
@add_connection_options
def health(**options: Any) -> int:
    """Exit with status 0 only if the server is serving."""
    target = Target.from_options(type=HEALTH_TYPE, **options)

    async def fetch_status() -> bytes:
        async with target.connect() as client:
            return (await client.call(b"", **target.request)).body

    status = trio.run(fetch_status)
    with Output() as output:
        output.write_blocking(status + b"\n")
    return 0 if status == b"serving" else 1


@commands.command("list")
@add_connection_options
@click.option("--json", "as_json", is_flag=True, help="Print the description, with its schemas.")
def list_routes(as_json: bool, **options: Any) -> None:
    """Print the routes of a server that has reflection."""
    routes = trio.run(fetch_routes, Target.from_options(**options))
    with Output() as output:
        if as_json:
            output.write_blocking(json.dumps({"routes": routes}).encode() + b"\n")
        else:
            output.write_blocking(listing.render_routes(routes))


@commands.command()
@add_target_options
@click.argument("body", required=False)
@click.option(
    "-s",
    "--size",
    type=click.IntRange(0, MAX_BODY_BYTES),
    metavar="BYTES",
    help="Send this many random bytes in place of BODY.  [default: 64]",
)
@click.option(
    "-c",
    "--concurrency",
    type=click.IntRange(1, 100_000),
    metavar="N",
    default=64,
    show_default=True,
    help="The maximum number of requests in flight.",
)
@click.option(
    "-d",
    "--duration",
    type=ParsedParamType("seconds", parse_positive_float),
    help="The run's duration.  [default: 5, without --requests]",
)
@click.option("-n", "--requests", type=click.IntRange(1), metavar="N", help="The request count.")
@click.option(
    "-r",
    "--rate",
    type=ParsedParamType("n", parse_positive_float),
    help="Requests per second. Latency is measured from the scheduled time.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def bench(
    body: str | None,
    size: int | None,
    concurrency: int,
    duration: float | None,
    requests: int | None,
    rate: float | None,
    as_json: bool,
    **options: Any,
) -> int:
    """Measure rate, errors and latency on one connection.

    Each request carries BODY ("-" for standard input), or --size random bytes.
    """
    target = Target.from_options(**options)
    if body is None:
        content = os.urandom(64 if size is None else size)
    elif size is None:
        content = read_body() if body == "-" else os.fsencode(body)
    else:
        raise click.UsageError("give BODY or --size, not both")
    if body is None and target.is_resp:
        raise click.UsageError('--codec resp needs a command as BODY, such as "GET key"')
    content = select_format(target).encode_request(content)
    duration = duration or (None if requests else 5)
    run = BenchmarkRun(target, BenchmarkConfig(content, concurrency, duration, requests, rate))
    trio.run(run.measure, report.show_progress)
    (report.print_json if as_json else report.print_tables)(run)
    if run.interrupted:
        return _EXIT_SIGINT
    if run.last_error is not None:
        failed = f"{run.errors.total():,} of {run.completed_count:,} requests failed"
        raise click.ClickException(f"{failed}; the last: {format_failure(run.last_error, target)}")
    return 0


def run_command() -> int:
    """Run the command line, and return the exit status."""
    # Without a handler, logging would print the client's warnings next to the error message.
    logging.getLogger("pipeclient").addHandler(logging.NullHandler())
    try:
        arguments = sys.argv[1:] or ["--help"]
        return commands.main(arguments, "pipeclient", standalone_mode=False) or 0
    except click.ClickException as error:
        reason, status = error.format_message(), error.exit_code
    except (PipeError, OSError, ValueError, ImportError) as error:
        discard_output()
        reason, status = format_failure(error), 1
    click.echo(f"pipeclient: {escape_text(reason, _MAX_ERROR_LENGTH)}", err=True)
    return status
