"""The interface through which workloads use every library's client."""

import asyncio


class ReplyMismatch(Exception):
    def __init__(self, actual, expected):
        super().__init__(f"got {actual!r:.80}, expected {expected!r:.80}")


def check_equal(actual, expected):
    if actual != expected:
        raise ReplyMismatch(actual, expected)


def create_echo_pair(body):
    return body, body


class Adapter:
    """A connected client. The bulk methods here suit asyncio; other clients override them.

    Attributes:
        call: Starts a request, and returns an awaitable of the reply. It is the library's own
            callable where possible, so that the adapter adds no cost.
        unwrap: Extracts the value to check from a reply.
        prepare: Converts a body to a request and its expected value, before timing starts.
    """

    def __init__(self, call, *, unwrap=lambda reply: reply, prepare=create_echo_pair):
        self.call, self.unwrap, self.prepare = call, unwrap, prepare

    def connect_thread(self):
        """Return a blocking `call` for the current thread. By default, threads share one."""
        return self.call

    async def send_then_receive(self, requests):
        pending_calls = [self.call(request) for request in requests]
        if asyncio.iscoroutine(pending_calls[0]):  # a bare coroutine sends nothing until it runs
            pending_calls = [asyncio.create_task(call) for call in pending_calls]
        return [await call for call in pending_calls]

    async def call_many(self, requests):
        return await asyncio.gather(*map(self.call, requests))
