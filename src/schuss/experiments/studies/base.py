"""The interface between `schuss.compare` and a kind of model."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from schuss.data.blocks import Array
from schuss.options import Settings
from schuss.problem.problem import Problem
from schuss.solvers.state import EpochRecord


class Run(NamedTuple):
    """The result of `Study.run_optimizer`. ``history`` and ``path`` start at epoch 0."""

    history: dict[str, Array]
    stop_reason: str | None
    """None if the run diverged."""
    schedule: object = None
    """What ``learning_rate`` resolved to."""
    path: Array | None = None
    """If there are exactly two free parameters, their values along the run in user units, with shape (points, 2)."""
    returns_best_epoch: bool = False
    """Whether the result is the epoch with the lowest validation loss, in place of the last."""


class LossSurface(NamedTuple):
    """``losses[i, j]`` is the objective at the parameters ``(xs[i], ys[j])``, which are in user units."""

    xs: Array
    ys: Array
    losses: Array
    optimum: Array | None
    parameter_names: list[str]


class Study(Protocol):
    """The runs of a comparison that share one objective. Each is evaluated exactly after every epoch."""

    @property
    def row_count(self) -> int: ...

    @property
    def minimum(self) -> float | None:
        """The objective's minimum, if it is certified."""

    def describe_loss(self) -> str:
        """Return the text that follows "The loss" in the table's notes."""

    def run_optimizer(self, settings: Settings) -> Run: ...

    def compute_surface(self, runs: Sequence[Run]) -> LossSurface | None:
        """Return the surface under the paths of ``runs``, or None if they have none."""


def describe_objective(problem: Problem) -> str:
    """Return the start of `Study.describe_loss` for a built-in model."""
    text = f"is {problem.loss.name}"
    if problem.objective.target_transform.unit != 1:
        text += " of the standardized target"
    if problem.objective.alpha:
        text += f", with a penalty of alpha {problem.objective.alpha:.3g}"
    return text


def make_initial_record(loss: float, gradient_norm: float, validation_loss: float) -> EpochRecord:
    """Return the record of epoch 0."""
    return EpochRecord(0, 0, 0, 0.0, loss, math.nan, gradient_norm, validation_loss)
