"""Read many small delimited files that have the same header as one table.

Inferring a file's layout and parsing it takes a millisecond however short it is, and reading its bytes a hundredth of
that. A file joins a series only if being examined alone could not change how it is read.
"""

import copy
import dataclasses
import io
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

from schuss.io.delimited.reader import DelimitedFile
from schuss.io.paths import InputFile
from schuss.io.table import Table
from schuss.io.text_file import GZIP_MAGIC, TextFile, translate_read_errors

MAX_FILE_BYTES = 2**18
MAX_FILE_COUNT = 4096  # of a series, whose paths each spilled batch stores
MAX_CACHED_BYTES = 2**24
"""Up to this total, the rows that were read to examine the files are kept, so that no file is opened twice."""

GZIP_WINDOW_BITS = 31
TOTAL_LABEL = re.compile(rb"(?i)total|sum")
COMMA_NUMBER = re.compile(rb",\d")
POINT_NUMBER = re.compile(rb"\.\d")


def read_small_file(path: str) -> bytes:
    """Return a regular file's content, without any gzip compression. Return nothing if it exceeds `MAX_FILE_BYTES`."""
    size = os.stat(path).st_size
    if not 0 < size <= MAX_FILE_BYTES:  # a pipe, which must be opened only once, has the size 0
        return b""
    with io.FileIO(path) as file:
        content = file.read(size)
    if len(content) < size:
        return b""
    if not content.startswith(GZIP_MAGIC):
        return content
    decompressor = zlib.decompressobj(GZIP_WINDOW_BITS)
    content = decompressor.decompress(content, MAX_FILE_BYTES)
    return content if decompressor.eof and not decompressor.unused_data else b""


def _extract_rows(content: bytes, header: bytes) -> bytes:
    """Return the lines after ``header``, of which the last ends in a line feed."""
    return content[len(header) :] if content.endswith(b"\n") else content[len(header) :] + b"\n"


@dataclass(frozen=True, eq=False, repr=False)
class FileSeries(TextFile):
    """The ``header`` line, then the other lines of each of ``paths``. ``cached_rows`` has those of the first few."""

    header: bytes = b""
    paths: list[str] = dataclasses.field(default_factory=list)
    cached_rows: list[bytes] = dataclasses.field(default_factory=list)

    def open_binary(self, stack: ExitStack) -> IO[bytes]:
        return io.BufferedReader(_ChunkReader(self._iter_chunks()))

    def _iter_chunks(self) -> Iterator[bytes]:
        yield b"".join([self.header, *self.cached_rows])
        yield from map(self._read_rows, self.paths[len(self.cached_rows) :])

    def _read_rows(self, path: str) -> bytes:
        with translate_read_errors(path):
            content = read_small_file(path)
            if not content.startswith(self.header):
                raise OSError("it changed while it was being read")
        return _extract_rows(content, self.header)

    def describe_line(self, line_number: int) -> str:
        """Describe the line by its number in its own file. This reads the files before it again."""
        for path in self.paths[:-1]:
            line_count = self._read_rows(path).count(b"\n")
            if line_number <= 1 + line_count:
                return f"line {line_number} of {path}"
            line_number -= line_count
        return f"line {line_number} of {self.paths[-1]}"

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cache, since each batch that is spilled to disk refers to this file to locate its rows."""
        return vars(self) | {"cached_rows": []}


class _ChunkReader(io.RawIOBase):
    """A stream of the concatenation of ``chunks``."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._chunk = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (count := self._chunk.readinto(buffer)) and (chunk := next(self._chunks, None)):
            self._chunk = io.BytesIO(chunk)
        return count


class Series(NamedTuple):
    """The table of ``file_count`` consecutive files, which keeps ``cached_bytes`` of their rows in memory."""

    table: DelimitedFile
    file_count: int
    cached_bytes: int


