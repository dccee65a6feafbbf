"""Newton's method in the row space, for a dense matrix with more columns than rows, one output and an L2 penalty.

With ``X`` the centered rows, each Newton point is ``w = X'a / l2`` for some dual variables ``a``, one for each row.
Given the rows' scores ``s``, derivatives ``d`` and curvatures ``c``, and their total weight ``n``::

    (X diag(1 / l2) X' + diag(n / (weight * c))) a + intercept = s - d / c,    sum(a) = 0

The kernel matrix on the left is computed once, in float32 if the penalty exceeds its rounding errors. Each epoch
corrects the previous ``a`` by its residual in float64, as in iterative refinement, and searches the line to ``w``.
"""

import contextlib
import functools
import itertools
import math
from dataclasses import dataclass

import numpy as np

from schuss.backends.cpu.operator import CpuOperator
from schuss.backends.local_executor import LocalExecutor
from schuss.data.blocks import Array
from schuss.parallel import parallel_imap
from schuss.problem.problem import Problem
from schuss.solvers import certified
from schuss.solvers.certified import CertifiedSolver, EpochOutcome
from schuss.solvers.convergence import compute_absolute_tolerance
from schuss.solvers.newton.linear_algebra import CholeskyFactor, LinearOperator
from schuss.solvers.newton.local_objective import ProblemScaling
from schuss.solvers.state import SolverState, TrainingState

MAX_FLOAT32_CONDITION = 2e4
"""The largest mean ratio of the kernel's diagonal to the added one at which float32 still gives accurate steps."""

MIN_RELATIVE_CURVATURE = 1e-9
MAX_SLAB_PRODUCTS = 1e10
MIN_SLAB_PRODUCTS = 1e8
"""Limits on the rows squared times the columns in one matrix product: for Ctrl-C, and to pay for a thread."""

MIN_LAPACK_SIZE = 400
"""From this size LAPACK's blocked factorization is several times as fast, which repays importing it."""

MAX_GAP_CHECKS = 8
MAX_EPOCHS = 60


@dataclass
class RowSpaceState(SolverState):
    """The iterate and the last Newton point. Parameters are in local coordinates, and scores include any offset."""

    tag = "row_space"

    params: Array
    scores: Array
    dual_coef: Array
    newton_params: Array
    newton_scores: Array
    epoch_count: int = 0
    check_count: int = 0


def _invert_matrix(matrix: Array) -> LinearOperator:
    """Return the function that solves with a positive definite ``matrix``, or with a regularized one if it is not."""
    if len(matrix) >= MIN_LAPACK_SIZE:
        from scipy import linalg

        with contextlib.suppress(linalg.LinAlgError):
            factor = linalg.cho_factor(matrix.T, lower=True, check_finite=False)
            return lambda vector: linalg.cho_solve(factor, vector.astype(matrix.dtype), check_finite=False).astype(
                float
            )
    return CholeskyFactor(len(matrix), matrix.dtype.char).factorize(matrix).solve


