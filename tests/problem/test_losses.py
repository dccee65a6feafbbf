"""Each loss against numerical derivatives and scikit-learn, and user-defined losses through `schuss.train`."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, special
from sklearn import linear_model, metrics
from textbook import compute_relative_gap, generate_data, stack_parameters

import schuss
from benchmarks.reference.objective import Objective
from schuss.backends.cpu.loss_kernels import compute_loss_terms
from schuss.formulas.losses import Hinge, KinkedLoss, Loss, Quantile

RNG = np.random.default_rng(0)
SCORES = RNG.normal(0, 2, (200, 1))
AMOUNTS = RNG.gamma(2, 1, 200)
LABELS = RNG.integers(0, 2, 200) * 1.0
PROPORTIONS = RNG.integers(0, 6, 200) / 5
LOSSES = [loss_type() for loss_type in Loss.registry.values()]
REFERENCE_LOSSES = [loss for loss in LOSSES if loss.name not in ("perceptron", "binomial", "negative_binomial")]
SKLEARN_SGD_LOSSES = [
    loss for loss in LOSSES if loss.link not in ("log", "proportion") and loss.name not in ("mse", "quantile")
]


def compute_terms(loss, scores=SCORES):
    targets = LABELS if loss.is_classification else PROPORTIONS if loss.link == "proportion" else AMOUNTS
    return [column[:, 0] for column in compute_loss_terms(loss, scores, targets)]


@pytest.mark.parametrize("loss", [*LOSSES, Hinge(smoothing=0.1), Quantile(0.1, quantile=0.8)], ids=repr)
def test_derivatives_match_finite_differences(loss):
    above = compute_terms(loss, SCORES + 1e-5)
    below = compute_terms(loss, SCORES - 1e-5)
    _, derivative, curvature = compute_terms(loss)
    assert_allclose(derivative, (above[0] - below[0]) / 2e-5, rtol=1e-5, atol=1e-5)
    assert_allclose(curvature, (above[1] - below[1]) / 2e-5, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("loss", REFERENCE_LOSSES, ids=repr)
def test_values_match_the_reference_objective(loss):
    objective = Objective(None, LABELS if loss.is_classification else AMOUNTS, loss.name)
    assert_allclose(compute_terms(loss)[0], objective.compute_losses(SCORES)[:, 0], rtol=1e-9, atol=1e-13)


@pytest.mark.parametrize("loss", [loss for loss in LOSSES if isinstance(loss, KinkedLoss) and loss.valley(1)], ids=repr)
def test_valley_parameters_reproduce_the_value(loss):
    targets = 2 * LABELS - 1 if loss.is_classification else AMOUNTS
    center, radius, left, right = np.transpose([loss.valley(target) for target in targets])
    errors = SCORES[:, 0] - center
    expected = np.maximum(left * (errors + radius), right * (errors - radius)).clip(0)
    assert_allclose(compute_terms(loss)[0], expected, atol=1e-13)


@pytest.mark.parametrize(
    ("name", "metric"),
    [
        ("mse", lambda z: metrics.mean_squared_error(AMOUNTS, z)),
        ("quantile", lambda z: metrics.mean_pinball_loss(AMOUNTS, z)),
        ("log_loss", lambda z: metrics.log_loss(LABELS, special.expit(z))),
        ("hinge", lambda z: metrics.hinge_loss(LABELS, z)),
        ("poisson", lambda z: metrics.mean_poisson_deviance(AMOUNTS, np.exp(z)) / 2),
        ("gamma", lambda z: metrics.mean_gamma_deviance(AMOUNTS, np.exp(z)) / 2),
        ("tweedie", lambda z: metrics.mean_tweedie_deviance(AMOUNTS, np.exp(z), power=1.5) / 2),
    ],
)
def test_values_match_sklearn_metrics(name, metric):
    assert compute_terms(Loss.registry[name]())[0].mean() == pytest.approx(metric(SCORES[:, 0]), rel=1e-10)


@pytest.mark.parametrize("loss", SKLEARN_SGD_LOSSES, ids=repr)
def test_sgd_iterates_match_sklearn(loss):
    X, y = generate_data("log_loss" if loss.is_classification else "mse")
    options = {"loss": loss.name, "alpha": 0.01, "shuffle": False}
    if hasattr(loss, "epsilon"):
        options["epsilon"] = 0.7
    estimator_type = linear_model.SGDClassifier if loss.is_classification else linear_model.SGDRegressor
    expected = estimator_type(learning_rate="constant", eta0=0.01, max_iter=3, tol=None, **options).fit(X, y)
    model = schuss.train(X, y, learning_rate=0.01, batch_size=1, epochs=3, standardize=False, **options)
    assert_allclose(stack_parameters(model)[0], np.append(expected.coef_, expected.intercept_), rtol=1e-8)


class Expectile(schuss.Loss):
    def __init__(self, level):
        self.level = level

    def value(self, score, target):
        return (self.level if target > score else 1 - self.level) * math.pow(score - target, 2)

    def slope(self, score, target):
        return 2 * (self.level if target > score else 1 - self.level) * (score - target)


@pytest.mark.parametrize("optimizer", ["auto", "svrg"])
@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_array])
def test_custom_loss_is_minimized(storage, optimizer):
    X, y = generate_data(row_count=300, density=0.5)
    model = schuss.train(storage(X), y, loss=Expectile(0.9), alpha=0, optimizer=optimizer, epochs=300)
    weight = np.where(y > model.predict(X), 0.9, 0.1)  # an expectile is a fixed point of reweighted least squares
    expected = linear_model.LinearRegression().fit(X, y, sample_weight=weight)
    assert_allclose(stack_parameters(model)[0], [*expected.coef_, expected.intercept_], rtol=1e-6)


def test_loaded_model_needs_the_custom_loss_only_to_update(tmp_path):
    X, y = generate_data()
    model = schuss.train(X, y, loss=Expectile(0.9))
    model.save(tmp_path / "model")
    loaded = schuss.load(tmp_path / "model")
    assert_allclose(loaded.predict(X), model.predict(X))
    with pytest.raises(schuss.OptionError, match="your own loss, Expectile"):
        loaded.update(X, y)
    assert_allclose(stack_parameters(loaded.update(X, y, loss=Expectile(0.9))), stack_parameters(model.update(X, y)))


def test_invalid_custom_loss_raises_option_error():
    class WithoutSlope(schuss.Loss):
        def value(self, score, target):
            return score

    class Uncompilable(WithoutSlope):
        def slope(self, score, target):
            return self.notes.pop()

    with pytest.raises(schuss.OptionError, match="must define"):
        schuss.train(*generate_data(), loss=WithoutSlope())
    with pytest.raises(schuss.OptionError, match="cannot compile the loss Uncompilable"):
        schuss.train(*generate_data(), loss=Uncompilable())


@pytest.mark.parametrize(("loss", "min_target"), [("poisson", -1), ("tweedie", -1), ("gamma", 0)])
def test_targets_outside_the_domain_raise_data_error(loss, min_target):
    with pytest.raises(schuss.DataError, match=f"{loss} loss needs targets .* from {min_target} to 3"):
        schuss.train([[1], [2], [3]], [min_target, 2, 3], loss=loss)


def test_exposure_equals_a_log_offset():
    X, y = generate_data("poisson", row_count=200)
    exposure = AMOUNTS
    model = schuss.train(X, y, loss="poisson", exposure=exposure)
    assert compute_relative_gap(model, X, y, loss="poisson", offset=np.log(exposure)) < 1e-9
