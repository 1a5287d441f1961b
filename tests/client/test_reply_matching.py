"""`Layout.matches_request`, and the DNS layouts' use of it."""

import dataclasses

import dns.message
import pytest
import trio
from client_adapters import connect, on_all_clients
from raw_peers import open_raw_connection, receive_exactly

import pipeclient
from pipeclient.layouts import DNS_TCP, DNS_UDP, Id, Layout, Length

pytestmark = on_all_clients

QUERY = dns.message.make_query("example.test", "A", id=7).to_wire()
LAYOUT = Layout([Length(1, "body"), Id(1)])


def make_response(name="example.test", rdtype="A", rdclass="IN"):
    query = dns.message.make_query(name, rdtype, rdclass, id=7)
    return dns.message.make_response(query).to_wire()


RESPONSE = make_response()
HEADER_ONLY_REFUSAL = b"\0\7\x81\x05" + bytes(8)
NON_MATCHING = {
    "name": make_response("exampel.test"),
    "longer name": make_response("example.test.org"),
    "type": make_response(rdtype="AAAA"),
    "class": make_response(rdclass="CH"),
    "opcode": RESPONSE[:2] + b"\xa1" + RESPONSE[3:],
    "query": QUERY,
    "two bytes": QUERY[:2],
    "truncated question": RESPONSE[:-1],
    "success without a question": b"\0\7\x81\0" + bytes(8),
}


async def exchange_over_udp(query, responses):
    with trio.socket.socket(type=trio.socket.SOCK_DGRAM) as server:
        await server.bind(("127.0.0.1", 0))
        address = f"udp://127.0.0.1:{server.getsockname()[1]}"
        async with connect(address, layout=DNS_UDP) as client:
            request_id = await client.send(query)
            data, sender = await server.recvfrom(512)
            for response in responses:
                await server.sendto(data[:2] + response[2:], sender)
            return (await client.receive(request_id)).body, client.statistics().unknown_replies


async def exchange_over_tcp(query, responses):
    async with open_raw_connection(DNS_TCP) as (client, peers):
        request_id = await client.send(query)
        data = await receive_exactly(peers[0], 2 + len(query))
        for response in responses:
            await peers[0].send_all(len(response).to_bytes(2) + data[2:4] + response[2:])
        result = (await client.receive(request_id)).body, client.statistics().unknown_replies
        await peers[0].aclose()
        return result


@pytest.mark.parametrize("exchange", [exchange_over_udp, exchange_over_tcp])
@pytest.mark.parametrize("case", NON_MATCHING)
async def test_non_matching_dns_message_is_counted_and_dropped(exchange, case):
    response = make_response("eXAMPLE.Test")
    assert await exchange(QUERY, [NON_MATCHING[case], response]) == (response, 1)


async def test_error_without_a_question_is_accepted_only_over_tcp():
    assert await exchange_over_udp(QUERY, [HEADER_ONLY_REFUSAL, RESPONSE]) == (RESPONSE, 1)
    assert await exchange_over_tcp(QUERY, [HEADER_ONLY_REFUSAL]) == (HEADER_ONLY_REFUSAL, 0)


async def test_only_the_name_is_case_insensitive():
    query = dns.message.make_query("example.test", "TYPE65", id=7).to_wire()
    other, expected = make_response(rdtype="TYPE97"), make_response(rdtype="TYPE65")
    assert await exchange_over_udp(query, [other, expected]) == (expected, 1)


async def test_update_and_zone_transfer_responses_may_omit_the_question():
    update, updated = QUERY[:2] + b"\x28" + QUERY[3:], b"\0\7\xa8\0" + bytes(8)
    assert await exchange_over_udp(update, [update, updated]) == (updated, 1)
    transfer = dns.message.make_query("example.test", "AXFR", id=7).to_wire()
    continuation = NON_MATCHING["success without a question"]
    assert await exchange_over_tcp(transfer, [continuation]) == (continuation, 0)


async def test_predicate_filters_stream_items_and_replies(autojump_clock):
    layout = dataclasses.replace(
        LAYOUT,
        is_last=lambda reply: reply.body.endswith(b"."),
        matches_request=lambda request, reply: reply.body.startswith(request.body),
    )
    async with open_raw_connection(layout) as (client, peers), client.stream(b"a") as items:
        wire_id = (await receive_exactly(peers[0], 3))[1:2]
        for body in (b"b1", b"a1", b"b.", b"a."):
            await peers[0].send_all(b"\2" + wire_id + body)
        assert [item.body async for item in items] == [b"a1", b"a."]
        assert client.statistics().unknown_replies == 2


async def test_exception_from_the_predicate_is_a_protocol_error(autojump_clock):
    layout = dataclasses.replace(LAYOUT, matches_request=lambda request, reply: reply.body[9])
    async with open_raw_connection(layout) as (client, peers):
        request_id = await client.send(b"a")
        await peers[0].send_all(await receive_exactly(peers[0], 3))
        with pytest.raises(pipeclient.ProtocolError, match="matches_request failed: IndexError"):
            await client.receive(request_id)
