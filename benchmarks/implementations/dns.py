"""DNS: looking up A records, with dnspython and with a layout."""

import socket
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import dns.asyncbackend
import dns.asyncquery
import dns.message

from ..adapter import Adapter
from ..addresses import LOOPBACK, split_address
from ..programs import find_free_port, find_program, run_server_program

RECORDS = [(f"host{index}.bench.test.", f"192.0.2.{index}") for index in range(256)]
UNBOUND_CONFIG = """\
server:
  interface: {host}@{port}
  outgoing-interface: {host}
  do-ip6: no
  username: ""
  chroot: ""
  pidfile: ""
  directory: "{directory}"
  use-syslog: no
  verbosity: 0
  module-config: "iterator"
  local-zone: "." refuse
  local-zone: "test." static
"""


def prepare_query(body):
    name, ip = RECORDS[int(body[:2], 16)]
    return dns.message.make_query(name, "A"), ip


def prepare_bytes(body):
    query, ip = prepare_query(body)
    return query.to_wire(), socket.inet_aton(ip)


def get_ip_address(response):
    return response.answer[0][0].address


def get_layout(scheme):
    from pipeclient.layouts import DNS_TCP, DNS_UDP

    return DNS_TCP if scheme == "tcp" else DNS_UDP


def write_unbound_config(directory, port, records):
    """Return the path of a configuration that serves only the `(name, ip)` A records."""
    config_path = Path(directory, "unbound.conf")
    config_path.write_text(
        UNBOUND_CONFIG.format(host=LOOPBACK, port=port, directory=directory)
        + "".join(f'  local-data: "{name} 60 A {ip}"\n' for name, ip in records)
    )
    return config_path


@contextmanager
def serve_unbound(scheme):
    port = find_free_port()
    with TemporaryDirectory() as directory:
        config_path = write_unbound_config(directory, port, RECORDS)
        with run_server_program(
            [find_program("unbound"), "-d", "-c", config_path], port
        ) as address:
            yield f"{scheme}://{address}"


@asynccontextmanager
async def connect_dnspython(address, shared_socket):
    """A shared socket serves one query at a time; otherwise each query opens its own."""
    host, port = split_address(address)
    backend, is_tcp = dns.asyncbackend.get_backend("asyncio"), address.startswith("tcp")
    send_query = dns.asyncquery.tcp if is_tcp else dns.asyncquery.udp
    socket_type = socket.SOCK_STREAM if is_tcp else socket.SOCK_DGRAM
    async with await backend.make_socket(
        socket.AF_INET, socket_type, 0, None, (host, port)
    ) as shared:
        call = partial(
            send_query,
            where=host,
            port=port,
            backend=backend,
            sock=shared if shared_socket else None,
        )
        yield Adapter(call, unwrap=get_ip_address, prepare=prepare_query)


@asynccontextmanager
async def connect_pipeclient(address, parse=True):
    from pipeclient import connect

    async with connect(address, layout=get_layout(address[:3])) as client:
        call = partial(client.call, idempotent=True)
        if parse:
            yield Adapter(
                lambda query: call(query.to_wire()),
                unwrap=lambda reply: get_ip_address(dns.message.from_wire(reply.body)),
                prepare=prepare_query,
            )
        else:
            yield Adapter(call, unwrap=lambda reply: reply.body[-4:], prepare=prepare_bytes)
