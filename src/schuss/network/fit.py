"""The entry point of a network's training: run the training loop on it, and assemble the result."""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np

from schuss.backends.selection import open_executor
from schuss.data.blocks import Array, BlockSource
from schuss.features.encoder import Encoder
from schuss.formulas.links import get_model_link
from schuss.formulas.schedules import Constant
from schuss.network import defaults
from schuss.network.construction import (
    NetworkSetup,
    count_shards,
    count_steps_per_epoch,
    prepare_first_fit,
    prepare_update,
)
from schuss.network.problem import NetworkProblem
from schuss.network.result import Network
from schuss.network.solver import build_solver
from schuss.options import Settings
from schuss.problem.objective import Objective
from schuss.problem.optimal_null_model import fit_null_model
from schuss.problem.problem import Evaluation, Problem
from schuss.solvers.config import SolverConfig
from schuss.solvers.convergence import StopReason
from schuss.solvers.state import EpochRecord, TrainingState
from schuss.training.checkpoint import open_checkpoint
from schuss.training.divergence import DivergenceDetector
from schuss.training.fit import build_holdouts, build_validation_problem, count_outputs
from schuss.training.loop import EpochCallback, Monitor, run_training_loop
from schuss.training.result import FitResult
from schuss.training.run import WORSE_THAN_NULL_FACTOR
from schuss.training.stopping import StoppingCriteria
from schuss.training.update import describe_fixed_options


@dataclass(frozen=True)
class PlateauCriteria(StoppingCriteria):
    """Also stops once ``patience`` epochs lower the best validation loss by less than ``min_improvement`` of it."""

    min_improvement: float = 0.0
    first_epoch: int = 0
    """The epochs up to this one belong to earlier calls, and to other validation rows."""

    def apply_rules(self, state: TrainingState, record: EpochRecord, callback_result: object) -> None:
        super().apply_rules(state, record, callback_result)
        epoch_count = state.epoch - self.first_epoch
        if state.is_stopped or not (self.patience and self.min_improvement and epoch_count > self.patience):
            return
        losses = [each.validation_loss for each in state.history.get_last(epoch_count)]
        if min(losses[-self.patience :]) > min(losses[: -self.patience]) * (1 - self.min_improvement):
            reason = f"the validation loss fell by less than {100 * self.min_improvement:g}% in {self.patience} epochs"
            state.stop(StopReason.EARLY_STOPPING, reason)


def fit_network(
    source: BlockSource,
    settings: Settings,
    encoder: Encoder,
    *,
    validation: BlockSource | None = None,
    previous: FitResult | None = None,
) -> FitResult:
    """Fit a network to the rows of ``source``, which ``encoder`` encoded, or continue ``previous`` on them.

    Rows are held out only as ``settings.validation`` says; `defaults.resolve_validation` fills in its default.
    """
    output_count = count_outputs(encoder.classes)
    validation_context = nullcontext() if validation is None else open_executor(validation, settings, output_count)
    with open_executor(source, settings, output_count) as executor, validation_context as validation_executor:
        holdouts = build_holdouts(settings, validation)
        if previous is None:
            setup = prepare_first_fit(executor, settings, encoder, holdouts)
        else:
            setup = prepare_update(executor, settings, previous, holdouts)
        validation_base = build_validation_problem(setup.problem.base, holdouts, validation_executor)
        return run_network(setup, settings, validation_base, previous=previous)


def run_network(
    setup: NetworkSetup,
    settings: Settings,
    validation_base: Problem | None = None,
    *,
    previous: FitResult | None = None,
    observe: EpochCallback | None = None,
) -> FitResult:
    """Train from ``setup``, and consume its state. ``observe`` replaces ``callback``, and gets the flat parameters."""
    problem, config, state = setup
    criteria = _build_criteria(setup, settings, validation_base is not None, previous)
    config = config.with_run_length(problem.row_count, criteria.max_epochs)
    executors = [problem.base.executor]
    if validation_base is not None and validation_base.executor is not problem.base.executor:
        executors.append(validation_base.executor)
    checkpoint = open_checkpoint(settings, executors, previous.state.params if previous else None)
    initial_params = state.params.copy()
    if checkpoint:
        state = checkpoint.load_state(initial_params.shape, initial_params.dtype) or state

    def call_user_callback(record: EpochRecord, params: Array) -> object:
        return settings.callback(record._asdict() | {"layers": _build_network(problem, params).layers})

    def iterate_reference_objectives() -> Iterator[float]:
        yield problem.base.initial_model.loss
        yield problem.compute_value(initial_params).objective

    validation_problem = None if validation_base is None else NetworkProblem(validation_base, problem.config)
    monitor = Monitor(
        evaluates_every_epoch=settings.monitor == "full",
        compute_validation_loss=validation_problem.compute_mean_loss if validation_problem else None,
        callback=observe or (call_user_callback if settings.callback else None),
        save_checkpoint=checkpoint.save_state if checkpoint else None,
        progress=False if previous and settings.progress is None else settings.progress,
    )
    solver = build_solver(problem, config if previous is None else _scale_update_rate(setup, config, settings), state)
    detector = DivergenceDetector(problem, iterate_reference_objectives)
    params, evaluation = run_training_loop(problem, solver, state, criteria, monitor, detector)
    _trim_state(state, params, problem.config.has_moving_average)
    return _build_result(NetworkSetup(problem, config, state), params, evaluation, settings, previous)


