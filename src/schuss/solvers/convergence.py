"""Optimality certificates, the tolerance that they are compared with, and the reasons for which a run stops.

With ``f`` the objective and ``f*`` its minimum, a run has converged when the relative gap ``(f - f*) / f*`` is at most
``tol``. No loss is negative, so ``f* >= 0``.
"""

import enum
from typing import TYPE_CHECKING, NamedTuple

from schuss.errors import format_option

if TYPE_CHECKING:
    from schuss.problem.problem import Problem

PERFECT_FIT_FRACTION = 2e-10
"""A minimum below this fraction of the null model's loss is a perfect fit. The gap is then relative to that floor."""

MIN_DENOMINATOR = 1e-300

NEWTON_DECREMENT = "Newton decrement"
DUALITY_GAP = "duality gap"
PERFECT_FIT = "perfect fit"


class Certificate(NamedTuple):
    """An upper bound on the relative gap, and its ``kind``: `NEWTON_DECREMENT`, `DUALITY_GAP` or `PERFECT_FIT`."""

    gap: float
    kind: str


def build_certificate(problem: "Problem", value: float, absolute_gap: float, kind: str) -> Certificate:
    """Return the certificate for an objective ``value`` that is at most ``absolute_gap`` above the minimum."""
    floor = PERFECT_FIT_FRACTION * problem.initial_model.loss
    if not absolute_gap < value:  # also true for NaN; the minimum is at least 0
        absolute_gap = value
        if value <= floor:
            kind = PERFECT_FIT
    return Certificate(max(absolute_gap, 0.0) / max(value - absolute_gap, floor, MIN_DENOMINATOR), kind)


def compute_absolute_tolerance(problem: "Problem", value: float, tol: float) -> float:
    """Return the largest absolute gap at which an objective ``value`` has a relative gap of at most ``tol``."""
    return tol * max(value / (1 + tol), PERFECT_FIT_FRACTION * problem.initial_model.loss)


class StopReason(enum.StrEnum):
    """Why a run stopped. Files store the values."""

    CONVERGED = "converged"
    MAX_EPOCHS = "max_epochs"
    GRADIENT_TOL = "small_gradient"
    EARLY_STOPPING = "early_stopping"
    CALLBACK = "callback"
    SEPARABLE = "separable"
    """The classes are linearly separable and there is no penalty, so the objective has no minimum."""
    UNBOUNDED = "unbounded"
    """Quasi-complete separation: some coefficients have no finite estimate."""
    NO_PROGRESS = "no_progress"


STOP_MESSAGES = {
    StopReason.MAX_EPOCHS: "it ran all its epochs",
    StopReason.CALLBACK: "the callback asked to stop",
    StopReason.SEPARABLE: (
        "the classes are separable, so without a penalty there is no minimum; "
        f"give {format_option('alpha')} a positive value"
    ),
    StopReason.NO_PROGRESS: "rounding errors stop any further progress",
}
"""The public ``stop_reason`` of each reason whose text has no parameter."""


def describe_convergence(tol: float) -> str:
    """Return the public ``stop_reason`` for `StopReason.CONVERGED`."""
    return f"the objective is within tol={tol:g} of its minimum"


def describe_small_gradient(gradient_tol: float) -> str:
    """Return the public ``stop_reason`` for `StopReason.GRADIENT_TOL`."""
    return f"the gradient's norm fell below gradient_tol={gradient_tol:g}"


def describe_early_stopping(patience: int) -> str:
    """Return the public ``stop_reason`` for `StopReason.EARLY_STOPPING`."""
    return f"the validation loss did not improve for patience={patience} epochs"
