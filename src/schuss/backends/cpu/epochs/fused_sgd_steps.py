"""Plain SGD on one dense row and one output at a time, with one loop for the update and the next row's score.

Each update depends on a derivative, and each score on the previous update, so on short rows the processor mostly waits.
Software pipelining shortens that chain. With ``c`` the step's coefficient on the row ``x``::

    next_x @ (w + c * x) = next_x @ w + c * (next_x @ x)

Both inner products on the right are independent of ``c``, so they are summed while the derivative is computed. The
pipelined kernel therefore applies each update to the coefficients one row late.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from schuss.backends.cpu.compilation import register_inline
from schuss.backends.cpu.epochs.arguments import (
    Chunk,
    StepMethod,
    count_averaged_iterates,
    get_offset,
    get_rate,
    get_weight,
)
from schuss.backends.cpu.epochs.lazy_scale import (
    MIN_SCALE,
    LazyScaleState,
    SGDArgs,
    apply_scale,
    compute_decay_factor,
    compute_derivative,
    reset_scale,
    sum_buffered_losses,
)
from schuss.backends.cpu.intrinsics import prefetch_items
from schuss.backends.cpu.row_access import prefetch_row_pages
from schuss.backends.cpu.simd import vectorize_loop
from schuss.data.blocks import Array

FEATURES_PER_PREFETCH = 128
"""Features between prefetches of a long row. Requesting it all at once would delay the loop's own loads."""

PAGE_LOOKAHEAD = 8
"""Rows between the prefetch that starts a row's page lookup and the prefetch of its contents."""

NO_ROW = -1

type RowProducts = tuple[float, float, float]
"""The next row's inner products with the coefficients, with the current row's step direction, and with itself."""


class LoopOperands(NamedTuple):
    """What the fused loop reads and writes. The arrays are vectors over the features."""

    update_row: Array
    current_row: Array
    next_row: Array
    step_size: float
    lag_step_size: float
    coef: Array
    average_lag: Array
    center: Array
    preconditioner: Array


def _make_fused_loop(
    is_standardized: bool, is_averaged: bool, is_pipelined: bool
) -> Callable[[Array, int, int, int, int, float, float, SGDArgs], RowProducts]:
    """Return ``update_and_score``, specialized for the arguments."""

    @vectorize_loop
    def process_features(j: int, operands: LoopOperands, products: RowProducts) -> RowProducts:
        coef_product, step_product, squared_norm = products
        update_value = np.float64(operands.update_row[j])
        current_value = np.float64(operands.current_row[j])
        next_value = np.float64(operands.next_row[j])
        squared_norm += next_value * next_value
        if is_standardized:
            update_value = (update_value - operands.center[j]) * operands.preconditioner[j]
            current_value = (current_value - operands.center[j]) * operands.preconditioner[j]
            next_value -= operands.center[j]
        new_coef = operands.coef[j] + operands.step_size * update_value
        operands.coef[j] = new_coef
        if is_averaged:
            operands.average_lag[j] -= operands.lag_step_size * update_value
        coef_product += new_coef * next_value
        step_product = step_product + current_value * next_value if is_pipelined else 0.0
        return coef_product, step_product, squared_norm

    def update_and_score(
        X: Array,
        update_row: int,
        current_row: int,
        next_row: int,
        prefetched_row: int,
        step_size: float,
        scale_sum: float,
        args: SGDArgs,
    ) -> RowProducts:
        """Add ``step_size`` times ``update_row`` to the coefficients, and return the products of ``next_row``."""
        coef = args.state.params[0]
        operands = LoopOperands(
            X[update_row],
            X[current_row],
            X[next_row],
            step_size,
            scale_sum * step_size,
            coef,
            args.state.average_lag[0, 0] if is_averaged else coef,
            args.features.center,
            args.workspace.squared_inverse_scale,
        )
        products = 0.0, 0.0, 0.0
        feature_count = X.shape[1]
        # A pipelined row is short, and a constant trip count lets the compiler remove this loop.
        for start in range(0, 1 if is_pipelined else feature_count, FEATURES_PER_PREFETCH):
            stop = feature_count if is_pipelined else min(start + FEATURES_PER_PREFETCH, feature_count)
            if prefetched_row != NO_ROW:
                prefetch_items(X, prefetched_row * feature_count + start, stop - start, True)
            products = process_features(start, stop, operands, products)
        return products

    return register_inline(update_and_score)


