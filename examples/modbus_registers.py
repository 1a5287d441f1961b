"""Read any number of holding registers from unit 1, with all the requests in flight together.

python examples/modbus_registers.py ADDRESS FIRST COUNT
"""

import struct
import sys

import trio

import pipeclient
from pipeclient.layouts import MODBUS_TCP

READ_HOLDING_REGISTERS = 3
MAX_REGISTERS_PER_REQUEST = 125


async def main(address: str, first_register: int, count: int) -> None:
    end = first_register + count
    requests = [
        struct.pack(">HH", start, min(MAX_REGISTERS_PER_REQUEST, end - start))
        for start in range(first_register, end, MAX_REGISTERS_PER_REQUEST)
    ]
    # Devices queue only a few requests; the device's manual gives the limit.
    limits = pipeclient.Limits(max_in_flight=8)
    async with pipeclient.connect(address, layout=MODBUS_TCP, limits=limits) as client:
        replies = await client.call_many(
            requests, type=READ_HOLDING_REGISTERS, headers={"unit": 1}, idempotent=True
        )
    for reply in replies:
        if reply.type & 0x80:
            sys.exit(f"the device answered with exception code {reply.body[0]}")
        for (register,) in struct.iter_unpack(">H", reply.body[1:]):
            print(register)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    try:
        trio.run(main, sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
    except (pipeclient.PipeError, ValueError) as error:
        sys.exit(str(error))
