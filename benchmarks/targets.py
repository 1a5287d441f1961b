"""Compares figures with the project's targets, in a report that is separate from the results."""

from collections.abc import Callable
from dataclasses import dataclass

from .report import MISSING, format_ratio, format_table

MET, AIM_MET, MISSED = "yes", "yes, and the aim", "**no**"


@dataclass(frozen=True)
class Target:
    """The bound that a figure must reach, and the optional bound that it aims for."""

    must: float
    aim: float | None = None
    is_upper_bound: bool = False
    format_value: Callable[[float], str] = format_ratio

    def get_status(self, value):
        def is_within(bound):
            return value <= bound if self.is_upper_bound else value >= bound

        if value is None:
            return MISSING
        if not is_within(self.must):
            return MISSED
        return AIM_MET if self.aim is not None and is_within(self.aim) else MET

    def format_cells(self, value):
        prefix = "at most " if self.is_upper_bound else ""
        return {
            "figure": MISSING if value is None else self.format_value(value),
            "must": prefix + self.format_value(self.must),
            "aim": MISSING if self.aim is None else prefix + self.format_value(self.aim),
            "met": self.get_status(value),
        }


def format_target_report(rows):
    missed_count = sum(row["met"] == MISSED for row in rows)
    unknown_count = sum(row["met"] == MISSING for row in rows)
    note = f"Of {len(rows)}, {missed_count} missed and {unknown_count} without a verdict."
    return format_table("Targets", note, rows)
