"""Real tables as data frames, their folds, and the held-out loss by which model families are compared."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas
from sklearn import metrics
from sklearn.model_selection import KFold

import schuss
from benchmarks.harness.datasets import find_source_file

FOLD_COUNT = 5

MIN_SINGLE_FOLD_ROWS = 10_000
"""From this many rows, only the first fold is used."""


class Table(NamedTuple):
    """Features, with strings as categories; a numeric target; and the loss: mse, log_loss or poisson."""

    features: pandas.DataFrame
    target: np.ndarray
    loss: str

    def take_rows(self, rows: np.ndarray) -> "Table":
        return Table(self.features.iloc[rows].reset_index(drop=True), self.target[rows], self.loss)


def build_table(features: pandas.DataFrame, target: pandas.Series, loss: str) -> Table:
    """Return the table, with each string column converted to a category."""
    string_columns = features.select_dtypes(exclude=["number", "bool"]).columns
    return Table(features.astype(dict.fromkeys(string_columns, "category")), target.to_numpy(float), loss)


def _load_house_prices(path: Path) -> Table:
    frame = pandas.read_csv(path)
    return build_table(frame.drop(columns=["Id", "SalePrice"]), np.log(frame.SalePrice), "mse")


def _load_california(path: Path) -> Table:
    frame = pandas.read_csv(path)
    return build_table(frame.drop(columns="median_house_value"), frame.median_house_value, "mse")


def _load_adult(path: Path) -> Table:
    names = (
        "age workclass fnlwgt education education_num marital_status occupation relationship race sex "
        "capital_gain capital_loss hours_per_week native_country income"
    )
    frame = pandas.read_csv(path, names=names.split(), skipinitialspace=True)
    return build_table(frame.drop(columns="income"), frame.income == ">50K", "log_loss")


def _load_bikes(path: Path) -> Table:
    frame = pandas.read_csv(path)
    return build_table(frame.drop(columns=["instant", "dteday", "casual", "registered", "cnt"]), frame.cnt, "poisson")


def _load_wine(path: Path) -> Table:
    frame = pandas.read_csv(path, sep=";")
    return build_table(frame.drop(columns="quality"), frame.quality, "mse")


def _load_fremtpl2(path: Path) -> Table:
    frame = pandas.read_csv(path)
    return build_table(frame.drop(columns=["IDpol", "ClaimNb"]), frame.ClaimNb.clip(upper=4), "poisson")


def _load_flights(path: Path) -> Table:
    frame = pandas.read_csv(path).dropna(subset="arr_delay")
    names = ["month", "day", "sched_dep_time", "sched_arr_time", "distance", "carrier", "origin", "dest", "tailnum"]
    return build_table(frame[names], frame.arr_delay > 15, "log_loss")


TABLES: dict[str, Callable[[Path], Table]] = {
    "house_prices": _load_house_prices,
    "california_housing": _load_california,
    "adult": _load_adult,
    "bike_sharing": _load_bikes,
    "wine_quality": _load_wine,
    "fremtpl2": _load_fremtpl2,
    "flights": _load_flights,
}


def load_table(name: str, data_directory: Path) -> Table:
    """Return one of `TABLES`."""
    return TABLES[name](find_source_file(name, data_directory))


def split_table(table: Table) -> Iterator[tuple[Table, Table]]:
    """Yield the training and test rows of five random folds, or of only the first if the table is large."""
    for train_rows, test_rows in KFold(FOLD_COUNT, shuffle=True, random_state=0).split(table.target):
        yield table.take_rows(train_rows), table.take_rows(test_rows)
        if len(table.target) >= MIN_SINGLE_FOLD_ROWS:
            return


def compute_held_out_loss(test: Table, means: np.ndarray) -> float:
    """Return the mean loss of the predicted ``means``, which under log_loss are the probabilities of class 1."""
    compute_loss = {
        "mse": metrics.mean_squared_error,
        "log_loss": metrics.log_loss,
        "poisson": metrics.mean_poisson_deviance,
    }[test.loss]
    return float(compute_loss(test.target, means))


def fit_schuss(train: Table, **options: Any) -> Callable[[pandas.DataFrame], np.ndarray]:
    """Fit schuss with the table's loss and ``options``, and return its function from features to means."""
    model = schuss.train(train.features, train.target, loss=train.loss, progress=False, **options)
    return (lambda features: model.predict_proba(features)[:, 1]) if train.loss == "log_loss" else model.predict


def fit_lightgbm(train: Table) -> Callable[[pandas.DataFrame], np.ndarray]:
    """Fit LightGBM with its defaults, and return its function from features to means."""
    import lightgbm

    if train.loss == "log_loss":
        classifier = lightgbm.LGBMClassifier(verbose=-1).fit(train.features, train.target)
        return lambda features: classifier.predict_proba(features)[:, 1]
    return lightgbm.LGBMRegressor(objective=train.loss, verbose=-1).fit(train.features, train.target).predict
