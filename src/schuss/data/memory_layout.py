"""Parallel conversion of column-major and strided matrices to the row-major layout that training reads."""

import itertools

import numpy as np

from schuss.data.blocks import Array
from schuss.data.device import ForeignArray
from schuss.parallel import count_cores, parallel_map

MIN_VALUES_PER_THREAD = 2**18
"""Copying fewer values takes less time than waking a thread."""

# A CSC matrix that reaches both thresholds is faster to copy and read as a dense array.
MIN_DENSIFY_DENSITY = 0.4
MIN_DENSIFY_ROWS_PER_COLUMN = 20


def to_row_major(data: ForeignArray, thread_count: int | None, *, may_densify: bool) -> ForeignArray:
    """Return ``data`` as a C-ordered float array if that is faster than a serial conversion, and otherwise unchanged.

    Pass ``may_densify=False`` for a first-order optimizer, whose updates differ between sparse and dense rows.
    """
    if type(data) is np.ndarray:
        is_row_major = data.dtype.char in "fd" and data.flags.c_contiguous
        should_copy = not is_row_major and data.ndim == 2 and data.size >= 2 * MIN_VALUES_PER_THREAD
    else:
        should_copy = may_densify and _is_nearly_dense_csc(data)
    if not should_copy or data.dtype.kind not in "biuf":
        return data
    output = np.empty(data.shape, np.float32 if data.dtype == np.float32 else np.float64)
    chunk_count = max(1, min(thread_count or count_cores(), output.size // MIN_VALUES_PER_THREAD))

    def copy_chunk(index: int) -> None:
        _copy_rows(data, output, len(output) * index // chunk_count, len(output) * (index + 1) // chunk_count)

    parallel_map(copy_chunk, range(chunk_count), chunk_count)
    return output


def _is_nearly_dense_csc(data: ForeignArray) -> bool:
    """Return whether ``data`` is a canonical SciPy CSC matrix that reaches the thresholds for densifying."""
    if not (type(data).__module__.startswith("scipy.") and data.format == "csc"):
        return False
    row_count, column_count = data.shape
    return bool(
        data.nnz >= MIN_DENSIFY_DENSITY * row_count * column_count
        and row_count >= MIN_DENSIFY_ROWS_PER_COLUMN * column_count
        and data.has_canonical_format
    )


def _copy_rows(data: ForeignArray, output: Array, start: int, stop: int) -> None:
    """Copy rows ``start`` to ``stop`` of an array or CSC matrix into ``output``."""
    if type(data) is np.ndarray:
        output[start:stop] = data[start:stop]
        return
    # SciPy's conversion to a C-ordered array goes through CSR, which takes longer than this loop.
    output[start:stop] = 0
    row_bounds = np.array([start, stop], data.indices.dtype)
    for column, (first, last) in zip(output.T, itertools.pairwise(data.indptr.tolist()), strict=True):
        row_indices = data.indices[first:last]
        entries = slice(*row_indices.searchsorted(row_bounds).tolist())
        column[row_indices[entries].astype(np.intp)] = data.data[first:last][entries]
