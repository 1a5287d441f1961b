"""Two protocol endpoints joined by fake transports, on a manual clock with no event loop."""

from dataclasses import dataclass
from math import inf
from operator import attrgetter

from pipeclient import Limits, RequestTimeout
from pipeclient.protocol.connection import Connection, TrafficCounters
from pipeclient.protocol.handshake import Side
from pipeclient.protocol.incoming import IncomingCalls
from pipeclient.protocol.incoming_call import IncomingCall
from pipeclient.protocol.interfaces import SEND_EOF
from pipeclient.protocol.memory import MemoryBudget
from pipeclient.protocol.outgoing import CallCounters, OutgoingCalls
from pipeclient.protocol.retransmission import DatagramCalls
from pipeclient.protocol.send_queue import OutgoingCall, SendQueue
from pipeclient.wire.native import NativeFormat

DEFAULT_LIMITS = Limits()


@dataclass(eq=False)
class FakeTimer:
    deadline: float
    callback: object

    def cancel(self):
        self.deadline = inf


class FakeScheduler:
    def __init__(self):
        self.time = 0.0
        self._timers = []

    def now(self):
        return self.time

    def call_soon(self, callback):
        self.call_at(self.time, callback)

    def call_at(self, deadline, callback):
        self._timers.append(timer := FakeTimer(deadline, callback))
        return timer

    def get_pending_timers(self):
        return [timer for timer in self._timers if timer.deadline < inf]

    def advance_clock(self, seconds=0):
        """Run each callback that is due within `seconds`, at its own deadline."""
        end_time = self.time + seconds
        while due := [timer for timer in self._timers if timer.deadline <= end_time]:
            self._timers.remove(timer := min(due, key=attrgetter("deadline")))
            self.time = max(self.time, timer.deadline)
            timer.callback()
        self.time = end_time


class FakeTransport:
    """Records each write in `writes`, and delivers it to `peer` unless that is None.

    Attributes:
        is_blocked: It pulls nothing, as if its send buffer were full.
    """

    def __init__(self, scheduler, listener, is_datagram):
        self._scheduler, self._listener, self._is_datagram = scheduler, listener, is_datagram
        self._unread = []
        self.writes = []
        self.peer = None
        self.is_blocked = self.is_paused = self.is_closed = self.has_sent_eof = False

    def schedule_flush(self):
        self._scheduler.call_soon(self._write)

    flush = schedule_flush

    def set_reading_paused(self, is_paused):
        self.is_paused = is_paused
        self._scheduler.call_soon(self._read)

    def has_pending_eof(self):
        return b"" in self._unread

    def get_unacknowledged_size(self):
        return 0

    def get_write_progress(self):
        return None

    def close(self, reset=False):
        self.is_closed = True
        self._send_eof()

    def deliver_data(self, data):
        """Empty `data` is EOF."""
        self._unread.append(data)
        self._scheduler.call_soon(self._read)

    def _read(self):
        while self._unread and not (self.is_paused or self.is_closed):
            if not (data := self._unread.pop(0)):
                self._listener.receive_eof()
            elif self._is_datagram:
                self._listener.receive_datagrams([data])
            else:
                self._listener.receive_data(data)

    def _write(self):
        while not (self.is_blocked or self.has_sent_eof) and (
            parts := self._listener.data_to_send()
        ):
            if parts is SEND_EOF:
                self._send_eof()
                self._listener.eof_sent(True)
                return
            for data in parts if self._is_datagram else [b"".join(parts)]:
                self.writes.append(data)
                if self.peer is not None:
                    self.peer.deliver_data(data)

    def _send_eof(self):
        if self.peer is not None and not self.has_sent_eof:
            self.peer.deliver_data(b"")
        self.has_sent_eof = True


class Endpoint:
    """`reported_states` has the connection's state at each call of its `on_change`."""

    def __init__(self, side, scheduler, limits, is_datagram, hello_headers=None):
        self.scheduler, self.limits = scheduler, limits
        self.wire = NativeFormat(is_datagram=is_datagram)
        self.counters = CallCounters() if side is Side.CLIENT else TrafficCounters()
        self.reported_states = []
        self.connection = Connection(
            side,
            self.wire,
            limits,
            scheduler,
            self.counters,
            self._record_state,
            hello_headers,
            frozenset(["signals"]),
        )
        self.transport = FakeTransport(scheduler, self.connection, is_datagram)

    def start(self):
        self.connection.connection_made(self.transport)

    def get_sent_frames(self, kind):
        frames = []
        self.wire.decode_frames(b"".join(self.transport.writes), 2**30, frames)
        return [frame for frame in frames if frame[0] == kind]

    def _record_state(self):
        self.reported_states.append(self.connection.state)


