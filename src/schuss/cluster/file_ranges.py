"""Split a large file into tables that workers read independently: CSV between rows, Parquet between row groups."""

import dataclasses
import io
import itertools
import math
import re
from collections.abc import Buffer
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO

import numpy as np

from schuss.data.limits import MAX_ROW_BYTES
from schuss.io.delimited.layout import CsvLayout
from schuss.io.delimited.reader import DelimitedFile
from schuss.io.formats.arrow_sources import ParquetFile
from schuss.io.table import DEFAULT_BATCH_BYTES, Table
from schuss.io.text_file import TextChunk, TextFile, count_lines

SINGLE_SHARD_BYTES = 2**20
"""Data of this size is one shard. The shard count grows as the square root of the size."""

LOOKAHEAD_LINE_COUNT = 32
"""The number of lines after a candidate boundary that must parse as rows."""

MAX_BOUNDARY_CANDIDATES = 500


def choose_shard_count(byte_count: float) -> int:
    """Return a count that occupies many workers, while the scheduling overhead per row falls with ``byte_count``."""
    return max(1, round(math.sqrt(byte_count / SINGLE_SHARD_BYTES)))


def split_table(table: Table, max_count: int) -> list[Table]:
    """Return the rows of ``table``, in order, as up to ``max_count`` tables. Only CSV and Parquet can be split."""
    if isinstance(table, ParquetFile):
        count = max(min(max_count, len(table.row_groups)), 1)
        return [table.select_row_groups(groups.tolist()) for groups in np.array_split(table.row_groups, count)]
    if isinstance(table, DelimitedFile) and "\n".encode(table.file.encoding) == b"\n":
        return _split_delimited_file(table, max_count)
    return [table]


def _split_delimited_file(table: DelimitedFile, max_count: int) -> list[Table]:
    """Split an uncompressed file at row boundaries near evenly spaced byte offsets."""
    file = table.file
    with ExitStack() as stack:
        stream = file.open_binary(stack)
        if not isinstance(stream, io.BufferedReader):
            return [table]
        for _ in range(table.layout.skipped_line_count):
            stream.readline(MAX_ROW_BYTES)
        data_start = stream.tell()
        file_size = stream.seek(0, io.SEEK_END)
        offsets = np.linspace(data_start, file_size, max_count + 1)[1:-1]
        boundaries = {_find_row_boundary(stream, int(offset), table.layout) for offset in offsets}
    return [
        table.select_range(
            FileRange(file.name, file.path, file.encoding, start, stop), is_first=start == 0, is_last=stop == file_size
        )
        for start, stop in itertools.pairwise(sorted({0, file_size, *boundaries}))
    ]


def _find_row_boundary(stream: IO[bytes], offset: int, layout: CsvLayout) -> int:
    """Return the byte offset of a line soon after ``offset`` that appears to start a row, or 0.

    If that line is within a quoted field after all, the preceding range raises `UnclosedQuoteError` when it is read.
    """
    stream.seek(offset)
    stream.readline(MAX_ROW_BYTES)  # the rest of a partial line
    previous_line = stream.readline(MAX_ROW_BYTES)
    lines = [stream.readline(MAX_ROW_BYTES) for _ in range(LOOKAHEAD_LINE_COUNT)]
    blank_characters = f"{layout.dialect.separator} \t\r\n".encode()
    for _ in range(MAX_BOUNDARY_CANDIDATES):
        # A range must not end with blank rows, which its reader would drop as trailing.
        follows_data = previous_line.strip(blank_characters) and previous_line.endswith(b"\n")
        if follows_data and _are_valid_rows(b"".join(lines).decode("latin-1"), layout):
            return stream.tell() - sum(map(len, lines))
        previous_line = lines.pop(0)
        lines.append(stream.readline(MAX_ROW_BYTES))
    return 0


def _are_valid_rows(text: str, layout: CsvLayout) -> bool:
    """Return whether ``text`` is rows of the table's width, with quotes only around fields. The last may be partial."""
    dialect = layout.dialect
    text = dialect.remove_padding(text)
    delimiters = rf"{re.escape(dialect.separator)}\r\n"
    open_field = r' ?"(?:[^"]++|"")*+'
    closed_field = rf'(?:{open_field}" *|[^"{delimiters}]*+)[{delimiters}]'
    if dialect.is_quoted and not re.fullmatch(rf'(?:{closed_field})*+(?:{open_field}|[^"]*)', text):
        return False
    rows = [row for row in dialect.split_rows(text) if not row.is_blank]
    return len(rows) > 1 and all(len(row.fields) == len(layout.names) for row in rows[:-1])


class _RangeStream(io.RawIOBase):
    """A raw stream of the bytes of ``file`` from ``start`` to ``stop``."""

    def __init__(self, file: io.BufferedIOBase, start: int, stop: int) -> None:
        self._file = file
        self._remaining_bytes = stop - file.seek(start)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        byte_count = self._file.readinto(memoryview(buffer)[: self._remaining_bytes])
        self._remaining_bytes -= byte_count
        return byte_count


@dataclass(frozen=True, eq=False, repr=False)
class FileRange(TextFile):
    """The bytes of an uncompressed file from ``start`` to ``stop``. Earlier lines are counted only for an error."""

    start: int = 0
    stop: int = 0

    def open_binary(self, stack: ExitStack) -> IO[bytes]:
        file = stack.enter_context(self.path.open("rb"))
        return io.BufferedReader(_RangeStream(file, self.start, self.stop), buffer_size=2**20)

    def read_excerpt(self, start: int, length: int) -> TextChunk:
        excerpt = super().read_excerpt(start, length)
        prefix = dataclasses.replace(self, start=0, stop=self.start)
        prefix_line_count = sum(count_lines(chunk.text) for chunk in prefix.iter_chunks(DEFAULT_BATCH_BYTES))
        return TextChunk(excerpt.text, prefix_line_count + excerpt.first_line)
