"""The CUDA backend without a GPU: each kernel that a fit launches is compiled for sm_90, and run by a simulator.

The simulator checks indexing, barriers and results. It cannot show data races, or errors in the machine code.
"""

import functools
import importlib.util
import sys

import numpy as np
import pytest
from comparisons import assert_same_optimum, assert_same_trajectory, generate_problem

import schuss
from schuss.backends import cuda
from schuss.solvers.newton.subsampled_hessian import SubsampledHessian

for module_name in ("numba_cuda_mlir", "greenlet"):
    pytest.importorskip(module_name, reason="the dependency group cuda-tests is not installed")

pytestmark = [
    pytest.mark.skipif(importlib.util.find_spec("cupy") is not None, reason="the simulator replaces CuPy"),
    pytest.mark.filterwarnings("ignore:overflow encountered in scalar multiply"),  # the shuffle wraps on purpose
]

ELF_MAGIC = b"\x7fELF"


@functools.cache
def compile_kernel(kernel, signature):
    return kernel.compile_entry(signature).partition(b"\n")[2]


@pytest.fixture(autouse=True)
def launched_names(monkeypatch):
    """Route launches to the simulator, and collect the names of the kernels."""
    import simulated_cupy
    import simulated_grid
    from numba_cuda_mlir.descriptor import mlir_target

    mlir_target.ensure_initialized()  # it would otherwise look for CuPy's array type
    for name, module in simulated_cupy.create_modules().items():
        monkeypatch.setitem(sys.modules, name, module)
    from schuss.backends.cuda import launching

    names = set()

    def launch(kernel, thread_count, *arguments):
        assert compile_kernel(kernel, launching.types.void(*map(launching.infer_type, arguments)))[:4] == ELF_MAGIC
        names.add(kernel.function.__name__)
        block_count = min(max(1, -(-thread_count // launching.BLOCK_SIZE)), simulated_cupy.MULTIPROCESSOR_COUNT)
        simulated_grid.launch(kernel.function, block_count, launching.BLOCK_SIZE, arguments)

    monkeypatch.setattr(launching.Kernel, "__call__", launch)
    monkeypatch.setattr(cuda, "check_available", lambda: None)
    return names


@pytest.mark.parametrize("kernel_name", ["run_steps", "run_fused_steps"])
def test_dense_adamw_matches_cpu(launched_names, monkeypatch, kernel_name):
    monkeypatch.setattr("schuss.backends.cuda.matrix.USE_FUSED_KERNEL", kernel_name == "run_fused_steps")
    X, y = generate_problem("log_loss", row_count=70, width=3, dtype=np.float32)
    options = {"optimizer": schuss.AdamW(weight_decay=0.5), "warmup_steps": 3, "alpha": 0.01, "l1_ratio": 0.5}
    max_norm = 0.1 if kernel_name == "run_steps" else None  # the fused kernel does not clip
    assert_same_trajectory(X + np.float32(1e5), y, batch_size=40, epochs=2, max_gradient_norm=max_norm, **options)
    assert {kernel_name, "fill_corrections", "scramble_indices", "sum_loss"} <= launched_names


def test_sparse_multinomial_svrg_matches_cpu(launched_names):
    X, y = generate_problem("log_loss", row_count=20, width=4, sparse=True, class_count=3)
    weight = np.arange(len(y)) % 4 / 3
    assert_same_trajectory(X, y, loss="log_loss", optimizer="svrg", batch_size=8, epochs=1, weight=weight, average=2)
    assert {"run_steps", "compute_scores", "accumulate_rows", "gather_columns"} <= launched_names


@pytest.mark.parametrize("options", [{}, {"alpha": 0.01, "l1_ratio": 1}])
def test_conjugate_gradients_on_device_find_cpu_optimum(monkeypatch, options):
    monkeypatch.setattr(SubsampledHessian, "forms_full_hessian", lambda *_: False)
    monkeypatch.setattr(SubsampledHessian, "_select_working_set", lambda *_: None)
    assert_same_optimum(*generate_problem("mse", row_count=30, width=3), tol=1e-4, **options)


def test_preconditioner_inverts_free_submatrices():
    import cupy

    from schuss.backends.cuda.preconditioner import DevicePreconditioner

    rng = np.random.default_rng(0)
    roots = rng.normal(size=(2, 9, 3)) * [1e-3, 1, 1e3]
    matrices = roots.transpose(0, 2, 1) @ roots
    indices = np.array([0, 2, 3])
    free_mask = np.array([[True] * 4, [True, True, False, True]])
    vector, diagonal = rng.random((2, 2, 4))
    expected = vector / diagonal
    expected[0, indices] = np.linalg.solve(matrices[0], vector[0, indices])
    expected[1, [0, 3]] = np.linalg.solve(matrices[1, ::2, ::2], vector[1, [0, 3]])
    preconditioner = DevicePreconditioner(matrices, indices, free_mask, 1e-12)
    np.testing.assert_allclose(preconditioner.solve(cupy.asarray(vector), cupy.asarray(diagonal)).get(), expected)


def test_damaged_cache_entry_is_recompiled(monkeypatch, tmp_path):
    from schuss.backends.cuda import launching, pass_kernels

    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path))
    arguments = (1, 2, 3, 4), 8, 256, sys.modules["cupy"].zeros(256, np.uint32)
    signature = launching.types.void(*map(launching.infer_type, arguments))
    pass_kernels.scramble_indices.read_cached_entry(signature)
    (path,) = tmp_path.iterdir()
    size = path.stat().st_size
    path.write_bytes(path.read_bytes()[: size // 2])
    assert len(pass_kernels.scramble_indices.read_cached_entry(signature)) > size * 0.9
    assert path.stat().st_size > size * 0.9


class UncompilableLoss(schuss.Loss):
    def value(self, score, target):
        return float(np.polyval([1, 0, 0], score - target))

    def slope(self, score, target):
        return float(np.polyval([2, 0], score - target))


def test_uncompilable_user_loss_is_named():
    with pytest.raises(schuss.OptionError, match="Cannot compile UncompilableLoss for the GPU"):
        schuss.train(*generate_problem(row_count=10, width=3), loss=UncompilableLoss(), device="cuda")
