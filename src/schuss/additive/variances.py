"""The prior variances of an additive model's terms, and their update towards the restricted maximum likelihood (REML).

A parameter's variance is its relative variance times that of its component, and its penalty is the dispersion over
that. With few rows, a component adds a variance that it shares with the others of its kind, and a hyperprior shrinks
its own part: a column that shows nothing by itself is then regularized like a typical one, and not removed.

A curve or a surface also has a smoothness: the exponent at which the variance falls with a column's roughness. At 1 a
curve is a random walk, and at 2 about a cubic spline.

The update is that of Fellner and Schall (see `schuss.formulas.reml`), written for variances that are sums, followed by
a step of Fisher scoring for the smoothness.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from schuss.additive.design import LINE, UNSHARED, Design
from schuss.data.blocks import Array

INITIAL_VARIANCE = 0.02
INITIAL_SHARED_VARIANCES = 0.01, 0.002, 0.002, 0.0
MIN_VARIANCE = 1e-12
MAX_VARIANCE = 1e4

CURVE_SMOOTHNESS = 1.0
PAIR_SMOOTHNESS = 0.7
SMOOTHNESS_DEVIATION = 0.4
"""The smoothness has a normal prior of this deviation, around one of the two values above."""

SMOOTHNESS_RANGE = 0.3, 2.5
MAX_SMOOTHNESS_STEP = 0.2

MAX_FACTOR = 10.0
"""One update multiplies or divides a variance by at most this."""

UPDATES_PER_FIT = 2
"""After the first, updates treat the parameters as independent, and so need no new fit."""

SHARING_ROWS_PER_PARAMETER = 5
SHARING_ROWS_PER_TERM = 120
"""Components share variances below either number of rows."""

MAX_HYPERPRIOR_EDF = 2.0

# A parameter's chi-squared statistic counts up to 1, plus these multiples of its rows and of its term's degrees of
# freedom. An outlier in a rare level then cannot weaken the penalty that should contain it.
CHI_SQUARE_PER_ROW = 0.1
CHI_SQUARE_PER_EDF = 0.2


@dataclass(frozen=True, eq=False, repr=False)
class Variances:
    """The ``own`` variance of two components and a ``smoothness`` for each term, and each kind's ``shared`` one."""

    own: Array
    smoothness: Array
    shared: Array
    dispersion: float

    def append_terms(self, variances: Sequence[float], smoothness: Sequence[float]) -> Self:
        """Return the variances for further terms, which start at these."""
        own = np.append(self.own, np.repeat(variances, 2))
        return dataclasses.replace(self, own=own, smoothness=np.append(self.smoothness, smoothness))


