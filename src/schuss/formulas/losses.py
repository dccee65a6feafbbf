"""The built-in losses. Each has a value and two derivatives with respect to the score, and is 0 at a perfect fit.

A classification loss sees a target of -1 or +1. A non-smooth loss is a `KinkedLoss`, built from `ramp`.
"""

import math
from dataclasses import dataclass

from schuss.errors import OptionError, format_option
from schuss.formulas.elementary import exp, log
from schuss.formulas.loss_base import KinkedLoss as KinkedLoss
from schuss.formulas.loss_base import Link as Link
from schuss.formulas.loss_base import Loss as Loss
from schuss.formulas.loss_base import approximate_log1p
from schuss.formulas.loss_base import get_curvature_function as get_curvature_function
from schuss.formulas.loss_base import ramp as ramp


@dataclass(frozen=True)
class MeanSquaredError(Loss):
    """``(score - target)^2``."""

    name = "mse"
    synonyms = "l2", "least_squares", "ols"

    def value(self, score: float, target: float) -> float:
        return (score - target) * (score - target)

    def slope(self, score: float, target: float) -> float:
        return 2 * (score - target)

    def curvature(self, score: float, target: float) -> float:
        return 2.0


@dataclass(frozen=True)
class SquaredError(Loss):
    """``(score - target)^2 / 2``."""

    name = "squared_error"

    def value(self, score: float, target: float) -> float:
        return (score - target) * (score - target) / 2

    def slope(self, score: float, target: float) -> float:
        return score - target

    def curvature(self, score: float, target: float) -> float:
        return 1.0


@dataclass(frozen=True)
class LogLoss(Loss):
    """``log(1 + exp(-target * score))``; with three or more classes, `MultinomialLoss`."""

    name = "log_loss"
    synonyms = "log", "logit", "logistic", "cross_entropy", "softmax"
    link = "logit"
    max_curvature = 0.25

    # The three methods share one exponential, which cannot overflow and which the compiler evaluates once.
    def value(self, score: float, target: float) -> float:
        return max(-target * score, 0.0) + approximate_log1p(exp(-abs(score)))

    def slope(self, score: float, target: float) -> float:
        odds = exp(-abs(score))
        return -target * (odds if target * score > 0 else 1.0) / (1 + odds)

    def curvature(self, score: float, target: float) -> float:
        odds = exp(-abs(score))
        return odds / ((1 + odds) * (1 + odds))


@dataclass(frozen=True)
class Binomial(Loss):
    """Half the binomial deviance of the proportion ``1 / (1 + exp(-score))``, for one trial.

    It is `LogLoss` for targets from 0 to 1, less their entropy. A row's weight is its number of trials.
    """

    name = "binomial"
    synonyms = ("quasibinomial",)
    link = "proportion"
    max_curvature = 0.25

    def value(self, score: float, target: float) -> float:
        success_term = target * (log(target) + max(-score, 0.0)) if target > 0 else 0.0
        failure_term = (1 - target) * (log(1 - target) + max(score, 0.0)) if target < 1 else 0.0
        return success_term + failure_term + approximate_log1p(exp(-abs(score)))

    def slope(self, score: float, target: float) -> float:
        odds = exp(-abs(score))
        return (1 - target) - odds / (1 + odds) if score > 0 else odds / (1 + odds) - target

    def curvature(self, score: float, target: float) -> float:
        odds = exp(-abs(score))
        return odds / ((1 + odds) * (1 + odds))

    def check_targets(self, min_target: float, max_target: float) -> str | None:
        return None if min_target >= 0 and max_target <= 1 else "proportions from 0 to 1"


@dataclass(frozen=True)
class Hinge(KinkedLoss):
    """``max(0, margin - target * score)``."""

    name = "hinge"
    link = "margin"
    margin: float = 1.0

    def value(self, score: float, target: float) -> float:
        value, _, _ = ramp(self.margin - target * score, self.smoothing)
        return value

    def slope(self, score: float, target: float) -> float:
        _, derivative, _ = ramp(self.margin - target * score, self.smoothing)
        return -target * derivative

    def curvature(self, score: float, target: float) -> float:
        _, _, curvature = ramp(self.margin - target * score, self.smoothing)
        return curvature

    def valley(self, target: float) -> tuple[float, float, float, float]:
        return target * self.margin, 0.0, min(-target, 0.0), max(-target, 0.0)


