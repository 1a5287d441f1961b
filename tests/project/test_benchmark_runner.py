"""How the benchmark runner selects rows, handles failures and reports its results."""

import asyncio
import sys
from time import perf_counter
from xml.etree import ElementTree

import pytest

from benchmarks import __main__ as command_line
from benchmarks import environments, relay
from benchmarks.adapter import Adapter, ReplyMismatch
from benchmarks.addresses import LOOPBACK, get_socket_address, split_address
from benchmarks.chart import draw_chart
from benchmarks.processes import Job
from benchmarks.run import Entry, RowResults, Run, select_best_figures
from benchmarks.suites.rows import LIBRARY, TRANSPORT, Row, measure_rows
from benchmarks.targets import AIM_MET, MET, MISSED, Target
from benchmarks.workloads import prepare_blocking_calls, prepare_calls, prepare_uploads

PASSING_JOB = Job("startup:measure_import_time", module="errno")
FAILING_JOB = Job("startup:absent_function")


@pytest.fixture
def run(tmp_path):
    return Run(filters=[], quick=True, rounds=None, directory=tmp_path, suite="suite")


def measure_with_rates(run, rates, target):
    """Measure one row whose entries have `rates`, by name. An entry with None has no result."""
    results = RowResults()
    for name, rate in rates.items():
        if rate:
            results[name] = {"rate": rate, "rounds": [{"rate": rate}]}
    run.quick, run.run_entries = False, lambda *_, **__: results
    subject, *peers = [Entry(name, PASSING_JOB) for name in rates]
    measure_rows(run, [Row("row", subject, peers, target)], headline=True)


@pytest.mark.parametrize("max_retries", [0, 2])
def test_a_failing_entry_is_retried_and_then_reported_as_failed(max_retries, run, capsys):
    entries = [Entry("failing", FAILING_JOB, max_retries=max_retries), Entry("other", PASSING_JOB)]
    results = run.run_comparison("row", entries)
    assert (list(results), results.format_figure("failing")) == (["other"], "failed")
    assert list(run.errors) == ["suite: row: failing"]
    assert capsys.readouterr().err.count("FAILED row: failing") == 1 + max_retries


@pytest.mark.parametrize(
    ("environment", "reason"),
    [(environments.PYTHON_314, "no Python 3.14"), ("b82657e", "commit b82657e")],
)
def test_an_unavailable_environment_is_skipped(environment, reason, run, tmp_path, monkeypatch):
    monkeypatch.setattr(environments, "ROOT", tmp_path)
    monkeypatch.setattr(environments, "PYTHON_314_PATH", tmp_path / "python")
    results = run.run_comparison("row", [Entry("peer", PASSING_JOB, environment=environment)])
    assert (results.format_figure("peer"), run.errors) == ("skipped", {})
    assert reason in run.skipped["suite: row: peer"]


def test_a_failing_table_keeps_the_others_and_targets_go_to_stderr(monkeypatch, capsys):
    def fail_table(run):
        raise ZeroDivisionError

    def create_table(run):
        run.check_target("some row", 1, Target(2))
        return "some table"

    monkeypatch.setitem(command_line.SUITES, "targets", [fail_table, create_table])
    monkeypatch.setattr(sys, "argv", ["benchmarks", "targets"])
    assert command_line.main() == "FAILED targets: fail_table"
    output, errors = capsys.readouterr()
    assert "some table" in output
    assert "some row" not in output
    assert "| some row | 1\N{MULTIPLICATION SIGN} | 2\N{MULTIPLICATION SIGN} | - | **no**" in errors


def test_an_unknown_baseline_commit_is_an_error(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["benchmarks", "release", "--baseline", "no-such-commit"])
    assert "commit no-such-commit" in command_line.main()


def test_rows_are_listed_without_running_and_filters_ignore_backticks(monkeypatch, capsys):
    arguments = ["--list", "--only", "ECHO, trio, call_many of 10,000: py"]
    monkeypatch.setattr(sys, "argv", ["benchmarks", *arguments])
    assert not command_line.main()
    expected = [f"echo, trio, call_many of 10,000: {name}" for name in ("pycapnp", "pyzmq")]
    assert capsys.readouterr().out.splitlines() == expected


