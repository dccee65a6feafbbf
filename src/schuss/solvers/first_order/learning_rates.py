"""``learning_rate="auto"``: a schedule from the squared norms of the rows and the curvature of the loss."""

import math
from typing import NamedTuple

import numpy as np

from schuss.backends import reductions, sampled_hessian
from schuss.backends.queries import DataFit, DiagonalMetric, EvaluationPoint, HessianSample, Subsample, UpdateConfig
from schuss.formulas.losses import KinkedLoss, SquaredError
from schuss.formulas.optimizers import SVRG, AdaGrad
from schuss.formulas.schedules import Constant, InverseDecay, Schedule, SlowDecay
from schuss.problem.problem import Problem

MIN_POWER_SAMPLE_ROWS = 4000
MAX_POWER_ITERATIONS = 20
POWER_ITERATION_TOL = 0.01
EIGENVALUE_SAFETY_FACTOR = 1.1
"""Power iteration approaches the largest eigenvalue from below."""

LOGISTIC_MAX_CURVATURE = 0.25
"""The log loss's bound, which is assumed for a user's loss with the same link."""

MIN_HALVING_STEPS = 30
"""A decaying rate halves after one epoch, or after this many updates if an epoch has fewer."""

ADAGRAD_DECAY_FACTOR = 0.1
"""AdaGrad's steps shrink by themselves, though too slowly to average out noise, so it decays at this fraction."""

ADAPTIVE_STEP_FRACTION = 0.1
"""The fraction of the expected change in the scores that one step of an adaptive optimizer makes."""


class SquaredNorms(NamedTuple):
    """The mean and the maximum over the rows of weight times squared norm, including the intercept's column."""

    mean: float
    maximum: float


def _build_metric(config: UpdateConfig) -> DiagonalMetric:
    """Return the norm of the rows as the optimizer sees them."""
    precision = np.square(config.inverse_scale[:-1])
    return DiagonalMetric(config.center[:-1], precision, dense_mask=np.zeros(len(precision), bool))


def _compute_squared_norms(problem: Problem, config: UpdateConfig) -> SquaredNorms:
    """Summarize the standardized rows in one pass. Rows that are all 0 give norms of 1."""
    norms = problem.executor.map_reduce(
        reductions.summarize_squared_norms,
        config.data_fit.target_transform,
        _build_metric(config),
        float(config.inverse_scale[-1]),
    )
    if not math.isfinite(norms.total):
        problem.check_rows()
    return SquaredNorms(norms.total / problem.total_weight or 1.0, norms.maximum or 1.0)


def _estimate_max_curvature(problem: Problem) -> float:
    """Return a bound on the loss's second derivative between the initial model and the minimum."""
    loss = problem.data_fit.loss
    if loss.max_curvature is not None:
        return loss.max_curvature
    if loss.link == "logit":
        return LOGISTIC_MAX_CURVATURE
    initial_curvature = problem.initial_model.max_curvature
    if loss.link != "log" or not loss.is_built_in():
        return initial_curvature
    # Under a log link the curvature grows with the score, which the largest target bounds.
    max_target = max(problem.targets.max_target, 1e-300)
    return max(initial_curvature, loss.curvature(math.log(max_target), max_target))


def _compute_penalty_curvature(config: UpdateConfig) -> float:
    """Return the largest second derivative of the penalty with respect to a standardized parameter."""
    return float((config.penalty.l2 * config.inverse_scale**2).max())


