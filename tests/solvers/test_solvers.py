"""The automatic solvers on shapes that small problems never reach, checked against the reference solver."""

import numpy as np
import pytest
from scipy import sparse
from scipy.special import expit
from sklearn.datasets import load_wine
from textbook import compute_relative_gap, generate_data

import schuss
from schuss.solvers import selection
from schuss.solvers.sdca.base import SDCABase


def force_method(monkeypatch, name):
    monkeypatch.setattr(selection, "choose_method", lambda *_, **__: selection.Method[name])


def assert_certified(X, y, solver, **options):
    """Train and return a model, and assert that ``solver`` converged with a valid bound on the gap."""
    model = schuss.train(X, y, **options)
    assert model.converged
    assert model.solver == solver
    assert compute_relative_gap(model, X, y, **options) <= model.gap + 1e-7 <= 1e-4 + 1e-7
    return model


@pytest.mark.parametrize(
    ("loss", "class_count", "options"),
    [
        ("log_loss", 2, {}),
        ("log_loss", 2, {"fit_intercept": False}),
        ("log_loss", 3, {}),
        ("squared_hinge", 3, {}),
        ("squared_error", 2, {"weight": np.linspace(0.1, 3, 150), "offset": np.linspace(-1, 1, 150)}),
    ],
)
def test_sdca_certifies_wide_problems(loss, class_count, options):
    X, y = generate_data("mse" if loss == "squared_error" else "log_loss", 150, 420, class_count, density=0.03)
    model = assert_certified(sparse.csr_array(X), y, "stochastic dual", loss=loss, alpha=0.02, **options)
    assert model.certificate == "duality gap"


@pytest.mark.parametrize("class_count", [2, 3])
def test_sdca_converges_with_weak_penalty(class_count):
    X, y = generate_data("log_loss", 150, 420, class_count, density=0.1)
    assert_certified(sparse.csr_array(X), y, "stochastic dual", loss="log_loss", alpha=2e-3)


def test_stalled_sdca_falls_back_to_newton(monkeypatch):
    force_method(monkeypatch, "SDCA")
    X, y = generate_data("log_loss", 100, 420)
    assert_certified(
        X + 30, y, "stochastic dual, then stochastic Newton", loss="log_loss", alpha=1e-3, standardize=False
    )


@pytest.mark.parametrize(
    ("loss", "shape", "options"),
    [
        ("hinge", (600, 12, 2), {}),
        ("hinge", (600, 12, 3), {"alpha": 1e-5, "standardize": False}),
        ("hinge", (600, 12, 2), {"fit_intercept": False, "weight": np.arange(600) % 4}),
        ("quantile", (600, 12), {"quantile": 0.9, "offset": np.linspace(-1, 1, 600)}),
        ("epsilon_insensitive", (600, 12), {"epsilon": 0.7, "weight": np.linspace(0.1, 3, 600)}),
        ("hinge", (600, 40, 3), {"alpha": 0.03, "l1_ratio": 0.5}),
        ("hinge", (60, 150, 3, 0.08), {"alpha": 0.02}),
        ("hinge", (150, 420, 2, 0.03), {"alpha": 0.3, "standardize": False}),
    ],
)
def test_proximal_sdca_certifies_duality_gap(loss, shape, options):
    X, y = generate_data("log_loss" if loss == "hinge" else "mse", *shape)
    model = assert_certified(
        sparse.csr_array(X) if len(shape) > 3 else X, y, "stochastic primal-dual", loss=loss, **options
    )
    assert model.certificate == "duality gap"
    assert "l1_ratio" not in options or 0 < np.count_nonzero(model.coef) < 100


def test_proximal_sdca_gap_is_valid_after_every_epoch():
    X, y = generate_data("log_loss", 600, 12)
    options = {"loss": "hinge", "alpha": 1e-3, "standardize": False}
    for epochs in (1, 2, 3):
        with pytest.warns(schuss.ConvergenceWarning):
            model = schuss.train(X + 50, y, tol=1e-12, epochs=epochs, **options)
        assert compute_relative_gap(model, X + 50, y, **options) <= model.gap + 1e-7 < 0.1


def test_proximal_sdca_converges_where_objective_is_linear_in_intercept():
    X = np.random.default_rng(0).normal(size=(50_000, 2))
    y = np.arange(len(X)) < 25_010
    model = schuss.train(X, y, loss="hinge", alpha=1.0, standardize=False)
    assert model.converged
    assert compute_relative_gap(model, X, y, loss="hinge", alpha=1.0, standardize=False) <= 1e-4


@pytest.fixture
def partition_counts(monkeypatch):
    """The ``partition_count`` of each sweep that runs outside a kernel."""
    counts = []
    sweep_partitions = SDCABase.sweep_partitions

    def record_count(solver, sweep, order, row_work, partition_count, shared):
        counts.append(partition_count)
        return sweep_partitions(solver, sweep, order, row_work, partition_count, shared)

    monkeypatch.setattr(SDCABase, "sweep_partitions", record_count)
    return counts


