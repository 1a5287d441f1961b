"""Fuzz the parsers and call tables: `python tests/support/fuzz.py TARGET [libFuzzer options]`.

Needs the `fuzz` dependency group. A run takes five minutes unless `-max_total_time=` says
otherwise, and leaves its corpus and any crash in the temporary directory that it prints.
"""

import sys
import tempfile
from pathlib import Path

import atheris  # type: ignore[import-untyped]

with atheris.instrument_imports(include=["pipeclient", "server_stub"]):
    from fuzz_targets import TARGETS

DEFAULTS = ["-max_total_time=300", "-rss_limit_mb=512", "-malloc_limit_mb=64", "-timeout=10"]

if __name__ == "__main__":
    by_name = {target.__name__.removeprefix("fuzz_"): target for target in TARGETS}
    if len(sys.argv) < 2 or sys.argv[1] not in by_name:
        sys.exit(f"usage: fuzz.py {{{','.join(by_name)}}} [libFuzzer options]")
    target = by_name[sys.argv[1]]
    directory = Path(tempfile.mkdtemp(prefix=f"fuzz-{sys.argv[1]}-"))
    (corpus := directory / "corpus").mkdir()
    for number, seed in enumerate(TARGETS[target]):
        (corpus / f"seed-{number}").write_bytes(seed)
    print(f"corpus and crashes: {directory}", flush=True)
    options = [*DEFAULTS, f"-artifact_prefix={directory}/", *sys.argv[2:]]
    # libFuzzer replays files that it is given, but only if no corpus is given.
    replay = any(Path(option).is_file() for option in sys.argv[2:])
    atheris.Setup([sys.argv[0], *options, *([] if replay else [str(corpus)])], target)
    atheris.Fuzz()
