"""How CPU cost and memory scale with the load."""

import statistics
from dataclasses import replace
from itertools import combinations

from ..bodies import KIB, MIB
from ..processes import Job, Worker
from ..report import format_number, format_percent, format_ratio, format_table
from ..run import select_best_figures
from ..targets import Target
from .matrix import (
    PIPECLIENT,
    RAW_ASYNCIO,
    Setup,
    create_job,
    create_peer_setup,
    create_pipeclient_setup,
    create_server_job,
    create_workload,
)


def create_upper_bound(must):
    return Target(must, is_upper_bound=True, format_value=format_number)


MAX_GROWTH = Target(2.5, is_upper_bound=True)
MAX_KIB_PER_CONNECTION, MAX_ADDED_THREADS = create_upper_bound(20), create_upper_bound(8)
MIN_RELATIVE_RATE = Target(0.8, format_value=format_percent)
MAX_GROWTH_MIB, MAX_UPLOAD_GROWTH_MIB = create_upper_bound(10), create_upper_bound(64)
RAISED_LIMITS = {"max_in_flight": 2**18, "max_frame": 128 * MIB, "max_buffer": 256 * MIB}


def measure_connections(run):
    return format_table(
        "Many idle connections",
        "Memory is the server's resident set, without kernel memory. The rates are those of one "
        "more client, with 256 tasks.",
        measure_connection_rows(run),
    )


def measure_growth(run):
    return format_table(
        "Growth of cost",
        "Microseconds for each, at sizes in ascending order, in the best round. The growth is the "
        "largest increase from one size to a larger. Rows at ten times the usual size raise the "
        "limits to fit.",
        measure_growth_rows(run),
    )


def measure_memory(run):
    return format_table(
        "Memory",
        "Growth of the resident set after a warm-up, in MiB, and the relative rate of concurrent "
        "calls.",
        measure_memory_rows(run),
    )


def measure_upload_memory(run):
    server = create_server_job("uvloop", request_streams=True)
    job = Job("memory:run_long_upload", size=run.scale_count(5 * 1024) * MIB)
    return format_table(
        "Memory during an upload",
        "Peak growth of the resident set, in MiB, with 64 KiB items and both ends on uvloop.",
        [measure_memory_row(run, "a 5 GiB upload", server, job, MAX_UPLOAD_GROWTH_MIB)],
    )


def measure_connection_rows(run):
    count = run.scale_count(19_000)
    threaded_setup = Setup(
        "thread per client",
        create_peer_setup(RAW_ASYNCIO).connect,
        create_job("thread_per_client:serve"),
    )
    for setup, idle_job in [
        (
            create_pipeclient_setup(),
            create_job("pipeclient_client:open_idle_connections", loop="trio", count=count),
        ),
        (threaded_setup, create_job("thread_per_client:open_idle_connections", count=count)),
    ]:
        label = f"idle connections: {setup.name}"
        if not (figures := run.run_measurement(label, measure_idle_connections, setup, idle_job)):
            continue
        relative_rate = figures["loaded_rate"] / figures["baseline_rate"]
        if setup.name == PIPECLIENT:
            for name, value, target in [
                ("KiB each", figures["kib_per_connection"], MAX_KIB_PER_CONNECTION),
                ("threads added", figures["threads"], MAX_ADDED_THREADS),
                ("relative rate", relative_rate, MIN_RELATIVE_RATE),
            ]:
                run.check_target(f"idle connections, {name}", value, target)
        yield {
            "server": setup.name,
            "connections": f"{count:,}",
            "KiB each": format_number(figures["kib_per_connection"]),
            "threads added": f"{figures['threads']:,}",
            "baseline rate": format_number(figures["baseline_rate"]),
            "rate with them": format_number(figures["loaded_rate"]),
            "relative rate": format_percent(relative_rate),
        }


def measure_idle_connections(run, setup, idle_job):
    import psutil

    # A second server has no idle connections, so that the two measurements can be interleaved.
    with (
        Worker() as server,
        Worker() as baseline_server,
        Worker() as active_client,
        Worker() as idle_client,
    ):
        addresses = {
            "loaded_rate": server.run(setup.server),
            "baseline_rate": baseline_server.run(setup.server),
        }
        client_job = setup.create_throughput_entry(
            create_workload("calls", tasks=256)
        ).client.with_options(seconds=run.scale_duration(0.3))

        def measure_rates():
            return [
                active_client.run(client_job.with_options(address=address))["rate"]
                for address in addresses.values()
            ]

        measure_rates()  # a warm-up, to exclude the active client's memory
        process = psutil.Process(server.pid)
        memory, threads = process.memory_info().rss, process.num_threads()
        idle_client.run(idle_job.with_options(address=addresses["loaded_rate"]))
        figures = {
            "kib_per_connection": (process.memory_info().rss - memory)
            / idle_job.options["count"]
            / KIB,
            "threads": process.num_threads() - threads,
        }
        rounds = zip(*(measure_rates() for _ in range(run.get_round_count())), strict=True)
        return figures | dict(zip(addresses, map(statistics.median, rounds), strict=True))


