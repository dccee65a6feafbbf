"""The interface of a backend: linear algebra on one block of rows.

Every result is a pure function of the block and the arguments, so any process can recompute it. This module has what
all backends share, written for the array module ``xp``, and a subclass supplies the kernels.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import numpy as np

from schuss.backends.queries import (
    DataFit,
    DiagonalMetric,
    EvaluationPoint,
    HessianSample,
    OptimizerState,
    Subsample,
    TargetTransform,
    UpdateConfig,
)
from schuss.backends.summaries import ColumnSummary, SumAndMax
from schuss.data.blocks import Array, Block, Csr
from schuss.formulas.links import apply_target_function
from schuss.formulas.loss_base import Loss
from schuss.formulas.losses import KinkedLoss
from schuss.formulas.shuffling import hash_row_indices
from schuss.parallel import Submit

CHUNK_SIZE = 2**15
"""Elements processed at a time, where a temporary array for all of them would cost more to allocate than to fill."""

SAMPLE_CACHE_NAME = "hessian sample"
"""The entry of `BlockOperator.cache` that an executor keeps for a streamed block."""


class TransformedTargets(NamedTuple):
    """A block's vectors after a `TargetTransform`. A weight of None means 1, and an offset of None means 0."""

    target: Array
    weight: Array | None
    offset: Array | None
    rows: Array
    """The indices of the rows of positive weight."""


class ForwardPass(NamedTuple):
    """The sums over ``rows`` at one point, which times ``weight`` estimate the sums over the block."""

    loss: float
    unsmoothed_loss: float
    gradient: Array
    rows: Array
    weight: float
    curvature: Array
    """The unweighted curvatures, of shape (len(rows), output_count)."""


class SampledRows(NamedTuple):
    """Row indices, their weights in the sample, and their curvatures (for the multinomial loss, probabilities)."""

    rows: Array
    weight: Array
    curvature: Array


def remove_smoothing(data_fit: DataFit) -> DataFit | None:
    """Return ``data_fit`` with its non-smooth loss unsmoothed, or None if the loss has no smoothing."""
    if isinstance(data_fit.loss, KinkedLoss) and data_fit.loss.smoothing:
        return DataFit(dataclasses.replace(data_fit.loss, smoothing=0.0), data_fit.target_transform)
    return None


