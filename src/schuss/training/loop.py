"""The epoch loop: run a solver, record the history, and apply the stopping criteria."""

import itertools
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from schuss.data.blocks import Array
from schuss.problem.problem import Evaluation
from schuss.solvers.base import Solver, StepResult
from schuss.solvers.convergence import Certificate
from schuss.solvers.state import EpochRecord, TrainingState
from schuss.training.divergence import DivergenceDetector
from schuss.training.progress import open_progress_bar
from schuss.training.stopping import StoppingCriteria, restore_best_epoch, update_best_epoch

type EpochCallback = Callable[[EpochRecord, Array], object]
"""Receives each epoch's record and parameters. A truthy result stops the run."""

_NAN_COLUMNS = [itertools.repeat(default) for default in EpochRecord._field_defaults.values()]


class ObjectiveFunction(Protocol):
    """A linear model's `Problem`, or a user's function."""

    def compute_value_and_gradient(self, params: Array) -> Evaluation: ...

    def compute_value(self, params: Array) -> Evaluation:
        """Return the evaluation at ``params``. Its gradient may be empty."""

    def compute_gradient_norm(self, params: Array, evaluation: Evaluation, /) -> float: ...


@dataclass(frozen=True, eq=False, repr=False)
class Monitor:
    """What the loop computes and calls after each epoch."""

    evaluates_every_epoch: bool = False
    """Record the exact objective and gradient norm in place of the running loss."""
    compute_certificate: Callable[[Array], Certificate | None] | None = None
    """For a solver that computes no certificate itself."""
    compute_validation_loss: Callable[[Array], float] | None = None
    callback: EpochCallback | None = None
    save_checkpoint: Callable[[TrainingState], None] | None = None
    progress: bool | None = None

    @property
    def needs_every_epoch(self) -> bool:
        """Whether the solver must return after each epoch."""
        hooks = (self.compute_certificate, self.compute_validation_loss, self.callback, self.save_checkpoint)
        return self.evaluates_every_epoch or any(hooks)


def run_training_loop(
    problem: ObjectiveFunction,
    solver: Solver,
    state: TrainingState,
    criteria: StoppingCriteria,
    monitor: Monitor,
    detector: DivergenceDetector,
) -> tuple[Array, Evaluation]:
    """Run ``solver`` on ``state`` until it stops. Return the final parameters and the objective there."""
    evaluation = None
    needs_every_epoch = monitor.needs_every_epoch or bool(criteria.gradient_tol)
    # A run with a tolerance seldom reaches its epoch limit, which would be a misleading total.
    total_epochs = criteria.max_epochs if criteria.tol is None else None
    with open_progress_bar(monitor.progress, state.epoch, total_epochs) as report_progress, np.errstate(all="ignore"):
        while not state.is_stopped:
            max_epoch_count = 1 if needs_every_epoch else criteria.max_epochs - state.epoch
            result, records = _run_timed_epochs(solver, state, max_epoch_count, monitor)
            detector.check_epochs(state, result.losses, records)
            record = EpochRecord._make(records.pop())
            if needs_every_epoch:
                record, evaluation = _evaluate_epoch(problem, solver, state, criteria, monitor, record)
            if state.gap is not None:
                record = record._replace(gap=state.gap)
            state.history = state.history.with_records([*records, record])
            callback_result = monitor.callback(record, solver.get_solution(state)) if monitor.callback else None
            criteria.apply_rules(state, record, callback_result)
            report_progress(record)
            if monitor.save_checkpoint:
                monitor.save_checkpoint(state)
        params = restore_best_epoch(state)
        if params is None:
            params = solver.get_solution(state)
            evaluation = evaluation or solver.get_cached_evaluation(state) or problem.compute_value(params)
        else:
            evaluation = problem.compute_value(params)
        state.is_objective_estimated = False
        detector.check_solution(state, evaluation)
    return params, evaluation


def _run_timed_epochs(
    solver: Solver, state: TrainingState, max_epoch_count: int, monitor: Monitor
) -> tuple[StepResult, list[tuple[float, ...]]]:
    """Call the solver once, and return its result and a plain `EpochRecord` tuple for each epoch.

    Updates ``state.epoch``, ``solver`` and ``seconds``, which excludes the time spent on checkpoints.
    """
    initial_step = state.step
    initial_rows_read = state.rows_read
    initial_seconds = state.seconds
    start_clock = time.perf_counter()

    def save_checkpoint() -> None:
        nonlocal start_clock
        state.seconds += time.perf_counter() - start_clock
        if monitor.save_checkpoint:
            monitor.save_checkpoint(state)
        start_clock = time.perf_counter()

    state.set_certificate(None)
    result = solver.run_epochs(state, max_epoch_count, save_checkpoint)
    state.seconds += time.perf_counter() - start_clock
    epoch_count = len(result.losses)
    epochs = itertools.count(state.epoch + 1)
    state.epoch += epoch_count
    state.solver = solver.name

    steps: Iterable[float]
    rows_read: Iterable[float]
    seconds: Iterable[float]
    if result.totals:
        steps, rows_read, clocks = zip(*result.totals, strict=True)
        seconds = [initial_seconds + clock - start_clock for clock in clocks]
    else:
        steps = _accumulate_increment(initial_step, (state.step - initial_step) // epoch_count)
        rows_read = _accumulate_increment(initial_rows_read, (state.rows_read - initial_rows_read) // epoch_count)
        seconds = _accumulate_increment(initial_seconds, (state.seconds - initial_seconds) / epoch_count)
    columns = (epochs, steps, rows_read, seconds, result.losses, result.rates, *_NAN_COLUMNS)
    return result, list(zip(*columns, strict=False))  # some columns are unbounded iterators


def _accumulate_increment(initial: float, increment: float) -> Iterable[float]:
    """Return the unbounded sequence ``initial + increment``, ``initial + 2 * increment``, and so on."""
    return itertools.count(initial + increment, increment)


def _evaluate_epoch(
    problem: ObjectiveFunction,
    solver: Solver,
    state: TrainingState,
    criteria: StoppingCriteria,
    monitor: Monitor,
    record: EpochRecord,
) -> tuple[EpochRecord, Evaluation | None]:
    """Return ``record`` with the monitored quantities, and the exact objective if it was computed.

    Updates the certificate and the best epoch in ``state``.
    """
    params = solver.get_solution(state)
    evaluation = None
    if monitor.evaluates_every_epoch or criteria.gradient_tol:
        evaluation = solver.get_cached_evaluation(state)
        if evaluation is None or not evaluation.gradient.size:
            evaluation = problem.compute_value_and_gradient(params)
        gradient_norm = problem.compute_gradient_norm(params, evaluation)
        record = record._replace(loss=evaluation.objective, gradient_norm=gradient_norm)
    if monitor.compute_certificate and (certificate := monitor.compute_certificate(params)):
        state.set_certificate(certificate)
    if monitor.compute_validation_loss:
        record = record._replace(validation_loss=monitor.compute_validation_loss(params))
        if criteria.patience:
            update_best_epoch(state, record.validation_loss, params)
    return record, evaluation
