"""Modbus TCP: reading ten holding registers, with pymodbus and with a layout."""

import struct
from contextlib import asynccontextmanager, closing
from functools import partial
from operator import attrgetter

from ..adapter import Adapter
from ..addresses import LOOPBACK, get_socket_address, split_address

READ_HOLDING_REGISTERS = 3
REGISTERS, REGISTER_COUNT = list(range(1000, 2000)), 10
REQUEST, REPLY = struct.Struct(">HH"), struct.Struct(f">B{REGISTER_COUNT}H")


def prepare_request(body):
    start_address = int(body[:6], 16) % (len(REGISTERS) - REGISTER_COUNT)
    return start_address, REGISTERS[start_address : start_address + REGISTER_COUNT]


@asynccontextmanager
async def serve_pymodbus():
    from pymodbus.server import ModbusTcpServer
    from pymodbus.simulator import DataType, SimData, SimDevice

    device = SimDevice(1, [SimData(0, values=REGISTERS, datatype=DataType.REGISTERS)])
    server = ModbusTcpServer(device, address=(LOOPBACK, 0))
    await server.serve_forever(background=True)
    yield get_socket_address(server.transport.sockets[0])


def serve_pipeclient():
    from pipeclient.layouts import MODBUS_TCP
    from server_stub import Server

    server = Server(layout=MODBUS_TCP)

    @server.route(READ_HOLDING_REGISTERS)
    async def read_registers(request):
        start_address, count = REQUEST.unpack(request.body)
        return REPLY.pack(2 * count, *REGISTERS[start_address : start_address + count])

    return server.listen(f"tcp://{LOOPBACK}:0")


@asynccontextmanager
async def connect_pymodbus(address):
    from pymodbus.client import AsyncModbusTcpClient

    host, port = split_address(address)
    with closing(AsyncModbusTcpClient(host, port=port)) as client:
        await client.connect()
        read_registers = partial(client.read_holding_registers, count=REGISTER_COUNT)
        yield Adapter(read_registers, unwrap=attrgetter("registers"), prepare=prepare_request)


@asynccontextmanager
async def connect_pipeclient(address):
    from pipeclient import connect
    from pipeclient.layouts import MODBUS_TCP

    async with connect(address, layout=MODBUS_TCP) as client:
        yield Adapter(
            lambda start_address: client.call(
                REQUEST.pack(start_address, REGISTER_COUNT), type=READ_HOLDING_REGISTERS
            ),
            unwrap=lambda reply: list(REPLY.unpack(reply.body)[1:]),
            prepare=prepare_request,
        )
