"""Cases of the ``race`` benchmark that select one of ten L2 penalties by five-fold cross-validation, then refit."""

from functools import partial
from typing import Any

import joblib
import numpy as np

import schuss
from benchmarks.cases.single_fit import RaceCase, compute_minimum
from benchmarks.harness.datasets import Dataset
from benchmarks.harness.result_cache import ResultCache
from benchmarks.reference.objective import Objective, get_coefficients

ALPHAS = np.logspace(-1.5, -6, 10)
FOLD_COUNT = 5
MIN_ROW_COUNT = 100_000
MAX_HESSIAN_SIZE = 1000  # lower than for a single fit, since a path factors about 200 Hessians


def build_alpha_path_case(dataset: Dataset, cache: ResultCache) -> RaceCase:
    """Return the case on at least `MIN_ROW_COUNT` evenly spaced rows of ``dataset``, with schuss's folds.

    A model's gap is the larger of its refit's gap and the relative excess of the exact validation loss at its
    selected ``alpha``.
    """
    from schuss.training.alpha_path import assign_folds

    stride = len(dataset.y) // MIN_ROW_COUNT
    X = dataset.X[::stride].copy()
    y = dataset.y[::stride].copy()
    folds = assign_folds(len(y), 0)
    splits = [(np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)) for fold in range(FOLD_COUNT)]
    can_factor_hessian = X.shape[1] <= MAX_HESSIAN_SIZE

    def compute_validation_losses() -> list[float]:
        solver = "newton-cholesky" if can_factor_hessian else "newton-cg"
        model = _fit_sklearn_path(X, y, splits, solver=solver, tol=1e-8)
        return (-model.scores_.reshape(FOLD_COUNT, -1).mean(axis=0)).tolist()

    validation_losses = cache.get_or_compute(f"held out {joblib.hash(folds)}", compute_validation_losses)

    def compute_gap(model: Any) -> float:
        index, alpha = _get_selected_alpha(model, len(y))
        objective = Objective(X, y, alpha=alpha)
        minimum = cache.get_or_compute(f"minimum {alpha:.6g}", lambda: compute_minimum(objective))
        refit_gap = objective(*get_coefficients(model)) / minimum - 1
        selection_gap = validation_losses[index] / min(validation_losses) - 1
        return max(refit_gap, selection_gap)

    def fit_schuss(X: Any) -> Any:
        return schuss.train(X, y, loss="log_loss", alpha=ALPHAS.tolist(), standardize=False)

    return RaceCase(X, partial(_list_peers, y, splits, can_factor_hessian), fit_schuss, compute_gap)


def _get_selected_alpha(model: Any, row_count: int) -> tuple[int, float]:
    """Return the selected index in `ALPHAS`, and the ``alpha`` of the refit.

    scikit-learn keeps ``C`` fixed. Its folds match the grid, so its refit on more rows has a smaller ``alpha``.
    """
    if hasattr(model, "C_"):
        return int(np.argmin(abs(model.Cs_ - model.C_))), float(1 / (model.C_ * row_count))
    alpha = model.alpha_ if hasattr(model, "alpha_") else model.alpha
    index = int(np.argmin(abs(ALPHAS - alpha)))
    return index, float(ALPHAS[index])


def _fit_sklearn_path(X: Any, y: np.ndarray, splits: list[Any], **options: Any) -> Any:
    """Fit ``LogisticRegressionCV``, with the values of ``C`` that equal `ALPHAS` on each training split."""
    from sklearn.linear_model import LogisticRegressionCV

    Cs = 1 / (ALPHAS * len(y) * (1 - 1 / FOLD_COUNT))
    model = LogisticRegressionCV(Cs=Cs, l1_ratios=[0], cv=splits, scoring="neg_log_loss", use_legacy_attributes=False)
    model.set_params(max_iter=1000, **options)
    return model.fit(X, y)


def _list_peers(y: np.ndarray, splits: list[Any], can_factor_hessian: bool) -> list[Any]:
    """Return scikit-learn's solvers and glum, each with one job and with one job per core."""
    from glum import GeneralizedLinearRegressorCV

    from benchmarks.peers.solvers import Peer, compute_tolerance, to_column_major

    def fit_sklearn(X: Any, budget: int, **options: Any) -> Any:
        return _fit_sklearn_path(X, y, splits, tol=8e-3 * compute_tolerance(budget), **options)

    def fit_glum(X: Any, budget: int, n_jobs: int) -> Any:
        solver = "irls-ls" if can_factor_hessian else "lbfgs"
        model = GeneralizedLinearRegressorCV(family="binomial", alphas=ALPHAS, cv=splits, n_jobs=n_jobs)
        model.set_params(solver=solver, gradient_tol=8e-2 * compute_tolerance(budget))
        return model.fit(X, y)

    solvers = ["lbfgs", "newton-cg"]
    if can_factor_hessian:
        solvers.append("newton-cholesky")
    peers = []
    for job_count in sorted({1, joblib.cpu_count()}):
        for solver in solvers:
            fit = partial(fit_sklearn, solver=solver, n_jobs=job_count)
            peers.append(Peer(f"scikit-learn {solver}, n_jobs={job_count}", fit, needs_warmup=job_count > 1))
        fit = partial(fit_glum, n_jobs=job_count)
        peers.append(Peer(f"glum, n_jobs={job_count}", fit, ("float64",), to_column_major))
    return peers
