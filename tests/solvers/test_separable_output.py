"""One-vs-rest fits without a penalty, in which one class is separable from the others."""

import numpy as np
import pytest

import schuss
from benchmarks import sweep
from benchmarks.reference.problems import generate_problem
from benchmarks.reference.standardization import build_standardized_objective


@pytest.fixture(scope="module")
def hinge_problem():
    """Five classes under the hinge loss, and the independent oracle's minimum."""
    problem = generate_problem(12)
    return problem, sweep.compute_reference(problem)[0]


@pytest.mark.parametrize("seed", range(16))
def test_certificate_is_independent_of_rounding_with_separable_class(hinge_problem, seed):
    problem, minimum = hinge_problem
    perturbation = 1 + 1e-15 * np.random.default_rng(seed).normal(size=len(problem.y))
    options = problem.options | {"weight": problem.options["weight"] * perturbation}
    model = schuss.train(problem.X, problem.y, **options)
    assert model.converged
    value = build_standardized_objective(*problem[:3]).compute_value(model.coef, model.intercept)
    assert value / minimum - 1 <= model.gap <= 1e-4
