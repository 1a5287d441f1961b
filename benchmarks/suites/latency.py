"""Call latency at a fixed rate, and startup time."""

from dataclasses import replace

from ..bodies import KIB, MIB
from ..environments import RELEASE_COMMIT
from ..processes import Job
from ..report import format_number, format_percent, format_table
from ..run import Entry
from ..targets import Target
from .matrix import (
    PIPECLIENT,
    RAW_ASYNCIO,
    create_aio_setup,
    create_grpcio_setups,
    create_peer_setup,
    create_pipeclient_setup,
    create_workload,
)
from .rows import compute_ratio

NOTE = "Milliseconds from each call's scheduled start. Other traffic shares its connection."
MAX_RELATIVE_LATENCY = Target(1 / 3, is_upper_bound=True, format_value=format_percent)


def measure_row(run, name, setups, rate, background_workload=None, **options):
    entries = [
        setup.create_entry("measure_latency", rate=rate, background_workload=background_workload)
        for setup in setups
    ]
    return run.run_comparison(f"latency, {name}", entries, seconds=0.5, **options)


def format_latency_cells(name, results):
    """The release is only a target's baseline, so the table omits it."""
    return results and {"calls": name} | {
        f"{implementation} {percentile}": results.format_figure(implementation, f"{percentile}_ms")
        for implementation in [*results, *results.statuses]
        if implementation != RELEASE_COMMIT
        for percentile in ("p50", "p99")
    }


def measure_latency_under_load(run):
    rows = []
    release = replace(create_pipeclient_setup(), name=RELEASE_COMMIT, environment=RELEASE_COMMIT)
    bulk = create_workload("batches", count=run.scale_count(10_000))
    large_calls = create_workload("calls", size=MIB, tasks=8)
    for name, peer_setups, background_workload, documented_ms in [
        ("500 a second, beside `call_many`", [], bulk, 6.28),
        ("500 a second, beside 1 MiB calls", create_grpcio_setups(), large_calls, 6.99),
    ]:
        setups = [create_aio_setup(), release, *peer_setups]
        results = measure_row(
            run, name, setups, 500, background_workload, baselines=[RELEASE_COMMIT]
        )
        if not results:
            continue
        rows.append(format_latency_cells(name, results))
        run.check_target(
            f"latency, {name}, in ms",
            results.get(PIPECLIENT, {}).get("p50_ms"),
            Target(documented_ms / 3, is_upper_bound=True, format_value=format_number),
            f"a third of the median in the documentation of {RELEASE_COMMIT}",
        )
        run.check_target(
            f"latency, {name}",
            compute_ratio(results, PIPECLIENT, RELEASE_COMMIT, "p50_ms"),
            MAX_RELATIVE_LATENCY,
            f"against the median of {RELEASE_COMMIT} in this run",
        )
    note = f"{NOTE} Both ends run on uvloop, and 8 tasks make the 1 MiB calls."
    return format_table("Latency of a 64 B call beside bulk traffic", note, rows)


def measure_latency(run):
    setup, grpcio_setups = create_aio_setup(), create_grpcio_setups()
    raw_asyncio = create_peer_setup(RAW_ASYNCIO)
    streams = create_workload("items", count=run.scale_count(200), size=64 * KIB, tasks=4)
    rows = [
        format_latency_cells(name, measure_row(run, name, *arguments))
        for name, *arguments in [
            ("1,000 a second", [setup, *grpcio_setups, raw_asyncio], 1000),
            ("10,000 a second", [setup, raw_asyncio], 10_000),
            (
                "500 a second, beside 4 streams of 64 KiB items",
                [setup, *grpcio_setups],
                500,
                streams,
            ),
        ]
    ]
    return format_table("Latency of a 64 B call", f"{NOTE} Both ends run on uvloop.", rows)


def measure_startup(run):
    entries = [
        Entry("`import server_stub`", Job("startup:measure_import_time", module="server_stub")),
        Entry("a `Stub` starts and stops", Job("startup:measure_stub_startup")),
    ]
    results = run.run_comparison("startup", entries, seconds=0.15)
    rows = [
        {"operation": name, "milliseconds": results.format_figure(name, "ms")} for name in results
    ]
    return format_table("Server startup", "The import is timed in a new interpreter.", rows)
