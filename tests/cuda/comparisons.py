"""Generated problems, and assertions that compare a fit on the GPU with the same fit on the CPU."""

import numpy as np
import scipy.sparse
from scipy.special import expit

import schuss
from schuss.formulas.losses import Loss


def generate_problem(loss="mse", row_count=300, width=20, dtype=np.float64, sparse=False, class_count=2):
    """Return generated rows, whose columns differ in mean and scale, and a target in the domain of ``loss``."""
    rng = np.random.default_rng(width)
    X = (rng.normal(size=(row_count, width)) + rng.normal(size=width)) * rng.uniform(0.5, 2, width)
    if sparse:
        X[:, 1:] *= rng.random((row_count, width - 1)) < 0.3 * rng.random(width - 1) ** 2
    scores = (X - X.mean(axis=0)) @ rng.normal(size=(width, class_count)) / np.sqrt(X.var(axis=0).sum())
    scores += rng.normal(size=scores.shape)
    link = Loss.registry[loss].link
    regression_targets = {"identity": scores[:, 0], "log": np.exp(scores[:, 0] / 2), "proportion": expit(scores[:, 0])}
    y = regression_targets.get(link, scores.argmax(axis=1))
    return scipy.sparse.csr_array(X.astype(dtype)) if sparse else X.astype(dtype), y


def assert_same_trajectory(X, y, **options):
    # A fixed alpha, since each device estimates the default with its own solver, to about three digits.
    options = {"alpha": 1 / len(y), "learning_rate": 0.1 / X.shape[1] ** 0.8, "batch_size": 32, "epochs": 3} | options
    gpu, cpu = (schuss.train(X, y, device=device, **options) for device in ("cuda", "cpu"))
    tolerance = 1e-4 if X.dtype == np.float32 else 1e-9
    assert_same_model(gpu, cpu, tolerance)
    np.testing.assert_allclose(gpu.history["loss"], cpu.history["loss"], rtol=tolerance)


def assert_same_model(gpu, cpu, tolerance=1e-9):
    actual, expected = (np.append(model.coef, model.intercept) for model in (gpu, cpu))
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max() > 0


def assert_same_optimum(X, y, memory=None, **options):
    gpu = schuss.train(X, y, device="cuda", memory=memory, **options)
    cpu = schuss.train(X, y, **options | {"tol": 1e-6})
    assert gpu.converged
    assert -1e-6 <= gpu.objective / cpu.objective - 1 <= 1e-4
