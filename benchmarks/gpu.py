"""The CUDA backend against JAX and PyTorch, on generated rows that are already on the device.

It requires the cuda extra, and CUDA builds of PyTorch, JAX and optax. Without a GPU it prints the reason and returns.
"""

import functools
import os
from unittest import mock

import numpy as np

import schuss
from benchmarks.harness.reporting import print_table, select_cases
from benchmarks.harness.timing import time_interleaved
from benchmarks.peers.gpu import LEARNING_RATE, add_synchronization, build_jax_adam, build_torch_adam, build_torch_lbfgs
from schuss.backends import cuda

ROW_COUNT = 8_000_000
NONZEROS_PER_ROW = 40
TOL = 1e-4
COPY_COUNT = 10
# Batch size -> epoch count.
EPOCHS = {256: 1, 4096: 4, 65536: 10}
# Case -> feature_count and batch_size.
STEPS = {
    f"step/{feature_count}/{batch_size}": (feature_count, batch_size)
    for feature_count in (256, 32, 2048)
    for batch_size in EPOCHS
}
# Case -> class_count and is_sparse.
RACES = {"auto/dense": (2, False), "auto/classes": (10, False), "auto/sparse": (2, True)}


@functools.lru_cache(maxsize=1)
def generate_data(feature_count, class_count=2, correlation=0.0, is_sparse=False):
    """Return float32 rows and their labels, on the device. Adjacent dense features have the given ``correlation``."""
    import torch

    torch.manual_seed(0)
    true_coef = torch.randn(feature_count, class_count, device="cuda")
    X = _generate_sparse_features(feature_count) if is_sparse else _generate_dense_features(feature_count, correlation)
    scores = X @ true_coef
    scores = 2 * (scores - scores.mean(0)) / scores.std(0)
    gumbel_noise = -torch.empty_like(scores).exponential_().log()
    return X, (scores + gumbel_noise).argmax(1)


