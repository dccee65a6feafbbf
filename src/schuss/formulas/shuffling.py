"""Counter-based random permutations and hashes. They need no shared generator, so all devices and workers agree."""

from collections.abc import Iterable

import numpy as np

from schuss.formulas.formula import Array

PERMUTATION_KEY_COUNT = 4
"""The number of rounds of `permute_index`, each with its own key."""

MIN_PERMUTATION_BITS = 8
"""`permute_index` mixes a range of fewer bits poorly."""

SEED_MULTIPLIER = 0xD1342543DE82EF95
BLOCK_MULTIPLIER = 0xA0761D6478BD642F
SPLITMIX_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
SPLITMIX_MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)

LCG_MULTIPLIER = 6364136223846793005
LCG_INCREMENT = 1442695040888963407

INVERSE_GOLDEN_RATIO = 0.6180339887498949
INVERSE_PLASTIC_RATIO = 0.7548776662466927


def count_permutation_bits(row_count: int) -> int:
    """Return the number of bits of the range that `permute_index` must cover to shuffle ``row_count`` rows."""
    return max((row_count - 1).bit_length(), MIN_PERMUTATION_BITS)


def permute_index[T: (np.uint32, Array)](index: T, keys: Iterable[np.uint32], mask: np.uint32, shift: np.uint32) -> T:
    """Apply a bijection of ``0 .. mask`` to ``index``. ``mask`` is ``2^bits - 1``, and ``shift`` about ``bits / 2``.

    An epoch's row order is the image of ``0, 1, 2, ...`` without the values past the last row. The arguments are
    unsigned integers of at least 32 bits.
    """
    for key in keys:
        index = ((index + (key >> shift)) * (key | np.uint32(1))) & mask
        index ^= index >> shift
    return index


def generate_epoch_keys(seed: int, block_index: int, first_epoch: int, epoch_count: int) -> Array:
    """Return the keys of one block's permutations, of shape ``(epoch_count, PERMUTATION_KEY_COUNT)``, by SplitMix64."""
    origin = (seed * SEED_MULTIPLIER + block_index * BLOCK_MULTIPLIER + first_epoch * PERMUTATION_KEY_COUNT + 1) % 2**64
    counters = np.arange(epoch_count * PERMUTATION_KEY_COUNT, dtype=np.uint64) + np.uint64(origin)
    state = counters * SPLITMIX_INCREMENT
    state = (state ^ (state >> 30)) * SPLITMIX_MULTIPLIERS[0]
    state = (state ^ (state >> 27)) * SPLITMIX_MULTIPLIERS[1]
    keys: Array = (state >> 32).astype(np.uint32)
    return keys.reshape(epoch_count, PERMUTATION_KEY_COUNT)


def generate_uniform(state: np.uint64) -> tuple[np.uint64, float]:
    """Advance Knuth's linear congruential generator. Return its new state, and a number in [0, 1) from the top bits."""
    state = state * np.uint64(LCG_MULTIPLIER) + np.uint64(LCG_INCREMENT)
    return state, float(np.int64(state >> np.uint64(11))) * 2.0**-53


def hash_row_indices(row_indices: Array, seed: int) -> Array:
    """Map row indices into [0, 1) by a Weyl sequence, for holdout splits and stratified samples.

    Multiples of the golden ratio have low discrepancy. So an interval of hashes selects almost exactly its fraction of
    every run of rows, and thus of every class in a sorted table.
    """
    hashes = row_indices * INVERSE_GOLDEN_RATIO
    hashes += seed * INVERSE_PLASTIC_RATIO % 1
    hashes -= np.floor(hashes)
    return hashes
