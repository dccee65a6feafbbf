"""Detect the format of an input, and open it as tables."""

import os
import re
import shutil
import sys
import tempfile
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa

from schuss.data.block_store import get_memory_budget
from schuss.data.spill_files import translate_spill_errors
from schuss.errors import DataError, format_option
from schuss.io.delimited.file_series import MAX_CACHED_BYTES, SeriesBuilder
from schuss.io.delimited.reader import DelimitedFile
from schuss.io.file_options import get_inherited_options, list_names
from schuss.io.formats.arff import ARFF_START, convert_arff
from schuss.io.formats.arrow_sources import ArrowDataset, ArrowFile, ParquetFile
from schuss.io.formats.frames import open_frame
from schuss.io.formats.json_lines import JsonLinesFile
from schuss.io.formats.libsvm import LIBSVM_START, LibsvmFile
from schuss.io.input_types import is_arrow_dataset, is_files
from schuss.io.paths import InputFile, expand_paths
from schuss.io.table import Table, TableHints
from schuss.io.text_file import HEAD_LENGTH, ZIP_MAGIC, TextFile, translate_read_errors
from schuss.options import Settings

MIN_SERIES_FILE_COUNT = 10

PARQUET_MAGIC = b"PAR1"
ARROW_FILE_MAGIC = b"ARROW1\0"
ARROW_STREAM_MAGIC = b"\xff\xff\xff\xff"
OLE2_MAGIC = b"\xd0\xcf\x11\xe0"  # the container of .xls files and of encrypted .xlsx files
JSON_ARRAY_START = re.compile(r'\s*\[\s*\{\s*["}]')
JSON_OBJECT_START = re.compile(r'\s*\{\s*["}]')


class IndirectData(ABC):
    """Data whose rows are not read from its tables."""

    @abstractmethod
    def open_tables(self, settings: Settings, hints: TableHints) -> list[Table]:
        """Return tables that describe the columns. The calling process must not read their rows."""


class RemoteData(IndirectData):
    """Data whose rows are read by other processes."""


def open_tables(data: Any, settings: Settings, hints: TableHints, stack: ExitStack) -> list[Table]:
    """Return one table for in-memory ``data``, or one for each file or series of small files.

    ``stack`` deletes any temporary copies.
    """
    if isinstance(data, IndirectData):
        return data.open_tables(settings, hints)
    if is_arrow_dataset(data):
        return [ArrowDataset(data, list_names(settings.ignore))]
    if not is_files(data):
        model_column_count = len(hints.names) if hints.separator else None  # only a model supplies a separator
        return [open_frame(data, model_column_count, list_names(settings.ignore))]
    patterns = [data] if isinstance(data, str | os.PathLike) else data
    files = expand_paths(patterns, settings.defaults_version)
    if len(files) < MIN_SERIES_FILE_COUNT:
        return [open_input_file(file, settings, hints, stack) for file in files]
    return list(_open_many_files(files, settings, hints, stack))


def _open_many_files(
    files: Sequence[InputFile], settings: Settings, hints: TableHints, stack: ExitStack
) -> Iterator[Table]:
    """Yield tables with the rows of ``files`` in order. Small ones with the header of an earlier file share a table."""
    builder: SeriesBuilder | None = None
    free_bytes = min(MAX_CACHED_BYTES, get_memory_budget(settings) // 16)
    table: Table
    index = 0
    while index < len(files):
        first_file = files[index]
        if builder is not None and (series := builder.read_series(files, index, free_bytes)):
            table, file_count, cached_bytes = series
            index += file_count
            free_bytes -= cached_bytes
            _add_partition_columns(table, first_file, settings, hints)
        else:
            table = open_input_file(first_file, settings, hints, stack)
            index += 1
            builder = SeriesBuilder.from_table(table, builder)
        yield table


def open_input_file(file: InputFile, settings: Settings, hints: TableHints, stack: ExitStack) -> Table:
    """Open one file, and append the partition columns of its path."""
    table = _open_file(file.path, settings, hints, stack)
    table.options = {**get_inherited_options(settings), **table.options}
    _add_partition_columns(table, file, settings, hints)
    return table


def _add_partition_columns(table: Table, file: InputFile, settings: Settings, hints: TableHints) -> None:
    if hints.is_legacy(settings):
        file = file._replace(partition_keys=())
    if not isinstance(table, LibsvmFile):
        table.add_partition_columns(file.get_partition_values([*hints.names, *hints.keep_columns]))


def _open_file(name: str, settings: Settings, hints: TableHints, stack: ExitStack) -> Table:
    """Open the file ``name``, or standard input for ``-``, with the reader that its magic number selects."""
    path = Path(os.path.expanduser(name))
    if name == "-" or not os.path.isfile(path):
        path = _copy_stream(name, path, stack)
        name = "standard input" if name == "-" else name
    with translate_read_errors(name):
        with path.open("rb") as binary_file:
            magic = binary_file.read(8)
        if magic.startswith(PARQUET_MAGIC):
            # In nanoseconds, Arrow's default, a date after 2262 overflows.
            int96_unit = "ns" if settings.defaults_version < 2 else "us"
            return ParquetFile(name, path, list_names(settings.ignore), hints.is_legacy(settings), int96_unit)
        if magic.startswith((ARROW_FILE_MAGIC, ARROW_STREAM_MAGIC)):
            return ArrowFile(name, path, list_names(settings.ignore), is_stream=magic.startswith(ARROW_STREAM_MAGIC))
        if magic.startswith(OLE2_MAGIC):
            raise DataError(f"{name} is an old or password-protected workbook. Save it as xlsx or CSV.")
        if magic.startswith(ZIP_MAGIC) and _is_workbook(path):
            return _open_workbook(name, path, settings, hints, stack)
    file = TextFile(name, path, settings.encoding)
    if "encoding" in hints.options and settings.encoding == Settings.encoding and not file.is_utf8():
        file = TextFile(name, path, hints.options["encoding"])
    return _open_text_file(file, settings, hints, stack)


def _make_temporary_path(stack: ExitStack) -> Path:
    """Return a path in a new private directory, which ``stack`` deletes."""
    return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="schuss-")), "table")


