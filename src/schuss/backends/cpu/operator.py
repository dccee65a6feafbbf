"""The `BlockOperator` for a block in host memory, which calls the Numba kernels."""

import math

import numpy as np

from schuss.backends.block_operator import BlockOperator, SampledRows, remove_smoothing
from schuss.backends.cpu import pass_kernels, sampling_kernels
from schuss.backends.cpu.gram_kernels import compute_sparse_gram
from schuss.backends.cpu.loss_kernels import (
    LossBuffers,
    LossCallback,
    TargetVectors,
    allocate_loss_buffers,
    compute_loss_terms,
    make_loss_callback,
)
from schuss.backends.cpu.pass_kernels import KernelParams
from schuss.backends.cpu.row_access import as_readonly, to_kernel_matrix
from schuss.backends.queries import (
    DataFit,
    DiagonalMetric,
    EvaluationPoint,
    HessianSample,
    OptimizerState,
    Subsample,
    TargetTransform,
    UpdateConfig,
)
from schuss.backends.summaries import ColumnSummary, SumAndMax
from schuss.data.blocks import Array, Block, check_finite
from schuss.formulas.loss_base import Loss

EMPTY_VECTOR = as_readonly(np.zeros(0))

SHORT_ROW_TILE_SIZE = 48
LONG_ROW_TILE_SIZE = 12
MIN_LONG_ROW_ENTRIES = 170
"""A tile's rows are read twice, so they must fit in the L1 or L2 cache together."""

GATHER_BYTES = 2**21
MIN_GATHER_ROWS = 512
"""The size of the copy from which BLAS forms a Gram matrix: large enough for its speed, small enough for the cache."""

SEED_MULTIPLIER = 1_000_003


def to_kernel_vector(vector: Array | None) -> Array:
    """Return an optional vector as kernels take it: read-only, and empty for None."""
    return EMPTY_VECTOR if vector is None else as_readonly(vector)


