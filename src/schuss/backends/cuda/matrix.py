"""A matrix on the device, and the host functions that launch the single-pass kernels."""

from typing import NamedTuple

import cupy
import numpy as np

from schuss.backends.cuda import pass_kernels
from schuss.backends.cuda.device_functions import LabelArgs, Layout, MatrixArgs, StridedArray, Transform
from schuss.backends.cuda.launching import pack_parameters
from schuss.backends.cuda.tiles import Tiling
from schuss.backends.queries import DataFit
from schuss.data.blocks import Array, Block, Csr, Matrix

USE_FUSED_KERNEL = False
"""The fused kernel is selected only once the ``gpu`` benchmark, which times both, shows a gain of 20% on a GPU."""

MAX_COPY_COUNT = 64
MAX_COPIED_VALUES = 2**22
"""Limits on the copies of a sparse accumulation's totals, which reduce contention but must be zeroed and summed."""


class LossTerms(NamedTuple):
    """Arrays of shape ``(output_count, row_count)``. Only ``derivatives`` is weighted."""

    values: Array
    derivatives: Array
    second_derivatives: Array


def pack_strided(array: Array) -> StridedArray:
    """Return the kernel argument for a vector, or for an array of shape ``(output_count, row_count)``."""
    output_stride, row_stride = (0, *array.strides)[-2:]
    return StridedArray(array, output_stride // array.itemsize, row_stride // array.itemsize)


def scramble_range(keys: Array, bit_count: int, count: int) -> Array:
    """Return the image of ``range(count)`` under `formulas.shuffling.scramble`."""
    out: Array = cupy.empty(count, np.uint32)
    pass_kernels.scramble_indices(count, tuple(keys.tolist()), bit_count, count, out)
    return out


def evaluate_loss(data_fit: DataFit, labels: LabelArgs, scores: Array, total: Array) -> LossTerms:
    """Return the loss's terms at scores of shape ``(output_count, row_count)``, and add their sum to ``total[0]``."""
    terms = LossTerms(*(cupy.empty(scores.shape) for _ in LossTerms._fields))
    if data_fit.is_multinomial:
        terms.values[1:] = 0
    kernel = pass_kernels.make_loss_kernel(type(data_fit.loss), data_fit.output_count)
    row_count = scores.shape[1]
    kernel(row_count, pack_parameters(data_fit.loss), labels, row_count, scores, tuple(terms), total)
    return terms


class DeviceMatrix:
    """Dense or sparse rows on the device. Arrays over rows have shape ``(output_count, row_count)``."""

    def __init__(self, X: Matrix) -> None:
        row_count, self.width = X.shape
        self.is_sparse = isinstance(X, Csr)
        self.entry_count = Block(X).entry_count
        self.entries_per_row = self.entry_count / max(row_count, 1)
        unused = cupy.empty(self.width + 1)
        self.args = MatrixArgs(*X, unused) if isinstance(X, Csr) else MatrixArgs(X, unused, unused, self.width, unused)

    def select_layout(self, output_count: int, transform: Transform = "identity") -> Layout:
        # With several outputs, small teams let the rows of a warp share each weight that it loads.
        has_long_rows = self.entries_per_row >= (64 if output_count == 1 else 1024)
        return Layout(self.is_sparse, output_count, 32 if has_long_rows else 8, transform)

    def select_tiling(self, output_count: int, batch_size: int) -> Tiling | None:
        """Return the fused kernel's tiling, or None if that kernel does not apply."""
        if not USE_FUSED_KERNEL or self.is_sparse or output_count > 1 or not batch_size:
            return None
        return Tiling.select(self.width, self.args.data.itemsize, batch_size)

    def _pack_args(self, shifts: Array | None) -> MatrixArgs:
        return self.args if shifts is None else self.args._replace(shifts=shifts)

    def compute_scores(
        self, rows: Array, params: Array, transform: Transform = "identity", shifts: Array | None = None
    ) -> Array:
        layout = self.select_layout(len(params), transform)
        weights = cupy.asarray(params, float, "C")
        intercepts = weights[:, -1].copy()
        scores: Array = cupy.empty((len(params), len(rows)))
        kernel = pass_kernels.make_score_kernel(layout)
        kernel(len(rows) * layout.team_size, self._pack_args(shifts), rows, len(rows), weights, intercepts, scores)
        return scores

    def accumulate_rows(
        self, rows: Array, factors: Array, transform: Transform = "identity", shifts: Array | None = None
    ) -> Array:
        """Return, for each output, the sum of its ``factors`` times the rows with a 1 appended."""
        layout = self.select_layout(len(factors), transform)
        work = len(rows) * (self.entries_per_row + 1) / 8
        copy_count = 1
        thread_count = int(work)
        if self.is_sparse:
            total_size = len(factors) * (self.width + 1)
            copy_count = int(np.clip(min(MAX_COPIED_VALUES, work) // total_size, 1, MAX_COPY_COUNT))
            thread_count = len(rows) * layout.team_size
        totals: Array = cupy.zeros((copy_count, len(factors), self.width + 1))
        kernel = pass_kernels.make_accumulate_kernel(layout)
        kernel(thread_count, self._pack_args(shifts), rows, len(rows), pack_strided(factors), totals, copy_count)
        sums: Array = totals.sum(axis=0) if copy_count > 1 else totals[0]
        return sums

    def gather_columns(self, rows: Array, slots: Array, out: Array) -> None:
        """Store the non-zeros whose columns have a slot: in a row of ``out`` for each row, or all in one vector."""
        layout = self.select_layout(1)
        row_stride = out.shape[1] if out.ndim == 2 else 0
        kernel = pass_kernels.make_gather_kernel(layout)
        kernel(len(rows) * layout.team_size, self.args, rows, len(rows), slots, out, row_stride)


def compute_scores(X: Matrix, coef: Array, intercept: Array, offset: Array | None) -> Array:
    """Return scores of shape ``(row_count, output_count)``, on the device that holds ``X``."""
    with (X.data if isinstance(X, Csr) else X).device:  # type: ignore[attr-defined]
        rows = cupy.arange(X.shape[0], dtype=np.uint32)
        scores = DeviceMatrix(X).compute_scores(rows, np.column_stack([coef, intercept]))
        if offset is not None:
            scores += cupy.asarray(offset)
        return scores.T
