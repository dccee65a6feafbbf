"""Predictions and probabilities, against NumPy, SciPy and scikit-learn."""

import copy

import numpy as np
import pandas as pd
import pytest
from model_data import BINARY_LABELS, MULTICLASS_LABELS, VALUES, X
from scipy import sparse, special
from sklearn import metrics as sklearn_metrics
from sklearn.linear_model import SGDClassifier

import schuss

pytestmark = pytest.mark.filterwarnings("ignore::schuss.DataWarning")


@pytest.fixture(scope="module")
def table(houses):
    return pd.read_csv(houses)


@pytest.mark.parametrize(
    "convert", [np.asarray, np.asfortranarray, np.ndarray.tolist, sparse.csr_array, sparse.coo_matrix]
)
def test_predictions_match_coefficients(convert):
    model = schuss.train(X, VALUES)
    np.testing.assert_allclose(model.predict(convert(X)), X @ model.coef + model.intercept, atol=1e-12)
    assert (model.coef.shape, model.classes, model.feature_names) == ((3,), None, ["x0", "x1", "x2"])
    assert model.predict(X[:0]).shape == (0,)


@pytest.mark.parametrize("labels", [BINARY_LABELS, MULTICLASS_LABELS, VALUES > 0], ids=["two", "three", "booleans"])
def test_probabilities_are_softmax_of_scores(labels):
    model = schuss.train(X, labels)
    scores = model.decision_function(X)
    np.testing.assert_allclose(scores, X @ model.coef.T + model.intercept, atol=1e-12)
    expected = special.softmax(scores if scores.ndim == 2 else np.c_[0 * scores, scores], axis=1)
    np.testing.assert_allclose(model.predict_proba(X), expected, rtol=1e-12)
    np.testing.assert_allclose(model.predict_log_proba(X), np.log(expected), atol=1e-12)
    np.testing.assert_array_equal(model.predict(X), np.unique(labels)[expected.argmax(axis=1)], strict=True)


@pytest.mark.parametrize("convert", [np.asarray, np.asfortranarray, np.float32, np.int16])
def test_large_array_is_scored_and_evaluated_correctly(convert):
    rng = np.random.default_rng(1)
    rows = convert(rng.integers(-9, 9, (300_001, 3)) * 1.0)
    labels = rng.choice(["no", "yes"], 300_001)
    model = schuss.train(X, BINARY_LABELS)
    probabilities = special.expit(rows @ model.coef + model.intercept)
    np.testing.assert_allclose(model.predict_proba(rows)[:, 1], probabilities, rtol=1e-12)
    np.testing.assert_array_equal(model.predict(rows), np.where(probabilities > 0.5, "yes", "no"))
    metrics = model.evaluate(rows, labels)
    is_positive = labels == "yes"
    assert metrics["accuracy"] == pytest.approx(np.mean((probabilities > 0.5) == is_positive), rel=1e-12)
    assert metrics["auc"] == pytest.approx(sklearn_metrics.roc_auc_score(is_positive, probabilities), abs=1e-6)


def test_nan_in_last_row_of_large_array_is_located():
    rows = np.zeros((300_001, 3))
    rows[-1, 1] = np.nan
    with pytest.raises(schuss.DataError, match=r"row 300,?000"):
        schuss.train(X, BINARY_LABELS).predict(rows)


@pytest.mark.filterwarnings("error")
def test_extreme_scores_give_saturated_probabilities_and_finite_logarithms():
    model = schuss.train(X, MULTICLASS_LABELS)
    fit = copy.copy(model.fit)
    object.__setattr__(fit, "intercept", np.array([-1000.0, -800, -900]))
    model = schuss.Model(model.encoder, fit)
    np.testing.assert_allclose(model.predict_proba([[0, 0, 0]]), [[0, 1, 0]], atol=1e-40)
    np.testing.assert_allclose(model.predict_log_proba([[0, 0, 0]]), [[-200, 0, -100]], atol=1e-40)
    assert model.predict([[0, 0, 0]]).tolist() == ["b"]
    binary = schuss.train(X, BINARY_LABELS)
    assert binary.predict_proba([[1e4, 0, 0]]).tolist() == [[0, 1]]
    assert binary.predict_log_proba([[1e4, 0, 0]])[0, 0] == -binary.decision_function([[1e4, 0, 0]])[0]


