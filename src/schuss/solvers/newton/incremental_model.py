"""The quadratic model on the incrementally revised Hessian of rows in memory."""

import math

import numpy as np

from schuss.backends.cpu.compilation import lazy_kernel
from schuss.backends.cpu.gram_kernels import assemble_gram_kernel
from schuss.backends.cpu.operator import CpuOperator
from schuss.data.blocks import Array
from schuss.formulas.penalty import Penalty
from schuss.solvers.newton.gram_accumulator import (
    GramAccumulator,
    GramMode,
    ObjectiveTerms,
    PassResult,
    Revision,
    list_output_pairs,
)
from schuss.solvers.newton.hessian import NewtonStep, QuadraticModel, RelaxedModel
from schuss.solvers.newton.lasso import LassoResult, solve_lasso
from schuss.solvers.newton.line_search import NOISE_FRACTION, ROUNDING_TOL
from schuss.solvers.newton.linear_algebra import (
    MAX_FACTOR_CONDITION,
    MIN_JITTER,
    SINGULAR_EIGENVALUE,
    CholeskyBuffers,
    CholeskyFactor,
    factorize,
    minimize_norm,
    substitute,
)
from schuss.solvers.newton.local_objective import NO_GRADIENT, Iterate, LocalObjective, ProblemScaling

REVISE_ALL = Revision(1.0, 1.0)
DROP_FLATTENED_ROWS = Revision(0.5, math.inf, multiplier=0.0, is_partial=True)

MIN_FLOAT32_EIGENVALUE = 1e-6
"""A smaller relative eigenvalue is lost in the rounding errors of float32."""

MIN_PARALLEL_ROWS = 5000
"""A smaller subsample is not worth dividing between threads."""