def _generate_dense_features(feature_count, correlation):
    """Return normal features with an AR(1) covariance. Above 256 features, the row count shrinks in proportion."""
    import torch

    row_count = min(ROW_COUNT, ROW_COUNT * 256 // feature_count)
    X = torch.randn(row_count, feature_count, device="cuda")
    if not correlation:
        return X
    indices = torch.arange(feature_count, device="cuda")
    covariance = correlation ** (indices[:, None] - indices).abs()
    return X @ torch.linalg.cholesky(covariance).T


def _generate_sparse_features(feature_count):
    """Return a CSR tensor with `NONZEROS_PER_ROW` values per row, whose column frequencies follow Zipf's law."""
    import torch

    positions = torch.arange(NONZEROS_PER_ROW, device="cuda", dtype=torch.int32)
    exponents = (positions + torch.rand(ROW_COUNT, NONZEROS_PER_ROW, device="cuda")) / NONZEROS_PER_ROW
    indices = ((feature_count - NONZEROS_PER_ROW) ** exponents).int() + positions - 1
    indptr = torch.arange(ROW_COUNT + 1, device="cuda", dtype=torch.int32) * NONZEROS_PER_ROW
    values = torch.rand(ROW_COUNT * NONZEROS_PER_ROW, device="cuda")
    return torch.sparse_csr_tensor(indptr, indices.ravel(), values, (ROW_COUNT, feature_count))


def compute_objective(X, y, params):
    """Return the objective in float64. ``params`` has one column per output, and the intercept in its last row."""
    import torch

    params = params.double()
    chunks = [X] if X.is_sparse_csr else X.split(500_000)
    scores = torch.cat([chunk.double() @ params[:-1] for chunk in chunks]) + params[-1]
    if scores.shape[1] == 1:
        scores = torch.nn.functional.pad(scores, (1, 0))  # the negative class has score 0
    penalty = params[:-1].square().sum() / (2 * len(y))
    return float(torch.nn.functional.cross_entropy(scores, y) + penalty)


def enable_fused_kernel(call):
    """Return ``call`` with the fused kernel selected in place of the general ones."""
    return mock.patch("schuss.backends.cuda.matrix.USE_FUSED_KERNEL", True)(lambda: call())


def measure_adam_steps(feature_count, batch_size, run_count):
    """Return microseconds per Adam step. schuss's time covers its whole call; the peers omit shuffle and intercept."""
    import torch

    X, y = generate_data(feature_count)
    epochs = EPOCHS[batch_size]
    permutation = torch.randperm(len(X), device="cuda", dtype=torch.int32)
    batch_indices = permutation[: len(X) - len(X) % batch_size].view(-1, batch_size)
    options = {"optimizer": "adam", "learning_rate": LEARNING_RATE, "batch_size": batch_size, "epochs": epochs}
    torch_call, torch_step_count = build_torch_adam(X, y.float(), batch_indices, epochs)
    train = functools.partial(schuss.train, X, y, device="cuda", standardize=False, alpha=0, **options)
    calls = {
        "schuss": train,
        "fused": enable_fused_kernel(train),
        "JAX": build_jax_adam(X, y.float(), batch_indices, epochs),
        "PyTorch": torch_call,
    }
    timings = time_interleaved(calls, run_count)
    step_counts = {
        "schuss": timings["schuss"].result.history["step"][-1],
        "fused": timings["fused"].result.history["step"][-1],
        "JAX": epochs * len(batch_indices),
        "PyTorch": torch_step_count,
    }
    microseconds = {library: float(1e6 * timings[library].seconds / step_counts[library]) for library in calls}
    return {
        "Features": feature_count,
        "Batch size": batch_size,
        **{f"{library}, us": microseconds[library] for library in calls},
        "Ratio": min(microseconds["JAX"], microseconds["PyTorch"]) / microseconds["schuss"],
    }


def measure_full_pass(run_count, epochs=100):
    """Compare the bandwidth of gradient descent, including the call's setup, with that of a device copy."""
    import torch

    X, y = generate_data(256)
    destination = torch.empty_like(X)
    calls = {
        "copy": add_synchronization(lambda: [destination.copy_(X) for _ in range(COPY_COUNT)]),
        "pass": lambda: schuss.train(X, y, device="cuda", optimizer="gd", learning_rate=1.0, epochs=epochs),
    }
    calls["fused"] = enable_fused_kernel(calls["pass"])
    timings = time_interleaved(calls, run_count)
    gigabytes = X.nbytes / 1e9
    copy_bandwidth = 2 * COPY_COUNT * gigabytes / timings["copy"].seconds  # a copy reads and writes each byte
    pass_bandwidth = epochs * gigabytes / timings["pass"].seconds
    return {
        "Copy, GB/s": copy_bandwidth,
        "Pass, ms": 1e3 * timings["pass"].seconds / epochs,
        "Fused pass, ms": 1e3 * timings["fused"].seconds / epochs,
        "Pass, GB/s": pass_bandwidth,
        "Fraction": pass_bandwidth / copy_bandwidth,
    }


def measure_auto_solver(name, run_count):
    """Compare the automatic solver with PyTorch's L-BFGS on one of `RACES`. Only L-BFGS is given the minimum."""
    import torch

    class_count, is_sparse = RACES[name]
    X, y = generate_data(50_000 if is_sparse else 256, class_count, 0.9, is_sparse)

    def fit_schuss(tol=TOL):
        model = schuss.train(X, y, loss="log_loss", alpha=1 / len(y), tol=tol, standardize=False, device="cuda")
        return torch.as_tensor(np.vstack([np.atleast_2d(model.coef).T, model.intercept]), device="cuda")

    minimum = compute_objective(X, y, fit_schuss(tol=1e-8))
    output_count = class_count if class_count > 2 else 1
    peers = {
        history_size: build_torch_lbfgs(X, y, output_count, minimum * (1 + TOL), history_size)
        for history_size in (10, 100)
    }
    timings = time_interleaved({"schuss": fit_schuss} | peers, run_count)
    schuss_seconds, schuss_params = timings.pop("schuss")
    peer_seconds, peer_params = min(timings.values(), key=lambda timing: timing.seconds)
    return {
        "Problem": name,
        "schuss, s": schuss_seconds,
        "schuss gap": f"{compute_objective(X, y, schuss_params) / minimum - 1:.1e}",
        "L-BFGS, s": peer_seconds,
        "L-BFGS gap": f"{compute_objective(X, y, peer_params) / minimum - 1:.1e}",
        "Ratio": peer_seconds / schuss_seconds,
    }


def measure_streaming(run_count):
    """Compare host data that is copied to the device once with the same data streamed under a memory budget."""
    X, y = (tensor[: ROW_COUNT // 4].cpu().numpy() for tensor in generate_data(256, 2, 0.9, False))
    train = functools.partial(schuss.train, X, y, device="cuda")
    calls = {"resident": train, "streamed": functools.partial(train, memory=X.nbytes // 4)}
    timings = time_interleaved(calls, run_count)
    relative_difference = timings["streamed"].result.objective / timings["resident"].result.objective - 1
    return {
        "Copied once, s": timings["resident"].seconds,
        "Streamed, s": timings["streamed"].seconds,
        "Objective difference": f"{relative_difference:.1e}",
    }


def run_benchmark(options):
    """Print a table for each selected group of cases."""
    try:
        cuda.check_available()
    except schuss.ResourceError as error:
        print(error)
        return
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import torch

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    names = select_cases([*STEPS, "pass", *RACES, "stream"], options.only)
    print_table(measure_adam_steps(*STEPS[name], options.runs) for name in names if name in STEPS)
    print_table(measure_full_pass(options.runs) for name in names if name == "pass")
    print_table(measure_auto_solver(name, options.runs) for name in names if name in RACES)
    print_table(measure_streaming(options.runs) for name in names if name == "stream")
