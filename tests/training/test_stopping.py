"""The history that a run records, and its stopping rules."""

import gc
import weakref

import numpy as np
import pandas as pd
import pytest
import textbook
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge
from sklearn.metrics import log_loss, r2_score
from textbook import compute_relative_gap, generate_data, stack_parameters

import schuss
from benchmarks.reference.standardization import build_standardized_objective
from schuss.training.alpha_path import assign_folds

parametrize_optimizer = pytest.mark.parametrize("optimizer", ["auto", "adam"])


def test_history_has_one_record_per_epoch():
    history = pd.DataFrame(schuss.train(*generate_data(), learning_rate=0.01, batch_size=20, epochs=4).history)
    assert history[["epoch", "step", "rows_read"]].to_numpy().tolist() == [[n, 5 * n, 90 * n] for n in (1, 2, 3, 4)]
    assert (history["learning_rate"] == 0.01).all()
    assert history["seconds"].is_monotonic_increasing
    assert "gradient_norm" not in history


@parametrize_optimizer
def test_full_monitoring_is_exact_and_leaves_iterates_unchanged(optimizer):
    X, y = generate_data("log_loss")
    records = []
    options = {"loss": "log_loss", "alpha": 0.1}
    model = schuss.train(X, y, optimizer=optimizer, epochs=6, monitor="full", callback=records.append, **options)
    reference = build_standardized_objective(X, y, options)
    for index, epoch in enumerate(records):
        coef = epoch["coef"]
        intercept = epoch["intercept"]
        standardized_params = np.r_[coef * reference.scale, intercept + coef @ reference.center][None]
        gradient = textbook.make_gradient_function(reference.objective)(standardized_params, np.arange(90))
        assert model.history["loss"][index] == pytest.approx(reference.compute_value(coef, intercept), rel=1e-10)
        assert model.history["gradient_norm"][index] == pytest.approx(np.linalg.norm(gradient), abs=1e-10)
    assert len(records) == len(model.history["epoch"])
    assert_array_equal(
        stack_parameters(model), stack_parameters(schuss.train(X, y, optimizer=optimizer, epochs=6, **options))
    )


@parametrize_optimizer
def test_callback_stops_run(optimizer):
    options = {"alpha": 0.01, "tol": None, "optimizer": optimizer}
    model = schuss.train(*generate_data("log_loss"), callback=lambda epoch: epoch["epoch"] == 2, **options)
    assert (len(model.history["epoch"]), model.stop_reason) == (2, "the callback asked to stop")


def test_patience_returns_the_best_epoch_by_weighted_validation_loss():
    X, y = generate_data("log_loss", row_count=260, feature_count=40)
    table = pd.DataFrame(X).add_prefix("x").assign(y=y, w=np.linspace(0.1, 5, 260))
    held_out = table[60:]
    options = {"optimizer": "adam", "learning_rate": 0.02, "alpha": 0, "weight": "w"}
    model = schuss.train(table[:60], "y", validation=held_out, patience=4, **options)
    losses = model.history["validation_loss"]
    assert len(losses) == losses.argmin() + 1 + 4
    assert losses.min() == pytest.approx(log_loss(y[60:], model.predict_proba(held_out), sample_weight=held_out["w"]))
    assert_array_equal(model.coef, schuss.train(table[:60], "y", epochs=int(losses.argmin()) + 1, **options).coef)


@parametrize_optimizer
def test_validation_rows_are_excluded_from_training(optimizer):
    y = np.random.default_rng(0).normal(size=100)
    model = schuss.train(np.eye(100), y, validation=0.2, optimizer=optimizer)
    held_out = model.coef == 0
    assert held_out.sum() in (19, 20, 21)
    expected = np.mean((y[held_out] - model.intercept) ** 2) / y[~held_out].var()
    assert model.history["validation_loss"][-1] == pytest.approx(expected)


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "gd", "learning_rate": 2},
        {"optimizer": "gd", "learning_rate": 1.0, "epochs": 20},
        {"optimizer": "sgd", "learning_rate": 1, "batch_size": 1},
        {"optimizer": "momentum", "learning_rate": 1e300},
        {"optimizer": "sgd", "learning_rate": 1e3, "loss": "poisson"},
    ],
    ids=str,
)
def test_divergence_names_the_epoch_and_the_remedy(options):
    with pytest.raises(schuss.DivergenceError, match=r"in epoch \d+.*Lower `learning_rate`"):
        schuss.train(*generate_data("poisson"), **options)


@parametrize_optimizer
@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("loss", ["mse", "hinge", "huber"])
@pytest.mark.parametrize(("value", "description"), [(np.nan, "NaN"), (np.inf, "infinity")])
def test_non_finite_feature_raises_data_error(value, description, loss, standardize, optimizer):
    X, y = generate_data("log_loss")
    X[17, 3] = value
    rate = {} if optimizer == "auto" else {"learning_rate": 0.01}
    with pytest.raises(schuss.DataError, match=f"{description} in row 17, column 3"):
        schuss.train(X, y, loss=loss, optimizer=optimizer, standardize=standardize, **rate)


@pytest.mark.parametrize("optimizer", ["gd", "sgd", "svrg"])
@pytest.mark.parametrize("loss", ["mse", "log_loss"])
def test_tol_certifies_first_order_optimizer(optimizer, loss):
    X, y = generate_data(loss, row_count=300)
    model = schuss.train(X, y, optimizer=optimizer, tol=1e-3, epochs=1000)
    assert model.converged
    assert compute_relative_gap(model, X, y, loss=loss) <= model.gap <= 1e-3
    assert len(model.history["epoch"]) < 100


