"""Five epochs of plain SGD on generated rows, against scikit-learn: logistic loss, L2, shuffled, batch size 1."""

from argparse import Namespace
from functools import partial
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

import schuss
from benchmarks.harness.datasets import load_synthetic_dataset
from benchmarks.harness.memory import measure_peak_megabytes
from benchmarks.harness.reporting import print_table, select_cases
from benchmarks.harness.result_cache import ResultCache
from benchmarks.harness.timing import time_interleaved
from benchmarks.reference.objective import Objective, get_coefficients

EPOCHS = 5
LEARNING_RATE = 0.01
ALPHA = 1e-6
# Case -> row_count, feature_count, dtype, and nonzeros_per_row if sparse.
INPUTS = {
    "2Mx20": (2_000_000, 20, "float64", None),
    "1Mx100-float32": (1_000_000, 100, "float32", None),
    "1Mx100": (1_000_000, 100, "float64", None),
    "100kx1000-float32": (100_000, 1000, "float32", None),
    "500kx47k-sparse": (500_000, 47_000, "float64", 75),
    "1Mx1M-sparse": (1_000_000, 2**20, "float64", 30),
}


class Measurement(NamedTuple):
    """The time, final objective and peak memory of one implementation."""

    nanoseconds_per_row: float
    objective: float
    megabytes: float


def run_benchmark(options: Namespace) -> None:
    """Print nanoseconds per row, and peak memory next to the input size, which shows whether the input is copied."""
    cache = ResultCache(options.cache / "epoch.json")
    rows = print_table(_measure_case(name, cache, options) for name in select_cases(INPUTS, options.only))
    print(f"Geometric mean of {len(rows)} ratios: {geometric_mean(row['Ratio'] for row in rows):.2f}")


def _fit_schuss(X: Any, y: np.ndarray) -> Any:
    """Fit schuss's SGD."""
    return schuss.train(
        X,
        y,
        loss="log_loss",
        alpha=ALPHA,
        optimizer="sgd",
        batch_size=1,
        learning_rate=LEARNING_RATE,
        epochs=EPOCHS,
        standardize=False,
    )


def _fit_sklearn(X: Any, y: np.ndarray) -> Any:
    """Fit scikit-learn's SGD."""
    from sklearn.linear_model import SGDClassifier

    model = SGDClassifier(
        "log_loss", alpha=ALPHA, learning_rate="constant", eta0=LEARNING_RATE, max_iter=EPOCHS, tol=None
    )
    return model.fit(X, y)


def _measure_case(name: str, cache: ResultCache, options: Namespace) -> dict[str, Any]:
    """Return the table row of one of `INPUTS`."""
    X, y, _ = load_synthetic_dataset(*INPUTS[name], options.cache)
    objective = Objective(X, y, alpha=ALPHA)
    calls = {"schuss": partial(_fit_schuss, X, y)}
    if not (options.quick and name in cache):
        calls["scikit-learn"] = partial(_fit_sklearn, X, y)
    measurements = {
        library: Measurement(
            seconds / EPOCHS / len(y) * 1e9, objective(*get_coefficients(model)), measure_peak_megabytes(calls[library])
        )
        for library, (seconds, model) in time_interleaved(calls, options.runs).items()
    }
    if "scikit-learn" in measurements:
        cache[name] = measurements["scikit-learn"]
    schuss_result = measurements["schuss"]
    peer_result = Measurement(*cache[name])
    input_arrays = (X.data, X.indices, X.indptr) if sparse.issparse(X) else (X,)
    return {
        "Input": name,
        "scikit-learn ns": peer_result.nanoseconds_per_row,
        "schuss ns": schuss_result.nanoseconds_per_row,
        "Ratio": peer_result.nanoseconds_per_row / schuss_result.nanoseconds_per_row,
        "Objectives": f"{peer_result.objective:.4f}, {schuss_result.objective:.4f}",
        "Input MB": sum(array.nbytes for array in input_arrays) / 1e6,
        "scikit-learn MB": peer_result.megabytes,
        "schuss MB": schuss_result.megabytes,
    }
