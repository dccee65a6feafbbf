"""The term of an interaction: the tensor product of two terms."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, cast

import numpy as np

from schuss.data.blocks import Array
from schuss.errors import OptionError, format_option, format_suggestion
from schuss.features.column_schema import ColumnSchema
from schuss.features.table_batch import TableBatch
from schuss.features.terms.base import NO_FEATURE, AnyTerm, Slot, TermEntries, TermRecord
from schuss.features.terms.numeric import NumericTerm
from schuss.features.terms.one_hot import OneHotTerm
from schuss.features.terms.spline import SplineTerm
from schuss.schema import check_field, parse_record

type MarginTerm = NumericTerm | OneHotTerm

MARGIN_TYPES: Mapping[str, type[MarginTerm]] = {each.type_tag: each for each in (NumericTerm, SplineTerm, OneHotTerm)}

MAX_PAIR_FEATURES = 1_000_000


class PairTermRecord(TermRecord):
    margins: tuple[Any, Any]


@dataclass(frozen=True, eq=False, repr=False)
class PairTerm:
    """The product of each feature of ``first`` with each of ``second``, in row-major order.

    The margins number their own features from 0. They are fixed: a level that they lack sets no feature of the pair.
    """

    type_tag: ClassVar[str] = "pair"
    is_sparse: ClassVar[bool] = False

    first: MarginTerm
    second: MarginTerm
    feature_indices: Sequence[int] = ()

    @classmethod
    def from_margins(cls, first: MarginTerm, second: MarginTerm, first_index: int) -> Self:
        """Return the pair of two fitted terms, with features numbered from ``first_index``."""
        first = replace(first, feature_indices=range(len(first.feature_indices)))
        second = replace(second, feature_indices=range(len(second.feature_indices)))
        feature_count = len(first.feature_indices) * len(second.feature_indices)
        pair = cls(first, second, range(first_index, first_index + feature_count))
        if feature_count > MAX_PAIR_FEATURES:
            raise OptionError(
                f"The pair {pair.label!r} of {format_option('interactions')} would have {feature_count:,} "
                f"coefficients; the limit is {MAX_PAIR_FEATURES:,}. Group the levels of one of its columns."
            )
        return pair

    @property
    def shape(self) -> tuple[int, int]:
        """The feature counts of the margins."""
        return len(self.first.feature_indices), len(self.second.feature_indices)

    @property
    def input_columns(self) -> Sequence[ColumnSchema]:
        return self.first.column, self.second.column

    @property
    def label(self) -> str:
        return f"{self.first.label}:{self.second.label}"

    def get_feature_names(self) -> list[str]:
        return list(map(":".join, itertools.product(self.first.get_feature_names(), self.second.get_feature_names())))

    def get_display_names(self) -> Mapping[int, str]:
        return {}

    def compute_statistics(self, batch: TableBatch, weights: Array | None) -> int:
        """Return the row count. A pair learns nothing from the rows."""
        return batch.row_count

    def extend_vocabulary(self, statistics: int, first_index: int) -> Self:
        return self

    def encode_batch(self, batch: TableBatch, unseen_index: int) -> TermEntries:
        """The margins' own terms count the unseen and missing values."""
        first_slots = self.first.encode_batch(batch, NO_FEATURE).slots
        second_slots = self.second.encode_batch(batch, NO_FEATURE).slots
        slots = []
        for first, second in itertools.product(first_slots, second_slots):
            indices = self.feature_indices[0] + first.feature_indices * self.shape[1] + second.feature_indices
            if not isinstance(indices, int):
                indices[(first.feature_indices < 0) | (second.feature_indices < 0)] = NO_FEATURE
            slots.append(Slot(indices, np.multiply(first.values, second.values, dtype=float)))
        return TermEntries(slots)

    def to_dict(self) -> PairTermRecord:
        """``feature_indices`` holds only the first index, since the others follow it."""
        margins = self.first.to_dict(), self.second.to_dict()
        return PairTermRecord(
            type=self.type_tag, columns=[], feature_indices=[self.feature_indices[0]], margins=margins
        )

    @classmethod
    def from_dict(cls, value: object, path: str) -> Self:
        record = parse_record(value, PairTermRecord, path)
        indices = record["feature_indices"]
        check_field(f"{path}.feature_indices", indices, len(indices) == 1, "the first index")
        margins = []
        for index, margin_record in enumerate(record["margins"]):
            margin_path = f"{path}.margins[{index}]"
            type_tag = parse_record(margin_record, TermRecord, margin_path)["type"]
            check_field(f"{margin_path}.type", type_tag, type_tag in MARGIN_TYPES, f"one of {', '.join(MARGIN_TYPES)}")
            margins.append(MARGIN_TYPES[type_tag].from_dict(margin_record, margin_path))
        return cls.from_margins(margins[0], margins[1], indices[0])


