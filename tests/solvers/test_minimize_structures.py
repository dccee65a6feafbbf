"""`schuss.minimize` with lists and dicts of arrays, with validation rows, and with a gradient check."""

import collections

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from textbook import generate_data

import schuss

X, Y = generate_data()
RNG = np.random.default_rng(0)
NETWORK = {"hidden": [RNG.normal(size=(5, 12)), RNG.normal(size=12)], "output": RNG.normal(size=12)}
Line = collections.namedtuple("Line", "w b")


def compute_flat_gradient(theta, X, y):
    return 2 * np.c_[X, np.ones(len(y))].T @ (X @ theta[:5] + theta[5] - y) / len(y)


def compute_flat_loss(theta, X, y):
    return np.mean((X @ theta[:5] + theta[5] - y) ** 2)


def compute_network_loss(theta, X, y):
    weights, biases = theta["hidden"]
    return np.mean((np.maximum(X @ weights + biases, 0) @ theta["output"] - y) ** 2)


def compute_network_gradient(theta, X, y):
    weights, biases = theta["hidden"]
    hidden = np.maximum(X @ weights + biases, 0)
    derivative = 2 * (hidden @ theta["output"] - y) / len(y)
    delta = np.outer(derivative, theta["output"]) * (hidden > 0)
    return {"output": derivative @ hidden, "hidden": (X.T @ delta, delta.sum(axis=0))}


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda w, b: [w, b], tuple),
        (Line, tuple),
        (lambda w, b: {"layer": {"w": w}, "b": b}, lambda theta: (theta["layer"]["w"], theta["b"])),
    ],
)
def test_structured_parameters_take_same_steps_as_flat_ones(pack, unpack):
    def compute_gradient(theta, X, y):
        gradient = compute_flat_gradient(np.append(*unpack(theta)), X, y)
        return pack(gradient[:5], gradient[5])

    options = {"learning_rate": 0.1, "epochs": 3, "max_gradient_norm": 2}
    initial = pack(np.ones(5), 1.0)
    result = schuss.minimize(compute_gradient, initial, (X, Y), **options)
    assert type(result.params) is type(initial)
    expected = schuss.minimize(compute_flat_gradient, np.ones(6), (X, Y), **options).params
    assert_array_equal(np.append(*unpack(result.params)), expected)
    assert_array_equal(unpack(initial)[0], np.ones(5))


@pytest.mark.parametrize(
    ("gradient", "message"),
    [
        ({"w": np.zeros(2)}, r"keys \['w'\] where the parameters have a dict with the keys \['w', 'b'\]"),
        ({"w": np.zeros((2, 1)), "b": 0}, r"shape \(2, 1\), but theta\['w'\] has shape \(2,\)"),
        (np.zeros(3), "type ndarray where the parameters have a dict"),
    ],
)
def test_gradient_of_other_structure_is_refused(gradient, message):
    with pytest.raises(schuss.DataError, match=message):
        schuss.minimize(lambda theta: gradient, {"w": np.zeros(2), "b": 0.0})


def test_validation_fraction_holds_out_same_rows_as_train():
    options = {"optimizer": "gd", "learning_rate": 0.05, "epochs": 8, "validation": 0.3, "seed": 4}
    result = schuss.minimize(compute_flat_gradient, np.zeros(6), (X, Y), compute_flat_loss, **options)
    model = schuss.train(X, Y, standardize=False, alpha=0, **options)
    assert_allclose(result.params, np.append(model.coef, model.intercept))
    assert_allclose(result.history["validation_loss"], model.history["validation_loss"])


def test_early_stopping_returns_best_epoch():
    validation = X[:20], Y[:20] / 2
    options = {"optimizer": "gd", "learning_rate": 0.02, "validation": validation, "patience": 3}
    result = schuss.minimize(compute_flat_gradient, np.zeros(6), (X, Y), compute_flat_loss, **options)
    losses = result.history["validation_loss"]
    assert len(losses) == losses.argmin() + 4
    assert result.validation_loss == losses.min() == compute_flat_loss(result.params, *validation)
    assert_array_equal(result.plot().axes[0].lines[0].get_ydata(), losses)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"patience": 2}, "`patience` needs `validation`"),
        ({"validation": 0.2, "loss": None}, "needs the loss function"),
        ({"validation": (X,)}, "arrays like those in data"),
        ({"validation": 1.5}, "between 0 and 1"),
        ({"check_gradient": True, "loss": None}, "needs the loss function"),
    ],
)
def test_invalid_validation_is_refused(options, message):
    with pytest.raises(schuss.SchussError, match=message):
        schuss.minimize(compute_flat_gradient, np.zeros(6), (X, Y), **{"loss": compute_flat_loss} | options)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_check_accepts_backpropagation_and_names_a_wrong_array(dtype):
    def compute_loss(theta, X, y):
        return float(dtype(compute_network_loss(theta, X, y)))

    def compute_wrong_gradient(theta, X, y):
        gradient = compute_network_gradient(theta, X, y)
        gradient["hidden"][1][:] *= 1.1
        return gradient

    assert schuss.check_gradient(compute_network_gradient, NETWORK, (X, Y), compute_loss)
    check = schuss.check_gradient(compute_wrong_gradient, NETWORK, (X, Y), compute_loss)
    assert [derivative.error > check.tolerance for derivative in check.derivatives] == [False, True, False]
    with pytest.raises(schuss.DataError, match=r"for theta\['hidden'\]\[1\]\[\d+\] it is"):
        schuss.minimize(compute_wrong_gradient, NETWORK, (X, Y), compute_loss, check_gradient=True)


@pytest.mark.parametrize("wrong_value", [0.0, np.nan])
def test_check_finds_one_wrong_element_among_many(wrong_value):
    def compute_gradient(theta):
        return np.where(np.arange(2000) == 1234, wrong_value, 2 * theta)

    assert not schuss.check_gradient(compute_gradient, np.ones(2000), loss=lambda theta: theta @ theta)


def test_check_accepts_stationary_and_non_smooth_points():
    assert schuss.check_gradient(lambda x: 2 * x + 3 * x**2, 0.0, loss=lambda x: x**2 + x**3)
    assert schuss.check_gradient(lambda x: 1.0 * (x > 0), 0.0, loss=lambda x: max(x, 0))