class RevisedHessian:
    """The Gram accumulators of all chunks of rows, and the linear systems assembled from their sums.

    ``matrices`` holds one Hessian for a multinomial loss, and otherwise one for each output. ``min_eigenvalue`` is the
    least `CholeskyFactor.min_eigenvalue` of the last `solve`, and ``revised_count`` the number of curvatures that the
    last `run_pass` changed.
    """

    revised_count: int
    _terms: ObjectiveTerms
    _triangles: Array

    def __init__(self, scaling: ProblemScaling, stride: int, mode: GramMode) -> None:
        problem = scaling.problem
        output_count, size = problem.shape
        self.scaling = scaling
        self.stride = stride
        self.mode = mode
        self.is_multinomial = problem.data_fit.is_multinomial
        self.pairs = list_output_pairs(output_count, self.is_multinomial)
        self.shift = scaling.center
        self.remaining_shift = np.empty(0)
        if mode is GramMode.SPARSE:
            # Shifting a column with zeros would fill it in, so that is left until the matrix is assembled.
            center = np.append(scaling.center, 0.0)
            self.shift = center * np.append(problem.feature_statistics.has_no_zeros, False)
            self.remaining_shift = center - self.shift
        self.grams = np.empty((len(self.pairs), size, size))
        self.matrices = np.empty((1, size * output_count, size * output_count)) if self.is_multinomial else self.grams
        self.factor = CholeskyFactor(self.matrices.shape[1])
        self.min_eigenvalue = 1.0
        self.rows_read = 0.0
        self._accumulators: dict[CpuOperator, GramAccumulator] = {}
        self._objective: LocalObjective | None = None

    def reset(self, stride: int, mode: GramMode | None = None) -> None:
        """Discard the stored curvatures, so that the next revising pass forms the Hessian from the start."""
        self.stride = stride
        self.mode = mode or self.mode
        self._accumulators = {}

    def run_pass(self, objective: LocalObjective, params: Array, revision: Revision) -> Iterate:
        """Take one pass and apply ``revision``. A change of the objective's subsample requires a `reset` first."""
        subsample = objective.subsample
        if objective is not self._objective:
            loss_scale = 1 / (objective.problem.total_weight * (subsample.fraction if subsample else 1.0))
            penalty = objective.penalty
            self._terms = ObjectiveTerms(
                self.scaling.center, self.scaling.free_mask, penalty.l1, penalty.l2, loss_scale
            )
            self._objective = objective
        if len(self._accumulators) == 1:  # the executor has no other chunk, and would only add overhead
            [accumulator] = self._accumulators.values()
            result = accumulator.run_pass(self._terms, revision, params)
        else:
            is_serial = subsample is not None and objective.row_count * len(self.pairs) < MIN_PARALLEL_ROWS
            result = objective.problem.executor.map_reduce(
                self._run_chunk_pass, objective, params, revision, whole_blocks=is_serial
            )
        value, gradient, self._triangles, self.revised_count = result
        self.rows_read += objective.row_count / (self.stride if revision.is_partial else 1)
        value = max(value, 0.0)
        return Iterate(params, value, value, NO_GRADIENT if revision.is_partial else gradient)

    def _run_chunk_pass(
        self, operator: CpuOperator, objective: LocalObjective, params: Array, revision: Revision
    ) -> PassResult:
        """Run the pass on one chunk, whose accumulator is created on first use."""
        if operator not in self._accumulators:
            data_fit = objective.data_fit
            rows, row_weight = operator.select_subsample(data_fit.target_transform, objective.subsample)
            penalty_fraction = len(rows) * row_weight / objective.problem.row_count
            self._accumulators[operator] = GramAccumulator(
                operator, data_fit, rows, penalty_fraction, self.stride, self.shift, self.mode
            )
        return self._accumulators[operator].run_pass(self._terms, revision, params)

    def solve(self, objective: LocalObjective, iterate: Iterate, damping: float, row_weight: int) -> NewtonStep:
        """Assemble the matrices, with each of their rows counted ``row_weight`` times, and minimize the model."""
        diagonal = objective.compute_added_diagonal(damping)
        penalty = objective.penalty
        assemble_gram_kernel()(
            self._triangles,
            self.remaining_shift,
            self.scaling.free_mask,
            self._terms.loss_scale * row_weight,
            np.zeros(len(diagonal)) if self.is_multinomial else diagonal,
            self.grams,
        )
        trial_params = iterate.params.copy()
        params = trial_params
        gradient = iterate.gradient
        if self.is_multinomial:
            _assemble_multinomial_kernel()(self.grams, self.pairs, diagonal, penalty.nonsmooth_mask, self.matrices[0])
            params = params.reshape(1, -1)
            gradient = gradient.reshape(1, -1)
        violation = 0.0
        if penalty.is_nonsmooth:
            if self.is_multinomial:
                penalty = penalty.select_parameters(np.arange(params.size) % len(diagonal))
            decrease, violation = self._solve_lassos(params, gradient, penalty)
        else:
            decrease, self.min_eigenvalue = _newton_step_kernel()(
                self.matrices, self.factor.all_indices, self.factor.buffers, gradient, params, np.empty(params.shape[1])
            )
        # By convexity, and because the L1 terms at the trial point and at the minimum are each below the objective.
        remainder = 2 * violation * iterate.value
        if self.min_eigenvalue < SINGULAR_EIGENVALUE:
            remainder += (MAX_FACTOR_CONDITION - 1) * abs(decrease)
        return NewtonStep(trial_params, decrease, remainder)

    def _solve_lassos(self, params: Array, gradient: Array, penalty: Penalty) -> LassoResult:
        """Move each row of ``params`` to the minimum for its matrix. Return the total decrease and worst violation."""
        decrease = 0.0
        violation = 0.0
        self.min_eigenvalue = 1.0
        for k in range(len(params)):
            result = solve_lasso(self.matrices[k], penalty, params[k], gradient[k].copy(), self.factor)
            decrease += result.decrease
            violation = max(violation, result.violation)
            self.min_eigenvalue = min(self.min_eigenvalue, self.factor.min_eigenvalue)
        return LassoResult(decrease, violation)


