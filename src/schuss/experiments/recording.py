"""Record the parameters of a first-order run after each update or epoch. The backend's kernels take every step."""

import contextlib
import enum
import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from schuss.backends.cpu.operator import CpuOperator
from schuss.backends.queries import OptimizerState, UpdateConfig
from schuss.data.blocks import Array, Block
from schuss.errors import ConvergenceWarning, DivergenceError
from schuss.experiments.in_memory import replace_operator
from schuss.options import Settings
from schuss.problem.problem import Problem
from schuss.solvers.state import EpochRecord
from schuss.training.fit import solve_problem
from schuss.training.loop import EpochCallback
from schuss.training.result import FitResult

EPOCH_TOTAL_COUNT = 2
"""The columns of `CpuOperator.run_epochs` before any recorded parameters: the loss sum, then the penalty."""

type EpochKernel = Callable[[UpdateConfig, OptimizerState, int, Array, Array], Array]
"""An operator's ``run_in_order(config, state, step, rates, orders)``."""


class Update(NamedTuple):
    """One batch, its learning rate, and the solver's parameters after its step."""

    row_indices: Array
    learning_rate: float
    params: Array


class RunOutcome(enum.Enum):
    """How a recorded run ended."""

    FINISHED = enum.auto()
    TRUNCATED = enum.auto()
    DIVERGED = enum.auto()


class UpdateLimitReached(Exception):
    """Ends a run once the maximum number of updates is recorded."""


class UpdateRecorder:
    """Collects the first ``max_update_count`` updates of a run on ``row_count`` rows, and then ends the run."""

    def __init__(self, row_count: int, max_update_count: int) -> None:
        self._row_count = row_count
        self._max_update_count = max_update_count
        self._updates: list[Update] = []

    def record_update(self, row_indices: Array, rate: float, params: Array) -> None:
        if len(self._updates) == self._max_update_count:
            raise UpdateLimitReached
        self._updates.append(Update(row_indices, rate, params.copy()))

    def run_batches(
        self,
        run_in_order: EpochKernel,
        config: UpdateConfig,
        state: OptimizerState,
        step: int,
        rates: Array,
        orders: Array,
    ) -> Array:
        """Return what ``run_in_order`` would for the other arguments, but call it for one batch at a time."""
        totals = np.zeros((len(orders), EPOCH_TOTAL_COUNT))
        batch_index = 0
        for epoch_totals, order in zip(totals, orders, strict=True):
            for start in range(0, len(order), config.batch_size):
                row_indices = order[start : start + config.batch_size]
                batch_rates = rates[batch_index:] if len(rates) > 1 else rates
                loss_sum, penalty = run_in_order(config, state, step + batch_index, batch_rates, row_indices[None])[0]
                epoch_totals[0] += loss_sum
                epoch_totals[1] = penalty
                self.record_update(row_indices, float(batch_rates[0]), state.params)
                batch_index += 1
        return totals

    def record_run(self, train: Callable[[EpochCallback], object]) -> tuple[list[Update], RunOutcome]:
        """Call ``train`` with a callback for each epoch. Return the updates, and how the run ended."""
        try:
            with ignore_convergence_warnings():
                train(self._record_full_batch_update)
        except UpdateLimitReached:
            return self._updates, RunOutcome.TRUNCATED
        except DivergenceError:
            return self._updates, RunOutcome.DIVERGED
        return self._updates, RunOutcome.FINISHED

    def _record_full_batch_update(self, record: EpochRecord, params: Array) -> None:
        """Record a step that bypassed the epoch kernel, as backtracking and some other full-batch steps do."""
        if record.step > len(self._updates):
            self.record_update(np.arange(self._row_count, dtype=np.uint32), record.learning_rate, params)


class _UpdateRecordingOperator(CpuOperator):
    """Calls the epoch kernel for one batch at a time, and records each result."""

    def __init__(self, recorder: UpdateRecorder, block: Block, first_row: int) -> None:
        super().__init__(block, first_row)
        self._recorder = recorder

    def run_in_order(
        self, config: UpdateConfig, state: OptimizerState, step: int, rates: Array, order: Array, is_shuffled: bool
    ) -> Array:
        run_in_order = functools.partial(super().run_in_order, is_shuffled=False)
        return self._recorder.run_batches(run_in_order, config, state, step, rates, order)


class _EpochRecordingOperator(CpuOperator):
    """Appends to ``epoch_params`` the flattened parameters after each epoch of a kernel call."""

    records_params = True

    def __init__(self, epoch_params: list[Array], block: Block, first_row: int) -> None:
        super().__init__(block, first_row)
        self._epoch_params = epoch_params

    def run_epochs(self, config: UpdateConfig, state: OptimizerState, step: int, rates: Array, keys: Array) -> Array:
        results = super().run_epochs(config, state, step, rates, keys)
        self._epoch_params.append(results[:, EPOCH_TOTAL_COUNT:])
        return results[:, :EPOCH_TOTAL_COUNT]


def record_epochs(problem: Problem, block: Block, settings: Settings) -> tuple[FitResult, Array]:
    """Return the fit, and the parameters after each epoch. Without a callback, one kernel call runs many epochs."""
    epoch_params: list[Array] = []
    recording_problem = replace_operator(problem, block, functools.partial(_EpochRecordingOperator, epoch_params))
    fit = solve_problem(recording_problem, settings.replace(monitor="running"))
    return fit, np.concatenate(epoch_params).reshape(-1, *problem.shape)


def record_updates(
    problem: Problem, block: Block, settings: Settings, max_update_count: int
) -> tuple[list[Update], RunOutcome]:
    """Return the first ``max_update_count`` updates of a run, and how it ended."""
    recorder = UpdateRecorder(block.row_count, max_update_count)
    recording_problem = replace_operator(problem, block, functools.partial(_UpdateRecordingOperator, recorder))
    settings = settings.replace(progress=False)
    return recorder.record_run(lambda observe: solve_problem(recording_problem, settings, observe=observe))


def ignore_convergence_warnings() -> contextlib.AbstractContextManager[object]:
    """Return a context that ignores `ConvergenceWarning`: an experiment's table reports how each run ended."""
    return warnings.catch_warnings(action="ignore", category=ConvergenceWarning)
