"""The `BlockOperator` whose features are the columns of a `TermBasis`."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from schuss.backends.block_operator import BlockOperator, SampledRows, remove_smoothing
from schuss.backends.cpu.coded.expansion import expand_columns
from schuss.backends.cpu.coded.joint_histogram import JointHistogram
from schuss.backends.cpu.coded.kernels import gather_cells, scatter_factors
from schuss.backends.cpu.operator import CpuOperator
from schuss.backends.queries import (
    DataFit,
    DiagonalMetric,
    EvaluationPoint,
    HessianSample,
    Subsample,
    TargetTransform,
)
from schuss.backends.summaries import ColumnSummary, Moments
from schuss.data.blocks import Array, Block
from schuss.data.term_basis import PADDING, TermBasis
from schuss.formulas.loss_base import Loss

MAX_HISTOGRAM_CELLS = 2500
EXPANDED_VALUES = 2**21
"""Columns that no joint histogram covers are expanded this many values at a time."""


class RowTerms(NamedTuple):
    """The loss's derivative and diagonal curvature in ``rows``, times their weights, with shape (rows, outputs)."""

    rows: Array
    derivatives: Array
    curvatures: Array


class CodedOperator(CpuOperator):
    """A view of the block of ``stored`` in a ``basis``. It shares that operator's cache, and is cheap to construct.

    Squares of features come from interpolating the squared basis, which overstates them between knots. Only
    preconditioners, sampling probabilities and priors use them.
    """

    def __init__(self, stored: BlockOperator, basis: TermBasis) -> None:
        super().__init__(stored.block, stored.first_row)
        self.cache = stored.cache
        self.basis = basis
        self.feature_count = basis.parameter_count
        # Appending pairs moves no cell of another term.
        self.codes, self.hashed_rows = self.get_or_compute("codes", None, lambda: basis.split_rows(self.block.X))

    def _get_hashed_operator(self, *, squared: bool) -> CpuOperator | None:
        """Return the operator of the hashed features, or of their squares, whose columns are all cells."""
        if self.hashed_rows is None:
            return None
        values = np.square(self.hashed_rows.data) if squared else self.hashed_rows.data
        return CpuOperator(Block(self.hashed_rows._replace(data=values, column_count=self.basis.cell_starts[-1])))

    def _multiply_rows(self, rows: Array, coef: Array, *, squared: bool = False) -> Array:
        """Return the features of ``rows``, or their squares, times ``coef``, with shape (len(rows), outputs)."""
        cells = np.array([self.basis.to_cells(output_coef, squared=squared) for output_coef in coef])
        scores = gather_cells(self.codes, rows, self.basis.kernel_layout, cells).T
        if hashed := self._get_hashed_operator(squared=squared):
            scores += hashed.compute_scores(rows, np.pad(cells, ((0, 0), (0, 1))))
        return scores

    def _sum_features(self, rows: Array, factors: Array, *squared_flags: bool) -> Iterator[Array]:
        """Yield ``factors.T`` times the features of ``rows``, or their squares, for each of ``squared_flags``."""
        histograms = self._scatter_codes(rows, factors)
        for squared in squared_flags:
            cells = self._add_hashed_sums(histograms, rows, factors, squared=squared)
            yield np.array([self.basis.from_cells(output_cells, squared=squared) for output_cells in cells])

    def sum_cells(self, rows: Array, factors: Array) -> Array:
        """Return ``factors.T`` times each row's share of each cell."""
        return self._add_hashed_sums(self._scatter_codes(rows, factors), rows, factors, squared=False)

    def _scatter_codes(self, rows: Array, factors: Array) -> Array:
        return scatter_factors(self.codes, rows, self.basis.kernel_layout, factors.T, self.basis.cell_starts[-1])

    def _add_hashed_sums(self, cells: Array, rows: Array, factors: Array, *, squared: bool) -> Array:
        hashed = self._get_hashed_operator(squared=squared)
        return cells + hashed.accumulate_rows(rows, np.ascontiguousarray(factors))[:, :-1] if hashed else cells

    def _get_row_weights(self, target_transform: TargetTransform, rows: Array) -> Array:
        """Return the weights of ``rows``, with shape (len(rows), 1)."""
        weight = self.transform_targets(target_transform).weight
        return np.ones((len(rows), 1)) if weight is None else weight.take(rows)[:, None]

    def sketch_features(self, target_transform: TargetTransform, subsample: Subsample | None) -> ColumnSummary:
        """Read all rows. A column without a basis counts as an indicator of the same mean and variance."""
        rows = self.transform_targets(target_transform).rows
        weights = self._get_row_weights(target_transform, rows)
        total_weight = float(weights.sum())
        [sums], [square_sums] = self._sum_features(rows, weights, False, True)
        is_indicator = np.array([all(matrix is None for matrix in table.matrices) for table in self.basis.tables])
        is_indicator = is_indicator[self.basis.table_by_parameter]
        nonzero_weight = np.where(is_indicator, sums * sums / (square_sums + (square_sums == 0)), total_weight)
        mean = sums / (nonzero_weight + (nonzero_weight == 0))
        scatter = np.maximum(square_sums - sums * mean, 0) * ~is_indicator
        entry_count = sum(2 ** len(table.margins) for table in self.basis.tables) * len(rows)
        entry_count += 0 if self.hashed_rows is None else len(self.hashed_rows.data)
        return ColumnSummary(total_weight, Moments(nonzero_weight, mean, scatter), entry_count)

    def compute_scores(self, rows: Array, params: Array) -> Array:
        scores = self._multiply_rows(rows, params[:, :-1])
        scores += params[:, -1]
        return scores

    def accumulate_rows(self, rows: Array, factors: Array) -> Array:
        [sums] = self._sum_features(rows, factors, False)
        return np.column_stack([sums, factors.sum(axis=0)])

    def _compute_offset_scores(self, data_fit: DataFit, params: Array, rows: Array) -> Array:
        scores = self.compute_scores(rows, params)
        if (offset := self.transform_targets(data_fit.target_transform).offset) is not None:
            scores += offset.take(rows)[:, None]
        return scores

    def compute_loss(self, point: EvaluationPoint) -> float:
        data_fit = point.data_fit
        rows, factor = self.select_subsample(data_fit.target_transform, point.subsample)
        values, _, _ = self.compute_loss_terms(
            data_fit, rows, self._compute_offset_scores(data_fit, point.params, rows)
        )
        return float(np.dot(self._get_row_weights(data_fit.target_transform, rows).T, values).sum()) * factor

    def run_forward_pass(self, data_fit: DataFit, params: Array, rows: Array) -> tuple[float, float, Array, Array]:
        scores = self._compute_offset_scores(data_fit, params, rows)
        weights = self._get_row_weights(data_fit.target_transform, rows)
        values, derivatives, curvatures = self.compute_loss_terms(data_fit, rows, scores)
        loss_sum = unsmoothed_sum = float(np.dot(weights.T, values).sum())
        if unsmoothed := remove_smoothing(data_fit):
            unsmoothed_sum = float(np.dot(weights.T, self.compute_loss_terms(unsmoothed, rows, scores)[0]).sum())
        derivatives *= weights
        self.cache["derivatives"] = None, derivatives
        return loss_sum, unsmoothed_sum, self.accumulate_rows(rows, derivatives), curvatures

    def get_row_terms(self, point: EvaluationPoint) -> RowTerms:
        """Return the terms of `get_forward_pass`, which is not repeated if it is cached."""
        forward = self.get_forward_pass(point)
        weights = self._get_row_weights(point.data_fit.target_transform, forward.rows)
        curvatures = point.data_fit.loss.compute_hessian_diagonal(forward.curvature) * weights
        return RowTerms(forward.rows, self.cache["derivatives"][1], curvatures)

    def multiply_hessian(self, sampled: SampledRows, vector: Array, loss: Loss) -> Array:
        changes = self.compute_scores(sampled.rows, vector)
        if loss.is_multinomial:
            changes -= np.einsum("ik,ik->i", changes, sampled.curvature)[:, None]
        changes *= sampled.curvature
        changes *= sampled.weight[:, None]
        return self.accumulate_rows(sampled.rows, changes)

    def compute_squared_norms(self, rows: Array, metric: DiagonalMetric) -> Array:
        """Ignore the center, since the features are centered or rare."""
        return self._multiply_rows(rows, metric.precision[None], squared=True)[:, 0]

    def compute_gram_diagonal(self, rows: Array, weights: Array, metric: DiagonalMetric) -> Array:
        sums, square_sums = self._sum_features(rows, weights, False, True)
        totals = weights.sum(axis=0)[:, None]
        return np.hstack([square_sums - metric.center * (2 * sums - totals * metric.center), totals])

    def compute_gram(self, rows: Array, weights: Array, columns: Array, sample: HessianSample) -> Array:
        basis = self.basis
        if not weights.all():
            rows = rows[weights > 0]
            weights = weights[weights > 0]
        indices = np.unique(basis.table_by_parameter[columns]).tolist()
        has_only_vectors = all(len(basis.tables[index].margins) == 1 for index in indices)
        if not (indices and has_only_vectors and count_cells(basis, indices) <= MAX_HISTOGRAM_CELLS):
            return self.compute_cross_products(rows, np.sqrt(weights)[:, None], columns, sample)
        histogram = self.get_or_compute("joint histogram", indices, lambda: JointHistogram(basis, indices))
        products, sums = histogram.compute_moments(self.codes, rows, weights)
        if not np.array_equal(columns, histogram.parameter_indices):
            order = np.argsort(histogram.parameter_indices)
            slots = order[np.searchsorted(histogram.parameter_indices, columns, sorter=order)]
            products = products[slots][:, slots]
            sums = sums[slots]
        center = sample.metric.center[columns]
        total_weight = weights.sum()
        correction = np.outer(center, sums - total_weight / 2 * center)
        gram = np.empty((len(columns) + 1,) * 2)
        gram[:-1, :-1] = products - correction - correction.T
        gram[-1] = gram[:, -1] = np.append(sums - total_weight * center, total_weight)
        return gram

    def compute_cross_products(self, rows: Array, roots: Array, columns: Array, sample: HessianSample) -> Array:
        size = roots.shape[1] * (len(columns) + 1)
        dtype = np.float32 if sample.use_float32 else np.float64
        total = np.zeros((size, size))
        chunk_size = max(EXPANDED_VALUES // size, 1)
        for start in range(0, len(rows), chunk_size):
            chunk = slice(start, start + chunk_size)
            centered = np.ones((len(columns) + 1, len(rows[chunk])), dtype)
            expand_columns(self.basis, self.codes, self.hashed_rows, rows[chunk], columns, centered[:-1])
            centered[:-1] -= sample.metric.center[columns, None].astype(dtype)
            scaled = (roots[chunk].T[:, None].astype(dtype) * centered).reshape(size, -1)
            total += scaled @ scaled.T
        return total

    def expand_columns(self, rows: Array, columns: Array) -> Array:
        """Return the features ``columns`` of ``rows``, as a dense matrix."""
        expanded = np.empty((len(columns), len(rows)))
        expand_columns(self.basis, self.codes, self.hashed_rows, rows, columns, expanded)
        return expanded.T

    def compute_contributions(self, rows: Array, cells: Array, index: int) -> Array:
        """Return the scores of the one table ``index`` of ``cells`` (outputs, cells), with shape (outputs, rows)."""
        basis = self.basis
        if basis.tables[index].margins:
            return gather_cells(self.codes, rows, basis.build_layout([basis.locations[index]]), cells)
        own_cells = slice(*basis.cell_starts[index : index + 2])
        params = np.zeros((len(cells), cells.shape[1] + 1))
        params[:, own_cells] = cells[:, own_cells]
        hashed = self._get_hashed_operator(squared=False)
        assert hashed is not None
        return hashed.compute_scores(rows, params).T


def count_cells(basis: TermBasis, indices: list[int]) -> int:
    """Return the size of the joint histogram of the tables ``indices``."""
    return sum(basis.margins[basis.tables[index].margins[0]].size + PADDING for index in indices)
