"""picows on aiofastnet: a WebSocket message is an ID and a body. It has no timeouts."""

import asyncio
import itertools
import socket
from contextlib import asynccontextmanager

import picows

from ..adapter import Adapter
from ..addresses import LOOPBACK, get_socket_address
from ..bodies import MIB

BINARY = picows.WSMsgType.BINARY
OPTIONS = {"use_aiofastnet": True, "read_buffer_init_size": 4 * MIB}


class UnboundedListener(picows.WSListener):
    """Ignores backpressure, for which the base class would log a warning."""

    def pause_writing(self):
        pass

    def resume_writing(self):
        pass


def create_sender(transport, cork):
    """With `cork`, the kernel coalesces a loop iteration's frames after the first.

    picows makes one system call for each frame, and has no setting of its own for this.
    """
    if not cork:
        return transport.send
    set_option = transport.underlying_transport.get_extra_info("socket").setsockopt
    call_soon, send, frame_count = asyncio.get_running_loop().call_soon, transport.send, 0

    def end_iteration():
        nonlocal frame_count
        if frame_count > 1:
            set_option(socket.IPPROTO_TCP, socket.TCP_CORK, False)
        frame_count = 0

    def send_corked(message_type, payload):
        nonlocal frame_count
        if not frame_count:
            call_soon(end_iteration)
        elif frame_count == 1:
            set_option(socket.IPPROTO_TCP, socket.TCP_CORK, True)
        frame_count += 1
        send(message_type, payload)

    return send_corked


@asynccontextmanager
async def serve(cork):
    class EchoListener(UnboundedListener):
        def on_ws_connected(self, transport):
            self.send = create_sender(transport, cork)

        def on_ws_frame(self, transport, frame):
            self.send(BINARY, frame.get_payload_as_memoryview())

    server = await picows.ws_create_server(lambda _: EchoListener(), LOOPBACK, 0, **OPTIONS)
    yield get_socket_address(server.sockets[0])


@asynccontextmanager
async def connect(address, cork):
    create_future, pending_calls = asyncio.get_running_loop().create_future, {}
    ids = itertools.count()

    class ReplyListener(UnboundedListener):
        def on_ws_frame(self, transport, frame):
            payload = frame.get_payload_as_memoryview()
            pending_calls.pop(bytes(payload[:8])).set_result(bytes(payload[8:]))

    def call(body):
        request_id = next(ids).to_bytes(8)
        reply = pending_calls[request_id] = create_future()
        send(BINARY, request_id + body)
        return reply

    transport, _ = await picows.ws_connect(ReplyListener, f"ws://{address}/", **OPTIONS)
    send = create_sender(transport, cork)
    yield Adapter(call)
    await asyncio.sleep(0)  # `end_iteration` needs an open socket
    transport.disconnect()
    await transport.wait_disconnected()
