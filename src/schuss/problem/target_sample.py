"""A sample of the targets, and their robust statistics, in bounded memory on any executor."""

from typing import NamedTuple

import numpy as np

from schuss.backends.block_operator import BlockOperator
from schuss.backends.executor import Executor
from schuss.backends.queries import TargetTransform
from schuss.data.blocks import Array
from schuss.formulas.shuffling import hash_row_indices

SAMPLE_SIZE = 5000
"""The minimum sample size. Fewer than twice as many rows are all used."""

MAD_TO_STD = 1.4826
"""The standard deviation of a normal distribution over its median absolute deviation."""

QUANTILE_TOLERANCE = 1e-12
"""Cumulative weights within this relative distance are equal, so that rounding errors do not decide a tie."""

RADIX_BITS = 16
SIGN_BIT = np.uint64(1 << 63)


class TargetSample(NamedTuple):
    """Vectors with an entry for each sampled row."""

    target: Array
    weight: Array
    offset: Array


class TargetDispersion(NamedTuple):
    """The median, robust standard deviation and exact range of the target minus its offset."""

    median: float
    scale: float
    minimum: float
    maximum: float


def _sample_block(operator: BlockOperator, target_transform: TargetTransform, stride: int) -> list[Array]:
    """Sample one row in each stratum of ``stride`` rows. The list, which merges by +, holds one (3, rows) array."""
    target, weight, offset, _ = operator.transform_targets(target_transform)
    row_count = operator.block.row_count
    strata = np.arange(operator.first_row // stride, (operator.first_row + row_count) // stride + 1, dtype=float)
    indices = (strata * stride + hash_row_indices(strata, 0) * stride).astype(np.int64) - operator.first_row
    indices = operator.xp.asarray(indices[(indices >= 0) & (indices < row_count)])
    sample = np.zeros((3, len(indices)))
    sample[0] = operator.to_host(target[indices])
    sample[1] = 1.0 if weight is None else operator.to_host(weight[indices])
    sample[2] = 0.0 if offset is None else operator.to_host(offset[indices])
    return [sample[:, sample[1] > 0]]


def _sample_block_with_range(
    operator: BlockOperator, target_transform: TargetTransform, stride: int
) -> tuple[list[Array], list[float]]:
    """Return `_sample_block`, and the minimum and maximum of the target minus its offset over the block."""
    target, _, offset, rows = operator.transform_targets(target_transform)
    residuals = (target if offset is None else target - offset)[rows]
    extremes = [float(residuals.min()), float(residuals.max())] if len(rows) else []
    return _sample_block(operator, target_transform, stride), extremes


def sample_targets(
    executor: Executor, target_transform: TargetTransform, row_count: int, sample_size: int = SAMPLE_SIZE
) -> TargetSample:
    """Return the transformed targets of about ``sample_size`` or more of the ``row_count`` rows of positive weight."""
    samples = executor.map_reduce(_sample_block, target_transform, max(row_count // sample_size, 1), whole_blocks=True)
    return TargetSample(*np.concatenate(samples, axis=1))


def compute_weighted_quantile(values: Array, weights: Array, quantile: float) -> float:
    """Return the weighted quantile. Where an interval of values qualifies, return its midpoint, as a median does."""
    order = values.argsort()
    cumulative = weights[order].cumsum()
    threshold = quantile * cumulative[-1]
    indices = cumulative[:-1].searchsorted([threshold * (1 - QUANTILE_TOLERANCE), threshold * (1 + QUANTILE_TOLERANCE)])
    return float(values[order[indices]].mean())


def _count_digits(
    operator: BlockOperator, target_transform: TargetTransform, center: float | None, prefix: int, shift: int
) -> Array:
    """Return the weight of each digit at ``shift``, among the order-preserving keys that start with ``prefix``."""
    xp = operator.xp
    target, weight, offset, _ = operator.transform_targets(target_transform)
    values = target if offset is None else target - offset
    if center is not None:
        values = abs(values - center)
        weight = (values > 0) * (1.0 if weight is None else weight)
    bits = values.view(np.uint64)
    keys = xp.where(bits >= SIGN_BIT, ~bits, bits | SIGN_BIT) >> np.uint64(shift)
    mask = keys >> np.uint64(RADIX_BITS) == prefix
    digits = keys[mask].astype(np.uint16).astype(np.int32)
    if not len(digits):
        return np.zeros(2**RADIX_BITS)
    counts = xp.bincount(digits, None if weight is None else weight[mask], 2**RADIX_BITS)
    return operator.to_host(counts).astype(float)


def _select_median(executor: Executor, target_transform: TargetTransform, center: float | None) -> float:
    """Return the lower weighted median of all rows by radix selection, in four passes.

    The values are the targets minus their offsets or, given ``center``, their non-zero distances from it.
    """
    prefix = 0
    rank = 0.0
    for shift in range(64 - RADIX_BITS, -1, -RADIX_BITS):
        cumulative = executor.map_reduce(_count_digits, target_transform, center, prefix, shift).cumsum()
        if not cumulative[-1]:
            return 0.0
        rank = min(rank or cumulative[-1] / 2, cumulative[-1])
        digit = int(cumulative.searchsorted(rank))
        rank -= cumulative[digit - 1] if digit else 0.0
        prefix = prefix << RADIX_BITS | digit
    key = np.uint64(prefix)
    return float((key ^ SIGN_BIT if key >= SIGN_BIT else ~key).view(np.float64))


def compute_target_dispersion(
    executor: Executor, target_transform: TargetTransform, row_count: int, *, exact: bool = False
) -> TargetDispersion:
    """Return the dispersion in the units of the stored targets.

    The scale comes from the median of the non-zero absolute deviations, so it is positive for a target that is mostly
    one value. Unless ``exact``, both medians may come from a sample, which depends on the order of the rows.
    """
    target_transform = target_transform._replace(center=0.0, unit=1.0, clip_range=None)
    stride = max(row_count // SAMPLE_SIZE, 1)
    samples, extremes = executor.map_reduce(_sample_block_with_range, target_transform, stride, whole_blocks=True)
    if exact and stride > 1:
        median = _select_median(executor, target_transform, center=None)
        median_deviation = _select_median(executor, target_transform, center=median)
    else:
        target, weight, offset = np.concatenate(samples, axis=1)
        residuals = target - offset
        median = compute_weighted_quantile(residuals, weight, 0.5)
        deviations = np.abs(residuals - median)
        mask = deviations > 0
        median_deviation = compute_weighted_quantile(deviations[mask], weight[mask], 0.5) if mask.any() else 0.0
    return TargetDispersion(median, MAD_TO_STD * median_deviation, min(extremes), max(extremes))
