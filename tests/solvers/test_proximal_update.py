"""`Model.update` after the automatic solver stays close to a refit on all rows."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import expit
from sklearn.linear_model import LinearRegression

import schuss

TOWNS = ["Oslo", "Bergen", "Bodo"]


def make_table(seed, row_count, towns=TOWNS, shift=0.0):
    rng = np.random.default_rng(seed)
    a, income = rng.normal(size=row_count), rng.normal(10_000, 3000, row_count)
    y = 1000 * a + 0.02 * income + shift + rng.normal(0, 300, row_count)
    return pd.DataFrame({"a": a, "income": income, "town": rng.choice(towns, row_count), "y": y})


def make_new_rows(kind):
    if kind == "new town":
        return make_table(2, 2000, ["Tromso"], 3000)
    table = make_table(2, 100)
    table.loc[50, {"feature outlier": "income", "target outlier": "y"}[kind]] = 1e9 if "feature" in kind else 1e6
    return table


def compute_errors(old, new, test, metric="rmse", update_options=None, **options):
    """Return the test errors of an updated model and of a refit."""
    updated = schuss.train(old, "y", **options).update(new, **update_options or {})
    refit = schuss.train(pd.concat([old, new]), "y", **options)
    return updated.evaluate(test)[metric], refit.evaluate(test)[metric]


@pytest.mark.parametrize("kind", ["feature outlier", "target outlier", "new town"])
@pytest.mark.parametrize(
    "options", [{}, {"standardize": False}, {"l1_ratio": 1}, {"loss": "huber"}, {"loss": "quantile"}], ids=str
)
def test_update_is_close_to_a_refit(kind, options):
    test = pd.concat([make_table(1, 2000), make_table(3, 500, ["Tromso"], 3000)[: 500 * (kind == "new town")]])
    updated, refit = compute_errors(make_table(0, 20_000), make_new_rows(kind), test, **options)
    assert updated < 1.02 * refit


@pytest.mark.parametrize("kind", ["feature outlier", "new town"])
@pytest.mark.parametrize("thresholds", [[200], [-500, 900]])
def test_classifier_update_is_close_to_a_refit(kind, thresholds):
    tables = make_table(0, 20_000), make_new_rows(kind), make_table(1, 2000)
    labeled = (table.assign(y=np.digitize(table.y, thresholds)) for table in tables)
    updated, refit = compute_errors(*labeled, metric="log_loss", loss="log_loss")
    assert updated < 1.02 * refit


@pytest.mark.parametrize("kind", ["feature outlier", "new town"])
def test_streamed_update_of_a_saved_model_equals_one_in_memory(kind, command, tmp_path):
    pd.concat([make_new_rows(kind), make_table(4, 30_000)]).to_csv(tmp_path / "new.csv", index=False)
    model = schuss.train(make_table(0, 20_000), "y")
    model.save(tmp_path / "model")
    assert command("train", "new.csv", "--update", "model", "--memory", "1MB").returncode == 0
    test = make_table(1, 2000)
    assert_allclose(
        schuss.load(tmp_path / "model").predict(test), model.update(tmp_path / "new.csv").predict(test), atol=1
    )


def test_least_squares_on_correlated_columns_equals_a_refit():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 1)) + 0.05 * rng.normal(size=(400, 4)) + [0, 10, 1000, -5]
    y = X @ [1, -2, 3, 0] + rng.normal(size=400)
    X[200, 1] = 1e5
    model = schuss.train(X[:10], y[:10])
    for start in range(10, 400, 13):
        model.update(X[start : start + 13], y[start : start + 13])
    assert_allclose(model.coef, LinearRegression().fit(X, y).coef_, atol=1e-3)


@pytest.mark.parametrize("options", [{}, {"loss": "hinge"}, {"l1_ratio": 1}], ids=str)
def test_wide_sparse_model_learns_a_stream(options):
    rng = np.random.default_rng(0)
    X = sparse.random_array((9000, 2000), density=0.01, format="csr", rng=rng).ceil()
    y = rng.random(9000) < expit(X @ rng.normal(size=2000))
    options = options | {"alpha": 2e-4}
    model = schuss.train(X[:1000], y[:1000], **options)
    for start in range(1000, 6000, 1000):
        model.update(X[start : start + 1000], y[start : start + 1000])
    refit = schuss.train(X[:6000], y[:6000], **options)
    assert model.evaluate(X[6000:], y[6000:])["auc"] > refit.evaluate(X[6000:], y[6000:])["auc"] - 0.03


def test_wide_nonsmooth_update_takes_few_passes():
    rng = np.random.default_rng(0)
    X = sparse.random_array((1000, 1000), density=0.02, format="csr", rng=rng).ceil()
    y = rng.random(1000) < expit(X @ rng.normal(size=1000))
    model = schuss.train(X[:500], y[:500], loss="hinge", alpha=4e-4)
    rows_read = model.history["rows_read"][-1]
    assert model.update(X[500:], y[500:]).history["rows_read"][-1] - rows_read < 200 * 500


def test_model_stores_covariances_only_of_dense_words():
    rng = np.random.default_rng(0)
    counts = rng.poisson(np.r_[np.full(3, 2.0), np.full(40, 0.3)], (300, 43)).astype(float)
    X = sparse.hstack([sparse.csr_array(counts), sparse.csr_array((300, 30_000))], format="csr")
    model = schuss.train(X, counts[:, 0] > 1, alpha=0.1, standardize=False)
    assert model.fit.curvature.indices.tolist() == [0, 1, 2]


def test_single_rows_move_a_model_of_many_rows():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100_020, 2))
    y = rng.random(100_020) < expit(X[:, 0])
    y[-20:] = True
    model = schuss.train(X[:-20], y[:-20], alpha=0)
    before = model.intercept
    for index in range(100_000, 100_020):
        model.update(X[index : index + 1], y[index : index + 1])
    assert model.intercept - before == pytest.approx(schuss.train(X, y, alpha=0).intercept - before, rel=0.2)


def test_lasso_selects_a_column_from_accumulated_batches():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 3))
    y = X[:, 0] + X[:, 1] * (np.arange(2000) >= 1000) + rng.normal(0, 0.3, 2000)
    options = {"alpha": 0.1, "l1_ratio": 1, "standardize": False}
    model = schuss.train(X[:1000], y[:1000], **options)
    for start in range(1000, 2000, 20):
        model.update(X[start : start + 20], y[start : start + 20])
    assert_allclose(model.coef, schuss.train(X, y, **options).coef, atol=0.03)


def test_model_holds_no_covariance_of_levels():
    model = schuss.train(make_table(0, 100), "y")
    assert [model.feature_names[index] for index in model.fit.curvature.indices] == ["a", "income"]


@pytest.mark.parametrize("options", [{"learning_rate": 0.01}, {"batch_size": 4}, {"epochs": 2}], ids=str)
def test_step_options_select_sgd(options):
    assert "sgd" in schuss.train(make_table(0, 100), "y").update(make_table(1, 100), **options).solver.lower()


@pytest.mark.parametrize("kind", ["feature outlier", "new town"])
def test_several_epochs_of_sgd_leave_the_old_rows_well_predicted(kind):
    errors = compute_errors(make_table(0, 20_000), make_new_rows(kind), make_table(1, 2000), "rmse", {"epochs": 2})
    assert errors[0] < 1.1 * errors[1]


@pytest.mark.parametrize("kind", ["feature outlier", "new town"])
@pytest.mark.parametrize("chunk_size", [50, 2000])
def test_partial_fit_leaves_the_old_rows_well_predicted(kind, chunk_size):
    def encode(table):
        return np.column_stack([table.a, table.income, *(table.town == town for town in [*TOWNS, "Tromso"])])

    old, new, test = make_table(0, 20_000), make_new_rows(kind), make_table(1, 2000)
    estimator = schuss.SGDRegressor(random_state=0).fit(encode(old), old.y)
    for start in range(0, len(new), chunk_size):
        estimator.partial_fit(encode(new)[start : start + chunk_size], new.y[start : start + chunk_size])
    assert np.sqrt(np.mean((estimator.predict(encode(test)) - test.y) ** 2)) < 1.1 * 300


@pytest.mark.parametrize("loss", ["huber", "quantile"])
def test_robust_update_learns_from_rows_beside_a_fill_value(loss):
    new = make_table(2, 500, ["Tromso"], 3000)
    new.loc[0, "y"] = 9.97e36
    model = schuss.train(make_table(0, 2000), "y", loss=loss).update(new)
    assert model.evaluate(pd.concat([make_table(1, 500), new[1:]]))["rmse"] < 1.1 * 300
