"""The order in which an epoch on the CPU visits a block's rows."""

import numpy as np

from schuss.backends.cpu.compilation import lazy_kernel, register_inline
from schuss.data.blocks import Array
from schuss.formulas.shuffling import count_permutation_bits, permute_index

BUFFER_SIZE = 256
"""Indices permuted together, in vectorized code. It divides every range that `count_permutation_bits` gives."""

register_inline(permute_index)


@lazy_kernel
def _shuffle_kernel(
    keys: Array, mask: np.uint32, shift: np.uint32, row_count: int, buffer: Array, order: Array
) -> None:
    """Write each epoch's permutation of ``range(row_count)`` into ``order``, which needs one extra element.

    It permutes ``0 .. mask`` and drops the images from ``row_count`` on, without a branch.
    """
    count = np.uintp(0)
    for epoch in range(len(keys)):
        for start in range(0, np.intp(mask) + 1, len(buffer)):
            for i in range(len(buffer)):
                buffer[i] = start + i
            # LLVM keeps to 32-bit lanes only with one key at a time, 32-bit arguments and a shift provably below 32.
            for key in keys[epoch]:
                for i in range(len(buffer)):
                    buffer[i] = permute_index(buffer[i], (key,), mask, np.uint32(shift & 31))
            for i in range(len(buffer)):
                order[count] = buffer[i]
                count += np.uintp(buffer[i] < row_count)


def shuffle_rows(rows: Array, keys: Array, is_identity: bool) -> Array:
    """Return ``rows`` in each epoch's order, of shape (epoch_count, row_count).

    ``keys`` comes from `generate_epoch_keys`. If it has no columns, the result repeats ``rows`` with a stride of 0.
    ``is_identity`` says that ``rows`` is ``range(len(rows))``.
    """
    shape = len(keys), len(rows)
    if not keys.shape[1]:
        return np.ndarray(shape, rows.dtype, rows, strides=(0, rows.itemsize))
    bit_count = count_permutation_bits(len(rows))
    mask = np.uint32(2**bit_count - 1)
    shift = np.uint32(bit_count // 2)
    flat_order = np.empty(len(keys) * len(rows) + 1, np.uint32)
    _shuffle_kernel()(keys, mask, shift, len(rows), np.empty(BUFFER_SIZE, np.uint32), flat_order)
    order = flat_order[:-1].reshape(shape)
    return order if is_identity else rows.take(order)
