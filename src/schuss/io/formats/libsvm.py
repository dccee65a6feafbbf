"""LIBSVM files: lines of ``label index:value index:value``, read as a label column and one sparse column."""

import io
import re
from collections.abc import Collection, Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from schuss.data.blocks import Array, Csr
from schuss.data.limits import MAX_INDEX
from schuss.errors import DataError
from schuss.io.arrow import StringArray, from_numpy, is_nonempty, pc, select_masked, to_numpy, to_string_array
from schuss.io.table import RawBatch, ReadTask, Table
from schuss.io.text_file import TextChunk, TextFile

LABEL_COLUMN = "label"
FEATURES_COLUMN = "features"
LIBSVM_START = re.compile(
    r"(?i)(?:\s*+(?:#.*|[-+.\d][-+.\de]*(?:,\d+)*[ \t]*[\r\n]))*+"  # comments, and rows without features
    r"\s*[-+.\de]+(?:,\d+)*[ \t]+(?:qid|\d+):[-+.\de]+(?:\s|\Z)"
)
COMMENT_OR_QUERY_ID = re.compile(r"#[^\r\n]*|[ \t]qid:\d+")


class LibsvmFile(Table):
    """A LIBSVM file. Its feature indices are returned as written, whether they start at 0 or at 1."""

    def __init__(self, file: TextFile) -> None:
        super().__init__(file.name, [LABEL_COLUMN, FEATURES_COLUMN])
        self.file = file

    def iter_stored_tasks(
        self, column_indices: Sequence[int], batch_bytes: int, numeric_indices: Collection[int] = ()
    ) -> Iterator[ReadTask]:
        for chunk in self.file.iter_chunks(batch_bytes):
            yield partial(self._read_batch, chunk, column_indices)

    def infer_first_index(self, feature_count: int) -> int:
        """Return whether the indices start at 0 or 1, for a model that was trained on a matrix of ``feature_count``."""
        for read_batch in self.iter_stored_tasks([1], self.batch_bytes):
            indices = read_batch().columns[0].indices
            if (indices == 0).any() or (indices == feature_count).any():
                return min(int(indices.min()), 1)
        raise DataError(
            f"{self.name} has neither a feature 0 nor a feature {feature_count}, so its indices could start at 0 or 1. "
            "Load it as a sparse matrix, or train on a LIBSVM file."
        )

    def _read_batch(self, chunk: TextChunk, column_indices: Sequence[int]) -> RawBatch:
        """Parse ``chunk``. Raise `DataError` for its first invalid line."""
        try:
            columns = _parse_rows(chunk.text)
        except ValueError as chunk_error:
            line = _find_first_invalid_line(chunk)
            cause = _get_parse_error(line.text) or chunk_error
            raise DataError(
                f"Cannot read line {line.first_line} of {self.name} as LIBSVM: {str(cause)[:200]}."
            ) from None
        locate_row = partial(self.file.locate_record, chunk.first_line)
        return RawBatch([columns[index] for index in column_indices], locate_row)


def _get_parse_error(text: str) -> ValueError | None:
    """Return the error that parsing ``text`` raises, or None."""
    try:
        _parse_rows(text)
    except ValueError as error:
        return error
    return None


def _find_first_invalid_line(chunk: TextChunk) -> TextChunk:
    """Find the line by bisection, since the vectorized parser does not report positions."""
    lines = list(io.StringIO(chunk.text, newline=""))
    start = 0
    stop = len(lines)
    while stop - start > 1:
        middle = (start + stop) // 2
        if _get_parse_error("".join(lines[start:middle])) is None:
            start = middle
        else:
            stop = middle
    return TextChunk(lines[start], chunk.first_line + start)


def _parse_rows(text: str) -> tuple[StringArray, Csr]:
    """Return the labels and the features. Raise `ValueError` if a line is invalid."""
    if "#" in text or "qid" in text:
        text = COMMENT_OR_QUERY_ID.sub("", text)
    lines = pc.utf8_trim_whitespace(pc.split_pattern(to_string_array([text.replace("\r", "\n")]), "\n").flatten())
    tokens_by_row = pc.ascii_split_whitespace(select_masked(lines, is_nonempty(lines)))
    row_starts = to_numpy(tokens_by_row.offsets)
    tokens = tokens_by_row.flatten()
    is_label = np.zeros(len(tokens), bool)
    is_label[row_starts[:-1]] = True
    labels = select_masked(tokens, is_label)
    _check_labels(labels)
    indptr = row_starts - np.arange(len(row_starts), dtype=np.int32)
    return labels, _parse_features(select_masked(tokens, ~is_label), indptr)


def _check_labels(labels: StringArray) -> None:
    """Raise `ValueError` if a row has no label, or several."""
    if to_numpy(pc.match_substring(labels, ":")).any():
        raise ValueError("a line must start with its label")
    if (is_list := to_numpy(pc.match_substring(labels, ","))).any():
        label = labels[int(is_list.argmax())].as_py()
        raise ValueError(f"the label {label!r} is a list, and multi-label data is not supported")


def _parse_features(tokens: StringArray, indptr: Array) -> Csr:
    """Parse ``index:value`` tokens, of which row ``i`` has ``tokens[indptr[i]:indptr[i + 1]]``."""
    pairs = pc.split_pattern(tokens, ":")
    if (np.diff(to_numpy(pairs.offsets)) != 2).any():
        raise ValueError("a feature must be written as index:value")
    fields = pairs.flatten()
    pair_starts = np.arange(0, len(fields), 2)
    indices = to_numpy(fields.take(from_numpy(pair_starts)).cast(pa.uint64()))
    values = to_numpy(fields.take(from_numpy(pair_starts + 1)).cast(pa.float64()))
    if indices.max(initial=0) > MAX_INDEX:
        raise ValueError(f"the index {indices.max():,} is past the limit of {MAX_INDEX:,}")
    if not np.isfinite(values).all():
        raise ValueError(f"the value of feature {indices[np.isfinite(values).argmin()]} is not finite")
    row_offsets = np.arange(len(indptr) - 1) * (MAX_INDEX + 1)
    flat_indices = np.repeat(row_offsets, np.diff(indptr)) + indices.view(np.int64)
    is_increasing = (np.diff(flat_indices) > 0).all()
    if not is_increasing and (np.diff(np.sort(flat_indices)) == 0).any():
        raise ValueError("an index appears twice")
    return Csr(values, indices.astype(np.int32), indptr, MAX_INDEX + 1)
