"""Assembly of the entries of all terms into one dense or sparse matrix."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
from numpy.typing import DTypeLike

from schuss.data.blocks import Array, Csr
from schuss.features.terms.base import Slot

CHUNK_VALUE_COUNT = 2**17
"""Columns are transposed into rows in chunks of this many values, which fit in the cache."""

MIN_CHUNK_ROW_COUNT = 2048


def assemble_dense_matrix(slots: Sequence[Slot], row_count: int, feature_count: int, dtype: DTypeLike) -> Array:
    """Return the entries of ``slots`` as a C-ordered array."""
    is_fully_written = sum(isinstance(slot.feature_indices, int) for slot in slots) == feature_count
    matrix: Array = (np.empty if is_fully_written else np.zeros)((row_count, feature_count), dtype)
    chunk_size = max(CHUNK_VALUE_COUNT // feature_count, MIN_CHUNK_ROW_COUNT)
    for start in range(0, row_count, chunk_size):
        rows = slice(start, start + chunk_size)
        columns = matrix[rows].T
        for feature_indices, values in slots:
            if isinstance(feature_indices, int):
                columns[feature_indices] = values[rows] if isinstance(values, np.ndarray) else values
            else:
                row_indices = np.flatnonzero(feature_indices[rows] >= 0)
                selected_values = values[rows][row_indices] if np.ndim(values) else values  # type: ignore[index]
                columns[feature_indices[rows][row_indices], row_indices] = selected_values
    return matrix


def assemble_sparse_matrix(
    slots: Sequence[Slot], sparse_rows: Sequence[Csr], row_count: int, feature_count: int
) -> Csr:
    """Return the entries of ``slots`` and ``sparse_rows`` as one matrix. A row's indices need not be sorted."""
    matrices = [_convert_slots(slots, row_count, feature_count), *sparse_rows] if slots else sparse_rows
    indptr = reduce(np.add, [matrix.indptr for matrix in matrices]).astype(np.int32)
    if len(matrices) == 1:
        return Csr(matrices[0].data.astype(np.float64, copy=False), matrices[0].indices, indptr, feature_count)
    data = np.empty(indptr[-1])
    indices = np.empty(indptr[-1], np.int32)
    write_offsets = indptr[:-1].astype(np.int64)
    for matrix in matrices:
        lengths = np.diff(matrix.indptr)
        destinations = np.repeat(write_offsets - matrix.indptr[:-1], lengths) + np.arange(len(matrix.data))
        data[destinations] = matrix.data
        indices[destinations] = matrix.indices
        write_offsets += lengths
    return Csr(data, indices, indptr, feature_count)


def _convert_slots(slots: Sequence[Slot], row_count: int, feature_count: int) -> Csr:
    """Return the non-zero entries of ``slots`` as a sparse matrix."""
    indices = np.empty((len(slots), row_count), np.int32)
    data = np.empty((len(slots), row_count))
    for slot_index, slot in enumerate(slots):
        indices[slot_index] = slot.feature_indices
        data[slot_index] = slot.values
    is_stored = (indices >= 0) & (data != 0)
    if is_stored.all():
        return Csr(data.T.ravel(), indices.T.ravel(), np.arange(row_count + 1) * len(slots), feature_count)
    indptr = np.concatenate([[0], np.cumsum(is_stored.sum(axis=0, dtype=np.int32))])
    mask = is_stored.T.ravel()
    return Csr(data.T.ravel()[mask], indices.T.ravel()[mask], indptr, feature_count)
