"""Keep extreme targets from dominating the objective of a loss with linear tails.

Such a loss has the same derivative however far a target lies beyond the prediction. Clipping those targets therefore
lowers the objective by a constant and preserves its minimizer, so that a relative ``tol``, the standardization and
float64 all resolve the other rows again.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from schuss.backends.block_operator import BlockOperator
from schuss.backends.queries import TargetTransform
from schuss.data.blocks import Array
from schuss.formulas.links import apply_target_function
from schuss.problem.problem import Problem

INITIAL_RADIUS = 100
"""The first clipping range extends this many robust standard deviations from the median."""

RADIUS_GROWTH = 30


def clip_outliers(
    problem: Problem, build_clipped: Callable[[tuple[float, float]], Problem], solve: Callable[[Problem], Array]
) -> Problem:
    """Return an equivalent problem whose extreme targets are clipped, or ``problem`` if there are none.

    ``build_clipped`` returns the problem for a clipping range. An extreme feature may explain an extreme target, so
    ``solve`` fits each candidate, and the range grows until no clipped row is predicted beyond half of its radius.
    """
    median, scale, minimum, maximum = problem.target_dispersion
    epsilon = getattr(problem.loss, "epsilon", 0.0) * problem.objective.target_transform.unit
    radius = INITIAL_RADIUS * scale + 2 * epsilon
    max_distance = max(maximum - median, median - minimum)
    while scale > 0 and radius < max_distance:
        clipped = build_clipped((median - radius, median + radius))
        coef, intercept = clipped.transform.to_user_units(solve(clipped))
        params = np.column_stack([coef, intercept - median])
        target_transform = clipped.objective.target_transform
        if not problem.executor.map_reduce(_count_explained_rows, target_transform, params, radius / 2):
            return clipped
        radius *= RADIUS_GROWTH
    return problem


def replace_clip_range(problem: Problem, clip_range: tuple[float, float] | None) -> Problem:
    """Return the problem with another ``clip_range``, and the same standardization."""
    target_transform = problem.objective.target_transform._replace(clip_range=clip_range)
    objective = dataclasses.replace(problem.objective, target_transform=target_transform)
    return Problem(problem.executor, problem.loss, objective, problem.targets).with_rows(target_transform.holdouts)


def _count_explained_rows(
    operator: BlockOperator, target_transform: TargetTransform, params: Array, threshold: float
) -> int:
    """Return the number of clipped rows whose score exceeds ``threshold`` in the direction of their target."""
    block = operator.block
    assert target_transform.clip_range is not None
    assert block.target is not None
    row_indices = operator.transform_targets(target_transform).rows
    if not len(row_indices):
        return 0
    target = apply_target_function(block.target, target_transform.function)
    residuals = (target if block.offset is None else target - block.offset)[row_indices]
    scores = operator.compute_scores(row_indices, params)[:, 0]
    low, high = target_transform.clip_range
    is_explained = ((residuals > high) & (scores > threshold)) | ((residuals < low) & (scores < -threshold))
    return int(is_explained.sum())
