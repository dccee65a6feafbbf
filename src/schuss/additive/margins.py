"""The basis of one column's cells, in which the smoothing prior has independent parameters.

A spline's prior is a random walk over its knots. The Demmler-Reinsch basis diagonalizes that penalty and, for the
training weights, also the term's own Hessian. Every basis is centered, so that terms do not compete for the intercept
and a pair does not compete with its margins.

References
----------
A. Demmler and C. Reinsch. Oscillation matrices with spline smoothing. Numerische Mathematik 24, 375-382, 1975.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from schuss.data.blocks import Array
from schuss.features.terms.codes import CodedTerm
from schuss.features.terms.one_hot import OneHotTerm
from schuss.features.terms.spline import SplineTerm

DISTANCE_SHARE = 0.5
"""The part of a step's variance that is proportional to the distance between its knots. The rest is constant."""

MISSING_PRECISION = 4.0
"""The precision of the effect of a missing value, relative to that of the difference between the ends of the curve."""

MIN_RELATIVE_SCALE = 0.3
"""A linear column is divided by its standard deviation, or by this part of its largest value if that is more."""

CENTRAL_RANGE_DEVIATIONS = 5.0

MAX_CONTRAST_LEVELS = 64
"""In a pair, a category of up to this many levels is centered."""

CONTRAST_POWER = 0.6
"""At 1 all levels would have the same prior variance in a pair. Below it, rare levels have more."""

MIN_WEIGHT = 1e-9


class MarginBasis(NamedTuple):
    """A ``matrix`` of shape (cells, columns), where None is the identity, and the properties of each column.

    A parameter's prior variance is proportional to ``variances * exp(-smoothness * roughness)``.
    """

    matrix: Array | None
    variances: Array
    roughness: Array
    """The logarithm of the random walk's penalty, relative to that of the smoothest column; 0 in other bases."""
    supports: Array
    """About the fraction of the rows that determine the column's parameter."""
    attenuations: Array
    """The column's mean square over the rows, relative to the interpolation of its squares at the knots."""
    is_bounded: Array
    """Whether the parameter must not be negative."""

    @classmethod
    def from_matrix(cls, matrix: Array, term: CodedTerm, variances: Array, bounded_count: int = 0) -> "MarginBasis":
        """Return the basis for ``term`` whose first ``bounded_count`` columns are bounded."""
        weights = get_cell_weights(term)
        squares = np.square(matrix)
        mean_squares = weights @ squares + 1e-300
        attenuations = np.ones(len(variances))
        if isinstance(term, SplineTerm):
            knot_weights, products = term.sum_knot_weights()
            differences = np.diff(matrix[: len(term.knots)], axis=0)
            attenuations -= (
                products @ np.square(differences) / (knot_weights.sum() + term.missing_weight) / mean_squares
            )
        return cls(
            matrix=np.ascontiguousarray(matrix),
            variances=variances,
            roughness=np.zeros(len(variances)),
            supports=np.square(mean_squares) / (weights @ np.square(squares) + 1e-300),
            attenuations=attenuations.clip(0, 1),
            is_bounded=np.arange(len(variances)) < bounded_count,
        )

    def append_basis(self, other: "MarginBasis") -> "MarginBasis":
        """Return the columns of both bases, which must have matrices."""
        fields: Iterable[tuple[Any, Any]] = zip(self, other, strict=True)
        return MarginBasis(*(np.concatenate(arrays, axis=-1) for arrays in fields))


def get_cell_weights(term: CodedTerm) -> Array:
    """Return each feature's fraction of the training weight."""
    if isinstance(term, SplineTerm):
        weights = np.append(term.sum_knot_weights()[0], [term.missing_weight] * term.has_missing_feature)
    else:
        weights = np.array(term.level_weights, float)
    fractions: Array = weights / (weights.sum() or 1.0)
    return fractions


def build_identity_basis(supports: Array) -> MarginBasis:
    """Return the basis in which each cell is a parameter: a random effect."""
    ones = np.ones(len(supports))
    return MarginBasis(None, ones, 0 * ones, supports, ones, np.zeros(len(supports), bool))


