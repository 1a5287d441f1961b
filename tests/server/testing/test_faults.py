"""Each rule of `Faults`, as a client sees it."""

import ssl
import threading

import pytest
import trio
import trustme
from clients import collect_stream, open_test_client
from raw_peers import REPLY, REQUEST, open_raw_client, open_raw_socket, pack_frame

import pipeclient
from pipeclient import (
    ConnectFailed,
    ConnectionLost,
    ErrorCode,
    Limits,
    Message,
    RemoteError,
    RequestTimeout,
)
from pipeclient.layouts import Id, Layout, Length, Type
from server_stub import ECHO, SLEEP, Faults, in_memory, reference

RECORD, ITEMS, FAILURE = 10, 11, 255
LEGACY = Layout([Length(4, counts="after"), Id(4), Type(1)], notify_id=0)
STREAMS = [("tcp", None), ("tls", None), ("tcp", LEGACY)]
DATAGRAMS = [("udp", None), ("udp", LEGACY)]


def parametrize_transports(transports):
    names = [scheme + ("-layout" if layout else "") for scheme, layout in transports]
    return pytest.mark.parametrize(("scheme", "layout"), transports, ids=names)


@pytest.fixture
def faults():
    return Faults()


@pytest.fixture
def handled_bodies():
    """The bodies for which the RECORD handler has run."""
    return []


@pytest.fixture
def layout():
    return None


@pytest.fixture
def server(faults, handled_bodies, layout):
    def build_error_reply(request, error):
        return Message(error.message.encode(), type=FAILURE)

    server = reference(faults=faults, layout=layout, error_reply=build_error_reply)

    @server.route(RECORD)
    async def record_body(request):
        handled_bodies.append(request.body)
        return request.body

    @server.route(ITEMS)
    async def items(request):
        for byte in request.body:
            yield bytes([byte])
            await trio.sleep(1)

    return server


@pytest.fixture
async def socket_client(server, scheme, layout):
    """A client on a real socket."""
    client_context = server_context = None
    if scheme == "tls":
        authority = trustme.CA()
        client_context, server_context = (
            ssl.create_default_context(),
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
        )
        authority.configure_trust(client_context)
        authority.issue_cert("127.0.0.1").configure_cert(server_context)
    with trio.CancelScope() as scope:
        async with (
            server.listen(f"{scheme}://127.0.0.1:0", tls=server_context) as address,
            pipeclient.connect(address, layout=layout, tls=client_context) as client,
        ):
            yield client
            scope.cancel()


async def get_bodies_in_arrival_order(client, bodies):
    arrived = []
    for body in bodies:
        await client.submit(body, lambda reply: arrived.append(reply.body))
    await client.drain()
    return arrived


async def get_failed_indices(faults, count=200):
    async with open_test_client(reference(faults=faults)) as client:
        results = await client.call_many([b""] * count, return_errors=True)
    return [index for index, result in enumerate(results) if isinstance(result, RemoteError)]


@parametrize_transports(STREAMS + DATAGRAMS)
async def test_delayed_reply_arrives_after_a_later_one(socket_client, faults):
    faults.delay(3600, times=1)
    late_id = await socket_client.send(b"late")
    assert (await socket_client.call(b"prompt")).body == b"prompt"
    assert socket_client.statistics().in_flight == 1
    faults.clear()
    assert (await socket_client.receive(late_id)).body == b"late"


async def test_delays_run_concurrently(client, faults, autojump_clock):
    faults.delay(5)
    bodies = [b"%d" % n for n in range(10)]
    assert await get_bodies_in_arrival_order(client, bodies) == bodies
    assert trio.current_time() == pytest.approx(5)


async def test_range_of_delays_shuffles_replies(client, faults, autojump_clock):
    faults.delay((1, 2))
    bodies = [b"%02d" % n for n in range(16)]  # `submit` starts this many at once.
    arrived = await get_bodies_in_arrival_order(client, bodies)
    assert arrived != bodies == sorted(arrived)
    assert 1 < trio.current_time() <= 2


