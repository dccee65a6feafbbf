"""An objective together with its rows: the function that solvers minimize, and the statistics that they scale it by."""

import copy
import dataclasses
import math
from functools import cached_property
from typing import Any, NamedTuple, Self, TypedDict, Unpack

import numpy as np

from schuss.backends import reductions
from schuss.backends.block_operator import BlockOperator
from schuss.backends.executor import Executor
from schuss.backends.queries import DataFit, EvaluationPoint, Holdout, Subsample, TargetTransform
from schuss.backends.summaries import TargetSummary
from schuss.data.blocks import Array, check_finite
from schuss.formulas.losses import Loss
from schuss.formulas.penalty import Penalty
from schuss.problem.null_model import NullModel, compute_initial_intercept, evaluate_intercept, is_squared_loss
from schuss.problem.objective import Objective
from schuss.problem.statistics import FeatureStatistics, summarize_features, summarize_targets
from schuss.problem.target_sample import TargetDispersion, compute_target_dispersion
from schuss.problem.transform import ParameterTransform

# The subsample for `Problem.sampled_statistics`.
BASE_SAMPLE_ROWS = 1000
SAMPLE_ROWS_PER_FEATURE = 50
MAX_SAMPLE_ROWS = 5000
MAX_DENSE_SAMPLE_FRACTION = 0.1
MAX_SPARSE_SAMPLE_FRACTION = 0.02
MAX_UNSAMPLED_ROWS = 4 * MAX_SAMPLE_ROWS


class Evaluation(NamedTuple):
    """The result of a pass over the rows."""

    objective: float
    loss: float
    """The weighted mean loss, which is the objective without its penalty."""
    gradient: Array
    """The gradient of `loss` in centered coordinates. It is empty if it was not computed."""


@dataclasses.dataclass
class CoreCandidates:
    """The features of an additive model that may be correlated with each other."""

    columns: Array
    has_sparse_gram: bool
    """Whether their Gram matrix costs only the square of a row's stored entries, and not of their number."""
    sketch: Any = None
    """The last Hessian in some of them, which a later solver of these columns may reuse."""


class ObjectiveChanges(TypedDict, total=False):
    """The fields of `Objective` that `Problem.with_objective` may replace."""

    alpha: float
    l1_ratio: float
    target_transform: TargetTransform
    frozen: Array
    penalty_factors: Array | None
    signs: Array | None


