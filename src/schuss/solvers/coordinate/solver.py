"""Proximal Newton steps in a working set of coefficients, for a smooth loss and a penalty with an L1 term.

An epoch minimizes the quadratic model in the non-zero coefficients and those that most violate optimality, searches the
line to that point, and computes the full gradient ``g`` of the mean loss ``L``. No loss is negative, so for ``t`` in
[0, 1], ``t`` times a row's tangent is a minorant of its loss. That gives the duality gap::

    G(t) = (1 - t) L + penalty(w) + t g'w + sum_j max(t |g_j| - l1_j, 0)^2 / (2 l2_j)

It is evaluated at the largest ``t`` that makes the last sum 0 and, if there is an L2 term, at 1. For the losses in
`CONCAVE_CURVATURE_LOSSES`, the tangent of ``t`` times the slope is a closer minorant, and ``(1 - t) L`` can be replaced
by ``(1 - t)^2`` times the mean of the squared derivative over the curvature: Pearson's statistic.

References
----------
G.-X. Yuan, C.-H. Ho and C.-J. Lin. An improved GLMNET for L1-regularized logistic regression. Journal of Machine
Learning Research 13, 1999-2030, 2012.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from schuss.backends.cpu.operator import CpuOperator
from schuss.backends.local_executor import LocalExecutor
from schuss.data.blocks import Array
from schuss.formulas.losses import Binomial, LogLoss, MeanSquaredError, Poisson, SquaredError, SquaredHinge
from schuss.formulas.penalty import Penalty, compute_elastic_net
from schuss.problem.problem import Problem
from schuss.solvers import certified
from schuss.solvers.certified import CertifiedSolver, EpochOutcome
from schuss.solvers.convergence import compute_absolute_tolerance
from schuss.solvers.coordinate.columns import Coordinates, DenseColumns, SparseColumns, select_candidates_kernel
from schuss.solvers.coordinate.model import WorkingSetModel
from schuss.solvers.state import SolverState, TrainingState

CONCAVE_CURVATURE_LOSSES = {MeanSquaredError, SquaredError, LogLoss, Binomial, SquaredHinge, Poisson}
"""The losses whose second derivative is a concave function of their first. A subclass may have other formulas."""

MIN_RELATIVE_CURVATURE = 1e-4
"""Times the null model's, the least curvature of a row whose loss has none."""

CANDIDATE_FRACTION = 0.95
"""A coefficient is a candidate if its gradient is above this fraction of ``l1``, since a step may push it over."""

MIN_GROWTH = 400
MIN_GROWTH_FRACTION = 0.02
GROWTH_FACTOR = 2
"""The working set adds the greatest of: a count, a fraction of all coefficients, a multiple of the non-zero ones."""

PARTIAL_REDUCTION = 0.5
COMPLETE_REDUCTION = 0.1
"""How far an epoch reduces the error: if the working set omits a violation, and if it does not."""

MIN_ERROR = 0.8

MAX_PEARSON_VIOLATION = 0.05
"""Above this value of ``1 - t`` the solver is too far from the minimum for the closer minorant to end the run."""

STALL_WINDOW = 8
MAX_EPOCHS = 200


@dataclass
class CoordinateState(SolverState):
    """The non-zero parameters and the intercepts, by their sorted ``column * output_count + output``."""

    tag = "coordinate_descent"

    indices: Array
    values: Array
    objective_history: list[float] = field(default_factory=list)
    gap_history: list[float] = field(default_factory=list)


class Point(NamedTuple):
    """The objective at some parameters, and each row's unweighted terms, of shape (rows, outputs)."""

    objective: float
    mean_loss: float
    derivatives: Array
    curvatures: Array


class Candidates(NamedTuple):
    """The coordinates that are non-zero or nearly violate optimality, their values, and the loss's gradient."""

    indices: Array
    coordinates: Coordinates
    values: Array
    gradient: Array


