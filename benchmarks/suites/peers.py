"""The rows whose target is a multiple of the fastest peer's rate."""

from ..bodies import KIB, MIB
from ..processes import Job
from ..report import MISSING, format_ratio, format_table
from ..run import Entry
from ..targets import Target
from .matrix import (
    DELAYED_LINK,
    PIPECLIENT,
    RAW_ASYNCIO,
    Setup,
    create_aio_setup,
    create_blocking_library_setups,
    create_client_entry,
    create_entries,
    create_grpcio_setups,
    create_grpcio_stream_setups,
    create_job,
    create_library_setups,
    create_peer_setup,
    create_server_job,
    create_transport_setups,
    create_workload,
)
from .rows import LIBRARY, TRANSPORT, Row, measure_each_row, measure_rows

REDIS_PY, GLIDE = "redis-py", "valkey-glide"


def compare_echo(run):
    measured_rows = [
        measured
        for name, rows in create_echo_rows(run).items()
        for measured in measure_rows(run, rows, name=name, headline=True)
    ]
    return format_table(
        "Echo, beside the fastest peers",
        "Requests a second, with 64 B bodies unless the row says otherwise. The trio client uses "
        "the trio server, and the other clients the server on uvloop. A compiled transport has a "
        "hand-written ID map and no timeouts. Where pipeclient has `call_many`, a peer starts "
        "1,000 calls and then awaits them.",
        map(format_class_cells, measured_rows),
    ) + format_table(
        "Echo, for each peer",
        "Requests a second. thriftpy2 and `multiprocessing.managers` have a connection for each "
        "thread, and use 8 threads for 1 MiB bodies. Raw asyncio is not a peer: it is a bare "
        "`asyncio.Protocol` on uvloop, with no timeouts, limits or cancellation.",
        format_reference_rows(measured_rows),
    )


def format_class_cells(measured):
    cells = {"workload": measured.row.name, PIPECLIENT: measured.format_subject()}
    for heading, peer_class in {"RPC library": LIBRARY, "compiled transport": TRANSPORT}.items():
        name = measured.find_fastest(peer_class)
        figure = measured.results.format_figure(name)
        cells[f"fastest {heading}"] = f"{name}, {figure}" if name else MISSING
        cells[f"ratio to the {heading.split()[1]}"] = format_ratio(
            measured.compute_ratio(peer_class)
        )
    return cells


def format_reference_rows(measured_rows):
    """Return a row for each peer, with a column for each workload."""
    columns = {measured.row.name.split(", ", 2)[-1]: measured.results for measured in measured_rows}
    names = dict.fromkeys(
        entry.name for measured in measured_rows for entry in measured.row.references
    )
    return [
        {"peer": name}
        | {heading: results.format_figure(name) for heading, results in columns.items()}
        for name in names
    ]


def create_echo_rows(run):
    """Return groups of rows by name. A group's rows share their peers' rounds."""
    groups = {}

    def add_group(name, workload, peer_entries, baselines, **targets):
        groups[f"echo, {name}"] = [
            Row(
                f"echo, {client}, {name}",
                create_client_entry(client, workload),
                peer_entries,
                target,
                baselines,
            )
            for client, target in targets.items()
        ]

    libraries, blocking_libraries = create_library_setups(), create_blocking_library_setups()
    transports = [*create_transport_setups(), create_peer_setup(RAW_ASYNCIO)]
    for name, thread_count, target in [
        ("one thread", 1, Target(1.2, 2)),
        ("16 threads", 16, Target(2, 4)),
    ]:
        threads = create_workload("blocking_calls", threads=thread_count)
        peers = create_entries([*blocking_libraries, *create_grpcio_setups("blocking")], threads)
        add_group(name, threads, peers, ("thriftpy2", "managers"), blocking=target)

    one_task = create_workload("calls")
    thriftpy2 = create_peer_setup("thriftpy2", function="connect_aio")
    add_group(
        "one call at a time",
        one_task,
        create_entries([*libraries, thriftpy2, *transports], one_task),
        ("picows",),
        asyncio=Target(1, 2),
        trio=Target(0.7, 1),
    )
    many_tasks = create_workload("calls", tasks=256)
    add_group(
        "256 tasks",
        many_tasks,
        create_entries([*libraries, *transports], many_tasks),
        ("pyzmq",),
        asyncio=Target(1, 1.3),
        trio=Target(0.7, 1),
    )
    # A transport's calls are plain futures, which are cheaper to await in order than to gather.
    peer_batch = create_workload("batches", count=run.scale_count(1000))
    add_group(
        "`call_many` of 10,000",
        peer_batch.with_options(count=run.scale_count(10_000)),
        create_entries(libraries, peer_batch)
        + create_entries(transports, peer_batch.with_options(method="send_then_receive")),
        ("pyzmq",),
        **dict.fromkeys(["asyncio", "trio", "blocking"], Target(1.3, 2)),
    )
    large_calls = create_workload("calls", size=MIB, tasks=8)
    large_setups = [
        *create_library_setups(True),
        *transports,
        create_peer_setup("pyzmq", copy=False),
    ]
    add_group(
        "1 MiB, 8 tasks",
        large_calls,
        create_entries(large_setups, large_calls)
        + create_entries(
            blocking_libraries, create_workload("blocking_calls", size=MIB, threads=8)
        ),
        ("picows",),
        asyncio=Target(1, 1.5),
    )
    return groups


