"""The quadratic model whose sampled Hessian is too large to form: truncated Newton, or Newton-CG.

Preconditioned conjugate gradients need only products with the sampled rows. Their vectors stay on the device that holds
the rows. Under an L1 penalty or bounds they run on one face of an orthant at a time.
"""

import functools
from types import ModuleType
from typing import NamedTuple, Protocol

import numpy as np

from schuss.backends.queries import HessianSample
from schuss.backends.sampled_hessian import sketch_hessian
from schuss.data.blocks import Array
from schuss.data.device import to_host
from schuss.solvers.newton.hessian import NewtonStep
from schuss.solvers.newton.lasso import take_face_step
from schuss.solvers.newton.linear_algebra import CholeskyFactor, run_conjugate_gradients
from schuss.solvers.newton.local_objective import MIN_RELATIVE_CURVATURE, Iterate, LocalObjective
from schuss.solvers.newton.sampled_model import MAX_CG_ITERATIONS, SampledModel

PRECONDITIONER_JITTER = 1e-10

MAX_PRECONDITIONED_CONDITION = 1e9

SKETCH_WORK = 2e6
"""A sketch may take this many products, or four rows for each of its columns if that is more."""

MAX_STEP_FACES = 4
MAX_CERTIFICATE_FACES = 20
MIN_ACTIVE_SET_GROWTH = 50


class HessianSketch(NamedTuple):
    """For each output, a rough Hessian in the parameters ``indices``, and the loss's diagonal in all parameters."""

    matrices: Array
    indices: Array
    diagonal: Array


def build_sketch(objective: LocalObjective, sample: HessianSample, column_count: int, damping: float) -> HessianSketch:
    """Return the sketch of a sample's Hessian, whose matrices cover the ``column_count`` densest columns."""
    scaling = objective.scaling
    problem = objective.problem
    columns = scaling.free_columns
    if column_count < len(columns):
        density = problem.feature_statistics.density[columns]
        columns = columns[np.sort(np.argpartition(-density, column_count)[:column_count])]
    row_fraction = max(4 * len(columns), SKETCH_WORK / (scaling.entries_per_row + 10) ** 2) / problem.row_count
    matrix_sums, diagonal_sums = problem.executor.map_reduce(sketch_hessian, sample, columns, row_fraction)
    matrices = matrix_sums / problem.total_weight
    diagonal = diagonal_sums / problem.total_weight
    indices = np.append(columns, len(scaling.free_mask) - 1)
    added_diagonal = objective.penalty.l2 + (damping + MIN_RELATIVE_CURVATURE) * scaling.reference_diagonal
    # The matrices' few rows may miss a rare column, and misjudge the directions of least curvature.
    matrix_diagonals = np.einsum("kii->ki", matrices)
    matrix_diagonals += np.maximum(diagonal[:, indices] - matrix_diagonals, 0) + added_diagonal[indices]
    return HessianSketch(matrices, indices, np.maximum(diagonal, 0))


class Preconditioner(Protocol):
    def solve(self, vector: Array, diagonal: Array) -> Array:
        """Return the preconditioned ``vector``. ``diagonal`` serves the parameters that no dense block covers."""


class BlockDiagonalPreconditioner:
    """For each output, a dense block on the free parameters among ``indices``, and a diagonal on the rest."""

    def __init__(self, matrices: Array, indices: Array, free_mask: Array) -> None:
        self.blocks = []
        for matrix, is_free in zip(matrices, free_mask[:, indices], strict=True):
            factor = CholeskyFactor(int(is_free.sum()), matrix.dtype.char)
            factor.factorize(matrix, np.flatnonzero(is_free), PRECONDITIONER_JITTER)
            self.blocks.append((indices[is_free], factor))

    def solve(self, vector: Array, diagonal: Array) -> Array:
        solution: Array = vector / diagonal
        for output, (indices, factor) in enumerate(self.blocks):
            solution[output][indices] = factor.solve(vector[output][indices])
        return solution


def build_preconditioner(xp: ModuleType, sketch: HessianSketch, free_mask: Array) -> Preconditioner:
    """Return a block-diagonal preconditioner for vectors of the array module ``xp``."""
    if xp is np:
        return BlockDiagonalPreconditioner(sketch.matrices, sketch.indices, free_mask)
    from schuss.backends.cuda.preconditioner import DevicePreconditioner

    return DevicePreconditioner(sketch.matrices, sketch.indices, free_mask, PRECONDITIONER_JITTER)


def grow_active_set(active_mask: Array, scores: Array) -> Array:
    """Return ``active_mask`` doubled in size, by the other entries with the highest positive ``scores``."""
    scores = np.where(active_mask, 0.0, scores)
    count = max(MIN_ACTIVE_SET_GROWTH, int(np.count_nonzero(active_mask)))
    min_score = np.partition(scores.ravel(), -count)[-count] if count < scores.size else 0.0
    grown_mask: Array = active_mask | ((scores >= min_score) & (scores > 0))
    return grown_mask


