"""The handshake, keepalive and closing of a `Connection`."""

import pytest
from fake_reactor import create_endpoints, open_endpoints
from raw_peers import ERROR, HEARTBEAT, NOTIFY, REQUEST, pack_frame, pack_hello

from pipeclient import ConnectionLost, ErrorCode, Limits, ProtocolError, RemoteError
from pipeclient.protocol.connection import LINGER_TIMEOUT, State


def test_handshake_passes_through_each_state_and_exchanges_limits():
    limits = Limits(max_in_flight=3), Limits(max_frame=500)
    client, server, scheduler = create_endpoints(*limits)
    states = [(client.connection.state.name, server.connection.state.name)]
    for step in (server.start, client.start, server.open, client.open):
        step()
        scheduler.advance_clock()
        states.append((client.connection.state.name, server.connection.state.name))
    assert states == [
        ("CONNECTING", "CONNECTING"),
        ("CONNECTING", "HANDSHAKE"),
        ("HANDSHAKE", "READY"),
        ("READY", "OPEN"),
        ("OPEN", "OPEN"),
    ]
    assert server.connection.peer_hello == (
        limits[0],
        {"user": "ann"},
        {"signals"},
    )
    assert client.connection.peer_hello == (limits[1], {}, {"signals"})


@pytest.mark.parametrize("side", ["client", "server"])
def test_hello_and_the_next_frame_survive_every_split_point(side):
    hello = pack_hello(max_in_flight=7)
    data = hello + pack_frame(NOTIFY, body=b"early")
    for index in range(1, len(data)):
        client, server, _ = create_endpoints()
        endpoint = client if side == "client" else server
        endpoint.start()
        endpoint.connection.receive_data(data[:index])
        assert endpoint.reported_states == [State.READY] * (index >= len(hello))
        endpoint.connection.receive_data(data[index:])
        endpoint.open()
        (message,) = client.pushes if side == "client" else server.started
        assert (message.body, endpoint.connection.peer_hello.limits.max_in_flight) == (b"early", 7)
        assert endpoint.counters.bytes_received == len(data)


def test_rejected_handshake_gives_the_client_the_reason():
    client, server, scheduler = create_endpoints()
    server.start()
    client.start()
    scheduler.advance_clock()
    server.connection.reject_handshake(RemoteError(1402), 1402, "pay first")
    scheduler.advance_clock()
    assert (client.connection.error.code, client.connection.error.message) == (1402, "pay first")
    assert client.reported_states == [State.CLOSED]
    assert server.reported_states == [State.READY, State.CLOSED]


def test_other_protocol_gets_an_error_and_is_closed_after_the_linger_timeout():
    _, server, scheduler = create_endpoints()
    server.transport.peer = None
    server.start()
    server.connection.receive_data(b"GET / HTTP/1.1\r\n")
    scheduler.advance_clock(LINGER_TIMEOUT / 2)
    assert [frame[4] for frame in server.get_sent_frames(ERROR)] == [ErrorCode.PROTOCOL]
    assert server.connection.state is State.HALF_CLOSED
    scheduler.advance_clock(LINGER_TIMEOUT / 2)
    assert server.transport.is_closed
    assert "looks like HTTP" in str(server.connection.error)


def test_eof_before_hello_is_an_error():
    client, _, _ = create_endpoints()
    client.start()
    client.connection.receive_eof()
    assert str(client.connection.error) == "the server closed the connection before its HELLO"


@pytest.mark.parametrize("step_count", range(5))
def test_abort_in_any_state_is_reported_once_and_leaves_no_timer(step_count):
    client, server, scheduler = create_endpoints()
    for step in (server.start, client.start, server.open, client.open)[:step_count]:
        step()
        scheduler.advance_clock()
    server.connection.abort(first_error := ConnectionLost("first"))
    server.connection.abort(ConnectionLost("second"))
    client.connection.abort(None)
    scheduler.advance_clock()
    assert (server.connection.error, server.reported_states.count(State.CLOSED)) == (first_error, 1)
    assert scheduler.get_pending_timers() == []


def test_heartbeats_follow_the_peers_idle_timeout():
    client, server, scheduler = open_endpoints(
        client_limits=Limits(idle_timeout=0), server_limits=Limits(idle_timeout=9)
    )
    scheduler.advance_clock(30)
    assert [len(each.get_sent_frames(HEARTBEAT)) for each in (client, server)] == [10, 0]
    assert server.connection.state is State.OPEN


@pytest.mark.parametrize("pause_seconds", [0, 100])
def test_idle_timeout_counts_only_the_time_spent_reading(pause_seconds):
    client, server, scheduler = open_endpoints(server_limits=Limits(idle_timeout=9))
    client.transport.peer = None
    scheduler.advance_clock(4)
    server.connection.set_reading_paused(True)
    scheduler.advance_clock(pause_seconds)
    server.connection.set_reading_paused(False)
    scheduler.advance_clock(4.99)
    assert server.connection.state is State.OPEN
    scheduler.advance_clock(0.02)
    assert "sent nothing for 9 s" in str(server.connection.error)


def test_blocked_loop_reads_before_it_reports_an_idle_timeout():
    _, server, scheduler = open_endpoints(server_limits=Limits(idle_timeout=9))
    scheduler.time += 50
    scheduler.advance_clock(1)
    assert server.connection.state is State.OPEN


def test_close_passes_through_each_state():
    client, _, _ = open_endpoints()
    client.calls.close(5)
    states = [client.connection.state]
    for step in (*[client.connection.data_to_send] * 2, client.connection.receive_eof):
        step()
        states.append(client.connection.state)
    assert states == [State.CLOSING, State.LAST_FRAME, State.HALF_CLOSED, State.CLOSED]


@pytest.mark.parametrize("peer_action", ["answers", "is silent", "closed first"])
def test_only_an_eof_that_answers_goaway_confirms_one_way_messages(peer_action):
    client, server, scheduler = open_endpoints()
    client.send_call(one_way=True)
    if peer_action != "answers":
        server.transport.peer = None
    client.calls.close(5)
    if peer_action == "closed first":
        client.transport.deliver_data(b"")
    scheduler.advance_clock(5)
    assert client.connection.state is State.CLOSED
    assert client.connection.is_close_confirmed == (peer_action == "answers")
    assert client.calls.unconfirmed_count == (peer_action != "answers")


def test_frames_before_an_invalid_one_are_handled():
    client, server, scheduler = open_endpoints()
    server.connection.receive_data(pack_frame(NOTIFY, body=b"valid") + pack_frame(REQUEST, 0))
    scheduler.advance_clock()
    assert [call.body for call in server.started] == [b"valid"]
    assert isinstance(server.connection.error, ProtocolError)
    assert client.connection.error.__cause__.code == ErrorCode.PROTOCOL


def test_eof_inside_a_frame_is_an_error():
    _, server, _ = open_endpoints()
    server.connection.receive_data(pack_frame(REQUEST, 1, b"body")[:-1])
    server.connection.receive_eof()
    assert "in the middle of a frame" in str(server.connection.error)
    assert server.started == []


def test_replies_are_still_read_after_a_write_failure():
    client, server, scheduler = open_endpoints()
    answered, unanswered = client.send_call(b"answered"), client.send_call()
    client.connection.write_failed(cause := BrokenPipeError())
    server.send_reply(0)
    assert (answered.result.body, unanswered.result) == (b"answered", None)
    scheduler.advance_clock(LINGER_TIMEOUT)
    assert (type(unanswered.result), client.connection.error.__cause__) == (ConnectionLost, cause)
