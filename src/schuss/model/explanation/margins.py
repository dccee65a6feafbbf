"""A term of one column as an axis of a plot: points along the column, and the term's features at each."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from schuss.data.blocks import Array
from schuss.features.terms.base import AnyTerm
from schuss.features.terms.numeric import NumericTerm
from schuss.features.terms.one_hot import OneHotTerm
from schuss.features.terms.spline import SplineTerm
from schuss.io.parsing.dates import CALENDAR_LEVELS

LINE_POINT_COUNT = 25
MISSING_LABEL = "(missing)"


class Margin(NamedTuple):
    """Either increasing ``values``, in the unit of the features, or the ``labels`` of levels.

    ``basis`` has a row of the term's features for each, and ``missing_basis`` those of a missing number, if training
    had any. Levels that ``is_ordered`` are in their natural order.
    """

    basis: sparse.csr_array
    values: Array | None = None
    labels: list[str] | None = None
    is_ordered: bool = True
    missing_basis: sparse.csr_array | None = None


def build_margin(term: AnyTerm) -> Margin:
    """Return the margin of a numeric, spline or one-hot term."""
    if isinstance(term, OneHotTerm):
        return _build_level_margin(term)
    assert isinstance(term, NumericTerm)
    if isinstance(term, SplineTerm):
        return _build_spline_margin(term)
    feature_count = len(term.feature_indices)
    missing_basis = sparse.csr_array([[term.fill_value, 1.0]]) if feature_count > 1 else None
    if term.column.kind == "boolean":
        basis = sparse.csr_array(np.outer([0.0, 1.0], np.eye(1, feature_count)))
        return Margin(basis, labels=["false", "true"], missing_basis=missing_basis)
    minimum, maximum = term.value_range or (term.fill_value - 1, term.fill_value + 1)
    values = np.unique(np.linspace(minimum, maximum, LINE_POINT_COUNT))
    return Margin(sparse.csr_array(np.outer(values, np.eye(1, feature_count))), values, missing_basis=missing_basis)


def _build_spline_margin(term: SplineTerm) -> Margin:
    """Return the knots, at each of which one feature is 1."""
    identity = sparse.eye_array(len(term.feature_indices), format="csr")
    knot_count = len(term.knots)
    missing_basis = identity[knot_count:] if term.has_missing_feature else None
    if term.column.kind == "boolean":
        labels = ["true" if knot else "false" for knot in term.knots]
        return Margin(identity[:knot_count], labels=labels, missing_basis=missing_basis)
    return Margin(identity[:knot_count], np.array(term.knots), missing_basis=missing_basis)


def is_linear_basis(term: AnyTerm) -> bool:
    """Return whether the term's first feature is the number itself, rather than an indicator or a B-spline."""
    return term.type_tag == NumericTerm.type_tag


def is_linear_spline(term: AnyTerm) -> bool:
    """Return whether the term is an additive model's straight line, whose two features are its ends."""
    return isinstance(term, SplineTerm) and term.is_linear and len(term.knots) == 2 and term.column.kind != "boolean"


def subdivide_margin(margin: Margin) -> Margin:
    """Return `LINE_POINT_COUNT` evenly spaced points between the two of ``margin``."""
    assert margin.values is not None
    fractions = np.linspace(0, 1, LINE_POINT_COUNT)
    weights = np.column_stack([1 - fractions, fractions])
    return margin._replace(basis=sparse.csr_array(weights @ margin.basis), values=weights @ margin.values)


def _build_level_margin(term: OneHotTerm) -> Margin:
    """Return the levels: in calendar or numeric order if they have one."""
    levels = list(term.levels)
    order = list(range(len(levels)))
    is_ordered = True
    if term.calendar_field:
        order.sort(key=lambda index: CALENDAR_LEVELS[term.calendar_field].index(levels[index]))
    elif all(level.isdecimal() for level in levels):
        order.sort(key=lambda index: float(levels[index]))
    else:
        is_ordered = False
    basis = sparse.eye_array(len(levels), format="csr")[order]
    return Margin(basis, labels=[levels[index] or MISSING_LABEL for index in order], is_ordered=is_ordered)
