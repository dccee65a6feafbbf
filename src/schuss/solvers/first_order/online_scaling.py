"""The preconditioner of online SGD, and the running feature statistics from which a stream recomputes it."""

import numpy as np

from schuss.backends.cpu.operator import CpuOperator
from schuss.backends.cpu.pass_kernels import NONZERO_WEIGHT, SUM_FIELD_COUNT, column_sums_kernel
from schuss.backends.cpu.row_access import KernelMatrix, as_readonly, to_kernel_matrix
from schuss.backends.summaries import ColumnSummary
from schuss.data.blocks import Array, Csr
from schuss.formulas.losses import Loss
from schuss.problem.objective import Objective
from schuss.problem.statistics import FeatureStatistics
from schuss.solvers.first_order.online_kernel import StepScaling, compute_online_rate

TYPICAL_CURVATURES = {"logit": 0.15, "proportion": 0.15, "margin": 0.6}
"""By link, for the losses whose scores have no units. The kernel estimates the curvature of the others."""

MAX_SPARSE_CENTER_FRACTION = 1 / 8
"""If a larger fraction of the features is centered, a vectorized loop over all of them is faster."""

RESTANDARDIZE_GROWTH = 0.25
"""The scaling is recomputed when the row count has grown by this fraction, which amortizes its cost."""

SPARSE_RESTANDARDIZE_GROWTH = 7
"""The fraction that applies while the pending rows hold fewer entries than there are features."""

SURGE_ROW_COUNT = 8
"""It is also recomputed when a feature occurs in this many more pending rows than earlier rows."""


def _build_center_row(center: Array) -> KernelMatrix:
    """Return ``center`` as a matrix of one row: empty if it is 0, and sparse if few features are centered."""
    centered_features = np.flatnonzero(center)
    count = len(centered_features)
    if 0 < count < MAX_SPARSE_CENTER_FRACTION * len(center):
        matrix = Csr(center[centered_features], centered_features, np.array([0, count]), len(center))
        return to_kernel_matrix(matrix)[0]
    return as_readonly(center[None, : len(center) if count else 0])


def compute_step_scaling(
    summary: ColumnSummary,
    row_count: int,
    loss: Loss,
    objective: Objective,
    summary_with_new_rows: ColumnSummary | None = None,
) -> StepScaling:
    """Return the scaling for rows like the ``row_count`` rows of ``summary``.

    The steps are those on standardized features. As under AdaGrad, a rare feature's are longer by the square root of
    its rarity, 1 / density.

    If ``summary`` excludes the rows to come, their outliers and new levels move only their own coefficients.
    ``summary_with_new_rows`` then includes those rows, and sets the penalty for each occurrence of a feature.
    """
    statistics = FeatureStatistics(summary)
    center, scale = statistics.compute_standardization(objective.fit_intercept)
    unseen_mask = statistics.density == 0
    if unseen_mask.any():
        uncentered_scales = scale[(center == 0) & ~unseen_mask]
        if uncentered_scales.size:
            scale[unseen_mask] = uncentered_scales.mean()
    rarity = np.where(center != 0, 1.0, 1 / np.maximum(statistics.density, 1 / row_count))
    # The first few rows may be similar by coincidence, so at first the center's magnitude is added to the variance.
    gain = ~objective.frozen * np.sqrt(rarity) / (scale**2 + center**2 * 0.25**row_count)
    intercept_gain = float(objective.fit_intercept)
    mean_squares = statistics.variance + (statistics.mean - center) ** 2
    mean_squared_norm = float(gain @ mean_squares) + intercept_gain or 1.0

    l1 = objective.penalty.l1[:-1]
    l2 = objective.penalty.l2[:-1]
    curvature = TYPICAL_CURVATURES.get(loss.link, 0.0)
    if curvature:
        # Under an L2 penalty, a step size above 1 / (l2 * row_count) only adds noise.
        gain /= 1 + gain * l2 * (row_count * compute_online_rate(curvature, mean_squared_norm, row_count))
    if summary_with_new_rows is not None:
        new_density = FeatureStatistics(summary_with_new_rows).density
        rarity = np.minimum(rarity, 1 / np.maximum(new_density, 1 / row_count))
    return StepScaling(
        center=as_readonly(center),
        gain=as_readonly(gain),
        l1=as_readonly(gain * rarity * l1),
        l2=as_readonly(gain * rarity * l2),
        center_row=_build_center_row(center),
        intercept_gain=intercept_gain,
        center_squared_norm=float(gain @ center**2),
        mean_squared_norm=mean_squared_norm,
        inverse_mean_weight=row_count / summary.weight,
        curvature=curvature,
    )


