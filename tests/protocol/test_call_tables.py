"""`OutgoingCalls` and `IncomingCalls`, on the two ends of one connection."""

from types import SimpleNamespace

import pytest
from fake_reactor import open_endpoints
from raw_peers import ERROR, NOT_RUN, REQUEST, pack_frame

from pipeclient import ConnectionLost, ErrorCode, Limits, MessageTooLarge, RequestTimeout
from pipeclient.protocol.connection import State
from pipeclient.protocol.outgoing import CallsState
from pipeclient.protocol.windows import ReceiveWindow
from pipeclient.wire.frames import FLAG_STREAM, INITIAL_WINDOW_BYTES


def test_replies_are_matched_by_id_and_confirm_earlier_one_way_messages():
    client, server, _ = open_endpoints()
    first = client.send_call(b"first")
    client.send_call(one_way=True)
    second = client.send_call(b"second")
    assert client.calls.unconfirmed_count == 1
    server.send_reply(2)
    assert (first.result, second.result.body, client.calls.unconfirmed_count) == (
        None,
        b"second",
        0,
    )
    server.send_reply(0)
    assert first.result.body == b"first"


@pytest.mark.parametrize(
    "limits", [Limits(max_in_flight=2), Limits(max_buffer=250)], ids=["count", "size"]
)
def test_client_keeps_to_the_servers_window(limits):
    client, server, _ = open_endpoints(server_limits=limits)
    calls = [client.send_call(bytes(100)) for _ in range(4)]
    assert [call.attempt_count for call in calls] == [1, 1, 0, 0]
    server.send_reply(1)
    assert [call.attempt_count for call in calls] == [1, 1, 1, 0]


def test_request_past_the_window_is_rejected_as_not_run():
    _, server, scheduler = open_endpoints(server_limits=Limits(max_in_flight=1))
    server.connection.receive_data(pack_frame(REQUEST, 1) + pack_frame(REQUEST, 2))
    scheduler.advance_clock()
    ((_, id, flags, _, code, *_),) = server.get_sent_frames(ERROR)
    assert (id, flags, code, len(server.started)) == (2, NOT_RUN, ErrorCode.OVERLOADED, 1)


def test_one_way_messages_past_the_window_pause_reading():
    client, server, _ = open_endpoints(server_limits=Limits(max_in_flight=2))
    for _ in range(3):
        client.send_call(one_way=True)
    assert (len(server.started), server.transport.is_paused) == (2, True)
    server.send_reply(0)
    server.send_reply(1)
    assert (len(server.started), server.transport.is_paused) == (3, False)


def test_unsent_replies_pause_the_server_until_they_are_written():
    client, server, scheduler = open_endpoints(server_limits=Limits(max_buffer=1000))
    call = client.send_call()
    server.transport.is_blocked = True
    server.send_reply(0, bytes(2000))
    assert (server.is_paused, server.transport.is_paused, call.result) == (True, True, None)
    server.transport.is_blocked = False
    server.transport.flush()
    scheduler.advance_clock()
    assert (server.is_paused, server.transport.is_paused) == (False, False)
    assert call.result.body == bytes(2000)


def test_frames_past_the_peers_max_frame_fail_only_their_calls():
    limits = Limits(max_frame=200)
    client, server, _ = open_endpoints(client_limits=limits, server_limits=limits)
    calls = client.send_call(bytes(200)), client.send_call()
    server.send_reply(0, bytes(200))
    assert [type(call.result) for call in calls] == [MessageTooLarge] * 2
    assert [call.attempt_count for call in calls] == [0, 1]
    assert client.connection.state is State.OPEN


def test_deadlines_fire_on_the_server_in_their_own_order():
    client, server, scheduler = open_endpoints()
    call, _ = client.send_call(b"late", timeout=5), client.send_call(b"early", timeout=2)
    scheduler.advance_clock(4.999)
    assert [each.body for each in server.cancelled] == [b"early"]
    scheduler.advance_clock(0.002)
    assert [each.body for each in server.cancelled] == [b"early", b"late"]
    server.send_reply(0)
    assert isinstance(call.result, RequestTimeout)


def test_time_in_the_queue_counts_against_the_deadline():
    client, server, scheduler = open_endpoints(server_limits=Limits(max_in_flight=1))
    _, expired, _ = [client.send_call(timeout=timeout) for timeout in (10, 1, 5)]
    scheduler.advance_clock(2)
    server.send_reply(0)
    assert (type(expired.result), expired.attempt_count) == (RequestTimeout, 0)
    assert [frame[4] for frame in client.get_sent_frames(REQUEST)] == [10_000, 3000]


