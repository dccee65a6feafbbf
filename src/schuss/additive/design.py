"""The terms of an additive model with their bases and priors, and the penalized problem that they define."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from schuss.additive import margins
from schuss.additive.basis import TermMatrices, build_term_basis
from schuss.additive.margins import MarginBasis
from schuss.data.blocks import Array
from schuss.data.term_basis import TermBasis
from schuss.features.terms.base import AnyTerm
from schuss.features.terms.codes import CodedTerm
from schuss.features.terms.one_hot import OneHotTerm
from schuss.features.terms.pair import PairTerm
from schuss.features.terms.spline import MIN_KNOT_COUNT, SplineTerm

MAX_PAIR_KNOT_COUNT = 32
"""Up to this limit, a margin of a pair on ``n`` rows has ``sqrt(n) / 2`` knots."""

EXTRA_DISCRETE_KNOTS = 8
"""A margin with a knot at each value keeps them all if that takes at most this many more."""

BOUNDED_PAIR_KNOT_COUNT = 7

MAX_CORE_LEVELS = 300

# The kinds of variance component. All but the last can share a variance with the others of their kind.
LINE, CURVE, LEVELS, UNSHARED = range(4)


class TermPrior(NamedTuple):
    """A term's ``matrices``, and for each parameter the fields of `MarginBasis`.

    ``kind`` is that of the term's first variance component. The parameters marked ``is_line`` form a second.
    """

    matrices: TermMatrices
    variances: Array
    roughness: Array
    supports: Array
    attenuations: Array
    is_bounded: Array
    is_line: Array
    kind: int

    @classmethod
    def from_margin(cls, basis: MarginBasis, kind: int, *, ends_with_line: bool = False) -> Self:
        is_line = np.zeros(len(basis.variances), bool)
        is_line[-1:] = ends_with_line
        return cls((basis.matrix,), *basis[1:], is_line, kind)


@dataclass(frozen=True, eq=False, repr=False)
class Design:
    """The ``terms`` of an encoder, followed by any ``pairs`` of them, given as indices. ``signs`` is ``monotonic``."""

    terms: Sequence[AnyTerm]
    priors: Sequence[TermPrior]
    signs: dict[int, float]
    pairs: Sequence[tuple[int, int]] = ()

    @classmethod
    def from_terms(cls, terms: Sequence[AnyTerm], signs: dict[int, float]) -> Self:
        return cls(terms, [_build_prior(term, signs.get(index, 0.0)) for index, term in enumerate(terms)], signs)

    @cached_property
    def basis(self) -> TermBasis:
        return build_term_basis(self.terms, [prior.matrices for prior in self.priors])

    @property
    def main_term_count(self) -> int:
        return len(self.terms) - len(self.pairs)

    def gather_field(self, name: str) -> Array:
        """Return a field of the priors, in the order of the parameters."""
        values = np.concatenate([getattr(prior, name) for prior in self.priors])
        gathered = np.empty_like(values)
        gathered[np.concatenate([table.parameter_indices for table in self.basis.tables])] = values
        return gathered

    def get_coded_term(self, index: int) -> CodedTerm:
        term = self.terms[index]
        assert isinstance(term, SplineTerm | OneHotTerm)
        return term

    def append_pairs(self, pairs: Iterable[tuple[int, int]], row_count: int) -> Self:
        """Return the design with these further ``pairs``. No earlier feature or parameter changes its index."""
        terms = list(self.terms)
        priors = list(self.priors)
        all_pairs = list(self.pairs)
        for pair in pairs:
            signs = [self.signs.get(index, 0.0) for index in pair]
            knot_count = BOUNDED_PAIR_KNOT_COUNT if any(signs) else choose_pair_knot_count(row_count)
            first, second = (coarsen_term(self.get_coded_term(index), knot_count) for index in pair)
            terms.append(PairTerm.from_margins(first, second, sum(len(term.feature_indices) for term in terms)))
            priors.append(_build_pair_prior(first, second, signs))
            all_pairs.append(pair)
        return dataclasses.replace(self, terms=terms, priors=priors, pairs=all_pairs)

    def select_core_candidates(self) -> Array:
        """Return all parameters but those of words and of large categories, which are nearly orthogonal."""
        is_candidate = np.array(
            [
                any(matrix is not None for matrix in table.matrices) or len(table.feature_indices) <= MAX_CORE_LEVELS
                for table in self.basis.tables
            ]
        )
        return np.flatnonzero(is_candidate[self.basis.table_by_parameter])


def choose_pair_knot_count(row_count: int) -> int:
    return int(min(max(math.sqrt(row_count) / 2, MIN_KNOT_COUNT), MAX_PAIR_KNOT_COUNT))


def coarsen_term(term: CodedTerm, knot_count: int) -> CodedTerm:
    """Return ``term`` as a margin of a pair."""
    if isinstance(term, OneHotTerm):
        return term
    is_discrete = len(term.sketch.values) <= len(term.knots)
    extra_count = min(EXTRA_DISCRETE_KNOTS, knot_count // 4) * is_discrete
    return term.coarsen(knot_count) if len(term.knots) > knot_count + extra_count else term


def build_pair_margin(term: CodedTerm) -> MarginBasis:
    """Return the basis of a margin in a pair without bounds."""
    return margins.build_smooth_basis(term) if isinstance(term, SplineTerm) else margins.build_contrast_basis(term)


def _build_prior(term: AnyTerm, sign: float) -> TermPrior:
    """Return the prior of a term of one column. A spline has a line beside its curve, so either can vanish alone."""
    if isinstance(term, OneHotTerm):
        return TermPrior.from_margin(margins.build_identity_basis(margins.get_cell_weights(term)), LEVELS)
    if not isinstance(term, SplineTerm):
        # Words are so many that no one of them can inflate their variance.
        basis = margins.build_identity_basis(np.ones(len(term.feature_indices)))
        return TermPrior.from_margin(basis, UNSHARED)._replace(matrices=())
    curve = margins.build_step_basis(term, sign) if sign else margins.build_smooth_basis(term)
    if term.is_linear:
        curve = margins.build_missing_basis(term, centered=True)
    return TermPrior.from_margin(curve.append_basis(margins.build_linear_basis(term, sign)), CURVE, ends_with_line=True)


def _build_pair_prior(first: CodedTerm, second: CodedTerm, signs: Sequence[float]) -> TermPrior:
    """Return the prior of a pair. A monotonic step is multiplied only by functions that are not negative."""
    bases = []
    for term, sign in zip((first, second), signs, strict=True):
        if sign:
            assert isinstance(term, SplineTerm)
            bases.append(margins.build_step_basis(term, sign, centered=not all(signs)))
        elif any(signs):
            bases.append(margins.build_identity_basis(margins.get_cell_weights(term)))
        else:
            bases.append(build_pair_margin(term))
    left, right = bases
    return TermPrior(
        matrices=(left.matrix, right.matrix),
        variances=np.outer(left.variances, right.variances).ravel(),
        roughness=np.add.outer(left.roughness, right.roughness).ravel(),
        supports=np.outer(left.supports, right.supports).ravel(),
        attenuations=np.outer(left.attenuations, right.attenuations).ravel(),
        is_bounded=np.logical_or.outer(left.is_bounded, right.is_bounded).ravel(),
        is_line=np.zeros(len(left.variances) * len(right.variances), bool),
        kind=UNSHARED,
    )
