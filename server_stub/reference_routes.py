"""The reference server: routes that show each kind of handler."""

import contextlib
import hashlib
import math
import os
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final
from weakref import WeakKeyDictionary

from pipeclient.errors import ErrorCode, MessageTooLarge, RemoteError
from pipeclient.reactor.waiting import sleep

from .files import IdleDescriptors, read_file
from .peer import Peer
from .request import Request
from .server import Server

ECHO: Final = 0
SLEEP: Final = 1
SEQUENCE: Final = 2
SHA256: Final = 3
FAIL: Final = 4
FILE: Final = 5
BROADCAST: Final = 6


def reference(*, files: str | os.PathLike[str] | None = None, **options: Any) -> Server:
    """Return `Server(**options)` with the reference routes. `FILE` serves from `files`."""
    server = Server(**{"reflection": True, **options})
    sequences: WeakKeyDictionary[Peer, int] = WeakKeyDictionary()

    @server.route(ECHO)
    async def echo_body(request: Request) -> bytes:
        return request.body

    @server.route(SLEEP, order="none")
    async def reply_after_delay(request: Request) -> bytes:
        seconds = math.nan
        with contextlib.suppress(ValueError):
            seconds = float(request.body)
        if not seconds >= 0:
            text = f"SLEEP takes a number of seconds, not {request.body[:40]!r}"
            raise RemoteError(ErrorCode.BAD_REQUEST, text)
        await sleep(request.session.reactor, seconds)
        return request.body

    @server.route(SEQUENCE)
    async def count_messages(request: Request) -> bytes:
        count = sequences[request.peer] = sequences.get(request.peer, 0) + 1
        return b"%d" % count

    @server.route(SHA256)
    def compute_digest(request: Request) -> bytes:
        return hashlib.sha256(request.body).digest()

    @server.route(FAIL)
    async def raise_error(request: Request) -> bytes:
        raise RemoteError(1000, request.body.decode(errors="replace"))

    @server.route(BROADCAST)
    async def broadcast_body(request: Request) -> None:
        for peer in server.peers:
            with contextlib.suppress(MessageTooLarge):  # One client's low limit is its own loss.
                peer.push(request.body, type=BROADCAST)

    if files is not None:
        root = Path(files).resolve()
        if not root.is_dir():
            raise ValueError(f"{os.fspath(files)!r} is not a directory")
        idle: IdleDescriptors = OrderedDict()

        @server.route(FILE)
        def stream_file(request: Request) -> Iterator[bytes]:
            yield from read_file(root, request.body, request.session.calls.max_body_size, idle)

    return server
