"""A session's start and end, at which the application's hooks run."""

from collections.abc import Callable
from inspect import isawaitable
from math import inf
from typing import Any, Final, Protocol

from pipeclient.errors import ErrorCode, PipeError, RemoteError
from pipeclient.protocol.incoming_call import HandlerResult
from pipeclient.protocol.results import extract_remote_error
from pipeclient.reactor.interface import Task
from pipeclient.reactor.waiting import WaitQueue

from .config import ServerConfig, log
from .peer import Peer
from .request import LEAK_MESSAGE, Request, RequestOwner

_CLEANUP_TIMEOUT: Final = 5.0
# Enough for a plain generator's `finally`, unless its thread is blocked in the generator.
_GENERATOR_CLOSE_TIMEOUT: Final = 0.25


class HookedSession(RequestOwner, Protocol):
    peer: Peer
    changed: WaitQueue
    error: PipeError | None

    def report_call_end(self, call: Request, result: HandlerResult) -> None: ...

    def release_peer(self) -> None: ...


async def run_on_connect(
    session: HookedSession, config: ServerConfig, task: Task
) -> RemoteError | None:
    """Return the error with which the client is refused, if any."""
    if config.on_connect is None:
        return None
    session.peer.state, error = await _call_hook(task, config.on_connect, session.peer)
    if error is None or (task.is_cancelled and session.reactor.is_cancellation(error)):
        return None
    if (refusal := extract_remote_error(error)) is not None:
        return refusal
    session.report_exception("on_connect", error)
    refusal = RemoteError(ErrorCode.INTERNAL, "the server's on_connect failed")
    refusal.__cause__ = None if config.observer is None else error
    return refusal


async def wait_draining(session: HookedSession) -> None:
    await session.reactor.checkpoint()
    await session.changed.wait_until(lambda: session.calls.is_draining)


async def clean_up_session(
    session: HookedSession, config: ServerConfig, on_finished: Callable[[], None], task: Task
) -> None:
    try:
        await _clean_up(session, config, task)
    finally:
        on_finished()


async def _clean_up(session: HookedSession, config: ServerConfig, task: Task) -> None:
    async def wait_until(condition: Callable[[], object], deadline: float = inf) -> None:
        try:
            await session.changed.wait_until(condition, deadline)
        except BaseException as error:
            if task.is_cancelled or not reactor.is_cancellation(error):
                raise
            session.is_aborted = True  # `asyncio.run` is ending, and the hook must still run.
            await session.changed.wait_until(condition, deadline)

    peer, reactor = session.peer, session.reactor
    requests = session.calls.calls.values()
    await wait_until(lambda: session.is_aborted or not requests)
    if session.error is not None:
        log.debug("%s disconnected: %s", peer.address, session.error)
    if count := session.calls.cancel_all_calls():
        log.warning("closing with %d unfinished one-way messages from %s", count, peer.address)
    # A thread cannot be stopped, so only the async handlers are waited for.
    deadline = reactor.now() + _CLEANUP_TIMEOUT
    await wait_until(lambda: all(each.route.is_blocking for each in requests), deadline)
    deadline = reactor.now() + _GENERATOR_CLOSE_TIMEOUT
    await wait_until(lambda: not any(each.route.is_stream for each in requests), deadline)
    if config.observer is not None:
        for request in list(requests):  # Their threads outlive the server.
            session.report_call_end(
                request, RemoteError(ErrorCode(request.stop_code or ErrorCode.CANCELLED))
            )
        notify_server_observer(config.observer.disconnected, peer.address, session.error)
    session.release_peer()
    if config.on_disconnect is not None:
        timer = reactor.call_at(reactor.now() + _CLEANUP_TIMEOUT, task.cancel)
        _, error = await _call_hook(task, config.on_disconnect, peer)
        timer.cancel()
        if error is not None and not (task.is_cancelled and reactor.is_cancellation(error)):
            session.report_exception("on_disconnect", error)


async def _call_hook(
    task: Task, hook: Callable[[Peer], Any], peer: Peer
) -> tuple[Any, BaseException | None]:
    """Return the hook's result and its exception. `task` must wait for nothing afterwards."""
    try:
        result = hook(peer)
        result = await result if isawaitable(result) else result
    except BaseException as error:
        return None, RuntimeError(LEAK_MESSAGE) if task.detach_leaks() else error
    return (None, RuntimeError(LEAK_MESSAGE)) if task.detach_leaks() else (result, None)


def notify_server_observer(event: Callable[..., object], *args: object) -> None:
    try:
        event(*args)
    except BaseException:  # Not even SystemExit may end the server.
        log.exception("an observer failed")
