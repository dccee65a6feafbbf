"""Concatenate the batches of consecutive small tables, since parsing has a fixed cost for each column of a batch."""

import bisect
import itertools
from collections.abc import Sequence
from functools import partial

import pyarrow as pa

from schuss.io.locations import RowLocator
from schuss.io.table import RawBatch


def concatenate_raw_batches(batches: Sequence[RawBatch]) -> RawBatch:
    """Return the rows of ``batches``, whose columns are Arrow arrays of the same types. They keep their locations."""
    if len(batches) == 1:
        return batches[0]
    columns = [pa.concat_arrays(arrays) for arrays in zip(*(batch.columns for batch in batches), strict=True)]
    starts = list(itertools.accumulate((len(batch.columns[0]) for batch in batches), initial=0))
    return RawBatch(columns, partial(_locate_row, [batch.locate_row for batch in batches], starts))


def _locate_row(locators: Sequence[RowLocator], starts: Sequence[int], row_index: int) -> str:
    batch_index = bisect.bisect_right(starts, row_index) - 1
    return locators[batch_index](row_index - starts[batch_index])
