"""Every first-order optimizer at batch size 64, against JAX's ``scan`` with optax and against a NumPy loop.

All three minimize the mean squared error from zero, with the same learning rate and dtype, and reshuffle every epoch.
GD takes one full-batch step per epoch. JAX drops the last partial batch, since ``scan`` requires equal shapes.
"""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import schuss
from benchmarks.harness.datasets import load_dataset, load_synthetic_dataset
from benchmarks.harness.memory import measure_peak_megabytes
from benchmarks.harness.reporting import print_table, select_cases
from benchmarks.harness.result_cache import ResultCache
from benchmarks.harness.timing import SHORT_CALL_RUN_FACTOR, time_interleaved
from benchmarks.peers.optimizers import BATCH_SIZE, LEARNING_RATE, OPTIMIZERS, build_peer_calls
from benchmarks.reference.objective import Objective

EPOCHS = {"houses": 500, "1Mx100": 2}


class Measurement(NamedTuple):
    """The time, final loss and peak memory of one implementation."""

    milliseconds: float
    loss: float
    megabytes: float


def run_benchmark(options: Namespace) -> None:
    """Print milliseconds per call. ``--only`` takes cases such as ``houses/adam`` or ``*/sgd``."""
    cases = select_cases((f"{name}/{optimizer}" for name in EPOCHS for optimizer in OPTIMIZERS), options.only)
    print_table(_measure_cases(cases, options))


def _load_input(name: str, options: Namespace) -> tuple[np.ndarray, np.ndarray]:
    """Return the features and target of the input ``name``, already scaled."""
    if name == "houses":
        X, y, _ = load_dataset(name, options.data, options.cache)
        X = (X - X.mean(axis=0)) / X.std(axis=0)
    else:
        X, y, _ = load_synthetic_dataset(1_000_000, 100, "float32", None, options.cache)
    y = (y - y.mean()) / y.std()
    return X, y.astype(X.dtype)


def _measure_cases(cases: list[str], options: Namespace) -> Iterator[dict[str, Any]]:
    """Yield a table row for each case."""
    cache = ResultCache(options.cache / "minibatch.json")
    inputs = {name: _load_input(name, options) for name in {case.split("/")[0] for case in cases}}
    for case in cases:
        name, optimizer = case.split("/")
        X, y = inputs[name]
        objective = Objective(X, y, "mse")
        calls = {"schuss": partial(_fit_schuss, X, y, optimizer, EPOCHS[name])}
        if not (options.quick and case in cache):
            calls |= build_peer_calls(X, y, optimizer, EPOCHS[name])
        timings = time_interleaved(calls, SHORT_CALL_RUN_FACTOR * options.runs)
        measurements = {
            library: Measurement(seconds * 1e3, objective(*solution), measure_peak_megabytes(calls[library]))
            for library, (seconds, solution) in timings.items()
        }
        schuss_result = measurements.pop("schuss")
        if measurements:
            cache[case] = measurements
        peer_results = {library: Measurement(*fields) for library, fields in cache[case].items()}
        results = peer_results | {"schuss": schuss_result}
        yield {
            "Case": case,
            **{f"{library} ms": result.milliseconds for library, result in results.items()},
            **{
                f"Ratio to {library}": result.milliseconds / schuss_result.milliseconds
                for library, result in peer_results.items()
            },
            "Losses": ", ".join(f"{result.loss:.4f}" for result in results.values()),
            "Peak MB": ", ".join(f"{result.megabytes:.1f}" for result in results.values()),
        }


def _fit_schuss(X: np.ndarray, y: np.ndarray, optimizer: str, epochs: int) -> tuple[Any, Any]:
    """Train with the peers' settings, and return ``(coef, intercept)``."""
    model = schuss.train(
        X,
        y,
        loss="mse",
        alpha=0,
        standardize=False,
        epochs=epochs,
        optimizer=optimizer,
        learning_rate=LEARNING_RATE,
        batch_size="all" if optimizer == "gd" else BATCH_SIZE,
    )
    return model.coef, model.intercept