class Problem:
    """An `Objective` with a loss, over the rows of an executor. Methods take parameters in centered coordinates.

    Attributes
    ----------
    loss : Loss
        The loss as the user knows it. ``data_fit.loss`` is what the backends evaluate, which may be multinomial.
    targets : TargetSummary
        The summary of the transformed targets.
    row_count, total_weight
        The number and the transformed weight of the rows of positive weight.
    shape : tuple
        The shape of the parameters, ``(output_count, feature_count + 1)``.
    core_candidates
        If given, the Newton solver uses `CoreHessian`.
    """

    core_candidates: CoreCandidates | None = None

    def __init__(self, executor: Executor, loss: Loss, objective: Objective, targets: TargetSummary) -> None:
        self.executor = executor
        self.loss = loss
        self.objective = objective
        self.targets = targets
        self.row_count = targets.row_count
        self.total_weight: float = targets.moments.weight
        self.data_fit = DataFit(loss, objective.target_transform)
        self.shape = (self.data_fit.output_count, executor.feature_count + 1)
        self.is_least_squares = is_squared_loss(loss)

    @property
    def penalty(self) -> Penalty:
        return self.objective.penalty

    @property
    def transform(self) -> ParameterTransform:
        return self.objective.transform

    @property
    def effective_row_count(self) -> float:
        """The number of rows, or the sum of their stored weights if that is larger, as for frequency weights."""
        return max(self.row_count, self.total_weight * self.objective.target_transform.weight_unit)

    @cached_property
    def target_dispersion(self) -> TargetDispersion:
        """Robust statistics of the stored targets."""
        return compute_target_dispersion(self.executor, self.objective.target_transform, self.row_count)

    @cached_property
    def feature_statistics(self) -> FeatureStatistics:
        """Statistics that are accurate enough to scale steps by. For dense rows, a subsample's usually are."""
        if self._is_sampling_cheaper and not self.targets.is_sparse:
            sampled = self.sampled_statistics
            # A feature that is constant in the sample may vary elsewhere. If it is 0, an L2 term still bounds its step.
            is_unreliable = (sampled.variance <= 0) & ((sampled.mean != 0) | (self.penalty.l2[:-1] == 0))
            if not is_unreliable.any():
                return sampled
        return summarize_features(self.executor, self.objective.target_transform)

    @cached_property
    def sampled_statistics(self) -> FeatureStatistics:
        """The statistics of a subsample, or `feature_statistics` if those are already computed or as cheap."""
        if "feature_statistics" in vars(self) or not self._is_sampling_cheaper:
            return self.feature_statistics
        sample_size = min(MAX_SAMPLE_ROWS, BASE_SAMPLE_ROWS + SAMPLE_ROWS_PER_FEATURE * self.executor.feature_count)
        max_fraction = MAX_SPARSE_SAMPLE_FRACTION if self.targets.is_sparse else MAX_DENSE_SAMPLE_FRACTION
        subsample = Subsample(seed=0, fraction=min(sample_size / self.row_count, max_fraction))
        summary = self.executor.map_reduce(
            reductions.sketch_features, self.objective.target_transform, subsample, whole_blocks=True
        )
        return FeatureStatistics(summary, is_exact=False)

    @property
    def _is_sampling_cheaper(self) -> bool:
        """Whether a subsample saves time. Rows that are not in memory must all be read in any case."""
        return self.executor.is_resident and self.row_count > MAX_UNSAMPLED_ROWS

    @cached_property
    def initial_model(self) -> NullModel:
        """The null model that solvers start from. It need not be optimal; `fit_null_model` finds that one."""
        output_count = self.shape[0]
        if not self.objective.fit_intercept:
            return self.evaluate_null_model(np.zeros(output_count))
        return self.evaluate_null_model(compute_initial_intercept(self.loss.link, self.targets, output_count))

    def evaluate_null_model(self, intercept: Array) -> NullModel:
        """Evaluate the model with this ``intercept`` and no coefficients."""
        return evaluate_intercept(self.executor, self.data_fit, self.targets, intercept)

    def compute_value_and_gradient(self, params: Array) -> Evaluation:
        """Return the objective and the loss's gradient, in one pass."""
        point = EvaluationPoint(self.data_fit, self.transform.to_stored(params))
        loss_sum, _, gradient_sum = self.executor.map_reduce(reductions.compute_loss_and_gradient, point)
        loss = loss_sum / self.total_weight
        gradient = self.transform.gradient_from_stored(gradient_sum / self.total_weight)
        return Evaluation(loss + self.penalty.compute_value(params), loss, gradient)

    def compute_mean_loss(self, params: Array, subsample: Subsample | None = None) -> float:
        """Return the weighted mean loss, or its estimate from ``subsample``, without the cost of a gradient."""
        stored_params = self.transform.to_stored(params) if self.transform.has_center else np.ascontiguousarray(params)
        point = EvaluationPoint(self.data_fit, stored_params, subsample)
        loss_sum = self.executor.map_reduce(reductions.compute_loss, point)
        return loss_sum / self.total_weight

    def compute_value(self, params: Array, subsample: Subsample | None = None) -> Evaluation:
        """Return the objective, or its estimate from ``subsample``, with an empty gradient."""
        loss = self.compute_mean_loss(params, subsample)
        return Evaluation(loss + self.penalty.compute_value(params), loss, np.zeros(0))

    def compute_gradient_norm(self, params: Array, evaluation: Evaluation) -> float:
        """Return `Objective.compute_gradient_norm` for the ``evaluation`` at ``params``."""
        return self.objective.compute_gradient_norm(params, evaluation.gradient)

    def is_separated(self, objective_value: float) -> bool:
        """Return whether ``objective_value`` proves the classes separable, so that there is no minimizer.

        A misclassified row alone adds at least ``log(2)`` times its weight to the log loss.
        """
        if self.loss.link != "logit" or self.objective.alpha:
            return False
        return objective_value * self.total_weight < math.log(2) * self.targets.min_weight

    def check_rows(self) -> None:
        """Raise `DataError` if a row holds NaN or infinity. It takes a pass, so call it after a non-finite result."""
        self.executor.map_reduce(_check_block_is_finite)

    def with_objective(self, **changes: Unpack[ObjectiveChanges]) -> Self:
        """Return a copy with these fields of the objective replaced. It shares the statistics computed so far."""
        problem = copy.copy(self)
        problem.objective = dataclasses.replace(self.objective, **changes)
        problem.data_fit = DataFit(self.loss, problem.objective.target_transform)
        return problem

    def with_loss(self, loss: Loss) -> Self:
        """Return a copy with another ``loss`` of the same link. It shares the statistics of the rows."""
        problem = copy.copy(self)
        problem.loss = loss
        problem.data_fit = DataFit(loss, self.objective.target_transform)
        problem.is_least_squares = is_squared_loss(loss)
        vars(problem).pop("initial_model", None)
        return problem

    def with_rows(self, holdouts: tuple[Holdout, ...], executor: Executor | None = None) -> Self:
        """Return a copy over the rows that ``holdouts`` leave, of ``executor`` if given."""
        target_transform = self.objective.target_transform._replace(holdouts=holdouts)
        problem = self.with_objective(target_transform=target_transform)
        problem.executor = executor or self.executor
        problem.targets = summarize_targets(problem.executor, target_transform)
        problem.row_count = problem.targets.row_count
        problem.total_weight = problem.targets.moments.weight
        return problem


def _check_block_is_finite(operator: BlockOperator) -> None:
    """Raise `DataError` for the first row of the operator's block that holds NaN or infinity."""
    check_finite(operator.block, operator.first_row)
