"""Compute the scores of new rows. This needs no compiled kernel, so prediction starts without Numba."""

import numpy as np

from schuss.backends import cuda
from schuss.data.blocks import Array, Csr, Matrix
from schuss.data.device import get_device
from schuss.parallel import parallel_map

CHUNK_VALUES = 3 * 2**17
"""The values in a chunk of dense rows: few enough to stay in the cache, and for BLAS to use one thread."""

MIN_SCIPY_PRODUCTS = 2**12
"""Below this many multiplications, building a SciPy matrix costs more than it saves."""


@np.errstate(all="ignore")
def compute_scores(
    X: Matrix, coef: Array, intercept: Array, offset: Array | None = None, *, avoid_blas_threads: bool = False
) -> Array:
    """Return the scores in float64, of shape (row_count, output_count). The caller checks that they are finite.

    Pass ``avoid_blas_threads`` if work on the thread pool follows: BLAS's threads busy-wait after a product.
    """
    if get_device(X):
        cuda.check_available()
        from schuss.backends.cuda import matrix

        return matrix.compute_scores(X, coef, intercept, offset)
    if isinstance(X, Csr):
        scores = _multiply_sparse(X, coef)
    elif isinstance(X, np.ndarray) and X.size > CHUNK_VALUES and (X.dtype != coef.dtype or avoid_blas_threads):
        scores = _multiply_in_chunks(X, coef)
    else:
        scores = X @ coef.T
    scores += intercept
    if offset is not None:
        scores += offset[:, None]
    return scores


def _multiply_in_chunks(X: Array, coef: Array) -> Array:
    """Return ``X @ coef.T``, computed on the thread pool, converting the dtype of one chunk at a time."""
    product = np.empty((len(X), len(coef)), np.result_type(X, coef))
    chunk_size = max(1, CHUNK_VALUES // X.shape[1])

    def multiply_chunk(start: int) -> None:
        chunk = slice(start, start + chunk_size)
        np.matmul(X[chunk].astype(product.dtype, copy=False), coef.T, out=product[chunk])

    parallel_map(multiply_chunk, range(0, len(X), chunk_size))
    return product


def _multiply_sparse(X: Csr, coef: Array) -> Array:
    """Return ``X @ coef.T``."""
    start = int(X.indptr[0])
    stop = int(X.indptr[-1])
    data = X.data[start:stop]
    indices = X.indices[start:stop]
    if len(X.indptr) == 2:
        return np.asarray(coef.take(indices, axis=1) @ data, float)[None]
    indptr = X.indptr - start
    row_count = X.shape[0]
    if len(data) * len(coef) < MIN_SCIPY_PRODUCTS:
        rows = np.repeat(np.arange(row_count), indptr[1:] - indptr[:-1])
        columns = [np.bincount(rows, data * output_coef[indices], row_count) for output_coef in coef]
        return np.stack(columns, axis=1, dtype=float)
    from scipy.sparse import csr_array

    product: Array = csr_array((data, indices, indptr), shape=X.shape) @ coef.T
    return product
