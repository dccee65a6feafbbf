"""Arrays on an NVIDIA GPU: CuPy's, PyTorch's, and any others that implement DLPack. They are used without a copy."""

import sys
from typing import Any

import numpy as np

from schuss.data.blocks import Array, Csr, Matrix
from schuss.errors import DataError, ResourceError

ForeignArray = Any
"""An array or sparse matrix of any library. The libraries are optional, so it is duck-typed."""

CudaDevice = Any  # a cupy.cuda.Device

DLPACK_CUDA = 2  # kDLCUDA in DLDeviceType


def is_on_device(data: object) -> bool:
    """Return whether ``data`` is an array or sparse matrix in GPU memory."""
    if isinstance(data, np.ndarray):
        return False
    if hasattr(data, "__dlpack_device__"):
        return bool(data.__dlpack_device__()[0] == DLPACK_CUDA)
    return type(data).__module__.startswith("cupyx.")


def get_device(X: Matrix) -> CudaDevice | None:
    """Return the device that holds ``X``, or None if it is on the host."""
    values = X.data if isinstance(X, Csr) else X
    return values.device if is_on_device(values) else None


def as_cupy(data: ForeignArray) -> ForeignArray:
    """Return a CuPy array on the same memory as ``data``."""
    try:
        import cupy
    except ImportError:
        raise ResourceError("An array on a GPU needs the cuda extra. Run: pip install '.[cuda]'") from None
    if isinstance(data, cupy.ndarray):
        return data
    return cupy.from_dlpack(data.detach() if hasattr(data, "detach") else data)


def to_host(values: ForeignArray) -> ForeignArray:
    """Return a NumPy copy of a device array, and anything else unchanged."""
    return as_cupy(values).get() if is_on_device(values) else values


def as_float_array(values: ForeignArray) -> Array:
    """Return a device array as C-ordered float32 or float64, copied on its device only if necessary."""
    if hasattr(values, "is_floating_point") and values.is_floating_point() and values.itemsize < 4:
        values = values.float()  # CuPy lacks some of PyTorch's low-precision types
    array = as_cupy(values)
    if array.dtype.kind == "c":
        raise DataError(f"{array.dtype} is not a type of real number")
    with array.device:
        converted: Array = array.astype(np.promote_types(array.dtype, np.float32), order="C", copy=False)
    return converted


def as_csr(data: ForeignArray) -> Csr | None:
    """Return a CuPy or PyTorch sparse matrix as `Csr`, or None if ``data`` is dense."""
    if hasattr(data, "tocsr"):
        matrix = data.tocsr()
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        return Csr(as_float_array(matrix.data), as_cupy(matrix.indices), as_cupy(matrix.indptr), matrix.shape[1])
    if "sparse" in str(getattr(data, "layout", "")):
        tensor = data.to_sparse_csr()
        indices = as_cupy(tensor.col_indices().contiguous())
        indptr = as_cupy(tensor.crow_indices().contiguous())
        return Csr(as_float_array(tensor.values()), indices, indptr, tensor.shape[1])
    return None


def match_array_type(data: object, result: Array) -> Array:
    """Return ``result`` as a tensor if it is on a device and ``data`` is a PyTorch tensor, and otherwise unchanged."""
    torch = sys.modules.get("torch")
    return torch.from_dlpack(result) if torch and isinstance(data, torch.Tensor) and is_on_device(result) else result


def to_scipy_or_numpy(X: Matrix) -> ForeignArray:
    """Return the rows of a block on the host, as an array or a SciPy matrix."""
    from scipy import sparse

    if not isinstance(X, Csr):
        return to_host(X)
    entries = X.entry_range
    arrays = to_host(X.data[entries]), to_host(X.indices[entries]), to_host(X.indptr) - entries.start
    return sparse.csr_array(arrays, shape=X.shape)
