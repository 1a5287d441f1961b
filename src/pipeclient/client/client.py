"""The request methods, for every backend."""

from collections.abc import AsyncIterable, AsyncIterator, Buffer, Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Final, Literal, Unpack, overload

from ..errors import PipeError, RemoteError, copy_stored_error
from ..limits import validate_callable, validate_count
from ..message import UNSET_TYPE, Headers, Message, MessageType, convert_to_bytes
from ..reactor.inheritance import deadline_source
from ..reactor.interface import defer_interrupts
from .options import CLIENT_TIMEOUT, MAX_CONCURRENCY, InvokeOptions, RequestOptions
lazy from ..typed import (
    BidiStreamMethod,
    ClientStreamMethod,
    Method,
    ServerStreamMethod,
    validate_method,
)
lazy from .callbacks import OnError, OnReply, OnTimeout, validate_callbacks
lazy from .core import Binding, Statistics
lazy from .duplex import DuplexStream, UploadStream
lazy from .gathering import gather_results
lazy from .mapping import Results
lazy from .pacing import wait_until_sent
lazy from .streams import Stream
lazy from .typed_streams import TypedDuplexStream, TypedStream, upload_values

NO_REQUEST: Final[Any] = sentinel("NO_REQUEST")
_get_deadline_source: Final = deadline_source.get


