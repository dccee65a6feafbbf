"""One training run: initialize or resume the state, select the solver, run the loop, and assemble the result."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from schuss.data.blocks import Array, BlockSource
from schuss.errors import ConvergenceWarning, OptionError, format_option
from schuss.formulas.links import get_model_link
from schuss.formulas.losses import Perceptron
from schuss.options import Settings
from schuss.problem.optimal_null_model import fit_null_model
from schuss.problem.outliers import replace_clip_range
from schuss.problem.problem import Evaluation, Problem
from schuss.problem.statistics import FeatureStatistics
from schuss.solvers import selection
from schuss.solvers.base import Solver
from schuss.solvers.closed_form import ClosedFormSolver
from schuss.solvers.config import AUTO_TOL, SolverConfig
from schuss.solvers.convergence import StopReason
from schuss.solvers.default_tolerance import certify_at_auto_tol, choose_default_tol
from schuss.solvers.initialization import initialize_parameters
from schuss.solvers.newton.solver import build_subsampled_newton
from schuss.solvers.state import AlphaSearch, EpochRecord, TrainingState
from schuss.training import separation, update
from schuss.training.alpha_path import cross_validate
from schuss.training.checkpoint import Checkpoint
from schuss.training.curvature import CurvatureSummary, merge_curvature, summarize_curvature
from schuss.training.divergence import DivergenceDetector
from schuss.training.hyperparameters import Estimates, estimate_hyperparameters
from schuss.training.loop import EpochCallback, Monitor, run_training_loop
from schuss.training.result import FitResult
from schuss.training.stopping import StoppingCriteria

PACKAGE_PREFIX = os.path.dirname(os.path.dirname(__file__)) + os.sep

WORSE_THAN_NULL_FACTOR = 1.01
"""An unconverged run whose loss exceeds this multiple of the null model's says so in its ``stop_reason``."""


