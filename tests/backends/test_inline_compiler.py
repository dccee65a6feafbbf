"""A function that kernels inline gets no machine code of its own, and behaves as it does in Python."""

import llvmlite.binding as llvm
import numpy as np
import pytest

from schuss.backends.cpu.compilation import compile_kernel, register_inline


def test_only_the_kernel_is_compiled_to_machine_code(monkeypatch):
    @register_inline
    def invert_positive(value):
        if value <= 0:
            raise ValueError("value must be positive")
        return 1 / value

    def sum_inverses(values):
        total = 0.0
        for value in values:
            total += invert_positive(value)
        return total

    loaded_names = []
    add_module = llvm.ExecutionEngine.add_module

    def record_module(engine, module):
        loaded_names.extend(function.name for function in module.functions if not function.is_declaration)
        add_module(engine, module)

    monkeypatch.setattr(llvm.ExecutionEngine, "add_module", record_module)
    kernel = compile_kernel(sum_inverses, cache=False)
    assert kernel(np.array([1.0, 2.0, 4.0])) == 1.75
    assert any("sum_inverses" in name for name in loaded_names)
    assert not any("invert_positive" in name for name in loaded_names)
    with pytest.raises(ValueError, match="value must be positive"):
        kernel(np.array([1.0, -1.0]))
