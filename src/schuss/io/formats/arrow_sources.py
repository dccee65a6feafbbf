"""Sources that yield Arrow record batches: Parquet, Feather and Arrow IPC files, and Arrow datasets."""

import copy
from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from schuss.io.arrow import is_number_type
from schuss.io.formats.arrow_types import LeafColumn, list_leaf_columns
from schuss.io.formats.frames import build_typed_batch, get_batch_row_count
from schuss.io.table import RawBatch, ReadTask, Table

if TYPE_CHECKING:
    import pyarrow.dataset
    import pyarrow.parquet

NUMERIC_BATCH_BYTES = 2**26
"""A batch of this size is a whole block, which avoids the copy that concatenates several."""


class _RecordBatchSource(Table):
    """Structs become columns such as ``user.age``, unless they are ``ignored``. Messages number the rows from 1."""

    def __init__(self, name: str, schema: pa.Schema, ignored: Collection[str], is_legacy: bool = False) -> None:
        self.leaves = list_leaf_columns(schema, ignored, decode_periods=not is_legacy)
        super().__init__(name, [leaf.name for leaf in self.leaves])
        self.types = {name: leaf.type for name, leaf in zip(self.columns, self.leaves, strict=True)}
        if all(map(is_number_type, self.types.values())):
            self.batch_bytes = NUMERIC_BATCH_BYTES

    @abstractmethod
    def read_batches(self, names: list[str], row_count: int) -> Iterator[pa.RecordBatch]:
        """Yield record batches of about ``row_count`` rows that have at least the top-level columns ``names``."""

    def count_skipped_rows(self) -> int:
        """Return the number of rows of the file before the first that `read_batches` yields."""
        return 0

    def iter_stored_tasks(
        self, column_indices: Sequence[int], batch_bytes: int, numeric_indices: Collection[int] = ()
    ) -> Iterator[ReadTask]:
        leaves = [self.leaves[index] for index in column_indices]
        root_names = list(dict.fromkeys(leaf.root for leaf in leaves))
        row_count = get_batch_row_count(batch_bytes, len(leaves))
        first_row = 1 + self.count_skipped_rows()
        for batch in self.read_batches(root_names, row_count):
            for start in range(0, batch.num_rows, row_count):
                yield partial(_extract_batch, self.name, leaves, batch.slice(start, row_count), first_row + start)
            first_row += batch.num_rows


def _extract_batch(source_name: str, leaves: Sequence[LeafColumn], batch: pa.RecordBatch, first_row: int) -> RawBatch:
    """Return the decoded values of ``leaves`` in ``batch``."""
    columns = [leaf.extract_values(batch[leaf.root]) for leaf in leaves]
    return build_typed_batch(source_name, [leaf.name for leaf in leaves], columns, first_row)


class ParquetFile(_RecordBatchSource):
    """The consecutive ``row_groups`` of a Parquet file. INT96 timestamps are read in ``int96_unit``."""

    def __init__(self, name: str, path: Path, ignored: Collection[str], is_legacy: bool, int96_unit: str) -> None:
        self.path = path
        self.int96_unit = int96_unit
        with self._open_file() as file:
            schema = file.schema_arrow
            self.row_groups = list(range(file.num_row_groups))
        super().__init__(name, schema, ignored, is_legacy)
        # Parquet returns a categorical of integers as plain integers.
        pandas_columns = (schema.pandas_metadata or {}).get("columns", ())
        self.declared_categories = [
            column.get("field_name") for column in pandas_columns if column.get("pandas_type") == "categorical"
        ]

    def _open_file(self) -> "pyarrow.parquet.ParquetFile":
        """Open the file for streaming, so that memory use does not depend on the size of a row group."""
        from pyarrow import parquet

        return parquet.ParquetFile(
            pa.OSFile(str(self.path)), buffer_size=2**16, pre_buffer=False, coerce_int96_timestamp_unit=self.int96_unit
        )

    def select_row_groups(self, row_groups: list[int]) -> "ParquetFile":
        """Return a table that reads only the consecutive ``row_groups``."""
        table = copy.copy(self)
        table.row_groups = row_groups
        return table

    def count_skipped_rows(self) -> int:
        if not self.row_groups or self.row_groups[0] == 0:
            return 0
        with self._open_file() as file:
            return sum(file.metadata.row_group(index).num_rows for index in range(self.row_groups[0]))

    def read_batches(self, names: list[str], row_count: int) -> Iterator[pa.RecordBatch]:
        with self._open_file() as file:
            yield from file.iter_batches(row_count, self.row_groups, names, use_threads=False)


class ArrowFile(_RecordBatchSource):
    """An Arrow IPC stream, or an IPC file, which is also called Feather."""

    def __init__(self, name: str, path: Path, ignored: Collection[str], is_stream: bool) -> None:
        self.path = path
        self.open_reader = pa.ipc.open_stream if is_stream else pa.ipc.open_file
        with pa.OSFile(str(path)) as file:
            super().__init__(name, self.open_reader(file).schema, ignored)

    def read_batches(self, names: list[str], row_count: int) -> Iterator[pa.RecordBatch]:
        with pa.OSFile(str(self.path)) as file:
            reader = self.open_reader(file)
            is_stream = isinstance(reader, pa.RecordBatchReader)
            for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
                selected = batch.select(names)
                selected.validate(full=True)  # the reader does not check offsets, and an invalid one crashes a kernel
                yield selected


class ArrowDataset(_RecordBatchSource):
    """A `pyarrow.dataset.Dataset`, scanned with minimal read-ahead."""

    def __init__(self, dataset: "pyarrow.dataset.Dataset", ignored: Collection[str]) -> None:
        super().__init__("The data", dataset.schema, ignored)
        self.dataset = dataset

    def read_batches(self, names: list[str], row_count: int) -> Iterator[pa.RecordBatch]:
        yield from self.dataset.to_batches(names, batch_size=row_count, batch_readahead=1, fragment_readahead=1)
