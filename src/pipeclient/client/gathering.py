"""The waits of a `BulkCall`, and `call_many` on top of them."""

from collections.abc import Buffer, Iterable
from itertools import chain
from typing import Any

from ..errors import copy_stored_error
from ..message import Message
from ..reactor.interface import Reactor, is_builtin_sequence
from .bulk import BulkCall, copy_body


async def gather_results(
    reactor: Reactor, bulk: BulkCall, bodies: Iterable[Buffer | Message]
) -> list[Any]:
    """Run to the end. The first error cancels the rest, unless errors are returned."""
    with bulk:
        bulk.stops_on_error = not bulk.return_errors
        source = reactor.iterate_user_code(bodies)
        for body in source:  # Only an item that exists is worth waiting for capacity.
            body = copy_body(body)
            if capacity := await wait_for_capacity(reactor, bulk):
                bulk.start_items(chain((body,), source), capacity, is_builtin_sequence(bodies))
            if bulk.fatal_error is not None:
                break
        if not bulk.has_pending_items:
            await reactor.checkpoint()
        while bulk.has_pending_items and bulk.fatal_error is None:
            await bulk.capacity_waiter.wait()
        if bulk.fatal_error is not None:
            raise copy_stored_error(bulk.fatal_error)
        return bulk.get_results()


async def wait_for_capacity(reactor: Reactor, bulk: BulkCall) -> int:
    """Return how many items may start without another wait; 0 only after a fatal error."""
    is_late = reactor.now() >= bulk.slice_end_time  # The source may block: one at a time.
    if is_late:
        await reactor.checkpoint()
    elif reactor.check_cancelled is not None:
        await reactor.check_cancelled()
    while bulk.fatal_error is None:
        if capacity := bulk.get_capacity():
            return 1 if is_late else capacity
        await bulk.capacity_waiter.wait()
    return 0
