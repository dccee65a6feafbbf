"""Held-out loss on real tables: ``schuss train`` on the raw file, against a pipeline written for each file."""

import argparse
import csv
import gzip
import itertools
import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas
from sklearn import linear_model, metrics
from sklearn.compose import ColumnTransformer
from sklearn.datasets import load_svmlight_file
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from benchmarks.harness.commands import SCHUSS_COMMAND, run_command
from benchmarks.harness.datasets import Dataset, find_source_file
from benchmarks.harness.reporting import print_table, select_cases

TEST_FRACTION = 0.2


class Case(NamedTuple):
    """schuss receives only ``target``, which is None for a LIBSVM file, and ``flags``. The pipeline uses the rest."""

    target: str | None
    flags: str = ""
    read_options: Mapping[str, Any] = {}
    dropped_columns: Sequence[str] = ()
    date_formats: Mapping[str, str] = {}
    text_column: str | None = None


def _build_headerless_options(column_count: int, **read_options: Any) -> dict[str, Any]:
    """Return ``pandas.read_csv`` options that number the columns from 1, as schuss does."""
    return {"names": [str(number) for number in range(1, column_count + 1)], **read_options}


CASES = {
    "house_prices": Case("SalePrice", dropped_columns=["Id"]),
    "california_housing": Case("median_house_value"),
    "adult": Case("15", read_options=_build_headerless_options(15, skipinitialspace=True)),
    "air_quality": Case(
        "C6H6(GT)",
        flags="--missing -200",
        read_options={"sep": ";", "decimal": ",", "na_values": ["-200", "-200,0"], "usecols": range(15)},
        date_formats={"Date": "%d/%m/%Y"},
    ),
    "wine_quality": Case("quality", read_options={"sep": ";"}),
    "bike_sharing": Case(
        "cnt",
        flags="--ignore casual,registered",
        dropped_columns=["instant", "casual", "registered"],
        date_formats={"dteday": "%Y-%m-%d"},
    ),
    "fremtpl2": Case("ClaimNb", flags="--loss poisson --exposure Exposure", dropped_columns=["IDpol"]),
    "skin": Case("4", read_options=_build_headerless_options(4, sep="\t")),
    "a9a": Case(None),
    "sms_spam": Case("1", read_options=_build_headerless_options(2, sep="\t", quoting=csv.QUOTE_NONE), text_column="2"),
}


def run_benchmark(options: argparse.Namespace) -> None:
    """Print both held-out losses for each table."""

    def measure_cases() -> Iterator[dict[str, Any]]:
        for name in select_cases(CASES, options.only):
            with tempfile.TemporaryDirectory() as directory:
                yield _measure_case(name, options.data, Path(directory))

    print_table(measure_cases())


def _measure_case(name: str, data_directory: Path, output_directory: Path) -> dict[str, Any]:
    """Return the table row of one of `CASES`. The pipeline uses the loss and ``alpha`` that schuss selected."""
    case = CASES[name]
    train_path, test_path = _split_file(find_source_file(name, data_directory), case, output_directory)
    model_path = output_directory / "model.schuss"
    flags = [] if case.target is None else ["--target", case.target]
    flags += case.flags.split()
    summary = json.loads(run_command(*SCHUSS_COMMAND, "train", train_path, *flags, "-o", model_path, "--json"))
    test_metrics = json.loads(run_command(*SCHUSS_COMMAND, "evaluate", model_path, test_path, "--json"))
    schuss_loss = test_metrics.get("log_loss") or test_metrics.get("deviance") or test_metrics["rmse"] ** 2
    train, test = _encode_files(case, [train_path, test_path])
    peer_loss = _compute_peer_loss(train, test, summary["loss"], summary["alpha"])
    return {
        "table": name,
        "options": case.flags,
        "loss": summary["loss"],
        "schuss": f"{schuss_loss:.5g}",
        "pipeline": f"{peer_loss:.5g}",
        "difference": f"{schuss_loss / peer_loss - 1:+.2%}",
    }


