"""The CPU kernel of SDCA. The module `sdca` defines the minorants, the dual curvature and the update."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from schuss.backends.cpu.compilation import compile_kernel, lazy_kernel, register_inline
from schuss.backends.cpu.intrinsics import prefetch_items
from schuss.backends.cpu.loss_kernels import LossBuffers, LossCallback, TargetVectors, apply_loss
from schuss.backends.cpu.row_access import KernelMatrix, get_entry, get_entry_range, make_entry_loop
from schuss.backends.cpu.tile_products import add_sparse_outputs, dot_sparse_outputs
from schuss.backends.cpu.tiles import PREFETCH_DISTANCE, prefetch_ahead
from schuss.data.blocks import Array

# The two numbers of a minorant: its slope, and its value at a score of 0.
DUAL_COEF, HEIGHT = range(2)

# The two rows of the loss buffers: the tangents at the predicted score after the step, and at the current score.
PREDICTED, CURRENT = range(2)

MAX_ROW_UPDATES = 3
MIN_REPEAT_SCORE_CHANGE = 0.5
"""A row's update is repeated while it changes a score by this much, up to `MAX_ROW_UPDATES` times in all."""


class Workspace(NamedTuple):
    """The working arrays of one thread."""

    scores: Array
    dual_changes: Array
    """This and ``scores`` have an entry for each output."""
    changed_rows: Array
    """Receives the rows whose dual variables changed."""


class SweepResult(NamedTuple):
    """Weighted sums over the rows, each taken just before that row's update."""

    loss_sum: float
    gap_sum: float
    """The sum of the losses minus their minorants."""
    changed_count: int


@register_inline
def _maximize_dual(
    buffers: LossBuffers, tangent: int, minorant: Array, scores: Array, dual_curvature: float, start: int, stop: int
) -> tuple[float, float]:
    """Return the best fraction ``t`` toward a ``tangent`` for the outputs from ``start`` to ``stop``, and its gain."""
    score, _, value, derivative, _ = buffers
    increase = 0.0
    squared_change = 0.0
    for k in range(start, stop):
        tangent_value = value[tangent, k] + derivative[tangent, k] * (scores[k] - score[tangent, k])
        increase += tangent_value - minorant[k, HEIGHT] - minorant[k, DUAL_COEF] * scores[k]
        change = derivative[tangent, k] - minorant[k, DUAL_COEF]
        squared_change += change * change
    if not increase > 0:
        fraction = 0.0
    elif increase >= dual_curvature * squared_change:
        fraction = 1.0
    else:
        fraction = increase / (dual_curvature * squared_change)
    return fraction, fraction * (increase - fraction * dual_curvature * squared_change / 2)


@register_inline
def _compute_tangents(
    loss: LossCallback,
    is_multinomial: bool,
    buffers: LossBuffers,
    minorant: Array,
    scores: Array,
    dual_curvature: float,
) -> tuple[float, float]:
    """Store the `CURRENT` and `PREDICTED` tangents in ``buffers``. Return the row's loss, and that minus its minorant.

    The best tangent is at the score after the step, which one Newton iteration predicts.
    """
    score, _, value, derivative, curvature = buffers
    for k in range(len(scores)):
        score[PREDICTED, k] = scores[k]
    apply_loss(loss, buffers, 1)
    row_loss = 0.0
    row_gap = 0.0
    has_curvature = False
    for k in range(len(scores)):
        score[CURRENT, k] = scores[k]
        value[CURRENT, k] = value[PREDICTED, k]
        derivative[CURRENT, k] = derivative[PREDICTED, k]
        row_loss += value[PREDICTED, k]
        row_gap += value[PREDICTED, k] - minorant[k, HEIGHT] - minorant[k, DUAL_COEF] * scores[k]
        if is_multinomial or curvature[PREDICTED, k] > 0:
            change = derivative[PREDICTED, k] - minorant[k, DUAL_COEF]
            score[PREDICTED, k] -= dual_curvature * change / (1 + dual_curvature * curvature[PREDICTED, k])
            has_curvature = True
    if is_multinomial:
        # The Hessian is diag(p) - p p'. The Sherman-Morrison formula corrects the step for the second term.
        numerator = 0.0
        denominator = 0.0
        for k in range(len(scores)):
            p = curvature[PREDICTED, k]
            numerator += p * (score[PREDICTED, k] - scores[k])
            denominator += p / (1 + dual_curvature * p)
        for k in range(len(scores)):
            p = curvature[PREDICTED, k]
            score[PREDICTED, k] += numerator / denominator * dual_curvature * p / (1 + dual_curvature * p)
    if has_curvature:
        apply_loss(loss, buffers, 1)
    return row_loss, row_gap


@register_inline
def _update_minorant(
    is_multinomial: bool, buffers: LossBuffers, minorant: Array, scores: Array, dual_curvature: float
) -> float:
    """Move ``minorant`` toward the better tangent, update ``scores``, and return their largest change."""
    score, _, value, derivative, _ = buffers
    group_size = len(scores) if is_multinomial else 1
    max_score_change = 0.0
    for start in range(0, len(scores), group_size):
        stop = start + group_size
        # Where the curvature varies, the prediction can overshoot so far that the current tangent is better.
        fraction, gain = _maximize_dual(buffers, PREDICTED, minorant, scores, dual_curvature, start, stop)
        safe_fraction, safe_gain = _maximize_dual(buffers, CURRENT, minorant, scores, dual_curvature, start, stop)
        tangent, fraction = (PREDICTED, fraction) if gain >= safe_gain else (CURRENT, safe_fraction)
        if fraction > 0:
            for k in range(start, stop):
                change = fraction * (derivative[tangent, k] - minorant[k, DUAL_COEF])
                minorant[k, DUAL_COEF] += change
                tangent_height = value[tangent, k] - derivative[tangent, k] * score[tangent, k]
                minorant[k, HEIGHT] += fraction * (tangent_height - minorant[k, HEIGHT])
                scores[k] -= dual_curvature * change
                max_score_change = max(max_score_change, abs(dual_curvature * change))
    return max_score_change


