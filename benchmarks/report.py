"""Formats figures as Markdown."""

import os
import platform
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path

LIBRARIES = """trio uvloop grpcio protobuf aiorpcX rsocket pycapnp pyzmq
    thriftpy2 picows aiofastnet redis hiredis valkey-glide python-lsp-jsonrpc tw2-jsonrpc
    gunicorn msgspec pymodbus dnspython"""
MISSING = "-"
MULTIPLICATION_SIGN = "\N{MULTIPLICATION SIGN}"


def describe_machine():
    cpu = platform.processor() or platform.machine()
    with suppress(OSError):
        if model := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            cpu = model[1]
    return f"{cpu}, {os.process_cpu_count()} cores, {platform.system()}"


def describe_python():
    versions = []
    for library in LIBRARIES.split():
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{library} {metadata.version(library)}")
    python = f"{platform.python_implementation()} {platform.python_version()}"
    return f"{python} with {', '.join(versions)}"


def format_number(value):
    """Round to three significant digits; measurement noise exceeds the rest."""
    if value is None:
        return MISSING
    return f"{float(f'{value:.3g}'):,.0f}" if abs(value) >= 99.95 else f"{value:.3g}"


def format_ratio(ratio):
    return MISSING if ratio is None else format_number(ratio) + MULTIPLICATION_SIGN


def format_percent(ratio):
    return MISSING if ratio is None else f"{ratio:.0%}"


def format_table(title, note, rows):
    """Return a section from `rows`, which map headings to cells. Empty rows are omitted."""
    if not (rows := [row for row in rows if row]):
        return ""
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    lines = [headings, ["---"] + ["---:"] * (len(headings) - 1)]
    lines += [[row.get(heading, MISSING) for heading in headings] for row in rows]
    body = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return f"\n### {title}\n\n{note}\n\n{body}"
