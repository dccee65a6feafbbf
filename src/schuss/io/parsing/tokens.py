"""Feature hashing of words, bigrams and codes. MurmurHash3 gives the same buckets in every version and platform."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import mmh3
import numpy as np

from schuss.data.blocks import Array, Csr
from schuss.io.arrow import (
    StringArray,
    from_numpy,
    get_data_bytes,
    is_nonempty,
    pc,
    to_numpy,
    to_string_array,
    translate_bytes,
)
from schuss.io.parsing.levels import fold_case

BUCKET_BITS = 20
BUCKET_COUNT = 2**BUCKET_BITS
TEXTS_PER_CHUNK = 2**10  # a chunk's keys stay in the CPU cache, and a row index and a bucket fit in one int32

MAX_PHRASE_COUNT = 5000
MIN_PHRASE_FREQUENCY = 3
BIGRAM_SAMPLE_SIZE = 50_000  # tokens

_ASCII_PUNCTUATION_TO_SPACE = bytes(code if code > 127 or chr(code).isalnum() else ord(" ") for code in range(256))
_SINGLE_CHARACTER_TOKEN = r"([\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{So}])"  # scripts without spaces, and emoji
_UNICODE_PUNCTUATION = r"[^\pL\pM\pN\p{So} ]+"

_separated_characters: dict[int, str] = {}
"""The result of `_separate_unicode` for each code point that `split_words` has met."""


def hash_strings_32(texts: StringArray) -> Array:
    """Return the 32-bit hash of each string, as uint64."""
    return np.fromiter(map(mmh3.mmh3_32_uintdigest, texts.cast("binary").to_pylist()), np.uint64, len(texts))


def hash_strings_64(texts: StringArray) -> Array:
    """Return the 64-bit hash of each string, for uses in which collisions must be negligible."""
    digests = b"".join(map(mmh3.mmh3_x64_128_digest, texts.cast("binary").to_pylist()))
    return np.frombuffer(digests, "<u8")[::2]


def mix_bits(keys: Array) -> Array:
    """Apply MurmurHash3's finalizer ``fmix64``, a bijection, to uint64 ``keys``."""
    mixed: Array = keys ^ (keys >> 33)
    for multiplier in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        mixed *= np.uint64(multiplier)
        mixed ^= mixed >> 33
    return mixed


def hash_codes(keys: StringArray) -> Csr:
    """Return a one-hot row for each key, of shape ``(len(keys), BUCKET_COUNT)``."""
    buckets = (hash_strings_32(keys) % BUCKET_COUNT).astype(np.int32)
    return Csr(np.ones(len(keys), bool), buckets, np.arange(len(keys) + 1), BUCKET_COUNT)


def _hash_bigrams(first_hashes: Array, second_hashes: Array) -> Array:
    """Combine the 32-bit hashes of adjacent words."""
    return mix_bits(first_hashes << 32 | second_hashes)


def hash_phrases(phrases: Sequence[str]) -> Array:
    """Return the bucket of each phrase: a word, or two words separated by a space."""
    partitions = [phrase.partition(" ") for phrase in phrases]
    first_hashes = hash_strings_32(to_string_array(first for first, _, _ in partitions))
    second_hashes = hash_strings_32(to_string_array(second for _, _, second in partitions))
    is_bigram = [bool(space) for _, space, _ in partitions]
    buckets: Array = np.where(is_bigram, _hash_bigrams(first_hashes, second_hashes), first_hashes) % BUCKET_COUNT
    return buckets


def split_words(text: str) -> tuple[bytes, ...]:
    """Return the words that `tokenize_texts` finds in one ``text`` after `fold_case`."""
    if not text.encode().isascii():  # as in a batch, a lone surrogate cannot be encoded
        text = fold_case(to_string_array([text]))[0].as_py()
        # Arrow takes milliseconds to compile the patterns, so each character is classified only once.
        if new_characters := [character for character in set(text) if ord(character) not in _separated_characters]:
            replacements = _separate_unicode(to_string_array(new_characters)).to_pylist()
            _separated_characters.update(zip(map(ord, new_characters), replacements, strict=True))
        text = text.translate(_separated_characters)
    return tuple(text.encode().lower().translate(_ASCII_PUNCTUATION_TO_SPACE).split())


def hash_word_sequence(words: Sequence[bytes]) -> Array:
    """Return the sorted buckets that `Tokens.hash_ngrams` gives one row of ``words``."""
    hashes = np.fromiter(map(mmh3.mmh3_32_uintdigest, words), np.uint64, len(words))
    buckets = np.concatenate([hashes, _hash_bigrams(hashes[:-1], hashes[1:])]) % BUCKET_COUNT
    return np.array(sorted(set(buckets.tolist())), np.int32)


