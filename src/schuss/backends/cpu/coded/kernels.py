"""The two kernels on bin codes: the sum of a row's interpolated cells, and its transpose, a weighted histogram.

Both decode a tile of rows once, and then visit one table at a time, which therefore stays in the L1 cache.
"""

from typing import NamedTuple

import numpy as np

from schuss.backends.cpu.compilation import lazy_kernel, register_inline
from schuss.backends.cpu.row_access import as_readonly
from schuss.data.blocks import Array
from schuss.data.term_basis import MISSING_CODE, KernelLayout

TILE_VALUES = 2**15
MIN_TILE_SIZE = 256
MAX_TILE_SIZE = 2048


class Positions(NamedTuple):
    """For each margin of a layout and each row, a cell and the fraction of the way to the next.

    A margin whose fractions are all 0, as for a category, reads and writes half as many cells.
    """

    cells: Array
    fractions: Array
    has_fractions: Array


def allocate_positions(layout: KernelLayout, row_count: int) -> Positions:
    """Return zeros for ``row_count`` rows. The additional last margin is the second of every vector."""
    shape = len(layout.margins) + 1, row_count
    return Positions(np.zeros(shape, np.uint32), np.zeros(shape), np.zeros(shape[0], bool))


def _allocate_tile(layout: KernelLayout, row_count: int) -> Positions:
    tile_size = min(max(TILE_VALUES // (len(layout.margins) + 1), MIN_TILE_SIZE), MAX_TILE_SIZE, max(row_count, 1))
    return allocate_positions(layout, tile_size)


@register_inline
def _decode_tile(codes: Array, rows: Array, layout: KernelLayout, positions: Positions) -> None:
    """Store the positions of ``rows``. The loops are separate so that the second is vectorized."""
    for margin in range(len(layout.margins)):
        column = np.uintp(layout.margins[margin, 0])
        max_code = float(layout.margins[margin, 1])
        missing_code = float(layout.margins[margin, 2])
        lookup = layout.lookups[layout.margins[margin, 3] : layout.margins[margin, 4]]
        cells = positions.cells[margin]
        fractions = positions.fractions[margin]
        for i in range(len(rows)):
            fractions[i] = codes[rows[i], column]
        fraction_sum = 0.0
        for i in range(len(rows)):
            code = fractions[i]
            index = np.floor(min(max(code, 0.0), max_code))
            is_missing = code < MISSING_CODE / 2
            fraction = 0.0 if is_missing else code - index
            cells[i] = np.int32(missing_code if is_missing else index)
            fractions[i] = fraction
            fraction_sum += abs(fraction)
        if len(lookup):
            for i in range(len(rows)):
                entry = cells[i]
                fractions[i] = lookup[entry, 1] + lookup[entry, 2] * fractions[i]
                cells[i] = np.int32(lookup[entry, 0])
        positions.has_fractions[margin] = fraction_sum != 0 or len(lookup) > 0


@register_inline
def _gather_table(location: Array, positions: Positions, table: Array, scores: Array) -> None:
    """Add each row's interpolated cell of ``table`` to ``scores``."""
    first, second = location[0], location[1]
    stride = np.uintp(location[3])
    one = np.uintp(1)
    first_cells = positions.cells[first]
    second_cells = positions.cells[second]
    if positions.has_fractions[first] and positions.has_fractions[second]:
        first_fractions = positions.fractions[first]
        second_fractions = positions.fractions[second]
        for i in range(len(scores)):
            cell = first_cells[i] * stride + second_cells[i]
            below = cell + stride
            left = table[cell] + first_fractions[i] * (table[below] - table[cell])
            right = table[cell + one] + first_fractions[i] * (table[below + one] - table[cell + one])
            scores[i] += left + second_fractions[i] * (right - left)
    elif positions.has_fractions[first] or positions.has_fractions[second]:
        fractions = positions.fractions[first if positions.has_fractions[first] else second]
        step = stride if positions.has_fractions[first] else one
        for i in range(len(scores)):
            cell = first_cells[i] * stride + second_cells[i]
            scores[i] += table[cell] + fractions[i] * (table[cell + step] - table[cell])
    else:
        for i in range(len(scores)):
            scores[i] += table[first_cells[i] * stride + second_cells[i]]


@register_inline
def _scatter_table(location: Array, positions: Positions, factors: Array, table: Array) -> None:
    """Apply the transpose of `_gather_table`: divide each row's factor among its cells."""
    first, second = location[0], location[1]
    stride = np.uintp(location[3])
    one = np.uintp(1)
    first_cells = positions.cells[first]
    second_cells = positions.cells[second]
    if positions.has_fractions[first] and positions.has_fractions[second]:
        first_fractions = positions.fractions[first]
        second_fractions = positions.fractions[second]
        for i in range(len(factors)):
            cell = first_cells[i] * stride + second_cells[i]
            lower = factors[i] * first_fractions[i]
            upper = factors[i] - lower
            upper_right = upper * second_fractions[i]
            lower_right = lower * second_fractions[i]
            table[cell] += upper - upper_right
            table[cell + one] += upper_right
            table[cell + stride] += lower - lower_right
            table[cell + stride + one] += lower_right
    elif positions.has_fractions[first] or positions.has_fractions[second]:
        fractions = positions.fractions[first if positions.has_fractions[first] else second]
        step = stride if positions.has_fractions[first] else one
        for i in range(len(factors)):
            cell = first_cells[i] * stride + second_cells[i]
            factor = factors[i]
            part = factor * fractions[i]
            table[cell] += factor - part
            table[cell + step] += part
    else:
        for i in range(len(factors)):
            table[first_cells[i] * stride + second_cells[i]] += factors[i]


@lazy_kernel
def _table_kernel(
    codes: Array, rows: Array, layout: KernelLayout, tile: Positions, cells: Array, values: Array, is_scatter: bool
) -> None:
    """Add from ``cells`` (outputs, cells) to ``values`` (outputs, rows), or with ``is_scatter`` the other way."""
    tile_size = tile.cells.shape[1]
    for start in range(0, len(rows), tile_size):
        stop = min(start + tile_size, len(rows))
        _decode_tile(codes, rows[start:stop], layout, tile)
        for output in range(len(cells)):
            for location in layout.tables:
                if is_scatter:
                    _scatter_table(location, tile, values[output][start:stop], cells[output][location[2] :])
                else:
                    _gather_table(location, tile, cells[output][location[2] :], values[output][start:stop])


_decode_kernel = lazy_kernel(_decode_tile)


def gather_cells(codes: Array, rows: Array, layout: KernelLayout, cells: Array) -> Array:
    """Return each row's sum over the tables in ``cells`` (outputs, cells), with shape (outputs, len(rows))."""
    scores = np.zeros((len(cells), len(rows)))
    _table_kernel()(as_readonly(codes), rows, layout, _allocate_tile(layout, len(rows)), cells, scores, False)
    return scores


def scatter_factors(codes: Array, rows: Array, layout: KernelLayout, factors: Array, cell_count: int) -> Array:
    """Return the histograms of ``factors`` (outputs, len(rows)), with shape (outputs, ``cell_count``)."""
    cells = np.zeros((len(factors), cell_count))
    factors = np.require(factors, float, ["C", "W"])
    _table_kernel()(as_readonly(codes), rows, layout, _allocate_tile(layout, len(rows)), cells, factors, True)
    return cells


def decode_rows(codes: Array, rows: Array, layout: KernelLayout) -> Positions:
    """Return the positions of all ``rows``."""
    positions = allocate_positions(layout, len(rows))
    _decode_kernel()(as_readonly(codes), rows, layout, positions)
    return positions
