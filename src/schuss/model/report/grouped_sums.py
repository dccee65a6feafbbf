"""Sums of actual and expected values by a key, which stay small however many distinct keys the rows have."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from schuss.data.blocks import Array
from schuss.plots.calibration import GroupMeans

NORMAL_QUANTILE = 1.959963984540054
"""The half width of a 95% interval, in standard errors."""

MAX_EXACT_KEYS = 4096
COMPRESSED_KEY_COUNT = 1024


class RowOutcomes(NamedTuple):
    """Each row's weight, its actual and expected value, and the prediction by which rows are ranked."""

    weight: Array
    actual: Array
    expected: Array
    prediction: Array

    def compute_terms(self) -> Array:
        """Return each row's terms of `GroupedSums.sums`, of shape (4, rows)."""
        residuals = self.weight * (self.actual - self.expected)
        return np.stack([self.weight, self.weight * self.actual, self.weight * self.expected, residuals**2])


@dataclass(frozen=True, eq=False)
class GroupedSums:
    """For each of the increasing ``keys``: the weight, the weighted actual and expected sums, and squared residuals.

    A key of NaN, for missing values, comes last.
    """

    keys: Array
    sums: Array

    @classmethod
    def from_rows(cls, keys: Array, terms: Array) -> Self:
        """Add up ``terms`` of shape (4, rows) by key."""
        distinct_keys, group_indices = np.unique(keys, return_inverse=True)
        return cls(distinct_keys, np.array([np.bincount(group_indices, row, len(distinct_keys)) for row in terms]))

    def add_rows(self, keys: Array, terms: Array, *, is_numeric: bool) -> "GroupedSums":
        """Return the sums with more rows. Beyond `MAX_EXACT_KEYS`, adjacent keys that are ``is_numeric`` are merged."""
        total = self.from_rows(np.append(self.keys, keys), np.hstack([self.sums, terms]))
        return total.merge_adjacent(COMPRESSED_KEY_COUNT) if is_numeric and len(total.keys) > MAX_EXACT_KEYS else total

    def merge_adjacent(self, max_count: int) -> "GroupedSums":
        """Return at most ``max_count`` groups of about equal weight, and any of missing values.

        A group's key is its weighted mean key.
        """
        is_present = ~np.isnan(self.keys)
        if np.count_nonzero(is_present) <= max_count:
            return self
        weights = self.sums[0, is_present]
        # Capping a very common key's weight leaves enough groups for the others.
        capped = np.minimum(weights, weights.sum() / max_count)
        capped = np.minimum(capped, 2 * capped.sum() / max_count)
        bin_indices = np.minimum((capped.cumsum() - capped / 2) / capped.sum() * max_count, max_count - 1).astype(int)
        starts = np.flatnonzero(np.diff(bin_indices, prepend=-1))
        sums = np.add.reduceat(self.sums[:, is_present], starts, axis=1)
        keys = np.add.reduceat(weights * self.keys[is_present], starts) / sums[0]
        return GroupedSums(np.append(keys, self.keys[~is_present]), np.hstack([sums, self.sums[:, ~is_present]]))

    def compute_means(self) -> GroupMeans:
        """Return the means. Their interval comes from the residuals, so it assumes no distribution."""
        weight, actual, expected, squared_residuals = self.sums
        half_width = NORMAL_QUANTILE * np.sqrt(squared_residuals) / weight
        return GroupMeans(weight, actual / weight, expected / weight, half_width)


NO_SUMS = GroupedSums(np.zeros(0), np.zeros((4, 0)))
