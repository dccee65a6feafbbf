"""The on-disk cache of compiled CPU kernels, and the only module that overrides private parts of Numba's cache.

Each entry is one checksummed file, named by a digest of everything that its machine code depends on. On a version of
Numba for which the overrides are untested, kernels use Numba's own ``cache=True`` instead.
"""

import contextlib
import functools
import hashlib
import pickle
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numba
from numba.core.caching import FunctionCache

from schuss.backends import cache_files
from schuss.backends.cache_files import read_cache_entry, write_cache_entry

TESTED_NUMBA_VERSIONS = {(0, 68)}
"""The (major, minor) versions whose private interface `KernelCache` matches."""


@functools.cache
def _register_runtime_symbols() -> None:
    """Let loaded code find Numba's C runtime. Initializing it in full would compile code that only a compiler needs."""
    from numba.core.runtime import _nrt_python

    for name, address in _nrt_python.c_helpers.items():
        llvm.add_symbol(name if name.startswith("_") else f"NRT_{name}", address)


class KernelCache(FunctionCache):  # type: ignore[misc]
    """Numba's cache without its index file, which Numba reads unchecked and writes without a lock.

    It loads machine code without first importing the whole compiler and SciPy.
    """

    def _get_entry_path(self, signature: Any, codegen: Any) -> Path:
        # The base name holds the Python version and the variant, which identifies all that the kernel closes over.
        processor = codegen.magic_tuple()
        source_digest = cache_files.compute_source_digest()
        key = f"{signature} {processor} {numba.__version__} {llvmlite.__version__} {source_digest}"
        return Path(self.cache_path, f"{self._impl.filename_base}.{hashlib.sha256(key.encode()).hexdigest()[:24]}.nbc")

    def load_overload(self, signature: Any, context: Any) -> Any:
        payload = read_cache_entry(self._get_entry_path(signature, context.codegen()))
        if payload is None:
            return None
        _register_runtime_symbols()
        saved_signature, reduced_result = pickle.loads(payload)
        # Two named tuple classes of one name print alike, so the file name does not determine the types.
        return self._impl.rebuild(context, reduced_result) if saved_signature == signature else None

    def save_overload(self, signature: Any, result: Any) -> None:
        from numba.core.serialize import dumps

        if not self._impl.check_cachable(result):
            return
        # Numba adds the bitcode, for callers to inline, and parsing it is half of a load. No kernel is called by
        # another, so the names that it defines are enough.
        names = [function.name for function in result.library.get_defined_functions()]
        result.library._shared_module = llvm.parse_assembly("\n".join(f'@"{name}" = global i8 0' for name in names))
        payload = dumps((signature, self._impl.reduce(result)))
        write_cache_entry(self._get_entry_path(signature, result.codegen), payload)


def enable_cache(compiled: Any) -> None:
    """Cache the machine code of a dispatcher or a C callback, unless no cache directory is writable."""
    with contextlib.suppress(RuntimeError):
        if numba.version_info.short in TESTED_NUMBA_VERSIONS:
            compiled._cache = KernelCache(compiled.__wrapped__)
            # Kernels take no other package's types, so loading one need not import every extension of Numba.
            compiled._compilation_chain_init_hook = lambda: None
        else:
            # Numba watches only the file that defines a kernel, but names the cache files after the function.
            compiled.__wrapped__.__qualname__ += f"_{cache_files.compute_source_digest()[:16]}"
            compiled.enable_caching()  # what cache=True calls
