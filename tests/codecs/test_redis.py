"""`RespCodec` on every client, against redis-server."""

from functools import partial

import pytest
import real_servers
import trio
from client_adapters import connect, connect_pool, on_all_clients
from clients import expect_remote_error

from pipeclient import Limits, RequestTimeout
from pipeclient.codecs import EncodeError
from pipeclient.codecs.resp import RespCodec, encode_command, encode_transaction

pytestmark = on_all_clients


@pytest.fixture
async def redis(tmp_path):
    async with real_servers.create_redis_server(tmp_path) as server:
        yield server


def connect_redis(redis, codec=RespCodec, **options):
    return connect(redis.address, codec=codec, **options)


async def run_command(client, *arguments, **options):
    return (await client.call(encode_command(*arguments), **options)).value


async def wait_for_blocked_count(client, count):
    while b"blocked_clients:%d\r" % count not in await run_command(client, "INFO", "clients"):
        await trio.sleep(0.005)


async def test_concurrent_callers_get_their_own_replies_despite_cancellations(redis):
    async def echo_values(client, task_index):
        for index in range(20):
            value = b"%d:%d" % (task_index, index)
            client.cancel(await client.send(encode_command("ECHO", "cancelled")))
            assert await run_command(client, "ECHO", value) == value

    async with connect_redis(redis) as client:
        async with trio.open_nursery() as nursery:
            for task_index in range(10):
                nursery.start_soon(echo_values, client, task_index)
        replies = await client.call_many([encode_command("INCR", "n")] * 3000)
        assert [reply.value for reply in replies] == list(range(1, 3001))
        await run_command(client, "SET", "large", large := bytes(3_000_000))
        assert await run_command(client, "GET", "large") == large
        assert await run_command(client, "GET", "missing") is None
        error = await expect_remote_error(run_command(client, "LPOP", "n"))
        assert (error.code, error.message.split()[0]) == (1000, "WRONGTYPE")


async def test_cancelled_blpop_blocks_no_command_and_consumes_no_element(redis):
    async with connect_redis(redis) as client, connect_redis(redis) as other:
        blocking = await client.send(encode_command("BLPOP", "jobs", 0))
        later = await client.send(encode_command("RPUSH", "jobs", "a"))
        await wait_for_blocked_count(other, 1)
        client.cancel(blocking)
        assert (await client.receive(later)).value == 1
        with pytest.raises(RequestTimeout):
            await run_command(client, "XREAD", "BLOCK", 0, "STREAMS", "s", "$", timeout=0.05)
        assert await run_command(client, "LRANGE", "jobs", 0, -1) == [b"a"]


async def test_blpop_outlasts_idle_timeout(redis):
    async with connect_redis(redis, limits=Limits(idle_timeout=0.4)) as client:
        blocking = await client.send(encode_command("BLPOP", "jobs", 0.9))
        assert await run_command(client, "PING") == b"PONG"
        assert (await client.receive(blocking)).value is None
        assert client.statistics().reconnects == 0


async def test_transaction_is_one_request(redis):
    async with connect_pool([redis.address], 2, codec=RespCodec) as pool:
        body = encode_transaction([("SET", "a", 1), encode_command("INCR", "a"), ("LPOP", "a")])
        ok, count, error = (await pool.call(body)).value
        assert (ok, count, error.message.split()[0]) == (b"OK", 2, "WRONGTYPE")
        error = await expect_remote_error(pool.call(encode_transaction([("INCR", "a"), ("GET",)])))
        assert error.message.startswith("EXECABORT")
        assert "wrong number of arguments" in error.details[0]
        assert (await pool.call(encode_transaction([]))).value == []
        assert await run_command(pool, "GET", "a") == b"2"


async def test_commands_that_would_corrupt_a_shared_connection_are_refused(redis):
    state_commands = ["MULTI", "watch a", "SELECT 1", "SUBSCRIBE a", "client setname a"]
    ping = encode_command("PING")
    invalid_bodies = [b"", b"PING\r\n", b"*0\r\n", ping[:-1], ping * 2, ping + b"*"]
    invalid_bodies += [encode_command("CLIENT", "REPLY", "OFF"), encode_transaction([["EXEC"]])]
    invalid_bodies += [b"~" + ping[1:], b">" + ping[1:], encode_transaction([b"~" + ping[1:]])]
    async with connect_redis(redis) as client:
        for command in state_commands:
            with pytest.raises(EncodeError, match=r"on_connect.*RespCodec\(stateful=True\)"):
                await run_command(client, *command.split())
        for body in invalid_bodies:
            with pytest.raises(EncodeError):
                await client.call(body)
            assert await run_command(client, "ECHO", "a") == b"a"
        assert client.statistics().reconnects == 0


async def test_state_from_on_connect_is_restored_after_a_restart(redis):
    async def select_database(client):
        await run_command(client, "SELECT", 3)

    async with connect_redis(redis, on_connect=select_database) as client:
        redis.kill()
        await redis.start()
        assert b" db=3 " in await run_command(client, "CLIENT", "INFO", idempotent=True)


async def test_subclass_override_is_not_bypassed(redis):
    bodies = []

    class RecordingCodec(RespCodec):
        def encode_request(self, id, message):
            bodies.append(message.body)
            return super().encode_request(id, message)

    async with connect_redis(redis, RecordingCodec) as client:
        assert await run_command(client, "ECHO", "a") == b"a"
    assert bodies == [encode_command("ECHO", "a")]


async def test_stateful_codec_allows_watch(redis):
    async with connect_redis(redis, RespCodec(stateful=True)) as client:
        await run_command(client, "WATCH", "a")
        await run_command(client, "SET", "a", 1)
        assert (await client.call(encode_transaction([("INCR", "a")]))).value is None


@pytest.mark.parametrize("version", [2, 3])
async def test_subscription_has_one_reply_and_its_messages_are_pushes(redis, version):
    send_channel, receive_channel = trio.open_memory_channel(10)
    options = {"codec": partial(RespCodec, stateful=True), "on_push": send_channel.send}
    async with connect_redis(redis, **options) as client, connect_redis(redis) as publisher:
        await run_command(client, "HELLO", version)
        assert len(await run_command(client, "SUBSCRIBE", "a", "b", "a")) == 3
        assert len(await run_command(client, "PSUBSCRIBE", "c*")) == 1
        await run_command(publisher, "PUBLISH", "b", "x")
        await run_command(publisher, "PUBLISH", "cd", "y")
        assert (await receive_channel.receive()).value == [b"message", b"b", b"x"]
        assert (await receive_channel.receive()).value == [b"pmessage", b"c*", b"cd", b"y"]
        counts = [len(await run_command(client, name)) for name in ["UNSUBSCRIBE"] * 2]
        assert counts == [2, 1]
        assert await run_command(client, "RESET") == b"RESET"
        await run_command(client, "RPUSH", "list", "message", "b", "x")
        assert await run_command(client, "LRANGE", "list", 0, -1) == [b"message", b"b", b"x"]


async def test_values_count_toward_the_memory_limit_of_map(redis):
    taken = []

    def generate_requests():
        for index in range(400):
            taken.append(index)
            yield encode_command("MGET", "large")

    async with connect_redis(redis, limits=Limits(max_buffer=2**20)) as client:
        await run_command(client, "SET", "large", bytes(2**18))
        async with client.map(generate_requests()) as results:
            await anext(aiter(results))
            await trio.sleep(0.2)
            assert len(taken) < 100
