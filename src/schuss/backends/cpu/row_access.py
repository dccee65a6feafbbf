"""Operations on one row of a dense or sparse matrix, which the CPU kernels inline.

Indices are unsigned wherever possible, which saves every access Numba's test for a negative index.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from schuss.backends.cpu.compilation import INLINE_OPTIONS, register_inline
from schuss.backends.cpu.intrinsics import PREFETCH_BYTES, prefetch_items
from schuss.data.blocks import Array, Csr, Matrix

type CsrArrays = tuple[Array, Array, Array]
"""The ``(data, indices, indptr)`` of a sparse matrix, with unsigned indices."""

type KernelMatrix = Any
"""A 2-D `Array` or `CsrArrays`. Numba resolves which at compile time, in a way that a type checker cannot follow."""

# Adding a Python int would make an unsigned index signed.
_ONE = np.uintp(1)
_TWO = np.uintp(2)
_THREE = np.uintp(3)
_FOUR = np.uintp(4)


def as_readonly(array: Array) -> Array:
    """Return a contiguous read-only view. Numba compiles separately for writable arrays, so inputs are never such."""
    view = np.ascontiguousarray(array).view()
    view.setflags(write=False)
    return view


def to_kernel_matrix(X: Matrix) -> tuple[KernelMatrix, str]:
    """Return ``X`` as kernels take it, and its layout: a string that identifies its type, for a kernel's variant."""
    if not isinstance(X, Csr):
        return as_readonly(X), X.dtype.char
    indices, indptr = (as_readonly(array).view(f"u{array.itemsize}") for array in (X.indices, X.indptr))
    return (as_readonly(X.data), indices, indptr), f"{X.data.dtype.char}{indices.itemsize}{indptr.itemsize}"


def dispatch_on_storage[Result](dense: Callable[..., Result], sparse: Callable[..., Result]) -> Callable[..., Result]:
    """Return a function for kernels that compiles to ``dense`` or ``sparse``, by the type of its first argument."""

    def call_implementation(*args: Any) -> Result:
        raise NotImplementedError("Only compiled code can call this function.")

    def select_implementation(*argument_types: Any) -> Callable[..., Result]:
        return register_inline(dense if isinstance(argument_types[0], types.Array) else sparse)

    call_implementation.overloaded = True  # type: ignore[attr-defined]
    overload(call_implementation, jit_options=INLINE_OPTIONS, strict=False)(select_implementation)
    return call_implementation


def _get_dense_range(X: Array, row: int) -> range:
    return range(np.uintp(0), np.uintp(X.shape[1]))


def _get_sparse_range(X: CsrArrays, row: int) -> range:
    _, _, indptr = X
    return range(np.uintp(indptr[np.uintp(row)]), np.uintp(indptr[np.uintp(row + 1)]))


get_entry_range = dispatch_on_storage(_get_dense_range, _get_sparse_range)
"""``get_entry_range(X, row)`` returns the positions of a row's stored entries."""


def _get_dense_entry(X: Array, row: int, position: int) -> tuple[int, float]:
    return position, X[np.uintp(row), position]


def _get_sparse_entry(X: CsrArrays, row: int, position: int) -> tuple[int, float]:
    data, indices, _ = X
    return indices[position], data[position]


get_entry = dispatch_on_storage(_get_dense_entry, _get_sparse_entry)
"""``get_entry(X, row, position)`` returns the column and the value at one of those positions."""


def _prefetch_dense_row(X: Array, row: int, is_nontemporal: bool) -> None:
    prefetch_items(X, np.intp(row) * X.shape[1], X.shape[1], is_nontemporal)


def _prefetch_sparse_row(X: CsrArrays, row: int, is_nontemporal: bool) -> None:
    data, indices, indptr = X
    start = np.intp(indptr[row])
    entry_count = np.intp(indptr[row + 1]) - start
    prefetch_items(data, start, entry_count, is_nontemporal)
    prefetch_items(indices, start, entry_count, is_nontemporal)


prefetch_row = dispatch_on_storage(_prefetch_dense_row, _prefetch_sparse_row)
"""``prefetch_row(X, row, is_nontemporal)`` starts loading a row."""


def _prefetch_dense_pages(X: Array, row: int, later_row: int, is_nontemporal: bool) -> None:
    prefetch_items(X, np.intp(row) * X.shape[1], 1, is_nontemporal)
    if X.strides[0] > PREFETCH_BYTES // 2:
        prefetch_items(X, np.intp(row + 1) * X.shape[1] - 1, 1, is_nontemporal)


def _prefetch_sparse_pages(X: CsrArrays, row: int, later_row: int, is_nontemporal: bool) -> None:
    data, indices, indptr = X
    prefetch_items(indptr, later_row, 1, False)
    prefetch_items(data, indptr[row], 1, is_nontemporal)
    prefetch_items(data, indptr[row + 1] - 1, 1, is_nontemporal)
    prefetch_items(indices, indptr[row], 1, is_nontemporal)


