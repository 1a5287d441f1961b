"""Goodput against offered load."""

from ..processes import Job, Worker
from ..report import format_number, format_percent, format_ratio, format_table
from ..targets import Target

SERVICE_TIME, TIMEOUT, WARM_UP_SECONDS, WINDOW_SECONDS = 0.02, 1.0, 2.0, 2.0
LOAD_FACTORS = 1, 10
MIN_GOODPUT = Target(0.8, format_value=format_percent)
THREAD_COUNTS = {"async, one actor": 0, "8 threads": 8}


def measure_goodput(run):
    return format_table(
        "Goodput against offered load",
        f"An open-loop client with a {TIMEOUT:g} s timeout calls a handler that sleeps for "
        f"{SERVICE_TIME * 1e3:g} ms. Rates are a second, over {WINDOW_SECONDS:g} s after a warm-up "
        f"of {WARM_UP_SECONDS:g} s. Load and goodput are relative to the measured capacity.",
        measure_goodput_rows(run),
    )


def measure_goodput_rows(run):
    for handler, thread_count in THREAD_COUNTS.items():
        for load in LOAD_FACTORS:
            label = f"goodput, {handler}, load {load:g}"
            if figures := run.run_measurement(label, measure_load, thread_count, load):
                goodput = figures["goodput"] / figures["capacity"]
                run.check_target(label, goodput, MIN_GOODPUT)
                yield {
                    "handler": handler,
                    "offered load": format_ratio(load),
                    "capacity": format_number(figures["capacity"]),
                    "goodput": format_percent(goodput),
                    "refusals": format_number(figures["refusal_rate"]),
                    "timeouts": format_number(figures["timeout_rate"]),
                    "p50 ms": format_number(figures["p50_ms"]),
                }


def measure_load(run, thread_count, load):
    """Each load has a new server, so that none inherits the state of another's load shedder."""
    with Worker() as server, Worker() as client:
        address = server.run(
            Job("overload:serve", loop="trio", service_time=SERVICE_TIME, thread_count=thread_count)
        )

        def run_client(target, **options):
            return client.run(Job(f"overload:{target}", loop="trio", address=address, **options))

        request_count = run.scale_count(20) * max(thread_count, 1)
        capacity = run_client("measure_capacity", request_count=request_count)
        return {"capacity": capacity} | run_client(
            "measure_goodput",
            rate=load * capacity,
            timeout=TIMEOUT,
            warm_up_seconds=run.scale_duration(WARM_UP_SECONDS),
            seconds=run.scale_duration(WINDOW_SECONDS),
        )
