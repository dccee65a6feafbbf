"""Kernels for Gram matrices of narrow or sparse rows: sums of ``weight * x x'``, where ``x`` is a centered row and a 1.

The sums accumulate in a ``triangle``. Dense rows fill its lower half. Sparse rows add each pair of entries to either
half, and are shifted only in the columns without zeros; `assemble_gram_kernel` subtracts the remaining shift.
"""

import math

import numpy as np

from schuss.backends.cpu.compilation import lazy_kernel, register_inline
from schuss.backends.cpu.row_access import KernelMatrix, add_row, as_readonly, get_entry, get_entry_range
from schuss.backends.cpu.simd import BLOCK_BYTES, BLOCK_ROWS, add_gram_block, copy_centered_row
from schuss.backends.cpu.tiles import prefetch_tile
from schuss.data.blocks import Array

SPARSE_TILE_ROWS = 8


@register_inline
def add_dense_outer_products(
    X: KernelMatrix, rows: Array, weights: Array, shift: Array, workspace: tuple[Array, ...], triangle: Array
) -> None:
    """Add the outer products of dense ``rows`` to ``triangle``.

    Positive ``weights`` must come first, and all are overwritten. ``workspace[0]`` receives the scaled rows.
    """
    scaled_rows = workspace[0]
    width = len(shift)
    total_weight = triangle[width, width]
    positive_count = 0
    for i in range(len(rows)):
        total_weight += weights[i]
        positive_count += weights[i] > 0
        weights[i] = math.sqrt(abs(weights[i]))
    for i in range(len(rows)):
        copy_centered_row(X, shift, scaled_rows, rows[i], i, weights[i])
        scaled_rows[i, np.uintp(width)] = weights[i]
    for top in range(0, width + 1, BLOCK_ROWS):
        for left in range(0, min(top + BLOCK_ROWS, width), BLOCK_BYTES // scaled_rows.itemsize):
            add_gram_block(triangle, scaled_rows, top, left, positive_count, len(rows))
    triangle[width, width] = total_weight  # a block for the last column would hold little else


@register_inline
def add_unpacked_outer_products(
    X: KernelMatrix, rows: Array, weights: Array, shift: Array, workspace: tuple[Array, ...], triangle: Array
) -> None:
    """Do the same for sparse rows by unpacking them, which is faster if they are narrow or mostly non-zero."""
    _, dense_rows, positions = workspace
    for i in range(len(rows)):
        for j in range(dense_rows.shape[1]):
            dense_rows[i, j] = 0.0
        add_row(X, rows[i], 1.0, dense_rows[i])
    add_dense_outer_products(dense_rows, positions[: len(rows)], weights, shift, workspace, triangle)


def allocate_sparse_gram_workspace(slots: Array, column_count: int) -> tuple[Array, ...]:
    """Return the workspace of `add_sparse_outer_products`. ``slots`` maps each column to its index in it, or to -1."""
    return slots, np.empty(column_count + 2, np.uint32), np.empty(column_count + 2)


@register_inline
def add_sparse_outer_products(
    X: KernelMatrix, rows: Array, weights: Array, shift: Array, workspace: tuple[Array, ...], triangle: Array
) -> None:
    """Add the outer products of the non-zero entries of ``rows``. ``shift`` ends with a 0 for the intercept."""
    slots, indices, values = workspace
    one = np.uintp(1)
    for i in range(len(rows)):
        weight = weights[i]
        count = np.uintp(0)
        for position in get_entry_range(X, rows[i]):
            column, value = get_entry(X, rows[i], position)
            indices[count] = slots[column]
            values[count] = value - shift[slots[column]]
            count += np.uintp(slots[column] >= 0)
        indices[count] = len(shift) - 1
        values[count] = 1.0
        # Two matrix rows at a time share their loads. An unpaired entry is the first, which adds only its square.
        start = one - (count & one)
        triangle[indices[0], indices[0]] += start * weight * values[0] * values[0]
        for a in range(start, count, one + one):
            first_index = indices[a]
            second_index = indices[a + one]
            first_factor = weight * values[a]
            second_factor = weight * values[a + one]
            for b in range(np.uintp(a + one)):
                index = indices[b]
                entry = values[b]
                triangle[first_index, index] += first_factor * entry
                triangle[second_index, index] += second_factor * entry
            triangle[second_index, second_index] += second_factor * values[a + one]


@lazy_kernel
def _sparse_gram_kernel(
    X: KernelMatrix, rows: Array, weights: Array, shift: Array, workspace: tuple[Array, ...], triangle: Array
) -> None:
    """Run `add_sparse_outer_products` with prefetching."""
    for start in range(0, len(rows), SPARSE_TILE_ROWS):
        prefetch_tile(X, rows, start + SPARSE_TILE_ROWS, SPARSE_TILE_ROWS)
        add_sparse_outer_products(
            X, rows[start : start + SPARSE_TILE_ROWS], weights[start:], shift, workspace, triangle
        )


@lazy_kernel
def assemble_gram_kernel(
    triangles: Array, remaining_shift: Array, free_mask: Array, scale: float, diagonal: Array, grams: Array
) -> None:
    """Store the symmetric matrix of each triangle, times ``scale`` and plus ``diagonal``, in ``grams``.

    ``remaining_shift`` is empty for dense products. Outside ``free_mask``, rows and columns are the identity's.
    """
    shift = remaining_shift
    last = np.uintp(len(free_mask) - 1)
    for p in range(len(grams)):
        triangle = triangles[p]
        gram = grams[p]
        for i in range(np.uintp(len(free_mask))):
            for j in range(i + np.uintp(1)):
                total = triangle[i, j]
                if len(shift):
                    centered_sum = triangle[last, last] * shift[j] - triangle[last, j]
                    total += centered_sum * shift[i] - triangle[last, i] * shift[j]
                    total += triangle[j, i] * (j < i)
                gram[i, j] = gram[j, i] = total * scale if free_mask[i] & free_mask[j] else 0.0
            gram[i, i] += diagonal[i] if free_mask[i] else 1.0


def compute_sparse_gram(
    X: KernelMatrix, layout: str, rows: Array, weights: Array, slots: Array, shift: Array, remaining_shift: Array
) -> Array:
    """Return the Gram matrix of sparse ``rows`` in the columns that have ``slots``, and the intercept.

    The columns are centered at ``shift + remaining_shift``. Both end with a 0, and ``shift`` is 0 in any column that
    has zeros.
    """
    size = len(shift)
    triangles = np.zeros((1, size, size))
    gram = np.empty((size, size))
    workspace = allocate_sparse_gram_workspace(slots, size - 1)
    _sparse_gram_kernel(layout)(X, rows, as_readonly(weights), shift, workspace, triangles[0])
    assemble_gram_kernel()(triangles, remaining_shift, np.ones(size, bool), 1.0, np.zeros(size), gram[None])
    return gram
