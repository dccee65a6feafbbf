"""L-BFGS, row-space Newton, coordinate descent and warm or streamed SDCA, checked against the reference solver."""

import _thread
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.datasets import dump_svmlight_file
from textbook import compute_relative_gap, generate_data

import schuss
from schuss.solvers import column_merging, selection
from schuss.solvers.selection import Method

ROW_COUNT = 90
WEIGHTS = {"weight": np.arange(ROW_COUNT) % 4}
OFFSETS = {"offset": np.linspace(-1, 1, ROW_COUNT)}
NAMES = {
    Method.LBFGS: "L-BFGS",
    Method.ROW_SPACE_NEWTON: "row-space Newton",
    Method.COORDINATE_DESCENT: "coordinate descent",
    Method.SDCA: "stochastic dual",
}
SINGLE_OUTPUT_CASES = [
    ("log_loss", 2, {}),
    ("log_loss", 2, {"fit_intercept": False}),
    ("log_loss", 2, {"initial": "random", "standardize": False}),
    ("squared_hinge", 2, WEIGHTS),
    ("squared_error", 2, WEIGHTS | OFFSETS),
    ("poisson", 2, OFFSETS),
]
CASES = [*SINGLE_OUTPUT_CASES, ("log_loss", 5, WEIGHTS), ("squared_hinge", 3, {})]


@pytest.fixture
def force_method(monkeypatch):
    return lambda method: monkeypatch.setattr(selection, "choose_method", lambda *_, **__: method)


def generate_problem(loss, class_count, feature_count, density):
    """Return columns that include a constant one and one with a large mean, dense or sparse, and a target."""
    X, y = generate_data("log_loss" if "hinge" in loss else loss, ROW_COUNT, feature_count, class_count, density)
    X[:, 0] = 1.0
    X[:, 1] += 5.0
    return X, sparse.csr_array(X) if density < 1 else X, y


def assert_certified(method, loss, class_count, feature_count, density, options):
    X, data, y = generate_problem(loss, class_count, feature_count, density)
    model = schuss.train(data, y, loss=loss, tol=1e-5, **options)
    assert (model.solver, model.converged, model.certificate) == (NAMES[method], True, "duality gap")
    objective_options = {name: value for name, value in options.items() if name != "initial"}
    assert compute_relative_gap(model, X, y, loss=loss, **objective_options) <= model.gap + 1e-7
    return model


@pytest.mark.parametrize("density", [1.0, 0.2])
@pytest.mark.parametrize(("loss", "class_count", "options"), CASES)
def test_lbfgs_certifies_duality_gap(force_method, loss, class_count, options, density):
    force_method(Method.LBFGS)
    assert_certified(Method.LBFGS, loss, class_count, 15, density, options | {"alpha": 0.01})


@pytest.mark.parametrize("alpha", [0.1, 1e-5])
@pytest.mark.parametrize(("loss", "class_count", "options"), SINGLE_OUTPUT_CASES)
def test_row_space_newton_certifies_duality_gap(force_method, loss, class_count, options, alpha):
    force_method(Method.ROW_SPACE_NEWTON)
    assert_certified(Method.ROW_SPACE_NEWTON, loss, class_count, 130, 1.0, options | {"alpha": alpha})


@pytest.mark.parametrize(("density", "l1_ratio"), [(1.0, 1.0), (0.2, 1.0), (0.2, 0.5)])
@pytest.mark.parametrize(("loss", "class_count", "options"), CASES)
def test_coordinate_descent_certifies_duality_gap(force_method, loss, class_count, options, density, l1_ratio):
    force_method(Method.COORDINATE_DESCENT)
    options = options | {"alpha": 0.02, "l1_ratio": l1_ratio}
    model = assert_certified(
        Method.COORDINATE_DESCENT, loss, class_count, 130 if class_count == 2 else 12, density, options
    )
    assert 0 < np.count_nonzero(model.coef) < model.coef.size


@pytest.mark.parametrize("method", NAMES)
def test_non_finite_value_is_named(force_method, method):
    force_method(method)
    X, y = generate_data("log_loss", ROW_COUNT, 130)
    X[7, 3] = np.nan
    with pytest.raises(schuss.DataError, match="row 7, column 3"):
        schuss.train(X, y, alpha=0.01, standardize=False, l1_ratio=int(method is Method.COORDINATE_DESCENT))


