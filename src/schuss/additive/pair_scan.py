"""Rank candidate pairs by the marginal likelihood that each would add to the current fit.

One pass forms the two-way histograms of the loss's derivative and curvature for all candidates. In a pair's basis they
give each parameter a score and a precision, from which the likelihood follows for any prior variance.

References
----------
Y. Lou, R. Caruana, J. Gehrke and G. Hooker. Accurate intelligible models with pairwise interactions. KDD 2013.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from schuss.additive.basis import build_margin
from schuss.additive.design import Design, build_pair_margin, choose_pair_knot_count, coarsen_term
from schuss.backends.cpu.coded.joint_histogram import JointHistogram
from schuss.backends.cpu.coded.operator import CodedOperator
from schuss.backends.executor import Executor
from schuss.backends.queries import EvaluationPoint
from schuss.data.blocks import Array
from schuss.data.term_basis import TermBasis, TermTable
from schuss.features.terms.codes import select_coded_terms

MAX_COLUMN_COUNT = 32
MAX_MARGIN_SIZE = 300
MAX_HISTOGRAM_VALUES = 3e6
MAX_BOUNDED_PAIR_LEVELS = 16

SCAN_WORK = 4e7
MIN_SCAN_ROWS = 200_000
"""A scan reads `SCAN_WORK` rows over the number of candidates, and at least this many."""

CANDIDATE_PRIORS = [
    (variance, smoothness) for smoothness in (0.5, 1.0) for variance in 10.0 ** np.arange(-5.6, 0.1, 0.7)
]
"""The variances and smoothness at which each pair is scored."""

FALSE_DISCOVERY_RATE = 0.25
"""Of the Benjamini-Hochberg test. It can be lax, since the strength of a false pair then grows until it vanishes."""

FIRST_PAIR_ERROR_RATE = 0.02
"""The probability that a table without any interaction gets a pair, by Simes's test."""

MIN_SCORE_PER_ROW = 3e-5
"""On very many rows, a pair can be significant and still not lower the loss enough to be worth reading."""


class Candidate(NamedTuple):
    """A pair of term indices, twice the log likelihood that it would add, and the prior at which it does."""

    pair: tuple[int, int]
    score: float
    variance: float
    smoothness: float


