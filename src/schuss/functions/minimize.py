"""Minimize a user's function with the optimizers, schedules and training loop of the linear models."""

import functools
import math
from collections.abc import Iterator
from typing import Self

import numpy as np

from schuss.backends.cpu.function_operator import FunctionOperator
from schuss.backends.executor import BlockResult, EpochTask
from schuss.backends.queries import DataFit, OptimizerState, TargetTransform, UpdateConfig
from schuss.data.blocks import Array
from schuss.errors import DataError, OptionError, format_option
from schuss.formulas.losses import Loss
from schuss.formulas.penalty import Penalty
from schuss.formulas.schedules import Constant
from schuss.functions.result import Result
from schuss.options import Settings
from schuss.problem.problem import Evaluation
from schuss.solvers.base import Solver
from schuss.solvers.config import ScheduleSetting, SolverConfig
from schuss.solvers.first_order.learning_rates import round_rate
from schuss.solvers.first_order.solver import BacktrackingSolver, FirstOrderSolver
from schuss.solvers.state import EpochRecord, TrainingState
from schuss.training.divergence import DIVERGENCE_FACTOR, DivergenceDetector
from schuss.training.loop import EpochCallback, Monitor, run_training_loop
from schuss.training.stopping import StoppingCriteria

ADAPTIVE_RATE = 1e-3
"""The customary learning rate of Adam and RMSProp."""

FALLBACK_RATE = 0.01
"""The learning rate if the curvature at the initial point is 0 or not finite."""

CURVATURE_BATCH_COUNT = 8
POWER_ITERATION_COUNT = 10
FINITE_DIFFERENCE_STEP = 1e-5
"""Relative to the norm of the parameters."""


class FunctionProblem:
    """A user's function in the role of a `Problem`. It is also its own executor, with a single block."""

    block_count = 1
    is_resident = True
    is_parallel = False

    def __init__(self, operator: FunctionOperator) -> None:
        self.operator = operator
        self.row_count = operator.row_count
        self.total_weight = float(operator.row_count)

    @property
    def executor(self) -> Self:
        return self

    def run_epochs(
        self, task: EpochTask, state: OptimizerState, step: int, finished_block_count: int
    ) -> Iterator[BlockResult]:
        yield task(self.operator, 0, state, step)

    def compute_value_and_gradient(self, params: Array) -> Evaluation:
        loss = self.operator.compute_loss(params, self.operator.data)
        return Evaluation(loss, loss, self.operator.compute_gradient(params, self.operator.data))

    def compute_value(self, params: Array) -> Evaluation:
        """Include the gradient, which is the only sign of divergence when there is no loss function."""
        return self.compute_value_and_gradient(params)

    def compute_gradient_norm(self, params: Array, evaluation: Evaluation) -> float:
        return float(np.linalg.norm(evaluation.gradient))

    def check_rows(self) -> None:
        """Raise `DataError` if one of the user's NumPy arrays holds NaN or infinity."""
        for index, array in enumerate(self.operator.data):
            if isinstance(array, np.ndarray) and array.dtype.kind == "f" and not np.isfinite(array).all():
                first_row = np.argwhere(~np.isfinite(array))[0, 0]
                raise DataError(f"data[{index}] holds NaN or infinity, first in row {first_row}.")


def _estimate_curvature(operator: FunctionOperator, params: Array, batch_size: int, seed: int) -> float:
    """Return the largest Hessian eigenvalue among some random batches, by power iteration on finite differences."""
    rng = np.random.default_rng(seed)
    step_length = FINITE_DIFFERENCE_STEP * (1 + float(np.linalg.norm(params)))
    curvature = 0.0
    for _ in range(1 if batch_size == operator.row_count else CURVATURE_BATCH_COUNT):
        rows = np.sort(rng.choice(operator.row_count, batch_size, replace=False))
        batch = operator.take_rows(rows)
        gradient = operator.compute_gradient(params, batch)
        vector = rng.standard_normal(params.shape)
        for _ in range(POWER_ITERATION_COUNT):
            step = vector * (step_length / (np.linalg.norm(vector) or 1.0))
            vector = operator.compute_gradient(params + step, batch) - gradient
        curvature = max(curvature, float(np.linalg.norm(vector)) / step_length)
    return curvature