def _copy_stream(name: str, path: Path, stack: ExitStack) -> Path:
    """Copy standard input or a pipe to a temporary file, since the readers open their input more than once."""
    with translate_read_errors(name):
        source = sys.stdin.buffer if name == "-" else stack.enter_context(path.open("rb"))
    with translate_spill_errors():
        copy_path = _make_temporary_path(stack)
        with copy_path.open("wb") as destination:
            shutil.copyfileobj(source, destination)
    return copy_path


def _write_temporary_csv[Result](write_csv: Callable[[TextIO], Result], stack: ExitStack) -> tuple[Path, Result]:
    """Call ``write_csv`` on a temporary file that ``stack`` deletes. Return its path and the call's result."""
    with translate_spill_errors():
        path = _make_temporary_path(stack)
        with path.open("w", encoding="utf-8", newline="") as output:
            return path, write_csv(output)


def _is_workbook(path: Path) -> bool:
    """Return whether the ZIP archive at ``path`` is an xlsx or ods file."""
    with zipfile.ZipFile(path) as archive:
        members = set(archive.namelist())
    return "[Content_Types].xml" in members or {"mimetype", "content.xml"} <= members


def _open_workbook(name: str, path: Path, settings: Settings, hints: TableHints, stack: ExitStack) -> Table:
    """Convert one sheet to a temporary CSV file, and open that."""
    from schuss.io.formats.workbooks import write_sheet

    csv_path, title = _write_temporary_csv(partial(write_sheet, name, path, settings, hints), stack)
    csv_settings = settings.replace(separator=",", quoting=True)
    table = DelimitedFile(TextFile(f"{name} (sheet {title!r})", csv_path), csv_settings, hints, is_sheet=True)
    table.is_temporary = True
    return table


def _open_arff(file: TextFile, settings: Settings, stack: ExitStack) -> Table:
    """Convert an ARFF file to a temporary CSV file, and open that."""
    csv_path, integer_nominals = _write_temporary_csv(partial(convert_arff, file), stack)
    csv_settings = settings.replace(separator=",", quoting=True, header=True, skip_rows=0)
    table = DelimitedFile(TextFile(file.name, csv_path), csv_settings, TableHints(is_labeled=False))
    table.types = dict.fromkeys(integer_nominals, pa.dictionary(pa.int32(), pa.int64()))
    table.is_temporary = True
    return table


def _open_text_file(file: TextFile, settings: Settings, hints: TableHints, stack: ExitStack) -> Table:
    """Open ``file`` in the format that the options specify, or else that its first characters indicate."""
    with file.open() as stream:
        head = stream.read(HEAD_LENGTH)
    if head[:200].count("\0") > 20:
        raise DataError(f"{file.name} is not {file.encoding} text. If it is text, set {format_option('encoding')}.")
    file_format = settings.format or ("csv" if settings.separator or settings.skip_rows else None)
    if file_format in (None, "jsonl") and JSON_ARRAY_START.match(head):
        raise DataError(
            f"{file.name} is a JSON array. Convert it to JSON Lines, which has one object on each line, as "
            "jq -c '.[]' does, or pass the parsed list of objects in Python."
        )
    if file_format == "jsonl" or (file_format is None and JSON_OBJECT_START.match(head)):
        return JsonLinesFile(file, hints)
    if file_format == "libsvm" or (file_format is None and LIBSVM_START.match(head[:4096])):
        return LibsvmFile(file)
    if file_format is None and ARFF_START.match(head):
        return _open_arff(file, settings, stack)
    return DelimitedFile(file, settings, hints)
