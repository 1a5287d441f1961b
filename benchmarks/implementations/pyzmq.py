"""pyzmq: a DEALER with a map of IDs, against a blocking ROUTER, its fastest server.

The client reads through `add_reader`, which avoids the future that `zmq.asyncio` creates for each
frame. With `copy`, the ID and the body are one frame; without it, the body is a zero-copy frame.
"""

import asyncio
import itertools
import threading
from contextlib import asynccontextmanager, contextmanager

import zmq

from ..adapter import Adapter
from ..addresses import LOOPBACK

MORE, NO_BLOCK = int(zmq.SNDMORE), int(zmq.NOBLOCK)


def create_socket(socket_type):
    """Return an unbounded socket, and its compiled `send`, which skips the Python wrapper."""
    socket = zmq.Context.instance().socket(socket_type)
    socket.hwm = socket.linger = 0
    return socket, super(zmq.Socket, socket).send


@contextmanager
def serve(copy):
    router, send = create_socket(zmq.ROUTER)
    port, receive = router.bind_to_random_port(f"tcp://{LOOPBACK}"), router.recv

    def run_echo_loop():
        while True:
            send(receive(), MORE)  # the sender
            if copy:
                send(receive())
            else:
                send(receive(), MORE)  # the ID
                send(receive(copy=False), copy=False)

    threading.Thread(target=run_echo_loop, daemon=True).start()
    yield f"{LOOPBACK}:{port}"


@asynccontextmanager
async def connect(address, copy):
    loop, pending_calls, ids = asyncio.get_running_loop(), {}, itertools.count()
    dealer, send = create_socket(zmq.DEALER)
    receive, scheduled_read = dealer.recv, None

    def call(body):
        nonlocal scheduled_read
        request_id = next(ids).to_bytes(8)
        reply = pending_calls[request_id] = loop.create_future()
        if copy:
            send(request_id + body)
        else:
            send(request_id, MORE)
            send(body, copy=False)
        if scheduled_read is None:  # the descriptor is edge-triggered, and a send can clear it
            scheduled_read = loop.call_soon(read_replies)
        return reply

    def read_replies():
        nonlocal scheduled_read
        scheduled_read = None
        try:
            while True:
                frame = receive(NO_BLOCK)
                if copy:
                    pending_calls.pop(frame[:8]).set_result(frame[8:])
                else:
                    pending_calls.pop(frame).set_result(receive())
        except zmq.Again:
            pass

    with dealer:
        dealer.connect(f"tcp://{address}")
        loop.add_reader(dealer.fileno(), read_replies)
        try:
            yield Adapter(call)
        finally:
            loop.remove_reader(dealer.fileno())
