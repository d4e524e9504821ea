"""`python -m benchmarks.speed [SECTION ...]`: by default all; `headlines` is the first six."""

import sys

from benchmarks.speed import (
    commands,
    ingest,
    latency,
    resource_usage,
    small_requests,
    step_endpoint,
    text_formats,
)

# Each function's docstring is printed as the heading of its section.
SECTIONS = {
    "rounds": latency.measure_round_trips,
    "steps": step_endpoint.measure_step_endpoint,
    "small_requests": small_requests.measure_small_requests,
    "text_formats": text_formats.measure_text_formats,
    "comparing": latency.measure_comparisons,
    "arrow": ingest.measure_arrow_ingest,
    "formats": ingest.measure_format_ingest,
    "methods": ingest.measure_algorithm_ingest,
    "sizes": ingest.measure_ingest_by_size,
    "workers": ingest.measure_worker_scaling,
    "large_tables": resource_usage.measure_large_tables,
    "large_models": resource_usage.measure_large_models,
    "idleness": resource_usage.measure_idle_usage,
    "starting": resource_usage.measure_startup,
    "training": commands.measure_training,
    "transfers": commands.measure_transfers,
    "reading": commands.measure_table_reads,
    "planning": commands.measure_planning,
}

HEADLINE_SECTIONS = list(SECTIONS)[:6]

requested_sections = [
    name
    for argument in sys.argv[1:]
    for name in (HEADLINE_SECTIONS if argument == "headlines" else [argument])
]
if unknown := set(requested_sections) - SECTIONS.keys():
    sys.exit(f"unknown section {min(unknown)!r}; expected one of {', '.join(SECTIONS)}")
for name in requested_sections or SECTIONS:
    print(f"\n{name}: {SECTIONS[name].__doc__}", flush=True)
    SECTIONS[name]()
