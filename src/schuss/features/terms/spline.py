"""The term of a number in an additive model: a linear B-spline, whose coefficients are the curve's values at knots."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from schuss.data.blocks import Array
from schuss.features.table_batch import TableBatch
from schuss.features.terms.base import NO_FEATURE, Slot, TermEntries
from schuss.features.terms.numeric import NumericStatistics, NumericTerm, NumericTermRecord, compute_range
from schuss.features.terms.quantile_sketch import QuantileSketch
from schuss.schema import check_field, parse_record

MIN_KNOT_COUNT = 8
MAX_KNOT_COUNT = 48
"""Between these limits, a spline of ``n`` rows has ``sqrt(n) / 2`` knots."""

DISCRETE_KNOT_FACTOR = 3
"""A column of at most this many distinct values for each knot gets a knot at every value."""

CENTRAL_PROBABILITIES = np.array([0.005, 0.995])

MIN_TAIL_ROW_COUNT = 6
KNOTS_PER_TAIL_KNOT = 10
"""Each tail has further knots, one for this many others, that halve its rows while at least that many remain."""


@dataclass(frozen=True, eq=False, repr=False)
class SplineStatistics(NumericStatistics):
    """Adds the distribution and the number of the values that are present, and the weight of the missing ones."""

    sketch: QuantileSketch = QuantileSketch(np.zeros(0), np.zeros(0))  # noqa: RUF009  (it is immutable)
    present_count: int = 0
    missing_weight: float = 0.0

    def __add__(self, other: NumericStatistics) -> "SplineStatistics":
        assert isinstance(other, SplineStatistics)
        return SplineStatistics(
            **vars(NumericStatistics.__add__(self, other)),
            sketch=self.sketch + other.sketch,
            present_count=self.present_count + other.present_count,
            missing_weight=self.missing_weight + other.missing_weight,
        )


class SplineTermRecord(NumericTermRecord):
    knots: list[float]
    is_linear: bool


@dataclass(frozen=True, eq=False, repr=False)
class SplineTerm(NumericTerm):
    """A feature for each knot, and a last one for missing values if training had any.

    The curve is linear between knots and constant outside them. If training had no missing value, one is replaced by
    ``fill_value``, the training median.

    Attributes
    ----------
    is_linear
        Whether the only knots are the ends of the training range, beyond which the line continues.
    max_knot_count
        A limit for fitting, which is lower in a wide table.
    sketch, missing_weight
        The distribution of the training values, and the weight of the missing ones. They serve the first fit only, and
        are not saved.
    """

    type_tag: ClassVar[str] = "spline"

    knots: Sequence[float] = ()
    is_linear: bool = False
    max_knot_count: int = MAX_KNOT_COUNT
    sketch: QuantileSketch = QuantileSketch(np.zeros(1), np.ones(1))  # noqa: RUF009  (it is immutable)
    missing_weight: float = 0.0

    @property
    def has_missing_feature(self) -> bool:
        return len(self.feature_indices) > len(self.knots)

    @cached_property
    def central_range(self) -> tuple[float, float]:
        """The `CENTRAL_PROBABILITIES` quantiles of `sketch`."""
        lower, upper = self.sketch.compute_quantiles(CENTRAL_PROBABILITIES).tolist()
        return lower, upper

    @cached_property
    def _knot_array(self) -> Array:
        return np.array(self.knots)

    def get_feature_names(self) -> list[str]:
        value_name = super().get_feature_names()[0]
        texts = [f"{knot:.6g}" for knot in self.knots]
        if len(set(texts)) < len(texts):
            texts = list(map(repr, self.knots))
        return [f"{value_name}@{text}" for text in texts] + [f"{self.label}=(missing)"] * self.has_missing_feature

    def compute_statistics(self, batch: TableBatch, weights: Array | None) -> SplineStatistics:
        values = self._compute_values(batch)
        total_weight = len(values) if weights is None else weights.sum()
        is_present = ~np.isnan(values)
        if not is_present.all():
            values = values[is_present]
            weights = None if weights is None else weights[is_present]
        sketch = QuantileSketch.from_values(values, weights)
        present_weight = float(sketch.weights.sum())
        return SplineStatistics(
            float(sketch.values @ sketch.weights),
            present_weight,
            *compute_range(values),
            missing_count=batch.row_count - len(values),
            sketch=sketch,
            present_count=len(values),
            missing_weight=max(float(total_weight - present_weight), 0.0),
        )

    def extend_vocabulary(self, statistics: NumericStatistics, first_index: int) -> Self:
        """A fitted term keeps its knots."""
        assert isinstance(statistics, SplineStatistics)
        if self.feature_indices:
            return super().extend_vocabulary(statistics, first_index)
        sketch = statistics.sketch
        if not statistics.present_count:
            return replace(self, feature_indices=[first_index], knots=[0.0])
        knots = self._select_knots(statistics)
        return replace(
            self,
            feature_indices=self._append_indices(first_index, len(knots) + (statistics.missing_count > 0)),
            fill_value=sketch.compute_quantiles(np.array(0.5)).item(),
            value_range=(statistics.minimum, statistics.maximum),
            knots=knots.tolist(),
            sketch=sketch,
            missing_weight=statistics.missing_weight,
        )

    def _select_knots(self, statistics: SplineStatistics) -> Array:
        """Return the ends of the range, and between them every distinct value or else quantiles."""
        sketch = statistics.sketch
        ends = [statistics.minimum, statistics.maximum]
        if self.is_linear:
            return np.unique(ends)
        knot_count = int(min(max(math.sqrt(statistics.present_count) / 2, MIN_KNOT_COUNT), self.max_knot_count))
        if len(sketch.values) <= DISCRETE_KNOT_FACTOR * knot_count:
            return np.union1d(ends, sketch.values)
        tail_fractions = 0.5 ** np.arange(1, knot_count // KNOTS_PER_TAIL_KNOT + 2) / (knot_count - 1)
        tail_fractions = tail_fractions[tail_fractions * statistics.present_count >= MIN_TAIL_ROW_COUNT]
        tail_knots = sketch.compute_quantiles(np.concatenate([tail_fractions, 1 - tail_fractions]))
        return np.unique(np.concatenate([ends, tail_knots, _select_quantiles(sketch, knot_count)]))

    def coarsen(self, knot_count: int) -> Self:
        """Return a margin for a pair: this term on about ``knot_count`` of its knots, with features numbered from 0."""
        knots = self._knot_array
        if len(knots) > knot_count:
            weights, _ = self.sum_knot_weights()
            knots = np.union1d(knots[[0, -1]], _select_quantiles(QuantileSketch(knots, weights), knot_count))
        return replace(self, feature_indices=range(len(knots) + self.has_missing_feature), knots=knots.tolist())

    def sum_knot_weights(self) -> tuple[Array, Array]:
        """Return the weighted sums over `sketch` of each knot's feature, and of its product with the next knot's."""
        knot_count = len(self.knots)
        positions = np.interp(self.sketch.values, self._knot_array, np.arange(knot_count, dtype=float))
        indices = positions.astype(np.intp)
        fractions = positions - indices
        right_weights = self.sketch.weights * fractions
        totals = np.bincount(indices, self.sketch.weights - right_weights, knot_count)
        totals[1:] += np.bincount(indices, right_weights, knot_count)[:-1]
        return totals, np.bincount(indices, right_weights * (1 - fractions), knot_count)[:-1]

    def compute_positions(self, batch: TableBatch, *, imputes: bool = True) -> tuple[Array, int]:
        """Return each row's fractional knot index, and the missing count.

        A missing value is NaN, unless the term has no feature for it and ``imputes`` the ``fill_value``.
        """
        values = self._compute_values(batch)
        missing_mask = np.isnan(values)
        missing_count = int(np.count_nonzero(missing_mask))
        if missing_count:
            values = np.where(missing_mask, self.fill_value, values)
        if self.is_linear and len(self.knots) == 2:
            values = np.clip(values, *self.limits) if self.is_trend else values
            positions = (values - self.knots[0]) / (self.knots[1] - self.knots[0])
        else:
            positions = np.interp(values, self._knot_array, np.arange(len(self.knots), dtype=float))
        if missing_count and (self.has_missing_feature or not imputes):
            positions[missing_mask] = np.nan
        return positions, missing_count

    def encode_batch(self, batch: TableBatch, unseen_index: int) -> TermEntries:
        positions, missing_count = self.compute_positions(batch)
        knot_count = len(self.knots)
        missing_mask = np.isnan(positions)
        positions[missing_mask] = 0.0
        offsets = positions.clip(0, max(knot_count - 2, 0)).astype(np.int32)
        fractions = positions - offsets
        left_indices = self.feature_indices[0] + np.where(missing_mask, knot_count, offsets)
        right_indices = np.where(fractions == 0, NO_FEATURE, left_indices + 1)
        slots = [Slot(left_indices, 1 - fractions), Slot(right_indices, fractions)]
        return TermEntries(slots, missing_count=missing_count)

    def to_dict(self) -> SplineTermRecord:
        return {**super().to_dict(), "knots": list(self.knots), "is_linear": self.is_linear}

    @classmethod
    def from_dict(cls, value: object, path: str) -> Self:
        record = parse_record(value, SplineTermRecord, path)
        knots = record["knots"]
        indices = record["feature_indices"]
        are_knots_valid = bool(knots) and np.isfinite(knots).all() and (np.diff(knots) > 0).all()
        are_indices_valid = len(indices) - len(knots) in (0, 1) and (np.diff(indices) == 1).all()
        check_field(f"{path}.knots", knots, are_knots_valid, "increasing finite numbers")
        check_field(f"{path}.feature_indices", indices, are_indices_valid, "consecutive indices, one for each knot")
        return cls._restore_numeric_term(record, path, knots=knots, is_linear=record["is_linear"])


def _select_quantiles(sketch: QuantileSketch, count: int) -> Array:
    """Return up to about ``count`` interior quantiles. If most rows share a few values, add some of the others."""
    probabilities = np.linspace(0, 1, count)[1:-1]
    quantiles = np.unique(sketch.compute_quantiles(probabilities))
    if len(quantiles) >= count / 2:
        return quantiles
    unweighted = QuantileSketch(sketch.values, np.ones(len(sketch.values)))
    return np.union1d(quantiles, unweighted.compute_quantiles(probabilities[::2]))
