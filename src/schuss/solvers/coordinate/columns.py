"""A transposed copy of the rows, and the kernels that read some of its columns.

A coordinate is one coefficient: the pair ``(columns[t], outputs[t])``. The intercept's column of ones is the last.
Arrays with a value for each row and output have shape (outputs, rows).
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np

from schuss.backends.cpu.compilation import compile_kernel, lazy_kernel, register_inline
from schuss.backends.cpu.operator import CpuOperator
from schuss.backends.cpu.row_access import (
    CsrArrays,
    KernelMatrix,
    add_row,
    add_scaled_row,
    dot_row,
    get_entry,
    get_entry_range,
)
from schuss.backends.cpu.tile_products import add_rows, dot_sparse_outputs
from schuss.data.blocks import Array
from schuss.formulas.penalty import soft_threshold

TILE_ROWS = 16

register_inline(soft_threshold)


class Coordinates(NamedTuple):
    """Some coefficients' indices, and their penalties."""

    columns: Array
    outputs: Array
    l1: Array
    l2: Array

    def select(self, indices: Array) -> "Coordinates":
        return Coordinates._make(array[indices] for array in self)


class ColumnMatrix(ABC):
    """The transpose of an operator's ``rows``, in float64. A column without zeros is centered at its ``shift``."""

    layout: ClassVar[str]
    matrix: KernelMatrix
    shift: Array

    @abstractmethod
    def multiply_all(self, factors: Array, out: Array) -> None:
        """Set ``out``, of shape (features + 1, outputs), to all columns times ``factors[:-1]``."""

    def load_columns(self, coordinates: Coordinates) -> Coordinates:
        """Return ``coordinates`` with each column's index in ``matrix``, which is what the other methods take."""
        return coordinates

    def add_scores(self, coordinates: Coordinates, values: Array, scores: Array) -> Array:
        """Add the scores of the coefficients ``values`` to ``scores``, and return that."""
        _add_scores_kernel(self.layout)(self.matrix, coordinates.columns, coordinates.outputs, values, scores)
        return scores

    def sum_products(self, coordinates: Coordinates, factors: Array, *, squared: bool = False) -> Array:
        """Return each coordinate's column, or its square, times its output's ``factors``."""
        sums = np.empty(len(coordinates.columns))
        _sum_products_kernel(self.layout)(self.matrix, coordinates.columns, coordinates.outputs, factors, squared, sums)
        return sums


class SparseColumns(ColumnMatrix):
    """All columns, transposed at once."""

    layout = "sparse"

    def __init__(self, operator: CpuOperator, rows: Array, mean: Array) -> None:
        counts = np.zeros(operator.feature_count + 1, np.uint64)
        _count_entries_kernel(operator.layout)(operator.X, rows, counts)
        counts[-1] = len(rows)
        self.shift = mean * (counts[:-1] == len(rows))
        indptr = np.zeros(len(counts) + 1, np.uint64)
        np.cumsum(counts, out=indptr[1:])
        self.matrix = np.empty(indptr[-1]), np.empty(indptr[-1], np.uint32), indptr
        _transpose_sparse_kernel(operator.layout)(operator.X, rows, self.shift, indptr[:-1].copy(), self.matrix)

    def multiply_all(self, factors: Array, out: Array) -> None:
        _multiply_sparse_kernel()(self.matrix, factors, factors.ravel(), out)


class DenseColumns(ColumnMatrix):
    """The columns in the order of their first use. The pages of those that are never used take no memory."""

    layout = "dense"

    def __init__(self, operator: CpuOperator, rows: Array, mean: Array) -> None:
        self.operator = operator
        self.rows = rows
        self.shift = mean
        self.matrix = np.empty((len(mean) + 1, len(rows)))
        self.matrix[0] = 1.0
        self.slots = np.append(np.full(len(mean), -1), 0)
        self.loaded_count = 1

    def multiply_all(self, factors: Array, out: Array) -> None:
        sums = np.zeros(out.shape[::-1])
        _multiply_dense_kernel(self.operator.layout)(self.operator.X, self.rows, factors, sums)
        out[-1] = factors.sum(axis=0)
        np.subtract(sums.T[:-1], self.shift[:, None] * out[-1], out=out[:-1])

    def load_columns(self, coordinates: Coordinates) -> Coordinates:
        missing = np.unique(coordinates.columns[self.slots[coordinates.columns] < 0])
        if len(missing):
            out = self.matrix[self.loaded_count :]
            _transpose_dense_kernel(self.operator.layout)(self.operator.X, self.rows, missing, self.shift, out)
            self.slots[missing] = self.loaded_count + np.arange(len(missing))
            self.loaded_count += len(missing)
        return coordinates._replace(columns=self.slots[coordinates.columns])


@lazy_kernel
def _count_entries_kernel(X: CsrArrays, rows: Array, counts: Array) -> None:
    for row in rows:
        for position in get_entry_range(X, row):
            counts[get_entry(X, row, position)[0]] += np.uint64(1)


