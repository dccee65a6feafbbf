"""The terms of an additive model, and the bin codes in which it stores its training rows.

A row has one code for each spline and one-hot term, in the order of the terms: a fractional knot index, a level index,
or `MISSING_CODE`. Pairs need none of their own. Without hashed terms the codes are a dense float32 matrix. With them,
each sparse row starts with its codes, and the hashed features follow, shifted by the number of codes.
"""

from collections.abc import Sequence

import numpy as np

from schuss.data.blocks import Array, Csr, Matrix
from schuss.data.term_basis import MISSING_CODE
from schuss.errors import DataError, OptionError, format_option
from schuss.features.table_batch import TableBatch
from schuss.features.terms.assembly import assemble_dense_matrix, assemble_sparse_matrix
from schuss.features.terms.base import NO_FEATURE, AnyTerm, Slot
from schuss.features.terms.numeric import NumericTerm
from schuss.features.terms.one_hot import OneHotTerm
from schuss.features.terms.pair import find_term
from schuss.features.terms.sparse import SparseTerm
from schuss.features.terms.spline import MAX_KNOT_COUNT, MIN_KNOT_COUNT, SplineTerm
from schuss.options import Settings

TOTAL_KNOT_COUNT = 1200
"""The splines of a wide table share about this many knots."""

type CodedTerm = SplineTerm | OneHotTerm


def create_additive_terms(terms: Sequence[AnyTerm], settings: Settings) -> list[AnyTerm]:
    """Return the unfitted ``terms`` of a linear model, with a spline in place of each numeric term."""
    if any(isinstance(term, SparseTerm) for term in terms):
        raise DataError(f"{format_option('model', 'additive')} needs a table or a dense array, not a LIBSVM file.")
    names = settings.linear_features
    names = [] if names is None else [names] if np.isscalar(names) else names
    linear_indices = {find_term(name, terms, "linear_features") for name in names}
    for index in linear_indices:
        if not isinstance(terms[index], NumericTerm):
            raise OptionError(
                f"{format_option('linear_features')} names {terms[index].label!r}, which was not read as numbers. "
                f"List it under {format_option('numeric')} too if it is a quantity."
            )
    spline_count = sum(isinstance(term, NumericTerm) for term in terms)
    max_knot_count = min(max(TOTAL_KNOT_COUNT // max(spline_count, 1), MIN_KNOT_COUNT), MAX_KNOT_COUNT)
    return [
        SplineTerm(term.column, is_linear=index in linear_indices, max_knot_count=max_knot_count)
        if isinstance(term, NumericTerm)
        else term
        for index, term in enumerate(terms)
    ]


def select_coded_terms(terms: Sequence[AnyTerm]) -> list[CodedTerm]:
    """Return the terms that have a code, in the order of the codes."""
    return [term for term in terms if isinstance(term, SplineTerm | OneHotTerm)]


def encode_codes(terms: Sequence[AnyTerm], batch: TableBatch, feature_count: int) -> Matrix:
    """Return the rows of ``batch`` as the module describes. ``feature_count`` is that of all ``terms``."""
    slots = [Slot(index, _compute_codes(term, batch)) for index, term in enumerate(select_coded_terms(terms))]
    code_count = len(slots)
    row_count = batch.row_count
    codes = assemble_dense_matrix(slots, row_count, code_count, np.float32) if slots else np.zeros((row_count, 0))
    hashed_rows = [term.encode_batch(batch, NO_FEATURE).sparse_rows for term in terms if term.is_sparse]
    if not hashed_rows:
        return codes
    column_count = code_count + feature_count
    code_indices = np.tile(np.arange(code_count, dtype=np.int32), row_count)
    matrices = [Csr(codes.ravel(), code_indices, np.arange(row_count + 1) * code_count, column_count)]
    matrices += [rows._replace(indices=rows.indices + code_count) for rows in hashed_rows if rows is not None]
    return assemble_sparse_matrix([], matrices, row_count, column_count)


def _compute_codes(term: CodedTerm, batch: TableBatch) -> Array:
    """Return one term's code for each row."""
    if isinstance(term, OneHotTerm):
        level_indices = term.find_level_indices(batch)
        return np.where(level_indices < 0, MISSING_CODE, level_indices)
    # Imputed values in an update would dent the curve at the median.
    positions, missing_count = term.compute_positions(batch, imputes=False)
    return np.where(np.isnan(positions), MISSING_CODE, positions) if missing_count else positions
