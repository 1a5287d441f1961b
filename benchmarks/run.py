"""One run of the benchmarks: selects rows, interleaves their rounds and stores the results."""

import statistics
import sys
import traceback
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from time import perf_counter

from .environments import (
    RELEASE_COMMIT,
    WORKING_TREE,
    EnvironmentUnavailable,
    add_callgrind,
    create_environment,
)
from .processes import Job, JobFailed, Worker
from .report import MISSING, format_number

DEFAULT_ROUNDS = 3
PRUNING_THRESHOLD = 0.7  # of the score of the same implementation's best setup
MIN_ROUNDS_BEFORE_PRUNING = 2
ROUND_TIMEOUT, CALLGRIND_ROUND_TIMEOUT = 60, 300  # seconds


@dataclass(frozen=True, eq=False)
class Entry:
    """One setup of an implementation in a row. Of entries that share a name, the best is reported.

    Attributes:
        client: Runs one round, given `seconds` and the server's `address`, and returns figures.
        relay: Forwards the traffic between the client and the server.
        environment: The name that `create_environment` takes, for the client and the server.
        use_callgrind: Whether the client and the server run under callgrind.
        max_retries: How many times the whole row is repeated if this entry fails.
    """

    name: str
    client: Job
    server: Job | None = None
    relay: Job | None = None
    environment: str = WORKING_TREE
    use_callgrind: bool = False
    max_retries: int = 0


class RowResults(dict):
    """Each implementation's figures by name. `statuses` has the failed and skipped ones."""

    def __init__(self):
        super().__init__()
        self.statuses = {}

    def __bool__(self):
        return bool(len(self) or self.statuses)

    def format_figure(self, name, key="rate"):
        return format_number(self[name][key]) if name in self else self.statuses.get(name, MISSING)


def compute_medians(samples):
    return {key: statistics.median(sample[key] for sample in samples) for key in samples[0]}


def select_best_figures(samples):
    """Return the maximum rate, and the minimum of every other figure, which is a cost."""
    return {
        key: (max if key == "rate" else min)(sample[key] for sample in samples)
        for key in samples[0]
    }