@lazy_kernel
def _transpose_sparse_kernel(X: CsrArrays, rows: Array, shift: Array, cursors: Array, out: CsrArrays) -> None:
    data, indices, _ = out
    intercept_start = cursors[len(shift)]
    for i in range(len(rows)):
        for position in get_entry_range(X, rows[i]):
            column, value = get_entry(X, rows[i], position)
            cursor = cursors[column]
            cursors[column] = cursor + np.uint64(1)
            data[cursor] = value - shift[column]
            indices[cursor] = i
        data[intercept_start + np.uint64(i)] = 1.0
        indices[intercept_start + np.uint64(i)] = i


@lazy_kernel
def _transpose_dense_kernel(X: Array, rows: Array, columns: Array, shift: Array, out: Array) -> None:
    for start in range(0, len(rows), TILE_ROWS):
        tile = range(np.uintp(start), np.uintp(min(start + TILE_ROWS, len(rows))))
        for slot in range(np.uintp(len(columns))):
            column = np.uintp(columns[slot])
            for i in tile:
                out[slot, i] = X[rows[i], column] - shift[column]


@lazy_kernel
def _multiply_dense_kernel(X: Array, rows: Array, factors: Array, sums: Array) -> None:
    for start in range(0, len(rows), TILE_ROWS):
        add_rows(X, rows[start : start + TILE_ROWS], factors[start:], sums)


@lazy_kernel
def _multiply_sparse_kernel(matrix: CsrArrays, factors: Array, flat_factors: Array, out: Array) -> None:
    for column in range(len(out)):
        if out.shape[1] == 1:
            out[column, 0] = dot_row(matrix, column, flat_factors)
        else:
            dot_sparse_outputs(matrix, column, factors, out[column])


@lazy_kernel
def _add_scores_kernel(matrix: KernelMatrix, columns: Array, outputs: Array, values: Array, scores: Array) -> None:
    for t in range(len(values)):
        if values[t] != 0:
            add_row(matrix, columns[t], values[t], scores[outputs[t]])


@lazy_kernel
def _sum_products_kernel(
    matrix: KernelMatrix, columns: Array, outputs: Array, factors: Array, squared: bool, sums: Array
) -> None:
    for t in range(len(sums)):
        factor = factors[outputs[t]]
        total = 0.0
        if squared:
            for position in get_entry_range(matrix, columns[t]):
                row, value = get_entry(matrix, columns[t], position)
                total += value * value * factor[row]
        else:
            total = dot_row(matrix, columns[t], factor)
        sums[t] = total


@lazy_kernel
def select_candidates_kernel(gradient: Array, thresholds: Array, indices: Array) -> int:
    """Store the flat indices at which ``|gradient|`` exceeds its row's threshold, and return their count."""
    count = 0
    for column in range(len(gradient)):
        for k in range(gradient.shape[1]):
            if abs(gradient[column, k]) > thresholds[column]:
                indices[count] = column * gradient.shape[1] + k
                count += 1
    return count


@functools.cache
def make_sweep_kernel(layout: str, is_multinomial: bool) -> Callable[..., int]:
    """Return the kernel that minimizes a quadratic model in each of some coordinates in turn."""

    def sweep_coordinates(
        matrix: KernelMatrix,
        coordinates: tuple[Array, ...],
        order: Array,
        model: tuple[Array, ...],
        x: Array,
        changes: tuple[Array, Array],
        violations: Array,
    ) -> int:
        """Update ``x`` and the ``changes`` of the scores, and return the number of signs that changed.

        ``violations`` receives the magnitude of each coordinate's minimum-norm subgradient before its update.
        """
        columns, outputs, l1, l2 = coordinates
        linear_terms, diagonal, curvatures, probabilities = model
        score_changes, mean_changes = changes
        sign_change_count = 0
        for t in order:
            column = columns[t]
            curvature = curvatures[outputs[t]]
            score_change = score_changes[outputs[t]]
            gradient = 0.0
            for position in get_entry_range(matrix, column):
                row, value = get_entry(matrix, column, position)
                gradient += (
                    value * curvature[row] * (score_change[row] - (mean_changes[row] if is_multinomial else 0.0))
                )
            old = x[t]
            gradient += linear_terms[t] + l2[t] * old
            violations[t] = abs(soft_threshold(gradient, l1[t]) if old == 0 else gradient + l1[t] * (old / abs(old)))
            new = soft_threshold(old * diagonal[t] - gradient, l1[t]) / diagonal[t]
            if new != old:
                x[t] = new
                sign_change_count += new * old <= 0
                add_row(matrix, column, new - old, score_change)
                if is_multinomial:
                    add_scaled_row(matrix, column, new - old, probabilities[outputs[t]], mean_changes)
        return sign_change_count

    return compile_kernel(sweep_coordinates, f"{layout} {is_multinomial}")
