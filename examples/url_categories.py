"""A legacy service, from both ends: it returns a URL's category, over TCP and UDP.

    0        2      3            7
    | length | type |     ID     | body ...      big-endian; the length counts the whole frame

Type 0xAF requests the category of the URL in its body. Type 0xAE is a line for the service's log:
it has ID 0 and gets no reply.

    python examples/url_categories.py        starts a stub server, and queries it over TCP and UDP
    python examples/url_categories.py ADDRESS URL...        queries the server at ADDRESS
"""

import sys
from collections.abc import Callable
from urllib.parse import urlsplit

import trio

import pipeclient
from pipeclient.layouts import Id, Layout, Length, Type
from server_stub import Request, Server

LAYOUT = Layout([Length(2, counts="frame"), Type(1), Id(4)], notify_id=0)
LOOKUP, LOG = 0xAF, 0xAE

CATEGORIES = {"news.example": "news", "shop.example": "shopping", "casino.example": "gambling"}


async def fetch_categories(address: str, urls: list[str]) -> list[str]:
    async with pipeclient.connect(address, layout=LAYOUT, timeout=5) as client:
        # A lookup is idempotent, so it may be sent again if a datagram or the connection is lost.
        replies = await client.call_many(map(str.encode, urls), type=LOOKUP, idempotent=True)
        await client.notify(f"looked up {len(urls)} URLs".encode(), type=LOG)
    return [reply.body.decode() for reply in replies]


def create_stub_server(log: Callable[[str], object]) -> Server:
    server = Server(layout=LAYOUT)

    @server.route(LOOKUP)
    async def look_up_category(request: Request) -> bytes:
        try:
            host = urlsplit(request.body.decode()).hostname or ""
        except ValueError:
            return b"invalid"
        return CATEGORIES.get(host.removeprefix("www."), "unknown").encode()

    @server.route(LOG, one_way=True)
    async def write_log(request: Request) -> None:
        log(request.body.decode(errors="replace"))

    return server


async def print_categories(address: str, *urls: str) -> None:
    for url, category in zip(urls, await fetch_categories(address, list(urls)), strict=True):
        print(url, category)


async def run_demo() -> None:
    server = create_stub_server(lambda line: print("server log:", line))
    for scheme in ("tcp", "udp"):
        async with server.listen(f"{scheme}://127.0.0.1:0") as address:
            print("querying", address)
            await print_categories(
                address, "https://www.news.example/today", "http://other.example/"
            )


if __name__ == "__main__":
    try:
        trio.run(print_categories if sys.argv[1:] else run_demo, *sys.argv[1:])
    except (pipeclient.PipeError, ValueError) as error:
        sys.exit(str(error))
