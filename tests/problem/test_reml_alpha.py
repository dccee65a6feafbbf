"""``alpha="auto"`` by REML, against the restricted likelihood and its stationarity condition."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import block_diag, null_space
from scipy.optimize import minimize_scalar
from scipy.special import expit
from sklearn.model_selection import KFold
from textbook import compute_relative_gap, generate_data

import schuss


def maximize_restricted_likelihood(random_effects, fixed_effects, y):
    """Return the ratio of the noise's variance to the coefficients', from the likelihood of the error contrasts."""
    contrasts = null_space(fixed_effects.T).T
    eigenvalues, vectors = np.linalg.eigh(contrasts @ random_effects @ random_effects.T @ contrasts.T)
    squares = (vectors.T @ contrasts @ y) ** 2

    def compute_deviance(log_ratio):
        variances = 1 + eigenvalues / np.exp(log_ratio)
        return np.log(variances).sum() + len(squares) * np.log((squares / variances).sum())

    return np.exp(minimize_scalar(compute_deviance, bounds=(-5, 15), method="bounded").x)


@pytest.mark.parametrize(("row_count", "unpenalized_count"), [(300, 0), (300, 3), (100, 0)])
def test_least_squares_alpha_maximizes_the_restricted_likelihood(row_count, unpenalized_count):
    X, y = generate_data("mse", row_count, 120)
    y += np.random.default_rng(1).normal(0, 1.5, row_count)
    model = schuss.train(X, y, unpenalized=range(unpenalized_count))
    fixed_effects = np.c_[X[:, :unpenalized_count], np.ones(row_count)]
    ratio = maximize_restricted_likelihood((X / X.std(axis=0))[:, unpenalized_count:], fixed_effects, y)
    assert model.converged
    assert model.alpha == pytest.approx(2 * ratio / row_count, rel=0.01)
    assert "estimated by REML" in model.summary()


@pytest.mark.parametrize(("loss", "class_count"), [("log_loss", 2), ("log_loss", 3), ("poisson", 2)])
def test_alpha_is_a_fixed_point_of_the_update(loss, class_count):
    X, y = generate_data(loss, 300, 20, class_count)
    model = schuss.train(X, y, loss=loss, standardize=False)
    design = np.c_[X, np.ones(len(X))]
    scores = model.decision_function(X)
    if class_count > 2:
        probabilities = model.predict_proba(X)
        curvatures = probabilities[:, :, None] * (np.eye(3) - probabilities[:, None])
        hessian = np.einsum("ikl,ia,ib->kalb", curvatures, design, design).reshape(63, 63)
    else:
        hessian = design.T * (np.exp(scores) if loss == "poisson" else expit(scores) * expit(-scores)) @ design
    penalty = block_diag(*[np.diag([1.0] * 20 + [0.0])] * len(np.atleast_2d(model.coef))) * model.alpha * len(X)
    edf = model.coef.size - np.trace(np.linalg.pinv(hessian + penalty, hermitian=True, rtol=1e-12) @ penalty)
    dispersion = 1.0
    if loss == "poisson":
        dispersion = max(np.square(y - np.exp(scores)).sum() / y.sum() * len(X) / (len(X) - edf - 1), 1.0)
    assert model.alpha * len(X) == pytest.approx(dispersion * edf / np.square(model.coef).sum(), rel=0.03)


@pytest.mark.parametrize("loss", ["mse", "log_loss"])
def test_pure_noise_gets_nearly_constant_predictions(loss):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 150))
    model = schuss.train(X, rng.integers(0, 2, 200), loss=loss)
    assert model.converged
    assert model.decision_function(rng.normal(size=X.shape)).std() < 0.2


def test_exact_and_separable_targets_get_a_positive_alpha():
    X, _ = generate_data("mse", 300, 120)
    exact = schuss.train(X, X[:, 0])
    assert exact.converged
    assert exact.alpha > 0
    assert_allclose(exact.predict(X), X[:, 0], atol=1e-5)
    separable = schuss.train(X[:, :20], X[:, 0] > 0)
    assert separable.converged
    assert (separable.predict(X[:, :20]) == (X[:, 0] > 0)).mean() > 0.98


def test_alpha_does_not_depend_on_the_optimizer_or_on_how_rows_repeat():
    X, y = generate_data("log_loss", 100, 20)
    counts = np.arange(100) % 3 + 1
    expected = schuss.train(X.repeat(counts, axis=0), y.repeat(counts)).alpha
    assert schuss.train(X, y, weight=counts, optimizer="adam", epochs=1).alpha == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("row_count", "options"), [(400, {}), (100, {"l1_ratio": 0.5}), (100, {"loss": "hinge"}), (9, {})]
)
def test_other_fits_keep_the_prior_of_one_row(row_count, options):
    X, y = generate_data("log_loss", row_count, 20)
    assert schuss.train(X, y, **options).alpha == 1 / row_count


def test_house_prices_default_is_as_accurate_as_cross_validation(shared_data):
    table = pd.read_csv(shared_data / "house_prices" / "train.csv")
    predictions = np.zeros((2, len(table)))
    for train, test in KFold(5, shuffle=True, random_state=0).split(table):
        for index, alpha in enumerate(["auto", "cv"]):
            model = schuss.train(table.iloc[train], "SalePrice", alpha=alpha)
            predictions[index, test] = model.predict(table.iloc[test])
    default_error, searched_error = np.linalg.norm(predictions - table["SalePrice"].to_numpy(), axis=1)
    assert default_error <= 1.02 * searched_error
    assert predictions[0].min() > 0


@pytest.mark.parametrize("options", [{}, {"fit_intercept": False}, {"weight": np.arange(60) % 3}])
def test_least_squares_ends_at_the_closed_form_minimizer(options):
    X, y = generate_data("squared_error", 60, 120)
    model = schuss.train(X, y, loss="squared_error", **options)
    assert (model.solver, model.certificate, len(model.history["epoch"])) == ("exact Newton", "duality gap", 1)
    assert compute_relative_gap(model, X, y, loss="squared_error", alpha=model.alpha, **options) < 1e-9
