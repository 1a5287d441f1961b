"""What a server's listeners on one event loop share, while any is open."""

from pipeclient.protocol.memory import MemoryBudget
from pipeclient.reactor.selection import create_reactor
from pipeclient.reactor.waiting import WaitQueue

from .config import ServerConfig
from .executor import Executor
from .threads import ThreadPool
from .workers import run_worker


class ServerState:
    """Its tasks belong to no listener, since listeners open and close in any order.

    Attributes:
        changed: Woken whenever a connection or a sender has been cleaned up.
    """

    def __init__(self, config: ServerConfig) -> None:
        self.config = config
        self.reactor = create_reactor()
        self.pool = ThreadPool(self.reactor, config.thread_count)
        self.memory_budget = MemoryBudget(self.reactor, config.max_memory)
        self.executor = Executor(self.reactor, self.pool, self.memory_budget, run_worker)
        self.changed = WaitQueue(self.reactor)
        self.listener_count = 0

    async def close(self) -> None:
        self.pool.stop()
        self.reactor.close()
        with self.reactor.shield():
            await self.reactor.wait_closed()
