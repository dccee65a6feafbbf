"""What the Newton iteration and its certificate need of a Hessian: a strategy, and the quadratic models it builds."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from schuss.backends.queries import Subsample
from schuss.data.blocks import Array
from schuss.solvers.newton.local_objective import Iterate, LocalObjective, ProblemScaling
from schuss.solvers.newton.state import NewtonState

SUBSAMPLE_GROWTH = 7
"""Each warm-up stage has this many times the rows of the stage before."""


def build_stage_subsample(seed: int, stage: int, divisor: float = 1.0) -> Subsample | None:
    """Return the rows ``stage`` stages before the full data set, reduced by ``divisor``. Stage 0 returns None."""
    return Subsample(seed * 64 + stage, SUBSAMPLE_GROWTH**-stage / divisor) if stage else None


class HessianFailure(Exception):
    """A strategy cannot finish its problem, and a more robust one must continue from the last epoch."""


class NewtonStep(NamedTuple):
    """A model's approximate minimizer, the model's decrease there, and a bound on its further decrease."""

    trial_params: Array
    predicted_decrease: float
    remainder: float = math.inf


class RelaxedModel(NamedTuple):
    """A model for the certificate, and how far its value at the iterate lies below the objective."""

    model: "QuadraticModel"
    offset: float = 0.0


class QuadraticModel(ABC):
    """The model ``g'd + d'Hd / 2 + l1 (|w + d| - |w|)`` of the objective's change along a step ``d``.

    ``w`` and ``g`` are the iterate's parameters and gradient, and ``H`` includes the L2 term.
    """

    looks_ahead: ClassVar[bool] = False
    """Whether `get_solution` is usually one step beyond the iterate."""

    objective: LocalObjective
    iterate: Iterate

    @abstractmethod
    def solve(self, damping: float, max_decrease: float = 0.0, start: Array | None = None) -> NewtonStep:
        """Minimize the model, with ``damping`` times the reference diagonal added, as accurately as a step needs.

        With ``max_decrease``, continue until it is clear whether the model can decrease by more than that. An
        iterative method begins at ``start``.
        """

    @abstractmethod
    def relax(self, trial_params: Array) -> RelaxedModel:
        """Return the model without the rows that lose half their curvature at ``trial_params``; or this very one."""

    @abstractmethod
    def with_gradient(self, gradient: Array) -> "QuadraticModel":
        """Return the model with the same Hessian and another gradient."""

    def predict_bound(self, step: NewtonStep) -> float:
        """Return the least decrease that the certificate's model can have, from a result of `solve`."""
        return step.predicted_decrease

    def get_solution(self, step: NewtonStep) -> Iterate:
        """Return the best iterate that needs no further pass, once the certificate has succeeded."""
        return self.iterate

    def compute_min_norm_params(self, params: Array) -> Array | None:
        """Return the least-norm equivalent of ``params`` if the Hessian is known to be singular, and otherwise None."""
        return None


class HessianStrategy(ABC):
    """Takes the passes over the rows, and builds a quadratic model at each iterate.

    Any method may raise `HessianFailure`.
    """

    name: ClassVar[str]
    """The value of ``model.solver``."""

    retains_damping: ClassVar[bool]
    """Whether the damping carries over to the next iteration, which pays if solving a model is expensive."""

    first_epoch_step_count: ClassVar[int]
    """The number of steps on all rows that the first epoch takes after the warm-up."""

    scaling: ProblemScaling
    state: NewtonState

    @property
    @abstractmethod
    def rows_read(self) -> float:
        """The number of rows in all passes so far."""

    @abstractmethod
    def count_warm_up_stages(self) -> int:
        """Return the number of subsamples on which to step from a cold start."""

    @abstractmethod
    def begin_stage(self, stage: int) -> Subsample | None:
        """Prepare for a warm-up ``stage``, and return its rows from `build_stage_subsample`."""

    @abstractmethod
    def evaluate_at(self, objective: LocalObjective, params: Array) -> Iterate:
        """Take one pass, and collect whatever `build_model` needs of it."""

    @abstractmethod
    def build_model(self, objective: LocalObjective, iterate: Iterate) -> QuadraticModel:
        """Return the model at ``iterate``, which must be the result of the latest evaluation."""

    def evaluate_step(
        self, objective: LocalObjective, iterate: Iterate, step: NewtonStep, target_gap: float
    ) -> Iterate:
        """Evaluate the line search's first trial. Polishing aims at the absolute ``target_gap``, which may be inf."""
        return self.evaluate_at(objective, step.trial_params)

    def record_model(self, model: QuadraticModel) -> None:  # noqa: B027
        """Adapt to the work that solving ``model`` took."""

    def record_step(self, objective: LocalObjective, actual_decrease: float, predicted_decrease: float) -> None:  # noqa: B027
        """Adapt to the outcome of a line search."""

    def get_min_progress(self, iterate: Iterate) -> float | None:
        """Return the relative decrease that a step to ``iterate`` needs to be worth its cost, if there is a limit."""
        return None
