"""The test for plain SGD with uniform weight decay, for which both backends have faster kernels."""

import math

from schuss.backends.block_operator import CHUNK_SIZE
from schuss.backends.queries import OptimizerState, UpdateConfig
from schuss.formulas.optimizers import Optimizer

DECAY_RTOL = 1e-12


def compute_uniform_decay(config: UpdateConfig, state: OptimizerState) -> float | None:
    """Return the L2 strength in the optimizer's coordinates, if all coefficients that are not frozen share one.

    Return None if they do not, or if the optimizer is not plain SGD without an L1 penalty or clipping.
    """
    if type(config.optimizer).direction is not Optimizer.direction or len(state.l1_residuals) or len(state.snapshot):
        return None
    if config.max_gradient_norm is not None:
        return None
    inverse_scale = config.inverse_scale[:-1]
    l2 = config.penalty.l2[:-1]
    min_decay = math.inf
    max_decay = 0.0
    for start in range(0, len(inverse_scale), CHUNK_SIZE):
        scale_chunk = inverse_scale[start : start + CHUNK_SIZE]
        decays = (l2[start : start + CHUNK_SIZE] * scale_chunk * scale_chunk)[scale_chunk != 0]
        if len(decays):
            min_decay = min(min_decay, float(decays[decays.argmin()]))
            max_decay = max(max_decay, float(decays[decays.argmax()]))
    return max_decay if max_decay <= min_decay * (1 + DECAY_RTOL) else None