def assert_parallel_fit_matches_serial(X, y, solver, thread_count, **options):
    model, repeated, serial = (
        schuss.train(X, y, threads=count, **options) for count in (thread_count, thread_count, 1)
    )
    assert model.converged
    assert model.solver == solver
    assert np.array_equal(model.coef, repeated.coef)
    assert abs(model.objective / serial.objective - 1) <= max(model.gap, serial.gap)


@pytest.mark.parametrize(
    ("row_count", "class_count", "thread_count"), [(40_000, 2, 2), (40_000, 3, 2), (40_000, 2, 4), (150_000, 2, 16)]
)
def test_parallel_proximal_sdca_is_reproducible(row_count, class_count, thread_count, partition_counts):
    X, y = generate_data("log_loss", row_count, 4, class_count)
    order = np.argsort(y)
    options = {"loss": "hinge", "alpha": 1e-4}
    assert_parallel_fit_matches_serial(X[order], y[order], "stochastic primal-dual", thread_count, **options)
    assert class_count > 2 or max(partition_counts) == thread_count


@pytest.mark.parametrize("thread_count", [2, 4, 16])
def test_parallel_sdca_is_reproducible(monkeypatch, thread_count, partition_counts):
    force_method(monkeypatch, "SDCA")
    rng = np.random.default_rng(0)
    X = sparse.random_array((40_000, 5000), density=0.02, rng=rng, format="csr")
    y = rng.random(40_000) < expit(X @ rng.normal(size=5000) / 3)
    options = {"loss": "log_loss", "alpha": 1e-2, "standardize": False}
    assert_parallel_fit_matches_serial(X, y, "stochastic dual", thread_count, **options)
    assert max(partition_counts) == thread_count


def test_stalled_proximal_sdca_falls_back_to_newton():
    X, y = generate_data("mse", 600, 8)
    options = {"loss": "quantile", "alpha": 1e-6, "fit_intercept": False, "standardize": False}
    assert_certified(X * np.geomspace(1, 1e8, 8) + 1e9, y, "stochastic primal-dual, then stochastic Newton", **options)


@pytest.fixture(params=["exact Newton", "stochastic Newton"])
def newton_solver(request, monkeypatch):
    """Force the choice between the two Newton solvers, and return the name of the one chosen."""
    monkeypatch.setattr("schuss.solvers.selection.should_use_exact_newton", lambda *_: request.param == "exact Newton")
    return request.param


@pytest.mark.parametrize("outlier", [1e4, 1e7, 1e8])
def test_newton_certificate_valid_with_outlier(outlier, newton_solver):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 2))
    y = rng.random(400) < expit(X @ [2, 1])
    X[0, 0] = outlier
    y[0] = True
    options = {"loss": "log_loss", "alpha": 0.0, "standardize": False}
    # The largest outlier holds nearly all the curvature, which is the documented reason to fall back.
    falls_back = newton_solver == "exact Newton" and outlier == 1e8
    assert_certified(X, y, "exact Newton, then stochastic Newton" if falls_back else newton_solver, **options)


def generate_rare_feature_data():
    """Return rows with an outlier and a column of three non-zeros, which a sample is likely to miss."""
    X, y = generate_data("log_loss", 60_000, 8)
    X[:, 0] = 0
    X[[7, 30_001, 59_000], 0] = 40.0
    X[12_345, 1] = 1e4
    return X, y


@pytest.mark.parametrize("alpha", [0.0, 1e-7])
def test_newton_converges_with_rare_feature_and_outlier(alpha, newton_solver):
    assert_certified(*generate_rare_feature_data(), newton_solver, loss="log_loss", alpha=alpha, standardize=False)


@pytest.mark.parametrize(("loss", "value"), [("log_loss", np.nan), ("hinge", np.nan), ("hinge", np.inf)])
def test_nonfinite_value_outside_sample_raises(loss, value, newton_solver):
    X, y = generate_rare_feature_data()
    X[41_111, 3] = value
    with pytest.raises(schuss.DataError, match=r"41,?11[12]"):
        schuss.train(X, y, loss=loss, standardize=False)


@pytest.mark.parametrize("l1_ratio", [0.0, 0.9])
def test_matrix_free_newton_is_certified(l1_ratio, monkeypatch):
    force_method(monkeypatch, "SUBSAMPLED_NEWTON")
    monkeypatch.setattr("schuss.solvers.newton.subsampled_hessian.MAX_WORKING_SET_SIZE", 0)
    X, y = generate_data("poisson", 1500, 600, density=0.05)
    assert_certified(sparse.csr_array(X), y, "stochastic Newton", loss="poisson", alpha=3e-4, l1_ratio=l1_ratio)


def test_nearly_separable_one_vs_rest_takes_few_epochs():
    model = assert_certified(
        *load_wine(return_X_y=True), "stochastic Newton", loss="hinge", alpha=1e-4, standardize=False
    )
    assert len(model.history["epoch"]) < 60


def test_newton_stops_early_when_penalty_is_below_rounding_error():
    X, y = generate_data(row_count=30, feature_count=60)
    with pytest.warns(schuss.ConvergenceWarning, match="rounding errors"):
        model = schuss.train(X, y, loss="quantile", alpha=1e-9, l1_ratio=1)
    assert len(model.history["loss"]) < 100