@dataclass(frozen=True)
class Perceptron(Hinge):
    """The hinge loss with margin 0. The zero vector minimizes it trivially, so only SGD is used on it."""

    name = "perceptron"
    margin: float = 0.0


@dataclass(frozen=True)
class SquaredHinge(Loss):
    """``max(0, 1 - target * score)^2``."""

    name = "squared_hinge"
    link = "margin"

    def value(self, score: float, target: float) -> float:
        return max(1 - target * score, 0.0) ** 2

    def slope(self, score: float, target: float) -> float:
        return -2 * target * max(1 - target * score, 0.0)

    def curvature(self, score: float, target: float) -> float:
        return 2.0 if target * score < 1 else 0.0


@dataclass(frozen=True)
class ModifiedHuber(Loss):
    """The squared hinge loss, continued linearly where ``target * score < -1``."""

    name = "modified_huber"
    link = "margin"

    def value(self, score: float, target: float) -> float:
        return -4 * target * score if target * score < -1 else max(1 - target * score, 0.0) ** 2

    def slope(self, score: float, target: float) -> float:
        return -2 * target * min(max(1 - target * score, 0.0), 2.0)

    def curvature(self, score: float, target: float) -> float:
        return 2.0 if abs(score) < 1 else 0.0


@dataclass(frozen=True)
class Huber(Loss):
    """Half the squared error up to an error of ``epsilon``, and linear beyond it."""

    name = "huber"
    has_linear_tails = True
    epsilon: float = 0.1

    def __post_init__(self) -> None:
        if self.epsilon <= 0:
            raise OptionError(f"{format_option('epsilon')} must be positive for the huber loss, not {self.epsilon:g}.")

    def value(self, score: float, target: float) -> float:
        clipped_error = min(abs(score - target), self.epsilon)
        return clipped_error * (abs(score - target) - clipped_error / 2)

    def slope(self, score: float, target: float) -> float:
        return min(max(score - target, -self.epsilon), self.epsilon)

    def curvature(self, score: float, target: float) -> float:
        return 1.0 if abs(score - target) <= self.epsilon else 0.0


@dataclass(frozen=True)
class EpsilonInsensitive(KinkedLoss):
    """``max(0, |score - target| - epsilon)``."""

    name = "epsilon_insensitive"
    has_linear_tails = True
    epsilon: float = 0.1

    def value(self, score: float, target: float) -> float:
        error = score - target
        upper_value, _, _ = ramp(error - self.epsilon, self.smoothing)
        lower_value, _, _ = ramp(-error - self.epsilon, self.smoothing)
        return upper_value + lower_value

    def slope(self, score: float, target: float) -> float:
        error = score - target
        # This form gives the subgradient 0 at both non-smooth points, as in scikit-learn.
        _, rising_derivative, _ = ramp(self.epsilon + error, self.smoothing)
        _, falling_derivative, _ = ramp(self.epsilon - error, self.smoothing)
        return rising_derivative - falling_derivative

    def curvature(self, score: float, target: float) -> float:
        error = score - target
        _, _, upper_curvature = ramp(error - self.epsilon, self.smoothing)
        _, _, lower_curvature = ramp(-error - self.epsilon, self.smoothing)
        return upper_curvature + lower_curvature

    def valley(self, target: float) -> tuple[float, float, float, float]:
        return target, self.epsilon, -1.0, 1.0


@dataclass(frozen=True)
class SquaredEpsilonInsensitive(Loss):
    """``max(0, |score - target| - epsilon)^2``."""

    name = "squared_epsilon_insensitive"
    epsilon: float = 0.1

    def value(self, score: float, target: float) -> float:
        return max(abs(score - target) - self.epsilon, 0.0) ** 2

    def slope(self, score: float, target: float) -> float:
        return 2 * math.copysign(max(abs(score - target) - self.epsilon, 0.0), score - target)

    def curvature(self, score: float, target: float) -> float:
        return 2.0 if abs(score - target) >= self.epsilon else 0.0


