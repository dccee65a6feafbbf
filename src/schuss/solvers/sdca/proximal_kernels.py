"""The CPU kernels of proximal-point SDCA. The module `proximal_sdca` defines the update and the duality gap."""

from typing import NamedTuple

import numpy as np

from schuss.backends.cpu.compilation import lazy_kernel, register_inline
from schuss.backends.cpu.intrinsics import prefetch_items
from schuss.backends.cpu.loss_kernels import TargetVectors
from schuss.backends.cpu.row_access import KernelMatrix, add_row, add_scaled_row, dot_row, get_entry, get_entry_range
from schuss.backends.cpu.tiles import PREFETCH_DISTANCE, prefetch_ahead
from schuss.data.blocks import Array
from schuss.formulas.penalty import soft_threshold

ACTIVE_DISTANCE_FACTOR = 0.5
"""A row stays active after a sweep if its score is within this many typical distances of a non-smooth point."""

MIN_DUAL_CURVATURE = 1e-300

REGRESSION = -1
"""The ``positive_class`` of an output that is not a class."""

# The fields of `KinkedLoss.valley`.
CENTER, RADIUS, LEFT_DERIVATIVE, RIGHT_DERIVATIVE = range(4)

# The entries of `Subproblem.scalars`.
DUAL_SUM, ZERO_ROW_SCORE = range(2)

# The sums of `gap_kernel`.
GAP_SUM_COUNT = 5
LOSS_SUM, GAP_SUM, RESIDUAL_SUM, DUAL_ABS_SUM, DUAL_SQUARE_SUM = range(GAP_SUM_COUNT)

register_inline(soft_threshold)


class OutputLoss(NamedTuple):
    """One output's loss on every row, and its dual variables."""

    targets: TargetVectors
    valleys: Array
    """Of shape (2, 4): the `KinkedLoss.valley` of the other classes, and of ``positive_class``.

    For regression both are that of a target of 0.
    """
    positive_class: int
    dual_coef: Array


class Subproblem(NamedTuple):
    """One output's proximal subproblem. Unless noted, an array has an entry for each parameter.

    Adding ``d`` to the dual variable of a row ``x`` adds ``d * (center_steps - step_sizes * x)`` to the parameters. So
    that a sparse row costs only its stored entries, the parameters are ``coef + scalars[DUAL_SUM] * center_steps``.
    """

    coef: Array
    scalars: Array
    """The `DUAL_SUM` of the changes since the proximal center last moved, and the `ZERO_ROW_SCORE` under ``coef``."""
    step_sizes: Array
    center_steps: Array
    feature_center: Array
    """Of shape (feature_count,)."""
    zero_row_curvature: float
    """The dual curvature of a row of zeros."""
    is_uniform: bool
    """Whether all features have one step size and a center of 0."""
    prox_center: Array
    prox_gains: Array
    """The fraction of a move of ``prox_center`` by which the parameters move."""
    gap_weights: Array
    """The contribution of the square of that move to the duality gap."""
    l1_shifts: Array
    """What soft-thresholding subtracted from each parameter when the proximal center last moved."""
    l1_thresholds: Array


class SweepResult(NamedTuple):
    """The outcome of a sweep. The sums are over the rows whose dual variables changed, before their updates."""

    active_count: int
    changed_count: int
    distance_sum: float
    gap_sum: float


@register_inline
def _get_valley(loss: OutputLoss, row: int) -> tuple[float, float, float, float]:
    """Return a row's `KinkedLoss.valley`, with its offset and weight applied."""
    target, weight, offset = loss.targets
    row_weight = weight[row] if len(weight) else 1.0
    side = np.uintp(target[row] == loss.positive_class)
    center = loss.valleys[side, CENTER] + (target[row] if loss.positive_class <= REGRESSION else 0.0)
    return (
        center - (offset[row] if len(offset) else 0.0),
        loss.valleys[side, RADIUS],
        row_weight * loss.valleys[side, LEFT_DERIVATIVE],
        row_weight * loss.valleys[side, RIGHT_DERIVATIVE],
    )


@register_inline
def _compute_loss_and_gap(
    residual: float, radius: float, left: float, right: float, dual_coef: float
) -> tuple[float, float]:
    """Return the loss at ``residual``, and its Fenchel-Young gap: its height above the minorant of ``dual_coef``."""
    loss = max(left * (residual + radius), right * (residual - radius), 0.0)
    return loss, loss - dual_coef * residual + radius * abs(dual_coef)


@register_inline
def _compute_derivative(residual: float, radius: float, left: float, right: float) -> float:
    return left * (residual < -radius) + right * (residual > radius)


