"""The kernels of `CpuOperator` that make one pass over ``rows``, an array of row indices."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from schuss.backends.block_operator import SampledRows
from schuss.backends.cpu.compilation import compile_kernel, lazy_kernel, register_inline
from schuss.backends.cpu.loss_kernels import LossBuffers, LossCallback, TargetVectors, apply_loss
from schuss.backends.cpu.row_access import KernelMatrix, get_entry, get_entry_range
from schuss.backends.cpu.tile_products import add_rows, add_rows_multioutput, score_rows, score_rows_multioutput
from schuss.backends.cpu.tiles import PREFETCH_DISTANCE, load_tile, prefetch_tile, reduce_tile
from schuss.data.blocks import Array
from schuss.formulas.multinomial import center_score_changes, compute_class_variance

SCORE_TILE_SIZE = 32

# The fields of the column sums and of the metric. In one table, a sparse entry touches one cache line.
SUM_FIELD_COUNT = 4
ORIGIN, NONZERO_WEIGHT, DEVIATION_SUM, SQUARE_SUM = range(SUM_FIELD_COUNT)
METRIC_FIELD_COUNT = 3
SHIFT, TWICE_REMAINDER, PRECISION = range(METRIC_FIELD_COUNT)

register_inline(center_score_changes)
register_inline(compute_class_variance)


class KernelParams(NamedTuple):
    """Parameters, or a gradient, as kernels take them."""

    coef: Array
    """Of shape (outputs, features + 1), or its transpose for sparse rows with several outputs."""
    intercept: Array


@functools.cache
def make_forward_kernel(layout: str, is_multioutput: bool) -> Callable[..., tuple[float, float]]:
    """Return the kernel of `BlockOperator.run_forward_pass`."""
    score_tile = score_rows_multioutput if is_multioutput else score_rows
    add_tile = add_rows_multioutput if is_multioutput else add_rows

    def run_forward_pass(
        X: KernelMatrix,
        rows: Array,
        targets: TargetVectors,
        params: KernelParams,
        loss: LossCallback,
        unsmoothed_loss: LossCallback,
        buffers: LossBuffers,
        gradient: KernelParams,
        curvature: Array,
        scratch: Array,
    ) -> tuple[float, float]:
        """Return the sums of ``loss`` and ``unsmoothed_loss``; add to ``gradient``, and store each row's ``curvature``.

        An ``unsmoothed_loss`` of address 0 equals ``loss``. An empty ``gradient.coef`` or ``curvature`` is skipped.
        ``scratch`` has shape (outputs,).
        """
        tile_size = len(buffers.target)
        loss_sum = 0.0
        unsmoothed_sum = 0.0
        for start in range(0, len(rows), tile_size):
            tile_rows = rows[start : start + tile_size]
            prefetch_tile(X, rows, start + tile_size, tile_size)
            score_tile(X, tile_rows, params.coef, buffers.score)
            load_tile(buffers, tile_rows, params.intercept, targets)
            if unsmoothed_loss.address:
                apply_loss(unsmoothed_loss, buffers, len(tile_rows))
                unsmoothed_sum += reduce_tile(buffers, tile_rows, targets.weight, scratch)
            tile_curvature = curvature[start:] if len(curvature) else buffers.curvature
            tile = LossBuffers(buffers.score, buffers.target, buffers.value, buffers.derivative, tile_curvature)
            apply_loss(loss, tile, len(tile_rows))
            loss_sum += reduce_tile(buffers, tile_rows, targets.weight, gradient.intercept)
            if len(gradient.coef):
                add_tile(X, tile_rows, buffers.derivative, gradient.coef)
            else:
                for i in range(len(tile_rows)):
                    loss_sum += 0 * buffers.score[i, 0]  # NaN for an infinite score, whose loss may be finite
        return loss_sum, unsmoothed_sum if unsmoothed_loss.address else loss_sum

    return compile_kernel(run_forward_pass, f"{layout} {is_multioutput}")


@functools.cache
def make_hessian_product_kernel(layout: str, is_multioutput: bool) -> Callable[..., None]:
    """Return the kernel of `BlockOperator.multiply_hessian`."""
    score_tile = score_rows_multioutput if is_multioutput else score_rows
    add_tile = add_rows_multioutput if is_multioutput else add_rows

    def multiply_hessian(
        X: KernelMatrix,
        sampled: SampledRows,
        vector: KernelParams,
        is_multinomial: bool,
        factors: Array,
        product: KernelParams,
    ) -> None:
        """Add the Hessian times ``vector`` to ``product``. ``factors`` is a workspace of shape (tile size, outputs)."""
        rows, weight, curvature = sampled
        tile_size, output_count = factors.shape
        for start in range(0, len(rows), tile_size):
            tile_rows = rows[start : start + tile_size]
            prefetch_tile(X, rows, start + tile_size, tile_size)
            score_tile(X, tile_rows, vector.coef, factors)
            if is_multioutput and is_multinomial:
                for i in range(len(tile_rows)):
                    center_score_changes(factors[i], vector.intercept, curvature[start + i])
            for k in range(output_count):
                intercept = 0.0 if is_multinomial else vector.intercept[k]
                factor_sum = 0.0
                for i in range(len(tile_rows)):
                    factors[i, k] = (factors[i, k] + intercept) * weight[start + i] * curvature[start + i, k]
                    factor_sum += factors[i, k]
                product.intercept[k] += factor_sum
            add_tile(X, tile_rows, factors, product.coef)

    return compile_kernel(multiply_hessian, f"{layout} {is_multioutput}")


@functools.cache
def make_scores_kernel(layout: str, is_multioutput: bool) -> Callable[[KernelMatrix, Array, KernelParams, Array], None]:
    """Return the kernel of `BlockOperator.compute_scores`."""
    score_tile = score_rows_multioutput if is_multioutput else score_rows

    def compute_scores(X: KernelMatrix, rows: Array, params: KernelParams, scores: Array) -> None:
        for start in range(0, len(rows), SCORE_TILE_SIZE):
            stop = min(start + SCORE_TILE_SIZE, len(rows))
            prefetch_tile(X, rows, start + SCORE_TILE_SIZE, SCORE_TILE_SIZE)
            score_tile(X, rows[start:stop], params.coef, scores[start:])
            for i in range(start, stop):
                for k in range(len(params.intercept)):
                    scores[i, k] += params.intercept[k]

    return compile_kernel(compute_scores, f"{layout} {is_multioutput}")


@lazy_kernel
def accumulate_kernel(X: KernelMatrix, rows: Array, factors: Array, totals: Array) -> None:
    """Add ``factors.T @ X[rows]`` to ``totals``."""
    add_rows(X, rows, factors, totals)


@lazy_kernel
def null_model_kernel(
    rows: Array,
    targets: TargetVectors,
    intercept: Array,
    loss: LossCallback,
    is_multinomial: bool,
    buffers: LossBuffers,
) -> tuple[float, float, float, float]:
    """Return the sums of the loss, the squared derivative and the curvature at ``intercept``, and the top curvature."""
    tile_size = len(buffers.target)
    loss_sum = square_sum = curvature_sum = max_curvature = 0.0
    for start in range(0, len(rows), tile_size):
        tile_rows = rows[start : start + tile_size]
        for k in range(len(intercept)):
            for i in range(len(tile_rows)):
                buffers.score[i, k] = 0.0
        load_tile(buffers, tile_rows, intercept, targets)
        apply_loss(loss, buffers, len(tile_rows))
        for k in range(len(intercept)):
            for i in range(len(tile_rows)):
                weight = targets.weight[tile_rows[i]] if len(targets.weight) else 1.0
                curvature = buffers.curvature[i, k]
                if is_multinomial:
                    curvature = compute_class_variance(curvature)
                loss_sum += weight * buffers.value[i, k]
                square_sum += weight * buffers.derivative[i, k] * buffers.derivative[i, k]
                curvature_sum += weight * curvature
                max_curvature = max(max_curvature, curvature)
    return loss_sum, square_sum, curvature_sum, max_curvature


@lazy_kernel
def column_sums_kernel(X: KernelMatrix, rows: Array, weight: Array, sums: Array) -> float:
    """Add to the ``sums`` of `ColumnSummary.from_sums`, and return the total weight.

    A column's origin is its first non-zero, so that a large mean causes no cancellation.
    """
    total_weight = 0.0
    for i, row in enumerate(rows):
        prefetch_tile(X, rows, i + PREFETCH_DISTANCE, 1)
        row_weight = weight[row] if len(weight) else 1.0
        total_weight += row_weight
        for position in get_entry_range(X, row):
            column, value = get_entry(X, row, position)
            origin = sums[column, ORIGIN] if sums[column, ORIGIN] != 0 else value
            entry_weight = row_weight if value != 0 else 0.0
            sums[column, ORIGIN] = origin
            sums[column, NONZERO_WEIGHT] += entry_weight
            sums[column, DEVIATION_SUM] += entry_weight * (value - origin)
            sums[column, SQUARE_SUM] += entry_weight * (value - origin) * (value - origin)
    return total_weight


@lazy_kernel
def squared_norms_kernel(X: KernelMatrix, rows: Array, table: Array, constant: float, squared_norms: Array) -> None:
    """Store ``sum(precision * (x - shift - remainder)^2)`` for each row ``x``, reading only its stored entries.

    ``constant`` is the sum of ``precision * remainder^2``.
    """
    for i in range(len(rows)):
        prefetch_tile(X, rows, i + PREFETCH_DISTANCE, 1)
        total = constant
        for position in get_entry_range(X, rows[i]):
            column, value = get_entry(X, rows[i], position)
            shifted = value - table[column, SHIFT]
            total += shifted * (shifted - table[column, TWICE_REMAINDER]) * table[column, PRECISION]
        squared_norms[i] = max(total, 0.0)


@lazy_kernel
def gram_diagonal_kernel(X: KernelMatrix, rows: Array, weights: Array, table: Array, totals: Array) -> None:
    """Add ``weights[i, k] * ((x - shift - remainder)^2 - remainder^2)`` to ``totals[k]``, for ``x = X[rows[i]]``."""
    for i in range(len(rows)):
        for k in range(len(totals)):
            weight = weights[i, k]
            for position in get_entry_range(X, rows[i]):
                column, value = get_entry(X, rows[i], position)
                shifted = value - table[column, SHIFT]
                totals[k, column] += weight * shifted * (shifted - table[column, TWICE_REMAINDER])


@lazy_kernel
def gather_kernel(
    X: KernelMatrix, rows: Array, roots: Array, slots: Array, dense_columns: Array, center: Array, out: Array
) -> None:
    """Set ``out[i]`` to ``kron(roots[i], x)``, where ``x`` is the row's centered columns that have slots, then a 1.

    ``dense_columns`` lists those columns if ``X`` is dense, and is otherwise empty.
    """
    size = len(center) + 1
    for i in range(len(rows)):
        prefetch_tile(X, rows, i + PREFETCH_DISTANCE, 1)
        for k in range(roots.shape[1]):
            segment = out[i, k * size : (k + 1) * size]
            root = roots[i, k]
            segment[size - 1] = root
            if size > len(slots) and len(get_entry_range(X, rows[i])) == len(slots):
                # Every column is both selected and stored, so the slots are the identity.
                for position in get_entry_range(X, rows[i]):
                    column, value = get_entry(X, rows[i], position)
                    segment[column] = (value - center[column]) * root
                continue
            if len(dense_columns):
                for slot in range(np.uintp(len(dense_columns))):
                    _, value = get_entry(X, rows[i], dense_columns[slot])
                    segment[slot] = (value - center[slot]) * root
                continue
            for slot in range(size - 1):
                segment[slot] = -center[slot] * root
            for position in get_entry_range(X, rows[i]):
                column, value = get_entry(X, rows[i], position)
                if slots[column] >= 0:
                    segment[slots[column]] = (value - center[slots[column]]) * root
