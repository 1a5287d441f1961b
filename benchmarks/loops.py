"""The event loop operations that workloads need, on trio and asyncio."""

import asyncio
import sys
from contextlib import asynccontextmanager


def get_async_library():
    """Return the `trio` or `asyncio` module, whichever is running."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return sys.modules["trio"]
    return asyncio


@asynccontextmanager
async def open_task_group():
    """Yield `start_task(function, *args)`, and wait for the tasks that it started."""
    library = get_async_library()
    if library is asyncio:
        async with asyncio.TaskGroup() as group:
            yield lambda function, *args: group.create_task(function(*args))
    else:
        async with library.open_nursery() as nursery:
            yield nursery.start_soon