def test_a_selected_row_runs_with_its_baselines_and_without_the_other_rows(run):
    first, second, *peers = [Entry(name, PASSING_JOB) for name in ("a", "b", "fast", "slow")]
    rows = [Row("one", first, peers, baselines=("fast",)), Row("two", second, peers)]
    run.filters = ["one: a"]
    (measured,) = measure_rows(run, rows)
    assert list(measured.results) == ["a", "fast"]


def test_the_target_applies_to_the_fastest_peer_and_the_chart_has_both_classes(run):
    rates = {"pipeclient": 100, "grpcio": 10, "rsocket": 25, "pyzmq": 200, "raw asyncio": 400}
    measure_with_rates(run, rates, Target(0.7))
    assert run.headlines == {"row": {LIBRARY: ("rsocket", 4), TRANSPORT: ("pyzmq", 0.5)}}
    assert run.targets[0]["met"] == MISSED


def test_a_row_without_one_peer_neither_meets_its_target_nor_enters_the_chart(run):
    measure_with_rates(run, {"pipeclient": 100, "grpcio": 10, "pyzmq": None}, Target(1))
    assert (run.targets[0]["met"], run.headlines) == ("-", {})
    assert "without pyzmq" in run.targets[0]["note"]


@pytest.mark.parametrize(
    ("target", "statuses"),
    [
        (Target(2, 3), [MISSED, MET, AIM_MET]),
        (Target(2, is_upper_bound=True), [MET, MET, MISSED]),
    ],
)
def test_a_target_includes_its_bound(target, statuses):
    assert [target.get_status(value) for value in (1, 2, 3)] == statuses


def test_the_chart_draws_a_loss_to_the_left_of_the_axis():
    chart = ElementTree.fromstring(
        draw_chart({"<row>": {LIBRARY: ("a", 4), TRANSPORT: ("b", 0.5)}})
    )
    win, loss = [
        (float(bar.get("x")), float(bar.get("width"))) for bar in chart.findall("{*}rect")[-2:]
    ]
    assert sum(loss) == pytest.approx(win[0], abs=0.2)
    assert win[1] == pytest.approx(2 * loss[1], abs=0.2)


def test_the_best_figures_are_the_maximum_rate_and_the_minimum_time():
    samples = [{"rate": 1, "cpu_us": 5}, {"rate": 3, "cpu_us": 7}]
    assert select_best_figures(samples) == {"rate": 3, "cpu_us": 5}


@pytest.mark.parametrize("workload", ["calls", "blocking calls", "uploads"])
def test_a_wrong_reply_fails_the_workload(workload):
    async def reply_wrongly(*_):
        return b"1"

    adapter = Adapter(reply_wrongly)
    adapter.upload, adapter.connect_thread = reply_wrongly, lambda: bytes.upper
    run_workload = {
        "calls": lambda: prepare_calls(adapter),
        "blocking calls": lambda: prepare_blocking_calls(adapter, threads=2),
        "uploads": lambda: prepare_uploads(adapter, count=2),
    }[workload]()
    with pytest.RaisesGroup(ReplyMismatch) if workload == "calls" else pytest.raises(ReplyMismatch):
        asyncio.run(run_workload(0))


def test_the_relay_delivers_no_faster_than_its_bandwidth():
    data = bytes(range(250)) * 400

    def send_data(_, writer):
        writer.write(data)
        writer.close()

    async def receive_through_relay():
        async with (
            await asyncio.start_server(send_data, LOOPBACK, 0) as server,
            relay.serve(get_socket_address(server.sockets[0]), bits_per_second=8e6) as address,
        ):
            start_time = perf_counter()
            reader, writer = await asyncio.open_connection(*split_address(address))
            received = await reader.read()
            elapsed = perf_counter() - start_time
            writer.close()
            await writer.wait_closed()
        return received, elapsed

    received, elapsed = asyncio.run(receive_through_relay())
    assert received == data
    assert elapsed >= 0.099
