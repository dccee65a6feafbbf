"""The centering and the proximal weights ``rho`` of proximal-point SDCA, in the notation of `proximal_sdca`.

The weights trade the conditioning of each subproblem against the number of subproblems. They are set relative to a
``score_scale``: a typical residual divided by a typical dual variable.
"""

import numpy as np

from schuss.data.blocks import Array
from schuss.problem.problem import Problem
from schuss.solvers.sdca.base import INTERCEPT_CURVATURE_FRACTION
from schuss.solvers.sdca.proximal_kernels import Subproblem

TARGET_DUAL_CURVATURE = 0.2
"""The proximal weights reduce a typical row's ``q_i`` to this multiple of the score scale."""

CURVATURE_SLACK = 1.1
MAX_NEWTON_ITERATIONS = 4
"""The search for the proximal weights ends within this factor of its target, or after this many iterations."""

MAX_PROX_FRACTION = 0.1
"""The largest proximal weight, as a fraction of the curvature of the loss if it were smoothed over the score scale."""

MIN_INTERCEPT_TRAVEL = 5
"""One sweep can move the intercept by at least this many score scales, however strong the penalty."""

MAX_UNCENTERED_CURVATURE = 0.5
MIN_VARIANCE_RATIO = 5
"""Sparse rows get neither centering nor proximal weights, which would cost more than they gain, if ``q_i`` is below
`MAX_UNCENTERED_CURVATURE` score scales and the variances exceed the squared means by `MIN_VARIANCE_RATIO`."""


class ProximalTerm:
    """Builds the subproblems of ``problem``. Its arrays have an entry for each parameter, the intercept last."""

    @np.errstate(all="ignore")
    def __init__(self, problem: Problem, initial_score_scale: float) -> None:
        statistics = problem.sampled_statistics
        self.row_count = problem.row_count
        self.free_mask = problem.transform.free_mask
        self.penalty = problem.penalty.scale_by(problem.total_weight)
        inverse_l2 = self.free_mask[:-1] / self.penalty.l2[:-1]
        self.is_uniform = bool(
            problem.targets.is_sparse
            and MIN_VARIANCE_RATIO * statistics.mean**2 @ inverse_l2
            < statistics.variance @ inverse_l2
            < MAX_UNCENTERED_CURVATURE * initial_score_scale
            and (inverse_l2 == inverse_l2[0]).all()
        )
        center = statistics.mean * (problem.transform.fit_intercept and not self.is_uniform)
        self.transform = problem.transform.with_center(center)
        self.inverse_l2 = np.append(inverse_l2, 0.0)
        self.mean_squares = np.append(statistics.variance + np.square(statistics.mean - center), 1.0)
        self.dual_curvatures = self.mean_squares * self.inverse_l2
        """Each feature's mean contribution to ``q_i`` without a proximal term."""

    def compute_weights(self, score_scale: float) -> Array:
        """Return ``rho``, which is the same for all features after standardization."""
        target_curvature = TARGET_DUAL_CURVATURE * score_scale
        curvature = self.dual_curvatures.sum()
        strength = 0.0
        if curvature > target_curvature and not self.is_uniform:
            strength = 1 / target_curvature
            max_strength = MAX_PROX_FRACTION * self.row_count / score_scale
            # Newton's method on the inverse of the curvature, which is nearly linear in the strength.
            for _ in range(MAX_NEWTON_ITERATIONS):
                terms = self.dual_curvatures / (1 + strength * self.dual_curvatures)
                curvature = terms.sum()
                if curvature < CURVATURE_SLACK * target_curvature or strength >= max_strength:
                    break
                step = curvature * (curvature / target_curvature - 1) / (terms @ terms)
                strength = min(strength + step, max_strength)
        weights: Array = strength * self.mean_squares
        min_intercept_step = MIN_INTERCEPT_TRAVEL * score_scale / self.row_count
        weights[-1] = 1 / max(INTERCEPT_CURVATURE_FRACTION * curvature, min_intercept_step)
        return weights

    def build_subproblem(self, prox_center: Array, gradient: Array, score_scale: float) -> Subproblem:
        """Return one output's subproblem, for dual variables whose sum of ``a_i x_i`` is ``gradient``."""
        feature_center = self.transform.center
        prox_weights = self.compute_weights(score_scale)
        step_sizes = self.free_mask / (self.penalty.l2 + prox_weights)
        center_steps = -step_sizes
        center_steps[:-1] = step_sizes[:-1] * feature_center
        prox_gains = prox_weights * step_sizes
        l1_thresholds = step_sizes * self.penalty.l1
        coef = prox_gains * prox_center - step_sizes * gradient
        l1_shifts = np.minimum(np.maximum(coef, -l1_thresholds), l1_thresholds)
        coef -= l1_shifts
        gap_weights = prox_weights * prox_weights * self.inverse_l2 / 2
        # The intercept's term is the cost of making the dual variables sum to 0 by changing one of them.
        gap_weights[-1] = prox_weights[-1] ** 2 * self.dual_curvatures.sum() / 2
        return Subproblem(
            coef=coef,
            scalars=np.array([0.0, self.transform.to_stored(coef)[-1]]),
            step_sizes=step_sizes,
            center_steps=center_steps,
            feature_center=feature_center,
            zero_row_curvature=float(step_sizes[-1] + center_steps[:-1].dot(feature_center)),
            is_uniform=self.is_uniform,
            prox_center=prox_center.copy(),
            prox_gains=prox_gains,
            gap_weights=gap_weights,
            l1_shifts=l1_shifts,
            l1_thresholds=l1_thresholds,
        )

    def add_penalty_gap(self, loss_gap: Array, params: Array, gradient: Array) -> Array:
        """Return ``loss_gap`` plus each output's Fenchel-Young gap of the penalty, at ``params`` and ``-gradient``."""
        penalty = self.penalty
        if penalty.has_l1:
            l1_dual = np.clip(-gradient, -penalty.l1, penalty.l1)
            loss_gap = loss_gap + (penalty.l1 * np.abs(params) - l1_dual * params).sum(axis=1)
            gradient = gradient + l1_dual
        primal_gradient = gradient + penalty.compute_l2_gradient(params)
        duality_gap: Array = loss_gap + np.square(primal_gradient) @ self.inverse_l2 / 2
        return duality_gap
