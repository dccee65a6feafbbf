"""The step methods of plain SGD, whose update is linear in the rows and so needs no gradient vector.

They add each row directly to lazily scaled coefficients; see `lazy_scale`.
"""

import functools
from collections.abc import Callable

import numpy as np

from schuss.backends.cpu.compilation import register_inline
from schuss.backends.cpu.epochs.arguments import (
    Chunk,
    StepMethod,
    compute_squared_norm,
    count_averaged_iterates,
    get_offset,
    get_rate,
    get_weight,
    make_limit_function,
    propagate_nonfinite,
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
from schuss.backends.cpu.loss_kernels import apply_loss
from schuss.backends.cpu.row_access import KernelMatrix, add_row, add_scaled_row, dot_row, get_entry, get_entry_range
from schuss.backends.cpu.tiles import prefetch_position
from schuss.data.blocks import Array
from schuss.formulas.optimizers import Optimizer

MAX_CACHED_FEATURES = 2**17
"""With more features than this, the coefficients that a sparse row needs are seldom in the L1 or L2 cache."""


@register_inline
def _add_unscaled_row(X: KernelMatrix, row: int, factor: float, scale: Array, total: Array) -> None:
    """Do what `add_scaled_row` does, for a ``scale`` of all ones."""
    add_row(X, row, factor, total)


@register_inline
def _prefetch_coefficients(X: KernelMatrix, row: int, params: Array, third: int) -> None:
    """Prefetch the coefficients of one third (0, 1 or 2) of a sparse row. All at once would stall the step."""
    if params.shape[1] > MAX_CACHED_FEATURES:
        first = np.intp(get_entry_range(X, row).start)
        count = np.intp(len(get_entry_range(X, row)))
        for position in range(first + count * third // 3, first + count * (third + 1) // 3):
            feature, _ = get_entry(X, row, np.uintp(position))
            prefetch_items(params, feature, 1, False)


def _make_score_function(is_standardized: bool) -> Callable[[Chunk, int, int, int, float, int, SGDArgs], None]:
    """Return ``score_batch``, specialized for ``is_standardized``."""

    def score_batch(
        chunk: Chunk, start: int, row_count: int, k: int, scale: float, buffer_start: int, args: SGDArgs
    ) -> None:
        """Write output ``k``'s scores of ``row_count`` rows, and their targets, to the buffers at ``buffer_start``."""
        params = args.state.params[k]
        center_score = scale * dot_row(args.features.center_row, 0, params) if is_standardized else 0.0
        intercept = params[len(params) - 1] - center_score
        for i in range(row_count):
            if k == 0 and chunk.prefetch_distance:
                prefetch_position(chunk.X, chunk.rows, start + i + chunk.prefetch_distance)
            target_index = chunk.target_indices[start + i]
            score = scale * dot_row(chunk.X, chunk.rows[start + i], params) + intercept
            args.buffers.score[buffer_start + i, k] = score + get_offset(chunk.targets, target_index)
            args.buffers.target[buffer_start + i] = chunk.targets.target[target_index]

    return register_inline(score_batch)


def _make_update_function(
    is_standardized: bool, is_averaged: bool
) -> Callable[[Chunk, int, int, int, float, float, float, float, SGDArgs], None]:
    """Return ``update_output``, specialized for the arguments."""
    add_step = add_scaled_row if is_standardized else _add_unscaled_row

    def update_output(
        chunk: Chunk,
        start: int,
        row_count: int,
        k: int,
        rate: float,
        scale: float,
        scale_sum: float,
        averaged_count: float,
        args: SGDArgs,
    ) -> None:
        """Step output ``k`` of ``args.state`` along ``row_count`` rows, whose derivatives are in the buffers."""
        params = args.state.params
        average_lag = args.state.average_lag
        preconditioner = args.workspace.squared_inverse_scale
        center_row = args.features.center_row
        feature_count = params.shape[1] - 1
        step_size = -rate / (row_count * scale)
        derivative_sum = 0.0
        for i in range(row_count):
            row = chunk.rows[start + i]
            derivative = get_weight(chunk.targets, chunk.target_indices[start + i]) * args.buffers.derivative[i, k]
            derivative_sum += derivative
            if derivative != 0:
                add_step(chunk.X, row, step_size * derivative, preconditioner, params[k])
                if is_averaged:
                    add_step(chunk.X, row, -scale_sum * step_size * derivative, preconditioner, average_lag[0, k])
        intercept_change = -rate / row_count * derivative_sum * args.features.inverse_scale[feature_count]
        params[k, feature_count] += intercept_change
        if is_standardized:
            add_step(center_row, 0, -step_size * derivative_sum, preconditioner, params[k])
        if is_averaged:
            average_lag[0, k, feature_count] -= averaged_count * intercept_change
            add_step(center_row, 0, scale_sum * step_size * derivative_sum, preconditioner, average_lag[0, k])

    return register_inline(update_output)


@functools.cache
def make_batch_sgd_method(
    optimizer_type: type[Optimizer], is_standardized: bool, is_averaged: bool
) -> StepMethod[LazyScaleState]:
    """Return the step method for any batch size and output count. The buffers must hold one batch."""
    score_batch = _make_score_function(is_standardized)
    limit_derivatives = make_limit_function(optimizer_type)
    update_output = _make_update_function(is_standardized, is_averaged)

    def run_chunk(chunk: Chunk, step: int, args: SGDArgs) -> float:
        workspace = args.workspace
        buffers = args.buffers
        output_count = len(args.state.params)
        scale = workspace.scale[0]
        averaged_count = count_averaged_iterates(args, step)
        scale_sum = averaged_count + workspace.scale_sum_excess[0]
        loss_sum = 0.0
        for start in range(0, len(chunk.target_indices), args.batch_size):
            row_count = min(args.batch_size, len(chunk.target_indices) - start)
            rate = get_rate(args, step)
            for k in range(output_count):
                score_batch(chunk, start, row_count, k, scale, 0, args)
            apply_loss(args.loss, buffers, row_count)
            limit_derivatives(chunk.X, chunk.rows[start : start + row_count], rate, buffers)

            scale *= compute_decay_factor(rate, workspace.decay)
            if scale < MIN_SCALE:
                apply_scale(args.state, scale, scale_sum - averaged_count * scale)
                scale = 1.0
                scale_sum = averaged_count
            for k in range(output_count):
                for i in range(row_count):
                    weight = get_weight(chunk.targets, chunk.target_indices[start + i])
                    loss_sum += weight * buffers.value[i, k] + propagate_nonfinite(buffers.score[i, k])
                update_output(chunk, start, row_count, k, rate, scale, scale_sum, averaged_count, args)
            if is_averaged and step >= args.average_from:
                scale_sum += scale
                averaged_count += 1
            step += 1
        workspace.scale[0] = scale
        workspace.scale_sum_excess[0] = scale_sum - averaged_count
        return loss_sum

    variant = f"batch SGD {optimizer_type.name} {is_standardized} {is_averaged}"
    return StepMethod(variant, optimizer_type.is_built_in(), run_chunk, end_epoch=reset_scale)


@functools.cache
def make_sparse_row_sgd_method(
    needs_norm: bool, is_standardized: bool, is_averaged: bool
) -> StepMethod[LazyScaleState]:
    """Return the step method for one sparse row and one output at a time. The buffers must hold one chunk.

    ``needs_norm`` says that the optimizer limits the derivative by the row's squared norm.
    """
    score_batch = _make_score_function(is_standardized)
    update_output = _make_update_function(is_standardized, is_averaged)

    def run_chunk(chunk: Chunk, step: int, args: SGDArgs) -> float:
        workspace = args.workspace
        buffers = args.buffers
        params = args.state.params
        scale = workspace.scale[0]
        averaged_count = count_averaged_iterates(args, step)
        scale_sum = averaged_count + workspace.scale_sum_excess[0]
        for i in range(len(chunk.target_indices)):
            rate = get_rate(args, step)
            upcoming_row = chunk.rows[min(i + 2, len(chunk.rows) - 1)]
            _prefetch_coefficients(chunk.X, upcoming_row, params, 0)
            score_batch(chunk, i, 1, 0, scale, i, args)
            _prefetch_coefficients(chunk.X, upcoming_row, params, 1)
            squared_norm = compute_squared_norm(chunk.X, chunk.rows[i]) if needs_norm else 0.0
            derivative = compute_derivative(args, buffers.score[i, 0], buffers.target[i], rate, squared_norm)
            buffers.derivative[0, 0] = derivative

            scale *= compute_decay_factor(rate, workspace.decay)
            if scale < MIN_SCALE:
                apply_scale(args.state, scale, scale_sum - averaged_count * scale)
                scale = 1.0
                scale_sum = averaged_count
            _prefetch_coefficients(chunk.X, upcoming_row, params, 2)
            update_output(chunk, i, 1, 0, rate, scale, scale_sum, averaged_count, args)
            if is_averaged and step >= args.average_from:
                scale_sum += scale
                averaged_count += 1
            step += 1
        workspace.scale[0] = scale
        workspace.scale_sum_excess[0] = scale_sum - averaged_count
        return sum_buffered_losses(chunk, args)

    variant = f"sparse row SGD {needs_norm} {is_standardized} {is_averaged}"
    return StepMethod(variant, True, run_chunk, end_epoch=reset_scale)