class IncrementalQuadraticModel(QuadraticModel):
    """The model on the current state of ``hessian``, each of whose rows counts ``row_weight`` times.

    ``step`` is the undamped minimizer, if it is known.
    """

    looks_ahead = True

    def __init__(
        self,
        hessian: RevisedHessian,
        objective: LocalObjective,
        iterate: Iterate,
        row_weight: int,
        step: NewtonStep | None = None,
    ) -> None:
        self.hessian = hessian
        self.objective = objective
        self.iterate = iterate
        self.row_weight = row_weight
        self._step = step
        self._lookahead: Iterate | None = None

    def solve(self, damping: float, max_decrease: float = 0.0, start: Array | None = None) -> NewtonStep:
        if self._step is not None and not damping:
            return self._step
        step = self.hessian.solve(self.objective, self.iterate, damping, self.row_weight)
        if self._needs_float64(step):
            self.hessian.reset(self.hessian.stride, GramMode.FLOAT64)
            self.hessian.run_pass(self.objective, self.iterate.params, REVISE_ALL)
            # That pass has also undone any relaxation, so this step must not certify.
            return self.hessian.solve(self.objective, self.iterate, damping, self.hessian.stride)._replace(
                remainder=math.inf
            )
        if step.predicted_decrease < 0:
            # Beyond rounding errors, an increase means that the matrix is indefinite, and so bounds nothing.
            noise = ROUNDING_TOL * self.iterate.value + NOISE_FRACTION * self.objective.problem.initial_model.loss
            increase = -step.predicted_decrease
            step = NewtonStep(step.trial_params, increase, step.remainder if increase <= noise else math.inf)
        if damping:
            return step._replace(remainder=math.inf)
        self._step = step
        return step

    def _needs_float64(self, step: NewtonStep) -> bool:
        """Return whether float32 has lost the least curvature, in a model on all rows that needs no more damping."""
        hessian = self.hessian
        return (
            hessian.mode is GramMode.FLOAT32
            and hessian.min_eigenvalue * self.row_weight < MIN_FLOAT32_EIGENVALUE
            and self.objective.subsample is None
            and step.predicted_decrease <= self.iterate.value
        )

    def predict_bound(self, step: NewtonStep) -> float:
        return (step.predicted_decrease + step.remainder) * self.row_weight

    def relax(self, trial_params: Array) -> RelaxedModel:
        """Drop such rows in a look-ahead pass. The rows that thinning omits also count as having no curvature."""
        is_changed = self.row_weight > 1
        if not self.objective.problem.is_least_squares:
            self._lookahead = self.hessian.run_pass(self.objective, trial_params, DROP_FLATTENED_ROWS)
            is_changed |= self.hessian.revised_count > 0
        if not is_changed:
            return RelaxedModel(self)
        return RelaxedModel(IncrementalQuadraticModel(self.hessian, self.objective, self.iterate, row_weight=1))

    def with_gradient(self, gradient: Array) -> "IncrementalQuadraticModel":
        iterate = self.iterate._replace(gradient=gradient)
        return IncrementalQuadraticModel(self.hessian, self.objective, iterate, self.row_weight)

    def get_solution(self, step: NewtonStep) -> Iterate:
        iterate = self.iterate
        if self.row_weight > 1:  # the look-ahead has read only some of the rows
            return iterate
        if self.objective.problem.is_least_squares:  # the model is the objective
            value = max(iterate.value - step.predicted_decrease, 0.0)
            return Iterate(step.trial_params, value, value, NO_GRADIENT)
        lookahead = self._lookahead
        return lookahead if lookahead is not None and lookahead.value <= iterate.value * (1 + ROUNDING_TOL) else iterate

    def compute_min_norm_params(self, params: Array) -> Array | None:
        matrices = self.hessian.matrices
        if not self.hessian.min_eigenvalue < SINGULAR_EIGENVALUE:
            return None
        weights = np.resize(np.append(self.objective.problem.objective.scale, 0.0), matrices.shape[1])
        systems = zip(matrices, params.reshape(len(matrices), -1), strict=True)
        return np.reshape([minimize_norm(matrix, x, weights) for matrix, x in systems], params.shape)


@lazy_kernel
def _newton_step_kernel(
    matrices: Array, indices: Array, buffers: CholeskyBuffers, gradient: Array, params: Array, solution: Array
) -> tuple[float, float]:
    """Take each matrix's Newton step in its row of ``params``. Return the decrease and the least eigenvalue.

    The decrease is NaN if a matrix has overflowed. ``solution`` is a work vector.
    """
    decrease = 0.0
    min_eigenvalue = 1.0
    for k in range(len(matrices)):
        min_eigenvalue = min(min_eigenvalue, factorize(matrices[k], indices, MIN_JITTER, buffers))
        decrease += substitute(buffers, gradient[k], solution) / 2
        for j in range(len(solution)):
            params[k, j] -= solution[j]
    return decrease if min_eigenvalue else math.nan, min_eigenvalue


@lazy_kernel
def _assemble_multinomial_kernel(
    grams: Array, pairs: Array, diagonal: Array, nonsmooth_mask: Array, matrix: Array
) -> None:
    """Store the multinomial Hessian, in which each pair's Gram matrix acts on the difference of its two outputs."""
    size = len(diagonal)
    for i in range(len(matrix)):
        for j in range(len(matrix)):
            matrix[i, j] = 0.0
        matrix[i, i] = diagonal[i % size]
    for p in range(len(pairs)):
        for first in pairs[p]:
            for second in pairs[p]:
                sign = 1.0 if first == second else -1.0
                for i in range(size):
                    row = matrix[first * size + i, second * size :]
                    for j in range(size):
                        row[j] += sign * grams[p, i, j]
    # Only a non-smooth penalty makes a step shift all classes alike. Elsewhere, any curvature keeps the matrix regular.
    for j in range(size):
        curvature = 0.0 if nonsmooth_mask[j] else math.inf
        for i in range(j, len(matrix), size):
            curvature = min(curvature, matrix[i, i])
        for i in range(j, len(matrix), size):
            for k in range(j, len(matrix), size):
                matrix[i, k] += curvature
