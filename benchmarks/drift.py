"""Online learning under drift: train on January's flights, then predict each later day before updating on it."""

import argparse
import copy
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas
from sklearn import metrics

import schuss
from benchmarks.harness.datasets import find_source_file
from benchmarks.harness.reporting import print_table

FEATURES = ["carrier", "origin", "dest", "hour", "distance"]
TRAINING_DAYS = 31
LEARNING_RATES = (1e-2, 1e-3, 1e-4)


def predict_day(model: schuss.Model, day: pandas.DataFrame) -> np.ndarray:
    """Return the predicted values, or the probabilities of the positive class."""
    return model.predict(day) if model.classes is None else model.predict_proba(day)[:, 1]


def predict_and_update(model: schuss.Model, days: list[pandas.DataFrame], **options: Any) -> Iterator[np.ndarray]:
    """Yield the predictions for each day, then update ``model`` in place on that day."""
    for day in days:
        yield predict_day(model, day)
        model.update(day, **options)


def measure_methods(table: pandas.DataFrame, day_numbers: pandas.Series) -> dict[str, float]:
    """Return each method's log loss for a Boolean column ``y``, and otherwise its RMSE."""
    days = [day for _, day in table.groupby(day_numbers)]
    first_month = pandas.concat(days[:TRAINING_DAYS])
    later_days = days[TRAINING_DAYS:]
    model = schuss.train(first_month, "y")
    windows = (pandas.concat(days[start : start + TRAINING_DAYS]) for start in range(len(later_days)))
    methods = {
        "January's mean": (np.full(len(day), first_month.y.mean()) for day in later_days),
        "No update": (predict_day(model, day) for day in later_days),
        "update": predict_and_update(copy.deepcopy(model), later_days),
    }
    for rate in LEARNING_RATES:
        methods[f"update, learning_rate={rate}"] = predict_and_update(
            copy.deepcopy(model), later_days, learning_rate=rate
        )
    methods[f"train on the last {TRAINING_DAYS} days"] = (
        predict_day(schuss.train(window, "y"), day) for window, day in zip(windows, later_days, strict=True)
    )
    actual = pandas.concat(later_days).y
    metric = metrics.root_mean_squared_error if model.classes is None else metrics.log_loss
    return {name: metric(actual, np.concatenate(list(predictions))) for name, predictions in methods.items()}


def run_benchmark(options: argparse.Namespace) -> None:
    """Print the next-day loss of each method, for classification and for regression."""
    flights = pandas.read_csv(find_source_file("flights", options.data)).dropna(subset="arr_delay")
    day_numbers = flights.month * 100 + flights.day
    with warnings.catch_warnings(action="ignore", category=schuss.DataWarning):
        log_losses = measure_methods(flights[FEATURES].assign(y=flights.arr_delay > 15), day_numbers)
        rmses = measure_methods(flights[FEATURES].assign(y=flights.arr_delay), day_numbers)
    print_table(
        {"Method": name, "Late: log loss": f"{log_losses[name]:.4f}", "Delay: RMSE": f"{rmses[name]:.2f}"}
        for name in rmses
    )
