"""The arguments that the epoch kernel passes to a step method, and the helpers that all step methods share."""

from collections.abc import Callable
from typing import NamedTuple

from schuss.backends.cpu.compilation import register_inline
from schuss.backends.cpu.loss_kernels import LossBuffers, LossCallback, TargetVectors
from schuss.backends.cpu.row_access import KernelMatrix, get_entry, get_entry_range
from schuss.backends.queries import OptimizerState
from schuss.data.blocks import Array
from schuss.formulas.optimizers import Optimizer


class Chunk(NamedTuple):
    """Consecutive whole batches of one epoch. Row ``i`` is ``X[rows[i]]``, with its target at ``target_indices[i]``."""

    X: KernelMatrix
    rows: Array
    """May extend past the end of the chunk, so that the next chunk's first rows can be prefetched."""
    targets: TargetVectors
    target_indices: Array
    """Its length is the chunk's row count."""
    prefetch_distance: int
    """The number of rows between a prefetch and its use, or 0 for no prefetching."""


class FeatureVectors(NamedTuple):
    """The per-parameter vectors of an `UpdateConfig`, each of shape (feature_count + 1,)."""

    center: Array
    inverse_scale: Array
    l1: Array
    l2: Array
    density: Array
    center_row: KernelMatrix
    """``center`` as a matrix of one row, stored like the data. It has no entries if no feature is centered."""


class EpochArgs[Workspace](NamedTuple):
    """Everything that a step method needs besides its rows."""

    batch_size: int
    first_step: int
    average_from: int
    rates: Array
    """One constant learning rate, or one for each step from ``first_step`` on."""
    loss: LossCallback
    buffers: LossBuffers
    features: FeatureVectors
    state: OptimizerState
    workspace: Workspace


def do_nothing(*_: object) -> None:
    """Fill a hook that a kernel does not need. The call is compiled away."""


class StepMethod[Workspace](NamedTuple):
    """The functions that are inlined into the epoch kernel."""

    variant: str
    """Distinguishes this method's machine code from every other's in the kernel cache."""
    is_cacheable: bool
    """False if the functions contain a user's code, which the cache key does not cover."""
    run_chunk: Callable[[Chunk, int, EpochArgs[Workspace]], float]
    """``(chunk, step, args)``: take the chunk's steps, and return the weighted sum of its losses."""
    begin_epoch: Callable[[Chunk, EpochArgs[Workspace]], None] = do_nothing
    """``(chunk, args)``, where ``chunk`` holds all of the epoch's rows, unshuffled."""
    end_epoch: Callable[[int, EpochArgs[Workspace]], None] = do_nothing
    """``(step, args)``, where ``step`` is the number of updates so far."""


@register_inline
def get_rate[Workspace](args: EpochArgs[Workspace], step: int) -> float:
    """Return the learning rate of update number ``step``."""
    rate: float = args.rates[min(step - args.first_step, len(args.rates) - 1)]
    return rate


@register_inline
def count_averaged_iterates[Workspace](args: EpochArgs[Workspace], step: int) -> float:
    """Return the number of iterates in the running average after ``step`` updates."""
    return max(step - args.average_from, 0) * 1.0


@register_inline
def get_weight(targets: TargetVectors, index: int) -> float:
    """Return the sample weight at ``index``, or 1 if the rows are unweighted."""
    return targets.weight[index] if len(targets.weight) else 1.0


@register_inline
def get_offset(targets: TargetVectors, index: int) -> float:
    """Return the offset at ``index``, or 0 if the rows have none."""
    return targets.offset[index] if len(targets.offset) else 0.0


@register_inline
def propagate_nonfinite(score: float) -> float:
    """Return 0 for a finite ``score``, and NaN otherwise.

    Adding this to a loss reveals infinite input whose loss is 0, such as the hinge loss at an infinite margin.
    """
    return 0 * score


@register_inline
def compute_squared_norm(X: KernelMatrix, row: int) -> float:
    """Return the squared Euclidean norm of ``X[row]``."""
    squared_norm = 0.0
    for position in get_entry_range(X, row):
        _, value = get_entry(X, row, position)
        squared_norm += value**2
    return squared_norm


def has_derivative_limit(optimizer_type: type[Optimizer]) -> bool:
    """Return whether the optimizer overrides `Optimizer.limit_derivative`."""
    return optimizer_type.limit_derivative is not Optimizer.limit_derivative


def make_limit_function(optimizer_type: type[Optimizer]) -> Callable[[KernelMatrix, Array, float, LossBuffers], None]:
    """Return the function that applies `Optimizer.limit_derivative` to ``buffers.derivative`` in place."""
    if not has_derivative_limit(optimizer_type):
        return register_inline(do_nothing)
    limit_derivative = register_inline(optimizer_type.limit_derivative)

    def limit_derivatives(X: KernelMatrix, rows: Array, rate: float, buffers: LossBuffers) -> None:
        derivative = buffers.derivative
        for i in range(len(rows)):
            squared_norm = compute_squared_norm(X, rows[i])
            for k in range(derivative.shape[1]):
                derivative[i, k] = limit_derivative(rate, buffers.value[i, k], derivative[i, k], squared_norm)

    return register_inline(limit_derivatives)
