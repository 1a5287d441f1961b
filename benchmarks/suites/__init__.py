"""A suite is a list of functions, each of which takes a `Run` and returns Markdown tables."""

from . import comparisons, features, interfaces, latency, overload, peers, release, scale

SUITES = {
    "targets": [
        peers.compare_echo,
        peers.compare_streams,
        peers.compare_protocols,
        peers.compare_imports,
        features.compare_features,
        features.compare_workers,
        features.compare_compression,
        latency.measure_latency_under_load,
        scale.measure_upload_memory,
    ],
    "comparisons": [comparisons.compare_with_grpcio, comparisons.compare_layouts],
    "interfaces": [interfaces.compare_interfaces],
    "latency": [latency.measure_latency, latency.measure_startup],
    "scale": [scale.measure_connections, scale.measure_growth, scale.measure_memory],
    "overload": [overload.measure_goodput],
    "release": [release.compare_times, release.compare_instruction_counts],
}
# `release` checks a change against an earlier commit, so it is not among the documented figures.
DEFAULT_SUITES = [name for name in SUITES if name != "release"]