class ClientEndpoint(Endpoint):
    """A `CallListener` and a `RetryListener` that stores each result in its call."""

    cached_time = 0.0

    def open(self):
        table = DatagramCalls if self.wire.capabilities.is_datagram else OutgoingCalls
        self.pushes, self._last_id = [], 0
        self.queue = SendQueue("server", 1, self.limits.max_frame)
        options = self.connection, self.wire, self.scheduler, "server", self.limits, self.counters
        self.calls = table(*options, self, self, self._record_push, lambda: None)
        self.calls.attach_queue(self.queue)
        self.connection.open()

    def send_call(self, body=b"", *, timeout=inf, idempotent=False, one_way=False, stream=None):
        self._last_id += 1
        headers, size = self.wire.prepare_frame(0, None, body)
        id, deadline = 0 if one_way else self._last_id, self.scheduler.time + timeout
        call = OutgoingCall(id, 0, headers, body, size, deadline, idempotent, None, None, 0)
        call.stream = stream
        self.queue.enqueue_call(call)
        self.scheduler.advance_clock()
        return call

    def cancel_call(self, call):
        self.expire_call(call)
        self.calls.cancel_call(call)
        self.scheduler.advance_clock()

    def refresh_time(self):
        return self.scheduler.time

    def complete_call(self, call, result):
        call.result = result

    fail_call = complete_call

    def expire_call(self, call):
        call.result = RequestTimeout("the deadline passed in the queue")

    def record_failed_attempt(self, call):
        return True

    def retry_call(self, call, error):
        return False

    def _record_push(self, push, size):
        self.pushes.append(push)


class ServerEndpoint(Endpoint):
    """A `CallHandler` whose calls stay in `started` and run until a test replies to them."""

    def open(self):
        self.started, self.cancelled, self.is_paused = [], [], False
        limits = self.limits, self.connection.peer_hello, MemoryBudget(self.scheduler, 2**29)
        self.calls = IncomingCalls(
            self.connection, self.wire, self.scheduler, *limits, 10, IncomingCall, self
        )
        self.connection.set_listener(self.calls)
        self.connection.open()

    def send_reply(self, index, result=None):
        call = self.started[index]
        self.calls.complete_call(call, call.body if result is None else result)
        self.scheduler.advance_clock()

    def start_calls(self, calls, rejection=None):
        for call in calls:
            if rejection is None:
                self.started.append(call)
            else:
                self.calls.complete_call(call, rejection, has_run=False)

    def cancel_call(self, call):
        self.cancelled.append(call)

    def remove_call(self, call):
        return False

    def is_ordered_call(self, call):
        return True

    def set_calls_paused(self, is_paused):
        self.is_paused = is_paused

    def convert_exception(self, call, error):
        return error

    def connection_lost(self, error):
        pass

    def calls_changed(self):
        pass


def create_endpoints(client_limits=DEFAULT_LIMITS, server_limits=DEFAULT_LIMITS, is_datagram=False):
    """Return a client, a server and their scheduler, before either has started."""
    scheduler = FakeScheduler()
    client = ClientEndpoint(Side.CLIENT, scheduler, client_limits, is_datagram, {"user": "ann"})
    server = ServerEndpoint(Side.SERVER, scheduler, server_limits, is_datagram)
    client.transport.peer, server.transport.peer = server.transport, client.transport
    return client, server, scheduler


def open_endpoints(has_signals=True, **options):
    """Like `create_endpoints`, after the handshake."""
    client, server, scheduler = create_endpoints(**options)
    for endpoint in (server, client):
        endpoint.start()
        scheduler.advance_clock()
    for endpoint in (server, client):
        if not has_signals:
            connection = endpoint.connection
            connection.peer_hello = connection.peer_hello._replace(extensions=frozenset())
        endpoint.open()
        scheduler.advance_clock()
    return client, server, scheduler
