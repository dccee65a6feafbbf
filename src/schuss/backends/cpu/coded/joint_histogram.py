"""The Gram matrix of terms with one margin. Each of its blocks is a two-way histogram, projected onto two bases."""

import itertools
from collections.abc import Sequence

import numpy as np

from schuss.backends.cpu.coded.kernels import scatter_factors
from schuss.data.blocks import Array
from schuss.data.term_basis import PADDING, TableLocation, TermBasis, square_matrices


class JointHistogram:
    """Sums over rows for the tables ``indices`` of ``basis``. The results have their parameters in that order.

    ``blocks`` restricts the sums to some pairs of positions in ``indices``, each in increasing order.
    """

    def __init__(
        self, basis: TermBasis, indices: Sequence[int], blocks: Sequence[tuple[int, int]] | None = None
    ) -> None:
        tables = [basis.tables[index] for index in indices]
        margins = [table.margins[0] for table in tables]
        starts = [0, *itertools.accumulate(basis.margins[margin].size + PADDING for margin in margins)]
        self.size = starts[-1]
        self.cell_ranges = [slice(start, stop - PADDING) for start, stop in itertools.pairwise(starts)]
        self.matrices = [table.matrices[0] for table in tables]
        self.parameter_indices = np.concatenate([table.parameter_indices for table in tables])
        self.vector_layout = basis.build_layout(
            [TableLocation((margin,), start, 1) for margin, start in zip(margins, starts, strict=False)]
        )
        first, second = np.triu_indices(len(margins)) if blocks is None else np.transpose(blocks)
        offsets = np.array(starts)
        locations = first, second, offsets[first] * self.size + offsets[second], np.full(len(first), self.size)
        self.layout = self.vector_layout._replace(tables=np.column_stack(locations))

    def accumulate_rows(self, codes: Array, rows: Array, weights: Array) -> Array:
        """For each row of ``weights``, return the upper blocks of ``sum(weight * x x')`` over the cells ``x``."""
        return scatter_factors(codes, rows, self.layout, weights, self.size**2).reshape(-1, self.size, self.size)

    def compute_moments(self, codes: Array, rows: Array, weights: Array) -> tuple[Array, Array]:
        """Return ``sum(weight * x x')`` and ``sum(weight * x)``, where ``x`` is a row's features in the basis."""
        sums = scatter_factors(codes, rows, self.vector_layout, weights[None], self.size)[0]
        products = self.project_histogram(self.accumulate_rows(codes, rows, weights[None])[0])
        return products, self._project_rows(sums, self.matrices)

    def project_histogram(self, histogram: Array, *, squared: bool = False) -> Array:
        """Return the symmetric matrix in the parameters. With ``squared``, the bases are squared elementwise."""
        matrices = square_matrices(self.matrices) if squared else self.matrices
        upper = np.triu(self._project_rows(self._project_rows(histogram.T, matrices).T, matrices))
        symmetric: Array = upper + upper.T
        np.fill_diagonal(symmetric, upper.diagonal())
        return symmetric

    def _project_rows(self, array: Array, matrices: Sequence[Array | None]) -> Array:
        """Map the first axis of ``array`` from cells to parameters."""
        pairs = zip(self.cell_ranges, matrices, strict=True)
        return np.concatenate([array[cells] if matrix is None else matrix.T @ array[cells] for cells, matrix in pairs])
