"""The update rules of the first-order optimizers, each written for one parameter with gradient ``g``."""

from dataclasses import dataclass
from typing import Any, ClassVar

from schuss.formulas.elementary import sqrt
from schuss.formulas.formula import Formula
from schuss.options import NON_NEGATIVE, POSITIVE, Constraint, check_value

DECAY = Constraint("a number from 0 to below 1", lambda value: POSITIVE.accepts(1 - value) and value >= 0)

FIELD_CONSTRAINTS = {"epsilon": POSITIVE, "weight_decay": NON_NEGATIVE}
"""The constraints on an optimizer's fields, by name. Any other field is a `DECAY`."""

type Direction = tuple[float, float, float, float]
"""The direction, the gain, and the new first and second moments."""


class Optimizer(Formula):
    """Base class of update rules. An update is ``w -= rate * direction``.

    Attributes
    ----------
    moments : int
        The number of state variables for each parameter: 0, 1 or 2. They start at 0.
    adaptive : bool
        Whether the rule divides by the gradient's magnitude, so that ``rate`` has the unit of the parameters.
    """

    registry: ClassVar[dict[str, Any]] = {}
    moments: ClassVar[int] = 0
    adaptive: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not getattr(type(self), name, None):
                check_value(f"The optimizer's {name}", value, FIELD_CONSTRAINTS.get(name, DECAY))

    def corrections(self, step: int) -> tuple[float, float]:
        """Return two factors, such as Adam's bias corrections, that depend only on the update count ``step``."""
        return 1.0, 1.0

    def direction(self, gradient: float, first: float, second: float, corrections: tuple[float, float]) -> Direction:
        """Return the direction, the gain, and the new values of the moments ``first`` and ``second``.

        The gain is the steady-state direction for a constant gradient of 1. It scales the L1 threshold.
        """
        return gradient, 1.0, first, second

    def get_weight_decay(self) -> float:
        """Return the decoupled weight decay: an update also subtracts ``rate`` times this fraction of each weight."""
        return 0.0

    @staticmethod
    def limit_derivative(rate: float, value: float, derivative: float, squared_norm: float) -> float:
        """Return the derivative to use for a row with this loss ``value``. Only the CPU backend calls it."""
        return derivative

    def caution(self) -> float:
        """Return this rule's factor on the automatic learning rate."""
        return 1.0


@dataclass(frozen=True)
class SGD(Optimizer):
    """Stochastic gradient descent: ``w -= rate * g``, on each batch of a fresh permutation of the rows."""

    name = "sgd"


@dataclass(frozen=True)
class GD(Optimizer):
    """Gradient descent: one update an epoch, from the gradient over all rows."""

    name = "gd"


@dataclass(frozen=True)
class SVRG(Optimizer):
    """Stochastic variance-reduced gradient (Johnson and Zhang, 2013).

    Each epoch starts with the full gradient at a snapshot ``a`` of the parameters; its batches step along
    ``g_batch(w) - g_batch(a) + g(a)``.
    """

    name = "svrg"

    def caution(self) -> float:
        return 0.5


@dataclass(frozen=True)
class Momentum(Optimizer):
    """Heavy-ball momentum: ``v = momentum * v + g``, then ``w -= rate * v``.

    Examples
    --------
    >>> Momentum(momentum=0.8)
    Momentum(momentum=0.8)
    """

    name = "momentum"
    moments = 1
    momentum: float = 0.9

    def direction(self, gradient: float, first: float, second: float, corrections: tuple[float, float]) -> Direction:
        velocity = self.momentum * first + gradient
        return velocity, 1 / (1 - self.momentum), velocity, second

    def caution(self) -> float:
        return 1 - self.momentum


@dataclass(frozen=True)
class Nesterov(Momentum):
    """Nesterov momentum: ``v = momentum * v + g``, then ``w -= rate * (g + momentum * v)``."""

    name = "nesterov"

    def direction(self, gradient: float, first: float, second: float, corrections: tuple[float, float]) -> Direction:
        velocity = self.momentum * first + gradient
        return gradient + self.momentum * velocity, 1 / (1 - self.momentum), velocity, second


@dataclass(frozen=True)
class AdaGrad(Optimizer):
    """AdaGrad (Duchi, Hazan and Singer, 2011): ``s += g^2``, then ``w -= rate * g / (sqrt(s) + epsilon)``."""

    name = "adagrad"
    moments = 1
    adaptive = True
    epsilon: float = 1e-10

    def direction(self, gradient: float, first: float, second: float, corrections: tuple[float, float]) -> Direction:
        square_sum = first + gradient * gradient
        gain = 1 / (sqrt(square_sum) + self.epsilon)
        return gradient * gain, gain, square_sum, second

    def caution(self) -> float:
        return 10.0


@dataclass(frozen=True)
class RMSProp(Optimizer):
    """RMSProp: ``s = decay * s + (1 - decay) * g^2``, then ``w -= rate * g / (sqrt(s) + epsilon)``."""

    name = "rmsprop"
    moments = 1
    adaptive = True
    decay: float = 0.99
    epsilon: float = 1e-8

    def direction(self, gradient: float, first: float, second: float, corrections: tuple[float, float]) -> Direction:
        mean_square = self.decay * first + (1 - self.decay) * gradient * gradient
        gain = 1 / (sqrt(mean_square) + self.epsilon)
        return gradient * gain, gain, mean_square, second

    def caution(self) -> float:
        return 0.5


@dataclass(frozen=True)
class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015).

    ``m = beta1 * m + (1 - beta1) * g`` and ``v = beta2 * v + (1 - beta2) * g^2``. At update ``t``, from 1,
    ``w -= rate * (m / (1 - beta1^t)) / (sqrt(v / (1 - beta2^t)) + epsilon)``.

    Examples
    --------
    >>> Adam(beta1=0.8)
    Adam(beta1=0.8, beta2=0.999, epsilon=1e-08)
    """

    name = "adam"
    moments = 2
    adaptive = True
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8

    def corrections(self, step: int) -> tuple[float, float]:
        return 1 / (1 - self.beta1 ** (step + 1.0)), 1 / (1 - self.beta2 ** (step + 1.0))

    def direction(self, gradient: float, first: float, second: float, corrections: tuple[float, float]) -> Direction:
        mean = self.beta1 * first + (1 - self.beta1) * gradient
        mean_square = self.beta2 * second + (1 - self.beta2) * gradient * gradient
        gain = 1 / (sqrt(mean_square * corrections[1]) + self.epsilon)
        return mean * corrections[0] * gain, gain, mean, mean_square


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019): ``w -= rate * (adam_step + weight_decay * w)``.

    Unlike the penalty ``alpha``, the decay bypasses the moments and is no part of the objective. A model's intercepts
    do not decay.

    Examples
    --------
    >>> AdamW(weight_decay=0.1)
    AdamW(beta1=0.9, beta2=0.999, epsilon=1e-08, weight_decay=0.1)
    """

    name = "adamw"
    weight_decay: float = 0.01

    def get_weight_decay(self) -> float:
        return self.weight_decay
