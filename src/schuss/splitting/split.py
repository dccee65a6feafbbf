"""Split a table or an array by the rule that the options select."""

import dataclasses
import numbers
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from schuss.backends.summaries import merge_results
from schuss.data.blocks import Array
from schuss.errors import DataError, OptionError, format_option
from schuss.features.batch_reader import BatchReader, ReadRequest
from schuss.features.column_schema import ColumnSchema
from schuss.features.datasets import COLUMN_OPTIONS
from schuss.features.inference.column_selection import (
    ColumnSelection,
    get_target_source_name,
    list_mentioned_columns,
    select_columns,
)
from schuss.features.inference.target_type import infer_table_classes, infer_target_schema
from schuss.features.matrices import InputData, as_matrix, is_table
from schuss.features.response_columns import is_column_name, to_arrow_vector
from schuss.features.targets import Outcome, Task, VectorArgument, as_vector
from schuss.formulas.loss_selection import infer_task
from schuss.io.file_options import list_names
from schuss.io.sources import open_tables
from schuss.io.table import Table, TableHints
from schuss.options import ROW_OPTIONS, Settings
from schuss.splitting.key_columns import KeyColumns
from schuss.splitting.ordered import GroupHoldoutSplitter, TimeSplitter, infer_time_schema
from schuss.splitting.parsed_table import LocalTable, ParsedTable, SegmentedShard
from schuss.splitting.row_subset import RowSubset
from schuss.splitting.splitters import Assignment, GroupSplitter, LabelSplitter, Splitter, StratifiedSplitter

SUBSET_OPTIONS = (*ROW_OPTIONS, "time")


@dataclass(frozen=True, eq=False, repr=False)
class Split:
    """Rows in segments that are numbered from 1. The segment 0 has those without a target or of weight 0."""

    table: ParsedTable
    assignment: Assignment
    build_subset: Callable[[Array], RowSubset]

    def select_rows(self, segments: Sequence[int]) -> RowSubset:
        """Return the rows of some ``segments``, in their original order."""
        is_selected = np.zeros(len(self.assignment.labels) + 1, bool)
        is_selected[list(segments)] = True
        return self.build_subset(is_selected)

    def count_rows(self) -> Array:
        """Return the row count of each segment, from 0."""
        counts: Array = np.sum(self.table.map_shards(partial(_count_rows, len(self.assignment.labels) + 1)), axis=0)
        return counts

    def gather_segments(self) -> Array:
        """Return the segment of each row."""
        return np.concatenate(self.table.map_shards(_get_segments))


def _get_segments(shard: SegmentedShard) -> Array:
    return shard.segments


def _count_rows(segment_count: int, shard: SegmentedShard) -> list[int]:
    return [int(np.count_nonzero(shard.segments == segment)) for segment in range(segment_count)]


@contextmanager
def open_split(data: InputData, target: VectorArgument, settings: Settings, folds: Any) -> Iterator[Split]:
    """Split the rows into ``folds``, or if that is None into training rows and the ``validation`` fraction.

    ``folds`` is a count, or else a column's name or a vector of labels. With a ``time``, there is one more segment
    than folds. ``settings`` must come from `connect_cluster`.
    """
    if settings.time is not None and settings.groups is not None and settings.covariance != "clustered":
        raise OptionError(f"Rows are split by {format_option('time')} or by {format_option('groups')}, not by both.")
    has_column_options = any(getattr(settings, name) is not None for name in COLUMN_OPTIONS)
    split_data = _split_table if is_table(data) or has_column_options else _split_array
    with ExitStack() as stack:
        yield split_data(data, target, settings, folds, infer_task(settings), stack)


def _split_array(
    data: InputData, target: VectorArgument, settings: Settings, folds: Any, task: Task, stack: ExitStack
) -> Split:
    """Split a table of the array's vectors, and index the array by the result."""
    if target is None:
        raise DataError("The target is missing. Pass one value for each row.")
    if hasattr(data, "tocsr"):
        data = data.tocsr()
    elif not hasattr(data, "shape") or hasattr(data, "iloc"):
        data = as_matrix(data)
    row_count = data.shape[0]
    vectors = {"target": target, "folds": folds} | {name: getattr(settings, name) for name in SUBSET_OPTIONS}
    for name, value in vectors.items():
        if isinstance(value, str):
            raise OptionError(f"An array has no column named {value!r}. Pass that column's values instead.")
        if value is not None and not (name == "folds" and isinstance(value, numbers.Integral)):
            vectors[name] = as_vector(value, name, row_count)
    labels = vectors.pop("target")
    folds = vectors.pop("folds")
    local_settings = dataclasses.replace(settings, **vectors, cluster=None)
    split = _split_table({"row": np.zeros(row_count)}, labels, local_settings, folds, task, stack)
    segments = split.gather_segments()

    def build_subset(is_selected: Array) -> RowSubset:
        row_indices = np.flatnonzero(is_selected[segments])
        options = {name: None if vector is None else vector[row_indices] for name, vector in vectors.items()}
        return RowSubset(data[row_indices], labels[row_indices], options)

    return replace(split, build_subset=build_subset)