class Tokens(NamedTuple):
    """The words of ``row_count`` strings. Token ``i`` is ``vocabulary[codes[i]]``, in the string ``row_indices[i]``."""

    vocabulary: StringArray
    codes: Array
    row_indices: Array
    row_count: int

    def hash_ngrams(self) -> Csr:
        """Return the indicators of the buckets of words and bigrams, of shape ``(row_count, BUCKET_COUNT)``."""
        hashes = hash_strings_32(self.vocabulary)
        first_rows = range(0, max(self.row_count, 1), TEXTS_PER_CHUNK)
        bounds = self.row_indices.searchsorted([*first_rows, self.row_count])
        chunks = [
            _find_distinct_buckets(hashes.take(self.codes[start:stop]), self.row_indices[start:stop] - first_row)
            for first_row, start, stop in zip(first_rows, bounds, bounds[1:], strict=False)
        ]
        buckets, bucket_counts = map(np.concatenate, zip(*chunks, strict=True))
        indptr = np.concatenate([[0], bucket_counts[: self.row_count].cumsum()])
        return Csr(np.ones(len(buckets), bool), buckets, indptr, BUCKET_COUNT)

    def count_frequent_phrases(self) -> Counter[str]:
        """Count the most frequent words, and the most frequent bigrams among the first `BIGRAM_SAMPLE_SIZE` tokens."""
        word_counts = np.bincount(self.codes)
        word_codes = _find_frequent(word_counts)
        counts = Counter(dict(zip(self._get_words(word_codes), word_counts[word_codes].tolist(), strict=True)))

        codes = self.codes[:BIGRAM_SAMPLE_SIZE].astype(np.int64)
        row_indices = self.row_indices[:BIGRAM_SAMPLE_SIZE]
        is_same_row = row_indices[1:] == row_indices[:-1]
        bigrams, bigram_counts = np.unique((codes[:-1] << 32 | codes[1:])[is_same_row], return_counts=True)
        frequent = _find_frequent(bigram_counts)
        first_words = self._get_words(bigrams[frequent] >> 32)
        second_words = self._get_words(bigrams[frequent] & (2**32 - 1))
        phrases = map(" ".join, zip(first_words, second_words, strict=True))
        counts.update(dict(zip(phrases, bigram_counts[frequent].tolist(), strict=True)))
        return counts

    def _get_words(self, codes: Array) -> list[str]:
        """Look ``codes`` up in the vocabulary."""
        return list(self.vocabulary.take(from_numpy(codes)).to_pylist())


def _find_frequent(counts: Array) -> Array:
    """Return the indices of up to `MAX_PHRASE_COUNT` largest ``counts`` that reach `MIN_PHRASE_FREQUENCY`."""
    indices = np.flatnonzero(counts >= MIN_PHRASE_FREQUENCY)
    return indices[np.argsort(-counts[indices], kind="stable")[:MAX_PHRASE_COUNT]]


def _find_distinct_buckets(hashes: Array, row_indices: Array) -> tuple[Array, Array]:
    """Return the sorted distinct buckets of each of `TEXTS_PER_CHUNK` rows, concatenated, and their count per row.

    ``hashes`` and ``row_indices`` have one entry for each token.
    """
    # Column 0 has each word. Column 1 has its bigram with the next word, or the word again at the end of a row.
    keys = np.stack([hashes, hashes], axis=1, dtype=np.int32, casting="unsafe")
    is_same_row = row_indices[1:] == row_indices[:-1]
    np.copyto(keys[:-1, 1], _hash_bigrams(hashes[:-1], hashes[1:]), "unsafe", where=is_same_row)
    # With the row in the high bits, one sort orders and deduplicates all rows.
    keys &= BUCKET_COUNT - 1
    keys |= (row_indices.astype(np.int32) << BUCKET_BITS)[:, None]
    keys = np.sort(keys, axis=None)
    keys = keys[np.diff(keys, prepend=np.int32(-1)) != 0]
    row_starts = keys.searchsorted(np.arange(TEXTS_PER_CHUNK + 1, dtype=np.int32) << BUCKET_BITS)
    return keys & (BUCKET_COUNT - 1), np.diff(row_starts)


def _separate_unicode(texts: StringArray) -> StringArray:
    """Put spaces around each character that is a word by itself, and in place of punctuation."""
    texts = pc.replace_substring_regex(texts, _SINGLE_CHARACTER_TOKEN, r" \1 ")
    return pc.replace_substring_regex(texts, _UNICODE_PUNCTUATION, " ")


def tokenize_texts(texts: StringArray) -> Tokens:
    """Split ``texts`` at whitespace and punctuation."""
    texts = translate_bytes(texts, _ASCII_PUNCTUATION_TO_SPACE)
    if not get_data_bytes(texts).isascii():
        texts = _separate_unicode(texts)
    words = pc.ascii_split_whitespace(texts)
    encoded = words.flatten().dictionary_encode()
    codes = to_numpy(encoded.indices)
    row_indices = to_numpy(pc.list_parent_indices(words))
    is_word = is_nonempty(encoded.dictionary)  # leading and trailing whitespace gives empty tokens
    if not is_word.all():
        word_indices = is_word.take(codes).nonzero()
        codes = codes[word_indices]
        row_indices = row_indices[word_indices]
    return Tokens(encoded.dictionary, codes, row_indices, len(texts))