@lazy_kernel
def accumulate_transposed_kernel(X: KernelMatrix, rows: Array, factors: Array, sums: Array) -> None:
    """Add ``X[rows].T @ factors`` to ``sums``."""
    for i in range(len(rows)):
        for position in get_entry_range(X, rows[i]):
            column, value = get_entry(X, rows[i], position)
            for k in range(factors.shape[1]):
                sums[column, k] += value * factors[i, k]


@functools.cache
def make_sweep_kernel(
    layout: str, is_sparse: bool, is_multioutput: bool, is_uniform: bool
) -> Callable[..., tuple[float, float, int]]:
    """Return the kernel that takes a step on each of some rows. ``is_uniform`` means one step size for all features."""
    has_output_blocks = is_multioutput and is_uniform and is_sparse

    def score_row(X: KernelMatrix, row: int, coef: Array, step_sizes: Array, scores: Array) -> float:
        """Set ``scores`` to ``X[row] @ coef``, and return ``sum(step_sizes * X[row]^2)``."""
        squared_norm = 0.0
        if has_output_blocks:
            for position in get_entry_range(X, row):
                column, value = get_entry(X, row, position)
                squared_norm += np.float64(value) * value
                prefetch_items(coef, np.intp(column) * coef.shape[1], coef.shape[1], False)
            dot_sparse_outputs(X, row, coef, scores)
            return float(squared_norm * step_sizes[0])
        single_score = 0.0  # stays in a register, unlike scores[0]
        for k in range(len(scores)):
            scores[k] = 0.0
        for position in get_entry_range(X, row):
            column, value = get_entry(X, row, position)
            squared_norm += np.float64(value) * value * (1.0 if is_uniform else step_sizes[column])
            if is_multioutput:
                for k in range(coef.shape[1]):
                    scores[k] += value * coef[column, k]
            else:
                single_score += value * coef[column, 0]
        scores[0] += single_score
        return float(squared_norm * (step_sizes[0] if is_uniform else 1.0))

    register_inline(score_row)

    @make_entry_loop
    def update_coef(column: int, value: float, context: tuple[Array, Array, Array, float]) -> None:
        coef, step_sizes, factors, single_factor = context
        step = value * (1.0 if is_uniform else step_sizes[column])
        for k in range(coef.shape[1] if is_multioutput else 1):
            coef[column, k] += step * (factors[k] if is_multioutput else single_factor)

    def sweep_rows(
        X: KernelMatrix,
        targets: TargetVectors,
        loss: LossCallback,
        is_multinomial: bool,
        order: Array,
        minorants: Array,
        coef: Array,
        step_sizes: Array,
        buffers: LossBuffers,
        workspace: Workspace,
    ) -> tuple[float, float, int]:
        """Update the ``minorants`` of the rows in ``order``, and ``coef``, of shape (features + 1, outputs)."""
        scores, dual_changes, changed_rows = workspace
        output_count = coef.shape[1] if is_multioutput else 1
        intercept_index = len(coef) - 1
        loss_sum = 0.0
        gap_sum = 0.0
        changed_count = 0
        for position in range(len(order)):
            prefetch_ahead(X, targets, order, position, position + 1)
            later_row = order[min(position + PREFETCH_DISTANCE, len(order) - 1)]
            prefetch_items(minorants, np.intp(later_row) * 2 * output_count, 1, False)

            row = order[position]
            minorant = minorants[row]
            weight = targets.weight[row] if len(targets.weight) else 1.0
            dual_curvature = weight * (score_row(X, row, coef, step_sizes, scores) + step_sizes[intercept_index])
            for k in range(output_count):
                scores[k] += coef[intercept_index, k] + (targets.offset[row] if len(targets.offset) else 0.0)
                dual_changes[k] = minorant[k, DUAL_COEF]
            buffers.target[PREDICTED] = targets.target[row]

            for update in range(MAX_ROW_UPDATES):
                row_loss, row_gap = _compute_tangents(loss, is_multinomial, buffers, minorant, scores, dual_curvature)
                score_change = _update_minorant(is_multinomial, buffers, minorant, scores, dual_curvature)
                if update == 0:
                    loss_sum += weight * row_loss
                    gap_sum += weight * row_gap
                if score_change < MIN_REPEAT_SCORE_CHANGE:
                    break

            is_changed = False
            for k in range(output_count):
                dual_changes[k] = weight * (dual_changes[k] - minorant[k, DUAL_COEF])
                coef[intercept_index, k] += dual_changes[k] * step_sizes[intercept_index]
                dual_changes[k] *= step_sizes[0] if is_uniform else 1.0
                is_changed |= dual_changes[k] != 0
            if is_changed:
                changed_rows[changed_count] = row
                changed_count += 1
                if has_output_blocks:
                    add_sparse_outputs(X, row, dual_changes, coef)
                else:
                    update_coef(X, row, (coef, step_sizes, dual_changes, dual_changes[0]))
        return loss_sum, gap_sum, changed_count

    return compile_kernel(sweep_rows, f"{layout} {is_multioutput} {is_uniform}")


@lazy_kernel
def l2_penalty_kernel(coef: Array, l2: Array) -> float:
    """Return the L2 penalty of the transposed parameters ``coef``, without a temporary array of their size."""
    total = 0.0
    for j in range(len(l2)):
        for k in range(coef.shape[1]):
            total += l2[j] * coef[j, k] * coef[j, k]
    return total / 2
