"""One pass over a block of rows on the CPU that computes the objective and its gradient, and revises the Hessian.

The Hessian is ``sum_i c_i x_i x_i'``, where ``c_i`` is the curvature stored for row ``i``. A pass adds the outer
product only of the rows whose curvature has changed enough, which near the minimum are few.
"""

import enum
import functools
import itertools
import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from schuss.backends.cpu.compilation import compile_kernel, register_inline
from schuss.backends.cpu.gram_kernels import (
    add_dense_outer_products,
    add_sparse_outer_products,
    add_unpacked_outer_products,
    allocate_sparse_gram_workspace,
)
from schuss.backends.cpu.loss_kernels import LossBuffers, LossCallback, TargetVectors, allocate_loss_buffers, apply_loss
from schuss.backends.cpu.operator import CpuOperator
from schuss.backends.cpu.row_access import KernelMatrix
from schuss.backends.cpu.simd import BLOCK_BYTES, BLOCK_ROWS
from schuss.backends.cpu.tile_products import add_rows, score_rows
from schuss.backends.cpu.tiles import load_tile, prefetch_tile, reduce_tile
from schuss.backends.queries import DataFit
from schuss.data.blocks import Array
from schuss.formulas.penalty import compute_elastic_net

TILE_ROWS = 64
"""No more, since the kernel marks a tile's rows in the bits of one integer."""

MAX_CANCELLATION = 50
"""Once a diagonal entry has shrunk by this factor from its peak, its rounding errors could show."""

register_inline(compute_elastic_net)


class GramMode(enum.StrEnum):
    """How outer products are computed: densely in either precision, or from the non-zero entries in float64."""

    FLOAT32 = "f"
    FLOAT64 = "d"
    SPARSE = "s"


class Revision(NamedTuple):
    """Which stored curvatures a pass replaces.

    A row whose curvature is not between ``min_ratio`` and ``max_ratio`` times the stored one gets ``multiplier`` times
    its curvature. A ``min_ratio`` of 0 revises nothing. An ``is_partial`` pass reads only the Hessian's rows, and
    computes no gradient.
    """

    min_ratio: float
    max_ratio: float
    multiplier: float = 1.0
    is_partial: bool = False


class ObjectiveTerms(NamedTuple):
    """What turns sums over stored rows into the local objective. ``loss_scale`` is 1 over their total weight."""

    center: Array
    free_mask: Array
    l1: Array
    l2: Array
    loss_scale: float


class PassResult(NamedTuple):
    """Some rows' part of the objective, gradient and Gram ``triangles``, and the number of revised curvatures."""

    value: float
    gradient: Array
    triangles: Array
    revised_count: int


type _Fields = tuple[Any, ...]
"""A named tuple's fields. Numba takes a microsecond to type each named argument, which is much of a small pass."""


class _Rows(NamedTuple):
    """The rows ``indices`` of a block. ``shift`` is subtracted from them, and they carry ``penalty_fraction``."""

    X: KernelMatrix
    indices: Array
    targets: _Fields
    loss: _Fields
    shift: Array
    penalty_fraction: float


class _GramSums(NamedTuple):
    """For each of the output ``pairs``: the stored curvatures, their Gram triangle, and its largest diagonal so far."""

    pairs: Array
    stride: int
    curvatures: Array
    triangles: Array
    peak_diagonals: Array


class _Workspace(NamedTuple):
    """One thread's buffers. A pass writes each before reading it, except for zeros that it never changes."""

    tile: _Fields
    revised_rows: Array
    revised_changes: Array
    changes: Array
    gram: tuple[Array, ...]
    intercept: Array
    derivative_sums: Array


@functools.cache
def list_output_pairs(output_count: int, is_multinomial: bool) -> Array:
    """Return the two outputs of each Gram matrix. A multinomial loss weights a row by both their probabilities."""
    outputs = range(output_count)
    return np.array(list(itertools.combinations(outputs, 2) if is_multinomial else zip(outputs, outputs, strict=True)))


def _get_padded_size(width: int, mode: GramMode) -> int:
    """Return the size of a Gram triangle, which for dense products is padded to whole SIMD blocks."""
    if mode is GramMode.SPARSE:
        return width + 1
    lane_count = BLOCK_BYTES // (4 if mode is GramMode.FLOAT32 else 8)
    return (width + BLOCK_ROWS + lane_count - 1) // lane_count * lane_count


