"""A slow, reliable float64 minimizer of every `Objective`, sharing no code with schuss.

It is Newton's method with a backtracking line search. Non-smooth terms, including the L1 penalty, are smoothed by a
log barrier whose weight decreases in stages, as in an interior-point method. It factors the Hessian, which limits it
to a few thousand coefficients.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.special import expit, softmax

from benchmarks.reference.objective import LOG_LINK_LOSSES, Objective

NONSMOOTH_LOSSES = ("hinge", "epsilon_insensitive", "quantile")
PARTLY_LINEAR_LOSSES = ("squared_hinge", "modified_huber", "huber", "squared_epsilon_insensitive")
MAX_NEWTON_STEPS = 300
MAX_BACKTRACKING_STEPS = 50
ARMIJO_FRACTION = 0.1


class _Expansion(NamedTuple):
    """The value of a separable function, and its elementwise first and second derivatives."""

    value: Any
    derivative: Any
    curvature: Any


def minimize_objective(objective: Objective, tol: float = 1e-10) -> tuple[np.ndarray, np.ndarray]:
    """Return ``coef``, of shape (output_count, feature_count), and ``intercept`` at a relative gap of about ``tol``."""
    if objective.output_count > 1 and objective.loss != "log_loss":
        return _minimize_one_vs_rest(objective, tol)
    solver = _BarrierNewtonSolver(objective)
    params = best_params = solver.initialize_params()
    initial_value = best_value = objective(*solver.split_params(params))
    is_nonsmooth = objective.loss in NONSMOOTH_LOSSES or objective.alpha * objective.l1_ratio > 0
    smoothing = initial_value if is_nonsmooth else 0.0  # the allowed smoothing error, in the objective's units
    while initial_value > 0:
        with np.errstate(over="ignore", invalid="ignore", under="ignore"):
            params = solver.minimize_smoothed(params, smoothing, tol, min_value=1e-12 * initial_value)
        value = objective(*solver.split_params(params))
        if value <= best_value:
            best_params = params
            best_value = value
        if smoothing <= tol * max(best_value, 1e-9 * initial_value):
            break
        smoothing /= 10
    return solver.split_params(best_params)


def _minimize_one_vs_rest(objective: Objective, tol: float) -> tuple[np.ndarray, np.ndarray]:
    """Minimize one binary objective per class, and stack the solutions."""
    solutions = [
        minimize_objective(dataclasses.replace(objective, y=(objective.y == label) * 1), tol)
        for label in range(objective.output_count)
    ]
    coefs, intercepts = zip(*solutions, strict=True)
    return np.vstack(coefs), np.concatenate(intercepts)


def _expand_smoothed_abs(x: np.ndarray, mu: Any) -> _Expansion:
    """Expand the smoothed ``|x|``: the minimum over t of ``t - mu log(t^2 - x^2)``, up to a constant."""
    root = np.hypot(mu, x)
    t = mu + root
    return _Expansion(t - mu * np.log(t / mu), x / t, mu / t / root)


class _BarrierNewtonSolver:
    """Newton's method on ``params``, which has one column per output and the intercept, if any, in its last row."""

    def __init__(self, objective: Objective) -> None:
        X = objective.X.astype(np.float64)
        row_count = len(objective.y)
        weight = np.ones(row_count) if objective.weight is None else objective.weight
        self.objective = objective
        self.y = objective.targets
        self.normalized_weight = (weight / weight.sum())[:, None]
        self.offset = 0.0 if objective.offset is None else objective.offset[:, None]
        self.feature_count = X.shape[1]
        self.center = np.zeros(self.feature_count)
        if objective.fit_intercept and sparse.issparse(X):
            X = sparse.hstack([X, np.ones((row_count, 1))], format="csr")
        elif objective.fit_intercept:
            self.center = self.normalized_weight[:, 0] @ X
            X = np.c_[X - self.center, np.ones(row_count)]
        self.X = X
        self.l1 = objective.alpha * objective.l1_ratio
        self.l2 = objective.alpha * (1 - objective.l1_ratio)

    def initialize_params(self) -> np.ndarray:
        """Return zero coefficients, with an intercept that matches the mean target."""
        weight = self.normalized_weight
        params = np.zeros((self.X.shape[1], self.objective.output_count))
        if self.objective.fit_intercept and self.objective.loss in LOG_LINK_LOSSES:
            params[-1] = np.log(np.sum(weight * self.y) / np.sum(weight * np.exp(self.offset)))
        elif self.objective.fit_intercept:
            params[-1] = np.sum(weight * self.y, axis=0)
        return params

    def split_params(self, params: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return ``coef`` and ``intercept`` for the uncentered features."""
        coef = params[: self.feature_count].T
        intercept = params[-1] - coef @ self.center if self.objective.fit_intercept else np.zeros(len(coef))
        return coef, intercept

    def minimize_smoothed(self, params: np.ndarray, smoothing: float, tol: float, min_value: float) -> np.ndarray:
        """Take Newton steps from ``params`` on the smoothed objective until the Newton decrement is negligible.

        ``tol`` is relative to the larger of the objective and ``min_value``. Where a loss is linear, ``damping``
        replaces its zero curvature, as in the Levenberg-Marquardt method.
        """
        weight = self.normalized_weight
        damping = 1e-3 if self.objective.loss in PARTLY_LINEAR_LOSSES else 0.0
        for _ in range(MAX_NEWTON_STEPS):
            scores = self.X @ params + self.offset
            loss = self._expand_loss(scores, smoothing, damping)
            penalty = self._expand_penalty(params, smoothing)
            value = np.sum(weight * loss.value) + penalty.value
            gradient = self.X.T @ (weight * loss.derivative) + penalty.derivative
            step = -_solve_damped_system(self._compute_hessian(loss.curvature), penalty.curvature, gradient)
            decrement = -np.sum(gradient * step)
            min_decrement = max(smoothing / (10 * self.feature_count + 100), tol * max(abs(value), min_value))
            if not decrement > min_decrement:  # also true for NaN
                if damping < 1e-12:
                    break
                damping /= 1e4
                continue
            score_step = self.X @ step
            for step_size in 0.5 ** np.arange(MAX_BACKTRACKING_STEPS):
                trial_params = params + step_size * step
                trial_loss = self._expand_loss(scores + step_size * score_step, smoothing, damping)
                trial_value = np.sum(weight * trial_loss.value) + self._expand_penalty(trial_params, smoothing).value
                if trial_value < value - ARMIJO_FRACTION * step_size * decrement:
                    break
            else:
                break
            params = trial_params
            damping = min(1.0, damping / 4 / step_size)
        return params

    def _expand_penalty(self, params: np.ndarray, smoothing: float) -> _Expansion:
        """Return the smoothed penalty as a scalar, and its derivatives in the shape of ``params``."""
        coef = params[: self.feature_count]
        magnitude = _Expansion(0.0, 0.0, 0.0)
        if self.l1:
            magnitude = _expand_smoothed_abs(coef, smoothing / self.l1 / coef.size)
        derivative = np.zeros_like(params)
        derivative[: self.feature_count] = self.l1 * magnitude.derivative + self.l2 * coef
        curvature = np.zeros_like(params)
        curvature[: self.feature_count] = self.l1 * magnitude.curvature + self.l2
        return _Expansion(np.sum(self.l1 * magnitude.value + self.l2 / 2 * coef**2), derivative, curvature)

    def _expand_loss(self, scores: np.ndarray, smoothing: float, damping: float) -> _Expansion:
        """Expand each row's loss at ``scores``. For the softmax loss, ``curvature`` holds the class probabilities."""
        objective = self.objective
        y = self.y
        if objective.loss in NONSMOOTH_LOSSES:
            return self._expand_smoothed_loss(scores, smoothing / len(y) / self.normalized_weight)
        value = objective.compute_losses(scores)
        if objective.loss in PARTLY_LINEAR_LOSSES:
            return _Expansion(value, *self._differentiate_partly_linear_loss(scores, damping))
        if objective.loss in LOG_LINK_LOSSES:
            power = {"poisson": 1, "gamma": 2, "tweedie": objective.power}[objective.loss]
            mean_term = np.exp((2 - power) * scores)
            cross_term = y * np.exp((1 - power) * scores)
            return _Expansion(value, mean_term - cross_term, (2 - power) * mean_term + (power - 1) * cross_term)
        if objective.loss == "log_loss" and objective.output_count > 1:
            probabilities = softmax(scores, axis=1)
            return _Expansion(value, probabilities - (y > 0), probabilities)
        if objective.loss == "log_loss":
            return _Expansion(value, -y * expit(-y * scores), expit(scores) * expit(-scores))
        curvature = {"mse": 2.0, "squared_error": 1.0}[objective.loss]
        return _Expansion(value, curvature * (scores - y), np.full_like(scores, curvature))

    def _differentiate_partly_linear_loss(self, scores: np.ndarray, damping: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the derivative and the damped curvature, which decays with the distance from the quadratic region."""
        y = self.y
        epsilon = self.objective.epsilon
        slack = 1 - y * scores
        residual = scores - y
        match self.objective.loss:
            case "huber":
                derivative = np.clip(residual, -epsilon, epsilon)
                distance = (abs(residual) - epsilon) / epsilon
            case "squared_epsilon_insensitive":
                derivative = 2 * (residual - np.clip(residual, -epsilon, epsilon))
                distance = 1 - abs(residual) / epsilon
            case "squared_hinge":
                derivative = -2 * y * np.maximum(slack, 0)
                distance = -slack
            case "modified_huber":
                derivative = -2 * y * np.clip(slack, 0, 2)
                distance = abs(slack - 1) - 1
        quadratic_curvature = 1.0 if self.objective.loss == "huber" else 2.0
        return derivative, quadratic_curvature * np.where(distance <= 0, 1, damping / (1 + abs(distance)))

    def _expand_smoothed_loss(self, scores: np.ndarray, mu: np.ndarray) -> _Expansion:
        """Write a piecewise linear loss as absolute values plus a linear term, and smooth the absolute values."""
        objective = self.objective
        residual = scores - self.y
        if objective.loss == "epsilon_insensitive":
            left = _expand_smoothed_abs(residual + objective.epsilon, mu)
            right = _expand_smoothed_abs(residual - objective.epsilon, mu)
            return _Expansion(
                (left.value + right.value) / 2 - objective.epsilon,
                (left.derivative + right.derivative) / 2,
                (left.curvature + right.curvature) / 2,
            )
        magnitude = _expand_smoothed_abs(residual, mu)
        linear_coef = -self.y if objective.loss == "hinge" else 1 - 2 * objective.quantile
        return _Expansion(
            (magnitude.value + linear_coef * residual) / 2,
            (magnitude.derivative + linear_coef) / 2,
            magnitude.curvature / 2,
        )

    def _compute_hessian(self, curvature: np.ndarray) -> np.ndarray:
        """Return the Hessian of the mean loss, with one block per pair of outputs."""
        outputs = range(self.objective.output_count)
        if len(outputs) == 1:
            return self._compute_gram(curvature)
        grams = {(k, j): self._compute_gram(curvature[:, [k]] * curvature[:, [j]]) for k in outputs for j in range(k)}
        grams |= {(j, k): gram for (k, j), gram in grams.items()}
        # Summing p_k p_j over j != k gives p_k (1 - p_k) without cancellation.
        diagonal_blocks = [sum(grams[k, j] for j in outputs if j != k) for k in outputs]
        return np.block([[diagonal_blocks[k] if j == k else -grams[k, j] for j in outputs] for k in outputs])

    def _compute_gram(self, curvature: np.ndarray) -> np.ndarray:
        """Return the dense Gram matrix of ``X``, weighted by ``curvature`` of shape (row_count, 1)."""
        row_scales = np.sqrt(self.normalized_weight * curvature)
        if sparse.issparse(self.X):
            scaled_rows = sparse.diags(row_scales[:, 0]) @ self.X
            return (scaled_rows.T @ scaled_rows).toarray()
        scaled_rows = self.X * row_scales
        return scaled_rows.T @ scaled_rows


def _solve_damped_system(hessian: np.ndarray, penalty_curvature: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Solve ``(hessian + diag(penalty_curvature)) x = gradient``, with the smallest damping that Cholesky accepts.

    ``penalty_curvature``, ``gradient`` and the result have one column per output. Overwrites the Hessian's diagonal.
    """
    diagonal = hessian.diagonal() + penalty_curvature.T.ravel()
    diagonal[diagonal <= 0] = 1.0
    for damping in 10.0 ** np.arange(-14, 3, 2):
        np.fill_diagonal(hessian, diagonal * (1 + damping))
        try:
            factor = linalg.cho_factor(hessian.T, check_finite=False)
        except linalg.LinAlgError:
            continue
        solution = linalg.cho_solve(factor, gradient.T.ravel(), check_finite=False)
        return solution.reshape(gradient.T.shape).T
    raise ArithmeticError("The Cholesky factorization failed at every damping: the Hessian is not finite.")
