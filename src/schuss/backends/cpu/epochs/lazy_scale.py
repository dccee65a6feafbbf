"""Lazily scaled coefficients for plain SGD (Bottou, 2012), with the matching form of the running average.

Within an epoch the coefficients are ``scale * params``, so L2 decay is one multiplication and a sparse update costs
only its non-zeros. The sum of the averaged iterates is ``scale_sum * params + average_lag``, where ``scale_sum`` adds
up their scales. Between epochs ``scale`` is 1 and ``scale_sum`` is the number of averaged iterates, as `OptimizerState`
requires. The intercept is never scaled.
"""

from typing import NamedTuple

from schuss.backends.cpu.compilation import register_inline
from schuss.backends.cpu.epochs.arguments import (
    Chunk,
    EpochArgs,
    count_averaged_iterates,
    get_weight,
    propagate_nonfinite,
)
from schuss.backends.cpu.intrinsics import call_float_function
from schuss.backends.cpu.loss_kernels import apply_loss
from schuss.backends.queries import OptimizerState
from schuss.data.blocks import Array

MIN_SCALE = 1e-4
"""A smaller scale is multiplied into the coefficients, before the running average loses digits to it."""


class LazyScaleState(NamedTuple):
    """The workspace of plain SGD. The one-element arrays carry their values from one chunk to the next."""

    decay: float
    """The L2 strength in standardized coordinates, which is the same for all coefficients."""
    scale: Array
    scale_sum_excess: Array
    """``scale_sum`` minus the number of averaged iterates."""
    squared_inverse_scale: Array
    """(feature_count + 1,): the preconditioner that makes the step one on standardized features."""
    derivative_address: int
    """The result of `get_derivative_address`, for steps on one row and one output."""


type SGDArgs = EpochArgs[LazyScaleState]


@register_inline
def compute_decay_factor(rate: float, decay: float) -> float:
    """Return the factor of one step's L2 decay. A rate that would flip the coefficients' signs only zeroes them."""
    return max(1 - rate * decay, 0.0)


@register_inline
def apply_scale(state: OptimizerState, scale: float, lag_factor: float) -> None:
    """Add ``lag_factor * params`` to the average's lag, if any, and multiply the coefficients by ``scale``."""
    params = state.params
    for k in range(len(params)):
        for j in range(params.shape[1] - 1):
            if len(state.average_lag):
                state.average_lag[0, k, j] += lag_factor * params[k, j]
            params[k, j] *= scale


def reset_scale(step: int, args: SGDArgs) -> None:
    """Restore ``args.state`` to a scale of 1, at the end of an epoch."""
    workspace = args.workspace
    scale = workspace.scale[0]
    apply_scale(args.state, scale, workspace.scale_sum_excess[0] + count_averaged_iterates(args, step) * (1 - scale))
    workspace.scale[0] = 1.0
    workspace.scale_sum_excess[0] = 0.0


@register_inline
def compute_derivative(args: SGDArgs, score: float, target: float, rate: float, squared_norm: float) -> float:
    """Return one row's loss derivative, after `Optimizer.limit_derivative`."""
    arguments = args.loss.parameters, score, target, rate, squared_norm
    derivative: float = call_float_function(args.workspace.derivative_address, arguments)
    return derivative


@register_inline
def sum_buffered_losses(chunk: Chunk, args: SGDArgs) -> float:
    """Return the weighted sum of the losses of a chunk whose scores and targets are all in ``args.buffers``.

    A single-row step needs only its derivative, so the losses are computed afterwards, in vectorized code.
    """
    buffers = args.buffers
    row_count = len(chunk.target_indices)
    apply_loss(args.loss, buffers, row_count)
    loss_sum = 0.0
    for i in range(row_count):
        weight = get_weight(chunk.targets, chunk.target_indices[i])
        loss_sum += buffers.value[i, 0] * weight + propagate_nonfinite(buffers.score[i, 0])
    return loss_sum
