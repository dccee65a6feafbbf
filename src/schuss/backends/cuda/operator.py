"""A block of rows on the device. Kernels read the matrix, and CuPy does the operations on per-row vectors."""

import functools

import cupy
import numpy as np

from schuss.backends.block_operator import BlockOperator, SampledRows, remove_smoothing
from schuss.backends.cuda.device_functions import LabelArgs
from schuss.backends.cuda.epoch_runner import EpochRunner, compute_scores_and_gradient, shuffle_rows
from schuss.backends.cuda.matrix import DeviceMatrix, evaluate_loss, pack_strided, scramble_range
from schuss.backends.queries import (
    DataFit,
    DiagonalMetric,
    HessianSample,
    OptimizerState,
    TargetTransform,
    UpdateConfig,
)
from schuss.backends.summaries import ColumnSummary, SumAndMax
from schuss.data.blocks import Array, Block, check_finite
from schuss.formulas.loss_base import Loss
from schuss.formulas.shuffling import generate_epoch_keys

MAX_GATHER_BYTES = 2**28
"""The largest copy of rows from which cuBLAS forms a Gram matrix."""

ORIGIN_SEARCH_ROWS = 1024
"""The rows that are searched first for a non-zero of each column, around which its moments are summed."""


class CudaOperator(BlockOperator):
    """The block's arrays are already on the current device."""

    xp = cupy

    def __init__(self, block: Block, first_row: int = 0) -> None:
        super().__init__(block, first_row)
        self.X = DeviceMatrix(block.X)
        self.zero, self.one = cupy.asarray([[0.0], [1.0]])

    def to_host(self, array: Array) -> Array:
        return cupy.asnumpy(array)  # type: ignore[no-any-return]

    def draw_uniform(self, seed: int, count: int) -> Array:
        return scramble_range(generate_epoch_keys(seed, self.first_row, 0, 1)[0], 32, count) * 2.0**-32

    def draw_stratified(self, rows: Array, count: int, seed: int) -> Array:
        positions = (cupy.arange(count) + self.draw_uniform(seed, count)) * (len(rows) / count)
        return rows[cupy.minimum(positions.astype(np.intp), len(rows) - 1)]  # type: ignore[no-any-return]

    def _take_values(self, vector: Array | None, rows: Array, default: Array | None = None) -> Array:
        """Return a vector's values at ``rows``, or ``default`` broadcast to them if the vector is None."""
        if vector is None:
            return cupy.broadcast_to(default, (len(rows),))  # type: ignore[no-any-return]
        return vector if rows is self.get_all_rows() else vector.take(rows)

    def _pack_labels(self, target_transform: TargetTransform, rows: Array, targets_only: bool = False) -> LabelArgs:
        """Return the rows' targets, weights and offsets. With ``targets_only``, weights are 1 and offsets are 0."""
        target, weight, offset, _ = self.transform_targets(target_transform)
        return LabelArgs(
            pack_strided(self._take_values(target, rows)),
            pack_strided(self._take_values(None if targets_only else weight, rows, self.one)),
            pack_strided(self._take_values(None if targets_only else offset, rows, self.zero)),
        )

    def summarize_features(self, target_transform: TargetTransform) -> ColumnSummary:
        _, weight, _, rows = self.transform_targets(target_transform)
        origin = cupy.zeros(self.X.width + 1)
        slots = cupy.arange(self.X.width, dtype=np.int32)
        self.X.gather_columns(rows[:ORIGIN_SEARCH_ROWS], slots, origin)
        if not origin[:-1].all():
            self.X.gather_columns(rows, slots, origin)
        factors = cupy.broadcast_to(self._take_values(weight, rows, self.one), (3, len(rows)))
        sums = self.to_host(self.X.accumulate_rows(rows, factors, "powers", origin))
        if not np.isfinite(sums.sum()):
            check_finite(self.block, self.first_row)
        total_weight = float(sums[0, -1])
        if weight is not None:
            # Sums in another order round differently, and a column without zeros must have exactly the total weight.
            ones = self._take_values(None, rows, self.one)[None]
            counts = self.to_host(self.X.accumulate_rows(rows, ones, "powers", origin)[0])
            sums[0] = np.where(counts == len(rows), total_weight, np.minimum(sums[0], total_weight))
        return ColumnSummary.from_sums(total_weight, np.vstack([self.to_host(origin), sums]).T[:-1], self.X.entry_count)

    def evaluate_null_model(self, data_fit: DataFit, intercept: Array) -> tuple[float, float, SumAndMax]:
        rows = self.transform_targets(data_fit.target_transform).rows
        if not len(rows):
            return 0.0, 0.0, SumAndMax(0.0, 0.0)
        labels = self._pack_labels(data_fit.target_transform, rows)
        scores = cupy.empty((len(intercept), len(rows)))
        scores[:] = cupy.asarray(intercept)[:, None]
        total = cupy.zeros(1)
        _, derivatives, curvature = evaluate_loss(data_fit, labels, scores, total)
        curvature = data_fit.loss.compute_hessian_diagonal(curvature.T).T
        weight = labels.weight.pointer
        square_sum = float((derivatives * derivatives / weight).sum())
        return float(total[0]), square_sum, SumAndMax(float((curvature * weight).sum()), float(curvature.max()))

    def run_epochs(self, config: UpdateConfig, state: OptimizerState, step: int, rates: Array, keys: Array) -> Array:
        rows = self.transform_targets(config.data_fit.target_transform).rows
        batch_size = max(1, min(config.batch_size, len(rows)))
        runner = self.get_or_compute("epoch runner", config, lambda: EpochRunner(config, state, self.X, batch_size))
        orders = (shuffle_rows(rows, epoch_key, len(rows) == self.block.row_count) for epoch_key in keys)
        return runner.run_epochs(
            state, step, rates, orders, functools.partial(self._pack_labels, config.data_fit.target_transform)
        )

    def run_forward_pass(self, data_fit: DataFit, params: Array, rows: Array) -> tuple[float, float, Array, Array]:
        labels = self._pack_labels(data_fit.target_transform, rows)
        totals = cupy.zeros(2)
        if tiling := self.X.select_tiling(data_fit.output_count, len(rows)):
            scores, gradient = compute_scores_and_gradient(self.X, tiling, data_fit, labels, rows, params)
        else:
            scores = self.X.compute_scores(rows, params)
        if exact_fit := remove_smoothing(data_fit):
            evaluate_loss(exact_fit, labels, scores, totals[1:])
        _, derivatives, curvature = evaluate_loss(data_fit, labels, scores, totals)
        if not tiling:
            gradient = self.X.accumulate_rows(rows, derivatives)
        value, exact_value = totals.tolist()
        return value, exact_value if exact_fit else value, self.to_host(gradient), curvature.T

    def compute_scores(self, rows: Array, params: Array) -> Array:
        return self.X.compute_scores(rows, params).T

    def compute_loss_terms(self, data_fit: DataFit, rows: Array, scores: Array) -> tuple[Array, Array, Array]:
        labels = self._pack_labels(data_fit.target_transform, rows, targets_only=True)
        terms = evaluate_loss(data_fit, labels, cupy.ascontiguousarray(scores.T), cupy.zeros(1))
        return terms.values.T, terms.derivatives.T, terms.second_derivatives.T

    def accumulate_rows(self, rows: Array, factors: Array) -> Array:
        return self.to_host(self.X.accumulate_rows(rows, factors.T))

    def multiply_hessian(self, sampled: SampledRows, vector: Array, loss: Loss) -> Array:
        factors = self.X.compute_scores(sampled.rows, vector)
        curvature = sampled.curvature.T
        if loss.is_multinomial and len(sampled.rows):
            # Subtracting the most probable class's score first avoids cancellation.
            factors -= (factors * (curvature > 0.5)).sum(axis=0)
            factors -= (factors * curvature).sum(axis=0)
        factors *= curvature
        factors *= sampled.weight
        product = self.X.accumulate_rows(sampled.rows, factors)
        return self.to_host(product) if isinstance(vector, np.ndarray) else product

    def _get_shifts(self, metric: DiagonalMetric) -> tuple[Array, Array]:
        """Return the shifts of the ``"square"`` transform, and the constant that it omits from each column's square."""

        def compute_shifts() -> tuple[Array, Array]:
            shift, remainder = (np.append(vector, 0.0) for vector in self.split_center(metric))
            return cupy.asarray(np.stack([shift, 2 * remainder])), np.square(remainder)

        return self.get_or_compute("metric", metric.cache_key, compute_shifts)

    def compute_squared_norms(self, rows: Array, metric: DiagonalMetric) -> Array:
        shifts, constants = self._get_shifts(metric)
        weights = np.append(metric.precision, constants[:-1] @ metric.precision)[None]
        return cupy.maximum(self.X.compute_scores(rows, weights, "square", shifts)[0], 0.0)  # type: ignore[no-any-return]

    def compute_gram_diagonal(self, rows: Array, weights: Array, metric: DiagonalMetric) -> Array:
        shifts, constants = self._get_shifts(metric)
        totals = self.to_host(self.X.accumulate_rows(rows, weights.T, "square", shifts))
        totals += np.outer(totals[:, -1], constants)
        return totals

    def draw_by_importance(self, candidates: SampledRows, weight: Array | None, sample: HessianSample) -> SampledRows:
        assert sample.fraction is not None
        rows, squared_norms, curvature = candidates
        row_count = len(rows)
        weight = self._take_values(weight, rows, self.one)
        weighted_curvature = sample.point.data_fit.loss.compute_hessian_diagonal(curvature).T * weight
        output_totals = weighted_curvature @ cupy.ones(row_count) + 1e-300
        importance = (1 / output_totals) @ weighted_curvature
        importance *= squared_norms + (squared_norms.sum() / row_count + 1)
        probability = importance * (sample.fraction * row_count / (importance.sum() + 1e-300))
        selected = cupy.flatnonzero(self.draw_uniform(sample.seed + 2**62, row_count) < probability)
        factor = weight[selected] / cupy.minimum(probability[selected], 1.0)
        return SampledRows(rows[selected], factor, curvature.T[:, selected].T)

    def compute_gram(self, rows: Array, weights: Array, columns: Array, sample: HessianSample) -> Array:
        return self.compute_cross_products(rows, cupy.sqrt(weights)[:, None], columns, sample)

    def compute_cross_products(self, rows: Array, roots: Array, columns: Array, sample: HessianSample) -> Array:
        slots = cupy.asarray(self.make_column_slots(columns))
        center = cupy.asarray(np.append(sample.metric.center[columns], -1.0))
        size = roots.shape[1] * len(center)
        dtype = np.float32 if sample.use_float32 else np.float64
        # The copies stay smaller than the block, so that a streamed block keeps within its budget.
        chunk_size = max(256, min(MAX_GATHER_BYTES, 2 * self.X.entry_count) // (8 * size))
        total = cupy.zeros((size, size))
        for start in range(0, len(rows), chunk_size):
            chunk = slice(start, start + chunk_size)
            gathered = cupy.zeros((len(rows[chunk]), len(center)))
            self.X.gather_columns(rows[chunk], slots, gathered)
            gathered -= center
            scaled = (roots[chunk, :, None] * gathered[:, None]).reshape(-1, size).astype(dtype, copy=False)
            total += scaled.T @ scaled
        return self.to_host(total)
