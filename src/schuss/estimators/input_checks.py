"""Validate ``X`` and ``y`` as scikit-learn does, without calling it for input that is plainly valid.

`validate_data` takes several times as long as a one-row ``predict`` or ``partial_fit`` in the ``estimators`` benchmark.
Invalid or unusual input still goes through it, and so gets its conversions and its errors.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from schuss.data.blocks import Array
from schuss.errors import DataError
from schuss.features.matrices import FLOAT_DTYPES, get_real_column_names, is_real_dtype

type MatrixLike = Any
type VectorLike = Any
"""Whatever scikit-learn accepts as ``X``, and as ``y`` or ``sample_weight``."""

type CheckedMatrix = Any
"""A two-dimensional NumPy array, or a SciPy matrix in CSR or CSC format, of real numbers."""

MATRIX_TYPES = np.ndarray, sparse.csr_matrix, sparse.csr_array, sparse.csc_matrix, sparse.csc_array

TRAINING_FORMAT = {"accept_sparse": "csr", "dtype": list(FLOAT_DTYPES), "order": "C"}
"""The arguments of `validate_data` that give the layout in which training reads rows."""

MAX_MAGNITUDE = 1e150
"""A sum of squares of larger values may overflow."""


class NamedMatrix(NamedTuple):
    """A matrix, with the column names of the data frame that it came from, if any."""

    values: CheckedMatrix
    feature_names: list[str] | None


def is_finite(X: CheckedMatrix) -> bool:
    """Return whether the values of an array or a sparse matrix are finite, and their sum of squares too."""
    values = (X if type(X) is np.ndarray else X.data).ravel("K")
    # A BLAS dot product would leave its threads spinning.
    return values.dtype.kind != "f" or math.isfinite(np.einsum("i,i", values, values))


def _recognize_matrix(X: MatrixLike) -> NamedMatrix | None:
    """Return ``X`` if it is a non-empty array, sparse matrix or data frame of real numbers, and otherwise None."""
    feature_names = get_real_column_names(X)
    if feature_names is not None:
        X = X.to_numpy()
    if type(X) in MATRIX_TYPES and X.ndim == 2 and all(X.shape) and is_real_dtype(X.dtype):
        return NamedMatrix(X, feature_names)
    return None


def _recognize_target(y: VectorLike, row_count: int) -> Array | None:
    """Return ``y`` if it is an array or a series of ``row_count`` finite numbers or strings, and otherwise None."""
    if hasattr(type(y), "iloc") and isinstance(getattr(y, "dtype", None), np.dtype):
        y = y.to_numpy()
    is_valid = type(y) is np.ndarray and y.shape == (row_count,) and y.dtype.kind in "biufU" and is_finite(y)
    return y if is_valid else None


def match_fitted_features(estimator: BaseEstimator, X: MatrixLike) -> CheckedMatrix | None:
    """Return ``X`` as a matrix if it has the features of the fitted ``estimator``, and otherwise None.

    The values may be NaN or infinite.
    """
    matrix = _recognize_matrix(X)
    if matrix is None or not hasattr(estimator, "coef_") or matrix.values.shape[1] != estimator.coef_.shape[-1]:
        return None
    fitted_names = getattr(estimator, "feature_names_in_", None)
    return matrix.values if matrix.feature_names == (None if fitted_names is None else list(fitted_names)) else None


def validate_fit_input(
    estimator: BaseEstimator, X: MatrixLike, y: VectorLike, *, ensure_all_finite: bool
) -> tuple[CheckedMatrix, Array]:
    """Return the validated ``X`` and ``y``, and set the estimator's ``n_features_in_`` and ``feature_names_in_``."""
    matrix = _recognize_matrix(X)
    target = None if matrix is None else _recognize_target(y, matrix.values.shape[0])
    if matrix is None or target is None or (ensure_all_finite and not is_finite(matrix.values)):
        X, y = validate_data(estimator, X, y, ensure_all_finite=ensure_all_finite, **TRAINING_FORMAT)
        return X, y
    estimator.n_features_in_ = matrix.values.shape[1]
    if matrix.feature_names is not None:
        estimator.feature_names_in_ = np.array(matrix.feature_names, object)
    elif hasattr(estimator, "feature_names_in_"):
        del estimator.feature_names_in_
    return matrix.values, target


def validate_partial_fit_input(
    estimator: BaseEstimator, X: MatrixLike, y: VectorLike, *, reset: bool
) -> tuple[CheckedMatrix, VectorLike]:
    """Return a finite ``X`` with the fitted features, and a one-dimensional ``y``, whose values the encoder checks."""
    matrix = match_fitted_features(estimator, X)
    if matrix is not None and is_finite(matrix) and type(y) in (np.ndarray, list) and np.ndim(y) == 1:
        return matrix, y
    X, y = validate_data(estimator, X, y, reset=reset, **TRAINING_FORMAT)
    magnitude = max(float(X.max()), -float(X.min()))
    if magnitude > MAX_MAGNITUDE:
        raise DataError(f"X holds a value of magnitude {magnitude:.3g}, at which sums of squares overflow. Rescale X.")
    return X, y