class SeriesBuilder:
    """Makes tables of the files that share the header of a ``template``, whose layout they take."""

    def __init__(self, template: DelimitedFile, header: bytes) -> None:
        self._template = copy.copy(template)
        self._template.columns = template.columns[: len(template.layout.names)]  # without the partition columns
        self._header = header
        self._separator = template.separator.encode()
        self._blank_bytes = self._separator + b" \t\r\n\x1a"
        self._has_seen_comma = False

    @classmethod
    def from_table(cls, table: Table, previous: Self | None) -> Self | None:
        """Return the builder for a small UTF-8 file whose first line is a new plain header, or else ``previous``."""
        if type(table) is not DelimitedFile or table.is_temporary or table.is_legacy or table.file.encoding != "utf-8":
            return previous
        layout = table.layout
        is_plain = layout.header_line and layout.skipped_line_count == 1 and not layout.has_row_names
        if not is_plain or layout.dialect.is_aligned or len(layout.names) == 1:
            return previous
        with translate_read_errors(table.name):
            first_line, line_feed, rows = read_small_file(str(table.file.path)).partition(b"\n")
        if not rows or first_line.decode("utf-8-sig", "replace").rstrip("\r") != layout.header_line:
            return previous
        header = first_line + line_feed
        builder = previous if previous is not None and previous._header == header else cls(table, header)
        builder._get_decimal_key(rows, table.name)
        return builder

    def read_series(self, files: Sequence[InputFile], start: int, max_cached_bytes: int) -> Series | None:
        """Return the longest series from ``files[start]``, or None if that file must be opened alone."""
        paths: list[str] = []
        cached_rows: list[bytes] = []
        cached_bytes = 0
        series_key: tuple[str | None, object] = None, None
        for index in range(start, min(len(files), start + MAX_FILE_COUNT)):
            path = files[index].path
            directory = os.path.dirname(path) if "=" in path else None  # which holds the partition values
            if paths and directory != series_key[0]:
                break
            if (examined := self._examine_file(path)) is None:
                break
            rows, decimal_key = examined
            if paths and decimal_key != series_key[1]:
                break
            if len(cached_rows) == len(paths) and cached_bytes + len(rows) <= max_cached_bytes:
                cached_rows.append(rows)
                cached_bytes += len(rows)
            series_key = directory, decimal_key
            paths.append(path)
        return Series(self._build_table(paths, cached_rows), len(paths), cached_bytes) if paths else None

    def _examine_file(self, path: str) -> tuple[bytes, object] | None:
        """Return a file's rows, and a key that all the files of a series share. None if it must be opened alone."""
        with suppress(OSError, zlib.error, UnicodeError):  # opening it alone reports the error
            content = b"" if path == "-" else read_small_file(path)
            if content.startswith(self._header) and self._are_plain_rows(rows := _extract_rows(content, self._header)):
                return rows, self._get_decimal_key(rows, path)
        return None

    def _are_plain_rows(self, rows: bytes) -> bool:
        """Return whether ``rows`` have the template's layout, and end in a complete row that is no total."""
        if not rows.isascii():
            rows.decode()  # raises unless they are UTF-8
        if b"\0" in rows or (b"\r" in rows and rows.count(b"\r") != rows.count(b"\r\n")):
            return False
        last_line = rows[rows.rfind(b"\n", 0, -1) + 1 :]
        if not last_line.strip(self._blank_bytes) or b"\x1a" in last_line or TOTAL_LABEL.search(last_line):
            return False
        if b'"' in rows and (self._separator == b"\t" or rows.count(b'"') % 2):  # tabs leave the quoting to each file
            return False
        return b'"' in last_line or last_line.count(self._separator) == len(self._template.columns) - 1

    def _get_decimal_key(self, rows: bytes, path: str) -> object:
        """Return whether the numbers may have a comma, or ``path`` if they have a point and any so far had a comma."""
        text = rows
        if self._separator == b",":
            text = b" ".join(rows.split(b'"')[1::2]) if b'"' in rows else b""
        has_comma = bool(text and COMMA_NUMBER.search(text))
        self._has_seen_comma |= has_comma
        return path if self._has_seen_comma and POINT_NUMBER.search(rows) else has_comma

    def _build_table(self, paths: list[str], cached_rows: list[bytes]) -> DelimitedFile:
        table = copy.copy(self._template)
        table.rename_columns(list(table.columns))
        table.name = paths[0] if len(paths) == 1 else f"{paths[0]} (read with the next {len(paths) - 1:,} files)"
        table.file = FileSeries(table.name, Path(paths[0]), "utf-8", self._header, paths, cached_rows)
        table.partition_values = ()
        table.may_end_with_total = False
        return table