async def test_delayed_stream_keeps_its_order(client, faults, autojump_clock):
    faults.delay(2.5)
    async with client.stream(b"abcde", type=ITEMS) as items:
        seen = [(item.body, trio.current_time()) async for item in items]
    assert seen == [(b"a", 2.5), (b"b", 2.5), (b"c", 2.5), (b"d", 3), (b"e", 4)]


@pytest.mark.parametrize("layout", [None, LEGACY], ids=["own", "layout"])
async def test_graceful_shutdown_delivers_a_delayed_reply(server, faults, layout, nursery):
    async def serve(task_status):
        async with server.listen() as address:
            task_status.started(address)
            await stop_event.wait()

    stop_event = trio.Event()
    faults.delay(0.1, times=1)
    async with pipeclient.connect(await nursery.start(serve), layout=layout) as client:
        late_id = await client.send(b"late")
        await client.call(b"")
        stop_event.set()
        assert (await client.receive(late_id)).body == b"late"


@parametrize_transports(STREAMS + DATAGRAMS)
async def test_drop_runs_the_handler_and_sends_nothing(socket_client, faults, handled_bodies):
    faults.drop(times=1)
    await socket_client.send(b"lost", type=RECORD)
    await socket_client.call(b"kept", type=RECORD)
    assert handled_bodies == [b"lost", b"kept"]
    assert socket_client.statistics().in_flight == 1


@parametrize_transports(DATAGRAMS)
async def test_idempotent_datagram_is_retransmitted_after_a_drop(
    socket_client, faults, handled_bodies
):
    faults.drop(times=1)
    assert (await socket_client.call(b"x", type=RECORD, idempotent=True)).body == b"x"
    assert len(handled_bodies) >= 2


@parametrize_transports(STREAMS + DATAGRAMS)
async def test_duplicate_answers_twice_and_runs_once(socket_client, faults, handled_bodies):
    faults.duplicate(times=1)
    await socket_client.call(b"twice", type=RECORD)
    assert (await socket_client.call(b"next")).body == b"next"
    counts = socket_client.statistics()
    assert (handled_bodies, counts.late_replies + counts.unknown_replies) == ([b"twice"], 1)


async def test_duplicate_does_not_repeat_stream_items(client, faults, autojump_clock):
    faults.duplicate()
    assert await collect_stream(client, b"ab", type=ITEMS) == [b"a", b"b"]


@parametrize_transports([("tcp", None), ("udp", None)])
async def test_error_skips_the_handler(socket_client, faults, handled_bodies):
    faults.error(1042, "sold out")
    with pytest.raises(RemoteError) as caught:
        await socket_client.call(b"", type=RECORD)
    assert (caught.value.code, caught.value.message) == (1042, "sold out")
    assert not caught.value.maybe_ran and not handled_bodies


@parametrize_transports([("tcp", LEGACY), ("udp", LEGACY)])
async def test_error_under_a_layout_is_encoded_by_error_reply(
    socket_client, faults, handled_bodies
):
    faults.error(1042, "sold out")
    reply = await socket_client.call(b"", type=RECORD)
    assert (reply.type, reply.body, handled_bodies) == (FAILURE, b"sold out", [])


async def test_shutting_down_error_sends_the_client_to_a_new_connection(
    client, faults, autojump_clock
):
    faults.error(ErrorCode.SHUTTING_DOWN, times=1)
    assert (await client.call(b"again")).body == b"again"
    assert client.statistics().reconnects == 1


@parametrize_transports(STREAMS)
@pytest.mark.parametrize("when", ["before", "after", "mid_frame"])
async def test_disconnect_loses_the_connection(socket_client, faults, handled_bodies, when):
    faults.disconnect(when, times=1)
    with pytest.raises(ConnectionLost):
        await socket_client.call(b"pay", type=RECORD)
    assert handled_bodies == ([] if when == "before" else [b"pay"])
    assert (await socket_client.call(b"back")).body == b"back"


