"""The latency of predicting one row: from a dict, through the table reader, and by peers."""

import argparse
import csv
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import schuss
from benchmarks.cases.tables import Table, load_table
from benchmarks.harness.datasets import find_source_file
from benchmarks.harness.reporting import print_table, select_cases
from benchmarks.harness.timing import time_interleaved

CASES = ["california_housing", "adult", "house_prices", "bike_sharing_dates", "sms_spam"]
TRAINING_ROW_COUNT = 5000
CALL_COUNT = 20
"""Each run predicts this many rows that no earlier run has, so that no cache holds them."""


def load_case(name: str, options: argparse.Namespace) -> Table:
    """Return up to `TRAINING_ROW_COUNT` random rows. The bikes get their column of ISO 8601 dates back."""
    if name == "sms_spam":
        rows = pandas.read_table(find_source_file(name, options.data), names=["label", "text"], quoting=csv.QUOTE_NONE)
        table = Table(rows[["text"]], (rows.label == "spam").to_numpy(int), "log_loss")
    else:
        table = load_table(name.removesuffix("_dates"), options.data)
    if name.endswith("_dates"):
        table.features["date"] = pandas.read_csv(find_source_file("bike_sharing", options.data)).dteday
    return table.take_rows(np.random.default_rng(0).permutation(len(table.target))[:TRAINING_ROW_COUNT])


def build_run(predict: Callable[[Any], Any], rows: Sequence[Any]) -> Callable[[], list[Any]]:
    """Return a function that predicts the next `CALL_COUNT` of ``rows``, one at a time."""
    remaining_rows = iter(rows)
    return lambda: [predict(row) for row in itertools.islice(remaining_rows, CALL_COUNT)]


def measure_case(name: str, options: argparse.Namespace) -> dict[str, Any]:
    """Return the milliseconds for each row, by implementation."""
    features, target, loss = load_case(name, options)
    row_indices = np.arange(CALL_COUNT * (options.runs + 1)) % len(target)
    records = features.iloc[row_indices].to_dict("records")
    frames = [features.iloc[[index]] for index in row_indices]
    linear = schuss.train(features, target, loss=loss)
    additive = schuss.train(features, target, loss=loss, model="additive")
    columns = make_column_transformer(
        (SimpleImputer(), make_column_selector(dtype_include="number")),
        *[(CountVectorizer(ngram_range=(1, 2), binary=True), "text")] * ("text" in features),
        remainder=OneHotEncoder(handle_unknown="ignore"),
    )
    runs = {
        "Linear": build_run(linear.predict, records),
        "Additive": build_run(additive.predict, records),
        "Linear, from a frame": build_run(linear.predict, frames),
        "scikit-learn pipeline": build_run(make_pipeline(columns, Ridge()).fit(features, target).predict, frames),
    }
    timings = time_interleaved(runs, options.runs)
    np.testing.assert_allclose(timings["Linear"].result, timings["Linear, from a frame"].result, rtol=1e-9)
    milliseconds = {label: 1e3 * timing.seconds / CALL_COUNT for label, timing in timings.items()}
    return {"Table": name, "Columns": features.shape[1], **milliseconds}


def run_benchmark(options: argparse.Namespace) -> None:
    """Print the milliseconds for one row of each table."""
    with warnings.catch_warnings(action="ignore", category=schuss.DataWarning):
        print_table(measure_case(name, options) for name in select_cases(CASES, options.only))
