"""Further rows against each one's closest peer. They have no targets."""

from ..addresses import LOOPBACK
from ..bodies import KIB
from ..report import format_table
from ..run import DEFAULT_ROUNDS
from .matrix import (
    PIPECLIENT,
    Setup,
    create_entries,
    create_grpcio_setups,
    create_grpcio_stream_setups,
    create_job,
    create_pipeclient_setup,
    create_server_job,
    create_workload,
)
from .rows import Row, measure_each_row

MANY_TASKS = create_workload("calls", tasks=256)
ONE_TASK = create_workload("calls")


def compare_with_grpcio(run):
    def create_row(name, setup, peer_setups, workload):
        subject, *peers = create_entries([setup, *peer_setups], workload)
        return Row(name, subject, peers)

    rows = [
        create_row(
            f"server stream, {size_name} items",
            create_pipeclient_setup(),
            create_grpcio_stream_setups(),
            create_workload("items", size=size, count=run.scale_count(count)),
        )
        for size_name, size, count in [("64 B", 64, 1000), ("64 KiB", 64 * KIB, 250)]
    ]
    tls = {"certificate_directory": run.certificate_directory}
    tls_server = create_server_job(address=f"tls://{LOOPBACK}:0", **tls)
    rows += [
        create_row(
            "TLS, 256 tasks",
            create_pipeclient_setup(server=tls_server, **tls),
            create_grpcio_setups(**tls),
            MANY_TASKS,
        ),
        create_row(
            "typed calls (grpcio: protobuf), 256 tasks",
            create_pipeclient_setup("connect_typed", server=create_server_job(typed=True)),
            create_grpcio_setups(typed=True),
            MANY_TASKS,
        ),
    ]
    measured_rows = measure_each_row(run, rows, default_rounds=DEFAULT_ROUNDS)
    return format_table(
        "Server streams, TLS and typed calls, beside grpcio",
        "Items or requests a second, with pipeclient on trio. Bodies are 64 B unless the row says "
        "otherwise.",
        [measured.format_peer_cells() for measured in measured_rows],
    )


def compare_layouts(run):
    return format_table(
        "Layouts, beside each protocol's own asyncio client",
        "Requests a second, with both clients against the same server; pipeclient runs 256 tasks "
        "on one connection. CPU is the client's, in microseconds a request. For DNS both sides "
        "encode and parse with dnspython, except where pipeclient returns raw bytes.",
        [
            measured.format_peer_cells()
            | {
                "pipeclient CPU": measured.format_subject("cpu_us"),
                "peer CPU": measured.results.format_figure(measured.find_fastest(), "cpu_us"),
            }
            for measured in measure_each_row(
                run, create_layout_rows(), default_rounds=DEFAULT_ROUNDS
            )
        ],
    )


def create_layout_rows():
    def create_row(name, server, pipeclient_job, peer_name, peer_clients):
        subject = Setup(PIPECLIENT, pipeclient_job, server).create_throughput_entry(MANY_TASKS)
        peers = [
            Setup(peer_name, client, server).create_throughput_entry(workload)
            for client, workload in peer_clients
        ]
        return Row(name, subject, peers)

    modbus = create_job("modbus:connect_pipeclient", loop="trio")
    pymodbus = [(create_job("modbus:connect_pymodbus"), ONE_TASK)]  # its lock serializes requests
    for name, server in {
        "pymodbus": create_job("modbus:serve_pymodbus"),
        "server_stub": create_job("modbus:serve_pipeclient", loop="trio"),
    }.items():
        yield create_row(f"Modbus TCP, against {name}", server, modbus, "pymodbus", pymodbus)

    dns = create_job("dns:connect_pipeclient", loop="trio")
    shared = create_job("dns:connect_dnspython", shared_socket=True), ONE_TASK
    separate = shared[0].with_options(shared_socket=False), create_workload("calls", tasks=16)
    for name, scheme, pipeclient_job, dnspython in [
        ("DNS over UDP, against unbound", "udp", dns, [shared, separate]),
        ("DNS over TCP, against unbound", "tcp", dns, [shared]),
        ("DNS over TCP, against unbound, as bytes", "tcp", dns.with_options(parse=False), [shared]),
    ]:
        unbound = create_job("dns:serve_unbound", scheme=scheme)
        yield create_row(name, unbound, pipeclient_job, "dnspython", dnspython)