class Client:
    """Pipelines requests over one connection. `connect` creates one; any task may use it.

    Every request method takes the `RequestOptions`. Under trio, each checks for cancellation
    first. One that has nothing to wait for lets other tasks run only every 256 calls or 2 ms.
    """

    # The methods for single requests list their options, which avoids the cost of `**`.

    def __init__(self, binding: Binding) -> None:
        self._binding = binding

    @defer_interrupts
    async def call(
        self,
        body: Buffer,
        *,
        type: MessageType = UNSET_TYPE,
        headers: Headers | None = None,
        timeout: float | None = CLIENT_TIMEOUT,
        idempotent: bool = False,
    ) -> Message:
        """Send a request and wait for its reply. Cancelling this cancels the request."""
        core, select_queue = self._binding
        gate, dispatcher = core.request_gate, core.dispatcher
        if gate is not None:
            await gate()
        if _get_deadline_source() is not None:
            timeout = dispatcher.inherit_timeout(timeout)
        try:
            call = dispatcher.start_call(select_queue, body, type, headers, timeout, idempotent)
        except PipeError:
            await core.reactor.checkpoint()  # A loop that retries at once must not starve others.
            raise
        try:
            await dispatcher.wait_for_result(call)
        except BaseException:
            dispatcher.cancel_call(call)
            raise
        result: Any = call.result
        if isinstance(result, Message):
            return result
        try:
            raise result
        finally:
            del call, result  # A cycle through the traceback would retain the callers' bodies.

    @overload
    async def invoke[RequestT, ReplyT](
        self, method: Method[RequestT, ReplyT], request: RequestT, **options: Unpack[InvokeOptions]
    ) -> ReplyT: ...
    @overload
    async def invoke[RequestT, ReplyT](
        self,
        method: ClientStreamMethod[RequestT, ReplyT],
        request: Iterable[RequestT] | AsyncIterable[RequestT],
        **options: Unpack[InvokeOptions],
    ) -> ReplyT: ...
    async def invoke(
        self,
        method: Any,
        request: Any,
        *,
        headers: Headers | None = None,
        timeout: float | None = CLIENT_TIMEOUT,
    ) -> Any:
        """`call` with the types, the message type and the idempotence of a `typed.Method`.

        A `ClientStreamMethod` takes an iterable, and like any stream has no timeout by default.
        """
        core = self._binding[0]
        reactor = core.reactor
        if isinstance(method, Method):
            if core.dispatcher.wire.capabilities.has_json_bodies:
                method = method.json_variant
            body = reactor.call_user_code(method.encode, request)
            try:
                reply = await self.call(
                    body,
                    type=method.type,
                    headers=headers,
                    timeout=timeout,
                    idempotent=method.idempotent,
                )
            except RemoteError as error:
                raise method.convert_error(error) from None
        else:
            validate_method(method, "invoke", Method, ClientStreamMethod)
            timeout = None if timeout is CLIENT_TIMEOUT else timeout
            options = method.type, headers, timeout, method.idempotent
            async with self._open_stream(UploadStream, b"", *options) as stream:
                reply = await upload_values(reactor, stream, method, request)
        return reactor.call_user_code(method.decode_reply, reply)

    @overload
    async def invoke_many[RequestT, ReplyT](
        self,
        method: Method[RequestT, ReplyT],
        requests: Iterable[RequestT],
        return_errors: Literal[False] = False,
        **options: Unpack[InvokeOptions],
    ) -> list[ReplyT]: ...
    @overload
    async def invoke_many[RequestT, ReplyT](
        self,
        method: Method[RequestT, ReplyT],
        requests: Iterable[RequestT],
        return_errors: bool,
        **options: Unpack[InvokeOptions],
    ) -> list[ReplyT | Exception]: ...
    async def invoke_many(
        self,
        method: Method[Any, Any],
        requests: Iterable[Any],
        return_errors: bool = False,
        **options: Unpack[InvokeOptions],
    ) -> list[Any]:
        """`call_many` with the types of a `typed.Method`. It encodes all the values first."""
        method = resolve_method(self, method, "invoke_many", Method)
        call_user_code = self._binding[0].reactor.call_user_code
        bodies = call_user_code(list, map(method.encode, requests))
        try:
            results = await self.call_many(
                bodies, return_errors, type=method.type, idempotent=method.idempotent, **options
            )
        except RemoteError as error:
            raise method.convert_error(error) from None
        decode = method.decode_result if return_errors else method.decode_reply
        values: list[Any] = call_user_code(list, map(decode, results))
        return values

    @overload
    def invoke_stream[RequestT, ReplyT](
        self,
        method: ServerStreamMethod[RequestT, ReplyT],
        request: RequestT,
        **options: Unpack[InvokeOptions],
    ) -> AbstractAsyncContextManager[TypedStream[ReplyT]]: ...
    @overload
    def invoke_stream[RequestT, ReplyT](
        self, method: BidiStreamMethod[RequestT, ReplyT], **options: Unpack[InvokeOptions]
    ) -> AbstractAsyncContextManager[TypedDuplexStream[RequestT, ReplyT]]: ...
    @asynccontextmanager
    async def invoke_stream(
        self, method: Any, request: Any = NO_REQUEST, **options: Unpack[InvokeOptions]
    ) -> AsyncIterator[Any]:
        """`stream` or `open_stream`, with the types of a streaming method."""
        method = resolve_method(self, method, "invoke_stream", ServerStreamMethod, BidiStreamMethod)
        async with get_stream_block(self, method, request, **options) as stream:
            yield (TypedDuplexStream if method.streams_requests else TypedStream)(method, stream)

    @defer_interrupts
    async def send(
        self,
        body: Buffer,
        *,
        type: MessageType = UNSET_TYPE,
        headers: Headers | None = None,
        timeout: float | None = CLIENT_TIMEOUT,
        idempotent: bool = False,
    ) -> int:
        """Queue a request and return its ID, for `receive` or `cancel`.

        Waits while the window or the write buffer is full or the request is paced, and raises if
        it fails meanwhile. Cancelling this cancels the request; under trio, nothing was sent.
        """
        core, select_queue = self._binding
        gate, dispatcher, results = core.request_gate, core.dispatcher, core.results
        if gate is not None:
            await gate()
        try:
            results.check_capacity()
            pacer = results.pacer
            if len(pacer.ids) >= pacer.limit:
                pacer.check_limit()
            call = dispatcher.start_call(
                select_queue, body, type, headers, timeout, idempotent, results.store_result
            )
        except PipeError:
            await core.reactor.checkpoint()
            raise
        if dispatcher.is_backpressured(call):
            call.on_complete = None  # No caller has its ID yet, so none could receive its failure.
            await pacer.wait_until_sent(call)
            if isinstance(call.result, PipeError) and call.consumer is None:
                raise copy_stored_error(call.result)
            results.track_call(call)
        else:
            pacer.ids.append(call.id)
        if core.budget.is_exhausted():
            await core.yield_after_call(call)
        return call.id

    @defer_interrupts
    async def receive(self, id: int) -> Message:
        """Return the reply to a `send`, or raise its error, once.

        Cancelling this only stops the waiting: the result can still be received.
        """
        core = self._binding[0]
        if core.budget.is_exhausted():
            await core.budget.yield_control()
        if (check_cancelled := core.reactor.check_cancelled) is not None:
            await check_cancelled()
        result = core.results.pop_result(id)
        if result is None:
            result = await core.results.wait_for_result(id)
        if isinstance(result, Message):
            return result
        try:
            raise result
        finally:
            del result

    @defer_interrupts
    def cancel(self, id: int) -> None:
        """Cancel a request, tell the server, and discard its result. Any ID is harmless.

        A waiting `receive` gets `RequestCancelled`. No callback of a `submit` starts after this.
        """
        self._binding[0].cancel_request(id)

    @defer_interrupts
    async def submit(
        self,
        body: Buffer,
        on_reply: OnReply,
        on_error: OnError | None = None,
        on_timeout: OnTimeout | None = None,
        *,
        type: MessageType = UNSET_TYPE,
        headers: Headers | None = None,
        timeout: float | None = CLIENT_TIMEOUT,
        idempotent: bool = False,
    ) -> int:
        """Queue a request whose result goes to one callback, and return its ID.

        `on_reply` gets the message, and the others the error. A timeout with no `on_timeout` goes
        to `on_error`. A failure with no callback, or an error from one, leaves a trio client's
        block; the other clients log it, and raise the first on closing.
        """
        core, select_queue = self._binding
        gate, dispatcher, callbacks = core.request_gate, core.dispatcher, core.callbacks
        if gate is not None:
            await gate()
        tag = validate_callbacks(on_reply, on_error, on_timeout)
        pacer = callbacks.pacer
        if len(pacer.ids) >= pacer.limit:
            pacer.check_limit()
        try:
            call = dispatcher.start_call(
                select_queue,
                body,
                type,
                headers,
                timeout,
                idempotent,
                callbacks.enqueue_result,
                tag,
            )
        except PipeError:
            await core.reactor.checkpoint()
            raise
        core.reactor.request_iteration()
        if not (is_full := dispatcher.is_backpressured(call)):
            pacer.ids.append(call.id)
        if is_full or core.budget.is_exhausted():
            callbacks.defer_callback(call.id)
            try:
                await (pacer.wait_until_sent(call) if is_full else core.yield_after_call(call))
            finally:
                callbacks.allow_callback(call.id)
            if core.open_error is not None:  # No callback will run.
                core.check_open()
        return call.id

    @defer_interrupts
    async def notify(
        self,
        body: Buffer,
        *,
        type: MessageType = UNSET_TYPE,
        headers: Headers | None = None,
        timeout: float | None = CLIENT_TIMEOUT,
        idempotent: bool = False,
        id: int | None = None,
    ) -> None:
        """Queue a one-way message. It is written at most once; the close reports a loss.

        `timeout` bounds only the wait for space in the write buffer. Under a layout, `id` sends
        the message under that wire ID, which is how to answer a request that the server started.
        """
        core, select_queue = self._binding
        gate, dispatcher = core.request_gate, core.dispatcher
        if gate is not None:
            await gate()
        try:
            call = dispatcher.start_notification(select_queue, body, type, headers, timeout, id)
        except PipeError:
            await core.reactor.checkpoint()
            raise
        if dispatcher.is_backpressured(call):
            await wait_until_sent(core.reactor, dispatcher, call)
            if isinstance(call.result, PipeError):
                raise copy_stored_error(call.result)
        elif core.budget.is_exhausted():
            await core.yield_after_call(call)

    @overload
    async def call_many(
        self,
        bodies: Iterable[Buffer | Message],
        return_errors: Literal[False] = False,
        **options: Unpack[RequestOptions],
    ) -> list[Message]: ...

    @overload
    async def call_many(
        self,
        bodies: Iterable[Buffer | Message],
        return_errors: bool,
        **options: Unpack[RequestOptions],
    ) -> list[Message | Exception]: ...

    @defer_interrupts
    async def call_many(
        self,
        bodies: Iterable[Buffer | Message],
        return_errors: bool = False,
        **options: Unpack[RequestOptions],
    ) -> list[Any]:
        """Pipeline a request for each body, and return the replies in the order of `bodies`.

        Each timeout runs from when its body is taken. The first error cancels the rest and is
        raised, unless `return_errors` puts each error at the index of its reply.
        """
        core, select_queue = self._binding
        if core.request_gate is not None:
            await core.request_gate()
        if isinstance(bodies, str | bytes | bytearray | memoryview):
            raise TypeError("call_many takes many bodies, such as a list of bytes; for one, call")
        if not isinstance(bodies, Iterable) and isinstance(bodies, AsyncIterable):
            raise TypeError("call_many takes a plain iterable; map takes async ones too")
        bulk = core.create_bulk_call(Client.call_many, select_queue, return_errors, options)
        return await gather_results(core.reactor, bulk, bodies)

    @overload
    def map[Item](
        self,
        items: Iterable[Item] | AsyncIterable[Item],
        request: Callable[[Item], Buffer | Message] | None = None,
        concurrency: int = MAX_CONCURRENCY,
        ordered: bool = True,
        return_errors: Literal[False] = False,
        **options: Unpack[RequestOptions],
    ) -> AbstractAsyncContextManager[Results[Item, Message]]: ...

    @overload
    def map[Item](
        self,
        items: Iterable[Item] | AsyncIterable[Item],
        request: Callable[[Item], Buffer | Message] | None = None,
        concurrency: int = MAX_CONCURRENCY,
        ordered: bool = True,
        return_errors: bool = False,
        **options: Unpack[RequestOptions],
    ) -> AbstractAsyncContextManager[Results[Item, Message | Exception]]: ...

    @asynccontextmanager
    @defer_interrupts
    async def map[Item](
        self,
        items: Iterable[Item] | AsyncIterable[Item],
        request: Callable[[Item], Buffer | Message] | None = None,
        concurrency: int = MAX_CONCURRENCY,
        ordered: bool = True,
        return_errors: bool = False,
        **options: Unpack[RequestOptions],
    ) -> AsyncIterator[Results[Item, Any]]:
        """Pipeline a request for each item, in flat memory; the block gets `(item, reply)` pairs.

        `request` turns an item into a body or a `Message`. At most `concurrency` items are taken
        and not yet yielded, and fewer if their replies would exceed `max_buffer`. Leaving the block
        early cancels the rest.
        """
        core, select_queue = self._binding
        if core.request_gate is not None:
            await core.request_gate()
        validate_count("concurrency", concurrency)
        validate_callable("request", request)
        core.check_open()
        with core.create_bulk_call(Client.map, select_queue, return_errors, options) as bulk:
            bulk.limit_memory(core.config.limits.max_buffer, concurrency)
            results = Results[Item, Any](core.reactor, bulk, request, concurrency, ordered)
            results.start(items)
            try:
                yield results
            finally:
                await results.close()

    def stream(
        self,
        body: Buffer,
        *,
        type: MessageType = UNSET_TYPE,
        headers: Headers | None = None,
        timeout: float | None = None,
        idempotent: bool = False,
    ) -> AbstractAsyncContextManager[Stream]:
        """Send a request whose reply is many items. Leaving the block early cancels it.

        There is no timeout unless one is given, and then it is for the whole stream.
        """
        return self._open_stream(Stream, body, type, headers, timeout, idempotent)

    def open_stream(
        self,
        body: Buffer = b"",
        *,
        type: MessageType = UNSET_TYPE,
        headers: Headers | None = None,
        timeout: float | None = None,
        idempotent: bool = False,
    ) -> AbstractAsyncContextManager[DuplexStream]:
        """Like `stream`, for a route with `request_stream=True`: the block can send items too.

        It stays on one connection, and is not sent again once it has sent an item or its EOF.
        """
        return self._open_stream(DuplexStream, body, type, headers, timeout, idempotent)

    async def drain(self) -> None:
        """Wait until no request or callback is pending, those that callbacks start included."""
        core = self._binding[0]
        if core.is_blocking_callback() and core.reactor.is_own_task():
            raise RuntimeError("drain() inside a callback would wait for that callback for ever")
        await core.drain()

    async def wait_connected(self) -> None:
        """Wait for a connection. Raises if the server refuses this client, or none can come."""
        await self._binding[0].wait_connected()

    def statistics(self) -> Statistics:
        """Return a snapshot of the client's state and counters. This does not connect."""
        return self._binding[0].get_statistics()

    @asynccontextmanager
    @defer_interrupts
    async def _open_stream[StreamT: Stream](
        self,
        stream_class: type[StreamT],
        body: Buffer,
        type: MessageType,
        headers: Headers | None,
        timeout: float | None,
        idempotent: bool,
    ) -> AsyncIterator[StreamT]:
        core, select_queue = self._binding
        if core.request_gate is not None:
            await core.request_gate()
        dispatcher, capabilities = core.dispatcher, core.dispatcher.wire.capabilities
        if not capabilities.supports_streams:
            raise ValueError("streams need a connection, which UDP does not have")
        if stream_class is not Stream and not capabilities.has_control_frames:
            raise ValueError("uploads need pipeclient's own wire format, not a layout or a codec")
        core.results.check_capacity()
        stream = stream_class(core.reactor, dispatcher, core.results, core.config.limits.max_buffer)
        options = type, headers, dispatcher.inherit_timeout(timeout), idempotent
        stream.call = call = dispatcher.start_call(
            select_queue, body, *options, stream.complete_stream, None, stream
        )
        try:
            if dispatcher.is_backpressured(call):
                await wait_until_sent(core.reactor, dispatcher, call)
            await core.reactor.checkpoint()
            yield stream
        finally:
            stream.close()


