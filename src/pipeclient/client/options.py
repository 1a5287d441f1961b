"""The options of clients and of requests."""

import random  # Not lazy, since reconnecting must work when no descriptor is free.
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from math import inf
from typing import Annotated, Any, Final, Literal, TypedDict
lazy import difflib
lazy import inspect
lazy import ssl

from typing_extensions import Doc

from ..limits import Limits, validate_callable, validate_count, validate_duration, validate_type
from ..message import Headers, Message, MessageType
from ..observer import Observer, combine_observers
lazy from ..wire.codec import CodecFactory
lazy from ..wire.frames import CALLS_EXTENSION, EXTENSIONS, ZSTD_EXTENSION
lazy from ..wire.layout import Layout

#: The most requests that a bulk call keeps in flight. With more, a run of slower
#: items could time out in the server's queue.
MAX_CONCURRENCY: Final = 1024
#: The default of every request's `timeout`, since None means no limit.
CLIENT_TIMEOUT: Final[Any] = sentinel("CLIENT_TIMEOUT", repr="<the client's>")

# As aliases, since `dataclass` and `TypedDict` would load the lazy imports in an annotation.
type LayoutOption = Layout | None
type CodecOption = CodecFactory | None
type TlsOption = ssl.SSLContext | None
type HeadersOption = Headers | Callable[[], Headers] | None
type HelloOption = Headers | Callable[[], Headers | Awaitable[Headers]] | None


@dataclass(frozen=True)
class Backoff:
    """The delay between attempts. It doubles from `first` to `longest` seconds, less jitter."""

    first: float = 0.05
    longest: float = 5.0

    def __post_init__(self) -> None:
        validate_duration("longest", self.longest, finite=True)
        if not validate_duration("first", self.first, finite=True) or not self.longest:
            raise ValueError("a backoff of zero would reconnect without a pause")

    def compute_delay(self, failure_count: int) -> float:
        """Return the seconds to wait after `failure_count` consecutive failures."""
        delay = min(self.first * 2.0 ** min(failure_count - 1, 1000), self.longest)
        # The program's own seed must not make all its processes retry in step.
        return delay * random.SystemRandom().uniform(0.5, 1)


@dataclass(frozen=True)
class RetryPolicy:
    """When a request that did not run, or is idempotent, is sent again.

    Attributes:
        max_attempts: How often it may be sent in all. UDP resends and those after GOAWAY are free.
        codes: The `RemoteError` codes to retry, within a budget of about a tenth of the requests.
        backoff: The delay before a retry for one of `codes`.
    """

    max_attempts: int = 5
    codes: Collection[int] = ()
    backoff: Backoff = Backoff()

    def __post_init__(self) -> None:
        validate_count("max_attempts", self.max_attempts)
        validate_type("backoff", self.backoff, Backoff)
        if not isinstance(self.codes, Iterable):
            raise TypeError(f"codes must be a collection of error codes, not {self.codes!r:.60}")
        object.__setattr__(self, "codes", tuple(self.codes))
        for code in self.codes:
            validate_count("each of codes", code, minimum=-(2**31))


class RequestOptions(TypedDict, total=False):
    """The options of every request method."""

    type: Annotated[MessageType, Doc("The message type, as a number or a name; 0 by default.")]
    headers: Annotated[Headers | None, Doc("String metadata, or a layout's named header fields.")]
    timeout: Annotated[
        float | None,
        Doc("Seconds from the call, waits included. The client's by default; None for no limit."),
    ]
    idempotent: Annotated[bool, Doc("The request may be sent again when its connection breaks.")]


class InvokeOptions(TypedDict, total=False):
    """The `RequestOptions` that a typed method does not set itself."""

    headers: Headers | None
    timeout: float | None


