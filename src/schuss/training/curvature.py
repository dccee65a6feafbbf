"""The summary of its rows' curvature that a model stores, so that an update can weigh new rows against them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from schuss.backends.block_operator import BlockOperator
from schuss.backends.queries import DiagonalMetric, EvaluationPoint, HessianSample, Subsample
from schuss.data.blocks import Array
from schuss.data.large_arrays import allocate_zeros
from schuss.formulas.losses import KinkedLoss, Loss
from schuss.problem.statistics import FeatureStatistics

if TYPE_CHECKING:  # a loaded model imports this module, and must predict without Numba
    from schuss.problem.problem import Problem

MAX_COVARIANCE_COLUMNS = 200
MIN_SAMPLE_ROWS = 1000
SAMPLE_ROWS_PER_COLUMN = 30

MAX_TEXT_DENSE_FRACTION = 0.01
MIN_TEXT_DENSITY = 0.5
"""Many dense columns that are so small a fraction of all are common words, whose covariances would cost about half an
epoch. Only those above this density are then used."""

RESIDUAL_DENSITY_FACTOR = 0.4
"""Times the mean squared derivative over the geometric mean loss, the density of normal residuals at their median."""

TYPICAL_MARGIN_LOSS = 0.5
"""A classifier's scores have no unit to estimate."""

ARRAY_NAMES = ("sums", "indices", "scatter", "gradient")


@dataclass(frozen=True, eq=False, repr=False)
class CurvatureSummary:
    """Weighted sums over all rows so far.

    ``sums`` has a column for each output. Its rows sum the second derivative, the squared derivative, the logarithm of
    a positive loss, and the weight of those losses; only a non-smooth loss needs the last three.
    ``scatter`` is the scatter matrix of the columns ``indices``. Those are dense numeric columns only: a rare level's
    covariances would disclose its rows. Under an L1 penalty or bounds, ``gradient`` is that of the mean loss, which
    the coefficients at 0 do not imply; otherwise it is empty.
    """

    sums: Array
    indices: Array
    scatter: Array
    gradient: Array

    def estimate_curvature(self, loss: Loss, total_weight: float) -> Array:
        """Return each output's mean second derivative or, for a non-smooth loss, that of its expected value."""
        second_derivatives, squared_derivatives, _, _ = self.sums / total_weight
        if not isinstance(loss, KinkedLoss):
            return np.asarray(second_derivatives)
        return np.asarray(RESIDUAL_DENSITY_FACTOR * squared_derivatives / self.estimate_typical_loss(loss))

    def estimate_typical_loss(self, loss: Loss) -> Array:
        """Return each output's geometric mean of the positive losses, which outliers hardly change."""
        _, _, logarithms, weights = self.sums
        if loss.is_classification:
            return np.full(len(weights), TYPICAL_MARGIN_LOSS)
        return np.asarray(np.exp(logarithms / (weights + (weights == 0))))

    def to_arrays(self) -> dict[str, Array]:
        return {f"curvature.{name}": getattr(self, name) for name in ARRAY_NAMES}

    @classmethod
    def from_arrays(cls, arrays: dict[str, Array]) -> Self | None:
        """Return what `to_arrays` stored, or None if the file has no summary."""
        return cls(*(arrays[f"curvature.{name}"] for name in ARRAY_NAMES)) if "curvature.sums" in arrays else None

    def is_valid(self, output_count: int, width: int) -> bool:
        return (
            self.sums.shape == (4, output_count)
            and self.indices.ndim == 1
            and self.indices.dtype.kind == "i"
            and bool((np.diff(self.indices, prepend=-1, append=width) > 0).all())
            and self.scatter.shape == (len(self.indices),) * 2
            and self.gradient.shape in ((0,), (output_count, width))
            and all(array.dtype == float for array in (self.sums, self.scatter, self.gradient))
        )


