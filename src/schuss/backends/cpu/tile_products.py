"""Matrix products on a tile of rows, which the CPU kernels inline.

Dense products are blocked for the registers: they take several rows, and for many outputs two outputs, at a time, so
that each load feeds several multiplications. Within a block, ``a`` to ``d`` are rows and ``v`` and ``w`` are outputs.
"""

import numpy as np

from schuss.backends.cpu.compilation import register_inline
from schuss.backends.cpu.row_access import (
    CsrArrays,
    add_row,
    dispatch_on_storage,
    dot_row,
)
from schuss.backends.cpu.simd import make_output_block_kernels, vectorize_loop
from schuss.data.blocks import Array

NARROW_BLOCK = 4
WIDE_BLOCK = 8
"""The outputs whose sums stay in vector registers during a loop over a sparse row."""

type FourRows = tuple[Array, Array, Array, Array]
type FourFloats = tuple[float, float, float, float]


@vectorize_loop
def _dot_four_rows(j: int, context: tuple[FourRows, Array], sums: FourFloats) -> FourFloats:
    (a, b, c, d), w = context
    sum_a, sum_b, sum_c, sum_d = sums
    return sum_a + a[j] * w[j], sum_b + b[j] * w[j], sum_c + c[j] * w[j], sum_d + d[j] * w[j]


@vectorize_loop
def _add_four_rows(j: int, context: tuple[FourRows, FourFloats, Array], _: None) -> None:
    (a, b, c, d), (factor_a, factor_b, factor_c, factor_d), total = context
    total[j] += factor_a * a[j] + factor_b * b[j] + factor_c * c[j] + factor_d * d[j]


def _score_dense_rows(X: Array, rows: Array, coef: Array, scores: Array) -> None:
    # One row from each quarter makes four sequential streams, which the hardware prefetcher follows. Four adjacent
    # rows would defeat it.
    stride = len(rows) // 4
    for k in range(len(coef)):
        w = coef[k]
        for i in range(stride):
            block = X[rows[i]], X[rows[i + stride]], X[rows[i + 2 * stride]], X[rows[i + 3 * stride]]
            sum_a, sum_b, sum_c, sum_d = _dot_four_rows(0, X.shape[1], (block, w), (0.0, 0.0, 0.0, 0.0))
            scores[i, k] = sum_a
            scores[i + stride, k] = sum_b
            scores[i + 2 * stride, k] = sum_c
            scores[i + 3 * stride, k] = sum_d
        for i in range(4 * stride, len(rows)):
            scores[i, k] = dot_row(X, rows[i], w)


def _score_sparse_rows(X: CsrArrays, rows: Array, coef: Array, scores: Array) -> None:
    for k in range(len(coef)):
        for i in range(len(rows)):
            scores[i, k] = dot_row(X, rows[i], coef[k])


score_rows = dispatch_on_storage(_score_dense_rows, _score_sparse_rows)
"""``score_rows(X, rows, coef, scores)`` sets ``scores[i, k]`` to ``X[rows[i]] @ coef[k]``, without an intercept."""


def _add_dense_rows(X: Array, rows: Array, factors: Array, totals: Array) -> None:
    blocked_row_count = len(rows) - len(rows) % 4
    for k in range(len(totals)):
        total = totals[k]
        for i in range(0, blocked_row_count, 4):
            block = X[rows[i]], X[rows[i + 1]], X[rows[i + 2]], X[rows[i + 3]]
            block_factors = factors[i, k], factors[i + 1, k], factors[i + 2, k], factors[i + 3, k]
            _add_four_rows(0, X.shape[1], (block, block_factors, total), None)
        for i in range(blocked_row_count, len(rows)):
            add_row(X, rows[i], factors[i, k], total)


def _add_sparse_rows(X: CsrArrays, rows: Array, factors: Array, totals: Array) -> None:
    for k in range(len(totals)):
        for i in range(len(rows)):
            if factors[i, k] != 0:
                add_row(X, rows[i], factors[i, k], totals[k])


add_rows = dispatch_on_storage(_add_dense_rows, _add_sparse_rows)
"""``add_rows(X, rows, factors, totals)`` adds ``factors[i, k] * X[rows[i]]`` to ``totals[k]``."""


