"""Continue a finished fit on new rows. The objective's definition is fixed, and the optimizer's state carries over."""

import dataclasses

import numpy as np

from schuss.backends.executor import Executor
from schuss.backends.queries import Holdout
from schuss.backends.summaries import ColumnSummary, Moments
from schuss.data.blocks import Array, BlockSource
from schuss.errors import OptionError, format_option
from schuss.formulas.losses import Loss
from schuss.formulas.optimizers import GD
from schuss.formulas.schedules import CosineDecay
from schuss.options import ROW_OPTIONS, Settings, get_option_names
from schuss.problem.construction import check_targets
from schuss.problem.problem import Problem
from schuss.problem.statistics import FeatureStatistics, summarize_targets
from schuss.solvers import selection
from schuss.solvers.base import Solver
from schuss.solvers.config import SolverConfig, parse_optimizer, parse_schedule
from schuss.solvers.state import TrainingState
from schuss.training.checkpoint import to_canonical_string
from schuss.training.result import FitResult

FIXED_OPTIONS = [
    name
    for name in [*get_option_names("model", "objective"), "optimizer", "average", "initial"]
    if name not in ROW_OPTIONS
]
"""The options that an update may repeat but not change."""

_FIXED_DEFAULTS = {name: to_canonical_string(getattr(Settings, name)) for name in FIXED_OPTIONS}


def describe_fixed_options(settings: Settings) -> dict[str, str | bool]:
    """Return `FitResult.options` for a first fit."""
    explicit_names = settings.explicit_options.intersection(FIXED_OPTIONS)
    explicit = {name: to_canonical_string(getattr(settings, name)) for name in explicit_names}
    return {**_FIXED_DEFAULTS, **explicit, "standardize": bool(settings.standardize)}


def build_update_problem(
    executor: Executor, settings: Settings, previous: FitResult, holdouts: tuple[Holdout, ...]
) -> Problem:
    """Return the objective of ``previous`` on the rows of ``executor``."""
    _check_fixed_options(settings, previous)
    loss = previous.loss or settings.loss
    if not isinstance(loss, Loss):
        raise OptionError(
            f"The model was trained with your own loss, {previous.loss_name}. "
            f"Pass it as {format_option('loss')} to go on."
        )
    objective = previous.objective_spec
    if executor.feature_count > len(objective.scale):
        objective = objective.pad_features(executor.feature_count)
    if holdouts != objective.target_transform.holdouts:
        target_transform = objective.target_transform._replace(holdouts=holdouts)
        objective = dataclasses.replace(objective, target_transform=target_transform)
    targets = summarize_targets(executor, objective.target_transform)
    # The earlier rows had a positive target, so the new targets may all be 0.
    check_targets(loss, targets.min_target, targets.max_target or np.finfo(float).tiny)
    problem = Problem(executor, loss, objective, targets)
    if objective.frozen.any():
        statistics = problem.feature_statistics
        is_still_constant = (statistics.variance <= 0) & (statistics.mean == objective.center)
        problem = problem.with_objective(frozen=objective.frozen & is_still_constant)
    return problem


def _check_fixed_options(settings: Settings, previous: FitResult) -> None:
    """Raise `OptionError` if one of `FIXED_OPTIONS` differs from both its original and its resolved value."""
    optimizer = previous.config.optimizer
    resolved = {"loss": previous.loss_name, "alpha": previous.alpha, "standardize": previous.options["standardize"]}
    for name in settings.explicit_options.intersection(FIXED_OPTIONS):
        value = getattr(settings, name)
        original = previous.options.get(name, _FIXED_DEFAULTS[name])  # a format 1 model lacks the later options
        expected = to_canonical_string(resolved[name]) if name in resolved else original
        if to_canonical_string(value) in (original, expected):
            continue
        if name == "optimizer" and optimizer is not None and parse_optimizer(value) == optimizer:
            continue
        raise OptionError(
            f"The model was trained with {format_option(name)} set to {expected}, "
            f"so it cannot be updated with {to_canonical_string(value)}. "
            "Leave the option out, or train a new model."
        )