def compare_streams(run):
    def create_row(name, setup, workload, count, peer_count, target, **options):
        subject = setup.create_throughput_entry(
            workload.with_options(count=run.scale_count(count)), **options
        )
        peer_workload = workload.with_options(count=run.scale_count(peer_count))
        peers = create_entries(create_grpcio_stream_setups(), peer_workload, **options)
        return Row(name, subject, peers, target)

    setup = create_aio_setup(server=create_server_job("uvloop", request_streams=True))
    rows = [
        create_row(f"{shape}, {size_name} items", setup, workload.with_options(size=size), *rest)
        for shape, workload in [
            ("upload", create_workload("uploads")),
            ("bidirectional stream", create_workload("items", method="echo_items")),
        ]
        for size_name, size, *rest in [
            ("64 B", 64, 10_000, 500, Target(10, 20)),
            ("64 KiB", 64 * KIB, 250, 250, Target(2, 3)),
        ]
    ]
    link_row = create_row(
        "stream of 64 KiB items, 20 ms link",
        create_aio_setup(),
        create_workload("items", size=64 * KIB),
        count=250,
        peer_count=250,
        target=Target(1.2, 2),
        relay=DELAYED_LINK,
    )
    measured_rows = measure_each_row(run, rows, headline=True)
    # Flow control windows need several round trips to grow.
    measured_rows += measure_rows(run, [link_row], headline=True, seconds=0.8, default_rounds=3)
    return format_table(
        "Streams, beside grpcio",
        "Items a second, on uvloop. A stream has 250 items of 64 KiB, or 10,000 of 64 B (grpcio: "
        "500), and a bidirectional one echoes them. grpcio's figure is the best of its two "
        "clients and two servers. The link is a loopback relay with a 20 ms round trip.",
        [measured.format_peer_cells() for measured in measured_rows],
    )


def compare_protocols(run):
    measured_rows = measure_each_row(
        run, [*create_redis_rows(run), create_jsonrpc_row()], headline=True
    )
    return format_table(
        "Redis and JSON-RPC, beside their own libraries",
        "Requests a second, for 64 B values; asyncio runs on uvloop. Every Redis client uses the "
        "same `redis-server`. redis-py has hiredis, and a connection for each task. A batch is a "
        "pipeline, not a transaction. Each JSON-RPC library uses its own server.",
        [measured.format_peer_cells() for measured in measured_rows],
    )


def create_redis_rows(run):
    def create_setup(name, function, **options):
        connect = create_job(f"redis:connect_{function}", **options)
        return Setup(name, connect, create_job("redis:serve"))

    def create_row(name, setups, workload, target, baseline):
        subject, *peers = create_entries(setups, workload)
        return Row(f"Redis GET, {name}", subject, peers, target, (baseline,))

    blocking_peers = [
        create_setup(REDIS_PY, "redis_blocking"),
        create_setup(GLIDE, "glide_blocking"),
    ]
    aio_setups = [create_setup(PIPECLIENT, "pipeclient_aio"), create_setup(GLIDE, "glide_aio")]
    yield create_row(
        "blocking, one thread",
        [create_setup(PIPECLIENT, "pipeclient_blocking"), *blocking_peers],
        create_workload("blocking_calls"),
        Target(1, 1.5),
        REDIS_PY,
    )
    yield create_row(
        "asyncio, 256 tasks",
        [*aio_setups, create_setup(REDIS_PY, "redis_aio", connection_count=256)],
        create_workload("calls", tasks=256),
        Target(3, 5),
        GLIDE,
    )
    yield create_row(
        "asyncio, `call_many` of 1,000",
        [*aio_setups, *blocking_peers],
        create_workload("batches", count=run.scale_count(1000)),
        Target(1.3, 2),
        GLIDE,
    )


def create_jsonrpc_row():
    suffixes = {PIPECLIENT: "pipeclient", "python-lsp-jsonrpc": "pylsp", "tw2-jsonrpc": "tw2"}
    setups = [
        Setup(name, create_job(f"jsonrpc:connect_{suffix}"), create_job(f"jsonrpc:serve_{suffix}"))
        for name, suffix in suffixes.items()
    ]
    subject, *peers = create_entries(setups, create_workload("calls", tasks=256))
    return Row("JSON-RPC, asyncio, 256 tasks", subject, peers, Target(3))


def compare_imports(run):
    def create_entry(name, module):
        return Entry(name, Job("startup:measure_import_time", module=module))

    peers = [create_entry("`import grpc`", "grpc")]
    rows = [
        Row(f"`import {module}`", create_entry(module, module), peers, Target(1.5, 3))
        for module in ("pipeclient.blocking", "pipeclient.aio")
    ]
    return format_table(
        "Import time",
        "Milliseconds, in a new interpreter. The ratio is the peer's time over pipeclient's.",
        [measured.format_peer_cells("ms") for measured in measure_rows(run, rows, name="imports")],
    )