@register_inline
def sweep_rows(
    X: KernelMatrix,
    loss: OutputLoss,
    subproblem: Subproblem,
    step_factor: float,
    typical_distance: float,
    order: Array,
    coef: Array,
    scalars: Array,
) -> tuple[int, int, float, float]:
    """Maximize the dual in each row of ``order``, and move the rows that stay active to its front.

    ``coef`` and ``scalars`` are those of ``subproblem``, or a thread's copies. They move ``step_factor`` times as far
    as the dual variables imply.
    """
    step_sizes = subproblem.step_sizes
    uniform_step_size = step_sizes[0]
    dual_sum = scalars[DUAL_SUM]
    zero_row_score = scalars[ZERO_ROW_SCORE]
    active_count = 0
    changed_count = 0
    distance_sum = 0.0
    gap_sum = 0.0
    for position in range(len(order)):
        prefetch_ahead(X, loss.targets, order, position, position + 1)
        prefetch_items(loss.dual_coef, order[min(position + PREFETCH_DISTANCE, len(order) - 1)], 1, False)

        row = order[position]
        score = zero_row_score
        squared_norm = subproblem.zero_row_curvature
        center_product = 0.0
        for entry in get_entry_range(X, row):
            column, value = get_entry(X, row, entry)
            score += value * coef[column]
            squared_norm += value * value * (uniform_step_size if subproblem.is_uniform else step_sizes[column])
            center_product += 0.0 if subproblem.is_uniform else value * subproblem.center_steps[column]
        center, radius, left, right = _get_valley(loss, row)
        residual = score + dual_sum * (center_product - subproblem.zero_row_curvature) - center
        dual_coef = loss.dual_coef[row]
        _, gap = _compute_loss_and_gap(residual, radius, left, right, dual_coef)
        distance = abs(abs(residual) - radius)

        is_changed = dual_coef != _compute_derivative(residual, radius, left, right)
        if is_changed:
            dual_curvature = step_factor * max(squared_norm - 2 * center_product, MIN_DUAL_CURVATURE)
            free_residual = residual + dual_coef * dual_curvature  # the residual if the dual variable were 0
            excess = free_residual - min(max(free_residual, -radius), radius)
            loss.dual_coef[row] = min(max(excess / dual_curvature, left), right)
            change = step_factor * (loss.dual_coef[row] - dual_coef)
            if subproblem.is_uniform:
                add_row(X, row, -change * uniform_step_size, coef)
            else:
                add_scaled_row(X, row, -change, step_sizes, coef)
            dual_sum += change
            zero_row_score += change * center_product
            changed_count += 1
            distance_sum += distance
            gap_sum += gap

        # Swapping unconditionally avoids a branch that cannot be predicted.
        order[position] = order[active_count]
        order[active_count] = row
        active_count += is_changed | (distance < ACTIVE_DISTANCE_FACTOR * typical_distance)
    scalars[DUAL_SUM] = dual_sum
    scalars[ZERO_ROW_SCORE] = zero_row_score
    return active_count, changed_count, distance_sum, gap_sum


sweep_kernel = lazy_kernel(sweep_rows)


@register_inline
def move_prox_center(subproblem: Subproblem) -> float:
    """Soft-threshold the parameters anew, and make them the proximal center. Return that move's term of the gap."""
    coef = subproblem.coef
    dual_sum = subproblem.scalars[DUAL_SUM]
    gap = 0.0
    for j in range(len(coef)):
        unthresholded = coef[j] + dual_sum * subproblem.center_steps[j] + subproblem.l1_shifts[j]
        threshold = subproblem.l1_thresholds[j]
        subproblem.l1_shifts[j] = min(max(unthresholded, -threshold), threshold)
        param = soft_threshold(unthresholded, threshold)
        move = param - subproblem.prox_center[j]
        subproblem.prox_center[j] = param
        coef[j] = param + subproblem.prox_gains[j] * move
        gap += subproblem.gap_weights[j] * move * move
    center_score = 0.0
    for j in range(len(subproblem.feature_center)):
        center_score += subproblem.feature_center[j] * coef[j]
    subproblem.scalars[DUAL_SUM] = 0.0
    subproblem.scalars[ZERO_ROW_SCORE] = coef[-1] - center_score
    return gap


@lazy_kernel
def balance_kernel(loss: OutputLoss, order: Array) -> None:
    """Make the dual variables sum to 0, by changing those of the first rows in ``order`` within their bounds."""
    dual_coef = loss.dual_coef
    excess = 0.0
    for row in range(len(dual_coef)):
        excess += dual_coef[row]
    for row in order:
        _, _, left, right = _get_valley(loss, row)
        balanced = dual_coef[row] - excess
        dual_coef[row] = min(max(balanced, left), right)
        if dual_coef[row] == balanced:
            break
        excess = dual_coef[row] - balanced


@lazy_kernel
def gap_kernel(
    X: KernelMatrix,
    targets: TargetVectors,
    rows: Array,
    first_row: int,
    valleys: Array,
    positive_classes: Array,
    outputs: Array,
    params: Array,
    dual_coef: Array,
    distances: Array,
    gradient: Array,
    sums: Array,
) -> None:
    """For each of ``outputs``, add ``dual_coef * x`` to ``gradient``, add to the ``sums``, and store ``distances``.

    ``params``, ``gradient`` and ``sums`` have a row for each of ``outputs``. ``dual_coef`` and ``distances`` are those
    of `ProximalSDCAState`, in which the rows of ``X`` start at ``first_row``.
    """
    for row in rows:
        for i in range(len(outputs)):
            k = outputs[i]
            output_loss = OutputLoss(targets, valleys, positive_classes[k], dual_coef[k])
            center, radius, left, right = _get_valley(output_loss, row)
            residual = dot_row(X, row, params[i]) + params[i, -1] - center
            row_coef = dual_coef[k, first_row + row]
            loss, gap = _compute_loss_and_gap(residual, radius, left, right, row_coef)
            sums[i, LOSS_SUM] += loss + 0 * residual  # NaN for an infinite score, whose loss may be finite
            sums[i, GAP_SUM] += gap
            sums[i, RESIDUAL_SUM] += abs(residual) * (right - left)
            sums[i, DUAL_ABS_SUM] += abs(row_coef)
            sums[i, DUAL_SQUARE_SUM] += row_coef * row_coef
            is_optimal = row_coef == _compute_derivative(residual, radius, left, right)
            distances[k, first_row + row] = abs(abs(residual) - radius) * is_optimal
            if row_coef != 0:
                add_row(X, row, row_coef, gradient[i])
                gradient[i, -1] += row_coef
