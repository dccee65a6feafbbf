"""The solvers for a first-order optimizer: epochs of mini-batch updates on a schedule, or backtracking."""

import math
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from schuss.backends.cpu.epochs.dense_update import make_dense_update
from schuss.backends.cpu.epochs.epoch_kernel import LOSS_COLUMN, PENALTY_COLUMN
from schuss.backends.cpu.epochs.svrg import InKernelSVRGConfig
from schuss.backends.executor import BlockResult, EpochTask
from schuss.backends.queries import OptimizerState, UpdateConfig
from schuss.data.blocks import Array
from schuss.formulas.optimizers import SVRG
from schuss.formulas.update import SNAPSHOT_GRADIENT, SNAPSHOT_PARAMS
from schuss.problem.problem import Evaluation
from schuss.problem.transform import ParameterTransform
from schuss.solvers.base import CheckpointHook, StepResult
from schuss.solvers.first_order.epoch_task import EpochSequence, RateFunction, compute_rates
from schuss.solvers.state import TrainingState

MAX_ROWS_PER_TASK = 2**18
"""Short epochs are combined into one task of up to this many rows, which amortizes Python's overhead."""

MAX_FULL_BATCH_ROWS_PER_TASK = 2**21
"""The same limit for full-batch epochs, which need no memory for a shuffled order."""

INITIAL_BACKTRACKING_RATE = 1.0
MAX_BACKTRACKING_TRIALS = 200


class EpochExecutor(Protocol):
    """The part of `Executor` that these solvers use."""

    @property
    def block_count(self) -> int: ...

    @property
    def is_resident(self) -> bool: ...

    @property
    def is_parallel(self) -> bool: ...

    def run_epochs(
        self, task: EpochTask, state: OptimizerState, step: int, finished_block_count: int, /
    ) -> Iterator[BlockResult]: ...


class DifferentiableProblem(Protocol):
    """A linear model's `Problem`, or the user's function of `schuss.minimize`."""

    @property
    def row_count(self) -> int: ...

    @property
    def total_weight(self) -> float: ...

    @property
    def executor(self) -> EpochExecutor: ...

    def compute_value_and_gradient(self, params: Array, /) -> Evaluation: ...


def get_optimizer_state(config: UpdateConfig, state: TrainingState) -> OptimizerState:
    """Return the arrays of ``state`` that the optimizer updates in place, and allocate those that it lacks."""

    def allocate_if_missing(array: Array | None, depth: int) -> Array:
        return array if array is not None and len(array) == depth else np.zeros((depth, *state.params.shape))

    saved = state.first_order
    saved.moments = allocate_if_missing(saved.moments, config.optimizer.moments)
    saved.l1_residuals = allocate_if_missing(saved.l1_residuals, 2 if config.penalty.has_l1 else 0)
    saved.average_lag = allocate_if_missing(saved.average_lag, 1 if config.average_from >= 0 else 0)
    saved.snapshot = allocate_if_missing(saved.snapshot, 2 if isinstance(config.optimizer, SVRG) else 0)
    return OptimizerState(state.params, saved.moments, saved.l1_residuals, saved.average_lag, saved.snapshot)


def compute_solution(config: UpdateConfig, state: TrainingState) -> Array:
    """Return the Polyak-Ruppert average of the iterates if averaging has begun, and otherwise the last iterate."""
    averaged_count = state.step - config.average_from
    average_lag = state.first_order.average_lag
    if config.average_from < 0 or averaged_count <= 0 or average_lag is None:
        return state.params
    mean = state.params + average_lag[0] / averaged_count
    # An average is almost never exactly 0, so under an L1 penalty it takes the zeros of the last iterate.
    return np.where((state.params == 0) & (config.penalty.l1 > 0), 0.0, mean)


