"""The CPU kernel of online SGD: one preconditioned step for each row, at a cost of the row's non-zeros."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from schuss.backends.cpu.compilation import compile_kernel, register_inline
from schuss.backends.cpu.epochs.arguments import get_offset, get_weight
from schuss.backends.cpu.loss_kernels import LossBuffers, LossCallback, TargetVectors, apply_loss
from schuss.backends.cpu.row_access import KernelMatrix, dot_row, get_entry, get_entry_range
from schuss.backends.cpu.tiles import prefetch_ahead
from schuss.data.blocks import Array
from schuss.formulas.penalty import L1_RESIDUAL_DECAY, apply_cumulative_l1
from schuss.formulas.update import NEGATIVE, POSITIVE

LOSS_SUM = 0
SQUARED_DERIVATIVE_SUM = 1
ESTIMATE_ROW_COUNT = 2
"""The indices in `OnlineModel.curvature_sums`."""


class StepScaling(NamedTuple):
    """The diagonal preconditioner of the steps, and the statistics that set their size."""

    center: Array
    gain: Array
    """(feature_count,): the factor on each coefficient's gradient."""
    l1: Array
    l2: Array
    """(feature_count,): the strengths that each occurrence of a feature applies, per unit of rate."""
    center_row: KernelMatrix
    """``center`` as a matrix of one row, which is sparse if few features are centered."""
    intercept_gain: float
    center_squared_norm: float
    mean_squared_norm: float
    """The mean over the centered rows. Squared norms are weighted by ``gain``."""
    inverse_mean_weight: float
    curvature: float
    """A typical second derivative of the loss, or 0 if the kernel is to estimate it."""


class OnlineModel(NamedTuple):
    """The arrays that the kernel updates in place, in stored coordinates."""

    coef: Array
    intercept: Array
    l1_residuals: Array
    curvature_sums: Array
    """The running sums of `_update_curvature_estimate`."""


type Fields = tuple[Any, ...]
"""A named tuple as a plain one. Numba dispatches on it a microsecond faster, which matters in a one-row call."""

type OnlineKernel = Callable[[KernelMatrix, Fields, Array, int, Fields, Fields, Fields, Fields], tuple[float, float]]


@register_inline
def compute_online_rate(curvature: float, mean_squared_norm: float, step: int) -> float:
    """Return a rate that fits a typical row in one step at first, and decays as ``1 / sqrt(step)``."""
    return 1 / (curvature * math.sqrt(mean_squared_norm * (mean_squared_norm + 4 * step)))


@register_inline
def _compute_squared_norm(X: KernelMatrix, row: int, scaling: StepScaling) -> float:
    """Return the squared norm of a centered row with its intercept column, from the row's non-zeros alone."""
    excess = 0.0
    for position in get_entry_range(X, row):
        j, value = get_entry(X, row, position)
        excess += scaling.gain[j] * value * (value - 2 * scaling.center[j])
    return max(excess + scaling.center_squared_norm, 0.0) + scaling.intercept_gain


@register_inline
def _update_curvature_estimate(sums: Array, loss: float, squared_derivative: float) -> float:
    """Add a row to ``sums``, and return the curvature of a parabola with these losses and derivatives, or else 0.

    A parabola has ``derivative^2 = 2 * curvature * loss``, so the estimate suits a target in any units.
    """
    if loss > 0 and 0 < squared_derivative < math.inf:
        # An outlier counts for at most as much as all earlier rows.
        row_weight = 1.0
        if sums[LOSS_SUM]:
            row_weight = min(1.0, sums[LOSS_SUM] / loss, sums[SQUARED_DERIVATIVE_SUM] / squared_derivative)
        # The first rows are discounted, in case an outlier was among them.
        discount = sums[ESTIMATE_ROW_COUNT] / (sums[ESTIMATE_ROW_COUNT] + 4)
        sums[LOSS_SUM] = discount * sums[LOSS_SUM] + row_weight * loss
        sums[SQUARED_DERIVATIVE_SUM] = discount * sums[SQUARED_DERIVATIVE_SUM] + row_weight * squared_derivative
        sums[ESTIMATE_ROW_COUNT] += 1
    return float(sums[SQUARED_DERIVATIVE_SUM] / (2 * sums[LOSS_SUM])) if sums[LOSS_SUM] else 0.0


