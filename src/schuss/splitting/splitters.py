"""Assign rows to folds: at random within each class, by group, or by a column of labels.

A splitter summarizes each batch, and builds from the summaries an assigner for each shard. The assignment depends only
on the rows and their order, so it is the same in memory, streamed and on a cluster.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple, Protocol

import numpy as np

from schuss.backends.summaries import merge_results
from schuss.data.blocks import Array
from schuss.errors import DataError, format_option
from schuss.features.column_schema import ColumnSchema
from schuss.features.inference.profile import MAX_LEVELS, ColumnProfile, build_hash_sample
from schuss.features.response_columns import ResponseColumns
from schuss.features.table_batch import TableBatch
from schuss.features.targets import Outcome
from schuss.formulas.shuffling import MIN_PERMUTATION_BITS, count_permutation_bits, generate_epoch_keys, permute_index
from schuss.io.arrow import find_indices, is_nonempty, select_masked, to_string_array
from schuss.io.parsing.tokens import mix_bits

MAX_FOLD_COUNT = 1000

type Assigner = Callable[[Iterable[TableBatch]], Iterator[Array]]
"""Yields, for each batch of one shard in order, the segment of each row, counted from 1."""


class Assignment(NamedTuple):
    """An assigner for each shard, a label for each segment, and a sentence that describes the split."""

    assigners: Sequence[Assigner]
    labels: Sequence[object]
    description: str


class Splitter(Protocol):
    """A rule for splitting rows. Its batches hold only usable rows, and may be empty. Picklable."""

    def summarize_batch(self, batch: TableBatch, /) -> Any:
        """Return a summary that supports ``+``."""

    def plan_assignment(self, summaries: Sequence[Any], /) -> Assignment:
        """Return the assignment, given the sum of the summaries in each shard, which is None if it has no batch."""


@dataclass(frozen=True)
class StratifiedSplitter:
    """Shuffles the rows of each class, and deals them to the folds in turn. A regression has one class."""

    response: ResponseColumns
    outcome: Outcome
    fold_count: int
    seed: int

    def summarize_batch(self, batch: TableBatch) -> Array:
        classes = self.outcome.classes
        return np.bincount(self._get_class_indices(batch), minlength=1 if classes is None else len(classes))

    def plan_assignment(self, summaries: Sequence[Array | None]) -> Assignment:
        class_sizes = reduce(merge_results, summaries)
        assert class_sizes is not None
        check_fold_count(self.fold_count, int(class_sizes.sum()), "rows with a target")
        classes = self.outcome.classes
        if classes is not None and class_sizes.min() < 2:
            raise DataError(
                f"The class {classes.tolist()[class_sizes.argmin()]!r} has one row, so the model that is tested on it "
                "could not have learned it. Remove that row, or merge its class with another."
            )
        counts = np.array([0 * class_sizes if summary is None else summary for summary in summaries])
        assigners = [partial(self._assign_rows, class_sizes, ranks) for ranks in counts.cumsum(axis=0) - counts]
        description = f"The folds are random{'' if classes is None else ', and stratified by class'}."
        return Assignment(assigners, range(1, self.fold_count + 1), description)

    def _assign_rows(self, class_sizes: Array, first_ranks: Array, batches: Iterable[TableBatch]) -> Iterator[Array]:
        """``first_ranks`` counts the rows of each class in the earlier shards."""
        class_starts = class_sizes.cumsum() - class_sizes
        for batch in batches:
            class_indices = self._get_class_indices(batch)
            counts = np.bincount(class_indices, minlength=len(class_sizes))
            order = class_indices.argsort(kind="stable")
            segments = np.empty(batch.row_count, np.int16)
            for index, row_indices in enumerate(np.split(order, counts.cumsum()[:-1])):
                ranks = np.arange(first_ranks[index], first_ranks[index] + counts[index])
                positions = _shuffle_indices(ranks, int(class_sizes[index]), self.seed, index)
                segments[row_indices] = (positions + class_starts[index]) % self.fold_count + 1
            first_ranks = first_ranks + counts
            yield segments

    def _get_class_indices(self, batch: TableBatch) -> Array:
        if self.outcome.classes is None:
            return np.zeros(batch.row_count, np.int16)
        return np.asarray(self.response.encode_target(batch, self.outcome), np.int16)


def _shuffle_indices(indices: Array, count: int, seed: int, stream_index: int) -> Array:
    """Return the images of ``indices`` under a random permutation of ``range(count)``, by cycle walking."""
    bit_count = count_permutation_bits(count)
    if bit_count == MIN_PERMUTATION_BITS:  # most images would be out of range, so the walks would be long
        return np.random.default_rng([seed, stream_index]).permutation(count)[indices]
    dtype: Any = np.uint32 if bit_count <= 32 else np.uint64
    (keys,) = generate_epoch_keys(seed, stream_index, 0, 1)
    permute = partial(permute_index, keys=keys, mask=dtype(2**bit_count - 1), shift=dtype(bit_count // 2))
    images = permute(indices.astype(dtype))
    pending = np.flatnonzero(images >= count)
    while len(pending):
        images[pending] = permute(images[pending])
        pending = pending[images[pending] >= count]
    return images.astype(np.int64)


def hash_groups(response: ResponseColumns, seed: int, batch: TableBatch) -> Array:
    """Return a uniform uint64 hash of each row's group."""
    keys = response.parse_groups(batch)
    assert keys is not None
    return mix_bits(keys + mix_bits(np.array([seed % 2**64], np.uint64)))


