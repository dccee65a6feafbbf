"""The objective of a linear model, its optimum, and runs on it."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from schuss.backends.cpu.operator import CpuOperator
from schuss.data.blocks import Array, Block
from schuss.errors import DivergenceError
from schuss.experiments.in_memory import compute_linear_scores
from schuss.experiments.recording import record_epochs, record_updates
from schuss.experiments.studies.accuracy import build_accuracy_problem, compute_accuracy
from schuss.experiments.studies.base import LossSurface, Run, describe_objective, make_initial_record
from schuss.experiments.studies.surface import compute_loss_surface, count_detailed_epochs
from schuss.formulas.losses import Perceptron
from schuss.options import Settings
from schuss.problem.problem import Problem
from schuss.solvers.config import AUTO_TOL, SolverConfig
from schuss.solvers.initialization import initialize_parameters
from schuss.solvers.state import EpochRecord, History
from schuss.training.fit import solve_problem
from schuss.training.result import FitResult

OPTIMUM_OPTIONS = {"tol": 1e-7, "epochs": 300, "progress": False}

GRID_SIZE = 21

MAX_RECORDED_VALUES = 2**20
"""The maximum of epochs times parameters for a run that is evaluated after it has finished."""

PERFECT_FIT_FRACTION = 1e-9
"""A minimum below this fraction of the constant model's loss is too close to 0 to divide by."""


class _Trajectory(NamedTuple):
    """A fit, or None if it diverged; its history; and, if there is a path, its centered parameters by epoch."""

    fit: FitResult | None
    history: dict[str, Array]
    iterates: Array | None