def build_smooth_basis(term: SplineTerm) -> MarginBasis:
    """Return the eigenfunctions of the random walk, from the smoothest, each of variance 1 over the training rows."""
    weights = get_cell_weights(term)
    if term.is_linear:
        return build_missing_basis(term, centered=True).append_basis(build_linear_basis(term))
    knot_count = len(term.knots)
    differences = np.diff(np.eye(knot_count, len(weights)), axis=0)
    precision = (differences.T / _compute_step_variances(term)) @ differences
    if term.has_missing_feature:
        contrast = np.append(weights[:-1] / weights[:-1].sum(), -1.0)
        precision += MISSING_PRECISION * np.outer(contrast, contrast)
    scale = 1 / np.sqrt(weights + MIN_WEIGHT)
    eigenvalues, eigenvectors = np.linalg.eigh(precision * scale * scale[:, None])
    # The first eigenfunction is the constant.
    basis = MarginBasis.from_matrix(eigenvectors[:, 1:] * scale[:, None], term, np.ones(len(weights) - 1))
    return basis._replace(roughness=np.log(eigenvalues[1:] / eigenvalues[1:2]))


def build_linear_basis(term: SplineTerm, sign: float = 0.0) -> MarginBasis:
    """Return one column: the standardized value, which is level outside the central range unless the term is linear.

    A ``sign`` of 1 or -1 bounds its slope.
    """
    weights = get_cell_weights(term)
    values = np.array(term.knots)
    lower, upper = term.central_range
    if lower < upper and not term.is_linear:
        values = values.clip(lower, upper)
    values = values - np.average(values, weights=weights[: len(values)])
    values = np.pad(values / (np.abs(values).max() or 1.0), (0, term.has_missing_feature))
    scale = max(np.sqrt(weights @ np.square(values)), MIN_RELATIVE_SCALE)
    if term.is_linear and lower < upper:
        scale = np.ptp(values) * (upper - lower) / (term.knots[-1] - term.knots[0]) / CENTRAL_RANGE_DEVIATIONS
    return MarginBasis.from_matrix((sign or 1.0) * values[:, None] / scale, term, np.ones(1), abs(int(sign)))


def build_step_basis(term: SplineTerm, sign: float, *, centered: bool = True) -> MarginBasis:
    """Return a bounded column for the step between each two knots, in the direction ``sign``.

    Unless it is ``centered``, no value is negative, so that a product with another bounded column is monotonic in both.
    """
    weights = get_cell_weights(term)
    knot_count = len(term.knots)
    steps = np.tri(knot_count, knot_count - 1, -1)
    steps = steps if sign > 0 else 1 - steps
    if centered:
        steps -= np.average(steps, axis=0, weights=weights[:knot_count])
    steps = np.pad(steps, ((0, term.has_missing_feature), (0, 0)))
    # A random walk's smoothest eigenfunction has about a tenth of the variance of the sum of its steps.
    basis = MarginBasis.from_matrix(steps, term, np.pi**2 * _compute_step_variances(term), knot_count - 1)
    return basis.append_basis(build_missing_basis(term, centered=centered))


def build_contrast_basis(term: OneHotTerm) -> MarginBasis:
    """Return the principal components of a centered random effect, or the identity if there are many levels."""
    weights = get_cell_weights(term)
    if len(weights) > MAX_CONTRAST_LEVELS:
        return build_identity_basis(weights)
    centering = np.eye(len(weights)) - weights
    roots = np.sqrt(weights + MIN_WEIGHT**2)
    scaled_covariance = centering @ centering.T * roots
    eigenvalues, eigenvectors = np.linalg.eigh(roots[:, None] * scaled_covariance)
    is_selected = eigenvalues > MIN_WEIGHT
    matrix = scaled_covariance @ eigenvectors[:, is_selected] / eigenvalues[is_selected]
    return MarginBasis.from_matrix(matrix, term, (eigenvalues[is_selected] / eigenvalues[-1:]) ** CONTRAST_POWER)


def build_missing_basis(term: SplineTerm, *, centered: bool) -> MarginBasis:
    """Return the indicator of a missing value, or no column if training had none."""
    weights = get_cell_weights(term)
    indicators = np.eye(len(weights))[:, len(term.knots) :]
    return MarginBasis.from_matrix(indicators - centered * weights @ indicators, term, np.ones(indicators.shape[1]))


def _compute_step_variances(term: SplineTerm) -> Array:
    """Return the variance of each step of the random walk. They sum to about 1."""
    lower, upper = term.central_range
    knots = np.clip(term.knots, lower, upper)
    distances = np.diff(knots / (np.abs(knots).max() or 1.0))
    relative_distances = distances * len(distances) / (distances.sum() or 1.0)
    variances: Array = (1 - DISTANCE_SHARE + DISTANCE_SHARE * relative_distances) / len(knots)
    return variances
