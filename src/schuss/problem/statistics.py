"""Summary statistics of the features and targets, and the standardization that follows from them."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from schuss.backends import reductions
from schuss.backends.executor import Executor
from schuss.backends.queries import TargetTransform
from schuss.backends.summaries import ColumnSummary, TargetSummary
from schuss.data.blocks import Array
from schuss.data.large_arrays import iter_chunks, map_chunks
from schuss.errors import DataError, HugeColumnError, format_option

MAX_SPARSE_DENSITY = 0.1
"""A feature with at most this fraction of non-zeros is not centered, which would make it dense."""

DENSITY_TOLERANCE = 1e-12
"""The relative margin that keeps rounding errors from moving a density across `MAX_SPARSE_DENSITY`."""


class FeatureScaling(NamedTuple):
    """The fields of these names in `Objective`."""

    center: Array
    scale: Array
    frozen: Array


def create_identity_scaling(feature_count: int) -> FeatureScaling:
    """Return the scaling under ``standardize=False``."""
    return FeatureScaling(np.zeros(feature_count), np.ones(feature_count), np.zeros(feature_count, bool))


class FeatureStatistics:
    """The weighted density, mean and variance of each feature. Unless ``is_exact``, they come from a subsample.

    Each is computed on first use. A caller that needs only a result of them saves their memory by `map_chunks`.
    """

    def __init__(self, summary: ColumnSummary, *, is_exact: bool = True) -> None:
        self.summary = summary
        self.is_exact = is_exact
        self.feature_count = len(summary.nonzero.weight)

    @cached_property
    def density(self) -> Array:
        return np.asarray(self.summary.nonzero.weight / self.summary.weight)

    @cached_property
    def has_no_zeros(self) -> Array:
        return np.asarray(self.summary.nonzero.weight >= self.summary.weight)

    @cached_property
    def mean(self) -> Array:
        return np.asarray(self.density * self.summary.nonzero.mean)

    @cached_property
    def variance(self) -> Array:
        nonzero = self.summary.nonzero
        return np.asarray(nonzero.scatter / self.summary.weight + self.mean * (nonzero.mean - self.mean))

    def select_features(self, indices: slice | Array) -> "FeatureStatistics":
        """Return the statistics of the features ``indices``."""
        if isinstance(indices, slice) and indices == slice(0, self.feature_count):
            return self
        return FeatureStatistics(self.summary.select_columns(indices), is_exact=self.is_exact)

    def map_chunks(self, function: Callable[["FeatureStatistics"], Sequence[Array]]) -> Sequence[Array]:
        """Return the vectors ``function(self)``, computed for a chunk of the features at a time."""
        return map_chunks(lambda chunk: function(self.select_features(chunk)), self.feature_count)

    def is_dense_numeric(self) -> Array:
        """Return a mask of the features that are neither indicators nor mostly zero."""
        nonzero = self.summary.nonzero
        is_indicator = (nonzero.mean == 1) & (nonzero.scatter == 0)
        mask: Array = (self.density > MAX_SPARSE_DENSITY * (1 + DENSITY_TOLERANCE)) & ~is_indicator
        return mask

    def compute_standardization(self, fit_intercept: bool) -> tuple[Array, Array]:
        """Return the center and scale of each feature under ``standardize=True``.

        A dense numeric feature gets its mean and standard deviation. An indicator or a mostly zero feature is not
        centered. Its scale, like a constant feature's, is the root mean square of its non-zeros.
        """
        nonzero = self.summary.nonzero
        is_dense = self.is_dense_numeric()
        is_constant = self.variance <= 0
        nonzero_mean_square = nonzero.mean**2 + nonzero.scatter / (nonzero.weight + (nonzero.weight == 0))
        scale = np.sqrt(np.where(~is_dense | is_constant, nonzero_mean_square, self.variance))
        center = self.mean * ((is_dense | is_constant) & fit_intercept)
        return center, scale + (scale == 0)

    def compute_scaling(self, fit_intercept: bool) -> FeatureScaling:
        """Return `compute_standardization`, and freeze the constant features, which duplicate the intercept."""

        def scale_chunk(chunk: FeatureStatistics) -> FeatureScaling:
            center, scale = chunk.compute_standardization(fit_intercept)
            return FeatureScaling(center, scale, chunk.has_no_zeros & (chunk.variance <= 0) & fit_intercept)

        return FeatureScaling(*self.map_chunks(scale_chunk))


def summarize_targets(executor: Executor, target_transform: TargetTransform) -> TargetSummary:
    """Summarize the transformed targets of the rows of positive weight. Raise `DataError` if there are none."""
    summary = executor.map_reduce(reductions.summarize_targets, target_transform, whole_blocks=True)
    if summary is None:
        cause = "holding rows out" if target_transform.holdouts else "weighting"
        options = f"{format_option('validation')} or {format_option('class_weight')}"
        raise DataError(f"No rows are left after {cause}. Give more rows, or change {options}.")
    return summary


def summarize_features(executor: Executor, target_transform: TargetTransform) -> FeatureStatistics:
    """Return exact statistics, in one pass. Raise `HugeColumnError` if a variance overflows."""
    from schuss.backends.wide_summary import needs_shared_table, summarize_in_shared_table  # imports Numba

    if needs_shared_table(executor):
        statistics = FeatureStatistics(summarize_in_shared_table(executor, target_transform))
    else:
        statistics = FeatureStatistics(executor.map_reduce(reductions.summarize_features, target_transform))
    for chunk in iter_chunks(statistics.feature_count):
        variance = statistics.select_features(chunk).variance
        if not math.isfinite(variance.sum()):
            raise HugeColumnError(chunk.start + int(np.argmin(np.isfinite(variance))))
    return statistics
