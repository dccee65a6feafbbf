"""The passes of `encoder_fitting` as array operations, for a pandas frame of finite numbers.

Such a frame is its own design matrix, so only the terms' statistics are computed here. The schemas, terms, classes and
notes come from the same functions as for any table. Each function returns None for a frame that needs the general path.
"""

from collections import Counter

import numpy as np

from schuss.data.block_store import get_memory_budget
from schuss.data.blocks import Array, Block, BlockSource, MemorySource
from schuss.data.limits import MAX_COLUMNS
from schuss.features.array_encoder import fit_array_encoder
from schuss.features.column_schema import ColumnSchema
from schuss.features.encoder import Encoder
from schuss.features.encoder_fitting import extend_encoder, fit_terms
from schuss.features.inference.column_selection import get_target_source_name
from schuss.features.inference.column_types import infer_float_schema
from schuss.features.inference.notes import describe_columns
from schuss.features.matrices import InputData, as_matrix, get_real_column_names, is_real_dtype
from schuss.features.table_encoder import SourceFormat, TableEncoder
from schuss.features.targets import ROW_OPTIONS, Task, VectorArgument, get_target_name
from schuss.features.terms.numeric import NumericStatistics
from schuss.features.terms.registry import create_terms
from schuss.io.parsing.numbers import MAX_EXACT_INTEGER
from schuss.options import Settings, get_option_names

READING_OPTIONS = (*get_option_names("columns", "file"), *ROW_OPTIONS, "groups")

BUDGET_BYTES_PER_VALUE = 4 * 8
"""The frame, as float64, may take a quarter of the memory budget."""


def fit_numeric_frame(
    data: InputData, target: VectorArgument, settings: Settings, task: Task
) -> tuple[Encoder, BlockSource] | None:
    """Return what `fit_table_encoder` would, or None."""
    names = get_real_column_names(data)
    if names is None or len(names) > MAX_COLUMNS or any(not name or name != name.strip() for name in names):
        return None
    schemas = {name: schema for name in names if (schema := infer_float_schema(name, settings.defaults_version))}
    if len(schemas) < len(names):
        return None
    is_target_column = isinstance(target, str) and target in schemas
    target_values = data[target] if is_target_column else target
    labels = _get_finite_labels(data, target_values, settings)
    if labels is None:
        return None

    target_source_name = get_target_source_name(target)
    feature_names = [name for name in names if name != target_source_name]
    X = (data if feature_names == names else data[feature_names]).to_numpy(float)
    statistics = _summarize_columns(X)
    if statistics is None or any(max(-item.minimum, item.maximum) >= MAX_EXACT_INTEGER for item in statistics):
        return None  # integers that float64 cannot hold are parsed as strings
    array_encoder, block = fit_array_encoder(X, labels, settings, task, get_target_name(target_values))
    if target_values.dtype == np.float32 and _has_fractional_classes(array_encoder):
        return None

    terms = fit_terms([term for name in feature_names for term in create_terms(schemas[name])], statistics, settings)
    target_schema = schemas[target] if is_target_column else ColumnSchema("(target)", "number")
    source_format = SourceFormat(names, defaults_version=settings.defaults_version)
    notes = array_encoder.notes + describe_columns(terms, statistics, {}, [])
    return TableEncoder(array_encoder.outcome, target_schema, terms, source_format, notes), MemorySource(block)


def encode_update_frame(
    encoder: Encoder, data: InputData, target: VectorArgument, settings: Settings
) -> tuple[Encoder, BlockSource] | None:
    """Return what `encode_update_table` would, or None."""
    if not (isinstance(encoder, TableEncoder) and encoder.target.kind == "number" and not encoder.target.unit):
        return None
    names = get_real_column_names(data)
    if names is None or encoder.outcome.weight or _has_fractional_classes(encoder):
        return None
    target = encoder.target_name if target is None else target
    labels = _get_finite_labels(data, data[target] if isinstance(target, str) and target in names else target, settings)
    if labels is None or (X := encoder.get_raw_matrix(data)) is None or (statistics := _summarize_columns(X)) is None:
        return None
    block = Block(as_matrix(X.astype(float, copy=False)), encoder.outcome.encode_target(labels))
    return extend_encoder(encoder, statistics, Counter()), MemorySource(block)


def _has_fractional_classes(encoder: Encoder) -> bool:
    """Return whether a class is a non-integer, whose value depends on the precision of the target's column."""
    classes = encoder.classes
    return classes is not None and classes.dtype.kind == "f" and bool((classes % 1).any())


def _get_finite_labels(data: InputData, target: VectorArgument, settings: Settings) -> Array | None:
    """Return ``target`` as a finite number for each row, or None if it is not, or if an option affects the reading."""
    if any(getattr(settings, option) is not getattr(Settings, option) for option in READING_OPTIONS):
        return None
    dtype = getattr(target, "dtype", None)
    if not (isinstance(dtype, np.dtype) and is_real_dtype(dtype)) or target.shape != (len(data),) or np.ma.isMA(target):
        return None
    if BUDGET_BYTES_PER_VALUE * data.size > get_memory_budget(settings):
        return None
    labels = np.asarray(target, float if dtype.kind == "f" else np.int64)
    return labels if np.isfinite(labels).all() else None


@np.errstate(all="ignore")
def _summarize_columns(X: Array) -> list[NumericStatistics] | None:
    """Return the statistics of each column of ``X``, or None if it is empty or has a value that is not finite."""
    sums = X.sum(axis=0)
    if not (X.size and np.isfinite(sums.sum())):
        return None
    columns = zip(sums.tolist(), X.min(axis=0).tolist(), X.max(axis=0).tolist(), strict=True)
    return [NumericStatistics(total, len(X), float(minimum), float(maximum)) for total, minimum, maximum in columns]
