"""Compile plain functions with Numba."""

import functools
import hashlib
import threading
import types
from collections.abc import Callable
from typing import Any, Protocol

import numba
from numba.core.ccallback import CFunc
from numba.extending import register_jitable

from schuss.backends.cpu.inline_compiler import InlineCompiler
from schuss.backends.cpu.kernel_cache import TESTED_NUMBA_VERSIONS, enable_cache

JIT_OPTIONS = {
    # These flags vectorize sums and, unlike fastmath=True, keep tests for NaN and infinity working.
    "fastmath": {"reassoc", "contract", "nsz", "arcp"},
    "error_model": "numpy",
    # Kernels allocate nothing, so they need neither Numba's runtime nor its atomic reference counts.
    "_nrt": False,
    # A wrapper for C would hold a second copy of each function, and double the compile time.
    "no_cfunc_wrapper": True,
}

INLINE_OPTIONS = {"forceinline": True, **JIT_OPTIONS}
"""The options of a function that only kernels call."""

if numba.version_info.short in TESTED_NUMBA_VERSIONS:
    INLINE_OPTIONS["pipeline_class"] = InlineCompiler

MAX_KERNEL_WORK = 2e7
"""Multiplications in one call of a stochastic kernel: some hundredths of a second, since Ctrl-C waits for it."""

_inline_functions: set[Callable[..., Any]] = set()
_registration_lock = threading.RLock()


class KernelFactory[**Params, Result](Protocol):
    """Returns the kernel for a ``variant``, as `compile_kernel` defines it."""

    def __call__(self, variant: str = "", /) -> Callable[Params, Result]: ...


def register_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Let kernels call a plain function, and the plain functions that it calls. Python can still call it directly."""
    with _registration_lock:
        if function not in _inline_functions:
            _inline_functions.add(function)
            register_jitable(**INLINE_OPTIONS)(function)
            dependencies = [function.__globals__.get(name) for name in function.__code__.co_names]
            dependencies += [cell.cell_contents for cell in function.__closure__ or ()]
            for dependency in dependencies:
                if isinstance(dependency, types.FunctionType) and not hasattr(dependency, "overloaded"):
                    register_inline(dependency)
    return function


def _copy_for_variant(function: Callable[..., Any], variant: str) -> Callable[..., Any]:
    """Return a copy of ``function`` with a name, and so a symbol and a cache file, specific to ``variant``."""
    copy = types.FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    digest = hashlib.sha256(variant.encode()).hexdigest()[:16]
    copy.__qualname__ = f"{function.__name__}_{digest}"
    return copy


def compile_kernel[Function: Callable[..., Any]](
    function: Function, variant: str = "", *, cache: bool = True
) -> Function:
    """Return ``function`` as a kernel that releases the GIL. It is compiled on its first call.

    ``variant`` must identify the values that it closes over, and the argument types that it is called with.
    A kernel must not return a named tuple: Numba builds one in Python code, and crashes if Ctrl-C interrupts that.
    """
    dispatcher: Function = numba.njit(nogil=True, **JIT_OPTIONS)(_copy_for_variant(function, variant))
    if cache:
        enable_cache(dispatcher)
    return dispatcher


def compile_callback(function: Callable[..., Any], signature: Any, variant: str, *, cache: bool) -> CFunc:
    """Return ``function`` compiled for a Numba ``signature``, so that kernels can call it by its ``address``."""
    callback = CFunc(_copy_for_variant(function, variant), (signature.args, signature.return_type), {}, JIT_OPTIONS)
    if cache:
        enable_cache(callback)
    callback.compile()
    return callback


def lazy_kernel[**Params, Result](function: Callable[Params, Result]) -> KernelFactory[Params, Result]:
    """Decorate ``function`` so that ``function(variant)`` returns its kernel. Importing it then compiles nothing."""
    return functools.cache(lambda variant="": compile_kernel(function, variant))
