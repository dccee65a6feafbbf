"""A ReLU network with a softmax output, trained by Adam: as JAX's ``scan`` with optax, and by scikit-learn."""

import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

LEARNING_RATE = 1e-3


def build_jax_call(
    X: np.ndarray, y: np.ndarray, layer_sizes: Sequence[int], batch_size: int, epoch_count: int
) -> Callable[[], float]:
    """Return a call that runs one compiled ``scan`` for each epoch, and returns the last epoch's mean loss.

    The rows are already on the device, and NumPy shuffles their indices, as it is faster. The last partial batch is
    dropped, since ``scan`` requires equal shapes.
    """
    import jax
    import optax

    transformation = optax.adam(LEARNING_RATE)

    def compute_loss(layers: Any, X_batch: Any, y_batch: Any) -> Any:
        values = X_batch
        for weights, biases in layers[:-1]:
            values = jax.nn.relu(values @ weights + biases)
        scores = values @ layers[-1][0] + layers[-1][1]
        return optax.softmax_cross_entropy_with_integer_labels(scores, y_batch).mean()

    @jax.jit
    def run_epoch(carry: Any, X: Any, y: Any, batches: Any) -> Any:
        def run_step(carry: Any, row_indices: Any) -> Any:
            layers, state = carry
            loss, gradient = jax.value_and_grad(compute_loss)(layers, X[row_indices], y[row_indices])
            updates, state = transformation.update(gradient, state)
            return (optax.apply_updates(layers, updates), state), loss

        return jax.lax.scan(run_step, carry, batches)

    rng = np.random.default_rng(0)
    initial_layers = [
        (rng.standard_normal((input_count, size), np.float32) / input_count**0.5, np.zeros(size, np.float32))
        for input_count, size in itertools.pairwise(layer_sizes)
    ]
    initial_carry = jax.device_put((initial_layers, transformation.init(initial_layers)))
    device_rows = jax.device_put((X, y.astype(np.int32)))
    used_count = len(y) - len(y) % batch_size

    def train_network() -> float:
        carry = initial_carry
        for _ in range(epoch_count):
            batches = rng.permutation(len(y))[:used_count].astype(np.int32).reshape(-1, batch_size)
            carry, losses = run_epoch(carry, *device_rows, batches)
        return float(np.mean(np.asarray(losses)))

    return train_network


def fit_sklearn_epochs(
    X: np.ndarray, y: np.ndarray, layer_sizes: Sequence[int], batch_size: int, epoch_count: int
) -> float:
    """Train ``MLPClassifier`` for exactly ``epoch_count`` epochs, and return the last one's mean loss."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.neural_network import MLPClassifier

    classifier = MLPClassifier(
        layer_sizes[1:-1],
        alpha=0,
        batch_size=batch_size,
        learning_rate_init=LEARNING_RATE,
        max_iter=epoch_count,
        n_iter_no_change=epoch_count,
        random_state=0,
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return float(classifier.fit(X, y).loss_)
