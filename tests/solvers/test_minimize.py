"""`schuss.minimize`: the optimizers and the training loop on a user's gradient function."""

import numpy as np
import pytest
import textbook
from numpy.testing import assert_allclose
from textbook import OPTIMIZERS, generate_data

import schuss

X, Y = generate_data()
Y = np.c_[Y, -Y / 2]
SOLUTION = np.linalg.lstsq(X, Y)[0]


def compute_gradient(theta, X, Y):
    return X.T @ (X @ theta - Y) / len(X)


def compute_loss(theta, X, Y):
    return np.square(X @ theta - Y).sum() / (2 * len(X))


def minimize_least_squares(**options):
    return schuss.minimize(compute_gradient, np.zeros((5, 2)), data=(X, Y), **{"loss": compute_loss} | options)


@pytest.mark.parametrize("average", [False, True])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_optimizer_matches_textbook(optimizer, average):
    schedule = schuss.InverseDecay(0.02, gamma=0.1)
    result = minimize_least_squares(
        optimizer=optimizer, learning_rate=schedule, batch_size=7, epochs=3, shuffle=False, average=average
    )
    iterates = textbook.run_optimizer(
        lambda w, rows: compute_gradient(w, X[rows], Y[rows]), np.zeros((5, 2)), 90, optimizer, schedule, 7, 3
    )
    assert_allclose(result.params, iterates.mean(axis=0) if average else iterates[-1], rtol=1e-10)


def test_two_layer_network_learns_xor():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(400, 2))
    inputs = np.c_[points, np.ones(400)]
    labels = np.sign(points.prod(axis=1))

    def run_forward_pass(theta, inputs):
        hidden = np.tanh(inputs @ theta[:3])
        return hidden, hidden @ theta[3]

    def compute_network_gradient(theta, inputs, labels):
        hidden, scores = run_forward_pass(theta, inputs)
        derivatives = -labels / (1 + np.exp(labels * scores)) / len(labels)
        return np.vstack([inputs.T @ (np.outer(derivatives, theta[3]) * (1 - hidden**2)), derivatives @ hidden])

    def compute_log_loss(theta, inputs, labels):
        return np.logaddexp(0, -labels * run_forward_pass(theta, inputs)[1]).mean()

    initial = rng.normal(size=(4, 16))
    result = schuss.minimize(
        compute_network_gradient,
        initial,
        (inputs, labels),
        compute_log_loss,
        learning_rate=0.02,
        batch_size=64,
        epochs=150,
    )
    assert np.mean(np.sign(run_forward_pass(result.params, inputs)[1]) == labels) > 0.98
    assert result.history["loss"][-1] < result.history["loss"][0] / 5


def test_each_epoch_visits_every_row_once_in_a_new_order():
    observed = []
    schuss.minimize(lambda theta, rows: observed.extend(rows) or theta, 1.0, data=np.arange(50), batch_size=8, epochs=2)
    first = observed[:50]
    second = observed[50:100]
    assert sorted(first) == sorted(second) == list(range(50))
    assert first != second


@pytest.mark.parametrize("options", [{"learning_rate": "backtracking"}, {"optimizer": "gd"}, {"optimizer": "svrg"}])
def test_gradient_tol_stops_at_minimum(options):
    result = minimize_least_squares(gradient_tol=1e-6, epochs=5000, **options)
    assert "gradient_tol" in result.stop_reason
    assert result.history["gradient_norm"][-1] == pytest.approx(np.linalg.norm(compute_gradient(result.params, X, Y)))
    assert_allclose(result.params, SOLUTION, atol=1e-5)


def test_negative_loss_is_not_divergence():
    result = schuss.minimize(lambda x: 2 * (x - 30), 0.0, loss=lambda x: x * (x - 60), optimizer="gd")
    assert (result.params, result.loss) == pytest.approx((30, -900))


def test_callback_receives_parameters_and_can_stop():
    observed = []
    result = minimize_least_squares(callback=lambda epoch: observed.append(epoch["params"]) or epoch["epoch"] == 3)
    assert len(observed) == 3
    assert_allclose(observed[-1], result.params)


@pytest.mark.parametrize("loss_function", [compute_loss, None])
def test_divergence_raises_with_or_without_loss_function(loss_function):
    with pytest.raises(schuss.DivergenceError, match=r"epoch \d+.*Lower `learning_rate`"):
        minimize_least_squares(optimizer="gd", learning_rate=3, loss=loss_function)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tol": 1e-4}, "gradient_tol"),
        ({"epoch": 3}, "Did you mean 'epochs'"),
        ({"learning_rate": "backtracking", "loss": None}, "needs the loss"),
        ({"learning_rate": lambda step: -1.0}, "returned -1.0 at step 0"),
        ({"loss": lambda theta, X, Y: X @ theta - Y}, "one number"),
        ({"data": (X, Y[1:])}, r"\[90, 89\]"),
        ({"data": (X, np.where(np.arange(90)[:, None] == 4, np.nan, Y))}, r"data\[1\] holds NaN.*row 4"),
    ],
)
def test_invalid_arguments_raise_specific_errors(options, message):
    with pytest.raises(schuss.SchussError, match=message):
        schuss.minimize(compute_gradient, np.zeros((5, 2)), **{"data": (X, Y), "loss": compute_loss} | options)
