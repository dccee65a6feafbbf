"""The objective in float64 NumPy, sharing no code with schuss. It evaluates the result of every implementation."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import logsumexp, xlogy

MARGIN_LOSSES = ("log_loss", "hinge", "squared_hinge", "modified_huber")
RESIDUAL_LOSSES = ("mse", "squared_error", "huber", "epsilon_insensitive", "squared_epsilon_insensitive", "quantile")
LOG_LINK_LOSSES = ("poisson", "gamma", "tweedie")


@dataclass(frozen=True, eq=False)
class Objective:
    """The weighted mean loss plus the elastic-net penalty, on ``X`` without scaling. Class labels in ``y`` start at 0.

    Call it with ``(coef, intercept)``. With three or more classes ``coef`` has one row per class, and losses other
    than ``log_loss`` are summed over the one-vs-rest problems.
    """

    X: Any
    y: np.ndarray
    loss: str = "log_loss"
    alpha: float = 0.0
    l1_ratio: float = 0.0
    fit_intercept: bool = True
    weight: np.ndarray | None = None
    offset: np.ndarray | None = None
    epsilon: float = 0.1
    quantile: float = 0.5
    power: float = 1.5

    def __call__(self, coef: Any, intercept: Any) -> float:
        coef = np.asarray(coef, np.float64).reshape(self.output_count, -1)
        penalty = self.l1_ratio * np.abs(coef).sum() + (1 - self.l1_ratio) / 2 * np.square(coef).sum()
        scores = self.X @ coef.T + np.asarray(intercept, np.float64)
        if self.offset is not None:
            scores += self.offset[:, None]
        mean_loss = np.average(self.compute_losses(scores).sum(axis=1), weights=self.weight)
        return float(mean_loss + self.alpha * penalty)

    @property
    def output_count(self) -> int:
        """The number of scores per row."""
        return int(self.y.max()) + 1 if self.loss in MARGIN_LOSSES and self.y.max() > 1 else 1

    @property
    def targets(self) -> np.ndarray:
        """The target of each score, of shape (row_count, output_count). It is -1 or 1 for classification."""
        if self.loss not in MARGIN_LOSSES:
            return self.y[:, None]
        positive_classes = np.arange(self.output_count) if self.output_count > 1 else 1
        return np.where(self.y[:, None] == positive_classes, 1.0, -1.0)

    def compute_losses(self, scores: np.ndarray) -> np.ndarray:
        """Return the loss terms for ``scores`` of shape (row_count, output_count). A row's loss is their sum."""
        y = self.targets
        slack = 1 - y * scores
        residual = y - scores
        match self.loss:
            case "log_loss" if self.output_count > 1:
                return logsumexp(scores - scores[y > 0][:, None], axis=1, keepdims=True)
            case "log_loss":
                return np.logaddexp(0, -y * scores)
            case "hinge":
                return np.maximum(slack, 0)
            case "squared_hinge":
                return np.maximum(slack, 0) ** 2
            case "modified_huber":
                return np.where(slack < 2, np.maximum(slack, 0) ** 2, 4 * (slack - 1))
            case "mse":
                return residual**2
            case "squared_error":
                return residual**2 / 2
            case "huber":
                clipped = np.minimum(abs(residual), self.epsilon)
                return clipped * (abs(residual) - clipped / 2)
            case "epsilon_insensitive":
                return np.maximum(abs(residual) - self.epsilon, 0)
            case "squared_epsilon_insensitive":
                return np.maximum(abs(residual) - self.epsilon, 0) ** 2
            case "quantile":
                return np.maximum(self.quantile * residual, (self.quantile - 1) * residual)
            case "poisson":
                return xlogy(y, y) - y * scores - y + np.exp(scores)
            case "gamma":
                return scores - np.log(y) + y * np.exp(-scores) - 1
            case "tweedie":
                power = self.power
                mean_term = np.exp((2 - power) * scores) / (2 - power)
                cross_term = y * np.exp((1 - power) * scores) / (1 - power)
                return mean_term - cross_term + y ** (2 - power) / ((1 - power) * (2 - power))
        raise ValueError(f"Unknown loss {self.loss!r}")


def get_coefficients(model: Any) -> tuple[Any, Any]:
    """Return ``(coef, intercept)``, the arguments of an `Objective`, from a schuss model or a peer's estimator."""
    if not hasattr(model, "coef_"):
        return model.coef, model.intercept
    return model.coef_, np.ravel(model.intercept_)
