"""The steps before and after a loss is applied to a tile: a few rows, which stay in the cache between two products."""

import numpy as np

from schuss.backends.cpu.compilation import register_inline
from schuss.backends.cpu.intrinsics import prefetch_items
from schuss.backends.cpu.loss_kernels import LossBuffers, TargetVectors
from schuss.backends.cpu.row_access import KernelMatrix, prefetch_row, prefetch_row_pages
from schuss.data.blocks import Array

PREFETCH_DISTANCE = 8
"""Rows between a prefetch and its use. Shuffled rows miss the cache, and that latency dominates a pass over them."""


@register_inline
def prefetch_position(X: KernelMatrix, rows: Array, position: int) -> None:
    """Prefetch ``X[rows[position]]``, and the pages and ``indptr`` entries of later rows."""
    if position + 2 * PREFETCH_DISTANCE < len(rows):
        next_row = rows[np.uintp(position + PREFETCH_DISTANCE)]
        later_row = rows[np.uintp(position + 2 * PREFETCH_DISTANCE)]
        prefetch_row_pages(X, next_row, later_row, True)
        prefetch_row(X, rows[np.uintp(position)], True)


@register_inline
def prefetch_ahead(X: KernelMatrix, targets: TargetVectors, order: Array, start: int, stop: int) -> None:
    """Prefetch the rows `PREFETCH_DISTANCE` after ``order[start:stop]``, and their entries of ``targets``."""
    target, weight, offset = targets
    for position in range(start, min(stop, len(order) - PREFETCH_DISTANCE)):
        prefetch_position(X, order, position + PREFETCH_DISTANCE)
        row = order[position + PREFETCH_DISTANCE]
        prefetch_items(target, row, 1, False)
        if len(weight):
            prefetch_items(weight, row, 1, False)
        if len(offset):
            prefetch_items(offset, row, 1, False)


@register_inline
def prefetch_tile(X: KernelMatrix, rows: Array, start: int, count: int) -> None:
    """Prefetch ``rows[start:start + count]``, unless ``rows`` is dense enough for the hardware prefetcher."""
    last = len(rows) - 1
    if start <= last and rows[last] - rows[0] > last + last // 2:
        for i in range(start, min(start + count, last + 1)):
            prefetch_row_pages(X, rows[min(i + count, last)], rows[min(i + 2 * count, last)], False)
            prefetch_row(X, rows[i], False)


@register_inline
def load_tile(buffers: LossBuffers, rows: Array, intercept: Array, targets: TargetVectors) -> None:
    """Add the intercept and the offsets of ``rows`` to ``buffers.score``, and copy their targets to ``buffers``."""
    for i in range(len(rows)):
        buffers.target[i] = targets.target[rows[i]]
    for k in range(len(intercept)):
        for i in range(len(rows)):
            buffers.score[i, k] += intercept[k] + (targets.offset[rows[i]] if len(targets.offset) else 0.0)


@register_inline
def reduce_tile(buffers: LossBuffers, rows: Array, weight: Array, derivative_sums: Array) -> float:
    """Weight ``buffers.derivative`` in place, add it to ``derivative_sums`` by output, and return the weighted loss."""
    loss_sum = 0.0
    for k in range(len(derivative_sums)):
        derivative_sum = 0.0
        for i in range(len(rows)):
            row_weight = weight[rows[i]] if len(weight) else 1.0
            buffers.derivative[i, k] *= row_weight
            derivative_sum += buffers.derivative[i, k]
            loss_sum += row_weight * buffers.value[i, k]
        derivative_sums[k] += derivative_sum
    return loss_sum