def _select_schedule(operator: FunctionOperator, config: UpdateConfig, params: Array, seed: int) -> Constant:
    """Return the customary rate for an adaptive optimizer, and otherwise half of 1 over the curvature at ``params``."""
    optimizer = config.optimizer
    if optimizer.adaptive:
        return Constant(ADAPTIVE_RATE * max(optimizer.caution(), 1.0))
    curvature = _estimate_curvature(operator, params, config.batch_size, seed)
    return Constant(round_rate(optimizer.caution() / (2 * curvature)) if 0 < curvature < math.inf else FALLBACK_RATE)


def _build_solver(
    problem: FunctionProblem, config: SolverConfig, params: Array, max_epochs: int
) -> tuple[Solver, ScheduleSetting]:
    """Return the solver for ``config``, with no penalty and no scaling of the parameters, and its schedule."""
    assert config.optimizer is not None
    update_config = UpdateConfig(
        data_fit=DataFit(Loss(), TargetTransform(0)),  # `FunctionOperator` does not read it.
        optimizer=config.optimizer,
        batch_size=min(config.batch_size or problem.row_count, problem.row_count),
        center=np.zeros(params.size),
        inverse_scale=np.ones(params.size),
        penalty=Penalty.create_zero(params.size),
        density=np.ones(params.size),
        l1_memory=0.0,
        average_from=config.average_from,
        max_gradient_norm=config.max_gradient_norm,
        has_intercept=False,
    )
    schedule = config.with_run_length(problem.row_count, max_epochs).schedule
    if schedule == "backtracking":
        if problem.operator.loss_function is None:
            raise OptionError(
                f"{format_option('learning_rate', 'backtracking')} needs the loss function, as {format_option('loss')}."
            )
        return BacktrackingSolver(problem, update_config), schedule
    if not callable(schedule):
        schedule = _select_schedule(problem.operator, update_config, params, config.seed)
    return FirstOrderSolver(problem, update_config, config.apply_warmup(schedule), config.shuffle_seed), schedule


def minimize_function(
    operator: FunctionOperator,
    initial_params: Array,
    settings: Settings,
    validation: FunctionOperator | None = None,
    observe: EpochCallback | None = None,
) -> tuple[Result, ScheduleSetting]:
    """Run the training loop on the functions of ``operator``. Return the result, and the schedule that it used.

    ``observe`` replaces ``settings.callback``, and gets flat parameters, like ``initial_params``.
    """
    problem = FunctionProblem(operator)
    state = TrainingState(initial_params.copy())
    config = SolverConfig.from_settings(settings, None)
    max_epochs = config.get_max_epochs(settings)
    solver, schedule = _build_solver(problem, config, state.params, max_epochs)

    def call_user_callback(record: EpochRecord, params: Array) -> object:
        return settings.callback(record._asdict() | {"params": operator.tree.unflatten(params)})

    @functools.cache
    def get_reference_objectives() -> list[float]:
        return [max(abs(operator.compute_loss(initial_params, operator.data)), 1.0)]

    criteria = StoppingCriteria(max_epochs, gradient_tol=settings.gradient_tol, patience=settings.patience)
    monitor = Monitor(
        evaluates_every_epoch=settings.monitor == "full",
        compute_validation_loss=validation.compute_mean_loss if validation else None,
        callback=observe or (call_user_callback if settings.callback else None),
        progress=settings.progress,
    )
    detector = DivergenceDetector(problem, get_reference_objectives)
    params, evaluation = run_training_loop(problem, solver, state, criteria, monitor, detector)
    if operator.loss_function is None:
        # A parabola's gradient grows as the square root of its value.
        initial_norm = float(np.linalg.norm(operator.compute_gradient(initial_params, operator.data)))
        if problem.compute_gradient_norm(params, evaluation) > math.sqrt(DIVERGENCE_FACTOR) * max(initial_norm, 1.0):
            detector.raise_error(state.history.get_last(1)[0])
    result = Result(
        params=operator.tree.unflatten(params),
        history=state.history.to_columns(),
        stop_reason=state.stop_reason,
        loss=evaluation.objective,
        validation_loss=validation.compute_mean_loss(params) if validation else None,
    )
    return result, schedule
