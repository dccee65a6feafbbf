"""Compile plain Python functions to CUDA machine code. This needs neither a driver nor a GPU."""

import dis
import functools
import math
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any, cast

from numba_cuda_mlir import cuda

from schuss.formulas.elementary import sqrt

BLOCK_SIZE = 256
WARP_SIZE = 32
WARPS_PER_BLOCK = BLOCK_SIZE // WARP_SIZE


def cache_factory[Factory: Callable[..., Any]](factory: Factory) -> Factory:
    """Apply `functools.cache` and keep the signature, so that each variant of a function is compiled once."""
    return cast(Factory, functools.cache(factory))


def replace_dependencies(function: Callable[..., Any], replace: Callable[[Any], Any]) -> Callable[..., Any]:
    """Return a copy of ``function`` in which each global and closure variable that it reads is ``replace(value)``."""
    namespace = function.__globals__
    names = {operation.argval for operation in dis.get_instructions(function) if operation.opname == "LOAD_GLOBAL"}
    replaced = {name: replace(namespace[name]) for name in names & namespace.keys()}
    cells = tuple(CellType(replace(cell.cell_contents)) for cell in function.__closure__ or ())
    return FunctionType(function.__code__, namespace | replaced, None, function.__defaults__, cells)


def _convert_dependency(value: Any) -> Any:
    if value is sqrt:
        return math.sqrt  # the compiler treats x**0.5 as a general power, which is many times slower
    is_python_function = isinstance(value, FunctionType) and not value.__module__.startswith("numba_cuda_mlir")
    return _make_device_function(value) if is_python_function else value


@functools.cache
def _make_device_function(function: Callable[..., Any]) -> Any:
    converted = replace_dependencies(function, _convert_dependency)
    return cuda.jit(converted, device=True, forceinline=True, experimental_ast_transforms=False)


def compile_cubin(function: Callable[..., None], signature: Any, compute_capability: str) -> tuple[str, bytes]:
    """Return the symbol name and the machine code of a kernel, for a compute capability such as ``"90"``."""
    dispatcher = cuda.jit(
        replace_dependencies(function, _convert_dependency),
        chip=f"sm_{compute_capability}",
        launch_bounds=BLOCK_SIZE,
        experimental_ast_transforms=False,
    )
    metadata = dispatcher.compile(signature).metadata
    return metadata["func_name"], bytes(metadata["cubin"])
