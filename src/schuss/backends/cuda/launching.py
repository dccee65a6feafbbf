"""Launch kernels through CuPy, compiling each on first use and caching its machine code on disk.

A kernel takes numbers, tuples, and CuPy arrays, which it receives as bare pointers.
"""

import functools
import hashlib
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cupy
import numba_cuda_mlir
import numpy as np
from numba_cuda_mlir import types
from numba_cuda_mlir.numba_cuda.core.errors import NumbaError

from schuss.backends.cache_files import compute_source_digest, read_cache_entry, write_cache_entry
from schuss.backends.cuda.compilation import BLOCK_SIZE, compile_cubin
from schuss.backends.formula_parameters import make_parameter_tuple
from schuss.errors import OptionError
from schuss.formulas.formula import Formula

_compilation_lock = threading.Lock()


class LoadedKernel(NamedTuple):
    """A CuPy function, and the number of its blocks that the device can hold at once."""

    function: Any
    max_block_count: int


def pack_parameters(formula: Formula) -> Any:
    """Return the named tuple that is ``self`` in a formula's compiled methods."""
    formula_type: Any = type(formula)
    parameters = formula.get_parameters()
    return make_parameter_tuple(formula_type, tuple(parameters))(*parameters.values() or [0.0])


def count_multiprocessors() -> int:
    """Return the number of multiprocessors of the current device."""
    return _count_multiprocessors(cupy.cuda.Device().id)


@functools.cache
def _count_multiprocessors(device_id: int) -> int:
    return int(cupy.cuda.Device(device_id).attributes["MultiProcessorCount"])


def _flatten_arguments(arguments: tuple[Any, ...]) -> Iterator[Any]:
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _flatten_arguments(argument)
        else:
            yield argument if isinstance(argument, cupy.ndarray) else _convert_scalar(argument)


def _convert_scalar(value: Any) -> Any:
    return np.float64(value) if isinstance(value, float) else np.int64(value)


def infer_type(argument: Any) -> Any:
    """Return the compiler's type for a kernel argument."""
    if isinstance(argument, tuple):
        return types.BaseTuple.from_types([infer_type(item) for item in argument], type(argument))
    if isinstance(argument, cupy.ndarray):
        return types.CPointer(getattr(types, argument.dtype.name))
    return getattr(types, _convert_scalar(argument).dtype.name)


class Kernel:
    """A function that is compiled for each device and each set of argument types.

    ``variant`` identifies everything that the function closes over. The blocks of a ``cooperative`` kernel are
    resident at the same time, so they may wait for each other.
    """

    def __init__(self, function: Callable[..., None], variant: tuple[Any, ...] = (), cooperative: bool = False) -> None:
        self.function = function
        self.variant = variant
        self.cooperative = cooperative
        formula_types = [item for item in variant if isinstance(item, type) and issubclass(item, Formula)]
        self.user_formula_names = [item.name for item in formula_types if not item.is_built_in()]
        self.loaded: dict[Any, LoadedKernel] = {}

    def __call__(self, thread_count: int, *arguments: Any) -> None:
        """Launch ``thread_count`` threads, rounded up to whole blocks and limited to what the device holds at once."""
        flat_arguments = tuple(_flatten_arguments(arguments))
        key = cupy.cuda.Device().id, *(argument.dtype for argument in flat_arguments)
        if key not in self.loaded:
            with _compilation_lock:
                self.loaded[key] = self.loaded.get(key) or self._load(types.void(*map(infer_type, arguments)))
        function, max_block_count = self.loaded[key]
        block_count = min(max(1, -(-thread_count // BLOCK_SIZE)), max_block_count)
        function((block_count,), (BLOCK_SIZE,), flat_arguments, enable_cooperative_groups=self.cooperative)

    def _load(self, signature: Any) -> LoadedKernel:
        # The source of a user's formula is not part of the cache key.
        entry = self.compile_entry(signature) if self.user_formula_names else self.read_cached_entry(signature)
        symbol, _, cubin = entry.partition(b"\n")
        module = cupy.cuda.Module()
        module.load(cubin)
        function = module.get_function(symbol.decode())
        occupancy = cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(function.ptr, BLOCK_SIZE, 0)
        return LoadedKernel(function, occupancy * count_multiprocessors())

    def read_cached_entry(self, signature: Any) -> bytes:
        """Return `compile_entry` from the disk cache. A missing or damaged entry is compiled and written again."""
        versions = cupy.cuda.Device().compute_capability, numba_cuda_mlir.__version__, compute_source_digest()
        key = hashlib.sha256(repr((self.function.__qualname__, self.variant, signature, versions)).encode())
        directory = Path(os.environ.get("CUPY_CACHE_DIR", "~/.cupy/kernel_cache")).expanduser()
        path = directory / f"schuss-{key.hexdigest()}"
        entry = read_cache_entry(path)
        if entry is None:
            entry = self.compile_entry(signature)
            write_cache_entry(path, entry)
        return entry

    def compile_entry(self, signature: Any) -> bytes:
        """Return the kernel's symbol name, a line break, and its machine code."""
        try:
            symbol, cubin = compile_cubin(self.function, signature, cupy.cuda.Device().compute_capability)
        except NumbaError as error:
            if not self.user_formula_names:
                raise
            raise OptionError(
                f"Cannot compile {' and '.join(self.user_formula_names)} for the GPU. A formula's methods may use "
                "only math, plain functions and the numeric attributes of self."
            ) from error
        return symbol.encode() + b"\n" + cubin
