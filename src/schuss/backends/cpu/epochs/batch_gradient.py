"""The two passes over a tile of rows that give its gradient: scores and loss terms, then the weighted sum of rows.

Centering is never applied to the rows. It enters through the intercept, and through the sum of the derivatives:
``sum(d_i * (x_i - center)) = sum(d_i * x_i) - sum(d_i) * center``.
"""

from typing import NamedTuple

import numpy as np

from schuss.backends.cpu.compilation import register_inline
from schuss.backends.cpu.epochs.arguments import Chunk, EpochArgs
from schuss.backends.cpu.loss_kernels import LossBuffers, LossCallback, apply_loss
from schuss.backends.cpu.row_access import KernelMatrix, dot_row
from schuss.backends.cpu.tile_products import add_rows, score_rows
from schuss.backends.cpu.tiles import load_tile, prefetch_position
from schuss.backends.queries import UpdateConfig
from schuss.data.blocks import Array

ROWS_PER_GROUP = 4
"""Rows processed between prefetches. Memory accepts few requests at once, so they are spread over both passes."""


class GradientWorkspace(NamedTuple):
    """The scratch arrays of `optimizer_steps`. The accumulators are 0 between batches."""

    gradient: Array
    """(output_count, feature_count + 1): the sum of the uncentered rows times their derivatives."""
    derivative_sums: Array
    """(output_count,): the sum of those derivatives."""
    intercept: Array
    """(output_count,): the intercept for uncentered rows."""
    snapshot_derivative_sums: Array
    snapshot_intercept: Array
    snapshot_derivatives: Array
    """(rows, output_count): the weighted derivatives at SVRG's snapshot."""
    active_features: Array
    """For sparse rows, the features that are non-zero somewhere in the batch."""
    feature_weights: Array
    """For sparse rows, the total weight of the batch's rows in which each feature is non-zero."""
    optimizer_parameters: tuple[float, ...]
    l1_decay: float
    max_gradient_norm: float
    """0 for no clipping."""


type GradientArgs = EpochArgs[GradientWorkspace]


def pack_optimizer_parameters(config: UpdateConfig) -> tuple[float, ...]:
    """Return the optimizer's hyperparameters as the values of its `make_parameter_tuple`, which is never empty."""
    return tuple(config.optimizer.get_parameters().values()) or (0.0,)


def allocate_gradient_workspace(config: UpdateConfig, snapshot_row_count: int, is_sparse: bool) -> GradientWorkspace:
    """Return a workspace that can hold the snapshot's derivatives for ``snapshot_row_count`` rows."""
    output_count = config.data_fit.output_count
    width = len(config.center)
    # `active_features` is written without a branch, one element past its last feature.
    max_active_count = width + 1 if is_sparse else 0
    return GradientWorkspace(
        gradient=np.zeros((output_count, width)),
        derivative_sums=np.zeros(output_count),
        intercept=np.zeros(output_count),
        snapshot_derivative_sums=np.zeros(output_count),
        snapshot_intercept=np.zeros(output_count),
        snapshot_derivatives=np.zeros((snapshot_row_count, output_count)),
        active_features=np.zeros(max_active_count, np.uint32),
        feature_weights=np.zeros(max_active_count),
        optimizer_parameters=pack_optimizer_parameters(config),
        l1_decay=config.l1_memory,
        max_gradient_norm=config.max_gradient_norm or 0.0,
    )


@register_inline
def compute_stored_intercept(params: Array, center_row: KernelMatrix, intercept: Array) -> None:
    """Write into ``intercept`` each output's intercept for uncentered rows."""
    for k in range(len(params)):
        intercept[k] = params[k, -1] - dot_row(center_row, 0, params[k])


@register_inline
def evaluate_tile(
    chunk: Chunk, start: int, stop: int, params: Array, intercept: Array, loss: LossCallback, buffers: LossBuffers
) -> None:
    """Fill ``buffers`` with the scores and loss terms of the chunk's rows ``start`` to ``stop``.

    This issues the first half of the tile's prefetches, and `accumulate_tile` the second.
    """
    distance = chunk.prefetch_distance
    group_size = ROWS_PER_GROUP if distance else stop - start
    for group_start in range(start, stop, group_size):
        for i in range(ROWS_PER_GROUP // 2 if distance else 0):
            prefetch_position(chunk.X, chunk.rows, (group_start + stop) // 2 + i + distance)
        group = chunk.rows[group_start : min(group_start + group_size, stop)]
        score_rows(chunk.X, group, params, buffers.score[group_start - start :])
    load_tile(buffers, chunk.target_indices[start:stop], intercept, chunk.targets)
    apply_loss(loss, buffers, stop - start)


@register_inline
def accumulate_tile(chunk: Chunk, start: int, stop: int, derivatives: Array, gradient: Array) -> None:
    """Add the chunk's rows ``start`` to ``stop``, times their ``derivatives``, to ``gradient``."""
    distance = chunk.prefetch_distance
    group_size = ROWS_PER_GROUP if distance else stop - start
    for group_start in range(start, stop, group_size):
        for i in range(ROWS_PER_GROUP // 2 if distance else 0):
            prefetch_position(chunk.X, chunk.rows, stop + (group_start - start) // 2 + i + distance)
        group = chunk.rows[group_start : min(group_start + group_size, stop)]
        add_rows(chunk.X, group, derivatives[group_start - start :], gradient)
