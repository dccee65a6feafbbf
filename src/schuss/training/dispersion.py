"""Estimate the dispersion of the negative binomial loss by maximum likelihood, alternating with the coefficients.

The two are orthogonal parameters, so a few alternations reach the joint maximum.

References
----------
J. F. Lawless. Negative binomial and mixed Poisson regression. Canadian Journal of Statistics 15(3), 209-225, 1987.
"""

import math

import numpy as np

from schuss.backends.block_operator import BlockOperator
from schuss.backends.queries import EvaluationPoint
from schuss.data.blocks import Array
from schuss.formulas.losses import NegativeBinomial
from schuss.options import Settings
from schuss.problem.problem import Problem
from schuss.solvers.selection import approximate_solution

MIN_EXCESS_VARIANCE = 1e-6
"""The dispersion times the mean count, or times 1 if that is larger, is at least this: practically a Poisson model."""

MAX_DISPERSION = 1e6
MAX_LOG_STEP = 2.0
MAX_NEWTON_STEPS = 40
MAX_ALTERNATIONS = 20

LOG_TOL = 1e-4
"""Both loops end after changing the logarithm of the dispersion by less than this. Each change far exceeds the next."""

COEFFICIENT_TOL = 1e-8


def should_estimate_dispersion(settings: Settings) -> bool:
    """Return whether ``settings`` name the negative binomial loss and leave its ``dispersion`` to the data."""
    return bool(settings.loss == NegativeBinomial.name and settings.dispersion is None)


def fit_dispersion(problem: Problem, params: Array, seed: int) -> tuple[Problem, Array]:
    """Return ``problem`` at the estimated dispersion, and approximately its minimizer. ``params`` is the start."""
    for _ in range(MAX_ALTERNATIONS):
        assert isinstance(problem.loss, NegativeBinomial)
        previous = problem.loss.dispersion
        params = approximate_solution(problem, params, COEFFICIENT_TOL, seed)
        dispersion = estimate_dispersion(problem, params)
        problem = problem.with_loss(NegativeBinomial(dispersion))
        if abs(math.log(dispersion / previous)) <= LOG_TOL:
            break
    return problem, params


def estimate_dispersion(problem: Problem, params: Array) -> float:
    """Return the dispersion of greatest likelihood at the centered ``params``, by a bracketed Newton's method."""
    assert isinstance(problem.loss, NegativeBinomial)
    point = EvaluationPoint(problem.data_fit, problem.transform.to_stored(params))
    low = math.log(MIN_EXCESS_VARIANCE / max(problem.targets.moments.mean, 1.0))
    high = math.log(MAX_DISPERSION)
    if problem.executor.map_reduce(_sum_excess_variance, point) <= 0:
        return math.exp(low)
    current = min(max(math.log(problem.loss.dispersion), low), high)
    for _ in range(MAX_NEWTON_STEPS):
        derivative, second_derivative = problem.executor.map_reduce(_sum_derivatives, point, math.exp(-current))
        low, high = (current, high) if derivative > 0 else (low, current)
        length = min(abs(derivative / second_derivative), MAX_LOG_STEP) if second_derivative < 0 else MAX_LOG_STEP
        step = math.copysign(length, derivative)
        if not low <= current + step <= high:
            step = (low + high) / 2 - current
        current += step
        if abs(step) <= LOG_TOL:
            break
    return math.exp(current)


def _compute_means(operator: BlockOperator, point: EvaluationPoint) -> tuple[Array, Array, Array]:
    """Return the counts, their fitted means and their weights, on the host."""

    def compute_vectors() -> tuple[Array, Array, Array]:
        target, weight, offset, rows = operator.transform_targets(point.data_fit.target_transform)
        if not len(rows):
            return np.zeros(0), np.zeros(0), np.zeros(0)
        scores = operator.compute_scores(rows, point.params)[:, 0]
        means = np.exp(operator.to_host(scores if offset is None else scores + offset[rows]))
        weights = np.ones(len(rows)) if weight is None else operator.to_host(weight[rows])
        return operator.to_host(target[rows]), means, weights

    return operator.get_or_compute("fitted means", point.cache_key, compute_vectors)


def _sum_excess_variance(operator: BlockOperator, point: EvaluationPoint) -> float:
    """Return twice the log likelihood's derivative at a dispersion of 0."""
    counts, means, weights = _compute_means(operator, point)
    return float(weights @ (np.square(counts - means) - counts))


def _sum_derivatives(operator: BlockOperator, point: EvaluationPoint, shape: float) -> tuple[float, float]:
    """Return the log likelihood's first two derivatives in the logarithm of the dispersion, which is ``1 / shape``."""
    from scipy.special import digamma, zeta

    counts, means, weights = _compute_means(operator, point)
    # The special functions are slow, and most counts repeat.
    distinct_counts, codes = np.unique(counts, return_inverse=True)
    count_weights = np.bincount(codes, weights)
    residuals = (means - counts) / (means + shape)
    first = count_weights @ (digamma(distinct_counts + shape) - digamma(shape))
    first += weights @ (residuals - np.log1p(means / shape))
    second = count_weights @ (zeta(2, distinct_counts + shape) - zeta(2, shape))
    second += weights @ ((means / shape - residuals) / (means + shape))
    return float(-shape * first), float(shape * first + shape * shape * second)