@functools.lru_cache(16)
def _get_workspace(
    _thread_id: int, _is_multinomial: bool, output_count: int, width: int, mode: GramMode, is_sparse: bool
) -> _Fields:
    """Return a cached `_Workspace`, since allocating one costs as much as a small pass."""
    gram: tuple[Array, ...]
    if mode is GramMode.SPARSE:
        gram = allocate_sparse_gram_workspace(np.arange(width, dtype=np.int32), width)
    else:
        shape = TILE_ROWS, _get_padded_size(width, mode)
        # Vector code is a third faster from the start of a cache line.
        memory = np.zeros(math.prod(shape) * 8 + BLOCK_BYTES, np.uint8)
        gram = (np.ndarray(shape, mode.value, memory, -memory.ctypes.data % BLOCK_BYTES),)
        if is_sparse:
            gram += np.empty((TILE_ROWS, width)), np.arange(TILE_ROWS)
    workspace = _Workspace(
        tile=tuple(allocate_loss_buffers(TILE_ROWS, output_count)),
        revised_rows=np.empty(TILE_ROWS, np.uint32),
        revised_changes=np.empty(TILE_ROWS),
        changes=np.empty(TILE_ROWS),
        gram=gram,
        intercept=np.empty(output_count),
        derivative_sums=np.empty(output_count),
    )
    return tuple(workspace)


