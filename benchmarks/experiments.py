"""The classic experiments: the House Prices grid against NumPy loops, and the tutorial's commands as subprocesses.

The loops match `schuss.compare`: every learning rate and batch size starts from zero, reshuffles every epoch, and
computes the full loss and gradient after each epoch. Only schuss's time includes standardizing the data and finding
the optimum.
"""

import functools
import itertools
import subprocess
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import schuss
from benchmarks.figures import find_figure_commands, link_tutorial_inputs
from benchmarks.harness.datasets import load_dataset
from benchmarks.harness.reporting import print_table, select_cases
from benchmarks.harness.timing import time_interleaved
from benchmarks.reference.objective import Objective

LEARNING_RATES = [1e-2, 5e-4]
BATCH_SIZES = [1, 32, 128, "all"]
EPOCHS = 100


def run_benchmark(options: Namespace) -> None:
    """Print both tables. ``--only`` takes ``grid``, or the figure that a command writes, such as ``line.png``."""
    # The network's experiments take minutes each, and the benchmark `mlp` times their epochs.
    figure_names = [name for command, name in find_figure_commands() if "examples/mnist_network.py" not in command]
    cases = select_cases(["grid", *figure_names], options.only)
    if "grid" in cases:
        print_table([_measure_grid(options)])
    print_table(_measure_commands(cases, options))


def _measure_grid(options: Namespace) -> dict[str, Any]:
    """Return the table row for the grid of learning rates and batch sizes."""
    X, y, _ = load_dataset("houses", options.data, options.cache)
    X_scaled = (X - X.mean(axis=0)) / X.std(axis=0)
    y_scaled = (y - y.mean()) / y.std()
    grid = list(itertools.product(LEARNING_RATES, BATCH_SIZES))
    calls = {
        "NumPy": lambda: [_run_numpy_sgd(X_scaled, y_scaled, *settings) for settings in grid],
        "schuss": lambda: schuss.compare(X, y, learning_rate=LEARNING_RATES, batch_size=BATCH_SIZES, epochs=EPOCHS),
    }
    timings = time_interleaved(calls, options.runs)
    numpy_seconds, numpy_runs = timings["NumPy"]
    schuss_seconds, comparison = timings["schuss"]
    objective = Objective(X_scaled, y_scaled, "mse")
    numpy_losses = [objective(params[:-1], params[-1]) for params, _ in numpy_runs]
    return {
        "NumPy ms": numpy_seconds * 1e3,
        "schuss ms": schuss_seconds * 1e3,
        "Ratio": numpy_seconds / schuss_seconds,
        "NumPy losses": ", ".join(f"{loss:.4f}" for loss in numpy_losses),
        "schuss losses": ", ".join(f"{loss:.4f}" for loss in comparison.table["loss"]),
    }


def _run_numpy_sgd(
    X: np.ndarray, y: np.ndarray, learning_rate: float, batch_size: Any
) -> tuple[np.ndarray, list[tuple[float, float]]]:
    """Return the final parameters, with the intercept last, and the loss and gradient norm after each epoch."""
    row_count = len(y)
    X = np.column_stack([X, np.ones(row_count)])
    if batch_size == "all":
        batch_size = row_count
    rng = np.random.default_rng(0)
    params = np.zeros(X.shape[1])
    history = []
    for _ in range(EPOCHS):
        order = rng.permutation(row_count) if batch_size < row_count else slice(None)
        X_shuffled = X[order]
        y_shuffled = y[order]
        for start in range(0, row_count, batch_size):
            X_batch = X_shuffled[start : start + batch_size]
            residuals = X_batch @ params - y_shuffled[start : start + batch_size]
            params -= (2 * learning_rate / len(X_batch)) * (residuals @ X_batch)
        residuals = X @ params - y
        loss = residuals @ residuals / row_count
        gradient_norm = np.linalg.norm(2 / row_count * (residuals @ X))
        history.append((loss, gradient_norm))
    return params, history


def _measure_commands(cases: list[str], options: Namespace) -> Iterator[dict[str, Any]]:
    """Yield a table row for each tutorial command whose figure is in ``cases``."""
    with tempfile.TemporaryDirectory() as directory:
        link_tutorial_inputs(Path(directory), options.data)
        for command, figure_name in find_figure_commands():
            if figure_name in cases:
                call = functools.partial(subprocess.run, command, cwd=directory, check=True, capture_output=True)
                timings = time_interleaved({figure_name: call}, options.runs)
                yield {"Figure": figure_name, "Seconds": timings[figure_name].seconds}