class RowSpaceSolver(CertifiedSolver):
    """See the module's docstring. The rows must be one block in host memory."""

    name = "row-space Newton"

    def __init__(self, problem: Problem, tol: float) -> None:
        super().__init__(problem, tol)
        assert isinstance(problem.executor, LocalExecutor)
        operator = problem.executor.get_operator(0)
        assert isinstance(operator, CpuOperator)
        self.operator = operator
        self.thread_count = problem.executor.thread_count
        self.scaling = ProblemScaling(problem)
        _, weight, offset, self.rows = operator.transform_targets(problem.data_fit.target_transform)
        self.weights = (np.ones(len(self.rows)) if weight is None else weight[self.rows]) / problem.total_weight
        self.offsets = np.zeros(len(self.rows)) if offset is None else offset[self.rows]
        self._kernels: dict[type, Array] = {}
        self.set_penalty(problem)

    def set_penalty(self, problem: Problem) -> None:
        """Prepare for a ``problem`` that differs only in ``alpha``. The kernel matrix is kept."""
        self.problem = problem
        self.gap_bound = certified.L2GapBound(problem)
        self.inverse_l2 = self.scaling.free_mask[:-1] / problem.penalty.l2[:-1]
        self.kernel_scale = float(self.scaling.reference_diagonal[:-1] @ self.inverse_l2) or 1.0
        """The mean of the kernel's diagonal times the null model's curvature. The stored kernel is divided by it."""
        self._solve: LinearOperator | None = None

    def get_params(self, state: TrainingState) -> Array:
        assert isinstance(state.solver_state, RowSpaceState)
        return self.scaling.from_local(state.solver_state.params)

    def run_epoch(self, state: TrainingState) -> EpochOutcome:
        problem = self.problem
        current = state.solver_state = state.get_solver_state(RowSpaceState) or self._initialize_state(state.params)
        value, derivatives, curvatures = self._evaluate(current.params, current.scores)
        self._move_newton_point(current, derivatives, curvatures)
        step = current.newton_params - current.params
        score_changes = current.newton_scores - current.scores
        penalty_gradient = problem.penalty.compute_l2_gradient(current.params)
        descent_rate = -float((self.weights * derivatives) @ score_changes + np.vdot(penalty_gradient, step))
        step_size = 1.0
        for _ in range(certified.MAX_LINE_SEARCH_TRIALS):
            params = current.params + step_size * step
            scores = current.scores + step_size * score_changes
            new_value, new_derivatives, _ = self._evaluate(params, scores)
            if certified.is_sufficient_decrease(value, new_value, step_size * max(descent_rate, 0.0)):
                current.params, current.scores, value, derivatives = params, scores, new_value, new_derivatives
                break
            step_size *= certified.compute_backtracking_factor(value, new_value, step_size * descent_rate)
        else:
            step_size = 0.0

        current.epoch_count += 1
        gap = math.inf
        # Newton's method converges quadratically, so only a small step can have ended within the tolerance.
        target_gap = compute_absolute_tolerance(problem, value, self.tol)
        is_check_due = problem.is_least_squares or descent_rate * descent_rate <= 10 * target_gap * value
        if is_check_due:
            gradient = self._accumulate_rows(self.weights * derivatives)
            gradient += problem.penalty.compute_l2_gradient(current.params)
            gap = self.gap_bound.compute_gap(gradient)
            current.check_count += 1
        is_stalled = not step_size or current.check_count > MAX_GAP_CHECKS or current.epoch_count > MAX_EPOCHS
        return EpochOutcome(value, gap, step_size, 2 + is_check_due, is_stalled)

    def _initialize_state(self, params: Array) -> RowSpaceState:
        params = self.scaling.to_local(params)
        scores = self._compute_scores(params) if params[:, :-1].any() else self.offsets + params[0, -1]
        return RowSpaceState(params, scores, np.zeros(len(scores)), np.zeros_like(params), self.offsets)

    def _compute_scores(self, params: Array) -> Array:
        scores: Array = self.operator.compute_scores(self.rows, self.scaling.transform.to_stored(params))[:, 0]
        return scores + self.offsets

    def _accumulate_rows(self, factors: Array) -> Array:
        """Return the sum of ``factors`` times the centered rows, in the shape of the parameters."""
        sums = self.scaling.transform.gradient_from_stored(self.operator.accumulate_rows(self.rows, factors[:, None]))
        masked: Array = sums * self.scaling.free_mask
        return masked

    def _evaluate(self, params: Array, scores: Array) -> tuple[float, Array, Array]:
        """Return the objective, and each row's derivative and curvature."""
        values, derivatives, curvatures = self.operator.compute_loss_terms(
            self.problem.data_fit, self.rows, scores[:, None]
        )
        value = float(self.weights @ values[:, 0]) + self.problem.penalty.compute_value(params)
        return value, derivatives[:, 0], curvatures[:, 0]

    def _move_newton_point(self, current: RowSpaceState, derivatives: Array, curvatures: Array) -> None:
        """Solve the system in the module's docstring, and store its solution in ``current``."""
        null_curvature = self.problem.initial_model.curvature
        curvatures = np.maximum(curvatures, MIN_RELATIVE_CURVATURE * null_curvature)
        diagonal = 1 / (self.weights * curvatures)
        unit = self.kernel_scale / null_curvature
        if self._solve is None or not self.problem.is_least_squares:
            self._solve = self._factorize(diagonal / unit)
        residual = current.scores - current.newton_scores - derivatives / curvatures - diagonal * current.dual_coef
        dual_coef = current.dual_coef + self._solve(residual) / unit
        intercept = current.newton_params[0, -1]
        if self.problem.objective.fit_intercept:
            response = self._solve(np.ones(len(residual)))
            change = dual_coef.sum() / response.sum()
            dual_coef -= change * response
            intercept += change * unit
        current.dual_coef = dual_coef
        current.newton_params = self._accumulate_rows(dual_coef) * np.append(self.inverse_l2, 0.0)
        current.newton_params[0, -1] = intercept
        current.newton_scores = self._compute_scores(current.newton_params)

    def _factorize(self, diagonal: Array) -> LinearOperator:
        """Return the inverse of the stored kernel plus ``diagonal``."""
        dtype = np.float32 if self.kernel_scale / len(self.rows) <= MAX_FLOAT32_CONDITION else np.float64
        if dtype not in self._kernels:
            self._kernels = {dtype: self._compute_kernel(dtype)}
        kernel = self._kernels[dtype]
        kernel_diagonal = kernel.diagonal().copy()
        np.fill_diagonal(kernel, kernel_diagonal + np.minimum(diagonal, 1e30))
        solve = _invert_matrix(kernel)
        np.fill_diagonal(kernel, kernel_diagonal)
        return solve

    def _compute_kernel(self, dtype: type) -> Array:
        """Return the kernel matrix, scaled to a mean diagonal of about 1. Threads take slabs of columns."""
        X = self.operator.X
        row_count, column_count = len(self.rows), X.shape[1]
        rows = slice(None) if row_count == len(X) else self.rows
        scale = np.sqrt(self.inverse_l2 * (self.problem.initial_model.curvature / self.kernel_scale))

        def multiply_slab(bounds: tuple[int, int]) -> Array:
            columns = slice(*bounds)
            slab: Array = np.empty((row_count, bounds[1] - bounds[0]), dtype)
            np.subtract(X[rows, columns], self.scaling.center[columns], out=slab, casting="same_kind")
            slab *= scale[columns].astype(dtype)
            product: Array = slab @ slab.T
            return product

        product_count = row_count**2 * column_count
        thread_count = max(1, min(self.thread_count, int(product_count / MIN_SLAB_PRODUCTS)))
        slab_count = thread_count * math.ceil(product_count / MAX_SLAB_PRODUCTS / thread_count)
        bounds = itertools.pairwise(column_count * index // slab_count for index in range(slab_count + 1))
        kernel = functools.reduce(np.ndarray.__iadd__, parallel_imap(multiply_slab, bounds, thread_count))
        if not math.isfinite(kernel.trace()):
            self.problem.check_rows()
        if self.problem.objective.fit_intercept:
            # Centering leaves only rounding errors along the vector of ones, to which the solution is orthogonal.
            kernel += 1 / row_count
        return kernel
