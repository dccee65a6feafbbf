"""Every feature through the function, the estimator and the command, against its closest peer, on generated rows.

A case is named ``feature/size/layout``. A command's peer is a script that makes the same call after
``pandas.read_csv``. Both run in this process, and each has its startup time added, which is measured in subprocesses
for each type and size of file.
"""

import contextlib
import itertools
import sys
import tempfile
import warnings
from argparse import Namespace
from collections.abc import Iterator
from functools import cache, partial
from statistics import geometric_mean
from typing import Any

from benchmarks.cases.feature_calls import OPERATIONS, SLOW_PEER_SECONDS, Call, CaseInput, build_case_calls, run_cli
from benchmarks.cases.feature_data import LAYOUTS
from benchmarks.cases.feature_specs import TRAINING_SPECS
from benchmarks.harness.commands import SCHUSS_COMMAND, run_command
from benchmarks.harness.memory import measure_peak_megabytes
from benchmarks.harness.reporting import print_table, select_cases
from benchmarks.harness.timing import SHORT_CALL_RUN_FACTOR, time_call, time_interleaved

ROW_COUNTS = {"small": 700, "large": 60_000}
FEATURES_IN_ALL_LAYOUTS = ("mse", "log_loss", "sgd-by-row", "update", "predict", "predict-one")


def run_benchmark(options: Namespace) -> None:
    """Print milliseconds per call. ``--only`` takes cases such as ``hinge/*``, ``*/small/*`` or ``*/x10``."""
    names = [*TRAINING_SPECS, *OPERATIONS]
    cases = [
        f"{name}/{size}/{layout}"
        for name, size, layout in itertools.product(names, ROW_COUNTS, LAYOUTS)
        if layout == "C" or name in FEATURES_IN_ALL_LAYOUTS
    ]
    cases += [f"{name}/x10" for name in names]
    cases = select_cases(cases, options.only)
    run_count = SHORT_CALL_RUN_FACTOR * options.runs
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.chdir(directory),
        warnings.catch_warnings(action="ignore"),
    ):
        rows = print_table(row for case in cases if not case.endswith("/x10") for row in _measure_case(case, run_count))
        print_table(_measure_scaling(case.removesuffix("/x10"), run_count) for case in cases if case.endswith("/x10"))
    if training_ratios := [row["Ratio"] for row in rows if row["Case"].split("/")[0] in TRAINING_SPECS]:
        print(f"Geometric mean of {len(training_ratios)} training comparisons: {geometric_mean(training_ratios):.2f}")
    slower_count = sum(bool(row["Slower"]) for row in rows)
    print(f"schuss is slower in {slower_count} of {len(rows)} comparisons. The five worst:\n")
    print_table(sorted(rows, key=lambda row: (not row["Slower"], row["Ratio"]))[:5])


@cache
def _measure_startup_seconds(spec_name: str, size: str, run_count: int) -> tuple[float, float]:
    """Return the startup time of the command on the file of ``spec_name``, and of a script that imports the peers."""
    data = CaseInput(TRAINING_SPECS[spec_name], ROW_COUNTS[size], "C")
    arguments = ("train", data.csv_path, "--target", "y")
    calls = {
        "subprocess": partial(run_command, *SCHUSS_COMMAND, *arguments),
        "in-process": partial(run_cli, *arguments),
        "script": partial(run_command, sys.executable, "-c", "import pandas, sklearn.linear_model"),
    }
    timings = time_interleaved(calls, run_count)
    return timings["subprocess"].seconds - timings["in-process"].seconds, timings["script"].seconds


def _find_fastest_peer(peers: dict[str, Call]) -> tuple[str, float]:
    """Return the name and the time of the fastest of ``peers``."""
    seconds = {name: time_call(call).seconds for name, call in peers.items()}
    if len(peers) > 1:  # the first call may include compilation
        seconds = {name: min(seconds[name], time_call(call).seconds) for name, call in peers.items()}
    return min(seconds.items(), key=lambda item: item[1])


def _measure_case(case: str, run_count: int) -> Iterator[dict[str, Any]]:
    """Yield a table row for each interface of ``case``."""
    name, size, layout = case.split("/")
    interfaces, peers, peer_io = build_case_calls(name, ROW_COUNTS[size], layout)
    peer_name, peer_seconds = _find_fastest_peer(peers)
    calls = dict(interfaces)
    if peer_seconds < SLOW_PEER_SECONDS:
        calls["peer"] = peers[peer_name]
    if peer_io and "command" in interfaces:
        calls["peer I/O"] = peer_io
    timings = time_interleaved(calls, run_count, wait_for_idle=size == "large")
    if "peer" in timings:
        peer_seconds = timings["peer"].seconds
    startup_spec_name = name if name in TRAINING_SPECS and TRAINING_SPECS[name].to_table else "defaults"
    for interface in interfaces:
        schuss_ms = 1e3 * timings[interface].seconds
        peer_ms = 1e3 * peer_seconds
        ratio_without_startup = None
        if interface == "command":
            peer_ms += 1e3 * timings["peer I/O"].seconds
            ratio_without_startup = peer_ms / schuss_ms
            schuss_startup_seconds, peer_startup_seconds = _measure_startup_seconds(startup_spec_name, size, run_count)
            schuss_ms += 1e3 * schuss_startup_seconds
            peer_ms += 1e3 * peer_startup_seconds
        yield {
            "Case": case,
            "Interface": interface,
            "Peer": peer_name,
            "Peer ms": peer_ms,
            "schuss ms": schuss_ms,
            "Ratio": peer_ms / schuss_ms,
            "Without startup": ratio_without_startup,
            "Slower": "yes" if schuss_ms - peer_ms > max(peer_ms / 10, 1) else None,
        }


def _measure_scaling(name: str, run_count: int) -> dict[str, Any]:
    """Return the function's time and memory on ten times the large input, and their ratios to the large input's.

    The two sizes are interleaved, since consecutive runs would keep only the smaller input in the CPU cache.
    """

    def build_call(row_count: int) -> Call:
        if name in TRAINING_SPECS:
            return CaseInput(TRAINING_SPECS[name], row_count, "C").train_model
        return build_case_calls(name, row_count, "C").interfaces["function"]

    calls = {"x1": build_call(ROW_COUNTS["large"]), "x10": build_call(10 * ROW_COUNTS["large"])}
    timings = time_interleaved(calls, run_count)
    megabytes = {size: measure_peak_megabytes(call) for size, call in calls.items()}
    return {
        "Case": f"{name}/x10",
        "ms": timings["x10"].seconds * 1e3,
        "Time ratio": timings["x10"].seconds / timings["x1"].seconds,
        "MB": megabytes["x10"],
        "Memory ratio": megabytes["x10"] / max(megabytes["x1"], 1),
    }
