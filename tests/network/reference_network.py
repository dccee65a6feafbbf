"""A multilayer perceptron and its optimizers in plain NumPy, written from the textbook, and generated data."""

import itertools

import numpy as np
import pandas as pd
from scipy.special import log_softmax


def draw_layers(sizes, seed=0):
    rng = np.random.default_rng(seed)
    return [
        (rng.normal(size=(input_count, size)) / input_count**0.5, rng.normal(size=size) / 10)
        for input_count, size in itertools.pairwise(sizes)
    ]


def flatten_layers(layers):
    return np.concatenate([array.ravel() for layer in layers for array in layer])


def unflatten_layers(vector, template):
    arrays = [array for layer in template for array in layer]
    chunks = np.split(vector, np.cumsum([array.size for array in arrays])[:-1])
    reshaped = [chunk.reshape(array.shape) for chunk, array in zip(chunks, arrays, strict=True)]
    return list(zip(reshaped[::2], reshaped[1::2], strict=True))


def compute_activations(layers, X, activation):
    """Return the inputs of each layer, and then the scores."""
    values = [X]
    for weights, biases in layers[:-1]:
        sums = values[-1] @ weights + biases
        values.append(np.tanh(sums) if activation == "tanh" else np.maximum(sums, 0))
    return [*values, values[-1] @ layers[-1][0] + layers[-1][1]]


def compute_softmax_gradient(layers, X, y, activation):
    """Return the gradient of the mean cross-entropy as a vector."""
    *inputs, scores = compute_activations(layers, X, activation)
    deltas = (np.exp(log_softmax(scores, axis=1)) - np.eye(scores.shape[1])[y]) / len(y)
    gradients = []
    for (weights, _), values in zip(layers[::-1], inputs[::-1], strict=True):
        gradients.insert(0, (values.T @ deltas, deltas.sum(axis=0)))
        deltas = (deltas @ weights.T) * (1 - values**2 if activation == "tanh" else values > 0)
    return flatten_layers(gradients)


def train_layers(layers, X, y, optimizer, *, rate, batch_size, epochs, activation="relu", **options):
    """Return the parameter vector after ``epochs`` in row order. Biases are neither penalized nor decayed."""
    params = flatten_layers(layers)
    is_weight = flatten_layers([(np.ones_like(weights), np.zeros_like(biases)) for weights, biases in layers])
    first_moment = second_moment = 0
    for step, start in enumerate(list(range(0, len(y), batch_size)) * epochs, 1):
        rows = slice(start, start + batch_size)
        gradient = compute_softmax_gradient(unflatten_layers(params, layers), X[rows], y[rows], activation)
        gradient *= min(1, options.get("max_gradient_norm", np.inf) / np.linalg.norm(gradient))
        direction = gradient = gradient + options.get("alpha", 0) * is_weight * params
        if optimizer == "momentum":
            direction = first_moment = 0.9 * first_moment + gradient
        elif optimizer in ("adam", "adamw"):
            first_moment = 0.9 * first_moment + 0.1 * gradient
            second_moment = 0.999 * second_moment + 0.001 * gradient**2
            direction = first_moment / (1 - 0.9**step) / (np.sqrt(second_moment / (1 - 0.999**step)) + 1e-8)
        step_rate = rate * min(1, step / options.get("warmup_steps", 1))
        params = params - step_rate * (direction + options.get("weight_decay", 0) * is_weight * params)
    return params


def generate_table(row_count, seed=0):
    """Return rows whose ``y`` depends on a curve, a product, a category, a flag and whether a number is missing."""
    rng = np.random.default_rng(seed)
    a, b, c = rng.normal(size=(3, row_count))
    color = rng.choice(["red", "green", "blue"], row_count)
    is_new = rng.random(row_count) < 0.5
    is_missing = rng.random(row_count) < 0.1
    y = np.sin(2 * a) + np.where(color == "red", b, -b) + is_new + is_missing + rng.normal(size=row_count) / 10
    columns = {"a": a * 1e4 + 1e6, "b": b, "c": np.where(is_missing, np.nan, c), "color": color, "is_new": is_new}
    return pd.DataFrame(columns | {"y": y})
