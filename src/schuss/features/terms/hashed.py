"""The term of free text, or of a category with very many levels: feature hashing."""

import array
import base64
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Self, TypedDict

import numpy as np

from schuss.data.blocks import Array, Csr
from schuss.features.column_schema import ColumnRecord
from schuss.features.table_batch import TableBatch
from schuss.features.terms.base import NO_FEATURE, SingleColumnTerm, TermEntries, TermRecord, drop_unseen_entries
from schuss.features.terms.bucket_set import BucketSet
from schuss.io.arrow import StringArray, from_numpy, match_regex
from schuss.io.parsing.tokens import BUCKET_COUNT, MAX_PHRASE_COUNT, hash_codes, hash_phrases
from schuss.schema import check_field, parse_record

MAX_STORED_PHRASE_COUNT = 2 * MAX_PHRASE_COUNT


@dataclass(frozen=True, eq=False, repr=False)
class BucketStatistics:
    """The hash buckets that some rows use, and the counts of their most frequent unigrams and bigrams."""

    used_buckets: BucketSet
    phrase_counts: Counter[str]

    def __add__(self, other: "BucketStatistics") -> "BucketStatistics":
        top_counts = (self.phrase_counts + other.phrase_counts).most_common(MAX_STORED_PHRASE_COUNT)
        return BucketStatistics(self.used_buckets | other.used_buckets, Counter(dict(top_counts)))


class HashedTermRecord(TypedDict):
    """The saved form, which has no list with an item for each of up to a million buckets."""

    type: str
    columns: list[ColumnRecord]
    feature_ranges: list[tuple[int, int]]  # the start and the stop of each run of consecutive `feature_indices`
    buckets: str  # from `encode_buckets`
    phrases: list[str]
    has_float_notation: bool


def encode_buckets(buckets: Sequence[int] | Array) -> str:
    """Return the Base64 of ``buckets`` as little-endian int32."""
    return base64.b64encode(np.asarray(buckets, "<i4").tobytes()).decode()


def find_ranges(indices: Sequence[int]) -> list[tuple[int, int]]:
    """Return the start and the stop of each run of consecutive ``indices``.

    >>> find_ranges([3, 4, 5, 9])
    [(3, 6), (9, 10)]
    """
    if isinstance(indices, range) or not indices:
        return [(indices[0], indices[-1] + 1)] if indices else []
    runs = np.split(np.asarray(indices), np.flatnonzero(np.diff(indices) != 1) + 1)
    return [(int(run[0]), int(run[-1]) + 1) for run in runs]


def _join_ranges(bounds: Sequence[tuple[int, int]]) -> Sequence[int]:
    """Invert `find_ranges`, in 4 bytes for each index or less. Adjacent ranges are merged."""
    ranges = [range(start, stop) for start, stop in bounds if start < stop]
    if all(first.stop == second.start for first, second in itertools.pairwise(ranges)):
        return range(ranges[0].start, ranges[-1].stop) if ranges else range(0)
    return array.array("i", itertools.chain.from_iterable(ranges))


