"""The outer products of the groups' summed scores, within a memory budget.

A group's rows may be in any block, so its sum is complete only after a pass. If the sums of all groups would not fit,
the groups are partitioned by a hash of their keys, and each pass takes one partition.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from schuss.backends.block_operator import BlockOperator
from schuss.backends.cpu.compilation import lazy_kernel
from schuss.backends.cpu.row_access import KernelMatrix, add_row, to_kernel_matrix
from schuss.data.blocks import Array, Matrix
from schuss.inference.passes.core_operator import CoreOperator
from schuss.inference.passes.design import CHUNK_VALUES, split_range
from schuss.inference.passes.row_sums import LikelihoodPoint, QueryRunner, iterate_chunks

BUDGET_PER_PARTITION = 32
"""The budget over the size of a partition's sums. Each thread holds a few copies of them while it merges."""

COUNT_SAMPLE_SIZE = 4096
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True, eq=False, repr=False)
class _KeySketch:
    """The least hashes of the distinct keys, whose spacing estimates their number."""

    hashes: Array

    def __add__(self, other: Self) -> "_KeySketch":
        return _KeySketch(np.union1d(self.hashes, other.hashes)[:COUNT_SAMPLE_SIZE])

    def estimate_count(self) -> float:
        if len(self.hashes) < COUNT_SAMPLE_SIZE:
            return len(self.hashes)
        return COUNT_SAMPLE_SIZE * 2.0**64 / float(self.hashes[-1])


def _hash_keys(keys: Array) -> Array:
    """Return uniformly distributed uint64 values. The keys of an array are its own integers."""
    hashes = keys * HASH_MULTIPLIER
    hashes ^= hashes >> np.uint64(32)
    hashes *= HASH_MULTIPLIER
    return hashes


def _sketch_keys(operator: BlockOperator) -> _KeySketch:
    assert operator.block.groups is not None
    return _KeySketch(np.unique(_hash_keys(operator.block.groups))[:COUNT_SAMPLE_SIZE])


@lazy_kernel
def _group_sums_kernel(X: KernelMatrix, rows: Array, group_indices: Array, factors: Array, sums: Array) -> None:
    """Add ``factors[i, k] * [X[rows[i]], 1]`` to ``sums[group_indices[i], k]``."""
    for i in range(len(rows)):
        for k in range(factors.shape[1]):
            total = sums[group_indices[i], k]
            add_row(X, rows[i], factors[i, k], total)
            total[len(total) - 1] += factors[i, k]


@dataclass(frozen=True, eq=False, repr=False)
class GroupSums:
    """Sorted distinct ``keys``, and their stored score ``sums`` of shape (keys, contrasts, feature_count + 1)."""

    keys: Array
    sums: Array

    def __add__(self, other: Self) -> "GroupSums":
        if np.array_equal(self.keys, other.keys):
            return GroupSums(self.keys, self.sums + other.sums)
        keys = np.union1d(self.keys, other.keys)
        sums = np.zeros((len(keys), *self.sums.shape[1:]))
        sums[keys.searchsorted(self.keys)] = self.sums
        sums[keys.searchsorted(other.keys)] += other.sums
        return GroupSums(keys, sums)


def _sum_by_group(
    operator: BlockOperator, point: LikelihoodPoint, partition_index: int, partition_count: int
) -> GroupSums:
    """Return a block's sums for the groups of one partition."""
    assert operator.block.groups is not None
    rows = operator.transform_targets(point.data_fit.target_transform).rows
    row_keys = operator.block.groups[rows]
    if partition_count > 1:
        is_selected = (_hash_keys(row_keys) >> np.uint64(32)) % partition_count == partition_index
        rows = rows[is_selected]
        row_keys = row_keys[is_selected]
    keys, group_indices = np.unique(row_keys, return_inverse=True)
    sums = np.zeros((len(keys), *point.params.shape))
    start = 0
    for chunk in iterate_chunks(operator, point, rows):
        factors = chunk.weight[:, None] * chunk.derivatives
        for part, matrix, matrix_rows in _iterate_features(operator, chunk.rows):
            X, layout = to_kernel_matrix(matrix)
            _group_sums_kernel(layout)(X, matrix_rows, group_indices[start + part.start :], factors[part], sums)
        start += len(chunk.rows)
    return GroupSums(keys, sums)


def _iterate_features(operator: BlockOperator, rows: Array) -> Iterator[tuple[slice, Matrix, Array]]:
    """Yield consecutive parts of ``rows``, each with a matrix that holds their features, and their indices in it."""
    if not isinstance(operator, CoreOperator):
        yield slice(0, len(rows)), operator.block.X, rows
        return
    for part in split_range(len(rows), max(CHUNK_VALUES // (operator.feature_count + 1), 1)):
        yield part, operator.expand_rows(rows[part]), np.arange(len(rows[part]), dtype=rows.dtype)


def sum_group_products(
    executor: QueryRunner, point: LikelihoodPoint, row_count: int, memory_budget: int
) -> tuple[Array, int]:
    """Return the sum of the outer products of the groups' scores in working coordinates, and the number of groups."""
    groups_per_partition = memory_budget / BUDGET_PER_PARTITION / point.params.nbytes
    partition_count = 1
    if row_count > groups_per_partition:
        partition_count = math.ceil(executor.map_reduce(_sketch_keys).estimate_count() / groups_per_partition)
    width = len(point.params) * point.design.size
    products = np.zeros((width, width))
    group_count = 0
    for partition_index in range(partition_count):
        sums = executor.map_reduce(_sum_by_group, point, partition_index, partition_count).sums
        group_count += len(sums)
        for chunk in split_range(len(sums), max(CHUNK_VALUES // width, width)):
            scores = point.design.project_rows(sums[chunk]).reshape(-1, width)
            products += scores.T @ scores
    return products, group_count
