"""Behaviour specific to the asyncio client: task cancellation and multiple event loops."""

import asyncio
import concurrent.futures
import gc
import time
import types

import backends
import pytest
from backends import COUNT, HOLD, AsyncioBackend

import pipeclient
from pipeclient.aio import Client
from server_stub import BROADCAST, SEQUENCE, SLEEP

service = backends.service
wait_until = AsyncioBackend().wait_until


@pytest.fixture(autouse=True)
def assert_no_background_errors(caplog):
    yield
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]


@types.coroutine
def run_and_cancel_at(step, coroutine, after_await):
    """Run `coroutine` and cancel its task at await number `step`, or as that await completes."""
    task = asyncio.current_task()
    resume, value = coroutine.send, None
    while True:
        try:
            awaited = resume(value)
        except StopIteration:
            return
        if step == 0 and after_await and awaited is not None:
            awaited.add_done_callback(lambda _: task.cancel())
        elif step == 0:
            task.cancel()
        step -= 1
        try:
            resume, value = coroutine.send, (yield awaited)
        except asyncio.CancelledError as error:
            resume, value = coroutine.throw, error


async def cancel_at_every_await(run_workload, check_state, after_await):
    async def run_attempt(step):
        await run_and_cancel_at(step, run_workload(), after_await)

    for step in range(1000):
        task = asyncio.create_task(run_attempt(step))
        await asyncio.wait([task])
        await check_state()
        if not task.cancelled():
            task.result()
            return step
    raise AssertionError("it never ran to its end")


async def generate_letters():
    for letter in (b"a", b"b", b"c"):
        yield letter


@pytest.mark.parametrize("after_await", [False, True])
def test_task_cancelled_at_every_await_leaks_nothing(service, after_await):
    client = Client(service.address)

    async def run_workload():
        assert (await client.call(b"call")).body == b"call"
        id = await client.send(b"send")
        try:
            assert (await client.receive(id)).body == b"send"
        except asyncio.CancelledError:
            assert (await client.receive(id)).body == b"send"
            raise
        await client.submit(b"", lambda _: None)
        await client.notify(b"")
        await client.call_many([b"a", b"b"])
        await client.call_many(iter([b"a", b"b"]))
        async with client.map(generate_letters()) as results:
            assert [reply.body async for _, reply in results] == [b"a", b"b", b"c"]
        async with client.stream(b"2", type=COUNT) as items:
            assert [item.body async for item in items] == [b"0", b"1"]
        await client.drain()

    async def check_state():
        assert (await client.call(b"mine")).body == b"mine"
        await wait_until(
            lambda: client.statistics().in_flight == client.statistics().unreceived == 0
        )
        assert len(asyncio.all_tasks()) <= 2

    async def main():
        async with client:
            assert await cancel_at_every_await(run_workload, check_state, after_await) > 5

    asyncio.run(main())


@pytest.mark.parametrize("after_await", [False, True])
def test_a_task_cancelled_while_opening_or_closing_leaves_no_connection(service, after_await):
    client = Client(service.address)

    async def run_workload():
        async with client:
            await client.call(b"")

    async def check_state():
        await wait_until(lambda: client.statistics().state == "closed")

    assert asyncio.run(cancel_at_every_await(run_workload, check_state, after_await)) >= 3


def test_cancelling_a_call_cancels_it_on_the_server(service):
    async def main():
        async with Client(service.address) as client:
            task = asyncio.create_task(client.call(b"", type=HOLD))
            await wait_until(lambda: service.handler_started.acquire(False))
            task.cancel()
            await wait_until(lambda: service.handler_finished.acquire(False))
            assert client.statistics().in_flight == 0

    asyncio.run(main())


def test_cancelled_reads_lose_no_item_of_a_stream(service):
    async def main():
        seen = []
        async with Client(service.address) as client, client.stream(b"500", type=COUNT) as items:
            while len(seen) < 500:
                read = asyncio.ensure_future(anext(items))
                await asyncio.sleep(0)
                read.cancel()
                await asyncio.wait([read])
                seen.append(int((await anext(items) if read.cancelled() else read.result()).body))
        assert seen == list(range(500))

    asyncio.run(main())


