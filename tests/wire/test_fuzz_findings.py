"""Inputs that `fuzz.py` has found."""

import pytest
from raw_peers import ERROR, HEADERS, HELLO, REPLY, REQUEST, RawPeer, pack_frame

from pipeclient import ErrorCode, Message
from pipeclient.reactor.address import parse_address
from server_stub import Server, in_memory


@pytest.fixture
async def peer():
    server = Server()

    @server.route(0)
    async def echo_headers(request):
        return Message(b"", headers=request.headers)

    async with in_memory(server) as open_stream:
        yield RawPeer(await open_stream())


def pack_request_with_headers(block):
    return pack_frame(REQUEST, 1, len(block).to_bytes(2) + block, flags=HEADERS)


async def test_hello_with_a_lone_surrogate_is_rejected(peer):
    response = await peer.exchange_hello(headers={"name": "\ud83d"})
    assert (response.kind, response.arg) == (ERROR, ErrorCode.PROTOCOL)


@pytest.mark.parametrize("block", [rb'{"a":"\ud83d"}', rb'{"\uDE00":"b"}'])
async def test_header_with_a_lone_surrogate_never_reaches_a_handler(peer, block):
    assert (await peer.exchange_hello()).kind == HELLO
    await peer.send(pack_request_with_headers(block))
    response = await peer.read()
    assert (response.kind, response.id, response.arg) == (ERROR, 0, ErrorCode.PROTOCOL)


async def test_header_may_escape_a_complete_surrogate_pair(peer):
    await peer.exchange_hello()
    await peer.send(pack_request_with_headers(rb'{"a":"\ud83d\ude00\\ud83d"}'))
    response = await peer.read()
    assert (response.kind, response.body[2:].decode()) == (REPLY, '{"a":"\U0001f600\\\\ud83d"}')


def test_host_with_a_dotted_capital_i_round_trips():
    address = parse_address("\u0130zmir.Example:7400")
    assert parse_address(str(address)) == address
    assert address.host.encode("idna") == "\u0130zmir.example".encode("idna")