@dataclass(frozen=True)
class Quantile(KinkedLoss):
    """The pinball loss: ``quantile`` per unit of under-prediction, ``1 - quantile`` per unit of over-prediction."""

    name = "quantile"
    has_linear_tails = True
    synonyms = "mae", "absolute_error", "mean_absolute_error", "l1", "median", "pinball"
    quantile: float = 0.5

    def value(self, score: float, target: float) -> float:
        value, _, _ = ramp(score - target, self.smoothing)
        return value - self.quantile * (score - target)

    def slope(self, score: float, target: float) -> float:
        _, derivative, _ = ramp(score - target, self.smoothing)
        return derivative - self.quantile

    def curvature(self, score: float, target: float) -> float:
        _, _, curvature = ramp(score - target, self.smoothing)
        return curvature

    def valley(self, target: float) -> tuple[float, float, float, float]:
        return target, 0.0, -self.quantile, 1 - self.quantile


class CountLoss(Loss):
    """Base class of the log-link losses whose targets may be 0."""

    link = "log"

    def check_targets(self, min_target: float, max_target: float) -> str | None:
        return None if min_target >= 0 and max_target > 0 else "at least 0, and not all 0"


@dataclass(frozen=True)
class Poisson(CountLoss):
    """Half the Poisson deviance of the mean ``exp(score)``."""

    name = "poisson"

    def value(self, score: float, target: float) -> float:
        return exp(score) - target + (target * (log(target) - score) if target > 0 else 0.0)

    def slope(self, score: float, target: float) -> float:
        return exp(score) - target

    def curvature(self, score: float, target: float) -> float:
        return exp(score)


@dataclass(frozen=True)
class NegativeBinomial(CountLoss):
    """Half the negative binomial deviance of the mean ``m = exp(score)`` and variance ``m + dispersion * m^2``."""

    name = "negative_binomial"
    synonyms = "nb", "nb2", "negbin", "negativebinomial"
    dispersion: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.dispersion < math.inf:
            raise OptionError(f"{format_option('dispersion')} must be positive and finite, not {self.dispersion:g}.")

    # In terms of log(dispersion * m) the loss is a logistic one, whose exponential cannot overflow.
    def value(self, score: float, target: float) -> float:
        log_odds = score + log(self.dispersion)
        log_ratio = max(log_odds, 0.0) + approximate_log1p(exp(-abs(log_odds)))
        log_ratio -= approximate_log1p(self.dispersion * target)
        return (target + 1 / self.dispersion) * log_ratio + (target * (log(target) - score) if target > 0 else 0.0)

    def slope(self, score: float, target: float) -> float:
        log_odds = score + log(self.dispersion)
        odds = exp(-abs(log_odds))
        difference = 1 / self.dispersion - target * odds if log_odds > 0 else odds / self.dispersion - target
        return difference / (1 + odds)

    def curvature(self, score: float, target: float) -> float:
        odds = exp(-abs(score + log(self.dispersion)))
        return (target + 1 / self.dispersion) * odds / ((1 + odds) * (1 + odds))


@dataclass(frozen=True)
class Gamma(Loss):
    """Half the gamma deviance of the mean ``exp(score)``."""

    name = "gamma"
    link = "log"

    def value(self, score: float, target: float) -> float:
        return score - log(target) + target * exp(-score) - 1

    def slope(self, score: float, target: float) -> float:
        return 1 - target * exp(-score)

    def curvature(self, score: float, target: float) -> float:
        return target * exp(-score)

    def check_targets(self, min_target: float, max_target: float) -> str | None:
        return None if min_target > 0 else "positive"


@dataclass(frozen=True)
class Tweedie(CountLoss):
    """Half the Tweedie deviance of the mean ``exp(score)``, for a ``power`` strictly between 1 and 2."""

    name = "tweedie"
    power: float = 1.5

    def value(self, score: float, target: float) -> float:
        one_minus_p = 1 - self.power
        two_minus_p = 2 - self.power
        constant = exp(two_minus_p * log(target)) / (one_minus_p * two_minus_p) if target > 0 else 0.0
        return constant - target * exp(one_minus_p * score) / one_minus_p + exp(two_minus_p * score) / two_minus_p

    def slope(self, score: float, target: float) -> float:
        return exp((2 - self.power) * score) - target * exp((1 - self.power) * score)

    def curvature(self, score: float, target: float) -> float:
        one_minus_p = 1 - self.power
        two_minus_p = 2 - self.power
        return two_minus_p * exp(two_minus_p * score) - one_minus_p * target * exp(one_minus_p * score)
