"""A decorated streaming handler streams, or fails at registration."""

from functools import partial, wraps

import pytest

STREAM = 100


def generate_items(request):
    yield b"item"


async def generate_items_async(request):
    yield b"item"


@pytest.mark.parametrize("handler", [generate_items, generate_items_async])
def test_wrapper_that_is_not_a_generator_fails_at_registration(server, handler):
    @wraps(handler)
    def wrapper(request):
        return handler(request)

    @wraps(handler)
    async def async_wrapper(request):
        return await handler(request)

    for each in (wrapper, async_wrapper, partial(wrapper)):
        with pytest.raises(TypeError, match="wraps a generator"):
            server.route(STREAM)(each)


async def test_wrapper_that_is_a_generator_streams(server, client):
    @server.route(STREAM)
    @wraps(generate_items)
    def wrapper(request):
        yield from generate_items(request)

    async with client.stream(b"", type=STREAM) as items:
        assert [item.body async for item in items] == [b"item"]