class CoordinateSolver(CertifiedSolver):
    """See the module's docstring. The rows must be one block in host memory, which this solver copies."""

    name = "coordinate descent"

    def __init__(self, problem: Problem, tol: float, seed: int) -> None:
        super().__init__(problem, tol)
        assert isinstance(problem.executor, LocalExecutor)
        operator = problem.executor.get_operator(0)
        assert isinstance(operator, CpuOperator)
        self.operator = operator
        self.seed = seed
        self.has_concave_curvature = type(problem.loss) in CONCAVE_CURVATURE_LOSSES
        _, weight, offset, self.rows = operator.transform_targets(problem.data_fit.target_transform)
        self.weights = (np.ones(len(self.rows)) if weight is None else weight[self.rows]) / problem.total_weight
        self.offsets = 0.0 if offset is None else offset[self.rows]
        mean = problem.sampled_statistics.mean * problem.objective.fit_intercept
        self.matrix = (SparseColumns if operator.is_sparse else DenseColumns)(operator, self.rows, mean)
        self.transform = problem.transform.with_center(self.matrix.shift)
        self.output_count, width = problem.shape
        self.intercept_indices = np.arange((width - 1) * self.output_count, width * self.output_count)
        self.gradient = np.empty((width, self.output_count))
        self.candidate_buffer = np.empty(self.gradient.size, np.intp)
        null_model = problem.initial_model
        self.intercept_radius = math.sqrt(2 * null_model.loss / null_model.curvature) or 1.0
        """The assumed bound on an intercept's distance from its optimum: that which doubles the null model's loss."""
        self.set_penalty(problem)

    def set_penalty(self, problem: Problem) -> None:
        """Prepare for a ``problem`` that differs only in ``alpha``, and for a new state."""
        self.problem = problem
        self.thresholds = np.where(
            problem.transform.free_mask, CANDIDATE_FRACTION * problem.penalty.l1, np.finfo(float).max
        )
        self._current: tuple[Point, Candidates] | None = None

    def get_params(self, state: TrainingState) -> Array:
        assert isinstance(state.solver_state, CoordinateState)
        columns, outputs = np.divmod(state.solver_state.indices, self.output_count)
        values = state.solver_state.values
        params = np.zeros(self.problem.shape)
        params[outputs, columns] = values
        shift = np.append(self.problem.transform.center - self.transform.center, 0.0)
        params[:, -1] += np.bincount(outputs, values * shift[columns], self.output_count)
        return params

    def run_epoch(self, state: TrainingState) -> EpochOutcome:
        current = state.solver_state = state.get_solver_state(CoordinateState) or self._initialize_state(state.params)
        if self._current is None:
            point = self._evaluate(self._get_coordinates(current.indices), current.values)
            self._current = point, self._find_candidates(current, point)
            if not math.isfinite(point.objective + self.gradient.sum()):
                self.problem.check_rows()
        start, candidates = self._current
        working_set, minimizer = self._minimize_model(start, candidates, len(current.gap_history))
        point, values, step_size = self._search_line(start, working_set, minimizer)
        is_retained = (values != 0) | (working_set.coordinates.l1 == 0)
        current.indices = working_set.indices[is_retained]
        current.values = values[is_retained]
        self._current = point, self._find_candidates(current, point)
        gap = self._compute_gap(*self._current)
        current.objective_history.append(point.objective)
        current.gap_history.append(gap if gap < point.objective else point.objective)
        is_stalled = not step_size or self._is_slow(current)
        return EpochOutcome(point.objective, gap, step_size, 1, is_stalled)

    def _is_slow(self, current: CoordinateState) -> bool:
        """Return whether the last `STALL_WINDOW` epochs reduced neither the objective nor the gap by much."""
        objectives = current.objective_history
        gap_history = current.gap_history
        if len(gap_history) <= STALL_WINDOW:
            return False
        max_decrease = compute_absolute_tolerance(self.problem, objectives[-1], self.tol)
        has_converged_value = objectives[-STALL_WINDOW - 1] - objectives[-1] <= max_decrease
        return len(gap_history) > MAX_EPOCHS or (
            has_converged_value and min(gap_history) > min(gap_history[:-STALL_WINDOW]) / 2
        )

    def _initialize_state(self, params: Array) -> CoordinateState:
        outputs, columns = np.divmod(np.flatnonzero(params), params.shape[1])
        is_coef = columns < params.shape[1] - 1
        outputs, columns = outputs[is_coef], columns[is_coef]
        values = params[outputs, columns]
        shift = self.transform.center - self.problem.transform.center
        intercepts = params[:, -1] + np.bincount(outputs, values * shift[columns], self.output_count)
        indices = columns * self.output_count + outputs
        if self.problem.objective.fit_intercept:
            indices = np.append(indices, self.intercept_indices)
            values = np.append(values, intercepts)
        order = np.argsort(indices)
        return CoordinateState(indices[order], values[order])

    def _get_coordinates(self, indices: Array) -> Coordinates:
        columns, outputs = np.divmod(indices, self.output_count)
        return Coordinates(columns, outputs, self.problem.penalty.l1[columns], self.problem.penalty.l2[columns])

    def _evaluate(self, coordinates: Coordinates, values: Array) -> Point:
        scores = np.empty((self.output_count, len(self.rows)))
        scores[:] = self.offsets
        self.matrix.add_scores(self.matrix.load_columns(coordinates), values, scores)
        losses, derivatives, curvatures = self.operator.compute_loss_terms(self.problem.data_fit, self.rows, scores.T)
        mean_loss = float((self.weights @ losses).sum())
        penalty = float(compute_elastic_net(values, coordinates.l1, coordinates.l2).sum())
        return Point(mean_loss + penalty, mean_loss, derivatives, curvatures)

    def _find_candidates(self, current: CoordinateState, point: Point) -> Candidates:
        """Compute the full gradient at ``point``, and return the coordinates that a step or the gap depends on."""
        factors = np.zeros((len(self.rows) + 1, self.output_count))
        np.multiply(point.derivatives, self.weights[:, None], out=factors[:-1])
        self.matrix.multiply_all(factors, self.gradient)
        flat_gradient = self.gradient.ravel()
        current_gradient = flat_gradient[current.indices]
        flat_gradient[current.indices] = np.inf  # selects them
        count = select_candidates_kernel()(self.gradient, self.thresholds, self.candidate_buffer)
        flat_gradient[current.indices] = current_gradient
        indices = self.candidate_buffer[:count].copy()
        values = np.zeros(count)
        values[indices.searchsorted(current.indices)] = current.values
        return Candidates(indices, self._get_coordinates(indices), values, flat_gradient[indices])

    def _compute_gap(self, point: Point, candidates: Candidates) -> float:
        """Return the least ``G(t)``, plus what moving the intercepts by `intercept_radius` could gain."""
        _, _, l1, l2 = candidates.coordinates
        is_coef = l1 > 0
        magnitudes = np.abs(candidates.gradient)
        penalty = point.objective - point.mean_loss
        product = float(candidates.gradient @ (candidates.values * is_coef))
        t = 1 / float((magnitudes[is_coef] / l1[is_coef]).max(initial=1.0))
        loss_gap = (1 - t) * point.mean_loss
        if self.has_concave_curvature and 1 - t < MAX_PEARSON_VIOLATION:
            pearson_statistic = float(
                (self.weights @ (np.square(point.derivatives) / (point.curvatures + 1e-300))).sum()
            )
            loss_gap = min(loss_gap, (1 - t) ** 2 * pearson_statistic)
        gap = loss_gap + penalty + t * product
        if self.problem.objective.l1_ratio < 1:
            excess = np.maximum(magnitudes - l1, 0)[is_coef]
            gap = min(gap, penalty + product + float(excess @ (excess / l2[is_coef])) / 2)
        return gap + self.intercept_radius * float(magnitudes[~is_coef].sum())

    def _minimize_model(self, point: Point, candidates: Candidates, epoch: int) -> tuple[Candidates, Array]:
        """Return the working set, and the approximate minimizer of the quadratic model in it."""
        problem = self.problem
        _, _, l1, l2 = candidates.coordinates
        gradient = candidates.gradient + l2 * candidates.values
        violations = np.abs(Penalty(l1, l2).compute_min_norm_subgradient(candidates.values, gradient))
        is_active = (candidates.values != 0) | (l1 == 0)
        active_count = int(np.count_nonzero(is_active))
        size = active_count + max(
            MIN_GROWTH, int(MIN_GROWTH_FRACTION * self.gradient.size), GROWTH_FACTOR * active_count
        )
        is_growing = size < len(violations)
        if is_growing:
            priorities = np.where(is_active, np.inf, np.abs(gradient) / (l1 + is_active))
            selected = np.sort(np.argpartition(-priorities, size)[:size])
            is_growing = bool(np.count_nonzero(violations) > np.count_nonzero(violations[selected]))
            candidates = Candidates(
                candidates.indices[selected],
                candidates.coordinates.select(selected),
                candidates.values[selected],
                candidates.gradient[selected],
            )
            violations = violations[selected]

        _, _, l1, l2 = candidates.coordinates
        max_gap = compute_absolute_tolerance(problem, point.objective, self.tol)
        is_coef = l1 > 0
        gap_slope = point.objective
        if self.has_concave_curvature:
            gap_slope = min(gap_slope, point.objective - point.mean_loss + math.sqrt(2 * max_gap * point.mean_loss))
        coef_weights = is_coef * gap_slope / max_gap / (l1 + ~is_coef)
        intercept_weights = ~is_coef * (self.intercept_radius / max_gap)
        l2_weights = is_coef / (2 * max_gap * l2 + ~is_coef) if problem.objective.l1_ratio < 1 else None

        def measure_error(violations: Array) -> float:
            """Return about the factor by which ``violations`` must shrink for the gap to be within ``tol``."""
            error = float((violations * coef_weights).max(initial=0.0))
            if l2_weights is not None:
                error = min(error, math.sqrt(violations @ (violations * l2_weights)))
            return error + float(violations @ intercept_weights)

        reduction = PARTIAL_REDUCTION if is_growing else COMPLETE_REDUCTION
        max_error = max(MIN_ERROR, measure_error(violations) * reduction)
        curvatures = np.ascontiguousarray(point.curvatures.T)
        probabilities = curvatures if problem.data_fit.is_multinomial else None
        if probabilities is None and problem.loss.link in ("margin", "identity"):
            curvatures = np.maximum(curvatures, MIN_RELATIVE_CURVATURE * problem.initial_model.curvature)
        model = WorkingSetModel(
            self.matrix,
            self.matrix.load_columns(candidates.coordinates),
            candidates.values,
            candidates.gradient,
            curvatures * self.weights,
            probabilities,
        )
        rng = np.random.default_rng([self.seed, epoch])
        return candidates, model.minimize(measure_error, max_error, rng)

    def _search_line(self, start: Point, working_set: Candidates, minimizer: Array) -> tuple[Point, Array, float]:
        """Backtrack from ``minimizer``. Return the point, its values, and the step size, or 0 after a failure."""
        _, coordinates, x, gradient = working_set
        step = minimizer - x
        l1_change = float(coordinates.l1 @ (np.abs(minimizer) - np.abs(x)))
        descent_rate = max(-float((gradient + coordinates.l2 * x) @ step) - l1_change, 0.0)
        step_size = 1.0
        values = minimizer
        for _ in range(certified.MAX_LINE_SEARCH_TRIALS):
            point = self._evaluate(coordinates, values)
            if certified.is_sufficient_decrease(start.objective, point.objective, step_size * descent_rate):
                return point, values, step_size
            step_size *= certified.compute_backtracking_factor(
                start.objective, point.objective, step_size * descent_rate
            )
            values = x + step_size * step
        return start, x, 0.0