def _split_table(
    data: InputData, target: VectorArgument, settings: Settings, folds: Any, task: Task, stack: ExitStack
) -> Split:
    """Parse the table where it is, and assign its rows to segments."""
    has_labels = not (folds is None or isinstance(folds, numbers.Integral))
    role, value = ("folds", folds) if has_labels else ("time", settings.time)
    open_table: Callable[..., ParsedTable] = partial(LocalTable, stack=stack)
    if settings.cluster is not None:
        from schuss.cluster.datasets import distribute_data
        from schuss.splitting.cluster_table import ClusterTable

        if not (value is None or is_column_name(value)):
            raise OptionError(f"With a table on a cluster, {format_option(role)} must be the name of a column.")
        data, target, settings = distribute_data(data, target, settings)
        open_table = ClusterTable

    mentioned_names = list_mentioned_columns(target, settings) + ([str(value)] if is_column_name(value) else [])
    tables = open_tables(data, settings, TableHints(mentioned_names), stack)
    selection, request, extra_names = _build_request(tables[0], target, settings, role, value)
    keys = KeyColumns(selection.response, extra_names)
    table = open_table(data, BatchReader(tables, request, settings), keys.profile_batch)

    target_evidence = selection.build_evidence(selection.target_column, table.statistics.items[0])
    schemas = [infer_target_schema(target_evidence, task, selection.is_target_string, settings)]
    if has_labels:
        schemas.append(ColumnSchema(extra_names[0], "category", case_sensitive=True))
    elif extra_names:
        schemas.append(infer_time_schema(selection.build_evidence(extra_names[0], table.statistics.items[1]), settings))
    table.require_text([schema.name for schema in schemas if schema.needs_text])
    keys = replace(keys, response=replace(selection.response, target=schemas[0]))

    splitter: Splitter
    if has_labels:
        splitter = LabelSplitter(schemas[1])
    elif settings.time is not None:
        splitter = TimeSplitter(folds or 1, 1 / (folds + 1) if folds else settings.validation, schemas[1])
    elif folds is None:
        splitter = GroupHoldoutSplitter(1, settings.validation, keys.response, settings.seed)
    elif settings.groups is not None:
        splitter = GroupSplitter(keys.response, folds, settings.seed)
    else:
        splitter = StratifiedSplitter(keys.response, _infer_outcome(table, keys, selection, task), folds, settings.seed)
    assignment = keys.apply_splitter(table, splitter)

    options = {name: getattr(settings, name) for name in SUBSET_OPTIONS}
    if has_labels and (label_name := get_target_source_name(folds)) and tables[0].has_column(label_name):
        options["ignore"] = [*list_names(settings.ignore), label_name]
    return Split(table, assignment, lambda is_selected: RowSubset(table.select_rows(is_selected), target, options))


def _build_request(
    table: Table, target: VectorArgument, settings: Settings, role: str, value: VectorArgument
) -> tuple[ColumnSelection, ReadRequest, list[str]]:
    """Return what training would select and read, plus the column for ``value``, the argument ``role``, if any."""
    selection, arrays = select_columns(table, target, settings)
    extra_names = []
    if is_column_name(value):
        extra_names = [table.columns[index] for index in table.find_columns([str(value)])]
    elif value is not None:
        extra_names = [f"({role})"]
        arrays[extra_names[0]] = to_arrow_vector(value, role)
    names = [name for name in dict.fromkeys([*selection.column_names, *extra_names]) if name not in arrays]
    text_columns = selection.text_columns.union(extra_names if role == "folds" else ())
    return selection, ReadRequest(names, text_columns, arrays=arrays), extra_names


def _infer_outcome(table: ParsedTable, keys: KeyColumns, selection: ColumnSelection, task: Task) -> Outcome:
    """Return the outcome with the classes of all the rows, by which the folds are stratified."""
    summaries = keys.summarize_shards(table, partial(keys.response.count_labels, task=task))
    label_counts: Counter[Any] = reduce(merge_results, summaries)
    target = replace(keys.response.schemas[0], name=selection.outcome.name)
    classes, _ = infer_table_classes(target, label_counts, table.statistics.row_count, task, selection.target_type)
    return replace(selection.outcome, classes=classes)