def _estimate_largest_eigenvalue(problem: Problem, config: UpdateConfig) -> float:
    """Return the largest eigenvalue of the mean outer product of the standardized rows, by power iteration."""
    # The Hessian of half the squared error is that matrix, whatever the targets.
    data_fit = DataFit(SquaredError(), config.data_fit.target_transform._replace(class_count=0))
    fraction = max(MIN_POWER_SAMPLE_ROWS, 4 * config.batch_size) / problem.row_count
    subsample = Subsample(seed=0, fraction=fraction) if fraction < 0.5 else None
    point = EvaluationPoint(data_fit, np.zeros((1, len(config.inverse_scale))), subsample)
    sample = HessianSample(point, _build_metric(config), seed=0, fraction=None)
    transform = problem.transform
    vector = 1 + np.random.default_rng(0).standard_normal(point.params.shape)
    eigenvalue = 0.0
    for _ in range(MAX_POWER_ITERATIONS):
        vector /= np.linalg.norm(vector) or 1.0
        direction = transform.to_stored(transform.from_standardized(vector))
        product = problem.executor.map_reduce(sampled_hessian.multiply_hessian, sample, direction)
        vector = transform.gradient_to_standardized(transform.gradient_from_stored(product / problem.total_weight))
        previous_eigenvalue = eigenvalue
        eigenvalue = float(np.linalg.norm(vector))
        if eigenvalue <= (1 + POWER_ITERATION_TOL) * previous_eigenvalue:
            break
    return EIGENVALUE_SAFETY_FACTOR * eigenvalue


def round_rate(rate: float) -> float:
    """Round ``rate`` to two significant digits, so that a user can read it and pass it again to repeat the run."""
    return float(f"{rate:.1e}")


def _compute_adaptive_rate(problem: Problem, config: UpdateConfig) -> float:
    """Return the rate of an optimizer that normalizes its gradient, so that the rate is a distance."""
    mean_squared_norm = _compute_squared_norms(problem, config).mean
    score_distance = 1.0
    if problem.loss.link == "identity":
        # These scores have the target's units. This is the distance to the minimum of a parabola of that height.
        initial_loss = problem.evaluate_null_model(np.zeros(problem.data_fit.output_count)).loss
        score_distance = math.sqrt(2 * initial_loss / _estimate_max_curvature(problem)) or 1.0
    return ADAPTIVE_STEP_FRACTION * score_distance / math.sqrt(mean_squared_norm)


def _compute_gradient_rate(problem: Problem, config: UpdateConfig) -> float:
    """Return 1 over the expected smoothness of a batch (Gazagnadou, Gower and Salmon, 2019).

    That interpolates between the largest squared norm of a row, at a batch size of 1, and the largest eigenvalue of
    the Hessian, at a full batch.
    """
    row_count = problem.row_count
    batch_size = config.batch_size
    row_norm_weight = (row_count - batch_size) / (batch_size * max(row_count - 1, 1))
    smoothness = row_norm_weight * _compute_squared_norms(problem, config).maximum
    if row_norm_weight < 1:
        smoothness += (1 - row_norm_weight) * _estimate_largest_eigenvalue(problem, config)
    return 1 / (_estimate_max_curvature(problem) * (smoothness or 1.0) + _compute_penalty_curvature(config))


def select_schedule(problem: Problem, config: UpdateConfig) -> Schedule:
    """Return the largest stable rate, which decays if the gradients are noisy.

    ``config`` must have the center and scale of ``problem.transform``.
    """
    optimizer = config.optimizer
    compute_rate = _compute_adaptive_rate if optimizer.adaptive else _compute_gradient_rate
    rate = round_rate(compute_rate(problem, config) * optimizer.caution())
    has_exact_gradient = config.batch_size == problem.row_count or isinstance(optimizer, SVRG)
    is_adagrad = isinstance(optimizer, AdaGrad)
    # At a constant rate, subgradient steps and most normalized steps never shrink near the minimum.
    if has_exact_gradient and not isinstance(problem.loss, KinkedLoss) and (is_adagrad or not optimizer.adaptive):
        return Constant(rate)
    halving_steps = max(problem.row_count / config.batch_size, MIN_HALVING_STEPS)
    return InverseDecay(rate, gamma=round_rate((ADAGRAD_DECAY_FACTOR if is_adagrad else 1) / halving_steps))


def select_update_schedule(problem: Problem, config: UpdateConfig) -> Schedule:
    """Return the rates for SGD on new rows, when the step count includes all earlier rows.

    They decay like `online_kernel.compute_online_rate`, under a ceiling at which no step overshoots its row.
    """
    norms = _compute_squared_norms(problem, config)
    curvature = _estimate_max_curvature(problem)
    ceiling = 1 / (curvature * norms.maximum + _compute_penalty_curvature(config))
    return SlowDecay(1 / (curvature * norms.mean), gamma=4 / norms.mean, ceiling=ceiling)