def _split_file(path: Path, case: Case, output_directory: Path) -> tuple[Path, Path]:
    """Split the lines of ``path`` at random into a training file and a test file, preserving their bytes and order."""
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    lines = content.splitlines(keepends=True)
    has_header = case.target is not None and "names" not in case.read_options
    header = lines.pop(0) if has_header else b""
    test_mask = np.random.default_rng(0).random(len(lines)) < TEST_FRACTION
    train_path = output_directory / "train"
    test_path = output_directory / "test"
    train_path.write_bytes(header + b"".join(itertools.compress(lines, ~test_mask)))
    test_path.write_bytes(header + b"".join(itertools.compress(lines, test_mask)))
    return train_path, test_path


def _read_table(case: Case, path: Path) -> pandas.DataFrame:
    """Read the labeled rows of ``path``, and expand each date into a timestamp, a month and a weekday."""
    table = pandas.read_csv(path, **case.read_options).dropna(subset=case.target)
    table = table.drop(columns=list(case.dropped_columns))
    for name, date_format in case.date_formats.items():
        dates = pandas.to_datetime(table[name], format=date_format)
        table[name] = dates.astype("int64")
        table["month"] = dates.dt.month_name()
        table["day"] = dates.dt.day_name()
    return table


def _build_transformer(case: Case, table: pandas.DataFrame) -> ColumnTransformer:
    """Return the unfitted feature encoder for the columns of ``table``."""
    if case.text_column:
        vectorizer = CountVectorizer(ngram_range=(1, 2), binary=True)
        return ColumnTransformer([("text", vectorizer, case.text_column)], sparse_threshold=1.0)
    numeric_columns = list(table.select_dtypes("number"))
    categorical_columns = [name for name in table if name not in numeric_columns]
    transformers = [
        ("numeric", make_pipeline(SimpleImputer(), StandardScaler()), numeric_columns),
        ("missing", MissingIndicator(error_on_new=False), numeric_columns),
        ("categorical", OneHotEncoder(handle_unknown="ignore"), categorical_columns),
    ]
    return ColumnTransformer(transformers, sparse_threshold=0.0)


def _encode_files(case: Case, paths: list[Path]) -> list[Dataset]:
    """Encode each of ``paths`` with a transformer that is fitted to the first."""
    if case.target is None:
        return [Dataset(*load_svmlight_file(path, n_features=123, zero_based=False)) for path in paths]
    tables = [_read_table(case, path) for path in paths]
    targets = [table.pop(case.target) for table in tables]
    exposures = [table.pop("Exposure") if "Exposure" in table else None for table in tables]
    transformer = _build_transformer(case, tables[0]).fit(tables[0])
    return [
        Dataset(transformer.transform(table), y, exposure)
        for table, y, exposure in zip(tables, targets, exposures, strict=True)
    ]


def _compute_peer_loss(train: Dataset, test: Dataset, loss: str, alpha: float) -> float:
    """Fit scikit-learn's exact solver for ``loss`` and ``alpha`` to ``train``, and return its loss on ``test``."""
    summed_alpha = alpha * len(train.y)
    if loss == "log_loss":
        model = linear_model.LogisticRegression(C=1 / summed_alpha, tol=1e-8, max_iter=5000)
        model.fit(train.X, train.y)
        return metrics.log_loss(test.y, model.predict_proba(test.X))
    if loss == "poisson":
        weighted_alpha = summed_alpha / train.exposure.sum()
        model = linear_model.PoissonRegressor(alpha=weighted_alpha, solver="newton-cholesky", tol=1e-8)
        model.fit(train.X, train.y / train.exposure, sample_weight=train.exposure)
        return metrics.mean_poisson_deviance(test.y, model.predict(test.X) * test.exposure)
    model = linear_model.Ridge(summed_alpha / 2) if alpha else linear_model.LinearRegression()
    model.fit(train.X, train.y)
    return metrics.mean_squared_error(test.y, model.predict(test.X))
