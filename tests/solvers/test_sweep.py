"""A seeded part of the sweep (`python -m benchmarks sweep` runs it all), and checks of its reference solver."""

import numpy as np
import pytest
from sklearn import linear_model, svm

from benchmarks import sweep
from benchmarks.reference.objective import Objective
from benchmarks.reference.oracle import minimize_objective
from benchmarks.reference.problems import generate_problem


@pytest.mark.parametrize("seed", range(60))
def test_generated_problem_converges_with_a_true_gap(seed):
    problem = generate_problem(seed)
    outcome = sweep.check_fit(problem, *sweep.compute_reference(problem))
    assert outcome["Verdict"] in sweep.CORRECT_VERDICTS, f"{outcome} on {sweep.describe_problem(problem)}"


ROW_COUNT = 200
ALPHA = 0.01
C = 1 / (ROW_COUNT * ALPHA)
EXACT = {"tol": 1e-10, "max_iter": 100_000}
NO_INTERCEPT = {"fit_intercept": False}  # liblinear would penalize it


@pytest.mark.parametrize(
    ("target", "options", "reference"),
    [
        ("classification", {"loss": "log_loss"}, linear_model.LogisticRegression(C=C, solver="newton-cg", **EXACT)),
        (
            "classification",
            {"loss": "hinge", **NO_INTERCEPT},
            svm.LinearSVC(C=C, loss="hinge", **NO_INTERCEPT, **EXACT),
        ),
        ("classification", {"loss": "squared_hinge", **NO_INTERCEPT}, svm.LinearSVC(C=C, **NO_INTERCEPT, **EXACT)),
        ("regression", {"loss": "squared_error", "l1_ratio": 0.5}, linear_model.ElasticNet(ALPHA, **EXACT)),
        ("regression", {"loss": "quantile", "l1_ratio": 1}, linear_model.QuantileRegressor(alpha=ALPHA)),
        ("regression", {"loss": "epsilon_insensitive"}, svm.SVR(kernel="linear", C=C, tol=1e-8)),
        ("regression", {"loss": "poisson"}, linear_model.PoissonRegressor(alpha=ALPHA, **EXACT)),
        ("regression", {"loss": "gamma"}, linear_model.GammaRegressor(alpha=ALPHA, **EXACT)),
        ("regression", {"loss": "tweedie"}, linear_model.TweedieRegressor(alpha=ALPHA, power=1.5, **EXACT)),
    ],
)
def test_oracle_minimum_matches_sklearn(target, options, reference):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(ROW_COUNT, 4))
    scores = X[:, :3] + rng.normal(size=(ROW_COUNT, 3))
    y = scores.argmax(axis=1) if target == "classification" else np.exp(scores[:, 0] / 2)
    objective = Objective(X, y, alpha=ALPHA, **options)
    reference.fit(X, y)
    expected = objective(reference.coef_, reference.intercept_)
    assert objective(*minimize_objective(objective)) == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize(
    ("y", "expected"), [([0, 0, 1, 1], True), ([0, 1, 0, 1], False), ([0, 1, 0, 2], True), ([1, 0, 0, 1], False)]
)
def test_separability_check_matches_known_cases(y, expected):
    assert sweep.is_separable(Objective(np.arange(4.0)[:, None], np.array(y))) == expected
