"""The rows whose target is relative to pipeclient's own rate without the feature."""

from ..addresses import LOOPBACK
from ..bodies import KIB
from ..implementations import pipeclient_protocol as route
from ..processes import Job
from ..report import format_percent, format_table
from ..targets import Target
from .matrix import (
    DELAYED_LINK,
    HEADERS,
    PIPECLIENT,
    Setup,
    create_aio_setup,
    create_job,
    create_server_job,
    create_workload,
)
from .rows import Row, measure_each_row, measure_rows

# Both sides are pipeclient, so a row has only two entries, and its margin is narrow.
ROUND_OPTIONS = {"seconds": 0.25, "default_rounds": 7}


def create_percent_target(must):
    return Target(must, format_value=format_percent)


def format_relative_table(title, note, measured_rows):
    return format_table(
        title,
        note,
        [
            {
                "workload": measured.row.name,
                "rate": measured.format_subject(),
                "baseline": (baseline := measured.row.references[0].name),
                "its rate": measured.results.format_figure(baseline),
                "relative rate": format_percent(measured.compute_ratio()),
            }
            for measured in measured_rows
        ],
    )


def compare_features(run):
    def create_row(name, setup, must, workload, baseline, **options):
        subject = setup.create_throughput_entry(workload, name=f"{PIPECLIENT} ({name})", **options)
        return Row(name, subject, [baseline], create_percent_target(must))

    def create_setup(server_options, **options):
        return create_aio_setup(server=create_server_job("uvloop", **server_options), **options)

    batch = create_workload("batches", count=run.scale_count(10_000))
    plain = create_aio_setup().create_throughput_entry(batch, name="plain")
    small_rows = [
        create_row(name, setup, must, batch, plain)
        for name, setup, must in [
            ("named types", create_setup({"named": True}, type=route.NAMED_ECHO), 0.9),
            ("one interceptor", create_setup({"intercepted": True}), 0.6),
            ("keyed handlers", create_aio_setup(type=route.KEYED), 0.7),
            ("two headers each way", create_aio_setup(type=route.HEADERS, headers=HEADERS), 0.6),
        ]
    ]
    link_name = "`call_many` over a 20 ms link"
    small_rows.append(
        create_row(link_name, create_aio_setup(), 0.5, batch, plain, relay=DELAYED_LINK)
    )
    tls = {"certificate_directory": run.certificate_directory}
    large_batch = create_workload("batches", size=256 * KIB, count=run.scale_count(64))
    tls_row = create_row(
        "TLS, 256 KiB bodies",
        create_setup({"address": f"tls://{LOOPBACK}:0", **tls}, **tls),
        0.6,
        large_batch,
        create_aio_setup().create_throughput_entry(large_batch, name="plain"),
    )
    return format_relative_table(
        "The cost of each feature",
        "Requests a second through `call_many`, with both ends on uvloop. A batch has 10,000 "
        "bodies of 64 B, or 64 of 256 KiB. The interceptor only calls the next handler.",
        measure_rows(run, small_rows, name="features", **ROUND_OPTIONS)
        + measure_rows(run, [tls_row], **ROUND_OPTIONS),
    )


def compare_workers(run):
    def create_gunicorn_job(worker_count):
        return create_job(
            "pipeclient_gunicorn:serve", worker_class="TrioWorker", worker_count=worker_count
        )

    def create_cpu_bound_entry(name, worker_count):
        # The kernel assigns connections by hash, so a few could all reach one worker.
        connect = create_job("pipeclient_client:connect_cpu_bound_pool", connection_count=16)
        setup = Setup(name, connect, create_gunicorn_job(worker_count))
        return setup.create_throughput_entry(create_workload("calls", tasks=run.scale_count(32)))

    def create_echo_entry(name, server):
        workload = create_workload("calls", tasks=256)
        return create_aio_setup(server=server).create_throughput_entry(workload, name=name)

    cpu_bound_row = Row(
        "gunicorn, a CPU-bound handler on two workers",
        create_cpu_bound_entry(PIPECLIENT, 2),
        [create_cpu_bound_entry("one worker", 1)],
        create_percent_target(1.7),
    )
    echo_row = Row(
        "gunicorn, echo on one worker",
        create_echo_entry(PIPECLIENT, create_gunicorn_job(1)),
        [create_echo_entry("no gunicorn", create_job("pipeclient_server:serve_echo", loop="trio"))],
        create_percent_target(0.95),
    )
    return format_relative_table(
        "gunicorn workers",
        "Requests a second, with `TrioWorker`. The CPU-bound handler runs a Python loop for a few "
        "milliseconds, called by 32 tasks on a pool of 16 connections. The echo has 256 tasks on "
        "one connection, and its baseline is the trio server.",
        measure_rows(run, [cpu_bound_row], seconds=0.8, default_rounds=3)
        + measure_rows(run, [echo_row], seconds=0.2, default_rounds=11),
    )


def compare_compression(run):
    def create_entry(name, **options):
        return create_aio_setup(**options).create_throughput_entry(
            create_workload("calls", size=16 * KIB, tasks=32, json_bodies=True),
            name=name,
            relay=Job("relay:serve", bits_per_second=100e6),
        )

    row = Row(
        "zstd compression, 100 Mbit/s link",
        create_entry(PIPECLIENT, compression="zstd"),
        [create_entry("no compression")],
        create_percent_target(3),
    )
    return format_relative_table(
        "Compression",
        "Echo requests a second from 32 tasks, through a relay that limits each direction. A body "
        "is a 16 KiB JSON array of order records with random values.",
        measure_each_row(run, [row], seconds=0.4, default_rounds=3),
    )
