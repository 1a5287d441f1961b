"""The implementations and workloads that suites build their rows from."""

import socket
from dataclasses import dataclass

from ..bodies import KIB, MIB
from ..environments import PYTHON_314, WORKING_TREE
from ..processes import Job
from ..run import Entry

PIPECLIENT, RAW_ASYNCIO = "pipeclient", "raw asyncio"
COMPILED_TRANSPORTS = "picows", "pyzmq"
CLIENT_FUNCTIONS = {"trio": "connect", "asyncio": "connect_aio", "blocking": "connect_blocking"}
HEADERS = {"tenant": "example", "trace": "0123456789abcdef" * 2}
DELAYED_LINK = Job("relay:serve", round_trip_time=0.02)

# A peer's `server_loop` and `Setup` fields, where they differ from the defaults.
PEER_REQUIREMENTS = {
    # It has no Python 3.15 build. On uvloop its server segfaults within a few rounds; its
    # client stays on uvloop, with retries since it shares the server's I/O code.
    "pycapnp": {"environment": PYTHON_314, "server_loop": "asyncio", "max_retries": 2},
    "thriftpy2": {"environment": PYTHON_314},  # It has no Python 3.15 build.
}


@dataclass(frozen=True)
class Setup:
    """A client and its server. `Entry` documents `environment` and `max_retries`."""

    name: str
    connect: Job
    server: Job
    environment: str = WORKING_TREE
    max_retries: int = 0

    def create_entry(self, measurement, *, name=None, relay=None, **options):
        """Return an entry whose client runs `measurement(**options)` from `measurements`."""
        target = f"measurements:{measurement}"
        client = Job(target, loop=self.connect.loop, connect=self.connect, **options)
        return Entry(
            name or self.name,
            client,
            self.server,
            relay=relay,
            environment=self.environment,
            max_retries=self.max_retries,
        )

    def create_throughput_entry(self, workload, **options):
        return self.create_entry("measure_throughput", workload=workload, **options)


def create_entries(setups, workload, **options):
    return [setup.create_throughput_entry(workload, **options) for setup in setups]


def create_workload(name, **options):
    return Job(f"workloads:prepare_{name}", **options)


def create_job(target, **options):
    return Job(f"implementations.{target}", **options)


def create_server_job(loop="trio", **options):
    return create_job("pipeclient_server:serve", loop=loop, **options)


def create_pipeclient_setup(function="connect", *, server=None, **options):
    loop = "uvloop" if function in ("connect_aio", "connect_blocking") else "trio"
    connect = create_job(f"pipeclient_client:{function}", loop=loop, **options)
    return Setup(PIPECLIENT, connect, server or create_server_job(loop))


def create_aio_setup(**options):
    return create_pipeclient_setup("connect_aio", **options)


def create_client_entry(client, workload):
    """Return the entry of a client in `CLIENT_FUNCTIONS`. Only trio's uses the trio server."""
    setup = create_pipeclient_setup(CLIENT_FUNCTIONS[client])
    return setup.create_throughput_entry(workload, name=f"{PIPECLIENT}, {client}")


def create_peer_setup(name, client_loop="uvloop", function="connect", **options):
    module = name.lower().replace(" ", "_")
    requirements = dict(PEER_REQUIREMENTS.get(name, {}))
    server_loop = requirements.pop("server_loop", "uvloop")
    connect = create_job(f"{module}:{function}", loop=client_loop, **options)
    server = create_job(f"{module}:serve", loop=server_loop, **options)
    return Setup(name, connect, server, **requirements)


def create_grpcio_setups(client="aio", **options):
    """Return one of grpcio's clients, against each of its servers."""
    connect = create_job(f"grpcio:connect_{client}", **options)
    return [
        Setup("grpcio", connect, create_job(f"grpcio:serve_{kind}", **options))
        for kind in ("aio", "sync")
    ]


def create_grpcio_stream_setups():
    return [*create_grpcio_setups("aio"), *create_grpcio_setups("blocking")]


def create_library_setups(large_bodies=False):
    """Return the RPC libraries that multiplex asyncio calls, tuned for small or large bodies."""
    return [
        *create_grpcio_setups(),
        create_peer_setup("aiorpcX"),
        create_peer_setup("rsocket", read_size=4 * MIB if large_bodies else 64 * KIB),
        *(create_peer_setup("pycapnp", client_loop) for client_loop in ("uvloop", "asyncio")),
    ]


def create_blocking_library_setups():
    """Return the RPC libraries that have a connection for each thread."""
    return [create_peer_setup("thriftpy2"), create_peer_setup("managers")]


def create_transport_setups():
    cork_options = [False, True] if hasattr(socket, "TCP_CORK") else [False]
    return [
        *(create_peer_setup("picows", cork=cork) for cork in cork_options),
        create_peer_setup("pyzmq", copy=True),
    ]