def _make_update_function(
    has_l1: bool,
) -> Callable[[KernelMatrix, int, float, float, bool, StepScaling, OnlineModel, int], float]:
    """Return ``update_coefficients``, specialized for ``has_l1``."""

    def update_coefficients(
        X: KernelMatrix,
        row: int,
        factor: float,
        rate: float,
        is_center: bool,
        scaling: StepScaling,
        model: OnlineModel,
        k: int,
    ) -> float:
        """Add ``factor`` times a preconditioned row to output ``k``, and return the change in ``center @ coef``.

        A step calls this for the data's row and then for the center. Each feature is penalized in its last call.
        """
        coef = model.coef[k]
        residuals = model.l1_residuals
        center_score_change = 0.0
        for position in get_entry_range(X, row):
            j, value = get_entry(X, row, position)
            penalty_rate = rate if value != 0 and (is_center or scaling.center[j] == 0) else 0.0
            new_coef = coef[j] + factor * scaling.gain[j] * value
            if has_l1 and penalty_rate > 0:
                threshold = penalty_rate * scaling.l1[j]
                new_coef, residuals[POSITIVE, k, j], residuals[NEGATIVE, k, j] = apply_cumulative_l1(
                    new_coef, threshold, residuals[POSITIVE, k, j], residuals[NEGATIVE, k, j], L1_RESIDUAL_DECAY
                )
            new_coef /= 1 + penalty_rate * scaling.l2[j]
            center_score_change += scaling.center[j] * (new_coef - coef[j])
            coef[j] = new_coef
        return center_score_change

    return register_inline(update_coefficients)


@functools.cache
def make_online_kernel(layout: str, has_sparse_center: bool, has_l1: bool) -> OnlineKernel:
    """Return the kernel for rows of the given ``layout``."""
    update_coefficients = _make_update_function(has_l1)

    def run_online_steps(
        X: KernelMatrix,
        target_fields: Fields,
        rows: Array,
        first_step: int,
        loss_fields: Fields,
        buffer_fields: Fields,
        scaling_fields: Fields,
        model_fields: Fields,
    ) -> tuple[float, float]:
        """Update the model on each of ``rows``. Return the weighted sum of their losses, and the last rate."""
        targets = TargetVectors(*target_fields)
        loss = LossCallback(*loss_fields)
        buffers = LossBuffers(*buffer_fields)
        scaling = StepScaling(*scaling_fields)
        model = OnlineModel(*model_fields)
        output_count = len(model.coef)
        loss_sum = 0.0
        rate = 0.0
        for position, row in enumerate(rows):
            prefetch_ahead(X, targets, rows, position, position + 1)
            offset = get_offset(targets, row)
            weight = get_weight(targets, row)
            for k in range(output_count):
                buffers.score[0, k] = dot_row(X, row, model.coef[k]) + model.intercept[k] + offset
            buffers.target[0] = targets.target[row]
            apply_loss(loss, buffers, 1)
            row_loss = 0.0
            squared_derivative = 0.0
            for k in range(output_count):
                row_loss += buffers.value[0, k]
                squared_derivative += buffers.derivative[0, k] ** 2
            loss_sum += weight * row_loss

            curvature = scaling.curvature or _update_curvature_estimate(
                model.curvature_sums, weight * row_loss, weight * squared_derivative
            )
            if not (curvature > 0 and math.isfinite(squared_derivative)):
                continue
            rate = compute_online_rate(curvature, scaling.mean_squared_norm, first_step + position)
            step_size = 0.0
            if squared_derivative > 0 and row_loss > 0:
                squared_norm = _compute_squared_norm(X, row, scaling)
                if squared_norm > 0:
                    # The truncated step of aProx stops where the loss's tangent reaches 0.
                    max_step_size = row_loss / (squared_derivative * squared_norm)
                    step_size = min(rate * weight * scaling.inverse_mean_weight, max_step_size)

            for k in range(output_count):
                factor = -step_size * buffers.derivative[0, k]
                center_change = update_coefficients(X, row, factor, rate, False, scaling, model, k)
                center_change += update_coefficients(scaling.center_row, 0, -factor, rate, True, scaling, model, k)
                model.intercept[k] += factor * scaling.intercept_gain - center_change
        return loss_sum, rate

    kernel: OnlineKernel = compile_kernel(run_online_steps, f"{layout} {has_sparse_center} {has_l1}")
    return kernel
