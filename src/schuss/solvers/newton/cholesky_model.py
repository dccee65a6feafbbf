"""The quadratic model whose sampled Hessian is formed and factored: in all columns, or under L1 in a working set."""

import numpy as np

from schuss.backends.queries import HessianSample
from schuss.backends.sampled_hessian import compute_hessian
from schuss.data.blocks import Array
from schuss.solvers.newton.hessian import NewtonStep
from schuss.solvers.newton.lasso import solve_lasso
from schuss.solvers.newton.linear_algebra import (
    MAX_FACTOR_CONDITION,
    SINGULAR_EIGENVALUE,
    CholeskyFactor,
    minimize_norm,
)
from schuss.solvers.newton.local_objective import Iterate, LocalObjective
from schuss.solvers.newton.sampled_model import SampledModel


class CholeskyModel(SampledModel):
    """The model in ``columns`` and the intercept, for every output.

    For each row of ``matrix``, ``column_indices`` holds its column in the parameters, and ``flat_indices`` its index
    in the flattened parameters.
    """

    max_condition = MAX_FACTOR_CONDITION

    def __init__(self, objective: LocalObjective, iterate: Iterate, sample: HessianSample, columns: Array) -> None:
        super().__init__(objective, iterate, sample)
        problem = objective.problem
        output_count, width = iterate.params.shape
        hessian = iterate.hessian
        if hessian is None:
            hessian = problem.executor.map_reduce(compute_hessian, sample, columns)
        self.columns = columns
        self.column_indices = np.tile(np.append(columns, width - 1), output_count)
        self.flat_indices = self.column_indices + np.repeat(np.arange(output_count) * width, len(columns) + 1)
        if not problem.objective.fit_intercept:
            is_coef = self.column_indices < width - 1
            hessian = hessian[np.ix_(is_coef, is_coef)]
            self.column_indices = self.column_indices[is_coef]
            self.flat_indices = self.flat_indices[is_coef]
        self.matrix = hessian / problem.total_weight
        self._loss_diagonal = self.matrix.diagonal().copy()
        self._damping: float | None = None
        self._factor: CholeskyFactor | None = None

    def rebuild(self, iterate: Iterate, sample: HessianSample) -> "CholeskyModel":
        return CholeskyModel(self.objective, iterate._replace(hessian=None), sample, self.columns)

    def gather_values(self, params: Array) -> Array:
        """Return the entries of an array shaped like the parameters, in the order of the matrix's rows."""
        values: Array = params.ravel()[self.flat_indices]
        return values

    def scatter_values(self, values: Array) -> Array:
        """Invert `gather_values`, with zeros outside the model's columns."""
        params = np.zeros_like(self.iterate.params)
        params.ravel()[self.flat_indices] = values
        return params

    def _set_damping(self, damping: float) -> None:
        """Put the L2 term and ``damping`` on the matrix's diagonal."""
        if damping != self._damping:
            added_diagonal = self.objective.compute_added_diagonal(damping)[self.column_indices]
            self.matrix.flat[:: len(self.matrix) + 1] = self._loss_diagonal + added_diagonal
            self._damping = damping
            self._factor = None

    def _get_factor(self) -> CholeskyFactor:
        """Return the factor of the matrix at its current damping."""
        if self._factor is None:
            self._factor = CholeskyFactor(len(self.matrix)).factorize(self.matrix)
        return self._factor

    def minimize_model(self, damping: float, max_decrease: float, start: Array | None) -> NewtonStep:
        penalty = self.objective.penalty
        self._set_damping(damping)
        x = self.gather_values(self.iterate.params)
        gradient = self.gather_values(self.iterate.gradient)
        if penalty.is_nonsmooth:
            minimizer = x.copy()
            row_penalty = penalty.select_parameters(self.column_indices)
            solve_lasso(self.matrix, row_penalty, minimizer, gradient.copy(), CholeskyFactor(len(x)))
        else:
            minimizer = x - self._get_factor().solve(gradient)
        params = self.scatter_values(minimizer)
        residual = self.scatter_values(gradient + self.matrix @ (minimizer - x))
        step = NewtonStep(params, self.compute_decrease(params, residual))
        if not max_decrease or step.predicted_decrease > max_decrease:
            return step

        matrix_diagonal = self.scatter_values(self.matrix.diagonal())
        curvatures = matrix_diagonal + self.objective.min_diagonal
        if penalty.is_nonsmooth:
            return step._replace(remainder=self._bound_remainder_on_face(params, residual, curvatures))
        # Products with the rows resolve directions that rounding has removed from the matrix. Usually none is needed.
        diagonal = self.objective.compute_added_diagonal(damping) + 1e-17 * matrix_diagonal
        return self.solve_iteratively(self._precondition, diagonal, curvatures, params, residual, max_decrease)

    def _precondition(self, vector: Array) -> Array:
        """Return the matrix's inverse times a ``vector`` shaped like the parameters."""
        return self.scatter_values(self._get_factor().solve(self.gather_values(vector)))

    def _bound_remainder_on_face(self, params: Array, gradient: Array, curvatures: Array) -> float:
        """Bound the further decrease under L1: by the matrix on the face of ``params``, and by the penalty off it."""
        penalty = self.objective.penalty
        if len(self.columns) < len(self.scaling.free_columns):
            product = self.multiply_on_host(params - self.iterate.params, self.objective.min_diagonal)
            gradient = self.iterate.gradient + product
        subgradient = penalty.compute_min_norm_subgradient(params, gradient)
        is_on_face = (params != 0) | ~penalty.nonsmooth_mask
        face = np.flatnonzero(self.gather_values(is_on_face))
        face_gradient = self.gather_values(subgradient)[face]
        factor = CholeskyFactor(len(face)).factorize(self.matrix, face)
        on_face_bound = self.max_condition * float(face_gradient @ factor.solve(face_gradient)) / 2
        off_face_bound = self.bound_remainder(params, subgradient * ~is_on_face, curvatures)
        return min(self.bound_remainder(params, subgradient, curvatures), on_face_bound + off_face_bound)

    def compute_min_norm_params(self, params: Array) -> Array | None:
        self._set_damping(0.0)
        if self._get_factor().min_eigenvalue > SINGULAR_EIGENVALUE:
            return None
        return self.minimize_norm(params, np.append(self.objective.problem.objective.scale, 0.0))

    def minimize_norm(self, params: Array, column_weights: Array) -> Array:
        """Move ``params`` within the matrix's null space to minimize the norm with these ``column_weights``."""
        weights = column_weights[self.column_indices]
        return self.scatter_values(minimize_norm(self.matrix, self.gather_values(params), weights))
