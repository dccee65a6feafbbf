"""Learning rates as functions of ``k``, the number of updates so far.

NumPy is imported inside the methods, because the command's help imports this module and must start quickly.
"""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from schuss.errors import OptionError
from schuss.formulas.formula import Array, Formula
from schuss.options import NON_NEGATIVE, POSITIVE, UNIT_INTERVAL, check_value


@dataclass(frozen=True)
class Schedule(Formula):
    """Base class of the built-in schedules. Each is called with one step or with an array of steps."""

    registry: ClassVar[dict[str, Any]] = {}
    is_constant: ClassVar[bool] = False
    """Whether the rate is independent of the step, so that one call serves a whole epoch."""
    rate: float

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            constraint = POSITIVE if name == "rate" else NON_NEGATIVE
            special_values = (None,) if name == "steps" else ()
            check_value(f"The schedule's {name}", value, constraint, special_values)

    def __call__(self, step: int | Array) -> float | Array:
        raise NotImplementedError

    def with_run_length(self, step_count: int) -> Self:
        """Return the schedule with any default that depends on the run's ``step_count`` filled in."""
        return self


@dataclass(frozen=True)
class Constant(Schedule):
    """The same ``rate`` at every step. A number passed as ``learning_rate`` means this."""

    name = "constant"
    is_constant = True

    def __call__(self, step: int | Array) -> float | Array:
        return self.rate


@dataclass(frozen=True)
class InverseDecay(Schedule):
    """``rate / (1 + gamma * k)``.

    Examples
    --------
    >>> InverseDecay(0.1, gamma=0.01)(100)
    0.05
    """

    name = "inverse"
    gamma: float = 0.01

    def __call__(self, step: int | Array) -> float | Array:
        return self.rate / (1 + self.gamma * step)


@dataclass(frozen=True)
class ExponentialDecay(Schedule):
    """``rate * exp(-gamma * k)``."""

    name = "exponential"
    gamma: float = 0.001

    def __call__(self, step: int | Array) -> float | Array:
        import numpy as np

        return self.rate * np.exp(-self.gamma * step)


@dataclass(frozen=True)
class PowerDecay(Schedule):
    """``rate / (k + 1)^power``."""

    name = "power"
    power: float = 0.5

    def __call__(self, step: int | Array) -> float | Array:
        return self.rate / (step + 1.0) ** self.power


@dataclass(frozen=True)
class CosineDecay(Schedule):
    """``rate * (1 + cos(pi * k / steps)) / 2``, and 0 from then on. ``steps`` defaults to the run's length."""

    name = "cosine"
    steps: float | None = None

    def __call__(self, step: int | Array) -> float | Array:
        import numpy as np

        if not self.steps:
            raise OptionError("Outside a run, CosineDecay needs a positive number of steps.")
        rate: float | Array = self.rate * (1 + np.cos(np.pi * np.minimum(step / self.steps, 1))) / 2
        return rate

    def with_run_length(self, step_count: int) -> Self:
        return self if self.steps else dataclasses.replace(self, steps=step_count)


@dataclass(frozen=True)
class StepDecay(Schedule):
    """``rate * gamma^floor(k / steps)``. ``steps`` defaults to a third of the run's length.

    Examples
    --------
    >>> StepDecay(0.4, gamma=0.5, steps=100)(250)
    0.1
    """

    name = "step"
    gamma: float = 0.1
    steps: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_value("The schedule's gamma", self.gamma, UNIT_INTERVAL)

    def __call__(self, step: int | Array) -> float | Array:
        if not self.steps:
            raise OptionError("Outside a run, StepDecay needs a positive number of steps.")
        rate: float | Array = self.rate * self.gamma ** (step // self.steps)
        return rate

    def with_run_length(self, step_count: int) -> Self:
        return self if self.steps else dataclasses.replace(self, steps=math.ceil(step_count / 3))


@dataclass(frozen=True)
class SlowDecay(Schedule):
    """``rate / sqrt(1 + gamma * k)``, but at most ``ceiling``. It is the default for online learning."""

    name = "slow"
    gamma: float = 0.01
    ceiling: float = 1.0

    def __call__(self, step: int | Array) -> float | Array:
        import numpy as np

        return np.minimum(self.rate / np.sqrt(1 + self.gamma * step), self.ceiling)


@dataclass(frozen=True)
class Warmup:
    """``schedule(k) * min(1, (k + 1) / steps)``: the option ``warmup_steps``, applied to any ``schedule``."""

    schedule: Callable[[Any], Any]
    steps: int

    def compute_factor(self, step: int | Array) -> float | Array:
        """Return the factor on the rate of ``schedule``."""
        import numpy as np

        factor: float | Array = np.minimum((step + 1) / self.steps, 1.0)
        return factor

    def __call__(self, step: int | Array) -> float | Array:
        rate: float | Array = self.schedule(step) * self.compute_factor(step)
        return rate


def parse_schedule(text: str) -> Schedule:
    """Parse a schedule written like ``inverse:0.1,gamma=0.01``."""
    return Schedule.parse(text, "schedule")
