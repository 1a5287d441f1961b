"""Third-party servers, each in a process of its own on 127.0.0.1."""

import os
import signal
import socket
import subprocess
import sys

import trio
from processes import require_program

lazy from benchmarks.implementations.dns import write_unbound_config

HOST = "127.0.0.1"
REGISTERS = [number * 7 for number in range(2000)]
RECORDS = {f"host{number}.pipe.test.": f"192.0.2.{number}" for number in range(250)}

_PYMODBUS = f"""
import asyncio, sys
from pymodbus.server import ModbusTcpServer
from pymodbus.simulator import DataType, SimData, SimDevice

async def main():
    device = SimDevice(1, [SimData(0, values={REGISTERS}, datatype=DataType.REGISTERS)])
    await ModbusTcpServer(device, address=("{HOST}", int(sys.argv[1]))).serve_forever()

asyncio.run(main())
"""


class RealServer:
    """A server process that can be killed and restarted on the same port."""

    def __init__(self, build_command):
        # None of these programs can bind an ephemeral port and report it.
        with socket.create_server((HOST, 0)) as reserved:
            self.port = reserved.getsockname()[1]
        self.address = f"{HOST}:{self.port}"
        self._command = [str(argument) for argument in build_command(self.port)]

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *_):
        self.kill()

    async def start(self):
        self._process = subprocess.Popen(self._command, stdin=subprocess.DEVNULL)
        try:
            with trio.fail_after(30):
                while not await self._is_listening():
                    assert self._process.poll() is None, f"{self._command[0]} did not start"
                    await trio.sleep(0.01)
        except BaseException:
            self.kill()
            raise

    async def _is_listening(self):
        try:
            await (await trio.open_tcp_stream(HOST, self.port)).aclose()
        except OSError:
            return False
        return True

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)

    def kill(self):
        self._process.kill()
        self._process.wait()


def create_pymodbus_server(directory):
    return RealServer(lambda port: [sys.executable, "-c", _PYMODBUS, port])


def create_unbound_server(directory):
    program = require_program("unbound", "unbound")

    def build_command(port):
        return [program, "-d", "-c", write_unbound_config(directory, port, RECORDS.items())]

    return RealServer(build_command)


def create_memcached_server(directory):
    program = require_program("memcached", "memcached")
    options = ["-l", HOST, "-U", 0, "-B", "binary", "-u", "nobody"]
    return RealServer(lambda port: [program, "-p", port, *options])


def create_diod_server(directory):
    program = require_program("diod", "diod")
    options = ["-f", "-n", "-N", "-c", os.devnull, "-L", "stderr", "-e", directory]
    return RealServer(lambda port: [program, "-l", f"{HOST}:{port}", *options])


def create_redis_server(directory):
    program = require_program("redis-server", "redis-server")
    options = ["--bind", HOST, "--save", "", "--dir", directory, "--logfile", os.devnull]
    return RealServer(lambda port: [program, "--port", port, *options])


def create_mosquitto_server(directory):
    program = require_program("mosquitto", "mosquitto")

    def build_command(port):
        config_path = directory / "mosquitto.conf"
        config_path.write_text(f"listener {port} {HOST}\nallow_anonymous true\nlog_dest none\n")
        return [program, "-c", config_path]

    return RealServer(build_command)


def build_sftp_command(directory):
    return [require_program("sftp-server", "openssh-sftp-server"), "-R", "-d", str(directory)]
