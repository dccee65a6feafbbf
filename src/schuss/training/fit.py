"""The entry points of training: build the problem from a source of rows and the options, and run a solver on it."""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Protocol

from schuss.backends.executor import Executor
from schuss.backends.queries import Holdout
from schuss.backends.selection import open_executor
from schuss.data.block_store import check_coefficients_fit
from schuss.data.blocks import Array, BlockSource
from schuss.errors import OptionError, format_option
from schuss.features.constraints import FeatureConstraints
from schuss.options import OPEN_UNIT_INTERVAL, Settings, check_value
from schuss.problem.construction import build_problem
from schuss.problem.outliers import clip_outliers
from schuss.problem.problem import Problem
from schuss.solvers.config import SolverConfig
from schuss.training.checkpoint import Checkpoint, open_checkpoint
from schuss.training.hyperparameters import NO_ESTIMATES, Estimates
from schuss.training.loop import EpochCallback
from schuss.training.result import FitResult
from schuss.training.run import TrainingRun
from schuss.training.update import build_update_config, build_update_problem


class FeatureExpansion(Protocol):
    """Features that are computed from the stored rows and never stored, as those of an additive model are."""

    def wrap_executor(self, stored: Executor, /) -> Executor:
        """Return the executor of the current features."""

    def select_features(self, problem: Problem, checkpoint: Checkpoint | None, /) -> tuple[Problem, Estimates | None]:
        """Return the problem to solve, given the default one. It may have further features."""

    def convert_result(self, problem: Problem, fit: FitResult, /) -> FitResult:
        """Return ``fit`` with the coefficients of the encoder's features."""


def fit_linear_model(
    source: BlockSource,
    settings: Settings,
    classes: Array | None,
    *,
    validation: BlockSource | None = None,
    previous: FitResult | None = None,
    lenient: bool = False,
    get_feature_names: Callable[[], Sequence[str]] | None = None,
    constraints: FeatureConstraints | None = None,
    frozen: Array | None = None,
    expansion: FeatureExpansion | None = None,
    is_start: bool = False,
) -> FitResult:
    """Fit a linear model to ``source``, on any backend and executor.

    Parameters
    ----------
    source, validation
        The encoded training rows, and separate validation rows.
    settings
        The options.
    classes
        The class labels, or None for regression.
    previous
        A fit to continue, by default for one epoch.
    lenient
        Issue no warning, and report divergence only on overflow. The estimators diagnose the result themselves.
    get_feature_names
        Returns the names for messages about features.
    constraints
        The options ``unpenalized`` and ``monotonic``, resolved to features. An update keeps those of ``previous``.
    frozen
        A mask of the features whose coefficients stay 0 in a first fit, such as reference levels.
    expansion
        Computes the features from the rows of ``source``.
    is_start
        The caller goes on to the optimum, and diagnoses convergence and separation there.
    """
    check_coefficients_fit(source.feature_count, classes, settings)
    output_count = count_outputs(classes)
    validation_context = nullcontext() if validation is None else open_executor(validation, settings, output_count)
    with open_executor(source, settings, output_count) as executor, validation_context as validation_executor:
        holdouts = build_holdouts(settings, validation)
        checkpoint = open_checkpoint(
            settings, [executor, validation_executor], previous.state.params if previous else None
        )
        if expansion is not None:
            executor = expansion.wrap_executor(executor)
        if previous is None:
            problem, config = _prepare_first_fit(executor, settings, classes, holdouts, constraints, lenient=lenient)
            if frozen is not None:
                problem = problem.with_objective(frozen=problem.objective.frozen | frozen)
        else:
            problem = build_update_problem(executor, settings, previous, holdouts)
            config = build_update_config(settings, previous)
        estimates = None
        if expansion is not None:
            problem, estimates = expansion.select_features(problem, checkpoint)
            validation_executor = validation_executor and expansion.wrap_executor(validation_executor)
        run = TrainingRun(
            problem,
            config,
            settings,
            validation_problem=build_validation_problem(problem, holdouts, validation_executor),
            previous=previous,
            source=source,
            lenient=lenient,
            get_feature_names=get_feature_names,
            estimates=estimates,
            checkpoint=checkpoint,
            is_start=is_start,
        )
        result = run.compute_result()
        return result if expansion is None else expansion.convert_result(problem, result)


def solve_problem(
    problem: Problem,
    settings: Settings,
    validation_problem: Problem | None = None,
    observe: EpochCallback | None = None,
) -> FitResult:
    """Fit a ``problem`` that several runs share, with its hyperparameters already estimated.

    ``observe`` replaces ``callback``, and gets centered parameters.
    """
    config = SolverConfig.from_settings(settings, problem.loss)
    return TrainingRun(
        problem, config, settings, validation_problem, observe=observe, estimates=NO_ESTIMATES
    ).compute_result()


def count_outputs(classes: Array | None) -> int:
    """Return the number of scores for each row: one for each class if there are three or more, and otherwise 1."""
    return 1 if classes is None or len(classes) < 3 else len(classes)


def build_holdouts(settings: Settings, validation: BlockSource | None) -> tuple[Holdout, ...]:
    """Return the rows that a ``validation`` fraction excludes from training."""
    if settings.patience and settings.validation is None and validation is None:
        raise OptionError(
            f"{format_option('patience')} needs {format_option('validation')}: "
            "a fraction of the rows to hold out, or a second data set."
        )
    if validation is not None or settings.validation is None:
        return ()
    check_value("validation", settings.validation, OPEN_UNIT_INTERVAL)
    return (Holdout(int(settings.seed), 0.0, float(settings.validation)),)


def build_validation_problem(
    problem: Problem, holdouts: tuple[Holdout, ...], validation_executor: Executor | None
) -> Problem | None:
    """Return ``problem`` on the rows of ``validation_executor``, or else on the held-out rows, if there are any."""
    if validation_executor is not None:
        return problem.with_rows((), validation_executor)
    return problem.with_rows((holdouts[0]._replace(inside=True),)) if holdouts else None


def _prepare_first_fit(
    executor: Executor,
    settings: Settings,
    classes: Array | None,
    holdouts: tuple[Holdout, ...],
    constraints: FeatureConstraints | None,
    *,
    lenient: bool,
) -> tuple[Problem, SolverConfig]:
    """Return the problem and the configuration. A default fit with a robust loss has its outlying targets clipped."""
    build = functools.partial(build_problem, executor, settings, classes, holdouts, constraints=constraints)
    problem = build()
    config = SolverConfig.from_settings(settings, problem.loss)
    # An estimator always passes a tol, and its first-order rules are scikit-learn's.
    is_default_fit = config.optimizer is None if lenient else settings.tol == "auto"
    has_linear_tails = isinstance(settings.loss, str) and problem.loss.has_linear_tails
    if has_linear_tails and is_default_fit and settings.defaults_version >= 2:
        problem = clip_outliers(problem, build, _solve_pilot)
    return problem, config


def _solve_pilot(problem: Problem) -> Array:
    """Return the parameters of a default fit that shows no progress and issues no warning."""
    settings = Settings.parse({"progress": False})
    config = SolverConfig.from_settings(settings, problem.loss)
    return TrainingRun(problem, config, settings, lenient=True, estimates=NO_ESTIMATES).compute_result().state.params
