"""The first-order optimizers in plain NumPy, as their papers state them, and generated data to run them on."""

import numpy as np
from scipy.special import expit, softmax

from benchmarks.reference.oracle import minimize_objective
from benchmarks.reference.standardization import build_standardized_objective

OPTIMIZERS = ("gd", "sgd", "momentum", "nesterov", "adagrad", "rmsprop", "adam", "svrg")


def generate_data(loss="mse", row_count=90, feature_count=5, class_count=2, density=1.0, seed=0):
    """Return ``X``, whose features differ in scale and are not centered, and a noisy ``y`` that suits ``loss``."""
    rng = np.random.default_rng(seed)
    X = rng.normal(0.3, 1, (row_count, feature_count)) * np.linspace(0.5, 1.5, feature_count)
    X *= rng.random(X.shape) < density
    scores = X @ rng.normal(size=(feature_count, class_count)) / np.sqrt(feature_count * density)
    if loss == "log_loss":
        return X, (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)
    if loss == "poisson":
        return X, rng.poisson(np.exp(scores[:, 0] / 2)).astype(float)
    return X, 3 + 2 * scores[:, 0] + rng.normal(size=row_count)


def compute_relative_gap(model, X, y, **options):
    """Return the model's relative optimality gap, against the minimum that the reference solver finds."""
    reference = build_standardized_objective(X, y, options)
    minimum = reference.objective(*minimize_objective(reference.objective))
    return reference.compute_value(model.coef, model.intercept) / minimum - 1


def run_optimizer(compute_gradient, initial, row_count, optimizer, schedule, batch_size, epoch_count, orders=None):
    """Return every iterate. ``compute_gradient(w, rows)`` gives a batch's gradient, and ``schedule(step)`` the rate.

    As in the papers, ``w`` is the iterate, ``g`` the step direction, and ``m`` and ``v`` the first and second moments.
    """
    w = initial
    m = v = 0.0
    iterates = []
    all_rows = np.arange(row_count)
    batch_size = row_count if optimizer == "gd" else batch_size
    for epoch in range(epoch_count):
        order = all_rows if orders is None else orders[epoch]
        snapshot = w
        full_gradient = compute_gradient(snapshot, all_rows)
        for start in range(0, row_count, batch_size):
            batch = order[start : start + batch_size]
            step = len(iterates)
            g = compute_gradient(w, batch)
            match optimizer:
                case "svrg":
                    g = g - compute_gradient(snapshot, batch) + full_gradient
                case "momentum":
                    g = m = 0.9 * m + g
                case "nesterov":
                    m = 0.9 * m + g
                    g = g + 0.9 * m
                case "adagrad":
                    v = v + g * g
                    g = g / (np.sqrt(v) + 1e-10)
                case "rmsprop":
                    v = 0.99 * v + 0.01 * g * g
                    g = g / (np.sqrt(v) + 1e-8)
                case "adam":
                    m = 0.9 * m + 0.1 * g
                    v = 0.999 * v + 0.001 * g * g
                    g = m / (1 - 0.9 ** (step + 1)) / (np.sqrt(v / (1 - 0.999 ** (step + 1))) + 1e-8)
            w = w - schedule(step) * g
            iterates.append(w)
    return np.array(iterates)


def make_gradient_function(objective):
    """Return the batch gradient of a reference `Objective`, for parameters of shape (outputs, features + 1)."""
    X = np.c_[objective.X, np.ones(len(objective.y))]
    y = objective.targets
    weight = objective.weight / objective.weight.mean()

    def compute_gradient(w, rows):
        scores = X[rows] @ w.T + objective.offset[rows, None]
        match objective.loss:
            case "mse":
                derivative = 2 * (scores - y[rows])
            case "poisson":
                derivative = np.exp(scores) - y[rows]
            case "log_loss":
                derivative = (softmax(scores, axis=1) if len(w) > 1 else expit(scores)) - (y[rows] > 0)
            case "squared_hinge":
                derivative = -2 * y[rows] * np.maximum(1 - y[rows] * scores, 0)
        gradient = (weight[rows, None] * derivative).T @ X[rows] / len(rows)
        gradient[:, :-1] += objective.alpha * w[:, :-1]
        gradient[:, -1] *= objective.fit_intercept
        return gradient

    return compute_gradient


def train_linear_model(X, y, optimizer, schedule, batch_size, epoch_count, orders=None, **options):
    """Return every iterate in user units, each of shape (outputs, features + 1), with the intercept last."""
    objective, center, scale, target_center, target_scale = build_standardized_objective(X, y, options)
    initial = np.zeros((objective.output_count, X.shape[1] + 1))
    compute_gradient = make_gradient_function(objective)
    iterates = run_optimizer(compute_gradient, initial, len(y), optimizer, schedule, batch_size, epoch_count, orders)
    coef = iterates[..., :-1] * target_scale / scale
    return np.dstack([coef, iterates[..., -1] * target_scale + target_center - coef @ center])


def stack_parameters(model):
    """Return a model's coefficients and intercept in the layout of `train_linear_model`."""
    return np.c_[np.atleast_2d(model.coef), np.atleast_1d(model.intercept)]