def test_stalled_lbfgs_falls_back_to_newton(force_method):
    force_method(Method.LBFGS)
    X, y = generate_data("mse", 60, 130)
    model = schuss.train(X * np.geomspace(0.1, 10, 130), y, alpha=1e-4, standardize=False)
    assert (model.solver, model.converged) == ("L-BFGS, then stochastic Newton", True)


@pytest.mark.parametrize(("loss", "class_count", "options"), [("log_loss", 3, WEIGHTS), ("squared_error", 2, OFFSETS)])
def test_warm_start_shortens_sdca(loss, class_count, options):
    X, y = generate_data(loss, ROW_COUNT, 420, class_count, density=0.03)
    options = options | {"loss": loss, "alpha": 0.02}
    cold = schuss.train(sparse.csr_array(X), y, tol=1e-8, **options)
    warm, random = (schuss.train(sparse.csr_array(X), y, initial=start, **options) for start in (cold, "random"))
    assert warm.solver == random.solver == "stochastic dual"
    assert len(warm.history["epoch"]) <= 2 < len(random.history["epoch"])
    assert max(warm.objective, random.objective) <= cold.objective * (1 + 1e-4)


@pytest.mark.parametrize("frequent_count", [0, 5])
def test_streamed_sdca_reaches_the_minimum(tmp_path, frequent_count):
    rng = np.random.default_rng(0)
    X = sparse.random_array((2000, 6000), density=0.005, rng=rng, format="csr")
    X = sparse.hstack([X, rng.random((2000, frequent_count)) < 0.8], format="csr")
    y = (X @ rng.normal(size=(X.shape[1], 3)) + rng.gumbel(size=(2000, 3))).argmax(axis=1)
    dump_svmlight_file(X, y, str(tmp_path / "rows.svm"))
    options = {"loss": "log_loss", "alpha": 5e-3, "validation": 0.2, "shuffle": False}
    streamed = schuss.train(tmp_path / "rows.svm", memory="1MB", **options)
    resident = schuss.train(tmp_path / "rows.svm", tol=1e-9, **options)
    assert (streamed.solver, streamed.converged) == ("stochastic dual", True)
    assert 0 <= streamed.objective / resident.objective - 1 <= streamed.gap


@pytest.mark.parametrize("method", NAMES)
def test_alpha_path_does_not_depend_on_the_method(force_method, method):
    X, y = generate_data("log_loss", ROW_COUNT, 130)
    options = {"alpha": [0.3, 0.1, 0.03, 0.02, 0.015, 0.01], "l1_ratio": int(method is Method.COORDINATE_DESCENT)}
    expected = schuss.train(X, y, tol=1e-9, **options)
    force_method(method)
    model = schuss.train(X, y, tol=1e-7, **options)
    assert model.alpha == expected.alpha
    assert_allclose(model.path["validation_loss"], expected.path["validation_loss"], rtol=2e-3)


def test_merging_singleton_columns_keeps_the_path(monkeypatch):
    X, y = generate_data("log_loss", ROW_COUNT, 1500, 3, density=0.01)
    options = {"loss": "log_loss", "alpha": [0.1, 0.01], "tol": 1e-9} | WEIGHTS
    expected = schuss.train(sparse.csr_array(X), y, **options)
    monkeypatch.setattr(column_merging, "MIN_REMOVED_COLUMNS", 0)
    merged = schuss.train(sparse.csr_array(X), y, **options)
    assert_allclose(merged.path["validation_loss"], expected.path["validation_loss"], rtol=1e-4)
    assert_allclose(merged.path["nonzeros"], expected.path["nonzeros"])
    assert_allclose(merged.coef, expected.coef, atol=1e-4)
    assert len(merged.history["epoch"]) <= len(expected.history["epoch"]) + 2


