"""The rules that end a run."""

import math
from dataclasses import dataclass

from schuss.data.blocks import Array
from schuss.solvers.convergence import (
    StopReason,
    describe_convergence,
    describe_early_stopping,
    describe_small_gradient,
)
from schuss.solvers.state import BestEpoch, EpochRecord, TrainingState


@dataclass(frozen=True)
class StoppingCriteria:
    """The limits and tolerances of a run. None disables a rule."""

    max_epochs: int
    """The limit on ``TrainingState.epoch``, which includes the epochs of earlier calls."""
    tol: float | None = None
    gradient_tol: float | None = None
    patience: int | None = None

    def apply_rules(self, state: TrainingState, record: EpochRecord, callback_result: object) -> None:
        """Stop ``state`` if a rule holds after the epoch of ``record``. The first rule that holds gives the reason.

        A truthy ``callback_result`` stops the run, and a string also becomes the ``stop_reason``.
        """
        state.converged = self.tol is not None and state.gap is not None and state.gap <= self.tol
        if state.is_stopped:  # by the solver
            return
        is_last_epoch = state.epoch >= self.max_epochs
        continues_past_tol = self.gradient_tol is not None and not is_last_epoch
        best_epoch = state.best_epoch.epoch if state.best_epoch else 0
        if self.gradient_tol and record.gradient_norm < self.gradient_tol:
            state.stop(StopReason.GRADIENT_TOL, describe_small_gradient(self.gradient_tol))
        elif self.tol is not None and state.converged and not continues_past_tol:
            state.stop(StopReason.CONVERGED, describe_convergence(self.tol))
        elif self.patience and state.epoch - best_epoch >= self.patience:
            state.stop(StopReason.EARLY_STOPPING, describe_early_stopping(self.patience))
        elif callback_result:
            state.stop(StopReason.CALLBACK, callback_result if isinstance(callback_result, str) else None)
        elif is_last_epoch:
            state.stop(StopReason.MAX_EPOCHS)


def update_best_epoch(state: TrainingState, validation_loss: float, params: Array) -> None:
    """Record the current epoch in ``state.best_epoch`` if its ``validation_loss`` is the lowest so far."""
    if validation_loss < (state.best_epoch.validation_loss if state.best_epoch else math.inf):
        state.best_epoch = BestEpoch(state.epoch, validation_loss, params.copy())


def restore_best_epoch(state: TrainingState) -> Array | None:
    """Return the parameters of the best epoch and note that in ``state``, or return None if the last is the best."""
    best = state.best_epoch
    if best is None or best.epoch >= state.epoch:
        return None
    state.converged = False
    state.set_certificate(None)
    state.is_best_epoch_restored = True
    state.stop_reason += f"; kept epoch {best.epoch}, the best on validation"
    return best.params
