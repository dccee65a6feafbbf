"""A Numba compiler for the functions that kernels inline, which produces no machine code of their own.

Numba vectorizes and emits each function that a kernel calls, and then does both again for the kernel with that function
inlined. Leaving both to the kernel saves a quarter of the compile time. Like `kernel_cache.py`, this overrides private
parts of Numba, and is used only on `TESTED_NUMBA_VERSIONS`.
"""

from typing import Any

import llvmlite.binding as llvm
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _LinkOnlyLibrary(JITCodeLibrary):  # type: ignore[misc]
    """Holds a function's simplified IR for its callers to link."""

    def _optimize_final_module(self) -> None:
        """Skip the module passes. Each function has had its own, and a kernel runs these on all that it links."""

    def _finalize_final_module(self) -> None:
        """Keep the IR for linking, and load only the variables in which Numba stores each function's environment."""
        self._finalized = True
        module = self._get_module_for_linking()
        names = [variable.name for variable in module.global_variables if "NumbaEnv" in variable.name]
        self._final_module = llvm.parse_assembly("\n".join(f'@"{name}" = common global ptr null' for name in names))
        super()._finalize_final_module()


class InlineCompiler(Compiler):  # type: ignore[misc]
    """The ``pipeline_class`` of a function that only compiled code calls."""

    def compile_extra(self, func: Any) -> Any:
        self.state.library = _LinkOnlyLibrary(self.state.targetctx.codegen(), func.__qualname__)
        return super().compile_extra(func)