class RunningScaling:
    """Keeps the `StepScaling` of a stream up to date, at an amortized cost of each row's non-zeros.

    ``summary`` covers the ``row_count`` rows that the scaling was last computed from, or is None before the first.
    Later rows are pending: they are only added to running sums, until there are enough to recompute it.
    """

    def __init__(self, loss: Loss, objective: Objective, summary: ColumnSummary | None, row_count: int) -> None:
        self.loss = loss
        self.objective = objective
        self.summary = summary
        self.row_count = row_count
        self._scaling: StepScaling | None = None
        self._pending_sums = np.zeros((len(objective.scale), SUM_FIELD_COUNT))
        self._pending_weight = 0.0
        self._pending_row_count = 0
        self._pending_entry_count = 0

    def __getstate__(self) -> dict[str, object]:
        """Omit the scaling, whose arrays would not stay read-only."""
        return vars(self) | {"_scaling": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        """Copy the sums, which joblib may have mapped read-only."""
        vars(self).update(state)
        self._pending_sums = np.array(self._pending_sums)

    def add_rows(self, operator: CpuOperator, rows: Array, weight: Array) -> tuple[StepScaling, float]:
        """Account for ``rows`` of a block. Return the scaling for the steps on them, and their total weight."""
        entry_count = operator.block.entry_count
        feature_count = len(self._pending_sums)
        total_weight = column_sums_kernel(operator.layout + " rows")(operator.X, rows, weight, self._pending_sums)
        self._pending_weight += total_weight
        self._pending_row_count += len(rows)
        self._pending_entry_count += entry_count

        growth = RESTANDARDIZE_GROWTH if self._pending_entry_count >= feature_count else SPARSE_RESTANDARDIZE_GROWTH
        # The test for a surge reads every feature, so it runs once for each `feature_count` entries.
        is_surge_test_due = self._pending_entry_count % feature_count < entry_count
        old_summary = self.summary
        old_row_count = self.row_count
        if old_summary is None or self._pending_row_count > old_row_count * growth:
            summary = self._merge_pending_rows()
        elif is_surge_test_due and self._has_surging_feature(old_summary):
            summary = self._merge_pending_rows()
            return compute_step_scaling(old_summary, old_row_count, self.loss, self.objective, summary), total_weight
        else:
            summary = old_summary
        if self._scaling is None:
            self._scaling = compute_step_scaling(summary, self.row_count, self.loss, self.objective)
        return self._scaling, total_weight

    def _has_surging_feature(self, summary: ColumnSummary) -> bool:
        """Return whether a feature, such as a new level, has far more weight in pending rows than in ``summary``."""
        excess_weight = self._pending_sums[:, NONZERO_WEIGHT] - summary.nonzero.weight
        return bool(excess_weight.max() > SURGE_ROW_COUNT * (summary.weight / self.row_count))

    def _merge_pending_rows(self) -> ColumnSummary:
        """Move the pending rows into `summary`, invalidate the scaling, and return the new summary."""
        pending = ColumnSummary.from_sums(self._pending_weight, self._pending_sums, 0)
        self.summary = pending if self.summary is None else self.summary + pending
        self.row_count += self._pending_row_count
        self._scaling = None
        self._pending_sums[:] = 0.0
        self._pending_weight = 0.0
        self._pending_row_count = 0
        self._pending_entry_count = 0
        return self.summary
