"""The map from encoded features to a network's inputs: scaled and binned numbers, and sparse rows for embeddings."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from schuss.backends.queries import Query
from schuss.data.blocks import Array, Csr, Matrix

# The rows of `InputEncoding.table`.
CENTER = 0
INVERSE_SCALE = 1
LOW = 2
HIGH = 3


@dataclass(frozen=True, eq=False, repr=False)
class InputEncoding(Query):
    """Each feature is numeric, and gives one or more dense inputs, or else is one sparse input.

    Dense input ``j`` is ``clip((x - center[j]) * inverse_scale[j], low[j], high[j])``, where ``x`` is the feature
    ``numeric_features[columns[j]]``. Clipped to a narrow interval, it is one bin of a piecewise-linear encoding.
    """

    numeric_features: Array
    """Increasing indices."""
    columns: Array
    """Non-decreasing, and has every index of ``numeric_features``."""
    table: Array
    """Of shape (4, dense inputs)."""
    sparse_scales: Array
    """The factor on each of `sparse_features`."""

    @property
    def feature_count(self) -> int:
        return len(self.numeric_features) + len(self.sparse_scales)

    @cached_property
    def sparse_features(self) -> Array:
        """The indices of the features that are not numeric, in order."""
        return np.delete(np.arange(self.feature_count), self.numeric_features)

    def pad_features(self, feature_count: int) -> Self:
        """Return the encoding extended to ``feature_count`` features. The new ones are sparse, like the rarest."""
        scale = min(self.sparse_scales.min(initial=1.0), 1.0)
        scales = np.pad(self.sparse_scales, (0, feature_count - self.feature_count), constant_values=scale)
        return dataclasses.replace(self, sparse_scales=scales)

    def extract_numbers(self, X: Matrix) -> Array:
        """Return the numeric features of ``X`` as a dense matrix. It is ``X`` itself if that has no others."""
        if not isinstance(X, Csr):
            return X if X.shape[1] == len(self.numeric_features) else X.take(self.numeric_features, axis=1)
        numbers = np.zeros((X.shape[0], len(self.numeric_features)), X.data.dtype)
        if len(self.numeric_features):
            data, columns, indptr = _select_columns(X, self.numeric_features)
            numbers[np.repeat(np.arange(len(numbers)), np.diff(indptr)), columns] = data
        return numbers

    def compute_dense_inputs(self, X: Matrix) -> Array:
        """Return the dense inputs in float64. A value that is not finite gives NaN, and is not clipped."""
        numbers = self.extract_numbers(X)
        if len(self.columns) > len(self.numeric_features):
            numbers = numbers.take(self.columns, axis=1)
        inputs: Array = np.subtract(numbers, self.table[CENTER], dtype=float)
        inputs *= self.table[INVERSE_SCALE]
        np.clip(inputs, self.table[LOW], self.table[HIGH], out=inputs)
        inputs[~np.isfinite(numbers)] = np.nan
        return inputs

    def compute_sparse_inputs(self, X: Matrix, dtype: str) -> Csr:
        """Return the sparse inputs, with a column for each of `sparse_features`."""
        if isinstance(X, Csr):
            data, columns, indptr = _select_columns(X, self.sparse_features)
        else:
            values = X.take(self.sparse_features, axis=1)
            rows, columns = np.nonzero(values)
            data = values[rows, columns]
            indptr = np.concatenate([[0], np.bincount(rows, minlength=len(X)).cumsum()])
        scaled = (data * self.sparse_scales[columns]).astype(dtype, copy=False)
        return Csr(scaled, columns.astype(np.uint32), indptr, len(self.sparse_scales))


def _select_columns(X: Csr, features: Array) -> tuple[Array, Array, Array]:
    """Return the ``data``, ``indices`` and ``indptr`` of ``X[:, features]``."""
    positions = np.full(X.column_count, -1, np.int32)
    positions[features] = np.arange(len(features))
    columns = positions.take(X.indices[X.entry_range])
    entries = np.flatnonzero(columns >= 0)
    indptr = entries.searchsorted(X.indptr - X.indptr[0])
    return X.data[X.entry_range].take(entries), columns.take(entries), indptr
