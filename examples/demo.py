"""Pipeline requests over one TCP connection to the reference server, in another process."""

import hashlib
import subprocess
import sys
import time
from pathlib import Path

import trio

import pipeclient
from server_stub import SHA256, SLEEP

ROOT = Path(__file__).resolve().parent.parent


async def receive_out_of_order(client):
    print("1. Replies arrive out of order, and each is received by its ID")
    start_time = time.perf_counter()

    async def receive_reply(request_id):
        reply = await client.receive(request_id)
        elapsed = time.perf_counter() - start_time
        print(f"   ID {reply.id} (sleep {reply.body.decode()} s) received at {elapsed:.2f} s")

    async with trio.open_nursery() as nursery:
        for seconds in (b"0.6", b"0.4", b"0.2"):
            nursery.start_soon(receive_reply, await client.send(seconds, type=SLEEP))


async def hash_files(client):
    print("2. This repository's files, hashed on the server's thread pool")
    paths = [
        path
        for directory in ("src", "server_stub", "tests")
        for path in ROOT.glob(f"{directory}/**/*.py")
    ]
    contents = [path.read_bytes() for path in paths]
    replies = await client.call_many(contents, type=SHA256)
    for path, content, reply in zip(paths, contents, replies, strict=True):
        if reply.body != hashlib.sha256(content).digest():
            raise ValueError(f"the server's digest of {path} differs from the local one")
    print(f"   {len(paths)} files, {sum(map(len, contents)):,} bytes: every digest is correct")


async def compare_rates(client):
    print("3. Echoing 64 bytes")

    async def call_sequentially(bodies):
        return [await client.call(body) for body in bodies]

    rates = []
    for name, call_all, count in [
        ("one at a time", call_sequentially, 5_000),
        ("pipelined", client.call_many, 100_000),
    ]:
        bodies = [b"%64d" % index for index in range(count)]
        start_time = time.perf_counter()
        replies = await call_all(bodies)
        rates.append(count / (time.perf_counter() - start_time))
        if [reply.body for reply in replies] != bodies:
            raise ValueError("a reply does not match its request")
        print(f"   {name:<14}{rates[-1]:>9,.0f} requests/s")
    print(f"   pipelining is {rates[1] / rates[0]:.0f} times as fast")


async def main(address):
    async with pipeclient.connect(address) as client:
        for run_step in (receive_out_of_order, hash_files, compare_rates):
            print()
            await run_step(client)


if __name__ == "__main__":
    command = [sys.executable, "-m", "server_stub", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().removeprefix("listening on ").strip()
            print(f"The reference server is process {server.pid}, on {address}")
            trio.run(main, address)
        finally:
            server.terminate()
