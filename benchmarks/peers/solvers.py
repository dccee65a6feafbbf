"""The exact solvers of the ``race`` benchmark, each configured to minimize schuss's objective.

Each takes one integer, ``budget``, that controls its accuracy: an iteration limit, or the exponent of a tolerance.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import glum
import numpy as np
import skglm
import skglm.datafits
import skglm.penalties
import skglm.solvers
import tabmat
from joblib import cpu_count
from scipy import sparse
from sklearn import linear_model, svm

from benchmarks.peers import isolated
from benchmarks.peers.isolated import IsolatedFit
from benchmarks.reference.objective import Objective

UNREACHABLE_TOL = 1e-14  # only the iteration limit stops a solver with this tolerance
MAX_HESSIAN_SIZE = 5000  # solvers that factor the Hessian are skipped above this number of coefficients


def to_row_major(X: Any) -> Any:
    """Return ``X`` unchanged, since the data sets are already C-ordered or CSR."""
    return X


def to_column_major(X: Any) -> Any:
    """Convert ``X`` to Fortran order or CSC."""
    return X.tocsc() if sparse.issparse(X) else np.asfortranarray(X)


def to_tabmat(X: Any) -> Any:
    """Convert ``X`` to glum's native layout, which stores each column as dense or sparse according to its density."""
    return tabmat.from_csc(X.tocsc())


class Peer(NamedTuple):
    """A solver whose ``fit(X, budget)`` returns a fitted estimator. Converting ``X`` for it is not timed."""

    name: str
    fit: Callable[[Any, int], Any]
    dtypes: tuple[str, ...] = ("float32", "float64")
    convert_layout: Callable[[Any], Any] = to_row_major
    needs_warmup: bool = False  # its first call compiles code or starts processes
    is_superlinear: bool = False  # a step costs far more than a pass if there are many coefficients


def compute_tolerance(budget: int) -> float:
    """Convert ``budget`` to a tolerance, for solvers whose inner loops depend on the tolerance."""
    return 2.0 ** (1 - budget)


def list_peers(objective: Objective) -> list[Peer]:
    """Return every peer that can minimize ``objective``."""
    builders = {
        "log_loss": _build_l1_logistic_peers if objective.l1_ratio else _build_logistic_peers,
        "squared_error": _build_lasso_peers if objective.l1_ratio else _build_ridge_peers,
        "poisson": _build_poisson_peers,
        "hinge": _build_hinge_peers,
        "squared_hinge": _build_squared_hinge_peers,
    }
    return list(builders[objective.loss](objective))


def can_factor_hessian(objective: Objective) -> bool:
    """Return whether ``objective`` has at most `MAX_HESSIAN_SIZE` coefficients."""
    return objective.X.shape[1] * objective.output_count <= MAX_HESSIAN_SIZE


def fit_hessian_free_reference(objective: Objective) -> Any:
    """Minimize a logistic ``objective`` whose Hessian is too large to factor. Cyanure is much faster, if available."""
    if isolated.server:
        fit = _build_cyanure_fit(objective, tol=1e-6, duality_gap_interval=10)
        return fit(objective.X, 1000).result
    model = linear_model.LogisticRegression(C=1 / _scale_alpha(objective), solver="newton-cg", tol=1e-9, max_iter=1000)
    return model.fit(objective.X.astype(np.float64), objective.y)


def _scale_alpha(objective: Objective) -> float:
    """Return the penalty strength for a summed loss instead of a mean loss. scikit-learn's ``C`` is its inverse."""
    return objective.alpha * len(objective.y)


def _build_cyanure_fit(objective: Objective, **options: Any) -> IsolatedFit:
    """Return Cyanure's fit function for a logistic ``objective``."""
    loss = "logistic" if objective.output_count == 1 else "multiclass-logistic"
    defaults = {"loss": loss, "lambda_1": objective.alpha, "tol": UNREACHABLE_TOL}
    return IsolatedFit("cyanure", objective.y, defaults | options)


def _build_glum_peers(objective: Objective, family: str) -> Iterator[Peer]:
    """Yield glum in each applicable layout."""

    def fit_glum(X: Any, budget: int) -> Any:
        model = glum.GeneralizedLinearRegressor(
            family=family,
            alpha=objective.alpha,
            l1_ratio=objective.l1_ratio,
            max_iter=budget,
            gradient_tol=UNREACHABLE_TOL,
        )
        return model.fit(X, objective.y, offset=objective.offset)

    if not can_factor_hessian(objective):
        return
    yield Peer("glum", fit_glum, convert_layout=to_column_major, needs_warmup=True, is_superlinear=True)
    if sparse.issparse(objective.X):
        yield Peer("glum, tabmat", fit_glum, convert_layout=to_tabmat, needs_warmup=True, is_superlinear=True)


