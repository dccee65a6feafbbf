"""The solver of a ridge regression whose minimizer is already known, since estimating ``alpha`` has diagonalized it."""

from typing import Self

from schuss.data.blocks import Array
from schuss.problem.problem import Problem
from schuss.solvers.certified import CertifiedSolver, EpochOutcome, L2GapBound
from schuss.solvers.convergence import compute_absolute_tolerance
from schuss.solvers.newton.incremental_hessian import IncrementalHessian
from schuss.solvers.newton.local_objective import LocalObjective, ProblemScaling
from schuss.solvers.state import TrainingState


class ClosedFormSolver(CertifiedSolver):
    """Takes one pass for the duality gap at ``params``. Its only epoch moves there, which is an exact Newton step."""

    name = IncrementalHessian.name

    def __init__(self, problem: Problem, tol: float, params: Array) -> None:
        super().__init__(problem, tol)
        self.params = params
        self.set_penalty(problem)

    @classmethod
    def build_if_certified(cls, problem: Problem, tol: float, params: Array) -> Self | None:
        """Return the solver, or None if the duality gap does not show that ``params`` are within ``tol``."""
        if not problem.objective.penalizes_all_features or problem.penalty.is_nonsmooth:
            return None
        solver = cls(problem, tol, params)
        max_gap = compute_absolute_tolerance(problem, solver.outcome.objective, tol)
        return solver if solver.outcome.gap <= max_gap / 2 else None

    def set_penalty(self, problem: Problem) -> None:
        scaling = ProblemScaling(problem)
        iterate = LocalObjective(scaling).evaluate_at(scaling.to_local(self.params))
        gap = L2GapBound(problem).compute_gap(iterate.gradient)
        self.outcome = EpochOutcome(iterate.value, gap, step_size=1.0, pass_count=1)

    def run_epoch(self, state: TrainingState) -> EpochOutcome:
        return self.outcome

    def get_params(self, state: TrainingState) -> Array:
        return self.params