def test_gathered_calls_are_sent_in_order(service):
    async def main():
        async with Client(service.address) as client:
            return await asyncio.gather(*(client.call(b"", type=SEQUENCE) for _ in range(1000)))

    assert [int(reply.body) for reply in asyncio.run(main())] == list(range(1, 1001))


def test_map_yields_while_an_async_source_waits_for_the_results(service):
    async def main():
        input_queue = asyncio.Queue()
        input_queue.put_nowait(0)

        async def generate_bodies():
            while (number := await input_queue.get()) < 20:
                yield number

        async with Client(service.address) as client:
            async with client.map(generate_bodies(), lambda number: b"%d" % number) as results:
                async for _, reply in results:
                    input_queue.put_nowait(int(reply.body) + 1)
            return reply.body

    assert asyncio.run(main()) == b"19"


def test_one_client_serves_two_consecutive_runs_over_a_connection_each(service):
    loops = []
    client = Client(service.address, on_push=lambda _: loops.append(asyncio.get_running_loop()))

    async def main():
        pending_task = asyncio.create_task(client.call(b"", type=HOLD))
        await client.call(b"", type=BROADCAST)
        await wait_until(lambda: loops)
        assert not pending_task.done()
        assert loops.pop() is asyncio.get_running_loop()
        return (await client.call(b"", type=SEQUENCE)).body

    assert [asyncio.run(main()), asyncio.run(main())] == [b"1", b"1"]
    asyncio.run(client.aclose())


def test_callback_pending_at_the_end_of_a_run_executes_before_it_returns(service):
    client, replies = Client(service.address), []
    asyncio.run(client.submit(b"0.05", replies.append, type=SLEEP))
    asyncio.run(client.aclose())
    assert [reply.body for reply in replies] == [b"0.05"]


def test_a_task_that_the_end_of_a_run_cancels_can_still_wait_for_callbacks(service):
    client, replies, drained = Client(service.address), [], []

    async def on_reply(reply):
        replies.append(reply.body)
        if reply.body == b"cut short":
            await asyncio.Event().wait()

    async def submit_in_background():
        try:
            await client.submit(b"cut short", on_reply)
            await client.submit(b"next", on_reply)
            await asyncio.Event().wait()
        finally:
            drained.append(await asyncio.wait_for(client.drain(), 5))

    async def main():
        task = asyncio.create_task(submit_in_background())
        await wait_until(lambda: replies)
        await client.call(b"")
        return task

    asyncio.run(main())
    assert (replies, drained) == ([b"cut short", b"next"], [None])
    asyncio.run(client.aclose())


def test_a_callback_that_fails_as_its_run_ends_leaves_the_client_usable(service, caplog):
    client, replies = Client(service.address), []

    async def on_reply(reply):
        replies.append(reply.body)
        try:
            await asyncio.Event().wait()
        finally:
            raise ValueError("in cleanup")

    async def main():
        await client.submit(b"first", on_reply)
        await client.submit(b"next", lambda reply: replies.append(reply.body))
        await wait_until(lambda: replies)

    asyncio.run(main())
    asyncio.run(client.drain())
    assert asyncio.run(client.call(b"alive")).body == b"alive"
    assert replies == [b"first", b"next"]
    with pytest.raises(ValueError, match="in cleanup"):
        asyncio.run(client.aclose())
    caplog.clear()


def test_a_task_group_that_fails_in_a_callback_leaves_the_client_usable(service, caplog):
    async def raise_error():
        raise ValueError

    async def on_reply(_):
        async with (
            asyncio.TaskGroup() as group
        ):  # The failed group may leave the task in the `cancelling` state.
            group.create_task(raise_error())

    async def main():
        client, replies = Client(service.address), []
        await client.submit(b"", on_reply)
        await client.submit(b"next", replies.append)
        await client.drain()
        assert [reply.body for reply in replies] == [b"next"]
        with pytest.raises(ExceptionGroup):
            await client.aclose()

    asyncio.run(main())
    caplog.clear()


def test_loop_that_runs_one_iteration_at_a_time_executes_its_callbacks(service):
    client, replies = Client(service.address), []
    with asyncio.Runner() as runner:
        runner.run(client.submit(b"0.05", replies.append, type=SLEEP))
        loop, deadline = runner.get_loop(), time.monotonic() + 5
        while not replies and time.monotonic() < deadline:
            time.sleep(0.02)
            loop.stop()
            loop.run_forever()
        assert replies
        runner.run(client.aclose())


