"""A quadratic model of the loss of a model's earlier rows, and an executor that adds it to the sums over new rows.

The model's Hessian is the earlier rows' mean curvature times their second moments, in which only dense numeric columns
are correlated.
"""

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

from schuss.backends import reductions, sampled_hessian
from schuss.backends.executor import BlockResult, EpochTask, Executor
from schuss.backends.queries import OptimizerState
from schuss.backends.summaries import merge_results
from schuss.data.blocks import Array
from schuss.formulas.penalty import Penalty
from schuss.problem.problem import Problem
from schuss.problem.statistics import FeatureStatistics
from schuss.solvers.newton.certificate import sum_output_losses
from schuss.training.curvature import CurvatureSummary


class QuadraticPrior:
    """The earlier rows' summed loss as a function of stored parameters, less their objective at ``params``.

    ``summary`` and ``statistics`` describe those rows, and ``params`` is their minimizer under ``penalty``, in
    centered coordinates.
    """

    def __init__(
        self,
        problem: Problem,
        params: Array,
        penalty: Penalty,
        summary: CurvatureSummary,
        statistics: FeatureStatistics,
    ) -> None:
        density = statistics.density
        self.origin = problem.transform.to_stored(params)
        self.weight = statistics.summary.weight
        self.mean = statistics.mean
        self.indices = summary.indices
        self.scatter = summary.scatter
        # For the levels of a category, which exclude each other, a level's frequency is the exact diagonal.
        self.diagonal = statistics.variance * self.weight / np.maximum(density, 1 - density)
        self.diagonal[self.indices] = 0.0
        self.curvature = summary.estimate_curvature(problem.loss, self.weight)
        self.output_hessian = np.diag(self.curvature)
        if problem.data_fit.is_multinomial:
            # Like softmax itself, the model must not change when all classes shift alike.
            weights = self.curvature * len(params) / (len(params) - 1)
            self.output_hessian = np.diag(weights) - np.outer(weights, weights / (weights.sum() or 1.0))
        # At a minimum, the loss's gradient cancels a subgradient of the penalty.
        gradient_at_zero = np.zeros(params.shape)
        if summary.gradient.size:
            gradient_at_zero[:, : summary.gradient.shape[1]] = summary.gradient
        gradient_at_zero -= penalty.compute_min_norm_subgradient(np.zeros(params.shape), gradient_at_zero)
        gradient = np.where(params == 0, gradient_at_zero, -penalty.compute_l1_subgradient(params))
        self.gradient = self.weight * (gradient - penalty.compute_l2_gradient(params))
        self.constant = -self.weight * penalty.compute_value(params)

    def multiply_hessian(self, vector: Array) -> Array:
        """Return the Hessian times a vector shaped like the parameters."""
        coef = vector[:, :-1]
        product = np.empty(vector.shape)
        product[:, -1] = self.weight * (vector[:, -1] + coef @ self.mean)
        product[:, :-1] = coef * self.diagonal + product[:, -1:] * self.mean
        product[:, self.indices] += coef[:, self.indices] @ self.scatter
        return np.asarray(self.output_hessian @ product)

    def compute_value_and_gradient(self, params: Array) -> tuple[float, Array]:
        """Return the value and the gradient at the stored ``params``."""
        step = params - self.origin
        product = self.multiply_hessian(step)
        return self.constant + float(np.vdot(step, self.gradient + product / 2)), self.gradient + product

    def compute_gram(self, columns: Array, center: Array) -> Array:
        """Return the summed outer products of the rows' ``columns``, less ``center``, with a 1 appended."""
        shift = np.append((self.mean - center)[columns], 1.0)
        gram: Array = self.weight * np.outer(shift, shift) + np.diag(np.append(self.diagonal[columns], 0.0))
        _, in_gram, in_scatter = np.intersect1d(columns, self.indices, assume_unique=True, return_indices=True)
        gram[np.ix_(in_gram, in_gram)] += self.scatter[np.ix_(in_scatter, in_scatter)]
        return gram

    def compute_gram_diagonal(self, center: Array) -> Array:
        """Return the diagonal of `compute_gram` for all columns."""
        diagonal = self.diagonal + self.weight * np.square(self.mean - center)
        diagonal[self.indices] += self.scatter.diagonal()
        return np.append(diagonal, self.weight)


class PriorExecutor:
    """An executor whose sums include the prior's, as if the earlier rows were one more block."""

    # The Newton solver then asks for the gradient and the Hessian in separate queries.
    is_resident = True
    # The prior multiplies host arrays, so conjugate gradients stay on the host.
    xp: ModuleType = np

    def __init__(self, executor: Executor, prior: QuadraticPrior) -> None:
        self.executor = executor
        self.prior = prior
        self.feature_count = executor.feature_count
        self.block_count = executor.block_count
        self.replica_count = executor.replica_count
        self.is_parallel = executor.is_parallel
        self.round_count = executor.round_count

    def map_reduce[*Args, Result](
        self, query: Callable[[Any, *Args], Result], *args: *Args, whole_blocks: bool = False
    ) -> Result:
        result: Result = merge_results(
            self.executor.map_reduce(query, *args, whole_blocks=whole_blocks), self._query_prior(query, args)
        )
        return result

    def run_epochs(self, task: EpochTask, state: OptimizerState, step: int, skip: int) -> Iterator[BlockResult]:
        raise NotImplementedError("The prior has no rows for a first-order optimizer to visit.")

    def _query_prior(self, query: object, args: tuple[Any, ...]) -> object:
        """Return the prior's result for ``query``, or None if it adds nothing."""
        prior = self.prior
        if query is reductions.compute_loss_and_gradient:
            [point] = args
            value, gradient = prior.compute_value_and_gradient(point.params)
            return value, value, gradient
        if query is reductions.compute_loss:
            [point] = args
            return prior.compute_value_and_gradient(point.params)[0]
        if query is sampled_hessian.multiply_hessian:
            _, vector = args
            return prior.multiply_hessian(vector)
        if query is sampled_hessian.compute_hessian:
            sample, columns = args
            return np.kron(prior.output_hessian, prior.compute_gram(columns, sample.metric.center))
        if query is sampled_hessian.sketch_hessian:
            sample, columns, _ = args
            curvatures = prior.output_hessian.diagonal()
            matrices = np.multiply.outer(curvatures, prior.compute_gram(columns, sample.metric.center))
            return matrices, np.outer(curvatures, prior.compute_gram_diagonal(sample.metric.center))
        if query is sum_output_losses:
            return np.inf  # no output counts as fitted perfectly, since the prior is part of its objective
        return None