def append_pairs(terms: Sequence[AnyTerm], interactions: Any) -> list[AnyTerm]:
    """Return a linear model's fitted ``terms``, followed by the pairs that the option ``interactions`` names."""
    all_terms = list(terms)
    for first, second in resolve_pairs(interactions, terms):
        feature_count = sum(len(term.feature_indices) for term in all_terms)
        margins = cast(MarginTerm, terms[first]), cast(MarginTerm, terms[second])
        all_terms.append(PairTerm.from_margins(*margins, feature_count))
    return all_terms


def resolve_pairs(interactions: Any, terms: Sequence[AnyTerm]) -> list[tuple[int, int]]:
    """Return the indices in ``terms`` of each pair that the option ``interactions`` names, or raise `OptionError`."""
    pairs: dict[frozenset[int], tuple[int, int]] = {}
    for item in _list_items(interactions):
        if is_automatic(item):
            continue
        first, second = (find_term(name, terms, "interactions") for name in _split_pair(item, terms))
        for index in (first, second):
            if not isinstance(terms[index], NumericTerm | OneHotTerm):
                raise OptionError(
                    f"{format_option('interactions')} names {terms[index].label!r}, which is hashed. "
                    "A pair takes numbers, dates and categories."
                )
        if first == second:
            raise OptionError(f"The pair {item!r} of {format_option('interactions')} needs two different columns.")
        pairs.setdefault(frozenset((first, second)), (first, second))
    return list(pairs.values())


def is_automatic(interactions: Any) -> bool:
    """Return whether the option ``interactions`` is, or includes, "auto"."""
    return any(isinstance(item, str) and item == "auto" for item in _list_items(interactions))


def _list_items(interactions: Any) -> list[Any]:
    if interactions is None:
        return []
    return [interactions] if isinstance(interactions, str) or not hasattr(interactions, "__iter__") else [*interactions]


def _split_pair(item: Any, terms: Sequence[AnyTerm]) -> Sequence[object]:
    """Return the two names in ``"a:b"`` or ``("a", "b")``. A name may itself hold a colon, as ``date:month`` does."""
    if isinstance(item, tuple | list) and len(item) == 2:
        return item
    parts = item.split(":") if isinstance(item, str) else []
    splits = [(":".join(parts[:index]).strip(), ":".join(parts[index:]).strip()) for index in range(1, len(parts))]
    labels = {term.label.casefold() for term in terms}
    matches = splits if len(splits) == 1 else [names for names in splits if labels >= set(map(str.casefold, names))]
    if len(matches) != 1:
        raise OptionError(
            f"{format_option('interactions')} must hold pairs of columns such as 'age:region', not {item!r}."
        )
    return matches[0]


def find_term(name: object, terms: Sequence[AnyTerm], option: str) -> int:
    """Return the index of the term labeled ``name``, exactly or else apart from letter case, which ``option`` gave."""
    labels = [term.label for term in terms]
    if str(name) in labels:
        return labels.index(str(name))
    matches = [index for index, label in enumerate(labels) if label.casefold() == str(name).strip().casefold()]
    if len(matches) != 1:
        raise OptionError(
            f"{format_option(option)} names {name!r}, which is not a feature. {format_suggestion(name, labels)}"
        )
    return matches[0]