prefetch_row_pages = dispatch_on_storage(_prefetch_dense_pages, _prefetch_sparse_pages)
"""``prefetch_row_pages(X, row, later_row, is_nontemporal)`` starts the address translation of the pages that hold
``row``, and loading the ``indptr`` entry of ``later_row``."""


def _dot_dense_row(X: Array, row: int, vector: Array) -> float:
    total = 0.0
    for position in get_entry_range(X, row):
        column, value = get_entry(X, row, position)
        total += value * vector[column]
    return total


def _dot_sparse_row(X: CsrArrays, row: int, vector: Array) -> float:
    # LLVM does not vectorize scattered loads, so the loop is unrolled into four independent sums.
    data, indices, indptr = X
    position = np.uintp(indptr[np.uintp(row)])
    stop = np.uintp(indptr[np.uintp(row + 1)])
    sum_0 = sum_1 = sum_2 = sum_3 = 0.0
    while position + _FOUR <= stop:
        sum_0 += data[position] * vector[indices[position]]
        sum_1 += data[position + _ONE] * vector[indices[position + _ONE]]
        sum_2 += data[position + _TWO] * vector[indices[position + _TWO]]
        sum_3 += data[position + _THREE] * vector[indices[position + _THREE]]
        position += _FOUR
    while position < stop:
        sum_0 += data[position] * vector[indices[position]]
        position += _ONE
    return (sum_0 + sum_1) + (sum_2 + sum_3)


dot_row = dispatch_on_storage(_dot_dense_row, _dot_sparse_row)
"""``dot_row(X, row, vector)`` returns ``X[row] @ vector[:feature_count]``."""


def _copy_dense_row(X: Array, row: int, out: Array, out_row: int, limit_row: int) -> bool:
    for position in get_entry_range(X, row):
        column, value = get_entry(X, row, position)
        out[out_row, column] = value
    return True


def _copy_sparse_row(X: CsrArrays, row: int, out: CsrArrays, out_row: int, limit_row: int) -> bool:
    data, indices, indptr = X
    out_data, out_indices, out_indptr = out
    start = np.uintp(indptr[row])
    entry_count = np.uintp(len(get_entry_range(X, row)))
    out_start = np.uintp(out_indptr[out_row])
    if out_start + entry_count > out_indptr[limit_row]:
        return False
    for i in range(entry_count):
        out_data[out_start + i] = data[start + i]
    for i in range(entry_count):
        out_indices[out_start + i] = indices[start + i]
    out_indptr[out_row + 1] = out_start + entry_count
    return True


copy_row = dispatch_on_storage(_copy_dense_row, _copy_sparse_row)
"""``copy_row(X, row, out, out_row, limit_row)`` stores ``X[row]`` as ``out[out_row]`` and returns True, unless its
entries would overwrite those of ``out[limit_row]``."""


def make_entry_loop[Context](update: Callable[[int, float, Context], None]) -> Callable[..., None]:
    """Return a function of ``(X, row, context)`` that calls ``update(column, value, context)`` on each stored entry.

    Use it for a loop that stores by column. Some processors start no load until the addresses of all earlier stores
    are known, so a sparse row's columns are loaded four at a time, before their stores: up to three times as fast.
    """

    def update_dense_row(X: Array, row: int, context: Context) -> None:
        for column in get_entry_range(X, row):
            update(column, X[np.uintp(row), column], context)

    def update_sparse_row(X: CsrArrays, row: int, context: Context) -> None:
        data, indices, indptr = X
        position = np.uintp(indptr[np.uintp(row)])
        stop = np.uintp(indptr[np.uintp(row + 1)])
        while position + _FOUR <= stop:
            column_0 = indices[position]
            column_1 = indices[position + _ONE]
            column_2 = indices[position + _TWO]
            column_3 = indices[position + _THREE]
            update(column_0, data[position], context)
            update(column_1, data[position + _ONE], context)
            update(column_2, data[position + _TWO], context)
            update(column_3, data[position + _THREE], context)
            position += _FOUR
        while position < stop:
            update(indices[position], data[position], context)
            position += _ONE

    return dispatch_on_storage(update_dense_row, update_sparse_row)


@make_entry_loop
def _add_entries(column: int, value: float, context: tuple[float, Array]) -> None:
    factor, total = context
    total[column] += factor * value


@make_entry_loop
def _add_scaled_entries(column: int, value: float, context: tuple[float, Array, Array]) -> None:
    factor, scale, total = context
    total[column] += factor * value * scale[column]


@register_inline
def add_row(X: KernelMatrix, row: int, factor: float, total: Array) -> None:
    """Add ``factor * X[row]`` to ``total``."""
    _add_entries(X, row, (factor, total))


@register_inline
def add_scaled_row(X: KernelMatrix, row: int, factor: float, scale: Array, total: Array) -> None:
    """Add ``factor * X[row] * scale`` to ``total``."""
    _add_scaled_entries(X, row, (factor, scale, total))