def _score_dense_multioutput(X: Array, rows: Array, coef: Array, scores: Array) -> None:
    blocked_row_count = len(rows) - len(rows) % 4
    blocked_output_count = len(coef) - len(coef) % 2
    for i in range(0, blocked_row_count, 4):
        a, b, c, d = X[rows[i]], X[rows[i + 1]], X[rows[i + 2]], X[rows[i + 3]]
        for k in range(0, blocked_output_count, 2):
            v, w = coef[k], coef[k + 1]
            va = vb = vc = vd = wa = wb = wc = wd = 0.0
            for j in range(len(a)):
                va += a[j] * v[j]
                vb += b[j] * v[j]
                vc += c[j] * v[j]
                vd += d[j] * v[j]
                wa += a[j] * w[j]
                wb += b[j] * w[j]
                wc += c[j] * w[j]
                wd += d[j] * w[j]
            scores[i, k], scores[i + 1, k], scores[i + 2, k], scores[i + 3, k] = va, vb, vc, vd
            scores[i, k + 1], scores[i + 1, k + 1], scores[i + 2, k + 1], scores[i + 3, k + 1] = wa, wb, wc, wd
    for i in range(len(rows)):
        for k in range(blocked_output_count if i < blocked_row_count else 0, len(coef)):
            scores[i, k] = dot_row(X, rows[i], coef[k])


_dot_narrow_block, _add_narrow_block = make_output_block_kernels(NARROW_BLOCK)
_dot_wide_block, _add_wide_block = make_output_block_kernels(WIDE_BLOCK)


@register_inline
def dot_sparse_outputs(X: CsrArrays, row: int, table: Array, scores: Array) -> None:
    """Set ``scores`` to ``X[row] @ table[:-1]``. The C-ordered ``table`` has at least two columns."""
    data, indices, indptr = X
    start, stop = indptr[np.uintp(row)], indptr[np.uintp(row + 1)]
    k = 0
    while k + WIDE_BLOCK <= len(scores):
        for total in _dot_wide_block(data, indices, start, stop, table, k):
            scores[np.uintp(k)] = total
            k += 1
    while k < len(scores):
        for total in _dot_narrow_block(data, indices, start, stop, table, k):
            if k < len(scores):
                scores[np.uintp(k)] = total
            k += 1


@register_inline
def add_sparse_outputs(X: CsrArrays, row: int, factors: Array, table: Array) -> None:
    """Add the outer product of ``X[row]`` and ``factors`` to ``table[:-1]``, which is as in `dot_sparse_outputs`."""
    data, indices, indptr = X
    start, stop = indptr[np.uintp(row)], indptr[np.uintp(row + 1)]
    wide_count = len(factors) - len(factors) % WIDE_BLOCK
    for k in range(0, wide_count, WIDE_BLOCK):
        _add_wide_block(data, indices, start, stop, table, k, factors)
    for k in range(wide_count, len(factors), NARROW_BLOCK):
        _add_narrow_block(data, indices, start, stop, table, k, factors)


def _score_sparse_multioutput(X: CsrArrays, rows: Array, coef: Array, scores: Array) -> None:
    for i in range(len(rows)):
        dot_sparse_outputs(X, rows[i], coef, scores[i])


score_rows_multioutput = dispatch_on_storage(_score_dense_multioutput, _score_sparse_multioutput)
"""`score_rows` for many outputs. For a sparse ``X``, ``coef`` is transposed, so that a column's values are adjacent."""


def _add_dense_multioutput(X: Array, rows: Array, factors: Array, totals: Array) -> None:
    # With a fourth row, LLVM has too many arrays to check for overlap, and does not vectorize.
    blocked_row_count = len(rows) - len(rows) % 3
    blocked_output_count = len(totals) - len(totals) % 2
    for k in range(0, blocked_output_count, 2):
        v, w = totals[k], totals[k + 1]
        for i in range(0, blocked_row_count, 3):
            a, b, c = X[rows[i]], X[rows[i + 1]], X[rows[i + 2]]
            va, vb, vc = factors[i, k], factors[i + 1, k], factors[i + 2, k]
            wa, wb, wc = factors[i, k + 1], factors[i + 1, k + 1], factors[i + 2, k + 1]
            for j in range(len(a)):
                a_j, b_j, c_j = a[j], b[j], c[j]
                v[j] += va * a_j + vb * b_j + vc * c_j
                w[j] += wa * a_j + wb * b_j + wc * c_j
    for i in range(len(rows)):
        for k in range(blocked_output_count if i < blocked_row_count else 0, len(totals)):
            add_row(X, rows[i], factors[i, k], totals[k])


def _add_sparse_multioutput(X: CsrArrays, rows: Array, factors: Array, totals: Array) -> None:
    for i in range(len(rows)):
        add_sparse_outputs(X, rows[i], factors[i], totals)


add_rows_multioutput = dispatch_on_storage(_add_dense_multioutput, _add_sparse_multioutput)
"""`add_rows` for many outputs. For a sparse ``X``, ``totals`` is transposed."""
