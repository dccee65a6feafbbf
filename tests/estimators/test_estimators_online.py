"""Online learning with no learning rate set: ``partial_fit``, and `Model.update` after the automatic solver."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import expit
from sklearn import linear_model
from sklearn.metrics import log_loss, mean_poisson_deviance

import schuss
from schuss import SGDClassifier, SGDRegressor


def generate_houses(row_count=2000):
    """Return unscaled features, the price, and the standardized price."""
    rng = np.random.default_rng(0)
    X = np.c_[
        rng.uniform(2e3, 2e4, row_count),
        rng.integers(1, 11, row_count),
        rng.integers(1900, 2011, row_count),
        rng.random(row_count) < 0.05,
    ]
    y = X @ [3, 2e4, 500, 3e4] - 8e5 + rng.normal(0, 1e4, row_count)
    return X, y, (y - y.mean()) / y.std()


def fit_in_chunks(model, X, y, chunk_size, **options):
    for start in range(0, len(y), chunk_size):
        model.partial_fit(X[start : start + chunk_size], y[start : start + chunk_size], **options)
    return model


@pytest.mark.parametrize("chunk_size", [1, 50, 2000])
@pytest.mark.parametrize("loss", ["squared_error", "huber", "epsilon_insensitive", "quantile"])
def test_one_epoch_on_unscaled_data_approaches_least_squares(loss, chunk_size):
    X, y, _ = generate_houses()
    reference_score = linear_model.LinearRegression().fit(X, y).score(X, y)
    assert (
        fit_in_chunks(SGDRegressor(loss, penalty=None, random_state=0), X, y, chunk_size).score(X, y)
        > reference_score - 0.005
    )


@pytest.mark.parametrize("chunk_size", [1, 100])
@pytest.mark.parametrize("thresholds", [[0], [-2, 2]])
def test_one_epoch_on_unscaled_data_approaches_logistic_regression(thresholds, chunk_size):
    X, _, score = generate_houses()
    y = np.digitize(3 * score + np.random.default_rng(1).logistic(size=len(X)), thresholds)
    reference = linear_model.LogisticRegression(C=5, solver="newton-cholesky").fit(X, y)
    model = fit_in_chunks(SGDClassifier("log_loss", random_state=0), X, y, chunk_size, classes=np.unique(y))
    assert log_loss(y, model.predict_proba(X)) < 1.05 * log_loss(y, reference.predict_proba(X))
    hinge = fit_in_chunks(SGDClassifier(random_state=0), X, y > 0, chunk_size, classes=[False, True])
    assert hinge.score(X, y > 0) > reference.fit(X, y > 0).score(X, y > 0) - 0.02


def test_counts_may_start_with_zeros_but_not_be_negative():
    X, _, score = generate_houses()
    y = np.random.default_rng(1).poisson(np.exp(score))
    y[:3] = 0
    model = fit_in_chunks(SGDRegressor("poisson"), X, y, 1)
    assert mean_poisson_deviance(y, model.predict(X)) < 1.05 * mean_poisson_deviance(y, np.exp(score))
    with pytest.raises(ValueError, match="at least 0"):
        model.partial_fit(X[:1], [-1])


@pytest.mark.parametrize("penalty", ["l2", "l1"])
def test_result_is_invariant_to_storage_and_weight_scale(penalty):
    X, _, y = generate_houses(300)
    dense_model = fit_in_chunks(SGDRegressor(penalty=penalty, alpha=0.01, shuffle=False), X, y, 7)
    sparse_model = fit_in_chunks(SGDRegressor(penalty=penalty, alpha=0.01, shuffle=False), sparse.csr_array(X), y, 7)
    weighted_model = fit_in_chunks(
        SGDRegressor(penalty=penalty, alpha=0.01, shuffle=False), X, y, 7, sample_weight=1000
    )
    assert_allclose(sparse_model.predict(X), dense_model.predict(X), atol=1e-8)
    assert_allclose(weighted_model.predict(X), dense_model.predict(X), atol=1e-8)


def test_chunks_may_differ_in_dtype_and_index_width():
    X, y, _ = generate_houses()
    int64_X = sparse.csr_array(X[1000:])
    int64_X.indices = int64_X.indices.astype(np.int64)
    int64_X.indptr = int64_X.indptr.astype(np.int64)
    model = SGDRegressor(random_state=0).partial_fit(X[:500].astype(np.float32), y[:500])
    assert model.partial_fit(X[500:1000], y[500:1000]).partial_fit(int64_X, y[1000:]).score(X, y) > 0.96


def test_class_weights_shift_the_optimum():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20_000, 3))
    y = rng.random(20_000) < expit(X @ [1.5, -1, 0.5] - 2)
    model = fit_in_chunks(
        SGDClassifier("log_loss", class_weight={1: 5}, random_state=0), X, y, 500, classes=[False, True]
    )
    reference = linear_model.LogisticRegression(class_weight={True: 5}).fit(X, y)
    assert_allclose(model.intercept_, reference.intercept_, atol=0.15)


def test_l1_gives_exact_zeros():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 30))
    y = X[:, :3] @ [2, -3, 1.5] + rng.normal(0, 0.5, 400)
    model = fit_in_chunks(
        SGDRegressor(penalty="l1", alpha=0.1, random_state=0), np.tile(X, (10, 1)), np.tile(y, 10), 40
    )
    assert np.flatnonzero(model.coef_).tolist() == [0, 1, 2]
    assert_allclose(model.coef_[:3], [1.9619, -2.8925, 1.3943], atol=0.1)


@pytest.mark.parametrize("loss", ["squared_error", "quantile"])
def test_high_leverage_row_does_not_degrade_fit(loss):
    X, y, _ = generate_houses()
    outlier = X[:1] * [1e5, 1, 1, 1]
    model = SGDRegressor(loss, penalty=None).fit(X[:1000], y[:1000])
    reference_score = model.score(X, y)
    assert model.partial_fit(outlier, outlier @ [3, 2e4, 500, 3e4]).score(X, y) > reference_score - 0.002
    assert fit_in_chunks(model, X[1000:], y[1000:], 1).score(X, y) > reference_score - 0.005


def test_assigned_coefficients_are_honored():
    X, y, _ = generate_houses()
    trained = SGDRegressor().fit(X, y)
    model = SGDRegressor().partial_fit(X[:1000], 0 * y[:1000])
    model.coef_ = trained.coef_
    model.intercept_ = trained.intercept_
    original_coef = trained.coef_.copy()
    assert model.partial_fit(X[:1], y[:1]).score(X, y) > 0.96
    assert_allclose(trained.coef_, original_coef, rtol=0)


@pytest.mark.parametrize("standardize", [True, False])
def test_update_learns_from_single_rows_and_survives_saving(standardize, tmp_path):
    X, y, _ = generate_houses(500)
    model = schuss.train(X[:3], y[:3], standardize=standardize, alpha=1e-4)
    for row in range(3, 499):
        model.update(X[row : row + 1], y[row : row + 1])
    assert model.evaluate(X, y)["r2"] > 0.96
    model.save(tmp_path / "model")
    assert_allclose(schuss.load(tmp_path / "model").update(X, y).coef, model.update(X, y).coef, rtol=0)


def test_sgd_with_l1_approaches_lasso_from_single_sparse_rows():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 8)) * (rng.random((1500, 8)) < 0.25)
    y = X[:, :2] @ [2, -3] + rng.normal(0, 0.3, 1500)
    model = fit_in_chunks(SGDRegressor(penalty="l1", alpha=0.1, eta0=0.1), sparse.csr_array(X), y, 1)
    assert_allclose(model.coef_, linear_model.Lasso(alpha=0.1).fit(X, y).coef_, atol=0.1)


def test_few_new_rows_barely_change_a_large_fit():
    X = sparse.random(30_000, 100, 0.1, format="csr", random_state=0)
    rng = np.random.default_rng(0)
    y = X @ rng.normal(size=100) > rng.logistic(size=30_000)
    model = schuss.SGDClassifier(random_state=0).fit(X, y)
    initial_scores = model.decision_function(X)
    assert np.std(model.partial_fit(X[:50], y[:50]).decision_function(X) - initial_scores) < 0.05 * np.std(
        initial_scores
    )
