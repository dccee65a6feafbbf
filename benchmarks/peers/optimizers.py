"""The first-order optimizers on the mean squared error, as a NumPy loop and as JAX's ``scan`` with optax.

``params`` holds the coefficients followed by the intercept.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

BATCH_SIZE = 64
LEARNING_RATE = 1e-3
OPTIMIZERS = ("gd", "sgd", "momentum", "nesterov", "adagrad", "rmsprop", "adam", "svrg")


def build_peer_calls(
    X: np.ndarray, y: np.ndarray, optimizer: str, epochs: int
) -> dict[str, Callable[[], tuple[Any, Any]]]:
    """Return a call for each peer, which trains and returns ``(coef, intercept)``."""
    return {"NumPy": partial(_fit_numpy, X, y, optimizer, epochs), "JAX": _build_jax_call(X, y, optimizer, epochs)}


def _fit_numpy(X: np.ndarray, y: np.ndarray, optimizer: str, epochs: int) -> tuple[Any, Any]:
    """Run ``optimizer`` from zero in a Python loop over batches."""

    def compute_gradient(params: np.ndarray, X_batch: np.ndarray, y_batch: np.ndarray) -> np.ndarray:
        derivatives = (X_batch @ params[:-1] + params[-1] - y_batch) * (2 / len(X_batch))
        return np.concatenate((derivatives @ X_batch, derivatives.sum(keepdims=True)))

    rng = np.random.default_rng(0)
    step = 0
    params, first_moment, second_moment = np.zeros((3, X.shape[1] + 1), X.dtype)
    for _ in range(epochs):
        if optimizer == "gd":
            params = params - LEARNING_RATE * compute_gradient(params, X, y)
            continue
        if optimizer == "svrg":
            snapshot = params
            full_gradient = compute_gradient(params, X, y)
        permutation = rng.permutation(len(y))
        for start in range(0, len(y), BATCH_SIZE):
            step += 1
            row_indices = permutation[start : start + BATCH_SIZE]
            X_batch = X[row_indices]
            y_batch = y[row_indices]
            gradient = compute_gradient(params, X_batch, y_batch)
            match optimizer:
                case "momentum" | "nesterov":
                    first_moment = 0.9 * first_moment + gradient
                    direction = first_moment if optimizer == "momentum" else gradient + 0.9 * first_moment
                case "adagrad":
                    second_moment = second_moment + gradient * gradient
                    direction = gradient / (np.sqrt(second_moment) + 1e-10)
                case "rmsprop":
                    second_moment = 0.99 * second_moment + 0.01 * gradient * gradient
                    direction = gradient / (np.sqrt(second_moment) + 1e-8)
                case "adam":
                    first_moment = 0.9 * first_moment + 0.1 * gradient
                    second_moment = 0.999 * second_moment + 0.001 * gradient * gradient
                    direction = first_moment / (1 - 0.9**step) / (np.sqrt(second_moment / (1 - 0.999**step)) + 1e-8)
                case "svrg":
                    direction = gradient - compute_gradient(snapshot, X_batch, y_batch) + full_gradient
                case _:
                    direction = gradient
            params = params - LEARNING_RATE * direction
    return params[:-1], params[-1]


def _build_jax_call(X: np.ndarray, y: np.ndarray, optimizer: str, epochs: int) -> Callable[[], tuple[Any, Any]]:
    """Return one compiled call for all epochs, on data already on the device. NumPy shuffles, as it is faster."""
    import jax
    import optax

    jax.config.update("jax_enable_x64", X.dtype == np.float64)
    transformations = {
        "momentum": optax.sgd(LEARNING_RATE, 0.9),
        "nesterov": optax.sgd(LEARNING_RATE, 0.9, nesterov=True),
        "adagrad": optax.adagrad(LEARNING_RATE, initial_accumulator_value=0, eps=1e-20),
        "rmsprop": optax.rmsprop(LEARNING_RATE, decay=0.99, eps_in_sqrt=False),
        "adam": optax.adam(LEARNING_RATE),
    }
    transformation = transformations.get(optimizer, optax.sgd(LEARNING_RATE))

    @jax.grad
    def compute_gradient(params: Any, X_batch: Any, y_batch: Any) -> Any:
        return ((X_batch @ params[:-1] + params[-1] - y_batch) ** 2).mean()

    def apply_gradient(gradient: Any, params: Any, state: Any) -> Any:
        updates, state = transformation.update(gradient, state)
        return (optax.apply_updates(params, updates), state), None

    @jax.jit
    def run_epochs(X: Any, y: Any, batch_indices: Any) -> Any:
        def run_epoch(carry: Any, batches: Any) -> Any:
            snapshot, _ = carry
            full_gradient = compute_gradient(snapshot, X, y)  # XLA eliminates this where it is unused

            def run_step(carry: Any, row_indices: Any) -> Any:
                params, state = carry
                X_batch = X[row_indices]
                y_batch = y[row_indices]
                gradient = compute_gradient(params, X_batch, y_batch)
                if optimizer == "svrg":
                    gradient = gradient - compute_gradient(snapshot, X_batch, y_batch) + full_gradient
                return apply_gradient(gradient, params, state)

            if optimizer == "gd":
                return apply_gradient(full_gradient, *carry)
            return jax.lax.scan(run_step, carry, batches)

        params = jax.numpy.zeros(X.shape[1] + 1, X.dtype)
        (params, _), _ = jax.lax.scan(run_epoch, (params, transformation.init(params)), batch_indices)
        return params

    device_arrays = jax.device_put((X, y))
    batch_count = 0 if optimizer == "gd" else len(y) // BATCH_SIZE

    def fit_jax() -> tuple[Any, Any]:
        rng = np.random.default_rng(0)
        permutations = [
            rng.permutation(len(y))[: batch_count * BATCH_SIZE] if batch_count else [] for _ in range(epochs)
        ]
        batch_indices = np.array(permutations, np.int32).reshape(epochs, batch_count, BATCH_SIZE)
        params = np.asarray(run_epochs(*device_arrays, batch_indices))
        return params[:-1], params[-1]

    return fit_jax