def measure_growth_rows(run):
    def measure_row(name, setup, sizes, create_sized_workload, per_mib=False, is_paced=False):
        def create_entry(size):
            connect = Job(
                "growth:connect_with_open_window", loop="trio", count=size, limits=RAISED_LIMITS
            )
            sized_setup = replace(setup, connect=connect) if is_paced else setup
            # The largest take seconds, so the best round replaces a warm-up.
            return sized_setup.create_throughput_entry(
                create_sized_workload(size), name=f"{size:,}", warm_up=False
            )

        entries = list(map(create_entry, sizes))
        results = run.run_comparison(
            f"growth of {name}",
            entries,
            seconds=0.15,
            default_rounds=2,
            aggregate=select_best_figures,
        )
        if len(results) < len(sizes):
            return None
        costs = [1e6 / results[f"{size:,}"]["rate"] / (size if per_mib else 1) for size in sizes]
        growth = max(larger / smaller for smaller, larger in combinations(costs, 2))
        run.check_target(f"growth of {name}", growth, MAX_GROWTH)
        return {
            "cost of": name,
            "sizes": " / ".join(results),
            "cost": " / ".join(map(format_number, costs)),
            "growth": format_ratio(growth),
        }

    def create_batch_workload(count):
        return create_workload("batches", count=count)

    def create_frame_workload(mib):
        return create_workload("calls", size=mib * (KIB if run.quick else MIB))

    def measure_tenfold_row(name, base_count, target, **options):
        sizes = run.scale_count(base_count), 10 * run.scale_count(base_count)
        return measure_row(
            name,
            raised_limit_setup,
            sizes,
            lambda size: Job(f"growth:prepare_{target}", count=size, **options),
            is_paced=target in ("in_flight_requests", "actor_keys"),
        )

    raised_limit_setup = create_pipeclient_setup(
        server=create_server_job(limits=RAISED_LIMITS), limits=RAISED_LIMITS
    )
    counts = [run.scale_count(count) for count in (1000, 30_000, 300_000)]
    yield measure_row(
        "a request in `call_many`", create_pipeclient_setup(), counts, create_batch_workload
    )
    yield measure_row(
        "a MiB of a body",
        create_pipeclient_setup(),
        (1, 4, 15),
        create_frame_workload,
        per_mib=True,
    )
    yield measure_tenfold_row("a request in flight", 10_000, "in_flight_requests")
    yield measure_tenfold_row(
        "a pending timeout", 10_000, "in_flight_requests", varied_timeouts=True
    )
    yield measure_tenfold_row("a cancel", 10_000, "in_flight_requests", cancel=True)
    yield measure_tenfold_row("an actor key", 1000, "actor_keys")
    yield measure_tenfold_row("a stream", 500, "streams")
    yield measure_tenfold_row("a connection", 100, "connections")
    yield measure_row(
        "a MiB of a large frame", raised_limit_setup, (10, 100), create_frame_workload, per_mib=True
    )


def measure_memory_rows(run):
    def create_client_job(target, **options):
        return Job(f"memory:{target}", loop="trio", **options)

    for name, server, job in [
        (
            "after three million requests",
            create_server_job(),
            create_client_job(
                "run_many_requests", count=run.scale_count(10_000) * run.scale_count(300)
            ),
        ),
        (
            "peak over a `map` of a million items",
            create_server_job(),
            create_client_job("run_long_map", count=run.scale_count(1_000_000)),
        ),
        (
            "a 1 GiB stream that is never read",
            create_server_job(),
            create_client_job(
                "run_unread_stream",
                size=1024 * MIB,
                seconds=run.scale_duration(0.5),
                rounds=run.get_round_count(),
            ),
        ),
        (
            "peak with a subscriber that never reads pushes",
            create_job("pipeclient_server:serve_reference", loop="trio"),
            create_client_job("run_stalled_subscriber"),
        ),
    ]:
        yield measure_memory_row(run, name, server, job, MAX_GROWTH_MIB)


def measure_memory_row(run, name, server_job, job, target):
    label = f"memory, {name}"
    if not (figures := run.run_measurement(label, run_memory_job, server_job, job)):
        return None
    if "leaked_descriptors" in figures:  # the server buffers until it disconnects the subscriber
        leak_count = figures["leaked_descriptors"]
        run.check_target(f"{label}, open descriptors", leak_count, create_upper_bound(0))
    else:
        for side in "client", "server":
            run.check_target(f"{label}, {side} MiB", figures[side], target)
    cells = {"load": name} | {side: f"{figures[side]:.1f}" for side in ("client", "server")}
    if "relative_rate" in figures:
        cells["relative rate"] = format_percent(figures["relative_rate"])
    return cells


def run_memory_job(run, server_job, job):
    with Worker() as server, Worker() as client:
        return client.run(job.with_options(address=server.run(server_job), server_pid=server.pid))
