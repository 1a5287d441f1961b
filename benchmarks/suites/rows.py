"""A row compares one of pipeclient's entries with the fastest of several references."""

from dataclasses import dataclass
from operator import itemgetter

from ..report import MISSING, format_ratio
from ..run import Entry, RowResults
from ..targets import Target
from .matrix import COMPILED_TRANSPORTS, RAW_ASYNCIO

LIBRARY, TRANSPORT = "RPC or client library", "compiled transport"
TARGET_ROUNDS, TARGET_SECONDS = 5, 0.2


@dataclass(frozen=True)
class Row:
    """The entries of one line of a table.

    Attributes:
        references: Peers, or pipeclient's own baseline. Raw asyncio is reported, but is no peer.
        baselines: The references that run whenever any of the row does; by default all.
    """

    name: str
    subject: Entry
    references: list[Entry]
    target: Target | None = None
    baselines: tuple[str, ...] = ()

    def get_reference_names(self, peer_class=None):
        names = dict.fromkeys(entry.name for entry in self.references if entry.name != RAW_ASYNCIO)
        return [name for name in names if peer_class in (None, get_peer_class(name))]


@dataclass(frozen=True)
class MeasuredRow:
    row: Row
    results: RowResults

    def find_fastest(self, peer_class=None):
        """Return the name of the fastest reference that has a result, or None."""
        names = [name for name in self.row.get_reference_names(peer_class) if name in self.results]
        return max(names, key=lambda name: self.results[name]["rate"], default=None)

    def compute_ratio(self, peer_class=None):
        return compute_ratio(self.results, self.row.subject.name, self.find_fastest(peer_class))

    def compute_best_round_ratio(self):
        """Compare the fastest rounds, which background load affects least."""
        best_rounds = {
            name: max(figures["rounds"], key=itemgetter("rate"))
            for name, figures in self.results.items()
        }
        return MeasuredRow(self.row, best_rounds).compute_ratio()

    def get_missing_names(self):
        names = [self.row.subject.name, *self.row.get_reference_names()]
        return [name for name in names if name not in self.results]

    def format_subject(self, key="rate"):
        return self.results.format_figure(self.row.subject.name, key)

    def format_peer_cells(self, key="rate"):
        """Return the row's name and figure, the fastest peer's, the ratio, and the other peers'."""
        fastest_name = self.find_fastest()
        other_figures = [
            f"{name} {figure}"
            for name in self.row.get_reference_names()
            if name != fastest_name and (figure := self.results.format_figure(name, key)) != MISSING
        ]
        cells = {
            "workload": self.row.name,
            "pipeclient": self.format_subject(key),
            "fastest peer": fastest_name or MISSING,
            "its figure": self.results.format_figure(fastest_name, key),
            "ratio": format_ratio(self.compute_ratio()),
        }
        return cells | ({"other peers": "; ".join(other_figures)} if other_figures else {})


def get_peer_class(name):
    return TRANSPORT if name in COMPILED_TRANSPORTS else LIBRARY


def compute_ratio(results, name, baseline, key="rate"):
    if name in results and baseline in results:
        return results[name][key] / results[baseline][key]
    return None


def measure_rows(
    run, rows, *, name=None, headline=False, seconds=TARGET_SECONDS, default_rounds=TARGET_ROUNDS
):
    """Interleave the selected entries of `rows`, and return a `MeasuredRow` for each selected row.

    An entry that several rows share runs once. With `headline`, complete rows enter the chart.
    """
    selections = [
        (row, entries)
        for row in rows
        if (
            entries := run.select_entries(
                row.name, [row.subject, *row.references], row.baselines or row.get_reference_names()
            )
        )
    ]
    results = run.run_entries(
        name or rows[0].name,
        list(dict.fromkeys(entry for _, entries in selections for entry in entries)),
        seconds=seconds,
        default_rounds=default_rounds,
    )
    measured_rows = [MeasuredRow(row, results) for row, _ in selections]
    for measured in measured_rows:
        if measured.row.target:
            check_row_target(run, measured)
        if headline and not measured.get_missing_names():
            run.headlines[measured.row.name] = {
                peer_class: (peer_name, measured.compute_ratio(peer_class))
                for peer_class in (LIBRARY, TRANSPORT)
                if (peer_name := measured.find_fastest(peer_class))
            }
    return measured_rows


def measure_each_row(run, rows, **options):
    return [measured for row in rows for measured in measure_rows(run, [row], **options)]


def check_row_target(run, measured):
    """A missing reference could be the fastest, so a row without it can only miss its target."""
    row, ratio, missing_names = measured.row, measured.compute_ratio(), measured.get_missing_names()
    notes = [f"without {', '.join(missing_names)}"] if missing_names else []
    if ratio is not None:
        best_round_ratio = row.target.format_value(measured.compute_best_round_ratio())
        notes.insert(0, f"against {measured.find_fastest()}; best rounds {best_round_ratio}")
    is_complete = not missing_names or (ratio is not None and ratio < row.target.must)
    run.check_target(row.name, ratio, row.target, "; ".join(notes), is_complete)
