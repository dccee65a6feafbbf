"""Five-fold cross-validation from a file: its time beside one fit's, and its scores beside scikit-learn's."""

import argparse
import warnings
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas
from sklearn import linear_model, metrics
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import schuss
from benchmarks.harness.datasets import find_source_file
from benchmarks.harness.reporting import print_table, select_cases
from benchmarks.harness.timing import time_call, time_interleaved
from schuss.evaluation.result import CrossValidation


class Case(NamedTuple):
    """A file's target, the loss's metric, schuss's options, and those of ``pandas.read_csv`` if there is a peer."""

    target: str
    metric: str
    options: dict[str, Any]
    read_options: dict[str, Any] | None


def _name_columns(count: int) -> list[str]:
    return [str(number) for number in range(1, count + 1)]


CASES = {
    "fremtpl2": Case("ClaimNb", "deviance", {"exposure": "Exposure", "ignore": ["IDpol"]}, {}),
    "skin": Case("4", "log_loss", {}, {"sep": "\t", "names": _name_columns(4)}),
    "adult": Case("15", "log_loss", {}, {"names": _name_columns(15), "skipinitialspace": True}),
    "california_housing": Case("median_house_value", "rmse", {}, {}),
    "wine_quality": Case("quality", "rmse", {}, {"sep": ";"}),
    "sms_spam": Case("1", "log_loss", {}, None),
    "house_prices": Case("SalePrice", "rmse", {}, None),
}


class SchussScaler(StandardScaler):
    """Divides a column of at least 90% zeros by the root mean square of the rest, so that the penalties are equal."""

    def fit(self, X: np.ndarray, y: object = None) -> "SchussScaler":
        super().fit(X)
        density = np.mean(X != 0, axis=0)
        self.scale_ = np.where(density <= 0.1, np.sqrt(np.mean(X**2, axis=0) / density), self.scale_)
        return self


def score_pipeline(path: Path, case: Case, result: CrossValidation) -> np.ndarray:
    """Return the metric of a scikit-learn pipeline on each fold of ``result``, with that fold's penalty."""
    X = pandas.read_csv(path, **case.read_options).drop(columns=case.options.get("ignore", []))
    y = X.pop(case.target)
    exposure = X.pop(case.options["exposure"]) if "exposure" in case.options else None
    transformer = make_column_transformer(
        (
            make_pipeline(SimpleImputer(add_indicator=True), SchussScaler()),
            make_column_selector(dtype_include="number"),
        ),
        (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_exclude="number")),
    )
    scores = []
    for fold, model in enumerate(result.models, 1):
        is_test = result.row_folds == fold
        X_train = transformer.fit_transform(X[~is_test])
        X_test = transformer.transform(X[is_test])
        if case.metric == "deviance":  # rates that are weighted by the exposure have the likelihood of counts
            weight = exposure[~is_test]
            estimator = linear_model.PoissonRegressor(
                alpha=model.alpha / weight.mean(), solver="newton-cholesky", tol=1e-6
            )
            estimator.fit(X_train, y[~is_test] / weight, weight)
            scores.append(metrics.mean_poisson_deviance(y[is_test], estimator.predict(X_test) * exposure[is_test]))
        elif case.metric == "log_loss":
            estimator = linear_model.LogisticRegression(
                alpha=model.alpha * X_train.shape[0], solver="newton-cholesky", tol=1e-6
            )
            estimator.fit(X_train, y[~is_test])
            scores.append(metrics.log_loss(y[is_test], estimator.predict_proba(X_test)))
        else:
            estimator = linear_model.LinearRegression().fit(X_train, y[~is_test])
            scores.append(metrics.root_mean_squared_error(y[is_test], estimator.predict(X_test)))
    return np.array(scores)


def measure_case(name: str, options: argparse.Namespace) -> dict[str, Any]:
    """Time one fit and five folds, and then the pipeline once on the same folds."""
    case = CASES[name]
    path = find_source_file(name, options.data)
    calls = {
        "fit": partial(schuss.train, path, case.target, **case.options),
        "folds": partial(schuss.cross_validate, path, case.target, **case.options),
    }
    fit, folds = time_interleaved(calls, options.runs).values()
    row = {"table": name, "one fit, s": fit.seconds, "five folds, s": folds.seconds}
    row |= {"fits": folds.seconds / fit.seconds, "scikit-learn, s": None, "largest relative difference": None}
    if case.read_options is not None:
        peer = time_call(partial(score_pipeline, path, case, folds.result))
        difference = np.abs(folds.result.table[case.metric] / peer.result - 1).max()
        row |= {"scikit-learn, s": peer.seconds, "largest relative difference": f"{difference:.0e}"}
    return row


def run_benchmark(options: argparse.Namespace) -> None:
    """Print a row for each table."""
    with warnings.catch_warnings(action="ignore", category=schuss.DataWarning):
        print_table(measure_case(name, options) for name in select_cases(CASES, options.only))