@pytest.mark.parametrize(("when", "size"), [("before", 0), ("after", 0), ("mid_frame", 60)])
async def test_disconnect_is_a_reset_after_none_or_half_of_the_frame(address, faults, when, size):
    faults.disconnect(when)
    received = b""
    async with open_raw_socket(address) as peer:
        await peer.exchange_hello()
        await peer.send(pack_frame(REQUEST, 1, bytes(100)))
        with pytest.raises(trio.BrokenResourceError):
            async for data in peer.stream:
                received += data
    assert received == pack_frame(REPLY, 1, bytes(100))[:size]


@parametrize_transports(STREAMS + DATAGRAMS)
async def test_hold_releases_in_reverse_order_when_its_count_is_reached(socket_client, faults):
    faults.hold().release(3, reverse=True)
    assert await get_bodies_in_arrival_order(socket_client, [b"a", b"b", b"c"]) == [
        b"c",
        b"b",
        b"a",
    ]
    assert (await socket_client.call(b"no longer held")).body == b"no longer held"


async def test_hold_keeps_replies_until_released(client, faults, handled_bodies, autojump_clock):
    hold = faults.hold()
    id = await client.send(b"x", type=RECORD, timeout=None)
    await trio.sleep(3600)
    assert (handled_bodies, client.statistics().in_flight) == ([b"x"], 1)
    hold.release()
    assert (await client.receive(id)).body == b"x"


async def test_hold_counts_across_connections(address, faults):
    faults.hold().release(2)
    async with pipeclient.connect(address) as one, pipeclient.connect(address) as other:
        first = await one.send(b"one")
        assert (await other.call(b"other")).body == b"other"
        assert (await one.receive(first)).body == b"one"


async def test_trickle_writes_the_given_number_of_bytes_at_a_time(server, faults, autojump_clock):
    faults.trickle(8, pause=1)
    async with open_raw_client(server) as peer:
        await peer.send(pack_frame(REQUEST, 1, b"0123456789"))
        chunks = [await peer.stream.receive_some() for _ in range(4)]
    assert [len(chunk) for chunk in chunks] == [8, 8, 8, 6]
    assert b"".join(chunks) == pack_frame(REPLY, 1, b"0123456789")


@parametrize_transports(STREAMS)
async def test_trickled_replies_arrive_complete(socket_client, faults):
    faults.trickle(1, rate=0.5)
    bodies = [b"%d" % n for n in range(20)]
    assert [reply.body for reply in await socket_client.call_many(bodies)] == bodies


async def test_freeze_is_detected_by_missing_heartbeats(server, faults, autojump_clock):
    async with open_test_client(server, limits=Limits(idle_timeout=9)) as client:
        faults.freeze()
        with pytest.raises(ConnectionLost, match="idle_timeout"):
            await client.call(b"")
        faults.clear()
        assert (await client.call(b"thawed")).body == b"thawed"


async def test_freeze_suspends_the_server_idle_timeout(
    server, faults, handled_bodies, autojump_clock
):
    async with open_raw_client(server) as peer:
        faults.freeze()
        await peer.send(pack_frame(REQUEST, 1, b"x", type=RECORD))
        await trio.sleep(3600)
        assert not handled_bodies
        faults.clear()
        assert (await peer.read()).body == b"x"


async def test_frozen_server_does_not_complete_the_handshake(server, faults, autojump_clock):
    faults.freeze()
    async with in_memory(server) as open_stream:
        with pytest.raises(ConnectFailed):
            async with pipeclient.connect(open_stream):
                pass


@parametrize_transports(STREAMS + DATAGRAMS)
async def test_freeze_at_a_request_resumes_with_that_request(socket_client, faults, handled_bodies):
    faults.freeze(type=RECORD)
    id = await socket_client.send(b"x", type=RECORD)
    with pytest.raises(RequestTimeout):
        await socket_client.call(b"", timeout=0.05)
    assert not handled_bodies
    faults.clear()
    assert (await socket_client.receive(id)).body == b"x"


async def test_freeze_at_a_request_does_not_affect_other_connections(
    server, faults, autojump_clock
):
    faults.freeze(times=1)
    async with in_memory(server) as open_stream, pipeclient.connect(open_stream) as frozen:
        with pytest.raises(RequestTimeout):
            await frozen.call(b"")
        async with pipeclient.connect(open_stream) as other:
            assert (await other.call(b"fine")).body == b"fine"


