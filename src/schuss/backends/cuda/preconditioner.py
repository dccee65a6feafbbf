"""The block-diagonal preconditioner of conjugate gradients, factored and applied on the device."""

import contextlib

import cupy
import cupyx
import numpy as np
from cupyx.scipy.linalg import solve_triangular

from schuss.data.blocks import Array


class DevicePreconditioner:
    """For each output, a dense matrix on the free parameters among ``indices``, and a diagonal on the others.

    It stores inverse Cholesky factors, since a matrix product is parallel where a triangular solve is sequential.
    """

    def __init__(self, matrices: Array, indices: Array, free_mask: Array, jitter: float) -> None:
        self.indices = cupy.asarray(indices)
        self.free_mask = cupy.asarray(free_mask[:, indices])
        pairs = zip(cupy.asarray(matrices, float), self.free_mask, strict=True)
        self.inverse_factors = cupy.stack([_invert_factor(matrix, mask, jitter) for matrix, mask in pairs])

    def solve(self, vector: Array, diagonal: Array) -> Array:
        solution: Array = vector / diagonal
        whitened = self.inverse_factors @ vector.take(self.indices, axis=1)[:, :, None]
        block_solution = (whitened.transpose(0, 2, 1) @ self.inverse_factors)[:, 0]
        solution[:, self.indices] = cupy.where(self.free_mask, block_solution, solution.take(self.indices, axis=1))
        return solution


def _invert_factor(matrix: Array, free_mask: Array, jitter: float) -> Array:
    """Return ``R`` such that ``R' R`` is the inverse of the free submatrix, and is 0 in the other rows and columns.

    ``jitter`` is added to the unit-scaled diagonal, and grows until the factorization succeeds.
    """
    scale = free_mask / cupy.sqrt(cupy.maximum(matrix.diagonal(), np.finfo(float).tiny))
    scale = cupy.nan_to_num(scale)
    correlation = cupy.nan_to_num(matrix * scale * scale[:, None]).clip(-1.0, 1.0)
    while True:
        cupy.fill_diagonal(correlation, 1 + jitter)
        with contextlib.suppress(np.linalg.LinAlgError), cupyx.errstate(linalg="raise"):
            factor = cupy.linalg.cholesky(correlation)
            inverse: Array = solve_triangular(factor, cupy.diag(scale), lower=True, check_finite=False)
            return inverse
        jitter *= 30
