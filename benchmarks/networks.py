"""The multilayer perceptron: an epoch of Adam, untuned accuracy on images, and untuned held-out loss on tables.

An epoch's time is that of a whole call of `EPOCH_COUNT` epochs over that count, so it includes schuss's checks of the
rows and its final evaluation. Compilation is excluded for every library.
"""

import statistics
import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import schuss
from benchmarks.cases.tables import (
    TABLES,
    Table,
    compute_held_out_loss,
    fit_lightgbm,
    fit_schuss,
    load_table,
    split_table,
)
from benchmarks.harness.datasets import find_source_file, read_idx_images
from benchmarks.harness.reporting import print_table, select_cases
from benchmarks.harness.result_cache import ResultCache
from benchmarks.harness.timing import time_call, time_interleaved, wait_for_idle_threads
from benchmarks.peers.networks import LEARNING_RATE, build_jax_call, fit_sklearn_epochs

EPOCH_COUNT = 5
IMAGE_SETS = ("mnist", "fashion_mnist")

type Row = dict[str, Any]


class Shape(NamedTuple):
    """The size of an epoch."""

    row_count: int
    layer_sizes: tuple[int, ...]
    batch_size: int


SHAPES = {
    "wide": Shape(60_000, (784, 128, 10), 128),
    "narrow-64": Shape(200_000, (32, 64, 64, 2), 64),
    "narrow-256": Shape(200_000, (32, 64, 64, 2), 256),
    "medium": Shape(200_000, (100, 256, 128, 2), 256),
}


def run_benchmark(options: Namespace) -> None:
    """Print three tables. ``--only`` takes cases such as ``epoch/wide``, ``images/*`` or ``tables/adult``."""
    groups = {
        "epoch": (SHAPES, _measure_epochs),
        "images": (IMAGE_SETS, _measure_images),
        "tables": (TABLES, _measure_tables),
    }
    cases = select_cases((f"{group}/{name}" for group, (names, _) in groups.items() for name in names), options.only)
    cache = ResultCache(options.cache / "networks.json")
    for group, (names, measure_cases) in groups.items():
        if selected_names := [name for name in names if f"{group}/{name}" in cases]:
            rows = print_table(measure_cases(selected_names, options, cache))
            for column in (column for column in rows[0] if column.startswith("Ratio")):
                print(f"{column}, geometric mean: {statistics.geometric_mean(row[column] for row in rows):.3g}")
            print()


def _measure_epochs(names: Sequence[str], options: Namespace, cache: ResultCache) -> Iterator[Row]:
    """Yield the seconds for an epoch on generated rows, and how many times longer each peer takes."""
    for name in names:
        row_count, layer_sizes, batch_size = SHAPES[name]
        X = np.random.default_rng(0).standard_normal((row_count, layer_sizes[0]), np.float32)
        y = (X[:, : layer_sizes[-1]] * X[:, -1:]).argmax(axis=1)
        arguments = X, y, layer_sizes, batch_size, EPOCH_COUNT
        calls = {"schuss": partial(_fit_schuss_epochs, *arguments)}
        if not (options.quick and name in cache):
            calls |= {"JAX": build_jax_call(*arguments), "scikit-learn": partial(fit_sklearn_epochs, *arguments)}
        timings = time_interleaved(calls, options.runs)
        schuss_timing = timings.pop("schuss")
        if timings:
            cache[name] = timings
        results = cache[name] | {"schuss": schuss_timing}
        yield {
            "Rows; layers; batch": f"{row_count:,}; {'-'.join(map(str, layer_sizes))}; {batch_size}",
            **{f"{library} s": seconds / EPOCH_COUNT for library, (seconds, _) in results.items()},
            **{f"Ratio to {peer}": seconds / schuss_timing.seconds for peer, (seconds, _) in cache[name].items()},
            "Last epoch's losses": ", ".join(f"{loss:.3f}" for _, loss in results.values()),
        }


def _fit_schuss_epochs(
    X: np.ndarray, y: np.ndarray, layer_sizes: Sequence[int], batch_size: int, epoch_count: int
) -> float:
    """Train with the peers' settings, and return the last epoch's mean loss."""
    model = schuss.train(
        X,
        y,
        loss="log_loss",
        model="mlp",
        hidden_sizes=layer_sizes[1:-1],
        optimizer="adam",
        learning_rate=LEARNING_RATE,
        batch_size=batch_size,
        epochs=epoch_count,
        progress=False,
    )
    return float(model.history["loss"][-1])


def _measure_images(names: Sequence[str], options: Namespace, cache: ResultCache) -> Iterator[Row]:
    """Yield the test accuracy and the median seconds of an untuned fit to float32 pixels, with a seed for each run."""
    from sklearn.neural_network import MLPClassifier

    for name in names:
        directory = find_source_file(name, options.data).parent
        X, y = read_idx_images(directory, "train")
        X = X.astype(np.float32)
        X_test, y_test = read_idx_images(directory, "t10k")
        train_network = partial(schuss.train, loss="log_loss", model="mlp", progress=False)
        train_network(X[:2000], y[:2000], epochs=1)  # compiles the kernels
        runs: dict[str, list[tuple[float, float]]] = {}
        for seed in range(options.runs):
            calls = {"schuss": partial(train_network, X, y, seed=seed)}
            if not (options.quick and name in cache):
                calls["scikit-learn"] = partial(MLPClassifier(early_stopping=True, random_state=seed).fit, X, y)
            for library, call in calls.items():
                wait_for_idle_threads()
                seconds, model = time_call(call)
                runs.setdefault(library, []).append((seconds, float(np.mean(model.predict(X_test) == y_test))))
        if "scikit-learn" in runs:
            cache[name] = runs["scikit-learn"]
        row: Row = {"Images": name}
        for library, results in {"scikit-learn": cache[name], "schuss": runs["schuss"]}.items():
            durations, accuracies = np.transpose(results)
            row[f"{library} accuracy"] = f"{accuracies.mean():.2%} ({accuracies.min():.2%} to {accuracies.max():.2%})"
            row[f"{library} s"] = float(np.median(durations))
        yield row | {"Ratio of seconds": row["scikit-learn s"] / row["schuss s"]}


def _measure_tables(names: Sequence[str], options: Namespace, cache: ResultCache) -> Iterator[Row]:
    """Yield the network's held-out loss over that of LightGBM and of the linear model, all with their defaults."""
    for name in names:
        folds = list(split_table(load_table(name, options.data)))
        if not (options.quick and name in cache):
            cache[name] = _cross_validate(fit_lightgbm, folds)
        lightgbm_loss, lightgbm_seconds = cache[name]
        linear_loss, _ = _cross_validate(partial(fit_schuss, model="linear"), folds)
        loss, seconds = _cross_validate(partial(fit_schuss, model="mlp"), folds)
        yield {
            "Table": name,
            "Ratio to LightGBM's loss": loss / lightgbm_loss,
            "Ratio to the linear model's": loss / linear_loss,
            "LightGBM s": lightgbm_seconds,
            "schuss s": seconds,
        }


def _cross_validate(fit_table: Any, folds: Sequence[tuple[Table, Table]]) -> tuple[float, float]:
    """Return the mean held-out loss of ``fit_table``, and the median seconds of a fit."""
    losses = []
    durations = []
    with warnings.catch_warnings(action="ignore", category=schuss.DataWarning):
        for train, test in folds:
            seconds, predict_means = time_call(partial(fit_table, train))
            losses.append(compute_held_out_loss(test, predict_means(test.features)))
            durations.append(seconds)
    return statistics.mean(losses), statistics.median(durations)
