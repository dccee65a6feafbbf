"""Factor Gram matrices that may be singular, and find the features that are combinations of earlier ones.

With unit diagonal and ``G = L L'``, column ``j`` of ``T = inv(L')`` holds the coefficients of feature ``j``'s
normalized residual on the earlier features. Its squared norm, the inflation, multiplies every rounding error.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from schuss.data.blocks import Array
from schuss.errors import DataError
from schuss.inference.passes.design import Design

DIAGONAL_SHIFTS = (1e-13, 1e-12)
"""The first of these that makes a singular matrix positive definite is added to its unit diagonal."""

MAX_ACCURATE_INFLATION = 1e7
"""Beyond this, a Gram matrix gives fewer than about eight digits, and the rows are whitened."""

MIN_SINGULAR_INFLATION = 1e11
MIN_WHITENED_SINGULAR_INFLATION = 1e24
"""From these on, a feature is collinear: as judged from the Gram matrix, and from the whitened rows."""


class Factorization(NamedTuple):
    """``factor @ factor.T`` inverts a matrix without its dependent columns, whose rows in ``factor`` are 0.

    ``null_vectors`` has a row for each of those ``dependent_indices``, which is 1 at that index.
    """

    factor: Array
    dependent_indices: Array
    null_vectors: Array
    max_inflation: float


def _invert_cholesky(matrix: Array, shifts: tuple[float, ...]) -> tuple[Array, Array]:
    """Return ``T`` in the units of ``matrix``, and each column's inflation."""
    if not matrix.size:
        return matrix, np.zeros(0)
    norms = np.sqrt(matrix.diagonal())
    norms[norms == 0] = 1
    for shift in shifts:
        normalized = matrix / norms / norms[:, None]
        normalized.flat[:: len(matrix) + 1] += shift
        upper, status = lapack.dpotrf(normalized.T, overwrite_a=True)
        if status == 0 and np.isfinite(upper.diagonal()).all():
            inverse, _ = lapack.dtrtri(upper, overwrite_c=True)
            return inverse / norms[:, None], np.einsum("ij,ij->j", inverse, inverse)
    raise DataError("The information matrix is not positive semidefinite in float64. Rescale the largest columns.")


def factorize_matrix(matrix: Array) -> Factorization:
    """Factor a positive semidefinite ``matrix``. Of columns that are linearly dependent, the last is removed."""
    factor, inflations = _invert_cholesky(matrix, (0.0, *DIAGONAL_SHIFTS))
    max_inflation = float(inflations.max(initial=1.0))
    if max_inflation < MIN_SINGULAR_INFLATION:
        return Factorization(factor, np.zeros(0, int), np.zeros((0, len(matrix))), max_inflation)
    # Without a shift, a pivot that is only a rounding error corrupts the later columns.
    is_dependent = _invert_cholesky(matrix, DIAGONAL_SHIFTS)[1] >= MIN_SINGULAR_INFLATION / 2
    indices = np.flatnonzero(~is_dependent)
    dependent_indices = np.flatnonzero(is_dependent)
    factor = np.zeros((len(matrix), len(indices)))
    factor[indices], _ = _invert_cholesky(matrix[np.ix_(indices, indices)], (0.0, *DIAGONAL_SHIFTS))
    null_vectors = -(matrix[dependent_indices] @ factor) @ factor.T
    null_vectors[np.arange(len(dependent_indices)), dependent_indices] = 1
    return Factorization(factor, dependent_indices, null_vectors, max_inflation)


class IdentifiedDesign(NamedTuple):
    """A design of full rank. Each removed feature has a stored null vector, which is 1 at that feature's index."""

    design: Design
    collinear_indices: Array
    null_vectors: Array


def identify_design(design: Design, compute_gram: Callable[[Design], Array], total_weight: float) -> IdentifiedDesign:
    """Remove the collinear features from ``design``, and whiten the others if they are ill-conditioned.

    ``compute_gram`` takes a pass. Whitening is shifted CholeskyQR: a second Gram matrix corrects the first factor.
    """
    gram = compute_gram(design)
    whitening, inflations = _invert_cholesky(gram, DIAGONAL_SHIFTS)
    is_collinear = inflations >= MIN_SINGULAR_INFLATION
    if (inflations[~is_collinear] <= MAX_ACCURATE_INFLATION).all():
        factorization = factorize_matrix(gram)
        return _remove_features(design, factorization.dependent_indices, factorization.null_vectors)

    correction, _ = _invert_cholesky(compute_gram(dataclasses.replace(design, whitening=whitening)), DIAGONAL_SHIFTS)
    whitening = whitening @ correction
    squared_norms = np.where(gram.diagonal() > 0, gram.diagonal(), 1.0)
    indices = np.flatnonzero(squared_norms @ np.square(whitening) >= MIN_WHITENED_SINGULAR_INFLATION)
    if not len(indices):
        whitened = dataclasses.replace(design, whitening=whitening * np.sqrt(total_weight))
        return _remove_features(design, indices, whitening[:0])._replace(design=whitened)
    # Each column of the triangular factor at these indices is a null vector; reduce them to one removed feature each.
    null_vectors = np.linalg.solve(whitening[np.ix_(indices, indices)].T, whitening[:, indices].T)
    removed = _remove_features(design, indices, null_vectors)
    remainder = identify_design(removed.design, compute_gram, total_weight)
    return IdentifiedDesign(
        remainder.design,
        np.concatenate([removed.collinear_indices, remainder.collinear_indices]),
        np.concatenate([removed.null_vectors, remainder.null_vectors]),
    )


def _remove_features(design: Design, working_indices: Array, null_vectors: Array) -> IdentifiedDesign:
    collinear_indices = design.parameter_indices[working_indices]
    return IdentifiedDesign(design.remove_features(working_indices), collinear_indices, design.to_stored(null_vectors))
