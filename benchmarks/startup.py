"""Measures import and server startup times."""

import statistics
import subprocess
import sys
from time import perf_counter

TIMED_IMPORT = "from time import perf_counter as now; t = now(); import {}; print(now() - t)"


def measure_import_time(module, seconds):
    def measure_once():
        command = [sys.executable, "-P", "-c", TIMED_IMPORT.format(module)]
        return float(subprocess.check_output(command))

    measure_once()
    return measure_median(seconds, measure_once)


def measure_stub_startup(seconds):
    import server_stub

    def measure_once():
        start = perf_counter()
        with server_stub.Stub(server_stub.reference()):
            pass
        return perf_counter() - start

    return measure_median(seconds, measure_once)


def measure_median(seconds, measure_once):
    deadline, durations = perf_counter() + seconds, [measure_once()]
    while perf_counter() < deadline:
        durations.append(measure_once())
    median = statistics.median(durations)
    return {"ms": median * 1e3, "rate": 1 / median}