@pytest.mark.parametrize("method", [Method.LBFGS, Method.SUBSAMPLED_NEWTON])
@pytest.mark.parametrize(("loss", "class_count", "options"), CASES)
def test_fit_on_merged_columns_reaches_the_minimum(monkeypatch, force_method, method, loss, class_count, options):
    X, y = generate_data("log_loss" if "hinge" in loss else loss, ROW_COUNT, 900 // class_count, class_count, 0.003)
    X[:, 0] = np.linspace(4, 6, ROW_COUNT)
    force_method(method)
    monkeypatch.setattr(column_merging, "MIN_REMOVED_COLUMNS", 0)
    monkeypatch.setattr(column_merging, "MIN_SOLVER_REMOVED_FRACTION", 0.2)
    solvers = []
    solver_type = column_merging.MergedSolver
    monkeypatch.setattr(column_merging, "MergedSolver", lambda *args: solvers.append(args) or solver_type(*args))
    model = schuss.train(sparse.csr_array(X), y, loss=loss, alpha=0.02, tol=1e-7, **options)
    assert model.converged
    assert solvers
    objective_options = {name: value for name, value in options.items() if name != "initial"}
    assert compute_relative_gap(model, X, y, loss=loss, alpha=0.02, **objective_options) <= 1e-7


@pytest.mark.parametrize("is_checkpoint_merged", [True, False])
def test_merged_fit_resumes(monkeypatch, force_method, tmp_path, is_checkpoint_merged):
    _, data, y = generate_problem("log_loss", 2, 900, 0.003)
    force_method(Method.LBFGS)
    options = {"alpha": 0.001, "tol": 1e-9}

    def interrupt_third_epoch(record):
        if record["epoch"] == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(column_merging, "MIN_REMOVED_COLUMNS", 0 if is_checkpoint_merged else 10**9)
    with pytest.raises(KeyboardInterrupt):
        schuss.train(data, y, checkpoint=tmp_path / "run", callback=interrupt_third_epoch, **options)
    monkeypatch.setattr(column_merging, "MIN_REMOVED_COLUMNS", 0)
    epochs = []
    resumed = schuss.train(
        data, y, checkpoint=tmp_path / "run", callback=lambda r: epochs.append(r["epoch"]), **options
    )
    expected = schuss.train(data, y, **options)
    assert epochs[0] > 1
    assert resumed.objective == pytest.approx(expected.objective, rel=1e-9)
    assert np.array_equal(resumed.coef, expected.coef) == is_checkpoint_merged


@pytest.mark.parametrize("tol", [3e-2, 3e-3])
@pytest.mark.parametrize(("loss", "class_count", "options"), CASES)
def test_coordinate_descent_gap_is_a_bound_far_from_the_minimum(force_method, loss, class_count, options, tol):
    force_method(Method.COORDINATE_DESCENT)
    X, _, y = generate_problem(loss, class_count, 12, 1.0)
    options = {name: value for name, value in options.items() if name != "initial"} | {"alpha": 0.002, "l1_ratio": 1}
    model = schuss.train(X, y, loss=loss, tol=tol, **options)
    assert compute_relative_gap(model, X, y, loss=loss, **options) <= model.gap + 1e-7


@pytest.mark.parametrize(("method", "loss"), [(Method.SDCA, "log_loss"), (Method.PROXIMAL_SDCA, "hinge")])
def test_ctrl_c_during_a_dual_sweep_does_not_crash(force_method, method, loss):
    force_method(method)
    rng = np.random.default_rng(0)
    X = sparse.random_array((20_000, 5000), density=0.004, rng=rng, format="csr")
    y = rng.integers(2, size=20_000)
    schuss.train(X, y, loss=loss, epochs=1, tol=None)
    for _ in range(8):
        threading.Timer(0.05, _thread.interrupt_main).start()
        with pytest.raises(KeyboardInterrupt):
            schuss.train(X, y, loss=loss, alpha=1e-8, epochs=10**6, tol=None)


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_parallel_folds_are_reproducible(l1_ratio):
    X, y = generate_data("log_loss", ROW_COUNT, 420, density=0.05)
    options = {"alpha": [0.03, 0.01], "l1_ratio": l1_ratio, "tol": 1e-8}
    serial, first, second = (schuss.train(sparse.csr_array(X), y, threads=count, **options) for count in (1, 2, 16))
    assert np.array_equal(first.path["validation_loss"], second.path["validation_loss"])
    assert_allclose(first.path["validation_loss"], serial.path["validation_loss"], rtol=1e-3)