@dataclasses.dataclass
class TrainingRun:
    """The inputs of one run; `fit_linear_model` describes most of them. Call `compute_result` once."""

    problem: Problem
    config: SolverConfig
    settings: Settings
    validation_problem: Problem | None = None
    previous: FitResult | None = None
    observe: EpochCallback | None = None
    source: BlockSource | None = None
    lenient: bool = False
    get_feature_names: Callable[[], Sequence[str]] | None = None
    statistics: FeatureStatistics | None = dataclasses.field(default=None, init=False)
    """The feature statistics of all rows so far, if the solver needs them."""
    estimates: Estimates | None = None
    """The hyperparameters that are already estimated, and part of ``problem``."""
    checkpoint: Checkpoint | None = None
    is_start: bool = False

    @property
    def is_incremental(self) -> bool:
        """Whether this is a first-order run or an update, whose solver computes no certificate."""
        return self.config.optimizer is not None or self.previous is not None

    @property
    def searches_alpha(self) -> bool:
        """Whether ``alpha`` is selected on held-out rows."""
        alpha = self.settings.alpha
        return alpha == "cv" if isinstance(alpha, str) else isinstance(alpha, Collection)

    def compute_result(self) -> FitResult:
        """Run the solver, and warn if it did not converge. Resolves ``alpha`` in ``problem``, and ``config``."""
        checkpoint = self.checkpoint
        state = checkpoint.load_state(self.problem.shape) if checkpoint else None
        if self.previous is None and self.estimates is None:
            self.problem, self.estimates = estimate_hyperparameters(self.problem, self.settings)
        state = state or self._initialize_state()
        if state.alpha_search is not None:
            self.problem = self.problem.with_objective(alpha=state.alpha_search.alpha)
        criteria = self._build_criteria()
        monitor = self._build_monitor(criteria.tol, checkpoint)
        solver = self._build_solver(criteria)
        detector = DivergenceDetector(self.problem, self._iterate_reference_objectives)
        params, evaluation = run_training_loop(self.problem, solver, state, criteria, monitor, detector)
        del solver, monitor  # the result reuses the memory of their workspace
        state.solver_state = None

        tol = criteria.tol
        if tol is not None and self.settings.tol == "auto":
            if tol < AUTO_TOL and not (state.converged or state.is_stopped_by_user):
                certify_at_auto_tol(self.problem, state, params)
                if not (state.converged or self.settings.epochs or self.problem.is_separated(evaluation.objective)):
                    # The solver's damping depends on tol, and an ill-posed problem may stall only at the stricter one.
                    settings = self.settings.replace(tol=AUTO_TOL)
                    return dataclasses.replace(self, settings=settings, checkpoint=None).compute_result()
            tol = max(tol, AUTO_TOL)
        message = None if self.is_start else self._diagnose_outcome(state, params, tol)
        if message and not self.lenient:
            warnings.warn(message, ConvergenceWarning, skip_file_prefixes=(PACKAGE_PREFIX,))
        return self._build_result(state, params, evaluation)

    def _initialize_state(self) -> TrainingState:
        """Return the state before the first epoch, after cross-validating ``alpha`` if that was requested."""
        problem = self.problem
        settings = self.settings
        if self.previous is not None:
            return update.build_update_state(self.previous, problem)
        state = TrainingState(initialize_parameters(problem, settings.initial, self.config))
        if self.config.optimizer is None and settings.initial is None and self.estimates and self.estimates.names:
            state.params = self.estimates.params
        if self.searches_alpha:
            seed = self.config.seed
            grid = None if isinstance(settings.alpha, str) else settings.alpha
            tol = self.config.get_tol(settings) or AUTO_TOL
            path, alpha, params = cross_validate(problem, self.validation_problem, grid, tol, seed)
            state.alpha_search = AlphaSearch(alpha, path)
            if self.config.optimizer is None:
                state.params = params
        return state

    def _build_criteria(self) -> StoppingCriteria:
        """Return the stopping rules, with the defaults of ``tol`` and ``epochs`` resolved."""
        settings = self.settings
        tol = self.config.get_tol(settings)
        max_epochs = self.config.get_max_epochs(settings)
        if self.previous is not None:
            tol = None if settings.tol == "auto" else tol
            max_epochs = self.previous.epochs + (settings.epochs or 1)
        elif settings.tol == "auto" and settings.defaults_version >= 2 and self.config.optimizer is None:
            tol = choose_default_tol(self.problem)
        if isinstance(self.problem.loss, Perceptron) and tol is not None:
            raise OptionError(
                f"The perceptron's minimum is the zero vector, so it has no {format_option('tol')}. "
                f"Use {format_option('patience')} instead."
            )
        return StoppingCriteria(max_epochs, tol, settings.gradient_tol, settings.patience)

    def _build_monitor(self, tol: float | None, checkpoint: Checkpoint | None) -> Monitor:
        """Return the hooks that the loop calls after each epoch."""
        settings = self.settings
        compute_certificate = None
        if tol is not None and self.is_incremental:
            newton = build_subsampled_newton(self.problem, tol, self.config.seed, cold=False)
            compute_certificate = newton.compute_certificate
        is_quiet_update = settings.progress is None and self.previous is not None
        return Monitor(
            evaluates_every_epoch=settings.monitor == "full",
            compute_certificate=compute_certificate,
            compute_validation_loss=self.validation_problem.compute_mean_loss if self.validation_problem else None,
            callback=self.observe or (self._call_user_callback if settings.callback else None),
            save_checkpoint=checkpoint.save_state if checkpoint else None,
            progress=False if is_quiet_update else settings.progress,
        )

    def _call_user_callback(self, record: EpochRecord, params: Array) -> object:
        """Call ``settings.callback`` with the epoch's record and the coefficients in user units."""
        coef, intercept = self.problem.transform.to_user_units(params)
        if len(coef) == 1:
            return self.settings.callback(record._asdict() | {"coef": coef[0], "intercept": float(intercept[0])})
        return self.settings.callback(record._asdict() | {"coef": coef, "intercept": intercept})

    def _build_solver(self, criteria: StoppingCriteria) -> Solver:
        """Return the solver. Sets ``statistics``, and resolves the schedule in ``config``."""
        problem = self.problem
        config = self.config
        if config.optimizer is not None:
            from schuss.solvers.first_order.construction import build_first_order_solver, needs_density

            selection.check_unbounded(problem, f"the optimizer {config.optimizer.name!r}")
            if needs_density(problem, config):
                self.statistics = self._merge_statistics() or problem.feature_statistics
            rows_per_replica = problem.row_count // problem.executor.replica_count
            config = config.with_run_length(rows_per_replica, criteria.max_epochs)
            solver, self.config = build_first_order_solver(problem, config, self.statistics)
            return solver
        self.statistics = self._merge_statistics() or problem.sampled_statistics
        if self.previous is None:
            if closed_form_solver := self._build_closed_form_solver(criteria.tol):
                return closed_form_solver
            has_warm_start = self.searches_alpha or (self.estimates is not None and self.estimates.names)
            is_cold_start = self.settings.initial is None and not has_warm_start
            return selection.select_solver(problem, criteria.tol, config.seed, cold=is_cold_start)
        return update.build_update_solver(problem, config, self.settings, self.source, self.previous, self.statistics)

    def _build_closed_form_solver(self, tol: float | None) -> Solver | None:
        """Return the solver that only certifies the minimizer, if estimating ``alpha`` has found it."""
        if not (tol and self.estimates and self.estimates.is_exact and self.settings.initial is None):
            return None
        return ClosedFormSolver.build_if_certified(self.problem, tol, self.estimates.params)

    def _merge_statistics(self) -> FeatureStatistics | None:
        """Return the feature statistics of the earlier and the new rows, or None if there are no earlier ones."""
        if self.previous is None or self.previous.column_summary is None:
            return None
        return update.merge_feature_statistics(self.previous.column_summary, self.problem)

    def _iterate_reference_objectives(self) -> Iterator[float]:
        """Yield the objectives of the previous or initial model, of zero scores, and of the ``initial`` option."""
        problem = self.problem
        if self.lenient:
            yield np.inf
        if self.previous is not None:
            yield self.previous.objective
        elif not problem.targets.has_offset:
            yield problem.initial_model.loss
        yield problem.evaluate_null_model(np.zeros(problem.data_fit.output_count)).loss or 1.0
        if self.previous is None and self.settings.initial is not None:
            params = initialize_parameters(problem, self.settings.initial, self.config)
            yield problem.compute_value_and_gradient(params).objective

    def _diagnose_outcome(self, state: TrainingState, params: Array, tol: float | None) -> str | None:
        """Return the text of a `ConvergenceWarning`, or None. Revokes ``state.converged`` under quasi-separation."""
        if state.converged and self.previous is None:
            indices = separation.find_unbounded_columns(self.problem, params, state.gap or 0.0)
            if indices:
                names = self.get_feature_names() if self.get_feature_names else None
                state.converged = False
                state.stop(StopReason.UNBOUNDED, separation.describe_unbounded_columns(self.problem, indices, names))
                return f"The objective has no minimum: {state.stop_reason}."
        if tol is None or state.converged or state.is_stopped_by_user:
            return None
        gap_note = "" if state.gap is None else f" Its gap is at most {state.gap:.1e}."
        return f"Training ended before it reached {format_option('tol', tol)}: {state.stop_reason}.{gap_note}"

    def _summarize_curvature(self, state: TrainingState, params: Array) -> CurvatureSummary | None:
        """Return what a later proximal update needs. An estimator's ``partial_fit`` never makes one."""
        previous = self.previous
        if self.lenient or self.config.optimizer is not None or self.statistics is None:
            return None
        if previous is None:
            summary = summarize_curvature(self.problem, params, self.statistics, None)
            if self.problem.penalty.has_bounds:
                gradient = self.problem.compute_value_and_gradient(params).gradient[:, :-1].copy()
                summary = dataclasses.replace(summary, gradient=gradient)
            return summary
        if previous.curvature is None or previous.column_summary is None:
            return None
        gradient = np.zeros(0) if state.loss_gradient is None else state.loss_gradient[:, :-1].copy()
        old_statistics = FeatureStatistics(previous.column_summary)
        return merge_curvature(previous.curvature, old_statistics, self.problem, params, gradient)

    def _trim_state(self, state: TrainingState, params: Array) -> None:
        """Reduce ``state`` in place to what an update continues from."""
        if self.is_incremental and state.best_epoch is None:
            # The state keeps the last iterate, which goes with the moments; ``params`` may be an average.
            state.first_order = state.first_order.map_arrays(lambda array: array if len(array) else None)
            state.first_order.snapshot = None
        else:
            state.params = params
            state.first_order = state.first_order.map_arrays(lambda array: None)
        if not self.is_incremental:
            state.min_update_step = self.problem.row_count
        state.solver_state = None
        state.uses_fallback = False
        state.loss_gradient = None
        state.best_epoch = None
        state.alpha_search = None

    def _build_result(self, state: TrainingState, params: Array, evaluation: Evaluation) -> FitResult:
        """Return the result for the solution ``params``. It takes ownership of ``state``."""
        problem = self.problem
        previous = self.previous
        loss = problem.loss
        curvature = self._summarize_curvature(state, params)
        path = state.alpha_search.path if state.alpha_search else previous.path if previous else None
        self._trim_state(state, params)
        if problem.objective.target_transform.clip_range is not None:
            problem = replace_clip_range(problem, None)
            evaluation = problem.compute_value(params)
        target_transform = problem.objective.target_transform
        loss_unit = target_transform.unit**loss.degree

        explained = null_loss = null_intercept = None
        if previous is None:
            # A lenient caller needs only the order of magnitude.
            uses_initial_model = self.lenient or self.settings.defaults_version < 2
            null_model = problem.initial_model if uses_initial_model else fit_null_model(problem)
            null_loss = null_model.loss * loss_unit
            null_intercept = (null_model.intercept * target_transform.unit + target_transform.center).tolist()
            if null_model.loss:
                explained = 1 - evaluation.loss / null_model.loss
                is_worse = evaluation.loss > null_model.loss * WORSE_THAN_NULL_FACTOR
                if is_worse and not state.converged and not isinstance(loss, Perceptron):
                    state.stop_reason += ", and fits worse than a constant"

        coef, intercept = problem.transform.to_user_units(params)
        return FitResult(
            coef=coef,
            intercept=intercept,
            loss=loss,
            loss_name=loss.name,
            link=get_model_link(loss.link, target_transform.function),
            row_count=problem.row_count + (previous.row_count if previous else 0),
            objective=evaluation.objective,
            mean_loss=evaluation.loss * loss_unit,
            explained=explained,
            options=previous.options if previous else update.describe_fixed_options(self.settings),
            # A first fit releases the cached penalty, which has two values for each feature. Updates reuse it.
            objective_spec=problem.objective if previous else dataclasses.replace(problem.objective),
            config=self.config,
            state=state,
            column_summary=self.statistics.summary if self.statistics else None,
            path=path,
            rounds=problem.executor.round_count,
            null_loss=null_loss,
            null_intercept=null_intercept,
            curvature=curvature,
            estimated_options=previous.estimated_options
            if previous
            else self.estimates.names
            if self.estimates
            else (),
        )
