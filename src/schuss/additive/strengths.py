"""Estimate the strengths of a fixed set of terms, by alternating one Newton step with one update of the variances."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from schuss.additive.design import Design
from schuss.additive.posterior import Posterior, compute_posterior, draw_gradient_noise, sum_information
from schuss.additive.variances import VarianceModel, Variances
from schuss.data.blocks import Array
from schuss.formulas.losses import Binomial, KinkedLoss, LogLoss, NegativeBinomial, Poisson
from schuss.problem.problem import Problem
from schuss.solvers.newton.core_hessian import CoreHessian
from schuss.solvers.newton.iteration import NewtonIteration
from schuss.training.dispersion import estimate_dispersion

BOUNDED_OVERLAP_FACTOR = 0.8
"""Stands in for `StrengthEstimator.overlap_factors` under bounds, where the probe has no linear system to solve."""

MIN_OVERLAP_FACTOR = 0.05
MIN_PROBED_EDF = 1
POOLED_EDF = 20
"""A term's factor is shrunk towards that of all terms, which has the weight of this many degrees of freedom."""

MAX_STEPS_PER_UPDATE = 6
MAX_FINAL_DECREASE = 0.05

MIN_LAPLACE_EDF = 0.2
"""With fewer degrees of freedom for each unit of the summed loss, the Hessian hardly depends on the variances."""

LAPLACE_STEP = 0.1
MIN_LAPLACE_FACTOR = 0.3

FAST_DECREASE = 0.1
MAX_EXTRA_UPDATES = 8

MIN_RESIDUAL_FRACTION = 0.2
MIN_RELATIVE_DISPERSION = 1e-7
"""Times the null model's, the least dispersion. It keeps a perfect fit well conditioned."""

RELATIVE_SMOOTHING = 1.0
"""Strengths for a non-smooth loss are those of the loss smoothed by this multiple of its current mean."""


class DispersionRule(NamedTuple):
    """How to estimate the loss over the negative log likelihood, which scales all penalties."""

    minimum: float
    is_fixed: bool
    has_frequency_weights: bool
    estimates_negative_binomial: bool

    @classmethod
    def from_problem(
        cls, problem: Problem, *, is_frequency: bool, estimates_negative_binomial: bool
    ) -> "DispersionRule":
        """Return the rule for a ``problem`` whose ``alpha`` is the default, which is the prior of one row."""
        loss = problem.loss
        if isinstance(loss, LogLoss | Binomial | Poisson | NegativeBinomial):
            is_fixed = isinstance(loss, LogLoss) and problem.targets.min_weight == 1
            return cls(problem.objective.alpha * problem.row_count, is_fixed, is_frequency, estimates_negative_binomial)
        return cls(MIN_RELATIVE_DISPERSION * (problem.initial_model.loss or 1.0), False, is_frequency, False)