def _build_logistic_peers(objective: Objective) -> Iterator[Peer]:
    """Yield the peers for L2-penalized logistic regression."""

    def fit_sklearn(X: Any, budget: int, **options: Any) -> Any:
        model = linear_model.LogisticRegression(
            C=1 / _scale_alpha(objective), max_iter=budget, tol=UNREACHABLE_TOL, random_state=0, **options
        )
        return model.fit(X, objective.y)

    if isolated.server:
        yield Peer("Cyanure", _build_cyanure_fit(objective))
    solvers = ["lbfgs", "newton-cg", "saga"]
    if can_factor_hessian(objective):
        solvers.append("newton-cholesky")
    for solver in solvers:
        yield Peer(f"scikit-learn {solver}", partial(fit_sklearn, solver=solver), is_superlinear="cholesky" in solver)
    if objective.output_count > 1:
        return
    yield from _build_glum_peers(objective, "binomial")
    # liblinear and Snap ML penalize the intercept. A larger intercept_scaling weakens that penalty.
    for scaling in (1, 10):
        for formulation in ("primal", "dual"):
            fit = partial(fit_sklearn, solver="liblinear", dual=formulation == "dual", intercept_scaling=scaling)
            yield Peer(f"liblinear {formulation}, intercept x{scaling}", fit, ("float64",))
        if isolated.server:
            yield from _build_snapml_peers(objective, scaling)


def _build_snapml_peers(objective: Objective, intercept_scaling: int) -> Iterator[Peer]:
    """Yield Snap ML on one thread and on all cores."""
    for job_count in sorted({1, cpu_count()}):
        options = {
            "regularizer": _scale_alpha(objective),
            "tol": UNREACHABLE_TOL,
            "n_jobs": job_count,
            "intercept_scaling": intercept_scaling,
        }
        fit = IsolatedFit("snapml", objective.y, options)
        yield Peer(f"Snap ML, n_jobs={job_count}, intercept x{intercept_scaling}", fit, ("float32",))


def _build_ridge_peers(objective: Objective) -> Iterator[Peer]:
    """Yield the peers for ridge regression."""

    def fit_ridge(X: Any, budget: int, solver: str) -> Any:
        model = linear_model.Ridge(_scale_alpha(objective), solver=solver, max_iter=budget, tol=UNREACHABLE_TOL)
        return model.fit(X, objective.y)

    solvers = ["lsqr", "sparse_cg"]
    if not sparse.issparse(objective.X):
        solvers.append("cholesky")
    for solver in solvers:
        yield Peer(f"Ridge {solver}", partial(fit_ridge, solver=solver))


def _build_poisson_peers(objective: Objective) -> Iterator[Peer]:
    """Yield the peers for Poisson regression."""
    # scikit-learn has no offset. Rates weighted by exposure have the same minimizer.
    exposure = np.ones(len(objective.y)) if objective.offset is None else np.exp(objective.offset)
    rates = objective.y / exposure
    alpha = objective.alpha / exposure.mean()

    def fit_sklearn(X: Any, budget: int, solver: str) -> Any:
        model = linear_model.PoissonRegressor(
            alpha=alpha, l1_ratio=objective.l1_ratio, solver=solver, max_iter=budget, tol=UNREACHABLE_TOL
        )
        return model.fit(X, rates, exposure)

    yield from _build_glum_peers(objective, "poisson")
    if objective.l1_ratio:
        yield from _build_newton_cd_peers(objective, fit_sklearn)
        yield _build_skglm_peer(objective, skglm.datafits.Poisson(), skglm.solvers.ProxNewton, objective.y)
        return
    for solver in ("lbfgs", "newton-cg"):
        yield Peer(f"scikit-learn {solver}", partial(fit_sklearn, solver=solver))
    if can_factor_hessian(objective):
        yield Peer("scikit-learn newton-cholesky", partial(fit_sklearn, solver="newton-cholesky"), is_superlinear=True)


def _build_hinge_peers(objective: Objective) -> Iterator[Peer]:
    """Yield liblinear's SVM, with ``budget`` controlling either ``max_iter`` or ``tol``."""

    def fit_liblinear(X: Any, budget: int, scaling: int, criterion: str) -> Any:
        model = svm.LinearSVC(loss="hinge", C=1 / _scale_alpha(objective), intercept_scaling=scaling, random_state=0)
        if criterion == "max_iter":
            model.set_params(max_iter=budget, tol=UNREACHABLE_TOL)
        else:
            model.set_params(max_iter=20_000, tol=compute_tolerance(budget))
        return model.fit(X, objective.y)

    for scaling in (1, 3, 10):
        for criterion in ("max_iter", "tol"):
            name = f"liblinear dual, by {criterion}, intercept x{scaling}"
            yield Peer(name, partial(fit_liblinear, scaling=scaling, criterion=criterion), ("float64",))


