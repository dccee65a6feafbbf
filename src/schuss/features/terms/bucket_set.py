"""A set of hash buckets, as a bitmap of 128 kB with an index of the same size."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from schuss.data.blocks import Array
from schuss.data.large_arrays import map_chunks
from schuss.io.parsing.tokens import BUCKET_COUNT

WORD_INDEX_SHIFT = 5
BIT_INDEX_MASK = 31


@dataclass(frozen=True, eq=False, repr=False)
class BucketSet:
    """Bucket ``b`` is a member if bit ``b % 32`` of ``words[b // 32]`` is set.

    >>> members = BucketSet.from_buckets(np.array([70, 3, 70]))
    >>> members.list_buckets().tolist(), members.find_ranks(np.array([70, 4, 3], np.int32)).tolist()
    ([3, 70], [1, -1, 0])
    """

    words: Array

    @classmethod
    def from_buckets(cls, buckets: Array) -> Self:
        """Return the set of ``buckets``, which may have duplicates."""
        is_member = np.zeros(BUCKET_COUNT, bool)
        is_member[buckets] = True
        return cls(np.packbits(is_member, bitorder="little").view("<u4"))

    def __or__(self, other: "BucketSet") -> "BucketSet":
        return BucketSet(self.words | other.words)

    def __sub__(self, other: "BucketSet") -> "BucketSet":
        return BucketSet(self.words & ~other.words)

    def list_buckets(self) -> Array:
        """Return the members in increasing order, as int32."""
        is_member = np.unpackbits(self.words.view(np.uint8), bitorder="little").view(bool)
        return np.flatnonzero(is_member).astype(np.int32)

    @cached_property
    def _cumulative_counts(self) -> Array:
        """The number of members in each word and in those before it."""
        counts: Array = np.bitwise_count(self.words).cumsum(dtype=np.int32)
        return counts

    def find_ranks(self, buckets: Array) -> Array:
        """Return the index in `list_buckets` of each of the int32 ``buckets``, or -1 if it is no member."""

        def find_chunk_ranks(chunk: slice) -> list[Array]:
            word_indices = (buckets[chunk] >> WORD_INDEX_SHIFT).astype(np.intp)
            high_bits = self.words.take(word_indices) >> (buckets[chunk] & BIT_INDEX_MASK).view(np.uint32)
            ranks = self._cumulative_counts.take(word_indices) - np.bitwise_count(high_bits)
            # The lowest bit minus 1 is 0 for a member, and otherwise has every bit set.
            return [ranks | ((high_bits & 1).view(np.int32) - 1)]

        return map_chunks(find_chunk_ranks, len(buckets))[0]
