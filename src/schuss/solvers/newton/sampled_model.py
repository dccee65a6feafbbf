"""What the two quadratic models on a sample of rows share: Hessian-vector products, bounds and relaxation."""

import dataclasses
import math
from abc import abstractmethod
from types import ModuleType

import numpy as np

from schuss.backends.queries import HessianSample
from schuss.backends.sampled_hessian import linearize_flat_rows, multiply_hessian
from schuss.data.blocks import Array
from schuss.data.device import to_host
from schuss.solvers.newton.hessian import NewtonStep, QuadraticModel, RelaxedModel
from schuss.solvers.newton.linear_algebra import ConjugateGradientProgress, LinearOperator, run_conjugate_gradients
from schuss.solvers.newton.local_objective import Iterate, LocalObjective

MAX_CG_ITERATIONS = 400
"""Conjugate gradients stop here, and the next Newton step continues from their result."""

MAX_VARIANCE_INFLATION = 1e6
"""The assumed bound on the variance inflation factor of a column that no penalty bounds."""


class SampledModel(QuadraticModel):
    """A model with the exact gradient and the Hessian of ``sample``.

    Conjugate gradients run in the array module ``xp``. Where no penalty bounds it, ``max_condition`` is assumed to
    bound the ratio of the preconditioner's curvature to the model's, in any direction.
    """

    max_condition: float
    xp: ModuleType = np

    def __init__(self, objective: LocalObjective, iterate: Iterate, sample: HessianSample) -> None:
        self.objective = objective
        self.scaling = objective.scaling
        self.iterate = iterate
        self.sample = sample
        self.product_count = 0

    @abstractmethod
    def rebuild(self, iterate: Iterate, sample: HessianSample) -> "SampledModel":
        """Return a model of the same type and settings for another ``iterate`` and ``sample``."""

    @abstractmethod
    def minimize_model(self, damping: float, max_decrease: float, start: Array | None) -> NewtonStep:
        """Do the work of `solve`."""

    def solve(self, damping: float, max_decrease: float = 0.0, start: Array | None = None) -> NewtonStep:
        step = self.minimize_model(damping, max_decrease, start)
        # These Hessians are singular along a common shift of the classes, where rounding errors would accumulate.
        self.scaling.remove_class_shift(step.trial_params)
        return step

    def with_gradient(self, gradient: Array) -> "SampledModel":
        return self.rebuild(self.iterate._replace(gradient=gradient), self.sample)

    def relax(self, trial_params: Array) -> RelaxedModel:
        """Replace the loss of each such row by an affine minorant: a tangent, far along the step."""
        problem = self.objective.problem
        if problem.is_least_squares:
            return RelaxedModel(self)
        step = self.scaling.transform.to_stored(trial_params - self.iterate.params)
        sample = dataclasses.replace(self.sample, relaxation_step=step)
        row_count, offset, gradient_change = problem.executor.map_reduce(linearize_flat_rows, sample)
        if not row_count:
            return RelaxedModel(self)
        gradient = self.iterate.gradient + self.objective.normalize_gradient(gradient_change)
        model = self.rebuild(self.iterate._replace(gradient=gradient), sample)
        return RelaxedModel(model, offset / problem.total_weight)

    def multiply_on_host(self, vector: Array, diagonal: Array) -> Array:
        """Return the sample's Hessian, plus ``diagonal``, times a host ``vector``."""
        product: Array = to_host(self.make_operator(diagonal)(self.xp.asarray(vector)))
        return product

    def make_operator(self, diagonal: Array) -> LinearOperator:
        """Return the sample's Hessian plus ``diagonal``, as a function of vectors of the array module ``xp``."""
        problem = self.objective.problem
        diagonal = self.xp.asarray(diagonal)
        transform = problem.transform.with_center(self.xp.asarray(self.scaling.center))
        scale = self.xp.asarray(self.scaling.gradient_scale)

        def multiply(vector: Array) -> Array:
            self.product_count += 1
            sums = problem.executor.map_reduce(multiply_hessian, self.sample, transform.to_stored(vector))
            product = transform.gradient_from_stored(sums)
            product *= scale
            product += diagonal * vector
            return product

        return multiply

    def compute_decrease(self, params: Array, gradient: Array) -> float:
        """Return the model's decrease at ``params``, where its smooth part has this ``gradient``."""
        penalty = self.objective.penalty
        l1_decrease = penalty.compute_l1_value(self.iterate.params) - penalty.compute_l1_value(params)
        return l1_decrease - float(np.vdot(params - self.iterate.params, self.iterate.gradient + gradient)) / 2

    def bound_remainder(self, params: Array, subgradient: Array, curvatures: Array) -> float:
        """Bound the model's further decrease from ``params`` and its minimum-norm ``subgradient``, by the penalty.

        ``curvatures`` is the Hessian's diagonal, which stands in for the penalty of the parameters that have none.
        """
        penalty = self.objective.penalty
        columns = self.scaling.free_columns
        settings = self.objective.problem.objective
        unpenalized_bound = float((np.square(subgradient[:, -1]) / curvatures[:, -1]).sum())
        if not settings.penalizes_all_features and (settings.alpha or penalty.has_bounds):
            is_penalized = (settings.penalty.l1 + settings.penalty.l2)[columns] > 0
            unpenalized = columns[~is_penalized]
            decreases = np.square(subgradient[:, unpenalized]) / (curvatures[:, unpenalized] + 1e-300)
            unpenalized_bound += MAX_VARIANCE_INFLATION * float(decreases.sum())
            columns = columns[is_penalized]
        coef_subgradient = subgradient[:, columns]
        bound = math.inf
        if not coef_subgradient.any():
            bound = 0.0
        elif settings.alpha and settings.l1_ratio < 1:
            bound = float((np.square(coef_subgradient) / penalty.l2[columns]).sum()) / 2
        if bound and penalty.has_l1:
            # By convexity, and because the L1 term at the minimum is no larger than the objective.
            violation = float((np.abs(coef_subgradient) / penalty.l1[columns]).max())
            bound = min(bound, violation * (penalty.compute_l1_value(params) + self.iterate.value))
        return bound + unpenalized_bound

    def solve_iteratively(
        self,
        precondition: LinearOperator,
        diagonal: Array,
        curvatures: Array,
        start: Array,
        start_gradient: Array,
        max_decrease: float,
    ) -> NewtonStep:
        """Minimize a smooth model with the added ``diagonal`` by conjugate gradients, as `solve` specifies."""
        start_decrease = self.compute_decrease(start, start_gradient)

        def estimate_remainder(residual: Array, squared_residual: float) -> float:
            bound = self.bound_remainder(start, to_host(residual), curvatures)
            return min(bound, self.max_condition * squared_residual / 2)

        def should_stop(progress: ConjugateGradientProgress) -> bool:
            decrease = start_decrease + progress.decrease
            if not max_decrease or decrease > max_decrease:
                return progress.has_slowed
            return decrease + estimate_remainder(progress.residual, progress.squared_residual) <= max_decrease

        step, residual = run_conjugate_gradients(
            self.make_operator(diagonal), precondition, self.xp.asarray(start_gradient), should_stop, MAX_CG_ITERATIONS
        )
        remainder = math.inf
        if max_decrease:
            remainder = estimate_remainder(residual, float(np.vdot(residual, precondition(residual))))
        params = start + to_host(step)
        return NewtonStep(params, self.compute_decrease(params, to_host(residual)), remainder)