class StrengthEstimator:
    """Holds the Newton iteration of ``problem``, whose columns are those of ``design``, at changing ``variances``."""

    def __init__(
        self, problem: Problem, design: Design, variances: Variances, params: Array, rule: DispersionRule, seed: int
    ) -> None:
        self.design = design
        weight_unit = problem.objective.target_transform.weight_unit
        self.row_count = problem.row_count * (weight_unit if rule.has_frequency_weights else 1.0)
        self.model = VarianceModel(design, problem.row_count)
        self.attenuations = design.gather_field("attenuations")
        self.overlap_factors: Array | None = None
        """Each term's degrees of freedom outside the core, over those that the Hessian's diagonal implies."""
        self.residual_fraction = 1.0
        self.variances = variances
        self.rule = rule
        self.seed = seed
        self.hessian = CoreHessian(self._apply_variances(problem), seed, cold=False)
        self.iteration = NewtonIteration(self.hessian, self.hessian.problem, None)
        local_params = self.hessian.scaling.to_local(params)
        if isinstance(problem.loss, KinkedLoss):
            self.iteration.state.smoothing = self._choose_smoothing(problem.compute_mean_loss(params))
        self.iteration.start_at(local_params)

    @property
    def problem(self) -> Problem:
        return self.iteration.problem

    @property
    def params(self) -> Array:
        return self.hessian.scaling.from_local(self.iteration.iterate.params)

    def _apply_variances(self, problem: Problem) -> Problem:
        """Return ``problem`` with the penalty of the current variances."""
        factors = self.variances.dispersion / self.model.compute_parameter_variances(self.variances)
        return problem.with_objective(alpha=1 / problem.total_weight, penalty_factors=factors)

    def _choose_smoothing(self, mean_loss: float) -> float:
        problem = self.hessian.problem
        return RELATIVE_SMOOTHING * max(mean_loss, 1e-3 * problem.initial_model.loss, 1e-12) / problem.shape[0]

    def run_updates(self, count: int, edf_tol: float, report: Callable[[float], None]) -> None:
        """Update ``count`` times, or until the edf changes by less than the fraction ``edf_tol``.

        Updates continue while they lower the loss quickly, as they do on nearly separable or noiseless rows.
        """
        if not self.iteration.state.model_count:
            self._take_step()
        for index in range(1, count + MAX_EXTRA_UPDATES + 1):
            previous_loss = self._get_mean_loss()
            change = self._update_variances()
            self._update_loss()
            self._take_step()
            loss = self._get_mean_loss()
            report(loss)
            if loss < (1 - FAST_DECREASE) * previous_loss:
                self.overlap_factors = None
            elif index >= count or change <= edf_tol:
                break

    def _get_mean_loss(self) -> float:
        iterate = self.iteration.iterate
        return iterate.unsmoothed_value - self.problem.penalty.compute_value(iterate.params)

    def _update_variances(self) -> float:
        """Set the next penalty, and return the relative change in the edf or in the dispersion, if that is larger."""
        edf = self.compute_posterior().edf
        previous = self.variances
        coef = self.iteration.iterate.params[:, :-1]
        variances, edf_change = self.model.update_variances(previous, coef, edf, self._estimate_laplace_factor(edf))
        self.residual_fraction = max(1 - (edf.sum() / len(edf) + 1) / self.row_count, MIN_RESIDUAL_FRACTION)
        self.variances = dataclasses.replace(variances, dispersion=self._estimate_dispersion())
        self.iteration.set_penalty(self._apply_variances(self.problem))
        return max(edf_change / float(edf.sum() + 1), abs(self.variances.dispersion / previous.dispersion - 1))

    def _estimate_laplace_factor(self, edf: Array) -> float:
        """Return 1 plus the derivative of the log of the rows' total curvature in the log of all variances.

        The Fellner-Schall update takes the Hessian as constant. On nearly separable classes it shrinks as the
        coefficients grow, and the Laplace approximation then favors far larger variances.
        """
        problem = self.problem
        objective = self.iteration.objective
        iterate = self.iteration.iterate
        is_small = edf.sum() < MIN_LAPLACE_EDF * problem.total_weight * self._get_mean_loss()
        if is_small or problem.loss.link != "logit" or problem.penalty.has_bounds:
            return 1.0
        model = self.hessian.build_model(objective, iterate).with_gradient(-objective.penalty.l2 * iterate.params)
        step = model.solve(0.0).trial_params - iterate.params
        assert iterate.point is not None
        before, after = (
            problem.executor.map_reduce(sum_information, point).curvature
            for point in (iterate.point, objective.build_point(iterate.params + LAPLACE_STEP * step))
        )
        return min(max(1 + float(np.log(after / before)) / LAPLACE_STEP, MIN_LAPLACE_FACTOR), 1.0)

    def _take_step(self) -> None:
        """Take Newton steps until one leaves so little of the gap that the iterate can stand for the minimizer."""
        iteration = self.iteration
        is_quadratic = self.problem.is_least_squares
        for _ in range(MAX_STEPS_PER_UPDATE):
            previous_value = iteration.iterate.value
            iteration.set_step(iteration.solve_model()[1])
            iteration.take_step()
            is_small = previous_value - iteration.iterate.value <= MAX_FINAL_DECREASE * previous_value
            if iteration.state.step_size >= 0.5 and (is_small or is_quadratic):
                break

    def _update_loss(self) -> None:
        """Adapt the smoothing of a non-smooth loss, or the negative binomial's own dispersion, to the current fit."""
        iteration = self.iteration
        iterate = iteration.iterate
        if self.rule.estimates_negative_binomial:
            iteration.problem = self.problem.with_loss(NegativeBinomial(estimate_dispersion(self.problem, self.params)))
        elif iteration.objective.is_smoothed:
            iteration.state.smoothing = self._choose_smoothing(self._get_mean_loss())
        else:
            return
        iteration.start_at(iterate.params)

    def compute_posterior(self) -> Posterior:
        """Return the posterior at the current iterate, whose ``edf`` allows for overlaps outside the core."""
        posterior = compute_posterior(self.hessian, self.iteration.objective, self.iteration.iterate, self.attenuations)
        is_overlapping = np.ones(posterior.edf.shape[1], bool)
        is_overlapping[posterior.core_indices[0][:-1]] = False
        if posterior.edf[:, is_overlapping].sum() > MIN_PROBED_EDF:
            if self.overlap_factors is None:
                self.overlap_factors = self._probe_overlap(posterior.edf, is_overlapping)
            posterior.edf[:, is_overlapping] *= self.overlap_factors[self.model.table_indices[is_overlapping]]
        return posterior

    def _probe_overlap(self, edf: Array, mask: Array) -> Array:
        """Return each term's Hutchinson estimate of the edf of its parameters in ``mask``, over that in ``edf``."""
        if self.problem.penalty.has_bounds:
            return np.full(len(self.design.terms), BOUNDED_OVERLAP_FACTOR)
        objective = self.iteration.objective
        iterate = self.iteration.iterate
        assert iterate.point is not None
        noise_sum = self.problem.executor.map_reduce(draw_gradient_noise, iterate.point, self.seed)
        noise = objective.normalize_gradient(noise_sum)
        step = self.hessian.build_model(objective, iterate).with_gradient(noise).solve(0.0)
        products = (noise * (iterate.params - step.trial_params))[:, :-1]
        estimates = self.model.sum_by_term(self.problem.total_weight * products * mask)
        diagonal_edf = self.model.sum_by_term(edf * mask)
        factors: Array = (estimates + POOLED_EDF * estimates.sum() / diagonal_edf.sum()) / (diagonal_edf + POOLED_EDF)
        return factors.clip(MIN_OVERLAP_FACTOR, 1.0)

    def _estimate_dispersion(self) -> float:
        """Return the variance of the rows' weighted derivatives over their curvature, corrected for the fitted edf."""
        rule = self.rule
        if rule.is_fixed:
            return rule.minimum
        problem = self.problem
        assert self.iteration.iterate.point is not None
        sums = problem.executor.map_reduce(sum_information, self.iteration.iterate.point)
        if not sums.curvature > 0:
            return self.variances.dispersion
        squares = sums.squares
        if rule.has_frequency_weights:
            squares = sums.frequency_squares * problem.row_count / self.row_count
        dispersion = squares / sums.curvature
        if isinstance(problem.loss, Poisson):
            # The ratio of sums follows the few largest means, and Pearson's statistic the few smallest.
            dispersion = min(dispersion, sums.pearson / self.row_count)
        return max(dispersion / self.residual_fraction, rule.minimum)
