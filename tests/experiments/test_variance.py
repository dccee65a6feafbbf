"""`gradient_variance`, against the gradients of all possible batches."""

import itertools

import numpy as np
import pytest
from scipy import sparse
from scipy.special import softmax

import schuss

RNG = np.random.default_rng(0)
X = RNG.normal(size=(9, 2)) * [1, 3] + [0, 2]
Y = X @ [1, -0.5] + RNG.normal(size=9)
WEIGHT = RNG.random(9) + 0.5
LABELS = np.arange(9) % 3
COEF = RNG.normal(size=(3, 2))


def append_ones(columns):
    return np.c_[columns, np.ones(9)]


def standardize_columns(values):
    return (values - values.mean(axis=0)) / values.std(axis=0)


CASES = {
    "standardized": (X, Y, {}, -2 * standardize_columns(Y)[:, None] * append_ones(standardize_columns(X))),
    "sparse": (sparse.csr_array(X), Y, {}, -2 * standardize_columns(Y)[:, None] * append_ones(standardize_columns(X))),
    "weighted": (
        X,
        Y,
        {"standardize": False, "weight": WEIGHT, "initial": ([1, 2], 3), "alpha": 5},
        (2 * WEIGHT / WEIGHT.mean() * (X @ [1, 2] + 3 - Y))[:, None] * append_ones(X),
    ),
    "no intercept": (X, Y, {"standardize": False, "fit_intercept": False}, -2 * Y[:, None] * X),
    "softmax": (
        X,
        LABELS,
        {"standardize": False, "loss": "log_loss", "initial": (COEF, 0)},
        np.einsum("ik,ij->ikj", softmax(X @ COEF.T, axis=1) - np.eye(3)[LABELS], append_ones(X)).reshape(9, -1),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_measured_and_exact_variance_match_enumeration_of_batches(case):
    data, target, options, gradients = CASES[case]
    table = schuss.gradient_variance(data, target, batch_sizes=[1, 2, 5, "all"], samples=800, **options).table
    assert table["batch_size"].tolist() == [1, 2, 5, 9]
    for index, batch_size in enumerate((1, 2, 5)):
        means = np.array(list(itertools.combinations(gradients, batch_size))).mean(axis=1)
        squared_errors = np.square(means - gradients.mean(axis=0)).sum(axis=1)
        assert table["expected"][index] == pytest.approx(squared_errors.mean())
        assert table["variance"][index] == pytest.approx(squared_errors.mean(), abs=4 * squared_errors.std() / 800**0.5)
    assert table["variance"][-1] == table["expected"][-1] == 0


def test_default_batch_sizes_span_one_to_all_rows(command, houses):
    lines = command("variance", houses, "--target", "price", "--samples", "20").stdout.splitlines()
    assert [int(line.split()[0]) for line in lines[3:13]] == [1, 2, 4, 8, 16, 32, 64, 128, 256, 500]


@pytest.mark.parametrize("options", [{"batch_sizes": [0]}, {"batch_sizes": []}, {"samples": 1}, {"epochs": 3}])
def test_invalid_options_raise(options):
    with pytest.raises(schuss.OptionError):
        schuss.gradient_variance(X, Y, **options)
