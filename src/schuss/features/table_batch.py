"""A batch of parsed table rows: the unit that is profiled, summarized and encoded, locally or on a worker."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from schuss.data.blocks import Array, Csr
from schuss.io.arrow import StringArray
from schuss.io.locations import RowLocator
from schuss.io.parsing.cells import DictionaryColumn, ParsedColumn

# A dictionary column caches normalized copies of its distinct values, and the numbers and dates parsed from them.
DICTIONARY_COPY_COUNT = 5
PARSED_BYTES_PER_VALUE = 40
BYTES_PER_SPARSE_ENTRY = 12


@dataclass(frozen=True, eq=False, repr=False)
class TableBatch:
    """Consecutive rows of a table. Picklable.

    Attributes
    ----------
    columns
        The parsed columns, under the model's names for them.
    passthrough_columns
        The columns that the option ``keep`` names, verbatim.
    column_sums
        The sums of the columns that are known to be finite floats throughout, which saves later passes over them.
    """

    row_count: int
    columns: Mapping[str, ParsedColumn]
    locate_row: RowLocator
    passthrough_columns: Mapping[str, StringArray] = field(default_factory=dict)
    column_sums: Mapping[str, float] = field(default_factory=dict)

    def filter_rows(self, mask: Array) -> "TableBatch":
        """Return the rows for which ``mask`` is true. They keep their locations in the file."""
        if mask.all():
            return self
        row_indices = mask.nonzero()[0]
        columns: dict[str, ParsedColumn] = {
            name: column.take_rows(row_indices) if isinstance(column, Csr) else column.take(row_indices)
            for name, column in self.columns.items()
        }
        return TableBatch(len(row_indices), columns, partial(_locate_filtered_row, self.locate_row, row_indices))

    @property
    def nbytes(self) -> int:
        """An estimate of the batch's memory after it has been profiled."""
        return sum(map(_estimate_bytes, self.columns.values()))


def _estimate_bytes(column: ParsedColumn) -> int:
    """Return the approximate memory of ``column``, with its caches."""
    if isinstance(column, DictionaryColumn):
        values = column.distinct_values
        return int(column.codes.nbytes + DICTIONARY_COPY_COUNT * values.nbytes + PARSED_BYTES_PER_VALUE * len(values))
    return BYTES_PER_SPARSE_ENTRY * len(column.data) if isinstance(column, Csr) else column.nbytes


def _locate_filtered_row(locate_row: RowLocator, row_indices: Array, row_index: int) -> str:
    """Return the location of a row of a filtered batch, whose rows were at ``row_indices``."""
    return locate_row(int(row_indices[row_index]))
