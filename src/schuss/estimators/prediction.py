"""Compute scores from ``coef_`` and ``intercept_``, which a user may have set by hand or made sparse."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from schuss.backends import scoring
from schuss.data.blocks import Array, Csr
from schuss.estimators.input_checks import CheckedMatrix, MatrixLike, is_finite, match_fitted_features
from schuss.features.matrices import FLOAT_DTYPES


def get_float_dtype(X: CheckedMatrix) -> np.dtype[Any]:
    """Return the dtype of ``X`` if it is float32 or float64, and otherwise float64."""
    return np.dtype(X.dtype if X.dtype in FLOAT_DTYPES else np.float64)


def _apply_coefficients(X: CheckedMatrix, coef: CheckedMatrix, intercept: Array) -> Array:
    """Return ``X @ coef.T + intercept``, in the dtype that scikit-learn would give."""
    dtype = np.result_type(get_float_dtype(X), coef.dtype, np.asarray(intercept).dtype)
    if sparse.issparse(coef):
        product = X @ coef.T
        scores = (product.toarray() if sparse.issparse(product) else product) + intercept
    else:
        matrix = Csr(X.data, X.indices, X.indptr, X.shape[1]) if getattr(X, "format", None) == "csr" else X
        scores = scoring.compute_scores(matrix, coef.reshape(-1, coef.shape[-1]), intercept)
    return np.asarray(scores, dtype)


def compute_scores(estimator: BaseEstimator, X: MatrixLike) -> Array:
    """Validate ``X``, and return its scores under the fitted ``estimator``, of shape (row_count, output_count)."""
    matrix = match_fitted_features(estimator, X)
    if matrix is not None and type(estimator.coef_) is np.ndarray:
        # With dense coefficients, NaN or infinity in a row reaches its score, which is cheaper to check.
        scores = _apply_coefficients(matrix, estimator.coef_, estimator.intercept_)
        if is_finite(scores):
            return scores
    check_is_fitted(estimator)
    matrix = validate_data(estimator, X, reset=False, accept_sparse=["csr", "csc"], dtype=list(FLOAT_DTYPES))
    return _apply_coefficients(matrix, estimator.coef_, estimator.intercept_)
