"""Linear algebra for Newton steps: a regularized Cholesky factor, minimum-norm solutions, and conjugate gradients."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from schuss.backends.cpu.compilation import lazy_kernel, register_inline
from schuss.backends.cpu.simd import BLOCK_BYTES, BLOCK_ROWS, add_gram_block
from schuss.data.blocks import Array

MIN_JITTER = 1e-13
"""Added to a unit diagonal, so that a matrix with collinear columns can be factored."""

JITTER_GROWTH = 30
MAX_JITTER = 1e3

SINGULAR_EIGENVALUE = 1e-11
"""A matrix with a unit diagonal and a smaller eigenvalue has collinear columns, to within rounding errors."""

MAX_FACTOR_CONDITION = 1e4
"""The assumed bound on how much a factor's jitter and rounding errors overstate the curvature in any direction."""

type LinearOperator = Callable[[Array], Array]


type CholeskyBuffers = tuple[Array, Array, Array]
"""``(upper, scale, probe)``: the padded factor of a matrix with a unit diagonal, the scaling to that diagonal, and a
work vector. Numba takes longer to type a named tuple than to factor a small matrix."""


@register_inline
def _try_factorize(matrix: Array, indices: Array, jitter: float, buffers: CholeskyBuffers) -> float:
    """Factor the submatrix ``indices``, scaled to a diagonal of ``1 + jitter``, into ``buffers``.

    Return 0 if it is not positive definite. Otherwise return a low estimate of its least eigenvalue, from the
    right-hand side of ones and minus ones whose solution grows fastest (Cline, Moler, Stewart and Wilkinson, An
    estimate for the condition number of a matrix, SIAM Journal on Numerical Analysis 16(2), 1979).
    """
    upper, scale, probe = buffers
    # Unsigned indices spare Numba's test for negative ones, which prevents vectorization.
    size = np.uintp(len(indices))
    one = np.uintp(1)
    max_growth = 1.0
    for i in range(size):
        scale[i] = 1 / math.sqrt(max(matrix[indices[i], indices[i]], 1e-300))
        probe[i] = 0.0
    for top in range(0, len(indices), BLOCK_ROWS):
        panel = range(np.uintp(top), min(np.uintp(top + BLOCK_ROWS), size))
        for i in panel:
            source_row = matrix[indices[i]]
            row_scale = scale[i]
            for j in range(i + one, size):
                upper[i, j] = source_row[np.uintp(indices[j])] * scale[j] * row_scale
            upper[i, i] = 1 + jitter
        for left in range(top, len(indices), BLOCK_BYTES // upper.itemsize):
            add_gram_block(upper, upper, top, left, 0, top)
        for i in panel:
            for k in range(np.uintp(top), i):
                multiplier = upper[k, i]
                for j in range(i, size):
                    upper[i, j] -= multiplier * upper[k, j]
            if not upper[i, i] > 0:
                return 0.0
            inverse_pivot = 1 / math.sqrt(upper[i, i])
            growth = (probe[i] + math.copysign(1.0, probe[i])) * inverse_pivot
            max_growth = max(max_growth, growth * growth)
            for j in range(i, size):
                entry = upper[i, j] * inverse_pivot
                upper[i, j] = entry
                probe[j] -= entry * growth
    return max(1 / max_growth, 1e-300)


@register_inline
def factorize(matrix: Array, indices: Array, jitter: float, buffers: CholeskyBuffers) -> float:
    """Do what `_try_factorize` does, and raise ``jitter`` until that succeeds. Only overflow returns 0."""
    while jitter <= MAX_JITTER:
        min_eigenvalue = _try_factorize(matrix, indices, jitter, buffers)
        if min_eigenvalue:
            return min_eigenvalue if jitter <= MIN_JITTER else min(min_eigenvalue, MIN_JITTER)
        jitter *= JITTER_GROWTH
    return 0.0


@register_inline
def substitute(buffers: CholeskyBuffers, vector: Array, solution: Array) -> float:
    """Store the inverse of the factored matrix times ``vector`` in ``solution``, and return their inner product."""
    upper, scale, _ = buffers
    size = np.uintp(len(solution))
    one = np.uintp(1)
    inner_product = 0.0
    for i in range(size):
        solution[i] = vector[i] * scale[i]
    for i in range(size):
        entry = solution[i] / upper[i, i]
        solution[i] = entry
        inner_product += entry * entry
        for j in range(i + one, size):
            solution[j] -= upper[i, j] * entry
    for offset in range(size):
        row = size - one - np.uintp(offset)
        total = solution[row]
        for j in range(row + one, size):
            total -= upper[row, j] * solution[j]
        solution[row] = total / upper[row, row]
    for i in range(size):
        solution[i] *= scale[i]
    return inner_product


factorize_kernel = lazy_kernel(factorize)
substitute_kernel = lazy_kernel(substitute)


class CholeskyFactor:
    """The regularized Cholesky factor of a positive semi-definite matrix of up to ``max_size`` rows.

    ``min_eigenvalue`` estimates the least eigenvalue of that matrix, scaled to a unit diagonal.
    """

    def __init__(self, max_size: int, type_code: str = "d") -> None:
        upper = np.zeros((max_size + BLOCK_ROWS, max_size + BLOCK_BYTES // np.dtype(type_code).itemsize), type_code)
        self.buffers = upper, np.empty(max_size), np.empty(max_size)
        self.all_indices = np.arange(max_size)
        self.min_eigenvalue = 1.0
        self._factorize = factorize_kernel(type_code)
        self._substitute = substitute_kernel(type_code)

    def factorize(self, matrix: Array, indices: Array | None = None, jitter: float = MIN_JITTER) -> Self:
        """Factor ``matrix``, or its rows and columns ``indices``, in place of the previous one. This never fails."""
        indices = self.all_indices if indices is None else indices
        self.min_eigenvalue = self._factorize(matrix, indices, jitter, self.buffers)
        if not self.min_eigenvalue:
            # The matrix has overflowed. Its diagonal alone still gives a descent direction.
            diagonal = np.nan_to_num(matrix.diagonal(), nan=1.0).clip(1e-30)
            self.min_eigenvalue = min(self._factorize(np.diag(diagonal), indices, MAX_JITTER, self.buffers), MIN_JITTER)
        return self

    def solve(self, vector: Array) -> Array:
        """Return the inverse of the factored matrix times ``vector``."""
        solution = np.empty(len(vector))
        self._substitute(self.buffers, vector, solution)
        return solution


def minimize_norm(matrix: Array, x: Array, weights: Array) -> Array:
    """Return the point that differs from ``x`` in the null space of ``matrix`` and minimizes ``|weights * x|``."""
    scale = 1 / np.sqrt(np.maximum(matrix.diagonal(), 1e-300))
    eigenvalues, eigenvectors = np.linalg.eigh(matrix * scale * scale[:, None])
    null_space = eigenvectors[:, eigenvalues < MIN_JITTER * eigenvalues[-1]] * scale[:, None]
    solution: Array = x - null_space @ np.linalg.lstsq(null_space * weights[:, None], x * weights)[0]
    return solution


class ConjugateGradientProgress(NamedTuple):
    """The state of `run_conjugate_gradients`.

    ``squared_residual`` is in the preconditioner's norm. ``has_slowed`` says that a Newton step needs no more
    iterations, by the test of Nash and Sofer (Assessing a search direction within a truncated-Newton method,
    Operations Research Letters 9, 1990).
    """

    decrease: float
    residual: Array
    squared_residual: float
    has_slowed: bool


def run_conjugate_gradients(
    multiply: LinearOperator,
    precondition: LinearOperator,
    gradient: Array,
    should_stop: Callable[[ConjugateGradientProgress], bool],
    max_iterations: int,
) -> tuple[Array, Array]:
    """Minimize ``gradient'x + x'Ax / 2`` from 0. Return ``x`` and the gradient there, on the device of ``gradient``."""
    x = np.zeros_like(gradient)
    residual = gradient.copy()
    direction = -precondition(residual)
    squared_residual = initial_squared_residual = -float(np.vdot(residual, direction))
    decrease = 0.0
    has_slowed = False
    for iteration in range(1, max_iterations + 1):
        progress = ConjugateGradientProgress(decrease, residual, squared_residual, has_slowed)
        if not squared_residual > 0 or should_stop(progress):
            break
        product = multiply(direction)
        curvature = float(np.vdot(direction, product))
        if not curvature > 0:
            break
        step_size = squared_residual / curvature
        x += step_size * direction
        residual += step_size * product
        step_decrease = step_size * squared_residual / 2
        decrease += step_decrease
        preconditioned = precondition(residual)
        squared_residual = float(np.vdot(residual, preconditioned))
        direction *= squared_residual / progress.squared_residual
        direction -= preconditioned
        is_diminishing = iteration * step_decrease <= 0.2 * decrease
        has_slowed = squared_residual <= (0.1 if is_diminishing else 1e-4) * initial_squared_residual
    return x, residual
