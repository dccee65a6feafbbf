"""The step method for any optimizer: accumulate a batch's gradient, then apply the update formula to each parameter.

A sparse batch updates only the features that are non-zero in it, and the centered ones. The penalty of such a feature
is weighted by its frequency in the batch over its density. That weight has mean 1, so the optimum is unchanged.
"""

import functools
from collections.abc import Callable

from schuss.backends.cpu.compilation import register_inline
from schuss.backends.cpu.epochs.arguments import (
    Chunk,
    StepMethod,
    count_averaged_iterates,
    get_rate,
    get_weight,
    make_limit_function,
    propagate_nonfinite,
)
from schuss.backends.cpu.epochs.batch_gradient import (
    GradientArgs,
    GradientWorkspace,
    accumulate_tile,
    compute_stored_intercept,
    evaluate_tile,
)
from schuss.backends.cpu.epochs.svrg import VarianceReduction
from schuss.backends.cpu.row_access import KernelMatrix, get_entry, get_entry_range
from schuss.backends.cpu.tiles import reduce_tile
from schuss.backends.formula_parameters import make_parameter_tuple
from schuss.formulas.clipping import compute_clip_factor
from schuss.formulas.optimizers import Optimizer
from schuss.formulas.update import FeatureTerms, StepTerms, compute_sparse_terms, make_update_function

MIN_DENSITY = 1e-300
"""Guards the division by the density of a feature that is 0 in every row."""

register_inline(compute_sparse_terms)


@register_inline
def _mark_active_features(
    X: KernelMatrix, row: int, weight: float, workspace: GradientWorkspace, active_count: int
) -> int:
    """Add ``weight`` to the row's non-zero features, list those that are new to the batch, and return the new count."""
    for position in get_entry_range(X, row):
        feature, value = get_entry(X, row, position)
        workspace.active_features[active_count] = feature
        active_count += workspace.feature_weights[feature] == 0 and value != 0
        workspace.feature_weights[feature] += weight if value != 0 else 0.0
    return active_count


def _make_gradient_function(
    is_sparse: bool, optimizer_type: type[Optimizer], variance_reduction: VarianceReduction
) -> Callable[[Chunk, int, int, float, GradientArgs], tuple[float, int]]:
    """Return ``accumulate_batch``, specialized for the arguments."""
    limit_derivatives = make_limit_function(optimizer_type)
    subtract_snapshot_derivatives = register_inline(variance_reduction.subtract_snapshot_derivatives)

    def accumulate_batch(
        chunk: Chunk, batch_start: int, batch_stop: int, rate: float, args: GradientArgs
    ) -> tuple[float, int]:
        """Add a batch's gradient to the workspace. Return the sum of its losses, and its count of active features."""
        workspace = args.workspace
        buffers = args.buffers
        params = args.state.params
        tile_size = len(buffers.target)
        loss_sum = 0.0
        active_count = 0
        compute_stored_intercept(params, args.features.center_row, workspace.intercept)
        for start in range(batch_start, batch_stop, tile_size):
            stop = min(start + tile_size, batch_stop)
            evaluate_tile(chunk, start, stop, params, workspace.intercept, args.loss, buffers)
            limit_derivatives(chunk.X, chunk.rows[start:stop], rate, buffers)
            target_indices = chunk.target_indices[start:stop]
            loss_sum += reduce_tile(buffers, target_indices, chunk.targets.weight, workspace.derivative_sums)
            subtract_snapshot_derivatives(chunk, start, stop, args)
            accumulate_tile(chunk, start, stop, buffers.derivative, workspace.gradient)
            if is_sparse:
                for i in range(start, stop):
                    weight = get_weight(chunk.targets, chunk.target_indices[i])
                    active_count = _mark_active_features(chunk.X, chunk.rows[i], weight, workspace, active_count)
                    loss_sum += propagate_nonfinite(buffers.score[i - start, 0])
        if is_sparse:
            active_count = _mark_active_features(args.features.center_row, 0, 1.0, workspace, active_count)
        return loss_sum, active_count

    return register_inline(accumulate_batch)


