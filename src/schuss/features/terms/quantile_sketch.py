"""A mergeable summary of a column's distribution, from which a spline takes its knots."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from schuss.data.blocks import Array

MAX_POINT_COUNT = 2048


@dataclass(frozen=True, eq=False, repr=False)
class QuantileSketch:
    """Sorted distinct ``values`` and their total ``weights``.

    It is exact up to `MAX_POINT_COUNT` distinct values. Beyond that, each point is the median of a range, so a sum of
    sketches depends slightly on how the rows were split. As in a t-digest, the ranges are narrowest in the tails.

    Examples
    --------
    >>> sketch = QuantileSketch.from_values(np.array([3.0, 1.0, 1.0])) + QuantileSketch.from_values(np.array([2.0]))
    >>> sketch.compute_quantiles(np.array([0.25, 0.7, 1.0])).tolist()
    [1.0, 2.0, 3.0]
    """

    values: Array
    weights: Array

    @classmethod
    def from_values(cls, values: Array, weights: Array | None = None) -> Self:
        """Summarize finite ``values``. A weight of None means 1."""
        if weights is None:
            values, counts = np.unique(values, return_counts=True)
            weights = counts.astype(float)
        else:
            values, inverse = np.unique(values, return_inverse=True)
            weights = np.bincount(inverse, weights)
        if len(values) <= MAX_POINT_COUNT:
            return cls(values, weights)
        cumulative_weights = weights.cumsum()
        midpoints = cumulative_weights - weights / 2
        range_indices = (np.arccos(1 - 2 * midpoints / cumulative_weights[-1]) * (MAX_POINT_COUNT / np.pi)).astype(
            np.intp
        )
        starts = np.flatnonzero(np.diff(range_indices, prepend=-1))
        range_weights = np.add.reduceat(weights, starts)
        median_indices = cumulative_weights.searchsorted(range_weights.cumsum() - range_weights / 2)
        return cls(values[median_indices.clip(max=len(values) - 1)], range_weights)

    def __add__(self, other: "QuantileSketch") -> "QuantileSketch":
        values = np.concatenate([self.values, other.values])
        return QuantileSketch.from_values(values, np.concatenate([self.weights, other.weights]))

    def compute_quantiles(self, probabilities: Array) -> Array:
        """Return, for each of ``probabilities``, the least value whose cumulative weight reaches it."""
        cumulative_weights = self.weights.cumsum()
        indices = cumulative_weights.searchsorted(probabilities * cumulative_weights[-1])
        quantiles: Array = self.values[indices.clip(max=len(self.values) - 1)]
        return quantiles
