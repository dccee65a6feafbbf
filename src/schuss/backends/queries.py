"""The arguments of queries and epochs. Each is small, picklable and self-contained.

Parameters have shape ``(output_count, feature_count + 1)``, with the intercept last.
"""

import os
from dataclasses import dataclass, field
from typing import NamedTuple

from schuss.data.blocks import Array
from schuss.formulas.links import TargetFunction
from schuss.formulas.loss_base import Loss
from schuss.formulas.multinomial import resolve_loss
from schuss.formulas.optimizers import Optimizer
from schuss.formulas.penalty import Penalty

SAMPLED_ROW_COST = 3
"""The cost of a row in a Hessian sample, relative to a row in a sequential pass."""


class Holdout(NamedTuple):
    """The rows whose `hash_row_indices` lies in ``[low, high)`` if ``inside``, and otherwise all the other rows."""

    seed: int
    low: float
    high: float
    inside: bool = False


class TargetTransform(NamedTuple):
    """The map from stored targets and weights to those that the loss sees.

    A target becomes ``(function(target) - center) / unit``. A weight is multiplied by its class's weight, divided by
    ``weight_unit``, and set to 0 unless every holdout selects its row.
    """

    class_count: int
    """The number of classes, or 0 for regression."""
    center: float = 0.0
    unit: float = 1.0
    class_weights: tuple[float, ...] | None = None
    weight_unit: float = 1.0
    holdouts: tuple[Holdout, ...] = ()
    clip_range: tuple[float, float] | None = None
    """Bounds on ``function`` of the stored target, minus its offset."""
    function: TargetFunction | None = None
    """The option ``target_transform``."""


@dataclass(frozen=True)
class DataFit:
    """The weighted sum of ``loss`` over the rows. The log loss on three or more classes becomes `MultinomialLoss`."""

    loss: Loss
    target_transform: TargetTransform

    def __post_init__(self) -> None:
        object.__setattr__(self, "loss", resolve_loss(self.loss, self.target_transform.class_count))

    @property
    def output_count(self) -> int:
        """The number of scores for each row."""
        class_count = self.target_transform.class_count
        return class_count if class_count > 2 else 1

    @property
    def is_multinomial(self) -> bool:
        """Whether a row's scores share one loss, so that the Hessian couples the outputs."""
        return self.loss.is_multinomial


class Subsample(NamedTuple):
    """A stratified random ``fraction`` of the rows, reweighted so that its sums estimate those of all rows."""

    seed: int
    fraction: float


@dataclass(frozen=True, eq=False, repr=False)
class Query:
    """An argument whose ``cache_key`` identifies it even after pickling, so that operators can cache results for it."""

    cache_key: bytes = field(default_factory=lambda: os.urandom(8), init=False, repr=False)

    @property
    def row_fraction(self) -> float:
        """The cost of a query with this argument, as a fraction of a full pass."""
        return 1.0


@dataclass(frozen=True, eq=False, repr=False)
class DiagonalMetric(Query):
    """The squared norm ``sum(precision * (x - center)^2)`` of a row ``x``. Each array has shape (feature_count,)."""

    center: Array
    precision: Array
    dense_mask: Array
    """True for the columns that hold no zero, which can be centered even in a sparse matrix."""


@dataclass(frozen=True, eq=False, repr=False)
class EvaluationPoint(Query):
    """Where to evaluate ``data_fit``: at ``params``, in stored coordinates, on ``subsample`` or else on all rows."""

    data_fit: DataFit
    params: Array
    subsample: Subsample | None = None

    @property
    def row_fraction(self) -> float:
        return 1.0 if self.subsample is None else self.subsample.fraction


@dataclass(frozen=True, eq=False, repr=False)
class HessianSample(Query):
    """An importance sample that estimates the Hessian at ``point``. Importance is curvature times squared norm."""

    point: EvaluationPoint
    metric: DiagonalMetric
    seed: int
    fraction: float | None
    """The probability of drawing a row of average importance, or None to take every row."""
    use_float32: bool = False
    """Whether Gram matrices may be accumulated in float32."""
    relaxation_step: Array | None = None
    """If given, a row that loses half of its curvature along this step counts as having none."""

    @property
    def row_fraction(self) -> float:
        return self.point.row_fraction * min(1.0, SAMPLED_ROW_COST * (self.fraction or 1.0))


@dataclass(frozen=True, eq=False, repr=False)
class UpdateConfig:
    """The settings of a first-order optimizer's updates. Each array has shape (feature_count + 1,).

    The optimizer works on the features ``(x - center) * inverse_scale``. An inverse scale of 0 freezes a parameter.
    """

    data_fit: DataFit
    optimizer: Optimizer
    batch_size: int
    center: Array
    inverse_scale: Array
    penalty: Penalty
    """The penalty on the coefficients of the stored features."""
    density: Array
    """The weighted fraction of rows in which each feature is not zero."""
    l1_memory: float
    """How long the unapplied L1 penalty in `OptimizerState.l1_residuals` lasts; 0 gives the plain proximal step."""
    average_from: int
    """The first update, counted from 0, whose iterate is averaged, or -1 for no averaging."""
    max_gradient_norm: float | None = None
    """The norm to which a batch's gradient of the loss is clipped, in the optimizer's coordinates."""
    has_intercept: bool = True
    """Whether the last parameter is an intercept, which weight decay leaves alone."""


class OptimizerState(NamedTuple):
    """The arrays that a first-order optimizer updates in place.

    ``params`` is in centered coordinates. Each other field stacks arrays of its shape, and has length 0 if unused.
    """

    params: Array
    moments: Array
    """The optimizer's own state, such as Adam's two moments."""
    l1_residuals: Array
    """The L1 penalty that could not be applied yet, for positive and for negative coefficients."""
    average_lag: Array
    """One array, such that the mean of ``count`` averaged iterates is ``params + average_lag[0] / count``."""
    snapshot: Array
    """SVRG's snapshot of the parameters, and the full gradient of the loss there."""

    @property
    def active_fields(self) -> tuple[bool, bool, bool]:
        """Whether ``l1_residuals``, ``average_lag`` and ``snapshot`` are in use."""
        return len(self.l1_residuals) > 0, len(self.average_lag) > 0, len(self.snapshot) > 0
