"""Penalty factors and sign bounds, under every quadratic model of the Newton solver."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize, nnls
from scipy.special import expit, logsumexp, softmax

from schuss.backends.selection import open_executor
from schuss.data.blocks import Block, MemorySource
from schuss.errors import ModelFileError, OptionError
from schuss.options import Settings
from schuss.problem.construction import build_problem
from schuss.solvers import selection
from schuss.solvers.newton.subsampled_hessian import SubsampledHessian
from schuss.training.fit import count_outputs, solve_problem
from schuss.training.serialization.fit_record import fit_from_dict, fit_to_dict

FACTORS = np.array([0.0, 0.0, 1.0, 5.0, 0.3, 1.0, 0.0, 2.0])
SIGNS = np.array([1.0, 0.0, 1.0, -1.0, -1.0, 0.0, -1.0, 1.0])
TRUE_COEF = np.array([-0.6, 0.5, 0.7, 0.4, -0.5, 0.0, -0.3, -0.2])


@pytest.fixture(params=["incremental", "cholesky", "working set", "matrix-free"])
def quadratic_model(request, monkeypatch):
    """Force each quadratic model in turn."""
    monkeypatch.setattr(selection, "should_use_exact_newton", lambda *_: request.param == "incremental")
    if request.param in ("working set", "matrix-free"):
        monkeypatch.setattr(SubsampledHessian, "forms_full_hessian", lambda *_: False)
    if request.param == "matrix-free":
        monkeypatch.setattr(SubsampledHessian, "_select_working_set", lambda *_: None)
    return request.param


def generate_rows(loss, row_count=400):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 8)) + 0.6 * rng.normal(size=(row_count, 1)) + 0.5
    scores = X @ TRUE_COEF
    if loss == "multinomial":
        return X, np.digitize(scores + rng.logistic(size=row_count), [-0.5, 0.5]).astype(float)
    if loss == "log_loss":
        return X, (rng.random(row_count) < expit(scores)).astype(float)
    return X, scores + rng.normal(size=row_count)


def fit_objective(X, y, factors, signs, classes=None, **options):
    settings = Settings.parse({"standardize": False, "tol": 1e-8} | options)
    with open_executor(MemorySource(Block(X, y)), settings, count_outputs(classes)) as executor:
        problem = build_problem(executor, settings, classes, ())
        return solve_problem(problem.with_objective(penalty_factors=factors, signs=signs), settings)


def compute_loss(loss, scores, y):
    """Return each row's loss and its derivatives."""
    if loss == "multinomial":
        indicators = y[:, None] == np.arange(3)
        return logsumexp(scores, axis=1) - scores[indicators], softmax(scores, axis=1) - indicators
    y = y[:, None]
    if loss == "log_loss":
        return np.logaddexp(0, scores) - y * scores, expit(scores) - y
    return (scores - y) ** 2, 2 * (scores - y)


def compute_minimum(loss, X, y, alpha, l1_ratio, signs):
    """Minimize by L-BFGS-B, over the intercepts and the positive and negative parts of the coefficients."""
    output_count = 3 if loss == "multinomial" else 1
    l1 = alpha * l1_ratio * FACTORS
    l2 = alpha * (1 - l1_ratio) * FACTORS

    def evaluate(x):
        positive, negative = x[output_count:].reshape(2, output_count, -1)
        coef = positive - negative
        values, derivatives = compute_loss(loss, X @ coef.T + x[:output_count], y)
        gradient = derivatives.T @ X / len(y) + l2 * coef
        value = values.mean() + (l1 * (positive + negative) + l2 * coef**2 / 2).sum()
        return value, np.concatenate([derivatives.mean(axis=0), (l1 + gradient).ravel(), (l1 - gradient).ravel()])

    bounds = [(None, None)] * output_count
    for forbidden_sign in (-1, 1):
        bounds += [(0, 0 if sign == forbidden_sign else None) for sign in signs] * output_count
    options = {"ftol": 1e-15, "gtol": 1e-10}
    return minimize(evaluate, np.zeros(len(bounds)), jac=True, bounds=bounds, method="L-BFGS-B", options=options).fun


@pytest.mark.parametrize(("alpha", "l1_ratio"), [(0.0, 0.0), (0.05, 0.0), (0.02, 0.5), (0.02, 1.0)])
@pytest.mark.parametrize(("loss", "has_bounds"), [("mse", True), ("log_loss", True), ("multinomial", False)])
def test_certified_objective_matches_lbfgsb(quadratic_model, loss, has_bounds, alpha, l1_ratio):
    X, y = generate_rows(loss)
    signs = SIGNS * has_bounds
    classes = None if loss == "mse" else np.unique(y)
    options = {"loss": "mse" if loss == "mse" else "log_loss", "alpha": alpha, "l1_ratio": l1_ratio}
    fit = fit_objective(X, y, FACTORS, signs, classes, **options)
    assert fit.converged
    assert (fit.solver == "exact Newton") == (quadratic_model == "incremental")
    assert (fit.coef * signs >= 0).all()
    assert fit.objective == pytest.approx(compute_minimum(loss, X, y, alpha, l1_ratio, signs), rel=2e-8)


def test_infeasible_start_and_duplicate_columns_give_the_nnls_minimum(quadratic_model):
    X, y = generate_rows("mse")
    X = np.column_stack([X, X[:, :3]])
    fit = fit_objective(X, y, None, np.ones(11), alpha=0, fit_intercept=False, initial=(-np.ones(11), 0.0))
    coef, residual_norm = nnls(X, y)
    assert fit.converged
    assert fit.coef.min() == 0
    assert fit.objective == pytest.approx(residual_norm**2 / len(y), rel=1e-8)
    assert_allclose(X @ fit.coef[0], X @ coef, atol=1e-3)


@pytest.mark.parametrize(("factors", "signs"), [(None, SIGNS), (FACTORS, None)])
def test_sdca_is_not_selected_for_bounded_or_unpenalized_coefficients(factors, signs):
    X, y = generate_rows("mse", 1000)
    options = {"loss": "quantile", "alpha": 0.01, "tol": 1e-4}
    assert fit_objective(X, y, None, None, **options).solver == "stochastic primal-dual"
    fit = fit_objective(X, y, factors, signs, **options)
    assert (fit.solver, fit.converged) == ("stochastic Newton", True)
    assert signs is None or (fit.coef * signs).min() == 0


def test_first_order_optimizer_applies_factors_and_refuses_bounds():
    X, y = generate_rows("mse")
    fit = fit_objective(X, y, FACTORS, None, alpha=0.05, optimizer="svrg")
    assert fit.objective == pytest.approx(compute_minimum("mse", X, y, 0.05, 0.0, np.zeros(8)), rel=2e-8)
    with pytest.raises(OptionError, match=r"monotonic.*'adam'"):
        fit_objective(X, y, None, SIGNS, optimizer="adam")


def test_factors_and_signs_are_saved_and_validated():
    record, arrays = fit_to_dict(fit_objective(*generate_rows("mse"), FACTORS, SIGNS, alpha=0.05))
    objective = fit_from_dict(record, arrays).objective_spec
    assert_array_equal(objective.penalty_factors, FACTORS)
    assert_array_equal(objective.signs, SIGNS)
    for name, invalid in [("penalty_factors", -FACTORS), ("signs", 2 * SIGNS), ("signs", SIGNS[1:])]:
        with pytest.raises(ModelFileError, match=name):
            fit_from_dict(record, arrays | {name: invalid})