@register_inline
def _locate_upcoming_row(chunk: Chunk, position: int) -> int:
    """Return the row to prefetch while the row at ``position`` is scored, or `NO_ROW`. Start a later page lookup."""
    distance = chunk.prefetch_distance
    if not (distance and position + distance + PAGE_LOOKAHEAD < len(chunk.rows)):
        return NO_ROW
    prefetch_row_pages(chunk.X, chunk.rows[np.uintp(position + distance + PAGE_LOOKAHEAD)], 0, True)
    return np.intp(chunk.rows[np.uintp(position + distance)])  # type: ignore[return-value]


@functools.cache
def make_fused_sgd_method(
    needs_norm: bool, is_standardized: bool, is_averaged: bool, is_pipelined: bool
) -> StepMethod[LazyScaleState]:
    """Return the step method. The buffers must hold one chunk.

    ``needs_norm`` says that the optimizer limits the derivative by the row's squared norm.
    """
    update_and_score = _make_fused_loop(is_standardized, is_averaged, is_pipelined)

    def run_chunk(chunk: Chunk, step: int, args: SGDArgs) -> float:
        X, rows, targets, target_indices, _ = chunk
        workspace = args.workspace
        intercept_gain = args.features.inverse_scale[-1]
        intercept = args.state.params[0, -1]
        scale = workspace.scale[0]
        scale_reciprocal = 1 / scale
        averaged_count = count_averaged_iterates(args, step)
        scale_sum = averaged_count + workspace.scale_sum_excess[0]
        # The most recent update, which a pipelined kernel has yet to apply to `previous_row`.
        step_size = 0.0
        step_scale_sum = 0.0
        previous_row = row = rows[0]
        coef_product, step_product, squared_norm = update_and_score(X, row, row, row, NO_ROW, 0.0, 0.0, args)
        score = scale * coef_product + intercept
        for i in range(len(target_indices)):
            score += get_offset(targets, target_indices[i])
            target = targets.target[target_indices[i]]
            rate = get_rate(args, step + i)
            args.buffers.score[i, 0] = score
            args.buffers.target[i] = target
            derivative = compute_derivative(args, score, target, rate, squared_norm if needs_norm else 0.0)
            prefetched_row = _locate_upcoming_row(chunk, i + 1)
            next_row = rows[np.uintp(min(i + 1, len(rows) - 1))]
            if is_pipelined:
                coef_product, step_product, squared_norm = update_and_score(
                    X, previous_row, row, next_row, prefetched_row, step_size, step_scale_sum, args
                )

            row_step = -rate * get_weight(targets, target_indices[i]) * derivative
            decay_factor = compute_decay_factor(rate, workspace.decay)
            scale *= decay_factor
            scale_reciprocal /= decay_factor  # Tracked separately, so that no division depends on the derivative.
            if scale < MIN_SCALE:
                apply_scale(args.state, scale, scale_sum - averaged_count * scale)
                coef_product *= scale
                scale = scale_reciprocal = 1.0
                scale_sum = averaged_count
            step_size = row_step * scale_reciprocal
            step_scale_sum = scale_sum
            if not is_pipelined:
                coef_product, _, squared_norm = update_and_score(
                    X, row, row, next_row, prefetched_row, step_size, step_scale_sum, args
                )

            score = scale * coef_product + intercept + row_step * (step_product + intercept_gain)
            intercept += row_step * intercept_gain
            previous_row = row
            row = next_row
            if is_averaged:
                args.state.average_lag[0, 0, -1] -= averaged_count * row_step * intercept_gain
                if step + i >= args.average_from:
                    scale_sum += scale
                    averaged_count += 1
        if is_pipelined:
            update_and_score(X, previous_row, row, row, NO_ROW, step_size, step_scale_sum, args)
        args.state.params[0, -1] = intercept
        workspace.scale[0] = scale
        workspace.scale_sum_excess[0] = scale_sum - averaged_count
        return sum_buffered_losses(chunk, args)

    variant = f"fused SGD {needs_norm} {is_standardized} {is_averaged} {is_pipelined}"
    return StepMethod(variant, True, run_chunk, end_epoch=reset_scale)