def _build_criteria(
    setup: NetworkSetup, settings: Settings, has_validation: bool, previous: FitResult | None
) -> PlateauCriteria:
    """Return the stopping rules. A run with validation stops early, unless a named optimizer has its ``epochs``."""
    stops_early = has_validation and previous is None and (settings.epochs is None or defaults.is_automatic(settings))
    shard_row_count = math.ceil(setup.problem.row_count / count_shards(setup.problem.base, settings))
    steps_per_epoch = count_steps_per_epoch(setup.config, shard_row_count)
    numeric_count = len(setup.problem.config.inputs.numeric_features)
    patience = settings.patience
    if stops_early and "patience" not in settings.explicit_options:
        patience = defaults.choose_patience(numeric_count, steps_per_epoch)
    if previous is None:
        unvalidated_epochs = defaults.choose_unvalidated_epochs(settings, steps_per_epoch)
        max_epochs = settings.epochs or (defaults.MAX_EPOCHS if patience else unvalidated_epochs)
    else:
        max_epochs = previous.epochs + (settings.epochs or 1)
    default_improvement = 0.0 if settings.patience else defaults.choose_min_improvement(numeric_count)
    min_improvement = default_improvement if settings.tol == "auto" else float(settings.tol or 0)
    return PlateauCriteria(int(max_epochs), None, settings.gradient_tol, patience, min_improvement, setup.state.epoch)


def _scale_update_rate(setup: NetworkSetup, config: SolverConfig, settings: Settings) -> SolverConfig:
    """Return ``config`` with a lower rate for an update that is too short to average out the noise of its steps."""
    schedule = config.schedule
    is_default = setup.problem.config.has_moving_average and "learning_rate" not in settings.explicit_options
    if not (is_default and isinstance(schedule, Constant) and config.batch_size):
        return config
    step_count = (settings.epochs or 1) * setup.problem.row_count / config.batch_size
    return dataclasses.replace(config, schedule=Constant(schedule.rate * defaults.choose_update_factor(step_count)))


def _trim_state(state: TrainingState, params: Array, has_moving_average: bool) -> None:
    """Keep what an update needs: the moments, and the solution unless a running mean continues from the iterate."""
    first_order = state.first_order.map_arrays(lambda array: array if len(array) else None)
    first_order.snapshot = None
    if has_moving_average or state.is_best_epoch_restored or first_order.average_lag is None:
        state.params = params
        first_order.average_lag = None
    state.first_order = first_order
    state.best_epoch = None


def _build_network(problem: NetworkProblem, params: Array) -> Network:
    config = problem.config
    transform = problem.base.objective.target_transform
    return Network(
        architecture=config.architecture,
        inputs=config.inputs,
        params=params[0],
        target_center=transform.center,
        target_unit=transform.unit,
        dropout=config.dropout,
        weight_decay=config.weight_decay,
        has_moving_average=config.has_moving_average,
    )


def _build_result(
    setup: NetworkSetup, params: Array, evaluation: Evaluation, settings: Settings, previous: FitResult | None
) -> FitResult:
    """Return the result for the solution ``params``. It has no coefficients: its ``coef`` has no columns."""
    problem, config, state = setup
    base = problem.base
    transform = base.objective.target_transform
    loss_unit = transform.unit**base.loss.degree
    explained = null_loss = null_intercept = None
    if previous is None:
        null_model = fit_null_model(base)
        null_loss = null_model.loss * loss_unit
        null_intercept = (null_model.intercept * transform.unit + transform.center).tolist()
        explained = 1 - evaluation.loss / null_model.loss if null_model.loss else None
        if null_model.loss and evaluation.loss > null_model.loss * WORSE_THAN_NULL_FACTOR:
            state.stop_reason += ", and fits worse than a constant"
    output_count = base.data_fit.output_count
    return FitResult(
        coef=np.zeros((output_count, 0)),
        intercept=np.zeros(output_count),
        loss=base.loss,
        loss_name=base.loss.name,
        link=get_model_link(base.loss.link, transform.function),
        row_count=base.row_count + (previous.row_count if previous else 0),
        objective=evaluation.objective,
        mean_loss=evaluation.loss * loss_unit,
        explained=explained,
        options=previous.options if previous else describe_fixed_options(settings),
        objective_spec=Objective(
            transform, base.objective.alpha, 0.0, True, np.zeros(0), np.ones(0), np.zeros(0, bool)
        ),
        config=config,
        state=state,
        rounds=base.executor.round_count,
        null_loss=null_loss,
        null_intercept=null_intercept,
        network=_build_network(problem, params),
    )
