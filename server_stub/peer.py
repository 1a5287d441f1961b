"""A client, as the server's application sees it."""

from collections.abc import Awaitable, Buffer, Coroutine
from typing import Any, Final, Protocol, cast

from pipeclient.message import UNSET_TYPE, Headers, Message, MessageType, convert_to_bytes
from pipeclient.typed import Method, validate_method

DEFAULT_TIMEOUT: Final = 30.0


class PeerOwner(Protocol):
    has_json_bodies: bool

    def push(
        self, body: bytes, type: MessageType, headers: Headers | None, id: int | None
    ) -> None: ...

    def call_peer(
        self,
        body: bytes,
        type: MessageType,
        headers: Headers | None,
        timeout: float | None,
        method: Method[Any, Any] | None,
    ) -> Any: ...

    @property
    def is_draining(self) -> bool: ...

    def wait_draining(self) -> Awaitable[None]: ...

    def start_draining(self) -> None: ...

    def close(self) -> None: ...


class BlockingPeer(Protocol):
    def call(
        self,
        body: Buffer,
        *,
        type: MessageType = ...,
        headers: Headers | None = ...,
        timeout: float | None = ...,
    ) -> Message: ...

    def invoke[RequestT, ReplyT](
        self,
        method: Method[RequestT, ReplyT],
        request: RequestT,
        *,
        headers: Headers | None = ...,
        timeout: float | None = ...,
    ) -> ReplyT: ...


class Peer:
    """One connected client, or one sender of datagrams.

    Attributes:
        address: Where it connected from, as `host:port` after the scheme.
        hello: The headers of its HELLO.
        certificate: Its verified TLS certificate, as `ssl.SSLSocket.getpeercert` gives it, or None.
        state: What `on_connect` returned.
    """

    def __init__(
        self, session: PeerOwner, address: str, hello: dict[str, str], certificate: Any = None
    ) -> None:
        self._session = session
        self.address = address
        self.hello = hello
        self.certificate: dict[str, Any] | None = certificate
        self.state: Any = None

    def push(
        self,
        body: Buffer | Message,
        *,
        type: MessageType = UNSET_TYPE,
        headers: Headers | None = None,
        id: int | None = None,
    ) -> None:
        """Send an unsolicited message. This never waits, and works from any thread.

        A peer that falls `max_buffer` behind is closed; a push to a closed one is dropped. Under a
        layout, `id` gives it a wire ID of its own, as a request that the server starts has.
        """
        if isinstance(body, Message):
            type = type if body.type is UNSET_TYPE else body.type
            headers = body.raw_headers if body.raw_headers or body.value is not None else headers
            body = body.body
        self._session.push(convert_to_bytes(body), type, headers, id)

    def call(
        self,
        body: Buffer,
        *,
        type: MessageType = UNSET_TYPE,
        headers: Headers | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Coroutine[Any, Any, Message]:
        """Call the client's `on_request`, and return its reply. Cancelling this cancels the call.

        Await it on any event loop. On a thread without one, as in a plain `def` handler, it blocks
        and returns the reply; `peer.blocking.call` is the same call, typed that way.
        """
        return self._session.call_peer(convert_to_bytes(body), type, headers, timeout, None)  # type: ignore[no-any-return]

    def invoke[RequestT, ReplyT](
        self,
        method: Method[RequestT, ReplyT],
        request: RequestT,
        *,
        headers: Headers | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Coroutine[Any, Any, ReplyT]:
        """`call` with the types and the message type of a `typed.Method`."""
        validate_method(method, "peer.invoke", Method)
        method = method.json_variant if self._session.has_json_bodies else method
        body = convert_to_bytes(method.encode(request))
        return self._session.call_peer(body, method.type, headers, timeout, method)  # type: ignore[no-any-return]

    @property
    def blocking(self) -> BlockingPeer:
        """This peer, with the types that `call` and `invoke` have in a plain `def` handler."""
        return cast("BlockingPeer", self)

    @property
    def is_draining(self) -> bool:
        """Whether its connection has begun to close. Works from any thread."""
        return self._session.is_draining

    async def wait_draining(self) -> None:
        """Wait until `is_draining`, so that a long stream can end by itself."""
        await self._session.wait_draining()

    def close(self, graceful: bool = False) -> None:
        """Cancel its requests, send what is queued, and close. Works from any thread.

        With `graceful`, its accepted requests first get `grace` seconds, as in a shutdown.
        """
        if graceful:
            self._session.start_draining()
        else:
            self._session.close()

    def __repr__(self) -> str:
        return f"<Peer {self.address}>"
