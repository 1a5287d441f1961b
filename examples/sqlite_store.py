"""A key-value store on asyncio, whose handlers use aiosqlite and `asyncio.timeout`.

python examples/sqlite_store.py        starts the server, and queries it with the asyncio client
"""

import asyncio

import aiosqlite

import pipeclient.aio
from pipeclient import RemoteError
from server_stub import Request, Server

PUT, GET, WAIT = range(3)
NOT_FOUND = 1000
WAIT_TIMEOUT = 0.5


def create_server(database: aiosqlite.Connection) -> Server:
    server, changed = Server(), asyncio.Condition()

    async def select_value(key: str) -> bytes | None:
        async with database.execute("SELECT value FROM entries WHERE key = ?", [key]) as cursor:
            row = await cursor.fetchone()
        return None if row is None else row[0]

    @server.route(PUT)
    async def put_value(request: Request) -> None:
        key, _, value = request.body.partition(b"=")
        await database.execute("REPLACE INTO entries VALUES (?, ?)", [key.decode(), value])
        async with changed:
            changed.notify_all()

    @server.route(GET)
    async def get_value(request: Request) -> bytes:
        if (value := await select_value(request.body.decode())) is None:
            raise RemoteError(NOT_FOUND, "no such key")
        return value

    @server.route(WAIT, order="none")  # Unordered, so that it does not block a later PUT.
    async def wait_for_value(request: Request) -> bytes:
        try:
            async with asyncio.timeout(WAIT_TIMEOUT), changed:
                while (value := await select_value(request.body.decode())) is None:
                    await changed.wait()
        except TimeoutError:
            raise RemoteError(NOT_FOUND, f"no such key after {WAIT_TIMEOUT} s") from None
        return value

    return server


async def main() -> None:
    async with aiosqlite.connect(":memory:", isolation_level=None) as database:
        await database.execute("CREATE TABLE entries (key TEXT PRIMARY KEY, value BLOB)")
        async with (
            create_server(database).listen() as address,
            pipeclient.aio.Client(address) as client,
        ):
            request_id = await client.send(b"color", type=WAIT)
            await client.call(b"color=green", type=PUT)
            print("WAIT color:", (await client.receive(request_id)).body.decode())
            print("GET color:", (await client.call(b"color", type=GET)).body.decode())
            try:
                await client.call(b"size", type=WAIT)
            except RemoteError as error:
                print("WAIT size:", error.message)


if __name__ == "__main__":
    asyncio.run(main())