@dataclass(frozen=True, eq=False, repr=False)
class HashedTerm(SingleColumnTerm):
    """An indicator feature for each hash bucket that occurred in training, so a small vocabulary has few features.

    ``phrases`` are frequent unigrams and bigrams, the most frequent first, which serve only to name their buckets.
    A format 1 model ``has_float_notation``: it hashed a float of 11 or more digits as ``4.006e+12``.
    """

    type_tag: ClassVar[str] = "hashed"
    is_sparse: ClassVar[bool] = True

    buckets: Array = field(default_factory=lambda: np.zeros(0, np.int32))
    phrases: Sequence[str] = ()
    has_float_notation: bool = False

    @cached_property
    def _bucket_set(self) -> BucketSet:
        return BucketSet.from_buckets(self.buckets)

    @cached_property
    def _feature_by_rank(self) -> Array | None:
        """The features in the order of their buckets, then `NO_FEATURE`. None if they are consecutive in that order."""
        if isinstance(self.feature_indices, range) and (np.diff(self.buckets) > 0).all():
            return None
        feature_indices = np.asarray(self.feature_indices, np.int32)[self.buckets.argsort()]
        return np.append(feature_indices, np.int32(NO_FEATURE))

    def find_features(self, buckets: Array) -> Array:
        """Return the feature index of each of ``buckets``, or `NO_FEATURE`."""
        ranks = self._bucket_set.find_ranks(buckets.astype(np.int32, copy=False))
        if self._feature_by_rank is not None:
            return self._feature_by_rank.take(ranks)
        if self.feature_indices and (first_index := self.feature_indices[0]):
            np.add(ranks, first_index, out=ranks, where=ranks >= 0)
        return ranks

    def get_feature_names(self) -> list[str]:
        return list(map(self._format_name, self.buckets.tolist()))

    def get_feature_name(self, position: int) -> str:
        """Return ``get_feature_names()[position]``."""
        return self._format_name(self.buckets[position])

    def _format_name(self, bucket: int) -> str:
        return f"{self.label}#{bucket}"

    def get_display_names(self) -> dict[int, str]:
        """Name each bucket that holds one of ``phrases`` after the most frequent."""
        feature_indices = self.find_features(hash_phrases(self.phrases)).tolist()
        names: dict[int, str] = {}
        for index, phrase in zip(feature_indices, self.phrases, strict=True):
            if index != NO_FEATURE:
                names.setdefault(index, f'{self.label} has "{phrase}"')
        return names

    def compute_statistics(self, batch: TableBatch, weights: Array | None) -> BucketStatistics:
        used_buckets = BucketSet.from_buckets(self._hash_rows(batch).indices)
        if self.column.kind != "text":
            return BucketStatistics(used_buckets, Counter())
        _, phrase_counts = self.column.get_dictionary(batch).hashed_tokens
        return BucketStatistics(used_buckets, phrase_counts)

    def extend_vocabulary(self, statistics: BucketStatistics, first_index: int) -> Self:
        new_buckets = (statistics.used_buckets - self._bucket_set).list_buckets()
        new_range = first_index, first_index + len(new_buckets)
        frequent_phrases = (phrase for phrase, _ in statistics.phrase_counts.most_common())
        return replace(
            self,
            feature_indices=_join_ranges([*find_ranges(self.feature_indices), new_range]),
            buckets=np.concatenate([self.buckets, new_buckets]),
            phrases=list(dict.fromkeys([*self.phrases, *frequent_phrases]))[:MAX_STORED_PHRASE_COUNT],
        )

    def encode_batch(self, batch: TableBatch, unseen_index: int) -> TermEntries:
        """An unseen bucket sets no feature. It is counted for a category, but not for text, where it is usual."""
        rows = self._hash_rows(batch)
        rows, unseen_count = drop_unseen_entries(rows._replace(indices=self.find_features(rows.indices)))
        return TermEntries([], rows, unseen_count=0 if self.column.kind == "text" else unseen_count)

    def _hash_rows(self, batch: TableBatch) -> Csr:
        """Return the buckets of each row, as a matrix of shape (rows, `BUCKET_COUNT`)."""
        column = self.column.get_dictionary(batch)
        if self.column.kind == "text":
            value_buckets, _ = column.hashed_tokens
        else:
            value_buckets = self._hash_keys(self.column.get_keys(column))
        is_identity = np.array_equal(column.codes, np.arange(len(column.distinct_values)))
        return value_buckets if is_identity else value_buckets.take_rows(column.codes)

    def _hash_keys(self, keys: StringArray) -> Csr:
        """Return the bucket of each level key. A format 1 model tries an unseen long integer as a float too."""
        key_buckets = hash_codes(keys)
        if self.has_float_notation:
            buckets = key_buckets.indices
            mask = (self.find_features(buckets) < 0) & match_regex(keys, r"^[1-9]\d{10,15}$")
            float_buckets = hash_codes(keys.filter(from_numpy(mask)).cast("double").cast("string")).indices
            buckets[mask] = np.where(self.find_features(float_buckets) < 0, buckets[mask], float_buckets)
        return key_buckets

    def to_dict(self) -> HashedTermRecord:
        return HashedTermRecord(
            type=self.type_tag,
            columns=[self.column.to_dict()],
            feature_ranges=find_ranges(self.feature_indices),
            buckets=encode_buckets(self.buckets),
            phrases=list(self.phrases),
            has_float_notation=self.has_float_notation,
        )

    @classmethod
    def from_dict(cls, value: object, path: str) -> Self:
        record = parse_record(value, HashedTermRecord, path)
        buckets = np.frombuffer(base64.b64decode(record["buckets"], validate=True), "<i4").astype(np.int32)
        is_in_range = ((buckets >= 0) & (buckets < BUCKET_COUNT)).all()
        is_valid = is_in_range and len(BucketSet.from_buckets(buckets).list_buckets()) == len(buckets)
        check_field(f"{path}.buckets", buckets, is_valid, f"distinct integers from 0 to {BUCKET_COUNT - 1}")
        ranges = record["feature_ranges"]
        bounds = list(itertools.chain.from_iterable(ranges))
        is_valid = bounds == sorted(bounds) and sum(stop - start for start, stop in ranges) == len(buckets)
        check_field(f"{path}.feature_ranges", ranges, is_valid, f"increasing ranges of {len(buckets)} indices")
        term = cls._restore_term(
            TermRecord(type=record["type"], columns=record["columns"], feature_indices=[]),
            path,
            buckets=buckets,
            phrases=record["phrases"],
            has_float_notation=record["has_float_notation"],
        )
        return replace(term, feature_indices=_join_ranges(ranges))
