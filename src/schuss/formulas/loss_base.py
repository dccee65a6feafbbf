"""The base classes of losses, and the functions that losses are built from. Users import them from `losses`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from schuss.formulas.elementary import log
from schuss.formulas.formula import Array, Formula

Link = Literal["identity", "log", "proportion", "logit", "margin"]

CLASSIFICATION_LINKS = ("logit", "margin")

FINITE_DIFFERENCE_STEP = 1e-5
"""The relative step of the central difference that replaces a missing `Loss.curvature`."""

LOG1P_SERIES_LIMIT = 1e-5
"""Below this, two terms of the Taylor series of ``log(1 + x)`` are more accurate than rounding ``1 + x``."""


class Loss(Formula):
    """Base class of losses. Subclass it to train with a convex, non-negative loss of your own, at full speed.

    Define `value` and `slope`, and `curvature` if you know it; otherwise it comes from finite differences of `slope`.
    Numba compiles them, so they may use `math`, plain functions and the numeric attributes of ``self``.

    Attributes
    ----------
    link : {"identity", "log", "proportion", "logit", "margin"}
        How a score becomes a prediction. The last two make it a classification loss, with targets of -1 and +1.
        "proportion" is the logit link of a regression, whose targets lie from 0 to 1.
    degree : int
        Scaling the score and the target by ``c`` scales a regression loss by ``c`` to this power.

    Examples
    --------
    >>> import math, schuss
    >>> class PseudoHuber(schuss.Loss):
    ...     def value(self, score, target):
    ...         return math.sqrt(1 + (score - target) ** 2) - 1
    ...     def slope(self, score, target):
    ...         return (score - target) / math.sqrt(1 + (score - target) ** 2)
    >>> schuss.train([[0.0], [1.0], [2.0], [3.0]], [0.1, 0.9, 2.1, 2.9], loss=PseudoHuber()).converged
    True
    """

    registry: ClassVar[dict[str, Any]] = {}
    link: ClassVar[Link] = "identity"
    degree: ClassVar[int] = 2
    has_linear_tails: ClassVar[bool] = False
    """Whether the derivative is constant on each side once the residual exceeds any ``epsilon``."""
    is_multinomial: ClassVar[bool] = False
    """Whether all of a row's scores enter one term. See `schuss.formulas.multinomial`."""
    max_curvature: ClassVar[float | None] = None
    """An upper bound on the eigenvalues of a row's Hessian in its scores, if the class declares one."""

    def value(self, score: float, target: float) -> float:
        """Return the loss of one row."""
        raise NotImplementedError

    def slope(self, score: float, target: float) -> float:
        """Return the derivative of `value` with respect to ``score``."""
        raise NotImplementedError

    def curvature(self, score: float, target: float) -> float:
        """Return the second derivative of `value` with respect to ``score``."""
        raise NotImplementedError

    def check_targets(self, min_target: float, max_target: float) -> str | None:
        """Return a description of the valid targets if this range is outside the loss's domain, or else None."""
        return None

    def compute_hessian_diagonal(self, curvatures: Array) -> Array:
        """Return the diagonal of each row's Hessian, from a backend's curvatures of shape ``(rows, outputs)``."""
        return curvatures

    @property
    def is_classification(self) -> bool:
        """Whether the targets are classes."""
        return self.link in CLASSIFICATION_LINKS


def get_curvature_function(loss_type: type[Loss]) -> Callable[[Loss, float, float], float]:
    """Return the class's `Loss.curvature`, or a central difference of its `Loss.slope` if it defines none."""
    slope = loss_type.slope

    def estimate_curvature(self: Loss, score: float, target: float) -> float:
        step = FINITE_DIFFERENCE_STEP * (1 + abs(score))
        return max(slope(self, score + step, target) - slope(self, score - step, target), 0.0) / (2 * step)

    return estimate_curvature if loss_type.curvature is Loss.curvature else loss_type.curvature


@dataclass(frozen=True)
class KinkedLoss(Loss):
    """Base class of non-smooth, piecewise linear losses, which are built from `ramp`.

    Attributes
    ----------
    smoothing : float
        The width to pass to `ramp`. The Newton solver decreases it toward 0, where the loss is exact.
    """

    degree = 1
    smoothing: float = 0.0

    def valley(self, target: float) -> tuple[float, float, float, float] | None:
        """Return ``(center, radius, left, right)`` if the loss has the form below, or else None.

        The loss is 0 for scores within ``radius`` of ``center``, and linear with derivative ``left`` below that
        interval and ``right`` above it. For regression, only ``center`` may depend on ``target``, and must shift with
        it. The default solver can use proximal SDCA for such a loss.
        """
        return None


def ramp(x: float, width: float) -> tuple[float, float, float]:
    """Return ``(x + sqrt(x^2 + 4 width^2)) / 2`` and its first two derivatives. At width 0 it is ``max(x, 0)``."""
    if width == 0:
        return max(x, 0.0), 1.0 if x >= 0 else 0.0, 0.0
    root = math.sqrt(x * x + 4 * width * width)
    value = max(x, 0.0) + 2 * width * width / (root + abs(x))
    return value, value / root, 2 * width * width / (root * root * root)


def approximate_log1p(x: float) -> float:
    """Return ``log(1 + x)`` for ``x >= 0``, to 11 digits. Unlike `math.log1p`, it vectorizes."""
    return x - x * x / 2 if x < LOG1P_SERIES_LIMIT else log(1 + x)
