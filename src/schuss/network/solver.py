"""The first-order solvers on a network, and their default learning rates."""

import dataclasses
import math

import numpy as np

from schuss.backends.cpu.operator import CpuOperator
from schuss.backends.queries import Subsample, UpdateConfig
from schuss.data.blocks import Array, Block
from schuss.errors import OptionError, format_option
from schuss.formulas.optimizers import SVRG
from schuss.formulas.penalty import Penalty
from schuss.formulas.schedules import Constant
from schuss.network.operator import NetworkOperator
from schuss.network.problem import NetworkProblem
from schuss.solvers.base import CheckpointHook, Solver, StepResult
from schuss.solvers.config import SolverConfig
from schuss.solvers.first_order.epoch_task import compute_rates
from schuss.solvers.first_order.learning_rates import round_rate
from schuss.solvers.first_order.solver import BacktrackingSolver, FirstOrderSolver, get_optimizer_state
from schuss.solvers.state import TrainingState

MAX_BUFFERED_ROWS = 2**13
"""A larger batch of all rows accumulates its gradient, instead of keeping the activations of every row."""

ADAPTIVE_RATE = 1e-3
MAX_PLAIN_RATE = 0.1

POWER_ITERATION_COUNT = 8
MAX_CURVATURE_ROWS = 1024
FINITE_DIFFERENCE_LENGTH = 0.1
"""Long enough to average over the non-smooth points of ReLU, and over the rounding errors of float32."""


class FullBatchSolver(FirstOrderSolver):
    """Takes one update an epoch, from the gradient that a pass over all blocks accumulates."""

    problem: NetworkProblem

    def run_epochs(self, state: TrainingState, max_epoch_count: int, save_checkpoint: CheckpointHook) -> StepResult:
        problem = self.problem
        rate = float(compute_rates(self.schedule, state.step, 1)[0])
        evaluation = problem.compute_value_and_gradient(state.params)
        no_rows = Block(np.empty((0, problem.config.inputs.feature_count), state.params.dtype), np.empty(0))
        optimizer_state = get_optimizer_state(self.config, state)
        operator = NetworkOperator(CpuOperator(no_rows), problem.config)
        operator.apply_gradient(self.config, optimizer_state, evaluation.gradient, state.step, rate)
        state.step += 1
        state.rows_read += problem.row_count
        return StepResult([evaluation.objective], [rate])


def needs_full_gradient(config: SolverConfig, row_count: int, is_one_block: bool) -> bool:
    """Return whether a step uses the gradient over all rows from a separate pass, which has no dropout."""
    is_full_batch = (config.batch_size or row_count) >= row_count
    is_buffered = is_one_block and row_count <= MAX_BUFFERED_ROWS
    return (
        (is_full_batch and not is_buffered) or isinstance(config.optimizer, SVRG) or config.schedule == "backtracking"
    )


def build_solver(problem: NetworkProblem, config: SolverConfig, state: TrainingState) -> Solver:
    """Return the solver for a ``config`` whose schedule is resolved, and allocate its arrays in ``state``."""
    assert config.optimizer is not None
    update_config = UpdateConfig(
        data_fit=problem.base.data_fit,
        optimizer=config.optimizer,
        batch_size=min(config.batch_size or problem.row_count, problem.row_count),
        # The network's kernel reads none of these four: its inputs are scaled, and its penalty is in `NetworkConfig`.
        center=np.zeros(1),
        inverse_scale=np.ones(1),
        penalty=Penalty.create_zero(1),
        density=np.ones(1),
        l1_memory=0.0,
        average_from=config.average_from,
        max_gradient_norm=config.max_gradient_norm,
    )
    get_optimizer_state(update_config, state)
    state.first_order = state.first_order.map_arrays(lambda array: array.astype(state.params.dtype, copy=False))
    if not callable(config.schedule):
        return _build_backtracking_solver(problem, update_config)
    schedule = config.apply_warmup(config.schedule)
    is_one_block = problem.is_resident and problem.block_count == 1
    if isinstance(config.optimizer, SVRG) and update_config.batch_size == problem.row_count:
        raise OptionError(
            f"With {format_option('model', 'mlp')}, {format_option('optimizer', 'svrg')} needs a "
            f"{format_option('batch_size')} below the {problem.row_count:,} rows. On all rows it is 'gd'."
        )
    if needs_full_gradient(config, problem.row_count, is_one_block) and not isinstance(config.optimizer, SVRG):
        return FullBatchSolver(problem, update_config, schedule, None)
    return FirstOrderSolver(problem, update_config, schedule, config.shuffle_seed)


def _build_backtracking_solver(problem: NetworkProblem, update_config: UpdateConfig) -> Solver:
    """Return the line search, whose update takes a scale and a penalty for each parameter."""
    weight_mask = problem.config.architecture.create_weight_mask()
    penalty = Penalty(np.zeros(len(weight_mask)), problem.config.alpha * weight_mask)
    config = dataclasses.replace(update_config, inverse_scale=np.ones(len(weight_mask)), penalty=penalty)
    return BacktrackingSolver(problem, config)


def select_schedule(problem: NetworkProblem, config: SolverConfig, params: Array) -> Constant:
    """Return the customary rate for an adaptive optimizer, and otherwise half of 1 over a batch's initial curvature."""
    optimizer = config.optimizer
    assert optimizer is not None
    if optimizer.adaptive:
        return Constant(ADAPTIVE_RATE * optimizer.caution())
    sample_size = min(config.batch_size or problem.row_count, problem.row_count, MAX_CURVATURE_ROWS)
    curvature = _estimate_curvature(problem, params, Subsample(config.seed, sample_size / problem.row_count))
    rate = min(1 / (2 * curvature), MAX_PLAIN_RATE) if 0 < curvature < math.inf else MAX_PLAIN_RATE
    return Constant(round_rate(rate * optimizer.caution()))


def _estimate_curvature(problem: NetworkProblem, params: Array, subsample: Subsample) -> float:
    """Return the Hessian's largest eigenvalue on ``subsample``, by power iteration on finite differences."""
    gradient = problem.compute_value_and_gradient(params, subsample).gradient
    vector = gradient
    for _ in range(POWER_ITERATION_COUNT):
        step = vector * (FINITE_DIFFERENCE_LENGTH / (np.linalg.norm(vector) or 1.0))
        vector = problem.compute_value_and_gradient(params + step, subsample).gradient - gradient
    return float(np.linalg.norm(vector)) / FINITE_DIFFERENCE_LENGTH
