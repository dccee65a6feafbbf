"""Fits against reference values: hand-computed SGD steps, a worked example, and NIST's certified coefficients."""

import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import schuss

PLAIN_SGD_OPTIONS = {
    "loss": "mse",
    "learning_rate": 0.1,
    "batch_size": 1,
    "shuffle": False,
    "standardize": False,
    "alpha": 0,
}
EXPECTED_ITERATES = [(0.4, 0.4), (1.12, 0.76), (1.144, 0.784), (1.1152, 0.7696)]
FEATURES = ["LotArea", "OverallQual", "YearBuilt"]


def test_updates_match_the_exact_iterates():
    model = schuss.train([[1]], [2], epochs=1, **PLAIN_SGD_OPTIONS)
    iterates = [(*model.coef, model.intercept)]
    for x, y in [(2, 3), (1, 2), (2, 3)]:
        model.update([[x]], [y])
        iterates.append((*model.coef, model.intercept))
    assert_allclose(iterates, EXPECTED_ITERATES, rtol=0, atol=1e-12)


def test_epochs_match_the_exact_iterates():
    model = schuss.train([[1], [2]], [2, 3], optimizer="sgd", epochs=2, **PLAIN_SGD_OPTIONS)
    assert_allclose([*model.coef, model.intercept], EXPECTED_ITERATES[-1], rtol=0, atol=1e-12)
    assert_allclose(model.history["loss"], [(2**2 + 1.8**2) / 2, (0.12**2 + 0.072**2) / 2], rtol=1e-12)


@pytest.fixture(scope="module")
def prices(shared_data):
    table = pd.read_csv(shared_data / "house_prices" / "train.csv")
    return table[FEATURES].to_numpy(float), table["SalePrice"].to_numpy(float)


@pytest.mark.parametrize(
    ("options", "coef", "error"),
    [
        ({}, [0.187689539, 0.703974422, 0.117326361], 0.3322989062),
        (
            {"optimizer": "gd", "learning_rate": 1e-3, "epochs": 500},
            [0.145545198, 0.433730061, 0.222488602],
            0.3879198930,
        ),
    ],
)
def test_house_prices_in_standard_units(prices, options, coef, error):
    X, y = prices
    model = schuss.train(X, y, **options)
    assert_allclose([*model.coef * X.std(axis=0) / y.std(), model.objective], [*coef, error], rtol=0, atol=1e-8)


def test_house_prices_in_original_units(prices):
    model = schuss.train(*prices)
    assert_allclose([*model.coef, model.intercept], [1.49385142, 40437.9101, 308.602768, -689771.639], rtol=1e-8)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_minibatch_fit_of_house_prices_approaches_the_optimum(prices, optimizer):
    model = schuss.train(*prices, optimizer=optimizer, learning_rate=1e-3, batch_size=64, epochs=500)
    assert model.objective == pytest.approx(0.3322989062, rel=1e-4)


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize(
    ("name", "degree"), [("Norris", 1), ("NoInt1", 1), ("Pontius", 2), ("Wampler1", 5), ("Longley", 1)]
)
def test_nist_certified_coefficients(shared_data, name, degree, standardize):
    lines = (shared_data / "nist_strd" / f"{name}.dat").read_text().splitlines()
    certified = [float(line.split()[1]) for line in lines[:60] if re.match(r"\s*B\d+\s+-?\d", line)]
    rows = np.loadtxt(lines[60:])
    fit_intercept = name != "NoInt1"
    X = np.hstack([rows[:, 1:] ** power for power in range(1, degree + 1)])
    model = schuss.train(X, rows[:, 0], alpha=0, fit_intercept=fit_intercept, standardize=standardize)
    assert model.converged
    assert_allclose([model.intercept] * fit_intercept + list(model.coef), certified, rtol=1e-6)
