"""Crawl a directory tree through a server. Each reply's callback requests its subdirectories.

python examples/crawler.py DIRECTORY

No counter tracks the remaining work: `drain` returns once no request or callback is pending.
"""

import json
import os
import secrets
import sys

import trio

import pipeclient
from pipeclient import Client, ErrorCode, Message, PipeError, RemoteError
from server_stub import Peer, Request, Server

LIST, UNREADABLE = 1, 1000


def list_directory(request: Request) -> bytes:
    """Runs on the server's thread pool, since it is a plain function."""
    directories, sizes = [], {}
    try:
        with os.scandir(os.fsdecode(request.body)) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    directories.append(entry.path)
                else:
                    sizes[entry.path] = entry.stat(follow_symlinks=False).st_size
    except OSError as error:
        raise RemoteError(UNREADABLE, error.strerror or "") from None
    return json.dumps([directories, sizes]).encode()


async def crawl_tree(client: Client, root: str) -> tuple[dict[str, int], dict[str, PipeError]]:
    """Return the size of each file, and the error of each directory that could not be listed."""
    sizes: dict[str, int] = {}
    errors: dict[str, PipeError] = {}

    async def request_listing(directory: str) -> None:
        def on_error(error: PipeError) -> None:
            errors[directory] = error

        await client.submit(os.fsencode(directory), on_listing, on_error, type=LIST)

    async def on_listing(reply: Message) -> None:
        directories, file_sizes = json.loads(reply.body)
        sizes.update(file_sizes)
        for directory in directories:
            await request_listing(directory)

    await request_listing(root)
    await client.drain()
    return sizes, errors


async def main(root: str) -> int:
    # This server lists any requested directory, so it accepts only this process.
    token = secrets.token_hex()

    def check_token(peer: Peer) -> None:
        if peer.hello.get("token") != token:
            raise RemoteError(ErrorCode.UNAUTHORIZED)

    server = Server(on_connect=check_token)
    server.route(LIST, order="none")(list_directory)
    async with (
        server.listen() as address,
        pipeclient.connect(address, hello={"token": token}) as client,
    ):
        sizes, errors = await crawl_tree(client, root)
    for directory, error in errors.items():
        print(f"{directory}: {error}", file=sys.stderr)
    print(f"{len(sizes):,} files, {sum(sizes.values()):,} bytes")
    return 1 if errors else 0


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    sys.exit(trio.run(main, sys.argv[1]))
