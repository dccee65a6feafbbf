"""The variance reduction of SVRG (Johnson and Zhang, 2013) inside the epoch kernel.

SVRG steps along ``g_batch(params) - g_batch(snapshot) + g_full(snapshot)``. For a linear model the first two terms
share their rows, so subtracting the loss's derivatives at the snapshot gives both in one pass. The update formula adds
the third term, from ``state.snapshot[SNAPSHOT_GRADIENT]``.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from schuss.backends.cpu.epochs.arguments import Chunk, do_nothing
from schuss.backends.cpu.epochs.batch_gradient import (
    GradientArgs,
    accumulate_tile,
    compute_stored_intercept,
    evaluate_tile,
)
from schuss.backends.cpu.loss_kernels import LossBuffers
from schuss.backends.cpu.tiles import reduce_tile
from schuss.backends.queries import OptimizerState, UpdateConfig
from schuss.formulas.update import SNAPSHOT_GRADIENT, SNAPSHOT_PARAMS


@dataclass(frozen=True, eq=False, repr=False)
class InKernelSVRGConfig(UpdateConfig):
    """SVRG on a block that holds the whole data set. The kernel takes the snapshot at the start of each epoch.

    One call can then run many epochs, which is 6 times as fast on the ``minibatch`` benchmark's ``houses/svrg``.
    """


class VarianceReduction(NamedTuple):
    """The two hooks by which SVRG extends `optimizer_steps`."""

    name: str
    begin_epoch: Callable[[Chunk, GradientArgs], None]
    subtract_snapshot_derivatives: Callable[[Chunk, int, int, GradientArgs], None]
    """``(chunk, start, stop, args)``: subtract from ``args.buffers.derivative``, and add to the workspace's sums."""


def _prepare_snapshot(chunk: Chunk, args: GradientArgs) -> None:
    """Compute the intercept of the snapshot that the solver has taken."""
    snapshot_params = args.state.snapshot[SNAPSHOT_PARAMS]
    compute_stored_intercept(snapshot_params, args.features.center_row, args.workspace.snapshot_intercept)


def _subtract_recomputed_derivatives(chunk: Chunk, start: int, stop: int, args: GradientArgs) -> None:
    """Evaluate the tile at the snapshot, which overwrites all of ``args.buffers`` but ``derivative``."""
    workspace = args.workspace
    score, target, value, derivative, curvature = args.buffers
    snapshot_buffers = LossBuffers(score, target, value, workspace.snapshot_derivatives, curvature)
    cached_chunk = Chunk(chunk.X, chunk.rows, chunk.targets, chunk.target_indices, 0)
    snapshot_params = args.state.snapshot[SNAPSHOT_PARAMS]
    evaluate_tile(cached_chunk, start, stop, snapshot_params, workspace.snapshot_intercept, args.loss, snapshot_buffers)
    target_indices = chunk.target_indices[start:stop]
    reduce_tile(snapshot_buffers, target_indices, chunk.targets.weight, workspace.snapshot_derivative_sums)
    for k in range(derivative.shape[1]):
        for i in range(stop - start):
            derivative[i, k] -= workspace.snapshot_derivatives[i, k]


def _take_snapshot(chunk: Chunk, args: GradientArgs) -> None:
    """Set ``state.snapshot`` to the parameters and their mean gradient, and store every row's derivatives there."""
    workspace = args.workspace
    buffers = args.buffers
    params = args.state.params
    row_count = len(chunk.target_indices)
    tile_size = len(buffers.target)
    compute_stored_intercept(params, args.features.center_row, workspace.intercept)
    for start in range(0, row_count, tile_size):
        stop = min(start + tile_size, row_count)
        evaluate_tile(chunk, start, stop, params, workspace.intercept, args.loss, buffers)
        rows = chunk.target_indices[start:stop]
        reduce_tile(buffers, rows, chunk.targets.weight, workspace.derivative_sums)
        for k in range(len(params)):
            for i in range(len(rows)):
                workspace.snapshot_derivatives[rows[i], k] = buffers.derivative[i, k]
        accumulate_tile(chunk, start, stop, buffers.derivative, workspace.gradient)

    snapshot = args.state.snapshot
    gradient = workspace.gradient
    for k in range(len(params)):
        gradient[k, -1] = workspace.derivative_sums[k]
        for j in range(params.shape[1]):
            snapshot[SNAPSHOT_PARAMS, k, j] = params[k, j]
            centered_sum = gradient[k, j] - workspace.derivative_sums[k] * args.features.center[j]
            snapshot[SNAPSHOT_GRADIENT, k, j] = centered_sum / row_count
            gradient[k, j] = 0.0
        workspace.derivative_sums[k] = 0.0


def _subtract_stored_derivatives(chunk: Chunk, start: int, stop: int, args: GradientArgs) -> None:
    """Look up the derivatives that `_take_snapshot` stored. ``chunk.rows`` must index the block, not a copy."""
    workspace = args.workspace
    derivative = args.buffers.derivative
    rows = chunk.rows[start:stop]
    for k in range(derivative.shape[1]):
        derivative_sum = 0.0
        for i in range(len(rows)):
            snapshot_derivative = workspace.snapshot_derivatives[rows[i], k]
            derivative[i, k] -= snapshot_derivative
            derivative_sum += snapshot_derivative
        workspace.snapshot_derivative_sums[k] += derivative_sum


NO_VARIANCE_REDUCTION = VarianceReduction("none", do_nothing, do_nothing)
SOLVER_SNAPSHOT = VarianceReduction("solver", _prepare_snapshot, _subtract_recomputed_derivatives)
KERNEL_SNAPSHOT = VarianceReduction("kernel", _take_snapshot, _subtract_stored_derivatives)


def select_variance_reduction(config: UpdateConfig, state: OptimizerState) -> VarianceReduction:
    """Return the hooks for ``config``, by who takes the snapshot, if there is one."""
    if isinstance(config, InKernelSVRGConfig):
        return KERNEL_SNAPSHOT
    return SOLVER_SNAPSHOT if len(state.snapshot) else NO_VARIANCE_REDUCTION
