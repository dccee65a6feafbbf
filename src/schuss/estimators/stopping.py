"""scikit-learn's stopping rule as a callback, and the ``adaptive`` learning rate that it drives."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from schuss.data.blocks import Array
from schuss.formulas.schedules import Schedule
from schuss.formulas.sklearn_conventions import UnregisteredFormula

MIN_ADAPTIVE_RATE = 1e-6
ADAPTIVE_RATE_DIVISOR = 5


@dataclass
class PlateauCallback:
    """Stops a run after ``n_iter_no_change`` consecutive epochs that do not improve on the best loss by ``tol``.

    It monitors the validation loss if there is one. While ``rate`` is above `MIN_ADAPTIVE_RATE`, it reduces the rate
    instead of stopping. A ``tol`` of None never stops the run.
    """

    tol: float | None
    n_iter_no_change: int
    verbose: bool
    rate: float = 0.0
    best_loss: float = math.inf
    no_improvement_count: int = 0

    def __call__(self, record: Mapping[str, float]) -> str | None:
        """Return the stop reason, or None to continue."""
        if self.verbose:
            _print_epoch(record)
        if self.tol is None:
            return None
        monitored_key = "loss" if math.isnan(record["validation_loss"]) else "validation_loss"
        loss = record[monitored_key]
        has_improved = loss <= self.best_loss - self.tol and loss < self.best_loss
        self.no_improvement_count = 0 if has_improved else self.no_improvement_count + 1
        self.best_loss = min(self.best_loss, loss)
        if self.no_improvement_count < self.n_iter_no_change:
            return None
        if self.rate > MIN_ADAPTIVE_RATE:
            self.rate /= ADAPTIVE_RATE_DIVISOR
            self.no_improvement_count = 0
            return None
        monitored_name = monitored_key.replace("_", " ")
        return f"the {monitored_name} did not fall by tol={self.tol:g} for {self.n_iter_no_change} epochs"


def _print_epoch(record: Mapping[str, float]) -> None:
    """Print the line that ``verbose`` asks for."""
    measured_keys = [key for key in ("loss", "validation_loss", "gap") if not math.isnan(record[key])]
    values = "".join(f", {key.replace('_', ' ')} {record[key]:.6g}" for key in measured_keys)
    print(f"-- Epoch {record['epoch']}: {record['seconds']:.2f} seconds{values}")


@dataclass(frozen=True)
class AdaptiveSchedule(UnregisteredFormula, Schedule):
    """The current rate of ``plateau``."""

    is_constant = True
    plateau: PlateauCallback

    def __post_init__(self) -> None:
        """Skip the base class's checks: the rate was validated as ``eta0``, and ``plateau`` is not a number."""

    def __call__(self, step: int | Array) -> float:
        return self.plateau.rate
