"""Apply an optimizer's update to all parameters, for a gradient that was computed outside the epoch kernel."""

import functools
from collections.abc import Callable

import numpy as np

from schuss.backends.cpu.compilation import compile_kernel, register_inline
from schuss.backends.cpu.epochs.batch_gradient import pack_optimizer_parameters
from schuss.backends.formula_parameters import make_parameter_tuple
from schuss.backends.queries import OptimizerState, UpdateConfig
from schuss.data.blocks import Array
from schuss.formulas.clipping import compute_clip_factor
from schuss.formulas.optimizers import Optimizer
from schuss.formulas.update import FeatureTerms, StateArrays, StepTerms, make_update_function


@register_inline
def _compute_gradient_scale(gradient: Array, inverse_scale: Array, max_norm: float) -> float:
    """Return the factor that clips ``gradient * inverse_scale`` to ``max_norm``, or 1 if ``max_norm`` is 0."""
    if max_norm == 0:
        return 1.0
    squared_norm = 0.0
    for k in range(len(gradient)):
        for j in range(gradient.shape[1]):
            squared_norm += (gradient[k, j] * inverse_scale[j]) ** 2
    return compute_clip_factor(squared_norm, max_norm)


@functools.cache
def _make_update_kernel(
    optimizer_type: type[Optimizer], parameter_names: tuple[str, ...], active_fields: tuple[bool, bool, bool]
) -> Callable[..., None]:
    """Return the kernel that updates a state with these `OptimizerState.active_fields` in place."""
    parameter_tuple = make_parameter_tuple(optimizer_type, parameter_names)
    compute_corrections = register_inline(optimizer_type.corrections)
    update_parameter = register_inline(make_update_function(optimizer_type, *active_fields))

    def update_parameters(
        optimizer_parameters: tuple[float, ...],
        average_from: int,
        l1_decay: float,
        max_gradient_norm: float,
        feature_vectors: Array,
        state: StateArrays,
        gradient: Array,
        step: int,
        rate: float,
    ) -> None:
        optimizer = parameter_tuple(*optimizer_parameters)
        averaged_count = max(step - average_from, 0) * 1.0
        step_terms = StepTerms(rate, compute_corrections(optimizer, step), averaged_count, l1_decay)
        inverse_scale = feature_vectors[0]
        l1 = feature_vectors[1]
        l2 = feature_vectors[2]
        decay_weight = feature_vectors[3]
        gradient_scale = _compute_gradient_scale(gradient, inverse_scale, max_gradient_norm)
        for k in range(len(gradient)):
            for j in range(gradient.shape[1]):
                feature_terms = FeatureTerms(inverse_scale[j], l1[j], l2[j], 1.0, decay_weight[j])
                update_parameter(optimizer, step_terms, feature_terms, state, k, j, gradient[k, j] * gradient_scale)

    variant = f"{optimizer_type.name} {active_fields}"
    kernel: Callable[..., None] = compile_kernel(update_parameters, variant, cache=optimizer_type.is_built_in())
    return kernel


def make_dense_update(config: UpdateConfig, state: OptimizerState) -> Callable[[Array, int, float], None]:
    """Return ``update(gradient, step, rate)``, which updates ``state`` in place by a gradient of the mean loss.

    ``gradient`` must be a writable, C-contiguous float64 array of the shape of ``state.params``.
    """
    optimizer = config.optimizer
    kernel = _make_update_kernel(type(optimizer), tuple(optimizer.get_parameters()), state.active_fields)
    decay_weight = np.ones(len(config.inverse_scale))
    decay_weight[-1] = not config.has_intercept
    # `schuss.minimize` calls this once a batch, and Numba dispatches fastest on few arrays in plain tuples.
    feature_vectors = np.array([config.inverse_scale, config.penalty.l1, config.penalty.l2, decay_weight])
    scalars = config.average_from, config.l1_memory, config.max_gradient_norm or 0.0
    return functools.partial(kernel, pack_optimizer_parameters(config), *scalars, feature_vectors, tuple(state))
