"""Opening a table for a fitted encoder: matching its columns to those of training."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from schuss.errors import DataError, find_intended_name, format_option
from schuss.features.array_encoder import ArrayEncoder
from schuss.features.batch_reader import BatchReader, ReadRequest, map_batches, read_batches
from schuss.features.column_schema import ColumnSchema
from schuss.features.encoder import EncodedBatch, Encoder
from schuss.features.matrices import InputData
from schuss.features.response_columns import ResponseColumns, get_target_kind, is_column_name
from schuss.features.table_encoder import SourceFormat, TableEncoder
from schuss.features.targets import ROW_OPTIONS, Outcome, VectorArgument
from schuss.features.terms.base import AnyTerm
from schuss.features.terms.numeric import NumericTerm
from schuss.features.terms.sparse import SparseTerm
from schuss.io.formats.libsvm import FEATURES_COLUMN, LABEL_COLUMN, LibsvmFile
from schuss.io.sources import open_tables
from schuss.io.table import Table, TableHints
from schuss.options import Settings


class NewRows(NamedTuple):
    """A reader of new rows, and what encodes its batches: ``encoder.encode_batch(batch, response)``."""

    encoder: TableEncoder
    response: ResponseColumns
    reader: BatchReader


def encode_table(
    encoder: Encoder, data: InputData, target: VectorArgument, settings: Settings, labeled: bool, keep: Sequence[str]
) -> Iterator[EncodedBatch]:
    """Encode the rows of a table for scoring, in order."""
    with ExitStack() as stack:
        rows = open_new_rows(encoder, data, target, settings, labeled, keep, stack)
        encode_batch = partial(rows.encoder.encode_batch, response=rows.response, scoring=True)
        yield from map_batches(encode_batch, read_batches(data, rows.reader), settings)


def open_new_rows(
    encoder: Encoder,
    data: InputData,
    target: VectorArgument,
    settings: Settings,
    labeled: bool,
    keep: Sequence[str],
    stack: ExitStack,
) -> NewRows:
    """Open ``data``, and find in it the encoder's input columns, and the target, weight, offset and exposure."""
    outcome = encoder.outcome
    target_names = [str(target)] if is_column_name(target) else []
    arguments = _inherit_row_options(outcome, settings)
    if isinstance(encoder, TableEncoder):
        tables = open_tables(data, settings, _build_hints(encoder, labeled, keep), stack)
    else:
        assert isinstance(encoder, ArrayEncoder)
        hints = TableHints([*target_names, *keep], is_labeled=labeled, keep_columns=keep)
        tables = open_tables(data, settings, hints, stack)
        option_names = [value for value in arguments.values() if isinstance(value, str)]
        encoder = _build_positional_encoder(encoder, tables[0], [*target_names, outcome.name, *keep, *option_names])
    for table in tables:
        _assign_column_names(encoder, table)

    # Only labeled rows have weights, and they need not have the weight column of training.
    inherited_weight = arguments["weight"] if settings.weight is None else None
    if not labeled or (inherited_weight and not tables[0].has_column(inherited_weight)):
        arguments["weight"] = None
    for role in ROW_OPTIONS:
        arguments[role] = _resolve_row_option(tables[0], role, arguments[role], getattr(settings, role) is None)
    outcome.check_offsets(arguments["offset"], arguments["exposure"])
    if labeled and target is None:
        target = LABEL_COLUMN if isinstance(tables[0], LibsvmFile) else outcome.name
        _check_target_column(encoder, tables, target)
    response, arrays = ResponseColumns.from_arguments(encoder.target, target=target if labeled else None, **arguments)

    schemas = encoder.column_schemas + response.schemas
    request = ReadRequest(
        names=list(dict.fromkeys(schema.name for schema in schemas if schema.name not in arrays)),
        text_columns={schema.name for schema in schemas if schema.needs_text},
        keep=keep,
        arrays=arrays,
        parse_options=encoder.source_format.parse_options,
        decimal_hint=encoder.decimal_hint,
        expansion=encoder.expansion,
    )
    return NewRows(encoder, response, BatchReader(tables, request, settings))