class Pool(Client):
    """A `Client` whose requests each go to the ready server with the fewest in flight.

    A request that certainly did not run, or is idempotent, moves when its server fails.
    """

    def pick(self, key: Buffer | str) -> Client:
        """Return a client whose requests all go over the one connection that owns `key`.

        The owner is the same in every process, and changes only when it fails or comes back.
        """
        return Client(self._binding[0].bind_key(encode_key(key)))


def resolve_method(client: Client, method: Any, usage: str, *classes: type) -> Any:
    """Validate `method`, and return it as the client's wire format carries it."""
    validate_method(method, usage, *classes)
    has_json_bodies = client._binding[0].dispatcher.wire.capabilities.has_json_bodies
    return method.json_variant if has_json_bodies else method


def get_stream_block(client: Any, method: Any, request: Any, **options: Any) -> Any:
    """Return the untyped block for a streaming method, from an async or a blocking client."""
    if method.streams_requests != (request is NO_REQUEST):
        raise TypeError("invoke_stream takes a request for a ServerStreamMethod, and for no other")
    if method.streams_requests:
        return client.open_stream(type=method.type, idempotent=method.idempotent, **options)
    body = method.encode(request)
    return client.stream(body, type=method.type, idempotent=method.idempotent, **options)


def encode_key(key: Buffer | str) -> bytes:
    return key.encode() if isinstance(key, str) else convert_to_bytes(key)