class CpuOperator(BlockOperator):
    """See `BlockOperator` for the methods. ``X`` and ``layout`` are those of `to_kernel_matrix`."""

    is_splittable = True
    records_params = False
    """Whether `run_epochs` appends each epoch's final parameters to its row of the result."""

    def __init__(self, block: Block, first_row: int = 0) -> None:
        super().__init__(block, first_row)
        self.X, self.layout = to_kernel_matrix(block.X)
        self.feature_count = block.X.shape[1]
        self.row_entries = block.entry_count / max(block.row_count, 1)
        """The mean number of stored values in a row."""
        self.tile_rows = SHORT_ROW_TILE_SIZE if self.row_entries < MIN_LONG_ROW_ENTRIES else LONG_ROW_TILE_SIZE

    def get_target_vectors(self, target_transform: TargetTransform) -> TargetVectors:
        """Return the targets, weights and offsets as kernels take them."""

        def convert_targets() -> TargetVectors:
            target, weight, offset, _ = self.transform_targets(target_transform)
            return TargetVectors(as_readonly(target), to_kernel_vector(weight), to_kernel_vector(offset))

        return self.get_or_compute("target vectors", target_transform, convert_targets)

    def get_loss_callback(self, data_fit: DataFit) -> LossCallback:
        """Return the loss as kernels take it."""
        return self.get_or_compute("loss", (data_fit.loss,), lambda: make_loss_callback(data_fit.loss))

    def _get_loss_buffers(self, data_fit: DataFit) -> LossBuffers:
        # The multinomial loss relies on zeros in the values that it does not store.
        key = data_fit.output_count, data_fit.is_multinomial
        return self.get_or_compute("buffers", key, lambda: allocate_loss_buffers(self.tile_rows, data_fit.output_count))

    def _to_kernel_params(self, params: Array) -> KernelParams:
        coef = params.T if self.is_sparse and len(params) > 1 else params
        return KernelParams(as_readonly(coef), as_readonly(params[:, -1]))

    def _from_kernel_params(self, kernel_params: KernelParams) -> Array:
        """Invert `_to_kernel_params`, reusing the memory of ``kernel_params.coef`` unless it is transposed."""
        coef, intercept = kernel_params
        params = np.ascontiguousarray(coef.T) if self.is_sparse and len(intercept) > 1 else coef
        params[:, -1] = intercept
        return params

    def _allocate_column_table(self, field_count: int) -> Array:
        """Return zeros of shape (features + 1, ``field_count``): C-ordered for sparse rows, and F-ordered for SIMD."""
        return np.zeros((self.feature_count + 1, field_count), order="C" if self.is_sparse else "F")

    def _get_metric_table(self, metric: DiagonalMetric) -> tuple[Array, float]:
        """Return the ``table`` and the ``constant`` of `squared_norms_kernel`."""

        def build_table() -> tuple[Array, float]:
            shift, remainder = self.split_center(metric)
            table = self._allocate_column_table(pass_kernels.METRIC_FIELD_COUNT)
            table[:-1, pass_kernels.SHIFT] = shift
            table[:-1, pass_kernels.TWICE_REMAINDER] = 2 * remainder
            table[:-1, pass_kernels.PRECISION] = metric.precision
            return table, float(np.square(remainder) @ metric.precision)

        return self.get_or_compute("metric", metric.cache_key, build_table)

    def summarize_features(self, target_transform: TargetTransform) -> ColumnSummary:
        return self.sketch_features(target_transform, None)

    def sketch_features(self, target_transform: TargetTransform, subsample: Subsample | None) -> ColumnSummary:
        rows, factor = self.select_subsample(target_transform, subsample)
        total_weight, sums = self.add_column_sums(target_transform, rows, None)
        return ColumnSummary.from_sums(total_weight, sums[:-1], self.block.entry_count, factor)

    def add_column_sums(
        self, target_transform: TargetTransform, rows: Array, sums: Array | None
    ) -> tuple[float, Array]:
        """Add ``rows`` to the table ``sums`` of `column_sums_kernel`, or to a new one. Return their weight and it."""
        weight = to_kernel_vector(self.transform_targets(target_transform).weight)
        if sums is None:
            sums = self._allocate_column_table(pass_kernels.SUM_FIELD_COUNT)
        total_weight = pass_kernels.column_sums_kernel(self.layout)(self.X, rows, weight, sums)
        if not math.isfinite(sums[:-1, pass_kernels.SQUARE_SUM].sum()):
            check_finite(self.block, self.first_row)
        return total_weight, sums

    def draw_stratified(self, rows: Array, count: int, seed: int) -> Array:
        selected = np.empty(count, rows.dtype)
        block_seed = (seed * SEED_MULTIPLIER + self.first_row) % 2**63
        sampling_kernels.stratified_sample_kernel()(rows, block_seed, selected)
        return selected

    def evaluate_null_model(self, data_fit: DataFit, intercept: Array) -> tuple[float, float, SumAndMax]:
        loss_sum, square_sum, curvature_sum, max_curvature = pass_kernels.null_model_kernel()(
            self.transform_targets(data_fit.target_transform).rows,
            self.get_target_vectors(data_fit.target_transform),
            as_readonly(intercept),
            self.get_loss_callback(data_fit),
            data_fit.is_multinomial,
            self._get_loss_buffers(data_fit),
        )
        return loss_sum, square_sum, SumAndMax(curvature_sum, max_curvature)

    def run_epochs(self, config: UpdateConfig, state: OptimizerState, step: int, rates: Array, keys: Array) -> Array:
        from schuss.backends.cpu.epochs.shuffle import shuffle_rows

        rows = self.transform_targets(config.data_fit.target_transform).rows
        order = shuffle_rows(rows, keys, is_identity=len(rows) == self.block.row_count)
        is_shuffled = keys.shape[1] > 0
        return self.run_in_order(config, state, step, rates, order, is_shuffled)

    def run_in_order(
        self, config: UpdateConfig, state: OptimizerState, step: int, rates: Array, order: Array, is_shuffled: bool
    ) -> Array:
        """Do what `run_epochs` does, on the row indices in ``order``, of shape (epoch_count, row_count)."""
        from schuss.backends.cpu.epochs.epoch_runner import EpochData, EpochRunner  # the automatic solvers need neither

        def build_runner() -> EpochRunner:
            target_transform = config.data_fit.target_transform
            data = EpochData(
                block=self.block,
                X=self.X,
                layout=self.layout,
                rows=self.transform_targets(target_transform).rows,
                targets=self.get_target_vectors(target_transform),
                loss=self.get_loss_callback(config.data_fit),
                tile_size=self.tile_rows,
                submit_background=self.submit_background,
            )
            return EpochRunner(config, state, data, is_shuffled)

        runner = self.get_or_compute("epoch runner", (config, is_shuffled), build_runner)
        return runner.run_epochs(order, state, step, rates, self.records_params)

    def compute_loss(self, point: EvaluationPoint) -> float:
        rows, factor = self.select_subsample(point.data_fit.target_transform, point.subsample)
        no_gradient = KernelParams(np.zeros((0, 0)), np.zeros(len(point.params)))
        no_curvature = np.empty((0, len(point.params)))
        params = self._to_kernel_params(point.params)
        loss_sum, _ = self._call_forward_kernel(point.data_fit, None, params, rows, no_gradient, no_curvature)
        return loss_sum * factor

    def run_forward_pass(self, data_fit: DataFit, params: Array, rows: Array) -> tuple[float, float, Array, Array]:
        kernel_params = self._to_kernel_params(params)
        gradient = KernelParams(np.zeros(kernel_params.coef.shape), np.zeros(len(params)))
        curvature = np.empty((len(rows), len(params)))
        loss_sum, unsmoothed_sum = self._call_forward_kernel(
            data_fit, remove_smoothing(data_fit), kernel_params, rows, gradient, curvature
        )
        return loss_sum, unsmoothed_sum, self._from_kernel_params(gradient), curvature

    def _call_forward_kernel(
        self,
        data_fit: DataFit,
        unsmoothed: DataFit | None,
        params: KernelParams,
        rows: Array,
        gradient: KernelParams,
        curvature: Array,
    ) -> tuple[float, float]:
        """Return the sums of the two losses, and fill ``gradient`` and ``curvature`` unless they are empty."""
        loss = self.get_loss_callback(data_fit)
        if unsmoothed is None:
            unsmoothed_loss = LossCallback(0, loss.parameters)
        else:
            unsmoothed_loss = self.get_or_compute("unsmoothed", unsmoothed, lambda: make_loss_callback(unsmoothed.loss))
        targets = self.get_target_vectors(data_fit.target_transform)
        buffers = self._get_loss_buffers(data_fit)
        scratch = np.zeros(len(params.intercept))
        kernel = pass_kernels.make_forward_kernel(self.layout, len(params.intercept) > 1)
        return kernel(self.X, rows, targets, params, loss, unsmoothed_loss, buffers, gradient, curvature, scratch)

    def compute_scores(self, rows: Array, params: Array) -> Array:
        scores = np.empty((len(rows), len(params)))
        kernel = pass_kernels.make_scores_kernel(self.layout, len(params) > 1)
        kernel(self.X, rows, self._to_kernel_params(params), scores)
        return scores

    def compute_loss_terms(self, data_fit: DataFit, rows: Array, scores: Array) -> tuple[Array, Array, Array]:
        target = self.transform_targets(data_fit.target_transform).target[rows]
        return compute_loss_terms(data_fit.loss, scores, target)

    def accumulate_rows(self, rows: Array, factors: Array) -> Array:
        totals = np.zeros((factors.shape[1], self.feature_count + 1))
        pass_kernels.accumulate_kernel(self.layout)(self.X, rows, as_readonly(factors), totals)
        totals[:, -1] = factors.sum(axis=0)
        return totals

    def multiply_hessian(self, sampled: SampledRows, vector: Array, loss: Loss) -> Array:
        kernel_vector = self._to_kernel_params(vector)
        product = KernelParams(np.zeros(kernel_vector.coef.shape), np.zeros(len(vector)))
        factors = np.empty((self.tile_rows, len(vector)))
        kernel = pass_kernels.make_hessian_product_kernel(self.layout, len(vector) > 1)
        kernel(self.X, sampled, kernel_vector, loss.is_multinomial, factors, product)
        return self._from_kernel_params(product)

    def compute_squared_norms(self, rows: Array, metric: DiagonalMetric) -> Array:
        table, constant = self._get_metric_table(metric)
        squared_norms = np.empty(len(rows))
        pass_kernels.squared_norms_kernel(self.layout)(self.X, rows, table, constant, squared_norms)
        return squared_norms

    def draw_by_importance(self, candidates: SampledRows, weight: Array | None, sample: HessianSample) -> SampledRows:
        assert sample.fraction is not None
        row_count, output_count = candidates.curvature.shape
        # Only the pages of these two arrays that the sample reaches are ever touched.
        positions = np.empty(row_count, np.uint32)
        sample_weights = np.empty(row_count)
        count = sampling_kernels.importance_sample_kernel()(
            candidates,
            to_kernel_vector(weight),
            sample.point.data_fit.is_multinomial,
            sample.fraction,
            int(np.random.SeedSequence([sample.seed, self.first_row]).generate_state(1)[0]),
            positions,
            sample_weights,
            np.empty(output_count),
        )
        positions = positions[:count]
        curvature = candidates.curvature.take(positions, axis=0)
        return SampledRows(candidates.rows.take(positions), sample_weights[:count].copy(), curvature)

    def compute_gram(self, rows: Array, weights: Array, columns: Array, sample: HessianSample) -> Array:
        if not weights.all():
            rows = rows[weights > 0]
            weights = weights[weights > 0]
        if not self.is_sparse:
            return self.compute_cross_products(rows, np.sqrt(weights)[:, None], columns, sample)
        shift, remainder = (np.append(vector[columns], 0.0) for vector in self.split_center(sample.metric))
        slots = self.make_column_slots(columns)
        return compute_sparse_gram(self.X, self.layout, rows, weights, slots, shift, remainder)

    def compute_cross_products(self, rows: Array, roots: Array, columns: Array, sample: HessianSample) -> Array:
        size = roots.shape[1] * (len(columns) + 1)
        dtype = np.dtype(np.float32 if sample.use_float32 else np.float64)
        chunk_size = max(MIN_GATHER_ROWS, GATHER_BYTES // (size * dtype.itemsize))
        gather_rows = pass_kernels.gather_kernel(self.layout + dtype.char)
        slots = self.make_column_slots(columns)
        dense_columns = np.array([] if self.is_sparse else columns, np.uintp)
        center = sample.metric.center[columns]
        buffer = np.empty((min(chunk_size, len(rows)), size), dtype)
        total = np.zeros((size, size), dtype)
        for start in range(0, len(rows), chunk_size):
            chunk = slice(start, start + chunk_size)
            gathered = buffer[: len(rows[chunk])]
            gather_rows(self.X, rows[chunk], as_readonly(roots[chunk]), slots, dense_columns, center, gathered)
            total += gathered.T @ gathered
        return total

    def compute_gram_diagonal(self, rows: Array, weights: Array, metric: DiagonalMetric) -> Array:
        table, _ = self._get_metric_table(metric)
        totals = np.zeros((weights.shape[1], self.feature_count + 1))
        pass_kernels.gram_diagonal_kernel(self.layout)(self.X, rows, as_readonly(weights), table, totals)
        constants = np.square(table[:, pass_kernels.TWICE_REMAINDER] / 2)
        constants[-1] = 1
        totals += np.outer(weights.sum(axis=0), constants)
        return totals