async def test_rule_matches_only_its_type_and_only_the_given_number_of_times(client, faults):
    faults.error(1000, type=SLEEP, times=2)
    requests = [Message(b"0", type=type) for type in (ECHO, SLEEP, ECHO, SLEEP, SLEEP)]
    results = await client.call_many(requests, return_errors=True)
    assert [isinstance(result, RemoteError) for result in results] == [0, 1, 0, 1, 0]


async def test_one_way_message_does_not_consume_a_reply_rule(client, faults, autojump_clock):
    faults.drop(times=1)
    await client.notify(b"")
    with pytest.raises(RequestTimeout):
        await client.call(b"")


async def test_error_discards_a_one_way_message(client, faults, handled_bodies):
    faults.error(1000, times=1)
    await client.notify(b"lost", type=RECORD)
    await client.call(b"kept", type=RECORD)
    assert handled_bodies == [b"kept"]


async def test_same_seed_selects_the_same_requests():
    def create_seeded_faults(seed):
        faults = Faults(seed)
        faults.error(1000, rate=0.25)
        return faults

    with_another_rule = create_seeded_faults(7)
    with_another_rule.duplicate(rate=0.5)
    first = await get_failed_indices(create_seeded_faults(7))
    assert 30 < len(first) < 70
    assert (
        first
        == await get_failed_indices(create_seeded_faults(7))
        == await get_failed_indices(with_another_rule)
    )
    assert first != await get_failed_indices(create_seeded_faults(8))


async def test_rules_added_from_many_threads_all_apply(faults):
    def add_rules(first):
        for type in range(first, first + 50):
            faults.error(1000 + type, type=type)

    threads = [threading.Thread(target=add_rules, args=[first]) for first in (100, 150, 200)]
    async with open_test_client(reference(faults=faults)) as client:
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            await client.call(b"")
        requests = [Message(b"", type=type) for type in range(100, 250)]
        errors = await client.call_many(requests, return_errors=True)
    assert [error.code for error in errors] == list(range(1100, 1250))


@pytest.mark.parametrize("rule", [("disconnect", "after"), ("trickle", 1)], ids=lambda r: r[0])
async def test_rule_for_byte_streams_is_rejected_over_udp(server, faults, rule):
    name, value = rule
    async with server.listen("udp://127.0.0.1:0"):
        with pytest.raises(ValueError, match=f"{name} fault is not supported over UDP"):
            getattr(faults, name)(value)
    getattr(faults, name)(value)
    with pytest.raises(ValueError, match="over UDP"):
        async with server.listen("udp://127.0.0.1:0"):
            pass


async def test_error_rule_is_rejected_when_the_layout_cannot_encode_it(faults):
    async with reference(layout=LEGACY, faults=faults).listen():
        with pytest.raises(ValueError, match="error_reply"):
            faults.error(1000)


@pytest.mark.parametrize(
    ("add_rule", "cause"),
    [
        (lambda faults: faults.drop(rate=1.5), "rate must be from 0 to 1"),
        (lambda faults: faults.drop(rate=float("nan")), "rate must be from 0 to 1"),
        (lambda faults: faults.drop(times=0), "times must be"),
        (lambda faults: faults.drop(type=b"ECHO"), "type must be"),
        (lambda faults: faults.drop(tmes=1), "no option 'tmes'"),
        (lambda faults: faults.delay(-1), "a delay must be"),
        (lambda faults: faults.delay((2, 1)), r"\(low, high\)"),
        (lambda faults: faults.disconnect("during"), "before, after or mid_frame"),
        (lambda faults: faults.trickle(0), "size must be"),
        (lambda faults: faults.error("oops"), "code must be an integer"),
        (lambda faults: faults.hold().release(0), "count must be"),
        (lambda faults: Faults("seed"), "seed must be"),
        (lambda faults: reference(faults=Faults), "faults must be"),
    ],
)
def test_invalid_rule_names_its_cause(faults, add_rule, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        add_rule(faults)