@parametrize_optimizer
def test_run_releases_data_without_garbage_collection(optimizer):
    X, y = generate_data()
    X = X.copy()
    data_reference = weakref.ref(X)
    gc.disable()
    try:
        schuss.train(X, y, optimizer=optimizer, threads=2)
        del X
        assert data_reference() is None
    finally:
        gc.enable()


@pytest.mark.filterwarnings("error")
def test_callback_string_becomes_stop_reason_without_warning():
    model = schuss.train(*generate_data(), learning_rate=1e-4, tol=1e-6, callback=lambda record: "time is up")
    assert (model.stop_reason.split(",")[0], model.converged) == ("time is up", False)


@pytest.mark.parametrize("classes", [2, 4])
def test_null_log_loss_matches_weighted_class_frequencies(classes):
    rng = np.random.default_rng(0)
    y = np.minimum(rng.integers(5, size=6000), classes - 1)
    weight = rng.random(6000)
    X = rng.normal(size=(6000, 2)) + y[:, None]
    model = schuss.train(X, y, loss="log_loss", weight=weight)
    null_loss = log_loss(y, np.tile(np.bincount(y, weight) / weight.sum(), (6000, 1)), sample_weight=weight)
    assert_allclose(model.fit.explained, 1 - log_loss(y, model.predict_proba(X), sample_weight=weight) / null_loss)


@pytest.mark.parametrize("standardize", [True, False])
def test_explained_fraction_matches_weighted_r2(standardize):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6000, 2))
    weight = rng.random(6000)
    y = 1e6 + X[:, 0] + rng.normal(size=6000)
    model = schuss.train(X, y, weight=weight, standardize=standardize)
    assert_allclose(model.fit.explained, r2_score(y, model.predict(X), sample_weight=weight))


def test_warning_only_if_tol_is_not_reached():
    X, y = generate_data()
    with pytest.warns(schuss.ConvergenceWarning, match="tol=1e-06") as caught:
        model = schuss.train(X, y, learning_rate=1e-4, epochs=3, tol=1e-6)
    assert not model.converged
    assert caught[0].filename == __file__
    model = schuss.train(X, y, tol=None, epochs=7)
    assert (len(model.history["epoch"]), model.converged) == (7, False)


def test_gradient_tol_stops_without_claiming_convergence():
    model = schuss.train(*generate_data(), optimizer="gd", gradient_tol=1e-3)
    assert model.history["gradient_norm"][-2] >= 1e-3 > model.history["gradient_norm"][-1]
    assert not model.converged


@pytest.mark.parametrize("classes", [2, 3])
def test_separable_classes_have_no_minimum_without_a_penalty(classes):
    X = np.arange(30.0)[:, None]
    y = (X[:, 0] * classes // 30).astype(int)
    with pytest.warns(schuss.ConvergenceWarning, match="separable"):
        model = schuss.train(X, y, loss="log_loss", alpha=0)
    assert not model.converged
    assert_array_equal(model.predict(X), y)
    assert schuss.train(X, y, loss="log_loss").converged


def test_cv_scores_each_penalty_on_held_out_rows_and_refits():
    X, y = generate_data(row_count=80, feature_count=40)
    options = {"loss": "squared_error", "standardize": False}
    model = schuss.train(X, y, alpha="cv", **options)
    folds = assign_folds(80)

    def compute_validation_loss(alpha):
        errors = np.empty(80)
        for fold in range(5):
            is_training = folds != fold
            ridge = Ridge(alpha * is_training.sum()).fit(X[is_training], y[is_training])
            errors[~is_training] = y[~is_training] - ridge.predict(X[~is_training])
        return np.mean(errors**2) / 2

    expected = [compute_validation_loss(alpha) for alpha in model.path["alpha"]]
    assert_allclose(model.path["validation_loss"], expected, rtol=2e-3)
    assert model.path["alpha"][-1] < model.alpha == model.path["alpha"][np.argmin(expected)] < model.path["alpha"][0]
    assert compute_relative_gap(model, X, y, alpha=model.alpha, **options) < 1e-4


@pytest.mark.parametrize("standardize", [True, False])
def test_updates_of_automatic_fit_approach_batch_optimum(standardize):
    X, y = generate_data(row_count=20_000)
    X = X * [1e4, 1, 1e-3, 30, 1] + [1e5, 0, 0, 1950, 7]
    model = schuss.train(X[:20], y[:20], standardize=standardize)
    for start in range(20, 20_000, 500):
        model.update(X[start : start + 500], y[start : start + 500])
    assert not model.converged
    assert compute_relative_gap(model, X, y, loss="mse") < 0.02


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patience": 3}, "`patience` needs `validation`"),
        ({"batch_size": 8}, "`batch_size` needs a named optimizer"),
        ({"optimizer": "adam", "learning_rate": "backtracking"}, "needs `optimizer='gd'`"),
        ({"optimizer": "adamm"}, "Did you mean 'adam'"),
        ({"loss": "MAE"}, "Did you mean 'quantile'"),
        ({"loss": "hubre"}, "Did you mean 'huber'"),
        ({"quantile": 0.9}, "no effect on the loss 'mse'"),
        ({"class_weight": "balanced"}, "needs a classification loss"),
        ({"initial": ([1, 2], 0)}, r"shape \(5,\)"),
        ({"validation": 1.5}, "between 0 and 1"),
    ],
)
def test_incompatible_options_are_named(options, message):
    with pytest.raises(schuss.OptionError, match=message):
        schuss.train(*generate_data(), **options)


def test_progress_bar_writes_to_stderr_only_if_requested(capsys):
    schuss.train(*generate_data(), optimizer="adam", epochs=7)
    assert capsys.readouterr() == ("", "")
    schuss.train(*generate_data(), optimizer="adam", epochs=7, progress=True)
    captured = capsys.readouterr()
    assert (captured.out, "7/7" in captured.err) == ("", True)
