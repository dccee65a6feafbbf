"""Statistics of a block's rows. The sum of two blocks' statistics is the statistics of their union."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from schuss.backends.queries import TargetTransform
from schuss.data.blocks import Array
from schuss.data.large_arrays import map_chunks


@dataclass(frozen=True, eq=False, repr=False)
class Moments:
    """A total weight, the weighted mean, and the weighted sum of squared deviations: all scalars or all arrays."""

    weight: Any
    mean: Any
    scatter: Any

    def __add__(self, other: "Moments") -> "Moments":
        # The pairwise update of Chan, Golub and LeVeque, under which a constant column's scatter stays exactly 0.
        weight = self.weight + other.weight
        fraction = other.weight / (weight + (weight == 0))
        difference = other.mean - self.mean
        scatter = self.scatter + other.scatter + difference * difference * self.weight * fraction
        return Moments(weight, self.mean + difference * fraction, scatter)


@dataclass(frozen=True, eq=False, repr=False)
class TargetSummary:
    """Statistics of the rows of positive weight."""

    row_count: int
    moments: Moments
    min_target: float
    max_target: float
    min_weight: float
    class_weights: Array
    """The total weight of each class; empty for regression."""
    exposure: float
    """The weighted sum of ``exp(offset)``."""
    is_sparse: bool
    has_offset: bool

    def __add__(self, other: "TargetSummary") -> "TargetSummary":
        return TargetSummary(
            self.row_count + other.row_count,
            self.moments + other.moments,
            min(self.min_target, other.min_target),
            max(self.max_target, other.max_target),
            min(self.min_weight, other.min_weight),
            self.class_weights + other.class_weights,
            self.exposure + other.exposure,
            self.is_sparse or other.is_sparse,
            self.has_offset or other.has_offset,
        )

    def apply_transform(self, transform: TargetTransform) -> "TargetSummary":
        """Return this summary of stored targets and weights under the center and the units of ``transform``."""
        if (transform.center, transform.unit, transform.weight_unit) == (0, 1, 1):
            return self
        weight_factor = 1 / transform.weight_unit
        moments = Moments(
            self.moments.weight * weight_factor,
            (self.moments.mean - transform.center) / transform.unit,
            self.moments.scatter * weight_factor / transform.unit**2,
        )
        return TargetSummary(
            self.row_count,
            moments,
            (self.min_target - transform.center) / transform.unit,
            (self.max_target - transform.center) / transform.unit,
            self.min_weight * weight_factor,
            self.class_weights * weight_factor,
            self.exposure * weight_factor,
            self.is_sparse,
            self.has_offset,
        )


@dataclass(frozen=True, eq=False, repr=False)
class ColumnSummary:
    """The total ``weight`` of the rows, the moments of each column's non-zeros, and the number of stored values."""

    weight: float
    nonzero: Moments
    entry_count: int

    @staticmethod
    def from_sums(total_weight: float, sums: Array, entry_count: int, factor: float = 1.0) -> "ColumnSummary":
        """Build a summary from ``sums`` of shape (feature_count, 4), with all weights multiplied by ``factor``.

        For each column, ``sums`` holds an origin, and the weighted sums over the non-zeros ``x`` of 1,
        ``x - origin`` and ``(x - origin)^2``.
        """

        def compute_moments(chunk: slice) -> list[Array]:
            origin, weight, deviation_sum, square_sum = sums[chunk].T
            mean_deviation = deviation_sum / (weight + (weight == 0))
            scatter = np.maximum(square_sum - deviation_sum * mean_deviation, 0)
            return [weight * factor, origin + mean_deviation, scatter * factor]

        return ColumnSummary(total_weight * factor, Moments(*map_chunks(compute_moments, len(sums))), entry_count)

    def select_columns(self, indices: slice | Array) -> "ColumnSummary":
        """Return the moments of the columns ``indices``, with the same ``entry_count``."""
        nonzero = self.nonzero
        moments = Moments(nonzero.weight[indices], nonzero.mean[indices], nonzero.scatter[indices])
        return ColumnSummary(self.weight, moments, self.entry_count)

    def __add__(self, other: "ColumnSummary") -> "ColumnSummary":
        return ColumnSummary(
            self.weight + other.weight, self.nonzero + other.nonzero, self.entry_count + other.entry_count
        )


@dataclass(frozen=True, eq=False, repr=False)
class SumAndMax:
    """The sum and the maximum of a quantity over the rows."""

    total: float
    maximum: float

    def __add__(self, other: "SumAndMax") -> "SumAndMax":
        # Unlike the built-in max, np.maximum propagates NaN.
        return SumAndMax(self.total + other.total, float(np.maximum(self.maximum, other.maximum)))


def merge_results(first: Any, second: Any) -> Any:
    """Return the sum of two results of a query. Tuples, named or not, are merged item by item, and None is skipped."""
    if first is None or second is None:
        return second if first is None else first
    if not isinstance(first, tuple):
        return first + second
    items = [merge_results(*pair) for pair in zip(first, second, strict=True)]
    return tuple(items) if type(first) is tuple else type(first)(*items)
