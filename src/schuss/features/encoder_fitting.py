"""Fitting a table's encoder, in three passes over batches that are parsed once.

1. Profile each batch, and infer each column's schema from the sum of the profiles.
2. Summarize each batch for each term, and give the terms their means, levels and buckets.
3. Encode each batch.

Each pass applies a pure function to each batch, and its sum does not depend on how the rows are split, so the batches
may be on any thread or worker.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from schuss.data.block_store import check_coefficients_fit
from schuss.data.blocks import BlockSource
from schuss.errors import DataError
from schuss.features.array_encoder import ArrayEncoder
from schuss.features.batch_cache import BatchCache, BatchStatistics, cache_batches
from schuss.features.batch_reader import BatchReader, ReadRequest
from schuss.features.column_schema import ColumnSchema
from schuss.features.encoder import BatchObserver, EncodedBatch, Encoder
from schuss.features.inference.column_selection import ColumnSelection, list_mentioned_columns, select_columns
from schuss.features.inference.column_types import infer_feature_schemas
from schuss.features.inference.evidence import Decision
from schuss.features.inference.notes import describe_columns, describe_rules, describe_tables, describe_update
from schuss.features.inference.profile import ColumnProfile
from schuss.features.inference.profiling import compute_profile
from schuss.features.inference.target_type import infer_table_classes, infer_target_schema
from schuss.features.matrices import InputData
from schuss.features.new_rows import open_new_rows
from schuss.features.response_columns import ResponseColumns
from schuss.features.table_batch import TableBatch
from schuss.features.table_encoder import SourceFormat, TableEncoder
from schuss.features.targets import Task, VectorArgument
from schuss.features.terms.base import AnyTerm
from schuss.features.terms.codes import create_additive_terms
from schuss.features.terms.numeric import NumericTerm
from schuss.features.terms.one_hot import OneHotTerm
from schuss.features.terms.pair import PairTerm, append_pairs
from schuss.features.terms.registry import create_terms
from schuss.features.terms.sparse import SparseTerm
from schuss.io.file_options import list_names
from schuss.io.parsing.cells import DictionaryColumn, ParseOptions
from schuss.io.sources import open_tables
from schuss.io.table import Table, TableHints
from schuss.options import Settings


class _ProfiledTables(NamedTuple):
    """The result of the first pass. ``profiles`` and ``decisions`` are by column name, the target first."""

    cache: BatchCache
    parse_options: ParseOptions
    profiles: dict[str, ColumnProfile]
    decisions: dict[str, Decision]


def fit_table_encoder(
    data: InputData, target: VectorArgument, settings: Settings, task: Task, stack: ExitStack
) -> tuple[Encoder, BlockSource]:
    """Fit an encoder to files or a frame, and return it with the encoded rows, which last until ``stack`` closes."""
    tables = open_tables(data, settings, TableHints(list_mentioned_columns(target, settings)), stack)
    selection, request = _build_request(tables[0], target, _ignore_stray_columns(tables, settings))

    cache, parse_options, profiles, decisions = _profile_tables(data, tables, request, selection, settings, task, stack)
    target_schema, *schemas = [decision for decision in decisions.values() if isinstance(decision, ColumnSchema)]
    response = replace(selection.response, target=target_schema)
    terms = [term for schema in schemas for term in create_terms(schema)]
    is_additive = settings.model == "additive"
    if is_additive:
        terms = create_additive_terms(terms, settings)

    statistics = _summarize_batches(cache, response, terms, task)
    *term_statistics, label_counts = statistics.items
    terms = fit_terms(terms, term_statistics, settings)
    named_target = replace(target_schema, name=selection.outcome.name)
    classes, notes = infer_table_classes(named_target, label_counts, statistics.row_count, task, selection.target_type)

    notes += describe_columns(terms, term_statistics, decisions, tables)
    notes += describe_tables(tables, parse_options, cache.statistics.skipped_counts + statistics.skipped_counts)
    notes += describe_rules([*terms, OneHotTerm(named_target)], statistics.items, profiles)
    source_format = SourceFormat.from_table(tables[0], parse_options, settings)
    if not is_additive:  # whose pairs are added in training
        terms = append_pairs(terms, settings.interactions)
    outcome = replace(selection.outcome, classes=classes)
    encoder = TableEncoder(outcome, target_schema, terms, source_format, notes, is_additive)
    if encoder.feature_count == 0:
        raise DataError(" ".join(["No column is left to learn from.", *notes]))
    check_coefficients_fit(encoder.feature_count, classes, settings)

    dtype = _choose_dtype(terms, profiles, cache.statistics.row_count)
    row_count = statistics.row_count
    del statistics, term_statistics, profiles  # which hold every level as a Python string
    source = cache.encode_and_store(partial(encoder.encode_batch, response=response, dtype=dtype), row_count)
    return _convert_libsvm_encoder(encoder), source


def _ignore_stray_columns(tables: Sequence[Table], settings: Settings) -> Settings:
    """Return ``settings`` that ignore each unnamed column that only some tables have, as from trailing separators."""
    names = [name for number, name in enumerate(tables[0].columns, 1) if name == f"unnamed {number}"]
    stray_names = [name for name in names if any(name not in table.columns for table in tables)]
    return replace(settings, ignore=[*list_names(settings.ignore), *stray_names]) if stray_names else settings


def _build_request(table: Table, target: VectorArgument, settings: Settings) -> tuple[ColumnSelection, ReadRequest]:
    """Return the columns that the options select from ``table``, and the request that reads them."""
    selection, arrays = select_columns(table, target, settings)
    names = [name for name in selection.column_names if name not in arrays]
    return selection, ReadRequest(names, selection.text_columns, arrays=arrays)


def _profile_tables(
    data: InputData,
    tables: Sequence[Table],
    request: ReadRequest,
    selection: ColumnSelection,
    settings: Settings,
    task: Task,
    stack: ExitStack,
) -> _ProfiledTables:
    """Run the first pass and infer the schemas. Repeat it if a column that was parsed as floats is not numeric."""
    while True:
        reader = BatchReader(tables, request, settings)
        cache = cache_batches(data, reader, partial(_profile_batch, selection=selection), stack)
        profiles = dict(zip(selection.profiled_names, cache.statistics.items, strict=True))
        target, *candidates = (selection.build_evidence(name, profile) for name, profile in profiles.items())
        decisions: dict[str, Decision] = {
            target.name: infer_target_schema(target, task, selection.is_target_string, settings),
            **infer_feature_schemas(candidates, settings),
        }
        reparsed_names = {name for name in profiles if _needs_reparsing(decisions[name], profiles[name])}
        if not reparsed_names:
            return _ProfiledTables(cache, reader.parse_options, profiles, decisions)
        request = replace(request, text_columns={*request.text_columns, *reparsed_names})


def _profile_batch(batch: TableBatch, selection: ColumnSelection) -> tuple[TableBatch, BatchStatistics]:
    """Return the usable rows of ``batch``, and the profiles of the target and of the candidate columns."""
    labels = batch.columns[selection.target_column]
    batch, skipped_counts = selection.response.filter_usable_rows(batch)
    profiles = [
        compute_profile(name, batch.columns[name], is_finite=name in batch.column_sums)
        for name in selection.profiled_names
    ]
    if skipped_counts and isinstance(labels, DictionaryColumn):  # the skipped rows may be those of a class NA
        profiles[0].counts["na"] = int(np.count_nonzero(labels.find_na_levels("NA")[labels.codes]))
    return batch, BatchStatistics(batch.row_count, skipped_counts, profiles)


def _needs_reparsing(decision: Decision, profile: ColumnProfile) -> bool:
    """Return whether a column must be read again as strings, because some of its batches were parsed as floats."""
    float_count = profile.counts["parsed_as_float"]
    if isinstance(decision, ColumnSchema):
        return decision.needs_text and float_count > 0
    return decision == "id" and 0 < float_count < profile.counts["nonempty"]  # floats and strings hash differently


def _summarize_batches(
    cache: BatchCache, response: ResponseColumns, terms: Sequence[AnyTerm], task: Task | None
) -> BatchStatistics:
    """Run the second pass. The items are each term's statistics, and then the label counts if there is a ``task``."""
    statistics = cache.map_reduce(partial(_summarize_batch, response=response, terms=terms, task=task))
    statistics.require_rows()
    return statistics


