"""`pipeclient call`: one request, one for each line, or an upload; and its reply or stream."""

from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from dataclasses import dataclass, replace

import click
import trio

from ..client.client import Client
from ..client.streams import Stream
from ..errors import PipeError
from ..message import Message, format_type
from ..reactor.trio_backend import open_unwrapping_nursery
from .arguments import Target
from .description import fetch_routes, find_route
from .formats import BodyFormat, JsonFormat, MsgpackFormat, RespFormat, ValueFormat
from .stdio import CHUNK_BYTES, Output, read_body, read_chunks, read_lines
lazy from ..client.duplex import DuplexStream


@dataclass(frozen=True)
class CallConfig:
    """The arguments of the command. `body` is None if standard input has yet to be read."""

    body: bytes | None
    stream: bool
    request_stream: bool
    lines: bool
    as_json: bool
    encoding: str


class LineError(Exception):
    """The failure of one line of standard input."""

    def __init__(self, line_number: int, error: Exception) -> None:
        self.line_number = line_number
        self.error = error


def select_format(target: Target, as_json: bool = False) -> BodyFormat:
    """Return the format for a call that has no description."""
    if target.is_resp:
        return RespFormat(as_json)
    if as_json:
        return JsonFormat()
    return BodyFormat() if target.is_native else ValueFormat()


async def run_call(target: Target, config: CallConfig) -> None:
    with Output() as output:
        async with target.connect() as client:
            body_format = select_format(target, config.as_json)
            if config.as_json and target.is_native:
                config, body_format = await _apply_description(target, client, config)
            await _Call(target, client, config, body_format, output).run()


async def _apply_description(
    target: Target, client: Client, config: CallConfig
) -> tuple[CallConfig, BodyFormat]:
    """Take the codec and the shape of a typed method from the server."""
    route = find_route(await fetch_routes(target, client), target.request.get("type", 0))
    name, schema = format_type(route["type"]), route["request_schema"]
    if route["codec"] not in ("json", "msgpack"):
        raise ValueError(f"type {name} has neither the json nor the msgpack codec: drop --json")
    if config.lines and route["reply_stream"] and not route["request_stream"]:
        raise click.UsageError(f"type {name} streams its reply to one request: drop --lines")
    config = replace(
        config,
        stream=config.stream or route["reply_stream"],
        request_stream=config.request_stream or route["request_stream"],
    )
    if config.body is None and schema == {"type": "null"} and not config.request_stream:
        config = replace(config, body=b"null")
    return config, (JsonFormat if route["codec"] == "json" else MsgpackFormat)(schema)


class _Call:
    def __init__(
        self,
        target: Target,
        client: Client,
        config: CallConfig,
        body_format: BodyFormat,
        output: Output,
    ) -> None:
        self._options = target.request
        self._client = client
        self._config = config
        self._format = body_format
        self._output = output
        self._has_lines = config.lines or body_format.is_text

    async def run(self) -> None:
        config = self._config
        if config.request_stream:
            return await self._upload_input()
        if config.lines:
            return await self._call_for_lines()
        data = await trio.to_thread.run_sync(read_body) if config.body is None else config.body
        body = self._format.encode_request(data)
        if config.stream:
            async with self._client.stream(body, **self._options) as stream:
                await self._print_items(stream)
        else:
            await self._print_replies([await self._client.call(body, **self._options)])

    async def _print_replies(self, replies: Iterable[Message]) -> None:
        """Replies are batched, since each write costs a thread switch."""
        parts, ending = [], b"\n" if self._has_lines else b""
        try:
            for reply in replies:
                parts.append(self._format.format_reply(reply) + ending)
        finally:
            await self._output.write(b"".join(parts))

    async def _print_items(self, stream: Stream) -> None:
        async for first in stream:
            await self._print_replies([first, *stream.pop_available()])

    async def _read_requests(self) -> AsyncGenerator[tuple[int, bytes]]:
        """Yield the number and the body of each line."""
        line_number = 0
        async with aclosing(read_lines(self._config.encoding)) as lines:
            async for line in lines:
                line_number += 1
                if line.strip() or not self._format.is_text:
                    try:
                        body = self._format.encode_request(line)
                    except ValueError as error:
                        raise LineError(line_number, error) from None
                    yield line_number, body

    async def _call_for_lines(self) -> None:
        """Print the replies in the order of the lines, up to the first that fails."""
        async with (
            aclosing(self._read_requests()) as requests,
            self._client.map(
                requests, lambda request: request[1], return_errors=True, **self._options
            ) as results,
        ):
            async for request, outcome in results:
                replies = []
                while isinstance(outcome, Message):
                    replies.append(outcome)
                    if (ready := results.pop_completed()) is None:
                        break
                    request, outcome = ready
                await self._print_replies(replies)
                if isinstance(outcome, Exception):
                    raise LineError(request[0], outcome)

    async def _upload_input(self) -> None:
        opening_body = b"" if self._config.as_json else self._config.body or b""
        async with (
            self._client.open_stream(opening_body, **self._options) as stream,
            open_unwrapping_nursery() as nursery,
        ):
            nursery.start_soon(self._send_items, stream)
            await self._print_items(stream)
            if (reply := await stream.receive_reply()).body:
                await self._print_replies([reply])
            nursery.cancel_scope.cancel()  # The handler may end before the input does.

    async def _send_items(self, stream: DuplexStream) -> None:
        """A failure cancels the call, so its handler never takes partial input as complete."""
        try:
            if self._config.as_json and self._config.body is not None:
                await stream.send(self._format.encode_request(self._config.body))
            elif self._has_lines:
                async with aclosing(self._read_requests()) as requests:
                    async for _, body in requests:
                        await stream.send(body)
            else:
                chunk_size = min(CHUNK_BYTES, stream.call.queue.max_frame // 2)
                async with aclosing(read_chunks(chunk_size)) as chunks:
                    async for chunk in chunks:
                        await stream.send(chunk)
            await stream.send_eof()
        except PipeError:
            if stream.call.result is None:  # Otherwise the reader raises it, after the items.
                raise
