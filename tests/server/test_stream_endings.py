"""A stream ends normally only if its handler returned."""

import contextlib

import pytest
import trio
from clients import open_test_client
from raw_peers import REQUEST, STREAM, open_raw_client, pack_frame
from server_backends import open_task_group

import pipeclient
import server_stub
from pipeclient import ErrorCode, Message
from pipeclient.layouts import Id, Layout, Length, Type

EXPORT, ERROR_TYPE = 100, 255
ITEM = bytes(2**19)  # Two of them use up a stream's initial credit.


async def read_after_delay(client, bodies):
    async with client.stream(b"", type=EXPORT) as items:
        await trio.sleep(10)
        async for item in items:
            bodies.append(item.body)


async def export_with_timeout(request):
    with trio.fail_after(1):
        for _ in range(20):
            yield ITEM


async def export_with_failing_task(request):
    async def fail_later():
        await trio.sleep(1)
        raise pipeclient.RemoteError(1000, "the producer failed")

    async with open_task_group(fail_later):
        for _ in range(20):
            yield ITEM


@pytest.mark.parametrize(
    ("handler", "code"),
    [(export_with_timeout, ErrorCode.INTERNAL), (export_with_failing_task, 1000)],
)
async def test_failure_during_a_wait_for_credit_is_an_error(
    handler, code, server, client, autojump_clock
):
    server.route(EXPORT)(handler)
    bodies = []
    with pytest.raises(pipeclient.RemoteError) as caught:
        await read_after_delay(client, bodies)
    assert (caught.value.code, bodies) == (code, [ITEM, ITEM])


async def test_handler_continues_after_its_own_timeout(server, client, autojump_clock):
    @server.route(EXPORT)
    async def export(request):
        with trio.move_on_after(1):
            while True:
                yield ITEM
        yield b"timed out"

    bodies = []
    await read_after_delay(client, bodies)
    assert bodies == [ITEM, ITEM, b"timed out"]


async def test_repeated_timeouts_do_not_bypass_flow_control(server, client, autojump_clock):
    yield_count = 0

    @server.route(EXPORT)
    async def export(request):
        nonlocal yield_count
        while True:
            with trio.move_on_after(1):
                yield_count += 1
                yield ITEM

    async with client.stream(b"", type=EXPORT):
        await trio.sleep(30)
    assert yield_count == 3


@pytest.mark.server_backends("trio", reason="it holds a shielded cancel scope")
async def test_stream_that_yields_inside_a_shield_is_cancellable(server, autojump_clock):
    closed = trio.Event()

    @server.route(EXPORT)
    async def export(request):
        with contextlib.ExitStack() as stack, trio.CancelScope(shield=True, relative_deadline=60):
            stack.callback(closed.set)
            while True:
                yield ITEM

    async with open_raw_client(server) as raw:
        await raw.send(pack_frame(REQUEST, 1, flags=STREAM, type=EXPORT, arg=1000))
        await trio.sleep(2)
        assert closed.is_set()


async def test_stray_cancellation_in_a_plain_generator_is_an_error(server, client):
    with trio.move_on_after(0):
        try:
            await trio.sleep_forever()
        except trio.Cancelled as error:
            cancelled = error

    @server.route(EXPORT)
    def export(request):
        yield b"item"
        raise cancelled

    async with client.stream(b"", type=EXPORT) as items:
        assert (await anext(items)).body == b"item"
        with pytest.raises(pipeclient.RemoteError, match="INTERNAL"):
            await anext(items)


async def test_timeout_under_a_layout_sends_the_error_reply(autojump_clock):
    layout = Layout([Length(4, "body"), Type(1), Id(2)], is_last=lambda m: m.type == ERROR_TYPE)
    server = server_stub.Server(
        layout=layout, error_reply=lambda request, error: Message(b"failed", type=ERROR_TYPE)
    )

    @server.route(EXPORT)
    async def export(request):
        with trio.fail_after(1):
            while True:
                yield b"item"
                autojump_clock.jump(0.01)

    async with (
        open_test_client(server, layout=layout) as client,
        client.stream(b"", type=EXPORT, timeout=10) as items,
    ):
        *bodies, last_body = [item.body async for item in items]
    assert (set(bodies), last_body) == ({b"item"}, b"failed")
