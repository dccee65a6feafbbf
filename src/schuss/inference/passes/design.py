"""The coordinates in which inference sums its matrices: an intercept and centered features, whitened if necessary."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from schuss.backends.block_operator import BlockOperator
from schuss.backends.queries import DiagonalMetric, EvaluationPoint, HessianSample
from schuss.data.blocks import Array
from schuss.inference.passes.mixed_gram import compute_mixed_gram
from schuss.problem.statistics import FeatureStatistics

CHUNK_VALUES = 2**18
"""The most values in a dense copy of some rows."""

MIN_MIXED_GRAM_NUMBERS = 10
"""From this many numeric columns in sparse rows, `compute_mixed_gram` is a quarter faster; at 20, twice as fast."""


@dataclass(frozen=True, eq=False, repr=False)
class Design:
    """The working features ``[1, x[columns] - center[columns]] @ whitening``, without the 1 if there is no intercept.

    Working parameters have shape (contrasts, `size`), or are flattened in that order. Stored parameters have shape
    (contrasts, feature_count + 1), with the intercept last, and are in the user's units.

    Attributes
    ----------
    center, scale, dense_mask, numeric_mask : ndarray of shape (feature_count,)
        Each feature's center, its typical deviation from that, whether it has no zeros, and whether it is constant or
        a number that is often non-zero. Only the last kind has a center.
    whitening
        None stands for the identity. Otherwise the working features have a mean square of about 1.
    """

    columns: Array
    has_intercept: bool
    center: Array
    scale: Array
    dense_mask: Array
    numeric_mask: Array
    whitening: Array | None = None

    @classmethod
    def from_statistics(cls, statistics: FeatureStatistics, is_excluded: Array, has_intercept: bool) -> Self:
        """Return the design of all features but those in the mask ``is_excluded``."""
        center, scale = statistics.compute_standardization(has_intercept)
        numeric_mask = statistics.is_dense_numeric() | (center != 0)
        return cls(np.flatnonzero(~is_excluded), has_intercept, center, scale, statistics.has_no_zeros, numeric_mask)

    @classmethod
    def from_feature_count(cls, count: int) -> Self:
        """Return the design of an intercept and ``count`` features as they are."""
        return cls(np.arange(count), True, np.zeros(count), np.ones(count), *np.zeros((2, count), bool))

    @property
    def size(self) -> int:
        return len(self.columns) + self.has_intercept

    @property
    def parameter_indices(self) -> Array:
        """The index among the stored parameters of each working feature before whitening."""
        return np.append(len(self.center), self.columns) if self.has_intercept else self.columns

    @property
    def working_scale(self) -> Array:
        """The typical magnitude of each working feature."""
        return np.append(self.scale, 1.0)[self.parameter_indices] if self.whitening is None else np.ones(self.size)

    def remove_features(self, working_indices: Array) -> Self:
        """Return the design, not whitened, without these working features."""
        columns = np.delete(self.columns, working_indices - self.has_intercept)
        return dataclasses.replace(self, columns=columns, whitening=None)

    def to_stored(self, working: Array) -> Array:
        """Return the stored parameters of ``working``, of shape (..., size)."""
        if self.whitening is not None:
            working = working @ self.whitening.T
        stored = np.zeros((*working.shape[:-1], len(self.center) + 1))
        stored[..., self.parameter_indices] = working
        stored[..., -1] -= stored[..., :-1] @ self.center
        return stored

    def project_rows(self, stored: Array) -> Array:
        """Return the working form of gradients or sums of rows, of shape (..., feature_count + 1)."""
        indices = self.parameter_indices
        working: Array = stored[..., indices] - stored[..., -1:] * np.append(self.center, 0.0)[indices]
        return working if self.whitening is None else working @ self.whitening

    def project_penalty(self, strengths: Array) -> Array:
        """Return the working form of the diagonal matrix of ``strengths``, whose last entry, the intercept's, is 0."""
        diagonal = strengths[self.parameter_indices]
        return np.diag(diagonal) if self.whitening is None else (self.whitening.T * diagonal) @ self.whitening

    @cached_property
    def _basis(self) -> Array:
        """The stored parameters whose scores are the working features."""
        return self.to_stored(np.eye(self.size))

    def sum_outer_products(self, operator: BlockOperator, point: EvaluationPoint, rows: Array, roots: Array) -> Array:
        """Return the sum of ``z z'`` for ``z = kron(roots[i], working features of rows[i])``."""
        root_count = roots.shape[1]
        if self.whitening is not None:
            return self._sum_whitened_products(operator, rows, roots)
        sample = HessianSample(point, DiagonalMetric(self.center, self.scale, self.dense_mask), 0, None)
        is_numeric = self.numeric_mask[self.columns]
        if root_count == 1 and operator.is_sparse and is_numeric.sum() >= MIN_MIXED_GRAM_NUMBERS:
            center = self.center[self.columns]
            products = compute_mixed_gram(operator.block.X, rows, roots[:, 0], self.columns, center, is_numeric)
        elif root_count == 1:
            products = operator.compute_gram(rows, np.square(roots[:, 0]), self.columns, sample)
        else:
            products = operator.compute_cross_products(rows, roots, self.columns, sample)
        # The operator always appends the intercept.
        column_count = len(self.columns)
        order = np.append(column_count, np.arange(column_count))[column_count + 1 - self.size :]
        indices = np.add.outer(np.arange(root_count) * (column_count + 1), order).ravel()
        return products[np.ix_(indices, indices)]

    def _sum_whitened_products(self, operator: BlockOperator, rows: Array, roots: Array) -> Array:
        """Whiten each row before its outer product is formed, which would square the condition number."""
        width = roots.shape[1] * self.size
        total = np.zeros((width, width))
        for chunk in split_range(len(rows), max(CHUNK_VALUES // width, width)):
            features = operator.compute_scores(rows[chunk], self._basis)
            products = (roots[chunk, :, None] * features[:, None, :]).reshape(-1, width)
            total += products.T @ products
        return total


def split_range(count: int, chunk_size: int) -> list[slice]:
    """Return consecutive slices of ``chunk_size`` that cover ``range(count)``."""
    return [slice(start, start + chunk_size) for start in range(0, count, chunk_size)]
