"""The peak resident memory of ``schuss train`` on generated files of ids and of text, under ``--memory``."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas

import schuss
from benchmarks.harness.commands import SCHUSS_COMMAND, build_environment
from benchmarks.harness.reporting import print_table, select_cases

LIBRARY_MEGABYTES = 250
COEFFICIENT_COPY_COUNT = 4

# A child's peak includes its parent's memory at the fork, so a small process starts the command.
PEAK_SCRIPT = """
import json, resource, subprocess, sys
status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).returncode
unit = 1 if sys.platform == "darwin" else 1024
print(json.dumps([status, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit]))
"""


def generate_ids() -> pandas.DataFrame:
    """Return 1.5 million rows of six columns with 400,000 levels each, and a target that is noise."""
    rng = np.random.default_rng(0)
    codes = pandas.DataFrame(rng.integers(400_000, size=(1_500_000, 6))).add_prefix("c")
    return ("k" + codes.astype(str)).assign(y=rng.integers(2, size=len(codes)))


def generate_texts() -> pandas.DataFrame:
    """Return 10,000 texts of 60 Zipf-distributed words, of which the first tells one of 50 classes."""
    rng = np.random.default_rng(0)
    frequencies = 1 / np.arange(1, 50_001)
    words = rng.choice(len(frequencies), (10_000, 60), p=frequencies / frequencies.sum())
    labels = rng.integers(50, size=len(words))
    words[:, 0] = 1000 + labels
    texts = [" ".join(f"w{word:x}" for word in row) for row in words]
    return pandas.DataFrame({"text": texts, "y": [f"c{label}" for label in labels]})


# Case -> the rows, and the budgets in MB. The first is ample: it compiles the kernels and gives the model's size.
CASES = {"ids": (generate_ids, (10_000, 100)), "text": (generate_texts, (10_000, 150, 20))}


def measure_command(path: Path, model_path: Path, budget: int) -> tuple[int, float, float]:
    """Train, print the summary and save. Return the exit status, the seconds and the peak resident MB."""
    command = [*SCHUSS_COMMAND, "train", path, "--target", "y", "--memory", f"{budget}MB", "-o", model_path]
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", PEAK_SCRIPT, *command], env=build_environment())
    status, peak_bytes = json.loads(output)
    return status, time.perf_counter() - start, peak_bytes / 1e6


def measure_cases(options: argparse.Namespace, directory: Path) -> Iterator[dict[str, Any]]:
    """Yield a row for each file and budget, from one run."""
    path = directory / "rows.csv"
    model_path = directory / "model.schuss"
    for name in select_cases(CASES, options.only):
        generate_rows, budgets = CASES[name]
        generate_rows().to_csv(path, index=False)
        for budget in budgets:
            status, seconds, peak_megabytes = measure_command(path, model_path, budget)
            model = schuss.load(model_path)
            coef_megabytes = model.coef.nbytes / 1e6
            yield {
                "file": f"{name}, {path.stat().st_size / 1e6:.1f} MB",
                "coefficients, MB": coef_megabytes,
                "memory, MB": budget,
                "bound, MB": budget + LIBRARY_MEGABYTES + COEFFICIENT_COPY_COUNT * coef_megabytes,
                "peak resident MB": peak_megabytes,
                "seconds": seconds,
                "objective": f"{model.objective:.6f}" if status == 0 else f"exit status {status}",
            }


def run_benchmark(options: argparse.Namespace) -> None:
    """Print each run's peak beside the bound that the manual states."""
    with tempfile.TemporaryDirectory() as directory:
        print_table(measure_cases(options, Path(directory)))