class PairScan:
    """The candidates among the most important columns of ``design``, given each term's ``importance``."""

    def __init__(self, design: Design, importance: Array, row_count: int, output_count: int) -> None:
        self.design = design
        self.row_count = row_count
        knot_count = choose_pair_knot_count(row_count)
        coded_terms = select_coded_terms(design.terms)
        self.term_indices: list[int] = []
        margins = []
        bases = []
        cell_count = 0
        for index in np.argsort(-importance[: design.main_term_count], kind="stable").tolist():
            if not design.basis.tables[index].margins or len(self.term_indices) == MAX_COLUMN_COUNT:
                continue
            term = coarsen_term(design.get_coded_term(index), knot_count)
            size = len(term.feature_indices)
            if 1 < size <= MAX_MARGIN_SIZE and output_count * (cell_count + size) ** 2 <= MAX_HISTOGRAM_VALUES:
                column = design.basis.margins[design.basis.tables[index].margins[0]].column
                margins.append(build_margin(term, coded_terms[column], column))
                bases.append(build_pair_margin(term))
                self.term_indices.append(index)
                cell_count += size
        self.sizes = [margin.size for margin in margins]
        self.starts = np.cumsum([0, *(len(basis.variances) for basis in bases)])
        self.bases = bases
        no_indices = np.zeros(0, np.intp)
        tables = [TermTable((slot,), (basis.matrix,), no_indices, no_indices) for slot, basis in enumerate(bases)]
        self.basis = TermBasis(margins, tables, len(coded_terms))

    def select_candidates(
        self, executor: Executor, point: EvaluationPoint, dispersion: float, residual_fraction: float
    ) -> list[Candidate]:
        """Return the significant candidates that the design lacks, the best first.

        ``residual_fraction`` is the part of the rows' degrees of freedom that the fitted terms leave to a candidate.
        """
        slot_pairs = [slots for slots in itertools.combinations(range(len(self.bases)), 2) if self._is_allowed(*slots)]
        if not slot_pairs:
            return []
        histogram = JointHistogram(self.basis, range(len(self.term_indices)), slot_pairs)
        stride = max(int(self.row_count / max(SCAN_WORK / len(slot_pairs), MIN_SCAN_ROWS)), 1)
        sums = executor.map_reduce(_accumulate_histograms, point, histogram, stride)
        scores, precisions, score_variances = (
            np.array([histogram.project_histogram(each, squared=index > 0) for each in histograms])
            for index, histograms in enumerate(sums)
        )
        attenuations = np.concatenate([basis.attenuations for basis in self.bases])
        # Where the residuals are larger than elsewhere, as around an outlier, a score must be as much larger.
        scores *= np.sqrt(precisions / np.maximum(score_variances, dispersion * precisions + 1e-300) / dispersion)
        precisions *= np.outer(attenuations, attenuations) * residual_fraction / dispersion
        gains = self._compute_gains(scores, precisions)
        candidates = [
            Candidate(self._get_pair(*slots), gains[:, *slots].max(), *CANDIDATE_PRIORS[gains[:, *slots].argmax()])
            for slots in slot_pairs
        ]
        candidates.sort(key=lambda candidate: -candidate.score)
        # Under the null hypothesis a score is 0 or, half of the time, chi-squared with one degree of freedom.
        p_values = np.array([math.erfc(math.sqrt(max(candidate.score, 0) / 2)) / 2 for candidate in candidates])
        rates = p_values * len(candidates) / np.arange(1, len(candidates) + 1)
        if not self.design.pairs and rates.min() > FIRST_PAIR_ERROR_RATE:
            return []
        significant = candidates[: np.flatnonzero(rates <= FALSE_DISCOVERY_RATE).max(initial=-1) + 1]
        return [each for each in significant if each.score >= MIN_SCORE_PER_ROW * self.row_count / stride]

    def _get_pair(self, first_slot: int, second_slot: int) -> tuple[int, int]:
        """Return the term indices of two margins, in the order of the table's columns."""
        first, second = sorted((self.term_indices[first_slot], self.term_indices[second_slot]))
        return first, second

    def _is_allowed(self, first_slot: int, second_slot: int) -> bool:
        """Return whether the pair is new and, if it needs bounds, small enough to be solved with them."""
        pair = self._get_pair(first_slot, second_slot)
        if pair in self.design.pairs or pair[::-1] in self.design.pairs:
            return False
        level_counts = [len(getattr(self.design.terms[index], "levels", ())) for index in pair]
        return self.design.signs.keys().isdisjoint(pair) or max(level_counts) <= MAX_BOUNDED_PAIR_LEVELS

    def _compute_gains(self, scores: Array, precisions: Array) -> Array:
        """Return twice the log likelihood ratio, with shape (`CANDIDATE_PRIORS`, margins, margins)."""
        gains = np.zeros((len(CANDIDATE_PRIORS), len(self.bases), len(self.bases)))
        scales, smoothness = np.transpose(CANDIDATE_PRIORS)[:, :, None]
        roots = np.hstack([basis.variances * np.exp(-smoothness * basis.roughness) for basis in self.bases])
        roots = (roots * np.sqrt(scales)).astype(np.float32)
        squared_scores = np.square(scores).astype(np.float32)
        precisions = precisions.astype(np.float32)
        for slot, (start, stop) in enumerate(zip(self.starts[:-2], self.starts[1:-1], strict=True)):
            variances = roots[:, None, start:stop, None] * roots[:, None, None, stop:]
            signals = variances * squared_scores[:, start:stop, stop:]
            ratios = variances * precisions[:, start:stop, stop:]
            by_column = (signals / (1 + ratios) - np.log1p(ratios)).sum(axis=(1, 2))
            gains[:, slot, slot + 1 :] = np.add.reduceat(by_column, self.starts[slot + 1 : -1] - stop, axis=1)
        return gains


def _accumulate_histograms(
    operator: CodedOperator, point: EvaluationPoint, histogram: JointHistogram, stride: int
) -> Array:
    """Return the histograms of the derivatives, curvatures and squared derivatives, from one row in ``stride``."""
    rows, derivatives, curvatures = operator.get_row_terms(point)
    if stride > 1:
        mask = operator.draw_uniform(0, len(rows)) * stride < 1
        rows, derivatives, curvatures = rows[mask], derivatives[mask], curvatures[mask]
    factors = np.vstack([derivatives.T, curvatures.T, np.square(derivatives.T)])
    return histogram.accumulate_rows(operator.codes, rows, factors).reshape(3, -1, histogram.size, histogram.size)
