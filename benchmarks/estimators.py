"""The estimators against scikit-learn's SGD, both with default parameters: ``fit``, and single-row calls."""

import statistics
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sklearn import linear_model

import schuss
from benchmarks.harness.datasets import find_source_file, load_dataset, read_idx_images
from benchmarks.harness.reporting import print_table, select_cases
from benchmarks.harness.result_cache import ResultCache
from benchmarks.harness.timing import time_interleaved
from benchmarks.reference.objective import Objective

CLASSIFICATION_DATASETS = ("a9a", "reviews", "flights", "fremtpl2", "fashion", "mnist")
REGRESSION_DATASETS = ("delays-dense", "delays")
LIBRARIES = {"scikit-learn": linear_model, "schuss": schuss}
INITIAL_ROW_COUNT = 1000
CALLS_PER_RUN = 500


class Measurement(NamedTuple):
    """The time and final objective of one ``fit``, and its test accuracy on MNIST."""

    seconds: float
    objective: float
    test_accuracy: float | None


def add_arguments(parser: ArgumentParser) -> None:
    """Add the ``--part`` and ``--loss`` flags."""
    parser.add_argument("--part", choices=["fit", "rows"], help="time only fit, or only the single-row calls")
    parser.add_argument("--loss", default="hinge", help="loss of the classifiers")


def run_benchmark(options: Namespace) -> None:
    """Print seconds per ``fit``, then microseconds per single-row call."""
    names = select_cases(CLASSIFICATION_DATASETS + REGRESSION_DATASETS, options.only)
    if options.part != "rows":
        rows = print_table(_measure_fit(name, options) for name in names)
        print(f"Geometric mean: {statistics.geometric_mean(row['Ratio'] for row in rows):.3g}\n")
    if options.part != "fit":
        print_table(_measure_single_row_calls(name, options) for name in names)


def _build_estimators(dataset_name: str, options: Namespace) -> dict[str, Any]:
    """Return an unfitted estimator from each of `LIBRARIES`."""
    if dataset_name in REGRESSION_DATASETS:
        return {library: module.SGDRegressor(random_state=0) for library, module in LIBRARIES.items()}
    return {library: module.SGDClassifier(options.loss, random_state=0) for library, module in LIBRARIES.items()}


def _measure_fit(name: str, options: Namespace) -> dict[str, Any]:
    """Return the table row for ``fit`` on the data set ``name``."""
    X, y, _ = load_dataset(name, options.data, options.cache)
    models = _build_estimators(name, options)
    cache = ResultCache(options.cache / "estimators.json")
    key = f"{name} {models['schuss'].loss}"
    if options.quick and key in cache:
        del models["scikit-learn"]
    calls = {library: partial(model.fit, X, y) for library, model in models.items()}
    with warnings.catch_warnings(action="ignore"):
        timings = time_interleaved(calls, options.runs)
    measurements = {}
    for library, (seconds, model) in timings.items():
        objective = Objective(X, y, model.loss, model.alpha)
        test_accuracy = None
        if name == "mnist":
            test_accuracy = model.score(*read_idx_images(find_source_file(name, options.data).parent, "t10k"))
        measurements[library] = Measurement(seconds, objective(model.coef_, model.intercept_), test_accuracy)
    if "scikit-learn" in measurements:
        cache[key] = measurements["scikit-learn"]
    schuss_result = measurements["schuss"]
    peer_result = Measurement(*cache[key])
    accuracies = None
    if schuss_result.test_accuracy is not None:
        accuracies = f"{peer_result.test_accuracy:.4f}; schuss {schuss_result.test_accuracy:.4f}"
    return {
        "Data": name,
        "scikit-learn, s": peer_result.seconds,
        "schuss, s": schuss_result.seconds,
        "Ratio": peer_result.seconds / schuss_result.seconds,
        "scikit-learn objective": f"{peer_result.objective:.5g}",
        "schuss objective": f"{schuss_result.objective:.5g}",
        "Converged": models["schuss"].converged_,
        "Test accuracy": accuracies,
    }


def _measure_single_row_calls(name: str, options: Namespace) -> dict[str, Any]:
    """Return the table row for calls on successive rows, after a ``partial_fit`` on `INITIAL_ROW_COUNT` rows."""
    X, y, _ = load_dataset(name, options.data, options.cache)
    permutation = np.random.default_rng(0).permutation(len(y))
    call_count = CALLS_PER_RUN * (options.runs + 1)  # includes the warm-up run
    initial_indices = permutation[:INITIAL_ROW_COUNT]
    stream_indices = permutation[INITIAL_ROW_COUNT : INITIAL_ROW_COUNT + call_count]
    samples = [(X[index : index + 1], y[index : index + 1]) for index in stream_indices]
    initial_options = {} if name in REGRESSION_DATASETS else {"classes": np.unique(y)}
    models = _build_estimators(name, options)
    for model in models.values():
        model.partial_fit(X[initial_indices], y[initial_indices], **initial_options)
    arguments_by_method = {"partial_fit": samples, "predict": [(X_row,) for X_row, _ in samples]}
    row: dict[str, Any] = {"Data": name}
    for method, arguments in arguments_by_method.items():
        calls = {
            library: partial(_call_repeatedly, getattr(model, method), iter(arguments))
            for library, model in models.items()
        }
        timings = time_interleaved(calls, options.runs)
        row |= {f"{library} {method}, µs": timing.seconds / CALLS_PER_RUN * 1e6 for library, timing in timings.items()}
        row[f"Ratio of {method}"] = timings["scikit-learn"].seconds / timings["schuss"].seconds
    return row


def _call_repeatedly(method: Callable[..., Any], arguments: Iterator[tuple[Any, ...]]) -> None:
    """Call ``method`` on the next `CALLS_PER_RUN` items of ``arguments``."""
    for _ in range(CALLS_PER_RUN):
        method(*next(arguments))
