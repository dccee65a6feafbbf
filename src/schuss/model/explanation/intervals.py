"""Pointwise 95% intervals for a term's centered effects."""

import numpy as np
from scipy import sparse, special

from schuss.data.blocks import Array
from schuss.features.terms.base import AnyTerm
from schuss.features.terms.spline import SplineTerm
from schuss.inference.intervals import compute_effect_errors
from schuss.inference.tables import compute_critical_value
from schuss.model.explanation.margins import is_linear_spline
from schuss.training.result import FitResult

CONFIDENCE = 0.95


def compute_half_widths(fit: FitResult, term: AnyTerm, basis: sparse.csr_array, mean: Array) -> Array | None:
    """Return the half widths for ``(basis - mean) @ coef``, of shape (outputs, points), or None without errors.

    A curve's include the uncertainty of the mean score. Otherwise the band of one that is penalized to nearly a line
    would vanish where it crosses 0, and its coverage would fall short.
    """
    errors = _compute_errors(fit, term, basis, mean)
    if errors is None:
        return None
    if isinstance(term, SplineTerm) and not is_linear_spline(term):
        errors = np.sqrt(np.square(errors) + _compute_mean_variances(fit)[:, None])
    if fit.inference is None:
        return np.asarray(special.ndtri((1 + CONFIDENCE) / 2) * errors)
    return compute_critical_value(fit.inference, CONFIDENCE) * errors


def _compute_errors(fit: FitResult, term: AnyTerm, basis: sparse.csr_array, mean: Array) -> Array | None:
    """Return the standard errors of the centered effects.

    Without ``covariance``, an additive model has an error for each centered feature, which a point must select
    unless it is on a straight line.
    """
    indices = np.asarray(term.feature_indices, np.intp)
    if fit.inference is not None:
        is_used = (mean != 0) | (abs(basis).sum(axis=0) != 0)
        weights = basis[:, is_used].toarray() - mean[is_used]
        return compute_effect_errors(fit, fit.inference, indices[is_used], weights)
    if fit.additive is None or fit.additive.standard_error is None:
        return None
    errors = fit.additive.standard_error[:, indices]
    if is_linear_spline(term):
        errors[:, 0] *= -1  # the two ends of a centered line move in opposite directions
    return np.asarray(np.abs(basis @ errors.T).T)


def _compute_mean_variances(fit: FitResult) -> Array:
    """Return the variance of each output's mean score in an additive ``fit``, or 0 if it has no curvature."""
    if fit.additive is None or fit.curvature is None or fit.loss is None:
        return np.zeros(len(fit.coef))
    information = fit.curvature.estimate_curvature(fit.loss, 1.0)
    dispersion = fit.additive.dispersion * fit.objective_spec.target_transform.unit**2
    return np.asarray(dispersion / np.where(information > 0, information, np.inf))
