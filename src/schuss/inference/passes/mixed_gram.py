"""The Gram matrix of sparse rows of which many columns are dense, as in a table of numbers and categories.

The dense columns are gathered into tiles, so that their products, which are most of the work, use SIMD.
"""

import numpy as np

from schuss.backends.cpu.compilation import lazy_kernel
from schuss.backends.cpu.row_access import KernelMatrix, as_readonly, get_entry, get_entry_range, to_kernel_matrix
from schuss.backends.cpu.simd import BLOCK_BYTES, BLOCK_ROWS, add_gram_block, copy_centered_row, vectorize_loop
from schuss.data.blocks import Array, Matrix

TILE_ROWS = 64
BLOCK_COLUMNS = BLOCK_BYTES // 8


@vectorize_loop
def _add_scaled_tile_row(j: int, args: tuple[Array, int, float, Array, int], _: None) -> None:
    gram, index, factor, tile, i = args
    gram[index, j] += factor * tile[i, j]


@lazy_kernel
def _mixed_gram_kernel(
    X: KernelMatrix, rows: Array, roots: Array, slots: Array, center: Array, workspace: tuple[Array, ...], gram: Array
) -> None:
    """Add the products of the dense columns to the lower half of ``triangle``, and all others to ``gram``.

    The slots below ``len(center)`` are dense. ``gram`` plus its transpose then holds the other products.
    """
    triangle, tile, zeros, indices, values = workspace
    dense_count = np.uintp(len(center))
    for start in range(0, len(rows), TILE_ROWS):
        row_count = min(TILE_ROWS, len(rows) - start)
        for i in range(np.uintp(row_count)):
            row = rows[np.uintp(start) + i]
            root = roots[np.uintp(start) + i]
            copy_centered_row(zeros, center, tile, 0, i, root)
            count = np.uintp(0)
            for position in get_entry_range(X, row):
                column, value = get_entry(X, row, position)
                slot = np.uintp(slots[column])
                if slot < dense_count:
                    tile[i, slot] = (value - center[slot]) * root
                elif slots[column] >= 0:
                    indices[count] = slot
                    values[count] = value * root
                    count += np.uintp(1)
            for a in range(count):
                _add_scaled_tile_row(0, len(center), (gram, indices[a], values[a], tile, i), None)
                for b in range(a):
                    gram[indices[a], indices[b]] += values[a] * values[b]
                gram[indices[a], indices[a]] += values[a] * values[a] / 2
        for top in range(0, len(center), BLOCK_ROWS):
            for left in range(0, min(top + BLOCK_ROWS, len(center)), BLOCK_COLUMNS):
                add_gram_block(triangle, tile, top, left, row_count, row_count)


def compute_mixed_gram(X: Matrix, rows: Array, roots: Array, columns: Array, center: Array, is_dense: Array) -> Array:
    """Return the sum of ``z z'`` for ``z = roots[i] * [X[rows[i], columns] - center, 1]``.

    ``center`` and the mask ``is_dense`` have an entry for each of ``columns``. Only a dense column has a center.
    """
    # The intercept is a dense column of zeros with a center of -1.
    positions = np.argsort(np.argsort(np.append(~is_dense, False), kind="stable"))
    dense_center = np.append(center[is_dense], -1.0)
    dense_count = len(dense_center)
    slots = np.full(X.shape[1], -1, np.int32)
    slots[columns] = positions[:-1]
    size = len(positions)
    padded_count = (dense_count + BLOCK_ROWS + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS * BLOCK_COLUMNS
    triangle = np.zeros((padded_count, padded_count))
    tile = np.zeros((TILE_ROWS, padded_count))
    workspace = triangle, tile, np.zeros((1, dense_count)), np.empty(size, np.uint32), np.empty(size)
    gram = np.zeros((size, size))
    kernel_matrix, layout = to_kernel_matrix(X)
    _mixed_gram_kernel(layout)(kernel_matrix, rows, as_readonly(roots), slots, dense_center, workspace, gram)
    dense_products = triangle[:dense_count, :dense_count]
    gram[:dense_count, :dense_count] = np.tril(dense_products) - np.diag(dense_products.diagonal()) / 2
    return np.asarray((gram + gram.T)[np.ix_(positions, positions)])