class GramAccumulator:
    """The Gram matrices of the rows ``row_indices`` of one block, less ``shift``, under their stored curvatures.

    Only one tile of rows in every ``stride`` enters the matrices. The rows carry ``penalty_fraction`` of the penalty.
    """

    def __init__(
        self,
        operator: CpuOperator,
        data_fit: DataFit,
        row_indices: Array,
        penalty_fraction: float,
        stride: int,
        shift: Array,
        mode: GramMode,
    ) -> None:
        width = operator.feature_count
        size = _get_padded_size(width, mode)
        pairs = list_output_pairs(data_fit.output_count, data_fit.is_multinomial)
        targets = operator.get_target_vectors(data_fit.target_transform)
        loss = operator.get_loss_callback(data_fit)
        curvatures = np.zeros(
            (len(pairs), len(row_indices) // stride + TILE_ROWS), np.float32 if mode is GramMode.FLOAT32 else float
        )
        self._rows = tuple(_Rows(operator.X, row_indices, tuple(targets), tuple(loss), shift, penalty_fraction))
        self._sums = _GramSums(
            pairs, stride, curvatures, np.zeros((len(pairs), size, size)), np.zeros((len(pairs), size))
        )
        self._workspace_key = data_fit.is_multinomial, data_fit.output_count, width, mode, operator.is_sparse
        self._kernel = _make_pass_kernel(operator.layout, operator.is_sparse, mode)

    def run_pass(self, terms: ObjectiveTerms, revision: Revision, params: Array) -> PassResult:
        """Evaluate the rows at the local ``params``, and apply ``revision``."""
        sums = self._sums
        workspace = _get_workspace(threading.get_ident(), *self._workspace_key)
        arguments = self._rows, tuple(sums), workspace, tuple(terms), tuple(revision), params
        gradient = np.zeros(params.shape)
        value, revised_count, is_inaccurate = self._kernel(*arguments, gradient)
        if is_inaccurate:
            for array in sums.curvatures, sums.triangles, sums.peak_diagonals:
                array[:] = 0
            self._kernel(*arguments, np.zeros(params.shape))
        return PassResult(value, gradient, sums.triangles, revised_count)


@register_inline
def _revise_curvatures(
    rows: Array, weight: Array, pair: Array, revision: Revision, stored: Array, workspace: _Workspace
) -> int:
    """Apply ``revision`` to the ``stored`` curvatures of a tile's ``rows``, and return how many changed.

    Those rows and their changes are listed in ``workspace``, increases first. Bit masks keep the loops vectorized.
    """
    curvature = LossBuffers(*workspace.tile).curvature
    changes = workspace.changes
    first = np.uintp(pair[0])
    second = np.uintp(pair[1])
    for i in range(len(rows)):
        changes[i] = curvature[i, first] * (curvature[i, second] if second != first else 1.0)
    for i in range(len(rows) if len(weight) else 0):
        changes[i] *= weight[rows[i]]
    increase_mask = 0
    decrease_mask = 0
    for i in range(len(rows)):
        new = changes[i]
        old = stored[i]
        is_stale = (new < revision.min_ratio * old) | (new > revision.max_ratio * old)
        stored[i] = min(revision.multiplier * new, 1e30) if is_stale else old
        change = stored[i] * 1.0 - old  # in float64, and exactly what the stored value has changed by
        changes[i] = change
        increase_mask |= (change > 0) << i
        decrease_mask |= (change < 0) << i
    count = 0
    for mask in increase_mask, decrease_mask:
        while mask:
            index = np.uintp(trailing_zeros(mask))
            workspace.revised_rows[count] = rows[index]
            workspace.revised_changes[count] = changes[index]
            count += 1
            mask &= mask - 1
    return count


@register_inline
def _update_peak_diagonals(sums: _GramSums, size: int) -> bool:
    """Update the peaks of the first ``size`` diagonal entries, and return whether the triangles must be recomputed."""
    is_inaccurate = False
    for p in range(len(sums.pairs)):
        for j in range(size):
            entry = sums.triangles[p, j, j]
            sums.peak_diagonals[p, j] = max(sums.peak_diagonals[p, j], entry)
            is_inaccurate |= not sums.peak_diagonals[p, j] / MAX_CANCELLATION <= entry < math.inf
    return is_inaccurate


@functools.cache
def _make_pass_kernel(layout: str, is_sparse: bool, mode: GramMode) -> Callable[..., tuple[float, int, bool]]:
    """Return the kernel of `GramAccumulator.run_pass` for a matrix ``layout``."""
    add_outer_products = add_unpacked_outer_products if is_sparse else add_dense_outer_products
    if mode is GramMode.SPARSE:
        add_outer_products = add_sparse_outer_products

    def run_gram_pass(
        row_fields: _Fields,
        sum_fields: _Fields,
        workspace_fields: _Fields,
        term_fields: _Fields,
        revision_fields: _Fields,
        params: Array,
        gradient: Array,
    ) -> tuple[float, int, bool]:
        """Fill ``gradient``. Return the value, the number of revised curvatures, and whether accuracy was lost."""
        rows = _Rows(*row_fields)
        sums = _GramSums(*sum_fields)
        workspace = _Workspace(*workspace_fields)
        terms = ObjectiveTerms(*term_fields)
        revision = Revision(*revision_fields)
        tile = LossBuffers(*workspace.tile)
        targets = TargetVectors(*rows.targets)
        intercept = workspace.intercept
        derivative_sums = workspace.derivative_sums
        weight = targets.weight
        tile_size = len(tile.target)
        width = len(terms.center)
        penalty = 0.0
        for k in range(len(params)):
            intercept[k] = params[k, width]
            derivative_sums[k] = 0.0
            for j in range(width):
                intercept[k] -= params[k, j] * terms.center[j]
                penalty += compute_elastic_net(params[k, j], terms.l1[j], terms.l2[j])

        loss = 0.0
        revised_count = 0
        hessian_step = tile_size * sums.stride
        step = hessian_step if revision.is_partial else tile_size
        for start in range(0, len(rows.indices), step):
            indices = rows.indices[start : start + tile_size]
            prefetch_tile(rows.X, rows.indices, start + step, tile_size)
            score_rows(rows.X, indices, params, tile.score)
            load_tile(tile, indices, intercept, targets)
            apply_loss(LossCallback(*rows.loss), tile, len(indices))
            loss += reduce_tile(tile, indices, weight, derivative_sums)
            if not revision.is_partial:
                add_rows(rows.X, indices, tile.derivative, gradient)
            for p in range(len(sums.pairs) if revision.min_ratio > 0 and start % hessian_step == 0 else 0):
                stored = sums.curvatures[p, start // sums.stride :]
                count = _revise_curvatures(indices, weight, sums.pairs[p], revision, stored, workspace)
                revised_count += count
                if count:
                    add_outer_products(
                        rows.X,
                        workspace.revised_rows[:count],
                        workspace.revised_changes,
                        rows.shift,
                        workspace.gram,
                        sums.triangles[p],
                    )

        for k in range(len(params)):
            gradient[k, width] = derivative_sums[k] * terms.loss_scale * terms.free_mask[width]
            for j in range(width):
                centered = gradient[k, j] - derivative_sums[k] * terms.center[j]
                l2_gradient = rows.penalty_fraction * terms.l2[j] * params[k, j]
                gradient[k, j] = centered * terms.loss_scale * terms.free_mask[j] + l2_gradient
        value = loss * terms.loss_scale + rows.penalty_fraction * penalty
        return value, revised_count, _update_peak_diagonals(sums, width + 1)

    return compile_kernel(run_gram_pass, f"{layout} {mode}")
