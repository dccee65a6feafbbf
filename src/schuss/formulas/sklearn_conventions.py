"""Formulas that only the scikit-learn estimators use: per-row step limits, a schedule and signed regression losses."""

from dataclasses import dataclass
from typing import Any

from schuss.formulas import losses
from schuss.formulas.formula import Array, Formula
from schuss.formulas.optimizers import SGD
from schuss.formulas.schedules import Schedule

MAX_DERIVATIVE = 1e12
"""scikit-learn's bound on the loss's derivative."""


class UnregisteredFormula(Formula):
    """A formula that no option names. As with a user's class, only its name is saved, and it must be passed again."""

    def to_dict(self) -> dict[str, Any]:
        return {"name": self.name, "settings": None}


class ClippedSGD(UnregisteredFormula, SGD):
    """SGD with derivatives clipped to `MAX_DERIVATIVE`, so that a far too large initial rate does not overflow."""

    @staticmethod
    def limit_derivative(rate: float, value: float, derivative: float, squared_norm: float) -> float:
        return min(max(derivative, -MAX_DERIVATIVE), MAX_DERIVATIVE)


class PassiveAggressive1(UnregisteredFormula, SGD):
    """PA-I (Crammer et al., 2006), whose step size is ``min(rate, value / squared_norm)``."""

    @staticmethod
    def limit_derivative(rate: float, value: float, derivative: float, squared_norm: float) -> float:
        return derivative * min(1.0, value / (rate * squared_norm)) if squared_norm > 0 else 0.0


class PassiveAggressive2(UnregisteredFormula, SGD):
    """PA-II (Crammer et al., 2006), whose step size is ``value / (squared_norm + 1 / (2 * rate))``."""

    @staticmethod
    def limit_derivative(rate: float, value: float, derivative: float, squared_norm: float) -> float:
        return derivative * value / (rate * squared_norm + 0.5)


@dataclass(frozen=True)
class ShiftedPowerDecay(UnregisteredFormula, Schedule):
    """``rate / (1 + gamma * (start + k))^power``, which covers scikit-learn's "optimal" and "invscaling"."""

    gamma: float = 1.0
    power: float = 1.0
    start: float = 0.0

    def __post_init__(self) -> None:
        """Skip validation: scikit-learn allows any power."""

    def __call__(self, step: int | Array) -> float | Array:
        return self.rate / (1 + self.gamma * (self.start + step)) ** self.power


class SignedSquaredError(UnregisteredFormula, losses.SquaredError):
    """The squared error of a classifier, on targets of -1 and +1."""

    link = "margin"


class SignedHuber(UnregisteredFormula, losses.Huber):
    """The Huber loss of a classifier, on targets of -1 and +1."""

    link = "margin"


class SignedEpsilonInsensitive(UnregisteredFormula, losses.EpsilonInsensitive):
    """The epsilon-insensitive loss of a classifier, on targets of -1 and +1."""

    link = "margin"


class SignedSquaredEpsilonInsensitive(UnregisteredFormula, losses.SquaredEpsilonInsensitive):
    """The squared epsilon-insensitive loss of a classifier, on targets of -1 and +1."""

    link = "margin"
