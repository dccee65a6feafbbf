"""The term of a category, or of the month, weekday or hour of a date."""

import array
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from schuss.data.blocks import Array
from schuss.features.table_batch import TableBatch
from schuss.features.terms.base import NO_FEATURE, SingleColumnTerm, Slot, TermEntries, TermRecord
from schuss.features.terms.packed_strings import PackedStrings
from schuss.io.arrow import StringArray, from_numpy, is_nonempty
from schuss.io.parsing.dates import CALENDAR_LEVELS, compute_calendar_codes
from schuss.io.parsing.levels import build_keys, find_levels, merge_level_variants
from schuss.schema import check_field, parse_record

MISSING_LEVEL = ""

MAX_UNPACKED_LEVELS = 2000
"""Training stores more levels in arrays. In lists, each takes about 140 bytes."""


class OneHotTermRecord(TermRecord):
    calendar_field: str
    levels: list[str]
    level_weights: list[float]


@dataclass(frozen=True, eq=False, repr=False)
class OneHotTerm(SingleColumnTerm):
    """An indicator feature for each level. A category's missing values are the level `MISSING_LEVEL`.

    ``calendar_field`` is ``"month"``, ``"weekday"`` or ``"hour"`` for a date or time, and empty for a category.
    ``level_weights`` holds the total training weight of each level.
    """

    type_tag: ClassVar[str] = "one_hot"

    calendar_field: str = ""
    levels: Sequence[str] = ()
    level_weights: Sequence[float] = ()

    @property
    def label(self) -> str:
        return f"{self.column.name}:{self.calendar_field}" if self.calendar_field else self.column.name

    @cached_property
    def _level_keys(self) -> StringArray:
        """The normalized form of each level, by which values are matched."""
        return build_keys(self.levels, self.column.case_sensitive, self.column.code_width)

    @cached_property
    def _feature_by_level(self) -> Array:
        """The feature index of each level, followed by `NO_FEATURE` for the level index -1."""
        return np.array([*self.feature_indices, NO_FEATURE], np.int32)

    def get_feature_names(self) -> list[str]:
        return list(map(self._format_name, self.levels))

    def get_feature_name(self, position: int) -> str:
        """Return ``get_feature_names()[position]``."""
        return self._format_name(self.levels[position])

    def _format_name(self, level: str) -> str:
        return f"{self.label}={level or '(missing)'}"

    def compute_statistics(self, batch: TableBatch, weights: Array | None) -> Counter[str]:
        """Return the total weight of each distinct string, before variants of a level are merged."""
        if self.calendar_field:
            codes = self._compute_calendar_codes(batch)
            totals = np.bincount(codes + 1, weights)[1:].tolist()
            return +Counter(dict(zip(CALENDAR_LEVELS[self.calendar_field], totals, strict=False)))
        column = self.column.get_dictionary(batch)
        value_weights = np.bincount(column.codes, weights, len(column.distinct_values))
        is_level = is_nonempty(column.folded) | column.find_na_levels(self.column.na_levels)
        values = column.distinct_values.filter(from_numpy(is_level)).to_pylist()
        statistics: Counter[str] = Counter({MISSING_LEVEL: value_weights[~is_level].sum().item()})
        for value, weight in zip(values, value_weights[is_level].tolist(), strict=True):
            statistics[value] += weight
        return +statistics

    def extend_vocabulary(self, statistics: Counter[str], first_index: int) -> Self:
        levels_by_key = merge_level_variants(statistics, self.column.case_sensitive, self.column.code_width)
        levels = list(self.levels)
        level_weights = []
        for key, weight in zip(self._level_keys.to_pylist(), self.level_weights, strict=True):
            _, added_weight = levels_by_key.pop(key, ("", 0))
            level_weights.append(weight + added_weight)
        for level, weight in levels_by_key.values():
            levels.append(level)
            level_weights.append(weight)
        if len(levels) > MAX_UNPACKED_LEVELS and not self.levels:
            return replace(
                self,
                feature_indices=range(first_index, first_index + len(levels)),
                levels=PackedStrings(levels),
                level_weights=array.array("d", level_weights),
            )
        feature_indices = self._append_indices(first_index, len(levels_by_key))
        return replace(self, feature_indices=feature_indices, levels=levels, level_weights=level_weights)

    def encode_batch(self, batch: TableBatch, unseen_index: int) -> TermEntries:
        """A level that did not occur in training sets the feature ``unseen_index``. A missing date sets none."""
        level_indices, codes = self._match_levels(batch)
        feature_indices = self._feature_by_level[level_indices][codes]
        is_unmatched = feature_indices < 0
        is_unseen = codes[is_unmatched] >= 0
        feature_indices[is_unmatched] = np.where(is_unseen, unseen_index, NO_FEATURE)
        return TermEntries([Slot(feature_indices, 1.0)], unseen_count=int(np.count_nonzero(is_unseen)))

    def find_level_indices(self, batch: TableBatch) -> Array:
        """Return each row's index in ``levels``, or -1."""
        level_indices, codes = self._match_levels(batch)
        return np.asarray(level_indices[codes])

    def _match_levels(self, batch: TableBatch) -> tuple[Array, Array]:
        """Return the level index of each distinct value, and each row's index among those values."""
        if self.calendar_field:
            codes = self._compute_calendar_codes(batch)
            keys = build_keys([*CALENDAR_LEVELS[self.calendar_field], MISSING_LEVEL])
        else:
            column = self.column.get_dictionary(batch)
            codes = column.codes
            keys = self.column.get_keys(column)
        return find_levels(keys, self._level_keys, self.column.case_sensitive), codes

    def compute_mean_coef(self, coef: Array) -> Array:
        """Return each output's weighted mean of the levels' coefficients, given ``coef`` (outputs, features)."""
        weighted_sums: Array = coef[:, list(self.feature_indices)] @ np.array(self.level_weights)
        return weighted_sums / (sum(self.level_weights) or 1)

    def _compute_calendar_codes(self, batch: TableBatch) -> Array:
        """Return each row's index among the `CALENDAR_LEVELS` of ``calendar_field``, or -1 for a missing value."""
        return compute_calendar_codes(self.column.parse_local_seconds(batch), self.calendar_field)

    def to_dict(self) -> OneHotTermRecord:
        return {
            **self._build_common_record(),
            "calendar_field": self.calendar_field,
            "levels": list(self.levels),
            "level_weights": list(self.level_weights),
        }

    @classmethod
    def from_dict(cls, value: object, path: str) -> Self:
        record = parse_record(value, OneHotTermRecord, path)
        feature_count = len(record["feature_indices"])
        levels = record["levels"]
        weights = record["level_weights"]
        are_weights_valid = len(weights) == feature_count and all(0 < weight < math.inf for weight in weights)
        check_field(f"{path}.levels", levels, len(levels) == feature_count, f"{feature_count} levels")
        check_field(f"{path}.level_weights", weights, are_weights_valid, f"{feature_count} positive finite numbers")
        return cls._restore_term(
            record, path, calendar_field=record["calendar_field"], levels=levels, level_weights=weights
        )
