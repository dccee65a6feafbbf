"""Compile `InputEncoding.compute_dense_inputs` into a callback that loads a batch's rows."""

import functools
from typing import Any

import numpy as np
from numba import types

from schuss.backends.cpu.compilation import compile_callback, register_inline
from schuss.backends.cpu.intrinsics import prefetch_items, view_vector
from schuss.backends.cpu.loss_kernels import Pointer
from schuss.backends.cpu.tiles import PREFETCH_DISTANCE


@register_inline
def _scale_value(value: float, table: Pointer, input_count: int, j: int) -> float:
    """Return input ``j`` for a feature's ``value``. The clip keeps NaN, so that divergence reports it."""
    scaled: float = (value - table[j]) * table[input_count + j]
    low: float = table[2 * input_count + j]
    high: float = table[3 * input_count + j]
    scaled = low if scaled < low else scaled
    return high if scaled > high else scaled


def _load_inputs(
    X: Pointer,
    column_count: int,
    table: Pointer,
    columns: Pointer,
    input_count: int,
    start: int,
    stop: int,
    rows: Pointer,
    row_count: int,
    out: Pointer,
    out_stride: int,
) -> None:
    """Write the inputs from ``start`` to ``stop`` of ``rows`` to the same columns of ``out``.

    ``table`` is `InputEncoding.table`, and input ``j`` reads ``columns[j]``.
    """
    if start == stop:
        return
    first_column = np.intp(columns[start])
    read_count = np.intp(columns[stop - 1]) + 1 - first_column
    for i in range(row_count):
        if i + PREFETCH_DISTANCE < row_count:
            next_start = rows[i + PREFETCH_DISTANCE] * column_count + first_column
            prefetch_items(view_vector(X, 0, 0), next_start, read_count, False)
        inputs = view_vector(out, i * out_stride + start, stop - start)
        if input_count == column_count:
            values = view_vector(X, rows[i] * column_count + start, stop - start)
            for j in range(stop - start):
                inputs[j] = _scale_value(values[j], table, input_count, start + j)
        else:
            values = view_vector(X, rows[i] * column_count, column_count)
            input_columns = view_vector(columns, start, stop - start)
            for j in range(stop - start):
                inputs[j] = _scale_value(values[input_columns[j]], table, input_count, start + j)


@functools.cache
def compile_loader(stored_dtype: str, dtype: str) -> Any:
    """Return `_load_inputs` for rows and a table of ``stored_dtype``, and inputs of ``dtype``."""
    stored = types.CPointer(getattr(types, stored_dtype))
    indices = types.CPointer(types.uint32)
    size = types.intp
    signature = types.void(
        stored, size, stored, indices, size, size, size, indices, size, types.CPointer(getattr(types, dtype)), size
    )
    return compile_callback(_load_inputs, signature, f"{np.dtype(stored_dtype)} {dtype}", cache=True)
