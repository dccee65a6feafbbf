"""The interface between the training loop and a solver."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from schuss.data.blocks import Array
from schuss.problem.problem import Evaluation
from schuss.solvers.state import TrainingState

MAX_CALL_SECONDS = 0.05
"""`run_epochs` returns after this long, so that short epochs share its overhead and long ones show progress."""

CheckpointHook = Callable[[], None]
"""A solver calls this within an epoch, wherever a run could resume from the current state."""


class EpochTotals(NamedTuple):
    """The state's ``step`` and ``rows_read`` at the end of an epoch, and `time.perf_counter` at that moment."""

    step: int
    rows_read: int
    clock: float


class StepResult(NamedTuple):
    """The outcome of `Solver.run_epochs`. The sequences have one entry per epoch."""

    losses: Sequence[float]
    rates: Sequence[float]
    """The learning rate or step size of each epoch's last step."""
    totals: Sequence[EpochTotals] = ()
    """Empty if the epochs took equal numbers of steps and rows."""
    is_stalled: bool = False
    """The primary solver of a `FallbackSolver` gives up. Only then may ``losses`` be empty."""


class Solver(Protocol):
    """An iterative method. Everything that it needs to resume is in the `TrainingState`."""

    @property
    def name(self) -> str:
        """The public ``Model.solver``."""

    def run_epochs(self, state: TrainingState, max_epoch_count: int, save_checkpoint: CheckpointHook, /) -> StepResult:
        """Run from 1 to ``max_epoch_count`` epochs, and update ``state.params``, ``step`` and ``rows_read``.

        A solver may also call ``state.set_certificate``, and ``state.stop`` if it cannot continue.
        """

    def get_solution(self, state: TrainingState) -> Array:
        """Return the parameters that the run would end with now: the last iterate, or an average."""

    def get_cached_evaluation(self, state: TrainingState) -> Evaluation | None:
        """Return the exact objective at the solution if it is known without a pass. Its gradient may be empty."""