class BlockOperator(ABC):
    """A block of rows on one device, which starts at row ``first_row`` of the data set. It is not thread-safe.

    Arrays with an entry for each row are on the device. Parameters and sums over rows are on the host.
    """

    xp: ClassVar[ModuleType] = np
    is_splittable: ClassVar[bool] = False
    """Whether threads gain from taking ranges of one block's rows."""

    def __init__(self, block: Block, first_row: int = 0) -> None:
        self.block = block
        self.first_row = first_row
        self.is_sparse = isinstance(block.X, Csr)
        self.submit_background: Submit | None = None
        """Submits work to the threads that are idle during `run_epochs`, if there are any."""
        self.cache: dict[str, tuple[Hashable, Any]] = {}

    def get_or_compute[Value](self, name: str, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Return the value cached under ``name`` if it has this ``key``, and otherwise replace it by ``compute()``."""
        if name not in self.cache or self.cache[name][0] != key:
            self.cache.pop(name, None)  # frees the old value before the new one is allocated
            self.cache[name] = key, compute()
        value: Value = self.cache[name][1]
        return value

    def to_host(self, array: Array) -> Array:
        """Return an array of this device as a NumPy array."""
        return array

    def draw_uniform(self, seed: int, count: int) -> Array:
        """Return ``count`` random numbers in [0, 1), on this device."""
        return np.random.default_rng([seed, self.first_row]).random(count)

    def get_all_rows(self) -> Array:
        """Return the indices of all rows of the block."""
        rows: Array = self.get_or_compute("rows", None, lambda: self.xp.arange(self.block.row_count, dtype=np.uint32))
        return rows

    def share_row_indices(self, larger: "BlockOperator") -> None:
        """Let `get_all_rows` return a view of a ``larger`` block's indices, which saves page faults on new memory."""
        self.cache["rows"] = None, larger.get_all_rows()[: self.block.row_count]

    def transform_targets(self, target_transform: TargetTransform) -> TransformedTargets:
        """Return the targets, weights and offsets that the loss sees."""
        # Training and validation alternate, so each has its own cache entry.
        is_validation = target_transform.holdouts and any(holdout.inside for holdout in target_transform.holdouts)
        name = "validation targets" if is_validation else "targets"
        return self.get_or_compute(name, target_transform, lambda: self._apply_transform(target_transform))

    def _apply_transform(self, transform: TargetTransform) -> TransformedTargets:
        target = self.block.target
        offset = self.block.offset
        assert target is not None
        target = apply_target_function(target, transform.function)
        if transform.clip_range is not None:
            origin = 0.0 if offset is None else offset
            low, high = transform.clip_range
            target = self.xp.clip(target, origin + low, origin + high)
        if (transform.center, transform.unit) != (0, 1):
            target = (target - transform.center) / transform.unit
            offset = None if offset is None else offset / transform.unit
        weight = self._compute_weights(transform, target)
        if weight is None or (is_included := weight != 0).all():
            return TransformedTargets(target, weight, offset, self.get_all_rows())
        return TransformedTargets(target, weight, offset, self.xp.flatnonzero(is_included).astype(np.uint32))

    def _compute_weights(self, transform: TargetTransform, target: Array) -> Array | None:
        """Return the product of the row weights, class weights and holdout masks, or None if there are none."""
        xp = self.xp
        factors = [] if self.block.weight is None else [self.block.weight]
        if transform.class_weights is not None:
            factors.append(xp.asarray(transform.class_weights)[target.astype(np.int32)])
        for holdout in transform.holdouts:
            row_indices = xp.arange(self.first_row, self.first_row + self.block.row_count, dtype=float)
            hashes = hash_row_indices(row_indices, holdout.seed)
            factors.append(((holdout.low <= hashes) & (hashes < holdout.high)) == holdout.inside)
        if not factors:
            return None
        weight: Array = factors[0] / transform.weight_unit
        for factor in factors[1:]:
            weight *= factor
        return weight

    def count_rows(self, config: UpdateConfig) -> int:
        """Return the number of rows that an epoch visits."""
        return len(self.transform_targets(config.data_fit.target_transform).rows)

    def select_subsample(self, target_transform: TargetTransform, subsample: Subsample | None) -> tuple[Array, float]:
        """Return the row indices of ``subsample``, and the inverse of the sampled fraction."""
        rows = self.transform_targets(target_transform).rows
        if subsample is None or not len(rows):
            return rows, 1.0

        def draw_rows() -> tuple[Array, float]:
            count = max(1, round(len(rows) * subsample.fraction))
            return self.draw_stratified(rows, count, subsample.seed), len(rows) / count

        return self.get_or_compute("subsample", (subsample, target_transform), draw_rows)

    def get_forward_pass(self, point: EvaluationPoint) -> ForwardPass:
        """Return the pass at ``point``. It is cached, so that Hessian queries reuse its curvatures."""

        def run_pass() -> ForwardPass:
            rows, weight = self.select_subsample(point.data_fit.target_transform, point.subsample)
            loss, unsmoothed_loss, gradient, curvature = self.run_forward_pass(point.data_fit, point.params, rows)
            return ForwardPass(loss, unsmoothed_loss, gradient, rows, weight, curvature)

        return self.get_or_compute("forward pass", point.cache_key, run_pass)

    def compute_loss(self, point: EvaluationPoint) -> float:
        """Return the sum of the loss, which is not finite if any row holds NaN or infinity."""
        forward = self.get_forward_pass(point)
        # An infinite score can have a finite loss, but not a finite gradient.
        return forward.loss * forward.weight + 0 * float(forward.gradient.sum())

    def sketch_features(self, target_transform: TargetTransform, subsample: Subsample) -> ColumnSummary:
        """Estimate `summarize_features` from ``subsample``. By default all rows are read."""
        return self.summarize_features(target_transform)

    def make_column_slots(self, columns: Array) -> Array:
        """Return each column's index in ``columns``, or -1 if it is absent."""
        slots = np.full(self.block.X.shape[1], -1, np.int32)
        slots[columns] = np.arange(len(columns))
        return slots

    def split_center(self, metric: DiagonalMetric) -> tuple[Array, Array]:
        """Return the part of the center that can be subtracted from stored entries, and the remainder.

        Subtracting before multiplying avoids cancellation, but cannot reach the implicit zeros of a sparse matrix.
        """
        shift = metric.center * metric.dense_mask if self.is_sparse else metric.center
        return shift, metric.center - shift

    @abstractmethod
    def summarize_features(self, target_transform: TargetTransform) -> ColumnSummary:
        """Return the weighted moments of each feature."""

    @abstractmethod
    def draw_stratified(self, rows: Array, count: int, seed: int) -> Array:
        """Return one random row from each of ``count`` equal ranges of ``rows``, in order."""

    @abstractmethod
    def evaluate_null_model(self, data_fit: DataFit, intercept: Array) -> tuple[float, float, SumAndMax]:
        """Return the sums of the loss, its squared derivative and its curvature, at scores of ``intercept``."""

    @abstractmethod
    def run_epochs(self, config: UpdateConfig, state: OptimizerState, step: int, rates: Array, keys: Array) -> Array:
        """Update ``state`` in place for one epoch per row of the shuffle ``keys``; without columns, in stored order.

        ``step`` is the number of updates so far. ``rates`` holds one learning rate, or one for each update. The result
        has shape (len(keys), 2): each epoch's sum of the losses before each update, and the penalty at its end.
        """

    @abstractmethod
    def run_forward_pass(self, data_fit: DataFit, params: Array, rows: Array) -> tuple[float, float, Array, Array]:
        """Return the ``loss``, ``unsmoothed_loss``, ``gradient`` and ``curvature`` of a `ForwardPass` over ``rows``."""

    @abstractmethod
    def compute_scores(self, rows: Array, params: Array) -> Array:
        """Return the scores without offsets, of shape (len(rows), output_count)."""

    @abstractmethod
    def compute_loss_terms(self, data_fit: DataFit, rows: Array, scores: Array) -> tuple[Array, Array, Array]:
        """Return the unweighted value, derivative and curvature of the loss, each in the shape of ``scores``."""

    @abstractmethod
    def accumulate_rows(self, rows: Array, factors: Array) -> Array:
        """Return ``factors.T @ [X[rows], 1]``, for ``factors`` of shape (len(rows), output_count)."""

    @abstractmethod
    def multiply_hessian(self, sampled: SampledRows, vector: Array, loss: Loss) -> Array:
        """Return the Hessian of the ``sampled`` rows times ``vector``, on the host or the device as ``vector`` is."""

    @abstractmethod
    def compute_squared_norms(self, rows: Array, metric: DiagonalMetric) -> Array:
        """Return each row's squared norm in ``metric``."""

    @abstractmethod
    def draw_by_importance(self, candidates: SampledRows, weight: Array | None, sample: HessianSample) -> SampledRows:
        """Draw each candidate independently, and weight it by ``weight`` over its probability.

        ``candidates.weight`` holds the squared norms. A row's importance is its squared norm plus the mean of them,
        times the sum over the outputs of its fraction of the weighted curvature.
        """

    @abstractmethod
    def compute_gram(self, rows: Array, weights: Array, columns: Array, sample: HessianSample) -> Array:
        """Return ``sum(weight * x x')``, where ``x`` is a row's centered ``columns`` with a 1 appended."""

    @abstractmethod
    def compute_cross_products(self, rows: Array, roots: Array, columns: Array, sample: HessianSample) -> Array:
        """Return ``sum(z z')``, where ``z = kron(roots[i], x)`` for the ``x`` of `compute_gram`."""

    @abstractmethod
    def compute_gram_diagonal(self, rows: Array, weights: Array, metric: DiagonalMetric) -> Array:
        """Return, for each column of ``weights``, the diagonal of `compute_gram` over all features."""