class MatrixFreeModel(SampledModel):
    """The model in all parameters. ``preconditioner`` is None under L1 or bounds, where each face needs its own."""

    def __init__(
        self,
        objective: LocalObjective,
        iterate: Iterate,
        sample: HessianSample,
        sketch: HessianSketch,
        preconditioner: Preconditioner | None,
    ) -> None:
        super().__init__(objective, iterate, sample)
        problem = objective.problem
        self.sketch = sketch
        self.preconditioner = preconditioner
        self.xp = problem.executor.xp
        # With few rows for each column, only the penalty, however weak, gives some directions any curvature.
        relies_on_penalty = problem.objective.alpha and problem.row_count < 2 * len(self.scaling.free_columns)
        self.max_condition = 1e300 if relies_on_penalty else MAX_PRECONDITIONED_CONDITION

    def rebuild(self, iterate: Iterate, sample: HessianSample) -> "MatrixFreeModel":
        return MatrixFreeModel(self.objective, iterate, sample, self.sketch, self.preconditioner)

    def minimize_model(self, damping: float, max_decrease: float, start: Array | None) -> NewtonStep:
        added_diagonal = self.objective.compute_added_diagonal(damping) + 1e-15 * self.sketch.diagonal
        diagonal = self.sketch.diagonal + added_diagonal + ~self.scaling.free_mask
        params = self.iterate.params
        gradient = self.iterate.gradient
        if start is not None:
            gradient = gradient + self.multiply_on_host(start - params, added_diagonal)
            params = start
        preconditioner = self.preconditioner
        if preconditioner is None:
            return self._solve_with_l1(added_diagonal, diagonal, params, gradient, max_decrease)
        device_diagonal = self.xp.asarray(diagonal)
        is_multinomial = self.objective.data_fit.is_multinomial

        def precondition(vector: Array) -> Array:
            solution = preconditioner.solve(vector, device_diagonal)
            # A common shift of the classes changes no probability, so the minimizer has no such component.
            return solution - solution.mean(axis=0) if is_multinomial else solution

        return self.solve_iteratively(precondition, added_diagonal, diagonal, params, gradient, max_decrease)

    def _solve_with_l1(
        self, added_diagonal: Array, diagonal: Array, params: Array, gradient: Array, max_decrease: float
    ) -> NewtonStep:
        """Take Newton steps on successive faces, from ``params`` and the model's ``gradient`` there."""
        penalty = self.objective.penalty
        multiply = functools.partial(self.multiply_on_host, diagonal=added_diagonal)
        decrease = self.compute_decrease(params, gradient)
        for face_index in range(MAX_CERTIFICATE_FACES if max_decrease else MAX_STEP_FACES):
            subgradient = penalty.compute_min_norm_subgradient(params, gradient)
            if max_decrease:
                is_within = decrease + self.bound_remainder(params, subgradient, diagonal) <= max_decrease
                if is_within or (face_index and decrease > max_decrease):
                    break
            signs = np.where(params != 0, np.sign(params), -np.sign(subgradient))
            face_mask = grow_active_set((params != 0) | ~penalty.nonsmooth_mask, np.square(subgradient) / diagonal)
            face_mask &= self.scaling.free_mask
            direction = self._solve_on_face(face_mask, subgradient, added_diagonal, diagonal)
            # A parameter that would leave 0 with the wrong sign stays there, and the others must not rely on it.
            while (has_wrong_sign := (params == 0) & penalty.nonsmooth_mask & (direction * signs < 0)).any():
                face_mask &= ~has_wrong_sign
                direction = self._solve_on_face(face_mask, subgradient, added_diagonal, diagonal)
            params, gradient, face_decrease = take_face_step(multiply, penalty, params, gradient, signs, direction)
            decrease += face_decrease
            if face_decrease <= (0 if max_decrease else 0.05 * decrease):
                break
        subgradient = penalty.compute_min_norm_subgradient(params, gradient)
        return NewtonStep(params, decrease, self.bound_remainder(params, subgradient, diagonal))

    def _solve_on_face(self, face_mask: Array, gradient: Array, added_diagonal: Array, diagonal: Array) -> Array:
        """Return the Newton direction in the parameters ``face_mask``."""
        preconditioner = build_preconditioner(self.xp, self.sketch, face_mask)
        # Without this ridge, more parameters than the rows can determine would send the step far off the face.
        multiply = self.make_operator(added_diagonal + 1e-8 * diagonal)
        device_mask = self.xp.asarray(face_mask)
        device_diagonal = self.xp.asarray(diagonal)
        step, _ = run_conjugate_gradients(
            lambda vector: multiply(vector) * device_mask,
            lambda vector: preconditioner.solve(vector, device_diagonal),
            self.xp.asarray(gradient) * device_mask,
            lambda progress: progress.has_slowed,
            MAX_CG_ITERATIONS // MAX_STEP_FACES,
        )
        direction: Array = to_host(step)
        return direction
