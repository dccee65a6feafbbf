"""One update of one parameter: the optimizer's step and decay, the cumulative L1 penalty, and the running average."""

from collections.abc import Callable
from typing import NamedTuple

from schuss.formulas.formula import Array
from schuss.formulas.optimizers import Optimizer
from schuss.formulas.penalty import apply_cumulative_l1

# Indices on the first axis of a state's ``snapshot`` and ``l1_residuals``.
SNAPSHOT_PARAMS = 0
SNAPSHOT_GRADIENT = 1
POSITIVE = 0
NEGATIVE = 1


class StepTerms(NamedTuple):
    """The inputs of an update that all parameters share."""

    rate: float
    corrections: tuple[float, float]
    """The result of `Optimizer.corrections`."""
    averaged_count: float
    """The number of iterates in the running average so far."""
    l1_decay: float
    """The ``decay`` of `apply_cumulative_l1`."""


class FeatureTerms(NamedTuple):
    """The inputs of an update that depend on the feature."""

    inverse_scale: float
    l1: float
    l2: float
    snapshot_weight: float
    """The factor on the full gradient at SVRG's snapshot."""
    decay_weight: float = 1.0
    """The factor on `Optimizer.get_weight_decay`: 1 for a weight, and 0 for an intercept."""


type StateArrays = tuple[Array, Array, Array, Array, Array]
"""The fields of `schuss.backends.queries.OptimizerState`, in order."""

type UpdateFunction = Callable[[Optimizer, StepTerms, FeatureTerms, StateArrays, int, int, float], None]


def compute_sparse_terms(
    rate: float, inverse_scale: float, l1: float, l2: float, weight: float
) -> tuple[float, float, float, float, float]:
    """Return the `FeatureTerms` fields of a sparse feature whose batch frequency is ``weight`` times its density.

    Such a feature is updated only in batches that contain it, so its penalty is multiplied by ``weight``. That is large
    for a rare feature, so the L2 decay beyond a weight of 1 is applied implicitly, which is stable at any ``rate``.
    """
    implicit_l2 = l2 * weight / (1 + rate * max(weight - 1, 0.0) * l2 * inverse_scale * inverse_scale)
    return inverse_scale, weight * l1, implicit_l2, weight, 1.0


def make_update_function(
    optimizer_type: type[Optimizer], has_l1: bool, is_averaged: bool, has_snapshot: bool
) -> UpdateFunction:
    """Return the function that updates parameter ``[k, j]`` of a state in place.

    The arguments are compile-time constants of that function, so a kernel that inlines it has no branches on them.
    """
    compute_direction = optimizer_type.direction
    get_weight_decay = optimizer_type.get_weight_decay
    has_weight_decay = get_weight_decay is not Optimizer.get_weight_decay
    moment_count = optimizer_type.moments

    def update_parameter(
        optimizer: Optimizer,
        step_terms: StepTerms,
        feature_terms: FeatureTerms,
        state: StateArrays,
        k: int,
        j: int,
        loss_gradient: float,
    ) -> None:
        rate, corrections, averaged_count, l1_decay = step_terms
        inverse_scale, l1, l2, snapshot_weight, decay_weight = feature_terms
        params, moments, l1_residuals, average_lag, snapshot = state
        old_value = params[k, j]
        gradient = loss_gradient + l2 * old_value
        if has_snapshot:
            gradient += snapshot_weight * snapshot[SNAPSHOT_GRADIENT, k, j]
        first = moments[0, k, j] if moment_count > 0 else 0.0
        second = moments[1, k, j] if moment_count > 1 else 0.0
        direction, gain, first, second = compute_direction(
            optimizer, gradient * inverse_scale, first, second, corrections
        )
        new_value = old_value - rate * inverse_scale * direction
        if has_weight_decay:
            new_value -= rate * get_weight_decay(optimizer) * decay_weight * old_value
        if moment_count > 0:
            moments[0, k, j] = first
        if moment_count > 1:
            moments[1, k, j] = second
        if has_l1:
            # An adaptive optimizer's gain is unbounded until the parameter has had a non-zero gradient.
            is_active = abs(gradient) + abs(old_value) > 0
            threshold = rate * gain * inverse_scale * inverse_scale * l1 * is_active
            new_value, l1_residuals[POSITIVE, k, j], l1_residuals[NEGATIVE, k, j] = apply_cumulative_l1(
                new_value, threshold, l1_residuals[POSITIVE, k, j], l1_residuals[NEGATIVE, k, j], l1_decay
            )
        if is_averaged:
            average_lag[0, k, j] -= averaged_count * (new_value - old_value)
        params[k, j] = new_value

    return update_parameter
