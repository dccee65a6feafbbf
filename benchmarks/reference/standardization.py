"""The objective that ``schuss.train`` is documented to minimize, with its standardization and default options."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from benchmarks.reference.objective import RESIDUAL_LOSSES, Objective

MAD_TO_STD = 1.4826
"""The ratio of the standard deviation to the median absolute deviation (MAD) for a normal distribution."""

MAX_SPARSE_DENSITY = 0.1
"""A feature with at most this fraction of nonzero values is scaled but not centered."""


class StandardizedObjective(NamedTuple):
    """An objective on standardized data, with the centers and scales of its features and target."""

    objective: Objective
    center: np.ndarray
    scale: np.ndarray
    target_center: float
    target_scale: float

    def compute_value(self, coef: Any, intercept: Any) -> float:
        """Return the objective at ``coef`` and ``intercept``, which are in the units of the original data."""
        intercept = intercept + coef @ self.center - self.target_center
        return self.objective(coef * self.scale / self.target_scale, intercept / self.target_scale)


def build_standardized_objective(X: Any, y: np.ndarray, options: dict[str, Any]) -> StandardizedObjective:
    """Return the objective of ``schuss.train(X, y, **options)``. ``options`` must include ``loss``."""
    options = {"alpha": "auto", "standardize": True, "weight": np.ones(len(y)), "offset": np.zeros(len(y))} | options
    fit_intercept = options.get("fit_intercept", True)
    row_mask = options["weight"] > 0
    X = X.toarray() if sparse.issparse(X) else X
    X = X[row_mask].astype(np.float64)
    y = y[row_mask]
    weight = options["weight"][row_mask]
    offset = options["offset"][row_mask]
    epsilon = options.get("epsilon", _compute_robust_std(y - offset, weight) / 10)

    feature_count = X.shape[1]
    center = np.zeros(feature_count)
    scale = np.ones(feature_count)
    target_center = 0.0
    target_scale = 1.0
    if options.pop("standardize"):
        center, scale = _compute_feature_scaling(X, weight, fit_intercept)
        if options["loss"] in RESIDUAL_LOSSES:
            target_mean, target_scale = _compute_mean_and_std(y, weight)
            target_center = target_mean if fit_intercept else 0.0
            y = (y - target_center) / target_scale

    if options["alpha"] == "auto":
        options["alpha"] = _compute_auto_alpha(y, weight, feature_count, options)
    options |= {"weight": weight, "offset": offset / target_scale, "epsilon": epsilon / target_scale}
    objective = Objective((X - center) / scale, y, **options)
    return StandardizedObjective(objective, center, scale, target_center, target_scale)


def _compute_auto_alpha(y: np.ndarray, weight: np.ndarray, feature_count: int, options: dict[str, Any]) -> float:
    """Return the documented value of ``alpha="auto"``."""
    row_count = max(len(y), weight.sum())
    mean = np.average(y, weights=weight)
    if options["loss"] in ("mse", "squared_error") and feature_count <= 100 and row_count >= 2 * feature_count:
        return 0.0
    if options["loss"] == "tweedie":
        return float(mean ** (2 - options.get("power", 1.5)) / row_count)
    if options["loss"] == "poisson":
        return float(min(1 / row_count, mean / np.count_nonzero(y)))
    return float(1 / row_count)


def _compute_median(values: np.ndarray, weight: np.ndarray) -> float:
    """Return the mean of the lower and upper weighted medians."""
    return float(np.quantile(values, [0.5 - 1e-11, 0.5 + 1e-11], weights=weight, method="inverted_cdf").mean())


def _compute_robust_std(values: np.ndarray, weight: np.ndarray) -> float:
    """Estimate the standard deviation from the nonzero absolute deviations about the median."""
    deviations = np.abs(values - _compute_median(values, weight))
    is_nonzero = deviations > 0
    return MAD_TO_STD * _compute_median(deviations[is_nonzero], weight[is_nonzero])


def _compute_mean_and_std(values: np.ndarray, weight: np.ndarray) -> tuple[Any, Any]:
    """Return the weighted mean and standard deviation along axis 0."""
    mean = np.average(values, axis=0, weights=weight)
    variance = np.average((values - mean) ** 2, axis=0, weights=weight)
    return mean, np.sqrt(variance)


def _compute_feature_scaling(X: np.ndarray, weight: np.ndarray, fit_intercept: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return each feature's center and scale. Binary and sparse features are divided by the RMS of their nonzeros."""
    mean, std = _compute_mean_and_std(X, weight)
    density = np.average(X != 0, axis=0, weights=weight)
    is_binary = np.isin(X, (0, 1)).all(axis=0)
    is_scaled_only = is_binary | (density <= MAX_SPARSE_DENSITY + 1e-12)
    nonzero_rms = np.sqrt(np.average(X**2, axis=0, weights=weight) / np.maximum(density, 1e-300))
    is_constant = np.ptp(X, axis=0) == 0
    scale = np.where(is_constant, 1.0, np.where(is_scaled_only, nonzero_rms, std))
    center = mean * (fit_intercept & ~is_scaled_only)
    return center, scale
