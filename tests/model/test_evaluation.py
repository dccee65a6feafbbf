"""The metrics of `Model.evaluate`, against scikit-learn's."""

import math

import numpy as np
import pandas as pd
import pytest
from model_data import BINARY_LABELS, COUNTS, MULTICLASS_LABELS, VALUES, WEIGHT, X
from sklearn import metrics as sklearn_metrics
from sklearn.dummy import DummyClassifier

import schuss
from schuss.model import accumulators

pytestmark = pytest.mark.filterwarnings("ignore::schuss.DataWarning")


@pytest.fixture(scope="module")
def table(houses):
    return pd.read_csv(houses)


def test_regression_metrics_match_scikit_learn():
    model = schuss.train(X, VALUES)
    predicted = model.predict(X)
    null_predicted = np.full(300, VALUES.mean())
    expected = {"rows": 300, "r2": sklearn_metrics.r2_score(VALUES, predicted, sample_weight=WEIGHT)}
    for name, metric in ("rmse", sklearn_metrics.root_mean_squared_error), ("mae", sklearn_metrics.mean_absolute_error):
        expected[name] = metric(VALUES, predicted, sample_weight=WEIGHT)
        expected[f"null_{name}"] = metric(VALUES, null_predicted, sample_weight=WEIGHT)
    assert model.evaluate(X, VALUES, weight=WEIGHT) == pytest.approx(expected)


@pytest.mark.parametrize("target_transform", [None, "log1p"])
def test_rmsle_matches_scikit_learn_with_negative_predictions_as_zero(target_transform):
    model = schuss.train(X, COUNTS, loss="mse", target_transform=target_transform)
    predicted = model.predict(X)
    assert predicted.min() < 0
    expected = sklearn_metrics.root_mean_squared_log_error(COUNTS, predicted.clip(0), sample_weight=WEIGHT)
    assert model.evaluate(X, COUNTS, weight=WEIGHT)["rmsle"] == pytest.approx(expected)


def test_deviance_explained_compares_with_the_training_rate():
    model = schuss.train(X[:200], COUNTS[:200], exposure=WEIGHT[:200])
    null_predicted = WEIGHT[200:] * COUNTS[:200].sum() / WEIGHT[:200].sum()
    null_deviance = sklearn_metrics.mean_poisson_deviance(COUNTS[200:], null_predicted)
    metrics = model.evaluate(X[200:], COUNTS[200:], exposure=WEIGHT[200:])
    assert metrics["null_deviance"] == pytest.approx(null_deviance)
    assert metrics["deviance_explained"] == pytest.approx(1 - metrics["deviance"] / null_deviance)


def test_gini_of_rates_is_the_area_of_the_lorenz_curve():
    model = schuss.train(X, COUNTS, exposure=WEIGHT)
    rows = X.round()
    totals = pd.DataFrame({"exposure": WEIGHT, "claims": COUNTS}).groupby(model.predict(rows, exposure=1.0)).sum()
    fractions = np.vstack([[0, 0], totals.cumsum() / totals.sum()])
    expected = 1 - 2 * sklearn_metrics.auc(*fractions.T)
    assert model.evaluate(rows, COUNTS, exposure=WEIGHT)["gini"] == pytest.approx(expected)


@pytest.mark.parametrize(("loss", "power"), [("poisson", 1), ("tweedie", 1.3), ("gamma", 2)])
def test_deviance_with_exposure(loss, power):
    target = COUNTS + (loss == "gamma")
    options = {"power": power} if loss == "tweedie" else {}
    model = schuss.train(X, target, loss=loss, exposure=WEIGHT, **options)
    predicted = model.predict(X, exposure=WEIGHT)
    np.testing.assert_allclose(predicted, WEIGHT * np.exp(X @ model.coef + model.intercept))
    expected = sklearn_metrics.mean_tweedie_deviance(target, predicted, power=power)
    assert model.evaluate(X, target, exposure=WEIGHT)["deviance"] == pytest.approx(expected)


def test_pinball_loss_matches_scikit_learn():
    model = schuss.train(X, 100 * VALUES, loss="quantile", quantile=0.9, optimizer="sgd", epochs=5)
    expected = sklearn_metrics.mean_pinball_loss(100 * VALUES, model.predict(X), alpha=0.9)
    assert model.evaluate(X, 100 * VALUES)["pinball"] == pytest.approx(expected)


@pytest.mark.parametrize("labels", [BINARY_LABELS, MULTICLASS_LABELS], ids=["two", "three"])
def test_classes_with_tied_scores(labels):
    model = schuss.train(X, labels)
    rows = X.round()
    predicted = model.predict(rows)
    null_model = DummyClassifier().fit(X, labels)
    expected = {"rows": 300}
    for prefix, classifier in ("", model), ("null_", null_model):
        probabilities = classifier.predict_proba(rows)
        expected[f"{prefix}log_loss"] = sklearn_metrics.log_loss(labels, probabilities, sample_weight=WEIGHT)
        is_correct = classifier.predict(rows) == labels
        expected[f"{prefix}accuracy"] = np.average(is_correct, weights=WEIGHT)
    expected["deviance_explained"] = 1 - expected["log_loss"] / expected["null_log_loss"]
    averaging = {"average": "binary", "pos_label": "yes"} if labels is BINARY_LABELS else {"average": "macro"}
    scores = sklearn_metrics.precision_recall_fscore_support(labels, predicted, sample_weight=WEIGHT, **averaging)
    expected |= dict(zip(["precision", "recall", "f1"], scores[:3], strict=True))
    if labels is BINARY_LABELS:
        ranking = labels == "yes", model.decision_function(rows)
        expected["auc"] = sklearn_metrics.roc_auc_score(*ranking, sample_weight=WEIGHT)
        expected["gini"] = 2 * expected["auc"] - 1
        expected["average_precision"] = sklearn_metrics.average_precision_score(*ranking, sample_weight=WEIGHT)
    assert model.evaluate(rows, labels, weight=WEIGHT) == pytest.approx(expected)