@dataclass
class Run:
    filters: list[str]
    quick: bool
    rounds: int | None
    directory: Path
    suite: str = ""
    baseline_commit: str = RELEASE_COMMIT
    list_only: bool = False
    results: dict = field(default_factory=dict)
    errors: dict = field(default_factory=dict)
    skipped: dict = field(default_factory=dict)
    headlines: dict = field(default_factory=dict)
    targets: list = field(default_factory=list)
    _environments: dict = field(default_factory=dict)

    def scale_count(self, count):
        """Return `count`, or a hundredth of it in a quick run."""
        return max(2, count // 100) if self.quick else count

    def scale_duration(self, seconds):
        return 0.02 if self.quick else seconds

    def get_round_count(self, default=DEFAULT_ROUNDS):
        return 1 if self.quick else self.rounds or default

    def is_selected(self, label):
        """Whether to run `label`. With `list_only`, print the label instead."""
        label = label.replace("`", "")
        is_match = not self.filters or any(
            text.replace("`", "").lower() in label.lower() for text in self.filters
        )
        if is_match and self.list_only:
            print(label)
        return is_match and not self.list_only

    def select_entries(self, row, entries, baselines=()):
        """Return the entries that match the filters and, if any does, those in `baselines`."""
        names = dict.fromkeys(entry.name for entry in entries)
        selected_names = [name for name in names if self.is_selected(f"{row}: {name}")]
        if not selected_names:
            return []
        return [entry for entry in entries if entry.name in (*selected_names, *baselines)]

    def record_results(self, row, figures):
        self.results.setdefault(self.suite, {})[row] = figures

    def check_target(self, row, value, target, note="", is_complete=True):
        """Add `value` to the target report. A quick run or an incomplete row has no verdict."""
        cells = {"row": row} | target.format_cells(value) | {"note": note or MISSING}
        self.targets.append(cells if is_complete and not self.quick else cells | {"met": MISSING})

    def get_environment(self, name):
        if name not in self._environments:
            self._environments[name] = create_environment(name, self.directory)
        return self._environments[name]

    @contextmanager
    def catch_failure(self, label):
        """Record an exception or an unavailable environment under `label`, and continue."""
        try:
            yield
        except EnvironmentUnavailable as error:
            self.skipped[f"{self.suite}: {label}"] = str(error)
        except Exception as error:
            text = str(error) if isinstance(error, JobFailed) else traceback.format_exc()
            self.errors[f"{self.suite}: {label}"] = text
            print(f"FAILED {label}\n{text}", file=sys.stderr)

    @contextmanager
    def report_progress(self, label):
        start_time = perf_counter()
        yield
        print(f"{self.suite}: {label} ({perf_counter() - start_time:.1f} s)", file=sys.stderr)

    def run_measurement(self, label, function, *args):
        """Return `function(run, *args)`, a row without rounds, or None if unselected or failed."""
        if self.is_selected(label):
            with self.catch_failure(label), self.report_progress(label):
                self.record_results(label, figures := function(self, *args))
                return figures
        return None

    @cached_property
    def certificate_directory(self):
        """A directory with `ca.pem`, and a key and certificate for loopback in `server.pem`."""
        import trustme

        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.directory / "ca.pem")
        certificate = authority.issue_cert("127.0.0.1")
        certificate.private_key_and_cert_chain_pem.write_to_path(self.directory / "server.pem")
        return self.directory

    def run_comparison(self, row, entries, *, baselines=(), **options):
        return self.run_entries(row, self.select_entries(row, entries, baselines), **options)

    def run_entries(
        self, row, entries, *, seconds=0.3, default_rounds=DEFAULT_ROUNDS, aggregate=compute_medians
    ):
        """Run `entries` in interleaved rounds, and return their `RowResults`."""
        results = RowResults()
        if not entries:
            return results
        with self.report_progress(row):
            samples = self._collect_samples_with_retries(
                row, entries, self.scale_duration(seconds), self.get_round_count(default_rounds)
            )
        for entry, rounds in samples.items():
            if status := self._get_status(row, entry):
                results.statuses[entry.name] = status
                continue
            figures = aggregate(rounds)
            figures |= {"client": repr(entry.client), "server": repr(entry.server)}
            figures |= {"environment": entry.environment, "rounds": rounds}
            results[entry.name] = max(results.get(entry.name, figures), figures, key=_get_score)
        self.record_results(row, results)
        return results

    def _get_status(self, row, entry):
        label = f"{self.suite}: {row}: {entry.name}"
        return "failed" if label in self.errors else "skipped" if label in self.skipped else None

    def _collect_samples_with_retries(self, row, entries, seconds, round_count):
        retry_count = 0
        while True:
            samples = self._collect_samples(row, entries, seconds, round_count)
            retryable_names = {
                entry.name
                for entry in entries
                if retry_count < entry.max_retries and self._get_status(row, entry) == "failed"
            }
            if not retryable_names:
                return samples
            for name in retryable_names:
                del self.errors[f"{self.suite}: {row}: {name}"]
            retry_count += 1
            print(f"{self.suite}: {row}, retry {retry_count}", file=sys.stderr)

    def _collect_samples(self, row, entries, seconds, round_count):
        samples = {entry: [] for entry in entries}
        with ExitStack() as stack:
            round_runners = self._start_processes(row, entries, stack, seconds)
            for _ in range(round_count):
                for entry, run_round in round_runners.items():
                    if self._get_status(row, entry) or _is_dominated(entry, samples):
                        continue
                    with self.catch_failure(f"{row}: {entry.name}"):
                        samples[entry].append(run_round())
        return samples

    def _start_processes(self, row, entries, stack, seconds):
        """Start every process, and return a function for each entry that runs one round."""
        addresses, workers, round_runners = {}, {}, {}

        def start_worker(environment_name, use_callgrind=False):
            environment = self.get_environment(environment_name)
            if use_callgrind:
                environment = add_callgrind(environment, self.directory)
            return stack.enter_context(Worker(environment))

        def start_server(job, *worker_options):
            key = repr(job), *worker_options
            if key not in addresses:
                addresses[key] = start_worker(*worker_options).run(job)
            return addresses[key]

        for entry in entries:
            with self.catch_failure(f"{row}: {entry.name}"):
                workers[entry] = start_worker(entry.environment, entry.use_callgrind)
        for entry, worker in workers.items():
            with self.catch_failure(f"{row}: {entry.name}"):
                worker.run(Job("processes:confirm_startup"))
                job = entry.client.with_options(seconds=seconds)
                if entry.server:
                    address = start_server(entry.server, entry.environment, entry.use_callgrind)
                    job = job.with_options(address=address)
                if entry.relay:
                    relay = entry.relay.with_options(upstream_address=job.options["address"])
                    job = job.with_options(address=start_server(relay, WORKING_TREE))
                timeout = CALLGRIND_ROUND_TIMEOUT if entry.use_callgrind else ROUND_TIMEOUT
                round_runners[entry] = partial(worker.run, job, timeout)
        return round_runners


def _get_score(figures):
    return figures["rate"] if "rate" in figures else 1 / figures.get("p50_ms", 1)


def _is_dominated(entry, samples):
    """Whether `entry` scores below `PRUNING_THRESHOLD` of its implementation's best setup."""
    if len(samples[entry]) < MIN_ROUNDS_BEFORE_PRUNING:
        return False
    best_scores = {
        other: max(map(_get_score, rounds))
        for other, rounds in samples.items()
        if other.name == entry.name
    }
    return best_scores[entry] < PRUNING_THRESHOLD * max(best_scores.values())
