"""A solver that switches to a second one when the first stalls."""

from collections.abc import Callable

from schuss.data.blocks import Array
from schuss.problem.problem import Evaluation
from schuss.solvers.base import CheckpointHook, Solver, StepResult
from schuss.solvers.state import TrainingState


class FallbackSolver:
    """Run ``primary`` until it reports a stall, then continue from its iterate with another solver.

    ``build_fallback`` is called only after a stall, since constructing a solver may take a pass over the data.
    """

    def __init__(self, primary: Solver, build_fallback: Callable[[], Solver]) -> None:
        self.primary = primary
        self._build_fallback = build_fallback
        self._active = primary

    @property
    def name(self) -> str:
        if self._active is self.primary:
            return self.primary.name
        return f"{self.primary.name}, then {self._active.name}"

    def run_epochs(self, state: TrainingState, max_epoch_count: int, save_checkpoint: CheckpointHook) -> StepResult:
        if not state.uses_fallback:
            result = self.primary.run_epochs(state, max_epoch_count, save_checkpoint)
            if result.is_stalled:
                state.uses_fallback = True
                state.solver_state = None
            if result.losses:
                return result
        if self._active is self.primary:
            self._active = self._build_fallback()
        return self._active.run_epochs(state, max_epoch_count, save_checkpoint)

    def get_solution(self, state: TrainingState) -> Array:
        return self._active.get_solution(state)

    def get_cached_evaluation(self, state: TrainingState) -> Evaluation | None:
        return self._active.get_cached_evaluation(state)