class FirstOrderSolver:
    """Runs ``config.optimizer`` at the rates of ``schedule``. A ``seed`` of None disables shuffling."""

    def __init__(
        self, problem: DifferentiableProblem, config: UpdateConfig, schedule: RateFunction, seed: int | None
    ) -> None:
        self.name = config.optimizer.name
        self.problem = problem
        self.config = config
        self.schedule = schedule
        self.seed = seed
        self._is_svrg = isinstance(config.optimizer, SVRG)
        self._takes_snapshots = self._is_svrg and not isinstance(config, InKernelSVRGConfig)
        self._is_full_batch = config.batch_size >= problem.row_count

    def get_solution(self, state: TrainingState) -> Array:
        return compute_solution(self.config, state)

    def get_cached_evaluation(self, state: TrainingState) -> None:
        return None

    def run_epochs(self, state: TrainingState, max_epoch_count: int, save_checkpoint: CheckpointHook) -> StepResult:
        if self._is_full_batch and not self._is_svrg and self.problem.executor.is_parallel:
            return self._take_full_gradient_step(state)
        return self._run_on_blocks(state, max_epoch_count, save_checkpoint)

    def _take_full_gradient_step(self, state: TrainingState) -> StepResult:
        """Take one update from the gradient over all rows, which threads or workers compute in parallel."""
        rate = float(compute_rates(self.schedule, state.step, 1)[0])
        evaluation = self.problem.compute_value_and_gradient(state.params)
        update = make_dense_update(self.config, get_optimizer_state(self.config, state))
        update(evaluation.gradient, state.step, rate)
        state.step += 1
        state.rows_read += self.problem.row_count
        return StepResult([evaluation.objective], [rate])

    def _choose_epoch_count(self, state: TrainingState, max_epoch_count: int) -> int:
        """Return how many epochs one task runs. Several need a single resident block, and no Python in between."""
        executor = self.problem.executor
        if executor.block_count > 1 or not executor.is_resident or self._takes_snapshots:
            return 1
        max_rows = MAX_FULL_BATCH_ROWS_PER_TASK if self._is_full_batch else MAX_ROWS_PER_TASK
        # Computing an epoch's penalty costs about one row for every 8 parameters.
        rows_per_epoch = self.problem.row_count + state.params.size // 8
        return max(1, min(max_epoch_count, max_rows // rows_per_epoch))

    def _run_on_blocks(self, state: TrainingState, max_epoch_count: int, save_checkpoint: CheckpointHook) -> StepResult:
        """Run the backend's epoch kernel on each block in turn, resuming an epoch that a checkpoint interrupted."""
        problem = self.problem
        progress = state.first_order
        optimizer_state = get_optimizer_state(self.config, state)
        epoch_count = self._choose_epoch_count(state, max_epoch_count)
        if self._takes_snapshots and not progress.finished_block_count:
            optimizer_state.snapshot[SNAPSHOT_PARAMS] = state.params
            optimizer_state.snapshot[SNAPSHOT_GRADIENT] = problem.compute_value_and_gradient(state.params).gradient
            state.rows_read += problem.row_count
        initial_penalty = self.config.penalty.compute_value(state.params) if self._is_full_batch else math.nan

        task = EpochSequence(self.config, self.schedule, self.seed, state.epoch, epoch_count)
        loss_sums = np.full(epoch_count, progress.partial_loss_sum)
        rates = [math.nan] * epoch_count
        penalties = [0.0] * epoch_count
        for result in problem.executor.run_epochs(task, optimizer_state, state.step, progress.finished_block_count):
            loss_sums += result.epoch_totals[:epoch_count, LOSS_COLUMN]
            state.step += result.step_count * epoch_count
            if result.step_count:
                rates = result.rates.tolist()
                penalties = result.epoch_totals[:epoch_count, PENALTY_COLUMN].tolist()
            progress.finished_block_count += 1
            progress.partial_loss_sum = float(loss_sums[0])
            if progress.finished_block_count < problem.executor.block_count:
                save_checkpoint()
        progress.finished_block_count = 0
        progress.partial_loss_sum = 0.0

        passes_per_epoch = 2 if isinstance(self.config, InKernelSVRGConfig) else 1
        state.rows_read += problem.row_count * epoch_count * passes_per_epoch
        if self._is_full_batch:
            # All losses of such an epoch are those at its start, so the penalty there makes the objective exact.
            penalties = [initial_penalty, *penalties[:-1]]
        objectives = loss_sums / problem.total_weight + penalties
        return StepResult(objectives.tolist(), rates)


class RecenteredSolver(FirstOrderSolver):
    """A `FirstOrderSolver` that steps in the coordinates of ``step_transform``, whose center is that of ``config``.

    Between calls, the state stays in the coordinates of ``state_transform``.
    """

    def __init__(
        self,
        problem: DifferentiableProblem,
        config: UpdateConfig,
        schedule: RateFunction,
        seed: int | None,
        state_transform: ParameterTransform,
        step_transform: ParameterTransform,
    ) -> None:
        super().__init__(problem, config, schedule, seed)
        self.state_transform = state_transform
        self.step_transform = step_transform

    def run_epochs(self, state: TrainingState, max_epoch_count: int, save_checkpoint: CheckpointHook) -> StepResult:
        state.params = self.state_transform.convert_to(self.step_transform, state.params)
        # A checkpoint within the epoch would save the parameters in the wrong coordinates.
        result = self._run_on_blocks(state, max_epoch_count, save_checkpoint=lambda: None)
        state.params = self.step_transform.convert_to(self.state_transform, state.params)
        return result


class BacktrackingSolver:
    """Proximal gradient descent with a backtracking line search.

    Each epoch starts from twice the last accepted rate, and halves it until the Armijo condition holds::

        objective(new) <= objective(old) - |new - old|^2 / (2 * rate)

    The norm is taken in standardized coordinates.
    """

    def __init__(self, problem: DifferentiableProblem, config: UpdateConfig) -> None:
        self.name = config.optimizer.name
        self.problem = problem
        self.config = config
        self._evaluation: Evaluation | None = None

    def get_solution(self, state: TrainingState) -> Array:
        return compute_solution(self.config, state)

    def get_cached_evaluation(self, state: TrainingState) -> Evaluation | None:
        return self._evaluation if self.config.average_from < 0 else None

    def run_epochs(self, state: TrainingState, max_epoch_count: int, save_checkpoint: CheckpointHook) -> StepResult:
        problem = self.problem
        evaluation = self._evaluation or problem.compute_value_and_gradient(state.params)
        if state.step == 0:  # A resumed run repeats this pass, but must report the same total.
            state.rows_read += problem.row_count
        last_rate = state.first_order.backtracking_rate
        first_rate = INITIAL_BACKTRACKING_RATE if last_rate is None else 2 * last_rate
        for halving_count in range(MAX_BACKTRACKING_TRIALS):
            rate = first_rate / 2**halving_count
            trial = state.copy()
            update = make_dense_update(self.config, get_optimizer_state(self.config, trial))
            update(evaluation.gradient, state.step, rate)
            trial_evaluation = problem.compute_value_and_gradient(trial.params)
            state.rows_read += problem.row_count
            min_decrease = self._compute_squared_norm(trial.params - state.params) / (2 * rate)
            if trial_evaluation.objective <= evaluation.objective - min_decrease:
                break
        state.params = trial.params
        state.first_order = trial.first_order
        state.first_order.backtracking_rate = rate
        state.step += 1
        self._evaluation = trial_evaluation
        return StepResult([trial_evaluation.objective], [rate])

    def _compute_squared_norm(self, change: Array) -> float:
        """Return the squared norm of a ``change`` of the free parameters, in standardized coordinates."""
        inverse_scale = self.config.inverse_scale
        free_mask = inverse_scale != 0
        standardized = (change[:, free_mask] / inverse_scale[free_mask]).ravel()
        return float(standardized @ standardized)