def _summarize_batch(
    batch: TableBatch, response: ResponseColumns, terms: Sequence[AnyTerm], task: Task | None
) -> BatchStatistics:
    """Return the contribution of one batch to `_summarize_batches`."""
    batch, skipped_counts = response.filter_usable_rows(batch)
    weights = response.parse_weights(batch)
    label_counts = [] if task is None else [response.count_labels(batch, task)]
    term_statistics = [term.compute_statistics(batch, weights) for term in terms]
    return BatchStatistics(batch.row_count, skipped_counts, term_statistics + label_counts)


def fit_terms(terms: Sequence[AnyTerm], statistics: Sequence[Any], settings: Settings) -> list[AnyTerm]:
    """Return new ``terms`` with their features, given each one's ``statistics`` of the training rows."""
    terms = extend_terms(terms, statistics)
    if settings.defaults_version < 2:
        return [replace(term, value_range=None) if isinstance(term, NumericTerm) else term for term in terms]
    return terms


def extend_terms(terms: Sequence[AnyTerm], statistics: Sequence[Any]) -> list[AnyTerm]:
    """Return ``terms`` with features for what is new in their ``statistics``, numbered after the existing ones."""
    feature_count = sum(len(term.feature_indices) for term in terms)
    extended_terms = []
    for term, term_statistics in zip(terms, statistics, strict=True):
        extended = term.extend_vocabulary(term_statistics, feature_count)
        feature_count += len(extended.feature_indices) - len(term.feature_indices)
        extended_terms.append(extended)
    return extended_terms


