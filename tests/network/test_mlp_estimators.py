"""`MLPRegressor` and `MLPClassifier` follow scikit-learn's conventions, and its meaning of each parameter."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference_network import flatten_layers, generate_table
from sklearn import neural_network
from sklearn.utils.estimator_checks import check_estimator

import schuss
from schuss import MLPClassifier, MLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore:Missing values:schuss.DataWarning")

TABLE = generate_table(600)
FRAME = TABLE.drop(columns="y")
X = np.random.default_rng(0).normal(size=(300, 3))
LABELS = np.array(["low", "mid", "high"])[np.digitize(X[:, 0] * X[:, 1], [-0.2, 0.2])]


@pytest.mark.parametrize("estimator_type", [MLPRegressor, MLPClassifier])
def test_check_estimator(estimator_type):
    check_estimator(estimator_type(hidden_layer_sizes=16, learning_rate_init=0.02, max_iter=20), on_skip=None)


def test_parameter_names_include_those_of_sklearn():
    for ours, theirs in ((MLPRegressor, neural_network.MLPRegressor), (MLPClassifier, neural_network.MLPClassifier)):
        assert theirs().get_params().keys() - ours().get_params().keys() == {"max_fun"}  # only for L-BFGS


def test_default_estimator_equals_train_on_frame():
    estimator = MLPRegressor(max_iter=3).fit(FRAME, TABLE.y)
    model = schuss.train(TABLE, "y", model="mlp", loss="squared_error", epochs=3)
    assert_array_equal(estimator.predict(FRAME), model.predict(FRAME))
    assert [weights.shape[1] for weights in estimator.coefs_] == list(map(len, estimator.intercepts_))
    assert (estimator.n_layers_, estimator.n_iter_, len(estimator.loss_curve_)) == (4, 3, 3)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_sgd_epoch_matches_sklearn():
    """Both continue from the same weights. ``alpha`` is divided by the batch size in each."""
    parameters = {"solver": "sgd", "momentum": 0, "alpha": 0.5, "batch_size": 50, "learning_rate_init": 0.1}
    parameters |= {"shuffle": False, "max_iter": 1, "warm_start": True}
    ours = MLPClassifier((6,), dtype="float64", **parameters).fit(X, LABELS)
    inputs = ours.model_.fit.network.inputs.compute_dense_inputs(X)
    theirs = neural_network.MLPClassifier((6,), **parameters).fit(inputs, LABELS)
    theirs.coefs_ = ours.coefs_
    theirs.intercepts_ = ours.intercepts_
    assert_allclose(ours.fit(X, LABELS).predict_proba(X), theirs.fit(inputs, LABELS).predict_proba(inputs), atol=1e-12)


def test_partial_fit_continues_one_run():
    parameters = {"hidden_layer_sizes": 8, "solver": "adamw", "class_weight": {"low": 1}}
    online = MLPClassifier(**parameters)
    for _ in range(3):
        online.partial_fit(X, LABELS, classes=["low", "mid", "high"])
    expected = MLPClassifier(max_iter=3, **parameters).fit(X, LABELS)
    assert_array_equal(flatten_layers(online.model_.layers), flatten_layers(expected.model_.layers))
    with pytest.raises(schuss.DataError, match="other"):
        online.partial_fit(X[:1], ["other"])
    with pytest.raises(schuss.DataError, match="each class"):
        MLPClassifier().partial_fit(X, LABELS, classes=["low", "mid", "high", "other"])


def test_early_stopping_parameters():
    fixed = MLPClassifier(8, early_stopping=False, max_iter=7).fit(X, LABELS)
    assert (fixed.n_iter_, fixed.model_.validation_metrics) == (7, None)
    stopped = MLPClassifier(8, early_stopping=True, validation_fraction=0.5, n_iter_no_change=2, tol=0.5).fit(X, LABELS)
    assert stopped.n_iter_ == 3
    assert stopped.model_.validation_metrics["rows"] == pytest.approx(150, abs=25)


@pytest.mark.parametrize(
    ("name", "value"),
    [("solver", "lbfgs"), ("activation", "logistic"), ("learning_rate", "adaptive"), ("hidden_layer_sizes", ())],
)
def test_unsupported_parameter_is_refused_by_name(name, value):
    with pytest.raises(schuss.OptionError, match=name):
        MLPRegressor(**{name: value}).fit(X, X[:, 0])
