"""Find the coefficients that have no finite estimate: quasi-complete separation, and levels with only zero counts."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from schuss.backends.block_operator import BlockOperator
from schuss.backends.queries import EvaluationPoint, TargetTransform
from schuss.backends.sampled_hessian import linearize_flat_rows
from schuss.data.blocks import Array
from schuss.errors import format_option
from schuss.formulas.losses import Binomial, CountLoss
from schuss.problem.problem import Problem
from schuss.solvers.default_tolerance import MAX_COEFFICIENTS
from schuss.solvers.newton.cholesky_model import CholeskyModel
from schuss.solvers.newton.local_objective import HessianSampling, LocalObjective, ProblemScaling

MAX_NAMED_COLUMNS = 10

MIN_RELATIVE_EFFECT = 0.1
"""A column belongs to a direction of recession if its standardized step is this fraction of the largest."""


def _can_be_unbounded(problem: Problem) -> bool:
    """Return whether some row's loss only approaches 0, and some coefficient has no penalty."""
    has_zero_counts = isinstance(problem.loss, CountLoss) and problem.targets.min_target == 0
    is_logistic = problem.loss.link == "logit" or isinstance(problem.loss, Binomial)
    return not problem.objective.penalizes_all_features and (is_logistic or has_zero_counts)


def _find_unpenalized_features(problem: Problem) -> Array:
    """Return a mask of the features whose coefficients have no penalty."""
    mask: Array = (problem.penalty.l1 + problem.penalty.l2)[:-1] == 0
    return mask


def find_unbounded_columns(problem: Problem, params: Array, gap: float) -> list[int]:
    """Return the indices of the columns of a direction of recession, from ``params`` at a relative ``gap``."""
    if not _can_be_unbounded(problem):
        return []
    if indicators := _find_pure_indicators(problem):
        return indicators
    if problem.shape[0] * (problem.shape[1] - 1) > MAX_COEFFICIENTS:
        return []
    return _find_recession_columns(problem, params, gap)


def describe_unbounded_columns(problem: Problem, indices: list[int], names: Sequence[str] | None) -> str:
    """Return the stop reason that names the columns ``indices``, by index if there are no ``names``."""
    listing = ", ".join(repr(names[index]) if names else f"column {index}" for index in indices[:MAX_NAMED_COLUMNS])
    if len(indices) > MAX_NAMED_COLUMNS:
        listing += f" and {len(indices) - MAX_NAMED_COLUMNS:,} more"
    cause = "a class never occurs" if problem.loss.is_classification else "the target is always 0"
    if isinstance(problem.loss, Binomial):
        cause += " or always 1"
    remedy = f"give {format_option('alpha')} a positive value"
    if problem.objective.alpha:
        remedy = f"leave those columns out of {format_option('unpenalized')}"
    return f"there is no finite estimate for {listing}, since {cause} in the rows concerned; {remedy}"


def _find_pure_indicators(problem: Problem) -> list[int]:
    """Return the indicator columns whose rows lack a class, or have only zero counts. This holds at any width."""
    nonzero = problem.feature_statistics.summary.nonzero
    is_indicator = (nonzero.weight > 0) & (nonzero.scatter == 0) & ~problem.feature_statistics.has_no_zeros
    is_indicator &= _find_unpenalized_features(problem) & ~problem.penalty.nonsmooth_mask[:-1]
    if not (problem.feature_statistics.is_exact and is_indicator.any()):
        return []
    is_proportion = isinstance(problem.loss, Binomial)
    sums = problem.executor.map_reduce(_sum_rows_by_outcome, problem.objective.target_transform, is_proportion)
    assert sums is not None  # a problem has rows
    is_absent = (sums[:, :-1] == 0) & (sums[:, -1:] > 0)
    indices: list[int] = np.flatnonzero(is_indicator & is_absent.any(axis=0)).tolist()
    return indices


def _sum_rows_by_outcome(
    operator: BlockOperator, target_transform: TargetTransform, is_proportion: bool
) -> Array | None:
    """Return the sum of the rows of each class, or of those with a target above 0 and, for proportions, below 1."""
    target, _, _, rows = operator.transform_targets(target_transform)
    if not len(rows):
        return None
    target = target[rows, None]
    mask = target == operator.xp.arange(target_transform.class_count) if target_transform.class_count else target > 0
    if is_proportion:
        mask = operator.xp.hstack([mask, target < 1])
    return operator.accumulate_rows(rows, mask.astype(float))


def _find_recession_columns(problem: Problem, params: Array, gap: float) -> list[int]:
    """Return the columns of the next Newton step, if most of its decrease comes from rows that it moves without bound.

    Near a finite minimum a step changes no row's curvature. Along a direction of recession every step divides the
    curvature of the separated rows by e, however small the gap is.
    """
    value, min_derivative = _compute_loss_and_min_derivative(problem, params)
    # The loss of a separated row is about its derivative, and is part of the gap.
    if min_derivative > 10 * max(gap, 1e-12) * value:
        return []
    scaling = ProblemScaling(problem)
    objective = LocalObjective(scaling)
    iterate = objective.evaluate_at(scaling.to_local(params))
    assert iterate.point is not None
    sample = scaling.build_sample(iterate.point, HessianSampling(0, None))
    model = CholeskyModel(objective, iterate, sample, scaling.free_columns)
    step = model.solve(0.0)
    direction = step.trial_params - iterate.params
    relaxed_sample = dataclasses.replace(sample, relaxation_step=scaling.transform.to_stored(direction))
    _, remaining_loss, _ = problem.executor.map_reduce(linearize_flat_rows, relaxed_sample)
    if not remaining_loss / problem.total_weight > step.predicted_decrease / 2 > 0:
        return []
    deviations = np.append(np.sqrt(problem.feature_statistics.variance), 0.0)
    effects = np.abs(model.minimize_norm(direction, deviations)).max(axis=0) * deviations
    effects[:-1] *= _find_unpenalized_features(problem)
    indices: list[int] = np.flatnonzero(effects > MIN_RELATIVE_EFFECT * effects.max()).tolist()
    return indices


def _compute_loss_and_min_derivative(problem: Problem, params: Array) -> tuple[float, float]:
    """Return the sum of the weighted losses, and the least weighted absolute derivative of any score."""
    value, minima = problem.executor.map_reduce(
        _evaluate_rows, EvaluationPoint(problem.data_fit, problem.transform.to_stored(params))
    )
    return value, min(minima)


def _evaluate_rows(operator: BlockOperator, point: EvaluationPoint) -> tuple[float, list[float]]:
    """Return a block's summed loss and, in a list that merging concatenates, its least derivative."""
    target, weight, offset, rows = operator.transform_targets(point.data_fit.target_transform)
    if not len(rows):
        return 0.0, []
    scores = operator.compute_scores(rows, point.params)
    if offset is not None:
        scores += offset[rows, None]
    values, derivatives, _ = operator.compute_loss_terms(point.data_fit, rows, scores)
    weights = 1.0 if weight is None else weight[rows, None]
    derivatives = abs(derivatives) * weights
    if not point.data_fit.target_transform.class_count:
        is_at_bound = target[rows] == 0
        if isinstance(point.data_fit.loss, Binomial):
            is_at_bound |= target[rows] == 1
        derivatives = derivatives[is_at_bound]
    return float((values * weights).sum()), [float(derivatives.min())] if derivatives.size else []
