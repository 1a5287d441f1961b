"""A chat room on pushes. Each line that a member types goes to all the others.

python examples/chat.py host 127.0.0.1:7400
python examples/chat.py join 127.0.0.1:7400 NAME
"""

import contextlib
import sys

import trio

import pipeclient
from pipeclient import ErrorCode, Message, RemoteError
from server_stub import Peer, Request, Server

SEND_LINE = 1


def create_server() -> Server:
    def broadcast_line(sender: Peer, line: str) -> None:
        # A push never waits: a member that stops reading is disconnected, and delays no other.
        for peer in server.peers:
            if peer is not sender:
                peer.push(line[:1000].encode())

    def register_member(peer: Peer) -> str:
        name = peer.hello.get("name", "")
        if not name.isalnum():
            raise RemoteError(ErrorCode.UNAUTHORIZED, "a name is letters and digits")
        broadcast_line(peer, f"* {name} joined")
        return name

    def announce_disconnect(peer: Peer) -> None:
        broadcast_line(peer, f"* {peer.state} left")

    server = Server(on_connect=register_member, on_disconnect=announce_disconnect)

    @server.route(SEND_LINE)
    async def handle_line(request: Request) -> None:
        broadcast_line(
            request.peer, f"{request.peer.state}: {request.body.decode(errors='replace')}"
        )

    return server


async def run_server(address: str) -> None:
    async with create_server().listen(address) as bound_address:
        print("listening on", bound_address, flush=True)
        await trio.sleep_forever()


def print_push(push: Message) -> None:
    # Another member's control characters must not reach this terminal.
    print("".join(filter(str.isprintable, push.body.decode(errors="replace"))), flush=True)


async def run_client(address: str, name: str) -> None:
    async with pipeclient.connect(address, hello={"name": name}, on_push=print_push) as client:
        print(f"* you are {name}; end the input to leave", flush=True)
        # Unbuffered, since a thread blocked in sys.stdin's buffer would block the exit.
        with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as stdin:
            while line := await trio.to_thread.run_sync(stdin.readline, abandon_on_cancel=True):
                await client.call(line.rstrip(), type=SEND_LINE)


if __name__ == "__main__":
    try:
        with contextlib.suppress(KeyboardInterrupt):
            match sys.argv[1:]:
                case ["host", address]:
                    trio.run(run_server, address)
                case ["join", address, name]:
                    trio.run(run_client, address, name)
                case _:
                    sys.exit(__doc__)
    except (pipeclient.PipeError, OSError, ValueError) as error:
        sys.exit(str(error))