def test_a_paused_loop_that_resumes_only_to_close_executes_its_callbacks(service):
    client, replies = Client(service.address), []

    async def on_reply(reply):
        await asyncio.sleep(0.01)
        replies.append(reply.body)

    with asyncio.Runner() as runner:
        runner.run(client.submit(b"0.05", on_reply, type=SLEEP))
        time.sleep(0.2)
    asyncio.run(client.aclose())
    assert replies == [b"0.05"]


def test_a_closed_client_can_be_entered_again_and_reuses_no_id(service):
    client = Client(service.address)

    async def main():
        async with client:
            return (await client.call(b"")).id

    assert asyncio.run(main()) < asyncio.run(main())
    with pytest.raises(pipeclient.ClientClosed):
        asyncio.run(client.call(b""))


def test_loops_on_several_threads_share_one_client(service):
    client = Client(service.address)

    async def main(name):
        bodies = [b"%d %d" % (name, number) for number in range(200)]
        replies = await asyncio.gather(*map(client.call, bodies))
        return [reply.body for reply in replies] == bodies

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert all(threads.map(asyncio.run, map(main, range(4))))
    asyncio.run(client.aclose())


@pytest.mark.parametrize("iterations", range(1, 4))
def test_an_id_can_be_received_right_after_cancelling_the_task_that_waits_for_it(
    service, iterations
):
    async def main():
        async with Client(service.address) as client:
            id = await client.send(b"0.05", type=SLEEP)
            task = asyncio.create_task(client.receive(id))
            for _ in range(iterations):
                await asyncio.sleep(0)
            client.statistics()
            return await (client.receive(id) if task.cancel() else task)

    assert asyncio.run(main()).body == b"0.05"


def test_cancelling_a_receiver_and_then_its_id_retains_no_result(service):
    async def main():
        async with Client(service.address) as client:
            id = await client.send(b"0.05", type=SLEEP)
            task = asyncio.create_task(client.receive(id))
            await asyncio.sleep(0)
            while client.statistics().in_flight:  # This task resumes before the woken receiver.
                await asyncio.sleep(0)
            task.cancel()
            client.cancel(id)
            await asyncio.wait([task])
            assert client.statistics().unreceived == 0

    asyncio.run(main())


def test_ctrl_c_inside_a_callback_leaves_the_client_usable(service):
    client = Client(service.address)

    def raise_interrupt(_):
        raise KeyboardInterrupt

    async def main():
        await client.submit(b"", raise_interrupt)
        await asyncio.Event().wait()

    with pytest.raises(KeyboardInterrupt):
        asyncio.run(main())
    asyncio.run(client.drain())
    assert asyncio.run(client.call(b"alive")).body == b"alive"
    asyncio.run(client.aclose())
    gc.collect()  # A task logs an unretrieved exception when it is collected.


@pytest.mark.parametrize("backlog_count", [0, 2000])
def test_aclose_in_a_task_that_a_callback_started_waits_for_the_close(service, backlog_count):
    async def main():
        client, tasks, replies = Client(service.address), [], []

        async def close_client():
            await client.aclose()
            return client.statistics().state, len(replies)

        async def start_closing(_):
            await all_submitted.wait()
            await wait_until(lambda: client.statistics().in_flight == 0)
            await client.submit(b"0.05", replies.append, type=SLEEP)
            tasks.append(asyncio.create_task(close_client()))

        all_submitted = asyncio.Event()
        await client.submit(b"", start_closing)
        for _ in range(backlog_count):
            await client.submit(b"", replies.append)
        all_submitted.set()
        await wait_until(lambda: tasks)
        return await tasks[0]

    assert asyncio.run(main()) == ("closed", backlog_count + 1)


def test_task_that_on_connect_started_can_drain_and_close(service):
    async def main():
        tasks, replies = [], []

        async def close_client():
            await client.submit(b"", replies.append)
            await client.wait_connected()
            await client.drain()
            await client.submit(b"0.05", replies.append, type=SLEEP)
            await client.aclose()
            return client.statistics().state, len(replies)

        def start_task(_):
            tasks.append(asyncio.create_task(close_client()))

        client = Client(service.address, on_connect=start_task)
        await client.wait_connected()
        return await tasks[0]

    assert asyncio.run(main()) == ("closed", 2)