def _make_apply_function(
    is_sparse: bool, optimizer_type: type[Optimizer], active_fields: tuple[bool, bool, bool]
) -> Callable[[Optimizer, StepTerms, int, int, GradientArgs], None]:
    """Return ``apply_gradient``, specialized for the arguments."""
    update_parameter = register_inline(make_update_function(optimizer_type, *active_fields))

    def compute_squared_norm(active_count: int, args: GradientArgs) -> float:
        """Return the squared norm of the sum of the batch's gradients, in the optimizer's coordinates."""
        workspace = args.workspace
        center = args.features.center
        inverse_scale = args.features.inverse_scale
        feature_count = len(inverse_scale) - 1
        squared_norm = 0.0
        for k in range(len(args.state.params)):
            derivative_sum = workspace.derivative_sums[k]
            squared_norm += (derivative_sum * inverse_scale[feature_count]) ** 2
            for index in range(active_count if is_sparse else feature_count):
                j = workspace.active_features[index] if is_sparse else index
                squared_norm += ((workspace.gradient[k, j] - derivative_sum * center[j]) * inverse_scale[j]) ** 2
        return squared_norm

    def apply_gradient(
        optimizer: Optimizer, step_terms: StepTerms, row_count: int, active_count: int, args: GradientArgs
    ) -> None:
        """Update ``args.state`` by the workspace's sums over ``row_count`` rows, and reset those sums to 0."""
        workspace = args.workspace
        center, inverse_scale, l1, l2, density, _ = args.features
        feature_count = len(inverse_scale) - 1
        inverse_row_count = 1 / row_count
        gradient_scale = inverse_row_count
        if workspace.max_gradient_norm > 0:
            squared_norm = compute_squared_norm(active_count, args) * inverse_row_count**2
            gradient_scale *= compute_clip_factor(squared_norm, workspace.max_gradient_norm)
        for k in range(len(args.state.params)):
            derivative_sum = workspace.derivative_sums[k] - workspace.snapshot_derivative_sums[k]
            workspace.derivative_sums[k] = 0.0
            workspace.snapshot_derivative_sums[k] = 0.0
            for index in range(active_count if is_sparse else feature_count):
                j = workspace.active_features[index] if is_sparse else index
                terms = FeatureTerms(inverse_scale[j], l1[j], l2[j], 1.0, 1.0)
                if is_sparse and center[j] == 0:
                    weight = workspace.feature_weights[j] * inverse_row_count / max(density[j], MIN_DENSITY)
                    terms = FeatureTerms(*compute_sparse_terms(step_terms.rate, inverse_scale[j], l1[j], l2[j], weight))
                gradient = (workspace.gradient[k, j] - derivative_sum * center[j]) * gradient_scale
                update_parameter(optimizer, step_terms, terms, args.state, k, j, gradient)
                workspace.gradient[k, j] = 0.0
            terms = FeatureTerms(inverse_scale[feature_count], 0.0, 0.0, 1.0, 0.0)
            gradient = derivative_sum * gradient_scale
            update_parameter(optimizer, step_terms, terms, args.state, k, feature_count, gradient)
        for index in range(active_count):
            workspace.feature_weights[workspace.active_features[index]] = 0.0

    return register_inline(apply_gradient)


@functools.cache
def make_optimizer_method(
    is_sparse: bool,
    optimizer_type: type[Optimizer],
    parameter_names: tuple[str, ...],
    active_fields: tuple[bool, bool, bool],
    variance_reduction: VarianceReduction,
) -> StepMethod[GradientWorkspace]:
    """Return the step method of ``optimizer_type``, for a state with these `OptimizerState.active_fields`."""
    parameter_tuple = make_parameter_tuple(optimizer_type, parameter_names)
    compute_corrections = register_inline(optimizer_type.corrections)
    accumulate_batch = _make_gradient_function(is_sparse, optimizer_type, variance_reduction)
    apply_gradient = _make_apply_function(is_sparse, optimizer_type, active_fields)

    def run_chunk(chunk: Chunk, step: int, args: GradientArgs) -> float:
        optimizer = parameter_tuple(*args.workspace.optimizer_parameters)
        row_count = len(chunk.target_indices)
        loss_sum = 0.0
        for start in range(0, row_count, args.batch_size):
            stop = min(start + args.batch_size, row_count)
            rate = get_rate(args, step)
            batch_loss_sum, active_count = accumulate_batch(chunk, start, stop, rate, args)
            corrections = compute_corrections(optimizer, step)
            step_terms = StepTerms(rate, corrections, count_averaged_iterates(args, step), args.workspace.l1_decay)
            apply_gradient(optimizer, step_terms, stop - start, active_count, args)
            loss_sum += batch_loss_sum
            step += 1
        return loss_sum

    variant = f"optimizer {optimizer_type.name} {active_fields} {variance_reduction.name}"
    return StepMethod(variant, optimizer_type.is_built_in(), run_chunk, begin_epoch=variance_reduction.begin_epoch)
