"""Encode one record for scoring in microseconds, with the result that the table reader would give."""

import math
import operator
import weakref
from collections.abc import Mapping
from datetime import date, time
from typing import Any

import numpy as np

from schuss.data.blocks import Array, Block, Csr, Matrix
from schuss.errors import DataError
from schuss.features.encoder import EncodedBatch, Encoder
from schuss.features.table_encoder import TableEncoder
from schuss.features.terms.base import NO_FEATURE
from schuss.features.terms.cells import NUMBER_TYPES, UnsupportedCellError, build_cell_encoder, get_na_numbers
from schuss.features.terms.one_hot import OneHotTerm
from schuss.io.parsing.numbers import MAX_EXACT_INTEGER

SCALAR_TYPES = (float, int, str, type(None), date, time, np.number, np.bool_)
OFFSET_ROLES = frozenset({"offset", "exposure"})


class RecordEncoder:
    """The cell encoders of a `TableEncoder`. It has no reference to that encoder, so that it is freed with it."""

    def __init__(self, encoder: TableEncoder) -> None:
        self._outcome = encoder.outcome
        self._is_dense = encoder.is_dense
        parse_options = encoder.source_format.parse_options
        self._na_numbers = get_na_numbers(parse_options)
        self._column_names = {column.name for column in encoder.column_schemas}
        self._feature_count = encoder.feature_count
        self._terms = []
        for term in encoder.terms:
            unseen_index = NO_FEATURE
            if isinstance(term, OneHotTerm):
                unseen_index = self._feature_count
                self._feature_count += 1
            get_cells = operator.itemgetter(*(column.name for column in term.input_columns))
            self._terms.append((term.label, get_cells, build_cell_encoder(term, parse_options, unseen_index)))

    def encode_record(self, record: Mapping[str, Any], options: Mapping[str, Any]) -> EncodedBatch:
        """Return the batch of one row, or raise `UnsupportedCellError` or `DataError`."""
        if not self._column_names <= record.keys():
            raise UnsupportedCellError
        indices: list[int] = []
        values: list[float] = []
        anomaly_counts: tuple[dict[str, int], ...] = {}, {}, {}
        for label, get_cells, encode_cell in self._terms:
            entries = encode_cell(get_cells(record))
            indices += entries.indices
            values += entries.values
            if entries.unseen_count or entries.missing_count or entries.out_of_range_count:
                for counts, count in zip(anomaly_counts, entries[2:], strict=True):
                    if count:
                        counts[label] = 1
        unseen_counts, missing_counts, out_of_range_counts = anomaly_counts
        block = Block(self._build_matrix(indices, values), offset=self._compute_offset(record, options))
        return EncodedBatch(block, {}, unseen_counts, 0, missing_counts, out_of_range_counts)

    def _build_matrix(self, indices: list[int], values: list[float]) -> Matrix:
        if not self._is_dense:
            indptr = np.array([0, len(indices)], np.int32)
            return Csr(np.array(values, float), np.array(indices, np.int32), indptr, self._feature_count)
        X = np.zeros((1, self._feature_count))
        X[0, indices] = values
        return X

    def _compute_offset(self, record: Mapping[str, Any], options: Mapping[str, Any]) -> Array | None:
        """Return ``offset + log(exposure)``, or None if there is neither."""
        offset = self._get_row_option("offset", record, options)
        exposure = self._get_row_option("exposure", record, options)
        if exposure is None:
            return None if offset is None else np.array([offset])
        if exposure <= 0:
            raise UnsupportedCellError
        return np.array([(offset or 0.0) + math.log(exposure)])

    def _get_row_option(self, role: str, record: Mapping[str, Any], options: Mapping[str, Any]) -> float | None:
        """Return the offset or the exposure: the option, or else the cell in the column that held it in training."""
        value: Any = options.get(role)
        if value is None and not (value := getattr(self._outcome, role)):
            return None
        if isinstance(value, str):
            value = record.get(value)
        if type(value) not in NUMBER_TYPES or not abs(value) < MAX_EXACT_INTEGER or value in self._na_numbers:
            raise UnsupportedCellError
        return float(value)


_record_encoders: weakref.WeakKeyDictionary[TableEncoder, RecordEncoder] = weakref.WeakKeyDictionary()


def encode_single_row(encoder: Encoder, data: object, options: Mapping[str, Any]) -> EncodedBatch | None:
    """Encode one row given as a dict, or return None if ``data`` or ``options`` need the table reader."""
    if not options.keys() <= OFFSET_ROLES or (record := _get_record(data)) is None:
        return None
    assert isinstance(encoder, TableEncoder)
    try:
        if encoder not in _record_encoders:
            _record_encoders[encoder] = RecordEncoder(encoder)
        return _record_encoders[encoder].encode_record(record, options)
    except (UnsupportedCellError, DataError):  # the reader's message has the cell's location
        return None


def _get_record(data: object) -> dict[str, Any] | None:
    """Return the cells of a dict of scalars or of one-element lists, or of a list of one dict. A NaN becomes None."""
    is_list = type(data) is list and len(data) == 1
    cells = data[0] if is_list else data  # type: ignore[index]
    if not isinstance(cells, dict):
        return None
    record = {}
    for name, cell in cells.items():
        if type(cell) is list and len(cell) == 1 and not is_list:
            (cell,) = cell
        if not isinstance(cell, SCALAR_TYPES):
            return None
        record[name] = cell if cell == cell else None
    return record