class VarianceModel:
    """Maps `Variances` to the parameters of a ``design`` on ``row_count`` rows, and updates them."""

    def __init__(self, design: Design, row_count: float) -> None:
        self.table_indices = design.basis.table_by_parameter
        self.relative_variances = design.gather_field("variances")
        self.roughness = design.gather_field("roughness")
        is_pair = np.arange(len(design.terms)) >= design.main_term_count
        self.typical_smoothness = np.where(is_pair, PAIR_SMOOTHNESS, CURVE_SMOOTHNESS)
        self.support_counts = design.gather_field("supports") * row_count
        self.components = 2 * self.table_indices + design.gather_field("is_line")
        self.kinds = np.array([(prior.kind, LINE) for prior in design.priors]).ravel()
        shared_count = int(np.count_nonzero(self.kinds[self.components] != UNSHARED))
        sharing_row_count = max(
            SHARING_ROWS_PER_PARAMETER * shared_count, SHARING_ROWS_PER_TERM * design.main_term_count
        )
        self.hyperprior_edf = MAX_HYPERPRIOR_EDF * max(1 - row_count / sharing_row_count, 0.0)
        self.adapts_smoothness = is_pair | (self.hyperprior_edf == 0)

    def initialize_variances(self, dispersion: float) -> Variances:
        shared = np.array(INITIAL_SHARED_VARIANCES) * (self.hyperprior_edf > 0)
        return Variances(np.full(len(self.kinds), INITIAL_VARIANCE), self.typical_smoothness, shared, dispersion)

    def compute_parameter_variances(self, variances: Variances) -> Array:
        totals: Array = (variances.own + variances.shared[self.kinds])[self.components] * self.relative_variances
        totals *= np.exp(-variances.smoothness[self.table_indices] * self.roughness)
        return totals

    def sum_by_term(self, values: Array) -> Array:
        """Return the sums over each term's parameters of ``values``, which has shape (outputs, parameters)."""
        return np.bincount(self.table_indices, values.sum(axis=0), len(self.kinds) // 2)

    def update_variances(
        self, variances: Variances, coef: Array, edf: Array, laplace_factor: float
    ) -> tuple[Variances, float]:
        """Return the next variances, given the minimizer ``coef`` at these, and about the total change in edf.

        ``laplace_factor`` multiplies the derivative of the Hessian's log determinant.
        """
        prior_variances = self.compute_parameter_variances(variances)
        # Each parameter's likelihood is the Gaussian whose product with its prior gives its posterior.
        shrinkage = (1 - edf).clip(1e-9) * prior_variances
        precisions = edf / shrinkage
        scores = coef / shrinkage
        term_edf = self.sum_by_term(edf)[self.table_indices] / len(edf)
        max_chi_squares = 1 + CHI_SQUARE_PER_ROW * self.support_counts + CHI_SQUARE_PER_EDF * term_edf
        current = prior_variances
        for _ in range(UPDATES_PER_FIT):
            # The log likelihood's derivative in a parameter's log variance is half of `observed - expected`.
            factors = 1 / (1 + precisions * current)
            expected = 1 - factors
            observed = np.minimum(np.square(scores * factors) * current, expected * max_chi_squares)
            updated = self._update_scales(variances, observed.sum(axis=0), laplace_factor * expected.sum(axis=0))
            variances = self._update_smoothness(updated, observed, expected)
            current = self.compute_parameter_variances(variances)
        return variances, float((edf * (1 - edf)).sum(axis=0) @ np.abs(np.log(current / prior_variances)))

    def _update_scales(self, variances: Variances, observed: Array, expected: Array) -> Variances:
        """Multiply each own and shared variance by the ratio of its sums of ``observed`` and ``expected``."""
        totals = variances.own + variances.shared[self.kinds]
        observed, expected = (np.bincount(self.components, values, len(totals)) for values in (observed, expected))
        own = variances.own * _compute_factors(observed, expected + self.hyperprior_edf * (self.kinds != UNSHARED))
        by_kind = (np.bincount(self.kinds, values / totals, len(variances.shared)) for values in (observed, expected))
        shared = variances.shared * _compute_factors(*by_kind)
        return dataclasses.replace(
            variances, own=own.clip(MIN_VARIANCE, MAX_VARIANCE), shared=shared.clip(0, MAX_VARIANCE)
        )

    def _update_smoothness(self, variances: Variances, observed: Array, expected: Array) -> Variances:
        """Tilt each term's variances about the roughness at which that leaves its best scale unchanged."""
        is_curve = self.components % 2 == 0
        information = np.square(expected) * is_curve / 2
        pivots = self.sum_by_term(information * self.roughness) / (self.sum_by_term(information) + 1e-300)
        deviations = (self.roughness - pivots[self.table_indices]) * is_curve
        prior_precision = SMOOTHNESS_DEVIATION**-2
        derivatives = self.sum_by_term((expected - observed) * deviations) / 2
        derivatives -= prior_precision * (variances.smoothness - self.typical_smoothness)
        steps = derivatives / (self.sum_by_term(information * np.square(deviations)) + prior_precision)
        steps = steps.clip(-MAX_SMOOTHNESS_STEP, MAX_SMOOTHNESS_STEP) * self.adapts_smoothness
        smoothness = (variances.smoothness + steps).clip(*SMOOTHNESS_RANGE)
        own = variances.own.copy()
        own[::2] *= np.exp((smoothness - variances.smoothness) * pivots)
        return dataclasses.replace(variances, own=own, smoothness=smoothness)


def _compute_factors(observed: Array, expected: Array) -> Array:
    """Return the limited ratios. A component without information keeps its variance."""
    ratios: Array = np.divide(observed, expected, out=np.ones(len(observed)), where=expected > 0)
    return ratios.clip(1 / MAX_FACTOR, MAX_FACTOR)