def _build_hints(encoder: TableEncoder, labeled: bool, keep: Sequence[str]) -> TableHints:
    """Return what the training table suggests about the layout of a new one."""
    names = [schema.name for schema in encoder.column_schemas]
    source = encoder.source_format
    return TableHints(
        names, source.separator, source.has_header, labeled, source.file_options, keep, source.defaults_version
    )


def _inherit_row_options(outcome: Outcome, settings: Settings) -> dict[str, VectorArgument]:
    """Return the weight, offset and exposure of ``settings``, each by default the column that held it in training."""
    arguments = {}
    for role in ROW_OPTIONS:
        value = getattr(settings, role)
        origin = getattr(outcome, role)
        arguments[role] = origin if value is None and isinstance(origin, str) else value
    return arguments


def _resolve_row_option(table: Table, role: str, value: VectorArgument, is_inherited: bool) -> VectorArgument:
    """Return a weight, offset or exposure. A string from the command line is a number unless it could name a column."""
    if not isinstance(value, str) or table.has_column(value):
        return value
    if is_inherited:
        raise DataError(
            f"{table.name} has no column {value!r}, which held the {role} in training. "
            f"Give {format_option(role)} another column's name, or a number for all rows, such as 1.0."
        )
    with suppress(ValueError):
        return value if value.isdigit() and not table.has_header else float(value)
    return value


def _check_target_column(encoder: TableEncoder, tables: Sequence[Table], target: str) -> None:
    """Raise `DataError` for a table that has the model's input columns but not its target."""
    input_names = {schema.name for schema in encoder.column_schemas}
    for table in tables:
        if not table.has_column(target) and all(map(table.has_column, input_names)):
            intended = find_intended_name(target, [name for name in table.columns if name not in input_names])
            raise DataError(
                f"{table.name} has no column {target!r}, the model's target. For rows without a target, use "
                f"{format_option('predict')}. If the column has another name, give it with "
                f"{format_option('target') if intended is None else format_option('target', intended)}."
            )


def _assign_column_names(encoder: TableEncoder, table: Table) -> None:
    """Rename the columns of a ``table`` without a header, as the first list of training names that is as long."""
    training_names = list(encoder.source_format.column_names)
    if table.has_header or not training_names:
        return
    names_without_target = [name for name in training_names if name != encoder.target_name]
    input_names = [schema.name for schema in encoder.column_schemas]
    for names in (training_names, names_without_target, input_names):
        if len(names) == len(table.columns):
            table.rename_columns(names)
            return
    raise DataError(
        f"{table.name} has {len(table.columns):,} columns without names, but the model was trained on a table of "
        f"{len(training_names):,}, of which it uses {len(input_names):,}."
    )


def _build_positional_encoder(encoder: ArrayEncoder, table: Table, excluded_names: Sequence[str]) -> TableEncoder:
    """Return an encoder that maps the columns of ``table``, in order, to the features of a model of arrays."""
    feature_count = encoder.feature_count
    terms: list[AnyTerm]
    if isinstance(table, LibsvmFile):
        index_base = table.infer_first_index(feature_count) if encoder.first_index is None else encoder.first_index
        terms = [SparseTerm(ColumnSchema(FEATURES_COLUMN, "sparse"), range(feature_count), index_base)]
    else:
        terms = []
        for index, name in enumerate(_select_feature_columns(table, feature_count, excluded_names)):
            column = ColumnSchema(name, "boolean" if str(table.types.get(name)) == "bool" else "number")
            terms.append(NumericTerm(column, [index], fill_value=np.nan))
    target = ColumnSchema("", get_target_kind(encoder.outcome))
    return TableEncoder(encoder.outcome, target, terms, SourceFormat(), encoder.notes)


def _select_feature_columns(table: Table, feature_count: int, excluded_names: Sequence[str]) -> list[str]:
    """Return ``feature_count`` column names: all of the table's, or else all but ``excluded_names``."""
    excluded_indices = set(table.find_columns([name for name in excluded_names if table.has_column(name)]))
    if len(table.columns) == feature_count:
        return table.columns
    names = [name for index, name in enumerate(table.columns) if index not in excluded_indices]
    if len(names) != feature_count:
        raise DataError(f"{table.name} has {len(names):,} features, but the model was trained on {feature_count:,}.")
    return names
