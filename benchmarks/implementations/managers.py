"""The standard library's `multiprocessing.managers`. A proxy has a connection for each thread."""

import threading
from contextlib import asynccontextmanager, contextmanager
from multiprocessing.managers import BaseManager

from ..adapter import Adapter
from ..addresses import LOOPBACK, split_address

AUTHENTICATION_KEY = b"benchmark"


class EchoService:
    def echo(self, body):
        return body


class EchoManager(BaseManager):
    pass


EchoManager.register("create_service", EchoService)


@contextmanager
def serve():
    server = EchoManager((LOOPBACK, 0), AUTHENTICATION_KEY).get_server()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield "{}:{}".format(*server.address)


@asynccontextmanager
async def connect(address):
    manager = EchoManager(split_address(address), AUTHENTICATION_KEY)
    manager.connect()
    yield Adapter(manager.create_service().echo)
