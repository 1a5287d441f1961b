"""Stepping async handlers by hand, which avoids the cost of a task for each."""

import contextlib
import types
from collections.abc import Generator
from contextvars import Context
from typing import Any, Final

from pipeclient.errors import RemoteError
from pipeclient.protocol.incoming_call import HandlerResult
from pipeclient.reactor.inheritance import deadline_source

from .request import Request, convert_exception, normalize_result

DONE: Final = sentinel("DONE")


@types.coroutine
def run_handlers(results: list[HandlerResult]) -> Generator[Any, Any]:
    """Is sent requests. Yields what each handler yields, and `DONE` once `results[0]` is set.

    This avoids the `StopIteration` in which each handler would end if it were stepped directly.
    """
    set_deadline_source = deadline_source.set
    while True:
        request = yield DONE
        set_deadline_source(request)
        try:
            result = yield from request.route.handler(request)
            if type(result) is not bytes:
                result = normalize_result(request, result)
        except BaseException as error:
            # A cancelled worker ends next, so that exception need not propagate.
            result = yield from convert_task_exception(request, error)
        results[0] = result
        del request, result  # An idle worker must hold neither.


@types.coroutine
def resume_handler(
    context: Context, handlers: Generator[Any, Any], trap: object
) -> Generator[Any, Any]:
    """Relay between the event loop and a handler that has begun to wait, until it has a result."""
    while trap is not DONE:
        try:
            value = yield trap
        except BaseException as error:
            trap = context.run(handlers.throw, error)
        else:
            trap = context.run(handlers.send, value)


async def convert_task_exception(request: Request, error: BaseException) -> RemoteError:
    """The end of `asyncio.run` cancels all tasks in any order, so let the listener abort first."""
    if not request.stop_code and request.session.reactor.is_cancellation(error):
        with contextlib.suppress(BaseException):
            await request.session.reactor.yield_control()
    return convert_exception(request, error)
