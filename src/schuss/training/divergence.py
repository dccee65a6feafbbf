"""Detect a run whose objective grows without bound."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NoReturn, Protocol

from schuss.errors import DivergenceError, format_option
from schuss.problem.problem import Evaluation
from schuss.solvers.state import EpochRecord, TrainingState

DIVERGENCE_FACTOR = 1e12
"""An objective above this multiple of the reference objectives has diverged, although it is finite."""

RISING_DIVERGENCE_FACTOR = 100
"""The multiple that applies at the end of a run whose loss rose in each of its last two epochs."""

SCREENING_FACTOR = 10
"""A loss within this multiple of the first epoch's is accepted without computing a reference objective."""


class RowChecker(Protocol):
    def check_rows(self) -> None:
        """Raise `DataError` if the data holds a value that is not finite."""


@dataclass(frozen=True, eq=False, repr=False)
class DivergenceDetector:
    """Compare a run's objective with reference objectives, such as those of the null model and the initial point.

    ``get_reference_objectives`` yields the cheapest first. Only an objective far above all of them has diverged, so
    the later ones are seldom computed.
    """

    problem: RowChecker
    get_reference_objectives: Callable[[], Iterable[float]]

    def check_epochs(self, state: TrainingState, losses: Sequence[float], records: Sequence[tuple[float, ...]]) -> None:
        """Raise if ``state.params`` is not finite, or one of the ``losses`` of the new ``records`` has diverged."""
        first = state.history.get_first()
        has_finite_params = math.isfinite(state.params.sum())
        threshold = SCREENING_FACTOR * abs(first.loss if first else losses[0])
        if has_finite_params and not any(loss > threshold or loss == math.inf for loss in losses):
            return
        for record, loss in zip(records, losses, strict=True):
            if self._exceeds_references(loss, DIVERGENCE_FACTOR) or (math.isnan(loss) and not has_finite_params):
                self.raise_error(EpochRecord._make(record))
        if not has_finite_params:
            self.raise_error(EpochRecord._make(records[-1]))

    def check_solution(self, state: TrainingState, evaluation: Evaluation) -> None:
        """Raise if the final ``evaluation`` of an unconverged run is not finite, or far above the references."""
        if state.converged:
            return
        records = state.history.get_last(3)
        is_rising = len(records) == 3 and records[0].loss < records[1].loss < records[2].loss
        factor = RISING_DIVERGENCE_FACTOR if is_rising else DIVERGENCE_FACTOR
        is_finite = math.isfinite(evaluation.gradient.sum() if evaluation.gradient.size else evaluation.objective)
        if not is_finite or self._exceeds_references(evaluation.objective, factor):
            self.raise_error(records[-1])

    def raise_error(self, record: EpochRecord) -> NoReturn:
        """Raise `DataError` if the data is the cause, and otherwise `DivergenceError` for the epoch of ``record``."""
        self.problem.check_rows()
        raise DivergenceError(
            f"Training diverged in epoch {record.epoch}, at a learning rate of {record.learning_rate:g}. "
            f"Lower {format_option('learning_rate')} or leave it at 'auto', and keep the columns standardized.",
            record.epoch,
        )

    def _exceeds_references(self, objective: float, factor: float) -> bool:
        """Return whether ``objective`` is above ``factor`` times every reference objective."""
        return all(objective > factor * reference for reference in self.get_reference_objectives())
