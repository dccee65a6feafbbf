"""Expand a few rows of bin codes: into the encoder's features, or into some columns of the solver's basis."""

import functools
import itertools

import numpy as np

from schuss.backends.cpu.coded.kernels import decode_rows
from schuss.data.blocks import Array, Csr, Matrix
from schuss.data.term_basis import PADDING, TermBasis
from schuss.features.terms.assembly import assemble_sparse_matrix
from schuss.features.terms.base import NO_FEATURE, Slot


def expand_features(basis: TermBasis, X: Matrix) -> Csr:
    """Return the stored rows ``X`` as features, whose product with the model's coefficients is their scores."""
    codes, hashed_rows = basis.split_rows(X)
    feature_by_cell = np.full(basis.cell_starts[-1], NO_FEATURE, np.int32)
    feature_by_cell[basis.cell_by_feature] = np.arange(basis.feature_count)
    layout = basis.kernel_layout
    cells, fractions, has_fractions = decode_rows(codes, np.arange(len(codes), dtype=np.uint32), layout)
    slots = []
    for first, second, start, stride in layout.tables.tolist():
        for down, right in itertools.product(range(1 + has_fractions[first]), range(1 + has_fractions[second])):
            indices = start + (cells[first] + down).astype(np.intp) * stride + cells[second] + right
            values = (fractions[first] if down else 1 - fractions[first]) * (
                fractions[second] if right else 1 - fractions[second]
            )
            slots.append(Slot(feature_by_cell[indices], values))
    sparse_rows = [] if hashed_rows is None else [hashed_rows._replace(indices=feature_by_cell[hashed_rows.indices])]
    return assemble_sparse_matrix(slots, sparse_rows, len(codes), basis.feature_count)


def expand_columns(
    basis: TermBasis, codes: Array, hashed_rows: Csr | None, rows: Array, columns: Array, out: Array
) -> None:
    """Store the values in ``rows`` of the parameters ``columns`` in ``out``, of shape (len(columns), len(rows))."""
    layout = basis.kernel_layout
    cells, fractions, has_fractions = decode_rows(codes, rows, layout)
    fractions = fractions.astype(out.dtype)
    coded_indices = [index for index, table in enumerate(basis.tables) if table.margins]
    margin_slots = dict(zip(coded_indices, layout.tables[:, :2].tolist(), strict=True))
    table_indices = basis.table_by_parameter[columns]
    for index in np.unique(table_indices).tolist():
        table = basis.tables[index]
        slots = np.flatnonzero(table_indices == index)
        offsets = np.searchsorted(table.parameter_indices, columns[slots])
        if not table.margins:
            assert hashed_rows is not None
            out[slots] = _take_cells(hashed_rows.take_rows(rows), basis.cell_starts[index] + offsets).T
            continue
        sizes = [basis.margins[margin].size for margin in table.margins]
        shape = [size if each is None else each.shape[1] for size, each in zip(sizes, table.matrices, strict=True)]
        factors = []
        for axis, selected in enumerate(np.unravel_index(offsets, shape)):
            slot = margin_slots[index][axis]
            distinct, inverse = np.unique(selected, return_inverse=True)
            functions = _take_basis_columns(table.matrices[axis], sizes[axis], distinct).astype(out.dtype)
            values = functions.take(cells[slot], axis=1)
            if has_fractions[slot]:
                values += np.diff(functions).take(cells[slot], axis=1) * fractions[slot]
            factors.append(values[inverse])
        out[slots] = functools.reduce(np.multiply, factors)


def _take_basis_columns(matrix: Array | None, size: int, columns: Array) -> Array:
    """Return the ``columns`` of ``matrix`` as rows over its ``size`` cells and the padding. None is the identity."""
    functions = np.zeros((len(columns), size + PADDING))
    functions[:, :size] = np.equal.outer(columns, np.arange(size)) if matrix is None else matrix.T[columns]
    return functions


def _take_cells(matrix: Csr, cells: Array) -> Array:
    """Return the columns ``cells`` of a sparse ``matrix``, as a dense one."""
    slot_by_cell = np.full(matrix.column_count, len(cells))
    slot_by_cell[cells] = np.arange(len(cells))
    dense = np.zeros((matrix.shape[0], len(cells) + 1))
    dense[np.repeat(np.arange(len(dense)), np.diff(matrix.indptr)), slot_by_cell[matrix.indices]] = matrix.data
    return dense[:, :-1]
