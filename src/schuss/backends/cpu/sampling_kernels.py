"""The kernels of `CpuOperator` that draw random rows."""

import numpy as np

from schuss.backends.block_operator import SampledRows
from schuss.backends.cpu.compilation import lazy_kernel, register_inline
from schuss.data.blocks import Array
from schuss.formulas.multinomial import compute_class_variance
from schuss.formulas.shuffling import generate_uniform

TINY = 1e-300
"""Added to a denominator that may be 0."""

register_inline(generate_uniform)


@lazy_kernel
def stratified_sample_kernel(rows: Array, seed: int, selected: Array) -> None:
    """Fill ``selected`` with one random element from each of ``len(selected)`` equal ranges of ``rows``."""
    random_state = np.uint64(seed)
    stratum_size = len(rows) / len(selected)
    for i in range(len(selected)):
        random_state, uniform = generate_uniform(random_state)
        selected[i] = rows[min(int((i + uniform) * stratum_size), len(rows) - 1)]


@register_inline
def _get_hessian_diagonal(curvature: float, is_multinomial: bool) -> float:
    return compute_class_variance(curvature) if is_multinomial else curvature


@lazy_kernel
def importance_sample_kernel(
    candidates: SampledRows,
    weight: Array,
    is_multinomial: bool,
    fraction: float,
    seed: int,
    positions: Array,
    sample_weights: Array,
    output_factors: Array,
) -> int:
    """Draw as `BlockOperator.draw_by_importance` does, and return the number of rows drawn.

    Store their ``positions`` among the candidates, and their ``sample_weights``. ``output_factors`` is a workspace of
    shape (outputs,).
    """
    rows, squared_norms, curvature = candidates
    norm_floor = 0.0
    for i in range(len(rows)):
        norm_floor += squared_norms[i]
    norm_floor = norm_floor / len(rows) + 1

    total_importance = 0.0
    for k in range(len(output_factors)):
        curvature_sum = TINY
        importance_sum = 0.0
        for i in range(len(rows)):
            weighted_curvature = _get_hessian_diagonal(curvature[i, k], is_multinomial)
            weighted_curvature *= weight[rows[i]] if len(weight) else 1.0
            curvature_sum += weighted_curvature
            importance_sum += weighted_curvature * (squared_norms[i] + norm_floor)
        output_factors[k] = 1 / curvature_sum
        total_importance += importance_sum / curvature_sum

    random_state = np.uint64(seed)
    scale = fraction * len(rows) / (total_importance + TINY)
    count = 0
    for i in range(len(rows)):
        row_weight = weight[rows[i]] if len(weight) else 1.0
        probability = 0.0
        for k in range(len(output_factors)):
            probability += row_weight * _get_hessian_diagonal(curvature[i, k], is_multinomial) * output_factors[k]
        probability *= (squared_norms[i] + norm_floor) * scale
        random_state, uniform = generate_uniform(random_state)
        # Storing unconditionally avoids a branch that cannot be predicted.
        positions[count] = i
        sample_weights[count] = row_weight / min(probability + TINY, 1.0)
        count += uniform < probability
    return count
