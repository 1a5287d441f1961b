"""Benchmark pipeclient and its peers.

Markdown tables go to stdout. Progress and the comparison with the targets go to stderr.
"""

import argparse
import json
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from . import chart, report
from .environments import (
    BUILD_VARIABLE,
    PYTHON_314,
    RELEASE_COMMIT,
    WORKING_TREE,
    EnvironmentUnavailable,
)
from .processes import Job, Worker
from .run import Run
from .suites import DEFAULT_SUITES, SUITES
from .targets import format_target_report


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (default: all but release)"
    )
    add(
        "--only",
        action="append",
        default=[],
        metavar="SUBSTRING",
        help="run each 'ROW: IMPLEMENTATION' that contains SUBSTRING, with its baselines, such as "
        "'1 MiB' or 'echo, asyncio, 256 tasks: pipeclient'; repeatable",
    )
    add("--list", action="store_true", help="print each 'ROW: IMPLEMENTATION', and run nothing")
    add("--rounds", type=int, metavar="N", help="rounds for each implementation (default: 1 to 21)")
    add(
        "--baseline",
        default=RELEASE_COMMIT,
        metavar="COMMIT",
        help="the commit that the release suite compares with (default: %(default)s)",
    )
    add(
        "--build",
        type=Path,
        metavar="DIRECTORY",
        help="measure the packages installed there, such as a compiled build (default: the source)",
    )
    add("--quick", action="store_true", help="smoke test: one short round, with invalid figures")
    add("--json", type=Path, metavar="FILE", help="write every round's figures")
    add("--chart", type=Path, metavar="FILE", help="draw the ratios to the fastest peers as SVG")
    arguments = parser.parse_args()
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {arguments.rounds}")
    if arguments.build is not None:
        if not (arguments.build / "pipeclient").is_dir():
            parser.error(f"--build: {arguments.build} has no pipeclient package")
        os.environ[BUILD_VARIABLE] = str(arguments.build.resolve())
    for name in arguments.suites:
        if name not in SUITES:
            parser.error(f"unknown suite {name!r}: choose from {', '.join(SUITES)}")
    for path in filter(None, [arguments.json, arguments.chart]):
        if not path.parent.is_dir():
            parser.error(f"cannot write {path}: {path.parent} is not a directory")
    return arguments


def describe_environment(run):
    description = f"{report.describe_machine()}; {report.describe_python()}"
    with run.catch_failure("versions"), Worker(run.get_environment(PYTHON_314)) as worker:
        description += f"; {worker.run(Job('report:describe_python'))}"
    [package_root, *_] = run.get_environment(WORKING_TREE).import_paths
    is_compiled = any(package_root.glob("pipeclient__mypyc.*"))
    return f"{description}; pipeclient {'compiled' if is_compiled else 'in pure Python'}"


def run_suites(run, names):
    for name in names:
        run.suite, start_time = name, perf_counter()
        for create_tables in SUITES[name]:
            with run.catch_failure(create_tables.__name__):
                print(create_tables(run), end="", flush=True)
        if not run.list_only:
            print(f"{name} took {perf_counter() - start_time:.0f} s", file=sys.stderr)


def write_outputs(run, arguments, environment):
    """Write what follows the tables, and return the problems that make the exit status 1."""
    if run.skipped:
        print("\n### Skipped\n")
        for label, reason in run.skipped.items():
            print(f"- {label}: {reason}")
    print(format_target_report(run.targets), end="", file=sys.stderr)
    problems = [f"FAILED {label}" for label in run.errors]
    if not run.results and not run.errors:
        problems.append(f"no row matches --only {arguments.only}; --list prints the rows")
    if arguments.json:
        keys = "quick", "results", "headlines", "targets", "errors", "skipped"
        content = {"environment": environment} | {key: getattr(run, key) for key in keys}
        arguments.json.write_text(json.dumps(content, indent=1) + "\n")
    if arguments.chart and run.headlines:
        arguments.chart.write_text(chart.draw_chart(run.headlines), encoding="utf-8")
    elif arguments.chart:
        problems.append("--chart requires a row of `targets` with a result for every peer")
    return problems


def main():
    arguments = parse_arguments()
    suite_names = arguments.suites or DEFAULT_SUITES
    with TemporaryDirectory() as directory:
        run = Run(arguments.only, arguments.quick, arguments.rounds, Path(directory))
        run.baseline_commit, run.list_only = arguments.baseline, arguments.list
        if run.list_only:
            return run_suites(run, suite_names)
        if "release" in suite_names:
            try:
                run.get_environment(run.baseline_commit)
            except EnvironmentUnavailable as error:
                return f"--baseline: {error}"
        environment = describe_environment(run)
        print(environment + ("\n\nA smoke test: the figures are invalid." if run.quick else ""))
        try:
            run_suites(run, suite_names)
        finally:  # Ctrl-C keeps the completed rows
            problems = write_outputs(run, arguments, environment)
    return "\n".join(problems) or 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