@dataclass(frozen=True)
class GroupSplitter:
    """Keeps each group in one fold. Up to `MAX_LEVELS` groups are balanced by size; more are assigned by their hash."""

    response: ResponseColumns
    fold_count: int
    seed: int

    def summarize_batch(self, batch: TableBatch) -> ColumnProfile:
        hashes = hash_groups(self.response, self.seed, batch)
        return ColumnProfile(value_sample=build_hash_sample(hashes, np.ones(len(hashes))))

    def plan_assignment(self, summaries: Sequence[ColumnProfile]) -> Assignment:
        hashes, group_sizes = reduce(merge_results, summaries).value_sample
        check_fold_count(self.fold_count, len(hashes), "groups")
        group_segments = self._balance_groups(group_sizes) if len(hashes) <= MAX_LEVELS else None
        assigners = [partial(self._assign_rows, hashes, group_segments)] * len(summaries)
        return Assignment(assigners, range(1, self.fold_count + 1), "Each group is within one fold.")

    def _balance_groups(self, group_sizes: Array) -> Array:
        """Return each group's segment. The largest group that remains goes to the fold with the fewest rows."""
        folds = [(0.0, segment) for segment in range(1, self.fold_count + 1)]
        group_segments = np.empty(len(group_sizes), np.int16)
        for group_index in np.argsort(-group_sizes, kind="stable"):
            row_count, segment = folds[0]
            group_segments[group_index] = segment
            heapq.heapreplace(folds, (row_count + group_sizes[group_index], segment))
        return group_segments

    def _assign_rows(
        self, group_hashes: Array, group_segments: Array | None, batches: Iterable[TableBatch]
    ) -> Iterator[Array]:
        for batch in batches:
            hashes = hash_groups(self.response, self.seed, batch)
            if group_segments is None:
                yield hashes % self.fold_count + 1
            else:
                yield group_segments[group_hashes.searchsorted(hashes)]


class _LabelSet(frozenset[str]):
    """The distinct labels of some rows, of which there may be at most `MAX_FOLD_COUNT`."""

    def __add__(self, other: Iterable[str]) -> "_LabelSet":
        labels = _LabelSet(self.union(other))
        if len(labels) > MAX_FOLD_COUNT:
            raise DataError(f"{format_option('folds')} has more than {MAX_FOLD_COUNT:,} labels, which is the limit.")
        return labels


@dataclass(frozen=True)
class LabelSplitter:
    """Takes each row's fold from a ``column`` of labels."""

    column: ColumnSchema

    def summarize_batch(self, batch: TableBatch) -> _LabelSet:
        values = self.column.get_dictionary(batch)
        keys = self.column.get_keys(values)
        if not (is_present := is_nonempty(keys)[values.codes]).all():
            location = batch.locate_row(int(is_present.argmin()))
            raise DataError(f"{format_option('folds')} has a missing value in {location}, but every row needs a fold.")
        is_used = np.bincount(values.codes, minlength=len(keys)) > 0
        return _LabelSet() + list(select_masked(keys, is_used).to_pylist())

    def plan_assignment(self, summaries: Sequence[_LabelSet | None]) -> Assignment:
        keys = sorted(sum(filter(None, summaries), _LabelSet()))
        if len(keys) < 2:
            raise DataError(f"{format_option('folds')} is {keys[0]!r} in every row, but needs at least two labels.")
        labels: Sequence[object] = keys
        if all(key.isascii() and key.isdigit() for key in keys):
            keys.sort(key=int)
            labels = list(map(int, keys))
        return Assignment([partial(self._assign_rows, keys)] * len(summaries), labels, "The folds were given.")

    def _assign_rows(self, keys: Sequence[str], batches: Iterable[TableBatch]) -> Iterator[Array]:
        for batch in batches:
            values = self.column.get_dictionary(batch)
            yield find_indices(self.column.get_keys(values), to_string_array(keys))[values.codes] + 1


def check_fold_count(required_count: int, available_count: int, noun: str) -> None:
    """Raise `DataError` if the data has fewer than ``required_count`` of the units that ``noun`` names."""
    if available_count < required_count:
        remedy = f" Reduce {format_option('folds')}." if required_count > 2 and available_count > 1 else ""
        raise DataError(
            f"The split needs at least {required_count:,} {noun}, but there are {available_count:,}.{remedy}"
        )
