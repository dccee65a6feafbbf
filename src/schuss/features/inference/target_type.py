"""Inferring the schema and the classes of a table's target."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from schuss.data.blocks import Array
from schuss.errors import DataError, format_option
from schuss.features.column_schema import EXCERPT_LENGTH, ColumnKind, ColumnSchema
from schuss.features.inference.column_types import infer_schema
from schuss.features.inference.evidence import ColumnEvidence
from schuss.features.inference.identifiers import MIN_ID_COUNT, has_code_format
from schuss.features.inference.levels import add_level_rules, get_na_levels
from schuss.features.targets import MAX_AMBIGUOUS_CLASS_COUNT, ClassDecision, Task, check_class_count, choose_classes
from schuss.io.parsing.levels import merge_level_variants
from schuss.io.parsing.numbers import MAX_EXACT_INTEGER
from schuss.options import Settings

MIN_ROWS_PER_CODE_CLASS = 10
"""Zero-padded integers are classes only if they are few, or each occurs this often on average."""


def infer_target_schema(column: ColumnEvidence, task: Task, is_string_type: bool, settings: Settings) -> ColumnSchema:
    """Return the target's schema. ``is_string_type`` is whether the table gives its column a string type."""
    name = column.name
    is_declared_category = column.declared_kind == "category"
    decision = infer_schema(column._replace(declared_kind=_choose_forced_kind(column, task, settings)), settings)
    schema = decision if isinstance(decision, ColumnSchema) else ColumnSchema(name, "category")
    if schema.kind in ("date", "datetime", "time") and not is_declared_category:
        raise DataError(
            f"The target {name!r} holds dates or times. To take them as classes, use {format_option('categorical')}; "
            f"as durations, {format_option('numeric')}."
        )
    if task == "regression":
        return schema if schema.kind in ("number", "boolean") else ColumnSchema(name, "number")
    is_number = schema.kind == "number"
    if is_number and not (is_declared_category or _are_digit_labels(column, task, is_string_type, settings)):
        return schema
    check_class_count(name, column.profile.distinct_count)
    if settings.defaults_version < 2:
        return ColumnSchema(name, "category")
    schema = add_level_rules(ColumnSchema(name, "category"), column.profile, settings)
    _check_classes(column, schema, is_text=not is_number)
    return replace(schema, na_levels=get_na_levels(settings))


def _choose_forced_kind(column: ColumnEvidence, task: Task, settings: Settings) -> ColumnKind | None:
    """Return the kind to impose on the general rules. A mostly numeric target is numeric, so a typo is an error."""
    profile = column.profile
    if column.declared_kind == "category":
        return None if task == "regression" else "category"
    number_count = profile.unit_counts.total() + profile.counts["invalid_number"]
    if 2 * number_count > profile.counts["present"] and profile.distinct_count > MAX_AMBIGUOUS_CLASS_COUNT:
        return "number"
    is_declared_duration = column.declared_kind == "number" and not number_count
    return "number" if is_declared_duration and settings.defaults_version >= 2 else None


def _are_digit_labels(column: ColumnEvidence, task: Task, is_string_type: bool, settings: Settings) -> bool:
    """Return whether numbers are class labels: a few integers that are typed as strings, or repeated padded codes."""
    profile = column.profile
    if is_string_type and profile.distinct_count <= MAX_AMBIGUOUS_CLASS_COUNT and not profile.counts["fraction"]:
        return True
    if settings.defaults_version < 2 or column.declared_kind is not None or not profile.counts["zero_padded"]:
        return False
    max_class_count = max(MAX_AMBIGUOUS_CLASS_COUNT, profile.counts["present"] / MIN_ROWS_PER_CODE_CLASS)
    return (task == "classification" or profile.distinct_count <= max_class_count) and has_code_format(column)


def _check_classes(column: ColumnEvidence, schema: ColumnSchema, is_text: bool) -> None:
    """Raise `DataError` if it is unclear whether ``NA`` is a class, or whether the values are classes at all."""
    profile = column.profile
    if schema.na_levels == "NA" and profile.counts["na"]:
        raise DataError(
            f"The target {column.name!r} is 'NA' in {profile.counts['na']:,} rows, which could be a class like "
            f"{min(profile.sampled_strings)!r} or a missing value. Use {format_option('keep_default_missing', False)} "
            f"for a class, or {format_option('keep_default_missing', True)} to leave those rows out."
        )
    are_ids = profile.are_all_distinct and profile.distinct_count >= MIN_ID_COUNT
    if is_text and are_ids and column.declared_kind != "category":
        example = min(profile.sampled_strings)[:EXCERPT_LENGTH]
        raise DataError(
            f"The target {column.name!r} has a different text in every row, such as {example!r}. If the "
            f"columns were split wrongly, set {format_option('separator')}. To take each text as a class, name the "
            f"target under {format_option('categorical')}."
        )


def infer_table_classes(
    target: ColumnSchema, label_counts: Counter[Any], row_count: int, task: Task, arrow_type: pa.DataType | None
) -> ClassDecision:
    """Apply `choose_classes` to the distinct labels, in the type that the table gave them, if it has types."""
    if target.kind == "category":
        labels = _convert_string_labels(target, label_counts, arrow_type)
        task = "classification" if labels.dtype.kind == "i" else task
    else:
        labels = _convert_numeric_labels(target, np.array(sorted(label_counts)), task, arrow_type)
    return choose_classes(target.name, labels, row_count, task)


def _convert_string_labels(target: ColumnSchema, label_counts: Counter[str], arrow_type: pa.DataType | None) -> Array:
    """Return the sorted labels of a categorical target, as booleans or integers if that is its ``arrow_type``."""
    levels = merge_level_variants(label_counts, target.case_sensitive, target.code_width)
    labels: Array = np.array(sorted(label for label, _ in levels.values()))
    if arrow_type == pa.bool_():
        labels = labels == "true"
    elif arrow_type is not None and pa.types.is_integer(getattr(arrow_type, "value_type", arrow_type)):
        labels = np.sort(labels.astype(np.int64))
    return labels


def _convert_numeric_labels(target: ColumnSchema, labels: Array, task: Task, arrow_type: pa.DataType | None) -> Array:
    """Return float64 ``labels`` as float32 if they came so, or as integers if they are and no float type says not."""
    if (labels % 1).any():
        return labels.astype(np.float32) if arrow_type == pa.float32() else labels
    if arrow_type is not None and pa.types.is_floating(arrow_type):
        return labels
    if np.abs(labels).max() < MAX_EXACT_INTEGER:
        return labels.astype(np.int64)
    if task == "classification" or (task == "auto" and len(labels) < 3):
        raise DataError(
            f"The target {target.name!r} holds integers of 2**53 or more, which float64 cannot tell apart. "
            f"To take them as classes, name it under {format_option('categorical')}; "
            f"as numbers, use {format_option('loss', 'mse')}."
        )
    return labels
