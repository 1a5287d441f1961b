"""The reference server for pipeclient: routes, actors, a fixed thread pool and a test kit."""

from .interceptors import CallNext, Interceptor
from .peer import Peer
from .reference_routes import BROADCAST, ECHO, FAIL, FILE, SEQUENCE, SHA256, SLEEP, reference
from .request import Request
from .request_stream import RequestStream
from .server import Server
from .testing.faults import Faults
from .testing.plans import Hold
from .testing.stub import Stub
from .typed_routes import Values
lazy from .testing.memory import in_memory

__all__ = [
    "BROADCAST",
    "ECHO",
    "FAIL",
    "FILE",
    "SEQUENCE",
    "SHA256",
    "SLEEP",
    "CallNext",
    "Faults",
    "Hold",
    "Interceptor",
    "Peer",
    "Request",
    "RequestStream",
    "Server",
    "Stub",
    "Values",
    "in_memory",
    "reference",
]
