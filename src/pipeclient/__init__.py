"""Pipelined request/response: many requests on one connection, replies in any order."""

from .errors import (
    ClientClosed,
    ConnectFailed,
    ConnectionLost,
    ErrorCode,
    MessageTooLarge,
    PipeError,
    ProtocolError,
    RemoteError,
    RequestCancelled,
    RequestTimeout,
    UnknownRequest,
)
from .limits import Limits
from .message import Message
from .observer import ObservedRequest, Observer

# Lazy, so that a program loads only the event loop that it uses.
lazy from . import aio as aio
lazy from . import blocking as blocking
lazy from .client.client import Client, Pool
lazy from .client.core import Statistics
lazy from .client.duplex import DuplexStream
lazy from .client.mapping import Results
lazy from .client.options import Backoff, RequestOptions, RetryPolicy
lazy from .client.streams import Stream
lazy from .reactor.address import Subprocess
lazy from .trio_client import ConnectOptions, connect, connect_pool

__all__ = [
    "Backoff",
    "Client",
    "ClientClosed",
    "ConnectFailed",
    "ConnectOptions",
    "ConnectionLost",
    "DuplexStream",
    "ErrorCode",
    "Limits",
    "Message",
    "MessageTooLarge",
    "ObservedRequest",
    "Observer",
    "PipeError",
    "Pool",
    "ProtocolError",
    "RemoteError",
    "RequestCancelled",
    "RequestOptions",
    "RequestTimeout",
    "Results",
    "RetryPolicy",
    "Statistics",
    "Stream",
    "Subprocess",
    "UnknownRequest",
    "connect",
    "connect_pool",
]
