"""Cases of the ``race`` benchmark that minimize one objective on a public data set."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import schuss
from benchmarks.harness.datasets import Dataset
from benchmarks.harness.result_cache import ResultCache
from benchmarks.peers.search import TARGET_GAP
from benchmarks.reference.objective import Objective, get_coefficients


class RaceCase(NamedTuple):
    """``fit_schuss(X)`` trains a model. ``compute_gap(model)`` returns the relative gap of any library's model."""

    X: Any
    list_peers: Callable[[], list[Any]]  # lazy, since importing the peers takes seconds
    fit_schuss: Callable[[Any], Any]
    compute_gap: Callable[[Any], float]


def compute_minimum(objective: Objective) -> float:
    """Return the reference minimum, from the oracle or, if the Hessian is too large to factor, from a peer."""
    from benchmarks.peers import solvers
    from benchmarks.reference.oracle import minimize_objective

    if solvers.can_factor_hessian(objective):
        return objective(*minimize_objective(objective, tol=1e-7))
    return objective(*get_coefficients(solvers.fit_hessian_free_reference(objective)))


def build_single_fit_case(
    dataset: Dataset, cache: ResultCache, loss: str, alpha: float | None = None, l1_ratio: float = 0.0
) -> RaceCase:
    """Return the case that minimizes ``loss`` on ``dataset``. ``alpha`` defaults to 1 / row_count."""
    alpha = alpha or 1 / len(dataset.y)
    offset = None if dataset.exposure is None else np.log(dataset.exposure)
    objective = Objective(dataset.X, dataset.y, loss, alpha, l1_ratio, offset=offset)
    minimum = cache.get_or_compute("minimum", lambda: compute_minimum(objective))

    def list_peers() -> list[Any]:
        from benchmarks.peers import solvers

        return solvers.list_peers(objective)

    def fit_schuss(X: Any) -> Any:
        return schuss.train(
            X,
            dataset.y,
            loss=loss,
            alpha=alpha,
            l1_ratio=l1_ratio,
            exposure=dataset.exposure,
            standardize=False,
            tol=TARGET_GAP,
        )

    def compute_gap(model: Any) -> float:
        return objective(*get_coefficients(model)) / minimum - 1

    return RaceCase(dataset.X, list_peers, fit_schuss, compute_gap)


def build_l1_case(dataset: Dataset, cache: ResultCache) -> RaceCase:
    """Return L1-penalized logistic regression at 1% of the smallest ``alpha`` that makes every coefficient zero."""
    X, y, _ = dataset
    alpha_max = np.abs(X.T @ (y - y.mean())).max() / len(y)
    return build_single_fit_case(dataset, cache, "log_loss", float(alpha_max / 100), l1_ratio=1.0)