def test_cancelled_request_holds_its_slot_until_its_final_frame():
    client, server, _ = open_endpoints(server_limits=Limits(max_in_flight=1))
    cancelled, queued = client.send_call(), client.send_call()
    client.cancel_call(cancelled)
    assert [call.stop_code for call in server.cancelled] == [ErrorCode.CANCELLED]
    assert queued.attempt_count == 0
    server.send_reply(0)
    assert (queued.attempt_count, client.counters.late_replies) == (1, 1)


def test_stream_gets_its_items_and_returns_credit():
    client, server, scheduler = open_endpoints()
    bodies = []
    call = client.send_call(
        stream=SimpleNamespace(
            request_flags=FLAG_STREAM, add_item=lambda item, _: bodies.append(item.body)
        )
    )
    server.calls.open_stream(incoming := server.started[0])
    server.calls.replies.enqueue_frame(server.calls.create_reply_frame(incoming, b"item", True))
    client.calls.grant_credit(call, 500)
    scheduler.advance_clock()
    assert (bodies, call.result) == ([b"item"], None)
    assert incoming.window.credit == INITIAL_WINDOW_BYTES + 500
    server.send_reply(0, b"end")
    assert call.result.body == b"end"


def test_receive_window_grants_credit_in_quarters_and_grows_to_max_buffer():
    window, size = ReceiveWindow(3 * INITIAL_WINDOW_BYTES), INITIAL_WINDOW_BYTES // 8
    assert [window.add_item(size) for _ in range(9)] == [True] * 8 + [False]
    assert window.increase_size() == 0
    assert [window.consume_item(size) for _ in range(8)] == [0, 2 * size] * 4
    assert [window.increase_size() for _ in range(2)] == [2 * INITIAL_WINDOW_BYTES, 0]


def test_goaway_accepts_calls_until_the_fence_and_releases_after_them():
    client, server, scheduler = open_endpoints()
    server.transport.is_blocked = True
    server.calls.start_shutdown()
    accepted = client.send_call(b"accepted")
    server.transport.is_blocked = False
    server.transport.flush()
    scheduler.advance_clock()
    later = client.send_call()
    assert (client.calls.state, len(server.started)) == (CallsState.DRAINING, 1)
    server.send_reply(0)
    assert (accepted.result.body, client.calls.state) == (b"accepted", CallsState.RETIRED)
    assert list(client.queue.calls) == [later]


def test_goaway_without_signals_finishes_accepted_calls_and_requeues_refused_ones():
    client, server, scheduler = open_endpoints(has_signals=False)
    accepted = client.send_call(b"accepted")
    server.transport.is_blocked = True
    server.calls.start_shutdown()
    refused = client.send_call()
    server.transport.is_blocked = False
    server.transport.flush()
    scheduler.advance_clock()
    assert client.calls.state is CallsState.DRAINING
    server.send_reply(0)
    assert (accepted.result.body, client.calls.state) == (b"accepted", CallsState.RETIRED)
    assert (list(client.queue.calls), refused.attempt_count) == ([refused], 0)
    for endpoint in (client, server):
        assert (endpoint.connection.state, endpoint.connection.error) == (State.CLOSED, None)


def test_lost_connection_requeues_only_idempotent_calls_and_spares_one_way_messages():
    client, server, scheduler = open_endpoints()
    plain, idempotent = client.send_call(), client.send_call(idempotent=True)
    client.send_call(one_way=True)
    client.connection.connection_lost(ConnectionResetError())
    scheduler.advance_clock()
    assert (type(plain.result), list(client.queue.calls)) == (ConnectionLost, [idempotent])
    assert [call.stop_code for call in server.started] == [ErrorCode.CANCELLED] * 2 + [0]


@pytest.mark.parametrize(
    ("idempotent", "timeouts_ms"), [(True, [2000, 1800, 1400, 600]), (False, [2000])]
)
def test_only_idempotent_datagrams_are_retransmitted_with_backoff(idempotent, timeouts_ms):
    client, _, scheduler = open_endpoints(is_datagram=True)
    client.transport.peer = None
    client.send_call(timeout=2, idempotent=idempotent)
    scheduler.advance_clock(10)
    assert [frame[4] for frame in client.get_sent_frames(REQUEST)] == pytest.approx(
        timeouts_ms, abs=1
    )


def test_retransmitted_datagram_runs_once_and_its_duplicate_reply_is_counted():
    client, server, scheduler = open_endpoints(is_datagram=True)
    call = client.send_call(b"body", idempotent=True)
    scheduler.advance_clock(0.3)
    server.send_reply(0)
    client.connection.receive_datagrams([server.transport.writes[0], b"invalid"])
    scheduler.advance_clock(10)
    assert (call.result.body, call.attempt_count, len(server.started)) == (b"body", 2, 1)
    assert (client.counters.late_replies, client.counters.invalid_datagram_count) == (1, 1)
