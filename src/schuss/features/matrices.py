"""Recognition of arrays and tables, and conversion of arrays to the matrix formats that the kernels read."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from schuss.data import device
from schuss.data.blocks import Array, Csr, Matrix
from schuss.data.device import ForeignArray
from schuss.errors import DataError
from schuss.io.input_types import is_arrow_stream, is_files

InputData = Any
"""What a user passes as rows: paths, a frame, a mapping, records or an array. It is duck-typed."""

FLOAT_DTYPES = (np.dtype(np.float64), np.dtype(np.float32))


def is_table(data: InputData) -> bool:
    """Return whether ``data`` has named columns, as files, frames, mappings and records do."""
    if type(data) is np.ndarray:
        return data.dtype.names is not None
    if hasattr(type(data), "tocsr"):  # a DOK matrix is a mapping too
        return False
    if isinstance(data, list | tuple) and data and isinstance(data[0], Mapping):
        return True
    has_columns = hasattr(data, "columns") or hasattr(data, "schema")
    return is_files(data) or isinstance(data, Mapping) or has_columns or is_arrow_stream(data)


def is_pandas_frame(data: InputData) -> bool:
    """Return whether ``data`` is a pandas data frame, without importing pandas."""
    return type(data).__name__ == "DataFrame" and type(data).__module__.startswith("pandas")


def is_real_dtype(dtype: np.dtype[Any]) -> bool:
    """Return whether ``dtype`` is an integer or float type of at most 64 bits."""
    return dtype.kind in "iuf" and dtype.itemsize <= 8


def is_real_matrix(X: ForeignArray, column_count: int) -> bool:
    """Return whether ``X`` is 2-D with ``column_count`` columns of real numbers."""
    return X.shape[1:] == (column_count,) and is_real_dtype(X.dtype)


def get_real_column_names(data: InputData) -> list[str] | None:
    """Return the column names of a pandas frame if they are distinct strings and all its dtypes are real, else None."""
    if not is_pandas_frame(data):
        return None
    if not all(isinstance(dtype, np.dtype) and is_real_dtype(dtype) for dtype in set(data.dtypes.tolist())):
        return None
    names: list[str] = data.columns.tolist()
    return names if set(map(type, names)) == {str} and len(set(names)) == len(names) else None


def as_matrix(data: ForeignArray, feature_count: int | None = None) -> Matrix:
    """Return ``data`` as a C-ordered float array or `Csr`, copied only if necessary.

    A 1-D sequence is one column, or one row if a model's ``feature_count`` is above 1.
    """
    if type(data) is np.ndarray and data.ndim == 2 and data.dtype in FLOAT_DTYPES and data.flags.carray:
        return data
    if device.is_on_device(data):
        return device.as_csr(data) or _as_2d(device.as_float_array(data), feature_count)
    if hasattr(data, "tocsr"):
        return _as_csr(data if data.ndim == 2 else data.reshape(1, -1))
    try:
        is_masked = hasattr(data, "recordmask")
        array = _as_float_array(np.ma.filled(data.astype(float), np.nan) if is_masked else np.asarray(data))
    except (TypeError, ValueError) as error:
        raise DataError(
            f"The data must be rows of numbers, all of one length ({error}). For categories or text, pass a data frame."
        ) from None
    return _as_2d(array, feature_count)


def _as_2d(array: Array, feature_count: int | None) -> Array:
    """Return a 1-D or 2-D ``array`` as 2-D, by the rule of `as_matrix`."""
    if array.ndim == 1:
        return array[:, None] if feature_count in (None, 1) else array[None, :]
    if array.ndim != 2:
        raise DataError(f"The data must have rows and columns, but its shape is {array.shape}.")
    return array


def _as_float_array(values: Array) -> Array:
    """Return ``values`` as aligned, C-ordered float32 or float64."""
    if values.dtype.kind in "cmMV":
        raise DataError(f"{values.dtype} is not a type of real number")
    return np.require(values, values.dtype if values.dtype in FLOAT_DTYPES else np.float64, ["C", "A", "E"])


def _as_csr(data: ForeignArray) -> Csr:
    """Return a SciPy sparse matrix as `Csr`. Duplicate entries are summed in a copy."""
    matrix = data.tocsr()
    # SciPy caches this flag on the caller's matrix, but would have to scan the converted copy.
    if not (data if data.format == "csc" else matrix).has_canonical_format:
        matrix = matrix.astype(_as_float_array(matrix.data[:0]).dtype, copy=True)
        matrix.sum_duplicates()
    indices = np.ascontiguousarray(matrix.indices)
    indptr = np.ascontiguousarray(matrix.indptr)
    return Csr(_as_float_array(matrix.data), indices, indptr, matrix.shape[1])