def _summarize_block(
    operator: BlockOperator, sample: HessianSample, indices: Array, needs_terms: bool
) -> tuple[Array, Array] | None:
    """Return a block's terms of `CurvatureSummary.sums` and ``scatter``, from the subsample of ``sample``."""
    xp = operator.xp
    data_fit = sample.point.data_fit
    rows, factor = operator.select_subsample(data_fit.target_transform, sample.point.subsample)
    if not len(rows):
        return None
    _, weight, offset, _ = operator.transform_targets(data_fit.target_transform)
    weights = xp.full(len(rows), factor) if weight is None else weight[rows] * factor
    scatter = operator.compute_gram(rows, weights, indices, sample)[:-1, :-1] if len(indices) else np.zeros((0, 0))
    sums = np.zeros((4, data_fit.output_count))
    if not needs_terms:
        return sums, scatter
    scores = operator.compute_scores(rows, sample.point.params)
    if offset is not None:
        scores += offset[rows, None]
    values, derivatives, curvatures = operator.compute_loss_terms(data_fit, rows, scores)
    if not isinstance(data_fit.loss, KinkedLoss):
        sums[0] = operator.to_host(weights @ data_fit.loss.compute_hessian_diagonal(curvatures))
        return sums, scatter
    # A non-smooth fit interpolates some rows, whose losses are rounding errors.
    is_positive = values > xp.sort(values, axis=0)[3 * len(rows) // 4] / 100
    terms = curvatures, derivatives**2, xp.log(xp.where(is_positive, values, 1.0)), is_positive.astype(float)
    return np.array([operator.to_host(weights @ term) for term in terms]), scatter


def _select_covariance_columns(problem: "Problem", statistics: FeatureStatistics) -> Array:
    """Return the indices of the columns whose covariances the summary stores."""
    (is_dense_numeric,) = statistics.map_chunks(lambda chunk: [chunk.is_dense_numeric()])
    indices = np.flatnonzero(is_dense_numeric)
    if problem.core_candidates is not None:
        indices = np.intersect1d(indices, problem.core_candidates.columns)
        return np.sort(indices[np.argsort(problem.penalty.l2[indices])[:MAX_COVARIANCE_COLUMNS]])
    if MIN_SAMPLE_ROWS / SAMPLE_ROWS_PER_COLUMN < len(indices) < MAX_TEXT_DENSE_FRACTION * statistics.feature_count:
        indices = indices[statistics.select_features(indices).density > MIN_TEXT_DENSITY]
    return indices[:MAX_COVARIANCE_COLUMNS]


def summarize_curvature(
    problem: "Problem", params: Array, statistics: FeatureStatistics, indices: Array | None
) -> CurvatureSummary:
    """Summarize the problem's rows at ``params``, from a sample if they are many. ``indices`` None chooses them."""
    if indices is None:
        indices = _select_covariance_columns(problem, statistics)
    fraction = max(MIN_SAMPLE_ROWS, SAMPLE_ROWS_PER_COLUMN * len(indices)) / problem.row_count
    stored_params = problem.transform.to_stored(params) if problem.transform.has_center else params
    point = EvaluationPoint(problem.data_fit, stored_params, Subsample(0, fraction) if fraction < 0.5 else None)
    # The scatter matrix reads the metric only at its own columns.
    selected = statistics.select_features(indices)
    mean = allocate_zeros(statistics.feature_count)
    mean[indices] = selected.mean
    metric = DiagonalMetric(mean, allocate_zeros(len(mean)), statistics.has_no_zeros & statistics.is_exact)
    sample = HessianSample(point, metric, 0, None)
    result = problem.executor.map_reduce(
        _summarize_block, sample, indices, not problem.is_least_squares, whole_blocks=True
    )
    assert result is not None  # a problem has rows
    sums, scatter = result
    if problem.is_least_squares:
        sums[0] = problem.loss.curvature(0.0, 0.0) * problem.total_weight
    scatter = np.array(scatter)
    if point.subsample is not None:
        # Restore the variance of a column whose outliers the sample missed.
        exact_scatter = selected.variance * problem.total_weight
        np.fill_diagonal(scatter, np.where(scatter.diagonal() < exact_scatter / 2, exact_scatter, scatter.diagonal()))
    return CurvatureSummary(sums, indices, scatter, np.zeros(0))


def merge_curvature(
    old: CurvatureSummary, old_statistics: FeatureStatistics, problem: "Problem", params: Array, gradient: Array
) -> CurvatureSummary:
    """Return the summary of the earlier rows and those of ``problem``, with this ``gradient``."""
    new_statistics = problem.feature_statistics
    new = summarize_curvature(problem, params, new_statistics, old.indices)
    difference = new_statistics.mean[old.indices] - old_statistics.mean[old.indices]
    factor = 1 / (1 / old_statistics.summary.weight + 1 / problem.total_weight)
    scatter = old.scatter + new.scatter + factor * np.outer(difference, difference)
    return CurvatureSummary(old.sums + new.sums, old.indices, scatter, gradient)