class LinearStudy:
    """A `Study` of a linear model.

    Attributes
    ----------
    optimum : FitResult or None
        The automatic solver's fit, if it is certified.
    path_indices : ndarray or None
        The indices of the free parameters if there are exactly two, so that a run's path can be plotted.
    """

    def __init__(
        self,
        problem: Problem,
        validation_problem: Problem | None,
        block: Block | None,
        settings: Settings,
        get_feature_names: Callable[[], Sequence[str]],
    ) -> None:
        """Solve ``problem``. ``block`` holds its rows if they are in memory."""
        self.problem = problem
        self.optimum: FitResult | None = None
        self._validation_problem = validation_problem
        self._block = block
        self._get_feature_names = get_feature_names
        self.row_count = problem.row_count
        if not isinstance(problem.loss, Perceptron):
            fit = solve_problem(problem, Settings.parse(OPTIMUM_OPTIONS | {"alpha": settings.alpha}))
            self.problem = problem.with_objective(alpha=fit.alpha)
            if fit.gap is not None and fit.gap <= AUTO_TOL:
                self.optimum = fit
        free_indices = np.flatnonzero(problem.transform.free_mask)
        self.path_indices = free_indices if problem.data_fit.output_count == 1 and len(free_indices) == 2 else None

    @property
    def minimum(self) -> float | None:
        return self.optimum.objective if self.optimum else None

    def describe_loss(self) -> str:
        minimum = f"Its minimum is {self.minimum:.6g}." if self.optimum else "No minimum was found."
        return f"{describe_objective(self.problem)}. {minimum}"

    def run_optimizer(self, settings: Settings) -> Run:
        """Train with ``settings``, and return the run with its ``distance`` and ``excess`` if there is an optimum."""
        problem = self.problem
        settings = settings.replace(alpha=problem.objective.alpha)
        config = SolverConfig.from_settings(settings, problem.loss)
        initial_params = initialize_parameters(problem, settings.initial, config)
        # A warm-up epoch loads the kernels, so that the run's seconds exclude that.
        with contextlib.suppress(DivergenceError):
            solve_problem(problem, settings.replace(epochs=1, progress=False), self._validation_problem)
        run = None
        if self._can_defer_evaluation(settings, config):
            # Divergence discards the history, so such a run is repeated with a callback.
            with contextlib.suppress(DivergenceError):
                run = self._run_then_evaluate(settings, initial_params)
        if run is None:
            run = self._run_with_callback(settings, initial_params)
        if self.optimum is not None:
            run.history["excess"] = self._compute_excess(run.history["loss"], self.optimum.objective)
        path = None
        if run.iterates is not None:
            path = self._convert_to_path(self._insert_updates(run.iterates, run.history["step"], settings, config))
        if run.fit is None:
            return Run(run.history, None, path=path)
        return Run(
            run.history, run.fit.stop_reason, run.fit.config.schedule, path, run.fit.state.is_best_epoch_restored
        )

    def compute_surface(self, runs: Sequence[Run]) -> LossSurface | None:
        if self.path_indices is None:
            return None
        names = [*(f"coefficient of {name}" for name in self._get_feature_names()), "intercept"]
        optimum = self._convert_to_path(self.optimum.state.params)[0] if self.optimum else None
        parameter_names = [names[index] for index in self.path_indices]
        return compute_loss_surface(runs, self._evaluate_point, optimum, parameter_names, GRID_SIZE)

    def _evaluate_point(self, x: float, y: float) -> float:
        """Return the objective where the two free parameters are ``x`` and ``y`` in user units."""
        user_params = np.zeros(self.problem.shape)
        user_params[0, self.path_indices] = x, y
        params = self.problem.transform.from_user_units(user_params[:, :-1], user_params[:, -1])
        return self.problem.compute_value(params).objective

    def _convert_to_path(self, iterates: Array) -> Array:
        """Return the two free parameters of each iterate in user units, with shape (iterates, 2)."""
        coef, intercept = self.problem.transform.to_user_units(iterates.reshape(-1, self.problem.shape[1]))
        return np.column_stack([coef, intercept])[:, self.path_indices]

    def _can_defer_evaluation(self, settings: Settings, config: SolverConfig) -> bool:
        """Return whether `_run_then_evaluate` applies. On small data a callback costs more than its epoch."""
        if self._block is None or self._validation_problem or settings.gradient_tol or config.get_tol(settings):
            return False
        if config.optimizer is None or config.schedule == "backtracking" or settings.average:
            return False
        value_count = config.get_max_epochs(settings) * math.prod(self.problem.shape)
        return not self.problem.executor.is_parallel and value_count <= MAX_RECORDED_VALUES

    def _run_then_evaluate(self, settings: Settings, initial_params: Array) -> _Trajectory:
        """Run all the epochs without interruption, and then evaluate the parameters that each ended with."""
        assert self._block is not None
        problem = self.problem
        fit, epoch_params = record_epochs(problem, self._block, settings)
        iterates = np.concatenate([initial_params[None], epoch_params])
        history = {
            name: np.append(np.nan if name == "learning_rate" else 0, column) for name, column in fit.history.items()
        }
        operator = CpuOperator(self._block)
        row_indices = operator.transform_targets(problem.objective.target_transform).rows
        loss_sums = np.empty(len(iterates))
        gradient_sums = np.empty_like(iterates)
        with np.errstate(all="ignore"):
            for index, params in enumerate(problem.transform.to_stored(iterates)):
                loss_sum, _, gradient_sum, _ = operator.run_forward_pass(problem.data_fit, params, row_indices)
                loss_sums[index] = loss_sum
                gradient_sums[index] = gradient_sum
            gradients = problem.transform.gradient_from_stored(gradient_sums / problem.total_weight)
            history["loss"] = loss_sums / problem.total_weight + problem.penalty.compute_values(iterates).sum(axis=-1)
            history["gradient_norm"] = problem.objective.compute_gradient_norms(iterates, gradients)
        if self.optimum is not None:
            history["distance"] = self._compute_distance(iterates, self.optimum)
        return _Trajectory(fit, history, None if self.path_indices is None else iterates)

    def _run_with_callback(self, settings: Settings, initial_params: Array) -> _Trajectory:
        """Have the training loop evaluate each epoch as it ends. This works for every run."""
        records: list[tuple[float, ...]] = []
        distances: list[Array] = []
        iterates: list[Array] = []
        accuracies: list[float] = []
        accuracy_problem = build_accuracy_problem(self._validation_problem)

        def record_epoch(record: EpochRecord, params: Array) -> None:
            records.append(record)
            if self.optimum is not None:
                distances.append(self._compute_distance(params, self.optimum))
            if self.path_indices is not None:
                iterates.append(params.copy())
            if accuracy_problem is not None:
                stored_params = accuracy_problem.transform.to_stored(params)
                accuracies.append(compute_accuracy(accuracy_problem, compute_linear_scores, stored_params))

        record_epoch(self._evaluate_initial_params(initial_params), initial_params)
        fit = None
        with contextlib.suppress(DivergenceError):
            fit = solve_problem(self.problem, settings, self._validation_problem, record_epoch)
        history = History(records).to_columns()
        if distances:
            history["distance"] = np.array(distances)
        if accuracies:
            history["validation_accuracy"] = np.array(accuracies)
        return _Trajectory(fit, history, np.array(iterates) if iterates else None)

    def _evaluate_initial_params(self, params: Array) -> EpochRecord:
        """Return the record of epoch 0."""
        evaluation = self.problem.compute_value_and_gradient(params)
        validation_problem = self._validation_problem
        return make_initial_record(
            loss=evaluation.objective,
            gradient_norm=self.problem.compute_gradient_norm(params, evaluation),
            validation_loss=validation_problem.compute_mean_loss(params) if validation_problem else math.nan,
        )

    def _compute_distance(self, params: Array, optimum: FitResult) -> Array:
        """Return the Euclidean distance from ``optimum`` in standardized coordinates, over the last two axes."""
        difference = self.problem.transform.to_standardized(params - optimum.state.params)
        distance: Array = np.sqrt(np.square(difference).sum(axis=(-2, -1)))
        return distance

    def _compute_excess(self, objectives: Array, minimum: float) -> Array:
        """Return the suboptimality relative to ``minimum`` or, for a perfect fit, to the constant model's loss."""
        constant_loss = self.problem.initial_model.loss or 1.0
        reference = minimum if minimum > PERFECT_FIT_FRACTION * constant_loss else constant_loss
        excess: Array = (objectives - minimum).clip(0) / reference
        return excess

    def _insert_updates(self, iterates: Array, steps: Array, settings: Settings, config: SolverConfig) -> Array:
        """Return the epochs' ``iterates`` with those of the first updates, which are found by repeating them."""
        epoch_count = count_detailed_epochs(steps)
        update_count = int(steps[epoch_count])
        if self._block is None or config.optimizer is None or settings.average or update_count == epoch_count:
            return iterates
        updates, _ = record_updates(self.problem, self._block, settings.replace(patience=None), update_count)
        return np.array([iterates[0], *(update.params for update in updates), *iterates[epoch_count + 1 :]])