@pytest.mark.parametrize("labels", [BINARY_LABELS, MULTICLASS_LABELS], ids=["two", "three"])
def test_modified_huber_probabilities_match_scikit_learn(labels):
    model = schuss.train(X, labels, loss="modified_huber", optimizer="sgd", epochs=5)
    reference = SGDClassifier(loss="modified_huber").fit(X, labels)
    reference.coef_, reference.intercept_ = np.atleast_2d(model.coef), np.atleast_1d(model.intercept)
    np.testing.assert_allclose(model.predict_proba(5 * X), reference.predict_proba(5 * X), atol=1e-12)
    expected = sklearn_metrics.log_loss(labels, reference.predict_proba(5 * X))
    assert model.evaluate(5 * X, labels)["log_loss"] == pytest.approx(expected)


def test_predict_proba_error_names_probabilistic_loss():
    hinge = schuss.train(X, BINARY_LABELS, loss="hinge", optimizer="sgd", epochs=2)
    for model in (schuss.train(X, VALUES), hinge):
        with pytest.raises(schuss.OptionError, match="log_loss"):
            model.predict_proba(X)
    assert hinge.evaluate(X, BINARY_LABELS).keys() & {"accuracy", "auc", "log_loss"} == {"accuracy", "auc"}


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("value", "value_name"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_non_finite_value_raises_even_with_zero_coefficient(convert, value, value_name):
    model = schuss.train(np.c_[X, np.full(300, 7.0)], BINARY_LABELS)
    rows = np.ones((3, 4))
    rows[2, 3] = value
    with pytest.raises(schuss.DataError, match=f"{value_name} in row 2, column 3"):
        model.predict(convert(rows))


def test_misspelled_option_raises():
    with pytest.raises(schuss.OptionError, match="Did you mean 'offset'"):
        schuss.train(X, VALUES).predict(X, ofset=1)


def test_coef_and_intercept_are_copies():
    model = schuss.train(X, MULTICLASS_LABELS)
    before = model.predict_proba(X)
    model.coef[:] = model.intercept[:] = 0
    np.testing.assert_array_equal(model.predict_proba(X), before)


def test_warnings_count_unseen_levels_and_missing_values(table):
    model = schuss.train(table, "price")
    with pytest.warns(schuss.DataWarning) as records:
        model.predict(table[:4].assign(district="Moon"))
    counts = [(str(warning.message).partition(": ")[2], warning.filename) for warning in records]
    assert counts == [("4 in 'district'.", __file__), ("2 in 'lot'.", __file__)]


@pytest.mark.parametrize("layout", [np.asfortranarray, sparse.csc_array, sparse.csc_matrix, lambda X: X])
@pytest.mark.parametrize("dtype", [np.int8, np.float32, np.float64])
def test_scores_are_independent_of_layout(layout, dtype):
    model = schuss.train(X, MULTICLASS_LABELS)
    integers = np.tile(np.rint(3 * X), (100, 1))
    expected = integers @ model.coef.T + model.intercept
    np.testing.assert_allclose(model.decision_function(layout(integers.astype(dtype))), expected, atol=1e-12)


def test_numeric_frame_is_read_by_name_and_imputed():
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    model = schuss.train(frame, VALUES)
    expected = X @ model.coef + model.intercept
    np.testing.assert_allclose(model.predict(frame.assign(z="text")[["c", "z", "a", "b"]]), expected)
    filled = model.predict(frame.assign(b=frame.b.mean()))
    with pytest.warns(schuss.DataWarning, match="300 in 'b'"):
        np.testing.assert_allclose(model.predict(frame.assign(b=np.nan)), filled)


def test_model_of_boolean_array_accepts_frame():
    X = np.random.default_rng(0).random((50, 3)) < 0.5
    model = schuss.train(X, X @ [1.0, 2.0, 3.0])
    np.testing.assert_allclose(model.predict(pd.DataFrame(X)), X @ [1.0, 2.0, 3.0], atol=1e-9)
