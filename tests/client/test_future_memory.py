"""The replies that the blocking client holds for futures."""

import gc
import threading
import weakref

import server_stub
from pipeclient import Limits, blocking


def test_slow_done_callback_bounds_the_replies_held():
    server, handled, backlogs = server_stub.Server(), [], []
    are_callbacks_added = threading.Event()

    @server.route(0)
    def get_page(request):
        are_callbacks_added.wait()
        handled.append(request.id)
        return bytes(10_000)

    def record_backlog(_):
        client.call(b"", type=1)  # A round trip is slower than a pipelined request.
        backlogs.append(len(handled) - len(backlogs))

    server.route(1)(lambda request: b"")
    limits = Limits(max_buffer=200_000)
    with server_stub.Stub(server) as stub, blocking.Client(stub.address, limits=limits) as client:
        for index in range(300):
            client.call_future(b"").add_done_callback(record_backlog)
            if index == 10:
                are_callbacks_added.set()
    assert len(backlogs) == 300
    assert max(backlogs) < 100


def test_dropped_future_is_released_without_garbage_collection():
    with server_stub.Stub() as stub, blocking.Client(stub.address) as client:
        gc.disable()
        try:
            future = client.call_future(b"")
            future.result()
            client.call(b"")
            reference = weakref.ref(future)
            del future
            assert reference() is None
        finally:
            gc.enable()
