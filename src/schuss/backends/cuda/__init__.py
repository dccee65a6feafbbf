"""The CUDA backend: CuPy holds the arrays, and numba-cuda-mlir compiles kernels from the CPU's own formulas.

Importing this package loads neither. Call `check_available` before importing one of its modules.
"""

import importlib.util

from schuss.errors import ResourceError

NO_DEVICE_STATUS = 100
"""The CUDA runtime's status when a driver answers but has no device."""


def check_available() -> None:
    """Raise `ResourceError`, naming what is missing, unless the extra, a driver and a GPU are all present."""
    if not all(map(importlib.util.find_spec, ("cupy", "numba_cuda_mlir"))):
        raise ResourceError("A GPU needs the cuda extra, which is not installed. Run: pip install '.[cuda]'")
    from cupy.cuda import runtime

    try:
        runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        if error.status == NO_DEVICE_STATUS:
            raise ResourceError(
                "NVIDIA's driver is installed, but reports no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES, "
                "and start a container with --gpus all."
            ) from None
        raise ResourceError(
            f"No working NVIDIA driver for CUDA 13 was found ({error}). Install version 580 or later from NVIDIA."
        ) from None