def build_update_config(settings: Settings, previous: FitResult) -> SolverConfig:
    """Return the configuration of ``previous``, overridden by the explicit options of ``settings``."""
    config = previous.config
    explicit = settings.explicit_options
    for option, name in config.missing_options:
        if option not in explicit:
            raise OptionError(
                f"The model was trained with your own {option}, {name}. Pass it as {format_option(option)} to go on."
            )
    if config.missing_options:
        optimizer = parse_optimizer(settings.optimizer) if "optimizer" in explicit else config.optimizer
        config = dataclasses.replace(config, optimizer=optimizer, missing_options=())
    if "shuffle" in explicit:
        config = dataclasses.replace(config, shuffle=bool(settings.shuffle))
    if "seed" in explicit:
        config = dataclasses.replace(config, seed=int(settings.seed))
    if "learning_rate" in explicit:
        config = dataclasses.replace(config, schedule=parse_schedule(settings.learning_rate))
    if settings.batch_size != "auto" and not isinstance(previous.config.optimizer, GD):
        batch_size = None if settings.batch_size == "all" else int(settings.batch_size)
        config = dataclasses.replace(config, batch_size=batch_size)
    config = config.with_step_options(settings)
    if previous.network is None:
        config = config.with_weight_decay(settings)

    if config.schedule == "backtracking" and not isinstance(config.optimizer, GD):
        raise OptionError(
            f"{format_option('learning_rate', 'backtracking')} needs a model "
            f"that was trained with {format_option('optimizer', 'gd')}."
        )
    if isinstance(config.schedule, CosineDecay) and previous.state.step >= (config.schedule.steps or np.inf):
        raise OptionError(
            f"The model's cosine schedule has fallen to 0. Give {format_option('learning_rate')} a value."
        )
    return config


def build_update_state(previous: FitResult, problem: Problem) -> TrainingState:
    """Return a copy of the state of ``previous`` that is ready to continue, with zeros for any new features."""
    state = previous.state.copy()
    state.clear_outcome()
    state.step = max(state.step, state.min_update_step)
    state.min_update_step = 0
    new_feature_count = problem.shape[1] - state.params.shape[1]

    def insert_zeros(array: Array) -> Array:
        return np.insert(array, [-1] * new_feature_count, 0.0, axis=-1)  # before the intercept

    if new_feature_count:
        state.params = insert_zeros(state.params)
        state.first_order = state.first_order.map_arrays(insert_zeros)
    return state


def merge_feature_statistics(previous_summary: ColumnSummary, problem: Problem) -> FeatureStatistics:
    """Return the statistics of the earlier rows and those of ``problem`` together."""
    padded = _pad_summary(previous_summary, problem.executor.feature_count)
    return FeatureStatistics(padded + problem.feature_statistics.summary)


def _pad_summary(summary: ColumnSummary, feature_count: int) -> ColumnSummary:
    """Return ``summary`` with all-zero features appended, up to ``feature_count``."""
    nonzero = summary.nonzero
    new_feature_count = feature_count - len(nonzero.weight)
    if not new_feature_count:
        return summary
    vectors = (np.pad(vector, (0, new_feature_count)) for vector in (nonzero.weight, nonzero.mean, nonzero.scatter))
    return ColumnSummary(summary.weight, Moments(*vectors), summary.entry_count)


def build_update_solver(
    problem: Problem,
    config: SolverConfig,
    settings: Settings,
    source: BlockSource | None,
    previous: FitResult,
    statistics: FeatureStatistics,
) -> Solver:
    """Return the solver that updates a model of the automatic solver. ``statistics`` covers old and new rows."""
    from schuss.solvers.first_order.construction import build_sgd_update_solver
    from schuss.solvers.first_order.online import build_online_solver
    from schuss.training.proximal_update import ProximalUpdateSolver

    old_summary = None
    if previous.curvature and previous.column_summary:  # a format 1 model has no curvature
        old_summary = _pad_summary(previous.column_summary, problem.executor.feature_count)
        if selection.should_use_proximal_update(settings, config):
            old_statistics = FeatureStatistics(old_summary)
            old_penalty = previous.objective_spec.pad_features(problem.executor.feature_count).penalty
            return ProximalUpdateSolver(
                problem, old_penalty, previous.curvature, old_statistics, statistics, config.seed
            )
    selection.check_unbounded(problem, "an update by SGD")
    if source is None or not selection.should_use_online_solver(settings, config):
        return build_sgd_update_solver(problem, config, statistics, bool(previous.options["standardize"]))
    return build_online_solver(
        problem, source, config.shuffle_seed, old_summary, previous.row_count, statistics.summary
    )
