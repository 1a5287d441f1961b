"""pipeclient's interfaces and transports, compared with each other."""

from ..addresses import LOOPBACK
from ..bodies import KIB, MIB, MIXED_SIZES, get_body_count, get_sizes
from ..implementations import pipeclient_protocol as route
from ..report import format_table
from .matrix import HEADERS, create_pipeclient_setup, create_server_job, create_workload

BODIES = {"16 B": 16, "256 KiB": 256 * KIB, "mixed": MIXED_SIZES}
MAX_DATAGRAM_SIZE = 65_507


def create_interface_entries(run, size):
    count = run.scale_count(get_body_count(size, max_bytes=16 * MIB, max_count=5000))
    batch = create_workload("batches", size=size, count=count)
    items = create_workload("items", size=size, count=count)
    tasks = create_workload("calls", size=size, tasks=run.scale_count(256))
    tls = {"certificate_directory": run.certificate_directory}
    tls_server = create_server_job(address=f"tls://{LOOPBACK}:0", **tls)
    unix_server = create_server_job(address=f"unix://{run.directory}/{sum(get_sizes(size))}.sock")
    variants = {
        "`call`, one at a time": (create_pipeclient_setup(), tasks.with_options(tasks=1)),
        "`call`, 256 tasks": (create_pipeclient_setup(), tasks),
        "`send`, then `receive`": (
            create_pipeclient_setup(),
            batch.with_options(method="send_then_receive"),
        ),
        "`call_many` over TCP": (create_pipeclient_setup(), batch),
        "`map`": (create_pipeclient_setup(), batch.with_options(method="map")),
        "`submit`": (create_pipeclient_setup(), batch.with_options(method="submit")),
        "`notify`": (
            create_pipeclient_setup(),
            create_workload("notifications", size=size, count=count),
        ),
        "`stream`": (create_pipeclient_setup(), items),
        "pushes": (
            create_pipeclient_setup("connect_for_pushes"),
            items.with_options(method="receive_pushes"),
        ),
        "thread handlers": (create_pipeclient_setup(type=route.THREAD), batch),
        "keyed handlers": (create_pipeclient_setup(type=route.KEYED), batch),
        "unordered handlers": (create_pipeclient_setup(type=route.UNORDERED), batch),
        "two headers each way": (
            create_pipeclient_setup(type=route.HEADERS, headers=HEADERS),
            batch,
        ),
        "typed, 256 tasks": (
            create_pipeclient_setup("connect_typed", server=create_server_job(typed=True)),
            tasks,
        ),
        "pool of one, 256 tasks": (create_pipeclient_setup("connect_pool"), tasks),
        "pool of one, `call_many`": (create_pipeclient_setup("connect_pool"), batch),
        "`blocking`, `call_many`": (create_pipeclient_setup("connect_blocking"), batch),
        "`aio`, 256 tasks": (create_pipeclient_setup("connect_aio"), tasks),
        "TLS": (create_pipeclient_setup(server=tls_server, **tls), batch),
        "Unix socket": (create_pipeclient_setup(server=unix_server), batch),
        "a layout": (
            create_pipeclient_setup(server=create_server_job(layout=True), layout=True),
            batch,
        ),
    }
    if max(get_sizes(size)) < MAX_DATAGRAM_SIZE:
        udp_server = create_server_job(address=f"udp://{LOOPBACK}:0")
        variants["UDP"] = create_pipeclient_setup(server=udp_server, idempotent=True), batch
    return [
        setup.create_throughput_entry(workload, name=name)
        for name, (setup, workload) in variants.items()
    ]


def compare_interfaces(run):
    columns = {
        body: run.run_comparison(
            f"interfaces, {body}", create_interface_entries(run, size), seconds=0.12
        )
        for body, size in BODIES.items()
    }
    names = dict.fromkeys(
        name for results in columns.values() for name in [*results, *results.statuses]
    )
    return format_table(
        "Interfaces and transports",
        "Messages a second, on trio; `blocking` and `aio` use the server on uvloop. Handlers, "
        "headers and transports are timed through `call_many`. "
        "Of 64 mixed bodies, 48 are 16 B, 15 are 4 KiB and one is 256 KiB.",
        [
            {"interface": name}
            | {body: results.format_figure(name) for body, results in columns.items()}
            for name in names
        ],
    )
