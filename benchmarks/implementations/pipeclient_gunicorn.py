"""pipeclient's server in gunicorn's worker processes."""

import sys
import time
from contextlib import contextmanager

from pipeclient import blocking

from ..addresses import LOOPBACK
from ..programs import STARTUP_TIMEOUT, find_free_port, run_server_program
from . import pipeclient_protocol as route


@contextmanager
def serve(worker_class, worker_count):
    port = find_free_port()
    command = [
        *(sys.executable, "-P", "-m", "gunicorn", "--reuse-port", "--bind", f"{LOOPBACK}:{port}"),
        *("--worker-class", f"server_stub.gunicorn.{worker_class}"),
        *("--workers", str(worker_count), "--no-control-socket"),
        *("--chdir", sys.prefix),  # It goes first on sys.path, so it must not be the checkout.
        f"{__package__}.pipeclient_server:create_worker_server",
    ]
    with run_server_program(command, port) as address:
        wait_until_workers_reply(address, worker_count)
        yield address


def wait_until_workers_reply(address, worker_count):
    """Connections that open before a worker listens would all go to the other workers."""
    deadline, process_ids = time.monotonic() + STARTUP_TIMEOUT, set()
    while len(process_ids) < worker_count:
        if time.monotonic() > deadline:
            raise TimeoutError(f"only {len(process_ids)} of {worker_count} workers replied")
        with blocking.Client(address) as client:
            process_ids.add(client.call(b"", type=route.PROCESS_ID).body)
        time.sleep(0.01)