class SharedOptions(TypedDict, total=False):
    """The options of every kind of client."""

    layout: Annotated[LayoutOption, Doc("Another protocol's framing.")]
    codec: Annotated[
        CodecOption, Doc("Another protocol: a `Codec` class, or a function that makes one.")
    ]
    resolve_all: Annotated[
        bool, Doc("In a pool, connect to every address of each name, and follow its changes.")
    ]
    tls: Annotated[
        TlsOption,
        Doc("The context for a `tls://` address. By default the system's roots verify the server."),
    ]
    timeout: Annotated[float | None, Doc("Seconds for each request; 30 by default.")]
    connect_timeout: Annotated[
        float | None, Doc("Seconds for connecting, TLS, HELLO and `on_connect`; 10 by default.")
    ]
    limits: Annotated[Limits, Doc("What this client accepts.")]
    reconnect: Annotated[Backoff | None, Doc("The delay between attempts; None never reconnects.")]
    retry: Annotated[RetryPolicy, Doc("When a failed request is sent again.")]
    lazy: Annotated[bool, Doc("Enter the block before any server is up.")]
    wait_for_ready: Annotated[
        bool, Doc("If False, requests fail at once while the server is known to be down.")
    ]
    hello: Annotated[
        HelloOption, Doc("Headers for HELLO, or a function that is called for each connection.")
    ]
    on_push: Annotated[
        Callable[[Message], object] | None, Doc("Gets each message that the server starts.")
    ]
    compression: Annotated[
        Literal["zstd"] | None, Doc("Compress bodies in both directions, if the server can.")
    ]
    on_request: Annotated[
        Callable[[Message], object] | None, Doc("Answers each call that the server makes.")
    ]
    headers: Annotated[
        HeadersOption,
        Doc("Headers for every request, or a function that is called for each. Its own win."),
    ]
    observer: Annotated[
        Observer | Sequence[Observer] | None, Doc("One or more, for metrics and tracing.")
    ]


@dataclass(frozen=True, kw_only=True)
class ClientConfig:
    """A client's options, validated and with their defaults."""

    layout: LayoutOption = None
    codec: CodecOption = None
    resolve_all: bool = False
    tls: TlsOption = None
    timeout: float | None = 30.0
    connect_timeout: float | None = 10.0
    limits: Limits = field(default_factory=Limits)
    reconnect: Backoff | None = field(default_factory=Backoff)
    retry: RetryPolicy = field(default_factory=RetryPolicy)
    lazy: bool = False
    wait_for_ready: bool = True
    hello: HelloOption = None
    on_connect: Callable[[Any], object] | None = None
    on_push: Callable[[Message], object] | None = None
    on_request: Callable[[Message], object] | None = None
    headers: HeadersOption = None
    compression: Literal["zstd"] | None = None
    observer: Observer | None = None

    def __post_init__(self) -> None:
        normalize_timeout("timeout", self.timeout)
        normalize_timeout("connect_timeout", self.connect_timeout)
        validate_type("limits", self.limits, Limits)
        validate_type("retry", self.retry, RetryPolicy)
        if self.tls is not None:
            validate_type("tls", self.tls, ssl.SSLContext)
        if self.reconnect is not None:
            validate_type("reconnect", self.reconnect, Backoff)
        object.__setattr__(self, "observer", combine_observers(self.observer))
        if callable(self.headers):
            if inspect.iscoroutinefunction(self.headers):
                raise TypeError("a headers function returns at once, so it cannot be async")
        elif self.headers is not None:
            validate_type("headers", self.headers, Mapping)
            object.__setattr__(self, "headers", dict(self.headers) or None)
        if self.compression not in (None, "zstd"):
            raise ValueError(f"compression must be 'zstd' or None, not {self.compression!r:.60}")
        validate_callable("on_request", self.on_request)
        validate_callable("codec", self.codec)
        validate_callable("on_connect", self.on_connect)
        validate_callable("on_push", self.on_push)

    @property
    def extensions(self) -> frozenset[str]:
        """Those that its HELLO offers. Two have a cost, so they are offered only if needed."""
        options = {CALLS_EXTENSION: self.on_request, ZSTD_EXTENSION: self.compression}
        return EXTENSIONS - {name for name, option in options.items() if option is None}


def create_config(function: Callable[..., Any], /, **options: Any) -> ClientConfig:
    """Validate the `options` that the user passed to `function`."""
    validate_option_names(function, options, {each.name for each in fields(ClientConfig)})
    return ClientConfig(**options)


def validate_option_names(
    function: Callable[..., Any], options: Mapping[str, object], valid_names: Collection[str]
) -> None:
    """Raise the `TypeError` that Python would if `function` listed its options."""
    for name in options:
        if name not in valid_names:
            parameters = inspect.unwrap(function).__code__
            names = parameters.co_varnames[: parameters.co_argcount]
            text = f"{function.__qualname__}() got an unexpected keyword argument {name!r}"
            matches = difflib.get_close_matches(name, [*valid_names, *names], n=1)
            raise TypeError(f"{text}. Did you mean {matches[0]!r}?" if matches else text)


def normalize_timeout(name: str, value: float | None) -> float:
    return inf if value is None else validate_duration(name, value)
