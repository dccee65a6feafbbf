"""Training on a generated CSV file that is sorted by its label and far larger than the memory budget."""

import argparse
import itertools
import os
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.csv

from benchmarks.harness.commands import measure_training
from benchmarks.harness.reporting import print_table, select_cases

NUMERIC_COLUMN_COUNT = 20
LEVEL_COUNT = 30
BATCH_SIZE = 20_000
PEAK_MEMORY_HEADER = "peak resident MB"
# Case -> the file size as a fraction of --gigabytes, the memory budget, and the covariance.
CASES = {
    "tenth": (0.1, "500MB", "none"),
    "whole": (1, "500MB", "none"),
    "errors": (1, "500MB", "HC1"),
    "in-memory": (1, "100GB", "none"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags for the generated file."""
    parser.add_argument("--gigabytes", type=float, default=5.0, help="size of the generated file")
    parser.add_argument("--file", type=Path, help="path of the generated file, which is reused if it exists")


def run_benchmark(options: argparse.Namespace) -> None:
    """Print the median time and the peak resident memory of each case."""
    with tempfile.TemporaryDirectory() as directory:
        print_table(_measure_cases(options, Path(directory)))


def _measure_cases(options: argparse.Namespace, directory: Path) -> Iterator[dict[str, Any]]:
    """Run the selected cases round-robin, and yield a table row for each."""
    warmup_path = directory / "warm-up.csv"
    _write_sorted_csv(warmup_path, 4e7)
    for memory_budget, covariance in (("20MB", "none"), ("20MB", "HC1"), ("1GB", "none")):
        _measure_training(warmup_path, memory_budget, covariance)
    runs_by_case: dict[str, list[dict[str, Any]]] = {name: [] for name in select_cases(CASES, options.only)}
    for run_index, name in itertools.product(range(options.runs), runs_by_case):
        if name == "in-memory" and run_index > 0:  # this case only provides the reference objective
            continue
        size_fraction, memory_budget, covariance = CASES[name]
        path = options.file if options.file and size_fraction == 1 else directory / f"{size_fraction}.csv"
        if not path.exists():
            _write_sorted_csv(path, size_fraction * options.gigabytes * 1e9)
        runs_by_case[name].append(_measure_training(path, memory_budget, covariance))
    for name, runs in runs_by_case.items():
        median_seconds = statistics.median(run["seconds"] for run in runs)
        peak_megabytes = max(run[PEAK_MEMORY_HEADER] for run in runs)
        yield {"case": name} | runs[0] | {"seconds": median_seconds, PEAK_MEMORY_HEADER: peak_megabytes}


def _write_sorted_csv(path: Path, byte_count: float) -> None:
    """Write numeric columns and one categorical column, with all rows of class 0 before those of class 1."""
    rng = np.random.default_rng(0)
    class_shifts = rng.normal(0, 0.25, NUMERIC_COLUMN_COUNT)
    levels = pyarrow.array([f"c{index}" for index in range(LEVEL_COUNT)])
    with path.open("wb") as file:
        while file.tell() < byte_count:
            label = int(file.tell() >= byte_count / 2)
            columns = {
                f"x{index}": rng.normal(label * shift, 1, BATCH_SIZE).round(7)
                for index, shift in enumerate(class_shifts)
            }
            level_indices = (LEVEL_COUNT * rng.beta(1 + label / 2, 1.5, BATCH_SIZE)).astype(int)
            columns["kind"] = levels.take(level_indices)
            columns["y"] = np.full(BATCH_SIZE, label)
            write_options = pyarrow.csv.WriteOptions(include_header=file.tell() == 0, quoting_style="none")
            pyarrow.csv.write_csv(pyarrow.table(columns), file, write_options)
        os.fsync(file.fileno())  # otherwise write-back would overlap the timed run


def _measure_training(path: Path, memory_budget: str, covariance: str) -> dict[str, Any]:
    """Return the table row of one run of ``schuss train`` on ``path``."""
    flags = "--target", "y", "--memory", memory_budget, "--covariance", covariance
    seconds, peak_megabytes, summary = measure_training(path, *flags)
    return {
        "GB": path.stat().st_size / 1e9,
        "rows": f"{summary['rows']:,}",
        "memory": memory_budget,
        "seconds": seconds,
        PEAK_MEMORY_HEADER: peak_megabytes,
        "objective": f"{summary['objective']:.8f}",
        "converged": summary["converged"],
    }
