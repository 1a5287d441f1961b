"""The working tree against a baseline commit, for a program that uses no optional feature.

Each version's client runs against its own server.
"""

from dataclasses import replace

from ..environments import RELEASE_COMMIT, WORKING_TREE
from ..report import format_table
from ..run import select_best_figures
from ..targets import Target
from .matrix import CLIENT_FUNCTIONS, create_job, create_pipeclient_setup, create_workload
from .rows import compute_ratio

MAX_LOSS = 0.03


def format_precise_percent(ratio):
    return f"{ratio:.1%}"


MIN_RATE = Target(1 - MAX_LOSS, format_value=format_precise_percent)
MAX_COST = Target(1 + MAX_LOSS, is_upper_bound=True, format_value=format_precise_percent)


def compare_times(run):
    batch = create_workload("batches", count=run.scale_count(10_000))
    one_task, many_tasks = create_workload("calls"), create_workload("calls", tasks=256)
    figures = {
        "calls a second": ("rate", MIN_RATE),
        "client CPU µs": ("cpu_us", None),
        "server CPU µs": ("server_cpu_us", None),
    }
    rows = []
    for client, name, workload in [
        ("trio", "one call at a time", one_task),
        ("trio", "256 tasks", many_tasks),
        ("trio", "`call_many` of 10,000", batch),
        ("asyncio", "one call at a time", one_task),
        ("asyncio", "256 tasks", many_tasks),
        ("blocking", "one thread", create_workload("blocking_calls")),
        ("blocking", "16 threads", create_workload("blocking_calls", threads=16)),
    ]:
        # A blocking adapter cannot await the request for the server's CPU time.
        entries = [
            setup.create_throughput_entry(workload, include_server_cpu=client != "blocking")
            for setup in create_version_setups(run, client)
        ]
        row = f"time, {client}, {name}"
        rows += compare_versions(run, row, entries, figures, seconds=0.2, default_rounds=21)
    return format_table(
        f"Time, against {run.baseline_commit}",
        "64 B calls. Each figure is the best of its interleaved rounds, since background load can "
        "only make a round slower.",
        rows,
    )


def compare_instruction_counts(run):
    """Only pipelined calls: a lone call polls, so its count depends on timing."""
    batch = create_workload("batches", count=run.scale_count(5000))
    many_tasks = create_workload("counted_calls", count=run.scale_count(5120), tasks=256)
    figures = {"client": ("instructions", MAX_COST), "server": ("server_instructions", MAX_COST)}
    rows = []
    for client, name, workload in [
        ("trio", "256 tasks", many_tasks),
        ("asyncio", "256 tasks", many_tasks),
        ("asyncio", "`call_many` of 5,000", batch),
    ]:
        entries = [
            replace(
                setup.create_entry("measure_instructions", workload=workload), use_callgrind=True
            )
            for setup in create_version_setups(run, client)
        ]
        row = f"instructions, {client}, {name}"
        rows += compare_versions(run, row, entries, figures, default_rounds=1)
    return format_table(
        f"Instructions, against {run.baseline_commit}",
        "User-space instructions for each 64 B call, counted by callgrind. Load on the machine "
        "changes a count only through the number of calls that share a read.",
        rows,
    )


def create_version_setups(run, client):
    # The released server runs only on trio, and both versions must use the same backend.
    is_release = run.baseline_commit.startswith(RELEASE_COMMIT)
    server_loop = "trio" if client == "trio" or is_release else "uvloop"
    server = create_job("pipeclient_server:serve_echo", loop=server_loop)
    setup = create_pipeclient_setup(CLIENT_FUNCTIONS[client], server=server)
    return [
        replace(setup, name=name, environment=name) for name in (run.baseline_commit, WORKING_TREE)
    ]


def compare_versions(run, row, entries, figures, **options):
    """Yield a table row for each of `figures`, which maps a heading to its key and its target."""
    baseline = run.baseline_commit
    results = run.run_comparison(
        row, entries, baselines=[baseline], aggregate=select_best_figures, **options
    )
    for heading, (key, target) in figures.items():
        if not results or any(key not in version for version in results.values()):
            continue
        ratio = compute_ratio(results, WORKING_TREE, baseline, key)
        if target:
            run.check_target(f"{row}, {heading}", ratio, target, f"against {baseline}")
        cells = {name: results.format_figure(name, key) for name in (baseline, WORKING_TREE)}
        ratio_cell = {"ratio": format_precise_percent(ratio)} if ratio else {}
        yield {"workload": row, "figure": heading} | cells | ratio_cell