@pytest.mark.parametrize("threshold", [0.1, 0.8])
def test_threshold_applies_to_predictions_and_metrics(threshold):
    model = schuss.train(X, BINARY_LABELS)
    predicted = model.predict(X, threshold=threshold)
    np.testing.assert_array_equal(predicted == "yes", model.predict_proba(X)[:, 1] >= threshold)
    expected = sklearn_metrics.precision_recall_fscore_support(
        BINARY_LABELS, predicted, pos_label="yes", average="binary"
    )
    metrics = model.evaluate(X, BINARY_LABELS, threshold=threshold)
    assert [metrics["precision"], metrics["recall"], metrics["f1"]] == pytest.approx(expected[:3])
    assert metrics["accuracy"] == pytest.approx(np.mean(predicted == BINARY_LABELS))


@pytest.mark.parametrize(("target", "threshold"), [(VALUES, 0.3), (MULTICLASS_LABELS, 0.3), (BINARY_LABELS, 1.5)])
def test_unusable_threshold_is_refused(target, threshold):
    with pytest.raises(schuss.OptionError, match="threshold"):
        schuss.train(X, target).predict(X, threshold=threshold)


@pytest.mark.parametrize("options", [{}, {"optimizer": "sgd"}, {"model": "mlp"}], ids=["auto", "sgd", "mlp"])
def test_progressive_metrics_are_those_before_the_update(table, tmp_path, options):
    model = schuss.train(table[:300], "price", **options)
    assert model.progressive_metrics is None
    new_rows = table[300:].assign(district=["Docks"] * 20 + table.district[320:].tolist())
    expected = model.evaluate(new_rows)
    model.update(new_rows)
    assert model.progressive_metrics == pytest.approx(expected)
    model.save(tmp_path / "model.schuss")
    assert schuss.load(tmp_path / "model.schuss").progressive_metrics == model.progressive_metrics


def test_progressive_metrics_of_an_array():
    model = schuss.train(X[:200], BINARY_LABELS[:200])
    expected = model.evaluate(X[200:], BINARY_LABELS[200:])
    model.update(X[200:], BINARY_LABELS[200:])
    assert model.progressive_metrics == pytest.approx(expected)


def test_undefined_metrics_are_nan():
    assert math.isnan(schuss.train(X, BINARY_LABELS).evaluate(X[:2], ["no", "no"])["auc"])
    assert math.isnan(schuss.train(X, VALUES).evaluate(X[:3], [0.1] * 3)["r2"])


def test_rows_without_a_target_are_counted(table):
    metrics = schuss.train(table, "price").evaluate(table.assign(price=table.price.mask(table.id <= 7)))
    assert (metrics["rows"], metrics["skipped"]) == (493, 7)


def test_streaming_variance_is_accurate_with_large_mean():
    accumulator = accumulators.VarianceAccumulator()
    for row_indices in np.array_split(np.arange(300), 7):
        accumulator.add_values(1e9 + VALUES[row_indices], WEIGHT[row_indices])
    assert accumulator.sum_of_squares / accumulator.total_weight == pytest.approx(
        np.cov(VALUES, aweights=WEIGHT, ddof=0), rel=1e-6
    )


@pytest.mark.parametrize(
    ("max_distinct_scores", "tolerance"), [(2**16, 1e-12), (2**12, 1e-4)], ids=["exact", "bounded"]
)
@pytest.mark.parametrize("center", [0, -1000])
def test_streaming_auc_matches_scikit_learn(monkeypatch, max_distinct_scores, tolerance, center):
    monkeypatch.setattr(accumulators, "MAX_DISTINCT_SCORES", max_distinct_scores)
    scores = np.random.default_rng(1).normal(size=50_000)
    target = (scores + np.random.default_rng(2).logistic(size=50_000) > 0).astype(float)
    accumulator = accumulators.AucAccumulator()
    for row_indices in np.array_split(np.arange(50_000), 50):
        accumulator.add_scores(center + scores[row_indices], target[row_indices], np.ones(1000))
        assert sum(len(histogram.keys) for histogram in accumulator.histograms) <= 2 * max_distinct_scores
    assert accumulator.compute_auc() == pytest.approx(sklearn_metrics.roc_auc_score(target, scores), abs=tolerance)
    expected_precision = sklearn_metrics.average_precision_score(target, scores)
    assert accumulator.compute_average_precision() == pytest.approx(expected_precision, abs=10 * tolerance)