def _choose_dtype(terms: Sequence[AnyTerm], profiles: Mapping[str, ColumnProfile], row_count: int) -> DTypeLike:
    """Return float32, which halves the memory, if there are numeric columns and all are finite float32 throughout."""
    columns = [term.column for term in terms if isinstance(term, NumericTerm) and term.column.kind != "boolean"]
    are_float32 = (
        column.kind == "number" and profiles[column.name].counts["float32"] == row_count for column in columns
    )
    has_products = any(isinstance(term, PairTerm) for term in terms)
    return np.float32 if columns and all(are_float32) and not has_products else np.float64


def _convert_libsvm_encoder(encoder: TableEncoder) -> Encoder:
    """Return the encoder of a LIBSVM file as an `ArrayEncoder`, so that its model also accepts matrices."""
    term = encoder.terms[0]
    if not isinstance(term, SparseTerm):
        return encoder
    return ArrayEncoder(encoder.outcome, encoder.feature_count, encoder.notes, term.index_base)


def encode_update_table(
    encoder: Encoder,
    data: InputData,
    target: VectorArgument,
    settings: Settings,
    extend_vocabulary: bool,
    stack: ExitStack,
    observer: BatchObserver | None = None,
) -> tuple[Encoder, BlockSource]:
    """Return labeled rows under a fitted encoder, to which ``extend_vocabulary`` first adds their new levels."""
    table_encoder, response, reader = open_new_rows(encoder, data, target, settings, True, (), stack)
    cache = cache_batches(data, reader, partial(_filter_batch, response=response), stack)
    if observer is not None:
        observe_batch = partial(_observe_batch, table_encoder, response, observer.summarize)
        (observer.total,) = cache.map_reduce(observe_batch).items
    if extend_vocabulary:
        statistics = _summarize_batches(cache, response, table_encoder.terms, None)
        table_encoder = extend_encoder(table_encoder, statistics.items, cache.statistics.skipped_counts)
        if isinstance(encoder, ArrayEncoder):
            encoder = replace(encoder, feature_count=table_encoder.feature_count, notes=table_encoder.notes)
        else:
            encoder = table_encoder
    encode_batch = partial(table_encoder.encode_batch, response=response)
    return encoder, cache.encode_and_store(encode_batch, cache.statistics.row_count)


def _filter_batch(batch: TableBatch, response: ResponseColumns) -> tuple[TableBatch, BatchStatistics]:
    """Return the usable rows of ``batch`` and their count: the first pass of an update."""
    batch, skipped_counts = response.filter_usable_rows(batch)
    return batch, BatchStatistics(batch.row_count, skipped_counts, [])


def _observe_batch(
    encoder: TableEncoder, response: ResponseColumns, summarize: Callable[[EncodedBatch], Any], batch: TableBatch
) -> BatchStatistics:
    """Return statistics whose only item is the summary of ``batch``, encoded for scoring."""
    return BatchStatistics(batch.row_count, Counter(), [summarize(encoder.encode_batch(batch, response, scoring=True))])


def extend_encoder(encoder: TableEncoder, statistics: Sequence[Any], skipped_counts: Counter[str]) -> TableEncoder:
    """Return ``encoder`` after an update, given each term's ``statistics`` of the new rows."""
    terms = extend_terms(encoder.terms, statistics)
    added_count = sum(len(term.feature_indices) for term in terms) - encoder.feature_count
    return replace(encoder, terms=terms, notes=describe_update(encoder.notes, added_count, skipped_counts))
