"""Build the `TermBasis` of an encoder's terms, from the matrices that a fit chose for them."""

from collections.abc import Sequence

import numpy as np

from schuss.data.blocks import Array
from schuss.data.term_basis import Margin, TermBasis, TermTable
from schuss.features.terms.base import AnyTerm
from schuss.features.terms.codes import CodedTerm, select_coded_terms
from schuss.features.terms.one_hot import OneHotTerm
from schuss.features.terms.pair import PairTerm
from schuss.features.terms.spline import SplineTerm

type TermMatrices = tuple[Array | None, ...]
"""A matrix for each margin of a term."""


def list_margin_terms(term: AnyTerm) -> list[CodedTerm]:
    """Return the margins of ``term``: two for a pair, none for a hashed term, and otherwise the term itself."""
    return select_coded_terms([term.first, term.second] if isinstance(term, PairTerm) else [term])


def build_term_basis(terms: Sequence[AnyTerm], matrices: Sequence[TermMatrices]) -> TermBasis:
    """Return the basis of ``terms``. Parameters are in the order of the features, so new levels append to both."""
    coded_terms = select_coded_terms(terms)
    column_by_label = {(type(term), term.label): column for column, term in enumerate(coded_terms)}
    margins: list[Margin] = []
    margin_by_key: dict[tuple[object, ...], int] = {}
    margin_indices = []
    for term in terms:
        indices = []
        for margin_term in list_margin_terms(term):
            column = column_by_label[type(margin_term), margin_term.label]
            key = column, len(margin_term.feature_indices), *getattr(margin_term, "knots", ())
            if key not in margin_by_key:
                margin_by_key[key] = len(margins)
                margins.append(build_margin(margin_term, coded_terms[column], column))
            indices.append(margin_by_key[key])
        margin_indices.append(tuple(indices))

    feature_indices = [np.array(term.feature_indices, np.intp) for term in terms]
    parameter_indices = _number_parameters(terms, matrices, feature_indices)
    tables = map(TermTable, margin_indices, matrices, parameter_indices, feature_indices)
    return TermBasis(margins, list(tables), len(coded_terms))


def _number_parameters(
    terms: Sequence[AnyTerm], matrices: Sequence[TermMatrices], feature_indices: Sequence[Array]
) -> list[Array]:
    """Return each term's parameter indices. Those of a term with a matrix all take the place of its first feature."""
    counts = np.ones(sum(map(len, feature_indices)), np.intp)
    for term, term_matrices, indices in zip(terms, matrices, feature_indices, strict=True):
        if any(matrix is not None for matrix in term_matrices):
            sizes = [len(margin_term.feature_indices) for margin_term in list_margin_terms(term)]
            widths = [
                size if matrix is None else matrix.shape[1] for size, matrix in zip(sizes, term_matrices, strict=True)
            ]
            counts[indices] = 0
            counts[indices[:1]] = np.prod(widths)
    starts = counts.cumsum() - counts
    return [
        starts[indices] if (counts[indices] == 1).all() else starts[indices[0]] + np.arange(counts[indices[0]])
        for indices in feature_indices
    ]


def build_margin(term: CodedTerm, coded_term: CodedTerm, column: int) -> Margin:
    """Return the map to the cells of ``term`` from the codes of ``coded_term``, which has its knots or its levels."""
    size = len(term.feature_indices)
    no_lookup = np.zeros((0, 3))
    if isinstance(coded_term, OneHotTerm):
        if size == len(coded_term.levels):
            return Margin(column, size, size, size, no_lookup)
        # The levels that an update added to ``coded_term`` map to the padding.
        lookup = np.zeros((len(coded_term.levels) + 1, 3))
        lookup[:, 0] = np.minimum(np.arange(len(lookup)), size)
        return Margin(column, size, len(lookup) - 1, len(lookup) - 1, lookup)
    assert isinstance(term, SplineTerm)
    code_count = len(coded_term.knots)
    if len(term.knots) == code_count:
        return Margin(column, size, 0 if term.is_linear else code_count - 1, code_count, no_lookup)
    positions = np.interp(coded_term.knots, term.knots, np.arange(len(term.knots), dtype=float))
    cells = np.floor(positions)
    lookup = np.column_stack([cells, positions - cells, np.append(np.diff(positions), 0.0)])
    return Margin(column, size, code_count - 1, code_count, np.vstack([lookup, [len(term.knots), 0.0, 0.0]]))