def _build_squared_hinge_peers(objective: Objective) -> Iterator[Peer]:
    """Yield liblinear's solvers for the squared hinge loss, under an L2 or an L1 penalty."""

    def fit_liblinear(X: Any, budget: int, scaling: int, dual: bool) -> Any:
        model = svm.LinearSVC(
            penalty="l1" if objective.l1_ratio else "l2",
            dual=dual,
            C=1 / _scale_alpha(objective),
            intercept_scaling=scaling,
            random_state=0,
        )
        return model.set_params(max_iter=budget, tol=UNREACHABLE_TOL).fit(X, objective.y)

    variants = [(10, False), (1000, False)] if objective.l1_ratio else [(1, False), (10, False), (1, True), (10, True)]
    for scaling, dual in variants:
        name = f"liblinear {'dual' if dual else 'primal'}, intercept x{scaling}"
        yield Peer(name, partial(fit_liblinear, scaling=scaling, dual=dual), ("float64",))


def _build_newton_cd_peers(objective: Objective, fit: Callable[..., Any]) -> Iterator[Peer]:
    """Yield scikit-learn's proximal Newton solvers. ``fit(X, budget, solver=...)`` runs one."""
    is_superlinear = objective.output_count > 1 and sparse.issparse(objective.X)
    fit_by_columns = partial(fit, solver="newton-cd")
    yield Peer("scikit-learn newton-cd", fit_by_columns, convert_layout=to_column_major, is_superlinear=is_superlinear)
    if can_factor_hessian(objective):
        yield Peer("scikit-learn newton-cd-gram", partial(fit, solver="newton-cd-gram"), is_superlinear=True)


def _build_skglm_peer(objective: Objective, datafit: Any, solver_type: Any, target: Any) -> Peer:
    """Return skglm with a ``datafit`` and the elastic-net penalty."""

    def fit_skglm(X: Any, budget: int) -> Any:
        penalty = skglm.penalties.L1_plus_L2(objective.alpha, objective.l1_ratio)
        solver = solver_type(tol=compute_tolerance(budget), max_iter=100, fit_intercept=True)
        return skglm.GeneralizedLinearEstimator(datafit, penalty, solver).fit(X, target)

    return Peer("skglm", fit_skglm, ("float64",), to_column_major, needs_warmup=True)


def _build_l1_logistic_peers(objective: Objective) -> Iterator[Peer]:
    """Yield the peers for logistic regression with an L1 term."""

    def fit_sklearn(X: Any, budget: int, **options: Any) -> Any:
        model = linear_model.LogisticRegression(
            C=1 / _scale_alpha(objective), l1_ratio=objective.l1_ratio, random_state=0, **options
        )
        return model.set_params(max_iter=budget, tol=UNREACHABLE_TOL).fit(X, objective.y)

    yield from _build_newton_cd_peers(objective, fit_sklearn)
    yield Peer("scikit-learn saga", partial(fit_sklearn, solver="saga"))
    if objective.output_count > 1:
        return
    yield from _build_glum_peers(objective, "binomial")
    yield _build_skglm_peer(objective, skglm.datafits.Logistic(), skglm.solvers.ProxNewton, 2.0 * objective.y - 1)
    if objective.l1_ratio == 1:
        yield Peer("liblinear", partial(fit_sklearn, solver="liblinear", intercept_scaling=100), ("float64",))


def _build_lasso_peers(objective: Objective) -> Iterator[Peer]:
    """Yield the peers for least squares with an L1 term."""

    def fit_sklearn(X: Any, budget: int, precompute: bool) -> Any:
        model = linear_model.ElasticNet(objective.alpha, l1_ratio=objective.l1_ratio, precompute=precompute)
        return model.set_params(max_iter=budget, tol=UNREACHABLE_TOL).fit(X, objective.y)

    yield Peer("ElasticNet", partial(fit_sklearn, precompute=False), convert_layout=to_column_major)
    if can_factor_hessian(objective) and not sparse.issparse(objective.X):
        yield Peer(
            "ElasticNet, precomputed",
            partial(fit_sklearn, precompute=True),
            convert_layout=to_column_major,
            is_superlinear=True,
        )
    yield from _build_glum_peers(objective, "normal")
    yield _build_skglm_peer(objective, skglm.datafits.Quadratic(), skglm.solvers.AndersonCD, objective.y)
