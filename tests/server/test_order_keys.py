"""`Server(order=)` and `order_keys=`."""

import random
import time
from collections import defaultdict

import pytest
import trio
from clients import expect_remote_error, open_test_client
from raw_peers import REQUEST, open_unbuffered_client, pack_frame

import pipeclient
from pipeclient import ErrorCode
from pipeclient.typed import Method
from server_stub import Server, in_memory

KEYS = "abcde"


async def measure_duration(awaitable):
    start_time = trio.current_time()
    await awaitable
    return round(trio.current_time() - start_time, 1)


async def sleep_one_second(request):
    await trio.sleep(1)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, 4), ({"order": "none"}, 1), ({"order": lambda request: request.body}, 2)],
)
async def test_server_order_is_the_default_of_its_routes(options, expected, autojump_clock):
    server, bodies = Server(**options), [b"a", b"b", b"a", b"b"]
    server.route("default")(sleep_one_second)
    server.route("own", order="connection")(sleep_one_second)
    async with open_test_client(server) as client:
        assert await measure_duration(client.call_many(bodies, type="default")) == expected
        assert await measure_duration(client.call_many(bodies, type="own")) == 4


@pytest.mark.parametrize(
    ("bodies", "expected"),
    [
        ([b"ab", b"cd", b"", b""], 1),
        ([b"ab", b"ba", b"aa"], 3),
        ([b"a", b"ab", b"b"], 3),  # The last is not first in the queue of "b".
    ],
)
async def test_request_runs_when_it_is_first_for_every_key(bodies, expected, autojump_clock):
    server = Server()
    server.route(1, order_keys=lambda request: list(request.body))(sleep_one_second)
    async with open_test_client(server) as client:
        assert await measure_duration(client.call_many(bodies, type=1)) == expected


async def test_cancelled_request_releases_the_keys_that_it_reserved(autojump_clock):
    server = Server()
    server.route(1, order_keys=lambda request: list(request.body))(sleep_one_second)
    async with open_test_client(server) as client:
        await client.send(b"a", type=1)
        id = await client.send(b"ab", type=1)
        await trio.sleep(0.01)
        client.cancel(id)
        assert await measure_duration(client.call(b"b", type=1)) == 1


async def test_connection_that_does_not_read_holds_no_keys(autojump_clock):
    server = Server(limits=pipeclient.Limits(max_buffer=2**16))

    @server.route(1, order_keys=lambda request: ("a", "b"))
    async def reply_with_megabyte(request):
        await trio.sleep(0.01)
        return bytes(2**20)

    async with open_unbuffered_client(server) as raw, open_test_client(server) as client:
        await raw.send(*(pack_frame(REQUEST, id, type=1) for id in range(1, 21)))
        await trio.sleep(1)
        await client.call(b"", type=1, timeout=1)
        assert [(await raw.read()).id for _ in range(20)] == list(range(1, 21))


async def test_invalid_keys_fail_only_their_request():
    server, method = Server(), Method("move", list[str], int)
    server.method(method, order_keys=lambda keys: keys)(lambda keys, request: len(keys))
    results = {b"text": "ab", b"unhashable": [[]], b"none": None}
    server.route(1, order_keys=lambda request: results[request.body])(sleep_one_second)
    async with open_test_client(server) as client:
        error = await expect_remote_error(client.invoke(method, [1]))
        assert error.code == ErrorCode.BAD_REQUEST
        errors = await client.call_many([*results, b"missing"], True, type=1)
        assert [error.code for error in errors] == [ErrorCode.INTERNAL] * 4
        assert await client.invoke(method, ["a", "b"]) == 2
    with pytest.raises(ValueError, match="not both"):
        server.route(2, order="none", order_keys=list)


@pytest.mark.parametrize("is_intercepted", [False, True])
@pytest.mark.parametrize("seed", range(3))
async def test_keys_stay_exclusive_and_ordered_under_stress(seed, is_intercepted):
    """Replies exceed `max_buffer`, so connections pause, and their requests leave the queues."""

    async def pass_through(request, call_next):
        return await call_next(request)

    server = Server(
        threads=3,
        limits=pipeclient.Limits(max_buffer=2**15),
        interceptors=[pass_through] * is_intercepted,
    )
    holders, histories, overlaps = {}, defaultdict(list), []

    def get_keys(request):
        return list(request.body.decode())

    def acquire_keys(request):
        for key in get_keys(request):
            if holders.setdefault(key, request) is not request:
                overlaps.append(key)
            histories[key, request.peer].append(request.id)

    def release_keys(request):
        for key in get_keys(request):
            holders.pop(key, None)

    async def hold_on_loop(request):
        acquire_keys(request)
        try:
            for _ in range(request.id % 3):
                await trio.lowlevel.checkpoint()
        finally:
            release_keys(request)
        return bytes(2**16 * (request.id % 7 == 0))

    def hold_on_thread(request):
        acquire_keys(request)
        time.sleep(0.0001 * (request.id % 2))
        release_keys(request)
        return bytes(2**16 * (request.id % 7 == 0))

    for index, handler in enumerate([hold_on_loop, hold_on_thread]):
        server.route(index, order_keys=get_keys)(handler)
        server.route(2 + index, order=lambda request: request.body.decode())(handler)

    async def run_client(generator):
        async with pipeclient.connect(address) as client:
            ids = []
            for _ in range(200):
                type = generator.randrange(4)
                keys = generator.sample(KEYS, generator.randint(1, 3) if type < 2 else 1)
                ids.append(await client.send("".join(keys).encode(), type=type))
                if generator.random() < 0.3:
                    await trio.lowlevel.checkpoint()
                    client.cancel(ids.pop(generator.randrange(len(ids))))
            for id in ids:
                await client.receive(id)
            await client.call(KEYS.encode(), type=0)

    async with in_memory(server) as address, trio.open_nursery() as nursery:
        for index in range(3):
            nursery.start_soon(run_client, random.Random(f"{seed} {index}"))
    assert not overlaps and len(histories) == 3 * len(KEYS)
    assert all(ids == sorted(set(ids)) for ids in histories.values())
