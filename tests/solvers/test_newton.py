"""The Newton solver: its linear algebra, the incremental Hessian's shortcuts, and what all strategies share."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import expit
from sklearn.linear_model import Lasso, LogisticRegression
from textbook import compute_relative_gap, generate_data, stack_parameters

import schuss
from schuss.backends.cpu.gram_kernels import assemble_gram_kernel
from schuss.backends.cpu.operator import CpuOperator
from schuss.backends.queries import DataFit, TargetTransform
from schuss.data.blocks import Block, Csr
from schuss.formulas.losses import LogLoss
from schuss.formulas.penalty import Penalty
from schuss.solvers import selection
from schuss.solvers.newton import subsampled_hessian
from schuss.solvers.newton.gram_accumulator import GramAccumulator, GramMode, ObjectiveTerms
from schuss.solvers.newton.incremental_model import REVISE_ALL
from schuss.solvers.newton.lasso import solve_lasso
from schuss.solvers.newton.linear_algebra import SINGULAR_EIGENVALUE, CholeskyFactor


def count_passes(model):
    return model.history["rows_read"][-1] / model.fit.row_count


@pytest.fixture(params=["incremental", "cholesky", "matrix-free"])
def solver_name(request, monkeypatch):
    """Force each quadratic model in turn, and return the expected ``model.solver``."""
    monkeypatch.setattr(selection, "should_use_exact_newton", lambda *_: request.param == "incremental")
    if request.param == "matrix-free":
        monkeypatch.setattr(subsampled_hessian.SubsampledHessian, "forms_full_hessian", lambda *_: False)
        monkeypatch.setattr(subsampled_hessian.SubsampledHessian, "_select_working_set", lambda *_: None)
    return "exact Newton" if request.param == "incremental" else "stochastic Newton"


@pytest.mark.parametrize("l1_ratio", [0.0, 0.5])
@pytest.mark.parametrize(("loss", "class_count"), [("mse", 2), ("poisson", 2), ("log_loss", 3), ("squared_hinge", 3)])
def test_every_hessian_strategy_certifies_a_true_gap(solver_name, loss, class_count, l1_ratio):
    X, y = generate_data("log_loss" if class_count > 2 else loss, 300, 6, class_count)
    options = {"loss": loss, "alpha": 0.01, "l1_ratio": l1_ratio}
    model = schuss.train(X, y, tol=1e-6, **options)
    assert (model.solver, model.certificate) == (solver_name, "Newton decrement")
    assert compute_relative_gap(model, X, y, **options) <= model.gap + 1e-9 <= 1e-6


def test_every_hessian_strategy_resumes_bitwise(solver_name, tmp_path):
    X, y = generate_data("log_loss", 30_000, 6)
    options = {"loss": "log_loss", "tol": 1e-12}
    expected = schuss.train(X, y, **options)

    def interrupt(record):
        if record["epoch"] == 2:
            raise KeyboardInterrupt

    path = tmp_path / "checkpoint"
    with pytest.raises(KeyboardInterrupt):
        schuss.train(X, y, checkpoint=path, callback=interrupt, **options)
    assert path.exists()
    model = schuss.train(X, y, checkpoint=path, **options)
    assert (model.solver, model.coef.tolist()) == (solver_name, expected.coef.tolist())
    for name in ("step", "rows_read", "loss"):
        assert model.history[name].tolist() == expected.history[name].tolist()


@pytest.mark.parametrize("width", [1, 3, 8, 21])
@pytest.mark.parametrize(
    ("is_sparse", "mode"),
    [(False, GramMode.FLOAT64), (False, GramMode.FLOAT32), (True, GramMode.FLOAT64), (True, GramMode.SPARSE)],
)
def test_revised_hessian_equals_hessian_at_last_iterate(is_sparse, mode, width):
    X, y = generate_data("log_loss", 150, width, density=0.6)
    rng = np.random.default_rng(1)
    weight = rng.uniform(0.5, 2, 150)
    center = X.mean(axis=0)
    csr = sparse.csr_array(X)
    matrix = Csr(csr.data, csr.indices, csr.indptr, width) if is_sparse else X
    operator = CpuOperator(Block(matrix, y * 1.0, weight))
    zeros = np.zeros(width + 1)
    free_mask = np.ones(width + 1, bool)
    shift = zeros if mode is GramMode.SPARSE else center
    remaining_shift = np.append(center, 0) if mode is GramMode.SPARSE else np.zeros(0)
    data_fit = DataFit(LogLoss(), TargetTransform(2))
    accumulator = GramAccumulator(operator, data_fit, operator.get_all_rows(), 1.0, 1, shift, mode)
    for params in rng.normal(0, 0.3, (3, 1, width + 1)):
        result = accumulator.run_pass(ObjectiveTerms(center, free_mask, zeros, zeros, 1.0), REVISE_ALL, params)
    hessian = np.empty((1, width + 1, width + 1))
    assemble_gram_kernel()(result.triangles, remaining_shift, free_mask, 1.0, zeros, hessian)

    rows = np.c_[X - center, np.ones(150)]
    probability = expit(rows @ params[0])
    expected_hessian = rows.T * weight * probability * (1 - probability) @ rows
    assert_allclose(result.gradient[0], weight * (probability - y) @ rows, atol=1e-11)
    assert_allclose(hessian[0], expected_hessian, atol=1e-4 if mode is GramMode.FLOAT32 else 1e-11)


@pytest.mark.parametrize("size", [1, 5, 6, 43])
def test_cholesky_factor_solves_and_estimates_min_eigenvalue(size):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(100, size)) * np.geomspace(1e-6, 1e6, size)
    vector = rng.normal(size=size)
    factor = CholeskyFactor(size + 1).factorize(rows.T @ rows, np.arange(size))
    assert_allclose(factor.solve(vector), np.linalg.solve(rows.T @ rows, vector), rtol=1e-7)
    assert factor.min_eigenvalue > 1e-3
    collinear = np.c_[rows, rows.sum(axis=1)]
    assert factor.factorize(collinear.T @ collinear).min_eigenvalue < SINGULAR_EIGENVALUE


def test_cholesky_factor_of_overflowed_matrix_gives_descent_direction():
    gradient = np.array([1.0, -2.0])
    direction = CholeskyFactor(2).factorize(np.array([[4.0, np.nan], [np.nan, np.nan]])).solve(gradient)
    assert 0 < gradient @ direction < np.inf


def test_lasso_subproblem_matches_sklearn_on_correlated_columns():
    X, y = generate_data(row_count=40, feature_count=60)
    X = X + 5 * X[:, :1]
    x = np.zeros(60)
    solve_lasso(X.T @ X / 40, Penalty(np.full(60, 0.1), np.zeros(60)), x, -y @ X / 40, CholeskyFactor(60))
    assert_allclose(x, Lasso(0.1, fit_intercept=False, tol=1e-13, max_iter=10**6).fit(X, y).coef_, atol=1e-8)


@pytest.mark.parametrize("class_count", [2, 4])
def test_tiny_problem_is_polished_to_rounding_error(class_count):
    X, y = generate_data("log_loss", 300, 6, class_count)
    model = schuss.train(X, y, loss="log_loss", alpha=0.01, standardize=False)
    expected = LogisticRegression(C=1 / 3, solver="newton-cholesky", tol=1e-14).fit(X, y)
    assert model.solver == "exact Newton"
    assert_allclose(model.coef, expected.coef_.squeeze(), atol=1e-11)


@pytest.mark.parametrize(("offset", "noise", "expected"), [(0, 1, 1), (1e9, 1, 2), (0, 1e-4, 2)])
def test_least_squares_takes_second_pass_only_for_rounding_errors(offset, noise, expected):
    X, errors = generate_data(row_count=30_000)
    y = X @ np.arange(5) + noise * errors
    model = schuss.train(X + offset, y)
    assert (model.converged, count_passes(model)) == (True, expected)
    assert model.objective == pytest.approx(np.mean((model.predict(X + offset) - y) ** 2) / y.var(), rel=1e-6)
    assert_allclose(model.coef, np.linalg.lstsq(np.c_[X, np.ones(len(y))], y)[0][:-1], atol=1e-5)


@pytest.mark.parametrize(("loss", "row_count"), [("mse", 90), ("poisson", 90), ("poisson", 30_000)])
def test_collinear_columns_get_min_norm_coefficients(loss, row_count):
    X, y = generate_data(loss, row_count)
    options = {"loss": loss, "alpha": 0, "standardize": False, "tol": 1e-12}
    full_rank_model = schuss.train(X, y, **options)
    model = schuss.train(np.c_[2 * X[:, 0], X], y, **options)
    assert model.converged
    assert_allclose(stack_parameters(model).ravel()[:2], full_rank_model.coef[0] * np.array([0.4, 0.2]), rtol=1e-4)


@pytest.mark.parametrize("is_misleading", [False, True])
def test_thinned_hessian_certifies_a_true_gap(is_misleading):
    X, y = generate_data("log_loss", 40_000, 4)
    # The heavily weighted rows lie outside the first tile of each stride, which is all that the thinned Hessian uses.
    options = {"loss": "log_loss", "weight": np.where(np.arange(len(y)) % 20_000 == 100, 1e5**is_misleading, 1.0)}
    model = schuss.train(X, y, tol=1e-4, **options)
    assert model.solver == "exact Newton"
    assert compute_relative_gap(model, X, y, **options) <= model.gap + 1e-9 <= 1e-4
    assert is_misleading or count_passes(model) < 3


def test_cached_workspace_does_not_leak_between_fits():
    X, y = generate_data("log_loss", 200, 7, 3)
    first = schuss.train(X, y, loss="log_loss")
    schuss.train(X, y, loss="squared_hinge")
    second = schuss.train(X, y, loss="log_loss")
    assert (second.objective, second.coef.tolist()) == (first.objective, first.coef.tolist())
