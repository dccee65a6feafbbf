"""What an additive model's covariance holds besides the factor of its core, and its saved form."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from schuss.data.blocks import Array
from schuss.data.term_basis import TermBasis
from schuss.schema import check_array, check_field

if TYPE_CHECKING:
    from scipy import sparse

ARRAY_PREFIX = "inference.core."


@dataclass(frozen=True, eq=False, repr=False)
class Core:
    """The increasing indices ``columns`` of the core among the parameters of ``basis``.

    Attributes
    ----------
    outer_variances : ndarray of shape (outputs, scoring features)
        Each coefficient's variance from the outer parameters. That of an unseen level is its prior variance.
    tests : ndarray of shape (3, terms)
        Each term's degrees of freedom, statistic and p-value.
    """

    basis: TermBasis
    columns: Array
    outer_variances: Array
    tests: Array

    @cached_property
    def feature_map(self) -> "sparse.csr_array":
        """The matrix that maps the core and then the intercept to the features and then the intercept."""
        from scipy import sparse

        basis = self.basis
        table_indices = basis.table_by_parameter[self.columns]
        entries = [(np.ones(1), np.array([basis.feature_count]), np.array([len(self.columns)]))]
        for index in np.unique(table_indices).tolist():
            slots = np.flatnonzero(table_indices == index)
            block = _build_table_map(basis, index, self.columns[slots])
            entries.append((block.data, basis.tables[index].feature_indices[block.row], slots[block.col]))
        values, rows, columns = map(np.concatenate, zip(*entries, strict=True))
        return sparse.csr_array((values, (rows, columns)), shape=(basis.feature_count + 1, len(self.columns) + 1))

    def to_arrays(self) -> dict[str, Array]:
        return {ARRAY_PREFIX + name: getattr(self, name) for name in ("columns", "outer_variances", "tests")}

    @classmethod
    def from_arrays(cls, arrays: dict[str, Array], basis: TermBasis, scoring_shape: tuple[int, ...]) -> Self:
        """Invert `to_arrays` for scoring coefficients of this shape, or raise `ModelFileError`."""

        def get_array(name: str, shape: tuple[int | None, ...], dtype: type = float) -> Array:
            return check_array(ARRAY_PREFIX + name, arrays.get(ARRAY_PREFIX + name), shape, dtype)

        columns = get_array("columns", (None,), np.int64)
        is_valid = (np.diff(columns, prepend=-1, append=basis.parameter_count) > 0).all()
        check_field(ARRAY_PREFIX + "columns", columns, is_valid, "increasing indices of parameters")
        variances = get_array("outer_variances", scoring_shape)
        is_valid = (np.isfinite(variances) & (variances >= 0)).all()
        check_field(ARRAY_PREFIX + "outer_variances", variances, is_valid, "non-negative numbers")
        return cls(basis, columns, variances, get_array("tests", (3, len(basis.tables))))


def _build_table_map(basis: TermBasis, index: int, parameters: Array) -> "sparse.coo_array":
    """Return the features of the table ``index`` as functions of some of its ``parameters``."""
    from scipy import sparse

    table = basis.tables[index]
    sizes = [basis.margins[margin].size for margin in table.margins] or [len(table.feature_indices)]
    matrices = [
        sparse.eye_array(size, format="csr") if matrix is None else sparse.csr_array(matrix)
        for size, matrix in zip(sizes, table.matrices or [None], strict=True)
    ]
    offsets = np.searchsorted(table.parameter_indices, parameters)
    columns = np.unravel_index(offsets, [matrix.shape[1] for matrix in matrices])
    cells = np.unravel_index(np.arange(len(table.feature_indices)), sizes)
    first, *second = (matrix[:, columns[axis]][cells[axis]] for axis, matrix in enumerate(matrices))
    return (first * second[0] if second else first).tocoo()
