"""The basis in which an additive model is solved, and its map to the tables that bin codes index.

Each term is a table of cells: a vector over one margin, or a matrix over two. A row's code gives, on each margin, a
cell and the fraction of the way to the next, so its score is a sum of interpolated cells. The solver's parameters are
not the cells. They are the coefficients ``P`` of ``cells = A P B'``, for matrices ``A`` and ``B`` that make the
smoothing penalty diagonal and the Hessian nearly so.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from schuss.data.blocks import Array, Csr, Matrix

MISSING_CODE = -1e30
"""The code of a missing number, or of a level that did not occur in training."""

PADDING = 2
"""The cells that follow each margin, so that interpolation never leaves the table."""


class Margin(NamedTuple):
    """The map from the codes of one ``column`` to positions among ``size`` cells.

    A code's integer part, limited to ``max_index``, is an index, and the rest a fraction. `MISSING_CODE` has the index
    ``missing_index``. An empty ``lookup`` makes that index the cell. Otherwise it has a row for each index: a cell, the
    fraction of the way to the next cell, and that fraction's derivative. The cell ``size`` is padding, and always 0.
    """

    column: int
    size: int
    max_index: int
    missing_index: int
    lookup: Array


class TermTable(NamedTuple):
    """One term: its ``margins``, their ``matrices`` (None is the identity), and its indices in two vectors."""

    margins: tuple[int, ...]
    matrices: tuple[Array | None, ...]
    parameter_indices: Array
    feature_indices: Array


class TableLocation(NamedTuple):
    """The one or two ``margins`` that index a table, its first cell in a vector, and the distance between its rows."""

    margins: tuple[int, ...]
    start: int
    row_stride: int


class KernelLayout(NamedTuple):
    """The tables that a kernel visits.

    A row of ``margins`` is a `Margin`'s ``column``, ``max_index`` and ``missing_index``, and its range of ``lookups``.
    A row of ``tables`` is two margins, the first cell and the row stride. A vector's second margin is
    ``len(margins)``, whose cell is always 0.
    """

    margins: Array
    lookups: Array
    tables: Array


@dataclass(frozen=True, eq=False, repr=False)
class TermBasis:
    """A ``table`` for each term of an encoder. That of a hashed term has no margin, and its cells are its features.

    Examples
    --------
    >>> margin = Margin(column=0, size=2, max_index=1, missing_index=2, lookup=np.zeros((0, 3)))
    >>> table = TermTable((0,), (np.array([[-1.0], [1.0]]),), np.array([0]), np.array([0, 1]))
    >>> TermBasis([margin], [table], code_count=1).to_features(np.array([[3.0]])).tolist()
    [[-3.0, 3.0]]
    """

    margins: Sequence[Margin]
    tables: Sequence[TermTable]
    code_count: int

    @cached_property
    def parameter_count(self) -> int:
        return sum(len(table.parameter_indices) for table in self.tables)

    @cached_property
    def feature_count(self) -> int:
        return sum(len(table.feature_indices) for table in self.tables)

    @cached_property
    def cell_shapes(self) -> list[tuple[int, ...]]:
        """Each table's shape, with its padding."""
        return [
            tuple(self.margins[margin].size + PADDING for margin in table.margins) or (len(table.feature_indices),)
            for table in self.tables
        ]

    @cached_property
    def cell_starts(self) -> list[int]:
        """Each table's first cell, followed by the total number of cells."""
        return [0, *itertools.accumulate(map(math.prod, self.cell_shapes))]

    @cached_property
    def cell_by_feature(self) -> Array:
        """The cell that holds each feature's coefficient."""
        cells = np.empty(self.feature_count, np.intp)
        all_cells = np.arange(self.cell_starts[-1])
        for index, table in enumerate(self.tables):
            cells[table.feature_indices] = self.view_table(all_cells, index).ravel()
        return cells

    @cached_property
    def table_by_parameter(self) -> Array:
        indices = np.empty(self.parameter_count, np.intp)
        for index, table in enumerate(self.tables):
            indices[table.parameter_indices] = index
        return indices

    @cached_property
    def locations(self) -> list[TableLocation]:
        """Each table's location in a vector of all cells."""
        return [
            TableLocation(table.margins, start, math.prod(shape[1:]))
            for table, start, shape in zip(self.tables, self.cell_starts, self.cell_shapes, strict=False)
        ]

    @cached_property
    def kernel_layout(self) -> KernelLayout:
        """The layout of all tables that have a margin."""
        return self.build_layout([location for location in self.locations if location.margins])

    def build_layout(self, locations: Sequence[TableLocation]) -> KernelLayout:
        """Return the layout of ``locations``, which decodes only the margins that they use."""
        used = dict.fromkeys(margin for location in locations for margin in location.margins)
        slots = {margin: slot for slot, margin in enumerate(used)}
        used_margins = [self.margins[margin] for margin in used]
        lookups = [margin.lookup for margin in used_margins]
        bounds = itertools.pairwise([0, *itertools.accumulate(map(len, lookups))])
        margins = [
            (margin.column, margin.max_index, margin.missing_index, *lookup_range)
            for margin, lookup_range in zip(used_margins, bounds, strict=True)
        ]
        tables = [
            (slots[first], slots[second[0]] if second else len(slots), start, row_stride)
            for (first, *second), start, row_stride in locations
        ]
        return KernelLayout(
            np.array(margins, np.intp).reshape(-1, 5),
            np.concatenate([np.zeros((0, 3)), *lookups]),
            np.array(tables, np.intp).reshape(-1, 4),
        )

    def view_table(self, cells: Array, index: int) -> Array:
        """Return the table ``index`` within the vector ``cells``, without its padding."""
        table = cells[self.cell_starts[index] : self.cell_starts[index + 1]].reshape(self.cell_shapes[index])
        return table[(slice(-PADDING),) * len(self.tables[index].margins)]

    def to_cells(self, coef: Array, *, squared: bool = False) -> Array:
        """Return the cells of one output's parameters. With ``squared``, the matrices are squared elementwise."""
        cells = np.zeros(self.cell_starts[-1])
        for index, (table, matrices) in enumerate(zip(self.tables, self._get_matrices(squared), strict=True)):
            view = self.view_table(cells, index)
            view[...] = expand_parameters(coef[table.parameter_indices], matrices, view.shape)
        return cells

    def from_cells(self, cells: Array, *, squared: bool = False) -> Array:
        """Apply the transpose of `to_cells`, as for a gradient."""
        coef = np.empty(self.parameter_count)
        for index, (table, matrices) in enumerate(zip(self.tables, self._get_matrices(squared), strict=True)):
            coef[table.parameter_indices] = project_table(self.view_table(cells, index), matrices).ravel()
        return coef

    def to_features(self, coef: Array, *, squared: bool = False) -> Array:
        """Return the encoder's coefficients, given parameters of shape (outputs, `parameter_count`)."""
        return np.array([self.to_cells(row, squared=squared)[self.cell_by_feature] for row in coef])

    def _get_matrices(self, squared: bool) -> list[tuple[Array | None, ...]]:
        return self._squared_matrices if squared else [table.matrices for table in self.tables]

    @cached_property
    def _squared_matrices(self) -> list[tuple[Array | None, ...]]:
        return [square_matrices(table.matrices) for table in self.tables]

    def split_rows(self, X: Matrix) -> tuple[Array, Csr | None]:
        """Return the codes of stored rows, and any hashed features as a matrix whose columns are cells."""
        if not isinstance(X, Csr):
            return X.astype(np.float32, copy=False), None
        indptr = X.indptr - X.indptr[0]
        data = X.data[X.entry_range]
        indices = X.indices[X.entry_range]
        is_code = indices < self.code_count
        codes = data[is_code].astype(np.float32).reshape(len(indptr) - 1, self.code_count)
        cells = self.cell_by_feature[indices[~is_code] - self.code_count]
        return codes, Csr(
            data[~is_code], cells, indptr - np.arange(len(indptr)) * self.code_count, self.cell_starts[-1]
        )


def square_matrices(matrices: Sequence[Array | None]) -> tuple[Array | None, ...]:
    """Square each matrix elementwise, so that it maps variances or the diagonal of a Hessian."""
    return tuple(None if matrix is None else np.square(matrix) for matrix in matrices)


def expand_parameters(parameters: Array, matrices: Sequence[Array | None], shape: tuple[int, ...]) -> Array:
    """Return the table of this ``shape`` for one term's flat ``parameters``."""
    first = matrices[0] if matrices else None
    if len(shape) == 2:
        second = matrices[1]
        parameters = parameters.reshape(-1, shape[1] if second is None else second.shape[1])
        parameters = parameters if second is None else parameters.dot(second.T)
    return parameters if first is None else first.dot(parameters)


def project_table(table: Array, matrices: Sequence[Array | None]) -> Array:
    """Apply the transpose of `expand_parameters`."""
    first = matrices[0] if matrices else None
    if table.ndim == 2 and matrices[1] is not None:
        table = table.dot(matrices[1])
    return table if first is None else first.T.dot(table)
