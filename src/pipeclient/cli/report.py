"""The output of `pipeclient bench`: a progress bar, then tables or JSON."""

import json
import sys
from typing import Final

import trio
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn
from rich.table import Column, Table

from .bench import BenchmarkRun

_PERCENTILES: Final = frozendict({"p50": 50, "p90": 90, "p99": 99, "p99.9": 99.9, "max": 100})
_BAR_WIDTH: Final = 40


async def show_progress(run: BenchmarkRun) -> None:
    """Show a progress bar on standard error, if that is a terminal, until cancelled."""
    console = Console(stderr=True)
    if not (console.is_interactive and sys.stderr.isatty()):
        return
    columns = BarColumn(), TaskProgressColumn(), "{task.description}"
    with Progress(*columns, console=console, transient=True, auto_refresh=False) as progress:
        bar = progress.add_task("", total=1)
        while True:
            counts = f"{run.latencies.count:,} replies, {run.errors.total():,} errors"
            progress.update(bar, completed=run.progress_fraction, description=counts, refresh=True)
            await trio.sleep(0.25)  # Infrequent, since rendering adds to the measured latency.


def print_json(run: BenchmarkRun) -> None:
    latencies = run.latencies
    report = {
        "seconds": run.seconds,
        "replies": latencies.count,
        "rate": _compute_rate(run),
        "errors": run.errors,
        "unsent": run.unsent_count,
        "latency": {name: latencies.get_percentile(p) for name, p in _PERCENTILES.items()},
        "histogram": [{"up_to": bound, "count": count} for bound, count in latencies.get_rows()],
    }
    print(json.dumps(report), flush=True)


def print_tables(run: BenchmarkRun) -> None:
    console = Console(highlight=False, markup=False)
    console.print(_build_summary(run))
    if rows := run.latencies.get_rows():
        console.print()
        console.print(_build_histogram(rows, "#" if console.options.ascii_only else "█"))


def _build_summary(run: BenchmarkRun) -> Table:
    table = Table.grid(Column(style="bold"), Column(), padding=(0, 2))
    table.add_row("Replies", f"{run.latencies.count:,} in {run.seconds:.2f} s")
    rate = _compute_rate(run)
    table.add_row("Rate", f"{rate:,.{0 if rate >= 100 else 1}f} a second")
    kinds = ", ".join(f"{name} ({count:,})" for name, count in run.errors.most_common(5))
    table.add_row("Errors", f"{run.errors.total():,}: {kinds}" if kinds else "0")
    if run.unsent_count:
        table.add_row("Unsent", f"{run.unsent_count:,} were due: the run fell behind --rate")
    for name, percent in _PERCENTILES.items():
        if (seconds := run.latencies.get_percentile(percent)) is not None:
            table.add_row(name, _format_duration(seconds))
    return table


def _build_histogram(rows: list[tuple[float, int]], block: str) -> Table:
    numbers = (Column(name, justify="right", no_wrap=True) for name in ("Up to", "Replies"))
    table = Table(*numbers, Column(style="cyan", overflow="crop"), box=None, pad_edge=False)
    max_count = max(count for _, count in rows)
    for bound, count in rows:
        bar = block * round(_BAR_WIDTH * count / max_count)
        table.add_row(_format_duration(bound), f"{count:,}", bar)
    return table


def _compute_rate(run: BenchmarkRun) -> float:
    return run.latencies.count / run.seconds if run.seconds else 0


def _format_duration(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.4g} s"
